"""Numbers as people write them: decimal commas, grouped thousands, signs and units."""

# ruff: noqa: RUF001 (typographic signs are what this module reads)

import re
import unicodedata

import polars as pl

_MISSING = (
    r"(?i)^(\.{1,3}|\*+|[-–—]{1,3}|[?:]|n\.?/?[ad]\.?|-?nan|nat|null|none|missing|<na>|\\N"
    r"|#(n/a|div/0!|value!|num!|ref!|name\?|null!))$"
)
_GROUPED = {
    ".": r"^[-+]?[1-9]\d{0,2}([, '’]\d{2,3})*[, '’]\d{3}(\.\d*)?(e\d+)?$",
    ",": r"^[-+]?[1-9]\d{0,2}([. '’]\d{3})+(,\d*)?(e\d+)?$",
}
# 1.234 and 1,234 are a thousand in one country and about one in the next.
EITHER_WAY = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}(e\d+)?$"
_MULTIPLES = {"[kK]": 3, "M": 6, "B": 9, "T": 12}
_UNIT = r"( ?[%°]\D{0,3}| [^\d\s]{1,4})"
_ROUGHLY = re.compile(
    rf"[-+−(]?[$€£¥]?[-+ ]?[.,]?\d[\d.,'’\s]*([eE][-+−]?\d+)?[-)]?{_UNIT}?|(?i:[-+]?inf)"
    r"|[-$]?\d+[.,]\d+[kKMBT]"
)


def is_missing(cell: str | None) -> bool:
    return cell is None or re.match(_MISSING, cell) is not None


def looks_numeric(cell: str) -> bool:
    """A quick test for finding the header, kinder than `parse_numbers`."""
    return _ROUGHLY.fullmatch(unicodedata.normalize("NFKC", cell)) is not None


def without_missing(cells: pl.Series) -> pl.Series:
    """Null in place of every spelling of a missing value."""
    return cells.set(cells.str.contains(_MISSING).fill_null(False), None)


def tidy(cells: pl.Series) -> pl.Series:
    """Leave only sign, digits and marks. A unit goes only if every cell has the same one."""
    cells = without_missing(cells).str.normalize("NFKC")
    unit = re.search(rf"\d{_UNIT}$", str(cells.drop_nulls().first()))
    if unit and cells.str.ends_with(unit[1]).all():
        cells = cells.str.strip_suffix(unit[1])
    if cells.str.contains(r"\d[kKMBT]").any():
        for letter, power in _MULTIPLES.items():
            cells = cells.str.replace(rf"(\d){letter}(\)?)$", f"${{1}}e{power}$2")
    return (
        cells.str.replace_all(r" ?\p{Sc} ?", "")
        .str.replace_all("[−–]", "-")
        .str.replace(r"^\((.+)\)$", "-${1}")
        .str.replace(r"^(.+)-$", "-${1}")
        .str.replace(r"(?i)^true$", "1")
        .str.replace(r"(?i)^false$", "0")
    )


def parse_numbers(tidied: pl.Series, mark: str) -> pl.Series:
    """Floats, with null for each cell that is no number when `mark` is the decimal mark."""
    grouped = tidied.str.contains(_GROUPED[mark]).fill_null(False)
    if grouped.any():
        tidied = tidied.str.replace_all(rf"[^-\de{mark}]", "").zip_with(grouped, tidied)
    if mark == ",":
        tidied = tidied.str.replace_many([",", "."], [".", "!"])
    return tidied.cast(pl.Float64, strict=False)


def shown_mark(tidied: pl.Series) -> str | None:
    """The decimal mark under which more cells are numbers, if there is one."""
    point, comma = (parse_numbers(tidied, mark).count() for mark in ".,")
    return None if point == comma else "." if point > comma else ","
