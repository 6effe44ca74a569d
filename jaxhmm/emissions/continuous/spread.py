"""What families share whose channels each have a mean and one parameter of spread."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.core.estimation import FitContext
from jaxhmm.core.parameters import check_shape
from jaxhmm.emissions.base import Collapse, TableEmission
from jaxhmm.emissions.window import Window, sum_over_rows

ByChannel = Float[Array, "regimes channels"]


class ResidualSums(NamedTuple):
    """Weighted sums of two functions of each value's distance from the regime's mean."""

    rows: ByChannel
    first: ByChannel
    second: ByChannel
    anchor: ByChannel  # the mean


class MeanAndSpread(TableEmission):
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

    @property
    def uses_em(self) -> bool:
        return True

    def statistics(self, data: Window, weights: Array, context: FitContext) -> ResidualSums:
        def part(window: Window, weights: Array) -> list[Array]:
            each = weights[:, None] * window.observed
            terms = (jnp.where(each > 0, a, 0) for a in (1, *self._residuals(window.y)))
            return [jnp.sum(each * term, -1) for term in terms]

        sums = sum_over_rows(part, *super().statistics(data, weights, context))
        return ResidualSums(*sums, self._table(self.mean))  # type: ignore[call-arg]

    def _collapse(
        self, occupancy: Array, variance: ByChannel, spread: ByChannel, context: FitContext
    ) -> Collapse:
        """`spread` is the variance on a scale on which the regimes can be compared."""
        alive, thin = ~context.dead, occupancy < jnp.minimum(3, 0.5 * occupancy.mean())
        log_scale = jnp.sum(alive * jnp.log(spread), 1) / jnp.maximum(2 * alive.sum(), 1)
        narrow = log_scale < jnp.sum(occupancy * log_scale) / occupancy.sum() - math.log(20)
        narrow &= (occupancy > 0.5) & (occupancy < 12)
        return Collapse(thin, narrow, (variance < 1.5 * context.floor) & alive)
