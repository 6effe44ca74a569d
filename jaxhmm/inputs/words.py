"""Channels of words, read as codes 0, 1, ... Each channel has its own alphabet."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxhmm.inputs.messages import InputError, Place

Alphabets = tuple[tuple[str, ...] | None, ...]
"""For each channel its words, in the order of their codes, or `None` if it holds numbers."""

Locate = Callable[[int, int, int], Place]
"""The place of a cell, from the number of its table, its flat row and its channel."""

# So many different words, most of them used once, are identifiers and not categories.
FEWEST_IDENTIFIERS = 20
_DATE = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}|\d{4}[-/ ]?[QM]?\d\d?$|\d\d?:\d\d")


def encode(
    tables: Sequence[np.ndarray],
    known: Alphabets | None,
    declared: Mapping[int, tuple[str, ...]] | None,
    locate: Locate,
) -> tuple[list[np.ndarray], Alphabets | None]:
    """Turn tables of words and numbers, (..., channels), into floats, with NaN for a blank.

    A channel with no `known` alphabet learns one, unless `declared` is `None`. It is sorted, but
    for a categorical column that `declared` gives an order.
    """
    width = tables[0].shape[-1]
    alphabets = list(known if known and len(known) == width else [None] * width)
    coded = [np.empty(table.shape) for table in tables]
    for channel, alphabet in enumerate(alphabets):
        column = _Column([table[..., channel].ravel() for table in tables], channel, locate)
        if alphabet is None and (numbers := column.as_numbers()) is None:
            alphabets[channel] = alphabet = column.learn(declared)
        if alphabet is not None:
            numbers = column.as_codes(alphabet)
        for target, values in zip(coded, numbers or (), strict=True):
            target[..., channel] = values.reshape(target.shape[:-1])
    return coded, tuple(alphabets) if any(alphabets) else known


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in ("", "nan")
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _as_number(cell: object) -> float | None:
    try:
        return np.nan if _is_blank(cell) else float(cell)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return None


class _Column:
    """One channel of every table."""

    def __init__(self, parts: list[np.ndarray], channel: int, locate: Locate) -> None:
        self.parts, self.channel, self.locate = parts, channel, locate

    def cells(self) -> set:
        try:
            return {cell for part in self.parts for cell in part.tolist()}
        except TypeError:  # a cell is a list
            raise self.refusal(lambda cell: cell.__hash__ is None, ", not one value.") from None

    def refusal(self, is_wrong: Callable[[object], bool], reason: str) -> InputError:
        """An error about the first cell that is wrong."""
        table, row, cell = next(
            (table, row, cell)
            for table, part in enumerate(self.parts)
            for row, cell in enumerate(part.tolist())
            if is_wrong(cell)
        )
        return InputError(self.locate(table, row, self.channel), f" is {cell!r}{reason}")

    def mapped(self, values: Mapping[object, float | None]) -> list[np.ndarray]:
        # A NaN is not equal to itself, so it may not be found.
        return [np.array([values.get(c, np.nan) for c in p.tolist()], float) for p in self.parts]

    def as_numbers(self) -> list[np.ndarray] | None:
        try:
            return [part.astype(float) for part in self.parts]
        except (ValueError, TypeError):
            numbers = {cell: _as_number(cell) for cell in self.cells()}
            return None if None in numbers.values() else self.mapped(numbers)

    def learn(self, declared: Mapping[int, tuple[str, ...]] | None) -> tuple[str, ...]:
        def is_word(cell: object) -> bool:
            return _as_number(cell) is None

        if declared is None:
            raise self.refusal(is_word, ", but this model takes a regular array of numbers.")
        cells = [cell for cell in self.cells() if not _is_blank(cell)]
        texts = [cell for cell in cells if isinstance(cell, str)]
        words = {text.strip() for text in texts}
        unless = ", or give the column a categorical type if it does hold categories."
        if self.channel not in declared:
            if all(map(is_word, cells)) and len(texts) < len(cells):
                reason = ", which is neither a number nor a word; drop its column."
                raise self.refusal(lambda c: is_word(c) and not isinstance(c, str), reason)
            if not all(map(is_word, cells)):
                reason = ", but other rows hold numbers; use NaN for a missing value"
                raise self.refusal(is_word, reason + unless)
            if all(map(_DATE.match, words)):
                raise self.refusal(is_word, ", which is a time; make it the index" + unless)
            if len(words) > max(FEWEST_IDENTIFIERS, sum(map(len, self.parts)) // 2):
                reason = f", one of {len(words):,} words that seldom recur; drop them"
                raise self.refusal(is_word, reason + unless)
        ordered = [word for word in map(str.strip, declared.get(self.channel, ())) if word in words]
        if len(texts) < len(cells):
            raise self.refusal(is_word, ", but other rows hold numbers; use one or the other.")
        return (*dict.fromkeys(ordered), *sorted(words.difference(ordered)))

    def as_codes(self, alphabet: tuple[str, ...]) -> list[np.ndarray]:
        """Words become their codes; a number is a code already."""
        if all(part.dtype.kind == "f" for part in self.parts):
            return self.parts
        numbered = {word: float(code) for code, word in enumerate(alphabet)}

        def code(cell: object) -> float | None:
            is_text = isinstance(cell, str) and not _is_blank(cell)
            return numbered.get(str(cell).strip()) if is_text else _as_number(cell)

        codes = {cell: code(cell) for cell in self.cells()}
        if None in codes.values():
            listed = ", ".join(map(repr, alphabet[:12])) + ", ..." * (len(alphabet) > 12)
            reason = f", which is none of the words that the model knows there ({listed})."
            raise self.refusal(lambda cell: code(cell) is None, reason)
        return self.mapped(codes)
