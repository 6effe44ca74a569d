"""Write tables, whole or not at all, and never over an input."""

import gzip
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import polars as pl

from jaxhmm.backend.atomic import replacing

# What a spreadsheet would run as a formula. A signed number is not one.
_FORMULA = r"^([=@\t\r]|[-+].*[^\d.])"


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    taken = [path for path in inputs if path is not None and str(path) != "-"]
    for path in outputs:
        if path is None or str(path) == "-":
            continue
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name a file to write.")
        if not path.parent.is_dir():
            raise ValueError(f"There is no folder {path.parent} to write {path.name} in.")
        if any(_same_file(path, other) for other in taken):
            raise ValueError(f"{path} is already in use in this command: write to another file.")
        taken.append(path)


def _same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def is_parquet(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".parquet", ".pq")


def check_table_format(path: Path | None) -> None:
    if path is not None and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".png"):
        raise ValueError(
            f"Tables are written as .csv, .tsv, .csv.gz or .parquet, not {path.suffix}."
        )


def write_table(frame: pl.DataFrame, path: Path | None) -> None:
    """Write to `path` in the format that its name says, or as CSV to standard output."""
    if path is not None and is_parquet(path):
        with replacing(path) as draft:
            frame.write_parquet(draft)
        return
    with csv_writer(path) as write:
        write(frame)


@contextmanager
def csv_writer(path: Path | None) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends rows. A file appears only when the block ends well."""
    with ExitStack() as stack:
        file: IO[bytes] | gzip.GzipFile = sys.stdout.buffer
        suffixes = []
        if path is not None and str(path) != "-":
            suffixes = [suffix.lower() for suffix in path.suffixes]
            file = stack.enter_context(Path(stack.enter_context(replacing(path))).open("wb"))
        if suffixes[-1:] == [".gz"]:
            file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=file))
        started = False

        def write(frame: pl.DataFrame) -> None:
            nonlocal started
            frame = _as_text(frame)
            zoned = any(getattr(dtype, "time_zone", None) for dtype in frame.dtypes)
            # Through Python's file, in pieces, so that a closed pipe raises BrokenPipeError.
            for start in range(0, max(frame.height, 1), 250_000):
                text = frame.slice(start, 250_000).write_csv(
                    include_header=not started,
                    separator="\t" if ".tsv" in suffixes else ",",
                    datetime_format="%Y-%m-%d %H:%M:%S%.f" + "%:z" * zoned,
                    time_format="%H:%M:%S%.f",
                )
                file.write(text.encode())
                started = True
            file.flush()

        yield write


def _as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before a user's text wherever a spreadsheet would run it."""

    def guarded(text: pl.Series) -> pl.Series:
        return text.str.replace(_FORMULA, "'${1}") if text.dtype == pl.String else text

    names = guarded(pl.Series(frame.columns))
    return pl.DataFrame(
        [guarded(column).alias(name) for column, name in zip(frame, names, strict=True)]
    )
