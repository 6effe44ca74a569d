"""Forecasts and samples: the rows ahead, a gap at the end of the past, and the compiled passes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import blank_if, is_traced
from jaxhmm.core import compiled, dispatch
from jaxhmm.core import status as checks
from jaxhmm.core.compiled import Plan
from jaxhmm.core.distributions import Asking, Draws, Question
from jaxhmm.core.engine import FORECAST_PATHS, Belief, Engine
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Forecast, Posterior, Source, State
from jaxhmm.core.status import Status
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Rows


def forecast(
    model: Any,
    y: Any,
    horizon: int | None,
    *,
    state: Any,
    future_exog: Any,
    future_covariates: Any,
    key: Array | None,
    **inputs: Any,
) -> Forecast | list[Forecast]:
    """The work of `Model.forecast`. `inputs` go with `y`."""
    horizon, (plan, arrays) = check_count("horizon", horizon), model.plan()
    gaps: list[Rows | None] = []
    if y is not None:
        data = series.read(y, **inputs, names=plan.names, learn=False)
        order = 0 if plan.sizes.carries_lags else plan.sizes.order
        split = (split_off_gap(rows, order) for rows in data.parts)
        parts, gaps = map(list, zip(*split, strict=True))
        data = data._replace(parts=parts)
        state = dispatch.apply(plan, arrays, compiled.filter_task, data, state, key, _state_of)
    elif state is None:
        raise InputError("`forecast` needs the past rows ", Option("y"), ", or a `state`.")
    elif given := [name for name, value in inputs.items() if value is not None]:
        raise InputError(
            Option(min(given)),
            " goes with past rows, and there are none; "
            "future values go in `future_exog` and `future_covariates`.",
        )

    def one(model: Any, number: int, state: Any, *given: Any, strict: bool) -> Forecast:
        future = future_rows(plan, horizon, *given, prefix="future_")  # type: ignore[misc]
        own, values = model.plan()
        return _from_state(own, values, state, gaps[number] if gaps else None, future, key, strict)

    if not isinstance(state, list | tuple):
        return one(model, 0, state, future_exog, future_covariates, strict=True)
    exog = series.split("future_exog", future_exog, len(state))
    covariates = series.split("future_covariates", future_covariates, len(state))
    each = enumerate(zip(state, exog, covariates, strict=True))
    return [one(model.member(number), number, *given, strict=False) for number, given in each]


def _state_of(result: Posterior) -> State | None:
    return result.state


def sample(
    model: Any, key: Array, length: int, exog: Any, covariates: Any, state: State | None
) -> tuple[Array, Array]:
    """The work of `Generative.sample`."""
    plan, arrays = model.plan()
    if plan.valid is False:
        checks.check_parameters(model)
    future = future_rows(plan, check_count("length", length), exog, covariates)
    if state is not None:
        dispatch.check_state(state)
    regimes, y, status = _sample(plan.for_rows([], state), arrays, state, future, key)
    if state is not None and (failed := dispatch.failure(status)):
        dispatch.raise_for(failed, plan, arrays, Data([future], False, plan.names), state, None)
    return regimes, y


def future_rows(plan: Plan, length: int, exog: Any, covariates: Any, prefix: str = "") -> Rows:
    """Blank rows that carry the regressors and covariates of rows yet to be drawn."""
    future = series.read_future(length, plan.sizes.channels, exog, covariates, plan.names, prefix)
    dispatch.check_side_inputs(future, plan.sizes, prefix)
    for role, array in zip(("exog", "covariates"), future[1:3], strict=True):
        if array is not None and not is_traced(array) and not np.isfinite(array).all():
            raise InputError(Option(prefix + role), " must be finite, with no value missing.")
    return future


def split_off_gap(rows: Rows, order: int) -> tuple[Rows, Rows | None]:
    """The rows up to the last that leaves all lags known, and any after it.

    A forecast then starts from the first part, and runs through the second with its known values.
    """
    if not order or is_traced(rows) or rows.y.shape[-2] <= order:
        return rows, None
    whole = ~np.isnan(rows.y).any(-1)
    ends: Any = np.lib.stride_tricks.sliding_window_view(whole, order, -1).all(-1)
    gaps = np.unique(ends[..., ::-1].argmax(-1))
    if len(gaps) > 1 or not gaps[0]:
        return rows, None
    axis = rows.y.ndim - 2
    cut = rows.y.shape[axis] - gaps[0]
    past, gap = (
        jax.tree.map(lambda a, i=i: np.split(np.asarray(a), [cut], axis)[i], rows) for i in (0, 1)
    )
    if (gap.labels is not None and (gap.labels >= 0).any()) or (
        gap.exog is not None and np.isnan(gap.exog).any()
    ):
        return rows, None
    return past, gap._replace(labels=None)


def _from_state(
    plan: Plan,
    arrays: list[Any],
    state: State,
    gap: Rows | None,
    future: Rows,
    key: Any,
    strict: bool,
) -> Forecast:
    """With `strict`, a forecast of one series raises if it fails."""
    dispatch.check_state(state)
    plan = plan.for_rows([], state)
    probs, mean, variance, status = _moments(plan, arrays, state, gap, future, key)
    if strict and (failed := dispatch.failure(status)):
        rows = future if gap is None else jax.tree.map(lambda *a: np.concatenate(a), gap, future)
        dispatch.raise_for(failed, plan, arrays, Data([rows], False, plan.names), state, None)
    source = _Ahead(arrays, state, gap, future, key, status, plan, status.ndim)
    names = plan.names
    return Forecast(probs, mean, variance, status, source, names.columns, names.regime_names)


def pooled(forecast: Forecast) -> Forecast:
    """The equal mixture of the forecasts of one series by a batch of models."""
    probs, mean, variance, status = _pooled(
        forecast.probs, forecast.mean, forecast.variance, forecast.status
    )
    count = -(-FORECAST_PATHS // len(forecast.status))
    source = _Pooled(dataclasses.replace(forecast.source, count=count))  # type: ignore[call-arg]
    return forecast.replace(probs=probs, mean=mean, variance=variance, status=status, source=source)


@traces.kept(0, lambda *_: xla.QUICKEST)
def _pooled(probs: Array, mean: Any, variance: Any, status: Array) -> tuple:
    if mean is not None:
        mean, variance = _mixed(mean, variance)
    return probs.mean(0), mean, variance, status.max()


@traces.kept(0, lambda *_: xla.QUICKEST)
def _mixed(means: Array, variances: Array) -> tuple[Array, Array]:
    mean, spread = Draws(means).moments()
    return mean, variances.mean(0) + spread


class _Ahead(Source):
    arrays: list[Any]
    state: State
    gap: Rows | None
    future: Rows
    key: Array | None
    status: Array
    plan: Plan = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    is_summed: bool = eqx.field(static=True, default=False)
    count: int = eqx.field(static=True, default=FORECAST_PATHS)

    def answer(self, question: Question, levels: Any = None) -> Any:
        def answer(own: _Ahead) -> Any:
            asked = own.plan, question, own.is_summed, own.count, levels, own.status
            return _ahead(*asked, own.arrays, own.state, own.gap, own.future, own.key)

        return over_new_axes(answer, self, self.status.ndim - self.rank, levels)

    def summed(self) -> Source:
        if self.is_summed:
            raise ValueError("This is a forecast of running sums already.")
        return dataclasses.replace(self, is_summed=True)


class _Pooled(Source):
    members: Source

    def answer(self, question: Question, levels: Any = None) -> Any:
        if question == "moments":
            return _mixed(*self.members.answer(question))
        return _of_pooled(question, levels, self.members.answer("draws"))

    def summed(self) -> Source:
        return _Pooled(self.members.summed())


def over_new_axes(answer: Callable, source: Source, count: int, levels: Any) -> Any:
    """A Forecast that came out of `vmap` has more leading axes than it was made with."""
    for _ in range(count):
        answer = jax.vmap(answer, out_axes=np.ndim(levels))
    return answer(source)


def arranged(question: Question, levels: Any, found: Any) -> Any:
    """Answers that are stacked by row, (..., H, levels or draws, D), as a `Source` gives them."""
    if question == "moments":
        return found
    if question == "draws":
        return found.swapaxes(-2, -3)
    found = jnp.moveaxis(found, -2, 0)
    return found.reshape(*levels.shape, *found.shape[1:])


@traces.kept(1)
def _of_pooled(question: Question, levels: Any, paths: Array) -> Any:
    by_row = paths.transpose(2, 1, 0, 3).reshape(paths.shape[2], -1, paths.shape[3])
    ask = Asking(question, levels)
    return arranged(question, levels, jax.lax.map(lambda y: ask(Draws(y)), by_row))


@traces.kept(1)
def _sample(
    plan: Plan, arrays: list[Any], state: State | None, future: Rows, key: Array
) -> tuple[Array, Array, Array]:
    def one(arrays: list[Any], state: State | None, future: Rows, key: Array) -> tuple:
        engine, future = plan.engine(arrays), compiled.as_floats(future)
        if state is None:
            drawn, valid = engine.sample(key, future), plan.holds(arrays)
            status = jnp.where(valid, 0, Status.INVALID_PARAMETERS.value)
            if valid is True:
                return *drawn, status
        else:
            drawn = engine.sample_from(
                compiled.resumed(plan, engine, state, key).belief, key, future
            )
            status = _judged(plan, arrays, state.status, drawn[1][0])
        return *jax.tree.map(partial(blank_if, status != 0), drawn), status

    return over_series(one, plan, arrays, state, future, key)


def over_series(
    one: Callable, plan: Plan, arrays: list[Any], state: State | None, rows: Any, key: Array | None
) -> Any:
    """`one(arrays, state, rows, key)` for each series. `rows` may be several `Rows`."""
    own = jax.tree.leaves(rows, lambda node: isinstance(node, Rows))
    batch = max((each.y.shape[:-2] for each in own), key=len)

    def broadcast(each: Rows) -> Rows:
        extra = batch[: len(batch) + 2 - each.y.ndim]
        return jax.tree.map(lambda array: jnp.broadcast_to(array, extra + array.shape), each)

    rows = jax.tree.map(broadcast, rows, is_leaf=lambda node: isinstance(node, Rows))
    shapes = [plan.batch_shape, () if state is None else state.status.shape, batch]
    batch = max(shapes, key=len)
    operands = [arrays, state, rows, compiled.keys_for(key, batch)]
    return compiled.over_batch(one, operands, [*shapes, batch])


def _judged(plan: Plan, arrays: list[Any], status: Array, values: Array | None) -> Array:
    invalid = (status == 0) & ~jnp.array(plan.holds(arrays))
    status = jnp.where(invalid, Status.INVALID_PARAMETERS.value, status)
    if values is None:
        return status
    return jnp.where((status == 0) & jnp.isnan(values).any(), Status.MISSING_LAGS.value, status)


def _start(
    plan: Plan, arrays: list[Any], state: State, gap: Rows | None, key: Array
) -> tuple[Engine, Belief]:
    engine = plan.engine(arrays)
    belief = compiled.resumed(plan, engine, state, key).belief
    return engine, belief if gap is None else engine.with_gap(belief, compiled.as_floats(gap))


@traces.kept(1)
def _moments(
    plan: Plan, arrays: list[Any], state: State, gap: Rows | None, future: Rows, key: Array | None
) -> tuple:
    """Probabilities, means and variances ahead, and the status."""

    def one(arrays: list[Any], state: State, rows: tuple, key: Array) -> tuple:
        gap, future = rows
        engine, belief = _start(plan, arrays, state, gap, key)
        found, status = engine.moments(belief, compiled.as_floats(future), key), state.status
        if gap is not None:
            status = jnp.maximum(status, checks.screen(gap, plan.sizes.regimes, False, None, True))
        screened = checks.screen(
            future, plan.sizes.regimes, False, None, engine.has_started(belief)
        )
        status = _judged(plan, arrays, jnp.maximum(status, screened), found[1])
        return *jax.tree.map(partial(blank_if, status != 0), found), status

    if _batch_draws_for_moments(plan, arrays, state, future):
        one = jax.custom_batching.sequential_vmap(one)
    return over_series(one, plan, arrays, state, (gap, future), key)


def _batch_draws_for_moments(plan: Plan, arrays: list[Any], state: State, future: Rows) -> bool:
    batch = plan.batch_shape or state.status.shape or future.y.shape[:-2]
    member = [array[(0,) * len(plan.batch_shape)] for array in arrays]
    return bool(batch) and future.y.shape[-2] > 1 and plan.engine(member).draws_for_moments


@traces.kept(4)
def _ahead(
    plan: Plan,
    question: Question,
    summed: bool,
    count: int,
    levels: Array | None,
    status: Array,
    arrays: list[Any],
    state: State,
    gap: Rows | None,
    future: Rows,
    key: Array | None,
) -> Any:
    def one(arrays: list[Any], state: State, rows: tuple, key: Array) -> Any:
        engine, belief = _start(plan, arrays, state, rows[0], key)
        future, ask = compiled.as_floats(rows[1]), Asking(question, levels)
        if summed and question == "moments":
            return engine.summed_moments(belief, future, key)
        if question != "draws":
            return (engine.summed if summed else engine.ahead)(belief, future, key, ask)
        by_row = engine.simulate(belief, future, key, lambda y: y, count)[1]
        by_row = jnp.cumsum(by_row, 0) if summed else by_row
        # Paths come sorted by their first regime, but any few should be a fair sample.
        return by_row[:, np.random.default_rng(0).permutation(count).astype(np.int32)]

    # One series at a time: its paths take megabytes.
    if question != "moments" or _batch_draws_for_moments(plan, arrays, state, future):
        one = jax.custom_batching.sequential_vmap(one)
    found = over_series(one, plan, arrays, state, (gap, future), key)
    return arranged(question, levels, blanked(status, found))


def blanked(status: Array, found: Any) -> Any:
    """`found`, with NaN for each series that failed."""
    return jax.tree.map(lambda array: blank_if(status.T != 0, array.T).T, found)
