"""Whether the chains have mixed: R-hat and the effective sample size of Vehtari et al. (2021)."""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

VALUES_AT_ONCE = 2**20
Split = Float[np.ndarray, "entries halves draws"]


def r_hat_and_ess(draws: Float[np.ndarray, "chains draws ..."]) -> tuple[np.ndarray, np.ndarray]:
    """Of each entry: split, rank-normalised and folded R-hat, and the bulk's effective size.

    Both are NaN for an entry that never changes.
    """
    chains, length, *shape = draws.shape
    half, flat = length // 2, draws.reshape(chains, length, -1)
    found = np.full((2, flat.shape[2]), np.nan)
    moving = np.flatnonzero((flat != flat[:1, :1]).any((0, 1)))
    step = max(1, VALUES_AT_ONCE // (chains * length))
    for own in (moving[first : first + step] for first in range(0, len(moving), step)):
        values = np.moveaxis(flat[:, :, own], 2, 0)
        split = np.concatenate([values[..., :half], values[..., length - half :]], 1)
        bulk = _normal_scores(split)
        tails = _normal_scores(np.abs(split - np.median(split, (1, 2), keepdims=True)))
        with np.errstate(divide="ignore", invalid="ignore"):
            found[:, own] = np.fmax(_r_hat(bulk), _r_hat(tails)), _effective_size(bulk)
    return found[0].reshape(shape), found[1].reshape(shape)


def _normal_scores(split: Split) -> Split:
    """Equal values share their mean rank."""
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


def _variances(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Within the halves, and overall."""
    within, length = split.var(2, ddof=1).mean(1), split.shape[2]
    return within, within * (length - 1) / length + split.mean(2).var(1, ddof=1)


def _r_hat(split: Split) -> np.ndarray:
    within, overall = _variances(split)
    return np.sqrt(overall / within)


def _effective_size(split: Split) -> np.ndarray:
    """By Geyer's (1992) initial monotone sequence."""
    (within, overall), (_, halves, length) = _variances(split), split.shape
    spectrum = np.fft.rfft(split - split.mean(2, keepdims=True), 2 * length)
    power = np.mean(spectrum.real**2 + spectrum.imag**2, 1)
    covariance = np.fft.irfft(power)[:, : length // 2 * 2] / length
    correlation = 1 - (within[:, None] - covariance) / overall[:, None]
    correlation[:, 0] = 1
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], 1)
    time = 2 * np.maximum(pairs, 0).sum(1) - 1
    return halves * length / np.maximum(time, 1 / np.log10(halves * length))
