"""Rows that are linear in their lags and regressors, with Gaussian or Student t noise."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import einsum, to_float_array
from jaxhmm.core.constraints import cholesky_factor, positive, positive_definite
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.emissions.base import Blueprint, Emission, per_channel
from jaxhmm.emissions.linear.emission import LinearEmission, blank_noise
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.noise import Noise


def check_noise(name: str, level: Array, sd: Any, cov: Any, root: Any = None) -> tuple[int, int]:
    """Check a level and its noise, and return the numbers of regimes and channels."""
    if level is None or level.ndim not in (1, 2) or not level.size:
        shape = getattr(level, "shape", None)
        raise ValueError(
            f"`{name}` has shape {shape}, but must be (regimes,) or (regimes, channels)."
        )
    check_one_noise(sd, cov, root)
    regimes, channels = (*level.shape, 1)[:2]
    check_shape("sd", sd, f"one row for each of `{name}`", (regimes,), (regimes, channels), ())
    for name, matrix in (("cov", cov), ("root", root)):
        check_shape(name, matrix, "one matrix for each regime", (regimes, channels, channels))
    return regimes, channels


def check_one_noise(*given: Array | None) -> None:
    if sum(value is not None for value in given) != 1:
        raise ValueError("Give the noise as either `sd` or `cov`, or as `cov`'s Cholesky `root`.")


class Gaussian(LinearEmission):
    """Independent Gaussian rows.

    Args:
        mean: (K,), or (K, D) for D channels.
        sd: (K,) or (K, D): the standard deviations of independent channels.
        cov: (K, D, D), in place of `sd`.
        root: The lower Cholesky factor of `cov`, in place of it. float32 needs this form for
            channels that are nearly collinear.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.Gaussian(mean=[0, 3], sd=[1, 2]).n_regimes
        2
    """

    takes = frozenset({"order", "exog", "form", "covariance"})

    mean: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    root: Any = parameter(cholesky_factor, default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_noise("mean", self.mean, self.sd, self.cov, self.root)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Emission:
        level, noise = np.zeros(blueprint.shape), blank_noise(blueprint, blueprint.shape)
        if not (blueprint.order or blueprint.n_exog or "dof" in noise):
            return Gaussian(level, **noise)
        return Autoregression(level, blank_ar(blueprint), exog=blueprint.exog(level.shape), **noise)

    @property
    def n_channels(self) -> int:
        return (*self.mean.shape, 1)[1]

    def linear(self) -> Linear:
        regimes, channels = shape = self.n_regimes, self.n_channels
        sd = None if self.sd is None else per_channel(self.sd, *shape)
        no_lags, no_exog = jnp.zeros((regimes, 0, channels, channels)), jnp.zeros((*shape, 0))
        return Linear(self.mean.reshape(shape), no_lags, no_exog, Noise.of(sd, self.cov, self.root))


class Autoregression(LinearEmission):
    """y[t] = intercept + sum of ar[lag] y[t - lag] + exog x[t] + noise, all by regime.

    Args:
        intercept: (K,), or (K, D) for D channels.
        ar: (K, p), or (K, p, D, D) with `ar[k, lag, i, j]` the effect of channel j on channel i.
            Lag 1 comes first.
        sd: (K,) or (K, D): the noise of independent channels.
        cov: (K, D, D), in place of `sd`.
        exog: (K, E) or (K, D, E), the coefficients of the regressors.
        dof: (K,) or one number. With it the noise is Student t, and `sd` or `cov` is its scale.
        root: The lower Cholesky factor of `cov`, in place of it.
    """

    level = "intercept"

    intercept: Any = parameter()
    ar: Any = parameter(role="lag")
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    exog: Any = parameter(role="slope", default=None)
    dof: Any = parameter(positive, default=None)
    root: Any = parameter(cholesky_factor, default=None, kw_only=True)

    def __check_init__(self) -> None:
        regimes, channels = check_noise("intercept", self.intercept, self.sd, self.cov, self.root)
        check_ar(self.ar, regimes, channels)
        check_exog(self.exog, regimes, channels)
        check_shape("dof", self.dof, "one for each regime, or one for all", (regimes,), ())

    @classmethod
    def from_mean(
        cls,
        mean: ArrayLike | list,
        ar: ArrayLike | list,
        sd: ArrayLike | list | None = None,
        cov: ArrayLike | list | None = None,
        exog: ArrayLike | list | None = None,
        dof: ArrayLike | list | None = None,
    ) -> Self:
        """Vasilyev (2014), equation 1: every lag is centred by the current regime's mean.

        Args:
            mean: (K,) or (K, D), the level that each regime returns to.
            ar: The coefficients of the lags, as in the constructor.
            sd: The noise of independent channels.
            cov: Its covariance, in place of `sd`.
            exog: The coefficients of the regressors.
            dof: The degrees of freedom, for Student t noise.
        """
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
        return Linear(
            self.intercept.reshape(shape), ar, exog, Noise.of(sd, self.cov, self.root, dof)
        )


def blank_ar(blueprint: Blueprint) -> np.ndarray:
    return np.zeros((blueprint.n_regimes, blueprint.order, *blueprint.shape[1:] * 2))


def check_ar(ar: Array, regimes: int, channels: int) -> None:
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
