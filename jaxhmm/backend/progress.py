"""A progress bar on standard error, shown once a task has kept a terminal waiting."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

PATIENCE_SECONDS = 1.5
_BAR: ContextVar[Any] = ContextVar("bar", default=None)


@contextmanager
def progress(task: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the amount done so far. An inner task joins the same bar."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    with _bar() if _BAR.get() is None else nullcontext(_BAR.get()) as bar:
        line = bar.add_task(task, total=total)
        try:
            yield lambda done: bar.update(line, completed=done)
        finally:
            bar.remove_task(line)


@contextmanager
def _bar() -> Iterator[Any]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    timer = threading.Timer(PATIENCE_SECONDS, bar.start)
    timer.start()
    token = _BAR.set(bar)
    try:
        yield bar
    finally:
        _BAR.reset(token)
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
