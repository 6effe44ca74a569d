"""Many small matrices at once: their own axes come first, and then (old state, new regime, lane).

XLA vectorises only the last axis, so that is where the series of a batch go. Any of the three may
have a length of 1, for what does not differ along it.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import matmul, total
from jaxhmm.chains.graphs import Graph

OLD, NEW = -3, -2
# Up to this size a product is faster written out, and above it as a call.
WRITTEN_OUT = 6
UNROLLED_CHANNELS = 4  # of a longer row, at a time


def is_small(array: Array) -> bool:
    return len(array) <= WRITTEN_OUT


def matrices_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, computed with the last three axes in front. It must not reduce along them."""

    def over(axis: int, inner: Callable[..., Any]) -> Callable[..., Any]:
        def to_front(array: Array) -> Array:
            return array if array.shape[axis] == 1 else array[None].swapaxes(0, axis)

        def mapped(*given: Any) -> Any:
            axes = jax.tree.map(lambda array: None if array.shape[axis] == 1 else 0, given)
            if not jax.tree.leaves(axes):
                return inner(*given)
            found = jax.vmap(inner, axes)(*jax.tree.map(to_front, given))
            return jax.tree.map(lambda array: array.swapaxes(0, axis)[0], found)

        return mapped

    return over(-1, over(NEW, over(OLD, function)))


def product(left: Array, right: Array) -> Array:
    if len(right) <= WRITTEN_OUT:
        return reduce(jnp.add, (left[:, place, None] * row for place, row in enumerate(right)))
    last = partial(jnp.moveaxis, source=(0, 1), destination=(-2, -1))
    return jnp.moveaxis(matmul(last(left), last(right)), (-2, -1), (0, 1))


def transposed(matrix: Array) -> Array:
    return matrix.swapaxes(0, 1)


def dot(left: Array, right: Array) -> Array:
    """Along the first axis."""
    if len(right) <= WRITTEN_OUT:
        return reduce(jnp.add, map(jnp.multiply, left, right))
    return jnp.sum((left[:, None] if left.ndim < right.ndim else left) * right, 0)


def applied(matrix: Array, vector: Array) -> Array:
    return dot(vector, transposed(matrix))


def outer(left: Array, right: Array) -> Array:
    return left[:, None] * right


def diagonal(matrix: Array) -> Array:
    return matrix.reshape(-1, *matrix.shape[2:])[:: len(matrix) + 1]


def identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=bool)[..., None, None, None]


def gathered(graph: Graph, flows: Array, add: Callable = jnp.add, zero: float = 0.0) -> Array:
    """Reduce the transitions that lead to each state, which is then on the axis of old states."""
    flows = jnp.broadcast_to(
        flows, (*flows.shape[:OLD], graph.states, graph.regimes, flows.shape[-1])
    )
    if graph.width == 1:
        return total(flows, add, OLD)[..., None, :]
    merged = graph.merge(jnp.moveaxis(flows, (OLD, NEW), (0, 1)), partial(total, combine=add), zero)
    return jnp.moveaxis(merged, 0, -2)[..., None, :]


def spread(graph: Graph, values: Array) -> Array:
    """For each transition, the value of the state that it leads to."""
    if graph.width == 1 or values.shape[OLD] == 1:
        return values.swapaxes(OLD, NEW)
    return jnp.moveaxis(graph.spread(jnp.moveaxis(values[..., 0, :], -2, 0)), (0, 1), (OLD, NEW))


def by_state(graph: Graph, values: Array) -> Array:
    """Values of the new regimes, as those of their states."""
    values = values.swapaxes(OLD, NEW)
    return values if values.shape[OLD] == 1 else jnp.repeat(values, graph.width, OLD)


def in_turn(
    step: Callable[[Any, Any], tuple], carry: Any, items: Any, reverse: bool = False
) -> Any:
    """`lax.scan` over channels. Small work is written out, so each array keeps its least shape."""
    count = len(jax.tree.leaves(items)[0])
    small = all(map(is_small, jax.tree.leaves(carry)))
    if count > (WRITTEN_OUT if small else 1):
        unroll = UNROLLED_CHANNELS if small else 1
        return jax.lax.scan(
            step, widened(step, carry, items), items, reverse=reverse, unroll=unroll
        )
    found = {}
    for place in range(count)[:: -1 if reverse else 1]:
        carry, found[place] = step(carry, jax.tree.map(lambda a, at=place: a[at], items))
    return carry, jax.tree.map(_stacked, *map(found.get, range(count)))


def widened(step: Callable[[Any, Any], tuple], carry: Any, items: Any) -> Any:
    """`carry` in the shapes that it has after some steps."""

    def twice(carry: Any, items: Any) -> Any:
        first = jax.tree.map(lambda array: array[0], items)
        return step(step(carry, first)[0], first)[0]

    after = jax.eval_shape(twice, carry, items)
    return jax.tree.map(lambda array, like: jnp.broadcast_to(array, like.shape), carry, after)


def _stacked(*arrays: Array) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*arrays))
