"""Evidence from a multinomial logistic regression on a row and the rows before it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.constraints import positive, positive_definite
from jaxhmm.core.parameters import check_count, check_shape, parameter, static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.noise import Noise
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option

# A channel that stands still counts as moving by this share of its usual step.
STILL = 0.1


class Logistic(Emission):
    """Each regime's log evidence is `intercept + slopes @ features`. It is no density of `y`.

    The features come in groups of one for each channel: the row; its distance from each row of
    `bends`; and for each of `spans`, the mean of that many last rows, then the log of their mean
    absolute step over `step`. Missing channels are predicted from the rest by `mean` and `cov`,
    and the row's evidence is cut by their share. Missing lags are left out of the means.

    Args:
        intercept: (K,): the regression's, less the log of each regime's share.
        slopes: (K, groups, D).
        mean: The rows' mean, (D,).
        cov: Their covariance, (D, D).
        bends: The knots of piecewise-linear terms, one row for each.
        step: Each channel's usual absolute change from row to row. `spans` needs it.
        spans: How many last rows each pair of running features covers.
        middle: With `width`, every value first becomes `width * asinh((y - middle) / width)`.
        width: The scale of that transform, which shortens heavy tails.
    """

    intercept: Float[Any, " regimes"] = parameter()
    slopes: Float[Any, "regimes groups channels"] = parameter()
    mean: Float[Any, " channels"] = parameter(trainable=False)
    cov: Float[Any, "channels channels"] = parameter(positive_definite, trainable=False)
    bends: Float[Any, "knots channels"] = parameter(trainable=False, default=None)
    step: Float[Any, " channels"] = parameter(positive, trainable=False, default=None)
    spans: tuple[int, ...] = static(default=())
    middle: Float[Any, " channels"] = parameter(trainable=False, default=None)
    width: Float[Any, " channels"] = parameter(positive, trainable=False, default=None)

    def __check_init__(self) -> None:
        regimes, channels = self.intercept.size, self.mean.size
        bends = 0 if self.bends is None else self.bends.size // channels
        for span in self.spans:
            check_count("spans", span)
        if self.spans and self.step is None:
            raise InputError(
                Option("spans"),
                " needs ",
                Option("step"),
                ", each channel's usual change from row to row.",
            )
        if (self.middle is None) != (self.width is None):
            raise InputError(
                "Give both ", Option("middle"), " and ", Option("width"), ", or neither."
            )
        check_shape("intercept", self.intercept, "one for each regime", (regimes,))
        for name in ("mean", "step", "middle", "width"):
            check_shape(name, getattr(self, name), "one for each channel", (channels,))
        check_shape("cov", self.cov, "a row and a column for each channel", (channels, channels))
        check_shape("bends", self.bends, "a column for each channel", (bends, channels))
        shape = (regimes, 1 + bends + 2 * len(self.spans), channels)
        check_shape("slopes", self.slopes, "regimes, groups of features, channels", shape)

    @property
    def n_channels(self) -> int:
        return self.mean.shape[0]

    @property
    def order(self) -> int:
        return max(self.spans, default=0)

    def renumbered(self, order: Int[ArrayLike, " regimes"]) -> "Logistic":
        return self.replace(intercept=self.intercept[order], slopes=self.slopes[order])

    def features(
        self, window: Window
    ) -> tuple[Float[Array, "groups channels rows"], Float[Array, " rows"]]:
        """Each row's features, and the share of its channels that were observed.

        Args:
            window: The rows, with their lags.
        """
        y, lags = window.unmasked()
        seen = ~jnp.isnan(y)
        centre = self.mean[:, None]
        density = Noise(None, self.cov[None]).density()
        rest = density.completed((window.y - centre)[None], seen, jnp.zeros_like(y[:1]))[0][0]
        values = jnp.concatenate([jnp.where(seen, window.y, centre + rest)[None], window.lags])
        known = jnp.concatenate([seen[None], ~jnp.isnan(lags)])
        if self.width is not None:
            width = self.width[:, None]
            values = width * jnp.arcsinh((values - self.middle[:, None]) / width)
        groups = [values[:1]]
        if self.bends is not None:
            groups.append(jnp.abs(values[0] - self.bends[..., None]))
        for span in self.spans:
            now, before, usual = slice(span), slice(1, span + 1), self.step[:, None]
            level = _mean_or(values[now], known[now], values[0])
            step = _mean_or(
                jnp.abs(values[now] - values[before]), known[now] & known[before], usual
            )
            groups.append(jnp.stack([level, jnp.log(step / usual + STILL)]))
        return jnp.concatenate(groups), seen.mean(0, dtype=values.dtype)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        features, share = self.features(window)
        slopes = self.slopes.reshape(len(self.slopes), -1)
        return share * (self.intercept[:, None] + matmul(slopes, features.reshape(-1, len(share))))


def _mean_or(values: Float[Array, "lags channels rows"], known: Array, otherwise: Array) -> Array:
    count = known.sum(0, dtype=values.dtype)
    mean = jnp.where(known, values, 0).sum(0) / jnp.maximum(count, 1)
    return jnp.where(count > 0, mean, otherwise)
