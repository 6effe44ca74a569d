"""Random Fourier features: Ajirak et al. (2024), equation 9, after a constant and a line.

Throughout the particle engine a matrix holds one point per column, so that elementwise
work runs along the long axis.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Array, Float

AnyArray: TypeAlias = Any
"""NumPy's where the data is concrete, so that nothing is compiled, and JAX's where it is traced."""


def library(array: AnyArray) -> Any:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return array.__array_namespace__()


def cos_turns(turns: Array) -> Array:
    """Return cos(2 pi turns), to rounding. Unlike `jnp.cos`, it is vectorised on a CPU."""
    angle = 2 * math.pi * (0.25 - abs(turns - turns.round()))
    square = angle * angle
    # The sine's Taylor series, on a quarter turn either side of zero.
    terms = 11 if turns.dtype == np.float64 else 6
    series = 0.0
    for power in reversed(range(terms)):
        series = series * square + (-1) ** power / math.factorial(2 * power + 1)
    return series * angle


def make_basis(
    frequencies: Float[AnyArray, "waves latent"], length_scale: Float[Array, ""] | float
) -> Float[Array, "features latent"]:
    """Return the slope of each feature's argument: a constant, the point, sines and cosines."""
    xp, latent = library(frequencies), frequencies.shape[1]
    turns = frequencies / (2 * math.pi * math.sqrt(latent / 2) * length_scale)
    return xp.concatenate([xp.eye(1 + latent, latent, -1, dtype=turns.dtype), turns, turns])


def features(
    basis: Float[Array, "features latent"], points: Float[AnyArray, "latent points"]
) -> Float[Array, "features points"]:
    """Return [1, x, sin(x W) / sqrt(J), cos(x W) / sqrt(J)] for each point x."""
    size, latent = basis.shape
    waves = (size - 1 - latent) // 2
    index = np.arange(size)[:, None]
    is_wave = index > latent
    # A sine is a cosine delayed by a quarter turn, so one fused loop yields every feature.
    offset = (index == 0) - 0.25 * (is_wave & (index <= latent + waves))
    argument = offset.astype(points.dtype)
    for axis in range(latent):
        argument = argument + basis[:, axis, None] * points[axis]
    if not waves:
        return argument
    return library(argument).where(is_wave, cos_turns(argument) / math.sqrt(waves), argument)
