"""What only the exact engine can say of a series: paths, pairs, predictions and residuals."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, total
from jaxhmm.core.engine import Length
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.forward_backward import paths
from jaxhmm.inference.exact.forward_backward.semirings import MaxSemiring
from jaxhmm.inference.exact.forward_backward.solve import Mixing, Request, infer
from jaxhmm.inputs.series import Rows


def _answer(log_likelihood: Array, values: Array) -> tuple:
    """In the form of a task's result: no belief, no probabilities, and one value for each row."""
    return None, (None, log_likelihood, {"values": values})


def best_path(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    mixing: Mixing = "never" if engine.mixing == "never" else "sparse"
    request = Request(frozenset({"path", "total"}), MaxSemiring(engine.graph), mixing)
    found = infer(request, engine.problem(belief, rows, length))
    return _answer(found["total"], found["path"])


def pairs(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    found = infer(engine.request("pairs", "total"), engine.problem(belief, rows, length))
    return _answer(found["total"], found["pairs"])


def _total(terms: Float[Array, " rows"], length: Length) -> Float[Array, ""]:
    return jnp.where(jnp.arange(len(terms)) < length, terms, 0).sum()


def _to_regimes(engine: ExactEngine, logs: Float[Array, "rows states"]) -> Array:
    return engine.graph.to_regimes(jnp.exp(logs).T, total).T


def predicted(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    terms, logs = engine.log_predicted(engine.problem(belief, rows, length))
    return _answer(_total(terms, length), _to_regimes(engine, logs))


def residuals(
    engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array, spread: bool = False
) -> tuple:
    """A value with a probability of its own is put midway in it or, with `spread`, at random."""
    problem = engine.problem(belief, rows, length)
    terms, logs = engine.log_predicted(problem)
    probs = jnp.exp(logs) if engine.emission.memory else _to_regimes(engine, logs)
    window = problem.emission.window(problem.rows, problem.history)
    tails = jax.vmap(problem.emission.tails, -1)(window.y, window.lags, window.exog)
    if spread:
        half = jax.vmap(problem.emission.cdf, -1)(window.y, window.lags, window.exog) - tails[0]
        half = half.reshape(*probs.shape, -1)
        shift = half * jax.random.uniform(key, half[:, :1].shape, half.dtype, -1, 1)
        tails = tails[0].reshape(half.shape) + shift, tails[1].reshape(half.shape) - shift
    below, above = (einsum("tk,tkd->td", probs, tail.reshape(*probs.shape, -1)) for tail in tails)
    # From the nearer tail, where the probability has its digits.
    nearer = ndtri(jnp.maximum(jnp.minimum(below, above), jnp.finfo(probs.dtype).tiny))
    scores = jnp.where(below < above, nearer, -nearer)
    return _answer(_total(terms, length), jnp.where(window.observed.T, scores, jnp.nan))


def spread_residuals(
    engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array
) -> tuple:
    """Residuals that are independent and standard normal under the model, even those of counts."""
    return residuals(engine, belief, rows, length, key, spread=True)


@dataclasses.dataclass(frozen=True)
class DrawnPaths:
    """Forward filtering, backward sampling."""

    count: int

    def __call__(
        self, engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array
    ) -> tuple:
        found = infer(engine.request("log_states", "total"), engine.problem(belief, rows, length))
        following = None if rows.covariates is None else jnp.roll(rows.covariates, -1, 0).T
        log_transitions = engine.graph.to_states(engine.chain.log_transitions(following))
        # Row by row, so that padding changes no draw.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(rows.y)))
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (self.count,)))(keys)
        drawn = paths.drawn(engine.graph, found["log_states"].T, log_transitions, length, uniforms)
        return _answer(found["total"], drawn)
