"""A pause of Python's cycle collector. This module imports nothing heavy, so it can go first."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For importing and tracing, which make many objects and little garbage.

    The collector would walk them all again and again, which adds about a fifth to the time.
    """
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def age_all() -> None:
    """Count every object as old. After an import that spares a walk over all that it has made."""
    if not gc.get_freeze_count():  # what a user has frozen must stay so
        gc.freeze()
        gc.unfreeze()
