"""What families share whose channels each have a mean and one parameter of spread."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.parameters import check_shape
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    Spread,
)
from jaxhmm.emissions.window import Window, sum_over_rows

ByChannel = Float[Array, "regimes channels"]


class ResidualSums(NamedTuple):
    """Weighted sums of two functions of each value's distance from the regime's mean."""

    rows: ByChannel
    first: ByChannel
    second: ByChannel
    anchor: ByChannel  # the mean


class MeanAndSpread(Emission):
    """Independent channels, each with a mean and one parameter of spread."""

    mean: eqx.AbstractVar[Any]

    def _check_spread(self, name: str) -> None:
        if self.mean.ndim not in (1, 2) or not self.mean.size:
            raise ValueError(f"`mean` has shape {self.mean.shape}, but must be (K,) or (K, D).")
        check_shape(name, getattr(self, name), "one for each of `mean`", self.mean.shape)

    @property
    def n_channels(self) -> int:
        return (*self.mean.shape, 1)[1]

    def _table(self, value: Any) -> ByChannel:
        return value.reshape(self.n_regimes, -1)

    def _residuals(self, y: Float[Array, "channels rows"]) -> tuple[Array, Array]:
        """The two functions, each (regimes, channels, rows)."""
        raise NotImplementedError


class ResidualEstimator(EmissionEstimator):
    """Of a `MeanAndSpread`."""

    @property
    def uses_em(self) -> bool:
        return True

    def statistics(self, data: Window, weights: Array) -> ResidualSums:
        block = self.block

        def part(window: Window, weights: Array) -> list[Array]:
            each = weights[:, None] * window.observed
            terms = (jnp.where(each > 0, a, 0) for a in (1, *block._residuals(window.y)))
            return [jnp.sum(each * term, -1) for term in terms]

        rows, first, second = sum_over_rows(part, *self.with_prior(data, weights))
        return ResidualSums(rows, first, second, block._table(block.mean))

    def _spreads(self, variance: ByChannel, relative: ByChannel) -> list[Spread]:
        channels = np.arange(self.block.n_channels)
        return [Spread(channels, 2, variance=variance[:, None], relative=relative[:, None])]
