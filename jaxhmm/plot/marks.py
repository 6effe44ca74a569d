"""Lines and bands along a time axis, whose cost does not grow with the number of rows."""

from typing import Any

import matplotlib.dates
import numpy as np
from matplotlib.axes import Axes

from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.plot.style import INK, colours, finish

# About two for each pixel of a figure's width.
MOST_COLUMNS = 2400
MOST_DOTS = 10_000


class Timeline:
    """Where each row lies on the axis. Past `MOST_COLUMNS` rows, neighbours share a column."""

    def __init__(self, x: np.ndarray, length: int, dated: bool = False) -> None:
        self.x, self.dated = x, dated
        if len(self.x) != length:
            raise InputError(
                Option("time"), f" has {len(self.x)} entries, but there are {length} rows."
            )
        if not (np.diff(self.x) >= 0).all():
            raise InputError(
                Option("time"), " must be in order, oldest first, with nothing missing."
            )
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

    def dots(self, axes: Axes, values: np.ndarray) -> None:
        some = slice(None, None, -(-len(values) // MOST_DOTS))
        size = 3 if len(values) < 1000 else 1.5
        axes.plot(self.x[some], values[some], ".", color=INK, markersize=size, linewidth=0)

    def band(self, axes: Axes, low: np.ndarray, high: np.ndarray, **style: Any) -> None:
        low, high = np.fmin.reduceat(low, self.starts), np.fmax.reduceat(high, self.starts)
        low, high = np.append(low, low[-1]), np.append(high, high[-1])
        axes.fill_between(self.edges, low, high, step="post", linewidth=0, **style)

    def raster(self, axes: Axes, values: np.ndarray) -> None:
        """A row for each channel, from white at its low values to black at its high ones."""
        with np.errstate(invalid="ignore"):
            means = np.ma.masked_invalid(self.means(values) / self.means(1.0 * ~np.isnan(values)))
        shades = np.ma.masked_all(means.shape)
        for channel in np.flatnonzero(means.count(0)):
            low, high, top = np.quantile(means[:, channel].compressed(), [0.005, 0.995, 1])
            shades[:, channel] = (means[:, channel] - low) / (high - low or top - low or 1)
        rows = np.arange(values.shape[1] + 1) - 0.5
        greys = matplotlib.colormaps["Greys"].with_extremes(bad="#f6e3e3")
        axes.pcolormesh(self.edges, rows, shades.T, cmap=greys, vmin=0, vmax=1, rasterized=True)
        axes.set(xlim=self.edges[[0, -1]], ylim=rows[[-1, 0]])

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

    def probabilities(self, axes: Axes, probs: np.ndarray, band: Any = None) -> None:
        """Stacked, with regime 0 at the bottom; or as lines, if each has a (low, high) `band`."""
        means = self.means(probs)
        steps = np.vstack([means, means[-1:]]).T
        palette = colours(len(steps))
        if band is None:
            axes.stackplot(self.edges, steps, colors=palette, step="post", linewidth=0)
        else:
            for own, low, high, colour in zip(steps, band[0].T, band[1].T, palette, strict=True):
                self.band(axes, low, high, color=colour, alpha=0.3)
                axes.step(self.edges, own, where="post", color=colour, linewidth=1, clip_on=False)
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
        raise InputError(Option("time"), " must hold numbers or dates.") from None
