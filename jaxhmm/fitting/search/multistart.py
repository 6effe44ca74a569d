"""Many starts, a few at a time. Between rounds of steps, those that cannot win make way."""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import if_any, select
from jaxhmm.fitting.problem import THIN, UNDEFINED, Iterate, Problem
from jaxhmm.fitting.search import optimiser
from jaxhmm.fitting.search.optimiser import CONVERGED, IDLE, STARTING, Run

ROUND = 8  # steps
ROUNDS_A_METRIC = 5
# A run is dropped if this many times its gain in the second half of a round would not be enough.
OUTLOOK = 8
SAME_MAXIMUM = 10  # slow gains
CONSENSUS = 2 / 3


class Budget(NamedTuple):
    """How many starts to make."""

    fresh: Any = 0  # the first so many are fresh; with 0, all build on the best so far
    fresh_in_four: Any = 0  # of each four that follow those
    least: Any = 0  # before the search may end because most of the fresh ones agree
    patience: Any = 0  # in a row, with no gain
    most: Any = 0
    baseline: Any = False  # whether to make the problem's baseline run as well


class Finished(NamedTuple):
    found: Iterate
    grade: Int[Array, ""]
    score: Float[Array, ""]
    converged: Bool[Array, ""]
    dropped: Bool[Array, ""]
    history: Float[Array, " max_iter"]


class Multistart(NamedTuple):
    runs: Run  # one for each lane
    midway: Float[Array, " lanes"]  # their values halfway through the round
    best: Finished  # the best two maxima
    pending: Bool[Array, " 2"]  # whether those are points that runs are yet to start from
    started: Int[Array, ""]
    n_fresh: Int[Array, ""]  # of those
    agreeing: Int[Array, ""]  # of those, the finished ones that reached the best
    fruitless: Int[Array, ""]  # starts that have finished since the last gain
    baseline: Iterate  # its value is NaN until that run begins
    marked: Float[Array, " marks"]  # the highest score of a finished run that had each mark
    done: Bool[Array, ""]
    metric: Any  # the problem's, if it has one, with the rounds that it is yet to serve

    @classmethod
    def of(
        cls, problem: Problem, lanes: int, max_iter: int, draws: Array, pending: Array
    ) -> "Multistart":
        """A search that is yet to begin. The points that are `pending` are the origin."""
        run = Run.at(problem, problem.origin, max_iter, draws[0])._replace(phase=jnp.int32(IDLE))
        zero, no, lowest = jnp.int32(0), jnp.zeros((), bool), run.best.value
        none = Finished(run.best, jnp.int32(UNDEFINED), lowest, no, no, run.history)
        return cls(
            runs=_repeated(run, lanes),
            midway=_repeated(lowest, lanes),
            best=_repeated(none, 2),
            pending=pending,
            started=zero,
            n_fresh=zero,
            agreeing=zero,
            fruitless=zero,
            baseline=run.best._replace(value=lowest * jnp.nan),
            marked=_repeated(lowest, problem.n_marks),
            done=no,
            metric=(metric := problem.blank_metric()) and (metric, zero),
        )

    @property
    def winner(self) -> Finished:
        return jax.tree.map(lambda array: array[0], self.best)


def _repeated(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (count, *array.shape)), tree)


def _each(function: Any, *items: Any) -> Any:
    """`vmap`, which one item does without: that is quicker to trace."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.vmap(function)(*items)
    return _repeated(function(*jax.tree.map(lambda array: array[0], items)), 1)


def advance(
    problem: Problem, search: Multistart, budget: Budget, draws: Array, rounds: Any
) -> Multistart:
    """Go on until the search is done, for at most so many `rounds`."""

    def one_step(carry: tuple[Array, Multistart]) -> tuple[Array, Multistart]:
        count, search = carry
        midway = jnp.where(count <= ROUND // 2, search.runs.best.value, search.midway)
        own = copy.copy(problem)
        own.metric = search.metric and search.metric[0]
        runs = _each(functools.partial(optimiser.step, own), search.runs)
        return count + 1, search._replace(runs=runs, midway=midway)

    def one_round(carry: tuple[Array, Multistart]) -> tuple[Array, Multistart]:
        search = _refilled(problem, *_reviewed(problem, carry[1]), budget, draws)
        search = search if search.metric is None else _with_metric(problem, search)
        search = jax.lax.while_loop(
            lambda c: (c[0] < ROUND) & c[1].runs.is_going.any(), one_step, (jnp.int32(0), search)
        )[1]
        return carry[0] + 1, search

    going = lambda carry: (carry[0] < rounds) & ~carry[1].done  # noqa: E731
    return jax.lax.while_loop(going, one_round, (jnp.int32(0), search))[1]


def _with_metric(problem: Problem, search: Multistart) -> Multistart:
    """With a new metric if the last has served its time, from the highest run that is going."""
    runs, (metric, left) = search.runs, search.metric
    values = jnp.fmax(runs.best.value, jnp.finfo(runs.best.value.dtype).min)
    point = runs.best.point[jnp.where(runs.is_going, values, -jnp.inf).argmax()]
    due = (left == 0) & runs.is_going.any()
    metric = select(due, if_any(due, lambda: problem.metric_at(point), lambda: metric), metric)
    return search._replace(metric=(metric, jnp.maximum(left + due * ROUNDS_A_METRIC - 1, 0)))


def _reviewed(problem: Problem, search: Multistart) -> tuple[Multistart, Array]:
    """Retire the runs that are over or hopeless. Also count the fresh ones that are at the top."""
    runs, best, same = search.runs, search.best, SAME_MAXIMUM * problem.slow_gain
    live, going = runs.phase != IDLE, runs.is_going
    grades, scores, marks = xla.settled(_each(problem.judge, runs.best))
    rivals = jnp.concatenate([~search.pending, live & ~runs.baseline])
    all_grades = jnp.where(rivals, jnp.concatenate([best.grade, grades]), UNDEFINED)
    all_scores = jnp.where(rivals, jnp.concatenate([best.score, scores]), -jnp.inf)

    outlook = scores + OUTLOOK * (runs.best.value - search.midway) + 4 * runs.promise
    outlook += runs.baseline * problem.baseline_margin
    # A run on its way to a maximum that is known need not arrive.
    margin = jnp.append(best.converged, jnp.zeros_like(live)) * problem.slow_gain / 10
    beaten = (all_grades <= grades[:, None]) & (all_scores + margin > outlook[:, None])
    unsound = (grades > all_grades[0]) & (runs.steps > 2 * ROUND)
    dropped = going & (beaten.any(1) | unsound)
    dropped, over = xla.settled((dropped, live & (dropped | ~going)))

    ended = Finished(runs.best, grades, scores, runs.phase == CONVERGED, dropped, runs.history)
    known = jax.tree.map(lambda *parts: jnp.concatenate(parts), best, ended)
    eligible = rivals & jnp.append(jnp.ones(2, bool), over)
    ranks = jnp.where(eligible, all_grades, UNDEFINED + 1)
    stays = problem.keeps_first & (np.arange(len(ranks)) == 0)
    first = _highest(ranks, all_scores + margin * stays)
    second = _highest(
        ranks + UNDEFINED * (jnp.abs(all_scores - all_scores[first]) < same), all_scores
    )
    chosen = jnp.where(search.pending.any(), np.arange(2), jnp.stack([first, second]))
    gained = (ranks[first] < all_grades[0]) | (all_scores[first] > all_scores[0] + same)
    leader = _highest(all_grades, all_scores)
    at_top = runs.fresh & rivals[2:] & (jnp.abs(scores - all_scores[leader]) < same)
    agreeing = jnp.where(gained, 0, search.agreeing) + jnp.sum(at_top & over, dtype=jnp.int32)
    fruitless = jnp.where(gained, 0, search.fruitless + jnp.sum(eligible[2:], dtype=jnp.int32))
    is_baseline = live & runs.baseline
    baseline = jax.tree.map(lambda array: array[is_baseline.argmax()], runs.best)
    marked = jnp.where(eligible[2:, None] & marks, scores[:, None], -jnp.inf).max(0)
    search = search._replace(
        runs=runs._replace(phase=jnp.where(over, IDLE, runs.phase)),
        best=jax.tree.map(lambda array: array[chosen], known),
        agreeing=agreeing,
        fruitless=fruitless,
        baseline=select(is_baseline.any(), baseline, search.baseline),
        marked=jnp.maximum(search.marked, marked),
    )
    stale = all_scores[leader] > all_scores[first] + same
    return search, jnp.where(stale, 0, agreeing) + jnp.sum(at_top & ~over)


def _highest(ranks: Array, scores: Array) -> Array:
    lowest = jnp.finfo(scores.dtype).min
    return jnp.argmax(jnp.where(ranks == ranks.min(), jnp.fmax(scores, lowest), -jnp.inf))


def _refilled(
    problem: Problem, search: Multistart, at_top: Array, budget: Budget, draws: Array
) -> Multistart:
    """Give the idle lanes what is left to do: pending points, the baseline, then new starts."""
    runs, best, idle = search.runs, search.best, search.runs.phase == IDLE
    has_best = (best.grade[0] < UNDEFINED) & ~search.pending.any()
    agreed = (search.started >= budget.least) & (at_top > CONSENSUS * search.n_fresh)
    wanted = ~agreed & (search.fruitless < budget.patience) & (search.started < budget.most)
    # If no start has been sound, more of them will not help: a prior may.
    wanted &= (best.grade[0] != THIN) | (search.started < budget.patience)
    # Starting costs as much for one lane as for all, so it waits for half of them.
    wanted &= (has_best | (budget.fresh > 0)) & problem.restarts
    opening = wanted & (2 * idle.sum() >= len(idle))
    # A run that was dropped for a rival which later collapsed must be finished.
    resumes = idle.all() & ~wanted & has_best & best.dropped[0]
    pending = search.pending | (resumes & (np.arange(2) == 0))

    place = jnp.cumsum(idle, dtype=jnp.int32) - 1
    seeded = idle & (place < pending.sum())
    baseline = idle & (place == pending.sum()) & budget.baseline & jnp.isnan(search.baseline.value)
    number = search.started + place - pending.sum(dtype=jnp.int32) - baseline.any()
    begins = idle & opening & (number >= search.started) & (number < budget.most)
    period = (budget.fresh > 0) & (number % 4 < budget.fresh_in_four)
    fresh = baseline | ~has_best | (number < budget.fresh) | period
    points = jnp.where(fresh[:, None], problem.origin, best.found.point[0])
    points = jnp.where(seeded[:, None], best.found.point[place.clip(0, 1)], points)

    def renewed(run: Run, point: Array, row: Array, new: Array, *kind: Array) -> Run:
        seeded, baseline, fresh = kind
        begun = Run.at(problem, point, len(run.history), row)
        begun = begun._replace(fresh=fresh & ~seeded, baseline=baseline)
        return select(new, begun._replace(phase=jnp.where(seeded, begun.phase, STARTING)), run)

    seeded, baseline, begins, fresh = xla.settled((seeded, baseline, begins, fresh))
    new = seeded | baseline | begins
    rows = draws[number % len(draws)]
    runs = _each(renewed, runs, points, rows, new, seeded, baseline, fresh)
    taken = pending.any()
    best = best._replace(
        grade=jnp.where(taken, UNDEFINED, best.grade),
        score=jnp.where(taken, -jnp.inf, best.score),
        dropped=best.dropped & ~taken,
    )
    value = jnp.where(baseline.any(), -jnp.inf, search.baseline.value)
    return search._replace(
        runs=runs,
        best=best,
        pending=jnp.zeros(2, bool),
        started=search.started + begins.sum(dtype=jnp.int32),
        n_fresh=search.n_fresh + jnp.sum(begins & fresh, dtype=jnp.int32),
        baseline=search.baseline._replace(value=value),
        done=jnp.all(runs.phase == IDLE),
    )
