"""A filter that stops and carries on, for `filter`, `forecast` and `score`."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from jaxhmm.cli.commands.results import Answer, extras_of, state_columns
from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.dataset.overlap import Novelty, SeenRows
from jaxhmm.cli.dataset.saved import SavedModel, key_from, side_inputs
from jaxhmm.cli.dataset.state import Bookmark
from jaxhmm.cli.dataset.steps import across_gaps
from jaxhmm.cli.dataset.transforms import prepare
from jaxhmm.cli.dataset.wording import worded_for
from jaxhmm.cli.messages import listed, say

MOST_ROWS_PADDED = 50_000


@dataclass
class RunningFilter:
    """A model's progress through each sequence."""

    saved: SavedModel
    seed: int | None = None
    earlier: dict[str, Bookmark] = field(default_factory=dict)  # from runs before this one
    rows: Novelty = None
    latest: dict[str, Bookmark] = field(default_factory=dict)  # from this run, once written out
    skipped: int = 0
    _replayed: set[str] = field(default_factory=set)  # streams that began with rows seen before

    def once(self, data: FileData) -> list[Answer]:
        """Filter with no thought of carrying on.

        Short sequences are lengthened to the longest, which changes none of their rows and lets
        them share one compiled program.
        """
        self.saved.check_width(data)
        longest, answers = max(map(len, data.series)), []
        for one in data.series:
            padded = len(one) < longest <= MOST_ROWS_PADDED / len(data.series)
            series = one[np.minimum(np.arange(longest), len(one) - 1)] if padded else one
            answer, _ = self._filter(series, data, None)
            rows = slice(len(one))
            extras = {name: own[rows] for name, own in answer.extras.items()}
            answers.append(Answer(one, answer.values[rows], answer.probs[rows], None, extras))
        return answers

    def blank_extras(self) -> list[pl.Series]:
        """The further columns of a table with no rows, whose header must suit any that follow."""
        tracked = any(hasattr(own.state, "novelty") for own in self.earlier.values())
        names = state_columns(self.saved.model) + ["novelty"] * tracked
        return [pl.Series(name, dtype=pl.Float64) for name in names]

    def advance(
        self, data: FileData, *, streamed: bool = False
    ) -> tuple[list[Answer], dict[str, Bookmark]]:
        """Filter the new rows. Their bookmarks go into `latest` only when the caller says so."""
        self.saved.check_width(data)
        if self.rows and data.axis is not None and data.axis.kind == "dated":
            raise ValueError(
                f"The dates in {data.source} say which rows are new: leave out --rows."
            )
        known = self.earlier | self.latest
        counts = [(whole, self._count_seen(whole, data, streamed)) for whole in data.series]
        fresh = [(whole, count) for whole, count in counts if count < len(whole)]
        times = {
            whole.name: known[whole.name].seen.ticks for whole, _ in fresh if whole.name in known
        }
        data = across_gaps(replace(data, series=[whole[count:] for whole, count in fresh]), times)
        answers, bookmarks = [], {}
        for series, (whole, count) in zip(data.series, fresh, strict=True):
            answer, bookmark = self._filter(series, data, known.get(series.name), streamed)
            seen = bookmark.seen.extended(whole, count, same_file=series.name in self.latest)
            answers.append(answer)
            bookmarks[series.name] = replace(bookmark, seen=seen)
        self.skipped += sum(count for _, count in counts)
        return answers, bookmarks

    def _filter(
        self, series: FileSeries, data: FileData, before: Bookmark | None, streamed: bool = False
    ) -> tuple[Answer, Bookmark]:
        values, past = prepare(
            series.values,
            data.recipe,
            before.past if before else None,
            causal=True,
            name=series.name,
            ticks=series.ticks,
        )
        model = self.saved.predictor_for(series.name, data.recipe)
        key, state = key_from(self.seed), before.state if before else None
        if streamed and state is None:  # or the second row would wait for a second compilation
            state = model.init(key=key)
        with worded_for(data, [series]):
            start = {"key": key} if state is None else {"state": state}
            posterior = model.filter(values, **start, **side_inputs(series))
        bookmark = Bookmark(posterior.state, past, before.seen if before else SeenRows(), data.axis)
        extras = extras_of(posterior, model)
        return Answer(series, values, np.asarray(posterior.probs), None, extras), bookmark

    def _count_seen(self, series: FileSeries, data: FileData, streamed: bool) -> int:
        """How many of the first rows an earlier run has filtered."""
        if series.name in self.latest:
            if series.ticks is not None and self.latest[series.name].seen.by_time(series):
                column = listed(data.recipe.time or ())
                raise ValueError(
                    f"{data.source}, line {series.lines[0]}, column {column}"
                    ": the time repeats or goes back; put the oldest first, or pass --time none."
                )
            return 0
        if (bookmark := self.earlier.get(series.name)) is None:
            if self.earlier and "" in (series.name, *self.earlier):
                raise ValueError(
                    "Either the state or the data has sequences, and the other has none."
                )
            return 0
        seen, kind = bookmark.seen, data.axis.kind if data.axis else None
        if kind not in (bookmark.axis.kind.split(" or ") if bookmark.axis else [None]):
            raise ValueError("The state's times are of another kind than the data's: check --time.")
        whose = data.source + f" for {series.name!r}" * bool(series.name)
        if self.rows == "new":
            return 0
        if kind and (self.rows == "all" or series.name in self._replayed):
            count = seen.by_time(series)
        elif self.rows == "all":
            if streamed or (count := seen.everything.rows) > len(series):
                raise ValueError(
                    f"--rows all needs a file that begins with the {seen.everything.rows:,} rows "
                    f"seen so far, which {whose} is not."
                )
        elif (found := seen.count(series, kind, streamed)) is None:
            raise ValueError(
                f"The rows of {whose} have no dates, and may or may not have been filtered: pass "
                "--rows new if every row is new, or --rows all if they include those seen before."
            )
        elif not (count := found) and not streamed and (not kind or seen.by_time(series)):
            say(f"The rows of {whose} have no dates and differ from those seen, so all are new.")
        if count:
            self._replayed.add(series.name)
            is_last = series.ticks is None or series.ticks[count - 1] == seen.ticks[-1]
            last = series.values[count - 1]
            if is_last and not np.array_equal(last, bookmark.past.last, equal_nan=True):
                say(f"Line {series.lines[count - 1]} has changed since; its old values stand.")
        return count
