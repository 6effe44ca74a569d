"""Rows as an emission sees them: with their lags and regressors, and with rows on the last axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import total
from jaxhmm.inputs.series import Rows

# Stands in for a missing value. It is masked later, but must not make a gradient NaN, so it lies
# where most distributions have a finite density.
FILLER = 0.5
LARGEST_BLOCK = 2**18


class Window(NamedTuple):
    """No value is NaN. In a row whose lags or regressors are missing, nothing is `observed`."""

    y: Float[Array, "channels rows"]
    lags: Float[Array, "order channels rows"]  # lag 1 first
    exog: Float[Array, "regressors rows"]
    observed: Bool[Array, "channels rows"]
    gaps: tuple[Array, Array] | None = None  # where `y` and `lags` were NaN
    # For an emission with a state: the rows that lack no value and no regressor, and, where whole
    # series lie end to end, the first row of each.
    complete: Bool[Array, " rows"] | None = None
    begins: Bool[Array, " rows"] | None = None
    has_inputs: Bool[Array, " rows"] | None = None  # with a value, its lags and its regressors

    @classmethod
    def masking(cls, y: Array, lags: Array, exog: Array) -> "Window":
        """From arrays in which NaN is missing."""
        observed = ~jnp.isnan(y)
        for given in (lags, exog):
            if given.size:
                observed &= total(~jnp.isnan(given).reshape(-1, *y.shape[1:]), jnp.logical_and)
        gaps = jnp.isnan(y), jnp.isnan(lags)
        y, lags, exog = (jnp.where(jnp.isnan(a), FILLER, a) for a in (y, lags, exog))
        return cls(y, lags, exog, observed, gaps)

    def unmasked(self) -> tuple[Array, Array]:
        """`y` and `lags` with their NaN, for an emission that can do without some of its lags."""
        assert self.gaps is not None
        return jnp.where(self.gaps[0], jnp.nan, self.y), jnp.where(self.gaps[1], jnp.nan, self.lags)

    def with_real_rows(self) -> "Window":
        """With the values of the fullest row in place of all that are not `observed`."""
        fullest, usable = jnp.argmax(total(self.observed.astype(jnp.int32))), self.usable

        def filled(array: Array, kept: Array) -> Array:
            return jnp.where(kept, array, jax.lax.dynamic_slice_in_dim(array, fullest, 1, -1))

        lags, exog = filled(self.lags, usable), filled(self.exog, usable)
        return self._replace(y=filled(self.y, self.observed), lags=lags, exog=exog)

    @classmethod
    def of(cls, rows: Rows, history: Float[Array, "order channels"]) -> "Window":
        """From a series and the rows before it, newest first."""
        length, order = len(rows.y), len(history)
        values = jnp.concatenate([history[::-1].T, rows.y.T], 1)
        lags = [values[:, order - lag : order - lag + length] for lag in range(1, order + 1)]
        exog = jnp.zeros((0, length)) if rows.exog is None else rows.exog.T
        return cls.masking(rows.y.T, stack_or_empty(lags, rows.y.T), exog)

    @classmethod
    def for_recursion(cls, rows: Rows, history: Float[Array, "order channels"]) -> "Window":
        """As `of`, with `complete` and `has_inputs`."""
        window = cls.of(rows, history)
        given = rows.y if rows.exog is None else jnp.concatenate([rows.y, rows.exog], 1)
        return window._replace(complete=~jnp.isnan(given).any(1), has_inputs=window.usable)

    @property
    def seen(self) -> Bool[Array, "channels rows"]:
        """The values that are there, even in a row that carries no evidence."""
        assert self.gaps is not None
        return ~self.gaps[0]

    @property
    def usable(self) -> Bool[Array, " rows"]:
        """The rows that carry evidence."""
        return total(self.observed, jnp.logical_or)


def stack_or_empty(arrays: list[Array], like: Array) -> Array:
    return jnp.stack(arrays) if arrays else jnp.zeros((0, *like.shape), like.dtype)


def history_after(history: Array, y: Float[Array, "rows channels"], length: Any) -> Array:
    """The last rows, newest first, once the first `length` rows of `y` have passed."""
    order = len(history)
    if not order:
        return history
    places = length - 1 - jnp.arange(order)
    return jnp.where(
        (places >= 0)[:, None],
        y.at[jnp.maximum(places, 0)].get(mode="clip"),
        history.at[jnp.maximum(-places - 1, 0)].get(mode="clip"),
    )


def pushed(history: Array, row: Array) -> Array:
    """`history` with one more row. Works on any trailing axes."""
    return jax.lax.concatenate([row[None], history], 0)[:-1]


def sum_over_rows(
    statistic: Callable[[Window, Array], Any], window: Window, weights: Float[Array, "regimes rows"]
) -> Any:
    """A statistic that adds up over weighted rows, taken in blocks if there are many."""
    length = weights.shape[-1]
    size = max(256, LARGEST_BLOCK // (len(weights) * len(window.y)))
    # Blocks that suit a CPU's cache would each be some launches on an accelerator.
    if platform.is_accelerator():
        size = platform.device_memory() // (4 * weights.itemsize * len(weights) * len(window.y))
    if length <= 2 * size:
        return statistic(window, weights)

    @jax.checkpoint
    def block(start: Array) -> Any:
        # The last block overlaps the one before it, whose rows must not count twice.
        first = jnp.minimum(start, length - size)
        part, shares = jax.tree.map(
            lambda array: jax.lax.dynamic_slice_in_dim(array, first, size, -1), (window, weights)
        )
        return statistic(part, jnp.where(first + jnp.arange(size) >= start, shares, 0))

    starts = jnp.arange(0, length, size)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, starts[0]))
    return jax.lax.scan(
        lambda sums, start: (jax.tree.map(jnp.add, sums, block(start)), None), zeros, starts
    )[0]
