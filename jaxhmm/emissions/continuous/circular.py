"""Means and spreads of channels that hold angles.

The mean of an angle is its mean direction. Its variance is -2 log R for a mean resultant length R,
which is the usual variance where the angles lie close together.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.constraints import wrapped
from jaxhmm.emissions.base import REAL, Support

ANGLE = Support("an angle in radians", REAL.contains)


def circular_channels(emission: Any) -> np.ndarray:
    """Whether each channel holds angles."""
    return np.array([support is ANGLE for support in emission.support])


def mixed_moments(
    probs: Float[Array, "... parts channels"], mean: Array, variance: Array, circular: np.ndarray
) -> tuple[Float[Array, "... channels"], Float[Array, "... channels"]]:
    """The mean and the variance of a mixture, from those of its parts."""
    centre = jnp.sum(probs * mean, -2)
    spread = jnp.sum(probs * (variance + (mean - centre[..., None, :]) ** 2), -2)
    if not circular.any():
        return centre, spread
    length = jnp.exp(-variance / 2)
    direction = jnp.arctan2(*(jnp.sum(probs * length * f(mean), -2) for f in (jnp.sin, jnp.cos)))
    off = 2 * length * jnp.sin((mean - direction[..., None, :]) / 2) ** 2
    shortfall = jnp.minimum(jnp.sum(probs * (off - jnp.expm1(-variance / 2)), -2), 1)
    dispersion = -2 * jnp.log1p(-shortfall)
    return jnp.where(circular, direction, centre), jnp.where(circular, dispersion, spread)


def centred(draws: Float[Array, "draws ... channels"], circular: np.ndarray) -> Array:
    """`draws` with each angle within half a turn of their mean direction, as quantiles need."""
    if not circular.any():
        return draws
    direction = jnp.arctan2(jnp.sin(draws).sum(0), jnp.cos(draws).sum(0))
    return jnp.where(circular, direction + wrapped(draws - direction), draws)
