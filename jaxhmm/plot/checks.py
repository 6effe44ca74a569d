"""Where a fitted model is at odds with its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator
from scipy import special

from jaxhmm import metrics
from jaxhmm.core.model import Model
from jaxhmm.core.results import Fit
from jaxhmm.inference.exact.decoding import spread_residuals
from jaxhmm.inputs.series import SeriesLike, SeriesList, SideInput
from jaxhmm.plot import histograms
from jaxhmm.plot.signals import most_probable, read_for, regime_labels, smoother_of
from jaxhmm.plot.style import INK, canvas, colours, finish, heading, label_x, legend

MOST_LAGS = 30
MOST_CHANNELS = 4
MOST_QUANTILES = 1000


def diagnostics(
    y: SeriesLike | SeriesList,
    fit: Fit | Model,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    key: Array | None = None,
    time: SideInput = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """How well each row was predicted, what each regime holds, how long it lasts, and what is left.

    The first four channels each get a histogram under the regimes' fitted densities, and a QQ plot.

    Args:
        y: A series, or a list of them, which are pooled.
        fit: A fit, or a model of any engine.
        exog: The regressors of `y`.
        covariates: Its covariates.
        labels: Its known regimes.
        key: A random key, for the particle engine and for the surprises of counts.
        time: Numbers or dates, one for each row. By default the index or the date column of `y`.
        names: The channels' names. By default the columns of `y`.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.
    """
    model: Any = getattr(fit, "model", fit)
    signals, verbs = read_for(fit, y, time, names), smoother_of(fit)
    inputs: Any = {"exog": exog, "covariates": covariates, "labels": labels}
    keyed = inputs if key is None else inputs | {"key": key}
    probs = signals.joined(verbs.smooth(signals.y, **keyed), lambda result: result.probs)
    scores = signals.joined(verbs.filter(signals.y, **keyed), metrics.predictive_densities)
    best, n_regimes, timeline = most_probable(probs), probs.shape[1], signals.timeline
    series = np.repeat(np.arange(len(signals.lengths)), signals.lengths)
    fitted = histograms.fitted_rows(model, signals, exog, probs)
    residuals = None
    if fitted is not None and fitted.has_cdf and hasattr(model, "residuals"):
        residuals = signals.joined(model.residuals(signals.y, **inputs))
        spread = model.apply(spread_residuals, signals.y, **keyed)
        surprises = _sizes(signals.joined(spread, lambda result: result.values))
    else:
        surprises = _less_regime_means(scores, best, n_regimes)

    count = min(len(signals.names), MOST_CHANNELS)
    figure = canvas(figure, 5.6 if residuals is None else 7.6, title)
    grid = figure.add_gridspec(2 + (residuals is not None), count + 1 + (residuals is None))
    axes = figure.add_subplot(grid[0, :])
    timeline.line(axes, scores)
    timeline.shade(axes, best, n_regimes, 0.3)
    signals.divide(axes)
    finish(axes, "log predictive density", dated=timeline.dated)
    heading(axes, "Dips are rows that surprised the model")
    for channel in range(count):
        axes = figure.add_subplot(grid[1, channel])
        histograms.draw(axes, signals, channel, probs, fitted)
        heading(axes, "" if channel else "Fitted densities" if fitted else "Values by regime")
    axes = figure.add_subplot(grid[1, count])
    _spells(axes, best, n_regimes, series)
    heading(axes, "Spells; dashes are geometric" if count < 3 else "Spells")
    axes = figure.add_subplot(grid[-1, -1])
    _autocorrelation(axes, surprises, series)
    heading(axes, "Surprises should not cluster" if count < 3 else "Surprises")
    discrete = [support.discrete for support in fitted.emission.support] if fitted else []
    for channel in range(count if residuals is not None else 0):
        axes = figure.add_subplot(grid[2, channel])
        _quantiles(axes, residuals[:, channel], signals.names[channel], discrete[channel])  # type: ignore[index]
        heading(axes, "" if channel else "QQ plot")
    legend(figure, regime_labels(model, regime_names, n_regimes))
    return figure  # type: ignore[return-value]


def _quantiles(axes: Axes, residuals: np.ndarray, name: str, discrete: bool) -> None:
    """Pseudo-residuals against normal quantiles, in a pointwise 95% band unless they have ties."""
    found = np.sort(residuals[np.isfinite(residuals)])
    if count := len(found):
        ranks = np.arange(count)
        if count > MOST_QUANTILES:  # thinned in the middle, so that both tails stay whole
            even = np.linspace(-1, 1, MOST_QUANTILES) * special.ndtri(1 - 0.25 / count)
            ranks = np.unique((special.ndtr(even) * count).astype(int))
        normal = special.ndtri((ranks + 0.5) / count)
        ends = special.ndtri(special.betaincinv(ranks + 1, count - ranks, [[0.025], [0.975]]))
        if not discrete:
            axes.fill_between(normal, *ends, color=INK, alpha=0.12, linewidth=0)
        axes.plot(normal, found[ranks], ".", color=INK, markersize=3)
        axes.axline((0, 0), slope=1, color=INK, linewidth=0.7)
    label_x(axes, "normal quantile" + "; ties make steps" * discrete)
    finish(axes, f"residual of {name}")


def _spells(axes: Axes, regimes: np.ndarray, n_regimes: int, series: np.ndarray) -> None:
    """A Markov chain's spells are geometric, which is a straight line on this scale."""
    starts = np.flatnonzero(np.diff(regimes, prepend=-2) | np.diff(series, prepend=0))
    lengths = np.diff(starts, append=len(regimes))
    for regime, colour in enumerate(colours(n_regimes)):
        own = lengths[regimes[starts] == regime]
        if len(own):
            rows, counts = np.unique(own, return_counts=True)
            lasting = counts[::-1].cumsum()[::-1] / len(own)
            axes.step([1, *rows], [1, *lasting], where="pre", color=colour)
            axes.plot(
                [1, rows[-1]],
                [1, (1 - 1 / own.mean()) ** (rows[-1] - 1)],
                "--",
                color=colour,
                linewidth=1,
            )
    axes.set(yscale="log", ylim=(min(0.08, 0.5 / len(starts)), 1.2))
    label_x(axes, "rows")
    finish(axes, "share lasting this long")


def _sizes(residuals: np.ndarray) -> np.ndarray:
    """How far each row's residuals exceed their usual size.

    Unlike a log density, this holds nothing that the model foresaw, such as a GARCH's variance.
    """
    sizes = np.ma.masked_invalid(np.abs(residuals))
    return (sizes - sizes.mean(0)).sum(1).filled(np.nan)


def _less_regime_means(scores: np.ndarray, regimes: np.ndarray, n_regimes: int) -> np.ndarray:
    """The surprises of a model that has no residuals."""
    left = np.full(len(scores), np.nan)
    for regime in range(n_regimes):
        if (own := np.isfinite(scores) & (regimes == regime)).any():
            left[own] = scores[own] - scores[own].mean()
    return left


def _autocorrelation(axes: Axes, surprises: np.ndarray, series: np.ndarray) -> None:
    """Clusters are a volatility that the model lacks."""
    known, left = np.isfinite(surprises), np.nan_to_num(surprises)
    lags = np.arange(1, min(MOST_LAGS, len(left) // 4) + 1)
    if left.any():
        chance = 1.96 / np.sqrt(known.sum())
        axes.axhspan(-chance, chance, color=INK, alpha=0.12, linewidth=0)
        products = [(left[lag:] * (series[lag:] == series[:-lag])) @ left[:-lag] for lag in lags]
        axes.bar(lags, np.array(products) / (left @ left), 0.6, color=INK)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    label_x(axes, "lag")
    finish(axes, "autocorrelation")
