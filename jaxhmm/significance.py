"""Tests of forecasts, on the arrays of one series. `metrics` reads their input and batches them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import matmul

ByRow = Float[Array, " rows"]


class ShortfallTest(NamedTuple):
    """Whether values fell further below their quantiles than their shortfalls foretold.

    Attributes:
        rows: How many rows have a value, a quantile and a shortfall.
        breaches: How many of those are below their quantile.
        ratio: How far the values fell below, as a multiple of what was forecast. It should be 1.
        statistic: The log of `ratio` over its standard error.
        p_value: One-sided: a small one says that the forecasts understate the risk.
    """

    rows: Int[Array, "..."]
    breaches: Int[Array, "..."]
    ratio: Float[Array, "..."]
    statistic: Float[Array, "..."]
    p_value: Float[Array, "..."]


class DieboldMariano(NamedTuple):
    """Diebold and Mariano's (1995) test that two forecasts have the same expected loss.

    Attributes:
        rows: How many rows both have a loss for.
        difference: The first's mean loss less the second's. Below 0, the first did better.
        statistic: That over its standard error.
        p_value: Two-sided, from the normal distribution.
    """

    rows: Int[Array, "..."]
    difference: Float[Array, "..."]
    statistic: Float[Array, "..."]
    p_value: Float[Array, "..."]


def shortfall_test(y: ByRow, quantile: ByRow, shortfall: ByRow, q: Array) -> ShortfallTest:
    """By Nolde and Ziegel's (2017) identification function of the shortfall, over `room`."""
    scored = ~jnp.isnan(y) & ~jnp.isnan(quantile) & ~jnp.isnan(shortfall)
    breach = scored & (y < quantile)
    # A row whose shortfall is its quantile, as at a count of 0, says nothing unless it breaches.
    counted = breach | (scored & (shortfall != quantile))
    room = jnp.where(breach, quantile - shortfall, 1)
    ratios = jnp.where(breach, quantile - y, 0) / (q * room)
    count = counted.sum(dtype=y.dtype)
    ratio = jnp.where(jnp.any(scored & (shortfall > quantile)), np.nan, ratios.sum() / count)
    # In logs, since with few breaches the mean itself is too skewed for a normal approximation.
    varies = (ratio > 0) & (ratio < np.inf)
    offsets = jnp.where(counted & varies, ratios / jnp.where(varies, ratio, 1) - 1, 0)
    variance = jnp.where(varies, jnp.sum(offsets**2) / (count * (count - 1)), 1)
    statistic = jnp.log(ratio) / jnp.sqrt(variance)
    counts = scored.sum(dtype=jnp.int32), breach.sum(dtype=jnp.int32)
    return ShortfallTest(*counts, ratio, statistic, ndtr(-statistic))


def diebold_mariano(differences: ByRow, lags: int | None) -> DieboldMariano:
    """With Newey and West's variance, by default over the cube root of the rows, rounded up."""
    scored = ~jnp.isnan(differences)
    rows = scored.sum(dtype=jnp.int32)
    count = rows.astype(differences.dtype)
    mean = jnp.where(scored, differences, 0).sum() / count
    offsets = jnp.where(scored, differences - mean, 0)
    # In their own units, or the squares of small losses would underflow.
    unit = jnp.abs(offsets).max()
    offsets /= jnp.where(unit > 0, unit, 1)
    most = math.ceil(len(offsets) ** (1 / 3)) if lags is None else min(lags, len(offsets) - 1)
    steps = np.arange(most + 1)
    width = jnp.sum(steps**3 < rows) if lags is None else lags
    kernel = jnp.maximum(1 - np.abs(np.r_[steps[:0:-1], steps]) / (width + 1.0), 0)
    padded, kernel = jnp.pad(offsets, most), kernel.astype(offsets.dtype)
    smoothed = jnp.convolve(padded, kernel, "valid", precision="highest")
    error = unit * jnp.sqrt(matmul(offsets, smoothed)) / count
    statistic = jnp.where((mean == 0) & (rows > 1), 0, mean / jnp.where(rows > 1, error, np.nan))
    return DieboldMariano(rows, mean, statistic, 2 * ndtr(-jnp.abs(statistic)))
