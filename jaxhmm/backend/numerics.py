"""Small array helpers that every engine needs."""

import contextlib
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxhmm.backend.platform import by_platform

# A GPU's default precision keeps only 10 bits of each factor.
matmul = partial(jnp.matmul, precision="highest")
einsum = partial(jnp.einsum, precision="highest")

UNROLLED = 16

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def float_dtype() -> np.dtype:
    """The precision that JAX is set to."""
    return np.dtype(np.float64 if jax.config.jax_enable_x64 else np.float32)  # type: ignore[attr-defined]


def is_traced(tree: Any) -> bool:
    """Whether any leaf is under `jit`, `vmap` or `grad`, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether this call is inside a caller's `jit`, `vmap` or `grad`."""
    return get_opaque_trace_state() != _TOP_LEVEL


def is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def to_float_array(value: Any) -> Array:
    """`value` on the device in JAX's precision. What is concrete stays so, even under `jit`."""
    if is_traced(value):
        return jnp.asarray(value, float_dtype())
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(value, float_dtype()))


def cast_floats(tree: Any) -> Any:
    """Put every float leaf in JAX's precision."""

    def cast(leaf: Any) -> Any:
        if not is_float_array(leaf) or (isinstance(leaf, Array) and leaf.dtype == float_dtype()):
            return leaf
        return to_float_array(leaf)

    return jax.tree.map(cast, tree)


def widest_floats() -> contextlib.AbstractContextManager:
    """A scope of float64, unless the device lacks it or a caller's trace would outlast it."""
    if is_tracing() or jax.default_backend() == "tpu":
        return contextlib.nullcontext()
    return jax.enable_x64(True)


def safe_log(value: ArrayLike) -> Array:
    """The logarithm, with -inf and a zero gradient at an exact zero."""
    zero = jnp.equal(value, 0)
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value)))


def quick_log(value: Float[Array, "..."]) -> Array:
    """The float64 log of values in float32's range. XLA vectorises `exp` there, but not `log`."""
    rough = jnp.log(value.astype(jnp.float32)).astype(value.dtype)
    excess = value * jnp.exp(-rough) - 1
    return jnp.where(value > 0, rough + excess * (1 - excess / 2), rough)


def log_sum_exp(logs: Float[Array, "..."], axis: int = 0) -> Float[Array, "..."]:
    """`logsumexp` whose gradient stays finite where every term is -inf."""
    peak = jax.lax.stop_gradient(jnp.max(logs, axis, keepdims=True))
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    return safe_log(jnp.sum(jnp.exp(logs - peak), axis)) + jnp.squeeze(peak, axis)


def larger(first: Array, second: Array) -> Array:
    """`maximum` without its care for NaN, which makes it several times slower on a CPU."""
    return jnp.where(first > second, first, second)


_REDUCTIONS: dict[Any, Any] = {
    jnp.add: jnp.sum,
    jnp.logical_and: jnp.all,
    jnp.logical_or: jnp.any,
    larger: jnp.max,
}


def total(
    terms: Array,
    combine: Callable[[Array, Array], Array] = jnp.add,
    axis: int = 0,
    unrolled: int = UNROLLED,
) -> Array:
    """Reduce an axis. A short one goes slice by slice, which XLA fuses and vectorises."""
    if (size := terms.shape[axis]) <= unrolled:
        return reduce(combine, (jax.lax.index_in_dim(terms, i, axis, False) for i in range(size)))
    return _REDUCTIONS[combine](terms, axis)


def namespace() -> Any:
    """NumPy on the host, where it spares a compilation; JAX under a caller's trace."""
    return jnp if is_tracing() else np


def where_flagged(flags: Any, flagged: Any, rest: Any) -> Any:
    """Choose between two like pytrees along their leading axis."""
    xp = namespace()
    return jax.tree.map(lambda one, other: xp.where(flags, one.T, other.T).T, flagged, rest)


def map_flagged(function: Callable[..., Any], flags: Any, items: tuple, rest: Any) -> Any:
    """`function(*item)` for the items that `flags` marks on their leading axes; else `rest`.

    The host visits only those. A trace visits all, or none.
    """
    if is_tracing():

        def one(flag: Array, item: tuple, other: Any) -> Any:
            return select(flag, function(*item), other)

        each = reduce(lambda inner, _: jax.vmap(inner), flags.shape, one)
        return if_any(flags, lambda: each(flags, items, rest), lambda: rest)
    found = jax.tree.map(np.array, rest)
    for at in map(tuple, np.argwhere(flags)):
        result = function(*(item[at] for item in items))
        for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(result), strict=True):
            whole[at] = part
    return found


def map_in_batches(function: Callable[[Any], Any], items: Any, most: int) -> Any:
    """`vmap`, over at most `most` items at a time, and with `function` compiled only once."""
    count = len(jax.tree.leaves(items)[0])
    batches = -(-count // max(most, 1))
    if batches == 1:
        return jax.vmap(function)(items)
    if batches == count:
        return jax.lax.map(function, items)
    size = -(-count // batches)
    # The last batch is filled up with copies: a shorter one would be a second graph.
    places = np.minimum(np.arange(batches * size), count - 1).reshape(batches, size)
    found = jax.lax.map(lambda at: jax.vmap(function)(jax.tree.map(lambda a: a[at], items)), places)
    return jax.tree.map(lambda a: a.reshape(batches * size, *a.shape[2:])[:count], found)


def select(flag: ArrayLike, chosen: Any, other: Any) -> Any:
    """`where` over whole pytrees."""
    return jax.tree.map(partial(jnp.where, flag), chosen, other)


def zero_where(blank: Array, terms: Array) -> Array:
    """Exactly 0 at `blank` rows, where `terms` holds only rounding. Its derivative is kept."""
    return terms - jax.lax.stop_gradient(jnp.where(blank & jnp.isfinite(terms), terms, 0))


def gated(flag: ArrayLike, tree: Any) -> Any:
    """`tree`, with no derivative unless `flag`: a result that is dropped may have a NaN one."""

    def gate(leaf: Any) -> Any:
        return jnp.where(flag, leaf, jax.lax.stop_gradient(leaf)) if _is_live(leaf) else leaf

    return jax.tree.map(gate, tree)


def held_still(tree: Any) -> Any:
    """`stop_gradient` for a tree whose leaves need not all be arrays."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if _is_live(leaf) else leaf, tree)


def _is_live(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and is_float_array(leaf)


@jax.custom_batching.custom_vmap
def _any_in_batch(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    return jnp.any(flags)


@_any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags), False


def blank_if(failed: Array, array: Array) -> Array:
    """`array` or, if `failed`, NaN, -1 or False in its place."""
    if array.dtype == bool:
        return array & ~failed
    return jnp.where(failed, np.nan if array.dtype.kind == "f" else -1, array)


@jax.custom_jvp
def blank_in_place(failed: Array, array: Array) -> Array:
    """`blank_if` for a large array. On a CPU, a loop that does not run copies nothing."""

    def looped(failed: Array, array: Array) -> Array:
        start = (_any_in_batch(failed), array)
        end = jax.lax.while_loop(lambda c: c[0], lambda c: (~c[0], blank_if(failed, c[1])), start)
        return end[1]

    return by_platform(failed, array, cpu=looped, accelerator=blank_if)


@blank_in_place.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(partial(blank_if, primals[0]), primals[1:], tangents[1:])


def if_any(flags: Bool[Array, "..."], general: Callable[[], Any], usual: Callable[[], Any]) -> Any:
    """Run `general` if any flag is set, else its cheaper special case `usual`.

    Under `vmap` a plain `cond` runs both branches. This one looks at the flags of the whole
    batch, so `general` must also be right for a series that did not need it.
    """
    return jax.lax.cond(_any_in_batch(flags), general, usual)


def if_any_on_cpu(
    flags: Bool[Array, "..."], general: Callable[[], Any], usual: Callable[[], Any]
) -> Any:
    """`if_any` for a `general` that takes one pass. An accelerator would wait longer to choose."""
    return by_platform(
        flags, cpu=lambda flags: if_any(flags, general, usual), accelerator=lambda _: general()
    )
