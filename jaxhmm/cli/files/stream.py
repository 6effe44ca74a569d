"""Standard input as a run of small tables, each given as soon as its lines have arrived."""

import codecs
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxhmm.cli.files.cells import HEAD_ROWS, decoding, find_separator, source_name, split_text
from jaxhmm.cli.files.header import find_header, first_table
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.table import FileTable, no_rows, note_header, table_under

PIECE_BYTES = 1 << 18
STDIN = Path("-")


def _arriving_lines(reading: Reading) -> Iterator[list[str]]:
    """Whatever whole lines are there to read, waiting only when there are none."""
    with decoding(STDIN, reading) as codec:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), True)
        partial = ""
        while piece := sys.stdin.buffer.read1(PIECE_BYTES):  # type: ignore[union-attr]
            *lines, partial = (partial + decoder.decode(piece)).split("\n")
            if len(partial) > 64 * PIECE_BYTES:
                raise ValueError("Standard input has no line ends: it must be CSV text.")
            if lines:
                yield lines
        yield [partial + decoder.decode(b"", final=True)]


def stream_tables(reading: Reading, wanted: Sequence[str]) -> Iterator[FileTable]:
    """The first lines are held back until a row of data shows which of them was the header."""
    source, arrivals, head = source_name(STDIN), _arriving_lines(reading), []
    for lines in arrivals:
        head += lines
        separator = find_separator("\n".join(head))
        cells = split_text("\n".join(head), separator, source)
        header = find_header(cells, wanted)
        if header is not None and header.start < cells.grid.height:
            break
        if cells.grid.height > HEAD_ROWS:
            raise no_rows(source)
    else:
        raise no_rows(source)
    note_header(cells, header, reading)
    cells, next_line = cells[header.start :], len(head) + 1
    while True:
        own = first_table(cells, header, reading)
        if (table := table_under(header, own, source, reading)).frame.height:
            yield table
        if len(own.lines) < len(cells.lines) or not (lines := next(arrivals, [])):
            return
        cells = split_text("\n".join(lines), separator, source, next_line)
        next_line += len(lines)
