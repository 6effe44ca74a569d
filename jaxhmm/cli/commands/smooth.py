"""`jaxhmm smooth`."""

from pathlib import Path

import numpy as np

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.results import Answer, check_targets, extras_of, publish
from jaxhmm.cli.dataset.data import FileData
from jaxhmm.cli.dataset.loading import DataFile
from jaxhmm.cli.dataset.saved import SavedModel, key_from, load_model, side_inputs
from jaxhmm.cli.dataset.steps import across_gaps
from jaxhmm.cli.dataset.transforms import prepare
from jaxhmm.cli.dataset.wording import worded_for
from jaxhmm.cli.options import SourceOptions


def smooth(
    saved: SavedModel, data: FileData, seed: int | None, viterbi: bool = False
) -> list[Answer]:
    saved.check_width(data)
    answers = []
    for series in data.series:
        model, inputs = saved.model_for(series.name, data.recipe), side_inputs(series)
        values, _ = prepare(
            series.values, data.recipe, causal=False, name=series.name, ticks=series.ticks
        )
        with worded_for(data, [series]):
            predictor = saved.predictor_for(series.name, data.recipe)
            found = predictor.smooth(values, **inputs, key=key_from(seed))
            path = np.asarray(model.viterbi(values, **inputs)) if viterbi else None
        extras = extras_of(found, model)
        answers.append(Answer(series, values, np.asarray(found.probs), path, extras))
    return answers


def run(
    model: Path,
    path: Path,
    output: Path | None,
    figure: Path | None,
    viterbi: bool,
    source: SourceOptions,
    labels: str | None,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path])
    file = DataFile(path, source)
    saved = load_model(model)
    if viterbi and not hasattr(saved.model, "viterbi"):
        raise ValueError("--viterbi needs a model of the hmm engine.")
    data = across_gaps(file.data(saved.recipe, labels))
    with progress("Smoothing"):
        answers = smooth(saved, data, seed, viterbi)
    publish(data, answers, saved.model.n_regimes, output, figure)
