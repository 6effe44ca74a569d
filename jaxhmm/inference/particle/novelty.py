"""The probability that a row comes from a class that training never showed.

A second hidden chain has two states. In one, a row follows the model's own predictive distribution.
In the other it follows a background that knows no class: its state lies anywhere among the training
rows, or takes a random step from the last. The chain only reads the model's densities, so it
changes no class probability.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.platform import by_platform
from jaxhmm.core.constraints import fraction
from jaxhmm.core.engine import Length
from jaxhmm.core.parameters import Block, parameter

# The background is an even mixture of Student t distributions. The squared scale of the first is
# this multiple of the training states' variance. The others are random walks, with these steps in
# units of the states' sd.
BACKGROUND_DOF, BACKGROUND_VARIANCE = 4.0, 2.0
WALK_STEPS = (0.1, 0.3)
# How much likelier an unknown class is to give an extreme value than a known one.
EXTREME_RATIO = 1e4
# A row's evidence is certain long before this, and the products below stay within float32.
LARGEST_LOG_RATIO = 30.0

PerRow = Float[Array, " rows"]


class Novelty(Block):
    """The chain behind `.novelty`.

    If the model is right, the expected odds of novelty are `onset / (1 - persistence)`, which so
    bounds the share of rows at which it exceeds 0.5.

    Args:
        onset: The probability that an unknown class starts at a row.
        persistence: The probability that it goes on for another row.
    """

    onset: Float[Any, ""] = parameter(fraction, trainable=False, default=0.001)
    persistence: Float[Any, ""] = parameter(fraction, trainable=False, default=0.9)

    def stationary(self) -> Float[Array, ""]:
        """The probability before any row."""
        return self.onset / (self.onset + 1 - self.persistence)

    def _predicted(self, novelty: Array) -> Array:
        return self.onset + (self.persistence - self.onset) * novelty

    def step(self, before: Array, log_ratio: Array) -> Array:
        """The probability after one more row."""
        return _updated(self._predicted(before), log_ratio)

    def _filtered(self, before: Array, log_ratios: PerRow) -> PerRow:
        def in_turn(before: Array, log_ratios: Array) -> Array:
            return jax.lax.scan(lambda *given: (self.step(*given),) * 2, before, log_ratios)[1]

        def in_parallel(before: Array, log_ratios: Array) -> Array:
            # [t, i, j]: from state i to state j and row t, up to a factor.
            novel = jnp.stack([self.onset, self.persistence])
            operators = jnp.stack(
                jnp.broadcast_arrays(1 - novel, novel * jnp.exp(log_ratios)[:, None]), -1
            )
            products = jax.lax.associative_scan(_product, operators)
            mass = (1 - before) * products[:, 0] + before * products[:, 1]
            return mass[:, 1] / (mass[:, 0] + mass[:, 1])

        return by_platform(before, log_ratios, cpu=in_turn, accelerator=in_parallel)

    def run(
        self, before: Array, log_ratios: PerRow, length: Length, smooth: bool
    ) -> tuple[Float[Array, ""], PerRow]:
        """The probability to resume from, and each row's: given the earlier rows, or given all."""
        log_ratios = jnp.where(jnp.arange(len(log_ratios)) < length, log_ratios, 0)
        filtered = self._filtered(before, log_ratios)
        last = jnp.where(length > 0, filtered[length - 1], before)
        if not smooth:
            return last, filtered
        # A chain of two states is reversible, so the same filter reads the later rows.
        prior = self.stationary()
        later = jnp.append(self._filtered(prior, log_ratios[::-1])[-2::-1], prior)[: len(filtered)]
        gain = jax.scipy.special.logit(self._predicted(later)) - jax.scipy.special.logit(prior)
        return last, _updated(filtered, jnp.where(prior > 0, gain, 0))


def log_ratio(log_background: Array, log_predictive: Array, extreme: Bool[Array, "..."]) -> Array:
    """Each row's evidence for an unknown class. `extreme` marks rows with an extreme value."""
    ratio = log_background - log_predictive
    ratio = jnp.where(extreme, jnp.maximum(ratio, math.log(EXTREME_RATIO)), ratio)
    return jax.lax.stop_gradient(jnp.clip(ratio, -LARGEST_LOG_RATIO, LARGEST_LOG_RATIO))


def _updated(prior: Array, log_ratio: Array) -> Array:
    mass = prior * jnp.exp(log_ratio)
    return mass / (mass + (1 - prior))


def _product(first: Array, second: Array) -> Array:
    product = first[:, :, :1] * second[:, None, 0] + first[:, :, 1:] * second[:, None, 1]
    return product / sum(product[:, i, j, None, None] for i in (0, 1) for j in (0, 1))
