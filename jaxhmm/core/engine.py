"""What an engine gives: array maths for one series. Batching and checks are done around it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import select
from jaxhmm.core.validity import blocks
from jaxhmm.inputs.series import Rows

Belief = Any
"""An engine's memory: `Block`s and plain arrays. Keep a random key as `jax.random.key_data`."""

Length = Int[Array, ""]
"""How many rows are real. The rest are blank padding, which must leave the belief as it is."""

# Quantiles from this many paths have a standard error of at most 0.002 in probability.
FORECAST_PATHS = 2**16


class Estimate(NamedTuple):
    """An engine's answer for one row or, stacked, for each row of a series.

    `log_predictive` is 0 for a row with no evidence and -inf for an impossible one. What follows
    an impossible row, or lies in the padding, is ignored.
    """

    probs: Float[Array, "... regimes"]
    log_predictive: Float[Array, "..."]
    extras: dict[str, Array] | None = None  # they become attributes of the Posterior


class Engine(eqx.Module):
    """`init` and `step` define a filter. The rest are its schedules, to replace where it pays."""

    @abc.abstractmethod
    def init(self, key: Array) -> Belief:
        """The belief before any row."""

    @abc.abstractmethod
    def step(self, belief: Belief, row: Rows) -> tuple[Belief, Estimate]:
        """Absorb one row."""

    def filter(self, belief: Belief, rows: Rows, length: Length) -> tuple[Belief, Estimate]:
        def advance(belief: Belief, item: tuple[Rows, Array]) -> tuple[Belief, Estimate]:
            after, estimate = self.step(belief, item[0])
            return select(item[1], after, belief), estimate

        return jax.lax.scan(advance, belief, (rows, jnp.arange(len(rows.y)) < length))

    @abc.abstractmethod
    def smooth(self, belief: Belief, rows: Rows, length: Length) -> tuple[Belief, Estimate]:
        """As `filter`, with probabilities given the whole series."""

    def log_likelihood(self, belief: Belief, rows: Rows, length: Length) -> Float[Array, "..."]:
        """Each row's log predictive density or, to save memory, just their sum."""
        return self.filter(belief, rows, length)[1].log_predictive

    @property
    def shows_infinity(self) -> bool:
        """Whether an infinite value always spoils the likelihood, which saves looking for one."""
        return False

    def has_started(self, belief: Belief) -> Bool[Array, ""] | bool:
        """Whether `belief` has seen a row, so that a transition leads into the next."""
        return next((part.started for part in blocks(belief) if hasattr(part, "started")), True)

    def noise(self) -> Float[Array, " channels"] | None:
        """The scale of each channel's noise, against which the data's precision is judged."""
        return None

    def simulate(
        self, belief: Belief, future: Rows, key: Array, summarise: Callable[[Array], Any]
    ) -> tuple[Float[Array, "horizon regimes"], Any]:
        """Draw paths ahead. `future` has the regressors and covariates, and `y` where it is known.

        Returns each step's regime probabilities and `summarise(draws)`, stacked over the steps,
        for equally weighted draws of shape (paths, channels).
        """
        raise NotImplementedError(f"{type(self).__name__} cannot forecast.")

    def moments(self, belief: Belief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        """Future regime probabilities, means and variances; the last two may be `None`."""
        probs, (mean, variance) = self.simulate(
            belief, future, key, lambda y: (y.mean(0), y.var(0))
        )
        return probs, mean, variance

    def sample(self, key: Array, future: Rows) -> tuple[Int[Array, " rows"], Array]:
        """Draw regimes and values for a new series, as long as `future`."""
        raise NotImplementedError(f"{type(self).__name__} cannot be sampled.")
