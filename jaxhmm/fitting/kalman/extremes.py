"""Rows so extreme that Gaussian shocks give them a regime, as they do the months of 2020."""

from collections.abc import Callable

import jax
import numpy as np

from jaxhmm.backend.numerics import float_dtype, widest_floats
from jaxhmm.fitting.hmm.diagnosis import RARE_SHARE
from jaxhmm.fitting.report import ModelFit
from jaxhmm.inputs.messages import Notice
from jaxhmm.inputs.series import Data, Rows

# Interquartile ranges from the median, which is McCracken and Ng's (2016) rule for an outlier.
FARTHEST = 10
MOST_NAMED = 10


def robust_fit(fitted: Callable[[Data], ModelFit], data: Data, each: list[Rows]) -> ModelFit:
    """The fit of all rows or, where a regime then holds next to none, of all but the extreme ones.

    `each` are the series of `data`. The likelihood counts every row in either case.
    """
    fit = fitted(data)
    occupancy = np.asarray(fit.occupancy)
    captured = np.broadcast_to(occupancy.min(-1) < RARE_SHARE * occupancy.sum(-1), len(each))
    everything = np.concatenate([rows.y for rows in each])
    flags = [
        _are_extreme(rows.y, everything if fit.rows.pooled else rows.y) & own
        for rows, own in zip(each, captured, strict=True)
    ]
    places = [data.place(at, int(row)) for at, own in enumerate(flags) for row in own.nonzero()[0]]
    if not places:
        return fit
    kept = [np.where(own[:, None], np.nan, rows.y) for rows, own in zip(each, flags, strict=True)]
    kept = kept if data.is_list else [np.reshape(kept, data.parts[0].y.shape)]
    parts = [part._replace(y=y) for part, y in zip(data.parts, kept, strict=True)]
    rival = fitted(data._replace(parts=parts))
    named = [part for place in places[:MOST_NAMED] for part in (", ", place)][1:]
    text = f"A regime would hold little but rows with a value over {FARTHEST} interquartile ranges "
    text += f"from its median, so the estimates leave out those {len(places):,}: "
    notice = Notice("outliers", text, *named, ". The log-likelihood counts every row.")
    total = _log_likelihood(rival, each)
    return rival.replace(log_likelihood=total, n_rows=fit.n_rows, notices=(notice, *rival.notices))


def _are_extreme(y: np.ndarray, among: np.ndarray) -> np.ndarray:
    low, median, high = np.nanquantile(among, [0.25, 0.5, 0.75], axis=0)
    return np.any((abs(y - median) > FARTHEST * (high - low)) & (high > low), 1)


def _log_likelihood(fit: ModelFit, each: list[Rows]) -> jax.Array:
    lists = map(list, zip(*each, strict=True))
    y, _, covariates, labels = (None if own[0] is None else own for own in lists)
    with widest_floats():
        found = np.array(fit.model.log_likelihood(y, covariates=covariates, labels=labels))
    return jax.device_put(np.asarray(found.sum() if fit.rows.pooled else found, float_dtype()))
