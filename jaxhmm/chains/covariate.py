"""Transitions that are driven by covariates (Filardo 1994)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxhmm.backend.numerics import einsum, is_traced, log_sum_exp, matmul, safe_log, to_float_array
from jaxhmm.chains.base import (
    Chain,
    ChainEstimator,
    Transitions,
    check_transition,
    log_stationary,
    permuted,
)
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import log_odds, simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import (
    UNRESTRICTED,
    FitContext,
    SummaryLine,
    column_name,
    solve_information,
)
from jaxhmm.core.parameters import assemble, check_shape, parameter
from jaxhmm.core.paths import Masks
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units

LONGEST_STEP = 2.0  # in log-odds, for one Newton step
SEPARATED = 50.0  # log-odds for each standard deviation of a covariate


class _TransitionSums(NamedTuple):
    """The multinomial regression of each regime's transitions, on a constant and the covariates."""

    score: Float[Array, "regimes regimes inputs"]
    information: Float[Array, "regimes regimes inputs inputs"]
    visits: Float[Array, " regimes"]


class CovariateChain(Chain):
    """From regime i, row t's regime has the probabilities softmax(intercept[i] + effects[i] x[t]).

    Args:
        intercept: (K, K) log-odds, with -inf for a transition that never happens.
        effects: (K, K, C), each transition's coefficients of the covariates.
        initial: (K,), the distribution of row 0. By default it is the stationary one at that
            row's covariates or, if one of those is missing, uniform.
    """

    intercept: Any = parameter(log_odds)
    effects: Any = parameter(role="slope")
    initial: Any = parameter(simplex, default=None)

    def __check_init__(self) -> None:
        size = self.intercept.shape[:1]
        check_shape(
            "intercept", self.intercept, "the log-odds of each transition", (size or (2,)) * 2
        )
        shape = (*size, *size, self.effects.shape[2] if self.effects.ndim > 2 else 1)
        check_shape(
            "effects", self.effects, "each transition's coefficients of the covariates", shape
        )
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

    def at(self, covariates: ArrayLike) -> MarkovChain:
        """The chain while the covariates stay at one value: read its `stationary` and durations.

        Args:
            covariates: One value, (C,), or a grid of them, (..., C), which gives a batch of
                chains. With one covariate, a grid may also be (N,).
        """
        grid, width = to_float_array(covariates), self.n_covariates
        if width == 1 and grid.shape[-1:] != (1,):
            grid = grid[..., None]
        if grid.shape[-1:] != (width,):
            raise InputError(
                Option("covariates"),
                f" has shape {grid.shape}, but the chain takes {width} on the last axis.",
            )
        logits = self.intercept + einsum("...ijc,...c->...ij", self.effects, grid)
        initial = self.initial
        if initial is not None:
            initial = jnp.broadcast_to(initial, logits.shape[:-1])
        return assemble(MarkovChain, {"transition": jax.nn.softmax(logits), "initial": initial})

    def log_transitions(self, covariates: Array | None) -> Array:
        assert covariates is not None
        covariates = jnp.where(jnp.isnan(covariates), 0, covariates)  # only row 0 may lack one
        logits = self.intercept[..., None] + einsum("ijc,ct->ijt", self.effects, covariates)
        return logits - log_sum_exp(logits, 1)[:, None]

    def log_initial(self, covariates: Array | None) -> Array:
        if self.initial is not None:
            return safe_log(self.initial)
        assert covariates is not None
        stationary = log_stationary(self.log_transitions(covariates[:, None])[..., 0])
        return jnp.where(jnp.isnan(covariates).any(), -math.log(self.n_regimes), stationary)

    def renumbered(self, order: Any) -> Self:
        return self.replace(
            intercept=permuted(self.intercept, order, 2),
            effects=permuted(self.effects, order, 2),
            initial=permuted(self.initial, order),
        )

    def long_run(self, covariates: Array | None) -> tuple[Array, Array] | None:
        assert covariates is not None
        return self.at(covariates).long_run(None)

    def estimator(self, context: FitContext = UNRESTRICTED) -> ChainEstimator:
        return _CovariateEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in super().summary_lines(names):
            label, path, entry, _ = line
            if path in ("intercept", "effects"):
                label = f"log-odds of next {entry[0]}"
            if path == "effects":
                label = f"{column_name(names.covariate_columns, 'covariate', entry[1])} on {label}"
            yield line._replace(label=label)


class _CovariateEstimator(ChainEstimator):
    block: CovariateChain

    def reference_entries(self) -> Masks:
        staying = np.eye(self.block.n_regimes, dtype=bool)
        effects = np.broadcast_to(staying[..., None], self.block.effects.shape)
        return {"intercept": staying, "effects": effects}

    @property
    def uses_em(self) -> bool:
        return True

    def start(self, transition: Array) -> CovariateChain:
        odds = jnp.log(transition / transition.diagonal()[:, None])
        return self.block.replace(intercept=odds, effects=0 * self.block.effects)

    def statistics(self, data: Transitions, weights: Array) -> _TransitionSums:
        weights = self.with_prior(data, weights).weights
        assert data.covariates is not None
        inputs = jnp.concatenate([jnp.ones_like(data.covariates[:1]), data.covariates])
        probs = jnp.exp(self.block.log_transitions(data.covariates))
        visits = weights.sum(1, keepdims=True)
        score = einsum("ijt,ct->ijc", weights - visits * probs, inputs)
        # Each destination by itself. The mean of seen and expected keeps a step short.
        spread = (weights + visits * probs) / 2 * (1 - probs)
        information = einsum("ijt,cdt->ijcd", spread, inputs[:, None] * inputs)
        return _TransitionSums(score, information, visits.sum((1, 2)))

    def expected(self, statistics: _TransitionSums) -> Array:
        block = self.block
        intercept = jnp.where(block.intercept > -jnp.inf, block.intercept, 0)
        return jnp.sum(statistics.score * _joined(intercept, block.effects))

    def precondition(self, statistics: _TransitionSums, gradient: Free) -> Free:
        slope = _joined(gradient["intercept"], gradient["effects"])
        held = (self.context.is_held(name, gradient[name]) for name in ("intercept", "effects"))
        free = ~_joined(*held)
        matrix = statistics.information * (free[..., None] & free[..., None, :])
        matrix += 1e-6 * jnp.eye(slope.shape[-1])
        step = solve_information(matrix, (slope * free)[..., None], statistics.visits)[..., 0]
        return gradient | {"intercept": step[..., 0], "effects": step[..., 1:]}

    def maximise(self, statistics: _TransitionSums) -> CovariateChain:
        block = self.block
        score = {"intercept": statistics.score[..., 0], "effects": statistics.score[..., 1:]}
        step = self.precondition(statistics, score)
        size = jnp.abs(step["intercept"]) + jnp.abs(step["effects"]).sum(-1)
        shrink = LONGEST_STEP / jnp.maximum(size, LONGEST_STEP)
        return block.replace(
            intercept=block.intercept + shrink * step["intercept"],
            effects=block.effects + shrink[..., None] * step["effects"],
        )

    def runs_off(self) -> Array:
        return jnp.abs(self.block.effects).max() > SEPARATED

    def can_centre(self) -> bool:
        held = self.context.is_held("intercept", self.block.intercept)
        return not (held & ~self.context.is_held("effects", self.block.effects).all(-1)).any()

    def rescaled(self, covariates: Units) -> CovariateChain:
        block = self.block
        intercept = block.intercept + matmul(block.effects, covariates.centre)
        return block.replace(intercept=intercept, effects=block.effects * covariates.scale)


def _joined(intercept: Any, effects: Any) -> Array:
    return jnp.concatenate([intercept[..., None], effects], -1)
