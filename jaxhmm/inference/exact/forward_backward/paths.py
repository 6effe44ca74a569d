"""Paths of hidden states: the best one, and draws.

Once each row has its uniform number, a step of a path is a map from states to states. Maps compose,
so an accelerator finds a path in parallel in time.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import UNROLLED, larger, total
from jaxhmm.chains.graphs import Graph

# A map costs as much as this many steps.
MOST_MAPPED_STATES = 32


def follow(
    step: Callable[[Array, Any], Array],
    first: Int[Array, ""],
    inputs: PyTree,
    states: int,
    reverse: bool = False,
) -> Int[Array, " rows"]:
    """The state after each row, where `step(state, a row of inputs)` is one of so many `states`."""

    def one_by_one(first: Array, inputs: Any) -> Array:
        return lax.scan(lambda *given: (step(*given),) * 2, first, inputs, reverse=reverse)[1]

    def by_maps(first: Array, inputs: Any) -> Array:
        each = jax.vmap(jax.vmap(step, (None, 0)), (0, None))
        maps = each(jnp.arange(states, dtype=jnp.int32), inputs).astype(jnp.int8)
        found = _composed(maps[:, ::-1] if reverse else maps, first.astype(jnp.int8))
        return (found[::-1] if reverse else found).astype(jnp.int32)

    if states > MOST_MAPPED_STATES:
        return one_by_one(first, inputs)
    return platform.by_platform(first, inputs, cpu=one_by_one, accelerator=by_maps)


def _composed(maps: Int[Array, "states rows"], first: Array) -> Int[Array, " rows"]:
    """Each row's state, from `first`: the odd rows' by composing pairs, and then the others'."""

    def applied(maps: Array, states: Array) -> Array:
        return lax.select_n(states, *(jnp.broadcast_to(each, states.shape) for each in maps))

    rows = maps.shape[1]
    if rows == 1:
        return applied(maps, first[None])
    maps = jnp.pad(maps, ((0, 0), (0, rows % 2)))
    odd = _composed(applied(maps[:, 1::2], maps[:, ::2]), first)
    even = applied(maps[:, ::2], jnp.concatenate([first[None], odd[:-1]]))
    return jnp.stack([even, odd], -1).ravel()[:rows]


def draw_index(probs: Float[Array, "choices ..."], uniform: Array) -> Int[Array, "..."]:
    """Invert the distribution function. A choice of probability zero is never drawn."""
    if len(probs) > UNROLLED:
        edges = jnp.cumsum(probs, 0)
        return jnp.sum((edges <= uniform * edges[-1]) & (edges < edges[-1]), 0, dtype=jnp.int32)
    *inner, whole = itertools.accumulate(probs)
    passed = (((edge <= uniform * whole) & (edge < whole)).astype(jnp.int32) for edge in inner)
    return reduce(jnp.add, passed, jnp.zeros_like(uniform * whole, jnp.int32))


def best(
    graph: Graph, log_states: Array, log_transitions: Array, length: Array
) -> Int[Array, " rows"]:
    """The regimes of Viterbi's path, from the filter in `MaxSemiring`."""

    def pick(logs: Array, _: None) -> Array:
        return lax.argmax(logs, 0, np.int32)

    return _backtrace(graph, pick, log_states, log_transitions, length, None)


def drawn(
    graph: Graph, log_states: Array, log_transitions: Array, length: Array, uniforms: Array
) -> Int[Array, "rows paths"]:
    """Backward sampling of regimes, from the filter and (rows, paths) uniform numbers."""

    def pick(logs: Array, uniform: Array) -> Array:
        return draw_index(jnp.exp(logs - total(logs, larger)), uniform)

    one = partial(_backtrace, graph, pick, log_states, log_transitions, length)
    return jax.vmap(one, 1, 1)(uniforms)


def _backtrace(
    graph: Graph,
    pick: Callable[[Array, Any], Array],
    log_states: Float[Array, "states rows"],
    log_transitions: Float[Array, "states regimes #rows"],  # out of each row
    length: Array,
    uniforms: Array | None,
) -> Int[Array, " rows"]:
    fixed, successors = log_transitions.shape[-1] == 1, graph.successors()

    def step(later: Array, item: tuple) -> Array:
        logs, own, is_last, uniform = item
        into = partial(lax.dynamic_index_in_dim, index=later // graph.width, axis=1, keepdims=False)
        leads = into(log_transitions[..., 0] if fixed else own)
        if graph.width > 1:
            leads = jnp.where(into(successors) == later, leads, -np.inf)
        return pick(logs + jnp.where(is_last, 0, leads), uniform)

    is_last = jnp.arange(log_states.shape[1]) >= length - 1
    inputs = (
        log_states.T,
        None if fixed else jnp.moveaxis(log_transitions, -1, 0),
        is_last,
        uniforms,
    )
    return follow(step, jnp.zeros((), jnp.int32), inputs, graph.states, reverse=True) // graph.width
