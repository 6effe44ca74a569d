"""Files that appear whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix; if the block succeeds, it replaces `path`."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise ValueError(f"Cannot write {os.fspath(path)!r}: it is a folder.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        yield Path(path)  # a device or a pipe is written to, never replaced
        return
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name[-100:]}")
    try:
        yield draft
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
