"""The guided proposal: the dynamics' prediction, times a Gaussian stand-in for the new row."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.eigen import jacobi
from jaxhmm.backend.numerics import log_sum_exp, matmul, total
from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle.maps import Map
from jaxhmm.inference.particle.novelty import BACKGROUND_DOF, BACKGROUND_VARIANCE, WALK_STEPS
from jaxhmm.inference.particle.regression import Student

GAUSS_NEWTON_STEPS = 2
LARGEST_WRITTEN_OUT = 4


class Line(Block):
    """A straight-line fit of the channels to the state, from which the guide starts."""

    intercept: Float[Array, " channels"] = parameter()
    slope: Float[Array, "channels latent"] = parameter()
    noise: Float[Array, " channels"] = parameter(positive)


class Guide(NamedTuple):
    """A linear approximation to one row's likelihood: `target` is `slope @ state` plus noise."""

    slope: Float[Array, "channels latent"]
    target: Float[Array, " channels"]
    weight: Float[Array, " channels"]  # the noise's precision, or 0 for a missing channel

    def natural(self) -> tuple[Float[Array, "latent latent"], Float[Array, " latent"]]:
        """H and eta, such that the likelihood is in proportion to exp(x' eta - x' H x / 2)."""
        both = matmul(self.slope.T * self.weight, jnp.column_stack([self.slope, self.target]))
        return both[:, :-1], both[:, -1]

    def posterior(self, variance: float) -> tuple[Array, Array, Float[Array, ""]]:
        """The mean and covariance under the prior N(0, variance I); log det(I + variance H) / 2."""
        precision, eta = self.natural()
        whitener = linalg.inverse_root(variance * precision + jnp.eye(len(eta), dtype=eta.dtype))
        covariance = variance * transform(whitener.T, whitener)
        return transform(covariance, eta[:, None])[:, 0], covariance, -linalg.log_diagonal(whitener)


def log_background(guides: Guide) -> Float[Array, ""]:
    """A row's density in an unknown class, from its guide stacked on that of the row before."""
    posterior = partial(Guide.posterior, variance=BACKGROUND_VARIANCE)
    (state, last), (covariance, last_covariance), (log_scale, _) = jax.vmap(posterior)(guides)
    slope, target, weight = (array[0] for array in guides)
    residuals, count = target - jnp.sum(slope * state, 1), jnp.sum(weight > 0, dtype=state.dtype)
    distance = jnp.sum(weight * residuals**2) + jnp.sum(state**2) / BACKGROUND_VARIANCE
    log_scale -= jnp.sum(jnp.log(jnp.where(weight > 0, weight, 1))) / 2
    anywhere = _log_student(distance, count) - log_scale
    # A walk changes the state's prior. Its density follows from the two priors' ratio at `state`.
    size, variances = len(state), np.r_[BACKGROUND_VARIANCE, np.square(WALK_STEPS)]
    walks = (np.arange(len(variances)) > 0)[:, None, None]
    noise = (variances[:, None, None] * np.eye(size)).astype(state.dtype)
    whiteners = linalg.inverse_root(noise + covariance + walks * last_covariance)
    distances = jnp.sum(jnp.sum(whiteners * (state - walks * last), 2) ** 2, 1)
    log_sizes = linalg.log_diagonal(whiteners)
    first = log_sizes[0] - (distances[0] + size * math.log(2 * math.pi)) / 2
    ratios = jnp.append(_log_student(distances[1:], size) + log_sizes[1:] - first, 0)
    return jnp.where(count > 0, anywhere + log_sum_exp(ratios) - math.log(len(ratios)), 0)


def _log_student(distance: Array, size: Array | int) -> Array:
    """The background's density at a squared Mahalanobis distance, in `size` dimensions."""
    dof, half = BACKGROUND_DOF, size / 2
    constant = gammaln(dof / 2 + half) - math.lgamma(dof / 2) - half * math.log(dof * math.pi)
    return constant - (dof / 2 + half) * jnp.log1p(distance / dof)


def make_guide(
    observation: Map, line: Line, row: Float[Array, " channels"], seen: Bool[Array, " channels"]
) -> Guide:
    """Linearise `observation` at the state that explains `row`, starting from `line`."""
    identity = jnp.eye(line.slope.shape[1], dtype=row.dtype)

    def linearised(state: Array) -> Guide:
        value, derivative = jax.linearize(lambda x: observation.mean(x[:, None])[:, 0], state)
        slope = jax.vmap(derivative, out_axes=1)(identity)
        return Guide(slope, row - value + jnp.sum(slope * state, 1), seen / observation.variance())

    if observation.is_linear:
        return linearised(0 * identity[0])
    guide = Guide(line.slope, row - line.intercept, seen / line.noise**2)
    return jax.lax.fori_loop(
        0, GAUSS_NEWTON_STEPS, lambda _, g: linearised(g.posterior(1.0)[0]), guide
    )


class Proposal(NamedTuple):
    """All of one class's proposal for one row that depends on no particle.

    A particle's prior variance is a multiple of `variance`. In the coordinates `axes`, both that
    prior and the guide are diagonal, so one decomposition serves every particle.
    """

    variance: Float[Array, " latent"]
    axes: Float[Array, "latent latent"]
    eta: Float[Array, " latent"]
    log_scale: Float[Array, ""]  # the log determinant of `axes`
    # The guide's precisions. With `None`, the multiple is taken as 1, and the product is white.
    strength: Float[Array, " latent"] | None

    @classmethod
    def of(
        cls, guide: Guide, rotation: Array, variance: Float[Array, " latent"], adapts: bool
    ) -> "Proposal":
        """`rotation` turns the class's coordinates into the guide's."""
        sd = jnp.sqrt(variance)
        precision, eta = guide._replace(slope=matmul(guide.slope, rotation * sd)).natural()
        log_scale, strength = jnp.log(sd).sum(), None
        if adapts:
            strength, axes = jacobi(precision)
            strength = jnp.maximum(strength, 0)
        else:
            axes = linalg.inverse_root(precision + jnp.eye(len(sd), dtype=sd.dtype)).T
            log_scale += linalg.log_diagonal(axes)
        return cls(variance, sd[:, None] * axes, jnp.sum(axes.T * eta, 1), log_scale, strength)

    def draw(
        self, normal: Float[Array, "latent points"], prior: Student
    ) -> tuple[Float[Array, "latent points"], Float[Array, " points"]]:
        """Draws from each prior, taken as Gaussian, times the guide; and their log-density."""
        eta = transform(self.axes.T / self.variance, prior.location)
        precision = jnp.ones_like(eta[:, :1])
        if self.strength is not None:
            inflation = total(prior.variance / self.variance[:, None]) / len(eta)
            eta, precision = eta / inflation, self.strength[:, None] + 1 / inflation
        draw = (self.eta[:, None] + eta) / precision + normal * jax.lax.rsqrt(precision)
        log_density = total(jnp.log(precision / (2 * math.pi)) - normal**2) / 2
        return transform(self.axes, draw), log_density - self.log_scale


def transform(matrix: Float[Array, "... rows size"], points: Float[Array, "... size n"]) -> Array:
    """`matrix @ points`. A small product is written out, so that it fuses with its neighbours."""
    if matrix.shape[-1] > LARGEST_WRITTEN_OUT:
        return matmul(matrix, points)
    return total(matrix[..., None] * points[..., None, :, :], axis=-2)
