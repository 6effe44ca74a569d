"""Whether a maximum of the likelihood is real, or a regime has collapsed onto a few values."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.chains.durations import DurationChain
from jaxhmm.emissions.gaussian import LinearEmission
from jaxhmm.emissions.hamilton import HamiltonAutoregression
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.fitting.hmm.estimates import GUARD, Rules, fewest_rows

HEALTHY, STUCK_CHANNEL, FEW_ROWS, COLLAPSED, OUT_OF_RANGE = range(5)
# Constant values are a regime if they come in runs, and a collapse if they are scattered.
PERSISTENT = 0.9


class Spread(NamedTuple):
    """The Gaussian parts of an emission: its regimes or, in a mixture, all their components."""

    parts: Any
    variance: Float[Array, "parts channels"]  # of each channel, given those before it
    least: Float[Array, "parts channels"]

    @property
    def at_floor(self) -> Bool[Array, "parts channels"]:
        return self.variance < 4 * self.least


def spread_of(emission: Any, rules: Rules) -> Spread | None:
    if isinstance(emission, GaussianMixture):
        emission = emission.components()
    if isinstance(emission, HamiltonAutoregression):
        emission = emission.uncentred()
    if not isinstance(emission, LinearEmission):
        return None
    noise = emission.linear().noise
    variance = noise.scales() ** 2
    if noise.cov is None:
        return Spread(emission, variance, jnp.broadcast_to(rules.floor, variance.shape))
    given_rest = jnp.diagonal(linalg.inverse_root(noise.cov), axis1=1, axis2=2) ** -2
    return Spread(emission, given_rest, rules.floor + GUARD * variance)


def is_trap(fault: Array) -> Array:
    """Whether the fault is of a kind that a few outlying or repeated values can cause."""
    return (fault == FEW_ROWS) | (fault == COLLAPSED)


def judge(model: Any, occupancy: Float[Array, " regimes"], rules: Rules) -> Array:
    """The model's worst fault, from `HEALTHY` to `COLLAPSED`."""
    emission, regimes, dead = model.emission, len(occupancy), rules.dead
    spread = spread_of(emission, rules)
    if spread is None or regimes == len(spread.variance) == 1:
        few = occupancy.min() < jnp.minimum(1.5, 0.5 * occupancy.mean())
        return jnp.where(few, FEW_ROWS, HEALTHY)
    noise = "emission.sd" if spread.parts.cov is None else "emission.cov"
    own = not any(noise in masks and masks[noise].all() for masks in (rules.held, rules.shared))
    stay, rows = jnp.zeros(len(spread.variance)), occupancy
    if isinstance(emission, GaussianMixture):
        rows = (occupancy[:, None] * emission.weights).ravel()
    elif isinstance(model.chain, DurationChain):
        stay = 1 - 1 / model.chain.expected_durations
    else:
        typical = jnp.zeros((model.chain.n_covariates, 1))
        stay = jnp.exp(jnp.diagonal(model.chain.log_transitions(typical)[..., 0]))

    enough = jnp.minimum(fewest_rows(spread.parts) + 1 if own else 1.5, 0.5 * rows.mean())
    few = (
        (occupancy < 1.5).any() if isinstance(emission, GaussianMixture) else (rows < enough).any()
    )
    stuck = spread.at_floor & ~dead & (own | ~spread.at_floor.all(0))
    constant = (stuck | dead).all(1) & stuck.any(1)
    # A handful of scattered rows that happen to lie close together: a spurious maximum.
    log_scale = jnp.sum(jnp.where(dead, 0, jnp.log(spread.variance)), 1) / jnp.maximum(
        2 * jnp.sum(~dead), 1
    )
    narrow = log_scale < jnp.sum(rows * log_scale) / rows.sum() - jnp.log(20)
    spurious = own & narrow & (rows > 0.5) & (rows < 6 * fewest_rows(spread.parts)) & (stay < 0.5)
    collapsed = (constant & (stay < PERSISTENT) & (rows > 0.5)) | spurious
    return jnp.select(
        [collapsed.any(), few, (stuck.any(1) & ~constant).any()],
        [COLLAPSED, FEW_ROWS, STUCK_CHANNEL],
        HEALTHY,
    )
