"""Parquet files, with each column as numbers, text or times."""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl

_MONTHS, _WEEKDAYS = "JANFEBMARAPRMAYJUNJULAUGSEPOCTNOVDEC", "SUNMONTUEWEDTHUFRISAT"


def read_parquet(path: Path) -> pl.DataFrame:
    """Columns of any other type, such as bytes or lists, are left out."""
    os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"  # or an offset like +05:30 is fatal
    os.environ["POLARS_UNKNOWN_EXTENSION_TYPE_BEHAVIOR"] = "load_as_storage"  # polars 1 warns
    try:
        raw = path.read_bytes()
        frame, pandas = pl.read_parquet(raw), pl.read_parquet_metadata(raw).get("pandas", "{}")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise ValueError(f"{path} is not a whole Parquet file: write it again.") from None
    for entry in json.loads(pandas).get("columns", ()):
        name, (kind, _, frequency) = entry["field_name"], entry["numpy_type"].partition("[")
        if kind == "period" and name in frame.columns:
            starts = _period_starts(frame[name].to_physical(), frequency[:-1])
            frame = frame.with_columns(starts.alias(name))
    return pl.DataFrame([plain for column in frame if (plain := _plain(column)) is not None])


def _plain(column: pl.Series) -> pl.Series | None:
    kind = column.dtype
    if isinstance(kind, pl.Datetime):
        zone = "UTC" if (kind.time_zone or "").startswith(("+", "-")) else kind.time_zone
        return column.to_physical().cast(pl.Datetime(kind.time_unit, zone)).dt.cast_time_unit("us")
    if kind == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if kind in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return column.cast(pl.String)
    return column if kind.is_numeric() or kind in (pl.Boolean, pl.Date, pl.Time) else None


def _period_starts(periods: pl.Series, frequency: str) -> pl.Series:
    """pandas counts periods from 1970, and names the month or weekday in which they end."""
    (unit, _, end), counts = (
        frequency.lstrip("0123456789").partition("-"),
        periods.fill_null(0).to_numpy(),
    )
    if months := {"M": 1, "Q": 3, "Y": 12, "A": 12}.get(unit):
        starts = (counts * months + _MONTHS.index(end or "DEC") // 3 - 11).astype("M8[M]")
    elif unit == "W":
        starts = (counts * 7 + _WEEKDAYS.index(end or "SUN") // 3 - 10).astype("M8[D]")
    elif unit == "B":
        starts = np.busday_offset(np.datetime64(0, "D"), counts)
    else:
        older = {"min": "m", "T": "m", "H": "h", "S": "s", "L": "ms", "U": "us", "N": "ns"}
        starts = counts.astype(f"M8[{older.get(unit, unit)}]")
    missing = np.datetime64("NaT", "us")
    return pl.Series(np.where(periods.is_null(), missing, starts.astype("M8[us]")))
