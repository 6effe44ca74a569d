"""Noise of mean 0 and variance 1: Gaussian or Student t, and skewed as in Hansen (1994)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln
from jaxtyping import Array, Float

from jaxhmm.emissions.base import Emission, sum_observed
from jaxhmm.emissions.noise import LOG_TWO_PI, Noise
from jaxhmm.emissions.recursive.mean import Mean
from jaxhmm.emissions.window import Window

Each = Float[Array, "regimes channels"]
Rowwise = Float[Array, "regimes channels rows"]
NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(12)


class Innovations(NamedTuple):
    """With `skew`, the symmetric density is stretched by 1 - skew below its mode and 1 + skew
    above it, and then standardised again."""

    dof: Each | None
    skew: Each | None

    def _log_peak(self) -> Each | float:
        if self.dof is None:
            return -LOG_TWO_PI / 2
        return -betaln(self.dof / 2, 0.5) - jnp.log(self.dof - 2) / 2

    def _log_symmetric(self, square: Rowwise) -> Rowwise:
        if self.dof is None:
            return self._log_peak() - square / 2
        dof = self.dof[..., None]
        tail = (dof + 1) / 2 * jnp.log1p(square * (1 / (dof - 2)))
        return jnp.asarray(self._log_peak())[..., None] - tail

    def _mean_size(self) -> Each:
        """Of the symmetric noise."""
        ratio = 1 if self.dof is None else (self.dof - 2) / (self.dof - 1)
        return 2 * jnp.exp(self._log_peak()) * ratio

    def _stretched(self) -> tuple[Each, Each]:
        """The mean and the standard deviation of the stretched noise, whose mode is 0."""
        assert self.skew is not None
        mean = 2 * self.skew * self._mean_size()
        return mean, jnp.sqrt(1 + 3 * self.skew**2 - mean**2)

    def log_density(self, shock: Rowwise, variance: Rowwise) -> Rowwise:
        """Of this noise, scaled to `variance`."""
        if self.skew is None:
            return self._log_symmetric(shock**2 / variance) - jnp.log(variance) / 2
        mean, sd, skew = (a[..., None] for a in (*self._stretched(), self.skew))
        x = sd * shock * jax.lax.rsqrt(variance) + mean
        x *= jnp.where(x < 0, 1 / (1 - skew), 1 / (1 + skew))
        return self._log_symmetric(x**2) + jnp.log(sd) - jnp.log(variance) / 2

    def downside(self) -> Each | float:
        """The share of the variance that negative values give."""
        if self.skew is None:
            return 0.5
        (mean, sd), left = self._stretched(), 1 - self.skew
        below_mode = left * (left**2 / 2 + mean * left * self._mean_size() + mean**2 / 2)
        # From the mode to the mean by quadrature, since `betainc` has no derivative in `dof`.
        x = mean[..., None] * ((NODES + 1) / 2).astype(mean.dtype)
        stretch = 1 + jnp.abs(self.skew)[..., None]
        terms = (x - mean[..., None]) ** 2 * jnp.exp(self._log_symmetric((x / stretch) ** 2))
        between = mean * jnp.sum(terms * (NODE_WEIGHTS / 2).astype(mean.dtype), -1)
        return (below_mode + between) / sd**2

    def _folded(self, z: Each) -> tuple[Noise, Array, Array, Array | float, Array | float]:
        """The symmetric noise, and where in its lower half `z` falls; whether that is mirrored,
        the stretch of that side, and the scale of `z`."""
        sd, stretch = 1.0, 1.0
        if self.skew is not None:
            mean, sd = self._stretched()  # type: ignore[assignment]
            z = sd * z + mean
            stretch = 1 + jnp.where(z < 0, -self.skew, self.skew)  # type: ignore[assignment]
        noise = Noise(jnp.ones((z.size, 1), z.dtype))
        if self.dof is not None:
            noise = Noise(jnp.sqrt(1 - 2 / self.dof).reshape(-1, 1), dof=self.dof.ravel())
        return noise, (-jnp.abs(z) / stretch).reshape(-1, 1), z >= 0, stretch, sd

    def tails(self, z: Each) -> tuple[Each, Each]:
        noise, place, mirrored, stretch, _ = self._folded(z)
        far = stretch * noise.tails(place)[0].reshape(z.shape)
        return jnp.where(mirrored, 1 - far, far), jnp.where(mirrored, far, 1 - far)

    def shortfall(self, z: Each) -> Each:
        noise, place, mirrored, stretch, sd = self._folded(z)
        return jnp.where(mirrored, z, 0) + stretch**2 / sd * noise.shortfall(place).reshape(z.shape)

    def sample(self, key: Array, regime: Array, channels: int) -> Float[Array, " channels"]:
        """By Bailey's (1994) polar method, which rejects nothing."""
        radius, angle, side = jax.random.uniform(key, (3, channels))
        square = -2 * jnp.log1p(-radius)
        if self.dof is not None:
            square = (self.dof[regime] - 2) * jnp.expm1(square / self.dof[regime])
        draw = jnp.sqrt(square) * jnp.cos(math.tau * angle)
        if self.skew is None:
            return draw
        mean, sd, skew = (a[regime] for a in (*self._stretched(), self.skew))
        return (jnp.abs(draw) * jnp.where(2 * side < 1 - skew, skew - 1, skew + 1) - mean) / sd


class ScaledInnovations(Emission):
    """One row of a `Garch`, once its variance is known."""

    mean: Mean
    variance: Each
    innovations: Innovations

    @property
    def n_channels(self) -> int:
        return self.variance.shape[1]

    @property
    def order(self) -> int:
        return self.mean.ar.shape[-1]

    @property
    def n_exog(self) -> int:
        return self.mean.exog.shape[-1]

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        shocks = self.mean.shocks(window)
        return sum_observed(self.innovations.log_density(shocks, self.variance[..., None]), window)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        draw = self.innovations.sample(key, regime, self.n_channels)
        return self.mean.at(lags, exog)[regime] + jnp.sqrt(self.variance[regime]) * draw

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self.mean.at(lags, exog), self.variance

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self.innovations.tails((y - self.mean.at(lags, exog)) / jnp.sqrt(self.variance))

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        sd = jnp.sqrt(self.variance)
        return sd * self.innovations.shortfall((y - self.mean.at(lags, exog)) / sd)
