"""The host's side of a verb: check shapes, pad, call the compiled pass, trim, raise."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import threads
from jaxhmm.backend.numerics import float_dtype, is_traced, is_tracing
from jaxhmm.core import compiled, validity
from jaxhmm.core import status as checks
from jaxhmm.core.compiled import Plan, Sizes, Task
from jaxhmm.core.results import Posterior, State
from jaxhmm.core.status import Status
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Rows

# A core's share of a batch has at least this many series, and rows times regimes.
SERIES_A_CORE, WORK_A_CORE = 64, 2**18
MOST_JOINED = 2**26  # joining the shares' results takes their memory again


def check_widths(rows: Rows, sizes: Sizes) -> None:
    """Refuse input whose columns are not the model's."""
    shape = rows.y.shape if rows.y.ndim > 1 else (*rows.y.shape, 1)
    if shape[-1] != sizes.channels:
        advice = ""
        if len(shape) == 2 and sizes.channels == 1:
            advice = "; a 2-D array is one series, so pass N scalar series as (N, T, 1)"
        elif shape[-2] == sizes.channels:
            advice = "; rows come first, so pass its transpose"
        raise InputError(
            f"The model has {sizes.channels} channel{'s' * (sizes.channels != 1)}, but ",
            Option("y"),
            f" has {shape[-1]} (shape {shape}){advice}.",
        )
    check_side_inputs(rows, sizes)


def check_side_inputs(rows: Rows, sizes: Sizes, prefix: str = "", width: bool = True) -> None:
    """Refuse regressors and covariates that are absent, unwanted or of the wrong width."""
    for role, given, wanted in (
        ("exog", rows.exog, sizes.exog),
        ("covariates", rows.covariates, sizes.covariates),
    ):
        if given is None:
            if wanted:
                raise InputError(
                    "The model needs ", Option(prefix + role, ...), f", with {wanted} column(s)."
                )
        elif not wanted:
            raise InputError("The model takes no ", Option(prefix + role), ".")
        elif width and given.shape[-1] != wanted:
            raise InputError(
                Option(prefix + role),
                f" has {given.shape[-1]} column(s), but the model takes {wanted}.",
            )


def check_state(state: Any) -> None:
    if not isinstance(state, State):
        raise InputError(
            Option("state"),
            " must come from `init`, `step` or `Posterior.state`, "
            f"but it is a {type(state).__name__}.",
        )


def apply(
    plan: Plan,
    arrays: list[Any],
    task: Task,
    data: Data,
    state: Any,
    key: Array | None,
    pick: Callable[[Posterior], Any] = lambda result: result,
) -> Any:
    """`pick` of `task` on a series, a batch or a list. A plain call on one raises if it fails.

    A padded series is trimmed and picked on the host: on a device that compiles for each length.
    """
    rows = data.parts[0]
    check_widths(rows, plan.sizes)
    plan = plan.for_rows([part.y for part in data.parts], state)
    if data.is_list:
        return list(map(pick, _apply_to_list(plan, arrays, task, data.parts, state, key)))
    if state is not None:
        check_state(state)
    result, length = _apply_to_array(plan, arrays, task, rows, state, key)
    status = failure(result.status)
    if status and not (status == Status.IMPOSSIBLE and task is compiled.likelihood_task):
        filtered = _apply_to_array(plan, arrays, compiled.filter_task, rows, state, key)[0]
        row = int(np.argmin(np.isfinite(filtered.log_predictive)))
        raise_for(status, plan, arrays, data, state, row)
    if length is None:
        return pick(result)
    if is_tracing():
        return pick(_trimmed(result, lambda array: array[:length]))
    found = pick(_trimmed(result, lambda array: np.asarray(array)[:length]))
    return jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, found)


def failure(status: Array) -> int:
    """The status if this is a plain call on one series; otherwise 0."""
    return 0 if is_tracing() or status.ndim else int(np.asarray(status))


def raise_for(
    status: int, plan: Plan, arrays: list[Any], data: Data, state: State | None, row: int | None
) -> NoReturn:
    """Name the cause of one series' failure. With no `row`, `data` need not start at row 0."""
    if state is not None and (earlier := failure(state.status)):
        raise InputError(
            Option("state"),
            f" failed on an earlier row ({Status(earlier).name}); resume from a state before it.",
        )
    model = plan.model(arrays)
    supports = (part.support for part in validity.blocks(model) if hasattr(part, "support"))
    support = next(supports, None) if status <= Status.UNDEFINED else None
    support = None if plan.sizes.log_table else support
    started = state is not None and bool(plan.engine(arrays).has_started(state.belief))
    try:
        checks.check_data(data, plan.sizes.regimes, plan.sizes.log_table, support, started)
    except InputError as error:
        if row is not None or len(data.parts[0].y) > 1:
            raise
        place, *rest = error.message.parts
        raise InputError(place._replace(row=None), *rest) from None  # type: ignore[union-attr, call-arg]
    checks.check_parameters(model)
    if status == Status.UNRESOLVED:
        checks.check_resolved(data, model)
    raise InputError(checks.explain(status, None if row is None else data.place(None, row)))


def _apply_to_array(
    plan: Plan, arrays: list[Any], task: Task, rows: Rows, state: State | None, key: Any
) -> tuple[Posterior, int | None]:
    """The result and, if it is padded, its true length."""
    if plan.sizes.in_lanes and rows.y.ndim == 3 and not plan.batch_shape and state is None:
        count, length, _ = rows.y.shape
        work = count * length * max(plan.sizes.regimes, plan.sizes.step_numbers)
        fits_twice = work <= MOST_JOINED or task is compiled.likelihood_task
        fewest = SERIES_A_CORE if plan.sizes.light else 1
        most = min(count // fewest, work // WORK_A_CORE) if fits_twice else 1

        def run(rows: Rows, numbers: Any) -> Posterior:
            return compiled.run(plan, task, arrays, None, rows, None, key, numbers)

        return threads.spread(run, (rows, np.arange(count, dtype=np.int32)), most), None
    single = rows.y.ndim == 2 and not plan.batch_shape and (state is None or not state.status.ndim)
    if not (single and isinstance(rows.y, np.ndarray)) or is_traced((arrays, rows, key)):
        return compiled.run(plan, task, arrays, state, rows, None, key), None
    padded, lengths = series.stack([rows], series.bucket(len(rows.y)), float_dtype())
    padded = Rows(*(None if array is None else array[0] for array in padded))
    return compiled.run(plan, task, arrays, state, padded, lengths[0], key), len(rows.y)


def _trimmed(result: Posterior, trim: Any) -> Posterior:
    probs, terms, extras = jax.tree.map(trim, (result.probs, result.log_predictive, result.extras))
    return result.replace(probs=probs, log_predictive=terms, extras=extras)


def _apply_to_list(
    plan: Plan, arrays: list[Any], task: Task, parts: list[Rows], states: Any, key: Any
) -> list[Posterior]:
    if plan.batch_shape not in ((), (len(parts),)):
        raise InputError(f"A batch of {plan.batch_shape} models cannot take {len(parts)} series.")
    if isinstance(states, list | tuple) and len(states) != len(parts):
        raise InputError(f"There are {len(parts)} series but {len(states)} states.")
    results: list[Any] = [None] * len(parts)
    batches = []
    for members in series.groups([len(part.y) for part in parts]):
        length = series.bucket(len(parts[members[-1]].y), len(members))
        numbers = np.array(members, np.int32)
        rows, lengths = series.stack([parts[number] for number in members], length, float_dtype())
        group_plan, group_arrays, state = plan, arrays, states
        if plan.batch_shape:
            group_arrays = members_of(arrays, numbers)
            group_plan = Plan(plan.model(group_arrays)).for_gaps(plan.gaps)
        if isinstance(states, list | tuple):
            state = _stack_states([states[number] for number in members])
        batch = compiled.run(group_plan, task, group_arrays, state, rows, lengths, key, numbers)
        batches.append((members, batch, lengths))  # it runs while the next is stacked
    for members, batch, lengths in batches:
        for number, result in zip(members, _unstack(batch, lengths), strict=True):
            results[number] = result
    return results


def members_of(arrays: list[Any], numbers: int | np.ndarray) -> list[Any]:
    """Some models of a batch. Concrete ones are picked on the host, where nothing compiles."""
    if is_tracing() or jax.process_count() > 1:
        return [array[numbers] for array in arrays]
    return jax.device_put([np.asarray(array)[numbers] for array in arrays])


def _stack_states(states: list[State]) -> State:
    for state in states:
        check_state(state)
    library: Any = jax.numpy if is_traced(states) else np
    return jax.tree.map(lambda *leaves: library.stack(leaves), *states)


def _unstack(batch: Posterior, lengths: np.ndarray) -> list[Posterior]:
    """Each series' result. They are views of host arrays: a device slice would compile."""
    per_row = {id(a) for a in jax.tree.leaves((batch.probs, batch.log_predictive, batch.extras))}
    leaves, structure = jax.tree.flatten(batch)
    columns = []
    for leaf in leaves:
        array = leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)
        if id(leaf) in per_row:
            columns.append([array[i, :length] for i, length in enumerate(lengths.tolist())])
        else:
            columns.append(list(array))
    return [jax.tree.unflatten(structure, own) for own in zip(*columns, strict=True)]
