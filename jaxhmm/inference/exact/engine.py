"""The exact engine: a chain and an emission, filtered by summing over their hidden states."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import float_dtype, larger, matmul, safe_log, total
from jaxhmm.chains.base import Chain
from jaxhmm.chains.graphs import Graph, Paths
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.engine import Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.window import history_after, pushed
from jaxhmm.inference.exact import gradient, simulation
from jaxhmm.inference.exact.forward_backward import outputs, solve
from jaxhmm.inference.exact.forward_backward.evidence import Problem, log_transitions_of
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, ScaledSemiring
from jaxhmm.inference.exact.forward_backward.solve import Mixing, Request
from jaxhmm.inputs.series import Rows


class ExactBelief(Block):
    log_probs: Float[Array, " states"]  # of the last row's hidden state; before any, of row 0's
    started: Bool[Array, ""]
    history: Float[Array, "order channels"]  # the last rows, newest first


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
            moved = LogSemiring(self.graph).push(
                belief.log_probs[:, None], self.log_transitions(row)
            )[:, 0]
        first = belief.log_probs if row.covariates is None else self._log_initial(row.covariates)
        return jnp.where(belief.started, moved, first)

    def problem(self, belief: ExactBelief, rows: Rows, length: Length) -> Problem:
        log_prior = self.log_prior(belief, jax.tree.map(lambda array: array[0], rows))
        return Problem(self.chain, self.emission, rows, belief.history, log_prior, length)

    def init(self, key: Array | None = None) -> ExactBelief:
        unknown = jnp.zeros(self.graph.states, float_dtype())
        log_probs = unknown if self.chain.n_covariates else self._log_initial(None)
        return ExactBelief(log_probs, jnp.zeros((), bool), self.emission.blank_history())

    def step(self, belief: ExactBelief, row: Rows) -> tuple[ExactBelief, Estimate]:
        graph, rows = self.graph, jax.tree.map(lambda array: array[None], row)
        table = graph.to_states(self.emission.log_evidence(rows, belief.history)[0][0])
        table = jnp.where(graph.to_states(row.allowed(graph.regimes)), table, -np.inf)
        logs, peak = LogSemiring(graph), jax.lax.stop_gradient(total(table, larger))
        log_probs, norm = logs.absorb(self.log_prior(belief, row), logs.divide(table, peak))
        after = ExactBelief(log_probs, jnp.ones((), bool), pushed(belief.history, row.y))
        term = outputs.zero_where(outputs.is_blank(table), norm + peak)
        return after, Estimate(graph.to_regimes(jnp.exp(log_probs), total), term)

    def _run(self, probs: str, belief: ExactBelief, rows: Rows, length: Length) -> tuple:
        request = self.request(probs, "terms", "final")
        found = solve.infer(request, self.problem(belief, rows, length))
        history = history_after(belief.history, rows.y, length)
        after = ExactBelief(found["final"], jnp.ones((), bool), history)
        return after, Estimate(found[probs], found["terms"])

    def filter(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("filtered", belief, rows, length)

    def smooth(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("smoothed", belief, rows, length)

    def log_likelihood(self, belief: ExactBelief, rows: Rows, length: Length) -> Array:
        problem = self.problem(belief, rows, length)._replace(prior=self._plain_prior(belief))
        return gradient.log_likelihood(problem, request=self.request())

    def _plain_prior(self, belief: ExactBelief) -> Float[Array, " states"] | None:
        """`log_prior` without logs, for a chain whose `initial` may hold zeros."""
        if not isinstance(self.chain, MarkovChain) or self.chain.initial is None:
            return None
        graph, transitions = self.graph, self.graph.to_states(self.chain.transition)
        later = graph.merge(jnp.exp(belief.log_probs)[:, None] * transitions, total, 0.0)
        return jnp.where(belief.started, later, graph.entered(self.chain.initial, 0.0))

    @property
    def shows_infinity(self) -> bool:
        return type(self.emission) is Gaussian

    def noise(self) -> Array | None:
        return self.emission.noise()

    def _simulation(self, belief: ExactBelief, future: Rows) -> simulation.Simulation:
        log_first = self.step(belief, jax.tree.map(lambda array: array[0], future))[0].log_probs
        return simulation.Simulation(
            self.emission, self.graph, self.log_transitions, log_first, future
        )

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        return self._simulation(self.init(), future).sample(key)

    def simulate(
        self, belief: ExactBelief, future: Rows, key: Array, summarise: Callable[[Array], Any]
    ) -> tuple[Array, Any]:
        return self._simulation(belief, future).simulate(key, belief.history, summarise)

    def moments(self, belief: ExactBelief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        return self._simulation(belief, future).moments(key, belief.history)
