"""`jaxhmm smooth`."""

from pathlib import Path

import numpy as np

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.results import Answer, check_targets, publish
from jaxhmm.cli.dataset.data import Data
from jaxhmm.cli.dataset.loading import DataFile
from jaxhmm.cli.dataset.saved import Saved, key_from, load_model, naming_lines, side_inputs
from jaxhmm.cli.dataset.transforms import prepare
from jaxhmm.cli.options import Source


def smooth(saved: Saved, data: Data, seed: int | None, viterbi: bool = False) -> list[Answer]:
    saved.check_width(data)
    answers = []
    for series in data.series:
        model, inputs = saved.model_for(series, data), side_inputs(series)
        values, _ = prepare(series.values, data.recipe, causal=False)
        with naming_lines(series, data):
            probs = np.asarray(model.smooth(values, **inputs, key=key_from(seed)).probs)
            path = np.asarray(model.viterbi(values, **inputs)) if viterbi else None
        answers.append(Answer(series, values, probs, path))
    return answers


def run(
    model: Path,
    path: Path,
    output: Path | None,
    figure: Path | None,
    viterbi: bool,
    source: Source,
    labels: str | None,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path])
    file = DataFile(path, source)
    saved = load_model(model)
    if viterbi and not hasattr(saved.model, "viterbi"):
        raise ValueError("--viterbi needs a model of the hmm engine.")
    data = file.data(saved.recipe, labels)
    with progress("Smoothing"):
        answers = smooth(saved, data, seed, viterbi)
    publish(data, answers, saved.model.n_regimes, output, figure)
