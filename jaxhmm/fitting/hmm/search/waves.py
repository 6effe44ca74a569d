"""The host's side of a search: how many starts and fits run at once, and for how long."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import platform, threads, traces
from jaxhmm.backend.numerics import float_dtype, is_traced, is_tracing
from jaxhmm.backend.progress import progress
from jaxhmm.fitting.hmm.search import initialise, programs
from jaxhmm.fitting.hmm.search.excerpt import EXCERPT_ROWS, is_long
from jaxhmm.fitting.hmm.search.multistart import ROUND, Budget, Multistart
from jaxhmm.fitting.hmm.search.objective import (
    Hyperparameters,
    Observations,
    Setting,
    Specification,
)
from jaxhmm.fitting.hmm.search.programs import UNBOUNDED, Brief, Examination, Outcome, Stage
from jaxhmm.fitting.hmm.training import FitRows, Padded

MOST_LANES, DRAWN = 16, 256
MANY_STATES = 200
SHORT = 1024  # rows: short series have the most maxima, and the cheapest starts
# On a CPU: numbers in the lanes of one step, lanes of separate fits, and numbers between pauses.
CPU_STEP, CPU_LANES, CPU_SLICE = 2**17, 32, 2**25
FITS_A_CORE, MOST_FITS_A_CALL = 8, 128
ACCELERATOR_ROUNDS = 4
ARRAYS_A_LANE = 16  # each as large as its table
FEWEST_GATHERED = 64


class Job(NamedTuple):
    """One fit, or one for each series. `arrays`, `seeded` and `given` have a first axis of fits."""

    spec: Specification
    rows: FitRows
    arrays: list[Any]
    seeded: Any
    given: Hyperparameters
    n_starts: int | None = None
    key: Array | None = None
    compares_with_one: bool = False

    def changed(self, **changes: Any) -> "Job":
        return self._replace(spec=dataclasses.replace(self.spec, **changes))

    def briefs(self, fits: np.ndarray, batches: tuple[Padded, ...]) -> Brief:
        arrays, seeded, given = _pick((self.arrays, self.seeded, self.given), fits)
        return Brief(arrays, seeded, batches, given)


def solve(job: Job, which: np.ndarray | None = None, into: Outcome | None = None) -> Outcome:
    """Each fit's outcome; or `into`, with those of the fits that `which` marks replaced."""

    def search(briefs: Brief) -> Outcome:
        spec = sized(job.spec, briefs.batches, job.n_starts)
        count, draws = len(briefs.seeded), draws_of(job)
        budgets = _budgets(job, spec, briefs.batches, count)
        step = spec.lanes[-1] * _numbers(spec, briefs.batches)
        room = platform.device_memory() // (4 * ARRAYS_A_LANE * float_dtype().itemsize)
        together = max(1, room // max(step, spec.lanes[0] * EXCERPT_ROWS * (len(spec.lanes) > 1)))
        if is_tracing():
            return programs.whole(spec, min(together, count), draws, briefs, budgets)
        if platform.is_accelerator():
            run = functools.partial(_searched, spec, int(UNBOUNDED), draws, ACCELERATOR_ROUNDS)
            return _in_waves(run, (briefs, budgets), together, report)
        if count == 1 or step > CPU_STEP:
            run = functools.partial(_searched, spec, 1, draws, max(1, CPU_SLICE // (step * ROUND)))
            return _in_waves(run, (briefs, budgets), 1, report)
        together = max(1, min(CPU_LANES // spec.lanes[0], CPU_STEP // step))
        if spec.plan.sizes.regimes == 1 and step >= SHORT // 2:
            together = 1  # with no chain to run, lanes would only wait for the slowest
        run = functools.partial(_searched, spec, together, draws, None)

        def on_cores(*items: Any) -> Outcome:
            return threads.spread(run, items, len(items[0].seeded) // FITS_A_CORE)

        return _in_waves(on_cores, (briefs, budgets), MOST_FITS_A_CALL, report)

    with progress("Fitting", None if job.rows.n_fits == 1 else job.rows.n_fits) as report:
        return _over_parts(search, job, which, into)


def examine(job: Job, outcome: Outcome, which: np.ndarray) -> Examination:
    """Of the models in `outcome`, on the rows of `job`; NaN for fits that `which` leaves out."""
    job = job._replace(arrays=outcome.arrays, seeded=np.ones_like(which))
    spec = job.spec
    plain = Specification(spec.plan, spec.mixing, spec.restrictions, 1, spec.states)
    blank = Examination(*np.full((3, len(which)), np.nan))
    return _over_parts(functools.partial(programs.examine, plain), job, which, blank)


def begun(job: Job) -> tuple[Specification, Setting, Stage]:
    """A job of one fit, set up on all its rows."""
    fits, batches = next(job.rows.parts())
    spec = sized(job.spec, batches, job.n_starts)
    settings, stages = programs.begin(spec, draws_of(job), job.briefs(fits, batches))
    return spec, settings, stages[-1]


def prepared(job: Job) -> tuple[Setting, Observations]:
    """Of a job of one fit, in standard units, without the axis of fits."""
    _, settings, stage = begun(job)
    return jax.tree.map(lambda array: np.asarray(array)[0], (settings, stage.observations))


def _over_parts(function: Callable[[Brief], Any], job: Job, which: Any, into: Any) -> Any:
    for fits, batches in job.rows.parts():
        if is_traced((batches, fits)) or is_tracing():
            if len(fits) == job.rows.n_fits:
                found = function(job.briefs(fits, batches))
                return found if len(fits) == 1 else _pick(found, np.argsort(fits))
        elif which is not None and not which[fits].all():
            if not len(own := np.flatnonzero(which[fits])):
                continue
            # A few sizes serve all subsets.
            own = np.resize(own, min(1 << (len(own) - 1).bit_length(), len(fits)))
            fits, batches = fits[own], jax.tree.map(lambda a, own=own: np.asarray(a)[own], batches)
        found = function(job.briefs(fits, batches))
        into = _placed(into, fits, found, job.rows.n_fits)
    return into


def _pick(tree: Any, which: Any) -> Any:
    return jax.tree.map(lambda array: array[which], tree)


def _placed(into: Any, fits: np.ndarray, found: Any, count: int) -> Any:
    if len(fits) == count and (fits == np.arange(count)).all() and not is_traced(found):
        return jax.tree.map(np.asarray, found)

    def put(new: Any, old: Any = None) -> Any:
        if is_traced(new):
            return (
                (jnp.zeros((count, *new.shape[1:]), new.dtype) if old is None else old)
                .at[fits]
                .set(new)
            )
        whole = np.zeros((count, *new.shape[1:]), new.dtype) if old is None else np.array(old)
        whole[fits] = np.asarray(new)
        return whole

    return jax.tree.map(put, found, *([] if into is None else [into]))


def _in_waves(run: Callable[..., Outcome], items: tuple, most: int, report: Callable) -> Outcome:
    """`run` on waves of one size, so that one program serves them: the last overlaps."""
    count = len(items[0].seeded)
    if count <= most:
        return run(*items)
    size, found = -(-count // -(-count // most)), None
    items = jax.tree.map(np.asarray, items)
    for first in [*range(0, count - size, size), count - size]:
        own = np.arange(first, first + size)
        found = _placed(found, own, run(*_pick(items, slice(first, first + size))), count)
        report(first + size)
    return found  # type: ignore[return-value]


def _searched(
    spec: Specification,
    together: int,
    draws: Any,
    rounds: int | None,
    briefs: Brief,
    budgets: tuple,
) -> Outcome:
    """With `rounds`, the host looks in after so many; without, it does not wait at all."""

    def advanced(settings: Setting, stage: Stage, budget: Budget) -> Multistart:
        limits = np.int32(rounds or UNBOUNDED), np.int32(ROUND)
        while True:
            search = programs.advance(spec, together, draws, limits, settings, stage, budget)
            if rounds is None or (done := np.asarray(search.done)).all():
                return search
            stage = stage._replace(search=search)
            if len(done) >= FEWEST_GATHERED and 4 * np.sum(~done) <= len(done):
                # The slowest few must not keep all the others' lanes running.
                left = np.resize(np.flatnonzero(~done), len(done) // 4)
                return _scattered(
                    search, left, advanced(*_gathered((settings, stage, budget), left))
                )

    if shapes := programs.begin.prepare(spec, draws, briefs):  # each compiles as the next is traced
        for stage, budget in zip(shapes[1], budgets, strict=True):
            programs.advance.prepare(
                spec, together, draws, (UNBOUNDED,) * 2, shapes[0], stage, budget
            )
        programs.finish.prepare(spec, briefs, shapes[0], shapes[1][-1])
    (settings, stages), last = programs.begin(spec, draws, briefs), None
    for stage, budget in zip(stages, budgets, strict=True):
        stage = programs.carried_on(last, stage)
        last = stage._replace(search=advanced(settings, stage, budget))
    return programs.finish(spec, briefs, settings, last)


@traces.kept(0)
def _gathered(tree: Any, which: Array) -> Any:
    return _pick(tree, which)


@traces.kept(0)
def _scattered(tree: Any, which: Array, parts: Any) -> Any:
    return jax.tree.map(lambda array, part: array.at[which].set(part), tree, parts)


def _rows(batches: tuple[Padded, ...]) -> int:
    return sum(int(np.prod(batch.rows.y.shape[1:3])) for batch in batches)


def _numbers(spec: Specification, batches: tuple[Padded, ...]) -> int:
    """About how many numbers one lane holds in one of its large arrays."""
    sizes, states = spec.plan.sizes, spec.states
    inputs = sizes.channels * (1 + sizes.order) + sizes.exog + sizes.covariates * sizes.regimes
    return _rows(batches) * (states + sizes.regimes * inputs // 4)


def sized(spec: Specification, batches: tuple[Padded, ...], n_starts: int | None) -> Specification:
    """`spec` with as many lanes as are worth running at once, and as fit in memory."""
    if not spec.restarts or spec.plan.sizes.regimes == 1:
        return spec
    room = platform.device_memory() // (4 * ARRAYS_A_LANE * float_dtype().itemsize)
    each = _numbers(spec, batches)

    def lanes(each: int, most: int) -> int:
        worth = most if platform.is_accelerator() else max(2, CPU_STEP // each)
        return 1 << max(1, min(most, worth, room // each)).bit_length() - 1

    most = MOST_LANES if n_starts is None else min(MOST_LANES, 2 * n_starts)
    if is_long(batches):
        counts: tuple = lanes(each * EXCERPT_ROWS // _rows(batches), most), lanes(each, 2)
    else:
        counts = (lanes(each, most),)
    return dataclasses.replace(spec, lanes=counts)


def _budgets(job: Job, spec: Specification, batches: tuple[Padded, ...], count: int) -> tuple:
    regimes, first = spec.plan.sizes.regimes, 12
    if not spec.restarts:
        budget = Budget(0, 0, 0, 0, False)
    elif job.n_starts is not None or regimes == 1:
        most = (job.n_starts or 1) - spec.keeps_numbering
        budget = Budget(min(most, MOST_LANES) or 1, most, most, most, False)
    elif spec.states > max(MANY_STATES, regimes):  # each step is dear, and there are few maxima
        most = int(np.clip(2**14 // spec.states, 3, 12))
        budget = Budget(4, 4, 4, most, False)
    elif _rows(batches) <= SHORT:
        most = 96 if regimes == 2 else 192
        budget = Budget(MOST_LANES, first if regimes == 2 else 24, most // 2, most, False)
    else:
        patience = 16 if regimes == 2 else 24
        budget = Budget(8, first, patience, 2 * patience + 8 * regimes, False)
    budgets = [budget]
    if len(spec.lanes) > 1:
        # What the excerpt lacks, such as a rare episode, is sought among all the rows.
        budgets.append(Budget(0, UNBOUNDED, 4, 4 * regimes, False))
    budgets[-1] = budgets[-1]._replace(single=job.compares_with_one and regimes > 1)

    def for_all(value: int) -> np.ndarray:
        return np.full(count, value, bool if isinstance(value, bool) else np.int32)

    return jax.tree.map(for_all, tuple(budgets))


def draws_of(job: Job) -> Any:
    """The random numbers of each start."""
    if not job.spec.restarts:
        return np.zeros((1, 1), np.float32)
    count = DRAWN * -(-(job.n_starts or 1) // DRAWN)
    shape = count, initialise.draws_needed(job.spec.plan.sizes.regimes)
    return _default_draws(shape) if job.key is None else _drawn(shape, job.key)


@traces.kept(1)
def _drawn(shape: tuple[int, int], key: Array) -> Array:
    return jax.random.uniform(key, shape, jnp.float32)


@functools.cache
def _default_draws(shape: tuple[int, int]) -> np.ndarray:
    """Each few are a Latin hypercube, so that they already cover each setting's range."""
    rng, blocks = np.random.default_rng(0), (shape[0] // 8, 8, shape[1])
    draws = (rng.random(blocks).argsort(1) + rng.random(blocks)) / 8
    return draws.reshape(shape).astype(np.float32)
