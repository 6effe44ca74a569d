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
    FitContext,
    SummaryLine,
    column_name,
    share_step,
    shares,
)
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.emissions.base import COUNT, Blueprint, Support, TableEmission, sum_observed
from jaxhmm.emissions.discrete.regression import TINY, WEAK_EVENTS, lacking
from jaxhmm.emissions.special import log_factorial, log_poisson, moderate_log, stirling, summed_logs
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names


class ChannelCounts(NamedTuple):
    events: Float[Array, "regimes channels"]
    trials: Float[Array, "regimes channels"]  # times `probs`, the events that were expected


class Multinomial(TableEmission):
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

    def moments(self, exog: Array) -> tuple[Array, Array]:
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

    def options(self) -> dict[str, Any]:
        return {"family": "multinomial"}

    @property
    def uses_em(self) -> bool:
        return True

    def _counted(self, window: Window, weights: Array) -> ChannelCounts:
        counts = window.observed * window.y
        trials = weights * counts.sum(0) / self._mass(window.observed)
        seen = window.observed.astype(counts.dtype)
        return ChannelCounts(matmul(weights, counts.T), matmul(trials, seen.T))

    def _mean_row(self, window: Window) -> Float[Array, " channels"]:
        return jnp.sum(window.observed * window.y, 1) / (window.observed.sum(1) + TINY)

    def _imaginary(self, window: Window, context: FitContext) -> Float[Array, "regimes channels"]:
        """The events of the prior's rows."""
        mean, strength = self._mean_row(window), jnp.max(context.strength)
        least = mean.sum() * min(WEAK_EVENTS, 1 / self.n_channels)
        return (self.probs > 0) * (strength * mean + lacking(mean, strength, least))

    def statistics(self, data: Window, weights: Array, context: FitContext) -> ChannelCounts:
        events, trials = sum_over_rows(self._counted, data, weights)
        if context.strength is None:
            return ChannelCounts(events, trials)
        more = self._imaginary(data, context)
        return ChannelCounts(events + more, trials + more.sum(1, keepdims=True))

    def _logs(self) -> Array:
        return jnp.log(jnp.where(self.probs > 0, self.probs, 1))

    def expected(self, statistics: ChannelCounts) -> Array:
        return jnp.sum(statistics.events * self._logs() - statistics.trials * self.probs)

    def log_prior(self, data: Window, context: FitContext) -> Array:
        return jnp.sum(self._imaginary(data, context) * self._logs())

    def maximise(self, statistics: ChannelCounts, context: FitContext) -> Self:
        events, trials = (context.pooled("probs", sums) for sums in statistics)
        rates = (events + TINY * self.probs) / (trials + TINY)
        return self.replace(probs=shares(rates, self.probs, context.is_held("probs", rates)))

    def precondition(self, statistics: ChannelCounts, gradient: Free, context: FitContext) -> Free:
        return {"probs": share_step(gradient["probs"], statistics.events, self.probs)}

    def start(self, window: Window, weights: Array, draw: Array, context: FitContext) -> Self:
        events = matmul(weights, (window.observed * window.y).T) + 0.5
        return self.replace(probs=shares(events, self.probs, context.is_held("probs", events)))

    def weak_prior(self, window: Window, weights: Array, context: FitContext) -> Array:
        trials = context.pooled("probs", sum_over_rows(self._counted, window, weights).trials)
        rare = (trials * self.probs < FEWEST_EVENTS) & (self.probs > 0)
        strength = WEAK_EVENTS * self.n_channels / jnp.maximum(self._mean_row(window).sum(), 1)
        return jnp.full(self.n_channels, strength * (rare & ~context.is_held("probs", rare)).any())

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for channel in range(self.n_channels):
            name = column_name(names.columns, "channel", channel)
            yield SummaryLine(f"P({name})", "probs", (channel,))


def _binomial_tails(count: Array, total: Array, probs: Array) -> tuple[Array, Array]:
    """The probabilities of up to `count`, and of more."""
    inside = (count >= 0) & (count < total)
    more, rest = jnp.where(inside, count + 1, 1), jnp.where(inside, total - count, 1)
    below, above = betainc(rest, more, 1 - probs), betainc(more, rest, probs)
    return jnp.where(inside, below, count >= 0), jnp.where(inside, above, count < 0)
