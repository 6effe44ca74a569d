"""The two filters. Both keep one Gaussian for each hidden state, and differ in when they merge."""

import dataclasses
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import lanewise
from jaxhmm.backend.numerics import UNROLLED, larger, log_sum_exp, select, total, zero_where
from jaxhmm.chains.graphs import Graph, log_add
from jaxhmm.inference.kalman import gaussians, lanes
from jaxhmm.inference.kalman.gaussians import Gaussians, Update
from jaxhmm.inference.kalman.lanes import NEW, OLD
from jaxhmm.systems.base import Assumptions, Equations

Method = Literal["kim", "imm"]
PANEL = 64  # lanes
FILLS_VECTORS = 20  # entries of a state, from which it is fastest one lane at a time


class Collapsed(NamedTuple):
    """After a row: each hidden state's probability, and its Gaussian."""

    log_probs: Array
    state: Gaussians
    started: Array


class StepInputs(NamedTuple):
    """Of one row."""

    equations: Equations
    log_transitions: Any
    log_first: Any  # flows that add up to the distribution of row 0's hidden state
    y: Any
    allowed: Any  # the regimes that its label leaves, if it has labels
    is_real: Any  # and not padding


class Series(NamedTuple):
    """The `StepInputs` of all rows. Each array is in one of the two, and `None` in the other."""

    common: StepInputs
    by_row: StepInputs

    def row(self, own: StepInputs) -> StepInputs:
        return eqx.combine(own, self.common)


class Step(NamedTuple):
    """All that a step worked out."""

    after: Collapsed
    log_predictive: Array
    equations: Equations  # of each Kalman step
    updates: Update
    # The merge: the log probability of each transition, its Gaussian, and what they became.
    log_flows: Array
    parts: Gaussians
    merged: Gaussians


@dataclasses.dataclass(frozen=True)
class Collapsing:
    graph: Graph
    method: Method
    assumptions: Assumptions

    def _log_flows(self, before: Collapsed, row: StepInputs) -> Array:
        return jnp.where(before.started, before.log_probs + row.log_transitions, row.log_first)

    def sources(self, before: Collapsed, row: StepInputs) -> tuple[Array, Gaussians, Equations]:
        """The weight, the start and the equations of each Kalman step."""
        log_flows, graph = self._log_flows(before, row), self.graph
        if self.method == "kim":
            return log_flows, before.state, row.equations
        log_probs, shares = gaussians.shares_of(graph, log_flows)
        equations = jax.tree.map(partial(lanes.by_state, graph), row.equations)
        return log_probs, gaussians.merged(graph, shares, before.state), equations

    def step(self, before: Collapsed, row: StepInputs) -> Step:
        graph, (logs, source, equations) = self.graph, self.sources(before, row)
        state, evidence, updates = gaussians.stepped(source, equations, row.y, self.assumptions)
        if (allowed := row.allowed) is not None:
            allowed = allowed if self.method == "kim" else lanes.by_state(graph, allowed)
            evidence = jnp.where(allowed, evidence, -np.inf)
        # Or an outlier's density would round the chain's part away.
        peak = _reduced(jnp.where(logs > -np.inf, evidence, -np.inf), larger)
        peak = jax.lax.stop_gradient(jnp.where(peak == -np.inf, 0, peak))
        is_blank, logs = _reduced(evidence == 0, jnp.logical_and), logs + (evidence - peak)
        if self.method == "kim":
            parts, log_flows = state, logs
            logs, shares = gaussians.shares_of(graph, log_flows)
            state = gaussians.merged(graph, shares, parts)
            merge = log_flows, parts, state
        else:
            merge = self._log_flows(before, row), before.state, source
        norm = _log_total(logs)
        after = Collapsed(logs - norm, state, jnp.ones_like(before.started))
        return Step(after, zero_where(is_blank, norm + peak), equations, updates, *merge)

    def run(self, first: Collapsed, series: Series, keep: bool) -> tuple[Collapsed, Array, Any]:
        """The last row's result, each row's log density and, with `keep`, each row's result."""

        def run(given: tuple[Collapsed, Series]) -> Any:
            first, series = given

            def advance(before: Collapsed, own: StepInputs) -> tuple[Collapsed, tuple]:
                step = self.step(before, row := series.row(own))
                after = select(row.is_real, step.after, before)
                return after, (step.log_predictive, after if keep else None)

            first = lanes.widened(advance, first, series.by_row)
            last, found = jax.lax.scan(
                jax.checkpoint(advance, prevent_cse=False), first, series.by_row
            )
            return last, *found

        # Larger ones take products and sums that are calls.
        is_small = lanes.is_small(first.state.mean) and self.graph.states <= UNROLLED
        panel = PANEL if len(first.state.mean) < FILLS_VECTORS else 1
        return lanewise.call(run, (first, series), repr((self, keep)), is_small, panel)


def _reduced(values: Array, combine: Any) -> Array:
    for axis in (OLD, NEW):
        values = jnp.expand_dims(total(values, combine, axis), axis)
    return values


def _log_total(logs: Array) -> Array:
    return (log_add(list(logs)) if len(logs) <= UNROLLED else log_sum_exp(logs))[None]
