"""The Gaussian process as a candidate. It is slow to fit, so it runs only while it can win."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxhmm.fitting.gp.start import Table
from jaxhmm.fitting.gp.supervised import FEWEST_ROWS, Prepared, choose_form, fit_form
from jaxhmm.fitting.labelled.folds import Folds
from jaxhmm.fitting.labelled.voting import Score


class Race(NamedTuple):
    """The GP's score and its opponent's on the folds that were run."""

    form: Any
    score: Score
    opponent: Score

    @property
    def won(self) -> bool:
        return self.score.beats(self.opponent)


def race(
    prepared: Prepared, y: np.ndarray, folds: Folds, opponent: Score, ordinal: bool, key: Array
) -> Race | None:
    """Fit fold after fold, until the GP is behind. `None` if no fold leaves it rows enough."""
    table, classes = prepared.table, prepared.classes
    tables = [_without(table, folds.of_row[:-1] == fold) for fold in range(folds.n_folds)]
    feasible = [
        int(fold)
        for fold in np.argsort(-opponent.brier.sum(axis=0), kind="stable")
        if np.bincount(tables[fold].movers() + 1, minlength=classes + 1)[1:].min() >= FEWEST_ROWS
    ]
    if not feasible:
        return None
    form, scores = choose_form(prepared, ordinal, None, None)[0], []
    # The opponent's worst fold is first, which gives the GP its best chance to stay in.
    for fold in feasible:
        model = fit_form(prepared._replace(table=tables[fold]), form, key, ordinal)[0]
        probs = model.filter(y[folds.pieces[:, fold]], key=key).probs
        scores.append(Score.of(probs, folds.truth[:, fold]))
        so_far = Score(*(np.stack(each, axis=1) for each in zip(*scores, strict=True)))
        result = Race(form, so_far, opponent.of_folds(feasible[: len(scores)]))
        if result.score.mean >= result.opponent.mean:
            break
    return result


def _without(table: Table, hidden: np.ndarray) -> Table:
    """Rows are blanked rather than dropped, so that every fold runs the same compiled code."""
    value: Any = np.where(hidden, 0, table.value)
    labels: Any = np.where(hidden, -1, table.labels)
    return table._replace(value=value, seen=table.seen & ~hidden, labels=labels.astype(np.int32))
