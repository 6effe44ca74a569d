"""What a fit says about its data: refusals before the search, and notices after it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxhmm.core import status
from jaxhmm.core.estimation import FitContext
from jaxhmm.fitting.hmm import collapse
from jaxhmm.fitting.hmm.repeats import Repeats
from jaxhmm.fitting.hmm.restrictions import EMISSION
from jaxhmm.fitting.hmm.search.degeneracy import COLLAPSED, THIN, UNDEFINED
from jaxhmm.fitting.hmm.search.objective import spare_rows
from jaxhmm.fitting.hmm.search.programs import Outcome
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.fitting.hmm.training import FitRows
from jaxhmm.inputs.messages import InputError, Message, Option, Place
from jaxhmm.inputs.series import Data


class CannotSupport(InputError):
    """The data hold too little for this many regimes."""


def _channel(data: Data, number: Any) -> Place:
    place = data.place(None, None, number)
    return Place("y") if place.column is None else place


def check_data(data: Data, job: Job, model: Any) -> None:
    """Refuse rows that cannot be fitted. Where each series has its own fit, it fails by itself."""
    emission, sizes = model.emission, job.spec.plan.sizes
    support = None if sizes.log_table else emission.support
    if not job.rows.pooled:
        finite = [
            part._replace(y=np.where(np.isinf(part.y), np.nan, part.y)) for part in data.parts
        ]
        only_y = data._replace(parts=[type(part)(part.y) for part in finite])
        status.check_data(only_y, sizes.regimes, sizes.log_table, support)
        return
    status.check_data(data, sizes.regimes, sizes.log_table, support)
    usable, seen = 0, np.zeros(sizes.channels, bool)
    for part in data.parts:
        y = np.asarray(part.y)
        observed = ~np.isnan(y)
        if observed.all():
            seen[:], usable = True, usable + y[..., emission.order :, 0].size
        else:
            seen |= observed.reshape(-1, sizes.channels).any(0)
            usable += int(observed[..., emission.order :, :].any(-1).sum())
    if usable < 2 * sizes.regimes:
        raise CannotSupport(
            Option("y"),
            f" has {usable} usable row(s), too few to support {sizes.regimes} regime(s) "
            f"of order {emission.order}.",
        )
    rows, shortage = usable * sizes.regimes**job.spec.penalised, None
    if collapse.shortage(emission, rows, FitContext()):  # restrictions can only make it less
        context = job.spec.restrictions.entries(model).context().part(EMISSION)
        shortage = collapse.shortage(emission, rows, context)
    if shortage:
        raise CannotSupport(Option("y"), f" has {usable} usable rows, too few for ", shortage)
    if not seen.all():
        raise InputError(_channel(data, seen.argmin()), " is missing in every row; drop it.")
    if sizes.regimes > 1 and not _varies(job.rows):
        raise CannotSupport(
            Option("y"), f" never changes, so it cannot support {sizes.regimes} regimes."
        )


def _varies(rows: FitRows) -> bool:
    y = next(rows.flat())[1][0]
    return any((np.fmax.reduce(part) > np.fmin.reduce(part)).any() for part in (y[:16], y))


def check_precision(outcome: Outcome, rows: FitRows) -> None:
    """Refuse a model that the caller's precision could not use on these rows."""
    for fits, y in rows.flat():
        limit = status.resolution_limit(outcome.noise[fits, None])
        sizes = np.abs(y[:, :: 1 + y.shape[1] // 256])
        if ((sizes > limit).sum(1) - (sizes <= limit).sum(1) >= status.UNRESOLVED_ROWS).any():
            raise InputError(status.explain(status.Status.UNRESOLVED, None))


def check_outcome(found: Outcome, job: Job, data: Data) -> None:
    """Refuse one fit that is of no use."""
    regimes = len(found.occupancy)
    if found.n_rows < 2 * regimes:
        raise CannotSupport(
            f"Too few rows have all their lags and regressors to support {regimes} regime(s)."
        )
    if not found.n_values.all():
        raise InputError(
            _channel(data, found.n_values.argmin()),
            " has no value whose lags and regressors are all there, so none would count; use ",
            Option("order", 0),
            ", or rows at the frequency of that column.",
        )
    if found.grade == UNDEFINED:
        raise InputError(
            "The data are impossible or undefined under the starting model; "
            "check its zeros against the values and labels."
        )
    if not found.storable:
        raise InputError(
            "The regressors lie so far from 0 that the estimates at 0 cannot be stored; "
            "subtract a typical value from each column of ",
            Option("exog"),
            ".",
        )
    if found.grade == THIN and job.spec.restarts:
        raise CannotSupport(
            f"The data cannot support {regimes} regimes: one is left with too few rows to "
            "estimate; use fewer regimes, fewer lags, or a ",
            Option("prior"),
            ".",
        )


def _listed(numbers: Any, most: int = 10) -> str:
    return ", ".join(map(str, numbers[:most])) + ", ..." * (len(numbers) > most)


def _regimes_are(numbers: np.ndarray) -> str:
    return f"Regimes {_listed(numbers)} are" if len(numbers) > 1 else f"Regime {numbers[0]} is"


def batch_notices(outcome: Outcome, atoms: np.ndarray, held: np.ndarray) -> Iterator[Message]:
    for marked, text in (
        (~outcome.converged, "The fits of series {} collapsed, failed or did not converge."),
        (atoms, "Series {} have a much repeated value, with its own probability in each regime."),
        (held, "In series {} the maximum runs off, so a weak prior holds the estimates."),
    ):
        if marked.any():
            yield Message(text.format(_listed(np.flatnonzero(marked))))


def atom_notices(repeats: Repeats, data: Data) -> Iterator[Message]:
    for channel, depth in np.argwhere(repeats.shares[0]):
        value, share = repeats.atoms[0, channel, depth], repeats.shares[0, channel, depth]
        yield Message(
            _channel(data, channel),
            f" is exactly {value:g} in {share:.1%} of its rows, so each regime has its own "
            "probability of that value.",
        )


def prior_notice(thin: bool, light_tails: bool) -> Message:
    cause = "Some estimates would run to zero or infinity"
    if thin:
        cause = "A regime would have too few rows for its parameters"
    advice = (" If those rows are outliers, try ", Option("family", "student"), ".")
    text = f"{cause}, so a weak prior holds the estimates."
    return Message(text, *advice * (thin and light_tails))


def notices(found: Outcome, job: Job, data: Data) -> Iterator[Message]:
    """What the user of one fit should know about its estimates."""
    regimes = len(found.occupancy)
    if found.dead.any():
        y = next(job.rows.flat())[1][0]
        ranges = np.fmax.reduce(y) - np.fmin.reduce(y)
        for channel in np.flatnonzero(found.dead & (ranges == 0)):
            yield Message(
                _channel(data, channel), " is constant, so it says nothing of the regimes."
            )
        if (found.dead & (ranges > 0)).any():
            yield Message(
                "Some channels are combinations of others; their own noise is a lower bound."
            )
    for channel in np.flatnonzero(found.constant.any(0)):
        own = np.flatnonzero(found.constant[:, channel])
        yield Message(
            _channel(data, channel),
            f" has no noise to measure in regime{'s' * (len(own) > 1)} {_listed(own)}, "
            "so its noise there is a lower bound.",
        )
    if found.grade == COLLAPSED:
        yield Message(
            "A regime has collapsed onto scattered rows that it fits exactly. If those are rows "
            "with no change, fit the differences of the series."
        )
    if found.grade == THIN:
        yield Message(f"Regime {found.occupancy.argmin()} has too few rows to be estimated well.")
    for role, idle in zip(("exog", "covariates"), found.aliased, strict=True):
        for column in np.flatnonzero(idle):
            place = data.place(None, None, int(column), role)
            yield Message(
                place, " is constant or a combination of other columns, so it adds nothing."
            )
    radii = collapse.spectral_radii(job.spec.plan.model(found.arrays).emission)
    if len(explosive := np.flatnonzero(radii > 1)):
        root = f"lags have a root of modulus {radii.max():.4g}"
        yield Message(
            f"{_regimes_are(explosive)} explosive: in regime {radii.argmax()}, the {root}."
        )
    least = spare_rows(job.given.strength[0].max())
    if job.spec.penalised and len(spare := np.flatnonzero(found.occupancy < least)):
        yield Message(f"{_regimes_are(spare)} all but unused, with under {least:.0f} rows.")
    if found.single_bic <= found.n_params * np.log(found.n_rows) - 2 * found.log_likelihood:
        yield Message(f"The data hardly support {regimes} regimes: by BIC, one does as well.")
