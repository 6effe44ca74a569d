"""Which rows are held out together, and the chain that the rest imply."""

from typing import NamedTuple

import numpy as np

from jaxhmm.chains.markov import MarkovChain
from jaxhmm.fitting.gp.search import STAY, transition_from

FOLDS = 5
FEWEST_SERIES = 4
# A way of holding out must leave this share of the labelled rows with their class in training.
SCORABLE = 2 / 3
# Held-out rows are filtered in pieces. Where labels seldom switch, restarts stand in for switches.
PIECE, SHORT_PIECE = 256, 64
MOST_SCORED = 40_000
LONGEST_GAP = 50


class Labelled(NamedTuple):
    """All series end to end, standardised, and then at least one blank row."""

    y: np.ndarray  # (rows, channels); NaN is missing
    labels: np.ndarray  # -1 also where a row has no value
    series: np.ndarray  # each row's
    classes: int

    def without(self, hidden: np.ndarray) -> "Labelled":
        y, labels = np.where(hidden[:, None], np.nan, self.y), np.where(hidden, -1, self.labels)
        return self._replace(y=y, labels=labels)

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels + 1, minlength=self.classes + 1)[1:]

    def lagged(self, lag: int) -> np.ndarray:
        """The row that lies `lag` rows before each."""
        follows = self.series == np.pad(self.series, (lag, 0), constant_values=-1)[:-lag]
        return np.where(follows[:, None], np.roll(self.y, lag, axis=0), np.nan)

    def moves(self) -> np.ndarray:
        """How often each class follows each. Between two labels, at most one switch is assumed."""
        rows = np.flatnonzero(self.labels >= 0)
        same = np.diff(self.series[rows]) == 0
        before, after = rows[:-1][same], rows[1:][same]
        source, counts = self.labels[before], np.zeros((self.classes, self.classes))
        np.add.at(counts, (source, self.labels[after]), 1)
        np.add.at(counts, (source, source), np.minimum(after - before, LONGEST_GAP) - 1)
        return counts

    def seldom_switches(self) -> bool:
        moves = self.moves()
        return bool(moves.sum() - moves.trace() < self.classes)


def count_chain(rows: Labelled, ordinal: bool, seldom: bool) -> MarkovChain:
    """The chain of the labels. If they `seldom` switch, runs of 50 rows are assumed."""
    moves, shares = rows.moves(), rows.counts() + 1.0
    if seldom:
        moves = np.eye(rows.classes) * STAY / (1 - STAY)
    elif ordinal:
        # A jump counts as each of the steps that it takes.
        for low in range(rows.classes - 1):
            moves[low, low + 1] = moves[: low + 1, low + 1 :].sum()
            moves[low + 1, low] = moves[low + 1 :, : low + 1].sum()
    return MarkovChain(transition_from(moves, ordinal), shares / shares.sum())


class Folds(NamedTuple):
    unit: str  # what is held out, in words
    of_row: np.ndarray
    pieces: np.ndarray  # (pieces, folds, length) row numbers; -1, the blank row, pads
    truth: np.ndarray  # their labels; -1 also if the fold's training rows lack that class

    @property
    def n_folds(self) -> int:
        return self.pieces.shape[1]


def split(rows: Labelled) -> Folds:
    """Hold out whole series if there are enough, else blocks of time."""
    known = np.flatnonzero(rows.labels >= 0)
    labels, series = rows.labels[known], rows.series[known]
    ways = {"blocks of time": _consecutive(series), "blocks of each class": _consecutive(labels)}
    if len(np.unique(series)) >= FEWEST_SERIES:
        ways = {"whole series": _whole(series, labels)} | ways
    for unit, fold in ways.items():  # noqa: B007
        fold = np.unique(fold, return_inverse=True)[1]
        held = np.zeros((fold.max() + 1, rows.classes), int)
        np.add.at(held, (fold, labels), 1)
        taught = held.sum(axis=0) > held
        if (held * taught).sum() >= SCORABLE * len(known) and (taught.sum(axis=1) >= 2).all():
            break
    # An unlabelled row goes with the next label of its series, or else with the last.
    places = np.searchsorted(known, np.arange(len(rows.labels))).clip(max=len(known) - 1)
    of_row = fold[np.where(series[places] == rows.series, places, np.maximum(places - 1, 0))]
    pieces = _cut(rows, of_row, SHORT_PIECE if rows.seldom_switches() else PIECE)
    truth = rows.labels[pieces]
    scored = taught[np.arange(len(taught))[:, None], truth]
    return Folds(unit, of_row, pieces, np.where(scored, truth, -1))


def _consecutive(groups: np.ndarray) -> np.ndarray:
    """Cut each group's rows into equal consecutive parts."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups[order]]
    return rank * FOLDS // sizes[groups]


def _whole(series: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Deal the series out in turn, those with the same commonest class one after another."""
    series = np.unique(series, return_inverse=True)[1]
    counts = np.zeros((series.max() + 1, labels.max() + 1), int)
    np.add.at(counts, (series, labels), 1)
    turn = np.argsort(np.argsort(counts.argmax(axis=1), kind="stable"))
    return turn[series] % FOLDS


def _cut(rows: Labelled, of_row: np.ndarray, length: int) -> np.ndarray:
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
    index = np.full((max(map(len, by_fold)), len(by_fold), longest), -1)
    for fold, own in enumerate(by_fold):
        for number, piece in enumerate(own):
            index[number, fold, : len(piece)] = piece
    return index


def _thinned(pieces: list[np.ndarray], rows: Labelled, most: int) -> list[np.ndarray]:
    """About `most` of the pieces, spread evenly, with some for every class however rare."""
    if len(pieces) <= most:
        return pieces

    def spread(numbers: np.ndarray, count: int) -> np.ndarray:
        return numbers[np.unique(np.arange(count) * len(numbers) // count)[: len(numbers)]]

    holds = np.array([np.isin(np.arange(rows.classes), rows.labels[piece]) for piece in pieces])
    kept = [spread(np.flatnonzero(own), max(most // (2 * rows.classes), 1)) for own in holds.T]
    kept.append(spread(np.arange(len(pieces)), most))
    return [pieces[number] for number in np.unique(np.concatenate(kept))]
