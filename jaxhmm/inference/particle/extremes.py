"""Values far beyond the training rows: evidence for the class on that side, or a failed sensor.

No fitted density can be trusted so far out: there the class with the widest tail always wins. So
such a value is winsorised, to a level that the outermost class on its side really reaches. It is
left out if the other channels contradict that level.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import is_traced, total
from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle.features import AnyArray, library

# In standard deviations of the outermost class: from its mean to the winsorised level, and from
# the farthest training value to the first extreme one.
LEVEL_SDS, LIMIT_SDS = 2, 3
NARROWEST_CLASS = 0.1
# A channel that amounts to FEW independent rows may go twice as far again, as a random walk does.
FEW = 10
PREDICTORS = 8
SMALLEST_RESIDUAL = 0.1
# The others contradict a level if they make it this much less likely, in nats.
CONTRADICTION = 2.5
# A value this many widths out is a recording error until the next row repeats the excursion.
GROSS_WIDTHS = 100

SIDES = np.array([[-1], [1]], np.int8)


class Extremes(Block):
    """Where each standardised channel's extreme values begin, and what the others say of it."""

    limits: Float[Array, "2 channels"] = parameter()  # low, then high
    levels: Float[Array, "2 channels"] = parameter()  # what an extreme value is winsorised to
    # The rest is of the training rows with every class weighted alike.
    mean: Float[Array, " channels"] = parameter()
    sd: Float[Array, " channels"] = parameter(positive)
    predictors: Float[Array, "predictors channels"] = parameter()  # the numbers of other channels
    slopes: Float[Array, "predictors channels"] = parameter()  # on them, in units of `sd`
    residual: Float[Array, " channels"] = parameter(positive)  # the share of variance left

    def sides(self, value: Float[Array, "... channels"]) -> Array:
        """-1 or 1 for an extreme value, and 0 for any other or for NaN."""
        return (value > self.limits[1]).astype(value.dtype) - (value < self.limits[0])

    def winsorised(
        self, value: Float[Array, "... channels"], before: Float[Array, "... channels"]
    ) -> Float[Array, "... channels"]:
        """Each extreme value at its level, or NaN if its sensor has failed. NaN is missing."""
        side, width = self.sides(value), self.levels[1] - self.levels[0]
        gross = (abs(value) > GROSS_WIDTHS * width) & (side != 0) & (self.sides(before) != side)
        value = jnp.where(side == 0, value, jnp.where(side > 0, self.levels[1], self.levels[0]))
        value = jnp.where(gross, np.nan, value)
        score = (value - self.mean) / self.sd
        others = score[..., self.predictors.astype(jnp.int32)]
        expected = total(jnp.where(jnp.isnan(others), 0, self.slopes * others), axis=-2)
        # The variance that a missing predictor would have explained comes back, in proportion.
        sizes = abs(self.slopes)
        lost = total(jnp.isnan(others) * sizes, axis=-2) / jnp.maximum(total(sizes), 1e-6)
        variance = self.residual + (1 - self.residual) * lost
        shortfall = jnp.maximum(side * (score - expected), 0)
        surprise = (shortfall**2 / variance + jnp.log(variance) - score**2) / 2
        return jnp.where(surprise > CONTRADICTION, np.nan, value)


def measure_extremes(
    value: Float[Array, "channels rows"],
    seen: Bool[Array, "channels rows"],
    labels: Int[Array, " rows"],
    n_classes: int,
    reach: Float[Array, " channels"],
) -> Extremes:
    """From standardised training rows, which are 0 where unseen. No limit is beyond `reach`."""
    xp = library(value)
    labels = xp.where((labels >= 0).any(), labels, 0)
    member = ((labels == xp.arange(n_classes)[:, None]) & seen.any(axis=0)).astype(value.dtype)
    counts = member @ seen.T
    means = member @ value.T / counts.clip(1)
    sds = (member @ (value**2).T / counts.clip(1) - means**2).clip(0) ** 0.5
    outward = xp.where(counts > 0, SIDES[:, None] * means + LEVEL_SDS * sds, -np.inf)
    outermost_sd = xp.take_along_axis(sds[None], outward.argmax(axis=1)[:, None], 1)[:, 0]
    farthest = xp.stack([-value.min(axis=1), value.max(axis=1)]).clip(0)
    levels = xp.where(counts.any(axis=0), xp.minimum(outward.max(axis=1), farthest), farthest)

    steps = (seen[:, 1:] & seen[:, :-1]) * (value[:, 1:] - value[:, :-1]) ** 2
    within = (counts * sds**2).sum(axis=0) / counts.sum(axis=0).clip(1)
    independent = (steps.sum(axis=1) / (4 * within.clip(NARROWEST_CLASS**2))).clip(0.1)
    margin = LIMIT_SDS * outermost_sd.clip(NARROWEST_CLASS) + 2 * farthest * FEW / independent
    limits = xp.minimum(farthest + margin, reach)
    weight = (member / member.sum(axis=1, keepdims=True).clip(1)).sum(axis=0)
    return Extremes(SIDES * limits, SIDES * levels, *_regress(value, seen, weight, independent))


def _regress(value: Array, seen: Array, weight: Array, independent: Array) -> tuple[AnyArray, ...]:
    """Regress each channel on those that it is most correlated with."""
    xp, channels = library(value), len(value)
    share = weight * seen
    share = share / share.sum(axis=1, keepdims=True).clip(1e-30)
    mean = (share * value).sum(axis=1)
    centred = seen * (value - mean[:, None])
    sd = (share * centred**2).sum(axis=1).clip(1e-12) ** 0.5
    squares = (weight * centred**2) @ seen.T  # over the rows that have both channels
    correlation = (weight * centred) @ centred.T / (squares * squares.T).clip(1e-30) ** 0.5
    # Slow channels are correlated by accident, so each must be two standard errors from 0.
    real = correlation**2 * xp.minimum(independent, independent[:, None]) > 4
    strength = real * abs(correlation) * (1 - xp.eye(channels))
    chosen = xp.argsort(-strength, axis=1, stable=True)[:, : min(PREDICTORS, max(channels - 1, 1))]
    used = xp.take_along_axis(strength, chosen, 1) > 0
    cross = used * xp.take_along_axis(correlation, chosen, 1)
    among = used[:, None] * used[..., None] * correlation[chosen[:, None], chosen[..., None]]
    # Correlations taken pair by pair need not be consistent. Their square is positive definite.
    gram = among @ among + SMALLEST_RESIDUAL**2 * xp.eye(chosen.shape[1])
    solve = linalg.solve if is_traced(gram) else np.linalg.solve
    slopes = solve(gram, among @ cross[..., None])[..., 0]
    residual = (1 - (slopes * cross).sum(axis=1)).clip(SMALLEST_RESIDUAL, 1)
    return mean, sd, chosen.T * 1.0, slopes.T, residual
