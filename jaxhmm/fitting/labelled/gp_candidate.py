"""The Gaussian process as a candidate. It is slow to fit, so it runs only while it can win."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxhmm.backend import threads
from jaxhmm.fitting.gp import search
from jaxhmm.fitting.gp.rows import FEWEST_ROWS, Prepared
from jaxhmm.fitting.gp.supervised import fit_form
from jaxhmm.fitting.validation import Folds, PieceScores

# Between Brier scores this close, the GP wins if it predicts the rows better by so many nats each:
# forecasts and `.novelty` rest on that.
CLOSE, BETTER_DENSITY = 0.01, 0.25


class GPScores(NamedTuple):
    """The GP's score and the best other candidate's, on the folds that were run."""

    form: search.Form
    score: PieceScores
    other: PieceScores
    density_gain: float  # a row, over the best linear candidate

    @property
    def wins_tie(self) -> bool:
        return self.score.mean < self.other.mean + CLOSE and self.density_gain > BETTER_DENSITY

    @property
    def won(self) -> bool:
        return self.score.beats(self.other) or self.wins_tie


class GPCandidate:
    """Starts on one fold in another thread, so that it compiles while the others are fitted."""

    def __init__(
        self, prepared: Prepared, y: np.ndarray, folds: Folds, ordinal: bool, key: Array
    ) -> None:
        self.prepared, self.y, self.folds, self.ordinal, self.key = prepared, y, folds, ordinal, key
        self.feasible = [fold for fold in range(folds.n_folds) if self._has_rows(fold)]
        self._first = threads.beside(self._start) if self.feasible else None

    def _without(self, fold: int) -> Prepared:
        """Rows are blanked, not dropped, so that every fold runs the same compiled code."""
        table, hidden = self.prepared.table, self.folds.of_row[:-1] == fold
        value, labels = np.where(hidden, 0, table.value), np.where(hidden, -1, table.labels)
        table = table._replace(value=value, seen=table.seen & ~hidden, labels=labels)
        return self.prepared._replace(table=table)

    def _has_rows(self, fold: int) -> bool:
        labels = self._without(fold).table.pair_labels()
        return np.bincount(labels + 1, minlength=self.prepared.classes + 1)[1:].min() >= FEWEST_ROWS

    def _score(self, form: search.Form, fold: int) -> tuple[PieceScores, np.ndarray]:
        """Also each row's log predictive density, in standardised units."""
        model = fit_form(self._without(fold), form, self.key, self.ordinal)[0].replace(novelty=None)
        y, live = self.y[self.folds.pieces[:, fold]], self.prepared.live()
        result = model.filter(y, key=self.key)
        log_scale = np.isfinite(y[..., live]) @ np.log(np.asarray(model.channels.scale)[live])
        density = np.asarray(result.log_predictive) + log_scale
        return PieceScores.of(result.probs, self.folds.truth[:, fold]), density

    def _start(self) -> tuple[search.Form, tuple[PieceScores, np.ndarray]]:
        form = search.choose(search.compare(self.prepared, self.ordinal, None, None))
        return form, self._score(form, self.feasible[0])

    def compare(self, other: PieceScores, linear: list[np.ndarray]) -> GPScores | None:
        """Fit fold after fold, until the GP is behind. `None` if no fold leaves it rows enough.

        `linear` holds the linear candidates' log-densities of the held-out rows in each class.
        """
        if self._first is None:
            return None
        (form, first), scores, gains = self._first(), [], []
        # The other's worst fold is first, which favours the GP.
        order = sorted(self.feasible, key=lambda fold: -other.brier[:, fold].sum())
        for fold in order:
            score, density = first if fold == self.feasible[0] else self._score(form, fold)
            truth = self.folds.truth[:, fold]
            own = np.array([table[:, fold][truth >= 0, truth[truth >= 0]] for table in linear])
            scores.append(score)
            gains.append((density[truth >= 0] - own)[:, (own != 0).all(axis=0)])
            gain = np.hstack(gains).sum(axis=1).min() / max(np.hstack(gains).shape[1], 1)
            so_far = PieceScores(*(np.stack(each, axis=1) for each in zip(*scores, strict=True)))
            result = GPScores(form, so_far, other.of_folds(order[: len(scores)]), float(gain))
            if result.score.mean >= result.other.mean and not result.wins_tie:
                break
        return result
