"""Climbing the likelihood from one start: EM, then a polish with L-BFGS."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import select
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.unconstrained import Coordinates
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.fitting import optimise
from jaxhmm.fitting.hmm.degeneracy import spread_of
from jaxhmm.fitting.hmm.estimates import (
    SMALLEST_ESTIMATE,
    Rules,
    estimate_chain,
    estimate_emission,
    has_estimate,
)
from jaxhmm.fitting.hmm.preconditioner import Strides
from jaxhmm.inference.exact import gradient as scoring
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.forward_backward.solve import Mixing
from jaxhmm.inputs.series import Rows

EM_STEPS, EM_TOLERANCE = 100, 1e-2
POLISH_STEPS, POLISH_TOLERANCE = 500, 1e-6
FAST_RATE = 0.2


class Sample(NamedTuple):
    """The series of one fit. `window` holds all their rows, end to end."""

    rows: Rows
    lengths: Int[Array, " series"]
    window: Window
    n_rows: Float[Array, ""]  # usable ones
    n_values: Float[Array, " channels"]  # observed in them

    @classmethod
    def of(cls, rows: Rows, lengths: Array, history: Array) -> "Sample":
        windows = jax.vmap(Window.of, (0, None), -2)(rows, history)
        size = np.prod(rows.y.shape[:2])
        window = jax.tree.map(lambda a: a.reshape(*a.shape[:-2], size), windows)
        window = jax.tree.map(xla.laid_out, window)

        def count(part: Window, once: Array) -> tuple[Array, Array]:
            return jnp.sum(once * part.usable), jnp.sum(once * part.observed, 1)

        return cls(
            rows, lengths, window, *sum_over_rows(count, window, jnp.ones((1, size), rows.y.dtype))
        )


class Point(NamedTuple):
    """A model, and what is known of it."""

    model: Any
    log_likelihood: Array
    occupancy: Float[Array, " regimes"]  # each regime's expected number of usable rows
    converged: Array


class Climber(NamedTuple):
    sample: Sample
    rules: Rules
    mixing: Mixing

    def _expect(self, model: Any) -> tuple[dict[str, Array], Array]:
        """The E-step of each series, and the weights of all rows as (table rows, rows)."""
        engine = ExactEngine(model.chain, model.emission, self.mixing)

        def one(rows: Rows, length: Array) -> dict[str, Array]:
            return scoring.expectations(
                engine.request(), engine.problem(engine.init(), rows, length)
            )

        found = jax.vmap(one)(self.sample.rows, self.sample.lengths)
        weights = xla.laid_out(found["weights"].reshape(-1, found["weights"].shape[-1]).T)
        return found, jnp.where(self.sample.window.usable, weights, 0)

    @property
    def handover(self) -> Array:
        """The gain per step below which L-BFGS gets on faster than EM."""
        return EM_TOLERANCE + 1e-5 * self.sample.n_values.sum()

    @property
    def precision(self) -> Array:
        """A gain that is not worth a step."""
        return POLISH_TOLERANCE + 1e-9 * self.sample.n_rows + _rounding(self.sample.n_values.sum())

    def em_helps(self, model: Any) -> bool:
        tied_mixture = isinstance(model.emission, GaussianMixture) and self.rules.shared
        return has_estimate(model.emission) and not tied_mixture

    def em_step(self, point: Point) -> Point:
        """The next model, with what is known of this one. `converged` if it gained too little."""
        found, weights = self._expect(point.model)
        value, model = found["total"].sum(), point.model
        emission = estimate_emission(model.emission, self.sample.window, weights, self.rules)
        chain = model.chain
        if isinstance(chain, MarkovChain):
            chain = estimate_chain(chain, found["counts"].sum(0), found["first"].sum(0), self.rules)
        moved = select(jnp.isfinite(value), model.replace(chain=chain, emission=emission), model)
        gains = value - point.log_likelihood > self.handover + _rounding(value)
        return Point(moved, value, _occupancy(weights, model), ~gains)

    def em(self, model: Any) -> Point:
        """EM until it gains less than `handover`, and more slowly than L-BFGS would."""

        def step(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            before, count, last_gain = carry
            point = self.em_step(before)
            gain = point.log_likelihood - before.log_likelihood
            rate = jnp.where(jnp.isfinite(last_gain), gain / last_gain, 1)
            going = (~point.converged | (rate < FAST_RATE)) & (gain * rate**2 > self.precision / 4)
            return point._replace(converged=~going), count + 1, gain

        def going(carry: tuple[Point, Array, Array]) -> Array:
            return ~carry[0].converged & (carry[1] < EM_STEPS)

        start = self.unvisited(model)
        first = (start, jnp.zeros((), jnp.int32), start.log_likelihood)
        return jax.lax.while_loop(going, step, first)[0]

    def unvisited(self, model: Any) -> Point:
        regimes, dtype = model.chain.n_regimes, self.sample.window.y.dtype
        even = jnp.full(regimes, self.sample.n_rows / regimes, dtype)
        return Point(model, jnp.full((), -jnp.inf, dtype), even, jnp.zeros((), bool))

    def coordinates(self, model: Any) -> Coordinates:
        """What may move. Noise that sits on its floor, or on the ridge, stays there."""
        coordinates = Coordinates.of(model, self.rules.held, self.rules.shared)
        spread = spread_of(model.emission, self.rules)
        if spread is None:
            return coordinates
        held = dict(coordinates.held)
        if "emission.cov" in held:
            shape = (*held["emission.cov"].shape[:-2], 1, 1)
            held["emission.cov"] = held["emission.cov"] | (
                self.rules.ridged | spread.at_floor.any(1)
            ).reshape(shape)
        elif "emission.sd" in held and held["emission.sd"].size == spread.at_floor.size:
            held["emission.sd"] = (
                spread.at_floor.reshape(held["emission.sd"].shape) | held["emission.sd"]
            )
        return Coordinates(model, held, coordinates.shared)

    def polish(self, point: Point) -> Point:
        """L-BFGS on the likelihood itself: EM is slow near the top, and ignores row 0's law."""
        coordinates = self.coordinates(point.model)
        origin = coordinates.free()
        flat, unravel = ravel_pytree(origin)
        strides = Strides(point.model, point.occupancy, self.rules, len(self.sample.lengths))

        def build(moved: Array) -> Any:
            moves = unravel(moved)
            model = coordinates.build({p: origin[p] + strides(p, moves[p]) for p in origin})
            if not isinstance(model.chain, MarkovChain):
                return model
            least = jnp.minimum(point.model.chain.transition, SMALLEST_ESTIMATE)
            return model.replace(
                chain=model.chain.replace(transition=jnp.maximum(model.chain.transition, least))
            )

        def loss(moved: Array) -> tuple[Array, Array]:
            model = build(moved)
            still = jax.tree.map(_frozen, model)
            found, weights = self._expect(still)
            engine = ExactEngine(model.chain, model.emission, self.mixing)

            def of_chain(rows: Rows, length: Array, found: dict[str, Array]) -> Array:
                return scoring.chain_score(engine.problem(engine.init(), rows, length), found)

            score = jax.vmap(of_chain)(self.sample.rows, self.sample.lengths, found).sum()
            score += scoring.emission_score(
                model.emission, self.sample.window, weights, still.emission
            )
            value = _with_gradient_of(found["total"].sum(), score)
            spread = spread_of(still.emission, self.rules)
            if spread is not None:
                before = spread_of(point.model.emission, self.rules)
                sunk = spread.variance < jnp.minimum(spread.least, 0.99 * before.variance)  # type: ignore[union-attr]
                value = jnp.where(sunk.any(), -jnp.inf, value)
            return -value, _occupancy(weights, model)

        run = optimise.minimise(
            loss,
            jnp.zeros_like(flat),
            optimise.lbfgs(),
            POLISH_STEPS,
            tolerance=self.precision,
            notes=point.occupancy,
        )
        return Point(build(run.point), -run.loss, run.notes, run.converged)


def _occupancy(weights: Array, model: Any) -> Float[Array, " regimes"]:
    return weights.sum(1).reshape(model.chain.n_regimes, -1).sum(1)


def _frozen(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf


@jax.custom_jvp
def _with_gradient_of(value: Array, score: Array) -> Array:
    return value


@_with_gradient_of.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[0], tangents[1]


def _rounding(value: Array) -> Array:
    return 2 * jnp.finfo(value.dtype).eps * jnp.abs(value)
