"""Vasilyev's (2014) linear systems F u = b, equations 6 and 7, and how each method solves them.

Equation 0 says that the weights sum to 1; equation r + 1 matches the density's r-th derivative.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import einsum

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
        values = jnp.linalg.svd(matrices, compute_uv=False)
        largest, smallest = values[..., 0], values[..., -1]
    return jnp.where(smallest > 0, largest / smallest, jnp.inf)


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
        found = jnp.linalg.solve(matrices, sides[..., None])[..., 0]
    return SystemSolution(_on_simplex(found, sound), system, condition)


def _on_simplex(found: Array, sound: Bool[Array, " rows"]) -> Array:
    found = jnp.maximum(found, 0)
    found = jnp.where((sound & (found.sum(-1) > 0))[:, None], found, 1)
    return found / found.sum(-1, keepdims=True)


def _least_squares(matrices: Matrices, sides: Sides) -> SystemSolution:
    """Fit the K derivatives on the simplex, by exact moves between pairs of weights."""
    rows, _, regimes = matrices.shape
    # The variance of the r-th derivative's estimate, relative to the density's.
    scales = np.cumprod([1, *(np.arange(1, regimes) - 0.5)]) ** -0.5
    design, target = matrices[:, 1:] * scales[:, None], sides[:, 1:] * scales
    trace = jnp.sum(design**2, (1, 2))
    sound = trace >= LEAST_TRACE
    trace = jnp.where(sound, trace, 1)
    normal = einsum("tri,trj->ijt", design, design) / trace + RIDGE * np.eye(regimes)[..., None]
    pull = einsum("tri,tr->it", design, target) / trace + RIDGE / regimes
    pairs = np.array(list(itertools.combinations(range(regimes), 2)), np.int32)
    directions = np.eye(regimes)[pairs[:, 0]] - np.eye(regimes)[pairs[:, 1]]

    def move(weights: Array, item: tuple) -> tuple[Array, None]:
        (i, j), direction = item
        change = normal[i] - normal[j]
        slope = jnp.sum(change * weights, 0) - (pull[i] - pull[j])
        # Rounding can swallow the ridge where two regimes are the same.
        curvature = jnp.maximum(change[i] - change[j], RIDGE)
        amount = jnp.clip(-slope / curvature, -weights[i], weights[j])
        return weights + direction[:, None] * amount, None

    moves = np.tile(pairs, (SWEEPS, 1)), np.tile(directions, (SWEEPS, 1))
    found = jax.lax.scan(move, jnp.full((regimes, rows), 1 / regimes, pull.dtype), moves)[0]
    condition = condition_numbers(jnp.concatenate([matrices[:, :1], design], 1))
    system = jnp.full(rows, LEAST_SQUARES, jnp.int32)
    return SystemSolution(_on_simplex(found.T, sound), system, condition)
