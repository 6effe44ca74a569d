"""Regimes that follow one transition matrix."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import log_sum_exp, safe_log
from jaxhmm.chains.base import Chain, ChainEstimator, check_transition, log_stationary, permuted
from jaxhmm.chains.conjugate import DirichletTransitions
from jaxhmm.core.constraints import simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, Weighted, share_step, shares
from jaxhmm.core.parameters import parameter


class MarkovChain(Chain):
    """Regimes that follow one transition matrix.

    Args:
        transition: (K, K). Entry `[i, j]` is P(next is j | now i). Zeros are exact.
        initial: (K,), the distribution of row 0. By default it is the stationary one.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.MarkovChain([[0.75, 0.25], [0.5, 0.5]]).expected_durations
        Array([4., 2.], dtype=float32)
    """

    by_matrix = True

    transition: Any = parameter(simplex)
    initial: Any = parameter(simplex, default=None)

    def __check_init__(self) -> None:
        check_transition(self.transition, self.initial)

    @property
    def n_regimes(self) -> int:
        return self.transition.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.transition.shape[:-2]

    @property
    def stationary(self) -> Float[Array, " regimes"]:
        """The long-run share of rows in each regime."""
        return self._each(lambda chain: long_run_shares(chain.transition, chain.initial))

    @property
    def expected_durations(self) -> Float[Array, " regimes"]:
        """The mean length of a stay in each regime, in rows."""
        # Not 1 - stay, which rounds to 0 when the regime is seldom left.
        return 1 / jnp.sum(self.transition * (1 - jnp.eye(self.n_regimes)), -1)

    def log_transitions(self, covariates: Array | None) -> Array:
        return safe_log(self.transition)[..., None]

    def log_initial(self, covariates: Array | None) -> Array:
        if self.initial is not None:
            return safe_log(self.initial)
        if self.by_matrix:
            return _log_stationary_of(self.transition)
        first = None if covariates is None else covariates[:, None]
        return log_stationary(self.log_transitions(first)[..., 0])

    def renumbered(self, order: Any) -> Self:
        transition, initial = permuted(self.transition, order, 2), permuted(self.initial, order)
        return self.replace(transition=transition, initial=initial)

    def estimator(self, context: FitContext = UNRESTRICTED) -> ChainEstimator:
        return _MarkovEstimator(self, context)


class _MarkovEstimator(ChainEstimator):
    @property
    def uses_em(self) -> bool:
        return True

    def start(self, transition: Array) -> MarkovChain:
        held = self.context.is_held("transition", transition)
        return self.block.replace(transition=shares(transition, self.block.transition, held))

    def conjugate(self) -> DirichletTransitions | None:
        return DirichletTransitions.of(self.block, self.context, "transition", "initial")

    def maximise(self, statistics: Weighted) -> MarkovChain:
        return self.start(statistics.weights[..., 0])

    def precondition(self, statistics: Weighted, gradient: Free) -> Free:
        step = share_step(gradient["transition"], statistics.weights[..., 0], self.block.transition)
        return gradient | {"transition": step}


@jax.custom_jvp
def _log_stationary_of(transition: Array) -> Array:
    return log_stationary(safe_log(transition))


@_log_stationary_of.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The log of 0 has no derivative, so take it just above 0.
    tiny = np.finfo(primals[0].dtype).tiny ** 0.5
    return jax.jvp(lambda p: log_stationary(jnp.log(p + tiny * (p == 0))), primals, tangents)


def long_run_shares(transition: Array, initial: Array | None) -> Float[Array, " regimes"]:
    """The stationary distribution; of a reducible chain, the one that `initial` leads to."""
    if initial is None:
        return jnp.exp(log_stationary(safe_log(transition)))
    # Restarting from `initial` once in 1e60 rows connects the chain and changes no digit.
    restart = safe_log(initial) - 138
    log_transitions = log_sum_exp(jnp.stack(jnp.broadcast_arrays(safe_log(transition), restart)))
    # Elimination keeps state 0 to the end, so that must be one that is visited.
    order = jnp.argsort(-initial)
    return jnp.exp(log_stationary(permuted(log_transitions, order, 2)))[jnp.argsort(order)]
