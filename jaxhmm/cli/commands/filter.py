"""`jaxhmm filter`: a file, a file that grows from run to run, or a stream."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import polars as pl

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.results import check_targets, publish, regime_table
from jaxhmm.cli.commands.resuming import RunningFilter
from jaxhmm.cli.dataset.data import arrange
from jaxhmm.cli.dataset.loading import DataFile, reading_for, settle, wanted_names
from jaxhmm.cli.dataset.overlap import Novelty
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.saved import load_model
from jaxhmm.cli.dataset.state import StateFile
from jaxhmm.cli.dataset.steps import across_gaps
from jaxhmm.cli.files.output import csv_writer, is_parquet
from jaxhmm.cli.files.reading import STDIN
from jaxhmm.cli.files.sources import stream_tables
from jaxhmm.cli.files.table import FileTable
from jaxhmm.cli.messages import say
from jaxhmm.cli.options import SourceOptions

SECONDS_BETWEEN_SAVES = 5


def run(
    model: Path,
    path: Path,
    output: Path | None,
    figure: Path | None,
    state: Path | None,
    rows: Novelty,
    source: SourceOptions,
    labels: str | None,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path], state)
    if rows and state is None:
        raise ValueError("--rows goes with --state.")
    if path == STDIN and (figure or is_parquet(output)):
        raise ValueError(
            "Rows from standard input are answered as CSV, with no figure: name a file."
        )
    file = None if path == STDIN else DataFile(path, source)
    saved = load_model(model)
    before = StateFile.load(state, saved)
    running = RunningFilter(saved, seed, before.bookmarks, rows)
    # A rerun has no rows to give, and must not replace those of the first run.
    precious = (
        bool(before.bookmarks) and output not in (None, STDIN) and Path(str(output)).is_file()
    )

    def remember(recipe: Recipe) -> None:
        if state is not None and running.latest:
            StateFile(recipe, before.bookmarks | running.latest).save(state, saved)

    if file is None:
        _follow(running, before.recipe, source, labels, output, precious, remember)
    else:
        data = file.data(before.recipe, labels)
        with progress("Filtering"):
            if state is None:
                answers = running.once(across_gaps(data))
            else:
                answers, running.latest = running.advance(data)
        if answers or not precious:
            blank = [] if answers else running.blank_extras()
            publish(data, answers, saved.model.n_regimes, output, figure, *blank)
        remember(data.recipe)
    if running.skipped:
        say(f"Skipping {running.skipped:,} row(s) no later than those in {state}.")
    if precious and not running.latest:
        say(f"There are no new rows, so {output} is left as it is.")


def _follow(
    running: RunningFilter,
    recipe: Recipe,
    source: SourceOptions,
    labels: str | None,
    output: Path | None,
    precious: bool,
    remember: Callable[[Recipe], None],
) -> None:
    """Answer standard input as it arrives. The state never runs ahead of the output."""
    reading, printed = reading_for(STDIN, source, recipe), output in (None, STDIN)
    names: dict[str, str] = {}
    write: Callable[[pl.DataFrame], None] | None = None
    saved_at = time.monotonic()

    def answer(table: FileTable) -> None:
        nonlocal write
        try:
            data = arrange(table, recipe, streamed=True)
            answers, bookmarks = running.advance(data, streamed=True)
        except ValueError:
            if table.frame.height == 1:
                raise
            # The rows before a bad one are answered, just as if they had come one by one.
            half = table.frame.height // 2
            answer(table.rows(slice(half)))
            answer(table.rows(slice(half, None)))
            return
        if answers or not precious:
            write = write or opened.enter_context(csv_writer(output))
            blank = [] if answers else running.blank_extras()
            write(regime_table(data, answers, running.saved.model.n_regimes, *blank))
        running.latest |= bookmarks

    try:
        with ExitStack() as opened:
            for table in stream_tables(
                reading, wanted_names(source, recipe), any(recipe.alphabets)
            ):
                if not names:
                    named, recipe = settle(table, recipe, source, labels)
                    names = dict(zip(table.frame.columns, named.frame.columns, strict=True))
                answer(replace(table, frame=table.frame.rename(names, strict=False)))
                if printed and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    remember(replace(recipe, habits=reading.habits))
                    saved_at = time.monotonic()
        printed = True
    finally:
        if printed:
            remember(replace(recipe, habits=reading.habits))
