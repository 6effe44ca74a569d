"""The covariance of the estimates, from the Hessian of the log-likelihood.

The Hessian is a central difference of the exact gradient. The search's own program gives that
gradient, so standard errors compile next to nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import map_in_batches, matmul
from jaxhmm.core.paths import trainable
from jaxhmm.fitting.hmm.search import em, programs, waves
from jaxhmm.fitting.hmm.search.multistart import Budget
from jaxhmm.fitting.hmm.search.objective import Objective, Observations, Setting, Specification
from jaxhmm.fitting.hmm.search.parameterisation import Parameterisation
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.inputs.messages import InputError

MOST_PARAMETERS = 2000
VALUES_AT_ONCE = 2**22
STEP = 1e-5  # in standard units
FLAT = 5e-10  # an eigenvalue of the information's correlation matrix


class Uncertainty(NamedTuple):
    """Of the trainable entries of a model, flattened."""

    covariance: np.ndarray  # NaN for entries that the data do not determine
    at_bound: np.ndarray


class _Probe:
    """The objective and its gradient near the model that a job of one fit starts from."""

    def __init__(self, job: Job) -> None:
        (self.spec, self.settings, stage), self.draws = waves.begun(job), waves.draws_of(job)
        self.observations, self.blank = stage.observations, jax.device_get(stage.search)
        self.origin = np.asarray(self.settings.origin)[0]

    def at(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lanes, zero = self.spec.lanes[-1], np.zeros(1, np.int32)
        budget = Budget(zero, zero, zero, zero, zero > 0)
        points = np.resize(
            self.origin + shifts, (-(-len(shifts) // lanes), 1, lanes, len(self.origin))
        )
        found = []
        for trial in points.astype(self.origin.dtype):
            runs = self.blank.runs._replace(trial=trial, phase=self.blank.runs.phase * 0 + em.EM)
            search = self.blank._replace(runs=runs, pending=self.blank.pending & False)
            stage, limits = programs.Stage(self.observations, search), (np.int32(1), np.int32(1))
            runs = programs.advance(
                self.spec, 1, self.draws, limits, self.settings, stage, budget
            ).runs
            found.append((runs.best.value, runs.gradient))
        values, gradients = (
            np.concatenate(a, 1)[0, : len(shifts)] for a in zip(*found, strict=True)
        )
        return values, np.where(np.isfinite(values)[:, None], gradients, np.nan)

    def differences(self, moving: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The information matrix, and the mean of the objective a step to either side."""
        shifts = np.zeros((len(steps), len(moving)))
        shifts[:, moving] = np.diag(steps)
        values, gradients = self.at(np.concatenate([shifts, -shifts]))
        ahead, behind = np.split(gradients[:, moving], 2)
        return (behind - ahead) / (2 * steps[:, None]), values.reshape(2, -1).mean(0)

    def information(self, moving: np.ndarray, smooth: bool) -> np.ndarray:
        steps = STEP * np.maximum(1, np.abs(self.origin[moving]))
        if smooth and self.origin.dtype == np.float64:
            return self.differences(moving, steps)[0]
        # Nothing is known of the units, so find the steps that cost half a nat.
        top, steps = self.at(np.zeros((1, len(moving))))[0], 100 * steps
        for _ in range(8):
            fall = np.nan_to_num(top - self.differences(moving, steps)[1], posinf=1e6)
            steps = steps * np.sqrt(0.5 / fall.clip(5e-4, 1e6))
            if np.all((fall > 0.25) & (fall < 1)):
                break
        near, far = (self.differences(moving, size * steps)[0] for size in (0.1, 2))
        # At a kink, such as a median has, only a wide step sees the curvature.
        kinked = np.abs(np.log(np.abs(near.diagonal() / far.diagonal()) + 1e-300)) > 0.4
        return np.where((kinked & (not smooth))[:, None], far, near)


@traces.kept(1, lambda *_: xla.QUICKEST)
def _jacobian(spec: Specification, settings: Setting) -> Array:
    """Of the entries in the data's units, in the fit's coordinates."""
    setting = jax.tree.map(lambda array: array[0], settings)
    anchor = spec.plan.model(setting.anchor)
    coordinates = Parameterisation(anchor, spec.restrictions.entries(anchor), setting.scaling)

    def entries(point: Array) -> Array:
        fitted = setting.scaling.inverse().model(coordinates.build(point))
        return coordinates.flat({path: item.value for path, item in trainable(fitted).items()})

    return jax.jacfwd(entries)(setting.origin)


@traces.kept(1, lambda *_: xla.QUICK)
def _scores(spec: Specification, settings: Setting, observations: Observations) -> Array:
    """The sum over rows of each row's score times itself."""

    def one(setting: Setting, observations: Observations) -> Array:
        objective = Objective(spec, setting, observations)

        def terms(point: Array) -> Array:
            engine = objective.coordinates.build(point).engine(spec.mixing)

            def of_series(rows: Any, length: Array) -> Array:
                found = engine.filter(engine.init(), rows, length)[1].log_predictive
                return jnp.where(jnp.arange(len(found)) < length, found, 0)

            return jnp.hstack(
                [jax.vmap(of_series)(*batch).ravel() for batch in observations.batches]
            )

        most = VALUES_AT_ONCE // (observations.window.y.size * spec.states)
        derivative = functools.partial(jax.jvp, terms, (setting.origin,))
        scores = map_in_batches(lambda v: derivative((v,))[1], jnp.eye(len(setting.origin)), most)
        return matmul(scores, scores.T)

    return programs.each_fit(spec, one, (settings, observations))[0]


def uncertainty(job: Job, moving: np.ndarray, smooth: bool, robust: bool) -> Uncertainty:
    """By the delta method, for the model that `job` starts from and its `moving` coordinates."""
    if len(moving) > MOST_PARAMETERS:
        raise InputError(
            f"Standard errors need a Hessian of {len(moving):,} parameters, "
            f"above the limit of {MOST_PARAMETERS:,}."
        )
    probe = _Probe(job)
    lower, upper = (np.asarray(bound)[0] for bound in (probe.settings.lower, probe.settings.upper))
    at_bound = moving & ((probe.origin < lower + 1e-3) | (probe.origin > upper - 1e-3))
    if not (moving := moving & ~at_bound).any():
        return Uncertainty(np.zeros((len(moving),) * 2), at_bound)
    information = probe.information(moving, smooth).astype(float)
    information = np.nan_to_num(information + information.T) / 2
    scale = np.sqrt(np.abs(information.diagonal())) + 1e-150
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    sound = values > max(FLAT, 100 * np.finfo(probe.origin.dtype).eps * len(values))
    bread = (vectors[:, sound] / values[sound]) @ vectors[:, sound].T / np.outer(scale, scale)
    if robust:
        scores = np.asarray(_scores(probe.spec, probe.settings, probe.observations), float)
        bread = bread @ scores[moving][:, moving] @ bread
    jacobian = np.asarray(_jacobian(probe.spec, probe.settings), float)[:, moving]
    reach = jacobian / scale
    flat = np.linalg.norm(reach @ vectors[:, ~sound], axis=1) > 1e-3 * np.linalg.norm(reach, axis=1)
    return Uncertainty(
        np.where(flat | flat[:, None], np.nan, jacobian @ bread @ jacobian.T), at_bound
    )
