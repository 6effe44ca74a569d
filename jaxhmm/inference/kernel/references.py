"""The rows that a kernel estimate learns from, and the schedule that visits them in blocks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import float_dtype, if_any_on_cpu, is_traced, matmul
from jaxhmm.core.engine import Length
from jaxhmm.core.parameters import Block
from jaxhmm.inference.kernel.batching import one_by_one

BLOCK_ROWS = 128
STRETCH_ROWS = 2**15


class References(Block):
    """Rows in time order: where each stood, and what was seen there. Every number is finite."""

    context: Float[Array, "rows coordinates"]
    values: Float[Array, "rows values"]
    usable: Bool[Array, " rows"]

    @classmethod
    def empty(cls, rows: int, coordinates: int, values: int) -> "References":
        # On the host, so that `followed_by` can see under `jit` that there is nothing to visit.
        zeros: Any = partial(np.zeros, dtype=float_dtype())
        return cls(zeros((rows, coordinates)), zeros((rows, values)), zeros(rows, dtype=bool))

    def followed_by(self, later: "References") -> "References":
        if not is_traced(self.usable) and not np.any(self.usable):
            return later
        return self._joined(later)

    def pushed(self, later: "References", length: Length | int) -> "References":
        """As many rows as before, ending with the first `length` of `later`."""
        return self._joined(later).part(length, len(self.usable))

    def part(self, start: Length | int, rows: int) -> "References":
        return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, rows), self)

    def _joined(self, later: "References") -> "References":
        return jax.tree.map(lambda old, new: jnp.concatenate([old, new]), self, later)


class Reach(NamedTuple):
    """How many rows on each side of a row are its references. The row itself never is."""

    before: int
    after: int = 0

    @classmethod
    def around(cls, window: int) -> "Reach":
        return cls(window // 2, window // 2)


def closeness(
    queries: Float[Array, "queries coordinates"], contexts: Float[Array, "rows coordinates"]
) -> Float[Array, "queries rows"]:
    """The log of the Gaussian kernel, -|query - context|^2 / 2, without the query's own term."""
    return matmul(queries, contexts.T) - 0.5 * jnp.sum(contexts**2, -1)


Estimator = Callable[[References, References, Bool[Array, "queries rows"]], Any]
"""From a block of rows, the rows near it, and which of those count for each: a result per row.

It must be a pytree, as a module's method is.
"""


def over_windows(
    estimate: Estimator, earlier: References, series: References, length: Length | int, reach: Reach
) -> Any:
    """`estimate` for each row of `series`, which follows `earlier`. Time is linear in its length.

    The shapes never depend on the values, so a row out of reach changes no bit of the result.
    """
    known, rows = earlier.followed_by(series), len(series.usable)
    first, visit = len(known.usable) - rows, partial(_visit, reach, rows)
    return (visit if rows <= BLOCK_ROWS else one_by_one(visit))(
        estimate, known, jnp.int32(first), jnp.int32(first + length)
    )


def _visit(
    reach: Reach, rows: int, estimate: Estimator, known: References, first: Array, end: Array
) -> Any:
    """The results for so many `rows` of `known`, from `first` on. Padding starts at `end`."""
    width = min(len(known.usable), rows + sum(reach))
    start = jnp.clip(first - reach.before, 0, len(known.usable) - width)
    near, first, end = known.part(start, width), first - start, end - start
    if rows <= BLOCK_ROWS:
        age = (first + np.arange(rows, dtype=np.int32))[:, None] - np.arange(width, dtype=np.int32)
        counts = (age != 0) & (age <= reach.before) & (age >= -reach.after) & near.usable
        return estimate(near.part(first, rows), near, counts)

    # Blocks come in stretches: the gradient of each slice is as long as what it was cut from.
    size = BLOCK_ROWS if rows <= STRETCH_ROWS else math.ceil(rows / math.ceil(rows / STRETCH_ROWS))
    work = jax.jit(partial(_visit, reach, size))

    @jax.checkpoint  # or a gradient would keep a rows x window array
    def unless_padding(first: Array) -> Any:
        arguments = estimate, near, first, end
        shapes = work.eval_shape(*arguments)
        blank = jax.tree.map(lambda like: jnp.ones(like.shape, like.dtype), shapes)
        return if_any_on_cpu(first < end, lambda: work(*arguments), lambda: blank)

    # The last part ends with the last row, so it may repeat some of the part before.
    offsets = np.minimum(np.arange(0, rows, size, dtype=np.int32), rows - size)

    def joined(parts: Array) -> Array:
        whole = parts[:-1].reshape(-1, *parts.shape[2:])
        return jnp.concatenate([whole, parts[-1, len(whole) - offsets[-1] :]])

    return jax.tree.map(joined, jax.lax.map(unless_padding, first + offsets))
