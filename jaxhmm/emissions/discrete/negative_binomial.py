"""Counts that vary more than Poisson's."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.constraints import positive
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.paths import Masks
from jaxhmm.emissions.base import COUNT, Blueprint, Traits, per_channel
from jaxhmm.emissions.continuous.incomplete import beta_tails
from jaxhmm.emissions.discrete.poisson import CountEstimator, CountRegression, draw_poisson
from jaxhmm.emissions.discrete.regression import TINY, EventSums, ImaginaryRows
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    weighted_moments,
)
from jaxhmm.emissions.special import deviance, moderate_log, softplus, stirling
from jaxhmm.emissions.window import Window, sum_over_rows

SIZES = (1e-6, 1e9)  # of estimates; at the top the counts are Poisson's


class NegativeBinomial(CountRegression):
    """Counts with mean m = mean * exp(exog x[t]) and variance m + m² / size.

    Args:
        mean: (K,), or (K, D) for D independent channels.
        size: (K,) or (K, D). The larger it is, the nearer the counts are to Poisson's.
        exog: The coefficients of E regressors, with one more axis: (K, E) or (K, D, E).

    Examples:
        >>> jh.NegativeBinomial(mean=[2, 30], size=[5, 1.5]).n_regimes
        2
    """

    _level = "mean"

    mean: Any = parameter(positive, role="level")
    size: Any = parameter(positive)
    exog: Any = parameter(role="slope", default=None)

    def __check_init__(self) -> None:
        self._check_shapes()
        shapes = self.mean.shape, self.mean.shape[:1], ()
        check_shape("size", self.size, "one row for each of `mean`", *shapes)

    @property
    def _size(self) -> Float[Array, "regimes channels"]:
        return per_channel(self.size, self.n_regimes, self.n_channels)

    def _terms(self, window: Window) -> Array:
        mean, links = self._row_means(window.exog)[:, :, 0], self._links(window.exog)[:, :, 0]
        terms = _log_probability(window.y, mean, links, self._size[..., None])
        return jnp.where(COUNT.contains(window.y) & (mean < jnp.inf), terms, -jnp.inf)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        (first, second), size = jax.random.split(key), self._size[regime]
        return draw_poisson(second, self._mean(exog)[regime] * jax.random.gamma(first, size) / size)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        mean = self._mean(exog)
        return mean, mean + mean**2 / self._size

    def _split_at(self, count: Array, mean: Array) -> tuple[Array, Array, Array]:
        up_to, above, _ = beta_tails(self._size, count + 1, self._size, mean)
        return up_to, jnp.exp(_log_probability(count, mean, jnp.log(mean), self._size)), above

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        ones = np.ones(blueprint.shape)
        return cls(ones, ones, blueprint.exog(blueprint.shape))

    @property
    def traits(self) -> Traits:
        return super().traits._replace(options={"family": "negative_binomial"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _NegativeBinomialEstimator(self, context)


class _NegativeBinomialEstimator(CountEstimator):
    block: NegativeBinomial

    def _summed_like_size(self, sums: Float[Array, "regimes channels"]) -> Array:
        return sums.sum(tuple(range(self.block.size.ndim, 2)))

    def _discount(self, means: Array) -> Array:
        size = self.block._size[..., None, None]
        return size / (size + means)

    def _extra(self, window: Window, weights: Array, prior: ImaginaryRows | None) -> Array:
        """The sums of the scores of the log size, and of their squares."""
        block = self.block
        weights = weights[:, None] if weights.ndim == 2 else weights
        if prior is not None:
            weights = weights[:-1] + prior.weight[..., 0] * weights[-1]
        both = jax.jvp(lambda a: block.replace(size=a)._terms(window), (block.size,), (block.size,))
        scores = jnp.where(window.observed & (weights > 0), both[1], 0)
        return jnp.stack([self._summed_like_size(jnp.sum(weights * scores**n, -1)) for n in (1, 2)])

    def expected(self, statistics: EventSums) -> Array:
        own = jnp.sum(statistics.extra[0] * jnp.log(self.block.size))
        return super().expected(statistics) + own

    def log_prior(self, data: Window) -> Array:
        prior = self._imaginary(data)

        def own(window: Window, once: Array) -> Array:
            terms = jnp.where(window.observed, self.block._terms(window), 0)
            return jnp.sum(once * prior.weight[..., 0] * terms)

        rest = self._log_imaginary(data, prior._replace(weight=0 * prior.weight))
        return rest + sum_over_rows(own, data, jnp.ones_like(data.y[:1]))

    def maximise(self, statistics: EventSums) -> NegativeBinomial:
        score, information = (self.context.pooled("size", sums) for sums in statistics.extra)
        step = score / (information + 1e-30)
        # Down, Newton's step in 1 / size, in which the likelihood is nearly quadratic.
        step = jnp.where(step < 0, -jnp.log1p(jnp.abs(step)), jnp.minimum(step, 1.5))
        size = jnp.clip(self.block.size * jnp.exp(step), *SIZES)
        return super().maximise(statistics).replace(size=size)

    def precondition(self, statistics: EventSums, gradient: Free) -> Free:
        score, information = statistics.extra
        own = gradient["size"] / (information + jnp.abs(score) / 4 + 1e-30)
        return super().precondition(statistics, gradient) | {"size": own}

    def start(self, window: Window, weights: Array, draw: Array) -> NegativeBinomial:
        mean, variance = weighted_moments(window, weights)
        squares, excess = map(self._summed_like_size, (mean**2, variance - mean))
        size = jnp.clip(squares / jnp.maximum(excess, TINY), 0.1, 30)
        size = jnp.where(self.context.is_held("size", size), self.block.size, size)
        return super().start(window, weights, draw).replace(size=size)

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        return super().bounds() | {"size": (math.log(SIZES[0]), math.log(SIZES[1]))}

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        block = self.block
        mean = np.reshape(block.mean, (block.n_regimes, -1)).max(tuple(range(block.size.ndim, 2)))
        return super().on_boundary(occupancy) | {"size": np.asarray(block.size) > 1e4 * mean}


def _log_probability(count: Array, mean: Array, log_mean: Array, size: Array) -> Array:
    """As a binomial probability of `size` in size + count trials."""
    least, log_size = jnp.maximum(count, 1), jnp.log(size)
    trials, log_sum = size + least, softplus(log_mean - log_size)  # log(1 + mean / size)
    gap, log_trials = size * ((least - mean) / (size + mean)), moderate_log(trials / size)
    log_share = log_trials - log_sum
    terms = stirling(trials) - stirling(size) - stirling(least) - log_trials
    terms -= deviance(size, gap, log_share)
    terms -= deviance(least, -gap, log_share + log_mean - moderate_log(least))
    return jnp.where(count > 0, terms, -size * log_sum)
