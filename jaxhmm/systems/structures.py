"""The systems that `fit_kalman` fits."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from jaxhmm.core.constraints import positive, positive_semidefinite, stationary
from jaxhmm.core.estimation import SummaryLine, column_name
from jaxhmm.core.parameters import parameter, static
from jaxhmm.inputs.series import Names
from jaxhmm.systems.base import Assumptions, LinearSystem, System

# A quarter's growth in those of its five months, newest first (Mariano and Murasawa 2003).
QUARTER = np.array([1, 2, 3, 2, 1]) / 3


def _companion(ar: Array | None, size: int) -> Array:
    """The dynamics of an autoregression's last `size` values, newest first."""
    first = jnp.zeros(size) if ar is None else jnp.pad(ar, (0, size - len(ar)))
    return jnp.vstack([first, jnp.eye(size)[:-1]])


def _order(ar: Array | None) -> int:
    return 0 if ar is None else ar.shape[-1]


def _lags(label: str, path: str, ar: Array | None, *channel: int) -> Iterator[SummaryLine]:
    for lag in range(_order(ar)):
        yield SummaryLine(f"{label} lag {lag + 1}", path, (*channel, lag))


class CommonFactor(System):
    """y[t] = mean + loading f[t] + error[t], where f[t] = growth[k] + its lags + N(0, 1).

    Args:
        growth: (K,), the factor's intercept.
        loading: (D,).
        sd: (D,), of the shocks to each channel's error.
        mean: (D,). A fit holds it, since `growth` moves all channels already.
        ar: The factor's lags, or `None`.
        error_ar: (D, q), the lags of the errors, or `None`.
        quarterly: The channels whose rows each sum five months of factor and error.
    """

    growth: Any = parameter()
    loading: Any = parameter(shared=True)
    sd: Any = parameter(positive, shared=True)
    mean: Any = parameter(shared=True, trainable=False)
    ar: Any = parameter(stationary, shared=True, default=None)
    error_ar: Any = parameter(stationary, shared=True, default=None)
    quarterly: tuple[int, ...] = static(default=())

    n_exog = 0

    def latent_names(self, names: Names) -> list[str]:
        return ["factor"]

    def linear(self, exog: Array) -> LinearSystem:
        weights = [QUARTER if c in self.quarterly else np.ones(1) for c in range(len(self.sd))]
        size = max(_order(self.ar), *map(len, weights))
        seen = np.stack([np.pad(own, (0, size - len(own))) for own in weights])
        blocks, errors = [_companion(self.ar, size)], []
        for channel, own in enumerate(weights):
            # A monthly error with no lags is noise, and needs no state.
            size = max(_order(self.error_ar), len(own) * (len(own) > 1))
            ar = None if self.error_ar is None else self.error_ar[channel]
            blocks.append(_companion(ar, size) if size else jnp.zeros((0, 0)))
            errors.append(np.pad(own, (0, size))[None, :size])
        shocks = block_diag(*(np.eye(len(block), 1) for block in blocks))
        is_noise = np.array([not own.size for own in errors])
        return LinearSystem(
            dynamics=block_diag(*blocks),
            state_cov=jnp.diag(jnp.sum(shocks * jnp.append(1, self.sd) ** 2, 1)),
            loading=jnp.hstack([self.loading[:, None] * seen, block_diag(*errors)]),
            cov=jnp.diag(is_noise * self.sd**2),
            state_intercept=self.growth[:, None] * shocks[:, 0],
            intercept=self.mean,
        )

    def assumptions(self) -> Assumptions:
        noisy = self.error_ar is None and not self.quarterly
        return Assumptions(diagonal=True, noisy=noisy, narrow_start=True)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        yield SummaryLine("factor growth", "growth")
        yield from _lags("factor", "ar", self.ar)
        for channel in range(len(self.sd)):
            name = column_name(names.columns, "channel", channel)
            yield SummaryLine(f"{name} loading", "loading", (channel,))
            yield SummaryLine(f"{name} error sd", "sd", (channel,))
            yield from _lags(f"{name} error", "error_ar", self.error_ar, channel)


class TrendAndCycle(System):
    """y[t] = trend[t] + cycle[t], where the trend rises by growth[k] in each row (Lam 1990).

    Args:
        growth: (K,).
        sd: Of the shocks to the cycle.
        ar: The cycle's lags, or `None`.
    """

    growth: Any = parameter()
    sd: Any = parameter(positive, shared=True)
    ar: Any = parameter(stationary, shared=True, default=None)

    n_exog = 0

    def latent_names(self, names: Names) -> list[str]:
        return ["trend", "cycle"]

    def linear(self, exog: Array) -> LinearSystem:
        unit = np.eye(1 + (size := max(_order(self.ar), 1)))
        return LinearSystem(
            dynamics=block_diag(jnp.ones((1, 1)), _companion(self.ar, size)),
            state_cov=np.diag(unit[1]) * self.sd**2,
            loading=unit[:1] + unit[1],
            state_intercept=self.growth[:, None] * unit[0],
        )

    def assumptions(self) -> Assumptions:
        return Assumptions(diagonal=True, narrow_start=False)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        yield SummaryLine("growth", "growth")
        yield SummaryLine("cycle sd", "sd")
        yield from _lags("cycle", "ar", self.ar)


class DriftingRegression(System):
    """y[t] = x[t] . b[t] + N(0, sd[k]^2), where the coefficients b are random walks (Kim 1993).

    Args:
        sd: (K,).
        step_sd: Of each coefficient's steps.
        has_intercept: Whether the first coefficient is that of a constant, which `exog` lacks.
    """

    sd: Any = parameter(positive)
    step_sd: Any = parameter(positive, shared=True)
    has_intercept: bool = static(default=True)

    @property
    def n_exog(self) -> int:
        return self.step_sd.shape[-1] - self.has_intercept

    def linear(self, exog: Array) -> LinearSystem:
        loading = jnp.append(jnp.ones(int(self.has_intercept)), exog)
        cov = self.sd[:, None, None] ** 2
        return LinearSystem(np.eye(len(loading)), jnp.diag(self.step_sd**2), loading[None], cov)

    def assumptions(self) -> Assumptions:
        return Assumptions(diagonal=True, noisy=True, narrow_start=False)

    def latent_names(self, names: Names) -> list[str]:
        slopes = [column_name(names.exog_columns, "exog", each) for each in range(self.n_exog)]
        return ["intercept"] * self.has_intercept + slopes

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        yield SummaryLine("sd", "sd")
        for place, name in enumerate(self.latent_names(names)):
            yield SummaryLine(f"step sd of {name}", "step_sd", (place,))


class FreeDynamics(System):
    """The switching linear dynamical system. Its state starts as N(0, I), and is known only up to
    a change of its axes.

    Args:
        dynamics: (K, d, d).
        state_intercept: (K, d).
        state_cov: (K, d, d).
        loading: (D, d).
        intercept: (D,). A fit holds it, since `state_intercept` moves the channels already.
        sd: (D,), each channel's own noise.
    """

    dynamics: Any = parameter(role="lag")
    state_intercept: Any = parameter()
    state_cov: Any = parameter(positive_semidefinite)
    loading: Any = parameter(shared=True)
    intercept: Any = parameter(shared=True, trainable=False)
    sd: Any = parameter(positive, shared=True)

    n_exog = 0

    def linear(self, exog: Array) -> LinearSystem:
        noise = self.state_cov, self.loading, jnp.diag(self.sd**2)
        start = np.eye(self.loading.shape[1])
        return LinearSystem(
            self.dynamics, *noise, self.state_intercept, self.intercept, None, start
        )

    def assumptions(self) -> Assumptions:
        return Assumptions(diagonal=True, noisy=True, narrow_start=True)
