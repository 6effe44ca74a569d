"""Differences, log returns and standardising, in a form that can stop and carry on."""

from dataclasses import dataclass, replace

import numpy as np

from jaxhmm.cli.dataset.recipe import Recipe


@dataclass(frozen=True)
class Past:
    """All that a transform needs of a sequence's earlier rows, one entry per signal."""

    last: np.ndarray  # the last raw row
    origin: np.ndarray  # the first value seen; sums are taken from it to keep their digits
    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @classmethod
    def empty(cls, n_signals: int) -> "Past":
        unknown, zeros = np.full(n_signals, np.nan), np.zeros(n_signals)
        return cls(unknown, unknown, zeros, zeros, zeros)

    def mean_and_sd(self) -> tuple[np.ndarray, np.ndarray]:
        """NaN until there are two values."""
        count = np.where(self.count > 1, self.count, np.nan)
        variance = (self.squares - self.total**2 / count) / (count - 1)
        return self.origin + self.total / count, np.sqrt(np.maximum(variance, 0))


def transformed(raw: np.ndarray, recipe: Recipe, past: Past | None = None) -> np.ndarray:
    """Apply the recipe's transform. With no row before it, the first row is missing."""
    if recipe.transform is None:
        return raw
    before = np.vstack([(past or Past.empty(raw.shape[1])).last, raw[:-1]])
    return raw - before if recipe.transform == "diff" else np.log(raw / before)


def prepare(
    raw: np.ndarray, recipe: Recipe, past: Past | None = None, *, causal: bool
) -> tuple[np.ndarray, Past]:
    """The model's input. If `causal`, a row is scaled by the rows up to it and no later."""
    past = past or Past.empty(raw.shape[1])
    values = transformed(raw, recipe, past)
    if not recipe.standardize:
        return values, replace(past, last=raw[-1])
    seen = ~np.isnan(values)
    first = values[seen.argmax(axis=0), np.arange(values.shape[1])]
    origin = np.where(np.isnan(past.origin), first, past.origin)
    centred = np.where(seen, values - origin, 0)
    sums = [
        np.cumsum(np.vstack([start, terms]), axis=0)[1:]
        for start, terms in ((past.count, seen), (past.total, centred), (past.squares, centred**2))
    ]
    after = Past(raw[-1], origin, *(running[-1] for running in sums))
    mean, sd = (Past(raw[-1], origin, *sums) if causal else after).mean_and_sd()
    return (values - mean) / np.where(sd == 0, 1, sd), after
