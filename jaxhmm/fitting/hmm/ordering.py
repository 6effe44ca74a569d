"""The order in which a fit numbers its regimes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxhmm.emissions.gaussian import LinearEmission
from jaxhmm.emissions.hamilton import HamiltonAutoregression


def sorting_order(emission: Any, sort_by: str) -> Array:
    """The regimes by the first channel's level or variance; "either" takes the wider gap."""
    if isinstance(emission, LinearEmission):
        centred = isinstance(emission, HamiltonAutoregression)
        form = (emission.uncentred() if centred else emission).linear()  # type: ignore[attr-defined]
        shift, variance = form.intercept[:, 0], form.noise.scales()[:, 0] ** 2
        pull = jnp.maximum(1 - form.ar[:, :, 0, 0].sum(1), 0.02)
        level = shift if centred else shift / pull
    else:
        level, variance = (part[:, 0] for part in emission.moments(jnp.zeros(emission.n_exog)))
        shift = level
    by_level, by_variance = jnp.argsort(level), jnp.argsort(variance)
    if sort_by != "either":
        return by_level if sort_by == "level" else by_variance
    # The two terms of the Bhattacharyya distance, summed over all pairs of regimes.
    both = variance + variance[:, None] + 1e-30
    level_gap = jnp.sum((shift - shift[:, None]) ** 2 / (4 * both))
    variance_gap = jnp.sum(jnp.log(both / (2 * jnp.sqrt(variance * variance[:, None]) + 1e-30))) / 2
    return jnp.where(level_gap >= variance_gap, by_level, by_variance)
