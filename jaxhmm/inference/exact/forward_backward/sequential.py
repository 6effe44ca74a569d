"""The forward and backward passes over a batch of series, tile by tile."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import UNROLLED, float_dtype, matmul, quick_log, total, zero_where
from jaxhmm.inference.exact.forward_backward import outputs
from jaxhmm.inference.exact.forward_backward.evidence import TileReader
from jaxhmm.inference.exact.forward_backward.outputs import BACKWARD, ROW_BY_ROW
from jaxhmm.inference.exact.forward_backward.semirings import (
    LARGEST_SLICED,
    MOST_COMPARED,
    LogSemiring,
    MaxSemiring,
    ScaledSemiring,
    peak_of,
)
from jaxhmm.inference.exact.forward_backward.tiling import Pass, Tile, run_passes

# Two messages have met when they agree to this many roundings.
MEETING = {np.dtype(np.float32): 2.0**-19, np.dtype(np.float64): 2.0**-42}
# More lanes than this gain nothing, and their rows no longer transpose within the cache.
WIDEST_KERNEL = 64
FOLDS = 8


@dataclasses.dataclass
class ForwardBackward(TileReader):
    """Compute the `wanted` results of `outputs`."""

    wanted: frozenset[str]

    def run(self) -> dict[str, Array]:
        if (
            "counts" in self.wanted
            and isinstance(self.semiring, ScaledSemiring)
            and self.semiring.graph.regimes > LARGEST_SLICED
        ):
            return self._run_with_matrix_counts()
        layout, length = self.layout, self.problem.rows.y.shape[1]
        passes, names = [self._forward()], sorted(self.wanted)
        if self.wanted & BACKWARD:
            passes, names = [*passes, self._backward()], [*names, *self._scratch]
        found = run_passes(layout, passes, self._buffers(names), self.remaining, self._met)

        def by_series(name: str, buffer: Array) -> Array:
            if name in ROW_BY_ROW:
                return layout.join(buffer, length)
            slots = jnp.moveaxis(buffer, -1, 0).reshape(layout.series, -1, *buffer.shape[1:-1])
            if name == "final":
                return slots[jnp.arange(layout.series), (self.problem.length - 1) // layout.rows]
            return slots[:, 0] if name in outputs.OF_FIRST_ROW else slots.sum(1)

        return {name: by_series(name, found[name]) for name in self.wanted}

    def _run_with_matrix_counts(self) -> dict[str, Array]:
        """Two matrix products over the rows, in place of a product for each row and transition."""
        wanted = self.wanted - {"counts"} | {"filtered", "weights"}
        found = dataclasses.replace(self, wanted=wanted).run()
        transitions = self.problem.chain.transition  # type: ignore[attr-defined]
        before, later = found["filtered"][:, :-1], found["weights"][:, 1:]
        revisions = self.semiring.divide(later, matmul(before, transitions))
        found["counts"] = transitions * matmul(before.mT, revisions)
        return {name: found[name] for name in self.wanted}

    @cached_property
    def remaining(self) -> Array:
        return self.layout.per_lane(self.problem.length) - self.layout.offsets()

    def _buffers(self, names: Any) -> dict[str, Array]:
        layout, graph = self.layout, self.semiring.graph

        def zeros(name: str) -> Array:
            if name in self._scratch:
                shape = (layout.groups, layout.span, graph.states, layout.width)
                return jnp.zeros(shape, float_dtype())
            like = outputs.like(name, graph, self.problem.emission.memory)
            if name in ROW_BY_ROW:
                return jnp.zeros((layout.lanes, layout.span, *like.shape), like.dtype)
            return jnp.zeros((layout.blocks, *like.shape, layout.lanes), like.dtype)

        return {name: zeros(name) for name in names}

    def _store(self, tile: Tile, buffers: dict, values: dict[str, Callable[[], Array]]) -> dict:
        def store(name: str, buffer: Array) -> Array:
            if name in ROW_BY_ROW:
                return tile.write(buffer, values[name]())
            if name in self._scratch:
                return tile.stash(buffer, values[name]())
            return tile.note(buffer, values[name]())

        return buffers | {name: store(name, buffers[name]) for name in values if name in buffers}

    def _met(self, message: Array, earlier: Array) -> Array:
        close = self.semiring.close(message, earlier, MEETING[float_dtype()])
        # After an impossible or undefined row there is nothing left to get right.
        return close | ~total(message > self.semiring.zero, jnp.logical_or)

    def _scan(
        self, step: Callable, message: Any, transitions: Array, *inputs: Array, reverse: bool
    ) -> Any:
        """Run `step(row, message, transitions, *inputs)` over a tile's rows."""

        def loop(message: Array, transitions: Array, *inputs: Array) -> Any:
            def advance(carry: tuple, _: None) -> Any:
                row, message = carry
                own = _at(transitions, row, 2) if transitions.ndim == 4 else transitions
                message, found = step(row, message, own, *inputs)
                return (row + (-1 if reverse else 1), message), found

            rows = self.layout.rows
            first = (np.int32(rows - 1 if reverse else 0), message)
            (_, message), found = lax.scan(advance, first, length=rows, reverse=reverse)
            return message, found

        fits = self.layout.width <= kernel_width(self.semiring, self.own_chains)
        return (xla.one_kernel(loop) if self.hints and fits else loop)(
            message, transitions, *inputs
        )

    def _forward(self) -> Pass:
        semiring, layout = self.semiring, self.layout
        tables, transitions, remaining = self._tables(), self.transitions, self.remaining
        # Row 0's prior joins its evidence, since only logs can hold a prior with zeros.
        opens = layout.offsets() == 0
        log_prior = jnp.where(opens, layout.per_lane(self.problem.log_prior).T, 0)

        def step(row: Array, prior: Array, transitions: Array, evidence: Array) -> Any:
            filtered, norm = semiring.absorb(prior, _at(evidence, row, 1))
            return semiring.push(filtered, transitions), (filtered if keeps_rows else None, norm)

        def opened(table: Array, log_prior: Array) -> tuple[Array, Array]:
            first = table[:, : layout.width]
            return first + log_prior, outputs.is_blank(first)

        def body(tile: Tile, prior: Array, buffers: dict) -> tuple[Array, dict]:
            table = self._apart(lambda *at: tables(Tile(layout, *at)), *tile[1:3])
            opening = jnp.where(tile.row == 0, tile.of_lanes(log_prior, 1), 0)
            first, first_blank = self._apart(opened, table, opening)
            table = lax.dynamic_update_slice(table, first, (0, 0))
            peak = self._apart(peak_of, table)
            evidence = self._by_lane(self._apart(lambda t, p: semiring.encode(t - p), table, peak))
            prior, (filtered, norms) = self._scan(
                step, prior, transitions(tile), evidence, reverse=False
            )
            rows_left = tile.of_lanes(remaining)
            real = tile.row + jnp.arange(layout.rows, dtype=jnp.int32)[:, None] < rows_left

            def final() -> Array:
                last = jnp.clip(rows_left - 1 - tile.row, 0, layout.rows - 1)[None, None]
                return semiring.log(jnp.take_along_axis(filtered, last, 0, mode="clip")[0])

            def terms() -> Array:
                found = self._apart(partial(self._terms), norms.ravel(), peak, table)
                first = zero_where(first_blank, found[: layout.width])
                return self._by_lane(lax.dynamic_update_slice(found, first, (0,)))

            values = {
                "total": lambda: self._sum_terms(norms.ravel(), peak, real.ravel()),
                "terms": terms,
                "filtered": lambda: outputs.to_regimes(semiring.graph, semiring.plain(filtered)),
                "log_states": lambda: semiring.log(filtered),
                "evidence": lambda: evidence.swapaxes(0, 1),
                "final": final,
                "scratch": lambda: filtered,
            }
            return prior, self._store(tile, buffers, values)

        keeps_rows = bool(self.wanted - {"total", "terms"})
        return Pass(body, self._uninformed(), reverse=False)

    def _terms(self, norms: Float[Array, " cells"], peak: Array, table: Array) -> Array:
        quick = (
            self.hints and isinstance(self.semiring, ScaledSemiring) and norms.dtype == np.float64
        )
        terms = (quick_log if quick else self.semiring.log)(norms) + peak
        return zero_where(outputs.is_blank(table), terms)

    def _sum_terms(self, norms: Array, peak: Array, real: Array) -> Float[Array, " width"]:
        """Each lane's log-likelihood of its `real` rows in this tile. Arrays are flat."""
        semiring, width = self.semiring, self.layout.width
        norms, peak = jnp.where(real, norms, semiring.one), jnp.where(real, peak, 0)
        even = self.layout.rows // FOLDS * FOLDS * width * self.hints
        # One `log` for as many normalisers as cannot underflow together, and sums of slices, which
        # XLA runs several times faster than a reduction.
        together = FOLDS if norms.dtype == np.float64 else 2

        def folded(norms: Array, peak: Array) -> Array:
            products = total(norms[:even].reshape(together, FOLDS // together, -1), semiring.times)
            return total(semiring.log(products)) + total(peak[:even].reshape(FOLDS, -1))

        terms = semiring.log(norms[even:]) + peak[even:]
        if even:
            terms = jnp.concatenate([self._apart(folded, norms, peak), terms])
        return terms.reshape(-1, width).sum(0)

    def _uninformed(self) -> Array:
        shape = (self.semiring.graph.states, self.layout.lanes)
        return jnp.full(shape, self.semiring.one, float_dtype())

    @property
    def _reads_evidence(self) -> bool:
        """Whether the backward pass reads the evidence again. That saves one of its two products
        with the transitions, and is also right for states that the filter has ruled out."""
        semiring = self.semiring
        if isinstance(semiring, ScaledSemiring):
            return semiring.graph.regimes > LARGEST_SLICED
        return "slopes" in self.wanted or ("path" not in self.wanted and semiring.graph.width == 1)

    def _backward(self) -> Pass:
        semiring, graph = self.semiring, self.semiring.graph
        transitions, remaining = self.transitions, self.remaining
        scaled = isinstance(semiring, ScaledSemiring)
        # Added up while they are in registers, and multiplied by the transitions afterwards.
        adds_counts = scaled and self.hints and "counts" in self.wanted
        revises = self.wanted & outputs.FROM_REVISIONS
        keeps_revisions = revises - {"counts", "slopes"} if adds_counts else revises

        def from_smoothed(
            later: Array, transitions: Array, is_last: Array, filtered: Array
        ) -> tuple:
            smoothed = semiring.look_back(later, filtered, transitions, is_last)
            exact_sums = scaled and "smoothed" in self.wanted
            shown = semiring.divide(smoothed, semiring.add(smoothed)) if exact_sums else smoothed
            return smoothed, shown, lambda: semiring.revision(later, filtered, transitions)

        def from_evidence(later: Array, transitions: Array, is_last: Array, *given: Array) -> tuple:
            ahead = jnp.where(is_last, semiring.one, semiring.pull(later, transitions))
            smoothed, norm = semiring.absorb(given[0], ahead)
            return (
                semiring.absorb(ahead, given[1])[0],
                smoothed,
                lambda: semiring.divide(later, norm),
            )

        def step(
            row: Array, carry: tuple, transitions: Array, last_row: Array, *kept: Array
        ) -> Any:
            (later, sums), is_last, given = carry, row >= last_row, [_at(a, row, 0) for a in kept]
            look_back: Callable = from_evidence if self._reads_evidence else from_smoothed
            later, smoothed, revision = look_back(later, transitions, is_last, *given)
            revised: Any = revision() if revises else None
            if adds_counts:
                sums += given[0][:, None] * jnp.where(is_last, 0, revised)
            return (later, sums), (smoothed, revised if keeps_revisions else None)

        def path(smoothed: Array) -> Array:
            regimes = (np.arange(graph.states, dtype=np.int32) // graph.width)[:, None, None]
            chosen = jnp.where(smoothed.swapaxes(0, 1) == 0, regimes, 0)
            return total(chosen, unrolled=MOST_COMPARED).astype(jnp.int32)

        def body(tile: Tile, later: Array, buffers: dict) -> tuple[Array, dict]:
            kept = [tile.recall(buffers[name]) for name in self._scratch]
            own, last_row = transitions(tile), tile.of_lanes(remaining) - 1 - tile.row
            shape = (graph.states, graph.regimes, len(last_row))
            carry = later, jnp.zeros(shape, later.dtype) if adds_counts else None
            (later, sums), (smoothed, revisions) = self._scan(
                step, carry, own, last_row, *kept, reverse=True
            )
            own = jnp.moveaxis(own, 2, 0) if own.ndim == 4 else own[None]
            block = outputs.SmoothedBlock(
                semiring, kept[0], semiring.plain(smoothed), revisions, own, last_row
            )
            values = block.results(self.problem.emission.memory)
            if adds_counts:
                values["counts"] = lambda: sums * own[0]
            values["path"] = lambda: self._apart(path, smoothed)
            # Rounding would otherwise build up over a million rows.
            later = semiring.divide(later, semiring.add(later))
            return later, self._store(tile, buffers, values)

        start = self._uninformed()
        start = semiring.divide(start, semiring.add(start))
        return Pass(body, start, reverse=True)

    @property
    def _scratch(self) -> list[str]:
        """The buffers that the forward pass fills for the backward one."""
        return ["scratch", "evidence"] if self._reads_evidence else ["scratch"]


def kernel_width(semiring: LogSemiring, own_chains: bool) -> int:
    """The most lanes whose step fits in one kernel; 0 if it cannot be one."""
    graph = semiring.graph
    if graph.states > UNROLLED:
        return 0
    if isinstance(semiring, ScaledSemiring) and semiring.multiplies_matrices(1 + own_chains):
        return 0
    per_transition = {ScaledSemiring: 2, MaxSemiring: 4, LogSemiring: 12}[type(semiring)]
    lanes = xla.KERNEL_FLOPS // (graph.states * (per_transition * graph.regimes + 8))
    return min(WIDEST_KERNEL, 1 << (lanes.bit_length() - 1)) if lanes else 0


def _at(array: Array, place: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(array, place, axis, False, allow_negative_indices=False)
