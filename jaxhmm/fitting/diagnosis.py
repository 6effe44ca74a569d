"""What a fit of any model says about its data: refusals around the search, and notices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxhmm.backend.numerics import namespace
from jaxhmm.core import status
from jaxhmm.core.compiled import Sizes
from jaxhmm.fitting.problem import COLLAPSED, THIN, UNDEFINED
from jaxhmm.fitting.rows import FitRows
from jaxhmm.fitting.specification import Outcome
from jaxhmm.inputs.messages import InputError, Notice, Option, Place
from jaxhmm.inputs.series import Data, Rows


class CannotSupport(InputError):
    """The data hold too little for this many regimes."""


def place_of(data: Data, channel: Any) -> Place:
    place = data.place(None, None, channel)
    return Place("y") if place.column is None else place


def listed(numbers: Any, most: int = 10) -> str:
    return ", ".join(map(str, numbers[:most])) + ", ..." * (len(numbers) > most)


def usable_rows(data: Data, sizes: Sizes, support: Any) -> int:
    """Of one fit. Bad values are refused, and so are too few rows and an empty channel."""
    status.check_data(data, sizes.regimes, sizes.log_table, support)
    usable, seen = 0, np.zeros(sizes.channels, bool)
    for part in data.parts:
        y = np.asarray(part.y)
        observed = ~np.isnan(y)
        if observed.all():
            seen[:], usable = True, usable + y[..., sizes.order :, 0].size
        else:
            seen |= observed.reshape(-1, sizes.channels).any(0)
            usable += int(observed[..., sizes.order :, :].any(-1).sum())
    if usable < 2 * sizes.regimes:
        raise CannotSupport(
            Option("y"),
            f" has {usable} usable row(s), too few to support {sizes.regimes} regime(s) "
            f"of order {sizes.order}.",
        )
    if not seen.all():
        raise InputError(place_of(data, seen.argmin()), " is missing in every row; drop it.")
    return usable


def check_varies(rows: FitRows, regimes: int) -> None:
    y = rows.flat()[0][0]
    varies = ((np.fmax.reduce(part) > np.fmin.reduce(part)).any() for part in (y[:16], y))
    if regimes > 1 and not any(varies):
        raise CannotSupport(Option("y"), f" never changes, so it cannot support {regimes} regimes.")


def check_support(data: Data, regimes: int, support: Any) -> None:
    """Refuse a finite value that the family cannot take."""
    finite = [Rows(np.where(np.isinf(part.y), np.nan, part.y)) for part in data.parts]
    status.check_data(data._replace(parts=finite), regimes, False, support)


def within_support(data: Data, regimes: int, support: Any) -> tuple[Data, list[Notice]]:
    """With no rows in each series that has an impossible value, so that its fit fails alone.

    If all have one, it is the model that is wrong, so that is refused.
    """
    try:
        check_support(data, regimes, support)
    except InputError as error:
        parts = []
        for part in data.parts:
            y = np.asarray(part.y)
            fails = status.outside(y, support).any((-2, -1), keepdims=True)
            parts.append(part._replace(y=np.where(fails, np.nan, y)))
        if all(np.isnan(part.y).all() for part in parts):
            raise
        return data._replace(parts=parts), [Notice("impossible", error.message)]
    return data, []


def unresolved(outcome: Outcome, rows: FitRows) -> Any:
    """The fits whose model the caller's precision could not use on their rows."""
    xp, found = namespace(), []
    for y, noise in zip(rows.flat(xp=xp), rows.by_part(outcome.noise), strict=True):
        sizes, limit = (
            xp.abs(y[:, :: 1 + y.shape[1] // 256]),
            status.resolution_limit(noise[:, None]),
        )
        excess = (sizes > limit).sum(1) - (sizes <= limit).sum(1)
        found.append((excess >= status.UNRESOLVED_ROWS).any(1))
    return rows.by_fit(found)


def check_outcome(found: Outcome, data: Data) -> None:
    """Refuse one fit that is of no use."""
    regimes = len(found.occupancy)
    if found.n_rows < 2 * regimes:
        raise CannotSupport(
            f"Too few rows have all their lags and regressors to support {regimes} regime(s)."
        )
    if not found.n_values.all():
        raise InputError(
            place_of(data, found.n_values.argmin()),
            " has no value whose lags and regressors are all there, so none would count; use ",
            Option("order", 0),
            ", or drop it.",
        )
    if found.grade == UNDEFINED:
        raise InputError(
            "The data are impossible or undefined under the starting model, or its likelihood has "
            "no gradient there; check its zeros against the values and labels."
        )


def notices(outcome: Outcome, too_large: np.ndarray, pooled: bool) -> Iterator[Notice]:
    if pooled:
        if outcome.grade[0] == COLLAPSED:
            yield Notice(
                "collapsed",
                "A regime has collapsed onto scattered rows that it fits exactly. If those are "
                "rows with no change, fit the differences of the series.",
            )
        if outcome.grade[0] == THIN:
            regime = outcome.occupancy[0].argmin()
            yield Notice("thin_regime", f"Regime {regime} has too few rows to be estimated well.")
        return
    if len(failed := np.flatnonzero(~outcome.converged)):
        text = f"The fits of series {listed(failed)} collapsed, failed or did not converge."
        yield Notice("not_converged", text)
    if too_large.any():
        cause = status.explain(status.Status.UNRESOLVED, None)
        yield Notice("precision", f"Series {listed(np.flatnonzero(too_large))} failed. ", cause)
