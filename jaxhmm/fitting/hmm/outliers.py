"""Gross outliers, which a fit leaves out and names if they would distort it.

They are the only rows that a fit sets aside.
"""

import warnings

import numpy as np
from jaxtyping import Bool, Float

from jaxhmm.backend.numerics import where_flagged
from jaxhmm.fitting.hmm.search import waves
from jaxhmm.fitting.hmm.search.degeneracy import SOUND
from jaxhmm.fitting.hmm.search.programs import Outcome
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.fitting.hmm.training import FitRows
from jaxhmm.inputs.messages import Message, Part
from jaxhmm.inputs.series import Data, Rows

# An outlier lies this many times as far out as the farthest ordinary value.
ISOLATION = 3
# Its square, as a multiple of the sum of the ordinary squares.
GROSS, OVERWHELMING = 1, 100
# So few cannot be a regime; up to a share of the rows may be, and count only if the fit collapses.
FEW, SHARE = 4, 0.05
FEWEST_ROWS, MOST_NAMED = 20, 5

Values = Float[np.ndarray, "fits rows channels"]
Flags = list[np.ndarray]
"""For each batch of a `FitRows`, a flag for each value."""


def find(rows: FitRows, order: int, weight: float, marked: np.ndarray, share: float = 0) -> Flags:
    """Isolated values of the `marked` (fits, channels): up to `FEW`, or a `share` of a channel.

    With lags, the steps between rows are judged. A labelled row is never an outlier.
    """

    def judged(rows: Rows) -> np.ndarray:
        return np.diff(rows.y, axis=-2, prepend=np.nan) if order else rows.y

    found = []
    with warnings.catch_warnings(action="ignore"):  # an empty or infinite series fails elsewhere
        for fits, values in rows.flat(judged):
            found.append(flags := np.zeros(values.shape, bool))
            if marked[fits].any():
                for fit, channel in np.argwhere(marked[fits] & _may_hold_outliers(values, weight)):
                    flags[fit, :, channel] = _isolated(values[fit, :, channel], weight, share)
    return [
        flags
        if batch.rows.labels is None
        else flags & (np.asarray(batch.rows.labels) < 0)[..., None]
        for flags, batch in zip(rows.unflattened(found), rows.batches, strict=True)
    ]


def _may_hold_outliers(values: Values, weight: float) -> Bool[np.ndarray, "fits channels"]:
    """A quick look, which nearly all data pass: does the range dwarf a typical deviation?"""
    width = _extreme(np.fmax, values) - _extreme(np.fmin, values)
    stride = 1 + values.shape[1] // 128
    some = np.sort(values[:, ::stride], 1)  # NaN comes last
    count = np.sum(some == some, 1, keepdims=True)
    low, high = (np.take_along_axis(some, count * n // 4, 1)[:, 0] for n in (1, 3))
    # A quarter of the values lie at least half this range of quartiles from any centre.
    return ~(32 * width**2 <= weight * stride * count[:, 0] * (high - low) ** 2)


def _extreme(which: np.ufunc, values: Values) -> Float[np.ndarray, "fits channels"]:
    # NumPy reduces narrow rows ten times more slowly than wide ones.
    fits, rows, channels = values.shape
    if rows % 64 == 0:
        values = which.reduce(values.reshape(fits, -1, 64 * channels), 1).reshape(fits, 64, -1)
    return which.reduce(values, 1)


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


def by_fit(rows: FitRows, flags: Flags) -> np.ndarray:
    """Whether each fit has a flag."""
    found = np.zeros(rows.n_series, bool)
    for numbers, own in zip(rows.numbers, flags, strict=True):
        found[numbers] = own.any((1, 2))
    return np.atleast_1d(found.any()) if rows.pooled else found


def only(rows: FitRows, flags: Flags, fits: np.ndarray) -> Flags:
    """The flags of the marked `fits`."""
    marks = np.broadcast_to(fits, rows.n_series)
    return [own & marks[n, None, None] for n, own in zip(rows.numbers, flags, strict=True)]


def escape(job: Job, first: Outcome) -> tuple[Job, Outcome, Flags]:
    """For each fit that gross outliers have spoilt, the job and the outcome without them."""
    emission, rows = job.spec.plan.model([array[0] for array in job.arrays]).emission, job.rows
    trapped = first.trapped[:, None] & (emission.traits.can_collapse | emission.traits.light_tails)
    flags = find(rows, emission.order, OVERWHELMING, ~trapped & emission.traits.light_tails)
    if trapped.any():
        flags = list(map(np.logical_or, flags, find(rows, emission.order, GROSS, trapped, SHARE)))
    if not (tried := by_fit(rows, flags)).any():
        return job, first, flags
    kept = job._replace(rows=rows.without(flags))
    second = waves.solve(kept, tried, first)
    # An outlier would decide any comparison that it took part in.
    distortion = second.log_likelihood - waves.examine(kept, first, tried).log_likelihood
    wins = tried & (~(distortion < second.n_params) | (first.grade > SOUND))
    flags = only(rows, flags, wins)
    return job._replace(rows=rows.without(flags)), where_flagged(wins, second, first), flags


def notices(rows: FitRows, flags: Flags, data: Data) -> tuple[Message, ...]:
    """A notice that names the flagged rows, if there are any."""
    places, values = [], set()
    for numbers, own, batch in zip(rows.numbers, flags, rows.batches, strict=True):
        if own.any():
            places += [(numbers[series], row) for series, row in np.argwhere(own.any(2))]
            values.update(np.asarray(batch.rows.y)[own].tolist())
    if not places:
        return ()
    named: list[Part] = [a for at in sorted(places)[:MOST_NAMED] for a in (", ", data.place(*at))]
    more = f" and {len(places) - MOST_NAMED:,} more" * (len(places) > MOST_NAMED)
    what = f"the value {values.pop():g}" if len(values) == 1 else "the gross outliers"
    ending = ", so the estimates leave that out."
    return (Message(f"A regime would collapse onto {what} in ", *named[1:], more + ending),)
