"""How a chain's hidden states connect.

Every regime has the same number of hidden states, numbered together, and each state has exactly
one successor for each next regime. So a chain's transitions are a (states, regimes) table, and
a graph only says where they lead. Trailing axes are carried along.
"""

import abc
import dataclasses
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import larger, safe_log

Reduction = Callable[[Array], Array]
"""Adds up a first axis, in whichever semiring is in use."""


def log_add(terms: list[Array]) -> Array:
    """The log of a sum of a few terms, from their logs. It is elementwise, so XLA fuses it all."""
    peak = jax.lax.stop_gradient(reduce(larger, terms))
    shift = jnp.where(peak == -np.inf, 0, peak)
    return safe_log(reduce(jnp.add, (jnp.exp(term - shift) for term in terms))) + peak


@dataclasses.dataclass(frozen=True)
class Graph(abc.ABC):
    regimes: int
    depth: int

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The hidden states of each regime."""

    @property
    def states(self) -> int:
        return self.regimes * self.width

    @abc.abstractmethod
    def merge(
        self, flow: Float[Array, "states regimes ..."], add: Reduction, zero: float
    ) -> Float[Array, "states ..."]:
        """Add up the flows that lead to each state."""

    @abc.abstractmethod
    def spread(self, values: Float[Array, "states ..."]) -> Float[Array, "states regimes ..."]:
        """For each transition, the value of the state that it leads to."""

    def successors(self) -> Array:
        return self.spread(jnp.arange(self.states, dtype=jnp.int32))

    def to_regimes(self, values: Array, add: Reduction) -> Float[Array, "regimes ..."]:
        if self.width == 1:
            return values
        return add(values.reshape(self.regimes, self.width, *values.shape[1:]).swapaxes(0, 1))

    def to_states(self, values: Array) -> Float[Array, "states ..."]:
        """Give every state its regime's value, unless there is already one for each state."""
        return values if len(values) == self.states else jnp.repeat(values, self.width, 0)

    def entered(
        self, probs: Float[Array, " regimes"], zero: float = -np.inf
    ) -> Float[Array, " states"]:
        """A distribution of regimes, by default in logs, with each regime in its first state."""
        return jnp.where(np.arange(self.width) == self._first, probs[:, None], zero).ravel()

    @property
    def _first(self) -> int | np.ndarray:
        return 0


class Paths(Graph):
    """The state is the current regime and the `depth` before it. Depth 0 is a Markov chain."""

    @property
    def width(self) -> int:
        return self.regimes**self.depth

    @property
    def _first(self) -> np.ndarray:
        """The regimes before it were the same, so that their numbering does not matter."""
        return np.arange(self.regimes)[:, None] * sum(self.regimes**n for n in range(self.depth))

    def merge(self, flow: Array, add: Reduction, zero: float) -> Array:
        if not self.depth:
            return add(flow)
        by_oldest = flow.reshape(self.width, self.regimes, *flow.shape[1:]).swapaxes(0, 1)
        return add(by_oldest).swapaxes(0, 1).reshape(self.states, *flow.shape[2:])

    def spread(self, values: Array) -> Array:
        if not self.depth:
            return jnp.broadcast_to(values, (self.regimes, *values.shape))
        by_kept = values.reshape(self.regimes, self.width, *values.shape[1:]).swapaxes(0, 1)
        return jnp.repeat(by_kept, self.regimes, 0)


class Ages(Graph):
    """The state is the regime and the rows that it has lasted, counted up to `depth`."""

    @property
    def width(self) -> int:
        return self.depth

    def _staying(self, trailing: int) -> np.ndarray:
        return np.eye(self.regimes, dtype=bool).reshape(self.regimes, 1, -1, *[1] * trailing)

    def merge(self, flow: Array, add: Reduction, zero: float) -> Array:
        trailing = flow.shape[2:]
        flow = flow.reshape(self.regimes, self.depth, self.regimes, *trailing)
        leaving = jnp.where(self._staying(len(trailing)), zero, flow)
        entering = add(add(leaving.swapaxes(0, 1)))
        staying = jnp.stack([flow[k, :, k] for k in range(self.regimes)], 1)
        aged = jnp.concatenate([entering[None], staying])
        merged = jnp.concatenate([aged[:-2], add(aged[-2:])[None]])
        return merged.swapaxes(0, 1).reshape(self.states, *trailing)

    def spread(self, values: Array) -> Array:
        trailing = values.shape[1:]
        values = values.reshape(self.regimes, self.depth, *trailing)
        older = jnp.concatenate([values[:, 1:], values[:, -1:]], 1)
        transitions = jnp.where(self._staying(len(trailing)), older[:, :, None], values[:, 0])
        return transitions.reshape(self.states, self.regimes, *trailing)
