"""The user's options for reading a file, and what has been learned about their spelling."""

from dataclasses import dataclass, field

from jaxhmm.cli.messages import say


@dataclass
class Reading:
    """The options are orders; `habits` only settles what a file leaves open."""

    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    time_format: str | None = None
    habits: dict[str, str] = field(default_factory=dict)
    _noted: set[str] = field(default_factory=set)

    @property
    def numbered(self) -> bool:
        """Whether the user has said that the times are plain numbers."""
        return (self.time_format or self.habits.get("time_format")) == "number"

    def note(self, text: str) -> None:
        """Say something once, however many pieces of a stream give cause."""
        if text not in self._noted:
            self._noted.add(text)
            say(text)


class CellError(ValueError):
    """A problem with one cell. The table that holds it adds the file, line and column."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row
