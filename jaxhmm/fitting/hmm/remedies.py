"""Searches that follow the first, for fits that outliers or a spike have spoilt, or that run off.

A remedy changes only numbers: which values count, which maxima do, the prior's strength, and the
start. So under a caller's trace one compiled search serves them all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.numerics import if_any, is_tracing, namespace, where_flagged
from jaxhmm.fitting.hmm import outliers
from jaxhmm.fitting.problem import SOUND, THIN, UNDEFINED
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Job, Outcome

WEAK_TRANSITIONS = 0.1  # imaginary ones out of each regime, beside a weak prior on the emission
CHANCE = 3.0  # the log-likelihood that chance alone can gain by giving rows a memory


def outranks(rival: Outcome, own: Outcome, gains: Any) -> Any:
    """The rule for every rival: its grade is no worse, and it `gains` or `own` is not sound."""
    return (rival.grade <= own.grade) & (gains | (own.grade > SOUND))


class Remedy(NamedTuple):
    propose: Callable[[Job, Outcome], tuple[Job, Any]]  # the rival job, and which fits try it
    gains: Callable[[Job, Outcome, Outcome, Any], Any]  # given those, and the two outcomes


def _without_outliers(job: Job, own: Outcome) -> tuple[Job, Any]:
    emission = job.first_model.emission
    light = (traits := emission.traits).light_tails
    suspect = own.findings.unsound_as_high[:, None] & (traits.can_collapse | light)
    weight = namespace().where(suspect, outliers.GROSS, outliers.OVERWHELMING)
    flags = outliers.find(
        job.rows, emission.order, suspect | light, weight, suspect * outliers.SHARE
    )
    tried = outliers.by_fit(job.rows, flags)
    if is_tracing() or tried.any():  # nearly all data are spared the copy
        job = job._replace(rows=job.rows.without(flags))
    return job, tried


def _undistorted(job: Job, rival: Outcome, own: Outcome, tried: Any) -> Any:
    # On the other rows, since an outlier would decide any comparison that it took part in.
    distortion = rival.log_likelihood - schedule.log_likelihoods(job, own.arrays, tried)
    return ~(distortion < rival.n_params)


def _forbidding_spikes(job: Job, own: Outcome) -> tuple[Job, Any]:
    tried = own.findings.spikes.any((1, 2)) & (own.grade == SOUND)
    return job._replace(given=job.given._replace(allows_spikes=tried & False)), tried


def _without_spikes(job: Job, own: Outcome) -> tuple[Job, Any]:
    """For a spike of so many rows that every start ends on it."""
    (job, tried), xp = _forbidding_spikes(job, own), namespace()
    if is_tracing() or tried.any():
        each = job.rows.by_part([own.findings.peaks, own.findings.spikes])
        flags = [
            xp.any(abs(y[:, :, None] - peaks[:, None]) < widths[:, None], 2)
            for y, (peaks, widths) in zip(job.rows.flat(xp=xp), each, strict=True)
        ]
        job = job._replace(rows=job.rows.without(job.rows.unflattened(flags)))
    return job, tried


def _says_more_of_time(job: Job, rival: Outcome, own: Outcome, tried: Any) -> Any:
    # Not by likelihood, which a spike wins as surely as a point mass does.
    return rival.findings.memory >= own.findings.memory + CHANCE


def _runs_off(own: Outcome) -> Any:
    return own.findings.strength.any(1) | own.findings.chain_runs_off


def _with_weak_prior(job: Job, own: Outcome) -> tuple[Job, Any]:
    xp, findings, dtype = namespace(), own.findings, job.given.strength.dtype
    thin = (own.grade == THIN) | findings.episode
    tried = (_runs_off(own) | thin) & (own.grade < UNDEFINED)
    if not (is_tracing() or tried.any()):
        return job, tried
    given = job.given._replace(
        strength=xp.fmax(findings.strength, xp.where(thin, findings.weak_strength, 0)[:, None]),
        chain_strength=xp.where(findings.chain_runs_off, 1, WEAK_TRANSITIONS).astype(dtype),
        allows_thin=thin,
    )
    job = job.changed(penalised=True)._replace(given=given)
    if not job.spec.keeps_numbering:
        job = job._replace(arrays=own.arrays, seeded=xp.ones_like(tried))
    return job, tried


def _needs_prior(job: Job, rival: Outcome, own: Outcome, tried: Any) -> Any:
    # A short episode must still be the best use of a regime once it cannot be fitted exactly.
    return _runs_off(own) | (rival.findings.has_thin & (rival.log_likelihood > own.log_likelihood))


OUTLIERS = Remedy(_without_outliers, _undistorted)
SPIKES = Remedy(_forbidding_spikes, _says_more_of_time), Remedy(_without_spikes, _says_more_of_time)
WEAK_PRIOR = Remedy(_with_weak_prior, _needs_prior)


def _adopted(job: Job, rival: Job, wins: Any) -> Job:
    """The rival's rows and prior, for the fits that it `wins`. The start stays the same."""
    given = where_flagged(wins, rival.given, job.given)
    return job._replace(spec=rival.spec, rows=rival.rows.where(wins, job.rows), given=given)


def applied(job: Job, own: Outcome, remedy: Remedy) -> tuple[Job, Outcome, Any]:
    """On the host: the better job and outcome, and the fits that the remedy won."""
    rival, wins = remedy.propose(job, own)
    if wins.any():
        found = schedule.solve(rival, wins)
        wins = wins & outranks(found, own, remedy.gains(rival, found, own, wins))
    if wins.any():
        job, own = _adopted(job, rival, wins), where_flagged(wins, found, own)
    return job, own, wins


def solved_in_one_loop(job: Job, remedies: Sequence[Remedy]) -> tuple[Outcome, Job, Outcome]:
    """Under a trace: the first outcome, and then the best job and outcome."""
    job = job.changed(penalised=job.spec.penalised or WEAK_PRIOR in remedies)
    everyone = np.ones(job.rows.n_fits, bool)
    first = Remedy(lambda job, _: (job, jnp.asarray(everyone)), lambda *given: given[-1])
    remedies = [first, *remedies]

    def numbers_of(job: Job) -> tuple:
        return [batch.rows.y for batch in job.rows.batches], job.arrays, job.seeded, job.given

    def job_of(numbers: tuple) -> Job:
        y, arrays, seeded, given = numbers
        return job._replace(rows=job.rows.with_y(y), arrays=arrays, seeded=seeded, given=given)

    def propose(remedy: Remedy, job: Job, own: Outcome) -> tuple[tuple, Any]:
        rival, tried = remedy.propose(job, own)
        return numbers_of(rival), tried

    def attempt(carry: tuple, place: Any) -> tuple[tuple, Outcome]:
        best, own = job_of(carry[0]), carry[1]
        proposals = [functools.partial(propose, remedy, best, own) for remedy in remedies]
        numbers, tried = jax.lax.switch(place, proposals)
        rival = job_of(numbers)

        def compared() -> tuple[Outcome, Any]:
            found = schedule.solve(rival, tried)
            gains = [functools.partial(r.gains, rival, found, own, tried) for r in remedies]
            return found, tried & outranks(found, own, jax.lax.switch(place, gains))

        found, wins = if_any(tried, compared, lambda: (own, tried))
        own = where_flagged(wins, found, own)
        return (numbers_of(_adopted(best, rival, wins)), own), own

    # With the loop's own types, so that the search is traced only once.
    numbers = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), numbers_of(job))
    shapes = jax.eval_shape(lambda numbers: schedule.solve(job_of(numbers), everyone), numbers)
    none = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    none = none._replace(grade=none.grade + UNDEFINED)
    (numbers, own), each = jax.lax.scan(attempt, (numbers, none), jnp.arange(len(remedies)))
    return jax.tree.map(lambda array: array[0], each), job_of(numbers), own
