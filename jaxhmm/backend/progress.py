"""A progress bar on standard error, shown once a task has kept a terminal or a notebook waiting."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

PATIENCE_SECONDS = 1.5


class _Display:
    """The tasks under way. Most end before it is shown, so until then it imports nothing."""

    def __init__(self) -> None:
        self.tasks: list[dict[str, Any]] = []
        self.live: Any = None
        self.timer = threading.Timer(PATIENCE_SECONDS, self._show)

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # A notebook's output takes a terminal's codes; rich's own way there needs ipywidgets.
        console = Console(stderr=True, force_terminal=True, force_jupyter=False)
        self.began = console.get_time() - PATIENCE_SECONDS
        self.live = Live(
            console=console,
            get_renderable=lambda: self._line(console.get_time() - self.began),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=not _in_notebook(),
        )
        self.live.start(refresh=True)

    def _line(self, seconds: float) -> Any:
        """One line, which is all that a notebook can redraw."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        tasks, line = self.tasks[:], Table.grid(padding=(0, 1))
        task = next((task for task in tasks if task["total"]), tasks[0])
        share = f"{task['done'] / task['total']:.0%}" if task["total"] else ""
        bar = ProgressBar(task["total"], task["done"], width=40)
        line.add_row(Text(task["name"]), bar, share, f"{seconds:.0f} s")
        return line


_DISPLAY: ContextVar[_Display | None] = ContextVar("display", default=None)


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


@contextmanager
def progress(task: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the amount done so far. An inner task joins the same bar."""
    if sys.stderr is None or not (sys.stderr.isatty() or _in_notebook()):
        yield lambda done: None
        return
    outer, own = _DISPLAY.get(), {"name": task, "total": total, "done": 0}
    with _display(own) if outer is None else nullcontext(outer) as display:
        display.tasks.append(own)
        try:
            yield lambda done: own.update(done=done)
        finally:
            display.tasks.pop()


@contextmanager
def _display(first: dict[str, Any]) -> Iterator[_Display]:
    display = _Display()
    token = _DISPLAY.set(display)
    display.tasks.append(first)
    display.timer.start()
    try:
        yield display
    finally:
        _DISPLAY.reset(token)
        display.timer.cancel()
        display.timer.join()
        if display.live is not None:
            display.live.stop()
