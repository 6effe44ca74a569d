"""Find the header, and with it the data, among titles, units and footers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from jaxhmm.cli.files.cells import HEAD_ROWS, Cells
from jaxhmm.cli.files.names import fold, suggests
from jaxhmm.cli.files.numbers import is_missing, looks_numeric
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.times import time_kind

Row = Sequence[str | None]

_UNITS = re.compile(
    r"[(\[].*[)\]]|.*[/%°].*|[mkµu]?[smgVAWN]|[kM]?(Hz|Pa)|deg.?|ppm|percent|USD|EUR"
)
_DIRTY = re.compile(r"(\w+ |[<>~≈] ?)?-?\d+[.,]\d+\D?")
_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|summe|average|mean)\b:?")


@dataclass(frozen=True)
class Header:
    """The columns of a grid, and where its data begin."""

    names: tuple[str, ...]
    start: int  # the first row of data
    row: int | None  # the row that holds the names; None if the file has no header
    above: list[Row]  # the rows before the data, to know them if they come again
    valued: tuple[int, ...]  # the columns that hold numbers or times


def _kind(cell: str | None) -> str:
    if cell is None or is_missing(cell):
        return "blank"
    return "value" if looks_numeric(cell) or time_kind(cell) else "word"


def _count(row: Row, columns: Sequence[int], kind: str) -> int:
    return sum(_kind(row[column]) == kind for column in columns)


def find_header(cells: Cells, wanted: Sequence[str] = ()) -> Header | None:
    """Look at the first rows; None if no row of data is among them.

    `wanted` are names that the caller expects, which settle a doubt between two rows.
    """
    rows = cells.grid.head(HEAD_ROWS).rows()
    body = [row for row in rows[::-1] if any(_kind(cell) == "value" for cell in row)]
    body = body[: min(20, (len(body) + 1) // 2)]
    valued = tuple(
        column
        for column in range(cells.grid.width)
        if (kinds := Counter(_kind(row[column]) for row in body))["value"] > kinds["word"]
    )
    start = _first_data_row(rows, valued)
    if start is None and len(rows) > 1:
        # Today's rows may all be missing, and are rows still.
        valued = tuple(
            at for at, cell in enumerate(rows[0]) if fold(cell or "") in map(fold, wanted)
        )
        start = 1 if valued and not _count(rows[1], valued, "word") else None
    if start is None:
        return None
    if start == 0 and not _counts_columns(rows[0]):
        numbered = tuple(f"column_{column + 1}" for column in range(cells.grid.width))
        return Header(numbered, 0, None, [], valued)
    start = max(start, 1)
    row = max(range(start), key=lambda index: (_merit(rows[index], wanted), index))
    start = next((i for i in range(row + 1, start) if _is_data(rows[i], valued)), start)
    width = max(int(cells.widths[row]), _last_filled(rows[row]))
    names = list(rows[row][:width])
    if _has_row_names(names, rows[start:]):
        names.insert(0, None)
    whole = _complete(names, rows[:row][-1:], rows[row + 1 : start])
    return Header(whole, start, row, [own[: _last_filled(own)] for own in rows[:start]], valued)


def _first_data_row(rows: list[tuple], valued: Sequence[int]) -> int | None:
    """The first row without words among its values that is full, or is under a row of names."""
    named = False
    for index, row in enumerate(rows):
        values, words = _count(row, valued, "value"), _count(row, valued, "word")
        if values and not words and (named or 2 * values > len(valued)):
            return index
        named = named or (not values and words == len(valued))
    return None


def _is_data(row: Row, valued: Sequence[int]) -> bool:
    """Under the names, a dirty or missing value is data still. Units and dashes are not."""
    if _count(row, valued, "value") or any(_DIRTY.fullmatch(row[at] or "") for at in valued):
        return True
    return not _count(row, valued, "word") and any(row[at] not in (None, "-") for at in valued)


def _counts_columns(row: Row) -> bool:
    """pandas names an array's columns 0, 1, 2 and so on."""
    names = list(row[1:] if row[0] is None else row)
    return len(row) > 1 and names == [str(column) for column in range(len(names))]


def _merit(row: Row, wanted: Sequence[str]) -> tuple[float, ...]:
    """How much a row looks like the names: a title has fewer, and units repeat themselves."""
    filled = {cell for cell in row if cell is not None and not cell.startswith(("```", "sep="))}
    words = {cell for cell in filled if _kind(cell) == "word" and not _DIRTY.fullmatch(cell)}
    return (
        len({fold(name) for name in wanted} & {fold(cell) for cell in filled}),
        len(words) + len(filled - words) / 4,
        -sum(_UNITS.fullmatch(word) is not None for word in words),
        any(suggests(word) == "time" for word in words),
    )


def _last_filled(row: Row) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell is not None), default=0)


def _has_row_names(names: Row, data: list[tuple]) -> bool:
    """R writes one name fewer than it has columns, the first column being its row names."""
    if max(map(_last_filled, data), default=0) != len(names) + 1:
        return False
    first = [row[0] or "" for row in data]
    overlong = sum(row[len(names)] is not None for row in data)
    if len(set(first)) < len(first) or 2 * overlong <= len(data):
        return False
    # Under "date,value", the row "2020-01-31,1,5" is a decimal comma that split its cell.
    if suggests(names[0] or "") == "time" and time_kind(first[0]):
        return time_kind(data[0][1] or "") is not None
    return first[0].isdigit() or not looks_numeric(first[0])


def _complete(names: Row, above: list[tuple], below: list[tuple]) -> tuple[str, ...]:
    """Fill blank names from the other header rows, and tell equal names apart."""
    names = list(names)
    if below and _last_filled(below[-1]) == 1 and suggests(below[-1][0]) == "time":
        names[0] = below[-1][0]  # pandas gives the index's name a row of its own
    others = [row for row in above + below if _last_filled(row) > 1]
    counts = Counter(fold(name) for name in names if name)
    whole = []
    for column, name in enumerate(names):
        parts = [name] if name else []
        if not name or any(count > 1 for count in counts.values()):
            parts += [
                row[column] for row in others if row[column] and suggests(name or "") != "time"
            ]
        whole.append(" ".join(" ".join(parts).split()).removeprefix("# ") or f"Unnamed: {column}")
    counts = Counter(map(fold, whole))
    return tuple(
        name if counts[fold(name)] == 1 else f"{name} #{column + 1}"
        for column, name in enumerate(whole)
    )


def first_table(cells: Cells, header: Header, reading: Reading) -> Cells:
    """The rows of data before any second table: names under a title, or new names after a blank."""
    grid, valued = cells.grid, [at for at in header.valued if at < cells.grid.width]
    figures = pl.any_horizontal(
        False, *(pl.nth(at).str.contains(r"^[^\p{L}]") for at in valued[:2])
    )
    wordy = grid.select((~figures.fill_null(False)).arg_true()).to_series() if grid.width else []
    title = None
    for at, row in zip(wordy, grid[wordy].rows(), strict=True):
        again, filled = row[: _last_filled(row)] in header.above, set(row) - {None}
        top = title[0] if title and title[1] == at - 1 else at
        if _count(row, valued, "value") or (row[0] or "").startswith("#"):
            continue
        if _count(row, valued, "word") and (again or len(filled) > 1):
            if top < at or (at and not again and cells.lines[at] > cells.lines[at - 1] + 1):
                reading.note(f"Skipping a second table or notes, from line {cells.lines[top]} on.")
                return cells[:top]
        elif len(filled) == 1 and _kind(row[0]) == "word" and not again:
            title = top, at
    return cells


def footer_start(cells: Cells, header: Header) -> int:
    """Where the notes and totals begin, at the end of the rows of data."""
    end, first_row = cells.grid.height, cells.grid.row(0)
    for row in cells.grid[1:].tail(HEAD_ROWS).rows()[::-1]:
        first = next(cell for cell in row if cell is not None)
        total = _SUMMARY.fullmatch(first) and first not in first_row
        is_note = _kind(first) == "word" and not _count(row, header.valued, "value")
        is_note = is_note and not any(_DIRTY.fullmatch(cell or "") for cell in row)
        # A row whose only values are missing is still data if it has the usual width.
        if is_note and not _count(row, header.valued, "word"):
            is_note = _last_filled(row) == 1 and first != cells.grid[end - 2, 0]
        if not (total or is_note):
            break
        end -= 1
    return end


def without_interruptions(cells: Cells, header: Header) -> Cells:
    """Drop comments, and the header where it comes again, as in files joined end to end."""
    first = cells.grid.to_series(0).fill_null("")
    dropped = first.str.starts_with("# ").to_numpy(writable=True)
    alike = first.is_in([row[0] or "" for row in header.above]).arg_true().to_numpy()
    dropped[alike] |= np.array(
        [row[: _last_filled(row)] in header.above for row in cells.grid[alike].rows()], bool
    )
    return cells[np.flatnonzero(~dropped)] if dropped.any() else cells
