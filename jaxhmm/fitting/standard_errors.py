"""The covariance of the estimates, from the Hessian of the log-likelihood.

The Hessian is a central difference of the problem's exact gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend import platform, traces, xla
from jaxhmm.backend.numerics import map_in_batches, matmul
from jaxhmm.core.paths import trainable
from jaxhmm.fitting.specification import Instance
from jaxhmm.inputs.messages import InputError

MOST_PARAMETERS = 2000
VALUES_AT_ONCE = 2**22
POINTS_A_CALL = 8
STEP = 1e-5  # in standard units
WIDEST_LOG_STEP = 1.0
FLAT = 5e-10  # an eigenvalue of the information's correlation matrix


class Uncertainty(NamedTuple):
    """Of the trainable entries of a model, flattened."""

    covariance: np.ndarray  # NaN for entries that the data do not determine
    at_bound: np.ndarray


def _effort(instance: Instance, *_: object) -> xla.Effort:
    return xla.QUICKEST if instance.numbers * POINTS_A_CALL <= xla.SMALL_WORK else xla.QUICK


@traces.kept(0, _effort)
def _evaluated(
    instance: Instance, points: Float[Array, "points coordinates"]
) -> tuple[Array, Array]:
    # One point fills a CPU's cache, but leaves an accelerator idle.
    most = VALUES_AT_ONCE // instance.numbers if platform.is_accelerator() else 1
    with instance.opened() as problem:
        return map_in_batches(lambda point: problem.evaluate(point)[:2], points, most)


class _Probe:
    """A problem's value and gradient near its origin."""

    def __init__(self, instance: Instance) -> None:
        self.instance, self.origin = instance, np.asarray(instance.constants.origin)
        spec, anchor = instance.spec, jax.device_get(instance.constants.anchor)
        self.coordinates = spec.problem.coordinates_of(spec, anchor)

    def at(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        calls = -(-len(shifts) // POINTS_A_CALL)
        points = np.resize(self.origin + shifts, (calls, POINTS_A_CALL, len(self.origin)))
        found = [_evaluated(self.instance, each) for each in points.astype(self.origin.dtype)]
        values, gradients = (np.concatenate(a)[: len(shifts)] for a in zip(*found, strict=True))
        fine = np.isfinite(values)
        return np.where(fine, values, -np.inf), np.where(fine[:, None], gradients, np.nan)

    def differences(self, moving: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The information matrix, and the mean of the objective a step to either side."""
        shifts = np.zeros((len(steps), len(moving)))
        shifts[:, moving] = np.diag(steps)
        values, gradients = self.at(np.concatenate([shifts, -shifts]))
        ahead, behind = np.split(gradients[:, moving], 2)
        return (behind - ahead) / (2 * steps[:, None]), values.reshape(2, -1).mean(0)

    def information(self, moving: np.ndarray) -> np.ndarray:
        smooth = self.instance.spec.problem.is_smooth(self.coordinates.anchor)
        steps = STEP * np.maximum(1, np.abs(self.origin[moving]))
        if smooth and self.origin.dtype == np.float64:
            return self.differences(moving, steps)[0]
        # Nothing is known of the units, so find the steps that cost half a nat.
        top, steps = self.at(np.zeros((1, len(moving))))[0], 100 * steps
        logs = self.coordinates.marked(lambda constraint: constraint.is_logarithmic)[moving]
        longest = np.where(logs, WIDEST_LOG_STEP, np.inf)  # an estimate may have run off
        for _ in range(8):
            fall = np.nan_to_num(top - self.differences(moving, steps)[1], posinf=1e6)
            steps = np.minimum(steps * np.sqrt(0.5 / fall.clip(5e-4, 1e6)), longest)
            if np.all(((fall > 0.25) | (steps == longest)) & (fall < 1)):
                break
        near, far = (self.differences(moving, size * steps)[0] for size in (0.1, 2))
        # At a kink, such as a median has, only a wide step sees the curvature.
        sizes = np.abs([near.diagonal(), far.diagonal()])
        kinked = (sizes.max(0) > 1.5 * sizes.min(0)) & (steps < longest)
        return np.where((kinked & (not smooth))[:, None], far, near)


@traces.kept(0, lambda *_: xla.QUICKEST)
def _jacobian(instance: Instance) -> Array:
    """Of the entries in the data's units, in the fit's coordinates."""
    with instance.opened() as problem:

        def entries(point: Array) -> Array:
            fitted = trainable(problem.in_data_units(problem.model_at(point)))
            return problem.coordinates.flat({path: item.value for path, item in fitted.items()})

        return jax.jacfwd(entries)(problem.origin)


@traces.kept(0, lambda *_: xla.QUICK)
def score_products(instance: Instance) -> Array:
    """The sum over rows of each row's score times itself."""
    with instance.opened() as problem:
        derivative = functools.partial(jax.jvp, problem.row_terms, (problem.origin,))
        axes, most = jnp.eye(len(problem.origin)), VALUES_AT_ONCE // instance.numbers
        scores = map_in_batches(lambda axis: derivative((axis,))[1], axes, most)
    return matmul(scores, scores.T)


def prepare(instance: Instance) -> None:
    """Start to compile what `uncertainty` needs. Shapes may stand for the arrays."""
    origin = instance.constants.origin
    _evaluated.prepare(instance, np.zeros((POINTS_A_CALL, *origin.shape), origin.dtype))
    _jacobian.prepare(instance)


def uncertainty(instance: Instance, moving: np.ndarray, robust: bool) -> Uncertainty:
    """By the delta method, for the model at a problem's origin and its `moving` coordinates."""
    if len(moving) > MOST_PARAMETERS:
        raise InputError(
            f"Standard errors need a Hessian of {len(moving):,} parameters, "
            f"above the limit of {MOST_PARAMETERS:,}."
        )
    probe, constants = _Probe(instance), instance.constants
    lower, upper = np.asarray(constants.lower), np.asarray(constants.upper)
    prepare(instance)
    at_bound = moving & ((probe.origin < lower + 1e-3) | (probe.origin > upper - 1e-3))
    if not (moving := moving & ~at_bound).any():
        return Uncertainty(np.zeros((len(moving),) * 2), at_bound)
    information = probe.information(moving).astype(float)
    information = np.nan_to_num(information + information.T) / 2
    scale = np.sqrt(np.abs(information.diagonal())) + 1e-150
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    sound = values > max(FLAT, 100 * np.finfo(probe.origin.dtype).eps * len(values))
    bread = (vectors[:, sound] / values[sound]) @ vectors[:, sound].T / np.outer(scale, scale)
    if robust:
        scores = np.asarray(score_products(instance), float)
        bread = bread @ scores[moving][:, moving] @ bread
    jacobian = np.asarray(_jacobian(instance), float)[:, moving]
    reach = jacobian / scale
    flat = np.linalg.norm(reach @ vectors[:, ~sound], axis=1) > 1e-3 * np.linalg.norm(reach, axis=1)
    return Uncertainty(
        np.where(flat | flat[:, None], np.nan, jacobian @ bread @ jacobian.T), at_bound
    )
