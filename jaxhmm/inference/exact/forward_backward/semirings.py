"""One row of the forward and backward recursions, in each of three arithmetics.

Hidden states lie on the first axis, and any number of independent lanes on the last.
"""

import dataclasses
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import UNROLLED, larger, matmul, safe_log, total
from jaxhmm.chains.graphs import Graph

Vector = Float[Array, "states lanes"]
Moves = Float[Array, "states regimes _"]

# Above this many regimes a matrix product beats sums of slices.
LARGEST_SLICED = 8
# A maximum has no such product, so it goes slice by slice for longer.
MOST_COMPARED = 64


def smallest_scaled_move(dtype: Any) -> float:
    """Scaled probabilities are safe while no transition probability is smaller than this.

    A regime whose evidence underflows is then forgotten by the next row anyway.
    """
    return 1e-35 if dtype == np.float64 else 1e-15


@dataclasses.dataclass(frozen=True)
class Logs:
    """Log probabilities: right for any chain, also one with zeros."""

    graph: Graph
    zero = -np.inf
    one = 0.0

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

    def add(self, terms: Array) -> Array:
        peak = jax.lax.stop_gradient(total(terms, larger))
        return safe_log(total(jnp.exp(self.divide(terms, peak)))) + peak

    def close(self, first: Array, second: Array, tolerance: float) -> Bool[Array, "..."]:
        return (first == second) | (jnp.abs(first - second) < tolerance * (1 + jnp.abs(second)))

    def push(self, probs: Vector, moves: Moves) -> Vector:
        """The law of the next hidden state."""
        return self.graph.merge(self.times(probs[:, None], moves), self.add, self.zero)

    def pull(self, values: Vector, moves: Moves) -> Vector:
        """The mean of the next hidden state's value, from each state."""
        return self.add(self.times(moves, self.graph.spread(values)).swapaxes(0, 1))

    def absorb(self, prior: Vector, evidence: Vector) -> tuple[Vector, Float[Array, " lanes"]]:
        """Bayes' rule, and its normaliser: Vasilyev (2014), equation 3."""
        joint = self.times(prior, evidence)
        norm = self.add(joint)
        return self.divide(joint, norm), norm

    def revision(self, later: Vector, filtered: Vector, moves: Moves) -> Vector:
        """The factor by which the whole series changes the prediction of the next row."""
        return self.divide(later, self.push(filtered, moves))

    def look_back(self, later: Vector, filtered: Vector, moves: Moves, last: Any) -> Vector:
        """A row's smoothed law from the next row's. The `last` row keeps its filtered law."""
        ahead = self.pull(self.revision(later, filtered, moves), moves)
        return self.times(filtered, jnp.where(last, self.one, ahead))


class Scaled(Logs):
    """Plain probabilities, normalised at each row: no `exp` or `log` inside the loop."""

    zero = 0.0
    one = 1.0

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

    def add(self, terms: Array) -> Array:
        return total(terms)

    def close(self, first: Array, second: Array, tolerance: float) -> Bool[Array, "..."]:
        return jnp.abs(first - second) <= tolerance * second + 4 * np.finfo(first.dtype).tiny

    def multiplies_matrices(self, lanes_of_moves: int) -> bool:
        return lanes_of_moves == 1 and self.graph.regimes > LARGEST_SLICED

    def push(self, probs: Vector, moves: Moves) -> Vector:
        if self.multiplies_matrices(moves.shape[-1]):
            return matmul(moves[..., 0].T, probs)
        return super().push(probs, moves)

    def pull(self, values: Vector, moves: Moves) -> Vector:
        if self.multiplies_matrices(moves.shape[-1]):
            return matmul(moves[..., 0], values)
        return super().pull(values, moves)


class BestPath(Logs):
    """Log probabilities with a maximum for a sum, which turns smoothing into Viterbi's decoding."""

    def add(self, terms: Array) -> Array:
        return total(terms, larger, unrolled=MOST_COMPARED)

    def revision(self, later: Vector, filtered: Vector, moves: Moves) -> Vector:
        return later

    def _has_large_matrix(self, moves: Moves) -> bool:
        return self.graph.width == moves.shape[-1] == 1 and self.graph.regimes > UNROLLED

    def push(self, probs: Vector, moves: Moves) -> Vector:
        if not self._has_large_matrix(moves) or self.graph.regimes > MOST_COMPARED:
            return super().push(probs, moves)
        return reduce(larger, map(self.times, probs, moves))

    def pull(self, values: Vector, moves: Moves) -> Vector:
        if not self._has_large_matrix(moves):
            return super().pull(values, moves)
        # All the mass is on one regime, so only the moves into that one count.
        regimes = jnp.arange(self.graph.regimes, dtype=values.dtype)[:, None]
        chosen = self.add(jnp.where(values == self.one, regimes, 0)).astype(jnp.int32)
        return jnp.take(moves[..., 0], chosen, 1, mode="clip")

    def look_back(self, later: Vector, filtered: Vector, moves: Moves, last: Any) -> Vector:
        """All the mass on the best state that leads to the next row's; the first, if they tie."""
        scores = super().look_back(later, filtered, moves, last)
        states = jax.lax.broadcasted_iota(scores.dtype, scores.shape, 0)
        best = self.add(jnp.where(scores == self.add(scores), -states, -np.inf))
        return jnp.where(states == -best, self.one, self.zero).astype(scores.dtype)
