"""One run from one start: EM while it gains fast, and then preconditioned L-BFGS.

EM is slow near the top, and its M-step may be inexact. L-BFGS works on the function itself, and
its first guess of the curvature is the problem's own, such as the information that known regimes
would give. Either kind of step costs one evaluation, so runs in both phases go side by side.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import matmul, select
from jaxhmm.core.coordinates import Point
from jaxhmm.fitting.problem import Evaluation, Iterate, Problem, Start

# A run has STALLED if no step gains, though its gradient does not vanish.
IDLE, STARTING, EM, QUASI_NEWTON, CONVERGED, STALLED, FAILED = range(7)
MEMORY = 12
# EM's rate is the ratio of one gain to the one before.
FAST_RATE, SLOW_RATE, FEWEST_EM_STEPS, MOST_EM_STEPS = 0.2, 0.85, 6, 60
SHORT_STEP, SHORTEST_STEP = 1e-2, 1e-7

Preconditioner = Callable[[Point], Point]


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

    def direction(self, gradient: Point, precondition: Preconditioner) -> Point:
        steps, changes, inverse = self
        first = matmul(inverse, matmul(steps, gradient))
        rough = precondition(gradient - matmul(first, changes))
        second = jnp.sum(steps * changes, 1) * first - matmul(changes, rough)
        return rough + matmul(matmul(second, inverse), steps)

    def scale(self, precondition: Preconditioner) -> Array:
        """The factor that gives `precondition` the curvature along the last step; 1 before any."""
        step, change = self.steps[-1], self.changes[-1]
        curvature = jnp.sum(change * precondition(change))
        return jnp.where(curvature > 0, jnp.sum(step * change) / curvature, 1)


class Run(NamedTuple):
    phase: Int[Array, ""]
    fresh: Bool[Array, ""]
    baseline: Bool[Array, ""]
    draws: Float[Array, " draws"]
    trial: Point  # what is evaluated next
    best: Iterate
    gradient: Point
    direction: Point
    size: Float[Array, ""]
    gain: Float[Array, ""]  # of the last step that was taken
    promise: Float[Array, ""]  # the gain that is left, if the function is quadratic
    curvature: Secants
    steps: Int[Array, ""]
    history: Float[Array, " max_iter"]

    @classmethod
    def at(cls, problem: Problem, point: Point, max_iter: int, draws: Array) -> "Run":
        """A run that is about to evaluate `point`. The `draws` are for a `Start`."""
        no, lowest = jnp.zeros((), bool), jnp.full((), -jnp.inf, point.dtype)
        return cls(
            phase=_first_phase(problem),
            fresh=no,
            baseline=no,
            draws=draws,
            trial=point,
            best=Iterate(point, lowest, problem.blank_details()),
            gradient=jnp.zeros_like(point),
            direction=jnp.zeros_like(point),
            size=jnp.ones_like(lowest),
            gain=-lowest,
            promise=-lowest,
            curvature=Secants.empty(point),
            steps=jnp.int32(0),
            history=jnp.full(max_iter, jnp.nan, point.dtype),
        )

    @property
    def is_going(self) -> Array:
        going = (self.phase > IDLE) & (self.phase < CONVERGED)
        return going & (self.steps < self.history.shape[-1])


def _first_phase(problem: Problem) -> Array:
    return jnp.int32(EM if problem.uses_em else QUASI_NEWTON)


def step(problem: Problem, run: Run) -> Run:
    """Evaluate the trial point, and choose the next."""
    starting = run.phase == STARTING
    found = problem.evaluate(run.trial, Start(starting, run.fresh, run.baseline, run.draws))
    taken = jnp.isfinite(found.value + found.gradient.sum()) & (found.value > run.best.value)
    taken, going = xla.settled((taken, run.is_going))
    after = select(taken, _accepted(problem, run, found), _rejected(problem, run))
    record = jnp.fmax(after.best.value, run.history[jnp.maximum(run.steps - 1, 0)])
    after = after._replace(steps=run.steps + 1, history=run.history.at[run.steps].set(record))

    limit = problem.longest_step
    trial = after.best.point + (after.size * after.direction).clip(-limit, limit)
    if found.propose is not None:
        trial = jnp.where(starting | (after.phase == EM), found.propose(), trial)
    after = select(starting, run._replace(phase=_first_phase(problem)), after)
    return select(going, after._replace(trial=trial.clip(problem.lower, problem.upper)), run)


def _accepted(problem: Problem, run: Run, found: Evaluation) -> Run:
    gain, gradient, by_em = found.value - run.best.value, found.gradient, run.phase == EM
    moved, change = run.trial - run.best.point, run.gradient - gradient
    # A pair from far away, or where the function is not concave, says nothing of the top.
    near = ~by_em | (gain < 20 * problem.slow_gain)
    concave = jnp.sum(moved * change) > 1e-3 * gain
    curvature = select(near & concave, run.curvature.remembering(moved, change), run.curvature)
    direction, promise = _direction(problem, run.trial, found, curvature)
    tolerance = problem.tolerance(found.value)

    rate = jnp.where(jnp.isfinite(run.gain), gain / run.gain, 0)
    by_em &= (gain > problem.slow_gain) | (rate < FAST_RATE)
    by_em &= (run.steps < MOST_EM_STEPS) & ((rate < SLOW_RATE) | (run.steps < FEWEST_EM_STEPS))
    at_kink = (run.size < 1) & (gain < tolerance / 10) & _is_slight(problem, promise, tolerance)
    phase = jnp.where(by_em, EM, QUASI_NEWTON)
    # Where the function is not concave, a full step is too short.
    size = jnp.where(~concave & (run.phase == QUASI_NEWTON) & (run.steps > 0), 2 * run.size, 1)
    return run._replace(
        phase=jnp.where((promise <= tolerance) | at_kink, CONVERGED, phase).astype(jnp.int32),
        best=Iterate(run.trial, found.value, found.details),
        gradient=gradient,
        direction=direction,
        size=jnp.maximum(size, 1).astype(gain.dtype),
        gain=gain,
        promise=promise,
        curvature=curvature,
    )


def _is_slight(problem: Problem, promise: Array, tolerance: Array) -> Array:
    """Whether a kink or rounding could account for a gain that no step delivers."""
    return promise < problem.kink_gain + 10 * tolerance


def _direction(
    problem: Problem, point: Point, found: Evaluation, curvature: Secants
) -> tuple[Point, Array]:
    """The step of the coordinates that are neither held nor pressed to a bound, and its promise."""
    edge = 1e-9 + 8 * jnp.finfo(point.dtype).eps * jnp.abs(point)
    pinned = jnp.where(found.gradient < 0, point - problem.lower, problem.upper - point) < edge
    free = ~(pinned | problem.held)
    gradient = free * found.gradient

    def precondition(vector: Point) -> Point:
        if found.precondition is not None:
            return found.precondition(free * vector)
        # Nothing is known of the curvature, so the first step has a length of 1.
        steepest = jnp.abs(gradient).max()
        return free * vector / jnp.where(steepest > 0, steepest, 1)

    scale = 1 if problem.has_curvature else curvature.scale(precondition)
    direction = free * curvature.direction(gradient, lambda vector: scale * precondition(vector))
    slope = jnp.abs(jnp.sum(gradient * direction))
    if found.precondition is not None and not problem.has_curvature:
        # One steep direction can shrink the scale until it hides the gradient in all others.
        slope = jnp.maximum(slope, jnp.sum(gradient * precondition(gradient)))
    return direction, slope / 2


def _rejected(problem: Problem, run: Run) -> Run:
    """Try a shorter step. If that keeps failing, forget the curvature and start again."""
    size, tolerance = jnp.where(run.phase == EM, 1, run.size / 4), problem.tolerance(run.best.value)
    forgets = (size < SHORT_STEP) & jnp.any(run.curvature.inverse != 0)
    ended = jnp.where(_is_slight(problem, run.promise, tolerance), CONVERGED, STALLED)
    phase = jnp.where(size < SHORTEST_STEP, ended, QUASI_NEWTON)
    phase = jnp.where(jnp.isfinite(run.best.value), phase, FAILED).astype(jnp.int32)
    rounding = 2 * jnp.finfo(size.dtype).eps * jnp.abs(run.best.value)
    again = run._replace(
        phase=phase,
        best=run.best._replace(value=run.best.value - jnp.maximum(tolerance, rounding)),
        direction=0 * run.direction,
        size=jnp.ones_like(size),
        curvature=Secants.empty(run.trial),
    )
    return select(forgets, again, run._replace(phase=phase, size=size))
