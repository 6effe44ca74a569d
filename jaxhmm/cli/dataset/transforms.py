"""Differences, log returns and standardising, in a form that can stop and carry on."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxhmm.cli.dataset.data import FileData
from jaxhmm.cli.dataset.recipe import Recipe

# A sequence is known again by so many first rows.
KNOWN_BY_ROWS = 8
# A file without sequences continues the fit's if it begins within so many mean steps of its end.
MOST_STEPS_AFTER = 10


@dataclass(frozen=True)
class Past:
    """All that a transform needs of a sequence's earlier rows, one entry per signal.

    The names of these fields are part of a state file's format.
    """

    last: np.ndarray  # the last raw row
    held: np.ndarray  # the last value that was not missing
    origin: np.ndarray  # the first value seen; sums are taken from it to keep their digits
    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    matched: int = 0  # how many rows agree with a sequence of the fit; -1 once one does not

    @classmethod
    def empty(cls, n_signals: int) -> "Past":
        unknown, zeros = np.full(n_signals, np.nan), np.zeros(n_signals)
        return cls(unknown, unknown, unknown, zeros, zeros, zeros)

    def mean_and_sd(self, fitted: dict[str, Any] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The fit's, for a sequence of the fit; else those so far, NaN until there are two rows."""
        count = np.where(self.count > 1, self.count, np.nan)
        variance = (self.squares - self.total**2 / count) / (count - 1)
        mean, sd = self.origin + self.total / count, np.sqrt(np.maximum(variance, 0))
        if fitted is not None:
            known = (np.expand_dims(self.matched, -1) > 0) & (np.array(fitted["sd"]) > 0)
            mean, sd = np.where(known, fitted["mean"], mean), np.where(known, fitted["sd"], sd)
        return mean, np.where(sd == 0, 1, sd)


def _changes(
    raw: np.ndarray, transform: str | None, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each value's change since the last one that was not missing, and the last such values."""
    if transform is None:
        return raw, held
    levels = np.vstack([held, raw])
    latest = np.where(np.isnan(levels), 0, np.arange(len(levels))[:, None])
    levels = np.take_along_axis(levels, np.maximum.accumulate(latest), axis=0)
    return raw - levels[:-1] if transform == "diff" else np.log(raw / levels[:-1]), levels[-1]


def prepare(
    raw: np.ndarray,
    recipe: Recipe,
    past: Past | None = None,
    *,
    causal: bool,
    name: str = "",
    ticks: np.ndarray | None = None,
) -> tuple[np.ndarray, Past]:
    """The model's input from the rows of the sequence `name`.

    A sequence of the fit is scaled as it was then. Any other is scaled by its own rows: if
    `causal`, by those up to each row and no later.
    """
    past = past or Past.empty(raw.shape[1])
    values, held = _changes(raw, recipe.transform, past.held)
    if not recipe.standardize:
        return values, replace(past, last=raw[-1], held=held)
    seen = ~np.isnan(values)
    first = values[seen.argmax(axis=0), np.arange(values.shape[1])]
    origin = np.where(np.isnan(past.origin), first, past.origin)
    centred = np.where(seen, values - origin, 0)
    count, total, squares = (
        np.cumsum(np.vstack([start, terms]), axis=0)[1:]
        for start, terms in ((past.count, seen), (past.total, centred), (past.squares, centred**2))
    )
    fitted = recipe.scales.get(name)
    matched: Any = _matched(raw, ticks, fitted, past.matched)
    after = Past(raw[-1], held, origin, count[-1], total[-1], squares[-1], int(matched[-1]))
    running = Past(raw[-1], held, origin, count, total, squares, matched)
    mean, sd = (running if causal else after).mean_and_sd(fitted)
    return (values - mean) / sd, after


def _matched(
    raw: np.ndarray, ticks: np.ndarray | None, fitted: dict[str, Any] | None, before: int
) -> np.ndarray:
    """`Past.matched` after each row: the fit's sequence begins the same, or ends just before."""
    if fitted is None or before < 0:
        return np.full(len(raw), -1)
    if not before and ticks is not None and fitted["end"] < ticks[0] <= fitted["until"]:
        before = KNOWN_BY_ROWS
    matched = np.minimum(before + 1 + np.arange(len(raw)), KNOWN_BY_ROWS)
    for row, (own, known) in enumerate(zip(_checksums(raw), fitted["head"][before:], strict=False)):
        if own != known:
            matched[row:] = -1
    return matched


def _checksums(raw: np.ndarray) -> list[int]:
    """Of the first rows, to the seven digits that survive being saved again."""
    with np.errstate(over="ignore"):
        head = np.nan_to_num(raw[:KNOWN_BY_ROWS], nan=np.inf).astype("<f4")
    return [zlib.crc32(row.tobytes()) for row in head]


def with_scales(data: FileData, rows: int | None = None) -> FileData:
    """The data with each sequence's mean and sd in the recipe, taken from its first `rows`."""
    scales, recipe = {}, replace(data.recipe, scales={})
    for one in data.series if recipe.standardize else ():
        one = one[:rows]
        mean, sd = prepare(one.values, recipe, causal=False)[1].mean_and_sd()
        start, end = (0, 0) if one.ticks is None else one.ticks[[0, -1]].tolist()
        named = one.name and recipe.each != "column" and one.ticks is not None
        scales[one.name] = {
            "mean": mean.tolist(),
            "sd": sd.tolist(),
            "head": _checksums(one.values),
            "end": end,
            "until": np.inf if named else end + MOST_STEPS_AFTER * (end - start) / len(one),
        }
    return replace(data, recipe=replace(recipe, scales=scales))
