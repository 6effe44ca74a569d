"""The host's side of a forecast: the rows ahead, and a gap at the end of the past."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_traced
from jaxhmm.core import compiled, dispatch
from jaxhmm.core.compiled import Plan
from jaxhmm.core.results import Forecast, State
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Rows


def future_rows(plan: Plan, length: int, exog: Any, covariates: Any, prefix: str = "") -> Rows:
    """Blank rows that carry the regressors and covariates of rows yet to be drawn."""
    future = series.read_future(length, plan.sizes.channels, exog, covariates, plan.names, prefix)
    dispatch.check_side_inputs(future, plan.sizes, prefix)
    for role, array in zip(("exog", "covariates"), future[1:3], strict=True):
        if array is not None and not is_traced(array) and not np.isfinite(array).all():
            raise ValueError(f"`{prefix}{role}` must be finite, with no value missing.")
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


def forecast(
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
    *found, status = compiled.forecast(plan, arrays, state, future, key)
    if strict and (failed := dispatch.failure(status)):
        dispatch.raise_for(failed, plan, future, state, None)
    probs, mean, variance = jax.tree.map(lambda a: a[..., skipped:, :] if skipped else a, found)
    simulate = _Paths(plan, future.y.ndim, skipped, arrays, state, future, key)
    return Forecast(
        probs, mean, variance, status, simulate, plan.names.columns, plan.names.regime_names
    )


def _joined(gap: Any, future: Any) -> Array:
    batch = jnp.broadcast_shapes(gap.shape[:-2], future.shape[:-2])
    return jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (gap, future)], -2)


class _Paths(eqx.Module):
    """What a `Forecast` needs to simulate its quantiles later."""

    plan: Plan = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    skipped: int = eqx.field(static=True)
    arrays: list[Any]
    state: State
    future: Rows
    key: Array | None

    def __call__(self, levels: Array) -> Array:
        def simulate(own: "_Paths") -> Array:
            return compiled.forecast(own.plan, own.arrays, own.state, own.future, own.key, levels)

        # A Forecast that came out of `vmap` has more leading axes than it was made with.
        for _ in range(self.future.y.ndim - self.rank):
            simulate = jax.vmap(simulate)
        return simulate(self)[..., self.skipped :, :, :]
