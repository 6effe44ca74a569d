"""The exact engine: a chain and an emission, filtered by summing over their hidden states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import float_dtype, gated, larger, matmul, safe_log, total, zero_where
from jaxhmm.chains.base import Chain
from jaxhmm.chains.graphs import Graph, Paths
from jaxhmm.core.distributions import Ask
from jaxhmm.core.engine import FORECAST_PATHS, Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.recursive.base import RecursiveEmission, StateAsExog, variance_form
from jaxhmm.emissions.window import Window, history_after, pushed
from jaxhmm.inference import edges, predictive, rounding
from jaxhmm.inference.exact import gradient, moments
from jaxhmm.inference.exact.chain_ahead import ChainAhead, rows_at
from jaxhmm.inference.exact.forward_backward import outputs, solve
from jaxhmm.inference.exact.forward_backward.evidence import Trellis, log_transitions_of
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, ScaledSemiring
from jaxhmm.inference.exact.forward_backward.solve import Mixing, Request
from jaxhmm.inference.exact.simulation import DrawInputs, Simulation
from jaxhmm.inputs.series import Rows


class ExactBelief(Block):
    log_probs: Float[Array, " states"]  # of the last row's hidden state; before any, of row 0's
    started: Bool[Array, ""]
    history: Float[Array, "order channels"]  # the last rows, newest first
    recursion: Array | None = None  # a recursive emission's state, for the next row


class ExactEngine(Engine):
    chain: Chain
    emission: Emission
    mixing: Mixing = eqx.field(static=True)

    @property
    def graph(self) -> Graph:
        memory = self.emission.memory
        return Paths(self.chain.n_regimes, memory) if memory else self.chain.graph()

    def request(self, *wanted: str) -> Request:
        semiring = ScaledSemiring(self.graph) if self.mixing == "dense" else LogSemiring(self.graph)
        return Request(frozenset(wanted), semiring, self.mixing)

    def log_transitions(self, row: Rows) -> Float[Array, "states regimes 1"]:
        """The transitions into `row`."""
        covariates = None if row.covariates is None else row.covariates[:, None]
        return log_transitions_of(self.chain, LogSemiring(self.graph), covariates)

    def _log_initial(self, covariates: Array | None) -> Float[Array, " states"]:
        # The regimes before row 0 can be any: the rows that depend on them carry no evidence.
        logs = self.chain.log_initial(covariates)
        return self.graph.entered(logs) if self.emission.memory else logs

    def log_prior(self, belief: ExactBelief, row: Rows) -> Float[Array, " states"]:
        """The distribution of `row`'s hidden state, given the rows before it."""
        if self.mixing == "dense":
            moved = safe_log(matmul(jnp.exp(belief.log_probs), self.chain.transition))  # type: ignore[attr-defined]
        else:
            # No transition leads into row 0, so its covariates need not suit one.
            own = self if row.covariates is None else gated(belief.started, self)
            logs = LogSemiring(self.graph)
            moved = logs.push(belief.log_probs[:, None], own.log_transitions(row))[:, 0]
        first = belief.log_probs
        if row.covariates is not None:
            first = gated(~belief.started, self)._log_initial(row.covariates)
        return jnp.where(belief.started, moved, first)

    def problem(self, belief: ExactBelief, rows: Rows, length: Length) -> Trellis:
        """In it, a recursive emission has become a stateless one with more regressors."""
        return self._posed(belief, rows, length)[0]

    def _stateless(self, belief: ExactBelief) -> Emission:
        if belief.recursion is None:
            return self.emission
        return StateAsExog(self.emission, belief.recursion.shape)  # type: ignore[arg-type]

    def _posed(
        self, belief: ExactBelief, rows: Rows, length: Length | int
    ) -> tuple[Trellis, Rows, Array | None]:
        """The problem; its rows, with a first one that adds no evidence left whole; and the
        emission's state after them."""
        emission, state, scored = self.emission, belief.recursion, rows
        if isinstance(emission, RecursiveEmission) and state is not None:
            states = state[None]
            if len(rows.y) > 1:
                window = Window.for_recursion(rows, belief.history)
                states = jnp.moveaxis(emission._states(state, window), -1, 0)
            history = history_after(belief.history, rows.y, length - 1)
            after = emission._after(states[length - 1], rows_at(rows, length - 1), history)
            state = jnp.where(length > 0, after, state)
            scored = rows = rows._replace(exog=StateAsExog.joined(rows.exog, states, 1))
            if emission.conditions_on_first_row:
                counts = belief.started | (jnp.arange(len(rows.y)) > 0)
                scored = rows._replace(exog=jnp.where(counts[:, None], rows.exog, jnp.nan))
        given = belief.history, self.log_prior(belief, rows_at(rows, 0)), jnp.asarray(length)
        return Trellis(self.chain, self._stateless(belief), scored, *given), rows, state

    def init(self, key: Array | None = None) -> ExactBelief:
        unknown = jnp.zeros(self.graph.states, float_dtype())
        log_probs = unknown if self.chain.n_covariates else self._log_initial(None)
        emission = self.emission
        state = emission._first_state() if isinstance(emission, RecursiveEmission) else None
        return ExactBelief(log_probs, jnp.zeros((), bool), emission.blank_history(), state)

    def step(self, belief: ExactBelief, row: Rows) -> tuple[ExactBelief, Estimate]:
        graph, rows = self.graph, jax.tree.map(lambda array: array[None], row)
        problem, _, state = self._posed(belief, rows, 1)
        table = graph.to_states(problem.emission.log_evidence(problem.rows, belief.history)[0][0])
        table = jnp.where(graph.to_states(row.allowed(graph.regimes)), table, -np.inf)
        logs, peak = LogSemiring(graph), jax.lax.stop_gradient(total(table, larger))
        log_probs, norm = logs.absorb(problem.log_prior, logs.divide(table, peak))
        after = ExactBelief(log_probs, jnp.ones((), bool), pushed(belief.history, row.y), state)
        term = zero_where(outputs.is_blank(table), norm + peak)
        return after, Estimate(graph.to_regimes(jnp.exp(log_probs), total), term)

    def _run(self, probs: str, belief: ExactBelief, rows: Rows, length: Length) -> tuple:
        problem, _, state = self._posed(belief, rows, length)
        found = solve.infer(self.request(probs, "terms", "final"), problem)
        history = history_after(belief.history, rows.y, length)
        after = ExactBelief(found["final"], jnp.ones((), bool), history, state)
        return after, Estimate(found[probs], found["terms"])

    def filter(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("filtered", belief, rows, length)

    def smooth(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("smoothed", belief, rows, length)

    def log_likelihood(self, belief: ExactBelief, rows: Rows, length: Length) -> Array:
        problem = self.problem(belief, rows, length)._replace(prior=self._plain_prior(belief))
        return gradient.log_likelihood(problem, request=self.request())

    def log_likelihood_to_edges(self, belief: ExactBelief, rows: Rows, length: Length) -> Array:
        return edges.log_likelihood(self, belief, rows, length)

    def _plain_prior(self, belief: ExactBelief) -> Float[Array, " states"] | None:
        """`log_prior` without logs, for a chain whose `initial` may hold zeros."""
        chain: Any = self.chain
        if not chain.by_matrix or chain.initial is None:
            return None
        graph, transitions = self.graph, self.graph.to_states(chain.transition)
        later = graph.merge(jnp.exp(belief.log_probs)[:, None] * transitions, total, 0.0)
        return jnp.where(belief.started, later, graph.entered(chain.initial, 0.0))

    @property
    def shows_infinity(self) -> bool:
        return type(self.emission) is Gaussian

    @property
    def draws_for_moments(self) -> bool:
        if (form := variance_form(self.emission)) is not None:
            return form.signs_differ or self.emission.order > 0
        return isinstance(self.emission, RecursiveEmission)

    def noise(self) -> Array | None:
        return self.emission.noise()

    def loses_rows(self, belief: ExactBelief, rows: Rows, length: Length) -> Bool[Array, ""]:
        return rounding.loses_rows(self.emission, rows, belief.history, length)

    def log_predicted(self, problem: Trellis) -> tuple[Array, Float[Array, "rows states"]]:
        """Each row's log density, and its hidden state's distribution, given the rows before."""
        found = solve.infer(self.request("log_states", "terms"), problem)
        logs, covariates = LogSemiring(self.graph), problem.rows.covariates
        into = log_transitions_of(
            self.chain, logs, None if covariates is None else covariates[1:].T
        )
        later = logs.push(found["log_states"][:-1].T, into).T
        return found["terms"], jnp.concatenate([problem.log_prior[None], later])

    def one_step(
        self, belief: ExactBelief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        problem, rows, _ = self._posed(belief, rows, length)
        terms, logs = self.log_predicted(problem)
        probs = self.graph.to_regimes(jnp.exp(logs).T, total).T
        each = jnp.exp(logs) if self.emission.memory else probs
        found = predictive.each_row(problem.emission, each, rows, belief.history, key, ask)
        return Estimate(probs, terms), found

    def with_gap(self, belief: ExactBelief, gap: Rows) -> "GapBelief":
        return GapBelief(belief, gap)

    def _simulation(self, belief: "ExactBelief | GapBelief", future: Rows) -> Simulation:
        rows = future
        if isinstance(belief, GapBelief):
            rows = jax.tree.map(_joined, belief.gap, future)
            belief = belief.before
        log_first = self.step(belief, rows_at(rows, 0))[0].log_probs
        chain = ChainAhead(self.graph, self.log_transitions)
        past, gap = DrawInputs(belief.history, belief.recursion), len(rows.y) - len(future.y)
        return Simulation(self._stateless(belief), chain, log_first, past, rows, gap)

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        return self._simulation(self.init(), future).sample(key, False)

    def sample_from(self, belief: ExactBelief, key: Array, future: Rows) -> tuple[Array, Array]:
        return self._simulation(belief, future).sample(key, belief.started)

    def simulate(
        self,
        belief: ExactBelief,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Array, Any]:
        return self._simulation(belief, future).simulate(key, summarise, count)

    def ahead(self, belief: ExactBelief, future: Rows, key: Array, ask: Ask) -> Any:
        return self._asked(belief, future, key, ask, summed=False)

    def summed(self, belief: ExactBelief, future: Rows, key: Array, ask: Ask) -> Any:
        return self._asked(belief, future, key, ask, summed=True)

    def _asked(self, belief: ExactBelief, future: Rows, key: Array, ask: Ask, summed: bool) -> Any:
        simulation = self._simulation(belief, future)
        if moments.is_normal(simulation) and (found := moments.moments(simulation, key, summed)):
            return moments.as_normal(found, key, ask)
        return simulation.ahead(key, ask, summed)

    def moments(self, belief: ExactBelief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        found = moments.moments(self._simulation(belief, future), key)
        return found or super().moments(belief, future, key)

    def summed_moments(self, belief: ExactBelief, future: Rows, key: Array) -> tuple[Array, Array]:
        found = moments.moments(self._simulation(belief, future), key, summed=True)
        return found[1:] if found else super().summed_moments(belief, future, key)


class GapBelief(NamedTuple):
    """What only a forecast can start from."""

    before: ExactBelief
    gap: Rows


def _joined(*arrays: Array) -> Array:
    return jnp.concatenate(arrays)
