"""The host's side of a search: how many starts and fits run at once, and for how long."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import platform, threads, traces
from jaxhmm.backend.numerics import float_dtype, is_tracing
from jaxhmm.backend.progress import progress
from jaxhmm.fitting.rows import Padded
from jaxhmm.fitting.search import programs
from jaxhmm.fitting.search.excerpt import EXCERPT_ROWS, is_long
from jaxhmm.fitting.search.multistart import ROUND, Budget, Multistart
from jaxhmm.fitting.search.programs import UNBOUNDED, SampleSearch
from jaxhmm.fitting.specification import (
    Constants,
    FitInputs,
    Instance,
    Job,
    Outcome,
    Specification,
)
from jaxhmm.inputs import series

MOST_LANES, DRAWN = 16, 256
# On a CPU: numbers in the lanes of one step, lanes of separate fits, and numbers between pauses.
CPU_STEP, CPU_LANES, CPU_SLICE = 2**17, 32, 2**25
FITS_A_CORE, MOST_FITS_A_CALL = 8, 128
ACCELERATOR_ROUNDS = 4
ARRAYS_A_LANE = 16  # each as large as its table
FEWEST_GATHERED = 64
LONE_FIT = 512  # numbers, from which a fit of one regime is best run by itself


def solve(job: Job, which: Any = None) -> Outcome:
    """Each fit's outcome. Those of fits that `which` leaves out have no meaning."""
    job = job.knowing_gaps()

    def search(inputs: FitInputs, wanted: Any) -> Outcome:
        spec = sized(job.spec, inputs.batches, job.n_starts)
        count, draws = len(inputs.seeded), draws_of(job)
        items = inputs, _budgets(job, spec, inputs.batches, count)
        step = spec.lanes[-1] * _numbers(spec, inputs.batches)
        together = max(
            1, _room() // max(step, spec.lanes[0] * EXCERPT_ROWS * (len(spec.lanes) > 1))
        )
        if is_tracing():
            return programs.whole(spec, min(together, count), draws, *items, wanted)
        searched = functools.partial(_searched, spec, meanwhile=job.meanwhile)
        if platform.is_accelerator():
            run = functools.partial(searched, int(UNBOUNDED), draws, ACCELERATOR_ROUNDS)
            return _in_batches(run, items, together, report)
        if count == 1 or step > CPU_STEP:
            run = functools.partial(searched, 1, draws, max(1, CPU_SLICE // (step * ROUND)))
            return _in_batches(run, items, 1, report)
        together = max(1, min(CPU_LANES // spec.lanes[0], CPU_STEP // step))
        if spec.plan.sizes.regimes == 1 and step >= LONE_FIT:
            together = 1  # with no chain to run, lanes would only wait for the slowest
        run = functools.partial(searched, together, draws, None)

        def on_cores(*items: Any) -> Outcome:
            return threads.spread(run, items, len(items[0].seeded) // FITS_A_CORE)

        return _in_batches(on_cores, items, MOST_FITS_A_CALL, report)

    with progress("Fitting", None if job.rows.n_fits == 1 else job.rows.n_fits) as report:
        return _over_parts(search, job, which)


def log_likelihoods(job: Job, arrays: list[Any], which: Any = None) -> Any:
    """Of these models on the rows of `job`, for the fits that `which` marks."""
    spec = job.knowing_gaps().spec
    # The options of the search would only make each of them compile anew.
    plain = Specification(None, spec.plan, spec.restrictions, 1, spec.states, hint=spec.hint)
    job, plain = job._replace(arrays=arrays), dataclasses.replace(plain, gaps=spec.gaps)
    return _over_parts(lambda inputs, _: programs.log_likelihoods(plain, inputs), job, which)


def instance_of(job: Job) -> Instance:
    """The problem of a job of one fit, on all its rows. The search's own program sets it up."""
    fits, batches = next(job.rows.parts())
    spec = sized(job.knowing_gaps().spec, batches, job.n_starts)
    constants, states = programs.begin(spec, draws_of(job), job.inputs(fits, batches))
    arrays = jax.tree.map(lambda array: np.asarray(array)[0], (constants, states[-1].sample))
    return _instance(programs.stages(spec)[-1], *jax.device_put(arrays))


def _instance(spec: Specification, constants: Constants, sample: Any) -> Instance:
    spec = dataclasses.replace(
        spec, restarts=False, prunes=False, max_iter=1, n_draws=0, lanes=(1,)
    )
    return Instance(spec, constants, sample)


def _over_parts(function: Callable[[FitInputs, Any], Any], job: Job, which: Any) -> Any:
    """`function` of the inputs of each part of the fits, and of which of those are wanted."""
    which = np.ones(job.rows.n_fits, bool) if which is None else which
    if is_tracing():
        parts = [function(job.inputs(fits, rows), which[fits]) for fits, rows in job.rows.parts()]
        return job.rows.by_fit(parts)
    found = None
    for fits, batches in job.rows.parts():
        if not (own := np.flatnonzero(which[fits])).size:
            continue
        if len(own) < len(fits):  # a few sizes serve all subsets
            own = np.resize(own, min(1 << (len(own) - 1).bit_length(), len(fits)))
            fits, batches = fits[own], jax.tree.map(lambda a, own=own: np.asarray(a)[own], batches)
        found = _placed(found, fits, function(job.inputs(fits, batches), True), job.rows.n_fits)
    return found


def _pick(tree: Any, which: Any) -> Any:
    return jax.tree.map(lambda array: array[which], tree)


def _placed(into: Any, fits: np.ndarray, found: Any, count: int) -> Any:
    """`into`, which is zeros if it is `None`, with `found` in the places `fits`."""
    if len(fits) == count and (fits == np.arange(count)).all():
        return jax.tree.map(np.asarray, found)
    if into is None:
        into = jax.tree.map(lambda new: np.zeros((count, *new.shape[1:]), new.dtype), found)
    for whole, part in zip(jax.tree.leaves(into), jax.tree.leaves(found), strict=True):
        whole[fits] = np.asarray(part)
    return into


def _in_batches(run: Callable[..., Outcome], items: tuple, most: int, report: Callable) -> Outcome:
    """`run` on batches of one size, so that one program serves them: the last overlaps."""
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
    inputs: FitInputs,
    budgets: tuple,
    meanwhile: Callable[[Instance], None] | None = None,
) -> Outcome:
    """With `rounds`, the host looks in after so many; without, it does not wait at all."""
    fixed, stages = (together, draws, np.int32(rounds or UNBOUNDED)), programs.stages(spec)

    def advanced(
        stage: Specification, constants: Constants, state: SampleSearch, budget: Budget
    ) -> Multistart:
        while True:
            search = programs.advance(stage, *fixed, constants, state, budget)
            if rounds is None or (done := np.asarray(search.done)).all():
                return search
            state = state._replace(search=search)
            if len(done) >= FEWEST_GATHERED and 4 * np.sum(~done) <= len(done):
                # The slowest few must not keep all the others' lanes running.
                left = np.resize(np.flatnonzero(~done), len(done) // 4)
                few = advanced(stage, *_gathered((constants, state, budget), left))
                return _scattered(search, left, few)

    if shapes := programs.begin.prepare(spec, draws, inputs):  # each compiles as the next is traced
        for stage, state, budget in zip(stages, shapes[1], budgets, strict=True):
            programs.advance.prepare(stage, *fixed, shapes[0], state, budget)
        programs.finish.prepare(spec, inputs, shapes[0], shapes[1])
        if meanwhile is not None:
            one = jax.tree.map(_without_fits, (shapes[0], shapes[1][-1].sample))
            meanwhile(_instance(stages[-1], *one))
    (constants, states), done = programs.begin(spec, draws, inputs), list[SampleSearch]()
    for stage, state, budget in zip(stages, states, budgets, strict=True):
        state = state.after(done[-1] if done else None)
        done.append(state._replace(search=advanced(stage, constants, state, budget)))
    return programs.finish(spec, inputs, constants, tuple(done))


def _without_fits(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape[1:], like.dtype)


@traces.kept(0)
def _gathered(tree: Any, which: Array) -> Any:
    return _pick(tree, which)


@traces.kept(0)
def _scattered(tree: Any, which: Array, parts: Any) -> Any:
    return jax.tree.map(lambda array, part: array.at[which].set(part), tree, parts)


def _room() -> int:
    """How many numbers the large arrays of all lanes may hold."""
    return platform.device_memory() // (4 * ARRAYS_A_LANE * float_dtype().itemsize)


def _rows(batches: tuple[Padded, ...]) -> int:
    """As one series is padded, so that it gets the same starts alone, in a batch or traced."""
    shapes = (batch.rows.y.shape[1:3] for batch in batches)
    return sum(
        count * length if count > 1 else series.bucket(length, series.FIT_REPEATS)
        for count, length in shapes
    )


def _numbers(spec: Specification, batches: tuple[Padded, ...]) -> int:
    """About how many numbers one lane holds in one of its large arrays."""
    sizes, states = spec.plan.sizes, spec.states
    inputs = sizes.channels * (1 + sizes.order) + sizes.exog + sizes.covariates * sizes.regimes
    return _rows(batches) * (states + sizes.regimes * inputs // 4)


def sized(spec: Specification, batches: tuple[Padded, ...], n_starts: int | None) -> Specification:
    """`spec` with as many lanes as are worth running at once, and as fit in memory."""
    if not spec.restarts or (spec.plan.sizes.regimes == 1 and not spec.keeps_numbering):
        return spec
    room, each = _room(), _numbers(spec, batches)

    def lanes(each: int, most: int) -> int:
        worth = most if platform.is_accelerator() else max(2, CPU_STEP // each)
        return 1 << max(1, min(most, worth, room // each)).bit_length() - 1

    most = MOST_LANES if n_starts is None else min(MOST_LANES, 2 * n_starts)
    if is_long(_rows(batches)):
        counts: tuple = lanes(each * EXCERPT_ROWS // _rows(batches), most), lanes(each, 2)
    else:
        counts = (lanes(each, most),)
    return dataclasses.replace(spec, lanes=counts)


def _budgets(job: Job, spec: Specification, batches: tuple[Padded, ...], count: int) -> tuple:
    regimes = spec.plan.sizes.regimes
    budgets = [
        spec.problem.budget(spec, _rows(batches), job.n_starts) if spec.restarts else Budget()
    ]
    if len(spec.lanes) > 1:
        # What the excerpt lacks, such as a rare episode, is sought among all the rows.
        last = Budget(least=UNBOUNDED, patience=4, most=4 * regimes, baseline=budgets[0].baseline)
        budgets = [budgets[0]._replace(baseline=False), last]
    budgets += [Budget()] * (len(programs.stages(spec)) - len(budgets))

    def for_all(value: int) -> np.ndarray:
        return np.full(count, value, bool if isinstance(value, bool) else np.int32)

    return jax.tree.map(for_all, tuple(budgets))


def draws_of(job: Job) -> Any:
    """The random numbers of each start."""
    if not job.spec.restarts:
        return np.zeros((1, 1), np.float32)
    count = DRAWN * -(-(job.n_starts or 1) // DRAWN)
    shape = count, job.spec.n_draws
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
