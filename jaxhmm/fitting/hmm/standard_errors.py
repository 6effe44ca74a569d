"""Standard errors from the exact Hessian of the log-likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxhmm.backend.numerics import map_in_batches, matmul
from jaxhmm.core.constraints import simplex
from jaxhmm.core.unconstrained import parameters_of
from jaxhmm.fitting.hmm.search import Recipe, set_up
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inputs.series import Rows

# A probability is on its boundary when the sample expects fewer events than this.
FEWEST_EVENTS = 1e-2
GAUSSIAN_DOF = 1e3
MOST_PARAMETERS = 2000
VALUES_AT_ONCE = 2**22


class Curvature(NamedTuple):
    """In the fit's unconstrained coordinates. Entries are all the model's numbers, flattened."""

    information: Any  # minus the Hessian
    scores: Any  # the sum over rows of each row's score times itself; None unless asked for
    jacobian: Any  # of the entries
    moving: Any  # which coordinates are independent and off their boundary

    def covariance(self) -> np.ndarray:
        """Of the entries, by the delta method; NaN for those that the data do not determine."""
        moving = np.asarray(self.moving)
        information = np.asarray(self.information, float)[moving][:, moving]
        jacobian = np.asarray(self.jacobian, float)[:, moving]
        scale = np.sqrt(np.abs(information.diagonal())) + 1e-150
        values, vectors = np.linalg.eigh(np.nan_to_num(information / np.outer(scale, scale)))
        sound = values > 100 * np.finfo(self.information.dtype).eps * len(values)
        bread = (vectors[:, sound] / values[sound]) @ vectors[:, sound].T / np.outer(scale, scale)
        if self.scores is not None:
            bread = bread @ np.asarray(self.scores, float)[moving][:, moving] @ bread
        reach = jacobian / scale
        flat = np.linalg.norm(reach @ vectors[:, ~sound], axis=1) > 1e-3 * np.linalg.norm(
            reach, axis=1
        )
        return np.where(flat | flat[:, None], np.nan, jacobian @ bread @ jacobian.T)


def on_boundary(model: Any, occupancy: Any, series: int) -> dict[str, Any]:
    """The probabilities that have run to zero, and the degrees of freedom that have run away."""
    found = {}
    for path, (value, constraint, _) in parameters_of(model).items():
        if constraint is simplex and value.shape[0] == len(occupancy):
            rows = series if value.ndim == 1 else occupancy.reshape(-1, *[1] * (value.ndim - 1))
            found[path] = (value > 0) & (value * rows < FEWEST_EVENTS)
        elif path == "emission.dof":
            found[path] = value > GAUSSIAN_DOF
    return found


def curvature(
    recipe: Recipe, model: Any, rows: Rows, lengths: Array, occupancy: Array, robust: bool
) -> Curvature:
    setting = set_up(recipe, model, rows, lengths, standard=False)
    coordinates, sample = setting.climber.coordinates(setting.model), setting.climber.sample
    edge = on_boundary(model, occupancy, len(lengths))
    held = {path: mask | edge.get(path, False) for path, mask in coordinates.held.items()}
    coordinates = type(coordinates)(setting.model, held, coordinates.shared)
    origin, unravel = ravel_pytree(coordinates.free())
    if len(origin) > MOST_PARAMETERS:
        raise ValueError(
            f"Standard errors need a Hessian of {len(origin):,} parameters, "
            f"above the limit of {MOST_PARAMETERS:,}."
        )

    def over_series(point: Array, verb: Any) -> Array:
        built = coordinates.build(unravel(point))
        engine = ExactEngine(built.chain, built.emission, recipe.mixing)
        return jax.vmap(lambda rows, length: verb(engine, rows, length))(sample.rows, lengths)

    def log_likelihood(point: Array) -> Array:
        return over_series(point, lambda e, *data: e.log_likelihood(e.init(), *data)).sum()

    def terms(point: Array) -> Array:
        found = over_series(point, lambda e, *data: e.filter(e.init(), *data)[1].log_predictive)
        return jnp.where(jnp.arange(found.shape[1]) < lengths[:, None], found, 0).ravel()

    def entries(point: Array) -> Array:
        fitted = setting.frame.inverse().model(coordinates.build(unravel(point)))
        return jnp.concatenate([item.value.ravel() for item in parameters_of(fitted).values()])

    def derivatives(function: Any) -> Array:
        most = VALUES_AT_ONCE // (rows.y.size * len(occupancy) ** (1 + model.emission.memory))
        return map_in_batches(
            lambda v: jax.jvp(function, (origin,), (v,))[1], jnp.eye(len(origin)), most
        )

    scores = derivatives(terms) if robust else None
    return Curvature(
        information=-derivatives(jax.grad(log_likelihood)),
        scores=None if scores is None else matmul(scores, scores.T),
        jacobian=jax.jacfwd(entries)(origin),
        moving=ravel_pytree(coordinates.independent())[0],
    )
