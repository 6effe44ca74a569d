"""Rows with some channels missing, under a full covariance.

A missing residual is replaced by its mean given the rest, which gives the row the Mahalanobis
distance of its observed part. That is least squares on the whitener's columns of missing channels.
Its normal equations, the precision matrix, would square the condition number, so the columns are
made orthogonal instead.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import einsum, if_any, total

# Rows that lack at most this many channels take a cheaper path.
FEW = 4
BLOCK_VALUES = 2**16

_RULED_OUT = contextvars.ContextVar("gaps_ruled_out", default=False)


@contextlib.contextmanager
def ruled_out(flag: bool) -> Iterator[None]:
    """If `flag`, trace no code for such rows, which is half of a fit's compilation.

    Enter it inside a `jit` that has `flag` among its static arguments.
    """
    token = _RULED_OUT.set(flag)
    try:
        yield
    finally:
        _RULED_OUT.reset(token)


def branch(missing: Array, partial_rows: Callable[[], Any], whole_rows: Callable[[], Any]) -> Any:
    return whole_rows() if _RULED_OUT.get() else if_any(missing, partial_rows, whole_rows)


class Filling(NamedTuple):
    """What to add to the residuals, to the whitened ones, to half the log determinant, and to the
    weighted scatter."""

    residuals: Float[Array, "regimes channels rows"]
    whitened: Float[Array, "regimes channels rows"]
    log_scale: Float[Array, "regimes rows"]
    covariance: Any  # (regimes, channels, channels); None without `weights`


def fill(
    whitener: Float[Array, "regimes channels channels"],
    whitened: Float[Array, "regimes channels rows"],
    missing: Bool[Array, "channels rows"],
    weights: Float[Array, "regimes rows"] | None = None,
) -> Filling:
    """`whitened` is `whitener` times the residuals, which are 0 where they are `missing`."""
    channels = len(missing)

    def part(missing: Array, most: int, rows: int) -> Filling:
        return _in_blocks(partial(_fill, whitener, most), rows, whitened, missing, weights)

    many, rows = missing.sum(0) > FEW, max(8, BLOCK_VALUES // whitener.size)
    if platform.is_accelerator():  # where each block would be some launches
        each = 8 * whitener.itemsize * whitener.size
        return part(missing, channels - 1, max(8, platform.device_memory() // (64 * each)))
    found = part(missing & ~many, min(FEW, channels - 1), rows)
    if channels - 1 <= FEW:
        return found
    return jax.tree.map(jnp.add, found, part(missing & many, channels - 1, 4))


def _in_blocks(function: Callable[..., Filling], size: int, *given: Any) -> Filling:
    """`function` on `size` rows at a time, skipping the blocks with nothing missing."""
    rows = given[0].shape[-1]
    count = -(-rows // size)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -rows % count)])
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, -1), -2, 0)

    def join(array: Array) -> Array:
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)[..., :rows]

    @jax.checkpoint
    def block(covariance: Any, given: tuple) -> tuple[Any, tuple]:
        def filled() -> tuple[Any, tuple]:
            found = function(*given)
            return jax.tree.map(jnp.add, covariance, found.covariance), found[:3]

        zeros = jnp.zeros_like(given[0])
        return if_any(given[1], filled, lambda: (covariance, (zeros, zeros, zeros[:, 0])))

    regimes, channels, _ = given[0].shape
    none = None if given[2] is None else jnp.zeros((regimes, channels, channels), given[0].dtype)
    covariance, by_row = jax.lax.scan(block, none, jax.tree.map(split, given))
    residuals, whitened, log_scale = map(join, by_row)
    return Filling(residuals, whitened, log_scale, covariance)


def _fill(whitener: Array, most: int, whitened: Array, missing: Array, weights: Any) -> Filling:
    """For rows that lack at most `most` channels."""
    # picks[m, :, t] selects row t's m-th missing channel, if it has so many.
    places = jnp.arange(1, most + 1)[:, None, None]
    picks = (missing & (missing.cumsum(0) == places)).astype(whitener.dtype)
    values = einsum("ked,mdt->mket", whitener, picks)
    columns = _Direction(values, jnp.broadcast_to(picks[:, None], values.shape))
    project = _project_few if most <= FEW else _project_many
    rest, (spread, pulls, logs) = project(columns, whitened)
    covariance = None if weights is None else einsum("kt,mkdt,mket->kde", weights, spread, spread)
    return Filling(-total(spread * pulls), rest - whitened, total(logs)[:, 0], covariance)


class _Direction(NamedTuple):
    """`value` is the whitener times `source`, which is 0 on the channels that were seen.

    Once the values are orthonormal, the sources are a root of the missing channels' covariance.
    """

    value: Array
    source: Array

    def without(self, unit: "_Direction", axis: int) -> "_Direction":
        overlap = jnp.sum(self.value * unit.value, axis, keepdims=True)
        return _Direction(self.value - overlap * unit.value, self.source - overlap * unit.source)

    def removed_from(self, rest: Array, axis: int) -> tuple["_Direction", Array, tuple]:
        """A step of modified Gram-Schmidt: the unit column, `rest` without it, and its terms."""
        square = jnp.sum(self.value**2, axis, keepdims=True)
        length = jnp.sqrt(jnp.where(square == 0, 1, square))
        unit = _Direction(self.value / length, self.source / length)
        pull = jnp.sum(rest * unit.value, axis, keepdims=True)
        return unit, rest - pull * unit.value, (unit.source, pull, jnp.log(length))


def _project_few(columns: _Direction, rest: Array) -> tuple[Array, tuple]:
    """Unrolled, with the rows on the last axis, which XLA vectorises."""
    units: list[_Direction] = []
    terms = []
    for column in map(_Direction, *columns):
        for unit in units:
            column = column.without(unit, -2)
        unit, rest, own = column.removed_from(rest, -2)
        units.append(unit)
        terms.append(own)
    return rest, tuple(map(jnp.stack, zip(*terms, strict=True)))


def _project_many(columns: _Direction, rest: Array) -> tuple[Array, tuple]:
    """In a loop, with the channels on the last axis."""

    def step(carry: tuple[_Direction, Array], place: Array) -> tuple[tuple, tuple]:
        columns, rest = carry
        column = _Direction(columns.value[place], columns.source[place])
        unit, rest, own = column.removed_from(rest, -1)
        return (columns.without(unit, -1), rest), own

    start = jax.tree.map(jnp.matrix_transpose, (columns, rest))
    (_, rest), terms = jax.lax.scan(step, start, jnp.arange(len(columns.value)))
    return jax.tree.map(jnp.matrix_transpose, (rest, terms))
