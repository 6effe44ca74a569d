"""Figures along time: regimes, a forecast, and the latent state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxhmm.inputs import labels as labelling
from jaxhmm.plot.marks import Timeline, most_probable, read_signals, regime_labels, to_axis
from jaxhmm.plot.style import INK, canvas, colours, finish, legend

MOST_CHANNELS = 4
MOST_POINTS = 5000
_BANDS = ((0.9, "0.85"), (0.5, "0.63"))  # the probability inside each, and its grey


def _panels(figure: FigureBase | None, ratios: list[float], title: str | None) -> tuple[Any, Any]:
    figure = canvas(figure, 0.8 + 0.95 * sum(ratios), title)
    panels = figure.subplots(len(ratios), sharex=True, height_ratios=ratios, squeeze=False)
    return figure, panels[:, 0]


def _channel_ratios(width: int) -> list[float]:
    return [2.4] if width == 1 else [1.4] * min(width, MOST_CHANNELS)


def _note_hidden(axes: Any, width: int) -> None:
    if width > MOST_CHANNELS:
        axes.set_title(f"the first {MOST_CHANNELS} of {width} channels", loc="right", fontsize=9)


def _probabilities(posterior: Any, rows: int) -> np.ndarray:
    probs = np.asarray(getattr(posterior, "probs", posterior))
    if probs.ndim != 2 or len(probs) != rows:
        raise ValueError(f"`y` has {rows} rows, but the probabilities have shape {probs.shape}.")
    return probs


def regimes(
    y: Any,
    posterior: Any,
    *,
    labels: Any = None,
    time: Any = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Any:
    """A series shaded by its most probable regime, above each regime's probability.

    `posterior` may also be a (T, K) array. Known `labels` get a strip of their own. The axis is
    `time`, or else the index or the date column of `y`.
    """
    values, names, timeline = read_signals(y, time, names)
    probs = _probabilities(posterior, len(values))
    n_regimes, best = probs.shape[1], most_probable(probs)
    regime_names = regime_labels(posterior, regime_names, n_regimes)
    channels = _channel_ratios(values.shape[1])
    figure, panels = _panels(figure, [*channels, 1] + [0.25] * (labels is not None), title)
    for axes, channel, name in zip(panels[: len(channels)], values.T, names, strict=False):
        timeline.line(axes, channel)
        timeline.shade(axes, best, n_regimes, 0.3)
        finish(axes, name)
    _note_hidden(panels[0], values.shape[1])
    timeline.probabilities(panels[len(channels)], probs)
    if labels is not None:
        [known], _ = labelling.encode([labels], tuple(regime_names), learn=False)
        timeline.shade(panels[-1], known, n_regimes, 1)
        finish(panels[-1], "known")
        panels[-1].set_yticks([])
        panels[-1].yaxis.label.set(rotation=0, ha="right", va="center")
    legend(figure, regime_names)
    return figure


def forecast(
    y: Any,
    forecast: Any,
    *,
    posterior: Any = None,
    history: int | None = None,
    time: Any = None,
    future_time: Any = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Any:
    """The last `history` rows, then the forecast's mean in its 50% and 90% bands.

    A `posterior` of `y` adds the past rows' probabilities. The rows ahead are spaced like the
    latest rows, unless `future_time` places them.
    """
    values, names, past = read_signals(y, time, names, forecast.columns)
    probs = np.asarray(forecast.probs)
    if probs.ndim != 2:
        raise ValueError(f"A figure shows one forecast, but this is a batch of {probs.shape[:-2]}.")
    horizon, n_regimes = probs.shape
    shown = slice(-(history or max(40, 4 * horizon)), None)
    if future_time is None:
        future_time = past.x[-1] + past.step * np.arange(1, horizon + 1)
    x = to_axis(future_time)[0]
    recent, ahead = Timeline(past.x[shown], len(past.x[shown])), Timeline(x, horizon)
    channels = [] if forecast.mean is None else _channel_ratios(values.shape[1])
    figure, panels = _panels(figure, [*channels, 1], title)
    keys: list[Any] = []
    if channels:
        levels = [(1 + sign * inside) / 2 for inside, _ in _BANDS for sign in (-1, 1)]
        curves = np.concatenate([forecast.quantiles(levels), np.asarray(forecast.mean)[None]])
        # Every curve starts at the last row, so that one step ahead is a fan too.
        curves = np.concatenate([np.broadcast_to(values[-1], curves[:, :1].shape), curves], axis=1)
        x = np.concatenate([past.x[-1:], x])
        for channel, axes in enumerate(panels[:-1]):
            *bounds, mean = curves[..., channel]
            for low, high, (_, grey) in zip(bounds[::2], bounds[1::2], _BANDS, strict=True):
                axes.fill_between(x, low, high, color=grey, linewidth=0)
            recent.line(axes, values[shown, channel])
            axes.plot(x, mean, color=INK, linestyle="--", linewidth=1.2)
            finish(axes, names[channel])
        _note_hidden(panels[0], values.shape[1])
        keys = [Line2D([], [], color=INK, linestyle="--", label="mean")]
        keys += [Patch(facecolor=grey, label=f"{inside:.0%} band") for inside, grey in _BANDS]
    if posterior is not None:
        recent.probabilities(panels[-1], _probabilities(posterior, len(values))[shown])
    ahead.probabilities(panels[-1], probs)
    panels[-1].axvline(ahead.edges[0], color="white", linewidth=2)
    finish(panels[-1], "probability", dated=past.dated)
    panels[-1].set_xlim(recent.edges[0], max(ahead.edges[-1], x[-1]))
    legend(figure, regime_labels(forecast, regime_names, n_regimes), *keys)
    return figure


def latent(
    posterior: Any,
    *,
    time: Any = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Any:
    """The particle engine's latent state over time, and its first two coordinates' plane."""
    if not hasattr(posterior, "latent"):
        raise ValueError("This posterior has no latent state: only the particle engine gives one.")
    states, _, timeline = read_signals(posterior.latent, time, None)
    probs = np.asarray(posterior.probs)
    n_regimes, best = probs.shape[1], most_probable(probs)
    count = min(states.shape[1], MOST_CHANNELS)
    figure = canvas(figure, max(4, 1 + 1.2 * count), title)
    grid = figure.add_gridspec(count, 2 if count > 1 else 1, width_ratios=[2, 1][:count])
    for coordinate in range(count):
        axes = figure.add_subplot(grid[coordinate, 0])
        timeline.line(axes, states[:, coordinate])
        timeline.shade(axes, best, n_regimes, 0.3)
        finish(axes, f"state {coordinate}", dated=timeline.dated)
        axes.tick_params(labelbottom=coordinate == count - 1)
    if count > 1:
        plane = figure.add_subplot(grid[:, 1])
        # Shuffled, so that no regime is hidden under a later one.
        rows = np.random.default_rng(0).permutation(len(states))[:MOST_POINTS]
        plane.scatter(
            *states[rows, :2].T, s=5, c=colours(n_regimes)[best[rows]], linewidths=0, alpha=0.7
        )
        plane.set_xlabel("state 0", fontsize=9)
        finish(plane, "state 1")
    legend(figure, regime_labels(posterior, regime_names, n_regimes))
    return figure
