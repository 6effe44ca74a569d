"""`one_step`: the forecast of each row of a series from the rows before it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces
from jaxhmm.backend.numerics import float_dtype, is_traced, is_tracing
from jaxhmm.core import compiled, dispatch, forecasting
from jaxhmm.core.compiled import Plan
from jaxhmm.core.distributions import Asking, Question
from jaxhmm.core.engine import Belief, Engine, Length
from jaxhmm.core.results import Forecast, Posterior, Source, State
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Data, Rows


def one_step(
    plan: Plan, arrays: list[Any], data: Data, state: Any, key: Array | None
) -> Forecast | list[Forecast]:
    """The work of `Model.one_step`."""

    def forecast(found: Posterior, rows: Rows, *given: Any) -> Forecast:
        # A copy, since the caller may reuse the array before a quantile is asked for.
        rows = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, rows)
        source = _EachRow(rows, found.status, np.ndim(found.status), *given)
        moments = found.extras.get("mean"), found.extras.get("variance")
        names = plan.names.columns, plan.names.regime_names
        return Forecast(found.probs, *moments, found.status, source, *names, in_sample=True)

    found = dispatch.apply(plan, arrays, _moments_task, data, state, key)
    if not data.is_list:
        return forecast(found, data.parts[0], plan, arrays, state, key)
    states = state if isinstance(state, list | tuple) else [state] * len(found)
    model, each = plan.model(arrays), enumerate(zip(found, data.parts, states, strict=True))
    return [
        forecast(one, rows, *model.member(number).plan(), own, key, np.int32(number))
        for number, (one, rows, own) in each
    ]


def _moments_task(engine: Engine, belief: Belief, rows: Rows, length: Length, key: Array) -> Any:
    estimate, (mean, variance) = engine.one_step(belief, rows, length, key, Asking("moments"))
    return None, estimate._replace(extras={"mean": mean, "variance": variance})


class _EachRow(Source):
    rows: Rows
    status: Array
    rank: int = eqx.field(static=True)
    plan: Plan = eqx.field(static=True)
    arrays: list[Any]
    state: State | None
    key: Array | None
    number: Any = None  # the series' place in its list

    def answer(self, question: Question, levels: Any = None) -> Any:
        def answer(own: _EachRow, rows: Rows | None = None) -> Any:
            given = own.status, own.arrays, own.state, rows or own.rows, own.key, own.number
            return _each_row(plan, question, levels, *given)

        plan = self.plan.for_rows([self.rows.y], self.state)
        rows, extra = self.rows, np.ndim(self.status) - self.rank
        if np.ndim(self.status) or is_tracing() or is_traced(self):
            return forecasting.over_new_axes(answer, self, extra, levels)
        # Padded and trimmed on the host, so that few lengths compile.
        padded = series.stack([rows], series.bucket(len(rows.y)), float_dtype())[0]
        found = answer(self, jax.tree.map(lambda array: array[0], padded))
        return jax.device_put(np.asarray(found)[..., : len(rows.y), :])


@traces.kept(2)
def _each_row(
    plan: Plan,
    question: Question,
    levels: Array | None,
    status: Array,
    arrays: list[Any],
    state: State | None,
    rows: Rows,
    key: Array | None,
    number: Array | None,
) -> Any:
    def one(arrays: list[Any], state: State | None, rows: Rows, key: Array) -> Any:
        engine, rows = plan.engine(arrays), compiled.as_floats(rows)
        belief, length = compiled.resumed(plan, engine, state, key).belief, jnp.int32(len(rows.y))
        return engine.one_step(belief, rows, length, key, Asking(question, levels))[1]

    if number is not None:
        key = jax.random.fold_in(compiled.keys_for(key, ()), number)
    found = forecasting.over_series(one, plan, arrays, state, rows, key)
    return forecasting.arranged(question, levels, forecasting.blanked(status, found))
