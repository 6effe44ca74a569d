"""Find the header, and with it the data, among titles, units and footers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import polars as pl

from jaxhmm.cli.files.cells import HEAD_ROWS, Cells
from jaxhmm.cli.files.names import fold, suggests
from jaxhmm.cli.files.numbers import is_missing, looks_numeric
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.times import kind_of

Row = Sequence[str | None]

_UNITS = re.compile(
    r"[(\[].*[)\]]|.*[/%°].*|[mkµu]?[smgVAWN]|[kM]?(Hz|Pa)|deg.?|ppm|percent|USD|EUR"
)
_DIRTY = re.compile(r"(\w+ |[<>~≈] ?)?-?\d+[.,]\d+\D?")
_FIGURE = r"^\W{0,2}\d(\S{4}|\S{0,3}$)"  # a quick sign that a row is data
_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|summe|average|mean)\b:?")


@dataclass(frozen=True)
class Header:
    """The columns of a grid, and where its data begin."""

    names: tuple[str, ...]
    start: int  # the first row of data
    above: list[Row]  # the rows before the data, which may come again; none if there is no header
    valued: tuple[int, ...]  # the columns that hold numbers or times


def _kind(cell: str | None) -> str:
    """A value, a word or a blank, by its first letter."""
    return (
        "b"
        if is_missing(cell)
        else "v"
        if looks_numeric(cell or "") or kind_of(cell or "")
        else "w"
    )


def _kinds(row: Row, columns: Sequence[int]) -> str:
    return "".join(_kind(row[column]) for column in columns if column < len(row))


def _trimmed(row: Row) -> Row:
    return row[: max((at + 1 for at, cell in enumerate(row) if cell is not None), default=0)]


def find_header(
    cells: Cells, reading: Reading, wanted: Sequence[str], words: bool
) -> Header | None:
    """Look at the first rows; None if no row of data is among them.

    `wanted` are names that the caller expects, which settle a doubt between two rows. With
    `words`, rows that hold no number may be data.
    """
    rows = cells.grid.head(HEAD_ROWS).rows()
    body = [row for row in rows[::-1] if "v" in map(_kind, row)]
    columns = zip(*body[: min(20, (len(body) + 1) // 2)], strict=True)
    counts = [Counter(map(_kind, column)) for column in columns]
    valued = tuple(at for at, count in enumerate(counts) if count["v"] > count["w"])
    if (start := _first_data_row(rows, valued)) is None and len(rows) > 1:
        # Today's rows may all be missing, and are rows still.
        valued = tuple(at for at, own in enumerate(rows[0]) if fold(own or "") in map(fold, wanted))
        start = 1 if valued and "w" not in _kinds(rows[1], valued) else None
        if start is None and words and not body:
            merits = [(_merit(row, wanted)[0], sum(map(bool, row))) for row in rows]
            start, valued = merits.index(max(merits)) + 1, ()
    if start == 0 and not _counts_columns(rows[0]):
        reading.note("There is no header, so the columns are column_1, column_2 and so on.")
        return Header(tuple(f"column_{at + 1}" for at in range(cells.grid.width)), 0, [], valued)
    if start is None or (start := max(start, 1)) == len(rows):
        return None
    row = max(range(start), key=lambda at: (_merit(rows[at], wanted), at)) if valued else start - 1
    start = next((i for i in range(row + 1, start) if _is_data(rows[i], valued)), start)
    if start > 1:
        named, first = cells.lines[[row, start]]
        reading.note(f"Taking names from line {named} and data from line {first} on.")
    names = list(rows[row][: cells.widths[row]])
    names = [None, *names] if _has_row_names(names, rows[start:]) else names
    groups = rows[:row][-1:] if cells.lines[row] - cells.lines[row - 1] == 1 else []
    whole = _complete(names, groups, rows[row + 1 : start])
    return Header(whole, start, list(map(_trimmed, rows[:start])), valued)


def _first_data_row(rows: list[tuple], valued: Sequence[int]) -> int | None:
    """The first row without words among its values that is full, or is under a row of names."""
    named = False
    for index, kinds in enumerate(_kinds(row, valued) for row in rows):
        if "v" in kinds and "w" not in kinds and (named or 2 * kinds.count("v") > len(kinds)):
            return index
        named = named or set(kinds) <= {"w"}
    return None


def _is_data(row: Row, valued: Sequence[int]) -> bool:
    """Under the names, a dirty or missing value is data still. Units and dashes are not."""
    kinds, dirty = _kinds(row, valued), any(_DIRTY.fullmatch(row[at] or "") for at in valued)
    missing = "w" not in kinds and any(row[at] not in (None, "-") for at in valued)
    return "v" in kinds or dirty or missing


def _counts_columns(row: Row) -> bool:
    """pandas names an array's columns 0, 1, 2 and so on."""
    names = list(row[1:] if row[0] is None else row)
    return len(row) > 1 and names == [str(column) for column in range(len(names))]


def _merit(row: Row, wanted: Sequence[str]) -> tuple[float, ...]:
    """How much a row looks like the names: a title has fewer, and units repeat themselves."""
    filled = {cell for cell in row if cell is not None and not cell.startswith(("```", "sep="))}
    words = {cell for cell in filled if _kind(cell) == "w" and not _DIRTY.fullmatch(cell)}
    return (
        len({fold(name) for name in wanted} & {fold(cell) for cell in filled}),
        len(words) + len(filled - words) / 4,
        -sum(_UNITS.fullmatch(word) is not None for word in words),
        any(suggests(word) == "time" for word in words),
    )


def _has_row_names(names: Row, data: list[tuple]) -> bool:
    """R writes one name fewer than it has columns, the first column being its row names."""
    first, widths = [row[0] or "" for row in data], sorted(len(_trimmed(row)) for row in data)
    if len(set(first)) < len(first) or set(widths[(len(data) - 1) // 2 :]) != {len(names) + 1}:
        return False
    # Under "date,value", the row "2020-01-31,1,5" is a decimal comma that split its cell.
    if suggests(names[0] or "") == "time" and kind_of(first[0]):
        return kind_of(data[0][1] or "") is not None
    return first[0].isdigit() or not looks_numeric(first[0])


def _complete(names: list[str | None], above: list[tuple], below: list[tuple]) -> tuple[str, ...]:
    """Fill blank names from the other header rows, and tell equal names apart."""
    if below and len(_trimmed(below[-1])) == 1 and suggests(below[-1][0]) == "time":
        names[0] = below[-1][0]  # pandas gives the index's name a row of its own
    others = [row for row in above + below if len(_trimmed(row)) > 1]
    repeated = len({fold(name) for name in names if name}) < sum(map(bool, names))
    whole = []
    for at, name in enumerate(names):
        qualified = (not name or repeated) and suggests(name or "") != "time"
        parts = filter(None, [name, *(row[at] for row in others if qualified)])
        whole.append(" ".join(" ".join(parts).split()).removeprefix("# ") or f"Unnamed: {at}")
    counts = Counter(map(fold, whole))
    return tuple(own + f" #{at + 1}" * (counts[fold(own)] > 1) for at, own in enumerate(whole))


def data_rows(cells: Cells, header: Header, reading: Reading) -> tuple[Cells, bool]:
    """The rows less comments and the header again, and whether a second table ends them.

    A second table begins with names under a title, or with new names after a blank line.
    """
    first, lines = pl.nth(0).fill_null(""), cells.lines
    figures = [
        pl.nth(at).str.contains(_FIGURE) for at in header.valued[:2] if at < cells.grid.width
    ]
    odd = first.str.starts_with("# ") | first.is_in([row[0] or "" for row in header.above])
    odd |= ~pl.any_horizontal(False, *figures).fill_null(False)
    unusual = cells.grid.select(odd.arg_true()).to_series()
    kept, titles, end = np.ones(len(lines), bool), dict[int, int](), len(lines)
    for at, whole in zip(unusual, cells.grid[unusual].rows(), strict=True):
        kinds, row, top = _kinds(whole, header.valued), _trimmed(whole), titles.get(at - 1, at)
        again, comment = row in header.above, (row[0] or "").startswith("# ")
        kept[at] = not (again or comment)
        if (
            "w" in kinds
            and "v" not in kinds
            and not comment
            and (again or len({*row} - {None}) > 1)
        ):
            if top < at or (kept[at] and lines[at] > lines[at - 1] + 1):
                reading.note(f"Skipping a second table or notes, from line {lines[end := top]} on.")
                break
        elif kept[at] and sum(map(bool, row)) == 1 and "w" in _kind(row[0]) + kinds:
            titles[at] = top
    return cells[slice(end) if kept.all() else np.flatnonzero(kept[:end])], end < len(lines)


def without_footer(cells: Cells, header: Header, reading: Reading) -> Cells:
    """The rows less any notes and totals at their end."""

    def is_footer(at: int) -> bool:
        row = cells.grid.row(at)
        first, kinds = next(filter(None, row)), _kinds(row, header.valued)
        if _SUMMARY.fullmatch(first) and first not in cells.grid.row(0):
            return True
        # A row whose only values are missing is still data if it has the usual width.
        wordy = "w" in kinds or (len(_trimmed(row)) == 1 and first not in cells.grid[:at, 0])
        dirty = any(_DIRTY.fullmatch(cell or "") for cell in row)
        return _kind(first) == "w" and wordy and bool(kinds) and "v" not in kinds and not dirty

    if footer := list(takewhile(is_footer, range(len(cells.lines) - 1, 0, -1)[:HEAD_ROWS])):
        reading.note(f"Skipping the notes or totals from line {cells.lines[footer[-1]]} on.")
    return cells[: len(cells.lines) - len(footer)]
