"""A file's named columns, each typed when it is asked for."""

import difflib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from jaxhmm.cli.files import numbers, times
from jaxhmm.cli.files.cells import HEAD_ROWS
from jaxhmm.cli.files.names import CALENDAR, fold, words_of
from jaxhmm.cli.files.reading import Reading, Refuse
from jaxhmm.cli.messages import listed


@dataclass(frozen=True)
class FileTable:
    """Columns are text, except those that Parquet has typed already."""

    frame: pl.DataFrame
    lines: np.ndarray
    reading: Reading
    separator: str = ","
    headed: bool = True
    _numbers: dict[str, np.ndarray] = field(init=False, default_factory=dict)

    def rows(self, which: slice | np.ndarray) -> "FileTable":
        return replace(self, frame=self.frame[which], lines=self.lines[which])

    def find(self, name: str) -> str | None:
        """The file's spelling of a name, whatever its letter case and spaces."""
        alike = (own for own in self.frame.columns if fold(own) == fold(name))
        return name if name in self.frame.columns else next(alike, None)

    def require(self, name: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        near = difflib.get_close_matches(name, self.frame.columns, n=1)
        hint, names = (
            f" (did you mean {near[0]!r}?)" if near else "",
            listed(self.frame.columns, 30),
        )
        raise ValueError(f"{self.reading.source} has no column {name!r}{hint}; it has {names}.")

    def refuse(self, name: str, wrong: pl.Series | np.ndarray, problem: str) -> None:
        """If any row is `wrong`, raise a sentence that names its line, the column and the value."""
        for row in pl.Series(wrong).arg_true().head(1):
            cell, place = self.frame[row, self.require(name)], f"line {self.lines[row]}"
            shown = "the empty cell" if cell is None else repr(str(cell)[:60])
            raise ValueError(f"{self.reading.source}, {place}, column {name!r}: {shown} {problem}.")

    def kind(self, name: str) -> str:
        """What most of a column is: "number", "date", "datetime", "clock", "text" or "empty"."""
        column = self.frame[name].drop_nulls()
        if len(sample := _sample(column)) < HEAD_ROWS // 10 < len(column):
            sample = _sample(numbers.without_missing(column.cast(pl.String)).drop_nulls())
        if sample.is_empty():
            return "empty"
        if (own := times.as_told(sample, self.reading)) is not None and 2 * own.count() > len(own):
            return "clock" if own.dtype == pl.Time else "date"
        if times.spell_dates(sample, self.reading):
            return "date"
        tidied = numbers.tidy(sample)
        if any(2 * numbers.parse_numbers(tidied, mark).count() >= len(sample) for mark in ".,"):
            return "number"
        return Counter(times.kind_of(cell, name) for cell in sample).most_common(1)[0][0] or "text"

    def numbers(self, name: str) -> np.ndarray:
        """Floats, with NaN for missing."""
        if name not in self._numbers:
            column, refuse = self.frame[self.require(name)], partial(self.refuse, name)
            refuse(np.array([column.dtype.is_temporal()]), "is a time, not a number")
            values = column.cast(pl.Float64, strict=False)
            if column.dtype == pl.String and not self._is_plain(column, values):
                tidied = numbers.tidy(column)
                values = numbers.parse_numbers(tidied, self._decimal_mark(tidied, refuse))
                unread = values.is_null() & tidied.is_not_null()
                refuse(unread, "is not a number; correct it, or leave it empty")
            refuse(values.is_infinite(), "is infinite; correct it, or leave it empty")
            self._numbers[name] = values.to_numpy()
        return self._numbers[name]

    def words(self, name: str) -> pl.Series:
        """Text, with one spelling for what is plainly one value: 2 and 2.0, or two forms of é."""
        column = self.frame[self.require(name)].cast(pl.String)
        distinct = column.drop_nulls().unique()
        plain = distinct.str.normalize("NFC").str.strip_chars().str.replace(r"^(-?\d+)[.,]0$", "$1")
        plain = plain.str.replace(r"^'([-+=@])", "$1")  # the guard that our tables put on formulas
        return column if (plain == distinct).all() else column.replace(distinct, plain)

    def times(self, names: Sequence[str]) -> pl.Series:
        """One column of numbers or times, a date and a clock, or a year, a month and so on."""
        untimed, refuse = (
            "leaves the row without a time; fill it in",
            partial(self.refuse, names[0]),
        )
        for name in names:
            self.refuse(name, self.frame[self.require(name)].is_null(), untimed)
        column = self._joined(names) if names[1:] else self.frame[self.require(names[0])]
        if column.dtype.is_temporal():
            return column
        text = column.cast(pl.String)
        if (found := times.as_told(text, self.reading)) is None:
            numeric = numbers.looks_numeric(text[0]) and text[0].count(".") < 2
            if numeric and not times.spell_dates(_sample(text), self.reading):
                if (found := text.cast(pl.Int64, strict=False)).has_nulls():
                    found = pl.Series(text.name, self.numbers(names[0]))
                    refuse(found.is_nan(), untimed)
                return times.from_numbers(found, self.reading)
            found = times.from_text(text, self.reading, refuse)
        spelled = f"(with {listed(names[1:])}) " if names[1:] else ""
        refuse(
            found.is_null(), f"{spelled}is not a time that is known; correct it, or {times.ADVICE}"
        )
        return found

    def _joined(self, names: Sequence[str]) -> pl.Series:
        parts = {words_of(name): self.words(name) for name in names}
        if "year" not in parts:
            day, clock = self.words(names[0]), self.words(names[1])
            return day.str.replace(r" 00:00:00(\.0+)?$", "") + " " + clock
        if "quarter" in parts:
            return parts["year"] + "Q" + parts["quarter"].str.slice(-1)
        joined = parts["year"].str.zfill(2)
        for part, glue in zip(CALENDAR[1:], "-- ::", strict=True):
            joined += glue + parts[part].str.zfill(2) if part in parts else ""
        return joined + ":00" if "hour" in parts and "minute" not in parts else joined

    def _is_plain(self, column: pl.Series, values: pl.Series) -> bool:
        """Whether a plain cast was right, which spares a clean file all the rest."""
        failed = numbers.without_missing(column.filter(values.is_null())).count()
        shown = column.head(HEAD_ROWS).str.contains(r"\.(\d{0,2}|\d{4,})$|^-?0\.").any()
        pointed = (shown and self.separator != ";") or not column.str.contains(r"\.").any()
        return pointed and not failed and self.reading.decimal != ","

    def _decimal_mark(self, tidied: pl.Series, refuse: Refuse) -> str:
        """The option decides; else the column, the other columns, or the data seen before."""
        if mark := self.reading.decimal or numbers.shown_mark(tidied):
            if mark == "," or self.separator == ";":
                self.reading.habits["decimal"] = mark
            return mark
        if not (doubtful := tidied.str.contains(numbers.EITHER_WAY)).any():
            return "."
        pointed, others = "." in tidied.filter(doubtful)[0], self._marks_shown
        if pointed and self.separator != ";" and "," not in others:
            return "."
        if len(others) == 1 and not (pointed and self.separator == ","):
            return min(others)
        if (mark := self.reading.habits.get("decimal", "")) == "":
            doubt = "a decimal mark or a thousands mark: pass --decimal point or --decimal comma"
            refuse(doubtful, f"could have {doubt}")
        self.reading.note(f"Reading {mark!r} as the decimal mark, like the data seen before.")
        return mark

    @cached_property
    def _marks_shown(self) -> set[str]:
        texts = self.frame.head(HEAD_ROWS).select(pl.col(pl.String))
        return {mark for column in texts if (mark := numbers.shown_mark(numbers.tidy(column)))}


def _sample(column: pl.Series) -> pl.Series:
    """As text, from all over the column, less what is missing."""
    spread = column.gather_every(max(1, len(column) // HEAD_ROWS)).cast(pl.String)
    return numbers.without_missing(spread).drop_nulls()
