"""What every chain gives, and the stationary law of a transition matrix."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import is_traced, log_sum_exp
from jaxhmm.chains.graphs import Graph, Paths
from jaxhmm.core.constraints import simplex
from jaxhmm.core.parameters import Block, check_shape


class Chain(Block):
    """The law of the regimes. A chain in a batch of models has leading axes on every leaf."""

    @property
    @abc.abstractmethod
    def n_regimes(self) -> int: ...

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

    @property
    def n_covariates(self) -> int:
        return 0

    def graph(self) -> Graph:
        return Paths(self.n_regimes, 0)

    @abc.abstractmethod
    def log_transitions(self, covariates: Float[Array, "covariates rows"] | None) -> Array:
        """log P(next regime | hidden state): (states, regimes, rows), or one column for all."""

    @abc.abstractmethod
    def log_initial(self, covariates: Float[Array, " covariates"] | None) -> Array:
        """The log law of row 0's hidden state, given that row's covariates."""

    @abc.abstractmethod
    def renumbered(self, order: Any) -> Self:
        """New regime k is old regime `order[k]`."""

    def _each(self, function: Any) -> Array:
        for _ in self.batch_shape:
            function = jax.vmap(function)
        return function(self)


def check_transition(transition: Array, initial: Array | None) -> None:
    """Refuse a matrix that is not square, or that has no one stationary law to start from."""
    shape: tuple[int, ...] = getattr(transition, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"`transition` has shape {shape}, but must be a square matrix.")
    check_shape("initial", initial, "one probability for each regime", shape[:1])
    if initial is not None or is_traced(transition):
        return
    if transition.dtype != bool:
        simplex.check("transition", np.asarray(transition))  # the likelier slip comes first
    reach = (np.asarray(transition) > 0) | np.eye(shape[0], dtype=bool)
    for _ in range(shape[0].bit_length()):
        reach = reach @ reach
    if not reach.all():
        source, target = np.argwhere(~reach)[0]
        raise ValueError(
            f"The chain is reducible (regime {source} never leads to regime {target}), "
            "so it needs `initial`, the law of row 0."
        )


def log_stationary(log_transition: Float[Array, "regimes regimes"]) -> Float[Array, " regimes"]:
    """By Grassmann-Taksar-Heyman elimination, which never subtracts, so tiny rates are safe."""
    size = len(log_transition)
    if size <= 2:
        log_law = jnp.stack([log_transition[-1 - k, k] for k in range(size)])
        return log_law - log_sum_exp(log_law)
    places = jnp.arange(size)

    def eliminate(moves: Array, last: Array) -> tuple[Array, Array]:
        leaving = jnp.where(places < last, moves[last], -jnp.inf)
        visits = jnp.where(places < last, moves[:, last] - log_sum_exp(leaving), -jnp.inf)
        return log_sum_exp(jnp.stack([moves, visits[:, None] + leaving])), visits

    def restore(log_law: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        return jnp.where(places == item[0], log_sum_exp(log_law + item[1]), log_law), None

    _, visits = jax.lax.scan(eliminate, log_transition, places[1:], reverse=True)
    log_law, _ = jax.lax.scan(restore, jnp.zeros_like(log_transition[0]), (places[1:], visits))
    return log_law - log_sum_exp(log_law)


def permuted(value: Array | None, order: Any, axes: int = 1) -> Any:
    """`value` with its first one or two axes, which count regimes, in the new order."""
    if value is None:
        return None
    return value[order] if axes == 1 else value[order][:, order]
