"""What the recursions read: each tile's transitions and evidence, with lanes on the last axis."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend import xla
from jaxhmm.chains.base import Chain
from jaxhmm.chains.graphs import Graph
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import Window, stack_or_empty
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring
from jaxhmm.inference.exact.forward_backward.tiling import Layout, Tile
from jaxhmm.inputs.series import BLANK, Rows


class Trellis(NamedTuple):
    """What the recursions need, for one series or with a leading axis of series."""

    chain: Chain
    emission: Emission
    rows: Rows
    history: Float[Array, "order channels"]
    log_prior: Float[Array, " states"]  # of row 0
    length: Array
    # For the gradient, the same in plain probabilities: a log of 0 has no derivative.
    prior: Float[Array, " states"] | None = None


def log_transitions_of(chain: Chain, semiring: LogSemiring, covariates: Array | None) -> Array:
    """The chain's transitions from each hidden state, which the emission may have made more of."""
    return semiring.graph.to_states(chain.log_transitions(covariates))


def labelled(graph: Graph, logs: Float[Array, "_ rows"], labels: Array | None) -> Array:
    """An emission's table for each hidden state, without the states that a label rules out."""
    logs, regimes = graph.to_states(logs), np.arange(graph.states) // graph.width
    if labels is None:
        return logs
    return jnp.where((labels < 0) | (labels == regimes[:, None]), logs, -np.inf)


def log_table_of(problem: Trellis, graph: Graph) -> Float[Array, "states rows"]:
    """The log evidence of all the rows of one series."""
    window = problem.emission.window(problem.rows, problem.history)
    return labelled(graph, problem.emission.prepared().log_table(window), problem.rows.labels)


@dataclasses.dataclass
class TileReader:
    problem: Trellis
    semiring: LogSemiring
    layout: Layout
    own_chains: bool  # whether each series has its own, or all share one
    own_emissions: bool
    hints: bool  # whether to give XLA's CPU compiler its hints

    def _cut(
        self, array: Float[Array, "series length columns"], fill: Any, first: int = 0
    ) -> Array:
        """(lanes, span * columns), from row `first`. With no `fill`, the last row is repeated.

        XLA vectorises only the last axis, so a short one is merged.
        """
        layout, flat = self.layout, array[:, first:].reshape(len(array), -1)
        spare = layout.chunks * layout.span + first - array.shape[1]

        def padded(flat: Array, last: Array) -> Array:
            if fill is None:
                return jnp.hstack([flat, jnp.tile(last, spare)])
            return jnp.pad(flat, ((0, 0), (0, spare * last.shape[1])), constant_values=fill)

        return (self._apart(padded, flat, array[:, -1]) if spare else flat).reshape(
            layout.lanes, -1
        )

    def _read(self, tile: Tile, array: Array, own: bool = False, extra: int = 0) -> Array:
        """A tile of what `_cut` gave, and `extra` more rows, as (columns, rows * width). For a
        block of which each lane has its `own`, it is (width, columns, rows) instead."""
        layout = self.layout
        columns = array.shape[1] // (layout.span + extra)

        def read(array: Array, lane: Array, block: Array) -> Array:
            return Tile(layout, lane, block).read(array, columns, extra)

        def transposed(piece: Array) -> Array:
            piece = piece.reshape(layout.width, -1, columns)
            return (piece.mT if own else piece.T).ravel()

        shape = (layout.width, columns, -1) if own else (columns, -1)
        if layout.width == 1 or (own and columns == 1):
            return transposed(read(array, *tile[1:3])).reshape(shape)
        # First into the cache, and then flat, or XLA would only relabel the axes.
        return self._apart(transposed, self._apart(read, array, *tile[1:3])).reshape(shape)

    def _apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return (xla.apart(function) if self.hints else function)(*arguments)

    def _over_lanes(
        self, function: Callable, block: Any, own: bool, tile: Tile, *data: Any
    ) -> Float[Array, "... cells"]:
        """`function(block, *data)`, for data from `_read`."""
        if not own:
            return function(block, *data)
        arrays, rest = eqx.partition(block, eqx.is_array)
        each = jax.vmap(lambda arrays, *data: function(eqx.combine(arrays, rest), *data))
        # Each lane's rows lie together while they are scored, since only a last axis is vectorised.
        found = self._apart(each, jax.tree.map(tile.of_lanes, arrays), *data)
        flat = self._apart(lambda a: a.T.ravel(), found.reshape(len(found), -1))
        return flat.reshape(*found.shape[1:-1], -1)

    def _by_lane(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], self.layout.rows, self.layout.width)

    def _in_lanes(self, block: Any, own: bool) -> Any:
        def repeat(leaf: Any) -> Any:
            return self.layout.per_lane(leaf) if own and eqx.is_array(leaf) else leaf

        return jax.tree.map(repeat, block)

    @cached_property
    def transitions(self) -> Callable[[Tile], Array]:
        """Out of each row of a tile: (S, K, rows, width), or (S, K, width or 1) if fixed."""
        semiring, covariates = self.semiring, self.problem.rows.covariates
        chain, own = self._in_lanes(self.problem.chain, self.own_chains), self.own_chains

        def encoded(chain: Chain, covariates: Array | None = None) -> Array:
            return semiring.encode(log_transitions_of(chain, semiring, covariates))

        if covariates is not None:
            ahead = self._cut(covariates, None, 1)
            return lambda tile: self._by_lane(
                self._over_lanes(encoded, chain, own, tile, self._read(tile, ahead, own))
            )
        if own:
            each = jax.vmap(encoded, out_axes=-1)(chain)[:, :, 0]
            return lambda tile: tile.of_lanes(each, 2)
        shared = encoded(chain)
        return lambda tile: shared

    def _tables(self) -> Callable[[Tile], Array]:
        """A tile's log evidence: (S, rows * width)."""
        layout, graph, rows = self.layout, self.semiring.graph, self.problem.rows
        own = self.own_emissions
        prepare = eqx.filter_vmap(_prepared) if own else _prepared
        emission = self._in_lanes(prepare(self.problem.emission), own)
        y = self._cut(rows.y, BLANK.y)
        exog = None if rows.exog is None else self._cut(rows.exog, None)
        labels = None if rows.labels is None else self._cut(rows.labels[..., None], BLANK.labels)
        if order := self.problem.history.shape[1]:
            before = self.problem.history[:, ::-1].reshape(layout.series, 1, -1)
            if layout.chunks > 1:
                tails = y[:, -before.shape[2] :].reshape(layout.series, layout.chunks, -1)
                before = jnp.concatenate([before, tails[:, :-1]], 1)
            y = self._apart(jnp.hstack, [before.reshape(layout.lanes, -1), y])

        def score(emission: Any, values: Array, given: Array | None) -> Array:
            stride = 1 if own else layout.width
            starts = range(order * stride, -1, -stride)
            now, *lags = (values[:, start : start + layout.rows * stride] for start in starts)
            given = stack_or_empty([], now[0]) if given is None else given
            return emission.log_table(Window.masking(now, stack_or_empty(lags, now), given))

        def table(tile: Tile) -> Array:
            given = None if exog is None else self._read(tile, exog, own)
            logs = self._over_lanes(
                score, emission, own, tile, self._read(tile, y, own, order), given
            )
            return labelled(graph, logs, None if labels is None else self._read(tile, labels))

        return table


def _prepared(emission: Emission) -> Any:
    return emission.prepared()
