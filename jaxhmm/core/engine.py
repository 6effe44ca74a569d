"""What an engine gives: array maths for one series. Batching and checks are done around it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import select
from jaxhmm.core.distributions import Ask, Asking, Draws, of_running_sums
from jaxhmm.core.validity import blocks
from jaxhmm.inputs.lag_gaps import Gaps
from jaxhmm.inputs.series import Rows

Belief = Any
"""An engine's memory: `Block`s and plain arrays. Keep a random key as `jax.random.key_data`."""

Length = Int[Array, ""]
"""How many rows are real. The rest are blank padding, which must leave the belief as it is."""

# Quantiles from this many paths have a standard error of at most 0.002 in probability.
FORECAST_PATHS = 2**16
ROW_DRAWS = 2**12  # for each row of `one_step`: at most 0.008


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

    def log_likelihood_to_edges(self, belief: Belief, rows: Rows, length: Length) -> Array:
        """`log_likelihood` for a caller who may ask for its derivative in a probability that is
        exactly 0 or 1. A fit holds those, so it saves that work."""
        return self.log_likelihood(belief, rows, length)

    @property
    def shows_infinity(self) -> bool:
        """Whether an infinite value always spoils the likelihood, which saves looking for one."""
        return False

    @property
    def draws_for_moments(self) -> bool:
        """Whether `moments` takes so many paths that a batch must go one series at a time."""
        return False

    def has_started(self, belief: Belief) -> Bool[Array, ""] | bool:
        """Whether `belief` has seen a row, so that a transition leads into the next."""
        return next((part.started for part in blocks(belief) if hasattr(part, "started")), True)

    def noise(self) -> Float[Array, " channels"] | None:
        """The scale of each channel's noise, against which the data's precision is judged."""
        return None

    def loses_rows(self, belief: Belief, rows: Rows, length: Length) -> Bool[Array, ""] | bool:
        """Whether rounding spoils the density of any row, in a regime narrower than `noise`."""
        return False

    def for_gaps(self, gaps: Gaps) -> Self:
        """This engine without the code that such rows do not need."""
        return self

    def upgraded(self, belief: Belief) -> Belief:
        """With what a belief that an earlier release saved does not hold."""
        return belief

    def with_gap(self, belief: Belief, gap: Rows) -> Belief:
        """What a forecast starts from if `gap`, whose rows lack some values, follows `belief`.

        It is asked only of a model whose `Sizes` have an `order`, and not `carries_lags`.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot forecast through a gap.")

    def simulate(
        self,
        belief: Belief,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Float[Array, "horizon regimes"], Any]:
        """Draw `count` paths ahead. `future` is blank, but for its regressors and covariates.

        Returns each step's regime probabilities and `summarise(draws)`, stacked over the steps,
        for equally weighted draws of shape (paths, channels).
        """
        raise NotImplementedError(f"{type(self).__name__} cannot forecast.")

    def moments(self, belief: Belief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        """Future regime probabilities, means and variances; the last two may be `None`."""
        probs, (mean, variance) = self.simulate(belief, future, key, lambda y: Draws(y).moments())
        return probs, mean, variance

    def ahead(self, belief: Belief, future: Rows, key: Array, ask: Ask) -> Any:
        """`ask` of each future row's distribution, stacked."""
        return self.simulate(belief, future, key, lambda y: ask(Draws(y)))[1]

    def summed(self, belief: Belief, future: Rows, key: Array, ask: Ask) -> Any:
        """As `ahead`, of the sums up to each future row."""
        return of_running_sums(self.simulate(belief, future, key, lambda y: y)[1], ask)

    def summed_moments(self, belief: Belief, future: Rows, key: Array) -> tuple[Array, Array]:
        """The means and the variances of those sums."""
        arrays, rest = eqx.partition(self, eqx.is_array)

        @jax.custom_batching.sequential_vmap  # a series' paths take megabytes
        def simulated(arrays: Engine, belief: Belief, future: Rows, key: Array) -> Any:
            engine = eqx.combine(arrays, rest)
            return Engine.summed(engine, belief, future, key, Asking("moments"))

        return simulated(arrays, belief, future, key)

    def one_step(
        self, belief: Belief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        """Each row given only the rows before it: its regime probabilities and log density, and
        `ask` of its distribution, stacked."""

        def advance(belief: Belief, item: tuple[Rows, Array]) -> tuple[Belief, tuple]:
            row, number = item
            blank = Rows(jnp.full_like(row.y, jnp.nan), row.exog, row.covariates)
            future, own = jax.tree.map(lambda a: a[None], blank), jax.random.fold_in(key, number)
            found = self.simulate(belief, future, own, lambda y: ask(Draws(y)), ROW_DRAWS)
            probs, answer = jax.tree.map(lambda array: array[0], found)
            belief, estimate = self.step(belief, row)
            return belief, (Estimate(probs, estimate.log_predictive), answer)

        return jax.lax.scan(advance, belief, (rows, jnp.arange(len(rows.y))))[1]

    def sample(self, key: Array, future: Rows) -> tuple[Int[Array, " rows"], Array]:
        """Draw regimes and values for a new series, as long as `future`."""
        raise NotImplementedError(f"{type(self).__name__} cannot be sampled.")

    def sample_from(self, belief: Belief, key: Array, future: Rows) -> tuple[Array, Array]:
        """As `sample`, for the rows that follow `belief`."""
        raise NotImplementedError(f"{type(self).__name__} cannot be sampled from a state.")
