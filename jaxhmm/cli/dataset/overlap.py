"""Which of a file's rows an earlier run has filtered. Where that is in doubt, the user must say."""

import zlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jaxhmm.cli.dataset.data import FileSeries
from jaxhmm.cli.dataset.steps import RECENT_ROWS

# Rows that agree are the same rows if a coincidence is rarer than one in 2 ** this.
CONVINCING_BITS = 16

Novelty = Literal["new", "all"] | None


@dataclass(frozen=True)
class Checksum:
    """How many rows there were, and their checksum."""

    rows: int = 0
    checksum: int = 0

    def extended(self, rows: np.ndarray) -> "Checksum":
        plain = np.ascontiguousarray(rows, "<f8")
        return Checksum(self.rows + len(rows), zlib.crc32(plain.tobytes(), self.checksum))

    def begins(self, rows: np.ndarray) -> bool:
        return Checksum().extended(rows[: self.rows]) == self


def comparable(values: np.ndarray, ticks: np.ndarray | None) -> np.ndarray:
    """Rows with their times, in which missing values are equal."""
    values = np.nan_to_num(values, nan=np.inf)
    return values if ticks is None else np.column_stack([values, ticks])


@dataclass(frozen=True)
class SeenRows:
    """What is kept of a sequence's rows, to know them again."""

    ticks: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the last few
    tail: np.ndarray | None = None  # the last few rows
    head: np.ndarray | None = None  # the first few rows of the last file
    everything: Checksum = Checksum()
    last_file: Checksum = Checksum()

    def extended(self, whole: FileSeries, skipped: int, same_file: bool) -> "SeenRows":
        """With the rows of `whole` after the first `skipped`."""
        rows, ticks = comparable(whole.values, whole.ticks), self.ticks
        if whole.ticks is not None:
            new = whole.ticks[skipped:]
            ticks = np.r_[ticks[ticks < new[0]], new[-RECENT_ROWS:]]
        return SeenRows(
            ticks[-RECENT_ROWS:],
            _joined(self.tail, rows[skipped:][-RECENT_ROWS:])[-RECENT_ROWS:],
            _joined(self.head if same_file else None, rows[:RECENT_ROWS])[:RECENT_ROWS],
            self.everything.extended(rows[skipped:]),
            (self.last_file if same_file else Checksum()).extended(rows),
        )

    def by_time(self, series: FileSeries) -> int:
        """How many of the first rows are no later than the last one seen."""
        assert series.ticks is not None
        return int(np.searchsorted(series.ticks, self.ticks[-1], side="right"))

    def count(self, series: FileSeries, kind: str | None, streamed: bool) -> int | None:
        """How many of the first rows have been seen, or None if that cannot be told."""
        if series.ticks is not None:
            # Years and seconds since 1970 never start again; a counter or a clock may.
            absolute = kind == "number" and (
                1700 <= series.ticks[0] <= 2200 or series.ticks[0] > 1e8
            )
            if kind == "dated" or absolute or not self.by_time(series):
                return self.by_time(series)
        return self._in_stream(series, kind) if streamed else self._in_file(series, kind)

    def _in_stream(self, series: FileSeries, kind: str | None) -> int | None:
        """A stream must be judged by its first row."""
        if kind is None:
            return 0
        first = comparable(series.values, series.ticks)[0]
        known = (_joined(self.head, self.tail) == first).all(axis=1).any()
        if kind == "clock":
            return None if known else 0
        later = self.head is None or first[-1] > self.head[0, -1]
        return self.by_time(series) if known or later else None

    def _in_file(self, series: FileSeries, kind: str | None) -> int | None:
        rows = comparable(series.values, series.ticks)
        midway = kind == "number" and rows[0, -1] > 1
        if same := max(own.rows * own.begins(rows) for own in (self.everything, self.last_file)):
            grown = kind is not None and same < len(rows)
            return same if grown or midway or _are_distinctive(series.values[:same]) else None
        # A moving window, or a history whose older rows are revised, holds the last rows seen.
        assert self.tail is not None
        lone = kind is not None and self.head is None  # an older state has only its last row
        ends = []
        for end in (np.flatnonzero((rows == self.tail[-1]).all(axis=1)) + 1).tolist():
            start = max(end - len(self.tail), 0)
            if np.array_equal(rows[start:end], self.tail[start - end :]) and (
                lone or (midway and not start) or _are_distinctive(series.values[start:end])
            ):
                ends.append(end)
        if ends:
            return ends[0] if len(ends) == 1 else None
        head = rows[:0] if self.head is None else self.head[: len(rows)]
        alike = np.cumprod((rows[: len(head)] == head).all(axis=1)).sum()
        return None if kind == "number" or _are_distinctive(series.values[:alike]) else 0


def _joined(*parts: np.ndarray | None) -> np.ndarray:
    return np.vstack([part for part in parts if part is not None])


def _are_distinctive(values: np.ndarray) -> bool:
    """Whether new readings would hardly repeat these. Each change among them is evidence."""
    rows = comparable(values[-10_000:], None)
    changes = np.count_nonzero((rows[1:] != rows[:-1]).any(axis=1))
    if not changes:
        return False
    distinct = len(np.unique(rows, axis=0))
    measured = distinct > 2 and (rows != np.round(rows)).any()
    return bool(changes * (8 if measured else np.log2(distinct)) >= CONVINCING_BITS)
