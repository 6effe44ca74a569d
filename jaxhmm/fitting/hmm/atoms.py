"""The two readings of a much repeated value.

It may be a regime of its own, such as a meter that is off, or it may occur in every regime, such
as a stale price. The second needs another type of emission, with a probability for the value.
The value may be a fixed one or, in a model with lags, the last row's.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxhmm.backend.numerics import if_any, is_tracing, namespace, where_flagged
from jaxhmm.core.compiled import Plan
from jaxhmm.emissions.inflated import inflated
from jaxhmm.fitting.hmm.remedies import CHANCE, outranks
from jaxhmm.fitting.hmm.repeats import LAST_VALUE
from jaxhmm.fitting.rows import FitRows
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Job, Outcome

WORTH_A_FIT = 0.01  # the share of rows on atoms that could spoil a plain fit without a sign


def with_atoms(job: Job, plain: Outcome, forced: bool) -> tuple[Job, Outcome, np.ndarray]:
    """On the host: the job and the outcome in the better reading, and the fits that have atoms."""
    if not (tried := _in_doubt(job, plain, forced)).any():
        return job, plain, tried
    wrapped = Inflated(job, tried)
    rival = schedule.solve(wrapped.job, tried)
    if not (wins := tried if forced else wrapped.wins(plain, rival)).any():
        return job, plain, wins
    embedded = plain._replace(arrays=wrapped.arrays(plain.arrays, np.zeros_like(tried)))
    job = wrapped.job._replace(arrays=wrapped.arrays(job.arrays, wins))
    return job, where_flagged(wins, rival, embedded), wins


def needs_atoms(job: Job, plain: Outcome) -> Any:
    """Under a trace, where a model keeps its type: the fits that `with_atoms` would change."""
    tried = _in_doubt(job, plain, False)

    def compared() -> Any:
        wrapped = Inflated(job, tried)
        return wrapped.wins(plain, schedule.solve(wrapped.job, tried))

    return if_any(tried, compared, lambda: tried)


def _in_doubt(job: Job, plain: Outcome, forced: bool) -> Any:
    shares, findings = job.repeats.shares, plain.findings
    suspect = findings.unsound_as_high | findings.constant.any((1, 2)) | ~plain.converged | forced
    return shares.any((1, 2)) & (suspect | (shares.sum(2).max(1) >= WORTH_A_FIT))


class Inflated:
    """A job whose emission is wrapped once for each atom that the `tried` fits may have."""

    def __init__(self, job: Job, tried: Any) -> None:
        self.inner, self.tried = job.spec.plan, tried
        self.shares = job.repeats.shares * tried[:, None, None]
        self.atoms = job.repeats.atoms * (self.shares > 0)
        self.places: Any = range(LAST_VALUE + (self.inner.sizes.order > 0))
        if not is_tracing():
            self.places = np.flatnonzero(self.shares.any((0, 1))).tolist()
        model = self._wrapped(job.arrays, tried)
        self.plan = Plan(jax.tree.map(lambda array: array[0], model))
        self.job = job.changed(
            plan=self.plan,
            restrictions=job.spec.restrictions.nested(len(self.places)),
            whole_rows=False,
            has_atoms=True,
        )._replace(arrays=self.plan.arrays_of(model))

    def _wrapped(self, arrays: list, fits: Any) -> Any:
        model, zero = self.inner.model(arrays), self.shares * fits[:, None, None]
        for place in reversed(self.places):
            # One probability for all regimes, or they would learn the calendar that was filled.
            regimes = 1 if place == LAST_VALUE else self.inner.sizes.regimes
            each, at = (
                namespace().repeat(zero[:, None, :, place], regimes, 1),
                self.atoms[..., place],
            )
            if place == LAST_VALUE:
                emission = inflated(model.emission, each, None, repeats=True)
            else:
                each = each[..., 0] if each.shape[2] == 1 else each
                at = at if is_tracing() or at.any() else None
                emission = inflated(model.emission, each, at, repeats=False)
            model = model.replace(emission=emission)
        return model

    def arrays(self, arrays: list, fits: Any) -> list:
        """Plain models, wrapped. In the marked `fits`, each atom has its share of the rows."""
        return self.plan.arrays_of(self._wrapped(arrays, fits))

    def wins(self, plain: Outcome, rival: Outcome) -> Any:
        """Whether this reading is better by BIC, and also says something new."""
        xp, findings = namespace(), plain.findings
        # An atom's probability is a density times the narrowest width that a regime can have.
        on_atoms = plain.n_values * self.shares.sum(2)
        width = xp.maximum(math.tau * findings.floor, self.job.given.resolution**2)
        as_mass = plain.log_likelihood + xp.sum(on_atoms * xp.log(width), 1) / 2
        spared = 2 * findings.constant.sum((1, 2))  # a constant regime has nothing to estimate
        price = xp.log(xp.maximum(plain.n_rows, 2)) / 2
        gain = rival.log_likelihood - as_mass - price * (rival.n_params - plain.n_params + spared)
        memory = findings.memory
        if LAST_VALUE in self.places:
            # A regime of unchanged rows gets no credit for knowing when they come.
            unchanged = (self.shares[..., LAST_VALUE] > 0) & findings.constant.any(1)
            pattern = _pattern_of_repeats(self.job.rows, unchanged)
            gain, memory = gain + pattern, xp.maximum(memory - pattern, 0)
        # Regimes that only bend a density to the data's shape explain nothing about time.
        is_new = ~findings.in_runs | (rival.findings.memory >= memory + CHANCE)
        regular = self.tried & (gain > 0) & ~findings.constant.any((1, 2))
        if is_tracing() or regular.any():
            # No regime sits on an atom, so ask only whether the atoms distort the estimates.
            kept = schedule.log_likelihoods(
                self.job, self.arrays(plain.arrays, self.tried), regular
            )
            is_new = xp.where(
                regular, ~(rival.log_likelihood - kept < price * rival.n_params), is_new
            )
        return self.tried & outranks(rival, plain, ((gain > 0) & is_new) | findings.unbounded)


def _pattern_of_repeats(rows: FitRows, channels: Any) -> Any:
    """The log-likelihood that a Markov chain of rows with a repeat gains on independent repeats.

    `channels` marks the ones of each fit that count.
    """
    xp, found = namespace(), []

    def log_likelihood(flags: Any, counted: Any) -> Any:
        counts = xp.stack([xp.sum(flags & counted, 1), xp.sum(~flags & counted, 1)])
        return xp.sum(counts * xp.log(xp.maximum(counts, 1) / xp.maximum(counts.sum(0), 1)), 0)

    for y, marked in zip(rows.flat(xp=xp), rows.by_part(channels), strict=True):
        seen = ~xp.isnan(y[:, 1:] + y[:, :-1]) & marked[:, None]
        repeats = seen & (y[:, 1:] == y[:, :-1])
        before, now, counted = repeats.any(2)[:, :-1], repeats.any(2)[:, 1:], seen.any(2)[:, 1:]
        chained = log_likelihood(now, counted & before) + log_likelihood(now, counted & ~before)
        found.append(chained - log_likelihood(repeats, seen).sum(1))
    return rows.by_fit(found)
