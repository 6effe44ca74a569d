"""What a sweep returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhmm.backend.tables import aligned

REPEAT = "repeat"
PRINTED_ROWS = 60


class Table(dict[str, np.ndarray]):
    """NumPy columns by name: the grid's values, `repeat`, then the experiment's results."""

    def summary(self) -> "Table":
        """One row for each grid point: each result's mean over the repeats, and its `_se`.

        A NaN in any repeat makes the mean NaN, so that a failed run is not overlooked.

        Returns:
            The grid's columns, then each result and, with several repeats, its standard error.
        """
        names = list(self)
        place, repeats = names.index(REPEAT), int(self[REPEAT][-1]) + 1
        summary = Table({name: self[name][::repeats] for name in names[:place]})
        for name in names[place + 1 :]:
            points = [np.stack(runs) if runs.dtype == object else runs for runs in self._runs(name)]
            summary[name] = column_of([_widened(runs).mean(0) for runs in points])
            if repeats > 1:
                spreads = [_widened(runs).std(0, ddof=1) for runs in points]
                summary[f"{name}_se"] = column_of(spreads) / np.sqrt(repeats)
        return summary

    def _runs(self, name: str) -> list[Any]:
        return np.split(self[name], np.count_nonzero(self[REPEAT] == 0))

    def __repr__(self) -> str:
        length = len(next(iter(self.values()), ()))
        shown = range(length if length <= PRINTED_ROWS else 10)
        rows = ([_text(column[row]) for column in self.values()] for row in shown)
        lines = aligned([list(self), *rows], left=0)
        return "\n".join(lines + [f"... {length:,} rows in all"] * (len(shown) < length))


def column_of(values: Sequence[Any]) -> np.ndarray:
    """`values` as one array if they are alike, and otherwise as an array of objects."""
    kinds = {(type(value), getattr(value, "shape", ())) for value in values}
    if len(kinds) == 1 and isinstance(values[0], int | float | str | np.generic | np.ndarray):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def _widened(runs: np.ndarray) -> np.ndarray:
    return runs.astype(complex if np.iscomplexobj(runs) else float)


def _text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.4g}"
    text = np.array2string(value, precision=4) if isinstance(value, np.ndarray) else str(value)
    text = " ".join(text.split())
    return text if len(text) <= 40 else f"{text[:37]}..."
