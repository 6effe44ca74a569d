"""A row's distribution as a mixture over regimes: exact wherever the emission gives the means."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import blank_if, map_in_batches, total
from jaxhmm.core.distributions import Ask, ByLevel, Draws, Levels
from jaxhmm.core.engine import FORECAST_PATHS, ROW_DRAWS
from jaxhmm.emissions.base import COUNT, Emission
from jaxhmm.emissions.continuous.circular import centred, circular_channels, mixed_moments
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Rows

SECANT_STEPS = 12
# Without a closed form, a shortfall sums the distribution function at so many points, down to
# where it is this share of the level.
POINTS, NEGLIGIBLE = 256, 1e-5
CPU_ROWS, ACCELERATOR_ROWS = 2**9, 2**13


def has_cdf(emission: Emission, exog: Array) -> bool:
    """An emission that has none refuses."""
    lags = emission.blank_history()
    try:
        jax.eval_shape(lambda: emission.cdf(jnp.zeros(emission.n_channels), lags, exog))
    except ValueError:
        return False
    return True


def as_draws(emission: Emission, values: Float[Array, "draws channels"]) -> Draws:
    return Draws(centred(values, circular_channels(emission)))


class RegimeMixture(NamedTuple):
    emission: Emission
    probs: Float[Array, " regimes"]  # of paths of regimes, if the emission has `memory`
    lags: Float[Array, "order channels"]
    exog: Float[Array, " regressors"]
    key: Array
    n_draws: int  # that stand in for what has no closed form

    def _mixed(self, each: Array) -> Float[Array, " channels"]:
        weights = self.probs[:, None]
        return total(jnp.where(weights > 0, weights * each.reshape(len(weights), -1), 0))

    def draws(self) -> Float[Array, "draws channels"]:
        regime_key, key = jax.random.split(self.key)
        regimes = jax.random.choice(regime_key, len(self.probs), (self.n_draws,), p=self.probs)
        sample = jax.vmap(self.emission.sample, (0, 0, None, None))
        drawn = sample(jax.random.split(key, self.n_draws), regimes, self.lags, self.exog)
        return drawn.reshape(self.n_draws, -1).astype(self.probs.dtype)

    def moments(self) -> tuple[Array, Array] | tuple[None, None]:
        if not self.emission.traits.can_sample:
            return None, None
        if (each := self.emission.moments(self.lags, self.exog)) is None:
            return as_draws(self.emission, self.draws()).moments()
        probs = self.probs[:, None]
        variances = jnp.where(probs > 0, each[1], 0)  # which may be infinite
        return mixed_moments(probs, each[0], variances, circular_channels(self.emission))

    @property
    def _counts(self) -> np.ndarray:
        """The channels that hold whole numbers."""
        return np.array([each is COUNT for each in self.emission.support])

    def _cdf(self, y: Float[Array, " channels"]) -> Float[Array, " channels"]:
        counts = self._counts
        at = jnp.where(counts, jnp.floor(jnp.maximum(y, 0)), y)
        found = self._mixed(self.emission.cdf(at, self.lags, self.exog))
        # Outside its support a distribution function need not be defined.
        return jnp.where(counts & (y < 0), 0, jnp.where(jnp.isnan(found), y > 0, found))

    def quantiles(self, levels: Levels) -> ByLevel:
        return self._by_channel(self._quantiles, Draws.quantiles, levels)

    def shortfalls(self, levels: Levels) -> ByLevel:
        return self._by_channel(self._shortfalls, Draws.shortfalls, levels)

    def _by_channel(self, exact: Callable, simulated: Callable, levels: Levels) -> ByLevel:
        # An angle's distribution function starts at -pi, wherever its values lie.
        drawn = circular_channels(self.emission) | (not has_cdf(self.emission, self.exog))
        if not drawn.any():
            return exact(_inside(levels))
        found = simulated(as_draws(self.emission, self.draws()), levels)
        return found if drawn.all() else jnp.where(drawn, found, exact(_inside(levels)))

    def _quantiles(self, levels: Levels) -> ByLevel:
        mean, variance = self.moments()
        assert mean is not None and variance is not None
        smooth = ~np.array([each.discrete for each in self.emission.support])

        def one(level: Array) -> Array:
            return _inverted(self._cdf, level, mean, jnp.sqrt(variance), smooth, self._counts)

        return jax.vmap(one)(levels)

    def _shortfalls(self, levels: Levels) -> ByLevel:
        edges = self._quantiles(levels)
        each = jax.vmap(lambda y: self.emission.shortfall(y, self.lags, self.exog))(edges)
        if each is not None:
            return edges - jax.vmap(self._mixed)(each) / levels[:, None]

        def integral(low: Array, high: Array) -> Array:
            width = (high - low) / POINTS
            width = jnp.where(self._counts, jnp.maximum(jnp.ceil(width), 1), width)
            places = (np.arange(POINTS, dtype=width.dtype)[:, None] + 0.5) * width
            return width * jax.vmap(self._cdf)(high - places).sum(0)

        lowest = self._quantiles(NEGLIGIBLE * levels)
        return edges - jax.vmap(integral)(lowest, edges) / levels[:, None]


def _inside(levels: Levels) -> Levels:
    """Levels of 0 and 1 stand for the extremes of a simulation."""
    least = 0.5 / FORECAST_PATHS
    return jnp.where(levels == 0, least, jnp.where(levels == 1, 1 - least, levels))


class _Bracket(NamedTuple):
    low: Array  # below the quantile
    high: Array  # at it or above
    trial: Array
    last: Array  # the trial before, and how far off it was in normal scores
    last_error: Array
    done: Bool[Array, " channels"]
    steps: Array


def _inverted(
    cdf: Callable[[Array], Array],
    level: Array,
    mean: Array,
    sd: Array,
    smooth: np.ndarray,
    counts: np.ndarray,
) -> Float[Array, " channels"]:
    """The least value at which `cdf` reaches `level`.

    Secant steps in normal scores find a smooth one's in a few rounds. Bisection finds the rest,
    and lands exactly on an atom.
    """
    limits, score = jnp.finfo(mean.dtype), ndtri(level)
    tolerance = limits.eps ** (2 / 3) * jnp.minimum(level, 1 - level) + limits.eps * level

    def narrowed(old: _Bracket) -> _Bracket:
        found = cdf(old.trial)
        close = smooth & (jnp.abs(found - level) <= tolerance)
        reached, error = (found >= level) | close, ndtri(found.clip(0, 1)) - score
        low, high = jnp.where(reached, old.low, old.trial), jnp.where(reached, old.trial, old.high)
        slope = jnp.where(old.steps > 0, (old.trial - old.last) / (error - old.last_error), sd)
        secant, middle = old.trial - slope * error, _halfway(low, high)
        middle = jnp.where(counts & (high - low < 2**24), (low + high) / 2, middle)
        trusted = (secant > low) & (secant < high) & (old.steps < SECANT_STEPS)
        done = close | (middle <= low) | (middle >= high) | (old.steps > 8 * mean.itemsize + 64)
        done |= counts & (jnp.floor(high) - jnp.floor(low) <= 1)
        new = low, high, jnp.where(trusted, secant, middle), old.trial, error, done
        kept = (jnp.where(old.done, *pair) for pair in zip(old[:6], new, strict=True))
        return _Bracket(*kept, old.steps + 1)  # type: ignore[call-arg]

    far = jnp.full_like(mean, limits.max)
    first = jnp.where(jnp.isfinite(sd), mean + sd * score, mean)
    settled = ~(sd > 0) | ~jnp.isfinite(mean)
    start = _Bracket(-far, far, first, first, first, settled, jnp.int32(0))
    found = jax.lax.while_loop(lambda bracket: ~bracket.done.all(), narrowed, start).high
    found = jnp.where(counts, jnp.floor(found), jnp.where(jnp.abs(found) <= limits.tiny, 0, found))
    return jnp.where(settled, first, found)


def _halfway(low: Array, high: Array) -> Array:
    """With as many floats on either side, so that bisection needs no scale."""
    word = np.dtype(f"i{low.itemsize}")

    def ordered(bits: Array) -> Array:
        return jnp.where(bits < 0, np.iinfo(word).min - bits, bits)

    first, second = ordered(low.view(word)), ordered(high.view(word))
    return ordered((first & second) + ((first ^ second) >> 1)).view(low.dtype)


def each_row(
    emission: Emission,
    probs: Float[Array, "rows regimes"],
    rows: Rows,
    history: Float[Array, "order channels"],
    key: Array,
    ask: Ask,
    count: int = ROW_DRAWS,
) -> Any:
    """`ask` of each row's mixture, stacked; NaN where a lag or a regressor is missing."""
    lags = jnp.moveaxis(Window.of(rows, history).unmasked()[1], -1, 0)
    exog = jnp.zeros((len(probs), 0)) if rows.exog is None else rows.exog

    arrays, rest = eqx.partition(emission, eqx.is_array)

    def run(arrays: Emission, key: Array, *items: Array) -> Any:
        def one(item: tuple[Array, ...]) -> Any:
            own, lags, exog, number = item
            given = own / total(own), lags, exog, jax.random.fold_in(key, number)
            found = ask(RegimeMixture(eqx.combine(arrays, rest), *given, count))
            return jax.tree.map(
                partial(blank_if, jnp.isnan(lags).any() | jnp.isnan(exog).any()), found
            )

        most = ACCELERATOR_ROWS if platform.is_accelerator() else CPU_ROWS
        return map_in_batches(one, items, most * ROW_DRAWS // count)

    exact = emission.moments(lags[0], exog[0]) is not None and has_cdf(emission, exog[0])
    if emission.traits.can_sample and (not exact or circular_channels(emission).any()):
        run = jax.custom_batching.sequential_vmap(run)  # a series' draws take megabytes
    return run(arrays, key, probs, lags, exog, jnp.arange(len(probs)))
