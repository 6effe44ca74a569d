"""A batch on every core of a CPU.

XLA runs a compiled loop on one core, and one thread's calls one after another. Calls from several
threads run side by side.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.numerics import float_dtype, is_tracing

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spread(function: Callable[..., Any], operands: tuple, most: int) -> Any:
    """`function(*operands)`, which maps over their first axis, in at most `most` pieces at once."""
    pieces = min(most, CORES)
    if pieces < 2 or is_tracing() or jax.device_count() > 1 or jax.default_backend() != "cpu":
        return function(*operands)
    operands, x64 = jax.tree.map(np.asarray, operands), float_dtype() == np.float64
    count = len(jax.tree.leaves(operands)[0])
    # All pieces have one size, so that one program serves them: the last overlaps the one before.
    size = -(-count // pieces)
    starts = [*range(0, count - size, size), count - size]

    def run(start: int) -> Any:
        with jax.enable_x64(x64):  # which each thread has for itself
            return function(*jax.tree.map(lambda array: array[start : start + size], operands))

    first = run(0)  # returns once it is compiled and under way
    return _joined(len(starts) * size - count, [first, *_threads().map(run, starts[1:])])


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES - 1, "jaxhmm")


@functools.partial(jax.jit, static_argnums=0)
def _joined(overlap: int, results: list[Any]) -> Any:
    return jax.tree.map(
        lambda *parts: jnp.concatenate([*parts[:-1], parts[-1][overlap:]]), *results
    )
