"""The incomplete gamma and beta functions, with their digits at any shape.

JAX's own subtract terms as large as the shape, which leaves float32 nothing from a shape of about
1e5. Here the tail that lies away from the mode is a quadrature in the log, or the logit, where
both densities are log-concave.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc, gammaincc
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import float_dtype, if_any_on_cpu, matmul
from jaxhmm.emissions.special import deviance, stirling

# By the bytes of a float: the quadrature's nodes, and how far the log density falls across them.
NODES, FALL = {4: 16, 8: 32}, {4: 17.0, 8: 30.0}
# The nodes thin out beyond this distance, where the log density of a small shape is nearly a line.
BEND = 4.0
LARGEST_EXPONENT = 60.0
# Up to these shapes JAX's incomplete gamma function loses only a few digits, and is faster.
LARGEST_PLAIN_SHAPE = {4: 32.0, 8: 1e3}


class Tails(NamedTuple):
    below: Array
    above: Array
    density: Array  # of the log of a gamma variable, or of the logit of a beta one


def gamma_tails(shape: ArrayLike, value: ArrayLike) -> Tails:
    """Of the gamma distribution with a scale of 1."""
    shape, given = _floats(shape, jnp.maximum(value, 0))
    at_start, at_end = given == 0, given == np.inf
    value = jnp.where(at_start | at_end, shape, given)
    gap = value - shape
    log_density = jnp.log(shape) - stirling(shape) - _deviance(shape, gap, value)
    density = jnp.where(at_start | at_end, 0, jnp.exp(log_density))

    def fall(distance: Array) -> Array:
        step = jnp.where(gap > 0, jnp.minimum(distance, LARGEST_EXPONENT), -distance)
        return value * jnp.expm1(step) - shape * step

    def by_quadrature() -> tuple[Array, Array]:
        return _tails(fall, gap, value, density, at_start, at_end)[:2]

    def by_series() -> tuple[Array, Array]:
        return gammainc(shape, given), gammaincc(shape, given)

    large = shape > LARGEST_PLAIN_SHAPE[shape.dtype.itemsize]
    below, above = if_any_on_cpu(large, by_quadrature, by_series)
    return Tails(below, above, density)


def beta_tails(first: ArrayLike, second: ArrayLike, part: ArrayLike, rest: ArrayLike) -> Tails:
    """Of Beta(first, second), at part / (part + rest), which itself might round to 1."""
    first, second, part, rest = _floats(first, second, part, rest)
    at_start, at_end = (part <= 0) | (rest == np.inf), (rest <= 0) | (part == np.inf)
    part, rest = (jnp.where(at_start | at_end, 1, each) for each in (part, rest))
    part, rest, both = part / (part + rest), rest / (part + rest), first + second
    gap = second * part - first * rest
    log_density = stirling(both) - stirling(first) - stirling(second)
    log_density += jnp.log(first * (second / both))
    log_density -= _deviance(first, gap, both * part) + _deviance(second, -gap, both * rest)
    density = jnp.where(at_start | at_end, 0, jnp.exp(log_density))
    # In terms of the smaller share, which has all its digits.
    is_small = part < rest
    share, shape = jnp.where(is_small, part, rest), jnp.where(is_small, first, second)

    def fall(distance: Array) -> Array:
        step = jnp.where((gap > 0) == is_small, distance, -distance)
        bounded = jnp.minimum(step, LARGEST_EXPONENT)
        return both * (jnp.log1p(share * jnp.expm1(bounded)) + (step - bounded)) - shape * step

    return _tails(fall, gap, both * part * rest, density, at_start, at_end)


def _floats(*values: ArrayLike) -> list[Array]:
    return jnp.broadcast_arrays(*(jnp.asarray(value, float_dtype()) for value in values))


def _deviance(shape: Array, gap: Array, value: Array) -> Array:
    return deviance(shape, gap, jnp.log(value / shape))


def _tails(
    fall: Callable[[Array], Array],
    gap: Array,
    curvature: Array,
    density: Array,
    at_start: Array,
    at_end: Array,
) -> Tails:
    """`fall(distance)` is how far the log density drops, away from the mode. At a distance of 0
    its slope is the size of `gap`, which is positive above the mode."""
    size = gap.dtype.itemsize
    span = jax.lax.stop_gradient(jnp.log1p(_reach(fall, jnp.abs(gap), curvature) / BEND))
    nodes, weights = (a.astype(gap.dtype) for a in np.polynomial.legendre.leggauss(NODES[size]))
    # The nodes go last, where XLA vectorises them.
    distances = BEND * jnp.expm1(span[..., None] * (1 + nodes) / 2)
    heights = jnp.exp(-jax.vmap(fall, -1, -1)(distances))
    width = matmul((distances + BEND) * heights, weights) * span / 2
    far = jnp.where(density == 0, 0, jnp.minimum(density * width, 1))
    is_above = at_end | ((gap > 0) & ~at_start)
    return Tails(jnp.where(is_above, 1 - far, far), jnp.where(is_above, far, 1 - far), density)


def _reach(fall: Callable[[Array], Array], slope: Array, curvature: Array) -> Array:
    """The distance beyond which nothing is left, by Newton's method in logs from a parabola's."""
    target = FALL[slope.dtype.itemsize]
    guess = 2 * target / (slope + jnp.hypot(slope, jnp.sqrt(2 * target * curvature)))

    def improve(_: Array, distance: Array) -> Array:
        value, change = jax.jvp(fall, (distance,), (distance,))
        return distance * (target / value) ** (value / change)

    return jax.lax.fori_loop(0, 3, improve, jnp.minimum(guess, 2 * BEND))
