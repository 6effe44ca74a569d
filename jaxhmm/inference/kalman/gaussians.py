"""The Kalman step and the merge, on arrays that are laid out as `lanes` describes.

A row's channels are taken one at a time, so nothing is inverted and a missing one is skipped.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import larger, safe_log, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.inference.kalman import lanes
from jaxhmm.inference.kalman.lanes import NEW, OLD, applied, dot, outer, product, transposed
from jaxhmm.systems.base import Assumptions, Equations

ROUNDING = 32  # times the precision: a result that is smaller than this share of its terms is 0


class Gaussians(NamedTuple):
    """States of covariance `cov + wide @ wide.T` or, where `is_flat`, any multiple of that part.

    What is left of a diffuse or wide start stays apart, since a sum would round the noise away. A
    value that sees it takes one column out of `wide` (after Koopman 1997).
    """

    mean: Array
    cov: Array
    wide: Array | None = None
    is_flat: Any = None  # given with `wide`


class IndependentChannels(NamedTuple):
    """A row whose channels have independent noise."""

    loading: Array
    variance: Array
    value: Array  # less its intercept; 0 where it is missing
    seen: Array


class Reduction(NamedTuple):
    """How a value changed `wide`."""

    direction: Array  # of the column that was taken out, among the old ones
    rotation: Array  # from the new columns to the old
    gain: Array  # of that column's coefficient
    leftover: Array  # what that column still adds to the state
    share: Array  # of the value's variance that is not from `wide`


class Update(NamedTuple):
    """What the smoother needs of one value."""

    loading: Array
    error: Array
    precision: Array  # of the error; 0 for a value that adds no evidence
    gain: Array
    reduction: Reduction | None


def stepped(
    state: Gaussians, row: Equations, y: Array, assumptions: Assumptions
) -> tuple[Gaussians, Array, Update]:
    """The states after a row, its log density under each, and each value's part in that."""

    def step(state: Gaussians, row: Equations, channels: IndependentChannels) -> tuple:
        return _updated(predicted(state, row), channels, assumptions)

    given = state, row, _independent(row, y, assumptions.diagonal)
    steps = math.prod(np.broadcast_shapes(*(a.shape[OLD:] for a in jax.tree.leaves(given))))
    # What is longer is vectorised. But the steps from a wide start depend on each other.
    if len(state.mean) > max(steps, lanes.WRITTEN_OUT) and state.wide is None:
        return lanes.matrices_last(step)(*given)
    return step(*given)


def _settled(cov: Array) -> Array:
    """A large one is better fused into its next use, which saves a pass over it."""
    return xla.settled(cov) if lanes.is_small(cov) else cov


def predicted(state: Gaussians, row: Equations) -> Gaussians:
    # A part that is not symmetric would only grow.
    moved = _settled(product(row.dynamics, (state.cov + transposed(state.cov)) / 2))
    return state._replace(
        mean=row.state_intercept + applied(row.dynamics, state.mean),
        cov=row.state_cov + product(moved, transposed(row.dynamics)),
        wide=None if state.wide is None else product(row.dynamics, state.wide),
    )


def _independent(row: Equations, y: Array, is_diagonal: bool) -> IndependentChannels:
    """Each channel, less what the noise of those before it says of its own."""
    seen = ~jnp.isnan(y)
    value = jnp.where(seen, y, 0) - jnp.where(seen, row.intercept, 0)
    variance = lanes.diagonal(row.cov)
    if is_diagonal or len(y) == 1:
        return IndependentChannels(row.loading, variance, value, seen)
    places = np.arange(len(y))[:, None, None, None]

    def eliminate(
        rest: tuple, item: tuple[Array, Array, Array]
    ) -> tuple[tuple, IndependentChannels]:
        (loading, cov, value), (place, whole, is_seen) = rest, item
        pivot = cov[place, place]
        noisy = pivot > _rounding(whole)
        kept = (places > place) & is_seen & noisy
        share = jnp.where(kept, cov[place] / jnp.where(noisy, pivot, 1), 0)
        own = IndependentChannels(loading[place], jnp.where(noisy, pivot, 0), value[place], is_seen)
        loading, cov = loading - outer(share, own.loading), cov - outer(share, cov[place])
        return (loading, cov, value - share * own.value), own

    items = np.arange(len(y), dtype=np.int32), variance, seen
    return lanes.in_turn(eliminate, (row.loading, row.cov, value), items)[1]


def _updated(
    state: Gaussians, channels: IndependentChannels, assumptions: Assumptions
) -> tuple[Gaussians, Array, Update]:
    state = xla.settled(state) if lanes.is_small(state.mean) else state
    variances = None if assumptions.noisy else lanes.diagonal(state.cov)
    absorb, none = partial(_absorb, variances), jnp.zeros((1, 1, 1), state.mean.dtype)
    (state, log_density), updates = lanes.in_turn(absorb, (state, none), channels)
    return state, log_density, updates


def _absorb(
    variances: Array | None, carry: tuple[Gaussians, Array], channel: IndependentChannels
) -> tuple[tuple[Gaussians, Array], Update]:
    """`variances` are the state's before the row, if a channel may lack noise of its own."""
    (state, log_density), (loading, noise, value, seen) = carry, channel
    covariance = xla.settled(dot(loading, state.cov))
    explained = dot(loading, covariance)
    variance, error = (
        jnp.where(explained < 0, 0, explained) + noise,
        value - dot(loading, state.mean),
    )
    counts, contradicts = seen, None
    if variances is not None:
        # A value that is known already says nothing, unless it is not what it must be.
        least = _rounding(dot(loading**2, variances))
        counts &= (noise > 0) | ~(variance <= least)
        slack = 1e3 * least + _rounding(dot(abs(loading), abs(state.mean))) ** 2
        contradicts = seen & ~counts & (error**2 > slack)
    if state.wide is None:
        whole = jnp.where(counts, variance, 1)
        precision, scored, reduction = jnp.where(counts, 1 / whole, 0), counts, None
        gain = covariance * precision
    else:
        wide, column, size, direction, rotation = _without_column(state.wide, loading, seen)
        reaches = size > 0
        is_flat, counts = reaches & state.is_flat, counts | reaches
        whole = jnp.where(counts, size**2 + jnp.where(is_flat, 0, variance), 1)
        precision = jnp.where(counts & ~is_flat, 1 / whole, 0)
        gain = column * size / whole + covariance * precision
        leftover = (column * variance - covariance * size) / whole
        reduction = Reduction(direction, rotation, size / whole, leftover, variance / whole)
        # A flat prior gives no density, so there is nothing to compare the regimes by.
        scored = counts & ~total(total(is_flat, jnp.logical_or, OLD), jnp.logical_or, NEW)
        contradicts = None if contradicts is None else contradicts & ~reaches
        state = state._replace(wide=wide)
    gain = xla.settled(gain)
    cov = state.cov - outer(gain, covariance)
    if reduction is not None or cov.dtype == np.float32:
        # Joseph's form, which holds for any gain, and does not cancel if the noise is small.
        cov -= outer(applied(cov, loading) - noise * gain, gain)
    if reduction is not None:
        cov += jnp.where(state.is_flat, 0, outer(reduction.leftover, reduction.leftover))
    term = jnp.where(scored, (error**2 * precision + jnp.log(math.tau * whole)) / 2, 0)
    term = term if contradicts is None else jnp.where(contradicts, jnp.inf, term)
    state = state._replace(mean=state.mean + gain * error, cov=_settled(cov))
    return (state, log_density - term), Update(loading, error, precision, gain, reduction)


def _without_column(wide: Array, loading: Array, seen: Array) -> tuple[Array, ...]:
    """Rotate `wide` until a channel sees only one column, and drop that, so its rank falls exactly.

    Returns the rest, the column, how strongly the channel sees it, its direction among the old
    columns, and the rotation.
    """
    reach, norms = dot(loading, wide), dot(transposed(wide), transposed(wide))
    square = dot(reach, reach)
    reaches = seen & (square > _rounding(_rounding(dot(loading**2, norms))))
    size = jnp.sqrt(jnp.where(reaches, square, 1))
    direction = jnp.where(reaches, reach / size, 0)
    # Householder's reflection, onto the column that the channel sees most.
    places = np.arange(len(wide))[:, None, None, None]
    is_most = abs(direction) == total(abs(direction), larger)
    taken = reaches & (places == total(jnp.where(is_most, places, 0), larger))
    normal = direction + jnp.where(taken, jnp.where(direction < 0, -1, 1), 0)
    scale = 1 + total(jnp.where(taken, abs(direction), 0))
    rotation = jnp.where(taken, 0, lanes.identity(len(wide)) - outer(normal, normal) / scale)
    rest = jnp.where(taken, 0, wide - outer(applied(wide, normal), normal) / scale)
    rest = jnp.where(rest**2 > _rounding(_rounding(norms[:, None])), rest, 0)
    return rest, applied(wide, direction), jnp.where(reaches, size, 0), direction, rotation


def _rounding(size: Array) -> Array:
    return size * (ROUNDING * np.finfo(size.dtype).eps)


def shares_of(graph: Graph, log_flows: Array) -> tuple[Array, Array]:
    """The log of what flows into each state, and each transition's share of that."""
    peak = jax.lax.stop_gradient(lanes.gathered(graph, log_flows, larger, -np.inf))
    peak = jnp.where(peak == -np.inf, 0, peak)
    flows = jnp.exp(log_flows - lanes.spread(graph, peak))
    whole = lanes.gathered(graph, flows)
    return safe_log(whole) + peak, flows / lanes.spread(graph, jnp.where(whole == 0, 1, whole))


def merged(graph: Graph, shares: Array, parts: Gaussians) -> Gaussians:
    """For each state, the Gaussian with the moments of the `parts` that lead to it."""
    if graph.states == 1:
        return parts
    mean = lanes.gathered(graph, shares * parts.mean)
    offset = parts.mean - lanes.spread(graph, mean)
    cov = lanes.gathered(graph, shares * (parts.cov + outer(offset, offset)))
    wide = parts.wide
    if wide is not None and wide.shape[OLD:-1] != (1, 1):
        # A sum of them could keep its rank for ever, so each state takes its likeliest part's.
        wide = lanes.gathered(graph, jnp.where(_is_largest(graph, shares), wide, 0))
    return Gaussians(mean, cov, wide, parts.is_flat)


def _is_largest(graph: Graph, shares: Array) -> Array:
    def peaks(values: Array) -> Array:
        return values == lanes.spread(graph, lanes.gathered(graph, values, larger))

    numbers = np.arange(1, graph.states + 1, dtype=shares.dtype)[:, None, None]
    return peaks(jnp.where(peaks(shares), numbers, 0))
