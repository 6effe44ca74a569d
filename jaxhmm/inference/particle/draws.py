"""Random numbers. The maths takes uniforms, not keys: each use of a key compiles slowly."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import matmul
from jaxhmm.backend.platform import by_platform

# Up to so many pairs of old and new particles, comparing them all is the cheapest resampling.
FEW_PAIRS = 2**14


def uniforms(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Array]:
    """One array for each shape, strictly between 0 and 1."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = jax.random.uniform(key, (sum(sizes),))
    parts = jnp.split(flat + jnp.finfo(flat.dtype).eps / 2, np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def normal(uniform: Array) -> Array:
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)


def unfused(function: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    """`function(*arrays)` by itself on a CPU, where a gather keeps a fused loop scalar."""
    return by_platform(*arrays, cpu=xla.apart(function), accelerator=function)


def inherit(array: Array, ancestors: Int[Array, " new"], axis: int = -1) -> Array:
    """The ancestors' entries along the first or the last axis."""

    def take(array: Array, ancestors: Array) -> Array:
        entries = array.at[(ancestors,) if axis == 0 else (..., ancestors)]
        return entries.get(mode="clip", wrap_negative_indices=False)

    return unfused(take, array, ancestors)


def resample(
    uniform: Float[Array, ""], weight: Float[Array, " old"], size: int
) -> Int[Array, " size"]:
    """Draw `size` indices in proportion to `weight`, systematically."""
    return resample_and_sum(uniform, weight, size)[0]


def resample_and_sum(
    uniform: Float[Array, ""], weight: Float[Array, " old"], size: int
) -> tuple[Int[Array, " size"], Float[Array, ""]]:
    """`resample`, and the sum of the weights, which comes with it."""
    few = len(weight) * size <= FEW_PAIRS and len(weight) ** 2 <= 4 * FEW_PAIRS
    triangle = np.tri(len(weight), dtype=weight.dtype).T if few else None
    total = jnp.cumsum(weight) if triangle is None else matmul(weight, triangle)
    ends = jnp.ceil(total[:-1] / total[-1] * size - uniform).astype(jnp.int32)
    # Draw j's ancestor is the number of particles whose share ends at or before j.
    if few:
        return jnp.sum(ends[:, None] <= jnp.arange(size), axis=0, dtype=jnp.int32), total[-1]
    return jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop")), total[-1]
