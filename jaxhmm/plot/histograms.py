"""A channel's histogram, under each regime's fitted density."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from jaxhmm.backend.numerics import cast_floats, einsum, float_dtype
from jaxhmm.emissions.base import COUNT, Emission
from jaxhmm.emissions.logistic import Logistic
from jaxhmm.emissions.recursive.base import RecursiveEmission, StateAsExog
from jaxhmm.emissions.window import Window
from jaxhmm.inference.predictive import has_cdf
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Rows
from jaxhmm.plot.signals import HALF_TURNS, Signals
from jaxhmm.plot.style import INK, colours, finish, label_x

# Numbers in all the tables of one curve, which bound the rows that it averages over.
MOST_VALUES, MOST_ROWS = 2**22, 256
POINTS = 200  # of a curve
MOST_BARS = 60
HEAVY_TAILS = 12  # the range, in interquartile ranges, at which the axis is squeezed
FARTHEST = 10  # values on each side that get a tick of their own


class FittedRows(NamedTuple):
    """Some rows of the data, over which a density that has lags or regressors is averaged."""

    emission: Emission
    lags: np.ndarray
    exog: np.ndarray
    weights: np.ndarray  # (rows, paths of regimes); each regime's sum to 1
    has_cdf: bool

    def between(self, channel: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """(regimes, points): the probability of a value above `low` and up to `high`."""
        points = np.stack([low, high]) if self.has_cdf else (low + high)[None] / 2
        # One shape serves all channels and bins.
        points = np.pad(points, ((0, 0), (0, POINTS - len(low))), "edge").astype(float_dtype())
        given = self.emission, self.lags, self.exog, self.weights, points.ravel()
        found = np.asarray(_averaged(*given, self.has_cdf), float)[..., channel]
        found = found.reshape(len(points), POINTS, -1)[:, : len(low)]
        if self.has_cdf:
            return np.maximum(found[1] - found[0], 0).T
        return found[0].T * (1 if self.emission.support[channel].discrete else high - low)


@jax.jit(static_argnums=5)
def _averaged(
    emission: Emission, lags: Array, exog: Array, weights: Array, points: Array, by_cdf: bool
) -> Float[Array, "points regimes channels"]:
    def at(point: Array) -> Array:
        y, function = jnp.full(emission.n_channels, point), emission.cdf
        each = jax.vmap(function if by_cdf else emission.log_density, (None, 0, 0))(y, lags, exog)
        each = (each if by_cdf else jnp.exp(each)).reshape(*weights.shape, -1)
        found = einsum("tp,tpd->pd", weights, each)
        return found.reshape(emission.n_regimes, -1, emission.n_channels).sum(1)

    return jax.vmap(at)(points)


def fitted_rows(model: Any, signals: Signals, exog: Any, probs: np.ndarray) -> FittedRows | None:
    """None if the model gives no distribution of a channel in each regime."""
    emission = getattr(model, "emission", None)
    if not isinstance(emission, Emission) or emission.reads_log_table:
        return None
    emission = cast_floats(emission)
    parts = series.read(signals.y, exog, names=model.names, learn=False).parts
    ends, order = np.cumsum(signals.lengths), emission.order
    place = np.arange(ends[-1]) - np.repeat(ends - signals.lengths, signals.lengths)
    values = np.concatenate([part.y for part in parts])
    given = np.zeros((len(values), 0)) if exog is None else np.concatenate([a.exog for a in parts])
    if isinstance(emission, RecursiveEmission):
        rows = Rows(values.astype(float_dtype()), given.astype(float_dtype()))
        states = np.moveaxis(np.asarray(_states(emission, rows, place == 0)), -1, 0)
        given = np.hstack([given, states.reshape(len(states), -1)])
        emission = StateAsExog(emission, states.shape[1:])
    by_cdf = has_cdf(emission, jax.device_put(np.zeros(given.shape[1], float_dtype())))
    if not by_cdf and (emission.n_channels > 1 or isinstance(emission, Logistic)):
        return None
    whole = np.isfinite(values).all(1)
    usable = (place >= order) & np.isfinite(given).all(1) & np.isfinite(probs).all(1)
    for lag in range(1, order + 1):
        usable &= np.roll(whole, lag)
    if not usable.any():
        return None
    regimes, memory = emission.n_regimes, emission.memory
    size = 2 * POINTS * emission.n_channels * regimes ** (1 + memory)
    count = int(np.clip(MOST_VALUES // size, regimes, MOST_ROWS)) if order or given.size else 1
    chosen, weights = _spread_rows(probs * usable[:, None], count)
    for lag in range(1, memory + 1):  # the earlier regimes are taken as independent
        weights = (weights[..., None] * probs[chosen - lag][:, None]).reshape(len(chosen), -1)
    lags = values[chosen[:, None] - np.arange(1, order + 1)]
    arrays = (array.astype(float_dtype()) for array in (lags, given[chosen], weights))
    return FittedRows(emission, *arrays, by_cdf)  # type: ignore[call-arg, arg-type]


@jax.jit
def _states(emission: RecursiveEmission, rows: Rows, begins: Array) -> Array:
    window: Window = emission.window(rows, emission.blank_history())
    return emission._states(emission._first_state(), window._replace(begins=begins))


def _spread_rows(probs: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A systematic sample in which a rare regime has as many rows as any; and its weights."""
    probs = np.nan_to_num(probs.astype(float))
    shares = probs / np.maximum(probs.sum(0), 1e-300)
    edges = np.cumsum(chance := shares.sum(1))
    chosen = np.searchsorted(edges, (np.arange(count) + 0.5) / count * edges[-1])
    weights = shares[chosen] / chance[chosen, None] + 1e-12
    return chosen, weights / weights.sum(0)


class Squeeze(NamedTuple):
    """An axis that is linear near its centre and logarithmic far from it."""

    centre: float = 0.0
    width: float | None = None  # None for a plain axis

    def forward(self, x: Any) -> Any:
        return x if self.width is None else np.arcsinh((x - self.centre) / self.width)

    def back(self, z: Any) -> Any:
        return z if self.width is None else self.centre + self.width * np.sinh(z)

    @classmethod
    def of(cls, values: np.ndarray, least: float) -> "Squeeze":
        low, first, middle, third, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
        width = max(third - first, least) or np.abs(values - middle).mean()
        if not high - low > HEAVY_TAILS * width:
            return cls()
        one_sided = 0 <= low < width
        return cls(0.0 if one_sided else middle, max(width / (4 if one_sided else 1), least))

    def apply(self, axes: Axes, low: float, high: float) -> None:
        if self.width is None:
            return
        axes.set_xscale("function", functions=(self.forward, self.back))
        ticks = self.back(np.linspace(self.forward(low), self.forward(high), 7)[1:-1])
        digits = -np.floor(np.log10(np.abs(ticks - self.centre) + self.width / 2)).astype(int)
        axes.set_xticks(np.unique([round(t, n) for t, n in zip(ticks, digits, strict=True)]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x + 0:g}"))


def draw(
    axes: Axes, signals: Signals, channel: int, probs: np.ndarray, fitted: FittedRows | None
) -> None:
    """All the values are shown. Without a fitted density, each regime gets its own histogram."""
    known = np.isfinite(signals.values[:, channel]) & np.isfinite(probs).all(1)
    values, probs = signals.values[known, channel], probs[known]
    label_x(axes, signals.names[channel])
    finish(axes, "density")
    if not len(values):
        return
    support = fitted.emission.support[channel] if fitted else None
    discrete = bool(support.discrete if support else signals.words(channel))
    symbols = np.unique(values)
    if discrete and support and support.words.startswith(COUNT.words):
        symbols = np.arange(symbols[0], min(symbols[-1], symbols[0] + MOST_BARS) + 1)
    if discrete and len(symbols) <= MOST_BARS:
        _bars(axes, values, symbols, probs, fitted, channel, signals.words(channel))
        return

    squeeze, (low, high) = Squeeze.of(values, 20.0 * discrete), (values.min(), values.max())
    if signals.circular[channel]:
        squeeze, low, high = Squeeze(), -np.pi, np.pi
        axes.set_xticks(*HALF_TURNS)
    elif discrete or low == high:
        low, high = low - 0.5, high + 0.5
    bins = int(np.clip(np.sqrt(len(values)) * 1.2, 5, MOST_BARS))
    grid = np.linspace(squeeze.forward(low), squeeze.forward(high), bins + 1)

    def on_axis(z: np.ndarray) -> np.ndarray:
        x = np.where(z <= grid[0], low, np.where(z >= grid[-1], high, squeeze.back(z)))
        return np.floor(x) + 0.5 if discrete else x

    edges = np.unique(on_axis(grid))
    areas = len(values) * np.diff(squeeze.forward(edges))
    if fitted is None:
        for weights, colour in zip(probs.T, colours(probs.shape[1]), strict=True):
            heights, tint = np.histogram(values, edges, weights=weights)[0] / areas, colour[:3]
            axes.stairs(heights, edges, facecolor=(*tint, 0.35), edgecolor=colour, fill=True)
    else:
        axes.stairs(np.histogram(values, edges)[0] / areas, edges, color="0.85", fill=True)
        # The height that a bar would be expected to have, so that an atom is drawn as it is binned.
        starts = np.linspace(grid[0], grid[-2], POINTS)
        left, right = on_axis(starts), on_axis(starts + grid[1] - grid[0])
        widths = np.maximum(squeeze.forward(right) - squeeze.forward(left), 1e-300)
        middle = squeeze.back((squeeze.forward(right) + squeeze.forward(left)) / 2)
        if not signals.circular[channel]:
            left = np.where(left == low, low - 1e-6 * (abs(low) + right - left), left)
        _curves(axes, middle, fitted.between(channel, left, right) / widths, probs, "-")
    ordered = np.sort(values)
    far = np.concatenate([ordered[:FARTHEST], ordered[-FARTHEST:]])
    axes.plot(far, 0 * far, "|", color=INK, markersize=6, clip_on=False)
    squeeze.apply(axes, low, high)
    margin = (grid[-1] - grid[0]) / 50
    axes.set(xlim=squeeze.back(np.array([grid[0] - margin, grid[-1] + margin])), ylim=(0, None))


def _bars(
    axes: Axes,
    values: np.ndarray,
    symbols: np.ndarray,
    probs: np.ndarray,
    fitted: FittedRows | None,
    channel: int,
    words: tuple[str, ...] | None,
) -> None:
    """A bar for each value."""
    places, evenly = np.searchsorted(symbols, values), (np.diff(symbols) == 1).all()
    x = symbols if evenly else np.arange(len(symbols))
    axes.bar(x, np.bincount(places, minlength=len(x)) / len(values), 0.85, color="0.85")
    if fitted is None:
        sums = np.array([np.bincount(places, own, len(x)) for own in probs.T])
        each = sums / np.maximum(sums.sum(1, keepdims=True), 1e-300)
    else:
        half = np.diff(symbols).min(initial=1) / 2
        each = fitted.between(channel, symbols - half, symbols + half)
    _curves(axes, x, each, probs, ".-" if evenly and not words else "o")
    some = slice(None, None, -(-len(x) // 8))
    shown = [words[int(s)] if words and 0 <= s < len(words) else f"{s:g}" for s in symbols[some]]
    axes.set_xticks(x[some], shown, parse_math=False)
    finish(axes, "share of rows")


def _curves(axes: Axes, x: np.ndarray, each: np.ndarray, probs: np.ndarray, style: str) -> None:
    """Each regime's heights times its share of the rows, and their sum."""
    each = probs.mean(0)[:, None] * each
    for own, colour in zip(each, colours(len(each)), strict=True):
        axes.plot(x, own, style, color=colour, linewidth=1.4, markersize=4)
    if len(each) > 1:
        axes.plot(x, each.sum(0), "_" if style == "o" else "--", color=INK, linewidth=0.9)
