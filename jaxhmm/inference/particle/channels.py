"""The channels' units, and which values the maps can be trusted on."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle.features import library

# A training value this many widths beyond the usual range is wild: about 25 sd for Gaussian data.
WIDTHS = 5
# A later value is wild at this multiple of the farthest training value. The multiple is doubled if
# training amounts to FEW independent rows, and goes on rising below that, as for a random walk.
FARTHER, FEW = 2, 10
# A channel is restless if under one training value in so many repeats, and there are enough.
RESTLESS, FEWEST_PAIRS = 500, 100
SAMPLED_ROWS = 512
ONE_TRIMMED_IN = 100


class Channels(Block):
    """Standardises rows. A `reach` of 0 marks a channel that was constant, and is ignored."""

    centre: Float[Array, " channels"] = parameter()
    scale: Float[Array, " channels"] = parameter(positive)
    reach: Float[Array, " channels"] = parameter()  # in units of `scale`
    restless: Float[Array, " channels"] = parameter()  # 1 if its values did not repeat, else 0

    def unstuck(self, y: Float[Array, "... channels"], before: Array) -> Array:
        """`y`, less what a restless channel repeats from the row `before`: its sensor is stuck."""
        return jnp.where((y == before) & (self.restless > 0), np.nan, y)

    def standardise(self, y: Float[Array, "... channels"]) -> "Standardised":
        return standardise(y, self.centre, self.scale, self.reach)

    def restore(self, value: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        """Undo `standardise`."""
        return self.centre + jnp.where(self.reach > 0, self.scale * value, 0)


class Standardised(NamedTuple):
    """Rows as the maps see them.

    `log_outside` changes the density's units, and scores wild values by a Cauchy law that no class
    owns. Extrapolating the maps to them would name a class with false certainty.
    """

    value: Float[Array, "... channels"]  # 0 where unseen
    seen: Bool[Array, "... channels"]
    log_outside: Float[Array, "..."]


def standardise(y: Array, centre: Array, scale: Array, reach: Array) -> Standardised:
    xp = library(y)
    present = xp.isfinite(y) & (reach > 0)
    value = (xp.where(present, y, centre) - centre) / scale
    seen = present & (abs(value) <= reach)
    cauchy = -math.log(math.pi) - 2 * xp.log(xp.hypot(1, value))
    term = xp.where(seen, 0, cauchy) - xp.log(scale)
    return Standardised(xp.where(seen, value, 0), seen, xp.where(present, term, 0).sum(axis=-1))


def measure(
    y: Float[Array, "rows channels"], labels: Int[Array, " rows"], n_classes: int
) -> tuple[Array, Array, Array, Array]:
    """The fields of `Channels` for some training rows, wild values apart."""
    xp = library(y)
    low, high = _usual_range(y, labels, n_classes)
    # A channel that is nearly always constant has only its rare values to go by.
    rare, present = ~(high > low), xp.isfinite(y)
    low = xp.where(rare, xp.where(present, y, np.inf).min(axis=0), low)
    high = xp.where(rare, xp.where(present, y, -np.inf).max(axis=0), high)
    live = high > low
    low, high = (xp.where(present.any(axis=0), end, 0) for end in (low, high))
    width, middle = xp.where(live, high - low, 1), low + (high - low) / 2
    value = (y - middle) / width
    usual = abs(value) <= WIDTHS + 0.5
    share, value = usual / usual.sum(axis=0).clip(1), xp.where(usual, value, 0)
    mean = (share * value).sum(axis=0)
    sd = xp.where(live, (share * (value - mean) ** 2).sum(axis=0) ** 0.5, 1)
    steps, pairs = value[1:] - value[:-1], usual[1:] & usual[:-1]
    independent = (pairs * steps**2).sum(axis=0) / (4 * sd**2)
    farthest = (usual * abs(value - mean)).max(axis=0)
    reach = xp.minimum(FARTHER * farthest * (1 + FEW / independent.clip(0.1)), WIDTHS + 0.5)
    restless = RESTLESS * (pairs & (steps == 0)).sum(axis=0) < pairs.sum(axis=0) - FEWEST_PAIRS
    return middle + width * mean, width * sd, live * reach / sd, restless * 1.0


def _usual_range(y: Array, labels: Array, n_classes: int) -> tuple[Array, Array]:
    """The span of every class's central values, so that a rare class is not taken for outliers."""
    xp = library(y)
    member = (labels == xp.arange(-1, n_classes)[:, None]) & xp.isfinite(y).any(axis=1)
    count = member.sum(axis=1, keepdims=True)
    rank = (-(-count // SAMPLED_ROWS)).clip(1) * xp.arange(SAMPLED_ROWS)
    # One search serves all classes, since each one's ranks go on from the last one's.
    places = xp.searchsorted(member.cumsum(), count.cumsum()[:, None] - count + rank + 1)
    sample = xp.sort(xp.where((rank < count)[..., None], y[places % len(y)], np.nan), axis=1)
    size = xp.isfinite(sample).sum(axis=1, keepdims=True)
    cut = xp.minimum(-(-size // ONE_TRIMMED_IN), (size - 1).clip(0) // 2)
    low, high = (xp.take_along_axis(sample, index, 1) for index in (cut, size - 1 - cut))
    low, high = xp.where(size > 0, low, np.inf), xp.where(size > 0, high, -np.inf)
    return low.min(axis=(0, 1)), high.max(axis=(0, 1))
