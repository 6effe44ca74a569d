"""Linux limits a process's memory maps. A program takes hundreds, and XLA crashes without."""

import contextlib
import functools
import gc
import weakref
from pathlib import Path
from typing import Protocol

SHARE = 2 / 3  # of the maps that were free, which may be used before programs are released
# Counting takes a millisecond, so it waits for as many programs of this size as there is room for.
LARGEST_PROGRAM = 4_000
_USUAL_LIMIT = 65_530


def count() -> int:
    """How many this process has; 0 where the system does not say."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


@functools.cache
def limit() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text("ascii"))
    return _USUAL_LIMIT


class Holder(Protocol):
    def cache_clear(self) -> None: ...


class Room:
    """Clears its `holders` when most of the maps that were free without their programs are gone."""

    def __init__(self) -> None:
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.others: int | None = None  # the maps that a release would leave
        self.unchecked = 0

    def make(self) -> None:
        """Make room for one more program."""
        if self.unchecked > 0:
            self.unchecked -= 1
            return
        now = count()
        self.others = now if self.others is None else min(self.others, now)
        if now - self.others > SHARE * (limit() - self.others):
            for holder in list(self.holders):
                holder.cache_clear()
            gc.collect()
            self.others = now = count()
        self.unchecked = int(SHARE * (limit() - now)) // LARGEST_PROGRAM


ROOM = Room()
