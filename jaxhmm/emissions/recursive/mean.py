"""The mean of a GARCH row: a regression of each channel on its own lags and on the regressors."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.units import Units


class Mean(NamedTuple):
    intercept: Float[Array, "regimes channels"]
    ar: Float[Array, "regimes channels order"]
    exog: Float[Array, "regimes channels regressors"]

    def at(self, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        """Of one row."""
        return self.of(lags[..., None], exog[..., None])[..., 0]

    def of(self, lags: Array, exog: Array) -> Float[Array, "regimes channels rows"]:
        """Of a window's lags and regressors. With none of either, it has one row for all."""
        mean = self.intercept[..., None]
        if self.ar.size:
            mean += einsum("kdp,pdt->kdt", self.ar, lags)
        if self.exog.size:
            mean += matmul(self.exog, exog)
        return mean

    def shocks(self, window: Window) -> Float[Array, "regimes channels rows"]:
        return window.y - self.of(window.lags, window.exog)

    def rescaled(self, y: Units, exog: Units) -> "Mean":
        """The same regression, of rows and regressors in these units."""
        lags = jnp.broadcast_to(y.centre, self.ar.shape[:0:-1])
        slopes = self.exog * exog.scale / y.scale[:, None] if self.exog.size else self.exog
        return Mean(y.of(self.at(lags, exog.centre)), self.ar, slopes)


def inputs_of(window: Window) -> Float[Array, "channels inputs rows"]:
    """What each channel is regressed on: a constant, its lags, and the regressors."""
    exog = jnp.broadcast_to(window.exog, (len(window.y), *window.exog.shape))
    return jnp.concatenate([jnp.ones_like(window.y)[:, None], window.lags.swapaxes(0, 1), exog], 1)
