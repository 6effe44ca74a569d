"""Tempering and weighting the candidates by how well they filter held-out rows."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.emissions.precomputed import Precomputed
from jaxhmm.fitting.labelled.folds import Folds, Labelled, count_chain
from jaxhmm.fitting.labelled.model import TemperedHMM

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
SPARE = 1e-3
# Scores closer than this a row are a tie, which rounding must not decide.
TIE = 1e-5


class Score(NamedTuple):
    """Sums over each held-out piece, of shape (pieces, folds)."""

    brier: np.ndarray
    right: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, probs: Any, truth: np.ndarray) -> "Score":
        """A piece that the model failed on, whose `probs` are NaN, scores as badly as it can."""
        probs, known = np.asarray(probs), truth >= 0
        hit = np.take_along_axis(probs, truth[..., None], -1)[..., 0]
        brier = np.nan_to_num(np.einsum("...k,...k", probs, probs) - 2 * hit + 1, nan=2).clip(0)
        right = (probs.argmax(axis=-1) == truth) & np.isfinite(hit)
        return cls(
            (brier * known).sum(axis=-1, dtype=float), right.sum(axis=-1), known.sum(axis=-1)
        )

    @property
    def mean(self) -> float:
        return float(self.brier.sum() / self.rows.sum())

    @property
    def accuracy(self) -> float:
        return float(self.right.sum() / self.rows.sum())

    def of_folds(self, folds: list[int]) -> "Score":
        return Score(*(array[:, folds] for array in self))

    def beats(self, other: "Score") -> bool:
        """Whether this is better by more than a standard error, taken over the pieces."""
        lead = (other.brier - self.brier)[self.rows > 0]
        return bool(lead.sum() > lead.std() * np.sqrt(len(lead)) + TIE * self.rows.sum())


def ranked(scores: list[Score]) -> list[int]:
    """From best to worst. Of tied scores, the earlier is first."""
    left, order = np.array([score.mean for score in scores]), []
    for _ in scores:
        order.append(int(np.argmax(left <= left.min() + TIE)))
        left[order[-1]] = np.inf
    return order


class Verdict(NamedTuple):
    score: Score
    blend: Score  # the same as `score` if `blended`
    blended: bool
    forgetting: float
    sharpness: float
    weights: np.ndarray  # this and the rest: one for each candidate
    powers: list[float]
    alone: list[Score]


class Jury:
    """Filters the held-out pieces with any table of evidence, all through one compiled pass."""

    def __init__(self, rows: Labelled, folds: Folds, ordinal: bool, forgetting: float) -> None:
        taught = [rows.without(folds.of_row == fold) for fold in range(folds.n_folds)]
        seldom = rows.seldom_switches()
        models = [
            TemperedHMM(count_chain(own, ordinal, seldom), Precomputed(rows.classes), forgetting)
            for own in taught
        ]
        self.model = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *models)
        self.truth, self.forgetting = folds.truth, forgetting
        self.shares = np.asarray(self.model.chain.initial, float)[:, None]
        self.absent = np.array([np.where(own.counts(), 0, -np.inf) for own in taught])[:, None]

    def opinion(self, table: np.ndarray, power: float) -> np.ndarray:
        """A candidate's probabilities for each row by itself; zeros where it abstains."""
        logs = power * table + self.absent
        odds = np.exp(logs - logs.max(axis=-1, keepdims=True)) * self.shares
        return odds * (table.any(axis=-1) / odds.sum(axis=-1))[..., None]

    def score(self, pooled: np.ndarray, sharpness: float = 1.0) -> Score:
        """Of a weighted sum of opinions, as `Blend` uses it. A row's scale does not matter."""
        table = sharpness * np.log(pooled / self.shares + np.finfo(float).tiny)
        return Score.of(self.model.filter(table).probs, self.truth)

    def weigh(self, tables: list[np.ndarray], needs_lags: np.ndarray) -> Verdict:
        """The blend, unless one candidate alone beats it."""
        powers, alone, opinions = [], [], []
        for table in tables:
            scores = [self.score(self.opinion(table, power)) for power in POWERS]
            best = ranked(scores)[0]
            powers.append(POWERS[best])
            alone.append(scores[best])
            opinions.append(self.opinion(table, POWERS[best]))
        order, units = ranked(alone), np.eye(len(tables))
        spare = next(number for number in order if not needs_lags[number])

        def pool(votes: np.ndarray) -> np.ndarray:
            return np.sum([votes[n] * opinions[n] for n in np.flatnonzero(votes)], axis=0)

        def sharpened(votes: np.ndarray) -> tuple[Score, float, np.ndarray]:
            votes = votes + SPARE * units[spare] * (not votes[~needs_lags].any())
            scores = [self.score(pool(votes), sharpness) for sharpness in SHARPNESS]
            best = ranked(scores)[0]
            return scores[best], SHARPNESS[best], votes / votes.sum()

        votes = units[order[:VOTES]].sum(axis=0)
        for _ in range(VOTES):
            pooled = pool(votes)
            scores = [self.score(pooled + opinions[number]) for number in order]
            votes += units[order[ranked(scores)[0]]]
        nearness = np.exp(-np.array([score.mean for score in alone]) / NEAR)
        weights = (votes / votes.sum() + nearness / nearness.sum()) / 2
        weights[np.argsort(-weights, kind="stable")[MOST_PARTS:]] = 0
        single, blend = sharpened(units[order[0]]), sharpened(weights * (weights > LEAST_WEIGHT))
        blended = not single[0].beats(blend[0])
        score, sharpness, weights = blend if blended else single
        return Verdict(score, blend[0], blended, self.forgetting, sharpness, weights, powers, alone)


def decide(
    rows: Labelled, folds: Folds, ordinal: bool, tables: list[np.ndarray], needs_lags: list[bool]
) -> Verdict:
    verdicts = [
        Jury(rows, folds, ordinal, forgetting).weigh(tables, np.array(needs_lags))
        for forgetting in FORGETTING
    ]
    return verdicts[ranked([verdict.score for verdict in verdicts])[0]]
