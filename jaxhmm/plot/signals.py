"""A figure's input: one series, or a list of them end to end, with times and names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxhmm.core.constraints import wrapped
from jaxhmm.emissions.continuous.circular import circular_channels
from jaxhmm.inputs import frames, series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Names
from jaxhmm.plot.marks import Timeline, to_axis
from jaxhmm.plot.style import INK, finish

MOST_DIVIDERS = 100
MOST_WORDS = 12
HALF_TURNS = (-np.pi, 0, np.pi), ("\N{MINUS SIGN}π", "0", "π")


class Signals(NamedTuple):
    data: Data
    values: np.ndarray  # (rows, channels); angles lie between -pi and pi
    names: list[str]
    circular: np.ndarray
    timeline: Timeline

    @property
    def lengths(self) -> list[int]:
        return [len(part.y) for part in self.data.parts]

    @property
    def y(self) -> Any:
        """As a model's verbs take it."""
        arrays = [part.y for part in self.data.parts]
        return arrays if self.data.is_list else arrays[0]

    def words(self, channel: int) -> tuple[str, ...] | None:
        alphabets = self.data.names.alphabets
        return alphabets[channel] if alphabets else None

    def joined(self, results: Any, pick: Any = np.asarray) -> np.ndarray:
        """Something of each row, from one result or from a list with one for each series."""
        if not self.data.is_list:
            results = [results]
        elif not isinstance(results, list | tuple) or len(results) != len(self.lengths):
            raise InputError(
                Option("y"), f" is a list of {len(self.lengths)} series, so give a result for each."
            )
        arrays = [np.asarray(pick(result)) for result in results]
        for array, rows in zip(arrays, self.lengths, strict=True):
            if array.ndim > 2 or array.shape[:1] != (rows,):
                raise InputError(
                    Option("y"), f" has {rows} rows, but the result has shape {array.shape}."
                )
        return np.concatenate(arrays)

    def draw(self, axes: Axes, channel: int, timeline: Timeline, rows: slice = slice(None)) -> None:
        """A channel along time. Angles and words are dots, since a line between them would lie."""
        values, words = self.values[rows, channel], self.words(channel)
        if self.circular[channel]:
            timeline.dots(axes, values)
            axes.set(ylim=(-np.pi, np.pi))
            axes.set_yticks(*HALF_TURNS)
        elif words and len(words) <= MOST_WORDS:
            timeline.dots(axes, values)
            axes.set(ylim=(-0.5, len(words) - 0.5))
            axes.set_yticks(range(len(words)), words, parse_math=False)
        else:
            timeline.line(axes, values)
        finish(axes, self.names[channel])

    def divide(self, axes: Axes) -> None:
        """Mark where each series of a list begins."""
        starts, x = np.cumsum(self.lengths[:-1], dtype=int), self.timeline.x
        for at in starts if len(starts) <= MOST_DIVIDERS else ():
            axes.axvline((x[at - 1] + x[at]) / 2, color=INK, linewidth=0.8, linestyle=":")


def read_signals(
    y: Any,
    time: Any,
    names: Sequence[str] | None,
    known: Names = Names(),  # noqa: B008
    emission: Any = None,
) -> Signals:
    """With the times and names that the tables have, unless others are given.

    `known` picks the columns and codes the words, as a model would.
    """
    is_list = is_list_of_series(y)
    tables, times = zip(*map(_split_time, y if is_list else [y]), strict=True)
    data = series.read(list(tables) if is_list else tables[0], names=known)
    for part in data.parts:
        if part.y.ndim != 2 or not part.y.size:
            raise InputError(
                "A figure shows one series, (T,) or (T, D), or a list of them, but ",
                Option("y"),
                f" has shape {part.y.shape}.",
            )
    values = np.concatenate([np.asarray(part.y, float) for part in data.parts])
    width = values.shape[1]
    numbered = ["y"] if width == 1 else [f"channel {at}" for at in range(width)]
    names = names or data.names.columns or numbered
    if len(names) != width:
        raise InputError(
            Option("names"), f" has {len(names)} entries, but there are {width} channels."
        )
    circular = np.zeros(width, bool)
    if emission is not None and emission.n_channels == width:
        circular = circular_channels(emission)
        values[:, circular] = wrapped(values[:, circular])
    if time is not None:
        times = tuple(time) if is_list and is_list_of_series(time) else (time,)
    return Signals(data, values, list(names), circular, _timeline(times, len(values), time is None))


def read_for(fit: Any, y: Any, time: Any, names: Sequence[str] | None) -> Signals:
    """`read_signals`, as a model or a fit's model reads its rows."""
    model = getattr(fit, "model", fit)
    known = Names(model.names.columns, alphabets=model.names.alphabets)
    return read_signals(y, time, names, known, getattr(model, "emission", None))


def smoother_of(fit: Any) -> Any:
    """What has the verbs: a Bayesian fit averages them over its draws."""
    return fit if hasattr(fit, "smooth") else fit.model


def is_list_of_series(y: Any) -> bool:
    return isinstance(y, list | tuple) and any(
        getattr(item, "ndim", 0) > 0 or frames.is_table(item) for item in y
    )


def _timeline(times: Sequence[Any], length: int, found: bool) -> Timeline:
    """Series whose own times overlap are laid out by row number."""
    if any(time is None for time in times):
        return Timeline(np.arange(length), length)
    positions, dated = zip(*map(to_axis, times), strict=True)
    x = np.concatenate(positions)
    if found and len(times) > 1 and not (np.diff(x) >= 0).all():
        return Timeline(np.arange(length), length)
    return Timeline(x, length, all(dated))


def _split_time(table: Any) -> tuple[Any, Any]:
    """A table's column of dates, or else an index that can serve as an axis."""
    if not frames.is_table(table):
        return table, None
    import narwhals as nw

    wrapped = nw.from_native(table, eager_only=True, allow_series=True)
    if isinstance(wrapped, nw.DataFrame):
        dates = [name for name, dtype in wrapped.schema.items() if dtype.is_temporal()]
        if dates:
            return wrapped.drop(dates).to_native(), wrapped[dates[0]].to_numpy()
    index = frames.index_of(table)
    if index is None or index.inferred_type in ("string", "mixed", "categorical"):
        return table, None
    return table, index if index.is_monotonic_increasing else None


def regime_labels(result: Any, given: Sequence[str] | None, n_regimes: int) -> list[str]:
    names = given or getattr(result, "regime_names", None)
    return list(names or (f"regime {regime}" for regime in range(n_regimes)))


def most_probable(probs: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(probs[:, 0]), -1, probs.argmax(axis=1))
