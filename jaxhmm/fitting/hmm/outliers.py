"""Gross outliers, which a fit leaves out and names if they would distort it."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxhmm.backend.numerics import float_dtype, map_flagged, namespace
from jaxhmm.fitting.rows import FitRows
from jaxhmm.inputs.messages import Notice, Part
from jaxhmm.inputs.series import Data, Rows

# An outlier lies this many times as far out as the farthest ordinary value.
ISOLATION = 3
# Its square, as a multiple of the sum of the ordinary squares.
GROSS, OVERWHELMING = 1, 100
# So few cannot be a regime; up to a share of the rows may be, and count only if the fit collapses.
FEW, SHARE = 4, 0.05
FEWEST_ROWS, MOST_NAMED = 20, 5

Values = Float[Any, "fits rows channels"]
Flags = list[Any]
"""For each batch of a `FitRows`, a flag for each value."""


def find(rows: FitRows, order: int, marked: Any, weight: Any = GROSS, share: Any = 0.0) -> Flags:
    """Isolated values of the `marked` channels: up to `FEW`, or a `share` of a channel.

    The last three arguments broadcast to (fits, channels). With lags, the steps between rows are
    judged. A labelled row is never an outlier.
    """
    xp, found = namespace(), []

    def judged(rows: Rows) -> Any:
        return xp.diff(rows.y, axis=-2, prepend=np.nan) if order else rows.y

    shape = rows.n_fits, rows.batches[0].rows.y.shape[-1]
    rules = rows.by_part([xp.full(shape, a) for a in (marked, weight, share)])
    with np.errstate(all="ignore"):  # an empty or infinite series fails elsewhere
        for values, (marked, weight, share) in zip(rows.flat(judged, xp), rules, strict=True):
            suspect, values = marked & _may_hold_outliers(values, weight), values.swapaxes(1, 2)
            none = xp.zeros(values.shape, bool)
            found.append(
                map_flagged(_isolated, suspect, (values, weight, share), none).swapaxes(1, 2)
            )
    return [
        flags if labels is None else flags & (xp.asarray(labels) < 0)[..., None]
        for flags, ((*_, labels), _) in zip(rows.unflattened(found), rows.batches, strict=True)
    ]


def _may_hold_outliers(values: Values, weight: Any) -> Bool[Any, "fits channels"]:
    """A quick look, which nearly all data pass: does the range dwarf a typical deviation?"""
    xp = namespace()
    highest, lowest = (np.fmax.reduce, np.fmin.reduce) if xp is np else (xp.nanmax, xp.nanmin)
    width = _extreme(highest, values) - _extreme(lowest, values)
    stride = 1 + values.shape[1] // 128
    some = xp.sort(values[:, ::stride], 1)  # NaN comes last
    count = xp.sum(some == some, 1, keepdims=True)
    low, high = (xp.take_along_axis(some, count * n // 4, 1)[:, 0] for n in (1, 3))
    # A quarter of the values lie at least half this range of quartiles from any centre.
    return ~(32 * width**2 <= weight * stride * count[:, 0] * (high - low) ** 2)


def _extreme(which: Any, values: Values) -> Float[Any, "fits channels"]:
    # NumPy reduces narrow rows ten times more slowly than wide ones.
    fits, rows, channels = values.shape
    if rows % 64 == 0:
        values = which(values.reshape(fits, -1, 64 * channels), 1).reshape(fits, 64, -1)
    return which(values, 1)


def _isolated(values: Any, weight: Any, share: Any) -> Any:
    xp, values = namespace(), values.astype(float_dtype())
    count = xp.sum(~xp.isnan(values))
    own = (values - xp.sort(values)[xp.stack([(count - 1) // 2, count // 2])].mean()) ** 2
    squares = xp.sort(own)
    bounds = xp.maximum(ISOLATION**2 * squares, weight * squares.cumsum())[:-1]
    few = count - np.arange(1, len(values)) <= xp.maximum(FEW, share * count)
    breaks = few & (squares[1:] > bounds) & (bounds > 0) & (count >= FEWEST_ROWS)
    return own > xp.min(bounds, where=breaks, initial=np.inf)


def by_fit(rows: FitRows, flags: Flags) -> Bool[Any, " fits"]:
    """Whether each fit has a flag."""
    each = [own.any((1, 2)) for own in flags]
    return namespace().concatenate(each).any(keepdims=True) if rows.pooled else rows.by_fit(each)


def notices(rows: FitRows, flags: Flags, data: Data) -> tuple[Notice, ...]:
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
    text = f"A regime would collapse onto {what} in "
    return (Notice("outliers", text, *named[1:], more + ending),)
