"""A file's named columns, each typed when it is asked for."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from jaxhmm.cli.files import cells as splitting
from jaxhmm.cli.files import numbers
from jaxhmm.cli.files.cells import HEAD_ROWS, Cells
from jaxhmm.cli.files.header import (
    Header,
    find_header,
    first_table,
    footer_start,
    without_interruptions,
)
from jaxhmm.cli.files.names import CALENDAR, fold, is_date_name, is_unnamed, words_of
from jaxhmm.cli.files.parquet import read_parquet
from jaxhmm.cli.files.reading import CellError, Reading
from jaxhmm.cli.files.times import parse_times, spell_dates, strptime, time_kind
from jaxhmm.cli.messages import listed

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class FileTable:
    """Columns are text, except those that Parquet has typed already."""

    source: str
    frame: pl.DataFrame
    lines: np.ndarray
    reading: Reading
    separator: str = ","
    headed: bool = True

    def rows(self, which: slice | np.ndarray) -> "FileTable":
        return replace(self, frame=self.frame[which], lines=self.lines[which])

    def find(self, name: str) -> str | None:
        """The file's spelling of a name, whatever its letter case and spaces."""
        if name in self.frame.columns:
            return name
        return next((own for own in self.frame.columns if fold(own) == fold(name)), None)

    def require(self, name: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        near = difflib.get_close_matches(name, self.frame.columns, n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        raise ValueError(
            f"{self.source} has no column {name!r}{hint}; it has {listed(self.frame.columns, 30)}."
        )

    def error(self, name: str, row: int, problem: str) -> ValueError:
        """A sentence that names the line, the column and the value."""
        cell = self.frame[int(row), self.require(name)]
        shown = "the empty cell" if cell is None else repr(str(cell)[:60])
        return ValueError(
            f"{self.source}, line {self.lines[row]}, column {name!r}: {shown} {problem}."
        )

    def refuse(self, name: str, wrong: pl.Series | np.ndarray, problem: str) -> None:
        """Raise for the first row that is `wrong`, if one is."""
        for row in pl.Series(wrong).arg_true().head(1):
            raise self.error(name, row, problem)

    def kind(self, name: str) -> str:
        """What most of a column is: "number", "date", "datetime", "clock", "text" or "empty"."""
        column = self.frame[name].drop_nulls()
        sample = _spread_sample(column)
        if column.dtype == pl.String:
            sample = numbers.without_missing(sample).drop_nulls()
            if len(sample) < HEAD_ROWS // 10:
                sample = _spread_sample(numbers.without_missing(column).drop_nulls())
        if sample.is_empty():
            return "empty"
        if column.dtype.is_temporal():
            return {pl.Date: "date", pl.Time: "clock"}.get(column.dtype.base_type(), "datetime")  # type: ignore[call-overload]
        sample = sample.cast(pl.String)
        if (formatted := self._formatted(sample)) is not None and 2 * formatted.count() > len(
            sample
        ):
            return "clock" if formatted.dtype == pl.Time else "date"
        if self._spells_dates(sample):
            return "date"
        tidied = numbers.tidy(sample)
        if any(2 * numbers.parse_numbers(tidied, mark).count() >= len(sample) for mark in ".,"):
            return "number"
        return Counter(time_kind(cell, name) for cell in sample).most_common(1)[0][0] or "text"

    def numbers(self, name: str) -> np.ndarray:
        """Floats, with NaN for missing."""
        if name not in self._numbers:
            self._numbers[name] = self._parse_numbers(name)
        return self._numbers[name]

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        return {}

    def _parse_numbers(self, name: str) -> np.ndarray:
        column = self.frame[self.require(name)]
        if column.dtype.is_temporal():
            raise self.error(name, 0, "is a time, not a number")
        values = column.cast(pl.Float64, strict=False)
        if column.dtype == pl.String and not self._is_plain(column, values):
            tidied = numbers.tidy(column)
            with self._locating(name):
                values = numbers.parse_numbers(tidied, self._decimal_mark(tidied))
            unread = values.is_null() & tidied.is_not_null()
            self.refuse(name, unread, "is not a number; correct it, or leave it empty")
        self.refuse(name, values.is_infinite(), "is infinite; correct it, or leave it empty")
        return values.to_numpy()

    def words(self, name: str) -> pl.Series:
        """Text, with one spelling for what is plainly one value: 2 and 2.0, or two forms of é."""
        column = self.frame[self.require(name)].cast(pl.String)
        distinct = column.drop_nulls().unique()
        plain = (
            distinct.str.normalize("NFC")
            .str.strip_chars()
            .str.replace(r"^(-?\d+)[.,]0$", "${1}")
            .str.replace(r"^'([-+=@])", "${1}")  # the guard that our own tables put on formulas
        )
        return column if (plain == distinct).all() else column.replace(distinct, plain)

    def times(self, names: Sequence[str]) -> pl.Series:
        """One column of numbers or times, a date and a clock, or a year, a month and so on."""
        columns = [self.frame[self.require(name)] for name in names]
        for name, column in zip(names, columns, strict=True):
            self.refuse(name, column.is_null(), "leaves the row without a time; fill it in")
        name, column = names[0], columns[0] if len(names) == 1 else self._joined(names, columns)
        if column.dtype.is_temporal():
            return column
        text = column.cast(pl.String)
        if (times := self._formatted(text)) is None:
            numbered = column.dtype != pl.String or numbers.looks_numeric(text[0])
            numbered &= text[0].count(".") < 2 and not self._spells_dates(_spread_sample(text))
            if numbered:
                return self._numbered_times(name, text)
            with self._locating(name):
                times = parse_times(text, self.reading)
        spelled = f"(with {listed(names[1:])}) " if names[1:] else ""
        advice = "correct it, or give the column's form with --time-format, as in %d.%m.%Y"
        self.refuse(name, times.is_null(), f"{spelled}is not a time that can be read; {advice}")
        return times

    def _formatted(self, text: pl.Series) -> pl.Series | None:
        """The times by --time-format, or by the format seen before if that reads them all."""
        form = self.reading.time_format or self.reading.habits.get("time_format")
        if form in (None, "number"):
            return None
        try:
            times = strptime(text, form)
        except pl.exceptions.PolarsError:
            raise ValueError(
                f"--time-format {form} is not a whole format, like %d.%m.%Y."
            ) from None
        return times if self.reading.time_format or not times.has_nulls() else None

    def _spells_dates(self, sample: pl.Series) -> bool:
        counted = self.reading.habits.get("numbered") == fold(sample.name)
        return not (counted or self.reading.numbered) and spell_dates(sample)

    def _numbered_times(self, name: str, text: pl.Series) -> pl.Series:
        times = text.cast(pl.Int64, strict=False)
        if times.has_nulls():
            times = pl.Series(self.numbers(name))
            self.refuse(name, times.is_nan(), "leaves the row without a time; fill it in")
            if (times == times.round()).all() and (times.abs() < 2**53).all():
                times = times.cast(pl.Int64)
        # A spreadsheet counts days from 30 December 1899, and seconds make odd fractions of them.
        if times.is_between(10_000, 80_000).all() and not self.reading.numbered:
            seconds = (times - 25569) * 86400
            odd = ((seconds - seconds.round()).abs() < 1e-3).all() and (
                times != times.round(6)
            ).any()
            if odd or is_date_name(name):
                self.reading.note(f"Reading the numbers in {name!r} as a spreadsheet's dates.")
                return (seconds.round().cast(pl.Int64) * 1_000_000).cast(pl.Datetime("us"))
        self.reading.habits["numbered"] = fold(name)
        return times

    def _joined(self, names: Sequence[str], columns: list[pl.Series]) -> pl.Series:
        parts = {words_of(name): self.words(name).str.zfill(2) for name in names}
        if "year" not in parts:
            dates = columns[0].cast(pl.String).str.strip_suffix(" 00:00:00")
            return dates + " " + columns[1].cast(pl.String)
        if "quarter" in parts:
            return parts["year"] + "Q" + parts["quarter"].str.slice(-1)
        joined = parts["year"]
        for part, glue in zip(CALENDAR[1:], "-- ::", strict=True):
            if part in parts:
                joined += glue + parts[part]
        return joined + ":00" if "hour" in parts and "minute" not in parts else joined

    def _is_plain(self, column: pl.Series, values: pl.Series) -> bool:
        """Whether a plain cast was right, which spares a clean file all the rest."""
        failed = column.filter(values.is_null())
        if self.reading.decimal == "," or numbers.without_missing(failed).count():
            return False
        head = column.head(HEAD_ROWS)
        return (
            head.str.contains(r"\.(\d{0,2}|\d{4,})$|^-?0\.").any() and self.separator != ";"
        ) or not column.str.contains(r"\.").any()

    def _decimal_mark(self, tidied: pl.Series) -> str:
        """The option decides; else the column, the other columns, or the data seen before."""
        mark = self.reading.decimal or numbers.shown_mark(tidied)
        if mark is not None:
            if mark == "," or self.separator == ";":
                self.reading.habits["decimal"] = mark
            return mark
        doubtful = tidied.str.contains(numbers.EITHER_WAY).arg_true()
        if doubtful.is_empty():
            return "."
        cell, others = tidied[doubtful[0]], self._marks_shown
        if "." in cell and self.separator != ";" and "," not in others:
            return "."
        if len(others) == 1 and not ("." in cell and self.separator == ","):
            return min(others)
        if "decimal" not in self.reading.habits:
            raise CellError(
                doubtful[0],
                "could have a decimal mark or a thousands mark: pass --decimal point or "
                "--decimal comma",
            )
        mark = self.reading.habits["decimal"]
        self.reading.note(f"Reading {mark!r} as the decimal mark, like the data seen before.")
        return mark

    @cached_property
    def _marks_shown(self) -> set[str]:
        texts = self.frame.head(HEAD_ROWS).select(pl.col(pl.String))
        return {mark for column in texts if (mark := numbers.shown_mark(numbers.tidy(column)))}

    @contextmanager
    def _locating(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            raise self.error(name, error.row, str(error)) from None


def _spread_sample(column: pl.Series) -> pl.Series:
    return column.gather_every(max(1, len(column) // HEAD_ROWS))


def split_file(path: Path, reading: Reading) -> Cells | pl.DataFrame:
    """Read CSV or TSV (gzipped or not), Parquet or a workbook; "-" is standard input."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return read_parquet(path)
    if path.suffix.lower() in _WORKBOOKS:
        return splitting.read_sheet(path, reading)
    text = splitting.read_text(path, reading)
    return splitting.split_text(text, splitting.find_separator(text), splitting.source_name(path))


def find_table(
    cells: Cells | pl.DataFrame, source: str, reading: Reading, wanted: Sequence[str] = ()
) -> FileTable:
    """The named columns among a file's titles, units and footers."""
    if isinstance(cells, pl.DataFrame):
        if cells.is_empty():
            raise no_rows(source)
        return FileTable(source, cells, np.arange(cells.height) + 1, reading)
    header = find_header(cells, wanted)
    if header is None or header.start >= cells.grid.height:
        raise no_rows(source)
    note_header(cells, header, reading)
    cells = first_table(cells[header.start :], header, reading)
    if cells.grid.is_empty():
        raise no_rows(source)
    if (end := footer_start(cells, header)) < cells.grid.height:
        reading.note(f"Skipping the notes or totals from line {cells.lines[end]} on.")
    return table_under(header, cells[:end], source, reading)


def no_rows(source: str) -> ValueError:
    return ValueError(f"{source} has no rows of numbers: it needs a header, then a row per time.")


def note_header(cells: Cells, header: Header, reading: Reading) -> None:
    if header.row is None:
        reading.note("There is no header, so the columns are column_1, column_2 and so on.")
    elif header.start > 1:
        reading.note(
            f"Taking names from line {cells.lines[header.row]} and data from line "
            f"{cells.lines[header.start]} on."
        )


def table_under(header: Header, cells: Cells, source: str, reading: Reading) -> FileTable:
    """Give rows of data their names. A stream calls this for each piece that arrives."""
    cells = without_interruptions(cells, header)
    columns = cells.grid.get_columns()
    for extra in columns[len(header.names) :]:
        for row in extra.is_not_null().arg_true().head(1):
            raise ValueError(
                f"{source}, line {cells.lines[row]}: there are more cells than the header has "
                f"names; quote any cell that holds {cells.separator!r}."
            )
    columns += [columns[0].clear(len(columns[0]))] * (len(header.names) - len(columns))
    named = [
        column.alias(name)
        for name, column in zip(header.names, columns, strict=False)
        if not (is_unnamed(name) and header.row is not None and column.count() == 0)
    ]
    headed = header.row is not None
    return FileTable(source, pl.DataFrame(named), cells.lines, reading, cells.separator, headed)
