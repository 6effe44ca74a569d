"""Multinomial logistic regression on the host, where no size of data needs compiling."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from jaxhmm.backend.numerics import to_float_array
from jaxhmm.emissions.logistic import Logistic
from jaxhmm.fitting.labelled.moments import moments
from jaxhmm.fitting.validation import LabelledRows

KNOTS = (0.2, 0.5, 0.8)  # quantiles
SPANS = (4, 16)
RIDGE = 1e-3
SMALLEST_STEP = 1e-4
# Widths of the asinh transform, in standard deviations. So wide a one changes nothing.
NARROWEST, WIDEST = 1e-3, 1e4
# A feature that varies less than this is rounding error.
CONSTANT = 1e-5
# The search stops when the gradient, in coordinates of about unit curvature, is below this.
TOLERANCE = 3e-4
# A typical p (1 - p), for those coordinates.
CURVATURE = 0.05


def all_features(rows: LabelledRows, asinh: bool) -> Logistic:
    """An emission with every feature that a candidate may use, and no slopes yet."""
    _, mean, cov = moments(rows.y)
    middle, width = np.nanmedian(rows.y, axis=0), np.full(len(mean), WIDEST)
    if asinh:
        distance = np.abs(rows.y - middle)
        width = np.nanmedian(np.where(distance > 0, distance, np.nan), axis=0).clip(NARROWEST)
    rows = rows._replace(y=width * np.arcsinh((rows.y - middle) / width))
    steps = np.abs(rows.y - rows.lagged(1))
    step = np.nansum(steps, axis=0) / np.isfinite(steps).sum(axis=0).clip(1)
    return Logistic(
        np.zeros(rows.classes),
        np.zeros((rows.classes, 1 + len(KNOTS) + 2 * len(SPANS), len(mean))),
        mean,
        cov + RIDGE * np.eye(len(mean)),
        np.nanquantile(rows.y, KNOTS, axis=0),
        step.clip(SMALLEST_STEP),
        SPANS,
        middle,
        width,
    )


class LogisticCandidate(NamedTuple):
    penalty: float  # on the squared slopes of standardised features, beside the mean log loss
    knots: bool = False  # piecewise linear in each channel
    spans: int = 0  # how many of SPANS
    asinh: bool = False

    def __str__(self) -> str:
        rows = f"last {SPANS[self.spans - 1]} rows" if self.spans else "one row"
        shape = ", piecewise" * self.knots + ", asinh" * self.asinh
        return f"logistic, {rows}{shape}, penalty {self.penalty:g}"

    def groups(self) -> list[int]:
        """Its groups among `all_features`. With recent rows, its only knot is the median."""
        knots = ([2] if self.spans else [1, 2, 3]) * self.knots
        return [0, *knots, *range(1 + len(KNOTS), 1 + len(KNOTS) + 2 * self.spans)]

    def emission(self, template: Logistic, features: np.ndarray, labels: np.ndarray) -> Logistic:
        """Fit to `features`, the template's, of shape (rows, groups, channels)."""
        groups, classes = self.groups(), template.n_regimes
        inputs = features[:, groups].reshape(len(labels), -1)
        intercept, slopes = fit_evidence(inputs, labels, classes, self.penalty)
        # Unused features keep slopes of zero: emissions of one shape are compiled only once.
        every = np.zeros(template.slopes.shape)
        every[:, groups] = slopes.reshape(classes, len(groups), -1)
        return template.replace(intercept=to_float_array(intercept), slopes=to_float_array(every))


def fit_evidence(
    inputs: np.ndarray, labels: np.ndarray, classes: int, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """The intercepts and slopes of log P(class | row) / P(class). An absent class has zeros."""
    present, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    centre, scale = inputs.mean(axis=0, dtype=float), inputs.std(axis=0, dtype=float)
    scale = np.where(scale > CONSTANT, scale, np.inf)
    design = np.vstack([np.ones(len(inputs)), ((inputs - centre) / scale).T])
    weights = _minimise(design, labels == np.arange(len(present))[:, None], penalty)
    intercept, slopes = np.zeros(classes), np.zeros((classes, len(scale)))
    slopes[present] = weights[:, 1:] / scale
    intercept[present] = weights[:, 0] - slopes[present] @ centre - np.log(counts / len(labels))
    return intercept, slopes


def _minimise(design: np.ndarray, member: np.ndarray, penalty: float) -> np.ndarray:
    """The weights with the least penalised mean log loss. Rows are the last axis."""
    count, shape = design.shape[1], (len(member), len(design))
    ridge = np.where(np.arange(len(design)) > 0, penalty, 1e-9)
    # The features are strongly correlated, so the search runs in whitened coordinates.
    curvature = CURVATURE * design @ design.T / count + np.diag(ridge)
    whitener = np.linalg.inv(np.linalg.cholesky(curvature))
    white, penalties = (whitener @ design).astype(np.float32), (whitener * ridge) @ whitener.T

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(shape)
        logits = weights.astype(np.float32) @ white
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        sums, pull = odds.sum(axis=0), weights @ penalties
        value = (np.log(sums) - (logits * member).sum(axis=0)).mean(dtype=float)
        gradient = (odds / sums - member) @ white.T / count + pull
        return value + np.sum(weights * pull) / 2, gradient.ravel()

    options = {"gtol": TOLERANCE, "ftol": 0, "maxcor": 20}
    found = optimize.minimize(loss, np.zeros(shape).ravel(), (), "L-BFGS-B", True, options=options)
    return found.x.reshape(shape) @ whitener
