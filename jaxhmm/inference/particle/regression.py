"""Normal-inverse-gamma regression: Ajirak et al. (2024), equations 13 to 17 and 23.

Each output has weights ~ N(0, sigma^2 diag(1 / ridge)) and sigma^2 ~ InvGamma(PRIOR_DOF / 2,
PRIOR_SQUARES / 2). The outputs share their features, and so one covariance.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend import conjugate
from jaxhmm.backend.conjugate import RegressionPosterior, RegressionPrior, SufficientStatistics
from jaxhmm.backend.numerics import matmul
from jaxhmm.inference.particle.features import cos_turns

PRIOR_DOF = 2.0
PRIOR_SQUARES = 0.002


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


def _prior(sums: SufficientStatistics, ridge: Array) -> RegressionPrior:
    # A ridge below the Gram matrix's rounding error would leave it indefinite.
    ridge = jnp.maximum(ridge, 512 * jnp.finfo(sums.gram.dtype).eps * jnp.diagonal(sums.gram))
    return RegressionPrior(ridge, PRIOR_SQUARES, PRIOR_DOF)


def posterior(sums: SufficientStatistics, ridge: Float[Array, " features"]) -> RegressionPosterior:
    """Return the posterior after all the rows at once."""
    return conjugate.update(_prior(sums, ridge), sums)


def log_evidence(sums: SufficientStatistics, ridge: Float[Array, " features"]) -> Float[Array, ""]:
    """Return the log-density of the targets, with weights and noise integrated out."""
    return conjugate.log_evidence(_prior(sums, ridge), sums)


def predict(weights: RegressionPosterior, features: Float[Array, "features points"]) -> Student:
    """Return the predictive law at each point: equation 23, one t for each output."""
    outputs = len(weights.variance)
    both = matmul(jnp.concatenate([weights.mean.T, weights.root.T]), features)

    # Row by row, since XLA's CPU back end is slow to sum down columns.
    def add(row: Array, total: Array) -> Array:
        return total + both[row] ** 2

    inflation = jax.lax.fori_loop(outputs, len(both), add, jnp.ones_like(both[0]), unroll=8)
    return Student(both[:outputs], weights.variance[:, None] * inflation, weights.dof)
