"""Counts and symbols."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc, gammaincc, gammaln
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, float_dtype, log_sum_exp, matmul, safe_log
from jaxhmm.core.constraints import positive, simplex
from jaxhmm.core.estimation import FitContext, shares
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.unconstrained import Masks
from jaxhmm.emissions.base import (
    COUNT,
    Blueprint,
    Support,
    TableEmission,
    centring,
    sum_observed,
)
from jaxhmm.emissions.gaussian import check_exog
from jaxhmm.emissions.noise import LOG_TWO_PI
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.units import Units


class Poisson(TableEmission):
    """Counts with mean rate * exp(exog x[t]). `rate` is (K,) or (K, D); `exog` adds an axis, E."""

    takes = frozenset({"exog"})

    rate: Any = parameter(positive, role="level")
    exog: Any = parameter(role="slope", default=None)

    def __check_init__(self) -> None:
        if self.rate.ndim not in (1, 2) or not self.rate.size:
            raise ValueError(f"`rate` has shape {self.rate.shape}, but must be (K,) or (K, D).")
        check_exog(self.exog, self.n_regimes, self.n_channels)

    @property
    def n_channels(self) -> int:
        return (*self.rate.shape, 1)[1]

    @property
    def n_exog(self) -> int:
        return 0 if self.exog is None else self.exog.shape[-1]

    def rates(self, exog: Float[Array, "regressors rows"]) -> Float[Array, "regimes channels _"]:
        rate = self.rate.reshape(self.n_regimes, -1, 1)
        if self.exog is None:
            return rate
        return rate * jnp.exp(einsum("kde,et->kdt", self.exog.reshape(*rate.shape[:2], -1), exog))

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        count, rate = jnp.maximum(window.y, 1), self.rates(window.exog)
        # Loader's (2000) form: the textbook one subtracts huge terms when counts are large.
        excess = (rate - count) / count
        near = jnp.abs(excess) < 0.5
        log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(rate / count))
        terms = jnp.where(window.y > 0, count * (log_ratio - excess) - _stirling(count), -rate)
        is_count = (window.y >= 0) & (window.y == jnp.round(window.y))
        return sum_observed(jnp.where(is_count, terms, -jnp.inf), window)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        rate = self.rates(exog[:, None])[regime, :, 0]
        return jax.random.poisson(key, rate).astype(float_dtype())

    def moments(self, exog: Array) -> tuple[Array, Array]:
        rate = self.rates(exog[:, None])[..., 0]
        return rate, rate

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return gammaincc(y + 1, self.moments(exog)[0])

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        rate, least = self.moments(exog)[0], jnp.maximum(y, 1)
        below = gammaincc(y + 1, rate) + jnp.where(y > 0, gammaincc(least, rate), 0)
        above = gammainc(y + 1, rate) + jnp.where(y > 0, gammainc(least, rate), 1)
        return below / 2, above / 2

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        return cls(np.ones(blueprint.shape), blueprint.exog(blueprint.shape))

    def options(self) -> dict[str, Any]:
        return {"family": "poisson"}

    @property
    def support(self) -> tuple[Support, ...]:
        return (COUNT,) * self.n_channels

    @property
    def light_tails(self) -> np.ndarray:
        return np.ones(self.n_channels, bool)

    def m_step(self, window: Window, weights: Array) -> Self:
        seen = matmul(weights, jnp.where(window.observed, window.y, 0).T)
        expected = jnp.sum(weights[:, None] * window.observed * self.rates(window.exog), -1)
        factor = ((seen + 1e-20) / (expected + 1e-20)).reshape(self.rate.shape)
        return self.replace(rate=jnp.maximum(self.rate * factor, 1e-13))

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        return super().follows(context)[0], centring(context, "rate")

    def rescaled(self, y: Units, exog: Units) -> Self:
        if self.exog is None:
            return self
        shift = matmul(self.exog, exog.centre).reshape(self.rate.shape)
        return self.replace(rate=self.rate * jnp.exp(shift), exog=self.exog * exog.scale)


def _stirling(count: Array) -> Array:
    """log(count!) - count log(count) + count."""
    direct = gammaln(count + 1) - count * jnp.log(count) + count
    square = 1 / count**2
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / count
    return jnp.where(count < 16, direct, (LOG_TWO_PI + jnp.log(count)) / 2 + series)


class Categorical(TableEmission):
    """Symbols 0 to V - 1, with probabilities in proportion to probs * exp(exog x[t]).

    `probs` is (K, V), or (K, D, V) for D independent channels. `exog` has one more axis, E.
    """

    takes = frozenset({"exog", "n_symbols"})

    probs: Any = parameter(simplex)
    exog: Any = parameter(role="slope", default=None)

    def __check_init__(self) -> None:
        if self.probs.ndim not in (2, 3) or not self.probs.size:
            raise ValueError(
                f"`probs` has shape {self.probs.shape}, but must be (K, V) or (K, D, V)."
            )
        shape = (*self.probs.shape, self.n_exog)
        check_shape("exog", self.exog, "each symbol's coefficients in each regime", shape)

    @property
    def n_channels(self) -> int:
        return self.probs.shape[1] if self.probs.ndim == 3 else 1

    @property
    def n_exog(self) -> int:
        return 0 if self.exog is None else (1, *self.exog.shape)[-1]

    def log_probs(self, exog: Float[Array, "regressors rows"]) -> Float[Array, "K D V _"]:
        logs = safe_log(self.probs).reshape(self.n_regimes, self.n_channels, -1, 1)
        if self.exog is None:
            return logs
        logs += einsum("kdve,et->kdvt", self.exog.reshape(*logs.shape[:3], -1), exog)
        return logs - log_sum_exp(logs, 2)[:, :, None]

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        symbols = jnp.clip(window.y, 0, self.probs.shape[-1] - 1).astype(jnp.int32)
        terms = jnp.take_along_axis(
            self.log_probs(window.exog), symbols[None, :, None], 2, mode="promise_in_bounds"
        )
        return sum_observed(jnp.where(symbols == window.y, terms[:, :, 0], -jnp.inf), window)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        logs = self.log_probs(exog[:, None])[regime, ..., 0]
        return jax.random.categorical(key, logs).astype(float_dtype())

    def moments(self, exog: Array) -> tuple[Array, Array]:
        probs = jnp.exp(self.log_probs(exog[:, None])[..., 0])
        symbols = jnp.arange(probs.shape[-1])
        mean = jnp.sum(probs * symbols, -1)
        return mean, jnp.sum(probs * (symbols - mean[..., None]) ** 2, -1)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self.tails(y + 0.5, lags, exog)[0]

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        probs = jnp.exp(self.log_probs(exog[:, None])[..., 0])
        below = (1 + jnp.sign(y[:, None] - jnp.arange(probs.shape[-1]))) / 2
        return jnp.sum(probs * below, -1), jnp.sum(probs * (1 - below), -1)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        count = blueprint.n_symbols
        if count is None:
            if blueprint.values is None:
                raise ValueError(
                    "Under `jit` or `vmap` the data cannot be read, so give `n_symbols`."
                )
            values = blueprint.values()
            count = 1 + int(np.max(values, initial=0, where=np.isfinite(values)))
        shape = (*blueprint.shape, count)
        return cls(np.full(shape, 1 / count), blueprint.exog(shape))

    def options(self) -> dict[str, Any]:
        return {"family": "categorical", "n_symbols": self.probs.shape[-1]}

    @property
    def support(self) -> tuple[Support, ...]:
        count = self.probs.shape[-1]
        words = f"a symbol from 0 to {count - 1}"
        return (Support(words, lambda y: COUNT.contains(y) & (y < count), True),) * self.n_channels

    def reference_entries(self) -> Masks:
        if self.exog is None:
            return {}
        first = np.arange(self.probs.shape[-1])[:, None] == 0
        return {"exog": np.broadcast_to(first, self.exog.shape)}

    def m_step(self, window: Window, weights: Array) -> Self:
        shape = (self.n_regimes, len(window.y), self.probs.shape[-1])
        each = weights[:, None] * window.observed
        symbols = jnp.clip(window.y, 0, shape[2] - 1).astype(jnp.int32)
        counts = jnp.zeros(shape).at[:, jnp.arange(shape[1])[:, None], symbols].add(each)
        if self.exog is not None:
            expected = einsum("kdt,kdvt->kdv", each, jnp.exp(self.log_probs(window.exog)))
            counts *= self.probs.reshape(shape) / (expected + 1e-20)
        return self.replace(probs=shares(counts.reshape(self.probs.shape), self.probs, False))

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        return super().follows(context)[0], centring(context, "probs")

    def rescaled(self, y: Units, exog: Units) -> Self:
        if self.exog is None:
            return self
        logs = safe_log(self.probs) + matmul(self.exog, exog.centre)
        return self.replace(probs=jax.nn.softmax(logs), exog=self.exog * exog.scale)
