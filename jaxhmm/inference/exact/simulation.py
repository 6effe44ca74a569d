"""Rows that have not been seen: samples, and the distribution of the rows ahead."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import if_any, matmul, select
from jaxhmm.core.distributions import Ask, of_running_sums
from jaxhmm.core.engine import FORECAST_PATHS
from jaxhmm.emissions.base import Emission, one_row
from jaxhmm.emissions.recursive.base import StateAsExog, variance_form
from jaxhmm.emissions.window import pushed
from jaxhmm.inference import partial_rows, predictive
from jaxhmm.inference.exact.autoregression import companion, mean_form
from jaxhmm.inference.exact.chain_ahead import ChainAhead, exog_of, next_rows, over_rows, rows_at
from jaxhmm.inference.exact.forward_backward.paths import draw_index, follow
from jaxhmm.inference.exact.gaps.ahead import LagMixture
from jaxhmm.inputs.series import Rows


class DrawInputs(NamedTuple):
    """What a row depends on, beside its regime."""

    history: Float[Array, "order channels"]
    recursion: Array | None  # the state of a recursive emission


class Simulation(NamedTuple):
    """A model about to make `rows`, the first `gap` of which are past and have some values."""

    emission: Emission
    chain: ChainAhead
    log_first: Float[Array, " states"]  # of the first row's hidden state, given its values
    past: DrawInputs
    rows: Rows
    gap: int = 0
    lags: LagMixture | None = None  # if `past` may lack some

    @property
    def is_memoryless(self) -> bool:
        return not self.emission.order and self.past.recursion is None

    def exog(self, past: DrawInputs, row: Rows) -> Array:
        if past.recursion is None:
            return exog_of(row)
        return StateAsExog.joined(row.exog, past.recursion)

    def regime(self, state: Array) -> Array:
        return state if self.emission.memory else state // self.chain.graph.width

    def _emit(self, key: Array, state: Array, past: DrawInputs, row: Rows) -> Array:
        drawn = self.emission.sample(key, self.regime(state), past.history, self.exog(past, row))
        return jnp.reshape(drawn, row.y.shape).astype(past.history.dtype)

    def _after(self, past: DrawInputs, y: Array, row: Rows) -> DrawInputs:
        recursion = past.recursion
        if isinstance(self.emission, StateAsExog):
            recursion = self.emission.emission._after(recursion, row._replace(y=y), past.history)  # type: ignore[arg-type]
        return DrawInputs(pushed(past.history, y), recursion)

    def _with_lags(self, key: Array, states: Array) -> tuple[Array, Array]:
        """The first row's hidden `states` and their lags. If any is missing, both are drawn."""
        history, lags, graph = self.past.history, self.lags, self.chain.graph
        known = states, jnp.broadcast_to(history, (len(states), *history.shape))
        if lags is None:
            return known

        def drawn() -> tuple[Array, Array]:
            pair_key, lag_key = jax.random.split(jax.random.fold_in(key, 1))
            pairs = _stratified(pair_key, lags.pairs.ravel(), len(states))
            histories = lags.histories(lag_key, graph, pairs // graph.regimes)
            return select(lags.is_uncertain, (graph.successors().ravel()[pairs], histories), known)

        return if_any(lags.is_uncertain, drawn, lambda: known)

    def sample(self, key: Array, started: Any) -> tuple[Int[Array, " rows"], Array]:
        """A series that has not `started` takes its lags from the model."""
        first_key, chain_key, row_key = jax.random.split(key, 3)
        state = draw_index(jnp.exp(self.log_first), jax.random.uniform(first_key))
        drawn, history = (each[0] for each in self._with_lags(first_key, state[None]))
        state = jnp.where(started, drawn, state)
        uniforms, graph = jax.random.uniform(chain_key, self.rows.y.shape[:1]), self.chain.graph

        def advance(state: Array, item: tuple[Array, Rows]) -> Array:
            return self.chain.next_state(item[0], state, item[1])

        later = follow(advance, state, (uniforms, next_rows(self.rows)), graph.states)
        states = jnp.concatenate([state[None], later[:-1]])
        keys, past = jax.random.split(row_key, len(states)), self.past
        if self.is_memoryless:
            y = jax.vmap(self._emit, (0, 0, None, 0))(keys, states, past, self.rows)
            return states // graph.width, y

        def emit(past: DrawInputs, item: tuple) -> tuple[DrawInputs, Array]:
            y = self._emit(item[0], item[1], past, item[2])
            return self._after(past, y, item[2]), y

        history = jnp.where(started, history, self._resting_history(state))
        y = jax.lax.scan(emit, past._replace(history=history), (keys, states, self.rows))[1]
        return states // graph.width, jnp.where(started & jnp.isnan(history).any(), jnp.nan, y)

    def _resting_history(self, state: Array) -> Array:
        """Row 0's lags: the mean of its regime, or zeros if that has none."""
        emission, graph = self.emission, self.chain.graph
        if not emission.order or (form := mean_form(emission)) is None:
            return emission.first_lags()
        if emission.memory:
            path = jnp.unravel_index(state, (graph.regimes,) * (emission.memory + 1))
            return emission.mean.reshape(graph.regimes, -1)[jnp.stack(path[1:])]  # type: ignore[attr-defined]
        shift, slopes = companion(form, exog_of(rows_at(self.rows, 0)))
        shift, slopes = shift[state // graph.width], slopes[state // graph.width]
        # Doubling: the fixed point is the sum of slopes^n shift, where that converges.
        for _ in range(14):
            shift, slopes = shift + matmul(slopes, shift), matmul(slopes, slopes)
        return jnp.where(jnp.abs(slopes).max() < 1e-3, shift.reshape(self.past.history.shape), 0)

    def paths(self, key: Array, count: int, summarise: Callable[..., Any]) -> Any:
        """`summarise(y, states, pasts, row)` of each row after the gap, stacked."""
        first_key, key = jax.random.split(key)
        states = _stratified(first_key, jnp.exp(self.log_first), count)
        pasts = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), self.past)
        states, histories = self._with_lags(first_key, states)
        pasts = pasts._replace(history=histories)
        unknown = 0 * histories[0].sum()  # NaN if a lag is

        def moved(
            key: Array, states: Array, pasts: DrawInputs, y: Array, row: Rows, to: Rows
        ) -> tuple:
            states = self.chain.next_state(jax.random.uniform(key, states.shape), states, to)
            return states, jax.vmap(self._after, (0, 0, None))(pasts, y, row)

        def bridge(
            carry: tuple[Array, DrawInputs], row: Rows, following: Rows, number: Array
        ) -> tuple:
            chain_key, row_key, pick_key = jax.random.split(jax.random.fold_in(key, number), 3)
            if variance_form(self.emission) is not None:
                logs = jax.vmap(self._log_density, (0, 0, None))(*carry, row)
                picked = _stratified(pick_key, jax.nn.softmax(jnp.where(number, logs, 0)), count)
                carry = jax.tree.map(lambda array: array[picked], carry)

            def complete(key: Array, state: Array, past: DrawInputs) -> Array:
                given = self.regime(state), row.y, past.history, self.exog(past, row)
                return partial_rows.completed(self.emission, key, *given)

            y = jax.vmap(complete)(jax.random.split(row_key, count), *carry)
            return moved(chain_key, *carry, y, row, following), None

        def step(
            carry: tuple[Array, DrawInputs], row: Rows, following: Rows, number: Array
        ) -> tuple:
            chain_key, row_key = jax.random.split(jax.random.fold_in(key, number))
            keys = jax.random.split(row_key, count)
            y = jax.vmap(self._emit, (0, 0, 0, None))(keys, *carry, row) + unknown
            return moved(chain_key, *carry, y, row, following), summarise(y, *carry, row)

        carry: Any = states, pasts
        if self.gap:
            carry = over_rows(bridge, carry, self.rows, slice(self.gap))[0]
        return over_rows(step, carry, self.rows, slice(self.gap, None))[1]

    def _log_density(self, state: Array, past: DrawInputs, row: Rows) -> Array:
        table = self.emission.log_table(one_row(row.y, past.history, self.exog(past, row)))
        return table[self.regime(state), 0]

    def state_probs(self) -> Float[Array, "horizon states"]:
        return self.chain.state_probs(jnp.exp(self.log_first), self.rows)[self.gap :]

    def _exactly(self, key: Array, ask: Ask, count: int | None = None) -> Any:
        """`ask` of the first rows, as long as they depend on no row that is yet to be drawn."""
        probs, rows = self.state_probs()[:count], rows_at(self.rows, slice(count))
        if self.past.recursion is not None:
            rows = rows._replace(exog=self.exog(self.past, rows_at(rows, 0))[None])
        probs = probs if self.emission.memory else self.chain.by_regime(probs)
        return predictive.each_row(
            self.emission, probs, rows, self.past.history, key, ask, FORECAST_PATHS
        )

    def refined(
        self, key: Array, ask: Ask, simulated: Callable[[], Any], summed: bool = False
    ) -> Any:
        """Exact answers for the rows that have them, and `simulated` ones for the rest."""
        if self.gap:
            return simulated()
        uncertain: Any = self.lags is not None and self.lags.is_uncertain
        if (self.is_memoryless and not summed) or len(self.rows.y) == 1:
            exact = self._exactly(key, ask)
            if self.lags is None:
                return exact
            return if_any(uncertain, lambda: select(uncertain, simulated(), exact), lambda: exact)

        def with_first(rest: Array, own: Array) -> Array:
            return rest.at[:1].set(jnp.where(uncertain, rest[:1], own))

        return jax.tree.map(with_first, simulated(), self._exactly(key, ask, 1))

    def simulate(self, key: Array, summarise: Callable[[Array], Any], count: int) -> tuple:
        probs = self.chain.by_regime(self.state_probs())
        return probs, self.paths(key, count, lambda y, *_: summarise(y))

    def ahead(self, key: Array, ask: Ask, summed: bool) -> Any:
        def simulated() -> Any:
            if summed:
                return of_running_sums(self.paths(key, FORECAST_PATHS, lambda y, *_: y), ask)
            draws = partial(predictive.as_draws, self.emission)
            return self.paths(key, FORECAST_PATHS, lambda y, *_: ask(draws(y)))

        exact = predictive.has_cdf(self.emission, self.exog(self.past, rows_at(self.rows, 0)))
        return self.refined(key, ask, simulated, summed) if exact else simulated()


def _stratified(key: Array, probs: Float[Array, " choices"], count: int) -> Int[Array, " count"]:
    strata, edges = (jnp.arange(count) + jax.random.uniform(key)) / count, jnp.cumsum(probs)
    return jnp.searchsorted(edges, strata * edges[-1]).astype(jnp.int32)
