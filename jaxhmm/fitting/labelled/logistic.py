"""Multinomial logistic regression on the host, where no size of data needs compiling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxhmm.backend.numerics import to_float_array
from jaxhmm.emissions.logistic import Logistic
from jaxhmm.fitting.labelled.folds import Labelled
from jaxhmm.fitting.labelled.moments import moments

BENDS = (0.2, 0.5, 0.8)  # quantiles
SPANS = (4, 16)
RIDGE = 1e-3
SMALLEST_STEP = 1e-4
# Widths of the squashing, in standard deviations. So wide a one changes nothing.
NARROWEST, UNSQUASHED = 1e-3, 1e4
# A feature that varies less than this is rounding error.
CONSTANT = 1e-5
NEWTON_STEPS, CONJUGATE_STEPS = 30, 30
# Newton's method stops when it expects to gain less than this log-likelihood a row.
TOLERANCE = 1e-6


def all_features(rows: Labelled, squashed: bool) -> Logistic:
    """An emission with every feature that a candidate may use, and no slopes yet."""
    _, mean, cov = moments(rows.y)
    middle, width = np.nanmedian(rows.y, axis=0), np.full(len(mean), UNSQUASHED)
    if squashed:
        distance = np.abs(rows.y - middle)
        width = np.nanmedian(np.where(distance > 0, distance, np.nan), axis=0).clip(NARROWEST)
    rows = rows._replace(y=width * np.arcsinh((rows.y - middle) / width))
    steps = np.abs(rows.y - rows.lagged(1))
    step = np.nansum(steps, axis=0) / np.isfinite(steps).sum(axis=0).clip(1)
    return Logistic(
        np.zeros(rows.classes),
        np.zeros((rows.classes, 1 + len(BENDS) + 2 * len(SPANS), len(mean))),
        mean,
        cov + RIDGE * np.eye(len(mean)),
        np.nanquantile(rows.y, BENDS, axis=0),
        step.clip(SMALLEST_STEP),
        SPANS,
        middle,
        width,
    )


class LogisticCandidate(NamedTuple):
    penalty: float  # on the squared slopes of standardised features, beside the mean log loss
    bent: bool = False
    spans: int = 0  # how many of SPANS
    squashed: bool = False

    def __str__(self) -> str:
        rows = f"last {SPANS[self.spans - 1]} rows" if self.spans else "one row"
        shape = ", bent" * self.bent + ", squashed" * self.squashed
        return f"logistic, {rows}{shape}, penalty {self.penalty:g}"

    def groups(self) -> list[int]:
        """Its groups among `all_features`. With recent rows, it bends only at the median."""
        bends = ([2] if self.spans else [1, 2, 3]) * self.bent
        return [0, *bends, *range(1 + len(BENDS), 1 + len(BENDS) + 2 * self.spans)]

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
    weights = _newton(design, labels == np.arange(len(present))[:, None], penalty)
    intercept, slopes = np.zeros(classes), np.zeros((classes, len(scale)))
    slopes[present] = weights[:, 1:] / scale
    intercept[present] = weights[:, 0] - slopes[present] @ centre - np.log(counts / len(labels))
    return intercept, slopes


def _newton(design: np.ndarray, member: np.ndarray, penalty: float) -> np.ndarray:
    """Minimise the penalised mean log loss by truncated Newton steps. Rows are the last axis."""
    count = design.shape[1]
    ridge = np.where(np.arange(len(design)) > 0, penalty, 1e-9)
    # The products with the Hessian are most of the work, and need few digits.
    coarse = design.astype(np.float32)

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = weights @ design
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        loss = (np.log(odds.sum(axis=0)).sum() - logits[member].sum()) / count
        return loss + (ridge * weights**2).sum() / 2, odds / odds.sum(axis=0)

    def curve(direction: np.ndarray) -> np.ndarray:
        change = probs * (direction.astype(np.float32) @ coarse)
        change -= probs * change.sum(axis=0)
        return change.astype(np.float32) @ coarse.T / count + ridge * direction

    weights = np.zeros((len(member), len(design)))
    loss, probs = evaluate(weights)
    for _ in range(NEWTON_STEPS):
        gradient = (probs - member) @ design.T / count + ridge * weights
        # The classes' average curvature preconditions them all.
        weighted = coarse * np.sqrt((probs * (1 - probs)).mean(axis=0) / count).astype(np.float32)
        inverse = np.linalg.inv(weighted @ weighted.T + np.diag(ridge + 1e-6))
        direction = _solve(curve, -gradient, inverse)
        gain = -(gradient * direction).sum()
        for size in 0.5 ** np.arange(20):
            lower, moved = evaluate(weights + size * direction)
            if lower <= loss - 1e-4 * size * gain:
                weights, loss, probs = weights + size * direction, lower, moved
                break
        if gain < TOLERANCE:
            break
    return weights


def _solve(curve: Callable, right: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Preconditioned conjugate gradients, until the residual has fallen tenfold."""
    solution, residual, direction = np.zeros_like(right), right, right @ inverse
    first = size = (residual * direction).sum()
    for _ in range(CONJUGATE_STEPS):
        bent = curve(direction)
        if (curvature := (direction * bent).sum()) <= 0:
            break
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * bent
        scaled = residual @ inverse
        size, before = (residual * scaled).sum(), size
        if size < first / 100:
            break
        direction = scaled + size / before * direction
    return solution
