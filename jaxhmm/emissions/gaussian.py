"""Rows that are linear in their lags and regressors, with Gaussian or Student t noise."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import UNROLLED, einsum, if_any, matmul, to_float_array, total
from jaxhmm.core.constraints import positive, positive_definite
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.emissions.base import TableEmission, one_row
from jaxhmm.emissions.noise import Density, Noise
from jaxhmm.emissions.wide import Wide
from jaxhmm.emissions.window import Window


class Linear(NamedTuple):
    """A regression in one standard shape, whatever shapes its parameters were given in."""

    intercept: Float[Array, "regimes channels"]
    ar: Float[Array, "regimes order channels channels"]
    exog: Float[Array, "regimes channels regressors"]
    noise: Noise

    def slopes(self) -> Float[Array, "regimes channels inputs"]:
        """The coefficients of `inputs(window)`."""
        ar = self.ar.swapaxes(1, 2).reshape(*self.intercept.shape, -1)
        return jnp.concatenate([ar, self.exog], -1)

    def residuals(self, window: Window) -> Float[Array, "regimes channels rows"]:
        slopes, residuals = self.slopes(), window.y - self.intercept[..., None]
        if not slopes.size:
            return residuals
        if slopes[0].size > UNROLLED:
            return residuals - einsum("kdi,it->kdt", slopes, inputs(window))
        columns = [*(channel for lag in window.lags for channel in lag), *window.exog]
        for position, column in enumerate(columns):
            residuals -= slopes[..., position, None] * column
        return residuals


class Sums(NamedTuple):
    rows: Float[Array, " regimes"]
    gram: Float[Array, "regimes inputs inputs"]  # the first input is a constant
    cross: Float[Array, "regimes channels inputs"]
    scatter: Float[Array, "regimes channels ..."]  # its diagonal, unless the noise has `cov`


class Scorer(NamedTuple):
    form: Linear
    density: Density

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self._either(
            lambda: self.density.log(self.form.residuals(window), window.observed),
            lambda wide: wide.log_table(window),
        )

    def sums(self, window: Window, weights: Float[Array, "regimes rows"]) -> Sums:
        """The statistics of a weighted regression of the residuals, with missing ones expected."""

        def expanded(wide: Wide) -> Sums:
            count, (cross, scatter) = weights.sum(1), wide.moments(window, weights)
            return Sums(count, count[:, None, None], cross[..., None], scatter)

        return self._either(lambda: self._residual_sums(window, weights), expanded)

    def _either(self, general: Callable[[], Any], expanded: Callable[[Wide], Any]) -> Any:
        mean, ar, exog, (sd, _, dof) = self.form
        if sd is None or dof is not None or ar.size or exog.size or mean.shape[1] <= UNROLLED:
            return general()
        wide = Wide.of(mean, sd)
        return if_any(wide.cancels, general, lambda: expanded(wide))

    def _residual_sums(self, window: Window, weights: Array) -> Sums:
        form, density = self
        residuals, trusted = form.residuals(window), weights
        if form.noise.dof is not None:
            dof, seen = form.noise.dof[:, None], total(window.observed.astype(weights.dtype))
            distance = density.distances(residuals, window.observed)[0]
            trusted = weights * (dof + seen) / (dof + distance)
        residuals, doubt = density.completed(residuals, window.observed, weights)
        features = jnp.concatenate([jnp.ones_like(weights[:1]), inputs(window)])
        if len(features) <= 8:
            gram = einsum("kt,ijt->kij", trusted, features[:, None] * features)
        else:
            gram = einsum("kit,jt->kij", trusted[:, None] * features, features)
        weighted = trusted[:, None] * residuals
        cross = einsum("kdt,it->kdi", weighted, features)
        if form.noise.cov is None:
            # Flat, since an axis of one channel makes XLA's reduction eight times slower.
            flat = (-1, residuals.shape[-1])
            squares = weighted.reshape(flat) * residuals.reshape(flat)
            scatter = squares.sum(-1).reshape(cross.shape[:2])
        else:
            scatter = matmul(weighted, residuals.mT)
        count = gram[:, 0, 0] if form.noise.dof is None else weights.sum(-1)
        return Sums(count, gram, cross, scatter + doubt)

    def expected(self, sums: Sums, anchor: Linear) -> Float[Array, ""]:
        """The weighted Gaussian log-likelihood, less a constant, from the `sums` of `anchor`.

        It is right to first order in the change of coefficients.
        """
        form, (_, whitener, log_scale, _) = self
        change = jnp.concatenate(
            [(form.intercept - anchor.intercept)[..., None], form.slopes() - anchor.slopes()], -1
        )
        if whitener.ndim == 2:
            scatter = sums.scatter.reshape(whitener.shape) - 2 * jnp.sum(change * sums.cross, -1)
            return -jnp.sum(whitener**2 * scatter / 2 + sums.rows[:, None] * log_scale)
        scatter = sums.scatter - 2 * matmul(change, sums.cross.mT)
        return -jnp.sum(matmul(whitener, scatter) * whitener) / 2 - jnp.sum(sums.rows * log_scale)


def inputs(window: Window) -> Float[Array, "inputs rows"]:
    """The lags, each with its channels together, and then the regressors."""
    return jnp.concatenate([window.lags.reshape(-1, window.y.shape[-1]), window.exog])


class LinearEmission(TableEmission):
    """What follows from having a `Linear` form."""

    @abc.abstractmethod
    def linear(self) -> Linear: ...

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self.prepared().log_table(window)

    def prepared(self) -> "Scorer":
        form = self.linear()
        return Scorer(form, form.noise.density())

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        form = self.linear()
        mean = -form.residuals(one_row(jnp.zeros(self.n_channels), lags, exog))[regime, :, 0]
        return mean + form.noise.sample(key, regime)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        form = self.linear()
        return form.noise.tails(form.residuals(one_row(y, lags, exog))[..., 0])

    def noise(self) -> Float[Array, " channels"]:
        return self.linear().noise.scales().max(0)


def check_noise(name: str, level: Array, sd: Array | None, cov: Array | None) -> tuple[int, int]:
    """Check a level and its noise, and return the numbers of regimes and channels."""
    if level is None or level.ndim not in (1, 2) or not level.size:
        shape = getattr(level, "shape", None)
        raise ValueError(
            f"`{name}` has shape {shape}, but must be (regimes,) or (regimes, channels)."
        )
    if (sd is None) == (cov is None):
        raise ValueError("Give the noise as either `sd` or `cov`.")
    regimes, channels = (*level.shape, 1)[:2]
    check_shape("sd", sd, f"one row for each of `{name}`", (regimes,), (regimes, channels), ())
    check_shape("cov", cov, "one matrix for each regime", (regimes, channels, channels))
    return regimes, channels


def per_channel(value: Array, regimes: int, channels: int) -> Float[Array, "regimes channels"]:
    """A scalar, (regimes,) or (regimes, channels) parameter in the last of those shapes."""
    return jnp.broadcast_to(value[:, None] if value.ndim == 1 else value, (regimes, channels))


class Gaussian(LinearEmission):
    """Independent rows. `mean` and `sd` are (K,) or (K, D); or `cov` is (K, D, D)."""

    mean: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)

    def __check_init__(self) -> None:
        check_noise("mean", self.mean, self.sd, self.cov)

    @property
    def n_channels(self) -> int:
        return (*self.mean.shape, 1)[1]

    def linear(self) -> Linear:
        regimes, channels = shape = self.n_regimes, self.n_channels
        sd = None if self.sd is None else per_channel(self.sd, *shape)
        no_lags, no_exog = jnp.zeros((regimes, 0, channels, channels)), jnp.zeros((*shape, 0))
        return Linear(self.mean.reshape(shape), no_lags, no_exog, Noise(sd, self.cov))


class Autoregression(LinearEmission):
    """y[t] = intercept + sum of ar[lag] y[t - lag] + exog x[t] + noise, all by regime.

    `ar` is (K, p), or (K, p, D, D) with `ar[k, lag, i, j]` the effect of channel j on channel i;
    lag 1 comes first. `exog` is (K, E) or (K, D, E). With `dof`, the noise is Student t, and `sd`
    or `cov` is its scale.
    """

    intercept: Any = parameter()
    ar: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    exog: Any = parameter(default=None)
    dof: Any = parameter(positive, default=None)

    def __check_init__(self) -> None:
        regimes, channels = check_noise("intercept", self.intercept, self.sd, self.cov)
        _check_ar(self.ar, regimes, channels)
        check_exog(self.exog, regimes, channels)
        check_shape("dof", self.dof, "one for each regime, or one for all", (regimes,), ())

    @classmethod
    def from_mean(
        cls, mean: Any, ar: Any, sd: Any = None, cov: Any = None, exog: Any = None, dof: Any = None
    ) -> "Autoregression":
        """Vasilyev (2014), equation 1: every lag is centred by the current regime's `mean`."""
        centred = cls(mean, ar, sd, cov, exog, dof)
        form = centred.linear()
        pull = einsum("kpij,kj->ki", form.ar, form.intercept).reshape(centred.intercept.shape)
        return centred.replace(intercept=to_float_array(centred.intercept - pull))

    @property
    def n_channels(self) -> int:
        return (*self.intercept.shape, 1)[1]

    @property
    def order(self) -> int:
        return self.ar.shape[1]

    @property
    def n_exog(self) -> int:
        return 0 if self.exog is None else self.exog.shape[-1]

    def linear(self) -> Linear:
        regimes, channels = shape = self.n_regimes, self.n_channels
        ar = self.ar if self.ar.ndim == 4 else self.ar[..., None, None] * jnp.eye(channels)
        exog = jnp.zeros((*shape, 0)) if self.exog is None else self.exog.reshape(*shape, -1)
        sd = None if self.sd is None else per_channel(self.sd, *shape)
        dof = None if self.dof is None else jnp.broadcast_to(self.dof, regimes)
        return Linear(self.intercept.reshape(shape), ar, exog, Noise(sd, self.cov, dof))


def _check_ar(ar: Array, regimes: int, channels: int) -> None:
    if ar is None:
        raise ValueError("`ar` is None; for no lags, pass an array of shape (regimes, 0).")
    order = ar.shape[1] if ar.ndim > 1 else 1
    shapes = (regimes, order), (regimes, order, channels, channels)
    check_shape("ar", ar, "a row of lags for each regime", *shapes)


def check_exog(exog: Array | None, regimes: int, channels: int) -> None:
    """Check coefficients of regressors: (K, D, E) or, for one channel, also (K, E)."""
    if exog is not None:
        width = exog.shape[-1] if exog.ndim > 1 else 1
        shapes = [(regimes, width)] * (channels == 1) + [(regimes, channels, width)]
        check_shape("exog", exog, "each regime's coefficients of the regressors", *shapes)
