"""How the kernel sums run under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxhmm.backend import platform


def one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, which a CPU runs for one series of a batch at a time.

    One series' work fills the cache already; a thousand at once would fill the memory. Derivatives
    use the plain form, since the other cannot be transposed.
    """
    plain = jax.jit(function)
    alone = jax.custom_batching.sequential_vmap(plain)

    @jax.custom_jvp
    def run(*arrays: Any) -> Any:
        return platform.by_platform(*arrays, cpu=alone, accelerator=plain)

    # The values come from `run`: under `vmap`, JAX needs them laid out as they are without `grad`.
    run.defjvp(lambda arrays, tangents: (run(*arrays), jax.jvp(plain, arrays, tangents)[1]))
    return run
