"""Decide which columns are time, sequence and signals where the user has not said."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.files.names import CALENDAR, fold, is_unnamed, natural_order, suggests, words_of
from jaxhmm.cli.files.table import FileTable
from jaxhmm.cli.files.times import YEAR
from jaxhmm.cli.messages import listed

# Fewer rows than this rise evenly by chance.
_ENOUGH_ROWS = 8
_TIME_RANKS: dict[str | None, int] = {"time": 0, "maybe time": 1}
_PERIODS = (*CALENDAR, "quarter", "week", "period")


def assign_roles(table: FileTable, recipe: Recipe, *, flags: bool = False) -> Recipe:
    """Fill in what `recipe` leaves open. `flags` lets columns of 0 and 1 be signals."""
    claimed: dict[str, str] = {}
    for role, names in recipe.roles():
        for name in names:
            own = table.require(name)
            if own in claimed and {role, claimed[own]} != {"exog", "covariates"}:
                raise ValueError(
                    f"Column {own!r} is given as {claimed[own]} and as {role}: pick one."
                )
            claimed[own] = role
    free = {name: table.kind(name) for name in table.frame.columns if name not in claimed}
    if recipe.sequence is None:
        recipe = replace(recipe, sequence=_find_sequence(table, free))
        free.pop(recipe.sequence or "", None)
    if recipe.time is None:
        recipe = replace(recipe, time=_find_time(table, free, recipe.sequence))
        free = {name: kind for name, kind in free.items() if name not in (recipe.time or ())}
    if table.reading.time_format and not recipe.time:
        raise ValueError(
            f"--time-format {table.reading.time_format} has no column to read in "
            f"{table.reading.source}: check it, and name the column with --time."
        )
    if not recipe.signals:
        recipe = replace(recipe, signals=_find_signals(table, free, recipe.sequence, flags))
    return recipe


def adapt(table: FileTable, recipe: Recipe) -> tuple[FileTable, Recipe]:
    """Fit a saved recipe to a new file, which may lack a header, a time or a sequence."""
    if not table.headed and recipe.inputs and not table.find(recipe.inputs[0]):
        table = _named_by_position(table, recipe)
    asked = recipe
    if recipe.time and not all(map(table.find, recipe.time)):
        recipe = replace(recipe, time=None)
    if recipe.sequence and not table.find(recipe.sequence):
        recipe = replace(recipe, sequence=None)
    recipe = assign_roles(table, recipe)
    if recipe.roles() != asked.roles():
        table.reading.note(describe(recipe))
    return table, recipe


def describe(recipe: Recipe) -> str:
    roles = "; ".join(f"{role} {listed(names, 40)}" for role, names in recipe.roles())
    return f"Columns: {roles}." + ("" if recipe.time else " Rows are taken in the file's order.")


def _named_by_position(table: FileTable, recipe: Recipe) -> FileTable:
    """Only one value a row can be matched safely: with more, their order is a guess."""
    for names in (recipe.inputs, (*(recipe.time or ()), *recipe.inputs)):
        if len(names) == table.frame.width and len(recipe.inputs) == 1:
            table.reading.note(f"Taking the columns as {listed(names)}.")
            renamed = dict(zip(table.frame.columns, names, strict=True))
            return replace(table, frame=table.frame.rename(renamed))
    raise ValueError(f"{table.reading.source} needs a header that names {listed(recipe.inputs)}.")


def _varies(table: FileTable, name: str) -> bool:
    column = table.frame[name].drop_nulls()
    return bool((column != column[0]).any())


def _find_sequence(table: FileTable, free: dict[str, str]) -> str | None:
    ids = [name for name, kind in free.items() if suggests(name) == "id" and kind != "empty"]
    height = table.frame.height
    ids = [
        name
        for name in ids
        if 2 * table.frame[name].n_unique() <= height
        or (fold(name) == "sequence" and height < _ENOUGH_ROWS)
    ]
    exact = [name for name in ids if fold(name) == "sequence"]
    varied = [name for name in ids if _varies(table, name)]
    if len(varied) > 1 and not exact:
        raise ValueError(
            f"Any of {listed(varied)} could mark the sequences of {table.reading.source}: "
            "pick one with --sequence, or pass --sequence none."
        )
    return next(iter(exact or varied), None)


def _find_time(
    table: FileTable, free: dict[str, str], sequence: str | None
) -> tuple[str, ...] | None:
    # By name and not by place, so that the order of the columns changes nothing.
    names = sorted(free, key=lambda name: (_TIME_RANKS.get(suggests(name), 2), natural_order(name)))
    dates = [name for name in names if free[name] in ("date", "datetime")]
    clocks = [name for name in names if free[name] == "clock"]
    if dates:
        date = next((name for name in dates if _varies(table, name)), dates[0])
        named = [name for name in clocks if suggests(name)]
        if named and (free[date] == "date" or table.frame[date].is_duplicated().any()):
            return (date, named[0])
        if _varies(table, date) or table.frame.height == 1:
            return (date,)
    parts = {words_of(name): name for name in names if free[name] == "number"}
    if "year" in parts and "quarter" in parts and "month" not in parts:
        return (parts["year"], parts["quarter"])
    calendar = next((i for i, part in enumerate(CALENDAR) if part not in parts), len(CALENDAR))
    if calendar > 1:
        return tuple(parts[part] for part in CALENDAR[:calendar])
    for name in names:
        if suggests(name) == "time" and free[name] != "empty":
            return (name,)
    for name in names:
        if suggests(name) == "maybe time" and name in clocks:
            return (name,)
        if suggests(name) == "maybe time" and free[name] == "number":
            steps = _steps(table, name, sequence)
            if len(steps) and ((steps > 0).all() or (steps < 0).all()):
                return (name,)
    # Left out, such a column would leave rows in an order that nobody has checked.
    unread = [name for name in names if free[name] == "text" and _looks_dated(table, name)]
    unread += [name for name in parts.values() if _names_each_row(table, name)]
    return (unread[0],) if unread else None


def _looks_dated(table: FileTable, name: str) -> bool:
    """Whether text is a time in a form that is not known, such as `März 2020` or `Week 07`."""
    cells = table.frame[name].drop_nulls()
    pattern = r"\d\d" if words_of(name) in _PERIODS else rf"^.{{0,16}}\b{YEAR}\b.{{0,16}}$"
    return cells.str.contains(pattern).all() and 4 * cells.n_unique() > min(len(cells), 40) > 1


def _names_each_row(table: FileTable, name: str) -> bool:
    """Whether numbers out of order are times still: shuffled years, or months such as 1.15."""
    if words_of(name) not in ("year", "yr", "quarter", "month"):
        return False
    values = table.numbers(name)
    return len(np.unique(values)) == len(values) > 1 and bool(
        np.nanmax(values % 1) or values.min() > 99
    )


def _steps(table: FileTable, name: str, sequence: str | None) -> np.ndarray:
    """A column's changes from one row to the next of the same sequence."""
    steps = pl.col("value").diff()
    frame = pl.DataFrame({"value": table.numbers(name)})
    if sequence:
        frame, steps = frame.with_columns(id=table.words(sequence)), steps.over("id")
    return frame.select(steps).to_series().drop_nulls().to_numpy()


def _why_no_signal(table: FileTable, name: str, kind: str, sequence: str | None) -> str | None:
    if kind != "number":
        return {"text": "text", "empty": "empty"}.get(kind, "times")
    hint = suggests(name)
    if hint == "time":
        return "times"
    if hint == "id" and words_of(name) != "series":
        return "identifiers"
    values = table.numbers(name)
    values = values[~np.isnan(values)]
    whole = bool((values == np.round(values)).all())
    steps = _steps(table, name, sequence)
    one_way = (steps >= 0).all() or (steps <= 0).all()
    if hint == "label" and whole and len(np.unique(values)) <= 50:
        return "labels; pass one as --labels to learn from it"
    if hint == "maybe time" and (
        one_way or (whole and words_of(name) in (*CALENDAR, "quarter", "week"))
    ):
        return "times"
    if (hint == "row" or is_unnamed(name)) and table.headed and whole:
        return "row numbers" if one_way or len(np.unique(values)) == len(values) else None
    even = len(steps) >= _ENOUGH_ROWS and steps[0] != 0 and np.allclose(steps, steps[0], 1e-3, 0)
    return "they only count up or down" if even else None


def _find_signals(
    table: FileTable, free: dict[str, str], sequence: str | None, flags: bool
) -> tuple[str, ...]:
    skipped: dict[str, list[str]] = defaultdict(list)
    signals: list[str] = []
    for name in sorted(free, key=natural_order):
        reason = _why_no_signal(table, name, free[name], sequence)
        (skipped[reason] if reason else signals).append(name)
    if not flags:
        binary = [name for name in signals if _is_flag(table.numbers(name))]
        if binary and len(binary) < len(signals):
            skipped["only 0 and 1, like labels; name them in --columns to use them"] = binary
            signals = [name for name in signals if name not in binary]
    if not signals:
        texts = skipped.pop("text", [])
        signals = [name for name in texts if 2 * table.frame[name].n_unique() <= table.frame.height]
        if others := [name for name in texts if name not in signals]:
            skipped["text"] = others
    reasons = "; ".join(f"{listed(names)} ({reason})" for reason, names in skipped.items())
    if not signals:
        found = f", only {reasons}" if reasons else ""
        raise ValueError(
            f"{table.reading.source} has no column to model{found}: name one with --columns."
        )
    if skipped:
        table.reading.note(f"Skipping {reasons}.")
    return tuple(signals)


def _is_flag(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())
