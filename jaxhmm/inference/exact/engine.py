"""The exact engine: a chain and an emission, filtered by summing over their hidden states."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import (
    float_dtype,
    gated,
    if_any,
    larger,
    matmul,
    safe_log,
    total,
    zero_where,
)
from jaxhmm.chains.base import Chain, transitions_into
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
from jaxhmm.inference.exact.forward_backward.evidence import Trellis, labelled, log_transitions_of
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, ScaledSemiring
from jaxhmm.inference.exact.forward_backward.solve import Mixing, Request
from jaxhmm.inference.exact.gaps import filtering, smoothing
from jaxhmm.inference.exact.gaps.ahead import LagMixture, PairPredictions
from jaxhmm.inference.exact.gaps.filtering import Filtering, GapFilter, UnknownLags
from jaxhmm.inference.exact.gaps.parts import Scoring, linear_parts
from jaxhmm.inference.exact.simulation import DrawInputs, Simulation
from jaxhmm.inputs.lag_gaps import Gaps
from jaxhmm.inputs.series import Rows


class ExactBelief(Block):
    log_probs: Float[Array, " states"]  # of the last row's hidden state; before any, of row 0's
    started: Bool[Array, ""]
    history: Float[Array, "order channels"]  # the last rows, newest first
    recursion: Array | None = None  # a recursive emission's state, for the next row
    unknown: UnknownLags | None = None  # if the emission has an autoregression

    @property
    def in_gap(self) -> Any:
        """For `lag_gaps`. A belief that an earlier release saved has none yet."""
        return self.unknown is not None and self.unknown.in_gap


class ExactEngine(Engine):
    chain: Chain
    emission: Emission
    mixing: Mixing = eqx.field(static=True)
    gaps: Gaps = eqx.field(static=True, default="unknown", kw_only=True)

    def for_gaps(self, gaps: Gaps) -> Self:
        return self if gaps == self.gaps else dataclasses.replace(self, gaps=gaps)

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

    def log_transitions_into(self, rows: Rows, started: Array) -> Float[Array, "#rows states _"]:
        logs = self.graph.to_states(transitions_into(self.chain, rows, started))
        return jnp.moveaxis(logs, -1, 0)

    def _log_initial(self, covariates: Array | None) -> Float[Array, " states"]:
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
        return jnp.where(belief.started, moved, self.log_first(belief, row.covariates))

    def log_first(self, belief: ExactBelief, covariates: Array | None) -> Float[Array, " states"]:
        """The distribution of row 0's hidden state, unless `belief` has started."""
        if covariates is None:
            return belief.log_probs
        return gated(~belief.started, self)._log_initial(covariates)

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
        return self.upgraded(
            ExactBelief(log_probs, jnp.zeros((), bool), emission.blank_history(), state)
        )

    def upgraded(self, belief: Any) -> Any:
        if getattr(belief, "unknown", True) is not None or not linear_parts(self.emission):
            return belief
        return belief.replace(unknown=self._known(belief.history))

    def _known(self, history: Array) -> UnknownLags | None:
        if not linear_parts(self.emission):
            return None
        return UnknownLags.after(self.emission, self.graph.states, history)

    def either(
        self,
        given: tuple[ExactBelief, Rows, Any],
        through_gaps: Callable[[], Any],
        complete: Callable[[], Any],
    ) -> Any:
        """The first function if a lag is missing in or after the `given` rows; else the second."""
        belief, rows, length = given
        if belief.unknown is None or self.gaps == "none":
            return complete()
        if self.gaps == "some":
            return through_gaps()
        real = jnp.arange(len(rows.y))[:, None] < length
        values = jax.lax.stop_gradient(jnp.where(real, rows.y, 0))
        return if_any(belief.unknown.in_gap | jnp.isnan(values.sum()), through_gaps, complete)

    def through_gaps(
        self, belief: ExactBelief, rows: Rows, length: Any, *wanted: str
    ) -> tuple[Filtering, Scoring]:
        """The `wanted` fields of the filter that carries missing lags, and which values count."""
        assert belief.unknown is not None
        scoring = Scoring.of(self.emission, rows, belief.history, belief.unknown.waiting)
        series = filtering.laid_out(self, belief, rows, length, scoring)
        return GapFilter(self.graph, wanted).run(series), scoring

    def _after_gaps(
        self, belief: ExactBelief, rows: Rows, length: Any, *wanted: str
    ) -> tuple[ExactBelief, Filtering]:
        found, scoring = self.through_gaps(belief, rows, length, "log_states", "lags", *wanted)
        in_gap = scoring.in_gap[length]
        lags = jax.tree.map(lambda array: jnp.where(in_gap, array, 0), found.lags)
        unknown = UnknownLags(in_gap, scoring.waiting[length], *zip(*lags, strict=True))
        history = history_after(belief.history, rows.y, length)
        return ExactBelief(found.log_states[-1], jnp.ones((), bool), history, None, unknown), found

    def to_regimes(self, probs: Float[Array, "rows states"]) -> Float[Array, "rows regimes"]:
        return self.graph.to_regimes(probs.T, total).T

    def step(self, belief: ExactBelief, row: Rows) -> tuple[ExactBelief, Estimate]:
        return self.step_with_evidence(belief, row)[:2]

    def step_with_evidence(self, belief: ExactBelief, row: Rows) -> tuple[Any, Estimate, Array]:
        """Also what the row says of each transition into it, beyond the state that it leads to."""
        graph, rows = self.graph, jax.tree.map(lambda array: array[None], row)

        def through_gaps() -> tuple[ExactBelief, Array, Array]:
            after, found = self._after_gaps(belief, rows, 1, "terms", "evidence")
            return after, found.terms[0], found.evidence[0]

        def complete() -> tuple[ExactBelief, Array, Array]:
            problem, _, state = self._posed(belief, rows, 1)
            table = problem.emission.log_evidence(problem.rows, belief.history)[0][0]
            table = labelled(graph, table[:, None], rows.labels)[:, 0]
            logs, peak = LogSemiring(graph), jax.lax.stop_gradient(total(table, larger))
            log_probs, norm = logs.absorb(problem.log_prior, logs.divide(table, peak))
            history = pushed(belief.history, row.y)
            after = ExactBelief(log_probs, jnp.ones((), bool), history, state, self._known(history))
            nothing = jnp.zeros((graph.states, graph.regimes), norm.dtype)
            return after, zero_where(outputs.is_blank(table), norm + peak), nothing

        after, term, evidence = self.either((belief, rows, 1), through_gaps, complete)
        return after, Estimate(graph.to_regimes(jnp.exp(after.log_probs), total), term), evidence

    def _run(self, probs: str, belief: ExactBelief, rows: Rows, length: Length) -> tuple:
        def through_gaps() -> tuple[ExactBelief, Estimate]:
            wanted = "terms", *["shares"] * (probs == "smoothed")
            after, found = self._after_gaps(belief, rows, length, *wanted)
            each = jnp.exp(found.log_states)
            if probs == "smoothed":
                each = smoothing.smoothed(self.graph, found, length)[0]
            return after, Estimate(self.to_regimes(each), found.terms)

        def complete() -> tuple[ExactBelief, Estimate]:
            problem, _, state = self._posed(belief, rows, length)
            found = solve.infer(self.request(probs, "terms", "final"), problem)
            history = history_after(belief.history, rows.y, length)
            unknown = self._known(history)
            after = ExactBelief(found["final"], jnp.ones((), bool), history, state, unknown)
            return after, Estimate(found[probs], found["terms"])

        return self.either((belief, rows, length), through_gaps, complete)

    def filter(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("filtered", belief, rows, length)

    def smooth(self, belief: ExactBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return self._run("smoothed", belief, rows, length)

    def log_likelihood(self, belief: ExactBelief, rows: Rows, length: Length) -> Array:
        def complete() -> Array:
            problem = self.problem(belief, rows, length)._replace(prior=self._plain_prior(belief))
            return gradient.log_likelihood(problem, request=self.request())

        def through_gaps() -> Array:
            return self.through_gaps(belief, rows, length, "terms")[0].terms.sum()

        return self.either((belief, rows, length), through_gaps, complete)

    def log_likelihood_to_edges(self, belief: ExactBelief, rows: Rows, length: Length) -> Array:
        given = belief, rows, length
        # Without gaps, the smoother gives the derivatives at a transition matrix's zeros.
        return self.either(
            given,
            lambda: edges.log_likelihood(self.for_gaps("some"), *given, self.mixing != "dense"),
            lambda: edges.log_likelihood(self.for_gaps("none"), *given),
        )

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

    def each_row(
        self, belief: ExactBelief, rows: Rows, length: Length, ask: Callable[..., Any] | None
    ) -> tuple[Estimate, Any]:
        """Each row given the rows before it: its regimes and its log density, and what is asked.

        `ask(emission, probs, rows, history)` returns arrays of shape (rows, ..., channels).
        """
        problem, whole_rows, _ = self._posed(belief, rows, length)
        graph, into = self.graph, self.log_transitions_into(rows, belief.started)

        def answers(found: dict[str, Array]) -> tuple[Estimate, Any]:
            moves = jnp.moveaxis(into[len(into) > 1 :], 0, -1)
            later = LogSemiring(graph).push(found["log_states"][:-1].T, moves).T
            each = jnp.exp(jnp.concatenate([problem.log_prior[None], later]))
            estimate = Estimate(probs := self.to_regimes(each), found["terms"])
            given = each if self.emission.memory else probs, whole_rows, belief.history
            return estimate, ask and ask(problem.emission, *given)

        def through_gaps() -> tuple[Estimate, Any]:
            wanted = "log_states", "terms", *["predictions"] * (ask is not None)
            found, scoring = self.through_gaps(belief, rows, length, *wanted)
            estimate, exact = answers(found._asdict())
            if ask is None:
                return estimate, None
            pairs = PairPredictions(self.emission)
            before = jnp.concatenate([belief.log_probs[None], found.log_states[:-1]])
            flows = jnp.exp(before[..., None] + into)
            probs, exog = pairs.inputs(graph, flows, found.predictions, rows.exog)
            near = ask(pairs, probs, rows._replace(exog=exog), pairs.blank_history())
            lacks_lag = jnp.isnan(Window.of(rows, belief.history).unmasked()[1]).any((0, 1))
            chosen = lacks_lag[:, None] & (scoring.waiting[:-1] == 0) & pairs.predicted

            def choose(near: Array, exact: Array) -> Array:
                return jnp.where(jnp.expand_dims(chosen, range(1, near.ndim - 1)), near, exact)

            return estimate, jax.tree.map(choose, near, exact)

        def complete() -> tuple[Estimate, Any]:
            return answers(solve.infer(self.request("log_states", "terms"), problem))

        return self.either((belief, rows, length), through_gaps, complete)

    def one_step(
        self, belief: ExactBelief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        return self.each_row(belief, rows, length, partial(predictive.each_row, key=key, ask=ask))

    def with_gap(self, belief: ExactBelief, gap: Rows) -> "GapBelief":
        return GapBelief(belief, gap)

    def _simulation(self, belief: "ExactBelief | GapBelief", future: Rows) -> Simulation:
        rows = future
        if isinstance(belief, GapBelief):
            rows = jax.tree.map(_joined, belief.gap, future)
            belief = belief.before
        log_first = self.for_gaps("none").step(belief, rows_at(rows, 0))[0].log_probs
        chain = ChainAhead(self.graph, self.log_transitions)
        past, gap = DrawInputs(belief.history, belief.recursion), len(rows.y) - len(future.y)
        lags = None
        if belief.unknown is not None and self.gaps != "none":
            into = self.log_transitions_into(rows_at(rows, slice(1)), belief.started)[0]
            pairs = jnp.exp(belief.log_probs[:, None] + into)
            lags = LagMixture.of(self.emission, pairs, belief.history, belief.unknown)
        return Simulation(self._stateless(belief), chain, log_first, past, rows, gap, lags)

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        return self.for_gaps("none")._simulation(self.init(), future).sample(key, False)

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
