"""What a fit says about an HMM's data: refusals, and notices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxhmm.core.estimation import FitContext
from jaxhmm.fitting.diagnosis import CannotSupport, listed, place_of
from jaxhmm.fitting.hmm.collapse import shortage, spectral_radii
from jaxhmm.fitting.hmm.degeneracy import spare_rows
from jaxhmm.fitting.hmm.repeats import LAST_VALUE, Repeats
from jaxhmm.fitting.problem import THIN
from jaxhmm.fitting.restrictions import EMISSION, context_of
from jaxhmm.fitting.specification import Job, Outcome
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Notice, Option, Place
from jaxhmm.inputs.series import Data

# A regime within both of these is more often a few odd rows than what the user is looking for.
FEW_ROWS, RARE_SHARE = 20, 0.025
SPIKE_CAUSE = "They may be a repeated value, such as a stale price, that was shifted or rescaled."


def check_rows(usable: int, job: Job, model: HMM) -> None:
    """Refuse rows that are too few for the emission's parameters."""
    rows = usable * model.n_regimes**job.spec.penalised
    if shortage(model.emission, rows, FitContext()):  # restrictions can only make it less
        context = context_of(job.spec.restrictions.entries(model)).part(EMISSION)
        if lack := shortage(model.emission, rows, context):
            raise CannotSupport(Option("y"), f" has {usable} usable rows, too few for ", lack)


def check_outcome(found: Outcome, job: Job) -> None:
    """Refuse one fit that is of no use."""
    if not found.findings.storable:
        raise InputError(
            "The regressors lie so far from 0 that the estimates at 0 cannot be stored; "
            "subtract a typical value from each column of ",
            Option("exog"),
            ".",
        )
    if found.grade == THIN and job.spec.restarts:
        raise CannotSupport(
            f"The data cannot support {len(found.occupancy)} regimes: one is left with too few "
            "rows to estimate; use fewer regimes, fewer lags, or a ",
            Option("prior"),
            ".",
        )


def _regimes_are(numbers: np.ndarray) -> str:
    return f"Regimes {listed(numbers)} are" if len(numbers) > 1 else f"Regime {numbers[0]} is"


def batch_notices(
    atoms: np.ndarray, has_prior: np.ndarray, job: Job, found: Outcome
) -> Iterator[Notice]:
    if (spiked := found.findings.spikes.any((1, 2)) | ~job.given.allows_spikes).any():
        text = "have scattered values that are all but equal; fit one alone for more."
        yield Notice("spike", f"Series {listed(np.flatnonzero(spiked))} {text}")
    if atoms.any():
        text = "have a much repeated value, with its own probability in each regime."
        yield Notice("atom", f"Series {listed(np.flatnonzero(atoms))} {text}")
    if has_prior.any():
        text = "the maximum runs off, so a weak prior holds the estimates."
        yield Notice("weak_prior", f"In series {listed(np.flatnonzero(has_prior))} {text}")


def atom_notices(repeats: Repeats, data: Data) -> Iterator[Notice]:
    for channel, depth in np.argwhere(repeats.shares[0]):
        share, place = repeats.shares[0, channel, depth], place_of(data, channel)
        if depth == LAST_VALUE:
            text = f" repeats its last value in {share:.1%} of its rows, so such a row has its own "
            yield Notice("repeats", place, text + "probability, and says nothing of the regime.")
        else:
            text = f" is exactly {repeats.atoms[0, channel, depth]:g} in {share:.1%} of its rows, "
            yield Notice(
                "atom", place, text + "so each regime has its own probability of that value."
            )


def prior_notice(found: Outcome, job: Job) -> Notice:
    cause, advice = "Some estimates would run to zero or infinity", tuple[Any, ...]()
    if found.findings.scarce.any():
        cause = "A regime would have too few values of a channel for its parameters"
    elif job.given.allows_thin[0]:
        cause = "A regime would have too few rows for its parameters"
        advice = _heavier_tails(job)
    return Notice("weak_prior", f"{cause}, so a weak prior holds the estimates.", *advice)


def _heavier_tails(job: Job) -> tuple[Any, ...]:
    """Advice, for an emission that outliers mislead."""
    traits = job.first_model.emission.traits
    is_gaussian = (traits.light_tails & traits.can_collapse).all()
    if not is_gaussian or "student" in traits.options.get("family", ""):
        return ()
    return " If those rows are outliers, try ", Option("family", "student"), "."


def _by_channel(flags: np.ndarray, data: Data) -> Iterator[tuple[Place, str]]:
    """Each channel that is flagged in some regimes, and those regimes in words."""
    for channel in np.flatnonzero(flags.any(0)):
        own = np.flatnonzero(flags[:, channel])
        yield place_of(data, channel), f"regime{'s' * (len(own) > 1)} {listed(own)}"


def notices(found: Outcome, job: Job, data: Data) -> Iterator[Notice]:
    """What the user of one fit should know about its estimates."""
    regimes, findings = len(found.occupancy), found.findings
    if findings.dead.any():
        y = job.rows.flat()[0][0]
        ranges = np.fmax.reduce(y) - np.fmin.reduce(y)
        for channel in np.flatnonzero(findings.dead & (ranges == 0)):
            yield Notice(
                "constant_channel",
                place_of(data, channel),
                " is constant, so it says nothing of the regimes.",
            )
        if (findings.dead & (ranges > 0)).any():
            yield Notice(
                "collinear_channels",
                "Some channels are combinations of others; their own noise is a lower bound.",
            )
    for place, where in _by_channel(findings.constant, data):
        text = f" has no noise to measure in {where}, so its noise there is a lower bound."
        yield Notice("no_noise", place, text)
    for place, where in _by_channel(findings.scarce, data):
        text = f" has too few values in {where}, so it is not identified there."
        yield Notice("not_identified", place, text)
    for place, where in _by_channel(findings.spikes > 0, data):
        text = f" is all but constant in the scattered rows of {where}. {SPIKE_CAUSE}"
        yield Notice("spike", place, text)
    if not job.given.allows_spikes[0]:
        text = "A higher maximum spends a regime on scattered values that are all but equal, and "
        yield Notice("spike", f"{text}says less of time, so it was passed over. {SPIKE_CAUSE}")
    for role, idle in zip(("exog", "covariates"), findings.aliased, strict=True):
        for column in np.flatnonzero(idle):
            place = data.place(None, None, int(column), role)
            yield Notice(
                "collinear_inputs",
                place,
                " is constant or a combination of other columns, so it adds nothing.",
            )
    radii = spectral_radii(job.spec.plan.model(found.arrays).emission)
    radii = np.where(findings.constant.all(1), 0, radii)  # a repeated value's is 1, up to rounding
    if len(explosive := np.flatnonzero(radii > 1)):
        root = f"lags have a root of modulus {radii.max():.4g}"
        yield Notice(
            "explosive",
            f"{_regimes_are(explosive)} explosive: in regime {radii.argmax()}, the {root}.",
        )
    least = spare_rows(job.given.strength[0].max())
    unused = job.spec.penalised & (found.occupancy < least)
    if len(spare := np.flatnonzero(unused)):
        yield Notice(
            "unused_regime", f"{_regimes_are(spare)} all but unused, with under {least:.0f} rows."
        )
    few = found.occupancy < min(FEW_ROWS, RARE_SHARE * found.occupancy.sum())
    for regime in np.flatnonzero(few & ~unused):
        text = f"Regime {regime} holds only {found.occupancy[regime]:.0f} of {found.n_rows:,} rows."
        yield Notice("thin_regime", text, *_heavier_tails(job))
    if findings.single_bic <= found.n_params * np.log(found.n_rows) - 2 * found.log_likelihood:
        yield Notice(
            "one_regime", f"The data hardly support {regimes} regimes: by BIC, one does as well."
        )
