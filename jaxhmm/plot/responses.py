"""How a model responds: its regimes to a covariate, and its channels to a shock."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import special

from jaxhmm.backend.numerics import cast_floats, float_dtype, matmul
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.core.estimation import column_name
from jaxhmm.core.results import Fit
from jaxhmm.evaluation.bands import delta_errors, has_bands, impulse_response_bands, tails_of
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names, SeriesLike, SeriesList, SideInput
from jaxhmm.plot.signals import regime_labels
from jaxhmm.plot.style import INK, canvas, colours, finish, heading, label_x, legend

POINTS = 101
MOST_DRAWS = 1000
MOST_TICKS = 500
MOST_CHANNELS = 6


def effects(
    fit: Fit | HMM,
    covariates: SeriesLike | SeriesList | None = None,
    *,
    level: float = 0.95,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """The regimes' stationary probabilities against each covariate, with the others at their means.

    Args:
        fit: A fit with `covariates=`, which gives bands; or its model, which gives none.
        covariates: The values to span. By default those of the fit's training rows.
        level: The probability inside the bands. They are pointwise: by the delta method on the
            log-odds, or from a Bayesian fit's draws.
        names: The covariates' names. By default the model's.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.
    """
    model: Any = getattr(fit, "model", fit)
    chain = getattr(model, "chain", None)
    if not (isinstance(chain, CovariateChain) and hasattr(chain, "at")):
        raise InputError("This model has no effects; fit it with ", Option("covariates"), ".")
    if model.batch_shape:
        raise ValueError("A figure shows one fit, but this is a batch; pass `fit[i]`.")
    tails = tails_of(level)
    values, count = _covariates_of(fit, model, covariates), chain.n_covariates
    own = model.names.covariate_columns
    names = names or [column_name(own, "covariate", number) for number in range(count)]
    if len(names) != count:
        raise InputError(Option("names"), f" has {len(names)} entries, for {count} covariate(s).")

    spans = np.linspace(np.nanmin(values, 0), np.nanmax(values, 0), POINTS).T
    grid = np.where(np.eye(count, dtype=bool)[:, None], spans[..., None], np.nanmean(values, 0))
    curves, band = _curves(fit, cast_floats(chain), grid.astype(float_dtype()), tails)
    rows = -(-count // 3)
    figure = canvas(figure, 1 + 2.8 * rows, title)
    cells = figure.add_gridspec(rows, min(count, 3))
    for number, (x, name) in enumerate(zip(spans, names, strict=True)):
        axes = figure.add_subplot(cells[divmod(number, 3)])
        for regime, colour in enumerate(colours(chain.n_regimes)):
            axes.plot(x, curves[number, :, regime], color=colour, linewidth=1.6)
            if band is not None:
                axes.fill_between(x, *band[:, number, :, regime], color=colour, alpha=0.2, lw=0)
        ticks = values[:: -(-len(values) // MOST_TICKS), number]
        axes.scatter(ticks, 0 * ticks, marker="|", color=INK, alpha=0.3, linewidths=0.6)
        axes.set(ylim=(0, 1), xmargin=0)
        label_x(axes, name)
        finish(axes, "" if number % 3 else "stationary probability")
    legend(figure, regime_labels(model, regime_names, chain.n_regimes), *_band_key(band, level))
    return figure  # type: ignore[return-value]


def _band_key(band: np.ndarray | None, level: float | None) -> list[Patch]:
    if band is None or level is None:
        return []
    return [Patch(facecolor="0.85", label=f"{100 * level:g}% band")]


def _covariates_of(fit: Any, model: HMM, given: Any) -> np.ndarray:
    if given is not None:
        known = Names(model.names.covariate_columns)
        arrays = [part.y for part in series.read(given, names=known, words=False).parts]
    elif hasattr(fit, "rows"):
        arrays = [
            np.asarray(rows.covariates)[np.arange(rows.y.shape[1]) < np.asarray(lengths)[:, None]]
            for rows, lengths in fit.rows.batches
        ]
    elif hasattr(fit, "training"):
        arrays = [series.Rows(*part).covariates for part in fit.training]
    else:
        raise InputError("A model keeps no data, so give the ", Option("covariates"), " to span.")
    values = np.concatenate([np.reshape(a, (-1, np.shape(a)[-1])) for a in arrays]).astype(float)
    if values.shape[1] != (count := model.chain.n_covariates):
        raise InputError(
            Option("covariates"), f" has {values.shape[1]} column(s), but the model takes {count}."
        )
    return values


def _stationary(chain: CovariateChain, grid: Array) -> Float[Array, "covariates points regimes"]:
    return jax.vmap(jax.vmap(lambda point: chain.at(point).stationary))(grid)


@jax.jit
def _with_slopes(chain: CovariateChain, grid: Array) -> tuple[Array, dict[str, Array]]:
    """The probabilities, and the derivatives of their log-odds."""

    def log_odds(fields: dict[str, Array]) -> tuple[Array, Array]:
        probs = _stationary(chain.replace(**fields), grid)
        return jnp.log(probs / matmul(probs, 1 - jnp.eye(chain.n_regimes))), probs

    fields = {"intercept": chain.intercept, "effects": chain.effects}
    return jax.jacfwd(log_odds, has_aux=True)(fields)[::-1]


def _curves(
    fit: Any, chain: CovariateChain, grid: np.ndarray, tails: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The probabilities over the grid, and their (low, high) band if the fit has one."""
    if hasattr(fit, "draws"):
        stride = -(-len(fit.draws.chain.intercept) // MOST_DRAWS)
        some = jax.tree.map(lambda leaf: np.asarray(leaf)[::stride], fit.draws.chain)
        each = np.asarray(jax.jit(jax.vmap(_stationary, (0, None)))(some, grid))
        return each.mean(0), np.quantile(each, tails, axis=0)
    probs, slopes = jax.device_get(_with_slopes(chain, grid))
    if not hasattr(fit, "covariance") or chain.n_regimes == 1:
        return probs, None
    errors = delta_errors(fit, {f"chain.{name}": a for name, a in slopes.items()}, robust=False)
    if not np.isfinite(errors).any():
        return probs, None
    margin = np.multiply.outer(special.ndtri(tails), errors)
    return probs, special.expit(special.logit(probs.astype(float)) + margin)


def impulse_responses(
    model: Fit | HMM,
    horizon: int,
    *,
    orthogonal: bool = False,
    covariates: SideInput = None,
    level: float | None = 0.95,
    names: Sequence[str] | None = None,
    regime_names: Sequence[str] | None = None,
    title: str | None = None,
    figure: FigureBase | None = None,
) -> Figure:
    """Each channel's response to a shock in each channel, with a line for each starting regime.

    Args:
        model: An autoregression, or its fit, which gives bands. The first six channels are drawn.
        horizon: How many rows, with the shock's own as the first.
        orthogonal: Whether the shocks are uncorrelated and of one standard deviation.
        covariates: The drivers of the transitions into those rows, if there are any.
        level: The probability inside the bands of `impulse_response_bands`; `None` for no bands.
        names: The channels' names. By default the model's.
        regime_names: The legend. By default the model's names.
        title: A heading.
        figure: A matplotlib `Figure` or `SubFigure` to draw on. By default a new one.
    """
    own: Any = getattr(model, "model", model)
    options: Any = {"orthogonal": orthogonal, "covariates": covariates}
    found, band = np.asarray(own.impulse_responses(horizon, **options)), None
    if found.ndim != 4:
        raise ValueError("A figure shows one model, but this is a batch; pass `fit[i]`.")
    if level is not None and has_bands(model):
        band = np.array(impulse_response_bands(model, horizon, level=level, **options)[1:])  # type: ignore[arg-type]
    width = found.shape[-1]
    names = names or [column_name(own.names.columns, "channel", d) for d in range(width)]
    if len(names) != width:
        raise InputError(Option("names"), f" has {len(names)} entries, for {width} channel(s).")
    count = min(width, MOST_CHANNELS)
    figure = canvas(figure, max(3.8, 1 + 1.8 * count), title)
    panels = figure.subplots(count, count, sharex=True, squeeze=False)
    for (response, shock), axes in np.ndenumerate(panels):
        for regime, colour in enumerate(colours(len(found))):
            curve = found[regime, :, response, shock]
            axes.plot(curve, color=colour, marker="." if horizon < 30 else None)
            if band is not None:
                ends = band[:, regime, :, response, shock]
                axes.fill_between(range(horizon), *ends, color=colour, alpha=0.2, lw=0)
        axes.axhline(0, color=INK, linewidth=0.6)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        heading(axes, f"{names[shock]} → {names[response]}")
        finish(axes, "")
        label_x(axes, "rows after the shock" * (response == count - 1))
    legend(figure, regime_labels(own, regime_names, len(found)), *_band_key(band, level))
    return figure  # type: ignore[return-value]
