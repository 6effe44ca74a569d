"""One run from one start: EM while it gains fast, and then preconditioned L-BFGS.

EM is slow near the top, and its M-step may be inexact. L-BFGS works on the likelihood itself, and
its first guess of the curvature is EM's: the information that known regimes would give. Either
kind of step costs one E-step, so runs in both phases go side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import matmul, select
from jaxhmm.core.estimation import LONGEST_LOG_STEP
from jaxhmm.fitting.hmm.search.objective import Objective, Start
from jaxhmm.fitting.hmm.search.parameterisation import Point

IDLE, STARTING, EM, QUASI_NEWTON, CONVERGED, FAILED = range(6)
MEMORY = 12
# EM's rate is the ratio of one gain to the one before.
FAST_RATE, SLOW_RATE, FEWEST_EM_STEPS, MOST_EM_STEPS = 0.2, 0.85, 6, 60
SHORT_STEP, SHORTEST_STEP = 1e-2, 1e-7


class Secants(NamedTuple):
    """L-BFGS's memory in the compact form of Byrd, Nocedal and Schnabel (1994), oldest first."""

    steps: Float[Array, "memory coordinates"]
    changes: Float[Array, "memory coordinates"]  # of minus the gradient
    inverse: Float[Array, "memory memory"]  # of the upper triangle of steps @ changes.T

    @classmethod
    def empty(cls, point: Point) -> "Secants":
        pairs = jnp.zeros((MEMORY, len(point)), point.dtype)
        return cls(pairs, pairs, jnp.zeros((MEMORY, MEMORY), point.dtype))

    def remembering(self, step: Point, change: Point) -> "Secants":
        steps, kept = jnp.vstack([self.steps[1:], step]), self.inverse[1:, 1:]
        products = matmul(steps, change)
        column = jnp.append(-matmul(kept, products[:-1]), 1) / products[-1]
        inverse = jnp.column_stack([jnp.pad(kept, ((0, 1), (0, 0))), column])
        return Secants(steps, jnp.vstack([self.changes[1:], change]), inverse)

    def direction(self, gradient: Point, precondition: Callable[[Point], Point]) -> Point:
        steps, changes, inverse = self
        first = matmul(inverse, matmul(steps, gradient))
        rough = precondition(gradient - matmul(first, changes))
        second = jnp.sum(steps * changes, 1) * first - matmul(changes, rough)
        return rough + matmul(matmul(second, inverse), steps)


class Iterate(NamedTuple):
    """The best point of a run so far."""

    point: Point
    value: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    occupancy: Float[Array, " regimes"]
    stay: Float[Array, " regimes"]


class Run(NamedTuple):
    phase: Int[Array, ""]
    fresh: Bool[Array, ""]
    single: Bool[Array, ""]
    draws: Float[Array, " draws"]
    trial: Point  # what the next E-step is taken at
    best: Iterate
    gradient: Point
    direction: Point
    size: Float[Array, ""]
    gain: Float[Array, ""]  # of the last step that was taken
    promise: Float[Array, ""]  # the gain that is left, if the objective is quadratic
    curvature: Secants
    steps: Int[Array, ""]
    history: Float[Array, " max_iter"]

    @classmethod
    def at(cls, point: Point, objective: Objective, draws: Array) -> "Run":
        """A run that is about to evaluate `point`."""
        no, lowest = jnp.zeros((), bool), jnp.full((), -jnp.inf, point.dtype)
        none, zeros = jnp.zeros(objective.regimes, point.dtype), jnp.zeros_like(point)
        return cls(
            phase=jnp.int32(first_phase(objective)),
            fresh=no,
            single=no,
            draws=draws,
            trial=point,
            best=Iterate(point, lowest, lowest, none, none),
            gradient=zeros,
            direction=zeros,
            size=jnp.ones_like(lowest),
            gain=-lowest,
            promise=-lowest,
            curvature=Secants.empty(point),
            steps=jnp.int32(0),
            history=jnp.full(objective.spec.max_iter, jnp.nan, point.dtype),
        )

    @property
    def is_going(self) -> Array:
        going = (self.phase > IDLE) & (self.phase < CONVERGED)
        return going & (self.steps < self.history.shape[-1])


def first_phase(objective: Objective) -> int:
    return EM if objective.coordinates.anchor.emission.estimator().uses_em else QUASI_NEWTON


def step(objective: Objective, run: Run) -> Run:
    """Evaluate the trial point, and choose the next."""
    setting, coordinates, tolerance = objective.setting, objective.coordinates, objective.tolerance
    starting, by_em = run.phase == STARTING, run.phase == EM
    found = objective.evaluate(run.trial, Start(starting, run.fresh, run.single, run.draws))
    gain, gradient = found.value - run.best.value, found.gradient
    taken = jnp.isfinite(found.value + gradient.sum()) & (gain > 0)

    moved, change = run.trial - run.best.point, run.gradient - gradient
    # A pair from far away, or where the objective is not concave, says nothing of the top.
    near = ~by_em | (gain < 20 * objective.slow_gain)
    concave = jnp.sum(moved * change) > 1e-3 * gain
    curvature = select(near & concave, run.curvature.remembering(moved, change), run.curvature)
    edge = 1e-9 + 8 * jnp.finfo(gain.dtype).eps * jnp.abs(run.trial)
    pinned = jnp.where(gradient < 0, run.trial - setting.lower, setting.upper - run.trial) < edge
    free = ~(pinned | coordinates.flat(coordinates.entries.held, np))
    direction = free * curvature.direction(free * gradient, lambda g: found.precondition(free * g))
    promise = jnp.abs(jnp.sum(gradient * direction)) / 2

    rate = jnp.where(jnp.isfinite(run.gain), gain / run.gain, 0)
    by_em &= (gain > objective.slow_gain) | (rate < FAST_RATE)
    by_em &= (run.steps < MOST_EM_STEPS) & ((rate < SLOW_RATE) | (run.steps < FEWEST_EM_STEPS))
    # At a kink of the density the gradient never vanishes, but short steps stop gaining.
    done = (promise < tolerance) | ((run.size < 1) & (gain < tolerance / 10))
    # Where the objective is not concave, a full step is too short.
    size = jnp.where(~concave & (run.phase == QUASI_NEWTON) & (run.steps > 0), 2 * run.size, 1)
    accepted = run._replace(
        phase=jnp.where(done, CONVERGED, jnp.where(by_em, EM, QUASI_NEWTON)).astype(jnp.int32),
        best=Iterate(run.trial, found.value, found.log_likelihood, found.occupancy, found.stay),
        gradient=gradient,
        direction=direction,
        size=jnp.maximum(size, 1).astype(gain.dtype),
        gain=gain,
        promise=promise,
        curvature=curvature,
    )
    after = select(taken, accepted, _rejected(run, tolerance))
    record = jnp.fmax(after.best.value, run.history[jnp.maximum(run.steps - 1, 0)])
    after = after._replace(steps=run.steps + 1, history=run.history.at[run.steps].set(record))

    logs = {path: item.constraint.is_logarithmic for path, item in coordinates.items.items()}
    limit = np.where(coordinates.flat(logs, np), LONGEST_LOG_STEP, np.inf).astype(gain.dtype)
    trial = after.best.point + (after.size * after.direction).clip(-limit, limit)
    trial = jnp.where(starting | (after.phase == EM), found.maximised, trial)
    after = select(starting, run._replace(phase=jnp.int32(first_phase(objective))), after)
    return select(run.is_going, after._replace(trial=trial.clip(setting.lower, setting.upper)), run)


def _rejected(run: Run, tolerance: Array) -> Run:
    """Try a shorter step. If that keeps failing, forget the curvature and start again."""
    size = jnp.where(run.phase == EM, 1, run.size / 4)
    forgets = (size < SHORT_STEP) & jnp.any(run.curvature.inverse != 0)
    phase = jnp.where(size < SHORTEST_STEP, CONVERGED, QUASI_NEWTON)
    phase = jnp.where(jnp.isfinite(run.best.value), phase, FAILED).astype(jnp.int32)
    again = run._replace(
        phase=phase,
        best=run.best._replace(value=run.best.value - tolerance),
        direction=0 * run.direction,
        size=jnp.ones_like(size),
        curvature=Secants.empty(run.trial),
    )
    return select(forgets, again, run._replace(phase=phase, size=size))
