"""`jaxhmm forecast`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.predictive import NumericSignal, Summaries, numeric_signals
from jaxhmm.cli.commands.results import check_targets, draw, drawing_options, regime_columns
from jaxhmm.cli.commands.resuming import RunningFilter
from jaxhmm.cli.dataset.data import FileData, arrange, beside
from jaxhmm.cli.dataset.loading import DataFile
from jaxhmm.cli.dataset.overlap import Novelty
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.roles import adapt
from jaxhmm.cli.dataset.saved import key_from, load_model
from jaxhmm.cli.dataset.state import Bookmark, StateFile
from jaxhmm.cli.dataset.steps import following
from jaxhmm.cli.files.output import write_table
from jaxhmm.cli.messages import listed, say
from jaxhmm.cli.options import SourceOptions, given

if TYPE_CHECKING:
    from jaxhmm.core.results import Forecast


def run(
    model: Path,
    path: Path | None,
    horizon: int,
    output: Path | None,
    figure: Path | None,
    wanted: Summaries,
    future: Path | None,
    state: Path | None,
    rows: Novelty,
    source: SourceOptions,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path, future, state])
    if wanted.cumulative and figure is not None:
        raise ValueError("--plot draws rows beside their history: leave out --cumulative.")
    if state is not None:
        state.stat()
        if figure is not None:
            raise ValueError("--plot draws the history, which a state lacks: leave out --state.")
    elif path is None or rows:
        raise ValueError("--rows goes with --state." if rows else "Give DATA, --state, or both.")
    if path is None and (rows or (given(source) and future is None)):
        raise ValueError("The options for reading a file need a file: give DATA.")
    file = None if path is None else DataFile(path, source)
    saved = load_model(model)
    before = StateFile.load(state, saved)
    data = None if file is None else file.data(before.recipe)
    recipe = before.recipe if data is None else data.recipe
    coming = _read_future(future, recipe, source)
    tables, panels = [], []
    with progress("Forecasting"):
        running = RunningFilter(saved, seed, before.bookmarks, rows)
        answers, latest = ([], {}) if data is None else running.advance(data)
        for name, bookmark in (before.bookmarks | latest).items():
            signals = numeric_signals(saved.model_for(name, recipe), recipe)
            forecast = saved.predictor_for(name, recipe).forecast(
                state=bookmark.state,
                horizon=horizon,
                key=key_from(seed),
                **_future_inputs(coming, name, bookmark.seen.ticks, horizon),
            )
            index, ahead = _index(name, bookmark, recipe, horizon)
            table = _table(name, bookmark, recipe, forecast, wanted, signals)
            tables.append(beside(index, table))
            panels.append((forecast, ahead))
    if figure is not None and data is not None:
        from jaxhmm import plot

        drawings = []
        for (series, values, probs, *_), (forecast, ahead) in zip(answers, panels, strict=True):
            options = drawing_options(data, series) | {"posterior": probs}
            if ahead is not None:
                options["future_time"] = ahead.to_numpy()
            drawings.append((plot.forecast, (values, forecast), options))
        draw(figure, drawings)
    sums = "the running sums of " * wanted.cumulative
    say(f"The forecast is of {sums}{listed(map(recipe.units, recipe.signals))}.")
    if bookmark.axis is not None and any(ahead is None for _, ahead in panels):
        say("The last times show no even step, so the rows ahead have only a number.")
    write_table(pl.concat(tables, how="vertical_relaxed"), output)


def _read_future(path: Path | None, recipe: Recipe, source: SourceOptions) -> FileData | None:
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


def _future_inputs(
    coming: FileData | None, name: str, ticks: np.ndarray, horizon: int
) -> dict[str, np.ndarray | None]:
    """This sequence's rows of the future file, after its last time if both have times."""
    if coming is None:
        return {}
    shared = len(coming.series) == 1 and not coming.series[0].name
    own = next((one for one in coming.series if shared or one.name == name), None)
    if own is not None and own.ticks is not None and len(ticks):
        own = own[own.ticks > ticks[-1]]
    if own is None or len(own) < horizon:
        whose = f" of {name!r}" if name else ""
        raise ValueError(f"{coming.source} needs {horizon} rows{whose} after the data's last.")
    return {"future_exog": own[:horizon].exog, "future_covariates": own[:horizon].covariates}


def _index(
    name: str, bookmark: Bookmark, recipe: Recipe, horizon: int
) -> tuple[pl.DataFrame, pl.Series | None]:
    """The sequence and time columns, and the coming times if they are known."""
    title = "column" if recipe.each == "column" else recipe.sequence or "sequence"
    columns, ahead = [pl.Series(title, [name] * horizon)] if name else [], None
    if bookmark.axis is not None:
        times = bookmark.axis.times(bookmark.seen.ticks)
        ahead = following(times, horizon)
        columns.append(times.clear(horizon) if ahead is None else ahead)
    return pl.DataFrame(columns), ahead


def _table(
    name: str,
    bookmark: Bookmark,
    recipe: Recipe,
    forecast: "Forecast",
    wanted: Summaries,
    signals: list[NumericSignal],
) -> pl.DataFrame:
    probs = np.asarray(forecast.probs)
    horizon = len(probs)
    columns = [*regime_columns(probs, recipe.classes), pl.Series("step", np.arange(horizon) + 1)]
    scaled = bookmark.past.mean_and_sd(recipe.scales.get(name))
    columns += wanted.columns(forecast, signals, *(scaled if recipe.standardize else (0, 1)))
    if forecast.mean is not None:
        units = "cumulative " * wanted.cumulative + (recipe.transform or "level")
        columns.append(pl.Series("units", [units] * horizon))
    return pl.DataFrame(columns)
