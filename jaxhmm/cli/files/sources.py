"""A file as one table, and standard input as a run of tables, each as soon as it has arrived."""

import codecs
import io
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from jaxhmm.cli.files.cells import HEAD_ROWS, Cells, decoding, read_sheet, read_text, split_text
from jaxhmm.cli.files.header import Header, data_rows, find_header, without_footer
from jaxhmm.cli.files.names import is_unnamed
from jaxhmm.cli.files.parquet import read_parquet
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.table import FileTable

PIECE_BYTES = 1 << 18
_NO_ROWS = "{} has no rows of numbers: it needs a header, then a row per time."


def split_file(reading: Reading) -> Cells | pl.DataFrame:
    """Read text (gzipped or not), Parquet or a workbook."""
    suffix = reading.path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return read_parquet(reading.path)
    if suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
        return read_sheet(reading)
    return split_text(read_text(reading), reading)


def find_table(cells: Cells | pl.DataFrame, reading: Reading, wanted: Sequence[str]) -> FileTable:
    """The named columns among a file's titles, units and footers."""
    if isinstance(cells, pl.DataFrame):
        if cells.height:
            return FileTable(cells, np.arange(cells.height) + 1, reading)
    elif header := find_header(cells, reading, wanted, words=True):
        cells, _ = data_rows(cells[header.start :], header, reading)
        if cells.grid.height:
            return _named(without_footer(cells, header, reading), header, reading)
    raise ValueError(_NO_ROWS.format(reading.source))


def stream_tables(reading: Reading, wanted: Sequence[str], words: bool) -> Iterator[FileTable]:
    """The first lines are held back until a row of data shows which of them was the header."""
    head, header, separator, next_line = "", None, None, 1
    for text in _arriving_lines(reading):
        if header is None:
            cells = split_text(head := head + text, reading)
            if header := find_header(cells, reading, wanted, words):
                cells, separator = cells[header.start :], cells.separator
            elif cells.grid.height > HEAD_ROWS:
                break
        else:
            cells = split_text(text, reading, separator, next_line)
        next_line += text.count("\n")
        if header is not None:
            cells, ended = data_rows(cells, header, reading)
            yield from [_named(cells, header, reading)] if cells.grid.height else []
            if ended:
                return
    if header is None:
        raise ValueError(_NO_ROWS.format(reading.source))


def _arriving_lines(reading: Reading) -> Iterator[str]:
    """Whatever whole lines are there to read, waiting only when there are none."""
    with decoding(reading) as codec:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), True)
        partial = ""
        while piece := sys.stdin.buffer.read1(PIECE_BYTES):  # type: ignore[union-attr]
            lines, end, partial = (partial + decoder.decode(piece)).rpartition("\n")
            if len(partial) > 64 * PIECE_BYTES:
                raise ValueError("Standard input has no line ends: it must be CSV text.")
            if end:
                yield lines + end
        yield partial + decoder.decode(b"", final=True)


def _named(cells: Cells, header: Header, reading: Reading) -> FileTable:
    columns, headed = cells.grid.get_columns(), bool(header.above)
    for extra in columns[len(header.names) :]:
        for row in extra.is_not_null().arg_true().head(1):
            raise ValueError(
                f"{reading.source}, line {cells.lines[row]}: there are more cells than the header "
                f"has names; quote any cell that holds {cells.separator!r}."
            )
    columns += [columns[0].clear(len(columns[0]))] * (len(header.names) - len(columns))
    pairs = zip(header.names, columns, strict=False)
    kept = {name: own for name, own in pairs if own.count() or not (headed and is_unnamed(name))}
    return FileTable(pl.DataFrame(kept), cells.lines, reading, cells.separator, headed)
