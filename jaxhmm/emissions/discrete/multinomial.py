"""A row of counts, given its total."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import is_traced, matmul, safe_log
from jaxhmm.core.constraints import positive, simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import (
    FEWEST_EVENTS,
    UNRESTRICTED,
    FitContext,
    SummaryLine,
    column_name,
    share_step,
    shares,
)
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.emissions.base import COUNT, Blueprint, Emission, Support, Traits, sum_observed
from jaxhmm.emissions.discrete.regression import TINY, WEAK_EVENTS, lacking
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
)
from jaxhmm.emissions.special import log_factorial, log_poisson, moderate_log, stirling, summed_logs
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names


class ChannelCounts(NamedTuple):
    events: Float[Array, "regimes channels"]
    trials: Float[Array, "regimes channels"]  # times `probs`, the events that were expected


class Multinomial(Emission):
    """A row of counts, given its total: each event falls in channel d with probability probs[d].

    A row with missing channels is scored given the total of the others.

    Args:
        probs: (K, D); each row sums to 1.
        total: The total of the rows that are sampled or forecast; by default 1. A fit sets it to
            the median total. No likelihood depends on it.

    Examples:
        >>> jh.Multinomial([[0.7, 0.2, 0.1], [0.2, 0.2, 0.6]], total=20).n_channels
        3
    """

    probs: Any = parameter(simplex)
    total: Any = parameter(positive, trainable=False, default=None)

    def __check_init__(self) -> None:
        if self.probs.ndim != 2 or self.probs.shape[1] < 2 or not self.probs.size:
            raise ValueError(
                f"`probs` has shape {self.probs.shape}, but must be (K, D) for D of at least 2."
            )
        check_shape("total", self.total, "one number", ())
        if not (self.total is None or is_traced(self.total)) and np.asarray(self.total) % 1:
            raise ValueError(f"`total` must be a whole number, not {float(self.total):g}.")

    @property
    def n_channels(self) -> int:
        return self.probs.shape[1]

    @property
    def support(self) -> tuple[Support, ...]:
        return (COUNT,) * self.n_channels

    @property
    def _total(self) -> Array:
        return jnp.ones((), self.probs.dtype) if self.total is None else self.total

    def _mass(self, observed: Array) -> Float[Array, "regimes rows"]:
        """The probability of the channels that are observed; 1 where they have none."""
        mass = matmul(self.probs, observed.astype(self.probs.dtype))
        return jnp.where(mass > 0, mass, 1)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        counts, logs = window.observed * window.y, safe_log(self.probs)
        total, mass = counts.sum(0), self._mass(window.observed)
        if counts.dtype == jnp.float64:
            fixed = log_factorial(total) - log_factorial(counts).sum(0)
            table = summed_logs(logs, counts) - total * moderate_log(mass) + fixed
        else:  # as Poisson counts over their total's probability, in which nothing cancels
            least = jnp.maximum(total, 1)
            scale = (least / mass)[:, None]
            means, log_means = self.probs[..., None] * scale, logs[..., None] + jnp.log(scale)
            table = sum_observed(log_poisson(counts, means, log_means), window) + stirling(least)
        return jnp.where(COUNT.contains(counts).all(0), jnp.where(total > 0, table, 0), -jnp.inf)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return jax.random.multinomial(key, self._total, self.probs[regime], dtype=self.probs.dtype)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        mean = self._total * self.probs
        return mean, mean * (1 - self.probs)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return _binomial_tails(jnp.floor(y), self._total, self.probs)[0]

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        fewer = _binomial_tails(jnp.floor(y) - 1, self._total - 1, self.probs)[0]
        return y * self.cdf(y, lags, exog) - self._total * self.probs * fewer

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        # Given the row's own total, where `cdf` is of the rows that `sample` draws.
        observed = COUNT.contains(y)
        probs = jnp.minimum(observed * self.probs / self._mass(observed[:, None]), 1)
        below, above = _binomial_tails(jnp.stack([y, y - 1])[:, None], jnp.sum(observed * y), probs)
        return below.mean(0), above.mean(0)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        if (channels := blueprint.n_channels) < 2:
            raise InputError(
                Option("family", "multinomial"),
                " needs a column of counts for each outcome; for one column of symbols use ",
                Option("family", "categorical"),
                ".",
            )
        probs = np.full((blueprint.n_regimes, channels), 1 / channels)
        if blueprint.values is None:
            return cls(probs)
        totals = blueprint.values().sum(1)
        totals = totals[(totals >= 1) & (totals < np.inf)]
        return cls(probs, np.median(totals).round() if len(totals) else 1)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(options={"family": "multinomial"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _MultinomialEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for channel in range(self.n_channels):
            name = column_name(names.columns, "channel", channel)
            yield SummaryLine(f"P({name})", "probs", (channel,))


class _MultinomialEstimator(EmissionEstimator):
    block: Multinomial

    @property
    def uses_em(self) -> bool:
        return True

    def _counted(self, window: Window, weights: Array) -> ChannelCounts:
        counts = window.observed * window.y
        trials = weights * counts.sum(0) / self.block._mass(window.observed)
        seen = window.observed.astype(counts.dtype)
        return ChannelCounts(matmul(weights, counts.T), matmul(trials, seen.T))

    def _mean_row(self, window: Window) -> Float[Array, " channels"]:
        return jnp.sum(window.observed * window.y, 1) / (window.observed.sum(1) + TINY)

    def _imaginary(self, window: Window) -> Float[Array, "regimes channels"]:
        """The events of the prior's rows."""
        mean, strength = self._mean_row(window), jnp.max(self.context.strength)
        least = mean.sum() * min(WEAK_EVENTS, 1 / self.block.n_channels)
        return (self.block.probs > 0) * (strength * mean + lacking(mean, strength, least))

    def statistics(self, data: Window, weights: Array) -> ChannelCounts:
        events, trials = sum_over_rows(self._counted, data, weights)
        if self.context.strength is None:
            return ChannelCounts(events, trials)
        more = self._imaginary(data)
        return ChannelCounts(events + more, trials + more.sum(1, keepdims=True))

    def _logs(self) -> Array:
        return jnp.log(jnp.where(self.block.probs > 0, self.block.probs, 1))

    def expected(self, statistics: ChannelCounts) -> Array:
        return jnp.sum(statistics.events * self._logs() - statistics.trials * self.block.probs)

    def log_prior(self, data: Window) -> Array:
        return jnp.sum(self._imaginary(data) * self._logs())

    def maximise(self, statistics: ChannelCounts) -> Multinomial:
        block = self.block
        events, trials = (self.context.pooled("probs", sums) for sums in statistics)
        rates = (events + TINY * block.probs) / (trials + TINY)
        return block.replace(probs=shares(rates, block.probs, self.context.is_held("probs", rates)))

    def precondition(self, statistics: ChannelCounts, gradient: Free) -> Free:
        return {"probs": share_step(gradient["probs"], statistics.events, self.block.probs)}

    def start(self, window: Window, weights: Array, draw: Array) -> Multinomial:
        events = matmul(weights, (window.observed * window.y).T) + 0.5
        held = self.context.is_held("probs", events)
        return self.block.replace(probs=shares(events, self.block.probs, held))

    def weak_prior(self, window: Window, weights: Array) -> Array:
        block = self.block
        trials = self.context.pooled("probs", sum_over_rows(self._counted, window, weights).trials)
        rare = (trials * block.probs < FEWEST_EVENTS) & (block.probs > 0)
        strength = WEAK_EVENTS * block.n_channels / jnp.maximum(self._mean_row(window).sum(), 1)
        off = (rare & ~self.context.is_held("probs", rare)).any()
        return jnp.full(block.n_channels, strength * off)


def _binomial_tails(count: Array, total: Array, probs: Array) -> tuple[Array, Array]:
    """The probabilities of up to `count`, and of more."""
    inside = (count >= 0) & (count < total)
    more, rest = jnp.where(inside, count + 1, 1), jnp.where(inside, total - count, 1)
    below, above = betainc(rest, more, 1 - probs), betainc(more, rest, probs)
    return jnp.where(inside, below, count >= 0), jnp.where(inside, above, count < 0)
