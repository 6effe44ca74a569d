"""A child made by `fork` has none of the threads of its parent's JAX, and would wait for them."""

import os
from types import SimpleNamespace

from jaxhmm.backend import xla

_THREADS = SimpleNamespace(started=False, lost=False)


def refuse_child() -> None:
    """Raise in a child whose parent had started JAX."""
    if _THREADS.lost:
        raise RuntimeError(
            "This process was forked after JAX had started, so it would hang. Start workers with "
            '`multiprocessing.get_context("spawn")`, or pass all the series to one call.'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(  # JAX is asked beforehand: in the child its lock may be held for ever
        before=lambda: setattr(_THREADS, "started", xla.has_started()),
        after_in_child=lambda: setattr(_THREADS, "lost", _THREADS.started),
    )
