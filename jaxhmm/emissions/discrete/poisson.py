"""Counts whose variance is their mean."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import float_dtype, if_any_on_cpu, matmul
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.constraints import LOWEST_LOG, positive
from jaxhmm.core.estimation import FEWEST_EVENTS, UNRESTRICTED, FitContext
from jaxhmm.core.parameters import parameter
from jaxhmm.core.paths import Masks
from jaxhmm.emissions.base import COUNT, Blueprint, Support, Traits
from jaxhmm.emissions.conjugate import GammaRates
from jaxhmm.emissions.continuous.incomplete import gamma_tails
from jaxhmm.emissions.discrete.regression import ByRow, DiscreteRegression, RegressionEstimator
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
)
from jaxhmm.emissions.special import FEWEST_IN_A_PRODUCT, log_factorial, log_poisson
from jaxhmm.emissions.window import Window

# Up to these rates, the textbook form loses at most a digit or two.
LARGEST_PLAIN_RATE = {4: 16.0, 8: 1e4}  # by the bytes of a float


class CountRegression(DiscreteRegression):
    """Counts whose log mean is linear in the regressors."""

    @property
    def support(self) -> tuple[Support, ...]:
        return (COUNT,) * self.n_channels

    def _events(self, y: Array) -> Array:
        return y[:, None]

    def _row_means(self, exog: Float[Array, "regressors rows"]) -> ByRow:
        if self._exog is None:
            return super()._row_means(exog)
        # Not through the level's log, whose rounding is many times the level's own. In two
        # halves, since a tiny level may go with a factor that would overflow.
        half = jnp.exp(self._effects(exog) / 2)
        return self._levels[..., None] * half * half

    def _mean(self, exog: Float[Array, " regressors"]) -> Float[Array, "regimes channels"]:
        return self._row_means(exog[:, None])[..., 0, 0]

    @property
    def _size(self) -> Float[Array, "regimes channels"] | float:
        """The variance is mean + mean² / size."""
        return np.inf

    @abc.abstractmethod
    def _split_at(self, count: Array, mean: Array) -> tuple[Array, Array, Array]:
        """The probabilities of up to `count`, of `count`, and of more."""

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        up_to = self._split_at(jnp.floor(jnp.maximum(y, 0)), self._mean(exog))[0]
        return jnp.where(y < 0, 0, up_to)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        up_to, own, above = self._split_at(jnp.floor(y), self._mean(exog))
        return up_to - own / 2, above + own / 2

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        count, mean = jnp.floor(jnp.maximum(y, 0)), self._mean(exog)
        up_to, own, _ = self._split_at(count, mean)
        found = (y - mean) * up_to + mean * (1 + count / self._size) * own
        return jnp.where(y < 1, jnp.maximum(y, 0) * own, found)


class CountEstimator(RegressionEstimator):
    def bounds(self) -> dict[str, tuple[Any, Any]]:
        return super().bounds() | {self.block._level: (LOWEST_LOG, np.inf)}

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        block = self.block
        if block.n_exog:
            return {}
        return {
            block._level: (np.asarray(getattr(block, block._level)).T * occupancy).T < FEWEST_EVENTS
        }


class Poisson(CountRegression):
    """Counts with mean rate * exp(exog x[t]).

    Args:
        rate: (K,), or (K, D) for D independent channels.
        exog: The coefficients of E regressors, with one more axis: (K, E) or (K, D, E).

    Examples:
        >>> jh.Poisson(rate=[[0.5, 4.0], [3.0, 0.1]]).n_channels
        2
    """

    _level = "rate"

    rate: Any = parameter(positive, role="level")
    exog: Any = parameter(role="slope", default=None)

    def __check_init__(self) -> None:
        self._check_shapes()

    def _terms(self, window: Window) -> Array:
        rate, links = self._row_means(window.exog)[:, :, 0], self._links(window.exog)[:, :, 0]
        terms = log_poisson(window.y, rate, links)
        return jnp.where(COUNT.contains(window.y) & (rate < jnp.inf), terms, -jnp.inf)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        def careful() -> Array:
            return DiscreteRegression.log_table(self, window)

        def by_products() -> Array:
            seen, counts = window.observed.astype(window.y.dtype), window.observed * window.y
            fixed = jnp.where(COUNT.contains(counts), log_factorial(counts), jnp.inf).sum(0)
            return matmul(jnp.log(self.rate), counts) - matmul(self.rate, seen) - fixed

        if self.exog is not None or min(window.y.shape) < FEWEST_IN_A_PRODUCT:
            return careful()
        large = self.rate > LARGEST_PLAIN_RATE[window.y.dtype.itemsize]
        return if_any_on_cpu(large, careful, by_products)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return draw_poisson(key, self._mean(exog)[regime])

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        return (self._mean(exog),) * 2

    def _split_at(self, count: Array, mean: Array) -> tuple[Array, Array, Array]:
        above, up_to, _ = gamma_tails(count + 1, mean)
        return up_to, jnp.exp(log_poisson(count, mean, jnp.log(mean))), above

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        return cls(np.ones(blueprint.shape), blueprint.exog(blueprint.shape))

    @property
    def traits(self) -> Traits:
        light = np.ones(self.n_channels, bool)
        return super().traits._replace(light_tails=light, options={"family": "poisson"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _PoissonEstimator(self, context)


class _PoissonEstimator(CountEstimator):
    def conjugate(self) -> Conjugate | None:
        return GammaRates.of(self.block, self.context, "rate")


def draw_poisson(key: Array, rate: Array) -> Array:
    """JAX's sampler works in float32, which spoils its draws at large rates."""
    large, other = rate > 1e4, jax.random.fold_in(key, 1)
    exact = jax.random.poisson(key, jnp.where(large, 1, rate)).astype(float_dtype())
    normal = jax.random.normal(other, rate.shape, exact.dtype)
    # Cornish and Fisher's expansion, which is off by about 1 / rate.
    return jnp.where(large, jnp.round(rate + jnp.sqrt(rate) * normal + (normal**2 - 1) / 6), exact)
