"""What can be asked of the recursions, and how each result follows from their messages.

For one series of T rows, K regimes and S hidden states:

total       the log-likelihood
terms       (T,) its term for each row
filtered    (T, K) probabilities; `log_states` (T, S) their logs for each hidden state
final       (S,) the last row of `log_states`
smoothed    (T, K) probabilities; `weights` the same for each row of the emission's table
first       (S,) the smoothed distribution of row 0's hidden state
ahead       (S,) the log probability of the later rows given row 0's hidden state, plus a constant
pairs       (T, K, K) the probability of each transition out of each row
counts      (S, K) the expected number of transitions out of each hidden state
slopes      (S, K) the derivative of `total` in each transition probability that is exactly 0
path        (T,) the regimes on the best path, if the semiring is `MaxSemiring`
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, ScaledSemiring

ROW_BY_ROW = {"terms", "filtered", "log_states", "smoothed", "weights", "pairs", "path"}
OF_FIRST_ROW = {"first", "ahead"}
FROM_REVISIONS = {"ahead", "pairs", "counts", "slopes"}
BACKWARD = {"smoothed", "weights", "first", "path"} | FROM_REVISIONS

Messages = Float[Array, "rows states lanes"]
Results = dict[str, Callable[[], Array]]
"""Each result, to be traced only if it is wanted. Lanes are its last axis, and rows its first."""


def like(name: str, graph: Graph, memory: int) -> jax.ShapeDtypeStruct:
    """The shape of a result or, if it has rows, of one of them."""
    states, regimes = graph.states, graph.regimes
    shapes = {
        **dict.fromkeys(("total", "terms", "path"), ()),
        **dict.fromkeys(("filtered", "smoothed"), (regimes,)),
        **dict.fromkeys(("log_states", "final", "first", "ahead"), (states,)),
        **dict.fromkeys(("counts", "slopes"), (states, regimes)),
        "weights": (states if memory else regimes,),
        "pairs": (regimes, regimes),
    }
    return jax.ShapeDtypeStruct(shapes[name], np.int32 if name == "path" else float_dtype())


def is_blank(table: Float[Array, "states ..."]) -> Bool[Array, "..."]:
    """The rows that have no evidence."""
    return total(table == 0, jnp.logical_and)


def bounded_exp(logs: Array) -> Array:
    """A derivative at 0 can be of any size. It stays finite, so that 0 times it is still 0."""
    return jnp.exp(jnp.minimum(logs, 0.4 * float(np.log(np.finfo(logs.dtype).max))))


class SmoothedBlock(NamedTuple):
    """Some rows after both passes. `revisions` are smoothed over predicted, at the next row."""

    semiring: LogSemiring
    filtered: Messages
    smoothed: Messages  # in plain probabilities
    revisions: Messages
    transitions: Float[Array, "#rows states regimes #lanes"]
    last_row: Int[Array, " lanes"]  # of the series, counted from the block's first

    def results(self, memory: int) -> Results:
        semiring, graph = self.semiring, self.semiring.graph
        rows = jnp.arange(len(self.filtered), dtype=jnp.int32)[:, None, None]
        plain = self.smoothed

        def flows(transitions: Array, plain: Callable[[Array], Array] = semiring.plain) -> Array:
            ahead = semiring.times(transitions, jax.vmap(graph.spread)(self.revisions))
            each = plain(semiring.times(self.filtered[:, :, None], ahead))
            return jnp.where(rows[..., None] < self.last_row, each, 0)

        def weights() -> Array:
            each = plain if memory else to_regimes(graph, plain)
            return jnp.where(rows <= self.last_row, each, 0)

        def ahead() -> Array:
            logs = semiring.log(semiring.pull(self.revisions[0], self.transitions[0]))
            return jnp.where(self.last_row > 0, logs, 0)

        def slopes() -> Array:
            if isinstance(semiring, ScaledSemiring):  # which takes no chain with zeros
                return jnp.zeros((graph.states, graph.regimes, *self.last_row.shape), plain.dtype)
            return flows(jnp.zeros((), plain.dtype), bounded_exp).sum(0)

        return {
            "smoothed": lambda: to_regimes(graph, plain),
            "weights": weights,
            "first": lambda: plain[0],
            "ahead": ahead,
            "pairs": lambda: to_regimes(graph, flows(self.transitions)),
            "counts": lambda: flows(self.transitions).sum(0),
            "slopes": slopes,
        }


def to_regimes(graph: Graph, values: Float[Array, "rows states ..."]) -> Array:
    if graph.width == 1:
        return values
    return graph.to_regimes(values.swapaxes(0, 1), total).swapaxes(0, 1)
