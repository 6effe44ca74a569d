"""Rows that a regime would collapse onto: gross outliers, and one much repeated value.

They make the likelihood unbounded and draw every start to themselves, so that the best sound
maximum is never reached. A second search, with those rows missing, finds it. This runs on the host,
on arrays of shape (fits, series, rows, channels).
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxhmm.backend.numerics import where_flagged
from jaxhmm.emissions.discrete import Poisson
from jaxhmm.fitting.hmm import degeneracy
from jaxhmm.fitting.hmm.search import Outcome
from jaxhmm.fitting.hmm.standardise import CONTINUOUS
from jaxhmm.inputs.series import Rows

# An outlier lies this many times as far out as the farthest ordinary value.
ISOLATION = 3
# Its square, as a multiple of the sum of the ordinary squares.
GROSS, OVERWHELMING = 1, 100
# So few cannot be a regime; up to a share of the rows may be, and count only if the fit collapses.
FEW, SHARE = 4, 0.05
FEWEST_ROWS = 20

Values = Float[np.ndarray, "fits series rows channels"]
Flags = Bool[np.ndarray, "fits series rows channels"]


class Escape(NamedTuple):
    outcome: Outcome
    rows: Rows  # those that the estimates come from
    notices: tuple[str, ...] = ()


def can_collapse(emission: Any) -> bool:
    return type(emission) in (*CONTINUOUS, Poisson)


def has_light_tails(emission: Any) -> bool:
    """Whether an outlier spoils the estimates even where no regime collapses onto it."""
    return can_collapse(emission) and getattr(emission, "dof", None) is None


def outliers(rows: Rows, order: int, weight: float, share: float = 0) -> Flags:
    """Isolated values, up to `FEW` or a `share` of a channel. With lags, steps are judged."""
    y = np.asarray(rows.y)
    found = np.zeros(y.shape, bool)
    with warnings.catch_warnings(action="ignore"):  # an empty or infinite series fails elsewhere
        values = np.diff(y, axis=2, prepend=np.nan) if order else y
        for fit, channel in np.argwhere(_may_hold_outliers(values, weight)):
            found[fit, ..., channel] = _isolated(values[fit, ..., channel], weight, share)
    return found if rows.labels is None else found & (np.asarray(rows.labels) < 0)[..., None]


def _may_hold_outliers(values: Values, weight: float) -> Bool[np.ndarray, "fits channels"]:
    """A quick look, which nearly all data pass: does the range dwarf a typical deviation?"""
    values = values.reshape(len(values), -1, values.shape[-1])
    width = np.fmax.reduce(values, 1) - np.fmin.reduce(values, 1)
    stride = 1 + values.shape[1] // 128
    some = np.sort(values[:, ::stride], 1)  # NaN comes last
    count = np.sum(some == some, 1, keepdims=True)
    low, high = (np.take_along_axis(some, count * n // 4, 1)[:, 0] for n in (1, 3))
    # A quarter of the values lie at least half this range of quartiles from any centre.
    return ~(32 * width**2 <= weight * stride * count[:, 0] * (high - low) ** 2)


def _isolated(values: np.ndarray, weight: float, share: float) -> np.ndarray:
    seen = values[~np.isnan(values)].astype(float)
    if len(seen) >= FEWEST_ROWS:
        centre = np.median(seen)
        squares = np.sort((seen - centre) ** 2)
        bounds = np.maximum(ISOLATION**2 * squares, weight * squares.cumsum())
        most = max(FEW, int(share * len(seen)))
        bounds, above = bounds[-most - 1 : -1], squares[-most:]
        if (breaks := bounds[(above > bounds) & (bounds > 0)]).size:
            return (values - centre) ** 2 > breaks[0]
    return np.zeros(values.shape, bool)


def _repeated(y: Float[np.ndarray, "series rows channels"]) -> Bool[np.ndarray, "series rows 1"]:
    """The rows that hold the most common value, if it is far too common for a continuous law."""
    whole = y[~np.isnan(y).any(-1)]
    values, counts = np.unique(whole, axis=0, return_counts=True)
    # In rounded data every value is common, and the most common is no exception.
    runner_up, most = np.sort(np.append(counts, [0, 0]))[-2:]
    if not max(SHARE * len(whole), 2 * runner_up) < most <= len(whole) - FEWEST_ROWS:
        return np.zeros((*y.shape[:2], 1), bool)
    return (y == values[counts.argmax()]).all(-1, keepdims=True)


def without(rows: Rows, flags: Flags) -> Rows:
    return rows._replace(y=np.where(flags, np.nan, rows.y)) if flags.any() else rows


def escape(
    search: Callable[[Rows], Outcome],
    score: Callable[[Outcome, Rows], Any],
    rows: Rows,
    emission: Any,
) -> Escape:
    """`search(rows)` or, for each fit that a trap has spoilt, the search without it.

    Likelihoods and criteria stay those of all the rows. `score` gives an outcome's on any rows.
    """
    first = search(rows)
    if not can_collapse(emission):
        return Escape(first, rows)
    if has_light_tails(emission):
        flags = outliers(rows, emission.order, OVERWHELMING)
    else:
        flags = np.zeros(rows.y.shape, bool)
    trapped = np.atleast_1d(first.trapped)
    if trapped.any():
        flags[trapped] |= outliers(rows, emission.order, GROSS, SHARE)[trapped]
    gross = flags.any((1, 2, 3))
    if (rest := trapped & ~gross).any() and type(emission) in CONTINUOUS:
        flags[rest] = outliers(rows, emission.order, 0, SHARE)[rest]
        for fit in np.flatnonzero(rest):
            flags[fit] |= _repeated(np.asarray(rows.y)[fit])
    if not flags.any():
        return Escape(first, rows)

    kept = without(rows, flags)
    first, second = jax.tree.map(np.asarray, (first, search(kept)))
    value = np.asarray(score(second, rows))
    # A gross outlier would decide any comparison that it took part in.
    better = value > first.log_likelihood
    if gross.any():
        distortion = second.log_likelihood - np.asarray(score(first, kept))
        better = np.where(gross.reshape(value.shape), ~(distortion < second.n_params), better)
    wins = (better | (first.fault >= degeneracy.FEW_ROWS)) & (second.fault < degeneracy.FEW_ROWS)
    wins &= flags.any((1, 2, 3)).reshape(wins.shape)
    own, second = second.log_likelihood, second._replace(log_likelihood=value, n_rows=first.n_rows)
    outcome = where_flagged(wins, second, first)
    flags &= wins.reshape(-1, 1, 1, 1)
    notices = describe(rows, flags)
    if notices and not own.ndim:
        notices += (f"The log-likelihood, AIC and BIC count every row; the rest give {own:.4f}.",)
    return Escape(jax.device_put(outcome), without(rows, flags), notices)


def describe(rows: Rows, flags: Flags) -> tuple[str, ...]:
    """A notice that names the flagged rows, if there are any."""
    places = np.argwhere(flags.any(-1).reshape(-1, flags.shape[2]))
    if not len(places):
        return ()
    several = math.prod(flags.shape[:2]) > 1
    names = [f"{row}" + f" of series {series}" * several for series, row in places[:5]]
    which = ", ".join(names) + f" and {len(places) - 5:,} more" * (len(places) > 5)
    values = np.unique(np.asarray(rows.y)[flags])
    what = f"the value {values[0]:g}" if len(values) == 1 else "the outlying or repeated values"
    return (
        f"A regime would collapse onto {what} in row{'s' * (len(places) > 1)} {which}, "
        "so the estimates leave that out.",
    )
