"""The chain over rows that have not been seen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import total
from jaxhmm.chains.graphs import Graph
from jaxhmm.inference.exact.forward_backward.paths import draw_index
from jaxhmm.inputs.series import Rows


class ChainAhead(NamedTuple):
    graph: Graph
    log_transitions: Callable[[Rows], Array]  # into a row

    def transitions(self, row: Rows) -> Float[Array, "states regimes"]:
        transitions = jnp.exp(self.log_transitions(row)[..., 0])
        return transitions / transitions.sum(1, keepdims=True)

    def push(self, values: Float[Array, "states ..."], row: Rows) -> Array:
        """Expectations jointly with a row's hidden state, as ones with that of the next, `row`."""
        transitions = self.transitions(row).reshape(self.graph.states, -1, *[1] * (values.ndim - 1))
        return self.graph.merge(values[:, None] * transitions, total, 0.0)

    def state_probs(self, first: Array, rows: Rows) -> Float[Array, "rows states"]:
        """From those of row 0."""

        def step(probs: Array, row: Rows, following: Rows, number: Array) -> tuple[Array, Array]:
            probs = probs / probs.sum()
            return self.push(probs, following), probs

        return over_rows(step, first, rows)[1]

    def by_regime(self, probs: Float[Array, "rows states"]) -> Float[Array, "rows regimes"]:
        return self.graph.to_regimes(probs.T, total).T

    def next_state(self, uniform: Array, state: Array, row: Rows) -> Int[Array, "..."]:
        return self.graph.successors()[state, draw_index(self.transitions(row)[state].T, uniform)]


def rows_at(rows: Rows, which: int | slice | Array) -> Rows:
    return jax.tree.map(lambda array: array[which], rows)


def next_rows(rows: Rows) -> Rows:
    """The row after each; after the last, any."""
    return jax.tree.map(lambda array: jnp.roll(array, -1, 0), rows)


def over_rows(
    step: Callable[[Any, Rows, Rows, Array], Any], carry: Any, rows: Rows, part: slice = slice(None)
) -> tuple[Any, Any]:
    """Scan `step(carry, row, next row, number)` over a `part` of the rows."""
    items = jax.tree.map(lambda a: a[part], (rows, next_rows(rows), jnp.arange(len(rows.y))))
    return jax.lax.scan(lambda carry, item: step(carry, *item), carry, items)


def exog_of(row: Rows) -> Array:
    return jnp.zeros(0) if row.exog is None else row.exog
