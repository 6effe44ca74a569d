"""The recursions as a function of one series, which `vmap` and `grad` turn into fast schedules."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.backend.numerics import if_any
from jaxhmm.backend.sharding import on_each_device, open_mesh
from jaxhmm.inference.exact.forward_backward.evidence import Problem
from jaxhmm.inference.exact.forward_backward.semirings import (
    LogSemiring,
    ScaledSemiring,
    smallest_scaled_transition,
)
from jaxhmm.inference.exact.forward_backward.sequential import ForwardBackward, kernel_width
from jaxhmm.inference.exact.forward_backward.tiling import Layout

# Numbers in one tile's table: on a CPU it should transpose within the L1 cache.
CPU_TILE, ACCELERATOR_TILE = 2**14, 2**22
ACCELERATOR_LANES = 2**13

Mixing = Literal["dense", "sparse", "never", "unknown"]
"""What is known of a chain's transitions: none is tiny, so scaled probabilities are safe; some may
be; the chain never forgets where it began, so chunks would gain nothing; or they are traced."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Which results of `ForwardBackward` are wanted, and in which semiring.

    If `mixing` is unknown, the semiring is scaled unless the transitions turn out to forbid it.
    `finish` turns one series' results into others, while they are still in the cache.
    """

    wanted: frozenset[str]
    semiring: LogSemiring
    mixing: Mixing = "sparse"
    finish: Callable[[Problem, dict[str, Array]], Any] | None = None

    def of(self, *wanted: str) -> "Request":
        return dataclasses.replace(self, wanted=frozenset(wanted))


def infer(request: Request, problem: Problem) -> dict[str, Array]:
    """The wanted results for one series."""
    if request.mixing != "unknown":
        return _infer(problem, request=request)
    scaled = dataclasses.replace(request, semiring=ScaledSemiring(request.semiring.graph))
    log_transitions = lax.stop_gradient(problem.chain.log_transitions(None))
    return if_any(
        log_transitions < np.log(smallest_scaled_transition(log_transitions.dtype)),
        lambda: _infer(problem, request=request),
        lambda: _infer(problem, request=scaled),
    )


@eqx.filter_custom_jvp
def _infer(problem: Problem, *, request: Request) -> dict[str, Array]:
    arrays, rest = eqx.partition(_as_batch(problem), eqx.is_array)
    return _first(_batched(request, rest, (False, False, *[True] * 4))(arrays))


@_infer.def_jvp
def _(primals: tuple, tangents: tuple, *, request: Request) -> Any:
    def plain_scan(problem: Problem) -> dict[str, Array]:
        layout = Layout.whole(1, len(problem.rows.y))
        passes = ForwardBackward(
            _as_batch(problem), request.semiring, layout, False, False, False, request.wanted
        )
        found = _first(passes.run())
        return found if request.finish is None else request.finish(problem, found)

    return eqx.filter_jvp(plain_scan, primals, tangents)


def _as_batch(problem: Problem) -> Problem:
    return Problem(*problem[:2], *jax.tree.map(lambda a: jnp.asarray(a)[None], problem[2:]))


def _first(found: dict[str, Array]) -> dict[str, Array]:
    return jax.tree.map(lambda array: array[0], found)


def _batched(request: Request, rest: Problem, owns: tuple[bool, ...]) -> Any:
    """A function of a batch that, under `vmap`, takes the new axis in as more lanes."""

    @jax.custom_batching.custom_vmap
    def run(arrays: Problem) -> dict[str, Array]:
        def on(cpu: bool, arrays: Problem) -> dict[str, Array]:
            return _solve(request, eqx.combine(arrays, rest), owns, cpu)

        return lax.platform_dependent(arrays, cpu=partial(on, True), default=partial(on, False))

    @run.def_vmap
    def _(size: int, batched: list[Problem], arrays: Problem) -> tuple[dict, dict]:
        inner = arrays.length.shape[-1]

        def fold(part: Any, flags: Any, per_series: bool) -> tuple[Any, bool]:
            def merge(array: Array, mapped: bool) -> Array:
                array = array if mapped else array[None]
                array = array if per_series else array[:, None]
                shape = array.shape[2:]
                return jnp.broadcast_to(array, (size, inner, *shape)).reshape(size * inner, *shape)

            if per_series or any(jax.tree.leaves(flags)):
                return jax.tree.map(merge, part, flags), True
            return part, False

        parts, now = zip(*map(fold, arrays, batched[0], owns), strict=True)
        run, shapes = _batched(request, rest, now), [(size * inner,) * own for own in now]
        found = on_each_device(lambda *own: run(Problem(*own)), list(parts), shapes)
        found = jax.tree.map(lambda a: a.reshape(size, inner, *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return run


def _solve(request: Request, problem: Problem, owns: tuple[bool, ...], cpu: bool) -> Any:
    """The results of a batch. `owns` says which parts of `problem` have an axis of series.

    A large batch goes panel by panel, so that only its input and results leave the cache.
    """
    series = len(problem.length)
    layout = _layout(request, problem, owns[0], cpu)
    axes = Problem(*(eqx.if_array(0) if own else None for own in owns))  # type: ignore[arg-type]
    if (size := layout.panel) == series:
        found = ForwardBackward(
            problem, request.semiring, layout, owns[0], owns[1], cpu, request.wanted
        ).run()
        return (
            found
            if request.finish is None
            else eqx.filter_vmap(request.finish, in_axes=(axes, 0))(problem, found)
        )

    arrays, rest = eqx.partition(problem, eqx.is_array)

    @jax.jit  # traced once, for its shapes and its use
    def panel(arrays: Problem, first: Array) -> Any:
        def take(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, first, size, allow_negative_indices=False)

        parts: Any = (
            jax.tree.map(take, p) if own else p for p, own in zip(arrays, owns, strict=True)
        )
        return _solve(request, eqx.combine(Problem(*parts), rest), owns, cpu)

    def visit(number: Array, results: Any) -> Any:
        # The last panel overlaps the one before it, and repeats some of its work.
        first = jnp.minimum(number * size, series - size)
        put = partial(
            lax.dynamic_update_slice_in_dim, start_index=first, axis=0, allow_negative_indices=False
        )
        return jax.tree.map(put, results, panel(arrays, first))

    shapes = panel.eval_shape(arrays, jnp.int32(0))
    blank = jax.tree.map(lambda a: jnp.zeros((series, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(np.int32(0), np.int32(-(-series // size)), visit, blank)


def _layout(request: Request, problem: Problem, own_chains: bool, cpu: bool) -> Layout:
    series, length, channels = problem.rows.y.shape
    graph = request.semiring.graph
    shortest = length if request.mixing == "never" else problem.history.shape[1]
    per_row = max(graph.states, channels // 2)
    if not cpu:
        width = max(series, ACCELERATOR_LANES // -(-graph.states // 8))
        return Layout.tiled(series, length, width, ACCELERATOR_TILE // per_row, shortest)
    width = kernel_width(request.semiring, own_chains)
    if width < 16:
        width = max(1, min(256, 2**13 // graph.states))
    if open_mesh(problem.rows) is not None:
        width = max(width, series)  # taking a sharded batch panel by panel would gather it
    tile = CPU_TILE * (2 if request.wanted == {"total"} else 1)
    return Layout.tiled(series, length, width, tile // min(per_row, 8), shortest)
