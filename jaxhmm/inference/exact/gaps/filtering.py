"""The filter of a series with gaps. Only the rows near a gap take Kim's step."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import lanewise, platform, xla
from jaxhmm.backend.numerics import (
    UNROLLED,
    if_any,
    larger,
    safe_log,
    select,
    total,
    zero_where,
)
from jaxhmm.chains.graphs import Graph
from jaxhmm.core.parameters import Block
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import Window
from jaxhmm.inference.exact.forward_backward.evidence import labelled
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, peak_of
from jaxhmm.inference.exact.gaps.gaussians import Lags, PairRegression, PartRow
from jaxhmm.inference.exact.gaps.parts import LinearPart, Scoring, linear_parts, n_whole_in, split
from jaxhmm.inputs.series import Rows

MOST_KEPT = 2**24  # numbers that a gradient keeps of one series' rows, before it goes in blocks


class UnknownLags(Block):
    """What a belief holds beside the last rows: `Lags` for each autoregression and hidden state."""

    in_gap: Bool[Array, ""]  # as in `Scoring`; if not, the `Lags` are 0
    waiting: Int[Array, " channels"]
    means: tuple[Float[Array, "states size"], ...]
    roots: tuple[Float[Array, "states size size"], ...]

    @classmethod
    def after(cls, emission: Emission, states: int, history: Array) -> "UnknownLags":
        """For a series that begins with the newest whole rows of `history`."""
        waiting = jnp.full(emission.n_channels, emission.order - n_whole_in(history))
        sizes = [part.emission.order * len(part.channels) for part in linear_parts(emission)]
        roots = tuple(jnp.zeros((states, size, size), history.dtype) for size in sizes)
        return cls(jnp.zeros((), bool), waiting, tuple(root[:, 0] for root in roots), roots)

    @property
    def lags(self) -> list[Lags]:
        return list(map(Lags, self.means, self.roots))


class GapRow(NamedTuple):
    table: Float[Array, " states"]  # of all that needs no unknown lag
    log_transitions: Any  # into it, if they differ by row
    is_first: Bool[Array, ""]  # of its series, so that no transition leads into it
    is_real: Bool[Array, ""]
    near_gap: Bool[Array, ""]
    in_gap: Bool[Array, ""]  # before it
    n_whole: Int[Array, ""]
    exog: Float[Array, " regressors"]
    parts: list[PartRow]


class GapSeries(NamedTuple):
    log_probs: Float[Array, " states"]  # of the row before
    lags: list[Lags]
    log_first: Float[Array, "states regimes"]  # flows that add up to a first row's distribution
    log_transitions: Any  # if all rows share them
    regressions: list[PairRegression]
    rows: GapRow


class Filtering(NamedTuple):
    """Of each row, but for the last field."""

    terms: Float[Array, " rows"]
    log_states: Float[Array, "rows states"]
    # Of each transition into it: its probability given the state that it leads to, and the rows so
    # far; and the row's log density given it, up to a constant.
    shares: Float[Array, "rows states regimes"]
    evidence: Float[Array, "rows states regimes"]
    predictions: Any  # each autoregression's mean and scale, where it took Kim's step
    lags: list[Lags]


@dataclasses.dataclass(frozen=True)
class GapFilter:
    graph: Graph
    wanted: tuple[str, ...]  # the fields of `Filtering`; the others are `None`

    def run(self, series: GapSeries) -> Filtering:
        if len(series.rows.table) == 1:
            return self._scan(series)
        given = jax.tree.map(lambda array: jnp.asarray(array)[..., None], series)
        kernel = not platform.is_accelerator() and self._is_small(series)
        found = lanewise.call(self._each_lane, given, repr(self), kernel, panel=1)
        return jax.tree.map(lambda array: array[..., 0], found)

    def _is_small(self, series: GapSeries) -> bool:
        """Whether every sum is written out, and no operation is large enough to be split."""

        def is_small(own: PairRegression) -> bool:
            pairs, channels, size = own.slopes.shape
            sources = 1 + size + channels * (1 + len(own.atoms))
            flops = 2 * pairs * (size + channels) * sources * channels
            return max(sources, own.exog.shape[-1]) <= UNROLLED and flops <= xla.KERNEL_FLOPS

        return self.graph.states <= UNROLLED // 2 and all(map(is_small, series.regressions))

    def _each_lane(self, series: GapSeries) -> Filtering:
        lanes = max(array.shape[-1] for array in jax.tree.leaves(series))
        if lanes == 1:
            found = self._scan(jax.tree.map(lambda array: array[..., 0], series))
            return jax.tree.map(lambda array: array[..., None], found)
        spread = jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lanes)), series)
        return jax.vmap(self._scan, -1, -1)(spread)

    def _scan(self, series: GapSeries) -> Filtering:
        step = jax.checkpoint(partial(self._step, series), prevent_cse=False)
        first, rows = (series.log_probs, series.lags), series.rows
        length = len(rows.table)
        kept = length * sum(own.root.size for own in series.lags)
        if kept <= MOST_KEPT and not (platform.is_accelerator() and length > 1):
            last, found = jax.lax.scan(step, first, rows)
        else:
            size = math.isqrt(length)
            last, found = jax.lax.scan(
                jax.checkpoint(partial(jax.lax.scan, step), prevent_cse=False),
                first,
                jax.tree.map(partial(_in_blocks, size), rows),
            )
            found = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:length], found)
        return found._replace(lags=last[1] if "lags" in self.wanted else None)

    def _step(self, series: GapSeries, before: tuple, row: GapRow) -> tuple[tuple, Filtering]:
        graph, (log_probs, lags) = self.graph, before
        into = series.log_transitions if row.log_transitions is None else row.log_transitions
        flows = jnp.where(row.is_first, series.log_first, log_probs[:, None] + into)
        table = graph.spread(row.table)

        def near_gap() -> tuple[Filtering, list[Lags]]:
            found = [
                regression.absorbed(_by_pair(graph, own), values, row.exog, row.in_gap, row.n_whole)
                for regression, own, values in zip(series.regressions, lags, row.parts, strict=True)
            ]
            evidence = sum(each.log_density for each in found).reshape(table.shape)  # type: ignore[union-attr]
            weighed = self._weighed(flows, table + jnp.where(row.near_gap, evidence, 0))
            merged = [
                regression.merged(graph, weighed.shares, each.lags)
                for regression, each in zip(series.regressions, found, strict=True)
            ]
            predictions = [(each.mean, each.scale) for each in found]
            return weighed._replace(predictions=predictions), select(row.near_gap, merged, lags)

        def exact() -> tuple[Filtering, list[Lags]]:
            blank = [(jnp.ones_like(own.intercept),) * 2 for own in series.regressions]
            return self._weighed(flows, table)._replace(predictions=blank), lags

        found, lags = if_any(row.near_gap, near_gap, exact)
        after = jnp.where(row.is_real, found.log_states, log_probs), lags
        found = found._replace(terms=jnp.where(row.is_real, found.terms, 0), log_states=after[0])
        return after, found._replace(**dict.fromkeys(set(found._fields) - set(self.wanted)))

    def _weighed(self, flows: Array, evidence: Float[Array, "states regimes"]) -> Filtering:
        graph, logs = self.graph, LogSemiring(self.graph)
        # Or an outlier's density would round the chain's part away.
        peak = peak_of(total(jnp.where(flows > -np.inf, evidence, -np.inf), larger))
        is_blank = total(total(evidence == 0, jnp.logical_and), jnp.logical_and)
        flows += evidence - peak
        log_states = graph.merge(flows, logs.add, -np.inf)
        shares, norm = jnp.exp(logs.divide(flows, graph.spread(log_states))), logs.add(log_states)
        term, log_states = zero_where(is_blank, norm + peak), logs.divide(log_states, norm)
        return Filtering(term, log_states, shares, evidence - peak, None, None)  # type: ignore[arg-type]


def _by_pair(graph: Graph, lags: Lags) -> Lags:
    return jax.tree.map(lambda array: jnp.repeat(array, graph.regimes, 0), lags)


def _in_blocks(size: int, array: Array) -> Array:
    """The rows that fill up the last block are not real."""
    padded = jnp.pad(array, [(0, -len(array) % size), *[(0, 0)] * (array.ndim - 1)])
    return padded.reshape(len(padded) // size, size, *array.shape[1:])


def laid_out(engine: Any, belief: Any, rows: Rows, length: Any, scoring: Scoring) -> GapSeries:
    """What the filter reads of an exact engine's series."""
    graph, emission, places = engine.graph, engine.emission, jnp.arange(len(rows.y))
    window = Window.of(rows, belief.history)
    y, lags = window.unmasked()
    is_real = places < length
    near_gap = (scoring.in_gap[:-1] | scoring.in_gap[1:]) & is_real
    others, emitted = split(emission, window._replace(observed=scoring.scored.T))
    exact = emission.log_table(window._replace(observed=window.observed & ~near_gap))
    table = labelled(graph, jnp.where(near_gap, others, exact), rows.labels).T

    def values(part: LinearPart, emitted: Array) -> PartRow:
        own, emitted = part.channels, (emitted & scoring.has_exog).T
        stacked = lags[: part.emission.order, own].reshape(-1, len(places))
        return PartRow(y[own].T, stacked.T, emitted, emitted & scoring.scored[:, own])

    parts = linear_parts(emission)
    each = list(map(values, parts, emitted))
    shared, by_row = None, engine.log_transitions_into(rows, belief.started)
    if rows.covariates is None:
        shared, by_row = by_row[0], None
    sources = graph.merge(jnp.ones((graph.states, graph.regimes), y.dtype), total, 0.0)
    first = engine.log_first(belief, None if rows.covariates is None else rows.covariates[0])
    first = graph.spread(first - safe_log(sources))
    is_first, before = (places == 0) & ~belief.started, (scoring.in_gap[:-1], scoring.n_whole[:-1])
    exog = jnp.zeros((len(places), 0), y.dtype) if rows.exog is None else rows.exog
    return GapSeries(
        belief.log_probs,
        belief.unknown.lags,
        first,
        shared,
        [PairRegression.of(part, graph) for part in parts],
        GapRow(table, by_row, is_first, is_real, near_gap, *before, exog, each),
    )
