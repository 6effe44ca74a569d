"""The `jaxhmm` command. It owns its process: float64, the streams' encoding and the exit status."""

import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxhmm.cli.interrupts import INTERRUPTED, stop_on_signals
from jaxhmm.cli.messages import in_command_terms, say

BAD_INPUT = 2


def main() -> NoReturn:
    """Set the process up, and run the command in `sys.argv`."""
    # JAX reads this when it is imported, which `--help` and most refusals never do.
    os.environ["JAX_ENABLE_X64"] = "1"
    os.environ["JAXHMM_ONE_PASS"] = "1"  # so that the library favours quick compilation
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Importing and tracing make many objects and little garbage.
    gc.set_threshold(1_000_000, 20, 20)
    stop_on_signals()
    warnings.showwarning = lambda warning, *_, **__: say(in_command_terms(warning))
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
    except Exception as error:
        if _is_closed_pipe(error):
            return 0
        if (sentence := _sentence(error)) is None or os.environ.get("JAXHMM_TRACEBACK"):
            raise
        say(f"Error: {sentence}")
        return BAD_INPUT
    return 0


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to a closed pipe an invalid argument, and names no file."""
    invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (invalid and sys.platform == "win32")


def _sentence(error: Exception) -> str | None:
    """None for an error that no input should cause."""
    if isinstance(error, MemoryError) or _exhausts_xla(error):
        return "There is not enough memory; use fewer rows, columns or regimes."
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"There is no file {error.filename}."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return in_command_terms(error) if isinstance(error, ValueError | OSError) else None


def _exhausts_xla(error: Exception) -> bool:
    """XLA's status is in its text alone once the failure has passed through a later operation."""
    jax = sys.modules.get("jax")
    from_xla = jax is not None and isinstance(error, jax.errors.JaxRuntimeError)
    return from_xla and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
