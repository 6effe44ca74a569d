"""Whether work is scheduled for a CPU or for an accelerator, and how much memory it may take.

`JAXHMM_SCHEDULE=accelerator` makes a CPU run what a GPU would, which is how that code is tested.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

VARIABLE = "JAXHMM_SCHEDULE"
# What a device that does not report its memory is taken to have.
UNREPORTED_BYTES = 2**32

Result = TypeVar("Result")


def _asked_for() -> bool | None:
    if (value := os.environ.get(VARIABLE, "")) not in ("", "accelerator"):
        raise ValueError(f'{VARIABLE} is {value!r}, but must be "accelerator" or unset.')
    return True if value else None


# Part of the key of JAX's caches, so a program traced for one schedule never serves the other.
_ACCELERATOR = jax.make_user_context(_asked_for())


def scheduled_for(accelerator: bool | None) -> contextlib.AbstractContextManager:
    """A scope, in this thread, with an accelerator's schedule, a CPU's, or the device's own."""
    return _ACCELERATOR(accelerator)


def as_accelerator(forced: bool = True) -> contextlib.AbstractContextManager:
    """A scope, in this thread, in which any device is scheduled as an accelerator."""
    return scheduled_for(forced or None)


def is_forced() -> bool:
    return bool(_ACCELERATOR.value)


def is_accelerator() -> bool:
    """Whether JAX's default device is a GPU or a TPU, or is to be scheduled as one."""
    chosen = _ACCELERATOR.value
    return jax.default_backend() != "cpu" if chosen is None else chosen


def device_memory() -> int:
    """The bytes that JAX may use on its default device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", UNREPORTED_BYTES)


def by_platform(
    *arrays: Any, cpu: Callable[..., Result], accelerator: Callable[..., Result]
) -> Result:
    """One of two equivalent functions of `arrays`, for the device that the program is compiled for.

    Unlike `is_accelerator`, this is also right for a program that is exported. It traces both.
    """
    if _ACCELERATOR.value is not None:
        return (accelerator if _ACCELERATOR.value else cpu)(*arrays)
    return jax.lax.platform_dependent(*arrays, cpu=cpu, default=accelerator)
