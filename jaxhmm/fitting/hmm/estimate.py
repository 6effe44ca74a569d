"""What the fit of an HMM adds to that of any model: the survey, the remedies and the notices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.numerics import is_traced, is_tracing, namespace
from jaxhmm.fitting import diagnosis as common
from jaxhmm.fitting.hmm import atoms, diagnosis, families, initialise, outliers, remedies, repeats
from jaxhmm.fitting.hmm.problem import HMMProblem
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.rows import FitRows
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Job, Outcome
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Notice, Option
from jaxhmm.inputs.series import Data

LARGEST_ROUNDING = 1e-3  # of a traced fit's log-likelihood, in nats a value


def applies_to(model: Any) -> bool:
    """Whether the model's likelihood is that of its chain and its emission."""
    return isinstance(model, HMM) and type(model).engine is HMM.engine


def specialised(job: Job, options: FitOptions, model: HMM) -> Job:
    """`job` as an `HMMProblem`, with the survey of its rows."""
    one, rows, seeded = model.member(0), job.rows, options.start is not None
    regimes, restrictions = one.n_regimes, options.restrictions
    restrictions.check_effect(one)
    unlabelled = rows.batches[0].rows.labels is None
    sortable = unlabelled and not seeded and restrictions.treats_regimes_alike(one)
    if options.sort_by is not None and not sortable:
        raise InputError(
            Option("sort_by"),
            " would undo the numbering that a start, labels or fixed entries give.",
        )
    found = repeats.survey(rows, one.emission.traits.can_collapse, regimes, one.emission.order > 0)
    given = job.given._replace(resolution=found.resolution, comparable=found.comparable)
    return job._replace(given=given, repeats=found).changed(
        problem=HMMProblem,
        states=one.chain.graph().states * regimes**one.emission.memory,
        n_draws=initialise.draws_needed(regimes),
        sort_by=(options.sort_by or "either") if sortable else None,
        prunes=job.spec.penalised and not seeded,
        whole_rows=not is_traced(rows) and _has_whole_rows(rows),
    )


def _has_whole_rows(rows: FitRows) -> bool:
    """Whether each row has all its channels or none."""
    gaps = (np.isnan(y) for y in rows.flat() if y.shape[-1] > 1)
    return all((missing == missing[..., :1]).all() for missing in gaps)


def solved(
    job: Job, data: Data, options: FitOptions, with_atoms: bool | None
) -> tuple[Job, Outcome, list[Notice]]:
    """The first search, and those that atoms and the remedies call for.

    `with_atoms` settles whether repeated values get probabilities of their own.
    """
    may_wrap = not options.has_values and with_atoms is not False
    chosen = [remedies.OUTLIERS, *remedies.SPIKES * job.spec.restarts]
    chosen += [remedies.WEAK_PRIOR] * (options.prior is None)
    if is_tracing():
        return *_traced(job, data, options, chosen, may_wrap), []
    first, wrapped = schedule.solve(job), np.zeros(job.rows.n_fits, bool)
    if may_wrap:
        job, first, wrapped = atoms.with_atoms(job, first, bool(with_atoms))
    best, outcome, notices, won = job, first, list[Notice](), {}
    for remedy in chosen:
        best, outcome, won[remedy] = remedies.applied(best, outcome, remedy)
        if remedy is remedies.OUTLIERS and won[remedy].any():
            notices += outliers.notices(job.rows, _set_aside(job, best), data)
    has_prior = won.get(remedies.WEAK_PRIOR, np.zeros_like(wrapped))
    left_out = np.zeros_like(wrapped)
    if best is not job:
        left_out = outliers.by_fit(job.rows, _set_aside(job, best))
    if job.rows.pooled:
        notices += _reviewed(best, outcome, data, left_out[0], wrapped[0], has_prior[0])
    else:
        notices += diagnosis.batch_notices(wrapped, has_prior, best, outcome)
    if left_out.any():
        value = schedule.log_likelihoods(job, outcome.arrays, left_out)
        value = np.where(left_out, value, outcome.log_likelihood)
        outcome = outcome._replace(log_likelihood=value, n_rows=first.n_rows)
    return best, outcome, notices


def _set_aside(job: Job, best: Job) -> outliers.Flags:
    """The values of `job` that the remedies have left out of `best`."""
    xp, pairs = namespace(), zip(best.rows.batches, job.rows.batches, strict=True)
    return [xp.isnan(kept.rows.y) & ~xp.isnan(every.rows.y) for kept, every in pairs]


def _reviewed(
    job: Job, outcome: Outcome, data: Data, left_out: bool, wrapped: bool, has_prior: bool
) -> list[Notice]:
    """The notices of one fit, unless it is refused."""
    found, notices = jax.tree.map(lambda array: array[0], outcome), []
    common.check_outcome(found, data)
    diagnosis.check_outcome(found, job)
    if left_out:
        rest = f"the rest give {found.log_likelihood:.4f}"
        notices.append(
            Notice("criteria", f"The log-likelihood, AIC and BIC count every row; {rest}.")
        )
    if wrapped:
        notices += diagnosis.atom_notices(job.repeats, data)
    if has_prior:
        notices.append(diagnosis.prior_notice(found, job))
    return [*notices, *diagnosis.notices(found, job, data)]


def _traced(
    job: Job, data: Data, options: FitOptions, chosen: list, may_wrap: bool
) -> tuple[Job, Outcome]:
    """A fit has not converged if the host would have given it a model of another type."""
    first, best, outcome = remedies.solved_in_one_loop(job, chosen)
    value = schedule.log_likelihoods(job, outcome.arrays)
    left_out = outliers.by_fit(job.rows, _set_aside(job, best))
    # The host gives nearly collinear channels a Cholesky factor, where a covariance loses digits.
    slack = LARGEST_ROUNDING * outcome.n_values.sum(1)
    fine = left_out | (abs(value - outcome.log_likelihood) <= slack)
    if may_wrap and job.first_model.emission.traits.can_collapse.any():
        fine &= ~atoms.needs_atoms(job, first)
    if options.family is None and options.start is None and is_traced(data.parts):
        fine &= ~families.would_be_discrete(options.structure, job.repeats.n_distinct == 2)
    value = jnp.where(left_out, value, outcome.log_likelihood)
    return best, outcome._replace(
        log_likelihood=value, n_rows=first.n_rows, converged=outcome.converged & fine
    )
