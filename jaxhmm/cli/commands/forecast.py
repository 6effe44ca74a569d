"""`jaxhmm forecast`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.filter import Filter
from jaxhmm.cli.commands.results import check_targets, draw, drawing_options, regime_columns
from jaxhmm.cli.dataset.data import Data, Series, arrange, beside
from jaxhmm.cli.dataset.loading import DataFile, split_names
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.roles import adapt
from jaxhmm.cli.dataset.saved import key_from, load_model
from jaxhmm.cli.dataset.transforms import Past
from jaxhmm.cli.files.output import write_table
from jaxhmm.cli.files.times import following
from jaxhmm.cli.messages import listed, say
from jaxhmm.cli.options import Source


def run(
    model: Path,
    path: Path,
    horizon: int,
    output: Path | None,
    figure: Path | None,
    quantiles: str,
    future: Path | None,
    source: Source,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path, future])
    levels = _levels(quantiles)
    file = DataFile(path, source)
    saved = load_model(model)
    data = file.data(saved.recipe)
    coming = _read_future(future, data, source)
    tables, panels = [], []
    with progress("Forecasting"):
        answers, places = Filter(saved, seed).advance(data)
        for series, values, probs, _ in answers:
            place, times = places[series.name], data.times_of(series)
            forecast = saved.model_for(series, data).forecast(
                state=place.state,
                horizon=horizon,
                key=key_from(seed),
                **_future_inputs(coming, series, horizon),
            )
            ahead = None if times is None else following(times, horizon)
            tables.append(_table(data, series, forecast, ahead, levels, place.past))
            options = drawing_options(data, series) | {"posterior": probs}
            if ahead is not None and ahead.dtype != pl.Time:
                options["future_time"] = ahead.to_numpy()
            panels.append(((values, forecast), options))
    if figure is not None:
        from jaxhmm import plot

        draw(figure, [(plot.forecast, *panel) for panel in panels])
    say(f"The forecast is of {listed(map(data.recipe.units, data.recipe.signals))}.")
    table = pl.concat(tables)
    if data.times is not None and table.to_series(data.index.width - 1).has_nulls():
        say("The times are not evenly spaced, so the rows ahead have only a step.")
    write_table(table, output)


def _levels(text: str) -> list[float]:
    try:
        levels = [] if text == "none" else sorted(set(map(float, split_names(text))))
        if all(0 < level < 1 for level in levels):
            return levels
    except ValueError:
        pass
    raise ValueError(f"--quantiles takes levels between 0 and 1, as in 0.05,0.95, not {text!r}.")


def _read_future(path: Path | None, data: Data, source: Source) -> Data | None:
    recipe = data.recipe
    needed = tuple(dict.fromkeys((*recipe.exog, *recipe.covariates)))
    if path is None and needed:
        raise ValueError(
            f"The model needs the coming values of {listed(needed)}: pass --future FILE."
        )
    if path is None:
        return None
    if not needed:
        raise ValueError(
            "--future is for a model with --exog or --covariates, and this has neither."
        )
    plain = Recipe(
        needed, recipe.time, recipe.sequence, missing=recipe.missing, habits=recipe.habits
    )
    file = DataFile(path, replace(source, columns=None, sheet=None))
    table, plain = adapt(file.table(plain), plain)
    return arrange(table, replace(plain, exog=recipe.exog, covariates=recipe.covariates))


def _future_inputs(coming: Data | None, series: Series, horizon: int) -> dict[str, Any]:
    """This sequence's rows of the future file, after its last time if both have times."""
    if coming is None:
        return {}
    shared = len(coming.series) == 1 and not coming.series[0].name
    own = next((one for one in coming.series if shared or one.name == series.name), None)
    if own is not None and own.ticks is not None and series.ticks is not None:
        own = own[own.ticks > series.ticks[-1]]
    if own is None or len(own) < horizon:
        whose = f" of {series.name!r}" if series.name else ""
        raise ValueError(f"{coming.source} needs {horizon} rows{whose} after the data's last.")
    return {"future_exog": own[:horizon].exog, "future_covariates": own[:horizon].covariates}


def _table(
    data: Data,
    series: Series,
    forecast: Any,
    ahead: pl.Series | None,
    levels: list[float],
    past: Past,
) -> pl.DataFrame:
    probs, recipe = np.asarray(forecast.probs), data.recipe
    horizon = len(probs)
    index = data.index[np.full(horizon, series.rows[-1])] if data.index.width else pl.DataFrame()
    if data.times is not None:
        index = index.with_columns(data.times.clear(horizon) if ahead is None else ahead)
    columns = [*regime_columns(probs, recipe.classes), pl.Series("step", np.arange(horizon) + 1)]
    if forecast.mean is not None:
        centre, scale = past.mean_and_sd() if recipe.standardize else (0, 1)
        summaries = {
            "mean": centre + scale * np.asarray(forecast.mean),
            "sd": scale * np.sqrt(np.asarray(forecast.variance)),
        }
        if levels:
            found = centre + scale * np.asarray(forecast.quantiles(levels))
            summaries |= {
                f"q{100 * level:02g}": at for level, at in zip(levels, found, strict=True)
            }
        for channel, name in enumerate(data.signals_of(series)):
            suffix = "" if recipe.each == "column" else f"_{name}"
            columns += [
                pl.Series(kind + suffix, array[:, channel]) for kind, array in summaries.items()
            ]
        columns.append(pl.Series("units", [recipe.transform or "level"] * horizon))
    return beside(index, pl.DataFrame(columns))
