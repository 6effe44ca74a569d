"""From the user's options and a file to series that are ready for a model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxhmm.backend.progress import progress
from jaxhmm.cli.dataset.data import FileData, arrange
from jaxhmm.cli.dataset.labels import find_classes
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.roles import adapt, assign_roles, describe
from jaxhmm.cli.dataset.steps import across_gaps, with_spacing
from jaxhmm.cli.files.reading import Reading
from jaxhmm.cli.files.sources import find_table, split_file
from jaxhmm.cli.files.table import FileTable
from jaxhmm.cli.messages import listed, say
from jaxhmm.cli.options import InputOptions, SourceOptions


def split_names(text: str, table: FileTable | None = None) -> tuple[str, ...]:
    """The names in "A,B". A column whose own name has a comma is matched whole."""
    parts, names = text.split(","), []
    while parts:
        ends = range(len(parts), 1, -1)
        end = next((end for end in ends if table and table.find(",".join(parts[:end]))), 1)
        names.append(",".join(parts[:end]).strip())
        parts = parts[end:]
    return tuple(filter(None, names))


def reading_for(path: Path, source: SourceOptions, recipe: Recipe) -> Reading:
    decimal = source.decimal and {"point": ".", "comma": ","}[source.decimal]
    if source.dates and source.time_format:
        raise ValueError("--time-format says which of day and month is first: leave out --dates.")
    habits = recipe.habits | ({"time_format": source.time_format} if source.time_format else {})
    if source.dates:
        habits.pop("time_format", None)
    return Reading(
        path, source.encoding, source.sheet, decimal, source.dates, source.time_format, habits
    )


def wanted_names(source: SourceOptions, recipe: Recipe) -> tuple[str, ...]:
    return split_names(source.columns) if source.columns else recipe.inputs


def _with_options(
    table: FileTable, recipe: Recipe, source: SourceOptions, **roles: str | None
) -> Recipe:
    """Put the columns that the user named, as the file spells them, in place of the recipe's."""
    changes: dict[str, Any] = {"fill_gaps": source.fill_gaps or recipe.fill_gaps}
    if source.missing is not None:
        changes["missing"] = tuple(source.missing)
    roles |= {"signals": source.columns, "time": source.time, "sequence": source.sequence}
    for role, text in roles.items():
        if text is None:
            continue
        declined = role in ("time", "sequence") and text.lower() == "none" and not table.find(text)
        if role in ("sequence", "labels"):
            changes[role] = "" if declined else table.require(text)
        else:
            changes[role] = () if declined else tuple(map(table.require, split_names(text, table)))
    return replace(recipe, **changes)


def settle(
    table: FileTable, saved: Recipe, source: SourceOptions, labels: str | None = None
) -> tuple[FileTable, Recipe]:
    """A saved recipe, changed by the options and fitted to this table."""
    recipe = _with_options(table, replace(saved, labels=None), source, labels=labels)
    if saved.signals and len(recipe.signals) != len(saved.signals):
        raise ValueError(
            f"The model takes {len(saved.signals)} column(s), {listed(saved.signals)}, "
            f"but --columns names {len(recipe.signals)}."
        )
    return adapt(table, recipe)


class DataFile:
    """A file that is split into cells in the background, while the caller waits for JAX."""

    def __init__(self, path: Path, source: SourceOptions) -> None:
        self.path, self.source = path, source
        background = ThreadPoolExecutor(1)
        self._cells = background.submit(split_file, reading_for(path, source, Recipe()))
        background.shutdown(wait=False)

    def table(self, recipe: Recipe) -> FileTable:
        reading, wanted = (
            reading_for(self.path, self.source, recipe),
            wanted_names(self.source, recipe),
        )
        with progress("Reading"):
            return find_table(self._cells.result(), reading, wanted)

    def data(self, saved: Recipe, labels: str | None = None) -> FileData:
        """The file as a saved model expects it."""
        return arrange(*settle(self.table(saved), saved, self.source, labels))


def data_to_fit(
    path: Path,
    source: SourceOptions,
    inputs: InputOptions,
    *,
    start: Recipe | None = None,
    labels: str | None = None,
    classes: str | None = None,
    n_regimes: int | None = None,
    flags: bool = False,
) -> FileData:
    """Read a file for a fit, and say what each column was taken for."""
    recipe = start or Recipe()
    table = DataFile(path, source).table(recipe)
    recipe = _with_options(
        table,
        replace(recipe, labels=recipe.labels if table.find(recipe.labels or "") else None),
        source,
        labels=labels,
        exog=inputs.exog,
        covariates=inputs.covariates,
    )
    recipe = replace(
        assign_roles(table, recipe, flags=flags or recipe.labels is not None),
        transform=inputs.transform or recipe.transform,
        standardize=inputs.standardize or recipe.standardize,
    )
    if recipe.labels and not recipe.classes:
        found = split_names(classes) if classes else find_classes(table, recipe.labels, n_regimes)
        recipe = replace(recipe, classes=found)
    if inputs.each and not recipe.each:
        several = recipe.sequence and table.words(recipe.sequence).n_unique() > 1
        recipe = replace(recipe, each="sequence" if several else "column")
    recipe = replace(recipe, alphabets=recipe.alphabets or _alphabets(table, recipe))
    say(describe(recipe))
    data = arrange(table, recipe)
    say(" ".join([_describe_rows(data), *_suspect_codes(data)]))
    data = across_gaps(with_spacing(data))
    members = tuple(one.name for one in data.series) if recipe.each else ()
    return replace(data, recipe=replace(data.recipe, members=members))


def _alphabets(table: FileTable, recipe: Recipe) -> tuple[tuple[str, ...] | None, ...]:
    """The words of each signal that is text."""
    worded = [name for name in recipe.signals if table.kind(table.require(name)) == "text"]
    if worded and (recipe.transform or recipe.standardize or recipe.each == "column"):
        raise ValueError(
            f"Column {worded[0]!r} holds words, so it cannot have --transform, --standardize or "
            "a model of its own by --each."
        )
    found = [find_classes(table, name, None) if name in worded else None for name in recipe.signals]
    return tuple(found) if worded else ()


def _describe_rows(data: FileData) -> str:
    """A slip in a sequence's name shows here, as a sequence of one row."""
    shortest = min(data.series, key=len)
    text = f"Read {len(shortest):,} rows"
    if len(data.series) > 1 and data.recipe.each != "column":
        text = (
            f"Read {sum(map(len, data.series)):,} rows in {len(data.series):,} sequences, "
            f"of which the shortest, {shortest.name!r}, has {len(shortest):,}"
        )
    missing = sum(np.isnan(one.values).sum() for one in data.series)
    return f"{text}; missing values: {missing:,}." if missing else f"{text}."


def _suspect_codes(data: FileData) -> list[str]:
    """A code such as -999 is a signal's only negative value, and repeats."""
    codes = set()
    for column in np.concatenate([one.values for one in data.series]).T:
        below = column[column < 0]
        if len(below) > 1 and below.min() == below.max() <= -9:
            codes.add(f"{below[0]:g}")
    return [f"If {code} stands for missing, pass --missing {code}." for code in sorted(codes)]
