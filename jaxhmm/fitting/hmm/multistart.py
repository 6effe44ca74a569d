"""Many short climbs from different starts, and a polish of the best few."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import map_in_batches, matmul
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.core.unconstrained import Coordinates
from jaxhmm.emissions.gaussian import LinearEmission
from jaxhmm.emissions.hamilton import HamiltonAutoregression
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.fitting.hmm import degeneracy, initialise
from jaxhmm.fitting.hmm.em import EM_STEPS, Climber, Point, Sample
from jaxhmm.fitting.hmm.estimates import estimate_chain, estimate_emission, has_estimate

FINALISTS = 4
# The search ends when over this share of starts has settled within so many handovers of the top.
CONSENSUS, SAME_MAXIMUM = 2 / 3, 10
HOPELESS = 100
UNDEFINED = 100  # the fault of a start that failed, or has not run
# Restarts see at most about this many rows, in stretches, and this many values at once.
RESTART_ROWS, STRETCH, RESTART_VALUES = 2**14, 512, 2**24


class Winner(NamedTuple):
    point: Point
    gain: Array  # in log-likelihood over a single regime, if a start found that; else NaN
    trapped: Array  # whether a start that collapsed had climbed higher


class _Judged(NamedTuple):
    point: Point
    fault: Array


def restart(model: Any, climber: Climber, draws: Float[Array, "waves starts draws"]) -> Winner:
    """The best sound maximum. Waves of starts follow one another until most agree on it."""
    scout = climber._replace(sample=_excerpt(climber.sample, model.emission.blank_history()))
    features, whole = initialise.describe(scout.sample.window), scout.sample is climber.sample
    waves, size = draws.shape[:2]
    # Where EM cannot move every parameter, it cannot rank the starts either.
    ranks = (
        climber.em_helps(model)
        and not isinstance(model.chain, CovariateChain)
        and (isinstance(model.emission, LinearEmission) or not model.emission.n_exog)
    )

    def each(function: Any, items: Any, on: Climber) -> Any:
        values = model.chain.n_regimes * on.sample.window.y.size
        return map_in_batches(function, items, RESTART_VALUES // values)

    def agreed(values: Array, starts: Any) -> Array:
        best = jnp.max(values, where=~jnp.isnan(values), initial=-jnp.inf)
        return jnp.sum(values > best - SAME_MAXIMUM * scout.handover) > CONSENSUS * starts

    def climbing(carry: tuple[Array, Point]) -> Array:
        # The few starts that crawl along a plateau would take five times as long as the rest.
        steps, (_, values, _, settled) = carry
        leader_settled = settled[jnp.nanargmax(values)]
        done = settled.all() | (leader_settled & agreed(jnp.where(settled, values, jnp.nan), size))
        return (steps < EM_STEPS) & ~done

    def begin(item: tuple[Array, Array]) -> Point:
        return scout.unvisited(_start(model, scout, features, *item))

    def wave(carry: tuple[Array, _Judged]) -> tuple[Array, _Judged]:
        number, found = carry
        # The first start treats all regimes alike, so it stays a model of one regime.
        even = (jnp.arange(size) + number == 0) & (size > 2)
        points = each(begin, (draws[number], even), scout)
        if ranks:
            points = jax.lax.while_loop(
                climbing,
                lambda c: (c[0] + 1, each(scout.em_step, c[1], scout)),
                (jnp.zeros((), jnp.int32), points),
            )[1]
        else:
            points = each(scout.polish, points, scout)
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=number * size, axis=0)
        return number + 1, jax.tree.map(put, found, jax.vmap(partial(_judged, scout))(points))

    def disputed(carry: tuple[Array, _Judged]) -> Array:
        number, (points, faults) = carry
        sound = jnp.where(faults < degeneracy.FEW_ROWS, points.log_likelihood, jnp.nan)
        return (number < waves) & ~agreed(sound, number * size)

    blank = _Judged(scout.unvisited(model), jnp.asarray(UNDEFINED, jnp.int32))
    blank = jax.tree.map(lambda a: jnp.broadcast_to(a, (waves * size, *a.shape)), blank)
    found = jax.lax.while_loop(disputed, wave, (jnp.zeros((), jnp.int32), blank))[1]
    comparable = whole and size > 2 and climber.sample.rows.labels is None
    single = found.point.log_likelihood[0] if comparable else jnp.nan
    trapped = _trapped(found)

    def finish(point: Point) -> _Judged:
        point = climber.em(point.model) if ranks and not whole else point
        return _judged(climber, climber.polish(point))

    if ranks or not whole:
        found = each(finish, _best(found, FINALISTS if whole else 2, climber.handover), climber)
    best = jax.tree.map(lambda leaf: leaf[0], _best(found, 1, climber.handover))
    return Winner(best, best.log_likelihood - single, trapped | _trapped(found))


def _excerpt(sample: Sample, history: Array) -> Sample:
    """Stretches spread evenly over the real rows, if there are too many for restarts."""
    series, length = sample.rows.y.shape[:2]
    if series * length <= 2 * RESTART_ROWS:
        return sample
    size = min(STRETCH, length)
    count = RESTART_ROWS // size
    ends = jnp.cumsum(sample.lengths)
    places = ((jnp.arange(count) + 0.5) / count * ends[-1]).astype(jnp.int32)
    which = jnp.sum(ends <= places[:, None], 1)
    lengths = sample.lengths[which]
    first = jnp.clip(
        places - (ends[which] - lengths) - size // 2, 0, jnp.maximum(lengths - size, 0)
    )
    rows = jax.tree.map(lambda a: a[which[:, None], first[:, None] + jnp.arange(size)], sample.rows)
    return Sample.of(rows, jnp.minimum(lengths, size), history)


def _start(model: Any, climber: Climber, features: Array, draws: Array, even: Array) -> Any:
    """A model estimated from one random sharing of the rows; if `even`, from an equal one."""
    window, rules, regimes = climber.sample.window, climber.rules, model.chain.n_regimes
    weights = jnp.where(
        even, 1 / regimes, initialise.share_rows(features, window.usable, regimes, draws)
    )
    if climber.sample.rows.labels is not None:
        allowed = climber.sample.rows.allowed(regimes).reshape(-1, regimes).T
        weights = initialise.with_labels(weights, allowed, draws)
    weights = jnp.where(window.usable, weights, 0)

    chain, moves = model.chain, initialise.first_moves(regimes, draws)
    if isinstance(chain, CovariateChain):
        odds = jnp.log(moves / moves[0, 0])
        chain = chain.replace(
            intercept=jnp.where(rules.held["chain.intercept"], chain.intercept, odds)
        )
    chain = estimate_chain(chain, moves, jnp.ones(regimes), rules)
    emission = model.emission
    if isinstance(emission, HamiltonAutoregression):
        free = rules._replace(
            held={}, shared={k: v for k, v in rules.shared.items() if k != "emission.mean"}
        )
        lagged = estimate_emission(emission.uncentred(), window, weights, free)
        seen = matmul(weights, window.observed.T.astype(weights.dtype)) + 1e-9
        mean = matmul(weights, jnp.where(window.observed, window.y, 0).T) / seen
        emission = emission.replace(
            mean=mean.reshape(emission.mean.shape), ar=lagged.ar, sd=lagged.sd, cov=lagged.cov
        )
    elif isinstance(emission, GaussianMixture):
        emission = _seeded_mixture(emission, climber, weights, draws)
    else:
        emission = estimate_emission(emission, window, weights, rules)
    start = model.replace(chain=chain, emission=emission)
    if has_estimate(emission) and not isinstance(emission, GaussianMixture):
        return start
    coordinates = Coordinates.of(model, rules.held, rules.shared)
    return coordinates.build(coordinates.at(start).free())


def _seeded_mixture(
    emission: GaussianMixture, climber: Climber, weights: Array, draws: Array
) -> Any:
    """Each regime's one Gaussian, with its components pulled apart in level or in width."""
    free = climber.rules._replace(held={}, shared={})
    alike = estimate_emission(emission, climber.sample.window, weights, free)
    scales = alike.components().linear().noise.scales().reshape(alike.mean.shape)
    ranks = np.linspace(-1, 1, emission.weights.shape[1]).reshape(-1, *[1] * (scales.ndim - 2))
    apart, wider = draws[1], 2 ** (ranks * (1 - draws[1])) * 0.8
    if alike.cov is None:
        return alike.replace(mean=alike.mean + apart * ranks * scales, sd=alike.sd * wider)
    return alike.replace(
        mean=alike.mean + apart * ranks * scales, cov=alike.cov * wider.reshape(-1, 1, 1) ** 2
    )


def _judged(climber: Climber, point: Point) -> _Judged:
    fault = degeneracy.judge(point.model, point.occupancy, climber.rules)
    finite = jnp.isfinite(point.log_likelihood)
    point = point._replace(log_likelihood=jnp.where(finite, point.log_likelihood, -jnp.inf))
    return _Judged(point, jnp.where(finite, fault, UNDEFINED).astype(jnp.int32))


def _trapped(found: _Judged) -> Array:
    return degeneracy.is_trap(found.fault[found.point.log_likelihood.argmax()])


def _best(found: _Judged, count: int, handover: Array) -> Point:
    """The soundest, and among those the highest; copies of one maximum come after the others."""
    values = found.point.log_likelihood
    if len(values) <= count:
        return found.point

    def take(ranks: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.argmax(jnp.where(ranks == ranks.min(), values, -jnp.inf))
        copies = jnp.abs(values - values[chosen]) < SAME_MAXIMUM * handover
        return (ranks | copies).at[chosen].set(4 * UNDEFINED), chosen

    chosen = jax.lax.scan(take, 2 * found.fault, length=count)[1]
    # They are polished together, so one with no hope would only keep the others waiting.
    hopeless = values[chosen] < values[chosen[0]] - HOPELESS * handover - 10
    chosen = jnp.where(hopeless | (found.fault[chosen] > found.fault[chosen[0]]), chosen[0], chosen)
    return jax.tree.map(lambda leaf: leaf[chosen], found.point)
