"""What only the exact engine can say of a series: paths, pairs, predictions and residuals."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, total
from jaxhmm.core.engine import Length
from jaxhmm.emissions.window import Window
from jaxhmm.inference.exact.engine import ExactBelief, ExactEngine
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, MaxSemiring
from jaxhmm.inference.exact.forward_backward.solve import Request, infer
from jaxhmm.inference.exact.simulation import draw_index
from jaxhmm.inputs.series import Rows


def _answer(log_likelihood: Array, values: Array) -> tuple:
    """In the form of a task's result: no belief, no probabilities, and one value for each row."""
    return None, (None, log_likelihood, {"values": values})


def best_path(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    request = Request(frozenset({"path", "total"}), MaxSemiring(engine.graph))
    found = infer(request, engine.problem(belief, rows, length))
    return _answer(found["total"], found["path"])


def pairs(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    found = infer(engine.request("pairs", "total"), engine.problem(belief, rows, length))
    return _answer(found["total"], found["pairs"])


def _log_distributions(
    engine: ExactEngine, belief: ExactBelief, rows: Rows, length: Length
) -> tuple:
    """The log-likelihood, and each row's filtered and predicted log probabilities of the states."""
    problem = engine.problem(belief, rows, length)
    found = infer(engine.request("log_states", "total"), problem)
    covariates = None if rows.covariates is None else rows.covariates[1:].T
    log_transitions = engine.graph.to_states(engine.chain.log_transitions(covariates))
    later = LogSemiring(engine.graph).push(found["log_states"][:-1].T, log_transitions).T
    return found["total"], found["log_states"], jnp.concatenate([problem.log_prior[None], later])


def _to_regimes(engine: ExactEngine, logs: Float[Array, "rows states"]) -> Array:
    return engine.graph.to_regimes(jnp.exp(logs).T, total).T


def predicted(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    value, _, logs = _log_distributions(engine, belief, rows, length)
    return _answer(value, _to_regimes(engine, logs))


def residuals(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    value, _, logs = _log_distributions(engine, belief, rows, length)
    probs = jnp.exp(logs) if engine.emission.memory else _to_regimes(engine, logs)
    window = Window.of(rows, belief.history)
    tails = jax.vmap(engine.emission.tails, -1)(window.y, window.lags, window.exog)
    below, above = (einsum("tk,tkd->td", probs, tail.reshape(*probs.shape, -1)) for tail in tails)
    # From the nearer tail, where the probability has its digits.
    nearer = ndtri(jnp.maximum(jnp.minimum(below, above), jnp.finfo(probs.dtype).tiny))
    scores = jnp.where(below < above, nearer, -nearer)
    return _answer(value, jnp.where(window.observed.T, scores, jnp.nan))


@dataclasses.dataclass(frozen=True)
class DrawnPaths:
    """Forward filtering, backward sampling."""

    count: int

    def __call__(
        self, engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array
    ) -> tuple:
        graph = engine.graph
        found = infer(engine.request("log_states", "total"), engine.problem(belief, rows, length))
        successors = graph.successors()

        def step(later: Array, item: tuple[Array, Rows, Array]) -> tuple[Array, Array]:
            log_probs, following, row = item
            regime = later // graph.width
            leads = jnp.where(
                successors[:, regime] == later,
                engine.log_transitions(following)[:, regime, 0],
                -jnp.inf,
            )
            logs = log_probs[:, None] + jnp.where(row >= length - 1, 0, leads)
            uniform = jax.random.uniform(jax.random.fold_in(key, row), later.shape)
            state = draw_index(jnp.exp(logs - logs.max(0)), uniform)
            return state, state // graph.width

        following = jax.tree.map(lambda array: jnp.roll(array, -1, 0), rows)
        items = (found["log_states"], following, jnp.arange(len(rows.y)))
        paths = jax.lax.scan(step, jnp.zeros(self.count, jnp.int32), items, reverse=True)[1]
        return _answer(found["total"], paths)
