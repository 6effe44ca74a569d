"""What a fit says about its data: refusals before the search, and notices after it."""

import math
from typing import Any

import jax
import numpy as np

from jaxhmm.core import status
from jaxhmm.emissions.discrete import Categorical, Poisson
from jaxhmm.fitting.hmm import degeneracy
from jaxhmm.fitting.hmm.search import Outcome
from jaxhmm.fitting.hmm.specification import Restrictions, Shape
from jaxhmm.fitting.hmm.standardise import CONTINUOUS
from jaxhmm.inputs.series import Data, Rows

MOST_NUMBERS = 10**7


class CannotSupport(ValueError):
    """The data hold too little for this many regimes."""


def check_size(shape: Shape) -> None:
    """Refuse a model too large to make, which a slip in the input is the usual cause of."""
    channels, regimes = shape.channels, shape.n_regimes
    squares = shape.order + (
        shape.covariance == "full" and shape.family not in ("poisson", "categorical")
    )
    numbers = regimes * (regimes + channels * (channels * squares + shape.n_symbols + 1))
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"A model of {regimes:,} regimes and {channels:,} channels would hold {numbers:,} "
            f"numbers, above the limit of {MOST_NUMBERS:,}; check that rows are `y`'s first axis."
        )


def check_data(data: Data, model: Any, restrictions: Restrictions) -> None:
    """Refuse rows that cannot be fitted by one model."""
    emission, sizes, usable = model.emission, model.sizes(), 0
    parts = data.parts if data.parts[0].y.ndim == 2 else data.series()
    seen = np.zeros(sizes.channels, bool)
    for number, part in enumerate(parts):
        where = f" in series {number}" * (len(parts) > 1)
        status.check_input(part, sizes.regimes, sizes.log_table, where)
        y = np.asarray(part.y)
        observed = ~np.isnan(y)
        seen |= observed.any(0)
        usable += int(observed[emission.order :].any(1).sum())
        if isinstance(emission, Poisson | Categorical):
            top = emission.probs.shape[-1] if isinstance(emission, Categorical) else np.inf
            if len(wrong := np.argwhere(observed & ((y < 0) | (y >= top) | (y != np.round(y))))):
                kind = "a count" if top == np.inf else f"a symbol from 0 to {top - 1}"
                raise ValueError(
                    f"Row {wrong[0, 0]} of `y`{where} is {y[*wrong[0]]:g}, which is not {kind}."
                )
    if usable < 2 * sizes.regimes:
        raise CannotSupport(
            f"`y` has {usable} usable row(s), too few to support {sizes.regimes} regime(s) "
            f"of order {emission.order}."
        )
    if type(emission) in CONTINUOUS and emission.cov is not None:
        held, shared = restrictions.masks(model)
        matrices = 1 if "emission.cov" in shared else math.prod(emission.cov.shape[:-2])
        if "emission.cov" not in held and usable <= matrices * sizes.channels:
            raise CannotSupport(
                f"`y` has {usable} usable rows, too few for {matrices} full covariance(s) of "
                f"{sizes.channels} channels; use covariance='diagonal'."
            )
    if not seen.all():
        raise ValueError(
            f"{_channel(data.names.columns, int(seen.argmin()))} is missing in every row; drop it."
        )


def _channel(columns: tuple[str, ...] | None, number: int) -> str:
    return f"Column {columns[number]!r}" if columns else f"Channel {number}"


def review(outcome: Outcome, rows: Rows, restarted: bool) -> tuple[str, ...]:
    """Raise if one fit is of no use; otherwise return what its user should know."""
    found = jax.tree.map(np.asarray, outcome._replace(model=None))
    y = np.asarray(rows.y)
    if found.noise is not None:
        limit = status.resolution_limit(found.noise)[..., None, None, :]
        sizes = np.abs(y[..., :: 1 + y.shape[-2] // 256, :])
        votes = (sizes > limit).sum((-3, -2)) - (sizes <= limit).sum((-3, -2))
        if (votes >= status.UNRESOLVED_ROWS).any():
            raise ValueError(status.explain(status.Status.UNRESOLVED, None))
    if found.converged.ndim:
        failed = np.flatnonzero(~found.converged)
        listed = ", ".join(map(str, failed[:10])) + ", ..." * (len(failed) > 10)
        return (f"The fits of series {listed} collapsed, failed or did not converge.",) * bool(
            len(failed)
        )
    regimes, columns = len(found.occupancy), outcome.model.columns
    if found.n_rows < 2 * regimes:
        raise CannotSupport(
            f"Too few rows have all their lags and regressors to support {regimes} regime(s)."
        )
    if not (found.converged or np.isfinite(found.log_likelihood)):
        raise ValueError(
            "The data are impossible or undefined under the starting model; "
            "check its zeros against the values and labels."
        )
    if found.fault == degeneracy.OUT_OF_RANGE:
        raise ValueError(
            "The regressors lie so far from 0 that the rates at 0 cannot be stored; "
            "subtract a typical value from each column of `exog`."
        )
    if found.fault == degeneracy.COLLAPSED or (found.fault == degeneracy.FEW_ROWS and restarted):
        raise CannotSupport(_cannot_support(found.fault, regimes))
    notices = []
    if (
        found.at_floor.all()
        and not (np.nanmax(y, (0, 1)) > np.nanmin(y, (0, 1))).any()
        and regimes > 1
    ):
        raise CannotSupport(f"`y` never changes, so it cannot support {regimes} regimes.")
    for number in np.flatnonzero(found.at_floor).tolist():
        notices.append(
            f"{_channel(columns, number)} is constant in a regime, so its noise is a lower bound."
        )
    if found.dependent:
        notices.append(
            "Some channels are combinations of others; the covariances have a ridge there."
        )
    if found.fault == degeneracy.FEW_ROWS:
        notices.append(f"Regime {found.occupancy.argmin()} has too few rows to be estimated well.")
    # Each further regime costs about as many parameters as the average one.
    penalty = found.n_params * (1 - 1 / regimes) * np.log(found.n_rows)
    if regimes > 1 and 2 * found.gain < penalty:
        notices.append(f"The data hardly support {regimes} regimes: by BIC, one does as well.")
    return tuple(notices)


def _cannot_support(fault: Any, regimes: int) -> str:
    cause = "one is left with too few rows to estimate; use fewer regimes, or fewer lags."
    if fault == degeneracy.COLLAPSED:
        cause = (
            "one collapses onto repeated or nearly equal values; "
            "use fewer regimes or another family, or leave 'variance' out of `switching`."
        )
    return f"The data cannot support {regimes} regimes: {cause}"
