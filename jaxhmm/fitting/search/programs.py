"""The compiled parts of a search: set it up, advance it, and read off its result.

Each takes a first axis of fits. The host calls `advance` again and again, so that it can show
progress and hear Ctrl-C; under a caller's trace, `whole` does all three.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import map_in_batches
from jaxhmm.emissions.linear import gaps
from jaxhmm.fitting.likelihood import in_precision, log_likelihood
from jaxhmm.fitting.rows import Padded
from jaxhmm.fitting.search import multistart
from jaxhmm.fitting.search.excerpt import excerpt
from jaxhmm.fitting.search.multistart import Budget, Multistart
from jaxhmm.fitting.specification import Constants, FitInputs, Outcome, Specification

WIDE_ROW = 16
UNBOUNDED = np.int32(2**30)


class SampleSearch(NamedTuple):
    """A search on one sample: an excerpt, or all the rows."""

    sample: Any
    search: Multistart

    def after(self, last: "SampleSearch | None") -> "SampleSearch":
        """This search, about to start from the best points of the one before it."""
        if last is None:
            return self
        return self._replace(search=self.search._replace(best=last.search.best))


def stages(spec: Specification) -> tuple[Specification, ...]:
    """Of each search: on an excerpt, if there is one, and then on all the rows.

    Where the likelihood is dear, those use the problem's approximation. A last one then takes their
    two best maxima to the likelihood's own.
    """
    if not spec.restarts or (approximate := spec.problem.approximation(spec)) is None:
        return (spec,) * len(spec.lanes)
    exact = dataclasses.replace(spec, gaps="some", restarts=False, lanes=(min(spec.lanes[-1], 2),))
    return *(approximate,) * len(spec.lanes), exact


def _effort(spec: Specification, *given: Any, passes: int = 1) -> xla.Effort:
    """A small fit is over long before faster code would repay its compilation."""
    batches = jax.tree.leaves(given, lambda node: isinstance(node, Padded))
    arrays = [batch.rows.y for batch in batches if isinstance(batch, Padded)]
    work = sum(y.size for y in arrays) * spec.states * max(spec.lanes) * passes
    if work <= xla.SMALL_WORK and passes == 1:
        return (*xla.QUICKEST, *xla.PLAIN_SUMS)
    # Less effort compiles three times as fast, and these loops of small operations lose nothing.
    wide = len(arrays[0]) == 1 and arrays[0].shape[-1] > WIDE_ROW
    return xla.WIDE if wide and work > xla.SMALL_WORK_ONCE else (*xla.QUICK, *xla.UNSPLIT)


def _looped(spec: Specification, together: int, *given: Any) -> xla.Effort:
    return _effort(spec, *given, passes=2)


def _each_fit(spec: Specification, function: Callable, items: Any, most: int = 2**30) -> Any:
    """`function(*item)` for each fit, so many at a time."""
    with gaps.ruled_out(spec.whole_rows):
        if len(jax.tree.leaves(items)[0]) > 1:
            return map_in_batches(lambda item: function(*item), items, most)
        found = function(*jax.tree.map(lambda array: array[0], items))
    return jax.tree.map(lambda array: jnp.asarray(array)[None], found)


def _begin(
    spec: Specification, draws: Array, inputs: FitInputs
) -> tuple[Constants, tuple[SampleSearch, ...]]:
    constants, batches = spec.problem.set_up(spec, in_precision(inputs))
    searches, draws = list[SampleSearch](), draws.astype(constants.origin.dtype)
    for number, stage in enumerate(stages(spec)):
        rows, lanes = batches, stage.lanes[min(number, len(stage.lanes) - 1)]
        if number < len(spec.lanes) - 1:
            rows = (excerpt(batches, spec.plan.sizes.regimes),)
        sample = spec.problem.sample_of(stage, constants, rows)
        pending = jnp.asarray(np.arange(2) < (min(lanes, 2) if searches else inputs.seeded))
        problem = spec.problem(stage, constants, sample)
        search = Multistart.of(problem, lanes, spec.max_iter, draws, pending)
        if number == len(spec.lanes):
            search = search._replace(done=~problem.differs_from_approximation)
        searches.append(SampleSearch(sample, search))
    return constants, tuple(searches)


def _advance(
    spec: Specification,
    draws: Array,
    rounds: Any,
    constants: Constants,
    state: SampleSearch,
    budget: Budget,
) -> Multistart:
    problem = spec.problem(spec, constants, state.sample)
    return multistart.advance(
        problem, state.search, budget, draws.astype(constants.origin.dtype), rounds
    )


def _finish(
    spec: Specification, inputs: FitInputs, constants: Constants, states: tuple[SampleSearch, ...]
) -> Outcome:
    problem, search = spec.problem(spec, constants, states[-1].sample), states[-1].search
    if len(states) > len(spec.lanes):
        search = _with_rivals(search, states[-2].search)
    return problem.outcome(in_precision(inputs), search)


def _with_rivals(exact: Multistart, approximate: Multistart) -> Multistart:
    """The marked runs and the baseline lie as far below the best as in the approximation."""
    rise = jnp.nan_to_num(exact.winner.score - approximate.winner.score, posinf=0, neginf=0)
    details = approximate.baseline.details
    details = details._replace(log_likelihood=details.log_likelihood + rise)
    baseline = approximate.baseline._replace(details=details)
    return exact._replace(marked=approximate.marked + rise, baseline=baseline)


@traces.kept(1, _effort)
def begin(
    spec: Specification, draws: Array, inputs: FitInputs
) -> tuple[Constants, tuple[SampleSearch, ...]]:
    return _each_fit(spec, functools.partial(_begin, spec, draws), (inputs,))


@traces.kept(2, _looped)
def advance(
    spec: Specification, together: int, draws: Array, rounds: Any, *fits: Any
) -> Multistart:
    """`fits` are their constants, their searches and their budgets."""
    return _each_fit(spec, functools.partial(_advance, spec, draws, rounds), fits, together)


@traces.kept(1, _effort)
def finish(spec: Specification, *fits: Any) -> Outcome:
    """`fits` are their inputs, their constants and their searches."""
    return _each_fit(spec, functools.partial(_finish, spec), fits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def whole(spec: Specification, together: int, draws: Array, *fits: Any) -> Outcome:
    """`fits` are their inputs, their budgets, and whether each is wanted at all."""

    def one(inputs: FitInputs, budgets: tuple[Budget, ...], wanted: Array) -> Outcome:
        (constants, states), done = _begin(spec, draws, inputs), list[SampleSearch]()
        for stage, state, budget in zip(stages(spec), states, budgets, strict=True):
            search = state.search._replace(done=state.search.done | ~wanted)
            state = state._replace(search=search).after(done[-1] if done else None)
            search = _advance(stage, draws, UNBOUNDED, constants, state, budget)
            done.append(state._replace(search=search))
        return _finish(spec, inputs, constants, tuple(done))

    return _each_fit(spec, one, fits, together)


@traces.kept(1, _effort)
def log_likelihoods(spec: Specification, inputs: FitInputs) -> Array:
    def one(inputs: FitInputs) -> Array:
        arrays, _, batches, _ = in_precision(inputs)
        return log_likelihood(spec.engine(spec.plan.model(arrays)), batches)

    return _each_fit(spec, one, (inputs,))
