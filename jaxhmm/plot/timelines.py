"""Figures along time: regimes, a forecast, and the latent state."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxhmm.core.constraints import wrapped
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Fit, Forecast, Posterior
from jaxhmm.inputs import frames, series
from jaxhmm.inputs import labels as labelling
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names, SeriesLike, SeriesList, SideInput
from jaxhmm.plot.marks import Timeline, to_axis
from jaxhmm.plot.signals import (
    Signals,
    is_list_of_series,
    most_probable,
    read_for,
    read_signals,
    regime_labels,
    smoother_of,
)
from jaxhmm.plot.style import INK, canvas, colours, finish, label_x, legend

MOST_CHANNELS = 4
MOST_NAMED = 30  # rows of a raster
MOST_FORECASTS = 6
MOST_CLASSES = 500  # as for a fit; labels with more are rather times or measurements
MOST_POINTS = 5000
_BANDS = ((0.9, "0.85"), (0.5, "0.63"))  # the probability inside each, and its grey

Probabilities = Posterior | ArrayLike | Sequence[Posterior | ArrayLike]


def _panels(figure: FigureBase | None, ratios: list[float], title: str | None) -> tuple[Any, Any]:
    figure = canvas(figure, 0.8 + 0.95 * sum(ratios), title)
    panels = figure.subplots(len(ratios), sharex=True, height_ratios=ratios, squeeze=False)
    return figure, panels[:, 0]


def _channel_ratios(width: int) -> list[float]:
    return [2.4] if width == 1 else [1.4] * min(width, MOST_CHANNELS)


def _probabilities(signals: Signals, posterior: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's probabilities and, if they are a Bayesian fit's, their band."""
    probs = signals.joined(posterior, lambda one: getattr(one, "probs", one))
    if probs.ndim != 2:
        raise InputError(Option("posterior"), " must be a `Posterior`, or probabilities of (T, K).")
    if not hasattr(posterior[0] if signals.data.is_list else posterior, "low"):
        return probs, None
    ends = signals.joined(posterior, lambda a: a.low), signals.joined(posterior, lambda a: a.high)
    return probs, np.stack(ends)


def _strip(axes: Axes, timeline: Timeline, regimes: np.ndarray, count: int, label: str) -> None:
    timeline.shade(axes, regimes, count, 1)
    finish(axes, label)
    axes.set_yticks([])
    axes.yaxis.label.set(rotation=0, ha="right", va="center")


def _novelty(
    axes: Axes, timeline: Timeline, signals: Signals, posterior: Any, rows: slice = slice(None)
) -> list[Line2D]:
    """Draw the posterior's `.novelty`, if it has one, and return what the legend needs for it."""
    if not hasattr(posterior[0] if signals.data.is_list else posterior, "novelty"):
        return []
    timeline.line(axes, signals.joined(posterior, lambda one: one.novelty)[rows])
    return [Line2D([], [], color=INK, linewidth=0.9, label="novelty")]


def _known(signals: Signals, labels: Any, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's label as an index, into the model's names and then the labels that it lacks."""
    is_list = signals.data.is_list
    each = series.split("labels", labels, len(signals.lengths)) if is_list else [labels]
    words = labelling.encode(each, None, learn=True)[1] or ()
    names = [*names, *(word for word in words if word not in names)]
    pairs = zip(labelling.encode(each, tuple(names), learn=False)[0], signals.lengths, strict=True)
    coded = [np.full(rows, labelling.UNKNOWN) if own is None else own for own, rows in pairs]
    known = signals.joined(coded if is_list else coded[0])
    others = np.unique(known[known >= len(names)])
    known = np.where(known < len(names), known, len(names) + np.searchsorted(others, known))
    if len(names) + len(others) > MOST_CLASSES:
        raise InputError(Option("labels"), f" has over {MOST_CLASSES} different values.")
    return known, [*names, *(f"label {number}" for number in others)]


def regimes(
    y: SeriesLike | SeriesList,
    posterior: Probabilities | Fit | Model,
    *,
    labels: SideInput = None,
    exog: SideInput = None,
    covariates: SideInput = None,
    time: SideInput = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """A series shaded by its most probable regime, above each regime's probability.

    More than four channels are drawn as a raster, and a list of series end to end. A posterior's
    `.novelty` is a line over the probabilities.

    Args:
        y: A series, or a list of them.
        posterior: Its `Posterior` or a (T, K) array, in a list if `y` is one; or a fit or a model,
            which smooths `y`. A Bayesian fit's probabilities get their 90% band.
        labels: Known regimes, which get a strip of their own. Those that the model lacks get
            further colours.
        exog: The regressors of `y`, for a fit or a model.
        covariates: Its covariates, likewise.
        time: Numbers or dates, one for each row. By default the index or the date column of `y`.
        names: The channels' names. By default the columns of `y`.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.

    Examples:
        >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
        >>> y = np.array([0.3, -0.5, 4.2, 3.9])
        >>> jh.plot.regimes(y, model.smooth(y)).savefig("regimes.png")
    """
    if isinstance(posterior, Fit | Model):
        signals = read_for(posterior, y, time, names)
        posterior = smoother_of(posterior).smooth(signals.y, exog=exog, covariates=covariates)
    elif exog is not None or covariates is not None:
        given = Option("covariates" if exog is None else "exog")
        raise InputError(given, " goes with a fit or a model, not with a posterior.")
    else:
        signals = read_signals(y, time, names)
    (probs, band), timeline = _probabilities(signals, posterior), signals.timeline
    n_regimes, best, width = probs.shape[1], most_probable(probs), len(signals.names)
    first = posterior[0] if signals.data.is_list else posterior  # type: ignore[index]
    regime_names = regime_labels(first, regime_names, n_regimes)
    channels = _channel_ratios(width) if width <= MOST_CHANNELS else [0.25, min(1 + width / 8, 4.5)]
    figure, panels = _panels(figure, [*channels, 1] + [0.25] * (labels is not None), title)
    if width <= MOST_CHANNELS:
        for channel, axes in enumerate(panels[:width]):
            signals.draw(axes, channel, timeline)
            timeline.shade(axes, best, n_regimes, 0.3)
    else:
        _strip(panels[0], timeline, best, n_regimes, "regime")
        timeline.raster(panels[1], signals.values)
        finish(panels[1], "")
        named = range(0, width, -(-width // MOST_NAMED))
        shown = [signals.names[channel][:24] for channel in named]
        panels[1].set_yticks(named, shown, parse_math=False, fontsize=7)
    timeline.probabilities(panels[len(channels)], probs, band)
    keys = _novelty(panels[len(channels)], timeline, signals, posterior)
    if labels is not None:
        known, regime_names = _known(signals, labels, regime_names)
        _strip(panels[-1], timeline, known, len(regime_names), "known")
    for axes in panels:
        signals.divide(axes)
    legend(figure, regime_names, *keys)
    return figure  # type: ignore[return-value]


def forecast(
    y: SeriesLike | SeriesList,
    forecast: Forecast | Sequence[Forecast],
    posterior: Probabilities | None = None,
    history: int | None = None,
    future_time: SideInput = None,
    *,
    time: SideInput = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """The last rows, and then the forecast's mean in its 50% and 90% bands.

    A forecast of `y`'s own rows, as from `one_step` or `walk_forward`, lies over them.

    Args:
        y: The past rows, or a list of series, of which the first six are drawn.
        forecast: Their `Forecast`, in a list if `y` is one.
        posterior: A `Posterior` of `y`, which adds the past rows' probabilities.
        history: How many past rows to show. By default four times the horizon, and at least 40.
        future_time: The times of the rows ahead. By default they are spaced like the latest rows.
        time: Numbers or dates, one for each row. By default the index or the date column of `y`.
        names: The channels' names. By default the columns of `y`.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.
    """
    if is_list_of_series(y):
        count = len(y)  # type: ignore[arg-type]
        given: dict[str, Any] = {"y": y, "forecast": forecast, "posterior": posterior}
        given |= {"future_time": future_time, "time": time}
        each = list(zip(*(series.split(*item, count) for item in given.items()), strict=True))
        shown = min(count, MOST_FORECASTS)
        whole = canvas(figure, 1, title)
        for number, part in enumerate(whole.subfigures(shown, squeeze=False)[:, 0]):
            heading = f"series {number}" + f"; the first {shown} of {count}" * (shown < count)
            arguments: Any = *each[number], history, names, regime_names, heading, part
            _forecast(*arguments)
        return whole
    return _forecast(
        y, forecast, posterior, future_time, time, history, names, regime_names, title, figure
    )


def _emission_of(forecast: Forecast) -> Any:
    source: Any = forecast.source
    if not hasattr(source, "plan"):
        return None
    return getattr(source.plan.model(source.arrays), "emission", None)


def _forecast(
    y: Any,
    forecast: Any,
    posterior: Any,
    future_time: Any,
    time: Any,
    history: int | None,
    names: Sequence[str] | None,
    regime_names: Sequence[str] | None,
    title: str | None,
    figure: Any,
) -> Any:
    probs = np.asarray(forecast.probs)
    if probs.ndim != 2:
        raise ValueError(f"A figure shows one forecast, but this is a batch of {probs.shape[:-2]}.")
    known = Names(forecast.columns if frames.is_table(y) else None)
    if hasattr(forecast.source, "plan"):
        known = known._replace(alphabets=forecast.source.plan.names.alphabets)
    signals = read_signals(y, time, names, known, _emission_of(forecast))
    past, (horizon, n_regimes), over = signals.timeline, probs.shape, forecast.in_sample
    usual = horizon if over else max(40, 4 * horizon)
    shown = slice(-(usual if history is None else check_count("history", history)), None)
    recent = Timeline(past.x[shown], len(past.x[shown]))
    if over:
        if posterior is not None or future_time is not None:
            given = Option("future_time" if posterior is None else "posterior")
            raise InputError(given, " has no place beside a forecast of the rows themselves.")
        ahead, probs = recent, signals.joined(probs)[shown]
    else:
        steps = past.x[-1] + past.step * np.arange(1, horizon + 1)
        ahead = Timeline(steps if future_time is None else to_axis(future_time)[0], horizon)
    width = len(signals.names)
    channels = [] if forecast.mean is None else _channel_ratios(width)
    figure, panels = _panels(figure, [*channels, 1], title)
    keys: list[Any] = []
    if channels:
        levels = [(1 + sign * inside) / 2 for inside, _ in _BANDS for sign in (-1, 1)]
        curves = np.concatenate([forecast.quantiles(levels), np.asarray(forecast.mean)[None]])
        for channel, axes in enumerate(panels[:-1]):
            own, turns = curves[..., channel], [0.0]
            if signals.circular[channel]:  # a band that leaves at the top comes in at the bottom
                own, turns = own[-1] + wrapped(own - own[-1]), [-2 * np.pi, 0, 2 * np.pi]
            for turn in turns:
                if over:
                    _fan_over(axes, recent, own[:, shown] + turn)
                else:
                    last = past.x[-1], signals.values[-1, channel] + turn
                    _fan_after(axes, ahead, last, own + turn, signals.circular[channel])
            signals.draw(axes, channel, recent, shown)
        if width > MOST_CHANNELS:
            note = f"the first {MOST_CHANNELS} of {width} channels"
            panels[0].set_title(note, loc="right", fontsize=9)
        keys = [Line2D([], [], color=INK, linestyle="--", label="mean")]
        keys += [Patch(facecolor=grey, label=f"{inside:.0%} band") for inside, grey in _BANDS]
    if posterior is not None:
        before, band = _probabilities(signals, posterior)
        recent.probabilities(panels[-1], before[shown], None if band is None else band[:, shown])
        keys += _novelty(panels[-1], recent, signals, posterior, shown)
    ahead.probabilities(panels[-1], probs)
    if not over:
        panels[-1].axvline(ahead.edges[0], color="white", linewidth=2)
    finish(panels[-1], "probability", dated=past.dated)
    panels[-1].set_xlim(recent.edges[0], max(ahead.edges[-1], ahead.x[-1]))
    legend(figure, regime_labels(forecast, regime_names, n_regimes), *keys)
    return figure


def _fan_after(
    axes: Axes, ahead: Timeline, last: tuple[float, float], curves: np.ndarray, circular: bool
) -> None:
    """Every curve starts at the `last` row, so that one step ahead is a fan too."""
    x, curves = np.append(last[0], ahead.x), np.insert(curves, 0, last[1], axis=1)
    if circular:  # each step takes the short way round
        mean = np.nan_to_num(curves[-1])
        curves = curves + np.unwrap(mean[::-1])[::-1] - mean
    *bounds, mean = curves
    for low, high, (_, grey) in zip(bounds[::2], bounds[1::2], _BANDS, strict=True):
        axes.fill_between(x, low, high, color=grey, linewidth=0)
    axes.plot(x, mean, color=INK, linestyle="--", linewidth=1.2)


def _fan_over(axes: Axes, rows: Timeline, curves: np.ndarray) -> None:
    *bounds, mean = curves
    for low, high, (_, grey) in zip(bounds[::2], bounds[1::2], _BANDS, strict=True):
        rows.band(axes, low, high, color=grey)
    axes.plot(rows.x[rows.starts], mean[rows.starts], color=INK, linestyle="--", linewidth=0.7)


def latent(
    posterior: Posterior,
    *,
    time: SeriesLike | None = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """The latent state over time, in its 90% band if it has one, and its first two entries' plane.

    Args:
        posterior: What a `SwitchingKalman` or a `SwitchingGP` has filtered or smoothed.
        time: Numbers or dates, one for each row.
        names: Those of the first entries, which are then drawn alone: `model.latent_names`, say.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.
    """
    if not hasattr(posterior, "latent"):
        raise ValueError("This posterior has no latent state: use the Kalman or particle engine.")
    signals = read_signals(posterior.latent, time, None)
    states, timeline = signals.values, signals.timeline
    probs = np.asarray(posterior.probs)
    n_regimes, best = probs.shape[1], most_probable(probs)
    if names is not None and not 0 < len(names) <= states.shape[1]:
        text = f" has {len(names)} entries, but the state has {states.shape[1]}."
        raise InputError(Option("names"), text)
    names = names or [f"state {coordinate}" for coordinate in range(states.shape[1])]
    count, keys = min(len(names), MOST_CHANNELS), list[Patch]()
    figure = canvas(figure, max(4, 1 + 1.2 * count), title)
    grid = figure.add_gridspec(count, 2 if count > 1 else 1, width_ratios=[2, 1][:count])
    for coordinate in range(count):
        axes = figure.add_subplot(grid[coordinate, 0])
        timeline.line(axes, states[:, coordinate])
        if hasattr(posterior, "latent_cov"):
            variance = np.asarray(posterior.latent_cov)[:, coordinate, coordinate]
            keys = [_state_band(axes, timeline, states[:, coordinate], variance)]
        timeline.shade(axes, best, n_regimes, 0.3)
        finish(axes, names[coordinate], dated=timeline.dated)
        axes.tick_params(labelbottom=coordinate == count - 1)
    if count > 1:
        plane = figure.add_subplot(grid[:, 1])
        # Shuffled, so that no regime is hidden under a later one.
        rows = np.random.default_rng(0).permutation(len(states))[:MOST_POINTS]
        plane.scatter(
            *states[rows, :2].T, s=5, c=colours(n_regimes)[best[rows]], linewidths=0, alpha=0.7
        )
        label_x(plane, names[0])
        finish(plane, names[1])
    legend(figure, regime_labels(posterior, regime_names, n_regimes), *keys)
    return figure  # type: ignore[return-value]


def _state_band(axes: Axes, timeline: Timeline, mean: np.ndarray, variance: np.ndarray) -> Patch:
    (inside, grey), sd = _BANDS[0], np.sqrt(variance.clip(0))
    margin = NormalDist().inv_cdf((1 + inside) / 2) * sd
    timeline.band(axes, mean - margin, mean + margin, color=INK, alpha=0.2)
    # Not by the band's own extent, which a diffuse start makes vast.
    if (room := 1.5 * np.median(margin) + 0.05 * np.ptp(mean)) > 0:
        axes.set_ylim(mean.min() - room, mean.max() + room)
    return Patch(facecolor=grey, label=f"{inside:.0%} band")
