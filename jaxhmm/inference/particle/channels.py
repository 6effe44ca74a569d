"""The channels' units, and which values the maps can be trusted on."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle.extremes import FEW, Extremes
from jaxhmm.inference.particle.features import library

# A training value this many widths beyond the usual range is a gross outlier: about 25 sd for
# Gaussian data.
WIDTHS = 5
# No later value is trusted beyond this multiple of the farthest training value. The multiple is
# doubled if training amounts to FEW independent rows, and goes on rising below that.
FARTHER = 2
# A channel cannot stick unless under one training value in so many repeats, and there are enough.
RARE_REPEATS, FEWEST_PAIRS = 500, 100
SAMPLED_ROWS = 512
ONE_TRIMMED_IN = 100


class Standardised(NamedTuple):
    """Rows as a model sees them.

    `log_outside` changes the density's units, and adds a Cauchy tail for each extreme value.
    """

    value: Float[Array, "... channels"]  # 0 where unseen
    seen: Bool[Array, "... channels"]
    log_outside: Float[Array, "..."]
    extreme: Bool[Array, "..."]  # whether the row has such a value


class Channels(Block):
    """Standardises rows. A `reach` of 0 marks a channel that was constant, and is ignored.

    Without `extremes`, a value beyond `reach` counts as missing.
    """

    centre: Float[Array, " channels"] = parameter()
    scale: Float[Array, " channels"] = parameter(positive)
    reach: Float[Array, " channels"] = parameter()  # in units of `scale`
    restless: Float[Array, " channels"] = parameter()  # 1 if its values did not repeat, else 0
    extremes: Extremes | None = None

    def _classify(self, y: Array, before: ArrayLike) -> tuple[Array, Array, Array]:
        """The standardised values, which of them can be used as they are, and which are extreme."""
        present = jnp.isfinite(y) & (self.reach > 0)
        value = (jnp.where(present, y, self.centre) - self.centre) / self.scale
        # A sensor that repeats itself exactly is stuck, unless it is at the end of its scale.
        stuck = (y == before) & (self.restless > 0)
        if self.extremes is None:
            extreme = ~stuck & (abs(value) > self.reach)
        else:
            extreme = self.extremes.sides(value) != 0
        return value, present & ~(stuck | extreme), extreme

    def is_extreme(self, y: Float[Array, "... channels"]) -> Bool[Array, "..."]:
        """Whether each row has an extreme value."""
        return self._classify(y, np.nan)[2].any(axis=-1)

    def as_lags(self, y: Float[Array, "... channels"], before: ArrayLike) -> Array:
        """Standardised values, with NaN for those that are stuck or extreme."""
        value, usable, _ = self._classify(y, before)
        return jnp.where(usable, value, np.nan)

    def standardise(self, y: Float[Array, "... channels"], before: Array) -> Standardised:
        """Read rows, given the row `before` each."""
        value, seen, extreme = self._classify(y, before)
        log_outside = _log_outside(value, seen, extreme, self.scale)
        if self.extremes is not None:
            earlier = (before - self.centre) / self.scale
            inside = self.extremes.winsorised(jnp.where(seen | extreme, value, np.nan), earlier)
            inside = stop_gradient(inside)
            value, seen = jnp.where(extreme, inside, value), seen | (extreme & ~jnp.isnan(inside))
        return Standardised(jnp.where(seen, value, 0), seen, log_outside, extreme.any(axis=-1))

    def restore(self, value: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        """Undo `standardise`."""
        return self.centre + jnp.where(self.reach > 0, self.scale * value, 0)


def _log_outside(value: Array, seen: Array, extreme: Array, scale: Array) -> Array:
    xp = library(value)
    size = xp.minimum(abs(xp.where(extreme, value, 1)), xp.finfo(value.dtype).max).clip(1)
    cauchy = -math.log(math.pi) - 2 * xp.log(size) - xp.log1p(size**-2)
    return (extreme * cauchy - (seen | extreme) * xp.log(scale)).sum(axis=-1)


def standardise_training(y: Array, centre: Array, scale: Array, reach: Array) -> Standardised:
    """Read training rows, in NumPy unless they are traced. Gross outliers count as missing."""
    xp = library(y)
    present = xp.isfinite(y) & (reach > 0)
    value = (xp.where(present, y, centre) - centre) / scale
    outlier = abs(value) > reach
    seen = present & ~outlier
    log_outside = _log_outside(value, seen, outlier, scale)
    return Standardised(xp.where(seen, value, 0), seen, log_outside, outlier.any(axis=-1))


def measure(
    y: Float[Array, "rows channels"], labels: Int[Array, " rows"], n_classes: int
) -> tuple[Array, Array, Array, Array]:
    """The fields of `Channels` for some training rows, gross outliers apart."""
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
    restless = RARE_REPEATS * (pairs & (steps == 0)).sum(axis=0) < pairs.sum(axis=0) - FEWEST_PAIRS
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
