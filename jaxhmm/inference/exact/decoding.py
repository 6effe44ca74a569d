"""What only the exact engine can say of a series: paths, pairs, predictions and residuals."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum
from jaxhmm.core.engine import Length
from jaxhmm.emissions.base import Emission
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.forward_backward import outputs, paths
from jaxhmm.inference.exact.forward_backward.semirings import MaxSemiring
from jaxhmm.inference.exact.forward_backward.solve import Mixing, Request, infer
from jaxhmm.inference.exact.gaps import smoothing
from jaxhmm.inference.exact.gaps.filtering import Filtering
from jaxhmm.inputs.series import Rows


def _answer(log_likelihood: Array, values: Array) -> tuple:
    """In the form of a task's result: no belief, no probabilities, and one value for each row."""
    return None, (None, log_likelihood, {"values": values})


def best_path(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    def through_gaps() -> tuple:
        found = _filtered(engine, belief, rows, length)
        return _answer(found.terms.sum(), smoothing.best_path(engine.graph, found, length))

    def complete() -> tuple:
        mixing: Mixing = "never" if engine.mixing == "never" else "sparse"
        request = Request(frozenset({"path", "total"}), MaxSemiring(engine.graph), mixing)
        found = infer(request, engine.problem(belief, rows, length))
        return _answer(found["total"], found["path"])

    return engine.either((belief, rows, length), through_gaps, complete)


def pairs(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    def through_gaps() -> tuple:
        found = _filtered(engine, belief, rows, length)
        each = smoothing.smoothed(engine.graph, found, length)[1]
        return _answer(found.terms.sum(), outputs.to_regimes(engine.graph, each))

    def complete() -> tuple:
        found = infer(engine.request("pairs", "total"), engine.problem(belief, rows, length))
        return _answer(found["total"], found["pairs"])

    return engine.either((belief, rows, length), through_gaps, complete)


def _filtered(engine: ExactEngine, belief: Any, rows: Rows, length: Length) -> Filtering:
    return engine.through_gaps(belief, rows, length, "terms", "log_states", "shares")[0]


def _total(terms: Float[Array, " rows"], length: Length) -> Float[Array, ""]:
    return jnp.where(jnp.arange(len(terms)) < length, terms, 0).sum()


def predicted(engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array) -> tuple:
    probs, terms, _ = engine.each_row(belief, rows, length, None)[0]
    return _answer(_total(terms, length), probs)


def residuals(
    engine: ExactEngine, belief: Any, rows: Rows, length: Length, key: Array, spread: bool = False
) -> tuple:
    """A value with a probability of its own is put midway in it or, with `spread`, at random."""

    def scores(emission: Emission, probs: Array, rows: Rows, history: Array) -> Array:
        window = emission.window(rows, history)
        tails = jax.vmap(emission.tails, -1)(window.y, window.lags, window.exog)
        if spread:
            half = jax.vmap(emission.cdf, -1)(window.y, window.lags, window.exog) - tails[0]
            half = half.reshape(*probs.shape, -1)
            shift = half * jax.random.uniform(key, half[:, :1].shape, half.dtype, -1, 1)
            tails = tails[0].reshape(half.shape) + shift, tails[1].reshape(half.shape) - shift
        below, above = (einsum("tk,tkd->td", probs, a.reshape(*probs.shape, -1)) for a in tails)
        # From the nearer tail, where the probability has its digits.
        nearer = ndtri(jnp.maximum(jnp.minimum(below, above), jnp.finfo(probs.dtype).tiny))
        return jnp.where(window.observed.T, jnp.where(below < above, nearer, -nearer), jnp.nan)

    estimate, found = engine.each_row(belief, rows, length, scores)
    if getattr(engine.emission, "conditions_on_first_row", False):
        found = found.at[0].set(jnp.where(belief.started, found[0], jnp.nan))
    return _answer(_total(estimate.log_predictive, length), found)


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
        # Row by row, so that padding changes no draw.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(rows.y)))
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (self.count,)))(keys)

        def through_gaps() -> tuple:
            found = _filtered(engine, belief, rows, length)
            drawn = smoothing.drawn_paths(engine.graph, found, length, uniforms)
            return _answer(found.terms.sum(), drawn)

        def complete() -> tuple:
            problem = engine.problem(belief, rows, length)
            found = infer(engine.request("log_states", "total"), problem)
            following = None if rows.covariates is None else jnp.roll(rows.covariates, -1, 0).T
            out_of = engine.graph.to_states(engine.chain.log_transitions(following))
            drawn = paths.drawn(engine.graph, found["log_states"].T, out_of, length, uniforms)
            return _answer(found["total"], drawn)

        return engine.either((belief, rows, length), through_gaps, complete)
