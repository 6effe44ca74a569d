"""Transitions that are driven by covariates (Filardo 1994)."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import einsum, is_traced, log_sum_exp, safe_log, to_float_array
from jaxhmm.chains.base import Chain, check_transition, log_stationary, permuted
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import log_odds, simplex
from jaxhmm.core.parameters import check_shape, parameter


class CovariateChain(Chain):
    """The move from regime i into row t has the law softmax(intercept[i] + effects[i] @ x[t]).

    `intercept` is (K, K), with -inf for a move that never happens, and `effects` is (K, K, C).
    Without `initial`, row 0 has the stationary law of its own matrix.
    """

    intercept: Any = parameter(log_odds)
    effects: Any = parameter()
    initial: Any = parameter(simplex, default=None)

    def __check_init__(self) -> None:
        size = self.intercept.shape[:1]
        check_shape("intercept", self.intercept, "the log-odds of each move", (size or (2,)) * 2)
        shape = (*size, *size, self.effects.shape[2] if self.effects.ndim > 2 else 1)
        check_shape("effects", self.effects, "each move's coefficients of the covariates", shape)
        traced = is_traced(self.intercept)
        check_transition(self.intercept if traced else np.isfinite(self.intercept), self.initial)

    @property
    def n_regimes(self) -> int:
        return self.intercept.shape[-1]

    @property
    def n_covariates(self) -> int:
        return self.effects.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.intercept.shape[:-2]

    def at(self, covariates: Any) -> MarkovChain:
        """The chain while the covariates stay at one value: read its law and durations."""
        log_transitions = self.log_transitions(to_float_array(covariates).reshape(-1, 1))
        return MarkovChain(jnp.exp(log_transitions[..., 0]), self.initial)

    def log_transitions(self, covariates: Array | None) -> Array:
        logits = self.intercept[..., None] + einsum("ijc,ct->ijt", self.effects, covariates)
        return logits - log_sum_exp(logits, 1)[:, None]

    def log_initial(self, covariates: Array | None) -> Array:
        if self.initial is not None:
            return safe_log(self.initial)
        assert covariates is not None
        return log_stationary(self.log_transitions(covariates[:, None])[..., 0])

    def renumbered(self, order: Any) -> Self:
        return self.replace(
            intercept=permuted(self.intercept, order, 2),
            effects=permuted(self.effects, order, 2),
            initial=permuted(self.initial, order),
        )
