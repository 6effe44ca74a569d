"""The recursions as a function of one series, which `vmap` and `grad` turn into fast schedules."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxhmm.backend import deferred, platform
from jaxhmm.backend.numerics import float_dtype, if_any
from jaxhmm.backend.sharding import on_each_device, open_mesh
from jaxhmm.inference.exact.forward_backward import outputs, parallel
from jaxhmm.inference.exact.forward_backward.evidence import Trellis, log_table_of
from jaxhmm.inference.exact.forward_backward.groups import Grouping
from jaxhmm.inference.exact.forward_backward.semirings import (
    LARGEST_SLICED,
    LogSemiring,
    ScaledSemiring,
    smallest_scaled_transition,
)
from jaxhmm.inference.exact.forward_backward.sequential import ForwardBackward, kernel_width
from jaxhmm.inference.exact.forward_backward.tiling import VECTOR, Layout

# Numbers in one tile's table: on a CPU it should transpose within the L1 cache.
CPU_TILE, ACCELERATOR_TILE = 2**14, 2**22
ACCELERATOR_LANES = 2**13
CACHED_VALUES = 2**16  # of the series that are summed up together
SHORTEST_ALONE = 2**13
FOLDED_LANES, SHORTEST_FOLDED = 8, 2**12

Mixing = Literal["dense", "sparse", "never", "unknown"]
"""What is known of a chain's transitions: none is tiny, so scaled probabilities are safe; some may
be; the chain never forgets where it began, so a chunk cannot start from a guess; or they are
traced."""


class Summary(Protocol):
    """Turns one series' results into others, while they are still in the cache. It is hashed."""

    def __call__(self, problem: Trellis, found: dict[str, Array]) -> Any: ...

    def like(self, problem: Trellis) -> Any:
        """The shapes of what it returns, from those of the series' problem."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Which of the `outputs` are wanted, and in which semiring.

    If `mixing` is unknown, the semiring is the scaled one unless the transitions forbid it.
    """

    wanted: frozenset[str]
    semiring: LogSemiring
    mixing: Mixing = "sparse"
    finish: Summary | None = None

    def of(self, *wanted: str) -> "Request":
        return dataclasses.replace(self, wanted=frozenset(wanted))


def infer(request: Request, problem: Trellis) -> dict[str, Array]:
    """The wanted results for one series."""
    return _infer(problem, request=request)


@eqx.filter_custom_jvp
def _infer(problem: Trellis, *, request: Request) -> dict[str, Array]:
    def probe(one: Trellis) -> tuple[Array, Array]:
        covariates = None if one.rows.covariates is None else one.rows.covariates.T
        return log_table_of(one, request.semiring.graph), one.chain.log_transitions(covariates)

    arrays, rest = eqx.partition(_as_batch(problem), eqx.is_array)
    now = not deferred.can_wait(probe, problem)
    return _first(_batched(_Batch(request, False, False), rest, now)(arrays))


@_infer.def_jvp
def _(primals: tuple, tangents: tuple, *, request: Request) -> Any:
    def run(problem: Trellis) -> dict[str, Array]:
        return _first(_Batch(request, False, False).differentiable(_as_batch(problem)))

    return eqx.filter_jvp(run, primals, tangents)


def _as_batch(problem: Trellis) -> Trellis:
    return Trellis(*problem[:2], *jax.tree.map(lambda a: jnp.asarray(a)[None], problem[2:]))


def _first(batch: Any) -> Any:
    return jax.tree.map(lambda array: array[0], batch)


def _batched(batch: "_Batch", rest: Trellis, now: bool) -> Any:
    """A function of a batch that, under `vmap`, takes the new axis in as more series."""

    @jax.custom_batching.custom_vmap
    def run(arrays: Trellis) -> dict[str, Array]:
        problem = eqx.combine(arrays, rest)
        return deferred.call(_Batch.solve, batch, problem, batch.like(problem), now)

    @run.def_vmap
    def _(size: int, batched: list[Trellis], arrays: Trellis) -> tuple[dict, dict]:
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

        parts, owns = zip(*map(fold, arrays, batched[0], batch.owns), strict=True)
        run = _batched(_Batch(batch.request, *owns[:2]), rest, now)
        shapes = [(size * inner,) * own for own in owns]
        found = on_each_device(lambda *own: run(Trellis(*own)), list(parts), shapes)
        found = jax.tree.map(lambda a: a.reshape(size, inner, *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return run


class _Batch(NamedTuple):
    """A request for many series, which each have their own chain and emission or share them."""

    request: Request
    own_chains: bool
    own_emissions: bool

    @property
    def owns(self) -> tuple[bool, ...]:
        """Which parts of the problem have an axis of series."""
        return *self[1:], *[True] * (len(Trellis._fields) - 2)

    @property
    def _multiplies_matrices(self) -> bool:
        semiring = self.request.semiring
        return isinstance(semiring, ScaledSemiring) and semiring.multiplies_matrices(1)

    def _changed(self, change: Callable[[Array], Any], problem: Trellis) -> Trellis:
        """With a change to each array that has an axis of series."""

        def of_part(own: bool, part: Any) -> Any:
            return jax.tree.map(lambda a: change(a) if own and eqx.is_array(a) else a, part)

        return Trellis(*map(of_part, self.owns, problem))

    def each(self, function: Callable, problem: Trellis, *more: Any) -> Any:
        """Map a function of one series' problem, and of its part of `more`."""
        if len(problem.length) == 1:  # XLA's sums are ten times slower with an axis of one
            one = self._changed(lambda array: array[0], problem)
            return jax.tree.map(lambda array: array[None], function(one, *_first(more)))
        axes: Any = (eqx.if_array(0) if own else None for own in self.owns)
        return eqx.filter_vmap(function, in_axes=(Trellis(*axes), *[0] * len(more)))(problem, *more)

    def like(self, problem: Trellis) -> Any:
        """The shapes of the results."""
        request, (series, length, _) = self.request, problem.rows.y.shape

        def stacked(like: Any, *rows: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((series, *rows, *like.shape), like.dtype)

        one = self._changed(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), problem)
        if request.finish is not None:
            return jax.tree.map(stacked, request.finish.like(one))
        like = partial(outputs.like, graph=request.semiring.graph, memory=one.emission.memory)
        return {n: stacked(like(n), *[length] * (n in outputs.ROW_BY_ROW)) for n in request.wanted}

    def solve(self, problem: Trellis) -> Any:
        """The results, on the schedule that suits the device and the shapes."""
        if grouping := self._accelerated(problem, unrolled=True):
            return self._in_parallel(problem, grouping)
        return self._in_safe_semiring(problem, lambda batch: batch._in_chunks(problem))

    def differentiable(self, problem: Trellis) -> Any:
        """The results, from loops that have a fixed length and no hints to the compiler."""
        if grouping := self._accelerated(problem, unrolled=False):
            return self._in_parallel(problem, grouping)
        layout = Layout.whole(*problem.rows.y.shape[:2])
        return self._in_safe_semiring(
            problem, lambda batch: batch._in_tiles(problem, layout, False)
        )

    def _accelerated(self, problem: Trellis, unrolled: bool) -> Grouping | None:
        graph, (series, length, _) = self.request.semiring.graph, problem.rows.y.shape
        if not platform.is_accelerator() or graph.states > parallel.MOST_STATES:
            return None
        # With many states the folded rows outweigh all else, while chunks need little memory.
        folded = series * length * graph.states**2 * float_dtype().itemsize // 2
        if graph.states > LARGEST_SLICED and folded > platform.device_memory() // 2:
            return None
        return Grouping.for_accelerator(graph, series, length, unrolled)

    def _in_chunks(self, problem: Trellis) -> Any:
        request, (series, length, _) = self.request, problem.rows.y.shape
        # Where chunks might rerun to no end, a few long series are folded as on an accelerator.
        few = series * request.semiring.graph.states <= FOLDED_LANES and length >= SHORTEST_FOLDED
        if few and request.mixing in ("never", "unknown") and "path" not in request.wanted:
            known = self._replace(request=dataclasses.replace(request, mixing="never"))
            return known._in_parallel(problem, Grouping.for_cpu(length))
        return self._in_panels(problem, cpu=not platform.is_accelerator())

    def _in_safe_semiring(self, problem: Trellis, run: Callable[["_Batch"], Any]) -> Any:
        if (request := self.request).mixing != "unknown":
            return run(self)
        scaled = dataclasses.replace(
            request, semiring=ScaledSemiring(request.semiring.graph), mixing="dense"
        )
        logs = lax.stop_gradient(self.each(lambda one: one.chain.log_transitions(None), problem))
        return if_any(
            logs < np.log(smallest_scaled_transition(logs.dtype)),
            lambda: run(self),
            lambda: run(self._replace(request=scaled)),
        )

    def _finished(self, problem: Trellis, found: dict[str, Array]) -> Any:
        if (finish := self.request.finish) is None:
            return found
        series, length, channels = problem.rows.y.shape
        most = CACHED_VALUES // (length * channels * self.request.semiring.graph.regimes)
        if platform.is_accelerator() or open_mesh(problem.rows) is not None:
            most = series
        return self._by_panel(
            lambda part, found: self.each(finish, part, found), max(most, 1), problem, found
        )

    def _in_parallel(self, problem: Trellis, grouping: Grouping) -> Any:
        def run(batch: _Batch) -> dict[str, Array]:
            one = partial(parallel.run, batch.request.semiring, batch.request.wanted, grouping)
            return self.each(one, problem)

        found, length = self._in_safe_semiring(problem, run), problem.rows.y.shape[1]
        found = jax.vmap(partial(parallel.in_order, grouping=grouping, length=length))(found)
        return self._finished(problem, found)

    def _in_tiles(self, problem: Trellis, layout: Layout, hints: bool) -> Any:
        request = self.request
        passes = ForwardBackward(
            problem, request.semiring, layout, *self[1:], hints, request.wanted
        )
        return self._finished(problem, passes.run())

    def _in_panels(self, problem: Trellis, cpu: bool) -> Any:
        series, length, _ = problem.rows.y.shape
        if series == 1 and any(self[1:]):
            chain, emission, *_ = self._changed(lambda array: array[0], problem)
            shared = problem._replace(chain=chain, emission=emission)
            return _Batch(self.request, False, False)._in_panels(shared, cpu)
        layout = self._layout(problem, cpu)
        # Chunks of one series share its transitions, so each step is one product of matrices.
        alone = cpu and self._multiplies_matrices and self.own_chains and length >= SHORTEST_ALONE
        if alone and open_mesh(problem.rows) is None:
            return self._by_panel(lambda part: self._in_panels(part, cpu), 1, problem)
        if layout.panel == series:
            return self._in_tiles(problem, layout, cpu)
        return self._by_panel(lambda part: self._in_panels(part, cpu), layout.panel, problem)

    def _by_panel(self, work: Callable, size: int, problem: Trellis, *more: Any) -> Any:
        """`work` on `size` series at a time, so that only its input and results leave the cache.

        Unlike `map_in_batches`, it leaves shared parts alone, and never copies a whole result.
        """
        if (series := len(problem.length)) <= size:
            return work(problem, *more)

        def visit(number: Array, results: Any) -> Any:
            # The last panel overlaps the one before it, and repeats some of its work.
            first = jnp.minimum(number * size, series - size)
            at: dict = {"start_index": first, "axis": 0, "allow_negative_indices": False}
            take = partial(lax.dynamic_slice_in_dim, slice_size=size, **at)
            found = work(self._changed(take, problem), *jax.tree.map(take, more))
            return jax.tree.map(partial(lax.dynamic_update_slice_in_dim, **at), results, found)

        blank = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.like(problem))
        return lax.fori_loop(np.int32(0), np.int32(-(-series // size)), visit, blank)

    def _layout(self, problem: Trellis, cpu: bool) -> Layout:
        request, (series, length, channels) = self.request, problem.rows.y.shape
        graph = request.semiring.graph
        shortest = length if request.mixing == "never" else problem.history.shape[1]
        per_row = max(graph.states, channels // 2)
        if not cpu:
            width = max(series, ACCELERATOR_LANES // -(-graph.states // 8))
            return Layout.tiled(series, length, width, ACCELERATOR_TILE // per_row, shortest)
        width = kernel_width(request.semiring, self.own_chains)
        if width < 16:
            width = max(1, min(256, 2**13 // graph.states))
        if self._multiplies_matrices:
            # A step's messages should stay in the L1 cache, and so should the lanes' own matrices.
            fitting = 2**14 // (graph.states * float_dtype().itemsize) // VECTOR * VECTOR
            width = min(width, VECTOR if self.own_chains else max(fitting, 64))
        if open_mesh(problem.rows) is not None:
            width = max(width, series)  # taking a sharded batch panel by panel would gather it
        tile = CPU_TILE * (2 if request.wanted == {"total"} else 1)
        return Layout.tiled(series, length, width, tile // min(per_row, 8), shortest)
