"""What a Gibbs sampler asks of a chain or an emission whose prior is conjugate."""

import abc
import math
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxhmm.backend import conjugate
from jaxhmm.core.constraints import LOWEST_LOG
from jaxhmm.core.estimation import FitContext
from jaxhmm.core.paths import trainable


class Conjugate(abc.ABC):
    """A block's distribution given the regimes, which is what its estimator's `conjugate` returns.

    The prior is that of `context`'s imaginary rows, times a vague one that makes it proper.
    `weights` are 1 where a row is in a regime, and otherwise 0.
    """

    def __init__(self, block: Any, context: FitContext) -> None:
        self.block, self.context = block, context

    @classmethod
    def of(cls, block: Any, context: FitContext, *fields: str) -> Self | None:
        """The distribution of `fields`; `None` if the block has others, or restrictions."""
        if context.held or context.shared or not trainable(block).keys() <= set(fields):
            return None
        return cls(block, context)

    def imaginary_weights(self, data: Any) -> Array:
        return self.block.estimator(self.context).imaginary_weights(data)

    @abc.abstractmethod
    def prior(self, data: Any) -> PyTree:
        """What the other methods need of the prior. It does not depend on the block's values."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, prior: PyTree, data: Any, weights: Any) -> Any:
        """The block after one step that leaves its posterior unchanged."""

    @abc.abstractmethod
    def log_ratio(self, prior: PyTree, data: Any, weights: Any) -> Float[Array, ""]:
        """The log of the prior's density at the block over the posterior's: the Occam factor."""


def with_vague(counts: Float[Array, "... outcomes"], possible: Array) -> Array:
    """A Dirichlet's concentration: imaginary `counts`, and one more that is spread evenly."""
    return jnp.where(possible, counts + 1 / jnp.maximum(possible.sum(-1, keepdims=True), 1), 0)


def draw_shares(key: PRNGKeyArray, concentration: Float[Array, "... outcomes"]) -> Array:
    """A Dirichlet draw in which nothing possible underflows to an exact zero."""
    shares = jnp.exp(conjugate.draw_log_dirichlet(key, concentration))
    return jnp.where(concentration > 0, jnp.maximum(shares, math.exp(LOWEST_LOG)), 0)
