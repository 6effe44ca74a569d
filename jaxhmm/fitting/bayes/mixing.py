"""Whether the chains have mixed: R-hat and the effective sample size of Vehtari et al. (2021)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import ndtri

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import widest_floats

ENTRIES_AT_ONCE = 16  # always so many, so that one program serves every parameter
Split = Float[np.ndarray, "entries halves draws"]


def r_hat_and_ess(draws: Float[np.ndarray, "chains draws ..."]) -> tuple[np.ndarray, np.ndarray]:
    """Of each entry: split, rank-normalised and folded R-hat, and the bulk's effective size.

    Both are NaN for an entry that never changes.
    """
    chains, length, *shape = draws.shape
    half, flat = length // 2, draws.reshape(chains, length, -1)
    found = np.full((2, flat.shape[2]), np.nan)
    moving = np.flatnonzero((flat != flat[:1, :1]).any((0, 1)))
    for first in range(0, len(moving), ENTRIES_AT_ONCE):
        own = moving[first : first + ENTRIES_AT_ONCE]
        values = np.moveaxis(flat[:, :, own], 2, 0)
        split = np.concatenate([values[..., :half], values[..., length - half :]], 1)
        bulk = _normal_scores(split)
        tails = _normal_scores(np.abs(split - np.median(split, (1, 2), keepdims=True)))
        repeated = np.arange(ENTRIES_AT_ONCE) % len(own)
        with widest_floats():
            found[:, own] = np.array(_diagnostics(bulk[repeated], tails[repeated]))[:, : len(own)]
    return found[0].reshape(shape), found[1].reshape(shape)


def _normal_scores(split: Split) -> Split:
    """Equal values share their mean rank.

    blackjax's `rhat` and `ess_bulk` would rank the draws too, but XLA sorts slowly on a CPU.
    """
    flat = split.reshape(len(split), -1)
    order, size = flat.argsort(1), flat.shape[1]
    ordered, places = np.take_along_axis(flat, order, 1), np.arange(size)
    steps = np.pad(ordered[:, 1:] != ordered[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    first = np.maximum.accumulate(places * steps[:, :-1], 1)
    last = np.minimum.accumulate(np.where(steps[:, 1:], places, size)[:, ::-1], 1)[:, ::-1]
    by_twice_rank = ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, by_twice_rank[first + last], 1)
    return scores.reshape(split.shape)


@traces.kept(0, lambda *_: xla.QUICKEST)
def _diagnostics(bulk: Array, tails: Array) -> tuple[Array, Array]:
    """blackjax's basic estimators, which neither split the chains nor rank the draws."""
    from blackjax import diagnostics  # only to compile: a kept program needs no import

    bulk, tails = (jnp.moveaxis(split, 0, 2) for split in (bulk, tails))
    r_hat = jnp.fmax(*map(diagnostics.potential_scale_reduction, (bulk, tails)))
    return r_hat, diagnostics.effective_sample_size(bulk)
