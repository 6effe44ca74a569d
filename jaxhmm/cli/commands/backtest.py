"""`jaxhmm backtest`."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import jaxhmm as jh
from jaxhmm.cli.commands.results import Answer, check_targets, publish
from jaxhmm.cli.commands.shapes import hmm_arguments, n_candidates, with_start
from jaxhmm.cli.commands.training import TrainingData
from jaxhmm.cli.dataset.loading import data_to_fit
from jaxhmm.cli.dataset.wording import worded_for
from jaxhmm.cli.messages import say
from jaxhmm.cli.options import HMMOptions, InputOptions, SourceOptions

USUAL_MIN_TRAIN = 500


def run(
    path: Path,
    output: Path | None,
    figure: Path | None,
    schedule: dict[str, Any],
    source: SourceOptions,
    inputs: InputOptions,
    shape: HMMOptions,
    seed: int | None,
) -> None:
    check_targets(output, figure, [path, shape.start])
    if n_candidates(shape) > 1:
        raise ValueError("Choosing from a range would look ahead: give `backtest` one number.")
    shape, start = with_start(shape)
    data = data_to_fit(
        path, source, inputs, start=start.recipe if start else None, flags=shape.counts_events
    )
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
    posteriors = found if isinstance(found, list) else [found]
    answers = [
        Answer(series, values, np.asarray(posterior.probs))
        for series, values, posterior in zip(data.series, training.values, posteriors, strict=True)
    ]
    scores = np.concatenate(list(map(jh.metrics.predictive_densities, posteriors)))
    column = pl.Series("log_predictive", scores, nan_to_null=True)
    if column.count():
        say(
            f"Fitted on the first {schedule['min_train']:,} rows, then again every "
            f"{schedule['refit_every']:,}. The mean log predictive density of the "
            f"{column.count():,} rows predicted is {np.nanmean(scores):.4f}."
        )
    publish(data, answers, answers[0].probs.shape[1], output, figure, column)
