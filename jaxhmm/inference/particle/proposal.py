"""The guided proposal: the dynamics' prediction, times a Gaussian stand-in for the new row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.linalg import solve
from jaxhmm.backend.numerics import matmul
from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle.draws import normal
from jaxhmm.inference.particle.regression import Student

GAUSS_NEWTON_STEPS = 2


class Line(Block):
    """A straight-line fit of the channels to the state, from which the guide starts."""

    intercept: Float[Array, " channels"] = parameter()
    slope: Float[Array, "channels latent"] = parameter()
    noise: Float[Array, " channels"] = parameter(positive)


class Guide(NamedTuple):
    """A Gaussian stand-in for one row's likelihood: exp(x' pull - x' precision x / 2)."""

    precision: Float[Array, "latent latent"]
    pull: Float[Array, " latent"]


def _linear_guide(slope: Array, error: Array, precision: Array) -> Guide:
    scaled = slope.T * precision
    return Guide(matmul(scaled, slope), matmul(scaled, error))


def make_guide(
    observe: Callable[[Float[Array, " latent"]], Float[Array, " channels"]],
    variance: Float[Array, " channels"],
    line: Line,
    row: Float[Array, " channels"],
    seen: Bool[Array, " channels"],
) -> Guide:
    """Linearise `observe` at the state that explains `row`, starting from the straight `line`."""
    identity = jnp.eye(line.slope.shape[1], dtype=row.dtype)

    def improve(step: int, guide: Guide) -> Guide:
        state = solve(guide.precision + identity, guide.pull[:, None])[:, 0]
        value, derivative = jax.linearize(observe, state)
        slope = jax.vmap(derivative, out_axes=1)(identity)
        return _linear_guide(slope, row - value + matmul(slope, state), seen / variance)

    guide = _linear_guide(line.slope, row - line.intercept, seen / line.noise**2)
    return jax.lax.fori_loop(0, GAUSS_NEWTON_STEPS, improve, guide)


def draw_guided(
    uniform: Float[Array, "latent points"],
    prior: Student,
    guide: Guide,
    rotation: Float[Array, "latent latent"],
) -> tuple[Float[Array, "latent points"], Float[Array, " points"]]:
    """Draw from the product of each point's prior, taken as Gaussian, and the guide.

    Draws are in the prior's coordinates, which `rotation` turns into the guide's. Their
    log-density is returned too.
    """
    # The points' variances are multiples of one vector, so one eigenbasis serves them all.
    variance = jnp.broadcast_to(prior.variance, prior.location.shape)
    sd = jnp.sqrt(variance[:, :1])
    inflation = jnp.mean(variance / variance[:, :1], axis=0)
    frame = rotation * sd.T
    strength, axes = jnp.linalg.eigh(matmul(frame.T, matmul(guide.precision, frame)))
    precision = jnp.maximum(strength, 0)[:, None] + 1 / inflation
    pull = matmul(frame.T, guide.pull)[:, None] + prior.location / (sd * inflation)
    noise = normal(uniform)
    draw = matmul(axes.T, pull) / precision + noise * jax.lax.rsqrt(precision)
    log_density = jnp.log(precision / (2 * math.pi * sd**2)) - noise**2
    return sd * matmul(axes, draw), log_density.sum(axis=0) / 2
