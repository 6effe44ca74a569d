"""The emissions that are compared, and what each makes of rows that it was not fitted to."""

from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import to_float_array
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.logistic import Logistic
from jaxhmm.emissions.panel import Panel
from jaxhmm.emissions.window import Window
from jaxhmm.fitting.labelled.linear import ClassRegressions, LinearCandidate, regress
from jaxhmm.fitting.labelled.logistic import LogisticCandidate, all_features
from jaxhmm.fitting.validation import Folds, LabelledRows
from jaxhmm.inputs.series import Rows

Candidate = LinearCandidate | LogisticCandidate

LINEAR = (
    LinearCandidate(order=0, student=False, pooling=1, ridge=1e-4),
    LinearCandidate(order=0, student=False, pooling=1, ridge=1e-2),
    LinearCandidate(order=0, student=False, pooling=0, ridge=1e-2),
    LinearCandidate(order=0, student=True, pooling=1, ridge=1e-4),
    LinearCandidate(order=0, student=True, pooling=0.5, ridge=1e-2),
    LinearCandidate(order=0, student=True, pooling=0, ridge=1e-2),
    LinearCandidate(order=0, student=True, pooling=0, ridge=0.3),
    LinearCandidate(order=1, student=False, pooling=0, ridge=0.05),
    LinearCandidate(order=1, student=True, pooling=0, ridge=0.05),
    LinearCandidate(order=1, student=True, pooling=0.5, ridge=0.3),
    LinearCandidate(order=4, student=False, pooling=0, ridge=0.05),
    LinearCandidate(order=4, student=True, pooling=0.5, ridge=0.05),
)
LOGISTIC = (
    LogisticCandidate(1e-4),
    LogisticCandidate(1e-2),
    LogisticCandidate(1e-3, knots=True),
    LogisticCandidate(3e-2, knots=True, spans=1),
    LogisticCandidate(1e-3, knots=True, spans=2),
    LogisticCandidate(3e-2, knots=True, spans=2),
    LogisticCandidate(1e-2, knots=True, asinh=True),
    LogisticCandidate(3e-2, knots=True, spans=1, asinh=True),
    LogisticCandidate(3e-2, knots=True, spans=2, asinh=True),
)
# Several lags are tried only while they make at most so many inputs.
MOST_INPUTS = 128


def needs_lags(candidate: Candidate) -> bool:
    return isinstance(candidate, LinearCandidate) and candidate.order > 0


@traces.kept(0, lambda *_: xla.QUICK)
def _tables(emissions: list[Emission], pieces: Array) -> Array:
    panel, history = Panel.of(emissions), max(emissions, key=lambda e: e.order).blank_history()
    return jax.lax.map(lambda y: panel.tables(Window.of(Rows(y), history)), pieces)


@traces.kept(0, lambda *_: xla.QUICK)
def _features(emission: Logistic, pieces: Array) -> tuple[Array, Array]:
    def features(y: Array) -> tuple[Array, Array]:
        return emission.features(Window.of(Rows(y), emission.blank_history()))

    return jax.vmap(features, out_axes=(1, 0))(pieces)


class PieceFeatures(NamedTuple):
    """The features of every piece's rows."""

    template: Logistic
    features: np.ndarray  # (pieces, folds, length, groups, channels)
    share: np.ndarray  # of each row's channels that are observed

    @classmethod
    def of(cls, template: Logistic, values: list[Array]) -> "PieceFeatures":
        found, share = zip(*(_features(template, own) for own in values), strict=True)
        return cls(template, np.stack(found).transpose(2, 0, 4, 1, 3), np.stack(share, axis=1))

    def table(self, emission: Logistic, fold: int) -> np.ndarray:
        logits = np.tensordot(self.features[:, fold], np.asarray(emission.slopes), ((2, 3), (1, 2)))
        return self.share[:, fold, :, None] * (logits + np.asarray(emission.intercept))


class CandidateFitter:
    """Fits any candidate to all rows, or to those outside one fold, and shares their work."""

    def __init__(self, rows: LabelledRows, folds: Folds) -> None:
        self.rows, self.folds = rows, folds
        width = rows.y.shape[1]
        self.linear = [each for each in LINEAR if each.order <= max(1, MOST_INPUTS // width)]
        self.candidates: list[Candidate] = [*self.linear, *LOGISTIC]
        self.values = [to_float_array(rows.y[own]) for own in folds.pieces.swapaxes(0, 1)]
        self.designs = [
            PieceFeatures.of(all_features(rows, each), self.values) for each in (False, True)
        ]
        self._regressions: dict[tuple[int, int | None], ClassRegressions] = {}

    def fit(self, candidate: Candidate, fold: int | None = None) -> Emission:
        if isinstance(candidate, LogisticCandidate):
            labels = self.rows.labels[self.folds.pieces]
            training = (labels >= 0) & (np.arange(self.folds.n_folds) != fold)[:, None]
            template, features, _ = self.designs[candidate.asinh]
            return candidate.emission(template, features[training], labels[training])
        if (candidate.order, fold) not in self._regressions:
            rows = self.rows.without(self.folds.of_row == fold)
            self._regressions[candidate.order, fold] = regress(rows, candidate.order)
        return candidate.emission(self._regressions[candidate.order, fold])

    def held_out(self, fold: int) -> list[np.ndarray]:
        """Each candidate's log evidence in a fold's pieces, from a fit to the other folds."""
        linear = _tables(
            [self.fit(candidate, fold) for candidate in self.linear], self.values[fold]
        )
        logistic = [
            self.designs[each.asinh].table(cast(Logistic, self.fit(each, fold)), fold)
            for each in LOGISTIC
        ]
        return [*np.asarray(linear).transpose(1, 0, 3, 2), *logistic]
