"""Turn a column of labels into regime numbers."""

import unicodedata

import numpy as np
import polars as pl

from jaxhmm.cli.files.names import natural_order
from jaxhmm.cli.files.table import FileTable
from jaxhmm.cli.messages import listed

MOST_CLASSES = 200
# "None" is absent from this list on purpose: it is a label in none, weak, severe.
_UNKNOWN = ["", "-1", ".", "?", "-", "***", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>"]


def known_words(table: FileTable, name: str) -> pl.Series:
    """A column's labels, with null for unknown."""
    words = table.words(name)
    words = words.set(words.is_in(_UNKNOWN).fill_null(False), None)
    refuse_slips(table, name, words)
    return words


def refuse_slips(table: FileTable, name: str, words: pl.Series) -> None:
    """A rare "Sleep." among many "sleep" would quietly become a class, or a sequence."""
    usual: dict[str, tuple[str, int]] = {}
    for word, count in words.drop_nulls().alias("word").value_counts(sort=True).rows():
        common, most = usual.setdefault(
            unicodedata.normalize("NFKC", word).casefold().rstrip("."), (word, count)
        )
        if 4 * count <= most:
            table.refuse(name, words == word, f"is elsewhere spelled {common!r}; use one spelling")


def find_classes(table: FileTable, name: str, n_regimes: int | None) -> tuple[str, ...]:
    """The labels in order, or () if they are regime numbers already."""
    words = known_words(table, name).drop_nulls().unique()
    if words.is_empty():
        raise ValueError(
            f"Column {name!r} of {table.reading.source} has no labels: label some rows."
        )
    if len(words) > MOST_CLASSES:
        raise ValueError(
            f"Column {name!r} has {len(words):,} different values, and labels or symbols may have "
            f"{MOST_CLASSES}: is it the right column?"
        )
    values = words.cast(pl.Float64, strict=False)
    if values.has_nulls():
        return tuple(sorted(words, key=lambda word: (natural_order(word), word)))
    if set(words) <= {str(regime) for regime in range(n_regimes or len(words))}:
        return ()
    return tuple(words.gather(values.arg_sort()))


def encode(table: FileTable, name: str, classes: tuple[str, ...]) -> np.ndarray:
    """Regime numbers, with -1 for unknown."""
    words = known_words(table, name)
    names = classes or [str(regime) for regime in range(MOST_CLASSES)]
    codes = words.replace_strict(
        list(names), list(range(len(names))), default=None, return_dtype=pl.Int32
    )
    expected = f"one of {listed(classes)}" if classes else "a regime's number"
    unknown = codes.is_null() & words.is_not_null()
    table.refuse(name, unknown, f"is not {expected}; correct it, or leave it empty")
    return codes.fill_null(-1).to_numpy()
