"""Positive-definite systems, in plain array operations.

The matrices here are small and come in large batches, which LAPACK takes one matrix at a time. In
jaxlib 0.10 it also splits a large batch over XLA's thread pool and waits there, so it deadlocks
when as many such calls run at once as the CPU has cores. Any call can become a batch under `vmap`,
so compiled code uses this module.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul

Matrices = Float[Array, "... size size"]


@jax.custom_jvp
def inverse_root(matrix: Matrices) -> Matrices:
    """The inverse of the lower Cholesky factor: it whitens noise of covariance `matrix`."""
    size = matrix.shape[-1]
    if size == 1:
        return 1 / jnp.sqrt(matrix)
    places = jnp.arange(size)[:, None]

    def eliminate(both: Array, place: Array) -> tuple[Array, None]:
        row = jax.lax.dynamic_index_in_dim(both, place, both.ndim - 2)
        column = jax.lax.dynamic_index_in_dim(both, place, both.ndim - 1)
        root = jnp.sqrt(jax.lax.dynamic_index_in_dim(row, place, both.ndim - 1))
        below = jnp.where(places > place, column / root, 0)
        return jnp.where(places == place, row / root, both - below * (row / root)), None

    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    symmetric = (matrix + matrix.mT) / 2
    both, _ = jax.lax.scan(eliminate, jnp.concatenate([symmetric, identity], -1), places[:, 0])
    return both[..., size:]


@inverse_root.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    whitener = inverse_root(*primals)
    change = matmul(matmul(whitener, tangents[0] + tangents[0].mT), whitener.mT)
    lower = np.tri(change.shape[-1]) / 2 - np.eye(change.shape[-1]) / 4
    return whitener, -matmul(change * lower.astype(change.dtype), whitener)


def root(matrix: Matrices) -> Matrices:
    """The lower Cholesky factor."""
    return jnp.tril(matmul(matrix, inverse_root(matrix).mT))


@partial(jnp.vectorize, signature="(n,n)->(n,n)")
def singular_root(matrix: Matrices) -> Matrices:
    """The Cholesky factor of a matrix that may be singular, without the directions that hold only
    rounding."""
    least = 8 * np.finfo(matrix.dtype).eps * jnp.diagonal(matrix)

    def eliminate(rest: Array, place: Array) -> tuple[Array, Array]:
        kept = rest[place, place] > least[place]
        column = jnp.where(kept, rest[place] / jnp.sqrt(jnp.where(kept, rest[place, place], 1)), 0)
        return rest - column[:, None] * column, column

    return jax.lax.scan(eliminate, matrix, jnp.arange(len(matrix)))[1].T


def log_diagonal(matrix: Matrices) -> Float[Array, "..."]:
    """The log determinant of a triangular matrix."""
    return jnp.sum(jnp.log(jnp.diagonal(matrix, axis1=-2, axis2=-1)), -1)


def solve(matrix: Matrices, right: Float[Array, "... size columns"]) -> Array:
    whitener = inverse_root(matrix)
    return matmul(whitener.mT, matmul(whitener, right))
