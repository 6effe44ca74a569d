"""Normal-inverse-gamma regression: Ajirak et al. (2024), equations 13 to 17 and 23.

Each output has weights ~ N(0, sigma^2 diag(1 / ridge)) and sigma^2 ~ InvGamma(PRIOR_DOF / 2,
PRIOR_SQUARES / 2). The outputs share their features, and so one covariance.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.inference.particle.features import cos_turns

PRIOR_DOF = 2.0
PRIOR_SQUARES = 0.002


class Moments(NamedTuple):
    """All that the regression needs of its rows."""

    gram: Float[Array, "features features"]
    cross: Float[Array, "features outputs"]
    squares: Float[Array, " outputs"]
    rows: Float[Array, ""]


class Weights(NamedTuple):
    """A posterior. The weights' covariance is sigma^2 root root', and `variance` is b / nu."""

    mean: Float[Array, "features outputs"]
    root: Float[Array, "features features"]
    variance: Float[Array, " outputs"]
    dof: Float[Array, ""]


class Student(NamedTuple):
    """Independent Student t outputs at each of many points. `variance` is the squared scale."""

    location: Float[Array, "outputs points"]
    variance: Float[Array, "outputs points"]
    dof: Float[Array, "..."]

    def log_density(self, value: Float[Array, "outputs points"]) -> Float[Array, "outputs points"]:
        """Return each output's log-density."""
        distance = (value - self.location) ** 2 / (self.dof * self.variance)
        tail = (self.dof + 1) / 2 * jnp.log1p(distance)
        return _log_constant(self.dof) - jnp.log(self.variance) / 2 - tail

    def sample(self, uniform: Float[Array, "2 outputs points"]) -> Float[Array, "outputs points"]:
        """Draw by the polar method of Bailey (1994), which needs no rejection loop."""
        square = self.dof * jnp.expm1(-2 / self.dof * jnp.log(uniform[0]))
        return self.location + jnp.sqrt(square * self.variance) * cos_turns(uniform[1])


def _log_constant(dof: Array) -> Array:
    """log Gamma((dof + 1) / 2) - log Gamma(dof / 2) - log(pi dof) / 2, with no cancellation."""
    # Step up, two degrees at a time, to where the asymptotic series is exact.
    steps = 20 if dof.dtype == jnp.float64 else 3
    ratio = math.prod(1 - (dof + 2 * step + 1) ** -2 for step in range(steps))
    small = 1 / (dof + 2 * steps)
    series = -small / 4 + small**3 / 24 - small**5 / 20 + 17 * small**7 / 112
    return series + jnp.log(ratio / (2 * math.pi)) / 2


def moments(
    features: Float[Array, "features rows"],
    targets: Float[Array, "outputs rows"],
    weight: Float[Array, " rows"],
) -> Moments:
    """Sum the rows, each counted `weight` times."""
    weighted = features * weight
    squares = jnp.sum(weight * targets**2, axis=-1)
    return Moments(matmul(weighted, features.T), matmul(weighted, targets.T), squares, weight.sum())


def _half_solve(matrix: Array, right: Array) -> tuple[Array, Array]:
    """With L the Cholesky factor of `matrix`, return its diagonal and inverse(L) @ right.

    Each step writes one row, which at a hundred features is ten times faster than `linalg`'s.
    """

    def add_row(pivot: int, done: Array) -> Array:
        row = table[pivot] - matmul(done[:, pivot], done)
        return done.at[pivot].set(row * jax.lax.rsqrt(row[pivot]))

    table = jnp.concatenate([matrix, right], axis=1)
    done = jax.lax.fori_loop(0, len(matrix), add_row, jnp.zeros_like(table))
    return jnp.diagonal(done), done[:, len(matrix) :]


def _precision(sums: Moments, ridge: Array) -> tuple[Array, Array]:
    """Return the weights' posterior precision, and the ridge used."""
    # A ridge below the Gram matrix's rounding error would leave it indefinite.
    ridge = jnp.maximum(ridge, 512 * jnp.finfo(sums.gram.dtype).eps * jnp.diagonal(sums.gram))
    return sums.gram + jnp.diag(ridge), ridge


def _squares(sums: Moments, explained: Array) -> Array:
    return PRIOR_SQUARES + jnp.maximum(sums.squares - jnp.sum(explained**2, axis=0), 0)


def posterior(sums: Moments, ridge: Float[Array, " features"]) -> Weights:
    """Return the posterior after all the rows at once."""
    right = jnp.concatenate([jnp.eye(len(ridge)), sums.cross], axis=1)
    _, solved = _half_solve(_precision(sums, ridge)[0], right)
    inverse, explained = jnp.split(solved, [len(ridge)], axis=1)
    dof = PRIOR_DOF + sums.rows
    return Weights(matmul(inverse.T, explained), inverse.T, _squares(sums, explained) / dof, dof)


def log_evidence(sums: Moments, ridge: Float[Array, " features"]) -> Float[Array, ""]:
    """Return the log-density of the targets, with weights and noise integrated out."""
    precision, ridge = _precision(sums, ridge)
    diagonal, explained = _half_solve(precision, sums.cross)
    dof = PRIOR_DOF + sums.rows
    shared = jnp.sum(jnp.log(ridge) / 2 - jnp.log(diagonal))
    shared += PRIOR_DOF / 2 * math.log(PRIOR_SQUARES) - sums.rows / 2 * math.log(math.pi)
    shared += gammaln(dof / 2) - math.lgamma(PRIOR_DOF / 2)
    return jnp.sum(shared - dof / 2 * jnp.log(_squares(sums, explained)))


def predict(weights: Weights, features: Float[Array, "features points"]) -> Student:
    """Return the predictive law at each point: equation 23, one t for each output."""
    outputs = len(weights.variance)
    both = matmul(jnp.concatenate([weights.mean.T, weights.root.T]), features)

    # Row by row, since XLA's CPU back end is slow to sum down columns.
    def add(row: Array, total: Array) -> Array:
        return total + both[row] ** 2

    inflation = jax.lax.fori_loop(outputs, len(both), add, jnp.ones_like(both[0]), unroll=8)
    return Student(both[:outputs], weights.variance[:, None] * inflation, weights.dof)
