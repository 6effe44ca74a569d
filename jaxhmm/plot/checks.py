"""Where a fitted model is at odds with its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from jaxhmm import metrics
from jaxhmm.inputs import frames
from jaxhmm.plot.marks import most_probable, read_signals, regime_labels
from jaxhmm.plot.style import INK, canvas, colours, finish, legend

MOST_LAGS = 30


def diagnostics(
    y: Any,
    fit: Any,
    *,
    time: Any = None,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
    **inputs: Any,
) -> Any:
    """How well each row was predicted, what each regime holds, how long it lasts, and what is left.

    `fit` is a `Fit` or a model of any engine. `inputs` are its `exog=`, `covariates=` or `key=`.
    """
    model = getattr(fit, "model", fit)
    values, names, timeline = read_signals(
        y, time, names, model.columns if frames.is_table(y) else None
    )
    probs = np.asarray(model.smooth(values, **inputs).probs)
    scores = metrics.predictive_densities(model.filter(values, **inputs))
    best, n_regimes = most_probable(probs), probs.shape[1]

    figure = canvas(figure, 5.6, title)
    axes = figure.subplot_mosaic([["scores"] * 3, ["values", "spells", "left"]])
    timeline.line(axes["scores"], scores)
    timeline.shade(axes["scores"], best, n_regimes, 0.3)
    finish(axes["scores"], "log predictive density", dated=timeline.dated)
    _values(axes["values"], values[:, 0], probs, names[0])
    _spells(axes["spells"], best, n_regimes)
    _autocorrelation(axes["left"], scores, best, n_regimes)
    for name, text in (
        ("scores", "Dips are rows that surprised the model"),
        ("values", "Values by regime"),
        ("spells", "Spells; dashes are geometric"),
        ("left", "Surprises should not cluster"),
    ):
        axes[name].set_title(text, loc="left", fontsize=10)
    legend(figure, regime_labels(model, regime_names, n_regimes))
    return figure


def _values(axes: Axes, values: np.ndarray, probs: np.ndarray, name: str) -> None:
    known = np.isfinite(values)
    if known.any():
        # Without the farthest values, which would squeeze all others into one bar.
        span = tuple(np.quantile(values[known], [0.001, 0.999], method="nearest"))
        bins = int(np.clip(np.sqrt(known.sum()) * 1.5, 5, 60))
        for weights, colour in zip(probs.T, colours(probs.shape[1]), strict=True):
            counts, edges = np.histogram(values[known], bins, span, weights=weights[known])
            axes.stairs(
                counts,
                edges,
                facecolor=(*colour[:3], 0.35),
                edgecolor=colour,
                fill=True,
                linewidth=1,
            )
    axes.set_xlabel(name, parse_math=False, fontsize=9)
    finish(axes, "rows")


def _spells(axes: Axes, regimes: np.ndarray, n_regimes: int) -> None:
    """A Markov chain's spells are geometric, which is a straight line on this scale."""
    starts = np.flatnonzero(np.diff(regimes, prepend=-2))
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
    axes.set_xlabel("rows", fontsize=9)
    finish(axes, "share lasting this long")


def _autocorrelation(axes: Axes, scores: np.ndarray, regimes: np.ndarray, n_regimes: int) -> None:
    """Of the scores less their regime's mean: clusters are a volatility that the model lacks."""
    known = np.isfinite(scores)
    left = np.zeros(len(scores))
    for regime in range(n_regimes):
        if (own := known & (regimes == regime)).any():
            left[own] = scores[own] - scores[own].mean()
    lags = np.arange(1, min(MOST_LAGS, len(left) // 4) + 1)
    if left.any():
        chance = 1.96 / np.sqrt(known.sum())
        axes.axhspan(-chance, chance, color=INK, alpha=0.12, linewidth=0)
        axes.bar(lags, [left[lag:] @ left[:-lag] / (left @ left) for lag in lags], 0.6, color=INK)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("lag", fontsize=9)
    finish(axes, "autocorrelation")
