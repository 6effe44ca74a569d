"""The times that a table shows: whether they run forwards, and how to name and continue them."""

import re
from typing import Any

import numpy as np

from jaxhmm.inputs import frames
from jaxhmm.inputs.messages import InputError, Place

_WRITTEN_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?\b|\d\d?[-/.]\d\d?[-/.]\d{2,4}\b)")
# Whole numbers are times only by their name: `table[::-1]` counts down, and may well be right.
_TIME_NAMES = ("year", "date", "time", "timestamp", "period", "quarter")


def check_order(table: object, argument: str, series: int | None = None) -> None:
    """Refuse a table whose times go back. Equal times and missing ones pass."""
    index = frames.index_of(table)
    readings = [] if index is None else _index_readings(index)
    advice = "sort the rows with `.sort_index()`"
    if not readings and (columns := frames.time_columns(table)):
        readings = [(times, None) for times in columns.values()]
        advice = f"sort the rows by {next(iter(columns))!r}"
    rows = [_first_step_back(*reading) for reading in readings]
    if rows and None not in rows:
        row = rows[0] or 0
        raise InputError(
            Place(argument, series, row, time=label(index, row)),
            " is earlier than the row before it, but time must run forwards; ",
            f"{advice}, or pass separate series as a list.",
        )


def _first_step_back(times: np.ndarray, groups: np.ndarray | None) -> int | None:
    rows = np.flatnonzero(times == times)
    back = times[rows[1:]] < times[rows[:-1]]
    if groups is not None:
        back &= groups[rows[1:]] == groups[rows[:-1]]
    return int(rows[1 + back.argmax()]) if back.any() else None


def _index_readings(index: Any) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Each way to read an index as times, with the groups of rows within which they must rise."""
    for level in range(index.nlevels):
        if readings := _level_readings(index.get_level_values(level)):
            outer = index.droplevel(list(range(level, index.nlevels))) if level else None
            return [(times, None if outer is None else outer.factorize()[0]) for times in readings]
    return []


def _level_readings(index: Any) -> list[np.ndarray]:
    import pandas as pd

    if index.dtype.kind in "iuf":
        named = str(index.name).lower() in _TIME_NAMES
        return [index.to_numpy(float, na_value=np.nan)] if named else []
    if index.dtype.kind in "mM" or index.inferred_type in ("period", "date", "datetime"):
        if index.is_monotonic_increasing:
            return [np.zeros(0)]
        ranks = index.factorize(sort=True)[0]
        return [np.where(ranks < 0, np.nan, ranks)]
    if not (len(index) and isinstance(index[0], str) and _WRITTEN_DATE.match(index[0])):
        return []
    # Days and months may stand either way round, so the rows pass if any reading rises.
    forms = [
        mark.join([*order, year])
        for order in (("%m", "%d"), ("%d", "%m"))
        for mark in "/-."
        for year in ("%Y", "%y")
        if mark in index[0]
    ]
    parsed = (
        pd.to_datetime(index, format=form, errors="coerce", utc=True)
        for form in ("ISO8601", *forms, *(f"{f} %H:%M{s}" for f in forms for s in ("", ":%S")))
    )
    return [dates.tz_localize(None).to_numpy() for dates in parsed if not dates.hasnans]


def label(index: Any, row: int | None) -> str | None:
    """A row's entry in a pandas index, unless that is just its number."""
    if index is None or row is None or not 0 <= row < len(index):
        return None
    text = str(index[row]).removesuffix(" 00:00:00")
    return None if text == str(row) else text


def continued(index: Any, horizon: int) -> Any:
    """The next `horizon` entries of a regular pandas index; otherwise the steps 1, 2, ..."""
    import pandas as pd

    check_order(pd.Series(0, index), "like")
    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1] + 1, periods=horizon, name=index.name)
    if isinstance(index, pd.DatetimeIndex):
        if (frequency := index.freq or index.inferred_freq) is not None:
            dates = pd.date_range(index[-1], periods=horizon + 1, freq=frequency, name=index.name)
            return dates[1:]
    elif pd.api.types.is_integer_dtype(index):
        gaps = np.unique(np.diff(index.to_numpy(np.int64)))
        if len(gaps) == 1 and gaps[0] > 0:
            return pd.Index(index[-1] + gaps[0] * np.arange(1, horizon + 1), name=index.name)
    return pd.RangeIndex(1, horizon + 1, name="step")
