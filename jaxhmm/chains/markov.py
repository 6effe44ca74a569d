"""Regimes that follow one transition matrix."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import log_sum_exp, safe_log
from jaxhmm.chains.base import Chain, check_transition, log_stationary, permuted
from jaxhmm.chains.conjugate import DirichletTransitions
from jaxhmm.core.constraints import simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FitContext, Weighted, share_step, shares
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
        if self.initial is None:
            return _log_stationary_of(self.transition)
        return safe_log(self.initial)

    def renumbered(self, order: Any) -> Self:
        transition, initial = permuted(self.transition, order, 2), permuted(self.initial, order)
        return self.replace(transition=transition, initial=initial)

    @property
    def uses_em(self) -> bool:
        return True

    def start(self, transition: Array, context: FitContext) -> Self:
        held = context.is_held("transition", transition)
        return self.replace(transition=shares(transition, self.transition, held))

    def conjugate(self, context: FitContext) -> DirichletTransitions | None:
        plain = type(self).log_transitions is MarkovChain.log_transitions
        return DirichletTransitions.of(self, context, "transition", "initial") if plain else None

    def maximise(self, statistics: Weighted, context: FitContext) -> Self:
        return self.start(statistics.weights[..., 0], context)

    def precondition(self, statistics: Weighted, gradient: Free, context: FitContext) -> Free:
        step = share_step(gradient["transition"], statistics.weights[..., 0], self.transition)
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
