"""The rows of a fit, in a few padded batches of like length, so that memory follows the rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxhmm.backend.numerics import float_dtype, is_traced, namespace, where_flagged
from jaxhmm.core.parameters import Block
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Data, Rows


class Padded(NamedTuple):
    """Series that are padded to one length."""

    rows: Rows
    lengths: Int[Any, "... series"]


def by_batch(flat: Any, batches: tuple[Padded, ...]) -> list[Any]:
    """An array of all series' rows end to end, with each batch's axes of series and rows."""
    shapes = [batch.rows.y.shape[:2] for batch in batches]
    each = jnp.split(flat, np.cumsum(np.prod(shapes, 1))[:-1])
    return [own.reshape(*shape, *flat.shape[1:]) for own, shape in zip(each, shapes, strict=True)]


class FitRows(Block):
    """All the series of one fit or, unless `pooled`, of a fit each."""

    batches: tuple[Padded, ...]
    numbers: tuple[np.ndarray, ...]  # each batch's series, by their places in the input
    pooled: bool = eqx.field(static=True)

    @classmethod
    def of(cls, data: Data, pooled: bool) -> "FitRows":
        if not data.is_list and (data.parts[0].y.ndim > 2 or is_traced(data.parts)):
            # A copy, since the fit outlives the call, and the caller may reuse the array.
            batch = Padded(*data._replace(parts=jax.tree.map(_copied, data.parts)).stacked())
            return cls((batch,), (np.arange(len(batch.lengths)),), pooled)
        lengths = [len(part.y) for part in data.parts]
        groups, batches = series.groups(lengths), []
        if is_traced(data.parts) and not pooled:
            groups = [list(range(len(lengths)))]
        for members in groups:
            longest = max(lengths[number] for number in members)
            length = series.bucket(longest, series.FIT_REPEATS)
            if len(members) * length > 2**14:  # where padding costs more than a compilation
                length = min(length, series.bucket(longest, series.FIT_REPEATS * len(members)))
            parts = [data.parts[number] for number in members]
            batches.append(Padded(*series.stack(parts, length, float_dtype())))
        return cls(tuple(batches), tuple(map(np.array, groups)), pooled)

    @property
    def n_series(self) -> int:
        return sum(len(numbers) for numbers in self.numbers)

    @property
    def n_fits(self) -> int:
        return 1 if self.pooled else self.n_series

    def parts(self) -> Iterator[tuple[np.ndarray, tuple[Padded, ...]]]:
        """Fits that have one shape: their numbers, and their batches with a first axis of fits."""
        if self.pooled:
            yield np.zeros(1, int), jax.tree.map(lambda array: array[None], self.batches)
            return
        for numbers, batch in zip(self.numbers, self.batches, strict=True):
            yield numbers, (jax.tree.map(lambda array: array[:, None], batch),)

    def flat(self, pick: Callable[[Rows], Any] = lambda rows: rows.y, xp: Any = np) -> list[Any]:
        """For each of the `parts`, each fit's series end to end: (fits, rows, columns)."""
        found = []
        for fits, batches in self.parts():
            arrays = [xp.asarray(pick(batch.rows)) for batch in batches]
            arrays = [array.reshape(len(fits), -1, array.shape[-1]) for array in arrays]
            found.append(arrays[0] if len(arrays) == 1 else xp.concatenate(arrays, 1))
        return found

    def unflattened(self, arrays: list[Any]) -> list[Any]:
        """One array for each batch, from arrays in the shapes that `flat` gives."""
        shapes = [batch.rows.y.shape[:2] for batch in self.batches]
        if self.pooled:
            ends = np.cumsum([np.prod(shape) for shape in shapes[:-1]], dtype=int)
            arrays = namespace().split(arrays[0], ends, 1)
        return [array.reshape(*shape, -1) for array, shape in zip(arrays, shapes, strict=True)]

    def by_part(self, tree: Any) -> list[Any]:
        """Arrays with a first axis of fits, cut up as `parts` are."""
        if self.pooled:
            return [tree]
        return [jax.tree.map(lambda array, own=own: array[own], tree) for own in self.numbers]

    def by_fit(self, parts: list[Any]) -> Any:
        """The inverse of `by_part`."""
        if self.pooled:
            return parts[0]
        order = np.argsort(np.concatenate(self.numbers))
        return jax.tree.map(lambda *each: namespace().concatenate(each)[order], *parts)

    def with_y(self, arrays: list[Any]) -> "FitRows":
        """These rows with other values in each batch."""
        pairs = zip(self.batches, arrays, strict=True)
        return self.replace(
            batches=tuple(Padded(b.rows._replace(y=y), b.lengths) for b, y in pairs)
        )

    def without(self, flags: list[Any]) -> "FitRows":
        """These rows with some values of each batch missing."""
        pairs = zip(self.batches, flags, strict=True)
        return self.with_y([namespace().where(own, np.nan, b.rows.y) for b, own in pairs])

    def where(self, fits: Any, other: "FitRows") -> "FitRows":
        """These values for the marked `fits`, and those of `other` for the rest."""
        marks = [fits] * len(self.batches) if self.pooled else self.by_part(fits)
        each = zip(marks, self.batches, other.batches, strict=True)
        return self.with_y([where_flagged(own, a.rows.y, b.rows.y) for own, a, b in each])

    def member(self, number: int) -> "FitRows":
        """One series, as the rows of one fit."""
        for numbers, batch in zip(self.numbers, self.batches, strict=True):
            if (own := np.flatnonzero(np.asarray(numbers) == number)).size:
                one = jax.tree.map(lambda array, own=own: np.asarray(array)[own], batch)
                return FitRows((one,), (np.zeros(1, int),), True)
        raise IndexError(number)


def _copied(array: Any) -> Any:
    return array if is_traced(array) else np.array(array)
