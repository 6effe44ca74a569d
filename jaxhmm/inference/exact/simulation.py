"""Rows that have not been seen: samples, and the distribution of the rows ahead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import einsum, matmul, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.core.engine import FORECAST_PATHS
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import LinearEmission
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.window import pushed
from jaxhmm.inference.exact.forward_backward.paths import draw_index, follow
from jaxhmm.inputs.series import Rows


class Simulation(NamedTuple):
    """A model about to make the rows of `future`. `log_first` is of the first hidden state."""

    emission: Emission
    graph: Graph
    log_transitions: Callable[[Rows], Array]
    log_first: Float[Array, " states"]
    future: Rows

    def _scan(self, step: Callable[[Any, Rows, Rows, Array], Any], carry: Any) -> Any:
        """Stack `step(carry, row, next row, number)` over the future."""
        following = jax.tree.map(lambda array: jnp.roll(array, -1, 0), self.future)
        items = (self.future, following, jnp.arange(len(self.future.y)))
        return jax.lax.scan(lambda carry, item: step(carry, *item), carry, items)[1]

    def _transitions(self, row: Rows) -> Float[Array, "states regimes"]:
        transitions = jnp.exp(self.log_transitions(row)[..., 0])
        return transitions / transitions.sum(1, keepdims=True)

    def _push(self, values: Float[Array, "states ..."], row: Rows) -> Array:
        transitions = self._transitions(row).reshape(
            self.graph.states, -1, *[1] * (values.ndim - 1)
        )
        return self.graph.merge(values[:, None] * transitions, total, 0.0)

    def _state_probs(self) -> Float[Array, "horizon states"]:
        def step(probs: Array, row: Rows, following: Rows, number: Array) -> tuple[Array, Array]:
            probs = probs / probs.sum()
            return self._push(probs, following), probs

        return self._scan(step, jnp.exp(self.log_first))

    def _regime_probs(self) -> Float[Array, "horizon regimes"]:
        return self.graph.to_regimes(self._state_probs().T, total).T

    def _emit(self, key: Array, state: Array, history: Array, row: Rows) -> Array:
        regime = state if self.emission.memory else state // self.graph.width
        drawn = self.emission.sample(key, regime, history, _exog(row))
        return jnp.reshape(drawn, history.shape[1:]).astype(history.dtype)

    def _next_state(self, uniform: Array, state: Array, row: Rows) -> Array:
        return self.graph.successors()[state, draw_index(self._transitions(row)[state].T, uniform)]

    def sample(self, key: Array) -> tuple[Int[Array, " rows"], Float[Array, "rows channels"]]:
        first_key, chain_key, row_key = jax.random.split(key, 3)
        state = draw_index(jnp.exp(self.log_first), jax.random.uniform(first_key))
        uniforms = jax.random.uniform(chain_key, self.future.y.shape[:1])

        following = jax.tree.map(lambda array: jnp.roll(array, -1, 0), self.future)

        def advance(state: Array, item: tuple[Array, Rows]) -> Array:
            return self._next_state(item[0], state, item[1])

        later = follow(advance, state, (uniforms, following), self.graph.states)
        states = jnp.concatenate([state[None], later[:-1]])
        history = jnp.zeros_like(self.emission.blank_history())
        keys = jax.random.split(row_key, len(states))
        if not self.emission.order:
            y = jax.vmap(self._emit, (0, 0, None, 0))(keys, states, history, self.future)
            return states // self.graph.width, y

        def emit(history: Array, item: tuple) -> tuple[Array, Array]:
            y = self._emit(item[0], item[1], history, item[2])
            return pushed(history, y), y

        _, y = jax.lax.scan(emit, self._resting_history(state), (keys, states, self.future))
        return states // self.graph.width, y

    def _resting_history(self, state: Array) -> Array:
        """Row 0's lags: the mean of its regime, or zeros if that has none."""
        row = jax.tree.map(lambda array: array[0], self.future)
        zeros = jnp.zeros_like(self.emission.blank_history())
        if not isinstance(self.emission, LinearEmission):
            return self.emission.first_lags()
        if self.emission.memory:
            path = jnp.unravel_index(state, (self.graph.regimes,) * (self.emission.memory + 1))
            return self.emission.mean.reshape(self.graph.regimes, -1)[jnp.stack(path[1:])]  # type: ignore[attr-defined]
        shift, slopes = _companion(self.emission.linear(), _exog(row))
        shift, slopes = shift[state // self.graph.width], slopes[state // self.graph.width]
        # Doubling: the fixed point is the sum of slopes^n shift, where that converges.
        for _ in range(14):
            shift, slopes = shift + matmul(slopes, shift), matmul(slopes, slopes)
        return jnp.where(jnp.abs(slopes).max() < 1e-3, shift.reshape(zeros.shape), zeros)

    def simulate(self, key: Array, history: Array, summarise: Callable[[Array], Any]) -> tuple:
        first_key, key = jax.random.split(key)
        strata = (jnp.arange(FORECAST_PATHS) + jax.random.uniform(first_key)) / FORECAST_PATHS
        edges = jnp.cumsum(jnp.exp(self.log_first))
        states = jnp.searchsorted(edges, strata * edges[-1]).astype(jnp.int32)

        def step(carry: tuple, row: Rows, following: Rows, number: Array) -> tuple:
            states, histories = carry
            chain_key, row_key = jax.random.split(jax.random.fold_in(key, number))
            keys = jax.random.split(row_key, FORECAST_PATHS)
            y = jax.vmap(self._emit, (0, 0, 0, None))(keys, states, histories, row)
            y = jnp.where(jnp.isnan(row.y), y + 0 * history.sum(), row.y)  # NaN if a lag is
            states = self._next_state(
                jax.random.uniform(chain_key, states.shape), states, following
            )
            return (states, jax.vmap(pushed)(histories, y)), summarise(y)

        histories = jnp.broadcast_to(history, (FORECAST_PATHS, *history.shape))
        return self._regime_probs(), self._scan(step, (states, histories))

    def moments(self, key: Array, history: Array) -> tuple[Array, Any, Any]:
        """Regime probabilities, means and variances: exact, but for a user's own emission."""
        emission, probs = self.emission, self._regime_probs()
        if isinstance(emission, LinearEmission):
            return probs, *self._linear_moments(emission.linear(), history)
        if not emission.can_sample:
            return probs, None, None
        each = (
            None
            if emission.order
            else jax.vmap(lambda row: emission.moments(_exog(row)))(self.future)
        )
        if each is None:
            mean, variance = self.simulate(key, history, lambda y: (y.mean(0), y.var(0)))[1]
            return probs, mean, variance
        mean = einsum("hk,hkd->hd", probs, each[0])
        return probs, mean, einsum("hk,hkd->hd", probs, each[1] + (each[0] - mean[:, None]) ** 2)

    def _linear_moments(self, form: Linear, history: Array) -> tuple[Array, Array]:
        """Carry the stacked lags' first two moments jointly with the hidden state.

        They are kept about the overall mean, since a large level would cancel in the variance.
        """
        channels, each = history.shape[1], self.graph.to_states
        lags = history.ravel() if len(history) else jnp.zeros(channels)
        noise = each(form.noise.covariance())
        heavy = jnp.isinf(noise).any((1, 2))
        noise = jnp.where(heavy[:, None, None], 0, noise)
        by_row = self._state_probs()

        def step(carry: tuple, row: Rows, following: Rows, number: Array) -> tuple:
            centre, first, second = carry
            shift, slopes = map(each, _companion(form, _exog(row)))
            drawn = jnp.isnan(row.y)
            shift = shift.at[:, :channels].set(jnp.where(drawn, shift[:, :channels], row.y))
            slopes = slopes.at[:, :channels].multiply(drawn[:, None])
            probs, means = by_row[number], shift + matmul(slopes, centre)
            first = einsum("sij,sj->si", slopes, first)
            centre = matmul(probs, means) + first.sum(0)
            offset = means - centre
            cross = first[:, :, None] * offset[:, None]
            second = matmul(matmul(slopes, second), slopes.mT) + cross + cross.mT
            second += probs[:, None, None] * offset[:, :, None] * offset[:, None]
            second = second.at[:, :channels, :channels].add(
                probs[:, None, None] * noise * (drawn & drawn[:, None])
            )
            first += probs[:, None] * offset
            found = centre[:channels], jnp.diagonal(second.sum(0))[:channels]
            return (centre, self._push(first, following), self._push(second, following)), found

        zeros = jnp.zeros((self.graph.states, len(lags), len(lags)))
        mean, variance = self._scan(step, (lags, zeros[:, 0], zeros))
        unbounded = jnp.any((by_row > 0) & heavy, 1)
        unbounded = jnp.cumsum(unbounded) > 0 if len(history) else unbounded
        return mean, jnp.where(unbounded[:, None], jnp.inf, variance)


def _exog(row: Rows) -> Array:
    return jnp.zeros(0) if row.exog is None else row.exog


def _companion(form: Linear, exog: Array) -> tuple[Array, Array]:
    """Each regime's map of the stacked lags to the next row's: shift + slopes @ lags."""
    regimes, order, channels, _ = form.ar.shape
    size = max(order, 1) * channels
    slopes = jnp.broadcast_to(jnp.eye(size, k=-channels), (regimes, size, size))
    slopes = slopes.at[:, :channels, : order * channels].set(form.slopes()[..., : order * channels])
    shift = form.intercept + matmul(form.exog, exog)
    return jnp.pad(shift, ((0, 0), (0, size - channels))), slopes
