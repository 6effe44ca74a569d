"""How hard XLA optimises. It must be chosen before JAX starts."""

import os
import sys
from pathlib import Path


def compile_quickly(level: int = 0) -> None:
    """Halve the wait for compilation. At level 0 the code runs up to ten times slower.

    That suits a small job, which is over before faster code would repay its compilation. The
    user's own flags are left alone.
    """
    from importlib.metadata import version

    if "jax" in sys.modules or "XLA_FLAGS" in os.environ:
        return
    flags = [f"--xla_backend_optimization_level={level}"]
    if version("jaxlib").startswith("0.10."):  # later ones stop at a flag that they have dropped
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    os.environ["XLA_FLAGS"] = " ".join(flags)


def compile_for_one_pass(model: Path) -> None:
    """Level 1 runs the exact and particle engines at full speed, but the kernel engine at half."""
    with model.open("rb") as file:  # which begins with its model's kind; loading it starts JAX
        if b"KernelHMM" not in file.read(1024):
            compile_quickly(level=1)
