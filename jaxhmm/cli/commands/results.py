"""Tables and figures of regimes, for every command that gives one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxhmm.backend.atomic import replacing
from jaxhmm.backend.progress import progress
from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.files.output import check_outputs, check_table_format, write_table
from jaxhmm.cli.messages import say

FIGURE_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
MOST_SEQUENCES_DRAWN = 6
EXTRAS = ("low", "high", "novelty")


class Answer(NamedTuple):
    """What a model says of one series."""

    series: FileSeries
    values: np.ndarray  # as the model saw them
    probs: np.ndarray
    regimes: np.ndarray | None = None  # if not the most probable of each row
    extras: Mapping[str, np.ndarray] = {}  # further columns of the table


def state_columns(model: Any) -> list[str]:
    """Two for each entry of a switching linear system's state: its mean, and its sd."""
    names = getattr(model, "latent_names", ())
    return [f"{kind}_{name}" for name in names for kind in ("state", "state_sd")]


def extras_of(posterior: Any, model: Any) -> dict[str, np.ndarray]:
    """The columns that some models have: a band for each probability, the novelty, or the state."""
    if columns := state_columns(model):
        variances = np.diagonal(np.asarray(posterior.latent_cov), axis1=1, axis2=2)
        both = np.stack([posterior.latent, np.sqrt(variances.clip(0))], -1)
        return {name: both[:, at // 2, at % 2] for at, name in enumerate(columns)}
    found = {name: np.asarray(own) for name, own in posterior.extras.items() if name in EXTRAS}
    bands = {
        f"{end}_{regime}": found[end][:, regime]
        for regime in range(posterior.probs.shape[1] * ("low" in found))
        for end in ("low", "high")
    }
    return bands | {name: own for name, own in found.items() if own.ndim == 1}


def check_targets(
    table: Path | None, figure: Path | None, inputs: Sequence[Path | None], *others: Path | None
) -> None:
    """Refuse bad places for a command's results before it starts work."""
    check_table_format(table)
    if figure is not None and figure.suffix.lower() not in FIGURE_FORMATS:
        raise ValueError(f"A figure's name must end in one of {', '.join(FIGURE_FORMATS)}.")
    check_outputs([table, figure, *others], inputs)


def regime_columns(
    probs: np.ndarray, classes: Sequence[str], regimes: np.ndarray | None = None
) -> list[pl.Series]:
    """`regime`, by name if it has one, then `p_0`, `p_1`, ...; blank where there is no answer."""
    regime = pl.Series("regime", probs.argmax(axis=1) if regimes is None else regimes)
    regime = regime.set(pl.Series(np.isnan(probs[:, 0])), None)
    if classes:
        regime = pl.Series("regime", classes).gather(regime)
    return [regime, *(pl.Series(f"p_{k}", p, nan_to_null=True) for k, p in enumerate(probs.T))]


def regime_table(
    data: FileData, answers: Sequence[Answer], n_regimes: int, *more: pl.Series
) -> pl.DataFrame:
    probs = np.concatenate([np.zeros((0, n_regimes)), *(answer.probs for answer in answers)])
    paths = [answer.regimes for answer in answers if answer.regimes is not None]
    columns = regime_columns(probs, data.recipe.classes, np.concatenate(paths) if paths else None)
    columns += [
        pl.Series(name, np.concatenate([one.extras[name] for one in answers]), nan_to_null=True)
        for name in (answers[0].extras if answers else ())
    ]
    return data.results([answer.series for answer in answers], pl.DataFrame([*columns, *more]))


def publish(
    data: FileData,
    answers: Sequence[Answer],
    n_regimes: int,
    output: Path | None,
    figure: Path | None,
    *more: pl.Series,
) -> None:
    """Draw the figure first: a pipe that closes early must not cost it."""
    if figure is not None and answers:
        from jaxhmm import plot

        panels = [
            (plot.regimes, (answer.values, _drawn(answer)), drawing_options(data, answer.series))
            for answer in answers
        ]
        draw(figure, panels)
    table = regime_table(data, answers, n_regimes, *more)
    if output is None:
        write_table(table, None)
    else:
        with progress("Writing"):
            write_table(table, output)


def _drawn(answer: Answer) -> SimpleNamespace:
    """What a figure reads of a posterior."""
    novelty = {name: own for name, own in answer.extras.items() if name == "novelty"}
    return SimpleNamespace(probs=answer.probs, **novelty)


def drawing_options(data: FileData, series: FileSeries) -> dict[str, Any]:
    """What every figure of a series is told about it."""
    recipe, times = data.recipe, data.times_of(series)
    scaled = "standardised " * recipe.standardize
    if times is not None and times.dtype == pl.Time:
        times = times.to_physical() / 3.6e12  # hours
    return {
        "time": None if times is None else times.to_numpy(),
        "names": [scaled + recipe.units(name) for name in data.signals_of(series)],
        "regime_names": recipe.classes or None,
        "title": f"{data.index.columns[0]} {series.name}" if len(data.series) > 1 else None,
    }


def draw(path: Path, panels: Sequence[tuple[Any, tuple, dict]]) -> None:
    """Call each drawing function on a part of one figure, and save that."""
    from jaxhmm import plot

    if len(panels) > MOST_SEQUENCES_DRAWN:
        say(f"The figure shows the first {MOST_SEQUENCES_DRAWN} of {len(panels)} series.")
        panels = panels[:MOST_SEQUENCES_DRAWN]
    with progress("Drawing"), replacing(path) as draft:
        figure, parts = plot.stacked(len(panels))
        for (function, arguments, options), part in zip(panels, parts, strict=True):
            function(*arguments, **options, figure=part)
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=130)
