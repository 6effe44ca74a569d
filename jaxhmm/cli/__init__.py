"""The `jaxhmm` command. It owns its process: float64, a compilation cache, and the exit status."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxhmm.cli.messages import in_command_terms, say
from jaxhmm.cli.process.cache import keep_programs
from jaxhmm.cli.process.interrupts import INTERRUPTED, stop_on_signals

BAD_INPUT = 2


def main() -> NoReturn:
    """Set the process up, and run the command in `sys.argv`."""
    # JAX reads these when it is imported, which `--help` and most refusals never do.
    os.environ["JAX_ENABLE_X64"] = "1"
    keep_programs()
    # Importing and tracing make many objects and little garbage.
    gc.set_threshold(1_000_000, 20, 20)
    stop_on_signals()
    warnings.showwarning = lambda message, *_, **__: say(in_command_terms(str(message)))
    # Python's own exit would unload JAX, and wait for any computation that was interrupted.
    os._exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status. Bad input gets a sentence, not a traceback."""
    try:
        from jaxhmm.cli.app import invoke

        invoke(arguments or ["--help"])
        sys.stdout.flush()  # here, so that a full disk is reported
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return 0
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("JAXHMM_TRACEBACK"):
            raise
        say(f"Error: {_sentence(error)}")
        return BAD_INPUT
    return 0


def _sentence(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"There is no file {error.filename}."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return "There is not enough memory; use fewer rows, columns or regimes."
    return in_command_terms(str(error))
