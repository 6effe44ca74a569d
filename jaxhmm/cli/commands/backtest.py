"""`jaxhmm backtest`."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import jaxhmm as jh
from jaxhmm.backend.tables import aligned
from jaxhmm.cli.commands.families import FamilyChoice
from jaxhmm.cli.commands.predictive import NumericSignal, Summaries, level_name, numeric_signals
from jaxhmm.cli.commands.results import Answer, check_targets, publish
from jaxhmm.cli.commands.shapes import AUTO, hmm_arguments, n_candidates, with_start
from jaxhmm.cli.commands.training import TrainingData
from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.dataset.loading import data_to_fit
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.wording import worded_for
from jaxhmm.cli.messages import say
from jaxhmm.cli.options import HMMOptions, InputOptions, SourceOptions

USUAL_MIN_TRAIN = 500
TESTS = {"kupiec": "Kupiec p", "independence": "Independence p", "christoffersen": "Both p"}


def run(
    path: Path,
    output: Path | None,
    figure: Path | None,
    schedule: dict[str, Any],
    wanted: Summaries,
    source: SourceOptions,
    inputs: InputOptions,
    shape: HMMOptions,
    seed: int | None,
) -> None:
    check_targets(output, figure, [path, shape.start])
    if n_candidates(shape) > 1:
        raise ValueError("Choosing from a range would look ahead: give `backtest` one number.")
    if shape.regimes == AUTO:
        raise ValueError("--regimes auto would look ahead: give `backtest` one number.")
    family = FamilyChoice.of(shape)
    shape, start = with_start(shape)
    data = data_to_fit(
        path,
        family.picking(source),
        inputs,
        start=start.recipe if start else None,
        flags=family.counts_events,
    )
    wanted.check(numeric_signals(None, data.recipe))
    if schedule["min_train"] is None:
        shortest = min(map(len, data.series))
        schedule["min_train"] = min(
            USUAL_MIN_TRAIN, schedule["window"] or shortest, max(shortest // 2, 1)
        )
    training = TrainingData.of(data, start, schedule["min_train"])
    arguments = training.arguments()
    arguments.pop("labels", None)
    with worded_for(data, data.series):
        found = jh.walk_forward(**arguments, **schedule, **hmm_arguments(shape, training, seed))
    data, walks = training.data, found if isinstance(found, list) else [found]
    model = min(walks, key=lambda walk: int(walk.status)).models[-1]
    signals = numeric_signals(model, data.recipe)
    answers, tables, scores = [], [], []
    for series, values, walk in zip(data.series, training.values, walks, strict=True):
        if walk.status:
            _explain_failure(data, series, values, model)
        centre, scale = _units(data.recipe, series.name)
        columns = wanted.columns(walk.forecast, signals, centre, scale)
        densities = jh.metrics.predictive_densities(walk)
        columns.append(pl.Series("fitted_at", np.asarray(walk.fitted_at)).replace(-1, None))
        columns.append(pl.Series("log_predictive", densities, nan_to_null=True))
        answers.append(Answer(series, values, np.asarray(walk.probs)))
        tables.append(pl.DataFrame(columns))
        for signal in signals if walk.forecast.mean is not None and wanted.levels else ():
            actual = (centre + scale * values)[:, signal.channel]
            names = [series.name] * (data.recipe.each != "column" and len(walks) > 1)
            names.append(data.signals_of(series)[signal.channel])
            own = _quantile_scores(actual, tables[-1], signal, wanted)
            scores += [[" ".join(names), *row] for row in own]
    table = pl.concat(tables)
    publish(data, answers, model.n_regimes, output, figure, *table)
    say(
        f"Fitted on the first {schedule['min_train']:,} rows, then again every "
        f"{schedule['refit_every']:,}."
    )
    # The scores keep out of a table that is printed.
    report = say if output is None or str(output) == "-" else print
    for line in _report(table["log_predictive"], scores, wanted):
        report(line)


def _units(recipe: Recipe, name: str) -> tuple[Any, Any]:
    """What undoes any standardising, which was by the rows of the first fit."""
    if not recipe.standardize:
        return 0, 1
    return np.array(recipe.scales[name]["mean"]), np.array(recipe.scales[name]["sd"])


def _explain_failure(data: FileData, series: FileSeries, values: np.ndarray, model: Any) -> None:
    """Among several series, the library marks one that failed and goes on. Bad input is refused."""
    from jaxhmm.core.status import check_data
    from jaxhmm.inputs.series import read

    with worded_for(data, [series]):
        y = pl.DataFrame(values, data.signals_of(series), orient="row")
        rows = read(y, series.exog, series.covariates)
        check_data(rows, model.n_regimes, support=model.emission.support)
    say(f"{series.name!r} has no estimates; a backtest of it alone says why.")


def _quantile_scores(
    actual: np.ndarray, table: pl.DataFrame, signal: NumericSignal, wanted: Summaries
) -> list[list[str]]:
    """A breach is a value below a quantile up to the median, or above a higher one."""
    if signal.is_angle:
        return []
    levels = wanted.levels
    quantiles = np.array([table[level_name("q", q) + signal.suffix].to_numpy() for q in levels])
    losses, rows = np.asarray(jh.metrics.pinball_loss(actual, quantiles, list(levels))), []
    for level, quantile, loss in zip(levels, quantiles, losses, strict=True):
        side, rate = (1, level) if level <= 0.5 else (-1, 1 - level)
        found = jh.metrics.coverage_test(side * actual, side * quantile, rate)
        # Counts tie with their quantiles, so even right ones are breached at another rate.
        tests = ["-" if signal.is_discrete else f"{getattr(found, t):.3f}" for t in TESTS]
        if wanted.shortfall:  # which is of the lower tail
            shortfall = table[level_name("es", level) + signal.suffix].to_numpy()
            p_value = jh.metrics.shortfall_test(actual, quantile, shortfall, level).p_value
            tests.append(f"{p_value:.3f}" if side == 1 else "-")
        counts = [str(found.rows), str(found.breaches), f"{rate * int(found.rows):.1f}"]
        rows += [[f"{level:.12g}", f"{loss:.5g}", *counts, *tests]] * bool(found.rows)
    return rows


def _report(densities: pl.Series, scores: list[list[str]], wanted: Summaries) -> list[str]:
    if not densities.count():
        return []
    titles = ["Signal", "Level", "Pinball loss", "Rows", "Breaches", "Expected", *TESTS.values()]
    titles += ["Shortfall p"] * wanted.shortfall
    return [
        f"Log score: {np.nanmean(densities.to_numpy()):.4f}, the mean log predictive density of "
        f"the {densities.count():,} rows predicted.",
        *(aligned([titles, *scores]) if scores else ()),
    ]
