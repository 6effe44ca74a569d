"""One row of the forward and backward recursions, in each of three semirings.

Hidden states lie on the first axis, and any number of independent lanes on the last.
"""

import dataclasses
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import UNROLLED, larger, matmul, safe_log, total
from jaxhmm.chains.graphs import Graph, log_add

Vector = Float[Array, "states lanes"]
Transitions = Float[Array, "states regimes _"]
Terms = Array | list[Array]
"""What is added up: the first axis of an array, or a list."""

# Above this many regimes a matrix product beats sums of slices.
LARGEST_SLICED = 8
# A maximum has no such product, so it goes slice by slice for longer.
MOST_COMPARED = 64


def smallest_scaled_transition(dtype: Any) -> float:
    """Scaled probabilities are safe while no transition probability is smaller than this.

    A regime whose evidence underflows is then forgotten by the next row anyway.
    """
    return 1e-35 if dtype == np.float64 else 1e-15


def _slices(terms: Terms, axis: int = 0) -> list[Array]:
    if isinstance(terms, list):
        return terms
    return [jax.lax.index_in_dim(terms, place, axis, False) for place in range(terms.shape[axis])]


def _combined(terms: Terms, combine: Callable = jnp.add, unrolled: int = UNROLLED) -> Array:
    return reduce(combine, terms) if isinstance(terms, list) else total(terms, combine, 0, unrolled)


def peak_of(logs: Terms) -> Float[Array, "..."]:
    """What to subtract from `logs` so that the largest is 0, if any is finite."""
    peak = jax.lax.stop_gradient(_combined(logs, larger))
    return jnp.where(peak == -np.inf, 0, peak)


@dataclasses.dataclass(frozen=True)
class LogSemiring:
    """Log probabilities: right for any chain, also one with zeros."""

    graph: Graph
    zero = -np.inf
    one = 0.0
    most_sliced = LARGEST_SLICED

    @property
    def _is_small(self) -> bool:
        """Whether to multiply slices, where XLA might store a whole product and then add it up."""
        return self.graph.width == 1 and self.graph.regimes <= self.most_sliced

    def encode(self, logs: Array) -> Array:
        return logs

    def log(self, values: Array) -> Array:
        return values

    def plain(self, values: Array) -> Array:
        return jnp.exp(values)

    def times(self, first: Array, second: Array) -> Array:
        return first + second

    def divide(self, values: Array, divisor: Array) -> Array:
        """Zero divided by zero is zero."""
        return values - jnp.where(divisor == -np.inf, 0, divisor)

    def add(self, terms: Terms) -> Array:
        if isinstance(terms, list) or len(terms) <= LARGEST_SLICED:
            return log_add(_slices(terms))
        peak = jax.lax.stop_gradient(total(terms, larger))
        return safe_log(total(jnp.exp(self.divide(terms, peak)))) + peak

    def close(self, first: Array, second: Array, tolerance: float) -> Bool[Array, "..."]:
        return (first == second) | (jnp.abs(first - second) < tolerance * (1 + jnp.abs(second)))

    def push(self, probs: Vector, transitions: Transitions) -> Vector:
        """The distribution of the next hidden state."""
        if self._is_small:
            return self.add(list(map(self.times, _slices(probs), _slices(transitions))))
        return self.graph.merge(self.times(probs[:, None], transitions), self.add, self.zero)

    def pull(self, values: Vector, transitions: Transitions) -> Vector:
        """The mean of the next hidden state's value, from each state."""
        if self._is_small:
            return self.add(list(map(self.times, _slices(values), _slices(transitions, 1))))
        return self.add(self.times(transitions, self.graph.spread(values)).swapaxes(0, 1))

    def absorb(self, prior: Vector, evidence: Vector) -> tuple[Vector, Float[Array, " lanes"]]:
        """Bayes' rule, and its normaliser: Vasilyev (2014), equation 3."""
        joint = self.times(prior, evidence)
        norm = self.add(joint)
        return self.divide(joint, norm), norm

    def revision(self, later: Vector, filtered: Vector, transitions: Transitions) -> Vector:
        """The factor by which the whole series changes the prediction of the next row."""
        return self.divide(later, self.push(filtered, transitions))

    def look_back(
        self, later: Vector, filtered: Vector, transitions: Transitions, last: Any
    ) -> Vector:
        """A row's smoothed distribution from the next row's. The `last` keeps its filtered one."""
        ahead = self.pull(self.revision(later, filtered, transitions), transitions)
        return self.times(filtered, jnp.where(last, self.one, ahead))


class ScaledSemiring(LogSemiring):
    """Plain probabilities, normalised at each row: no `exp` or `log` inside the loop."""

    zero = 0.0
    one = 1.0
    most_sliced = 32  # where each lane has its own matrix

    def encode(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def log(self, values: Array) -> Array:
        return safe_log(values)

    def plain(self, values: Array) -> Array:
        return values

    def times(self, first: Array, second: Array) -> Array:
        return first * second

    def divide(self, values: Array, divisor: Array) -> Array:
        return values * (1 / jnp.where(divisor == 0, 1, divisor))

    def add(self, terms: Terms) -> Array:
        return _combined(terms)

    def close(self, first: Array, second: Array, tolerance: float) -> Bool[Array, "..."]:
        return jnp.abs(first - second) <= tolerance * second + 4 * np.finfo(first.dtype).tiny

    def multiplies_matrices(self, matrices: int) -> bool:
        return matrices == 1 and self.graph.regimes > LARGEST_SLICED

    def push(self, probs: Vector, transitions: Transitions) -> Vector:
        if self.multiplies_matrices(transitions.shape[-1]):
            return matmul(transitions[..., 0].T, probs)
        return super().push(probs, transitions)

    def pull(self, values: Vector, transitions: Transitions) -> Vector:
        if self.multiplies_matrices(transitions.shape[-1]):
            return matmul(transitions[..., 0], values)
        return super().pull(values, transitions)


class MaxSemiring(LogSemiring):
    """Log probabilities with a maximum for a sum, which turns smoothing into Viterbi's decoding."""

    def add(self, terms: Terms) -> Array:
        return _combined(terms, larger, MOST_COMPARED)

    def revision(self, later: Vector, filtered: Vector, transitions: Transitions) -> Vector:
        return later

    def _has_large_matrix(self, transitions: Transitions) -> bool:
        return self.graph.width == transitions.shape[-1] == 1 and self.graph.regimes > UNROLLED

    def push(self, probs: Vector, transitions: Transitions) -> Vector:
        if not self._has_large_matrix(transitions) or self.graph.regimes > MOST_COMPARED:
            return super().push(probs, transitions)
        return reduce(larger, map(self.times, probs, transitions))

    def pull(self, values: Vector, transitions: Transitions) -> Vector:
        if not self._has_large_matrix(transitions):
            return super().pull(values, transitions)
        # All the mass is on one regime, so only the transitions into that one count.
        regimes = jnp.arange(self.graph.regimes, dtype=values.dtype)[:, None]
        chosen = self.add(jnp.where(values == self.one, regimes, 0)).astype(jnp.int32)
        return jnp.take(transitions[..., 0], chosen, 1, mode="clip")

    def look_back(
        self, later: Vector, filtered: Vector, transitions: Transitions, last: Any
    ) -> Vector:
        """All the mass on the best state that leads to the next row's; the first, if they tie."""
        scores = super().look_back(later, filtered, transitions, last)
        states = jax.lax.broadcasted_iota(scores.dtype, scores.shape, 0)
        best = self.add(jnp.where(scores == self.add(scores), -states, -np.inf))
        return jnp.where(states == -best, self.one, self.zero).astype(scores.dtype)
