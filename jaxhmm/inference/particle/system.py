"""The state-space model as arrays: Ajirak et al. (2024), equations 11 and 12."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import total
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.classes import ClassSequence
from jaxhmm.inference.particle.draws import unfused
from jaxhmm.inference.particle.maps import Map
from jaxhmm.inference.particle.proposal import Guide, Line, make_guide
from jaxhmm.inference.particle.regression import Student

# States have unit variance in training. Far beyond, a map is held level, so that a slope above 1
# cannot carry the state to infinity through a long gap.
STATE_BOUND = 50.0
GAUSSIAN_DOF = 1e15


class SwitchingMaps(NamedTuple):
    """Class k's map predicts `rotation[k].T @ state`, in which its noise is independent."""

    process: ClassSequence
    dynamics: Map  # with a leading axis of classes
    rotation: Float[Array, "classes latent latent"]
    observation: Map
    line: Line
    channels: Channels

    def guide(self, value: Float[Array, " channels"], seen: Bool[Array, " channels"]) -> Guide:
        """What one standardised row says about the state, roughly."""
        return make_guide(self.observation, self.line, value, seen)


def bounded(state: Array) -> Array:
    return jnp.clip(state, -STATE_BOUND, STATE_BOUND)


def standard_if(first: Bool[Array, ""] | bool, predicted: Student) -> Student:
    """N(0, I) for a row with no predecessor, else `predicted`."""
    standard = Student(0.0, 1.0, GAUSSIAN_DOF)  # type: ignore[arg-type]
    return jax.tree.map(lambda fixed, own: jnp.where(first, fixed, own), standard, predicted)


def log_evidence(
    predicted: Student, value: Float[Array, " channels"], seen: Bool[Array, " channels"]
) -> Float[Array, " particles"]:
    """The log-density of a row's usable channels at each particle: equation 33."""

    def terms(predicted: Student, value: Array, seen: Array) -> Array:
        return jnp.where(seen[:, None], predicted.log_density(value[:, None]), 0)

    return total(unfused(terms, predicted, value, seen))
