"""Means and covariances of rows with missing values."""

from typing import NamedTuple

import numpy as np

EM_ROUNDS = 10
BLOCK = 512


class RowMoments(NamedTuple):
    rows: int
    mean: np.ndarray
    cov: np.ndarray


def moments(y: np.ndarray) -> RowMoments:
    """Of standardised rows, by EM if some values are NaN. No rows give the standard normal."""
    missing = np.isnan(y)
    used = ~missing.all(axis=1)
    y, missing, unit = y[used], missing[used], np.eye(y.shape[1])
    if not len(y):
        return RowMoments(0, np.zeros(len(unit)), unit)
    counts = len(y) - missing.sum(axis=0)
    mean = np.nansum(y, axis=0) / counts.clip(1)
    filled, partial = np.where(missing, mean, y), np.flatnonzero(missing.any(axis=1))
    cov = (filled - mean).T @ (filled - mean) / len(y)
    cov += np.diag(
        (1 - counts / len(y)) * np.where(counts, cov.diagonal() * len(y) / counts.clip(1), 1)
    )
    # One row's worth of independent channels keeps few rows from predicting each other exactly.
    prior = np.diag(cov.diagonal() / len(y) + 1e-6)
    for _ in range(EM_ROUNDS * bool(len(partial))):
        precision, conditional = np.linalg.inv(cov + prior), np.zeros_like(cov)
        for rows in np.array_split(partial, -(-len(partial) // BLOCK)):
            expected, own = _expect(
                np.where(missing[rows], 0, y[rows] - mean), missing[rows], precision
            )
            filled[rows] = mean + expected
            conditional += own
        mean = filled.mean(axis=0)
        cov = ((filled - mean).T @ (filled - mean) + conditional) / len(y)
    return RowMoments(len(y), mean, cov)


def _expect(
    centred: np.ndarray, missing: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows with their gaps expected from the rest, and the gaps' summed covariance."""
    # Only the missing channels' block of the precision is inverted, and it is usually small.
    places = np.argsort(~missing, axis=1, kind="stable")[:, : missing.sum(axis=1).max()]
    real = np.take_along_axis(missing, places, 1)
    both, pairs = (
        real[:, :, None] & real[:, None],
        places[:, :, None] * len(precision) + places[:, None],
    )
    conditional = (
        np.linalg.inv(np.where(both, precision.ravel()[pairs], np.eye(places.shape[1]))) * both
    )
    pull = np.take_along_axis(centred @ precision, places, 1)
    change = np.zeros_like(centred)
    np.put_along_axis(change, places, -(conditional @ pull[..., None])[..., 0], 1)
    summed = np.bincount(pairs.ravel(), conditional.ravel(), precision.size)
    return centred + change, summed.reshape(precision.shape)
