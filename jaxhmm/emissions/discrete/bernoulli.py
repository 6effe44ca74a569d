"""Channels of two values."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import float_dtype, safe_log
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.constraints import probability
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, column_name
from jaxhmm.core.parameters import parameter, static
from jaxhmm.emissions.base import Blueprint, Support, Traits
from jaxhmm.emissions.discrete.regression import (
    WEAK_EVENTS,
    DiscreteRegression,
    RegressionEstimator,
    check_distinct,
    lacking,
)
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
)
from jaxhmm.emissions.special import FEWEST_IN_A_PRODUCT, softplus, summed_logs
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Names

# A value survives a change of precision if it may be off by this share of itself.
ROUNDING = 2.0**-22


class Bernoulli(DiscreteRegression):
    """1 with probability `probs`, and otherwise 0. Regressors add to the logit.

    Args:
        probs: (K,), or (K, D) for D independent channels.
        exog: The coefficients of E regressors, with one more axis: (K, E) or (K, D, E).
        values: The two values in place of 0 and 1, such as `(-1, 1)`, or a pair for each channel.
            `probs` is of the second. A fit takes them from the data.

    Examples:
        >>> jh.Bernoulli(probs=[0.5, 0.5], exog=[[3.0], [0.2]]).n_exog
        1
    """

    _level = "probs"

    probs: Any = parameter(probability)
    exog: Any = parameter(role="slope", default=None)
    values: tuple | None = static(default=None)

    def __check_init__(self) -> None:
        self._check_shapes()
        if self.values is None:
            return
        given = np.asarray(self.values)
        fits = given.shape in ((2,), (self.n_channels, 2)) and given.dtype.kind in "iuf"
        if not (fits and np.isfinite(given).all() and np.diff(given).all()):
            raise ValueError("`values` must be two different numbers, or a pair for each channel.")

    @property
    def _pairs(self) -> np.ndarray:
        """(channels, 2)."""
        return np.broadcast_to(np.asarray(self.values or (0, 1), float), (self.n_channels, 2))

    def _values(self) -> tuple[np.ndarray, np.ndarray]:
        for pair in self._pairs if self.values else ():
            check_distinct("values", pair.tolist())
        first, second = self._pairs.T.astype(float_dtype())
        return first, second

    @property
    def support(self) -> tuple[Support, ...]:
        def of(first: float, second: float) -> Support:
            def contains(y: Any) -> Any:
                return _is(y, first, second) | _is(y, second, first)

            return Support(f"{first:.10g} or {second:.10g}", contains, discrete=True)

        return tuple(of(*pair) for pair in self._pairs.tolist())

    def _flags(self, y: Float[Array, "channels rows"]) -> tuple[Array, Array]:
        """Where the first value is, and where the second."""
        first, second = (value[:, None] for value in self._values())
        return _is(y, first, second), _is(y, second, first)

    def _events(self, y: Array) -> Array:
        return self._flags(y)[1][:, None].astype(y.dtype)

    def _link(self, mean: Array) -> Array:
        return safe_log(mean) - safe_log(1 - mean)

    def _means(self, links: Array) -> Array:
        return jax.nn.sigmoid(links)

    def _cumulant(self, links: Array) -> Array:
        return softplus(links)

    def _logs(self) -> tuple[Array, Array]:
        """Of the two values' probabilities without regressors, (regimes, channels)."""
        probs = self._levels[..., 0]
        certain = probs == 1
        return jnp.where(certain, -jnp.inf, jnp.log1p(-probs * ~certain)), safe_log(probs)

    def _terms(self, window: Window) -> Array:
        first, second = self._flags(window.y)
        if self.exog is None:
            no, yes = (logs[..., None] for logs in self._logs())
            terms = jnp.where(second, yes, no)
        else:
            links = self._links(window.exog)[:, :, 0]
            terms = -softplus(jnp.where(second, -links, links))
        return jnp.where(first | second, terms, -jnp.inf)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        if self.exog is not None or min(window.y.shape) < FEWEST_IN_A_PRODUCT:
            return super().log_table(window)
        first, second = (flags & window.observed for flags in self._flags(window.y))
        counts = jnp.concatenate([first, second]).astype(window.y.dtype)
        table = summed_logs(jnp.concatenate(self._logs(), 1), counts)
        return jnp.where(jnp.any(window.observed & ~first & ~second, 0), -jnp.inf, table)

    def _chances(self, exog: Float[Array, " regressors"]) -> tuple[Array, Array]:
        """Of the two values, (regimes, channels)."""
        if self.exog is None:
            return 1 - self._levels[..., 0], self._levels[..., 0]
        links = self._links(exog[:, None])[..., 0, 0]
        return jax.nn.sigmoid(-links), jax.nn.sigmoid(links)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        first, second = self._values()
        return jnp.where(jax.random.bernoulli(key, self._chances(exog)[1][regime]), second, first)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        (no, yes), (first, second) = self._chances(exog), self._values()
        return no * first + yes * second, no * yes * (second - first) ** 2

    def _split_at(self, y: Array, exog: Array, share: float) -> tuple[Array, Array]:
        """The probabilities below and above `y`, with a `share` of its own below."""
        flags = (flag[:, 0] for flag in self._flags(y[:, None]))
        passed = [jnp.where(f, share, y > v) for f, v in zip(flags, self._values(), strict=True)]
        no, yes = self._chances(exog)
        return no * passed[0] + yes * passed[1], no * (1 - passed[0]) + yes * (1 - passed[1])

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._split_at(y, exog, 1.0)[0]

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        (no, yes), (first, second) = self._chances(exog), self._values()
        return no * jnp.maximum(y - first, 0) + yes * jnp.maximum(y - second, 0)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._split_at(y, exog, 0.5)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        pairs = [(0.0, 1.0)] if blueprint.values is None else _pairs_in(blueprint.values())
        values: Any = pairs if len(set(pairs)) > 1 else None if pairs[0] == (0, 1) else pairs[0]
        return cls(np.full(blueprint.shape, 0.5), blueprint.exog(blueprint.shape), values)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(options={"family": "bernoulli"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _BernoulliEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in super().summary_lines(names):
            if line.path != "probs":
                yield line
                continue
            channel = (*line.entry, 0)[0]
            words, value = names.alphabets and names.alphabets[channel], self._pairs[channel, 1]
            event = words[-1] if words else f"{value:.10g}"
            if self.n_channels > 1:
                event = f"{column_name(names.columns, 'channel', channel)} is {event}"
            label = f"intercept, logit of P({event})" if self.n_exog else f"P({event})"
            yield line._replace(label=label, against=bool(self.n_exog))


class _BernoulliEstimator(RegressionEstimator):
    block: Bernoulli

    def _highest(self, dtype: np.dtype) -> Any:
        return 1 - jnp.finfo(dtype).eps

    def _variances(self, means: Array) -> Array:
        return means * (1 - means)

    def _careful_scores(self, window: Window, weights: Array, events: Array, plain: Array) -> Array:
        # Where the second value is nearly certain, the first one's rows must be counted apart.
        firsts = window._replace(observed=window.observed & self.block._flags(window.y)[0])
        others, links = self._amounts(firsts, weights, None)[1], self.block._links(window.exog)
        return events * jax.nn.sigmoid(-links) - others * jax.nn.sigmoid(links)

    def _topped_up(self, frequency: Array, strength: Array) -> tuple[Array, Array]:
        ones, zeros = (lacking(f, strength, WEAK_EVENTS) for f in (frequency, 1 - frequency))
        return ones, ones + zeros

    def _weak_strength(self, frequency: Array) -> Array:
        return super()._weak_strength(jnp.minimum(frequency, 1 - frequency))

    def conjugate(self) -> Conjugate | None:
        def count(window: Window, weights: Array) -> Array:
            ones, rows = self._sums(window, weights)
            return jnp.concatenate([ones, jnp.maximum(rows - ones, 0)], -1)

        return self._dirichlet(count)


def _is(y: Any, value: Any, other: Any) -> Any:
    return abs(y - value) <= np.minimum(ROUNDING * abs(value), abs(value - other) / 4)


def _pairs_in(rows: np.ndarray) -> list[tuple[float, float]]:
    """Each channel's commonest two values. The check of the support then names any third."""

    def commonest(values: np.ndarray) -> list[float]:
        distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        return sorted(distinct[np.argsort(-counts, kind="stable")[:2]].astype(float).tolist())

    found = []
    for column in rows.T:
        pair = commonest(column)
        if len(pair) < 2:  # it goes with the other channels, or with a usual pair
            usual = commonest(rows), [0.0, 1.0], [-1.0, 1.0], sorted([0.0, *pair])
            pair = next(each for each in usual if len(each) == 2 and set(pair) <= set(each))
        found.append((pair[0], pair[1]))
    return found
