"""How the long loops of the kernel engine run under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax


def one_by_one(function: Callable[..., Any], hint: Callable[..., Any] | None = None) -> Any:
    """`function` of arrays, which a CPU runs for one series of a batch at a time.

    One series' work fills the cache already; a thousand at once would fill the memory. `hint`
    wraps that unbatched form. Derivatives use the plain form, since neither can be transposed.
    """
    plain = jax.jit(function)
    alone = jax.custom_batching.sequential_vmap(hint(plain) if hint else plain)

    @jax.custom_jvp
    def run(*arrays: Any) -> Any:
        return jax.lax.platform_dependent(*arrays, cpu=alone, default=plain)

    # The values come from `run`: under `vmap`, JAX needs them laid out as they are without `grad`.
    run.defjvp(lambda arrays, tangents: (run(*arrays), jax.jvp(plain, arrays, tangents)[1]))
    return run
