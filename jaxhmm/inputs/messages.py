"""Errors and notices that keep the arguments and rows that they mention as data.

The command line words the same message with its own options, dates and line numbers, so it never
has to read the library's text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self


class Option(NamedTuple):
    """An argument of a call, with a value if the message advises one, or `...` for any."""

    name: str
    value: Any = None

    def __str__(self) -> str:
        value = "" if self.value is None else "=" if self.value is ... else f"={self.value!r}"
        return f"`{self.name}{value}`"


class Place(NamedTuple):
    """Somewhere in the input. What is `None` is unknown, or goes without saying."""

    argument: str | None = None
    series: int | None = None
    row: int | None = None
    column: str | int | None = None
    time: str | None = None  # the row's entry in a pandas index

    def __str__(self) -> str:
        column = "column {!r}" if isinstance(self.column, str) else "channel {}"
        within = [
            f"row {self.row}" + f" ({self.time})" * bool(self.time) if self.row is not None else "",
            "" if self.column is None else column.format(self.column),
        ]
        words = [", ".join(filter(None, within)), self.argument and f"`{self.argument}`"]
        text = " of ".join(filter(None, words))
        if self.series is None:
            return text
        link = " in " if self.argument else " of " if text else ""
        return f"{text}{link}series {self.series}"


Part = str | Option | Place


class Message(str):
    """Text in the library's words, which also keeps the `parts` that it was joined from."""

    parts: tuple[Part, ...]

    def __new__(cls, *parts: Part) -> Self:
        flat = tuple(each for part in parts for each in getattr(part, "parts", (part,)))
        message = super().__new__(cls, _joined(flat, str, str))
        message.parts = flat
        return message

    def __reduce__(self) -> tuple:
        return type(self), self.parts

    def worded(
        self, option: Callable[[Option], str] = str, place: Callable[[Place], str] = str
    ) -> str:
        """The text, with each option and each place in the caller's words."""
        return _joined(self.parts, option, place)


class Notice(Message):
    """What to know before trusting a fit. Programs tell notices apart by their `kind`."""

    kind: str

    def __new__(cls, kind: str, *parts: Part) -> Self:
        notice = super().__new__(cls, *parts)
        notice.kind = kind
        return notice

    def __reduce__(self) -> tuple:
        return type(self), (self.kind, *self.parts)


def _joined(parts: tuple[Part, ...], option: Callable, place: Callable) -> str:
    words = [
        option(part)
        if isinstance(part, Option)
        else place(part)
        if isinstance(part, Place)
        else part
        for part in parts
    ]
    if parts and not isinstance(parts[0], str):
        words[0] = words[0][:1].upper() + words[0][1:]
    return "".join(words)


class InputError(ValueError):
    """A refusal of bad input, which says where the cause lies.

    Args:
        *parts: The message, as text with `Option` and `Place` values between.

    Attributes:
        argument: The name of the argument at fault, or `None`.
        series: Its place in a list or batch, or `None`.
        row: The row, counted from 0, or `None`.
        column: The column's name or number, or `None`.
    """

    def __init__(self, *parts: Part) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)
        named = [part for part in self.message.parts if not isinstance(part, str)]
        places = [part for part in named if isinstance(part, Place)]
        first = places[0] if places else Place(named[0][0] if named else None)
        self.argument, self.series, self.row, self.column = first[:4]
