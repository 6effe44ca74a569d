"""The smoother: it runs back over the filter's steps and merges.

What later rows say of a state is kept as the gradient and the curvature of their log density
(Bryson and Frazier's form), so no covariance is inverted and any may be singular. Undoing a merge
weighs each part by how well it foresaw those rows, as expectation correction does (Barber 2006).
Kim's (1994) smoother leaves that out.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import select
from jaxhmm.chains.graphs import Graph
from jaxhmm.inference.kalman import gaussians, lanes
from jaxhmm.inference.kalman.collapsing import Collapsed, Collapsing, Series, Step, StepInputs
from jaxhmm.inference.kalman.gaussians import Gaussians, Update
from jaxhmm.inference.kalman.lanes import NEW, applied, dot, outer, product, transposed


class Later(NamedTuple):
    """With M = [cov, wide], later rows add M @ gradient to a state's mean, and
    M @ (scatter - curvature) @ M.T to its `cov`."""

    gradient: Array
    curvature: Array
    scatter: Array  # of the gradient, over the later regimes; apart, so `curvature` stays definite

    def mapped(self, change: "Change") -> "Later":
        both = (transposed(change(transposed(change(matrix)))) for matrix in self[1:])
        return Later(change(self.gradient[:, None])[:, 0], *both)


class Change(NamedTuple):
    """The matrix `base - left @ right`, where `base` is the identity if it is `None`."""

    left: Array | None = None
    right: Array | None = None
    base: Array | None = None

    def __call__(self, matrix: Array) -> Array:
        found = matrix if self.base is None else product(self.base, matrix)
        if self.left is None or self.right is None:
            return found
        return found - product(self.left, product(self.right, matrix))


def smoothed(
    collapsing: Collapsing, befores: Collapsed, last: Collapsed, series: Series, flat_scale: Array
) -> tuple[Array, Gaussians]:
    """Each row's probability and Gaussian in each hidden state, given all rows.

    `befores` are the filter's results before each row. What no row has seen of a flat start gets
    `flat_scale` times its covariance.
    """
    graph = collapsing.graph

    def back(carry: tuple[Array, Later], item: tuple[Collapsed, StepInputs]) -> tuple[tuple, tuple]:
        (probs, later), row = carry, series.row(item[1])
        step = collapsing.step(item[0], row)
        found = probs, _revised(step.after.state, later)
        if collapsing.method == "imm":
            later = _before_step(later, step)
        later, log_weights = _before_merge(graph, later, step)
        if collapsing.method == "kim":
            later = _before_step(later, step)
        shares = gaussians.shares_of(graph, step.log_flows + log_weights)[1]
        return select(
            row.is_real, _by_old(shares * lanes.spread(graph, probs), later), carry
        ), found

    first, items = (
        (jnp.exp(last.log_probs), _nothing(last.state, flat_scale)),
        (befores, series.by_row),
    )
    return jax.lax.scan(back, lanes.widened(back, first, items), items, reverse=True)[1]


def _nothing(state: Gaussians, flat_scale: Array) -> Later:
    size = len(state.mean) * (1 if state.wide is None else 2)
    zeros = jnp.zeros((size, size, 1, 1, 1), state.mean.dtype)
    is_wide = lanes.identity(size) & (np.arange(size) >= len(state.mean))[:, None, None, None]
    return Later(zeros[0], zeros, zeros + is_wide * flat_scale)


def _joined(*arrays: Array, axis: int = 0) -> Array:
    shape = np.broadcast_shapes(*(array.shape[-3:] for array in arrays))
    return jnp.concatenate([jnp.broadcast_to(a, a.shape[:-3] + shape) for a in arrays], axis)


def _revised(state: Gaussians, later: Later) -> Gaussians:
    reach = state.cov if state.wide is None else _joined(state.cov, state.wide, axis=1)
    change = product(product(reach, later.scatter - later.curvature), transposed(reach))
    return Gaussians(state.mean + applied(reach, later.gradient), state.cov + change)


def _blocks(first: Any, second: Any) -> Array:
    """Two square matrices along the diagonal of one."""
    return _joined(_joined(first, 0 * first, axis=1), _joined(0 * second, second, axis=1))


def _before_step(later: Later, step: Step) -> Later:
    later = lanes.in_turn(_before_value, later, step.updates, reverse=True)[0]
    back = transposed(step.equations.dynamics)
    if step.updates.reduction is not None:
        back = _blocks(back, lanes.identity(len(back)).astype(back.dtype))
    return later.mapped(Change(base=back))


def _before_value(later: Later, update: Update) -> tuple[Later, None]:
    loading, error, precision, gain, reduction = update
    if reduction is None:
        change, gains = Change(loading[:, None], gain[None]), loading * precision
        added = outer(loading, gains)
    else:
        direction, rotation, wide_gain, leftover, share = reduction
        own, column = _joined(loading, 0 * direction), _joined(0 * loading, direction)
        right = _joined(gain[None], -leftover[None])
        change = Change(
            _joined(own[:, None], column[:, None], axis=1),
            _joined(right, 0 * right, axis=1),
            _blocks(lanes.identity(len(gain)).astype(gain.dtype), rotation),
        )
        gains = own * precision + column * wide_gain
        added = outer(own, gains) + outer(column, own * wide_gain - column * share)
    gradient, curvature, scatter = later.mapped(change)
    return Later(gradient + gains * error, curvature + added, scatter), None


def _before_merge(graph: Graph, later: Later, step: Step) -> tuple[Later, Array | float]:
    """What later rows say of each part, and their log density given it, up to a constant."""
    if graph.states == 1:
        return later, 0.0
    later = jax.tree.map(lambda array: lanes.spread(graph, array), later)
    offset = step.parts.mean - lanes.spread(graph, step.merged.mean)
    excess = step.parts.cov - lanes.spread(graph, step.merged.cov)
    size = len(offset)
    columns = later.curvature[:, :size]
    damped, log_determinant = _solved(
        lanes.identity(size) + product(excess, columns[:size]), excess
    )
    moved = later.gradient - applied(columns, offset)
    log_weights = dot(later.gradient[:size] + moved[:size], offset) - log_determinant
    log_weights = (log_weights + dot(moved[:size], applied(damped, moved[:size]))) / 2
    picks = lanes.identity(len(moved))[:size].astype(moved.dtype)
    change = Change(product(columns, damped), jnp.asarray(picks))
    gradient, _, scatter = later._replace(gradient=moved).mapped(change)
    own = Later(gradient, change(later.curvature), scatter)
    # Rows that would pin a part down exactly give no density; such parts keep Kim's weights.
    fine = jnp.isfinite(log_weights) | (step.log_flows == -np.inf)
    fine = lanes.spread(graph, lanes.gathered(graph, ~fine, jnp.logical_or, False) == 0)
    fine &= jnp.isfinite(log_weights)
    return select(fine, own, later), jnp.where(fine, log_weights, 0)


def _solved(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination with pivots; and the log of the determinant's size."""
    size = len(matrix)
    places = jnp.arange(size)[:, None, None, None]

    def eliminate(both: Array, place: Array) -> tuple[Array, Array]:
        best = jnp.where(places >= place, abs(both[:, place]), -1).argmax(0)
        row = jnp.take_along_axis(both, best[None, None], 0)[0]
        both = jnp.where((places == best)[:, None], both[place], both)
        both -= outer(both[:, place], row / row[place])
        return jnp.where((places == place)[:, None], row / row[place], both), row[place]

    both, pivots = jax.lax.scan(eliminate, _joined(matrix, right, axis=1), jnp.arange(size))
    return both[:, size:], jnp.log(abs(pivots)).sum(0)


def _by_old(pairs: Array, later: Later) -> tuple[Array, Later]:
    """Each old state's probability, and the moments of what its transitions say."""
    probs = pairs.sum(NEW, keepdims=True)
    shares = pairs / jnp.where(probs > 0, probs, 1)

    def mean(values: Array) -> Array:
        return jnp.where(shares > 0, shares * values, 0).sum(NEW, keepdims=True)

    offset = later.gradient - (gradient := mean(later.gradient))
    return probs, Later(
        gradient, mean(later.curvature), mean(later.scatter + outer(offset, offset))
    )
