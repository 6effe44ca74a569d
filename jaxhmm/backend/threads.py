"""A batch on every core of a CPU.

XLA runs a compiled loop on one core, and one thread's calls one after another. Calls from several
threads run side by side.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import is_tracing
from jaxhmm.backend.platform import is_accelerator

Result = TypeVar("Result")

CORES = xla.CORES
NAME = "jaxhmm-worker"


def spread(function: Callable[..., Any], operands: tuple, most: int) -> Any:
    """`function(*operands)`, which maps over their first axis, in at most `most` pieces at once."""
    pieces = min(most, CORES)
    if pieces < 2 or is_tracing() or jax.device_count() > 1 or is_accelerator():
        return function(*operands)
    operands = jax.tree.map(np.asarray, operands)
    count = len(jax.tree.leaves(operands)[0])
    # All pieces have one size, so that one program serves them: the last overlaps the one before.
    size = -(-count // pieces)
    starts = [*range(0, count - size, size), count - size]

    def run(start: int) -> Any:
        return function(*jax.tree.map(lambda array: array[start : start + size], operands))

    first = run(0)  # returns once it is compiled and under way
    others = [beside(functools.partial(run, start)) for start in starts[1:]]
    return _joined(len(starts) * size - count, [first, *(result() for result in others)])


def beside(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start `work` in another thread, under this one's settings. The result is a wait for it.

    Where a setting cannot be passed on, the wait does the work itself.
    """
    if threading.current_thread().name.startswith(NAME):  # it might wait for its own thread
        return work
    settings, expected = dict(jax.config.values), xla.call_settings()

    def run() -> list[Result]:
        with contextlib.ExitStack() as scopes:
            for name, value in jax.config.values.items():
                if settings.get(name, value) != value:
                    if (scope := getattr(jax, name.removeprefix("jax_"), None)) is None:
                        return []
                    scopes.enter_context(scope(settings[name]))
            return [work()] if xla.call_settings() == expected else []

    future = _threads().submit(contextvars.copy_context().run, run)
    return lambda: (future.result() or [work()])[0]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORES - 1, 1), NAME)


@traces.kept(1)
def _joined(overlap: int, results: list[Any]) -> Any:
    return jax.tree.map(
        lambda *parts: jnp.concatenate([*parts[:-1], parts[-1][overlap:]]), *results
    )
