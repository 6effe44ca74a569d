"""Where commands keep their programs. It must be chosen before JAX starts."""

import contextlib
import os
import stat
import sys
from pathlib import Path

from jaxhmm.backend import traces
from jaxhmm.cli.messages import say


def keep_programs() -> None:
    """Keep traced and compiled programs in the user's cache folder, if it is theirs alone."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxhmm")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            say(f"Not using the cache {folder}: other users could put programs in it.")
        elif os.access(folder, os.W_OK):
            os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
            traces.folder = folder


def _is_private(folder: Path) -> bool:
    if sys.platform == "win32":  # where modes say nothing, and a profile is private
        return True
    found = folder.stat()
    return found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
