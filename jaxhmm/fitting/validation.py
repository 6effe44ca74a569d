"""Cross-validation of a classifier of rows: the folds, their chains, and the held-out scores."""

from typing import NamedTuple

import jax
import numpy as np

from jaxhmm import metrics
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.emissions.precomputed import Precomputed
from jaxhmm.inference.exact.model import HMM

FOLDS = 5
FEWEST_SERIES = 4
# A way of holding out must leave this share of the labelled rows with their class in training.
SCORABLE = 2 / 3
# Held-out rows are filtered in pieces. Where labels seldom switch, restarts stand in for switches.
PIECE, SHORT_PIECE = 256, 64
MOST_SCORED = 40_000
LONGEST_GAP = 50
# The probability of staying in a class, where the labels cannot tell.
STAY = 0.98
# Scores closer than this a row are a tie, which rounding must not decide.
TIE = 1e-5


class LabelledRows(NamedTuple):
    """All series end to end, standardised, and then at least one blank row."""

    y: np.ndarray  # (rows, channels); NaN is missing
    labels: np.ndarray  # -1 also where a row has no value
    series: np.ndarray  # each row's
    classes: int

    def without(self, hidden: np.ndarray) -> "LabelledRows":
        y, labels = np.where(hidden[:, None], np.nan, self.y), np.where(hidden, -1, self.labels)
        return self._replace(y=y, labels=labels)

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels + 1, minlength=self.classes + 1)[1:]

    def lagged(self, lag: int) -> np.ndarray:
        """The row that lies `lag` rows before each."""
        follows = self.series == np.pad(self.series, (lag, 0), constant_values=-1)[:-lag]
        return np.where(follows[:, None], np.roll(self.y, lag, axis=0), np.nan)

    def transition_counts(self) -> np.ndarray:
        """How often each class follows each. Between two labels, at most one switch is assumed."""
        rows = np.flatnonzero(self.labels >= 0)
        same = np.diff(self.series[rows]) == 0
        before, after = rows[:-1][same], rows[1:][same]
        source, counts = self.labels[before], np.zeros((self.classes, self.classes))
        np.add.at(counts, (source, self.labels[after]), 1)
        np.add.at(counts, (source, source), np.minimum(after - before, LONGEST_GAP) - 1)
        return counts

    def seldom_switches(self) -> bool:
        counts = self.transition_counts()
        return bool(counts.sum() - counts.trace() < self.classes)


def count_chain(rows: LabelledRows, ordinal: bool, seldom: bool, even: bool = False) -> MarkovChain:
    """The chain of the labels. If they `seldom` switch, runs of 50 rows are assumed.

    The first class follows the labels' frequencies, unless all are `even`.
    """
    counts, shares = rows.transition_counts(), rows.counts() * (not even) + 1.0
    if seldom:
        counts = np.eye(rows.classes) * STAY / (1 - STAY)
    elif ordinal:
        # A jump counts as each of the steps that it takes.
        for low in range(rows.classes - 1):
            counts[low, low + 1] = counts[: low + 1, low + 1 :].sum()
            counts[low + 1, low] = counts[low + 1 :, : low + 1].sum()
    gaps = np.abs(np.arange(rows.classes) - np.arange(rows.classes)[:, None])
    allowed = gaps <= (1 if ordinal else rows.classes)
    # One more transition out of each class, spread over those allowed.
    counts = allowed * (counts + 1 / allowed.sum(axis=1, keepdims=True))
    return MarkovChain(counts / counts.sum(axis=1, keepdims=True), shares / shares.sum())


class Folds(NamedTuple):
    unit: str  # what is held out, in words
    of_row: np.ndarray
    pieces: np.ndarray  # (pieces, folds, length) row numbers; -1, the blank row, pads
    truth: np.ndarray  # their labels; -1 also if the fold's training rows lack that class

    @property
    def n_folds(self) -> int:
        return self.pieces.shape[1]


def split(rows: LabelledRows) -> Folds:
    """Hold out whole series if there are enough, else blocks of time."""
    known = np.flatnonzero(rows.labels >= 0)
    labels, series = rows.labels[known], rows.series[known]
    ways = {
        "blocks of time": consecutive_folds(series),
        "blocks of each class": consecutive_folds(labels),
    }
    if len(np.unique(series)) >= FEWEST_SERIES:
        ways = {"whole series": _whole(series, labels)} | ways
    for unit, fold in ways.items():  # noqa: B007
        fold = np.unique(fold, return_inverse=True)[1]
        held = np.zeros((fold.max() + 1, rows.classes), int)
        np.add.at(held, (fold, labels), 1)
        learnt = held.sum(axis=0) > held
        if (held * learnt).sum() >= SCORABLE * len(known) and (learnt.sum(axis=1) >= 2).all():
            break
    # An unlabelled row goes with the next label of its series, or else with the last.
    places = np.searchsorted(known, np.arange(len(rows.labels))).clip(max=len(known) - 1)
    of_row = fold[np.where(series[places] == rows.series, places, np.maximum(places - 1, 0))]
    pieces = _cut(rows, of_row, SHORT_PIECE if rows.seldom_switches() else PIECE)
    truth = rows.labels[pieces]
    scored = learnt[np.arange(len(learnt))[:, None], truth]
    return Folds(unit, of_row, pieces, np.where(scored, truth, -1))


def consecutive_folds(groups: np.ndarray, folds: int = FOLDS) -> np.ndarray:
    """Cut each group's rows into equal consecutive parts."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups[order]]
    return rank * folds // sizes[groups]


def _whole(series: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Deal the series out in turn, those with the same commonest class one after another."""
    series = np.unique(series, return_inverse=True)[1]
    counts = np.zeros((series.max() + 1, labels.max() + 1), int)
    np.add.at(counts, (series, labels), 1)
    turn = np.argsort(np.argsort(counts.argmax(axis=1), kind="stable"))
    return turn[series] % FOLDS


def _cut(rows: LabelledRows, of_row: np.ndarray, length: int) -> np.ndarray:
    edges = 1 + np.flatnonzero((np.diff(of_row) != 0) | (np.diff(rows.series) != 0))
    stretches = np.split(np.arange(len(of_row)), edges)
    pieces = [
        piece for each in stretches for piece in np.array_split(each, -(-len(each) // length))
    ]
    by_fold: list[list[np.ndarray]] = [[] for _ in range(of_row.max() + 1)]
    for piece in pieces:
        if rows.labels[piece].max() >= 0:
            by_fold[of_row[piece[0]]].append(piece)
    longest = max(map(len, pieces))
    by_fold = [_thinned(own, rows, MOST_SCORED // FOLDS // longest) for own in by_fold]
    # Few lengths, so that other data finds its programs compiled.
    longest += -longest % SHORT_PIECE
    index = np.full((max(map(len, by_fold)), len(by_fold), longest), -1)
    for fold, own in enumerate(by_fold):
        for number, piece in enumerate(own):
            index[number, fold, : len(piece)] = piece
    return index


def _thinned(pieces: list[np.ndarray], rows: LabelledRows, most: int) -> list[np.ndarray]:
    """About `most` of the pieces, spread evenly, with some for every class however rare."""
    if len(pieces) <= most:
        return pieces

    def spread(numbers: np.ndarray, count: int) -> np.ndarray:
        return numbers[np.unique(np.arange(count) * len(numbers) // count)[: len(numbers)]]

    holds = np.array([np.isin(np.arange(rows.classes), rows.labels[piece]) for piece in pieces])
    kept = [spread(np.flatnonzero(own), max(most // (2 * rows.classes), 1)) for own in holds.T]
    kept.append(spread(np.arange(len(pieces)), most))
    return [pieces[number] for number in np.unique(np.concatenate(kept))]


class PieceScores(NamedTuple):
    """Sums over each held-out piece, of shape (pieces, folds)."""

    brier: np.ndarray
    right: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, probs: jax.Array | np.ndarray, truth: np.ndarray) -> "PieceScores":
        """A piece that the model failed on, whose `probs` are NaN, scores as badly as it can."""
        brier, rows = (
            np.asarray(metrics.brier_score(truth, probs), np.float64),
            (truth >= 0).sum(-1),
        )
        right = np.isfinite(brier) * (np.asarray(probs).argmax(axis=-1) == truth).sum(axis=-1)
        return cls(np.nan_to_num(brier, nan=2) * rows, right, rows)

    @property
    def mean(self) -> float:
        return float(self.brier.sum() / self.rows.sum())

    @property
    def accuracy(self) -> float:
        return float(self.right.sum() / self.rows.sum())

    def of_folds(self, folds: list[int]) -> "PieceScores":
        return PieceScores(*(array[:, folds] for array in self))

    def beats(self, other: "PieceScores") -> bool:
        """Whether this is better by more than a standard error, taken over the pieces."""
        lead = (other.brier - self.brier)[self.rows > 0]
        return bool(lead.sum() > lead.std() * np.sqrt(len(lead)) + TIE * self.rows.sum())


def ranked(scores: list[PieceScores]) -> list[int]:
    """From best to worst. Of tied scores, the earlier is first."""
    left, order = np.array([score.mean for score in scores]), []
    for _ in scores:
        order.append(int(np.argmax(left <= left.min() + TIE)))
        left[order[-1]] = np.inf
    return order


class HeldOutFilter:
    """Filters the pieces with each fold's chain and any table of evidence, in one compiled pass."""

    def __init__(self, chains: list[MarkovChain], truth: np.ndarray) -> None:
        models = [HMM(chain, Precomputed(chain.n_regimes)) for chain in chains]
        self.model = jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *models)
        self.truth = truth

    def score(self, log_evidence: np.ndarray) -> PieceScores:
        """`log_evidence` has shape (pieces, folds, length, classes)."""
        return PieceScores.of(self.model.filter(log_evidence).probs, self.truth)
