"""Forecasts and samples: the rows ahead, a gap at the end of the past, and the compiled passes."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces
from jaxhmm.backend.numerics import blank_if, is_traced
from jaxhmm.core import compiled, dispatch
from jaxhmm.core import status as checks
from jaxhmm.core.compiled import Plan
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Forecast, Posterior, State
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
        parts, gaps = map(
            list, zip(*(split_off_gap(rows, plan.sizes.order) for rows in data.parts), strict=True)
        )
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


def sample(model: Any, key: Array, length: int, exog: Any, covariates: Any) -> tuple[Array, Array]:
    """The work of `Generative.sample`."""
    plan, arrays = model.plan()
    if plan.valid is False:
        checks.check_parameters(model)
    future = future_rows(plan, check_count("length", length), exog, covariates)
    return _sample(plan, arrays, future, key)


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
    skipped = 0 if gap is None else gap.y.shape[-2]
    if gap is not None:
        future = jax.tree.map(_joined, gap, future)
    *found, status = _ahead(plan, arrays, state, future, key)
    if strict and (failed := dispatch.failure(status)):
        dispatch.raise_for(failed, plan, arrays, Data([future], False, plan.names), state, None)
    probs, mean, variance = jax.tree.map(lambda a: a[..., skipped:, :] if skipped else a, found)
    simulate = _Simulator(plan, future.y.ndim, skipped, arrays, state, future, key)
    return Forecast(
        probs, mean, variance, status, simulate, plan.names.columns, plan.names.regime_names
    )


def _joined(gap: Any, future: Any) -> Array:
    batch = jnp.broadcast_shapes(gap.shape[:-2], future.shape[:-2])
    return jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (gap, future)], -2)


class _Simulator(eqx.Module):
    """What a `Forecast` needs to simulate its quantiles later."""

    plan: Plan = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    skipped: int = eqx.field(static=True)
    arrays: list[Any]
    state: State
    future: Rows
    key: Array | None

    def __call__(self, levels: Array) -> Array:
        def simulate(own: "_Simulator") -> Array:
            return _ahead(own.plan, own.arrays, own.state, own.future, own.key, levels)

        # A Forecast that came out of `vmap` has more leading axes than it was made with.
        for _ in range(self.future.y.ndim - self.rank):
            simulate = jax.vmap(simulate)
        return simulate(self)[..., self.skipped :, :, :]


@traces.kept(1)
def _sample(plan: Plan, arrays: list[Any], future: Rows, key: Array) -> tuple[Array, Array]:
    shapes = [plan.batch_shape, future.y.shape[:-2]]
    batch = max(shapes, key=len)

    def one(arrays: list[Any], future: Rows, key: Array) -> tuple[Array, Array]:
        drawn = plan.engine(arrays).sample(key, compiled.as_floats(future))
        valid = plan.holds(arrays)
        return drawn if valid is True else jax.tree.map(partial(blank_if, ~jnp.array(valid)), drawn)

    return compiled.over_batch(
        one, [arrays, future, compiled.keys_for(key, batch)], [*shapes, batch]
    )


@traces.kept(1)
def _ahead(
    plan: Plan, arrays: list[Any], state: State, future: Rows, key: Array | None, levels: Any = None
) -> Any:
    """Probabilities, means and variances ahead, and the status; or quantiles at `levels`."""

    def one(arrays: list[Any], state: State, future: Rows, key: Array) -> Any:
        engine, future = plan.engine(arrays), compiled.as_floats(future)
        belief = compiled.resumed(plan, engine, state, key).belief
        screened = checks.screen(
            future, plan.sizes.regimes, False, None, engine.has_started(belief)
        )
        status = jnp.maximum(state.status, screened)
        invalid = (status == 0) & ~jnp.array(plan.holds(arrays))
        status = jnp.where(invalid, checks.Status.INVALID_PARAMETERS.value, status)
        if levels is None:
            found = engine.moments(belief, future, key)
            if found[1] is not None:
                lost = (status == 0) & jnp.isnan(found[1]).any()
                status = jnp.where(lost, checks.Status.MISSING_LAGS.value, status)
            return *jax.tree.map(partial(blank_if, status != 0), found), status
        quantiles = engine.simulate(belief, future, key, partial(_quantiles, levels=levels))[1]
        return blank_if(status != 0, quantiles)

    shapes = [plan.batch_shape, state.status.shape, future.y.shape[:-2]]
    batch = max(shapes, key=len)
    # One series at a time where paths are drawn: each needs megabytes.
    one = one if levels is None else jax.custom_batching.sequential_vmap(one)
    return compiled.over_batch(
        one, [arrays, state, future, compiled.keys_for(key, batch)], [*shapes, batch]
    )


def _quantiles(draws: Array, levels: Array) -> Array:
    # Always one of the draws, so that a quantile of counts is a count.
    return jnp.quantile(draws, levels, axis=0, method="nearest")
