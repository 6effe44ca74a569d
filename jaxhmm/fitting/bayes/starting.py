"""Where the chains begin, and with how many regimes."""

from typing import Any, NamedTuple

import numpy as np

from jaxhmm.backend.numerics import float_dtype
from jaxhmm.backend.progress import progress
from jaxhmm.fitting.bayes import counting
from jaxhmm.fitting.bayes.gibbs import NO_REGIME
from jaxhmm.fitting.bayes.target import Chains, Target, is_conjugate
from jaxhmm.fitting.diagnosis import CannotSupport
from jaxhmm.fitting.fit import fit_data, job_of
from jaxhmm.fitting.hmm import outliers
from jaxhmm.fitting.hmm.atoms import WORTH_A_FIT
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.report import ModelFit
from jaxhmm.fitting.specification import Job
from jaxhmm.inputs.messages import InputError, Notice, Option
from jaxhmm.inputs.series import Data

MAX_REGIMES = 20
ROWS_A_REGIME = 4  # at the least, where the data choose their number
OF_THE_MAXIMUM = ("weak_prior", "criteria")  # the notices that say nothing of a posterior
DISAGREEMENT = 0.5  # between two chains' probabilities of the likeliest number


class StartingPoint(NamedTuple):
    job: Job
    occupancy: np.ndarray
    n_regimes_probs: np.ndarray
    is_conjugate: bool
    notices: tuple[str, ...] = ()
    problems: tuple[Notice, ...] = ()  # that keep the fit from `converged`
    path: Any = NO_REGIME  # to begin from, rather than the job's model
    prior: Prior | None = None  # under which that was found
    stickiness: float | None = None


def beginning(data: Data, options: FitOptions, max_regimes: int, chains: Chains) -> StartingPoint:
    if options.n_regimes is not None or options.has_values or data.names.regime_names:
        if max_regimes != MAX_REGIMES:
            raise InputError(
                Option("max_regimes"), " has no meaning, since the number of regimes is given."
            )
        fit = _maximum(data, options)
        return _at(fit, np.eye(fit.model.n_regimes + 1)[-1])
    for name in ("fixed", "tied"):
        if getattr(options.restrictions, name):
            raise InputError(Option(name), " needs ", Option("n_regimes"), ".")
    labels = [part.labels for part in data.parts if part.labels is not None]
    labelled = 1 + max((int(np.max(own, initial=-1)) for own in labels), default=-1)
    if labelled > max_regimes:
        raise InputError(
            Option("labels"), f" name {labelled} regimes, more than ", Option("max_regimes"), "."
        )
    rows = sum(int(np.sum(~np.isnan(part.y).all(-1))) for part in data.parts)
    most = max(min(max_regimes, rows // ROWS_A_REGIME), labelled, 1)
    options = options.with_family_of(data)
    widest = options.changed(n_regimes=min(most, max(labelled, 2)), prior=Prior())
    job = job_of(data, widest, widest.template(data))
    is_plain = is_conjugate(job) and job.repeats.shares.sum(2).max() < WORTH_A_FIT
    # The hierarchy takes earlier values for missing lags, which suits only rows that are blank.
    if most > 1 and is_plain and (job.spec.whole_rows or job.knowing_gaps().spec.gaps == "none"):
        found = _by_hierarchy(data, options, most, labelled, chains)
    else:
        found = _by_criterion(data, options, most, labelled)
    probs = np.pad(found.n_regimes_probs, (0, max_regimes + 1 - len(found.n_regimes_probs)))
    if probs[max_regimes] > 0.05:
        text = f"All {max_regimes} regimes may be in use, so there may be more; raise "
        found = found._replace(
            notices=(*found.notices, Notice("max_regimes", text, Option("max_regimes"), "."))
        )
    return found._replace(n_regimes_probs=probs)


def _maximum(data: Data, options: FitOptions) -> ModelFit:
    try:
        return fit_data(data, options)
    except CannotSupport:  # a posterior exists where a maximum does not
        if options.prior is not None:
            raise
        return fit_data(data, options.changed(prior=Prior()))


def _at(fit: ModelFit, probs: np.ndarray, *notices: Notice) -> StartingPoint:
    job, occupancy = fit.job(), np.asarray(fit.occupancy, float_dtype()) + 1e-6
    about_data = (notice for notice in fit.notices if notice.kind not in OF_THE_MAXIMUM)
    return StartingPoint(job, occupancy, probs, is_conjugate(job), (*notices, *about_data))


def _by_criterion(data: Data, options: FitOptions, most: int, labelled: int) -> StartingPoint:
    """Schwarz's (1978) approximation to the evidence, until two numbers in a row do worse."""
    fits: dict[int, ModelFit] = {}
    with progress("Counting regimes"):
        for number in range(max(labelled, 1), most + 1):
            try:
                fits[number] = fit_data(data, options.changed(n_regimes=number))
            except CannotSupport:
                if not fits:
                    raise
                break
            best = min(fits, key=lambda number: float(fits[number].bic))
            if number >= best + 2:
                break
    probs = np.zeros(most + 1)
    probs[list(fits)] = [np.exp((float(fits[best].bic) - float(a.bic)) / 2) for a in fits.values()]
    text = "For this model or these data, BIC gives the probabilities of the number of regimes."
    return _at(fits[best], probs / probs.sum(), Notice("by_bic", text))


def _by_hierarchy(
    data: Data, options: FitOptions, most: int, labelled: int, chains: Chains
) -> StartingPoint:
    for name in ("n_starts", "max_iter", "tol"):
        if getattr(options, name) != getattr(FitOptions, name):
            raise InputError(
                Option(name), " has no meaning here, unless ", Option("n_regimes"), " is given."
            )

    def job_with(**changes: Any) -> Job:
        own = options.changed(prior=Prior(), **changes)
        return job_of(data, own, own.template(data))

    job = job_with(n_regimes=max(labelled, 1))
    emission = job.first_model.emission
    flags = outliers.find(job.rows, emission.order, emission.traits.light_tails)
    notices, rows = outliers.notices(job.rows, flags, data), job.rows.without(flags)

    def target_of(room: int) -> Target:
        job = job_with(n_regimes=room, initial="free")._replace(rows=rows).knowing_gaps()
        # The chains' scores can be compared only if they have the same values in the gaps.
        return Target.of(job._replace(spec=job.spec.problem.approximation(job.spec) or job.spec))

    count = counting.count(target_of, most, labelled, chains, options.prior)
    number = int(count.probs.argmax())
    problems: tuple[Notice, ...] = ()
    if np.ptp(count.by_chain[:, number]) > DISAGREEMENT:
        text = "The chains disagree on the number of regimes; try a larger "
        problems = (
            Notice("r_hat", text, Option("n_draws"), ", or give ", Option("n_regimes"), "."),
        )
    occupancy = np.bincount(count.path[count.path >= 0], minlength=number).astype(float_dtype()) + 1
    job = job_with(n_regimes=number)._replace(rows=rows)
    return StartingPoint(job, occupancy, count.probs, True, notices, problems, *count[2:])
