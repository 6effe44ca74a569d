"""Many starts, a few at a time. Between rounds of steps, those that cannot win make way."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import select
from jaxhmm.fitting.hmm.search import em
from jaxhmm.fitting.hmm.search.degeneracy import SOUND, THIN, UNDEFINED, judge
from jaxhmm.fitting.hmm.search.em import Iterate, Run
from jaxhmm.fitting.hmm.search.objective import Objective

ROUND = 8  # steps
# A run is dropped if this many times its gain in the second half of a round would not be enough.
OUTLOOK = 8
SAME_MAXIMUM = 10  # slow gains
CONSENSUS = 2 / 3


class Budget(NamedTuple):
    """How many starts to make."""

    fresh: Any  # the first so many are clusterings; with 0, all build on the best so far
    least: Any  # before the search may end because most of them agree
    patience: Any  # in a row, with no gain
    most: Any
    single: Any  # whether to fit one regime as well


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
    clusterings: Int[Array, ""]  # of those
    agreeing: Int[Array, ""]  # of those, the finished ones that reached the best
    fruitless: Int[Array, ""]  # starts that have finished since the last gain
    single: Float[Array, ""]  # the log-likelihood of one regime; NaN until that run begins
    unsound: Float[Array, ""]  # the highest score of a run that was not sound
    episode: Float[Array, ""]  # and of one whose only fault was a short episode
    done: Bool[Array, ""]

    @classmethod
    def of(cls, objective: Objective, lanes: int, draws: Array, pending: Array) -> "Multistart":
        run = Run.at(objective.setting.origin, objective, draws[0])._replace(
            phase=jnp.int32(em.IDLE)
        )
        zero, no, lowest = jnp.int32(0), jnp.zeros((), bool), run.best.value
        none = Finished(run.best, jnp.int32(UNDEFINED), lowest, no, no, run.history)
        runs, midway, best = _repeated(run, lanes), _repeated(lowest, lanes), _repeated(none, 2)
        counts = {"started": zero, "clusterings": zero, "agreeing": zero, "fruitless": zero}
        scores = {"single": lowest * jnp.nan, "unsound": lowest, "episode": lowest}
        return cls(runs, midway, best, pending, **counts, **scores, done=no)


def _repeated(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (count, *array.shape)), tree)


def _each(function: Any, *items: Any) -> Any:
    """`vmap`, which one item does without: that is quicker to trace."""
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.vmap(function)(*items)
    return _repeated(function(*jax.tree.map(lambda array: array[0], items)), 1)


def advance(
    objective: Objective, search: Multistart, budget: Budget, draws: Array, rounds: Any, steps: Any
) -> Multistart:
    """Go on until the search is done, for at most so many `rounds` of so many `steps`."""

    def one_step(carry: tuple[Array, Multistart]) -> tuple[Array, Multistart]:
        count, search = carry
        midway = jnp.where(count <= ROUND // 2, search.runs.best.value, search.midway)
        runs = _each(functools.partial(em.step, objective), search.runs)
        return count + 1, search._replace(runs=runs, midway=midway)

    def one_round(carry: tuple[Array, Multistart]) -> tuple[Array, Multistart]:
        search = _refilled(objective, *_reviewed(objective, carry[1]), budget, draws)
        search = jax.lax.while_loop(
            lambda c: (c[0] < steps) & c[1].runs.is_going.any(), one_step, (jnp.int32(0), search)
        )[1]
        return carry[0] + 1, search

    going = lambda carry: (carry[0] < rounds) & ~carry[1].done  # noqa: E731
    return jax.lax.while_loop(going, one_round, (jnp.int32(0), search))[1]


def _reviewed(objective: Objective, search: Multistart) -> tuple[Multistart, Array]:
    """Retire the runs that are over or hopeless. Also count the clusterings that are at the top."""
    runs, best, same = search.runs, search.best, SAME_MAXIMUM * objective.slow_gain
    live, going = runs.phase != em.IDLE, runs.is_going
    grades, scores, episodes = _each(functools.partial(judge, objective), runs.best)
    rivals = jnp.concatenate([~search.pending, live & ~runs.single])
    all_grades = jnp.where(rivals, jnp.concatenate([best.grade, grades]), UNDEFINED)
    all_scores = jnp.where(rivals, jnp.concatenate([best.score, scores]), -jnp.inf)

    outlook = scores + OUTLOOK * (runs.best.value - search.midway) + 4 * runs.promise
    # One regime is worth fitting only while BIC might prefer it.
    outlook += runs.single * objective.coordinates.size * jnp.log(objective.observations.n_rows) / 2
    # A run on its way to a maximum that is known need not arrive.
    margin = jnp.append(best.converged, jnp.zeros_like(live)) * objective.slow_gain / 10
    beaten = (all_grades <= grades[:, None]) & (all_scores + margin > outlook[:, None])
    unsound = (grades > all_grades[0]) & (runs.steps > 2 * ROUND)
    dropped = going & (beaten.any(1) | unsound)
    over = live & (dropped | ~going)

    ended = Finished(runs.best, grades, scores, runs.phase == em.CONVERGED, dropped, runs.history)
    known = jax.tree.map(lambda *parts: jnp.concatenate(parts), best, ended)
    eligible = rivals & jnp.append(jnp.ones(2, bool), over)
    ranks = jnp.where(eligible, all_grades, UNDEFINED + 1)
    first = _highest(ranks, all_scores)
    second = _highest(
        ranks + UNDEFINED * (jnp.abs(all_scores - all_scores[first]) < same), all_scores
    )
    chosen = jnp.where(search.pending.any(), np.arange(2), jnp.stack([first, second]))
    gained = (ranks[first] < all_grades[0]) | (all_scores[first] > all_scores[0] + same)
    leader = _highest(all_grades, all_scores)
    at_top = runs.fresh & rivals[2:] & (jnp.abs(scores - all_scores[leader]) < same)
    agreeing = jnp.where(gained, 0, search.agreeing) + jnp.sum(at_top & over, dtype=jnp.int32)
    fruitless = jnp.where(gained, 0, search.fruitless + jnp.sum(eligible[2:], dtype=jnp.int32))
    single = jnp.max(runs.best.log_likelihood, where=live & runs.single, initial=-jnp.inf)
    search = search._replace(
        runs=runs._replace(phase=jnp.where(over, em.IDLE, runs.phase)),
        best=jax.tree.map(lambda array: array[chosen], known),
        agreeing=agreeing,
        fruitless=fruitless,
        single=jnp.maximum(search.single, single),
        unsound=jnp.max(scores, where=eligible[2:] & (grades > SOUND), initial=search.unsound),
        episode=jnp.max(scores, where=eligible[2:] & episodes, initial=search.episode),
    )
    stale = all_scores[leader] > all_scores[first] + same
    return search, jnp.where(stale, 0, agreeing) + jnp.sum(at_top & ~over)


def _highest(ranks: Array, scores: Array) -> Array:
    lowest = jnp.finfo(scores.dtype).min
    return jnp.argmax(jnp.where(ranks == ranks.min(), jnp.fmax(scores, lowest), -jnp.inf))


def _refilled(
    objective: Objective, search: Multistart, at_top: Array, budget: Budget, draws: Array
) -> Multistart:
    """Give the idle lanes what is left to do: pending points, one regime, and then new starts."""
    runs, best, idle = search.runs, search.best, search.runs.phase == em.IDLE
    has_best = (best.grade[0] < UNDEFINED) & ~search.pending.any()
    agreed = (search.started >= budget.least) & (at_top > CONSENSUS * search.clusterings)
    wanted = ~agreed & (search.fruitless < budget.patience) & (search.started < budget.most)
    # If no start has been sound, the search is about to be repeated with a prior.
    wanted &= (best.grade[0] != THIN) | (search.started < budget.patience)
    # Starting costs as much for one lane as for all, so it waits for half of them.
    wanted &= (has_best | (budget.fresh > 0)) & objective.spec.restarts
    opening = wanted & (2 * idle.sum() >= len(idle))
    # A run that was dropped for a rival which later collapsed must be finished.
    resumes = idle.all() & ~wanted & has_best & best.dropped[0]
    pending = search.pending | (resumes & (np.arange(2) == 0))

    place = jnp.cumsum(idle, dtype=jnp.int32) - 1
    seeded = idle & (place < pending.sum())
    single = idle & (place == pending.sum()) & budget.single & jnp.isnan(search.single)
    number = search.started + place - pending.sum(dtype=jnp.int32) - single.any()
    begins = idle & opening & (number >= search.started) & (number < budget.most)
    # The more regimes, the less a clustering is worth beside a change to the best fit.
    period = number % 4 < (3 if objective.regimes <= 2 else 2 if objective.regimes <= 4 else 1)
    fresh = single | ~has_best | (number < budget.fresh) | ((budget.fresh > 0) & period)
    points = jnp.where(fresh[:, None], objective.setting.origin, best.found.point[0])
    points = jnp.where(seeded[:, None], best.found.point[place.clip(0, 1)], points)

    def renewed(run: Run, point: Array, row: Array, new: Array, *kind: Array) -> Run:
        seeded, single, fresh = kind
        begun = Run.at(point, objective, row)._replace(fresh=fresh & ~seeded, single=single)
        return select(new, begun._replace(phase=jnp.where(seeded, begun.phase, em.STARTING)), run)

    new = seeded | single | begins
    rows = draws[number % len(draws)]
    runs = _each(renewed, runs, points, rows, new, seeded, single, fresh)
    taken = pending.any()
    best = best._replace(
        grade=jnp.where(taken, UNDEFINED, best.grade),
        score=jnp.where(taken, -jnp.inf, best.score),
        dropped=best.dropped & ~taken,
    )
    return search._replace(
        runs=runs,
        best=best,
        pending=jnp.zeros(2, bool),
        started=search.started + begins.sum(dtype=jnp.int32),
        clusterings=search.clusterings + jnp.sum(begins & fresh, dtype=jnp.int32),
        single=jnp.where(single.any(), -jnp.inf, search.single),
        done=jnp.all(runs.phase == em.IDLE),
    )
