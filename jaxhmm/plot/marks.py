"""Lines and bands along a time axis, whose cost does not grow with the number of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes

from jaxhmm.inputs import frames
from jaxhmm.plot.style import INK, colours, finish

# About two for each pixel of a figure's width.
MOST_COLUMNS = 2400


class Timeline:
    """Where each row lies on the axis. Past `MOST_COLUMNS` rows, neighbours share a column."""

    def __init__(self, time: Any, length: int) -> None:
        self.x, self.dated = to_axis(np.arange(length) if time is None else time)
        if len(self.x) != length:
            raise ValueError(f"`time` has {len(self.x)} entries, but there are {length} rows.")
        if not (np.diff(self.x) >= 0).all():
            raise ValueError("`time` must be in order, oldest first, with nothing missing.")
        self.starts = np.unique(np.linspace(0, length, MOST_COLUMNS, endpoint=False).astype(int))
        self.step = float(np.median(np.diff(self.x[-1000:]))) if length > 1 else 1.0
        before = self.x[self.starts[1:] - 1]
        inner = (before + self.x[self.starts[1:]]) / 2
        self.edges = np.concatenate(
            [[self.x[0] - self.step / 2], inner, [self.x[-1] + self.step / 2]]
        )

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean of each column's rows, counting a missing one as zero."""
        counts = np.diff(self.starts, append=len(self.x))
        return np.add.reduceat(np.nan_to_num(values, nan=0.0), self.starts) / counts[:, None]

    def line(self, axes: Axes, values: np.ndarray, colour: Any = INK) -> None:
        """A shared column spans its least value to its greatest, so that no spike is lost."""
        x = self.x
        if len(self.starts) < len(x):
            extremes = [pick.reduceat(values, self.starts) for pick in (np.fmin, np.fmax)]
            x, values = np.repeat(x[self.starts], 2), np.column_stack(extremes).ravel()
        axes.plot(x, values, color=colour, linewidth=0.9 if len(x) < 1000 else 0.5)
        known = np.pad(~np.isnan(values), 1)
        alone = known[1:-1] & ~known[:-2] & ~known[2:]
        if alone.any():
            axes.plot(x[alone], values[alone], ".", color=colour, markersize=2)

    def shade(self, axes: Axes, regimes: np.ndarray, n_regimes: int, alpha: float) -> None:
        """Colour the background by regime; a shared column mixes the colours of its rows."""
        shares = self.means((regimes[:, None] == np.arange(n_regimes)).astype(np.float32))
        known = shares.sum(axis=1, keepdims=True)
        rgb = shares @ colours(n_regimes)[:, :3] / np.maximum(known, 1e-9)
        # Mixed with white here: transparent cells would show their seams.
        tint = np.clip(1 - alpha * known * (1 - rgb), 0, 1)
        limits = axes.get_ylim()
        axes.pcolormesh(
            self.edges,
            [0, 1],
            tint[None],
            transform=axes.get_xaxis_transform(),
            rasterized=True,
            zorder=0,
        )
        axes.set(xlim=self.edges[[0, -1]], ylim=limits)

    def probabilities(self, axes: Axes, probs: np.ndarray) -> None:
        """Stack the regimes' probabilities, regime 0 at the bottom."""
        means = self.means(probs)
        steps = np.vstack([means, means[-1:]]).T
        axes.stackplot(self.edges, steps, colors=colours(len(steps)), step="post", linewidth=0)
        axes.set(xlim=self.edges[[0, -1]], ylim=(0, 1), yticks=[0, 0.5, 1])
        finish(axes, "probability", dated=self.dated)


def to_axis(time: Any) -> tuple[np.ndarray, bool]:
    """Positions on a matplotlib axis, and whether they are dates. Zoned times keep their clock."""
    if hasattr(time, "to_timestamp") and hasattr(time, "freqstr"):
        time = time.to_timestamp()
    if getattr(time, "tz", None) is not None:
        time = time.tz_convert(None) + time[0].utcoffset()
    time = np.asarray(time)
    if time.dtype.kind == "m":
        return time / np.timedelta64(1, "s"), False
    if time.dtype.kind in "iuf":
        return time.astype(float), False
    try:
        dates = time if time.dtype.kind in "MO" else time.astype("datetime64")
        return matplotlib.dates.date2num(dates), True
    except (ValueError, TypeError, AttributeError):
        raise ValueError("`time` must hold numbers or dates.") from None


class Signals(NamedTuple):
    values: np.ndarray
    names: list[str]
    timeline: Timeline


def read_signals(
    y: Any, time: Any, names: Sequence[str] | None, wanted: Sequence[str] | None = None
) -> Signals:
    """One series, with the times and names that its table has unless others are given."""
    found = None
    if frames.is_table(y):
        y, own_time = _split_time(y)
        time = own_time if time is None else time
        y, found = frames.read_numbers(y, "y", wanted)
    values = np.asarray(y, float)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size:
        raise ValueError(
            f"A figure shows one series, (T,) or (T, D), but `y` has shape {values.shape}."
        )
    width = values.shape[1]
    numbered = ["y"] if width == 1 else [f"channel {at}" for at in range(width)]
    names = names or found or wanted or numbered
    if len(names) != width:
        raise ValueError(f"`names` has {len(names)} entries, but there are {width} channels.")
    return Signals(values, list(names), Timeline(time, len(values)))


def _split_time(table: Any) -> tuple[Any, Any]:
    """A table's column of dates, or else an index that can serve as an axis."""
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
