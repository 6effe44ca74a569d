"""Hints to XLA's CPU compiler. They are experimental, so they live here and nowhere else."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxhmm.backend.numerics import is_tracing

# On a JAX that they were not tested with, the hints are left out: that costs only time.
TESTED = jax.__version_info__ < (0, 13)

# XLA splits an operation across threads from about 18,000 flops, and cannot compile one that it
# has split inside a kernel (see its parallel_task_assignment.cc). This leaves a margin of two.
KERNEL_FLOPS = 9000


Effort = tuple[tuple[str, Any], ...]
"""Compiler options for one program. They leave the process's own settings alone."""

WIDE: Effort = (("xla_cpu_prefer_vector_width", 512),)
# For many small operations, where handing half of each to another thread costs more than it saves.
UNSPLIT: Effort = (*WIDE, ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"))
# JAX 0.10 still has the older emitters, which compile in half the time but vectorise less.
_OLD_EMITTERS = (("xla_cpu_use_fusion_emitters", False),) * (jax.__version_info__ < (0, 11))
QUICK: Effort = (*_OLD_EMITTERS, ("xla_backend_optimization_level", 1))
QUICKEST: Effort = (*_OLD_EMITTERS, ("xla_backend_optimization_level", 0))


def jit(function: Callable, n_static: int, effort: Callable[..., Effort]) -> Callable:
    """`jax.jit` with the first `n_static` arguments static, and options `effort(*arguments)`."""

    @functools.cache
    def compiled(options: Effort) -> Callable:
        applies = options and TESTED and jax.default_backend() == "cpu"
        flags = os.environ.get("XLA_FLAGS", "")
        chosen = {name: value for name, value in options if applies and name not in flags}
        return jax.jit(function, static_argnums=range(n_static), compiler_options=chosen)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        # Only an outermost `jit` may have options.
        return compiled(() if is_tracing() else effort(*arguments))(*arguments)

    return call


def one_kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop as one kernel, in place of a dispatch for each operation of each step.

    Its steps must be elementwise (no matrix product, no reduction) and within `KERNEL_FLOPS`.
    """
    return _marked(loop, xla_cpu_small_call="true", inlineable="false")


def apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute a value once: XLA would fuse it into each consumer and repeat it for every regime."""
    return _marked(function, inlineable="false")


def laid_out(array: Any) -> Any:
    """`array` stored in the order of its axes, or XLA would repeat a transpose in each use."""
    return apart(lambda array: array.ravel())(array).reshape(array.shape) if array.size else array


def _marked(function: Callable[..., Any], **hints: str) -> Callable[..., Any]:
    if not TESTED:
        return function
    return lambda *arguments: set_xla_metadata(jax.jit(function)(*arguments), **hints)
