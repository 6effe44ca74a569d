"""Eigenvectors of symmetric matrices, with no batched LAPACK call (see `linalg`)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.linalg import Matrices

LARGEST_JACOBI = 16

Eigen = tuple[Float[Array, "... size"], Matrices]


def eigh(matrix: Matrices) -> Eigen:
    """The eigenvalues in ascending order, and their eigenvectors as columns."""
    if matrix.shape[-1] > LARGEST_JACOBI:
        one = jax.custom_batching.sequential_vmap(lambda each: tuple(jnp.linalg.eigh(each)))
        return jnp.vectorize(one, signature="(n,n)->(n),(n,n)")(matrix)
    values, vectors = jacobi(matrix)
    order = jnp.argsort(values)
    return jnp.sort(values), jnp.take_along_axis(vectors, order[..., None, :], -1)


def jacobi(matrix: Matrices) -> Eigen:
    """The same in no order, by Jacobi rotations of disjoint pairs (Brent and Luk 1985)."""
    *batch, size, _ = matrix.shape
    half = -(-size // 2)
    # The matrices lie along the last axis, which is the one that is vectorised.
    lanes = jnp.moveaxis(matrix.reshape(-1, size, size), 0, -1)
    lanes = jnp.pad(lanes, [(0, size % 2), (0, size % 2), (0, 0)])
    first, second = np.arange(half), half + np.arange(half)
    # A round-robin tournament: it pairs every two indices, and then is back at its start.
    circle = np.r_[first[1:], second[::-1]]
    source = np.arange(2 * half)
    source[circle] = np.roll(circle, 1)
    pair, is_first = source % half, (source < half)[:, None]
    negligible = 4 * jnp.finfo(matrix.dtype).eps * abs(lanes).max(axis=(0, 1)) * (size > 2)

    def rotate_pairs(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        current, vectors = carry
        gap, twice = current[second, second] - current[first, first], 2 * current[first, second]
        # Between equal eigenvalues, rounding error alone would give a large rotation.
        twice = jnp.where(abs(twice) > negligible, twice, 0)
        radius = abs(gap) + jnp.hypot(gap, twice)
        tangent = jnp.where(gap < 0, -twice, twice) / jnp.where(radius > 0, radius, 1)
        cos = jax.lax.rsqrt(1 + tangent**2)[pair]
        sin = tangent[pair] * cos
        left, right = jnp.where(is_first, cos, sin), jnp.where(is_first, -sin, cos)

        def columns(x: Array) -> Array:
            return left * x[:, pair] + right * x[:, half + pair]

        return columns(columns(current).swapaxes(0, 1)), columns(vectors)

    sweeps = 1 if size <= 2 else 2 * (size - 1).bit_length() + 3 * (matrix.dtype == np.float64)
    identity = jnp.broadcast_to(jnp.eye(2 * half, dtype=matrix.dtype)[..., None], lanes.shape)
    lanes, vectors = jax.lax.fori_loop(0, sweeps * (2 * half - 1), rotate_pairs, (lanes, identity))
    values = jnp.diagonal(lanes)[:, :size].reshape(*batch, size)
    return values, jnp.moveaxis(vectors[:size, :size], -1, 0).reshape(matrix.shape)
