"""Channels of symbols: words, or whole numbers that stand for them."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, is_traced, log_sum_exp, safe_log
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.constraints import simplex
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, column_name, shares
from jaxhmm.core.parameters import check_shape, parameter, static
from jaxhmm.core.paths import Masks
from jaxhmm.emissions.base import COUNT, Blueprint, Support, Traits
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
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names

MOST_INDICATORS = 8  # with more symbols, counting beats a matrix product
MOST_LISTED = 8  # in a message


class Categorical(DiscreteRegression):
    """Symbols 0 to V - 1, with probabilities in proportion to probs * exp(exog x[t]).

    Args:
        probs: (K, V), or (K, D, V) for D independent channels.
        exog: The coefficients of E regressors, with one more axis: (K, V, E) or (K, D, V, E).
        symbols: For each channel, the whole number that each column of `probs` stands for, such
            as `[(10, 20, 40)]`. A column with `None`, or past the end of a short alphabet, is
            unused and must hold zeros. A fit takes them from the data.

    Examples:
        >>> jh.Categorical([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], symbols=[(-1, 0, 1)]).n_regimes
        2
    """

    takes = frozenset({"exog", "n_symbols"})
    _level = "probs"

    probs: Any = parameter(simplex)
    exog: Any = parameter(role="slope", default=None)
    symbols: tuple[tuple[int | None, ...], ...] | None = static(default=None)

    def __check_init__(self) -> None:
        if self.probs.ndim not in (2, 3) or not self.probs.size:
            raise ValueError(
                f"`probs` has shape {self.probs.shape}, but must be (K, V) or (K, D, V)."
            )
        shape = (*self.probs.shape, self.n_exog)
        check_shape("exog", self.exog, "each symbol's coefficients in each regime", shape)
        if self.symbols is None:
            return
        _, channels, count = self._shape
        if len(self.symbols) != channels or not all(_is_alphabet(a, count) for a in self.symbols):
            raise ValueError(
                f"`symbols` must be {channels} list(s), one for each channel, "
                f"of at most {count} different whole numbers."
            )
        if not is_traced(self.probs) and np.reshape(self.probs, self._shape)[:, ~self._used].any():
            raise ValueError("`probs` must be 0 in the columns that have no symbol.")

    @property
    def n_channels(self) -> int:
        return self.probs.shape[1] if self.probs.ndim == 3 else 1

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.n_regimes, self.n_channels, self.probs.shape[-1]

    @property
    def _codes(self) -> np.ndarray:
        """(channels, symbols), with NaN for an unused column."""
        _, channels, count = self._shape
        return _table(self.symbols or [range(count)] * channels, count)

    @property
    def _used(self) -> np.ndarray:
        return ~np.isnan(self._codes)

    @property
    def _values(self) -> np.ndarray:
        for codes in self._codes if self.symbols else ():
            check_distinct("symbols", codes[codes == codes].tolist())
        return np.nan_to_num(self._codes).astype(float_dtype())

    @property
    def support(self) -> tuple[Support, ...]:
        return tuple(_support(codes[codes == codes]) for codes in self._codes)

    def _events(self, y: Array) -> Array:
        return ((y[:, None] == self._values[..., None]) & self._used[..., None]).astype(y.dtype)

    def _columns(
        self, y: Array
    ) -> tuple[Int[Array, "channels rows"], Bool[Array, "channels rows"]]:
        """Each value's column of `probs`, and whether it has one."""
        count = self._shape[2]
        if (self._codes == np.arange(count))[self._used].all():
            columns = jnp.clip(y, 0, count - 1).astype(jnp.int32)
            return columns, columns == y
        events = self._events(y)
        return events.argmax(1), events.any(1)

    def _link(self, mean: Array) -> Array:
        return safe_log(mean)

    def _cumulant(self, links: Array) -> Array:
        return log_sum_exp(links, 2)[:, :, None]

    def _means(self, links: Array) -> Array:
        return jnp.exp(links - self._cumulant(links))

    def _terms(self, window: Window) -> Array:
        (columns, known), logs = self._columns(window.y), self._links(window.exog)
        terms = jnp.take_along_axis(logs, columns[None, :, None], 2, mode="promise_in_bounds")
        if self.exog is not None:
            terms -= self._cumulant(logs)
        return jnp.where(known, terms[:, :, 0], -jnp.inf)

    def _chances(self, exog: Float[Array, " regressors"]) -> Array:
        return self._row_means(exog[:, None])[..., 0]

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        columns = jax.random.categorical(key, self._links(exog[:, None])[regime, ..., 0])
        return jnp.asarray(self._values)[np.arange(self.n_channels), columns]

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        probs = self._chances(exog)
        mean = jnp.sum(probs * self._values, -1)
        return mean, jnp.sum(probs * (self._values - mean[..., None]) ** 2, -1)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return jnp.sum(self._chances(exog) * (self._values <= y[:, None]), -1)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        return jnp.sum(self._chances(exog) * jnp.maximum(y[:, None] - self._values, 0), -1)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        probs, below = self._chances(exog), (1 + jnp.sign(y[:, None] - self._values)) / 2
        return jnp.sum(probs * below, -1), jnp.sum(probs * (1 - below), -1)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        words = blueprint.alphabets or (None,) * blueprint.n_channels
        if blueprint.n_symbols is not None and all(words):
            raise InputError(Option("n_symbols"), " has no meaning for channels of words.")
        sizes = [len(own) if own else blueprint.n_symbols for own in words]
        if blueprint.values is None and not all(sizes):
            raise InputError(
                "Under `jit` or `vmap` the data cannot be read, so give ", Option("n_symbols"), "."
            )
        rows: Any = None if all(sizes) else blueprint.values()  # type: ignore[misc]
        symbols = [tuple(range(n)) if n else _alphabet_of(rows[:, d]) for d, n in enumerate(sizes)]
        count = max(map(len, symbols))
        used, shape = ~np.isnan(_table(symbols, count)), (*blueprint.shape, count)
        probs = np.broadcast_to(used / used.sum(1, keepdims=True), (shape[0], *used.shape))
        plain = set(symbols) == {tuple(range(count))}
        return cls(probs.reshape(shape), blueprint.exog(shape), None if plain else tuple(symbols))

    @property
    def traits(self) -> Traits:
        count = {} if self.symbols else {"n_symbols": self.probs.shape[-1]}
        return super().traits._replace(options={"family": "categorical"} | count)

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _CategoricalEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for channel, codes in enumerate(self._codes):
            words, own = (
                names.alphabets and names.alphabets[channel],
                (channel,)[: self.probs.ndim - 2],
            )
            prefix = f"{column_name(names.columns, 'channel', channel)} is " * (self.n_channels > 1)
            columns = np.flatnonzero(codes == codes).tolist()
            shown = {
                v: words[int(codes[v])]
                if words and 0 <= codes[v] < len(words)
                else f"{codes[v]:.0f}"
                for v in columns
            }
            if not self.n_exog:
                yield from (
                    SummaryLine(f"P({prefix}{shown[v]})", "probs", (*own, v)) for v in columns
                )
                continue
            for v in columns[1:]:
                odds = f"{prefix}{shown[v]} against {shown[columns[0]]}"
                yield SummaryLine(
                    f"{odds}: intercept, logit", "probs", (*own, v), (*own, columns[0])
                )
                for e in range(self.n_exog):
                    regressor = column_name(names.exog_columns, "exog", e)
                    yield SummaryLine(f"{odds}: {regressor}", "exog", (*own, v, e))


class _CategoricalEstimator(RegressionEstimator):
    block: Categorical

    def _trials(self, events: Array, rows: Array) -> Array:
        return events.sum(2, keepdims=True)

    def _topped_up(self, frequency: Array, strength: Array) -> tuple[Array, Array]:
        least = np.minimum(WEAK_EVENTS, 1 / self.block._used.sum(1, keepdims=True))
        return lacking(frequency, strength, least.astype(frequency.dtype)), 0 * strength

    def _weak_strength(self, frequency: Array) -> Array:
        return jnp.asarray(WEAK_EVENTS * self.block._used.sum(1), frequency.dtype)

    def _with(self, levels: Array, slopes: Array | None) -> Categorical:
        block = self.block
        probs = shares(levels.reshape(block.probs.shape), block.probs, False)
        return block.replace(probs=probs, exog=slopes)

    def _sums(self, window: Window, weights: Array) -> tuple[Array, Array]:
        _, channels, count = self.block._shape
        if count <= MOST_INDICATORS:
            return super()._sums(window, weights)
        each = (weights[:, None] if weights.ndim == 2 else weights) * window.observed
        places = self.block._columns(window.y)[0] + count * np.arange(channels)[:, None]
        sums = jax.ops.segment_sum(each.reshape(len(each), -1).T, places.ravel(), channels * count)
        events = sums.T.reshape(len(each), channels, count)
        return events, events.sum(2, keepdims=True)

    def reference_entries(self) -> Masks:
        block = self.block
        if block.exog is None:
            return {}
        idle = ~block._used | (block._used.cumsum(1) == 1)
        return {"exog": np.broadcast_to(idle.reshape(*block.probs.shape[1:], 1), block.exog.shape)}

    def conjugate(self) -> Conjugate | None:
        return self._dirichlet(lambda *rows: self._sums(*rows)[0])


def _is_alphabet(symbols: Any, most: int) -> bool:
    if not isinstance(symbols, tuple) or len(symbols) > most:
        return False
    codes = [code for code in symbols if code is not None]
    whole = all(isinstance(code, int | float) and code % 1 == 0 for code in codes)
    return whole and 0 < len(set(codes)) == len(codes)


def _table(symbols: Any, count: int) -> np.ndarray:
    return np.array([[*own, *[None] * (count - len(own))] for own in symbols], float)


def _alphabet_of(values: np.ndarray) -> tuple[int | None, ...]:
    """Codes that mostly fill the range from 0 are their own columns. Others are listed."""
    values = values[np.isfinite(values)]
    codes = [int(code) for code in np.unique(values[values == values.round()])]
    if set(codes) <= {0, 1}:
        return 0, 1
    if codes[0] < 0 or codes[-1] > 2 * len(codes):
        return tuple(codes)
    return tuple(None if code < codes[0] else code for code in range(codes[-1] + 1))


def _support(codes: np.ndarray) -> Support:
    low, high = float(codes.min()), float(codes.max())
    if high - low + 1 == len(codes):
        words = f"a symbol from {low:.0f} to {high:.0f}"
        return Support(words, lambda y: COUNT.contains(y - low) & (y <= high), discrete=True)
    listed = ", ".join(f"{code:.0f}" for code in codes[:MOST_LISTED])
    words = f"one of the symbols {listed}" + ", ..." * (len(codes) > MOST_LISTED)
    return Support(words, lambda y: (y[..., None] == codes.astype(y.dtype)).any(-1), discrete=True)
