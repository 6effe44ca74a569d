"""`jaxhmm filter`: a file, a file that grows from run to run, or a stream."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from jaxhmm.backend.progress import progress
from jaxhmm.cli.commands.results import Answer, check_targets, publish, regime_table
from jaxhmm.cli.dataset.data import Data, Series, arrange
from jaxhmm.cli.dataset.loading import DataFile, reading_for, settle, wanted_names
from jaxhmm.cli.dataset.memory import Checksum, Place, load_places, save_places
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.saved import Saved, key_from, load_model, naming_lines, side_inputs
from jaxhmm.cli.dataset.transforms import prepare
from jaxhmm.cli.files.output import csv_writer, is_parquet
from jaxhmm.cli.files.stream import STDIN, stream_tables
from jaxhmm.cli.files.table import Table
from jaxhmm.cli.messages import listed, say
from jaxhmm.cli.options import Source

SECONDS_BETWEEN_SAVES = 5
MOST_ROWS_PADDED = 50_000


@dataclass
class Filter:
    """A model's progress through each sequence."""

    saved: Saved
    seed: int | None = None
    earlier: dict[str, Place] = field(default_factory=dict)  # from runs before this one
    latest: dict[str, Place] = field(default_factory=dict)  # from this run, once written out

    def once(self, data: Data) -> list[Answer]:
        """Filter with no thought of carrying on.

        Short sequences are lengthened to the longest, which changes none of their rows and lets
        them share one compiled program.
        """
        longest = max(map(len, data.series))
        if longest * len(data.series) > MOST_ROWS_PADDED:
            return self.advance(data)[0]
        padded = [one[np.minimum(np.arange(longest), len(one) - 1)] for one in data.series]
        answers, _ = self.advance(replace(data, series=padded))
        return [
            Answer(one, answer.values[: len(one)], answer.probs[: len(one)])
            for one, answer in zip(data.series, answers, strict=True)
        ]

    def advance(
        self, data: Data, *, streamed: bool = False
    ) -> tuple[list[Answer], dict[str, Place]]:
        """Filter the new rows. Their places go into `latest` only when the caller says so."""
        self.saved.check_width(data)
        answers, places = [], {}
        dated = data.times is not None and data.times.dtype.is_temporal()
        for whole in data.series:
            place = self.latest.get(whole.name) or self.earlier.get(whole.name)
            series = whole[self._rows_seen(whole, data, dated, streamed) :]
            if not len(series):
                continue
            values, past = prepare(
                series.values, data.recipe, place.past if place else None, causal=True
            )
            model = self.saved.model_for(series, data)
            start = {"state": place.state} if place else {"key": key_from(self.seed)}
            if streamed and not place:  # or the second row would wait for a second compilation
                start = {"state": model.init(**start)}
            with naming_lines(series, data):
                posterior = model.filter(values, **start, **side_inputs(series))
            answers.append(Answer(series, values, np.asarray(posterior.probs)))
            everything, last_file = Checksum(), Checksum()
            if series.ticks is None:
                everything = (place.everything if place else Checksum()).extended(series.values)
                if whole.name in self.latest:
                    last_file = self.latest[whole.name].last_file
                last_file = last_file.extended(whole.values)
            last = None if series.ticks is None else series.ticks[-1].item()
            places[series.name] = Place(posterior.state, past, last, dated, everything, last_file)
        return answers, places

    def _rows_seen(self, series: Series, data: Data, dated: bool, streamed: bool) -> int:
        if series.name in self.latest:
            if series.ticks is not None and self.latest[series.name].rows_seen(series):
                column = listed(data.recipe.time or ())
                raise ValueError(
                    f"{data.source}, line {series.lines[0]}, column {column}"
                    ": the time repeats or goes back; put the oldest first, or pass --time none."
                )
            return 0
        place = self.earlier.get(series.name)
        if place is None:
            if self.earlier and "" in (series.name, *self.earlier):
                raise ValueError(
                    "Either the state or the data has sequences, and the other has none."
                )
            return 0
        if (place.time is None, place.dated) != (series.ticks is None, dated):
            raise ValueError("The state's times are of another kind than the data's: check --time.")
        if series.ticks is None and streamed:
            return 0
        seen = place.rows_seen(series)
        if series.ticks is None and not seen:
            say("The file has no time column and does not begin as before, so every row is new.")
        is_last = seen and series.ticks is not None and series.ticks[seen - 1] == place.time
        if is_last and not np.array_equal(series.values[seen - 1], place.past.last, equal_nan=True):
            say(f"Line {series.lines[seen - 1]} has changed since; its old values stand.")
        return seen


def run(
    model: Path,
    path: Path,
    output: Path | None,
    figure: Path | None,
    state: Path | None,
    source: Source,
    labels: str | None,
    seed: int | None,
) -> None:
    check_targets(output, figure, [model, path], state)
    if path == STDIN and (figure or is_parquet(output)):
        raise ValueError(
            "Rows from standard input are answered as CSV, with no figure: name a file."
        )
    file = None if path == STDIN else DataFile(path, source)
    saved = load_model(model)
    earlier, habits = load_places(state, saved)
    running = Filter(saved, seed, earlier)
    recipe = replace(saved.recipe, habits=saved.recipe.habits | habits)

    def remember(habits: dict[str, str]) -> None:
        if state is not None and running.latest:
            save_places(state, earlier | running.latest, saved, habits)

    if file is None:
        _follow(running, recipe, source, labels, output, remember)
        return
    data = file.data(recipe, labels)
    with progress("Filtering"):
        answers, running.latest = running.advance(data) if state else (running.once(data), {})
    if skipped := sum(map(len, data.series)) - sum(len(answer.series) for answer in answers):
        say(f"Skipping {skipped:,} row(s) no later than those in {state}.")
    publish(data, answers, saved.model.n_regimes, output, figure)
    remember(data.recipe.habits)


def _follow(
    running: Filter,
    recipe: Recipe,
    source: Source,
    labels: str | None,
    output: Path | None,
    remember: Callable[[dict[str, str]], None],
) -> None:
    """Answer standard input as it arrives. The state never runs ahead of the output."""
    reading, printed = reading_for(source, recipe), output in (None, STDIN)
    settled, saved_at = None, time.monotonic()

    def answer(table: Table, recipe: Recipe, write: Callable[[pl.DataFrame], None]) -> None:
        try:
            data = arrange(table, recipe, streamed=True)
            answers, places = running.advance(data, streamed=True)
        except ValueError:
            if table.frame.height == 1:
                raise
            # The rows before a bad one are answered, just as if they had come one by one.
            half = table.frame.height // 2
            answer(table.rows(slice(half)), recipe, write)
            answer(table.rows(slice(half, None)), recipe, write)
            return
        write(regime_table(data, answers, running.saved.model.n_regimes))
        running.latest |= places

    try:
        with csv_writer(output) as write:
            for table in stream_tables(reading, wanted_names(source, recipe)):
                if settled is None:
                    named, settled = settle(table, recipe, source, labels)
                    names = dict(zip(table.frame.columns, named.frame.columns, strict=True))
                answer(
                    replace(table, frame=table.frame.rename(names, strict=False)), settled, write
                )
                if printed and time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    remember(reading.habits)
                    saved_at = time.monotonic()
        printed = True
    finally:
        if printed:
            remember(reading.habits)
