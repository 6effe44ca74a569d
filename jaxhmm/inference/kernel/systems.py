"""Vasilyev's (2014) linear systems F u = b, equations 6 and 7, and how each method solves them.

Equation 0 says that the weights sum to 1; equation r + 1 matches the density's r-th derivative.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import einsum, total

Matrices = Float[Array, "rows equations regimes"]
Sides = Float[Array, "rows equations"]

WORST_CONDITION = 1e5
PAIRS = ((0, 1), (1, 2), (0, 2))  # the equations of the paper's systems 1, 2 and 3
LEAST_SQUARES = 0
LEAST_TRACE = 1e-12
RIDGE = 1e-6
SWEEPS = 20


class SystemSolution(NamedTuple):
    weights: Float[Array, "rows regimes"]
    system: Int[Array, " rows"]
    condition: Float[Array, " rows"]


def solve_plain(matrices: Matrices, sides: Sides) -> SystemSolution:
    """The sum and the first K - 1 derivatives, counting the density itself."""
    regimes = matrices.shape[-1]
    matrices, sides = matrices[:, :regimes], sides[:, :regimes]
    return _solve_square(matrices, sides, jnp.ones(len(sides), jnp.int32))


def solve_adaptive(matrices: Matrices, sides: Sides) -> SystemSolution:
    """For two regimes the best-conditioned pair of equations; for more, all of them at once."""
    regimes = matrices.shape[-1]
    if regimes != 2:
        return (solve_plain if regimes == 1 else _least_squares)(matrices, sides)
    pairs = np.array(PAIRS)
    best = jnp.argmin(condition_numbers(matrices[:, pairs]), -1).astype(jnp.int32)
    chosen = jnp.asarray(pairs)[best]
    matrices = jnp.take_along_axis(matrices, chosen[..., None], 1)
    return _solve_square(matrices, jnp.take_along_axis(sides, chosen, 1), best + 1)


def condition_numbers(matrices: Float[Array, "*rows equations regimes"]) -> Float[Array, " *rows"]:
    """In the 2-norm. It is infinite for a singular matrix, and for one that has underflowed."""
    matrices = jax.lax.stop_gradient(_rescaled(matrices, (-2, -1)))
    if matrices.shape[-2:] == (2, 2):
        (a, b), (c, d) = jnp.moveaxis(matrices, (-2, -1), (0, 1))
        largest = (jnp.hypot(a + d, b - c) + jnp.hypot(a - d, b + c)) ** 2 / 4
        smallest = jnp.abs(a * d - b * c)  # both are the singular value times the largest one
    else:
        values = jnp.linalg.norm(_orthogonalised(matrices)[0], axis=-1)
        largest, smallest = values.max(-1), values.min(-1)
    return jnp.where(smallest > 0, largest / smallest, jnp.inf)


def _orthogonalised(matrices: Array) -> tuple[Array, Array]:
    """(F V)' and V' for a rotation V that makes the columns orthogonal, so that their lengths are
    the singular values (Hestenes, 1958). LAPACK's batched routines can deadlock: see `linalg`."""
    *batch, equations, regimes = matrices.shape
    identity = jnp.broadcast_to(jnp.eye(regimes, dtype=matrices.dtype), (*batch, regimes, regimes))
    columns = jnp.moveaxis(jnp.concatenate([matrices, identity], -2), (-1, -2), (0, 1))

    def rotate(columns: Array, pair: Any) -> tuple[Array, None]:
        first, second = columns[pair[0]], columns[pair[1]]
        one, other = first[:equations], second[:equations]
        cross, excess = 2 * total(one * other), total(other**2 - one**2)
        longer = excess + jnp.copysign(jnp.hypot(excess, cross), excess)
        tangent = cross / jnp.where(longer == 0, 1, longer)
        cosine = jax.lax.rsqrt(1 + tangent**2)
        first, second = cosine * (first - tangent * second), cosine * (tangent * first + second)
        return columns.at[pair[0]].set(first).at[pair[1]].set(second), None

    if regimes > 1:
        pairs = np.tile(_pairs(regimes), (3 + 2 * regimes.bit_length(), 1))
        columns = jax.lax.scan(rotate, columns, pairs)[0]
    columns = jnp.moveaxis(columns, (0, 1), (-2, -1))
    return columns[..., :equations], columns[..., equations:]


def _solved(matrices: Matrices, sides: Sides) -> Float[Array, "rows regimes"]:
    turned, rotation = _orthogonalised(jax.lax.stop_gradient(matrices))
    inverse = einsum("tki,tke->tie", rotation, turned / jnp.sum(turned**2, -1, keepdims=True))
    return jax.lax.custom_linear_solve(
        partial(einsum, "tei,ti->te", matrices),
        sides,
        lambda _, sides: einsum("tie,te->ti", inverse, sides),
        lambda _, sides: einsum("tie,ti->te", inverse, sides),
    )


def _pairs(regimes: int) -> Int[np.ndarray, "pairs 2"]:
    return np.array(list(itertools.combinations(range(regimes), 2)), np.int32)


def _rescaled(array: Array, axis: int | tuple[int, ...]) -> Array:
    """Far in the tails every entry is tiny. Only the solution's direction matters."""
    size = jax.lax.stop_gradient(jnp.max(jnp.abs(array), axis, keepdims=True))
    return array * jnp.where(size > np.finfo(array.dtype).tiny ** 0.25, 1 / size, 0)


def _solve_square(matrices: Matrices, sides: Sides, system: Array) -> SystemSolution:
    regimes, condition = matrices.shape[-1], condition_numbers(matrices)
    sound = condition <= WORST_CONDITION
    # A stand-in for each unsound system keeps the gradient finite.
    matrices = jnp.where(sound[:, None, None], _rescaled(matrices, (-2, -1)), jnp.eye(regimes))
    sides = _rescaled(sides, -1)
    if regimes == 2:
        (a, b), (c, d) = jnp.moveaxis(matrices, 0, -1)
        first, second = sides.T
        found = jnp.stack([d * first - b * second, a * second - c * first], -1)
        found /= (a * d - b * c)[:, None]
    else:
        found = _solved(matrices, sides)
    return SystemSolution(_on_simplex(found, sound), system, condition)


def _on_simplex(found: Array, sound: Bool[Array, " rows"]) -> Array:
    found = jnp.maximum(found, 0)
    found = jnp.where((sound & (found.sum(-1) > 0))[:, None], found, 1)
    return found / found.sum(-1, keepdims=True)


def _least_squares(matrices: Matrices, sides: Sides) -> SystemSolution:
    """Fit the K derivatives on the simplex, by coordinate descent on pairs of weights."""
    rows, _, regimes = matrices.shape
    # The variance of the r-th derivative's estimate, relative to the density's.
    scales = np.cumprod([1, *(np.arange(1, regimes) - 0.5)]) ** -0.5
    design, target = matrices[:, 1:] * scales[:, None], sides[:, 1:] * scales
    trace = jnp.sum(design**2, (1, 2))
    sound = trace >= LEAST_TRACE
    trace = jnp.where(sound, trace, 1)
    normal = einsum("tri,trj->ijt", design, design) / trace + RIDGE * np.eye(regimes)[..., None]
    pull = einsum("tri,tr->it", design, target) / trace + RIDGE / regimes
    pairs = _pairs(regimes)
    directions = np.eye(regimes)[pairs[:, 0]] - np.eye(regimes)[pairs[:, 1]]

    def descend(weights: Array, item: tuple) -> tuple[Array, None]:
        (i, j), direction = item
        change = normal[i] - normal[j]
        slope = jnp.sum(change * weights, 0) - (pull[i] - pull[j])
        # Rounding can swallow the ridge where two regimes are the same.
        curvature = jnp.maximum(change[i] - change[j], RIDGE)
        amount = jnp.clip(-slope / curvature, -weights[i], weights[j])
        return weights + direction[:, None] * amount, None

    steps = np.tile(pairs, (SWEEPS, 1)), np.tile(directions, (SWEEPS, 1))
    found = jax.lax.scan(descend, jnp.full((regimes, rows), 1 / regimes, pull.dtype), steps)[0]
    condition = condition_numbers(jnp.concatenate([matrices[:, :1], design], 1))
    system = jnp.full(rows, LEAST_SQUARES, jnp.int32)
    return SystemSolution(_on_simplex(found.T, sound), system, condition)
