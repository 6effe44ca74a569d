"""A mixture of Gaussians in each regime."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import log_sum_exp, safe_log
from jaxhmm.core.constraints import positive, positive_definite, simplex
from jaxhmm.core.parameters import assemble, check_shape, parameter
from jaxhmm.emissions.base import TableEmission
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.window import Window


class GaussianMixture(TableEmission):
    """`weights` is (K, M). `mean` and `sd` are (K, M) or (K, M, D); or `cov` is (K, M, D, D)."""

    weights: Any = parameter(simplex)
    mean: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)

    def __check_init__(self) -> None:
        shape = self.weights.shape
        if len(shape) != 2 or not self.weights.size:
            raise ValueError(f"`weights` has shape {shape}, but must be (regimes, components).")
        if (self.sd is None) == (self.cov is None):
            raise ValueError("Give the noise as either `sd` or `cov`.")
        wide, meaning = (*shape, self.n_channels), "one for each of `weights`"
        check_shape("mean", self.mean, meaning, shape, wide)
        check_shape("sd", self.sd, meaning, shape, wide)
        check_shape("cov", self.cov, meaning, (*wide, self.n_channels))

    @property
    def n_channels(self) -> int:
        return self.mean.shape[2] if self.mean.ndim > 2 else 1

    def components(self) -> Gaussian:
        """Every component of every regime, as the regimes of one `Gaussian`."""
        fields = {"mean": self.mean, "sd": self.sd, "cov": self.cov}
        return assemble(Gaussian, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), fields))

    def _by_regime(self, values: Array) -> Float[Array, "regimes components _"]:
        return values.reshape(*self.weights.shape, -1)

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.weights[..., None] * self._by_regime(values), 1)

    def log_joint(self, window: Window) -> Float[Array, "regimes components rows"]:
        """The log-density of each row together with each component."""
        table = self._by_regime(self.components().log_table(window))
        return table + safe_log(self.weights)[..., None]

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return jnp.where(window.usable, log_sum_exp(self.log_joint(window), 1), 0)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        choice_key, noise_key = jax.random.split(key)
        component = jax.random.categorical(choice_key, safe_log(self.weights)[regime])
        flat = regime * self.weights.shape[1] + component
        return self.components().sample(noise_key, flat, lags, exog)

    def moments(self, exog: Array) -> tuple[Array, Array]:
        form = self.components().linear()
        mean = self._average(form.intercept)
        spread = (self._by_regime(form.intercept) - mean[:, None]) ** 2
        return mean, self._average(spread) + self._average(form.noise.scales() ** 2)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        below, above = self.components().tails(y, lags, exog)
        return self._average(below), self._average(above)

    def noise(self) -> Array:
        return self.components().noise()
