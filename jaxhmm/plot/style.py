"""What all figures share: colours, size, and users' text left as text."""

import functools
import io
import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.dates
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch

# The palette of Okabe and Ito, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
INK = "#222222"
WIDTH = 10.0
MOST_COLOURS = 64


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook can show without pyplot, which would keep it alive."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi="figure")
        return image.getvalue()


def stacked(count: int) -> tuple[Figure, list[FigureBase]]:
    """A figure and its parts, one above another. Pass each to a drawing function's `figure=`.

    Args:
        count: How many parts.
    """
    figure = Figure(figsize=(WIDTH, 1), layout="constrained")
    return figure, [figure] if count == 1 else list(figure.subfigures(count, squeeze=False)[:, 0])


def canvas(figure: FigureBase | None, height: float, title: str | None) -> Any:
    """The figure to draw on: a new one, or the caller's, grown to fit if `stacked` made it."""
    figure = stacked(1)[0] if figure is None else figure
    root = figure.figure
    if isinstance(root, Figure):
        root.set_figheight(max(root.get_figheight(), height * max(1, len(root.subfigs))))
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold", parse_math=False)
    return figure


def colours(n_regimes: int) -> np.ndarray:
    """One RGBA row per regime. A regime keeps its colour, however many follow it."""
    if n_regimes <= len(PALETTE):
        return to_rgba_array(PALETTE[:n_regimes])
    return to_rgba_array(np.resize(_extended_palette(), (n_regimes, 3)))


def perceived(rgb: np.ndarray) -> np.ndarray:
    """Colours in Ottosson's (2020) Oklab, where distance is how different they look."""
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    cones = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    axes = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
    return np.cbrt(linear @ np.transpose(cones)) @ np.transpose(axes)


@functools.cache
def _extended_palette() -> np.ndarray:
    """Each new colour is the farthest from those before it, as in Glasbey et al. (2007)."""
    grid = np.array(list(itertools.product(np.linspace(0, 1, 12), repeat=3)))
    places = perceived(grid)
    fit = (np.abs(places[:, 0] - 0.62) < 0.25) & (np.hypot(*places[:, 1:].T) < 0.22)
    grid, places, chosen = grid[fit], places[fit], to_rgba_array(PALETTE)[:, :3]
    while len(chosen) < MOST_COLOURS:
        nearest = np.linalg.norm(places[:, None] - perceived(chosen), axis=-1).min(1)
        chosen = np.vstack([chosen, grid[nearest.argmax()]])
    return chosen


def finish(axes: Axes, label: str, *, dated: bool = False) -> None:
    """Label the vertical axis, and drop the frame."""
    axes.set_ylabel(label if len(label) <= 32 else label[:31] + "…", parse_math=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    if dated:
        locator = matplotlib.dates.AutoDateLocator()
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))


def label_x(axes: Axes, label: str) -> None:
    axes.set_xlabel(label, parse_math=False, fontsize=9)


def heading(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=10, parse_math=False)


def legend(figure: Any, names: Sequence[str], *others: Any) -> None:
    """The regimes' colours, and any other labelled artists, under the figure."""
    handles = [Patch(color=colour) for colour in colours(len(names))] + list(others)
    labels = [*names, *(artist.get_label() for artist in others)]
    # Set afterwards: a legend would drop a name that starts with an underscore.
    made = figure.legend(
        handles,
        [" "] * len(labels),
        loc="outside lower center",
        ncols=min(len(labels), 7),
        frameon=False,
        fontsize=9,
    )
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
