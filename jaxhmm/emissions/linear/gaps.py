"""Rows with some channels missing, under a full covariance.

A missing residual is replaced by its mean given the rest, which gives the row the Mahalanobis
distance of its observed part. That needs only the precision matrix's block of missing channels.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg, platform
from jaxhmm.backend.numerics import einsum, if_any, matmul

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
    """What to add to the residuals, to half the log determinant, and to the weighted scatter."""

    residuals: Float[Array, "regimes channels rows"]
    log_scale: Float[Array, "regimes rows"]
    covariance: Any  # (regimes, channels, channels); None without `weights`


def fill(
    whitener: Float[Array, "regimes channels channels"],
    residuals: Float[Array, "regimes channels rows"],
    missing: Bool[Array, "channels rows"],
    weights: Float[Array, "regimes rows"] | None = None,
) -> Filling:
    """`residuals` are 0 where they are `missing`."""
    precision, channels = matmul(whitener.mT, whitener), len(missing)

    def part(missing: Array, most: int, rows: int) -> Filling:
        return _in_blocks(partial(_fill, precision, most), rows, residuals, missing, weights)

    many, rows = missing.sum(0) > FEW, max(8, BLOCK_VALUES // precision.size)
    if platform.is_accelerator():  # where each block would be some launches
        each = 8 * precision.itemsize * precision.size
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
            return jax.tree.map(jnp.add, covariance, found.covariance), found[:2]

        zeros = jnp.zeros_like(given[0])
        return if_any(given[1], filled, lambda: (covariance, (zeros, zeros[:, 0])))

    regimes, channels, _ = given[0].shape
    none = None if given[2] is None else jnp.zeros((regimes, channels, channels), given[0].dtype)
    covariance, (residuals, log_scale) = jax.lax.scan(block, none, jax.tree.map(split, given))
    return Filling(join(residuals), join(log_scale), covariance)


def _fill(precision: Array, most: int, residuals: Array, missing: Array, weights: Any) -> Filling:
    # picks[t, m] selects row t's m-th missing channel, if it has so many.
    places = jnp.arange(1, most + 1)[:, None]
    picks = (missing.T[:, None] & (missing.T.cumsum(1)[:, None] == places)).astype(precision.dtype)
    coupling = einsum("tmd,kde->ktme", picks, precision)
    unused = jnp.eye(most) * (1 - picks.sum(-1, keepdims=True))
    root = linalg.inverse_root(einsum("ktme,tne->ktmn", coupling, picks) + unused)
    spread = einsum("ktmn,tnd->ktmd", root, picks)
    pull = einsum("ktmn,ktn->ktm", root, einsum("ktne,ket->ktn", coupling, residuals))
    covariance = None if weights is None else einsum("kt,ktmd,ktme->kde", weights, spread, spread)
    return Filling(-einsum("ktmd,ktm->kdt", spread, pull), -linalg.log_diagonal(root), covariance)
