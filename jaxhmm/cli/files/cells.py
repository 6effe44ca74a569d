"""Split text or a worksheet into a grid of strings, with no idea yet of headers or types."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from jaxhmm.cli.files.reading import STDIN, Reading
from jaxhmm.cli.messages import listed

HEAD_ROWS = 200
_QUOTE = "\x1e"  # stands for the quotes that enclose a cell; any other quote is text


@dataclass(frozen=True)
class Cells:
    """A file's non-blank rows. Cells are stripped, and a blank cell is null."""

    grid: pl.DataFrame
    lines: np.ndarray  # each row's line in the file, from 1
    widths: np.ndarray  # how many cells each row was written with
    separator: str = ","

    def __getitem__(self, rows: slice | np.ndarray) -> "Cells":
        return replace(self, grid=self.grid[rows], lines=self.lines[rows], widths=self.widths[rows])


@contextmanager
def decoding(reading: Reading) -> Iterator[str]:
    """Yield the codec for a text file, and turn a failure to decode into a sentence."""
    try:
        codec = codecs.lookup(reading.encoding or "utf-8").name
    except LookupError:
        raise ValueError(f"--encoding {reading.encoding} is unknown: try cp1252.") from None
    try:
        yield "utf-8-sig" if codec == "utf-8" else codec
    except UnicodeError:
        raise ValueError(
            f"{reading.source} is not {codec} text: save it as CSV UTF-8, or name its "
            "encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{reading.path} is not a whole gzip file: fetch it again.") from None


def read_text(reading: Reading) -> str:
    """A text file, gzipped or not, or standard input."""
    with decoding(reading) as codec:
        raw = sys.stdin.buffer.read() if reading.path == STDIN else reading.path.read_bytes()
        raw = gzip.decompress(raw) if reading.path.suffix.lower() == ".gz" else raw
        return io.TextIOWrapper(io.BytesIO(raw), encoding=codec).read()


def _find_separator(text: str) -> str:
    """The separator that splits the most of the first lines into one same number of cells."""
    lines = text[: 1 << 22].split("\n", 2 * HEAD_ROWS)[: 2 * HEAD_ROWS]
    # Outside quotes only: a quoted remark may hold anything.
    head = [re.sub(r'"[^"]*"', "q", line) for line in lines if line.strip() and line[0] != "#"]

    def agreement(separator: str) -> int:
        counts = Counter(line.count(separator) for line in head if separator in line)
        return max(counts.values(), default=0)

    # Commas come last and must win clearly, because they are also decimal marks.
    best = max("\t;|", key=agreement)
    if agreement(best) > agreement(",") / 2:
        return best
    if agreement(","):
        words = [line for line in head if not re.fullmatch(r"\s*[-+]?[\d.]+(,\d+)?\s*", line)]
        return ";" if words and not any("," in line for line in words) else ","  # one column
    counts = {len(line.split()) for line in head}
    return " " if len(counts) == 1 and min(counts) > 1 and ":" not in head[0] else ","


def split_text(text: str, reading: Reading, separator: str | None = None, first: int = 1) -> Cells:
    """polars splits the text, once it is rid of padding and knows `"5"` from `5" of rain`."""
    separator = separator or _find_separator(text)
    text, pad, edge = text.replace(_QUOTE, " "), " *", rf"[^{separator}\n]"
    if separator == " ":
        text, pad = re.sub(r"(?m)^ +| +$| (?= )", "", text), ""
    quoted = rf'(?<!{edge}){pad}"([^"]*+(?:""[^"]*+)*+)"{pad}(?!{edge})'
    parts = re.split(quoted, text) if '"' in text else [text]
    records = pl.Series(["".join(parts[::2])]).str.split("\n")[0]
    widths = records.str.count_matches(separator, literal=True).to_numpy().astype(int) + 1
    names = separator.join(f"c{column}" for column in range(widths.max()))
    raw = f"{names}\n{_QUOTE.join(parts)}\n".encode()
    grid = pl.read_csv(raw, separator=separator, quote_char=_QUOTE, infer_schema=False)
    lines = np.arange(grid.height) + first
    if '"' in text:
        breaks = grid.select(pl.sum_horizontal(pl.all().str.count_matches("\n"))).to_series()
        lines[1:] += breaks.cum_sum().to_numpy()[:-1]
        unclosed = grid.select(pl.any_horizontal(pl.all().str.contains('^ *"[^"]*$'))).to_series()
        for row in unclosed.arg_true().head(1):
            raise ValueError(
                f"{reading.source}, line {lines[row]}: a quote is not closed where its cell ends; "
                'write a quote inside a quoted cell as "".'
            )
        grid = grid.select(pl.all().str.replace_all('""', '"', literal=True))
        # A lone "" is how one column spells a missing value; it is no blank line.
        lone = pl.when(pl.Series(widths == 1) & (pl.col("c0") == ""))
        grid = grid.with_columns(c0=lone.then(pl.lit("NA")).otherwise("c0"))
    return _without_blanks(grid, lines, widths, separator)


def read_sheet(reading: Reading) -> Cells:
    """The cells of the sheet that `--sheet` names, or else of the longest visible one."""
    import fastexcel

    path = reading.path
    try:
        book = fastexcel.read_excel(path.read_bytes())
        if reading.sheet not in (None, *(names := book.sheet_names)):
            raise ValueError(f"{path} has no sheet {reading.sheet!r}; it has {listed(names)}.")
        load = partial(book.load_sheet, header_row=None, skip_rows=0)
        sheets = [load(name, dtypes="string") for name in names if reading.sheet in (None, name)]
        sheet = max(sheets, key=lambda sheet: (sheet.visible == "visible", sheet.height))
        values = load(sheet.name, dtypes="float")
    except fastexcel.FastExcelError:
        raise ValueError(f"{path} is not a readable workbook: save it again as .xlsx.") from None
    if len(sheets) > 1:
        reading.note(f"Reading the sheet {sheet.name!r}, the longest; --sheet picks another.")
    pairs = zip(pl.DataFrame(sheet), pl.DataFrame(values), strict=True)
    grid = pl.DataFrame([_spell_exactly(text, value) for text, value in pairs])
    return _without_blanks(grid, np.arange(grid.height) + 1, np.full(grid.height, grid.width), ",")


def _spell_exactly(text: pl.Series, value: pl.Series) -> pl.Series:
    """fastexcel's text rounds to nine decimals, and dates a time of day 31 December 1899."""
    exact = value.cast(pl.String).str.replace(r"\.0$", "")
    rounded = text.cast(pl.Float64, strict=False) != value
    text = exact.zip_with(rounded.fill_null(False), text).alias(text.name)
    return text.str.replace(r"^1899-12-3[01] ", "")


def _without_blanks(grid: pl.DataFrame, lines: np.ndarray, widths: np.ndarray, mark: str) -> Cells:
    grid = grid.select(pl.all().str.strip_chars().str.strip_chars("\0\ufeff").replace("", None))
    filled = grid.select(pl.any_horizontal(False, pl.all().is_not_null())).to_series().to_numpy()
    return Cells(grid, lines, widths, mark)[slice(None) if filled.all() else np.flatnonzero(filled)]
