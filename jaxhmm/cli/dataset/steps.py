"""The usual step between rows, the gaps in it, and the times that come next."""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.files.times import DAY
from jaxhmm.cli.messages import say

RECENT_ROWS = 12
MOST_ROWS_ADDED = 10_000_000
LONGEST_HOLIDAY = 7  # working days, as at the Chinese New Year
_EVERY_DAY = "1111111"


@dataclass(frozen=True)
class Spacing:
    """How far apart rows usually are. The names of these fields are part of the file format."""

    kind: str  # as in TimeAxis
    unit: str = ""  # "D" or "M", if steps count days or months
    weekdays: str = _EVERY_DAY  # the days that count, from Monday
    step: float = 1
    longest: float = np.inf  # the most steps from one row to the next that are no gap

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], kind: str) -> "Spacing | None":
        """None if there are too few rows to say."""
        spacing = cls(kind)
        steps = np.concatenate([spacing.steps(ticks) for ticks in sequences])
        if len(steps) < 2:
            return None
        usual = np.quantile(steps, 0.5, method="lower")
        if kind == "dated" and abs(usual - DAY) <= DAY / 24:
            days = np.concatenate(sequences) // DAY
            used = np.bincount((days + 3) % 7, minlength=7) > 0
            used[:5] |= len(days) < 14
            spacing = cls(kind, "D", "".join(map(str, used.astype(int))))
        elif (
            kind == "dated" and steps.min() >= 26 * DAY and abs(usual / DAY / 30.44 % 1 - 0.5) > 0.4
        ):
            spacing = cls(kind, "M")
        steps = np.concatenate([spacing.steps(ticks) for ticks in sequences])
        usual, long = np.quantile(steps, [0.5, 0.9], method="lower").tolist()
        longest = max(3 * long / (usual or 1), LONGEST_HOLIDAY * (spacing.unit == "D"))
        return replace(spacing, step=usual or 1, longest=longest)

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """How many usual steps each row is after the one before."""
        if not self.unit:
            return np.diff(ticks) / self.step
        periods = ticks.astype("M8[us]").astype(f"M8[{self.unit}]")
        if self.unit == "M":
            return np.diff(periods).astype(int) / self.step
        return np.busday_count(periods[:-1], periods[1:], self.weekdays) / self.step

    def missing_rows(self, steps: np.ndarray) -> np.ndarray:
        """How many rows would fill each step. A holiday among working days needs none."""
        holiday = (steps <= self.longest) & (self.weekdays != _EVERY_DAY)
        return np.where(holiday, 0, np.clip(np.round(steps) - 1, 0, 2.0**40)).astype(int)

    def __str__(self) -> str:
        if self.unit:
            day = "day" if self.weekdays == _EVERY_DAY else "working day"
            return f"{self.step:g} {'month' if self.unit == 'M' else day}" + "s" * (self.step > 1)
        if self.kind == "number":
            return f"{self.step:g}"
        return str(dt.timedelta(microseconds=self.step / (1000 if self.kind == "clock" else 1)))


def with_spacing(data: FileData) -> FileData:
    """The data with their usual step in the recipe, for a model to remember."""
    ticks = [one.ticks for one in data.series if one.ticks is not None]
    spacing = data.axis and Spacing.of(ticks, data.axis.kind)
    return replace(data, recipe=replace(data.recipe, spacing=vars(spacing) if spacing else {}))


def across_gaps(data: FileData, earlier: Mapping[str, np.ndarray] | None = None) -> FileData:
    """Fill the gaps with empty rows if the recipe says so, and otherwise point them out.

    `earlier` has the last times of sequences that the data carry on.
    """
    if data.axis is None or not data.series:
        if data.recipe.fill_gaps and data.series:
            raise ValueError(f"--fill-gaps needs a time column, and {data.source} has none.")
        return data
    times = []
    for one in data.series:
        assert one.ticks is not None
        before = (earlier or {}).get(one.name, one.ticks[:0])
        times.append(np.r_[before[before < one.ticks[0]], one.ticks])
    known = data.recipe.spacing.get("kind") == data.axis.kind
    spacing = Spacing(**data.recipe.spacing) if known else Spacing.of(times, data.axis.kind)
    if spacing is None:
        return data
    steps = [
        np.r_[1, spacing.steps(own)][-len(one) :]
        for own, one in zip(times, data.series, strict=True)
    ]
    longest = int(np.argmax([own.max() for own in steps]))
    where = data.row_name(data.series[longest], int(steps[longest].argmax()))
    gap = f"{steps[longest].max():,.0f} times the usual step ({spacing}) before {where}"
    if not data.recipe.fill_gaps:
        if count := sum(int((own > spacing.longest).sum()) for own in steps):
            which = "is a gap of" if count == 1 else f"are {count:,} gaps, the longest"
            say(f"There {which} {gap}. A gap counts as one step unless you pass --fill-gaps.")
        return data
    missing = [spacing.missing_rows(own) for own in steps]
    if sum(own.sum() for own in missing) > MOST_ROWS_ADDED:
        raise ValueError(
            f"--fill-gaps would add over {MOST_ROWS_ADDED:,} rows: there is a gap of {gap}. "
            "Correct that time, or split the rows with --sequence."
        )
    return replace(data, series=list(map(_filled, data.series, missing, times)))


def _filled(series: FileSeries, missing: np.ndarray, times: np.ndarray) -> FileSeries:
    """Added rows have no values or labels, and the covariates of the row after them."""
    if not missing.any():
        return series
    filled = series[np.repeat(np.arange(len(series)), missing + 1)]
    added = np.ones(len(filled), bool)
    added[np.cumsum(missing + 1) - 1] = False
    filled.rows[added], filled.values[added] = -1, np.nan
    if filled.labels is not None:
        filled.labels[added] = -1
    lengths = np.diff(times, prepend=times[0])[-len(series) :] / (missing + 1)
    ahead = np.repeat(np.cumsum(missing + 1), missing + 1) - 1 - np.arange(len(filled))
    early = (ahead * np.repeat(lengths, missing + 1)).astype(times.dtype)
    return replace(filled, ticks=filled.ticks - early)


def following(times: pl.Series, count: int) -> pl.Series | None:
    """The next times, if the latest are evenly spaced in months, working days or anything fixed."""
    recent, steps = times.tail(RECENT_ROWS), np.arange(1, count + 1)
    if len(recent) < 2 or times.dtype == pl.Time:
        return None
    if times.dtype == pl.Date:
        days = recent.to_numpy()
        for shift in np.array([0, 1], "timedelta64[D]"):  # the first of a month, or its last
            months = (days + shift).astype("datetime64[M]")
            into, gaps = days + shift - months, np.diff(months)
            if (into == into[0]).all() and (gaps == gaps[0]).all() and into[0].astype(int) < 28:
                return pl.Series(times.name, (months[-1] + gaps[0] * steps) + into[0] - shift)
        working = np.is_busday(days).all() and np.median(np.diff(days).astype(int)) == 1
        if working and len(days) > 5:
            return pl.Series(times.name, np.busday_offset(days[-1], steps))
    ticks = recent.to_physical().to_numpy()
    gaps = np.diff(ticks)
    if not np.allclose(gaps, gaps[0], rtol=1e-6, atol=0):
        return None
    return pl.Series(times.name, ticks[-1] + gaps[0] * steps).cast(times.dtype)
