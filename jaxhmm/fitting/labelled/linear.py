"""Gaussian, Student t and autoregressive emissions, fitted from labels in closed form."""

from typing import NamedTuple

import numpy as np

from jaxhmm.emissions.gaussian import Autoregression
from jaxhmm.fitting.labelled.moments import RowMoments, moments
from jaxhmm.fitting.validation import LabelledRows
from jaxhmm.inference.particle.novelty import BACKGROUND_DOF, BACKGROUND_VARIANCE, WALK_STEPS
from jaxhmm.inference.tempered import Background

DOF = 5.0
# How hard each class's slopes are pulled to the pooled ones, and those to each channel's own lags.
SHRINKAGE = 0.01
LARGEST_ROOT = 0.999
NOISE_FLOOR = 1e-6
BACKGROUND_RIDGE = 1e-3


class ClassRegressions(NamedTuple):
    """Each class's least squares, before its covariance is shrunk."""

    counts: np.ndarray
    intercept: np.ndarray
    ar: np.ndarray
    cov: np.ndarray


def regress(rows: LabelledRows, order: int) -> ClassRegressions:
    """Each class's rows on `order` lags. With lags, only complete rows count."""
    width = rows.y.shape[1]
    if not order:
        each = [moments(rows.y[rows.labels == number]) for number in range(rows.classes)]
        counts, mean, cov = map(np.array, zip(*each, strict=True))
        return ClassRegressions(counts, mean, np.zeros((rows.classes, 0, width, width)), cov)
    joined = np.hstack([rows.y, *(rows.lagged(lag + 1) for lag in range(order))])
    labels = np.where(np.isnan(joined).any(axis=1), -1, rows.labels)
    each = [moments(joined[labels == number]) for number in range(rows.classes)]
    count = max(sum(own.rows for own in each), 1)
    pooled = np.sum([own.rows * own.cov for own in each], axis=0) / count
    own_lags = np.zeros((width, order * width))
    for channel in range(width):
        alone = pooled[channel::width, channel::width]
        own_lags[channel, channel::width] = _slopes(alone, np.zeros((1, order)), NOISE_FLOOR)
    shared = _slopes(pooled, own_lags, SHRINKAGE + order * width / count)
    fits = [_autoregress(own, shared) for own in each]
    return ClassRegressions(*map(np.array, zip(*fits, strict=True)))


def _slopes(cov: np.ndarray, prior: np.ndarray, ridge: float) -> np.ndarray:
    """Ridge regression of a row on its lags, towards `prior`, from their joint covariance."""
    width, inputs = prior.shape
    lagged, cross = cov[width:, width:], cov[:width, width:]
    return prior + np.linalg.solve(lagged + ridge * np.eye(inputs), (cross - prior @ lagged).T).T


def _autoregress(joined: RowMoments, shared: np.ndarray) -> tuple:
    width, inputs = shared.shape
    ar = _slopes(joined.cov, shared, SHRINKAGE + inputs / joined.rows) if joined.rows else shared
    # An explosive class would run away in forecasts.
    root = np.abs(np.linalg.eigvals(np.vstack([ar, np.eye(inputs - width, inputs)]))).max()
    ar = ar / max(1, root / LARGEST_ROOT) ** (1 + np.arange(inputs) // width)
    residual = np.hstack([np.eye(width), -ar])
    by_lag = ar.reshape(width, -1, width).swapaxes(0, 1)
    return joined.rows, residual @ joined.mean, by_lag, residual @ joined.cov @ residual.T


class LinearCandidate(NamedTuple):
    """Friedman's (1989) regularised covariances: pooled over classes, then given a ridge."""

    order: int
    student: bool
    pooling: float
    ridge: float  # a share of each channel's variance; with a lag, of its pooled noise variance

    def __str__(self) -> str:
        family = "Student t" if self.student else "Gaussian"
        lags = f" AR({self.order})" if self.order else ""
        sharing = {0.0: "own", 1.0: "shared"}.get(self.pooling, "half-shared")
        return f"{family}{lags}, {sharing} covariance, ridge {self.ridge:g}"

    def emission(self, fitted: ClassRegressions) -> Autoregression:
        counts, width = fitted.counts, fitted.cov.shape[1]
        pooled = np.average(fitted.cov, axis=0, weights=counts + 1e-9)
        # A class with few rows for its channels leans on the others.
        own = ((1 - self.pooling) * counts / (counts + width))[:, None, None]
        cov = own * fitted.cov + (1 - own) * pooled
        unit = pooled.diagonal() if self.order else np.ones(width)
        # The floor also keeps a wide class's matrix positive definite in float32.
        floor = NOISE_FLOOR * np.maximum(1, cov.diagonal(axis1=1, axis2=2) * width)
        cov += (self.ridge * unit + floor)[:, None] * np.eye(width)
        if self.student:
            return Autoregression(fitted.intercept, fitted.ar, cov=cov * (1 - 2 / DOF), dof=DOF)
        return Autoregression(fitted.intercept, fitted.ar, cov=cov)


def background(rows: LabelledRows) -> Background:
    """A row of an unknown class: a factor model, whose factors lie anywhere or take a step."""
    _, mean, cov = moments(rows.y)
    cov = cov + BACKGROUND_RIDGE * np.eye(len(cov))
    # A channel's noise is at most what the others leave of it, and half the variance of its steps.
    steps = (rows.y - rows.lagged(1)) ** 2
    half_step = (np.nansum(steps, axis=0) + 2) / (2 * np.isfinite(steps).sum(axis=0) + 2)
    sd = np.sqrt(np.minimum(1 / np.linalg.inv(cov).diagonal(), half_step + BACKGROUND_RIDGE))
    values, axes = np.linalg.eigh(cov / np.outer(sd, sd))
    signal, loadings = (values - 1).clip(0), sd[:, None] * axes
    noise, gain = values - signal, signal / values
    slope = (loadings * gain) @ (axes.T / sd)

    def student(intercept: np.ndarray, ar: np.ndarray, variances: np.ndarray) -> Autoregression:
        scale = (loadings * variances) @ loadings.T + NOISE_FLOOR * len(cov) * np.eye(len(cov))
        return Autoregression(intercept[None], ar[None], cov=scale[None], dof=BACKGROUND_DOF)

    anywhere = student(mean, np.zeros((0, *cov.shape)), noise + BACKGROUND_VARIANCE * signal)
    walks = (noise + gain + step**2 * signal for step in WALK_STEPS)
    return Background(anywhere, tuple(student(mean - slope @ mean, slope[None], v) for v in walks))
