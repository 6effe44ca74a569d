"""The first guess of the training rows' states.

This runs once in a fit, so it is written for NumPy and JAX alike: data that is not traced takes
NumPy, and nothing is compiled. Callers set JAX's default precision for the `@` operator.
"""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import eigen, linalg
from jaxhmm.backend.numerics import is_traced
from jaxhmm.fitting.gp.rows import JoinedRows
from jaxhmm.inference.particle.features import library

# Noise variances stay above these. Channels and states have unit variance.
CHANNEL_FLOOR = 1e-3
STATE_FLOOR = 1e-4
RIDGE = 0.01
FILLING_ROUNDS = 8


def eigh(matrix: Array) -> tuple[Array, Array]:
    return np.linalg.eigh(matrix) if isinstance(matrix, np.ndarray) else eigen.eigh(matrix)


def centred(x: Array, weight: Array) -> tuple[Array, Array]:
    """`x` less its mean, and its covariance."""
    share = weight / weight.sum().clip(1)
    x = x - (x @ share)[:, None]
    return x, (x * share) @ x.T


def _inverse_root(covariance: Array) -> Array:
    values, axes = eigh(covariance)
    return (axes * values.clip(STATE_FLOOR) ** -0.5) @ axes.T


def _leading(covariance: Array, count: int) -> Array:
    axes = eigh(covariance)[1][:, ::-1][:, :count]
    # Libraries differ in the signs that they return.
    return axes * (2 * ((axes**3).sum(axis=0) > 0) - 1)


def whiten(state: Float[Array, "latent rows"], weight: Float[Array, " rows"]) -> Array:
    """Centre the states and give them unit covariance, turning them as little as possible."""
    state, covariance = centred(state, weight)
    return _inverse_root(covariance) @ state


def fit_line(
    state: Float[Array, "latent rows"],
    value: Float[Array, "channels rows"],
    seen: Bool[Array, "channels rows"],
) -> tuple[Float[Array, "channels rows"], Float[Array, " channels"]]:
    """Regress each channel on the state where it is seen. Return the fit and the noise variance."""
    xp = library(state)
    inputs = xp.concatenate([xp.ones_like(state[:1]), state])
    size, weight = len(inputs), seen.astype(value.dtype)
    gram = (weight @ (inputs[:, None] * inputs).reshape(size**2, -1).T).reshape(-1, size, size)
    cross = (weight * value) @ inputs.T
    solve = np.linalg.solve if xp is np else linalg.solve
    fitted = solve(gram + RIDGE * xp.eye(size), cross[..., None])[..., 0] @ inputs
    variance = (weight * (value - fitted) ** 2).sum(axis=1) / weight.sum(axis=1).clip(1)
    return fitted, variance.clip(CHANNEL_FLOOR)


def _discriminant_axes(
    value: Array, total: Array, table: JoinedRows, classes: int, size: int
) -> Array:
    """The directions that best separate the class means, then the main axes of what is left."""
    xp = library(value)
    member = (table.labels == xp.arange(classes)[:, None]) * table.weight()
    means = value @ member.T / member.sum(axis=1).clip(1)
    within = centred(value - means @ member, member.sum(axis=0))[1]
    between = centred(means, member.sum(axis=1))[1]
    root = _inverse_root(within + RIDGE * xp.eye(len(value)))
    axes = root @ _leading(root @ between @ root, min(size, classes - 1))
    explained = total @ axes @ _inverse_root(axes.T @ total @ axes)
    rest = _leading(total - explained @ explained.T, size - axes.shape[1])
    return xp.concatenate([axes, rest], axis=1)


def first_states(
    table: JoinedRows, classes: int, size: int, discriminant: bool
) -> Float[Array, "latent rows"]:
    """Project all rows together, so that every class has the same coordinates."""
    weight = table.weight()

    def project(value: Array) -> Array:
        value, total = centred(value, weight)
        if discriminant and classes > 1:
            return whiten(_discriminant_axes(value, total, table, classes, size).T @ value, weight)
        return whiten(_leading(total, size).T @ value, weight)

    def refill(_: int, state: Array) -> Array:
        fitted = fit_line(state, table.value, table.seen)[0]
        return project(library(state).where(table.seen, table.value, fitted))

    state = project(table.value)
    gaps = (~table.seen & table.seen.any(axis=0) & table.seen.any(axis=1, keepdims=True)).any()
    if is_traced(state):
        return jax.lax.fori_loop(0, gaps * FILLING_ROUNDS, refill, state)
    for _ in range(gaps * FILLING_ROUNDS):
        state = refill(_, state)
    return state
