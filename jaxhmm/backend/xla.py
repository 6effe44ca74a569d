"""Hints and options for XLA's CPU compiler, and all else that uses an unstable part of JAX."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

# On a JAX that they were not tested with, hints are left out and no program is kept on disk: that
# costs only time.
TESTED = jax.__version_info__ < (0, 13)

# The settings that `jit` traces anew for, this thread's included. JAX has no public name for them.
# Without them every call goes through `jit`, and only the precision shapes what is kept beside it.
trace_settings: Callable[[], tuple] = (
    jax._src.config.trace_context if TESTED else lambda: (jax.enable_x64.value,)
)

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# XLA splits an operation across threads from about 18,000 flops, and cannot compile one that it
# has split inside a kernel (see its parallel_task_assignment.cc). This leaves a margin of two.
KERNEL_FLOPS = 9000


Effort = tuple[tuple[str, Any], ...]
"""Compiler options for one program. They leave the process's own settings alone."""

WIDE: Effort = (("xla_cpu_prefer_vector_width", 512),)
# For many small operations, where handing half of each to another thread costs more than it saves.
UNSPLIT: Effort = (*WIDE, ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"))
# JAX 0.10 cuts a program in more parts than there are cores to compile them.
_PARTS = (("xla_cpu_parallel_codegen_split_count", min(CORES, 32)),) * (
    jax.__version_info__ < (0, 11)
)
QUICK: Effort = (*_PARTS, ("xla_backend_optimization_level", 1))
QUICKEST: Effort = (*_PARTS, ("xla_backend_optimization_level", 0))
# For float64, whose sums keep their digits in one piece. A tree of them is three kernels.
PLAIN_SUMS: Effort = (("xla_disable_hlo_passes", "tree_reduction_rewriter"),)


# Up to this many values in a pass, a job is over before faster code would repay its compilation.
SMALL_WORK = 2**18
SMALL_WORK_ONCE = 2**26  # for a program that runs only once


def expects_one_pass() -> bool:
    """Whether this process calls a verb once and ends, as the command line says that it does."""
    return bool(os.environ.get("JAXHMM_ONE_PASS"))


def effort_for(work: int, split: bool, once: bool = False) -> Effort:
    """The options for passes over `work` values, whose operations may be worth a `split`."""
    if work <= (SMALL_WORK_ONCE if once else SMALL_WORK):
        return (*QUICK, *UNSPLIT)
    return WIDE if split else UNSPLIT


def compiler_options(effort: Effort) -> dict[str, Any]:
    """What applies of `effort`: nothing off a CPU, and nothing that the user's own flags set."""
    applies = effort and TESTED and jax.default_backend() == "cpu"
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in effort if applies and name not in flags}


def flags_in_force() -> bytes:
    """XLA's own options. It reads `XLA_FLAGS` once, so the environment may no longer show them."""
    options = jax._src.lib.xla_client.CompileOptions()
    options.executable_build_options.debug_options  # noqa: B018  # this fills them in
    return options.SerializeAsString()


def call_settings() -> tuple:
    """`trace_settings()`, then the settings that act each time a `jit` is called."""
    return (
        trace_settings(),
        jax.default_device.value,
        jax.debug_nans.value,
        jax.debug_infs.value,
        jax.config.jax_disable_jit,  # type: ignore[attr-defined]
    )


def has_started() -> bool:
    """Whether JAX has opened its devices, which starts its threads."""
    return TESTED and jax._src.xla_bridge.backends_are_initialized()


def vmapped_mesh_axes() -> frozenset[str]:
    """The explicit mesh axes that a caller's `vmap` runs over."""
    return jax._src.core.get_axis_env().explicit_mesh_axis_names if TESTED else frozenset()


def one_kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop as one kernel, in place of a dispatch for each operation of each step.

    Its steps must be elementwise (no matrix product, no reduction) and within `KERNEL_FLOPS`.
    """
    kernel = _marked(loop, xla_cpu_small_call="true", inlineable="false")
    # XLA would copy a constant into the kernel, and then abort at the argument that nothing reads.
    return lambda *arguments: kernel(*jax.lax.optimization_barrier(arguments))


def apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute a value once: XLA would fuse it into each consumer and repeat it for every regime."""
    return _marked(function, inlineable="false")


def settled(tree: Any) -> Any:
    """Values that many results depend on, or XLA would compile their whole history into each."""
    return apart(lambda tree: tree)(tree)


def laid_out(array: Any) -> Any:
    """`array` stored in the order of its axes, or XLA would repeat a transpose in each use."""
    return apart(lambda array: array.ravel())(array).reshape(array.shape) if array.size else array


def _marked(function: Callable[..., Any], **hints: str) -> Callable[..., Any]:
    if not TESTED:
        return function
    return lambda *arguments: set_xla_metadata(jax.jit(function)(*arguments), **hints)
