"""`jaxhmm score`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import jaxhmm as jh
from jaxhmm.backend.progress import progress
from jaxhmm.backend.tables import aligned
from jaxhmm.cli.commands.resuming import RunningFilter
from jaxhmm.cli.commands.smooth import smooth
from jaxhmm.cli.dataset.data import arrange
from jaxhmm.cli.dataset.labels import find_classes
from jaxhmm.cli.dataset.loading import DataFile, settle
from jaxhmm.cli.dataset.saved import load_model
from jaxhmm.cli.dataset.steps import across_gaps
from jaxhmm.cli.options import SourceOptions


def run(
    model: Path,
    path: Path,
    labels: str | None,
    hindsight: bool,
    source: SourceOptions,
    seed: int | None,
) -> None:
    file = DataFile(path, source)
    saved = load_model(model)
    labels = labels or saved.recipe.labels
    if labels is None:
        raise ValueError("Name the column of known regimes with --labels.")
    table, recipe = settle(file.table(saved.recipe), saved.recipe, source, labels)
    found = find_classes(table, labels, saved.model.n_regimes)
    learned = bool(saved.recipe.labels or saved.recipe.classes)
    data = across_gaps(arrange(table, recipe if learned else replace(recipe, classes=found)))
    truths = [np.asarray(one.labels) for one in data.series]
    unlabelled = replace(data, series=[replace(one, labels=None) for one in data.series])
    with progress("Scoring"):
        answers = (
            smooth(saved, unlabelled, seed)
            if hindsight
            else RunningFilter(saved, seed).once(unlabelled)
        )

    n_regimes = saved.model.n_regimes
    names = list(
        data.recipe.classes or map(str, range(max(n_regimes, 1 + max(map(np.max, truths)))))
    )
    names += [f"other {extra + 1}" for extra in range(n_regimes - len(names))]
    probs = [np.pad(answer.probs, [(0, 0), (0, len(names) - n_regimes)]) for answer in answers]
    lines = [f"The {'smoother' if hindsight else 'filter'} against {labels!r}"]
    if not learned:
        probs, matches = _matched(truths, probs, separately=bool(recipe.each))
        pairs = ", ".join(f"{k} is {names[at]!r}" for k, at in enumerate(matches[:n_regimes]))
        how = "for each model" if recipe.each else f"({pairs})"
        lines.append(f"The model was fitted without labels, so regimes are matched to them {how}.")
    print("\n".join([*lines, *_report(truths, probs, names)]))


def _matched(
    truths: list[np.ndarray], probs: list[np.ndarray], separately: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """The probabilities with regimes renumbered to agree best, and the first renumbering."""

    def best(truth: np.ndarray, own: np.ndarray) -> np.ndarray:
        return np.asarray(jh.metrics.best_relabelling(truth, own.argmax(axis=1), own.shape[1]))

    if separately:
        matches = list(map(best, truths, probs))
    else:
        matches = [best(np.concatenate(truths), np.concatenate(probs))] * len(probs)
    renumbered = [own[:, np.argsort(match)] for own, match in zip(probs, matches, strict=True)]
    return renumbered, matches[0]


def _report(truths: list[np.ndarray], probs: list[np.ndarray], names: list[str]) -> list[str]:
    regimes = [own.argmax(axis=1) for own in probs]
    truth = np.concatenate(truths)
    counts = np.asarray(
        jh.metrics.confusion_matrix(truth, np.concatenate(regimes), len(names))
    ).astype(int)
    rows = counts.sum()
    switches = np.array([np.count_nonzero(np.diff(own[own >= 0])) for own in truths])
    waited = np.nansum(np.asarray(jh.metrics.detection_delay(truths, regimes)) * switches)
    delay = "no switch to detect"
    if switches.any():
        delay = f"{waited / switches.sum():.2f} rows on average, over {switches.sum():,} switches"
    cells = [
        ["", *names],
        *([name, *map(str, row)] for name, row in zip(names, counts, strict=True)),
    ]
    return [
        f"Accuracy:     {np.trace(counts) / rows:.4f} on {rows:,} labelled rows "
        f"(the commonest label alone: {counts.sum(axis=1).max() / rows:.4f})",
        f"Brier score:  {float(jh.metrics.brier_score(truth, np.concatenate(probs))):.4f}",
        f"Delay:        {delay}",
        f"False alarms: {np.nansum(np.asarray(jh.metrics.false_alarms(truths, regimes))):,.0f}",
        "Confusion (a row for each label, a column for each estimate):",
        *("  " + line for line in aligned(cells, left=0)),
    ]
