"""Back over a series with gaps. The filter's `shares` are the hidden states' reversed chain."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import larger, safe_log, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.core.engine import Length
from jaxhmm.inference.exact.forward_backward import paths
from jaxhmm.inference.exact.forward_backward.semirings import peak_of
from jaxhmm.inference.exact.gaps.filtering import Filtering


def smoothed(
    graph: Graph, found: Filtering, length: Length
) -> tuple[Float[Array, "rows states"], Float[Array, "rows states regimes"]]:
    """Given all rows: the probability of each row's hidden state, and of each transition out."""

    def back(later: Array, item: tuple[Array, Array]) -> tuple[Array, tuple]:
        shares, is_last = item
        pairs = jnp.where(is_last, 0, shares * graph.spread(later))
        probs = jnp.where(is_last, later, total(pairs, axis=1))
        probs /= total(probs)
        return probs, (probs, pairs)

    items = jnp.roll(found.shares, -1, 0), jnp.arange(len(found.shares)) >= length - 1
    return jax.lax.scan(back, jnp.exp(found.log_states[-1]), items, reverse=True)[1]


def best_path(graph: Graph, found: Filtering, length: Length) -> Int[Array, " rows"]:
    def forward(best: Array, shares: Array) -> tuple[Array, Array]:
        best = graph.merge(best[:, None] + safe_log(shares), lambda a: total(a, larger), -np.inf)
        return (best - peak_of(best),) * 2

    first = jnp.zeros_like(found.log_states[:1])
    best = jnp.concatenate([first, jax.lax.scan(forward, first[0], found.shares[1:])[1]])
    return paths.best(graph, *_reversed_chain(found, length, best), length)


def drawn_paths(graph: Graph, found: Filtering, length: Length, uniforms: Array) -> Array:
    return paths.drawn(graph, *_reversed_chain(found, length, 0.0), length, uniforms)


def _reversed_chain(found: Filtering, length: Length, logs: Array | float) -> tuple[Array, Array]:
    """As `paths` takes a filter: `logs`, with the last row's distribution; and the transitions."""
    is_last = jnp.arange(len(found.shares))[:, None] >= length - 1
    out_of = jnp.moveaxis(jnp.roll(safe_log(found.shares), -1, 0), 0, -1)
    return (logs + jnp.where(is_last, found.log_states, 0)).T, out_of
