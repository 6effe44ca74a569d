"""The user's options for reading a file, and what has been learned about its spelling."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from jaxhmm.cli.messages import say

STDIN = Path("-")
Refuse = Callable[[pl.Series, str], None]  # raises for a column's first row that is flagged


@dataclass
class Reading:
    """The options are orders; `habits` only settles what a file leaves open."""

    path: Path
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    time_format: str | None = None
    habits: dict[str, str] = field(default_factory=dict)
    _noted: set[str] = field(default_factory=set)

    @property
    def source(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def note(self, text: str) -> None:
        """Say something once, however many pieces of a stream give cause."""
        if text not in self._noted:
            self._noted.add(text)
            say(text)
