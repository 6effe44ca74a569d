"""A table's rows as series in time order, and the way back to a table of results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxhmm.cli.dataset import labels as labelling
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.files.names import is_unnamed, suggests, words_of
from jaxhmm.cli.files.table import FileTable
from jaxhmm.cli.files.times import DAY


class TimeAxis(NamedTuple):
    """What a time column's ticks stand for."""

    name: str
    kind: str  # "dated" counts microseconds from 1970, "clock" nanoseconds; else "number"
    zone: str | None = None

    def times(self, ticks: np.ndarray) -> pl.Series:
        times = pl.Series(self.name, ticks)
        if self.kind in ("number", "clock"):
            return times if self.kind == "number" else times.cast(pl.Time)
        times = times.cast(pl.Datetime("us", self.zone))
        return times if self.zone or (ticks % DAY).any() else times.cast(pl.Date)


@dataclass(frozen=True)
class FileSeries:
    """One sequence in time order. Every array has a row per row of it."""

    name: str
    rows: np.ndarray  # where its rows are in FileData.index; -1 for one that fills a gap
    lines: np.ndarray  # and in the file
    ticks: np.ndarray | None  # its times as numbers
    values: np.ndarray
    exog: np.ndarray | None
    covariates: np.ndarray | None
    labels: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> "FileSeries":
        arrays: dict[str, Any] = {
            name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)
        }
        return replace(self, **arrays)


@dataclass(frozen=True)
class FileData:
    source: str
    recipe: Recipe
    index: pl.DataFrame  # the sequence and time columns that begin a table of results
    times: pl.Series | None
    series: list[FileSeries]

    def signals_of(self, series: FileSeries) -> tuple[str, ...]:
        return (series.name,) if self.recipe.each == "column" else self.recipe.signals

    @property
    def axis(self) -> TimeAxis | None:
        if self.times is None:
            return None
        dtype = self.times.dtype
        kind = "clock" if dtype == pl.Time else "dated" if dtype.is_temporal() else "number"
        return TimeAxis(self.times.name, kind, getattr(dtype, "time_zone", None))

    def times_of(self, series: FileSeries) -> pl.Series | None:
        return None if self.axis is None or series.ticks is None else self.axis.times(series.ticks)

    def row_name(self, series: FileSeries, row: int) -> str:
        """A row by its line and its time."""
        if series.rows[row] < 0:
            return f"the gap before line {series.lines[row]}"
        time = "" if self.times is None else f" ({self.times[int(series.rows[row])]})"
        return f"line {series.lines[row]}{time}"

    def results(self, series: Sequence[FileSeries], frame: pl.DataFrame) -> pl.DataFrame:
        """Put results, given series after series, beside their rows' sequence and time."""
        rows = np.concatenate([np.zeros(0, int), *(one.rows for one in series)])
        if (rows < 0).any():
            frame, rows = frame.filter(rows >= 0), rows[rows >= 0]
        if (np.diff(rows) < 0).any():
            frame, rows = frame[np.argsort(rows)], np.sort(rows)
        whole = len(rows) == self.index.height or not self.index.width
        return beside(self.index if whole else self.index[rows], frame)


def beside(index: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """Join the two. Results keep their names, even if the user's time is also called `step`."""
    clashes = {name: f"{name} (input)" for name in index.columns if name in results.columns}
    return index.rename(clashes).hstack(results) if index.width else results


def arrange(table: FileTable, recipe: Recipe, *, streamed: bool = False) -> FileData:
    """Split a table into sequences and order each by time. A stream must be in order."""
    table = _without_remarks(table, recipe)
    height = table.frame.height
    index, times, ticks = [], None, None
    groups = {"": np.arange(height)}
    if recipe.sequence:
        index.append(_sequence_names(table, recipe.sequence))
        groups = _group(index[0])
    order = np.arange(height)
    if recipe.time:
        times = _times(table, recipe.time, streamed)
        moments = times.cast(pl.Datetime("us")) if times.dtype == pl.Date else times
        ticks = moments.to_physical().to_numpy()
        index.append(times)
        order = _time_order(table, recipe.time[0], ticks, groups, times.dtype, streamed)
    whole = FileSeries(
        "",
        np.argsort(order, kind="stable"),
        table.lines,
        ticks,
        _signals(table, recipe),
        _matrix(table, recipe, recipe.exog) if recipe.exog else None,
        _matrix(table, recipe, recipe.covariates) if recipe.covariates else None,
        labelling.encode(table, recipe.labels, recipe.classes) if recipe.labels else None,
    )
    series = [
        replace(whole[rows[np.argsort(whole.rows[rows], kind="stable")]], name=name)
        for name, rows in groups.items()
    ]
    series.sort(key=lambda one: one.rows[0])
    frame = pl.DataFrame(index)[order] if index else pl.DataFrame()
    recipe = replace(recipe, habits=table.reading.habits)
    data = FileData(
        table.reading.source, recipe, frame, None if times is None else frame[:, -1], series
    )
    return _by_column(data) if recipe.each == "column" else data


def _without_remarks(table: FileTable, recipe: Recipe) -> FileTable:
    """Drop rows that have no time and no value: blank, but for a remark in another column."""
    if not recipe.time:
        return table
    used = [table.require(name) for name in (*recipe.time, *recipe.inputs)]
    filled = pl.DataFrame([table.frame[name].is_not_null() for name in set(used)]).max_horizontal()
    if filled.all() or not filled.any():
        return table
    return table.rows(filled.arg_true().to_numpy())


def _by_column(data: FileData) -> FileData:
    """Make each signal a series of its own, as if the file were in long form."""
    if len(data.series) > 1:
        raise ValueError(
            f"This model has one fit per column, so {data.source} must hold one sequence."
        )
    (whole,), names = data.series, data.recipe.signals
    again = np.repeat(np.arange(len(whole)), len(names))
    columns = [pl.Series("column", names).gather(np.arange(len(again)) % len(names))]
    columns += [column[again] for column in data.index]
    series = [
        replace(whole, name=name, rows=whole.rows * len(names) + at, values=whole.values[:, [at]])
        for at, name in enumerate(names)
    ]
    times = None if data.times is None else data.times[again]
    return replace(data, index=pl.DataFrame(columns), times=times, series=series)


def _matrix(
    table: FileTable,
    recipe: Recipe,
    names: Sequence[str],
    alphabets: Sequence[tuple[str, ...] | None] = (),
) -> np.ndarray:
    """Floats with NaN for missing. A word is its place in its column's alphabet."""
    values = np.empty((table.frame.height, len(names)))
    for at, (name, alphabet) in enumerate(zip_longest(names, alphabets)):
        column = labelling.encode(table, name, alphabet) if alphabet else table.numbers(name)
        values[:, at] = np.where(
            np.isin(column, [-1] if alphabet else recipe.missing), np.nan, column
        )
    return values


def _signals(table: FileTable, recipe: Recipe) -> np.ndarray:
    values = _matrix(table, recipe, recipe.signals, recipe.alphabets)
    if recipe.transform == "log-return":
        for name, column in zip(recipe.signals, values.T, strict=True):
            table.refuse(name, column <= 0, "has no logarithm; use --transform diff")
    return values


def _sequence_names(table: FileTable, name: str) -> pl.Series:
    words = table.words(name)
    table.refuse(name, words.is_null(), "leaves the row without a sequence; fill it in")
    labelling.refuse_slips(table, name, words)
    return words.alias(name)


def _group(names: pl.Series) -> dict[str, np.ndarray]:
    grouped = names.to_frame("name").with_row_index("row").group_by("name", maintain_order=True)
    names, rows = grouped.agg("row")
    ends = rows.list.len().cum_sum().to_numpy()
    return dict(zip(names, np.split(rows.explode().to_numpy().astype(int), ends[:-1]), strict=True))


def _times(table: FileTable, names: Sequence[str], streamed: bool) -> pl.Series:
    times = table.times(names)
    naive = times.dtype == pl.Datetime("us") and len(times) > 1 and not streamed
    if naive and (times.to_physical() % DAY == 0).all():
        times = times.cast(pl.Date)  # workbooks and pandas keep a date as its midnight
    in_parts = len(names) > 1 and words_of(names[0]) == "year"
    return times.alias("date" if in_parts or is_unnamed(names[0]) else names[0])


def _time_order(
    table: FileTable,
    name: str,
    ticks: np.ndarray,
    groups: dict[str, np.ndarray],
    dtype: pl.DataType,
    streamed: bool,
) -> np.ndarray:
    """The file's order, or its reverse, or failing both each sequence sorted in its places."""
    order, rows_in_file = np.arange(len(ticks)), np.arange(len(ticks))
    unsorted = [rows for rows in groups.values() if (np.diff(ticks[rows]) <= 0).any()]
    for rows in unsorted:
        order[rows] = by_time = rows[np.argsort(ticks[rows], kind="stable")]
        if len(twins := np.flatnonzero(np.diff(ticks[by_time]) == 0)):
            twin = twins[np.argmin(by_time[twins + 1])]
            ids = [own for own in table.frame.columns if suggests(own) == "id"]
            table.refuse(
                name,
                rows_in_file == by_time[twin + 1],
                f"repeats the time on line {table.lines[by_time[twin]]}; remove one, or pass "
                f"--sequence {ids[0] if ids and len(groups) == 1 else 'COLUMN'} if the file "
                "holds several series, or --time none to keep its order",
            )
    if not unsorted:
        return order
    late = unsorted[0][1 + np.argmax(np.diff(ticks[unsorted[0]]) < 0)]
    if streamed or dtype == pl.Time:
        table.refuse(
            name,
            rows_in_file == late,
            "is earlier than the row before; put the oldest row first, or pass --time none",
        )
    if all((np.diff(ticks[rows]) < 0).all() for rows in groups.values()):
        table.reading.note("The newest row is first, so the file is read from the bottom up.")
        return np.arange(len(ticks))[::-1]
    declared = table.reading.habits.get("time_format") == "number"
    if not (dtype.is_temporal() or declared or _are_no_dates(ticks)):
        table.refuse(
            name,
            rows_in_file == late,
            "is less than the number before, and these may be dates: give their form with "
            "--time-format, as in %m.%y, or pass --time-format number to sort by them",
        )
    table.reading.note(f"Line {table.lines[late]} is out of order, so rows are sorted by time.")
    return order


def _are_no_dates(numbers: np.ndarray) -> bool:
    """Whether numbers are surely no dates with the day or the month first.

    Those differ several times over, as years and seconds since 1970 do not. Sorted, they also leap
    from one month to the next, as a counter does not.
    """
    steps = np.diff(np.unique(numbers))
    small = len(steps) > 1 and steps.max() <= 20 * np.quantile(steps, 0.05, method="lower")
    return bool(small or numbers.max() < 3 * numbers.min())
