"""A look at the data on the host, so that complete series compile no code for missing lags."""

from typing import Any, Literal

import jax
import numpy as np

Gaps = Literal["none", "some", "unknown"]
"""Whether any row has a lag that is missing, if the host could look."""


def of_call(series: list[Any], state: Any) -> Gaps:
    """For a verb, whose last state must be right too. A belief says whether it is `in_gap`."""
    in_gap = state is not None and getattr(getattr(state, "belief", None), "in_gap", False)
    if not all(map(_can_be_read, [*series, in_gap])):
        return "unknown"
    if np.any(in_gap):
        return "some"
    for y in filter(_has_nan, series):
        y = np.asarray(y) if np.ndim(y) > 1 else np.reshape(y, (-1, 1))
        if state is not None or _has_nan(y[..., -1, :]) or _has_inner_gap(y):
            return "some"
    return "none"


def of_likelihood(batches: list[Any]) -> Gaps:
    """For whole series, of which the blank rows at either end do not matter."""
    if not all(map(_can_be_read, batches)):
        return "unknown"
    return "some" if any(_has_nan(y) and _has_inner_gap(np.asarray(y)) for y in batches) else "none"


def _can_be_read(array: Any) -> bool:
    """Without a copy from a device."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or [d.platform for d in array.devices()] == ["cpu"]


def _has_nan(array: Any) -> bool:
    values = np.asarray(array)
    return bool(values.size and np.isnan(values.min()))


def _has_inner_gap(y: np.ndarray) -> bool:
    """Whether any value is missing between a series' first and last rows that have some."""
    missing = np.isnan(y)
    blank = missing[..., 0]
    if y.shape[-1] > 1 and (missing != blank[..., None]).any():
        return True
    starts = np.sum(blank[..., :-1] & ~blank[..., 1:], -1) + ~blank[..., 0]
    return bool((starts > 1).any())
