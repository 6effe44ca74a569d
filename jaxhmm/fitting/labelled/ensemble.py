"""Tempering and weighting the candidates by how well they filter held-out rows."""

from typing import NamedTuple

import numpy as np

from jaxhmm.fitting.validation import (
    Folds,
    HeldOutFilter,
    LabelledRows,
    PieceScores,
    count_chain,
    ranked,
)
from jaxhmm.inference.tempered import with_forgetting

FORGETTING = (0.0, 0.1, 0.3, 0.7)
POWERS = (1.0, 0.3, 0.1, 0.03, 0.01, 2.0)
SHARPNESS = (1.0, 0.7, 1.4, 0.5, 2.0)
# The best few get a vote each, and as many again go one by one to whichever helps most. Starting
# from several, as Caruana et al. (2004) do, keeps a lucky candidate from taking all.
VOTES = 5
# Votes settle half the weight. The rest is spread by Brier score, on this scale, because new series
# drift further than held-out ones and so may reverse a small lead.
NEAR = 0.03
MOST_PARTS = 10
LEAST_WEIGHT = 0.01
# The weight of a candidate that is there only for the rows on which the others abstain.
FALLBACK = 1e-3


class Ensemble(NamedTuple):
    score: PieceScores
    blend: PieceScores  # the same as `score` if `blended`
    blended: bool
    forgetting: float
    sharpness: float
    weights: np.ndarray  # this and the rest: one for each candidate
    powers: list[float]
    alone: list[PieceScores]


class EnsembleSelector:
    """Scores averages of the candidates' probabilities, at one rate of forgetting."""

    def __init__(self, rows: LabelledRows, folds: Folds, ordinal: bool, forgetting: float) -> None:
        training = [rows.without(folds.of_row == fold) for fold in range(folds.n_folds)]
        seldom = rows.seldom_switches()
        chains = [count_chain(own, ordinal, seldom) for own in training]
        self.filter = HeldOutFilter(
            [with_forgetting(each, forgetting) for each in chains], folds.truth
        )
        self.forgetting = forgetting
        self.shares = np.array([chain.initial for chain in chains], float)[:, None]
        self.absent = np.array([np.where(own.counts(), 0, -np.inf) for own in training])[:, None]

    def row_probs(self, table: np.ndarray, power: float) -> np.ndarray:
        """A candidate's probabilities for each row by itself; zeros where it abstains."""
        logs = power * table + self.absent
        odds = np.exp(logs - logs.max(axis=-1, keepdims=True)) * self.shares
        return odds * (table.any(axis=-1) / odds.sum(axis=-1))[..., None]

    def score(self, pooled: np.ndarray, sharpness: float = 1.0) -> PieceScores:
        """Of a weighted sum of `row_probs`, as `Blend` uses it. A row's scale does not matter."""
        return self.filter.score(sharpness * np.log(pooled / self.shares + np.finfo(float).tiny))

    def weigh(self, tables: list[np.ndarray], needs_lags: np.ndarray) -> Ensemble:
        """The blend, unless one candidate alone beats it."""
        powers, alone, probs = [], [], []
        for table in tables:
            scores = [self.score(self.row_probs(table, power)) for power in POWERS]
            best = ranked(scores)[0]
            powers.append(POWERS[best])
            alone.append(scores[best])
            probs.append(self.row_probs(table, POWERS[best]))
        order, units = ranked(alone), np.eye(len(tables))
        fallback = next(number for number in order if not needs_lags[number])

        def pool(votes: np.ndarray) -> np.ndarray:
            return np.sum([votes[n] * probs[n] for n in np.flatnonzero(votes)], axis=0)

        def sharpened(votes: np.ndarray) -> tuple[PieceScores, float, np.ndarray]:
            votes = votes + FALLBACK * units[fallback] * (not votes[~needs_lags].any())
            scores = [self.score(pool(votes), sharpness) for sharpness in SHARPNESS]
            best = ranked(scores)[0]
            return scores[best], SHARPNESS[best], votes / votes.sum()

        votes = units[order[:VOTES]].sum(axis=0)
        for _ in range(VOTES):
            pooled = pool(votes)
            scores = [self.score(pooled + probs[number]) for number in order]
            votes += units[order[ranked(scores)[0]]]
        nearness = np.exp(-np.array([score.mean for score in alone]) / NEAR)
        weights = (votes / votes.sum() + nearness / nearness.sum()) / 2
        weights[np.argsort(-weights, kind="stable")[MOST_PARTS:]] = 0
        single, blend = sharpened(units[order[0]]), sharpened(weights * (weights > LEAST_WEIGHT))
        blended = not single[0].beats(blend[0])
        score, sharpness, weights = blend if blended else single
        return Ensemble(
            score, blend[0], blended, self.forgetting, sharpness, weights, powers, alone
        )


def select(
    rows: LabelledRows,
    folds: Folds,
    ordinal: bool,
    tables: list[np.ndarray],
    needs_lags: list[bool],
) -> Ensemble:
    ensembles = [
        EnsembleSelector(rows, folds, ordinal, forgetting).weigh(tables, np.array(needs_lags))
        for forgetting in FORGETTING
    ]
    return ensembles[ranked([ensemble.score for ensemble in ensembles])[0]]
