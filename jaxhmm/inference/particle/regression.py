"""Normal-inverse-gamma regression: Ajirak et al. (2024), equations 13 to 17 and 23.

Each output has weights ~ N(0, sigma^2 diag(1 / ridge)) and sigma^2 ~ InvGamma(PRIOR_DOF / 2,
PRIOR_SQUARES / 2). The outputs share their features, and so one covariance.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend import conjugate, xla
from jaxhmm.backend.conjugate import RegressionPosterior, RegressionPrior, SufficientStatistics
from jaxhmm.backend.numerics import matmul, total
from jaxhmm.backend.platform import by_platform
from jaxhmm.inference.particle.features import cos_turns

PRIOR_DOF = 2.0
PRIOR_SQUARES = 0.002
SLAB = 8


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


def predict(
    coefficients: Float[Array, "outputs+features features"],
    variance: Float[Array, " outputs"],
    dof: Float[Array, ""],
    features: Float[Array, "features points"],
) -> Student:
    """Return the predictive distribution at each point: equation 23, one t for each output.

    `coefficients` is the transpose of the posterior's [mean | root].
    """
    both, outputs = matmul(coefficients, features), len(variance)
    inflation = 1 + sum_of_squares(both, outputs)
    return Student(both[:outputs], variance[:, None] * inflation, dof)


def sum_of_squares(table: Float[Array, "rows points"], start: int) -> Float[Array, " points"]:
    """Over the rows from `start` on. A CPU is slow to sum down columns, so it adds whole slabs."""
    slabs = range(start, len(table) - SLAB + 1, SLAB)
    rest = start + len(slabs) * SLAB

    def in_slabs(table: Array) -> Array:
        parts = [total(table[rest:] ** 2)] if rest < len(table) else []
        if slabs:
            sums = xla.apart(lambda x: sum(x[row : row + SLAB] ** 2 for row in slabs))(table)
            parts.append(total(sums))
        return sum(parts, jnp.zeros_like(table[0]))

    return by_platform(table, cpu=in_slabs, accelerator=lambda x: jnp.sum(x[start:] ** 2, axis=0))
