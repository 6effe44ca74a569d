"""The folder in which compiled programs are kept: private, checksummed and bounded in size.

It only ever saves time. Whatever cannot be read, trusted or written is passed over.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import sys
from pathlib import Path

from jaxhmm.backend.atomic import replacing

VARIABLE = "JAXHMM_CACHE"
MOST_BYTES = 2**29
SUFFIX = ".program"
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """The user's folder, made if need be; `None` if it is turned off or is not theirs alone."""
    setting = os.environ.get(VARIABLE, "")
    if setting.lower() in ("off", "0"):
        return None
    if setting and not os.path.isabs(os.path.expanduser(setting)):
        raise ValueError(f'{VARIABLE} is {setting!r}, but must be "off" or an absolute path.')
    try:
        path = Path(setting).expanduser() if setting else _user_caches() / "jaxhmm"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = path.stat()
    except (OSError, RuntimeError):  # the second, if there is no home folder
        return None
    if _others_can_write(found):
        _report_shared(path)
    return path if _is_private(found) else None


def _user_caches() -> Path:
    given = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA", "")
    return Path(given) if os.path.isabs(given) else Path.home() / ".cache"


@functools.cache
def _report_shared(path: Path) -> None:
    logging.getLogger("jaxhmm").warning(
        "Not using the cache %s: other users could put programs in it.", path
    )


# On Windows modes say nothing, and a profile is private.
def _others_can_write(found: os.stat_result) -> bool:
    return sys.platform != "win32" and bool(found.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _is_private(found: os.stat_result) -> bool:
    return sys.platform == "win32" or (found.st_uid == os.getuid() and not _others_can_write(found))


def _checksum(name: str, contents: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(contents)
    return digest.digest()


def read(folder: Path, name: str) -> bytes | None:
    """What this user wrote under `name`, if it is still there and whole."""
    path = folder / (name + SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the entries that were used longest ago are the first to go
    return contents if checksum == _checksum(name, contents) else None


def write(folder: Path, name: str, contents: bytes) -> None:
    """Keep `contents` under `name`, and make room for it."""
    path = folder / (name + SUFFIX)
    with contextlib.suppress(OSError, ValueError):
        path.unlink(missing_ok=True)  # or its mode would be kept, or a link followed
        with replacing(path) as draft:
            draft.touch(0o600)
            draft.write_bytes(_checksum(name, contents) + contents)
        _trim(folder)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.glob("*" + SUFFIX):
        with contextlib.suppress(OSError):  # another process may be trimming too
            found = path.stat()
            entries.append((found.st_mtime_ns, found.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
