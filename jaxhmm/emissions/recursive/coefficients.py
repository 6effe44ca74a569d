"""The sets that a GARCH model's parameters live in.

Their maxima often lie on an edge, such as a coefficient of 0 or Gaussian tails. So a fit takes
them in coordinates that reach the edge, between bounds, and not in logs.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.core.constraints import Constraint, Fraction, positive
from jaxhmm.emissions.recursive.innovations import Innovations

Map = Callable[[Array], Array]
FEWEST_DOF, MOST_DOF, MOST_SKEW = 2.05, 500.0, 0.99
# In a fit, a shock's weight is at most the first, and `beta` leaves at least the second's share of
# what remains below 1. So float32 still tells the persistence from 1.
MOST_NEWS, LEAST_ROOM = 0.98, 1e-4


class Bounded(Constraint):
    """A fit's coordinate: `forward` of the value, by default the value itself."""

    def __init__(
        self, bounds: tuple[float, float], forward: Map = jnp.positive, inverse: Map = jnp.positive
    ) -> None:
        self.bounds, self.forward, self.inverse = bounds, forward, inverse

    def unconstrain(self, value: Array) -> Array:
        return self.forward(value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, self.inverse(free))


class Coefficient(Fraction):
    role = "scale"
    is_probability = False

    def independent(self, value: Any, held: Any) -> Any:
        return ~held

    def decoupled(self) -> Constraint:
        return Bounded((0.0, MOST_NEWS))


class Leverage(Constraint):
    """It may be negative, as long as its sum with `alpha` is not."""

    role = "scale"
    rank = 1

    def among(self, fields: dict[str, Array]) -> Constraint:
        alpha = fields["alpha"]
        return Bounded((0.0, MOST_NEWS), lambda gamma: gamma + alpha, lambda both: both - alpha)


class Memory(Coefficient):
    """`beta`. Its coordinate is minus the log of the share that it leaves of the room below a
    persistence of 1, so that every point of a fit is stationary."""

    rank = 2

    def among(self, fields: dict[str, Array]) -> Constraint:
        room = 1 - fields["alpha"]
        if "gamma" in fields:
            room -= fields["gamma"] * Innovations(fields.get("dof"), fields.get("skew")).downside()
        return Bounded(
            (0.0, -math.log(LEAST_ROOM)),
            lambda beta: -jnp.log1p(-beta / room),
            lambda free: -room * jnp.expm1(-free),
        )


class DegreesOfFreedom(Constraint):
    """Above 2, so that there is a variance."""

    role = "scale"

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        if (value <= 2).any():
            raise ValueError(f"`{name}` must be above 2, but holds {value.min():g}.")

    def holds(self, value: Array) -> Array:
        return positive.holds(value - 2)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value - 2)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, 2 + jnp.exp(free.clip(-10, 20)))

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        low, high = positive.interval(value - 2, margin)
        return low + 2, high + 2

    def decoupled(self) -> Constraint:
        return Bounded((1 / MOST_DOF, 1 / FEWEST_DOF), jnp.reciprocal, jnp.reciprocal)


class Skew(Constraint):
    """Between -1 and 1."""

    role = "scale"

    def check(self, name: str, value: np.ndarray) -> None:
        if not (np.abs(value) < 1).all():
            raise ValueError(f"`{name}` must lie between -1 and 1; 0 is symmetric.")

    def holds(self, value: Array) -> Array:
        return jnp.abs(value) < 1

    def unconstrain(self, value: Array) -> Array:
        return jnp.arctanh(value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, jnp.tanh(free.clip(-6, 6)))

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        centre, margin = math.atanh(value), margin / (1 - value**2)
        return math.tanh(centre - margin), math.tanh(centre + margin)

    def decoupled(self) -> Constraint:
        return Bounded((-MOST_SKEW, MOST_SKEW))
