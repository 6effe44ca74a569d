"""One compiled program of a sweep: how many runs go into it at once, and on which devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxhmm.backend import platform
from jaxhmm.backend.programs import Program
from jaxhmm.evaluation.sweep.grid import RunGroup, SweepGrid

CPU_BYTES = 2**29
# XLA needs room of its own inside an operation, so a run gets so many times its estimate.
MARGIN = 2
CPU_RUNS = 2**10
# On CPUs a batch's width must not depend on the devices, or the rounding would. So a small sweep
# is always cut into this many parts, for as many devices as there may be.
CPU_PARTS = 8
RUNS = PartitionSpec("runs")


class CompiledExperiment:
    """The experiment at one choice of the static values."""

    def __init__(
        self, experiment: Callable, grid: SweepGrid, group: RunGroup, seed: np.ndarray
    ) -> None:
        def one(seed: Any, repeat: Any, values: dict[str, Any]) -> dict[str, Any]:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), repeat)
            results = _flattened(experiment(key, **group.statics, **values))
            self.names = list(results)  # in the user's order, which a pytree forgets
            return results

        self.grid, self.rows, self.seed, compiled = grid, group.rows, seed, jax.jit(one)
        first = jax.tree.map(lambda array: array[0], grid.arguments(self.rows[:1]))
        traced = compiled.trace(seed, *first)
        self.shapes = {name: traced.out_info[name] for name in self.names}
        self.traced = Program(traced.jaxpr)
        identity = (experiment, tuple(self.names), tuple(sorted(grid.traced)))
        self.mapped = self.traced.reused(lambda: _over_devices(compiled), *identity)

    def width(self) -> int:
        """How many runs each device takes at once."""
        each = max(MARGIN * self.traced.peak_bytes, 1)
        if platform.is_accelerator():  # a launch costs the same for any number of runs
            fits, parts = max(1, platform.device_memory() // 2 // each), jax.device_count()
        else:
            fits, parts = max(1, min(CPU_RUNS, CPU_BYTES // each)), CPU_PARTS
        rounds = -(-len(self.rows) // (fits * parts))
        return int(from_first_process(np.int32(-(-len(self.rows) // (rounds * parts)))))

    def run(self, rows: np.ndarray, width: int) -> dict[str, np.ndarray]:
        """The results of at most `width` rows for each device, on every host."""
        padded = np.pad(rows, (0, width * jax.device_count() - len(rows)), mode="edge")
        arguments = self.grid.arguments(padded)
        if jax.device_count() == 1:
            found = self.mapped(self.seed, *arguments)
        else:
            with jax.set_mesh(_mesh()):
                found = self.mapped(self.seed, *jax.tree.map(_spread, arguments))
        return {name: np.asarray(array)[: len(rows)] for name, array in found.items()}


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("runs",))


def _spread(array: np.ndarray) -> jax.Array:
    sharding = NamedSharding(_mesh(), RUNS)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _over_devices(one: Callable) -> Callable:
    batched = jax.vmap(one, (None, 0, 0))
    if jax.device_count() == 1:
        return jax.jit(batched)
    whole = PartitionSpec()
    each = jax.shard_map(
        batched, mesh=_mesh(), in_specs=(whole, RUNS, RUNS), out_specs=RUNS, check_vma=False
    )
    return jax.jit(each, out_shardings=NamedSharding(_mesh(), whole))


def from_first_process(array: Any) -> np.ndarray:
    """Process 0's `array`, bit for bit. Every process gives one of the same shape and type."""
    array = np.asarray(array)
    if jax.process_count() == 1 or not array.size:
        return array
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(array.tobytes(), np.uint8))
    return np.array(shared, np.uint8).view(array.dtype).reshape(array.shape)


def _flattened(results: Any, prefix: str = "") -> dict[str, Any]:
    """Arrays by column name. What is nested is named by its path, and a bare result "value"."""
    if isinstance(results, dict):
        parts = [_flattened(value, f"{prefix}{name}.") for name, value in results.items()]
        return {name: array for part in parts for name, array in part.items()}
    flat = {}
    for path, leaf in jax.tree.flatten_with_path(results)[0]:
        inner = jax.tree_util.keystr(path, simple=True, separator=".")
        name = (prefix + inner).removesuffix(".") or "value"
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise ValueError(f"The experiment's result {name!r} must be numbers, not {leaf!r}.")
        flat[name] = jax.numpy.asarray(leaf)
    return flat
