"""`jaxhmm fit`: read, fit, save, report."""

from dataclasses import replace
from pathlib import Path

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.families import FamilyChoice
from jaxhmm.cli.commands.methods import FitRequest
from jaxhmm.cli.commands.results import check_targets, draw, drawing_options
from jaxhmm.cli.commands.shapes import counts, restrictions, with_start
from jaxhmm.cli.commands.training import TrainingData
from jaxhmm.cli.dataset.loading import data_to_fit
from jaxhmm.cli.dataset.saved import SavedModel, model_and_draws, side_inputs
from jaxhmm.cli.dataset.wording import worded_for
from jaxhmm.cli.files.output import check_outputs
from jaxhmm.cli.options import InputOptions, SourceOptions


def run(
    path: Path,
    output: Path,
    figure: Path | None,
    source: SourceOptions,
    inputs: InputOptions,
    labels: str | None,
    classes: str | None,
    method: FitRequest,
) -> None:
    check_targets(None, figure, [path, output, method.shape.start])
    check_outputs([output], [path, method.shape.start])
    if str(output) == "-":
        raise ValueError("A model is not text: give -o the name of a file.")
    if classes and not labels:
        raise ValueError("--classes orders the labels, so it needs --labels.")
    method.check(inputs.each)
    family = FamilyChoice.of(method.shape)
    shape, start = with_start(method.shape)
    data = data_to_fit(
        path,
        family.picking(source),
        inputs,
        start=start.recipe if start else None,
        labels=labels,
        classes=classes,
        n_regimes=max(counts(shape, "regimes"), default=None),
        flags=family.counts_events,
    )
    training = TrainingData.of(data, start)
    data = training.data
    with progress("Fitting"), worded_for(data, data.series):
        fitted, summary = replace(method, shape=shape).fit(training)
    model, sampled = model_and_draws(fitted)
    saved = SavedModel(
        model,
        replace(data.recipe, classes=model.regime_names or ()),
        summary,
        restrictions(shape),
        sampled,
    )
    saved.save(output)
    if figure is not None:
        from jaxhmm import plot

        panels = []
        for series, values in zip(data.series, training.values, strict=True):
            options = drawing_options(data, series) | side_inputs(replace(series, labels=None))
            panels.append(
                (plot.diagnostics, (values, saved.model_for(series.name, data.recipe)), options)
            )
        draw(figure, panels)
    print(summary)
