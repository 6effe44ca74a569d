"""Repeated values, which a density cannot be compared with until it is known what they are.

Rounded data have a resolution, which bounds the noise. A value that is far more common than its
neighbours is an atom. It may be a regime of its own, such as a meter that is off, or it may occur
in every regime, such as a stale price. Both readings are fitted, and the data choose.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.backend.numerics import where_flagged
from jaxhmm.core.compiled import Plan
from jaxhmm.core.parameters import assemble
from jaxhmm.emissions.inflated import ZeroInflated
from jaxhmm.fitting.hmm.collapse import QUIETEST
from jaxhmm.fitting.hmm.search import waves
from jaxhmm.fitting.hmm.search.degeneracy import FEWEST_REPEATS, SOUND
from jaxhmm.fitting.hmm.search.programs import Outcome
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.fitting.hmm.training import FitRows
from jaxhmm.inputs.units import SURVEYED_ROWS

MOST_ATOMS = 3  # of a channel
COMMONER = 2.5  # times as many rows as a neighbouring value has
WORTH_A_FIT = 0.01  # the share of rows on atoms that could spoil a plain fit without a sign
# The log-likelihood that chance alone can gain by giving rows a memory.
CHANCE = 3.0


class Repeats(NamedTuple):
    """Of each fit and channel."""

    resolution: np.ndarray  # 0 if it is not rounded
    levels: np.ndarray  # whether it has no more values than there are regimes
    atoms: np.ndarray  # (fits, channels, MOST_ATOMS), commonest first; then NaN
    shares: np.ndarray  # of the values, on each atom

    @property
    def comparable(self) -> np.ndarray:
        return (self.resolution > 0) | self.levels | self.shares.any(-1)


def survey(rows: FitRows, channels: np.ndarray, regimes: int, concrete: bool) -> Repeats:
    """What is repeated in the marked `channels`."""
    shape = rows.n_fits, len(channels)
    blank = np.zeros((*shape, MOST_ATOMS))
    found = Repeats(np.zeros(shape), np.zeros(shape, bool), blank + np.nan, blank)
    for fits, y in rows.flat() if concrete and channels.any() else ():
        if y.shape[1] > SURVEYED_ROWS:  # not by a stride, which could match a period
            y = y[:, np.random.default_rng(0).choice(y.shape[1], SURVEYED_ROWS, replace=False)]
        ordered = np.sort(y.swapaxes(1, 2)[:, channels])  # NaN comes last
        with np.errstate(invalid="ignore"):
            gaps = np.diff(ordered)
        few = (np.sum(gaps > 0, 2) < regimes).all(1)
        for fit, own in np.argwhere(np.sum(gaps == 0, 2) >= FEWEST_REPEATS - 1):
            at, values = (fits[fit], np.flatnonzero(channels)[own]), ordered[fit, own]
            if few[fit]:
                found.levels[at] = True
                continue
            values = values[np.isfinite(values)].astype(float)
            found.resolution[at] = _resolution(values)
            atoms, shares = _atoms(values, found.resolution[at])
            found.atoms[at][: len(atoms)], found.shares[at][: len(atoms)] = atoms, shares
    return found


def _resolution(values: np.ndarray) -> float:
    """The usual gap between the values, if most are repeated."""
    distinct = np.unique(values)
    if len(distinct) < 2:
        return 0
    # In cells, since differences of rounded numbers are equal only up to a float's rounding.
    low, high = np.quantile(distinct, [0.25, 0.75])
    cells, first, counts = np.unique(
        np.round(values / (QUIETEST * (high - low))), return_index=True, return_counts=True
    )
    if np.mean(counts > 1) < 0.5 or len(cells) < 2:
        return 0
    gap = np.quantile(np.diff(values[first]), 0.5, method="lower")
    return float(gap) if gap > 3 * QUIETEST * (high - low) else 0


def _atoms(values: np.ndarray, resolution: float) -> tuple[np.ndarray, np.ndarray]:
    distinct, counts = np.unique(values, return_counts=True)
    if resolution:
        edges = np.searchsorted(values, distinct + resolution * np.arange(-1.5, 2)[:, None])
        usual = np.diff(edges, axis=0)[::2].max(0)
    else:
        nearby = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 4), 9)
        usual = np.median(nearby, 1)
    excess = counts - COMMONER * usual - 2 * np.sqrt(usual)
    chosen = np.flatnonzero((excess > 0) & (counts >= FEWEST_REPEATS))
    chosen = chosen[np.argsort(-counts[chosen])][: min(MOST_ATOMS, len(distinct) - 2)]
    return distinct[chosen] + 0.0, counts[chosen] / len(values)


def with_atoms(
    job: Job, plain: Outcome, repeats: Repeats, forced: bool
) -> tuple[Job, Outcome, np.ndarray]:
    """The job and the outcome in the better reading of the atoms, and the fits that have some."""
    doubtful = plain.trapped | plain.constant.any((1, 2)) | ~plain.converged | forced
    tried = repeats.shares.any((1, 2)) & (doubtful | (repeats.shares.sum(2).max(1) >= WORTH_A_FIT))
    if not tried.any():
        return job, plain, tried
    shares = repeats.shares * tried[:, None, None]
    inflated = _inflated(job, job.arrays, repeats.atoms, shares)
    absent = np.zeros_like(shares)
    embedded = plain._replace(
        arrays=_inflated(job, plain.arrays, repeats.atoms, shares, absent).arrays
    )
    rival = waves.solve(inflated, tried, embedded)

    # An atom's probability is a density times the narrowest width that a regime can have.
    on_atoms = plain.n_values * shares.sum(2)
    as_mass = plain.log_likelihood + np.sum(on_atoms * np.log(math.tau * plain.floor), 1) / 2
    spared = 2 * plain.constant.sum((1, 2))  # a constant regime has nothing to estimate
    log_rows = np.log(np.maximum(plain.n_rows, 2))
    price = (rival.n_params - plain.n_params + spared) * log_rows / 2
    wins = tried & (rival.log_likelihood - as_mass > price)
    if wins.any() and not forced:
        old, new = waves.examine(job, plain, wins), waves.examine(inflated, rival, wins)
        # Regimes that only bend a density to the data's shape explain nothing about time.
        memory, more = (found.log_likelihood - found.independent for found in (old, new))
        same = plain.in_runs & (more < memory + CHANCE)
        if (regular := wins & ~plain.constant.any((1, 2))).any():
            # No regime sits on an atom, so ask only whether the atoms distort the estimates.
            kept = plain._replace(arrays=_inflated(job, plain.arrays, repeats.atoms, shares).arrays)
            distortion = (
                rival.log_likelihood - waves.examine(inflated, kept, regular).log_likelihood
            )
            same = np.where(regular, distortion < rival.n_params * log_rows / 2, same)
        wins &= ~same
    wins = (wins | (tried & (forced | (plain.grade > SOUND)))) & (
        forced | (rival.grade <= plain.grade)
    )
    if not wins.any():
        return job, plain, wins
    job = _inflated(job, job.arrays, repeats.atoms, shares, shares * wins[:, None, None])
    return job, where_flagged(wins, rival, embedded), wins


def _inflated(job: Job, arrays: list, atoms: Any, shares: Any, zero: Any = None) -> Job:
    """`job` with the models `arrays`, wrapped once for each atom that has `shares`."""
    plan, zero = job.spec.plan, shares if zero is None else zero
    model = plan.model(arrays)
    for depth in np.flatnonzero(shares.any((0, 1)))[::-1]:
        each = np.repeat(zero[:, None, :, depth], plan.sizes.regimes, 1)
        at = np.nan_to_num(atoms[..., depth]) * (shares[..., depth] > 0)
        fields = {
            "zero": each[..., 0] if each.shape[2] == 1 else each,
            "at": at if at.any() else None,
        }
        model = model.replace(
            emission=assemble(ZeroInflated, fields | {"emission": model.emission})
        )
    wrapped = Plan(jax.tree.map(lambda array: array[0], model))
    restrictions = job.spec.restrictions.nested(int(shares.any((0, 1)).sum()))
    changed = job.changed(plan=wrapped, restrictions=restrictions, whole_rows=False, has_atoms=True)
    return changed._replace(arrays=wrapped.arrays_of(model))
