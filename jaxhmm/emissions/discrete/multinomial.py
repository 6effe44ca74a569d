"""A row of counts, given its total."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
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
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import COUNT, Blueprint, Emission, Support, Traits, sum_observed
from jaxhmm.emissions.continuous.incomplete import beta_tails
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

    def _rounding(self, window: Window) -> Rounding:
        # Each count is scored as a Poisson one, given the row's own total.
        counts = window.observed * window.y
        scale = counts.sum(0) / self._mass(window.observed)
        sd = jnp.sqrt(self.probs[..., None] * scale[:, None])
        return Rounding.of(counts / sd - sd, sd)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return jax.random.multinomial(key, self._total, self.probs[regime], dtype=self.probs.dtype)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        mean = self._total * self.probs
        return mean, mean * _others(self.probs)

    def _sampled_tails(self, y: Array) -> tuple[Array, Array, Array]:
        count = jnp.floor(y)
        return _binomial_tails(count, self._total - count, self.probs)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._sampled_tails(y)[0]

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        up_to, _, density = self._sampled_tails(y)
        found = (y - self._total * self.probs) * up_to + density
        return jnp.where(y < 1, jnp.maximum(y, 0) * up_to, found)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        # Given the row's own total, where `cdf` is of the rows that `sample` draws.
        observed = COUNT.contains(y)
        rest = _others(jnp.where(observed, y, 0))
        counts, rests = jnp.stack([y, y - 1])[:, None], jnp.stack([rest, rest + 1])[:, None]
        below, above, _ = _binomial_tails(counts, rests, observed * self.probs)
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


def _others(values: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
    """The sum of the other channels. The total less one that is nearly all of it has no digits."""
    is_largest = values.argmax(-1, keepdims=True) == jnp.arange(values.shape[-1])
    lesser = jnp.sum(jnp.where(is_largest, 0, values), -1, keepdims=True)
    return jnp.where(is_largest, lesser, values.sum(-1, keepdims=True) - values)


def _binomial_tails(count: Array, rest: Array, probs: Array) -> tuple[Array, Array, Array]:
    """Of count + rest events, the probabilities that up to `count` fall in each channel, and that
    more do; and rest * probs * P(count). `probs` need not sum to 1."""
    inside = (count >= 0) & (rest > 0)
    shapes = jnp.where(inside, count + 1, 1), jnp.where(inside, rest, 1)
    above, up_to, density = beta_tails(*shapes, probs, _others(probs))
    up_to, above = jnp.where(inside, up_to, count >= 0), jnp.where(inside, above, count < 0)
    return up_to, above, inside * density
