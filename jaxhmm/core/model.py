"""The verbs that every model has."""

import abc
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.core import compiled, dispatch
from jaxhmm.core.compiled import Plan, Sizes, Task
from jaxhmm.core.engine import Engine
from jaxhmm.core.forecasting import forecast, future_rows, split_off_gap
from jaxhmm.core.parameters import Block, check_count, static
from jaxhmm.core.results import Forecast, State
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Names, Rows


class Model(Block):
    """A model of regimes. `y` is a series, a batch or a list of series; see docs/data.md."""

    columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    exog_columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    covariate_columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    regime_names: tuple[str, ...] | None = static(default=None, kw_only=True)

    @abc.abstractmethod
    def engine(self, hint: Any) -> Engine:
        """The array maths of one model of the batch. It is called inside the compiled pass."""

    @abc.abstractmethod
    def sizes(self) -> Sizes:
        """The widths of one model of the batch, from the shapes of its leaves alone."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of every leaf, if this is a batch of models."""

    def hint(self) -> Hashable:
        """What `engine` may assume of the parameters' values, if they can be read."""
        return None

    def check_names(self) -> None:
        """Refuse names that do not fit. Subclasses call this once their own checks have passed."""
        if all(names is None for names in self.names):
            return
        sizes = self.plan()[0].sizes
        counts = (sizes.channels, sizes.exog, sizes.covariates, sizes.regimes)
        for field, names, count in zip(Names._fields, self.names, counts, strict=True):
            words = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
            if names is not None and not (words and len(set(names)) == len(names) == count):
                raise ValueError(f"`{field}` must be {count} different strings, not {names!r}.")

    @property
    def n_regimes(self) -> int:
        return self.plan()[0].sizes.regimes

    @property
    def n_channels(self) -> int:
        return self.plan()[0].sizes.channels

    @property
    def names(self) -> Names:
        return Names(self.columns, self.exog_columns, self.covariate_columns, self.regime_names)

    def plan(self) -> tuple[Plan, list[Any]]:
        """This model as a compiled pass takes it: its structure, and its arrays."""
        if (known := _PLANS.get(id(self))) is None:
            plan = Plan(self)
            known = _PLANS[id(self)] = plan, plan.arrays_of(self)
            weakref.finalize(self, _PLANS.pop, id(self), None)
        return known

    def apply(
        self,
        task: Task,
        y: Any,
        *,
        pick: Callable[[Any], Any] = lambda result: result,
        exog: Any = None,
        covariates: Any = None,
        labels: Any = None,
        state: Any = None,
        key: Array | None = None,
    ) -> Any:
        """Read the input, do `task` on each series, and return `pick` of each `Posterior`."""
        plan, arrays = self.plan()
        if isinstance(y, jax.Array) and y.size > 1 and exog is covariates is labels is None:
            # Nothing to convert. A (T,) series gets its channel axis inside the compiled pass.
            data = series.Data([Rows(y)], False, plan.names)
        else:
            data = series.read(y, exog, covariates, labels, names=plan.names, learn=False)
        result = dispatch.apply(plan, arrays, task, data, state, key)
        return [pick(each) for each in result] if data.is_list else pick(result)

    def filter(self, y: Any, state: Any = None, **inputs: Any) -> Any:
        """The `Posterior` of each row given the rows up to it. `state=` resumes an earlier one.

        Like every verb, it takes `exog=`, `covariates=`, `labels=` and `key=`.
        """
        return self.apply(compiled.filter_task, y, state=state, **inputs)

    def smooth(self, y: Any, **inputs: Any) -> Any:
        """The `Posterior` of each row given the whole series."""
        return self.apply(compiled.smooth_task, y, **inputs)

    def log_likelihood(self, y: Any, **inputs: Any) -> Any:
        """The log density of each series (and of its labels, if given); -inf if impossible."""
        return self.apply(compiled.likelihood_task, y, pick=lambda r: r.log_likelihood, **inputs)

    def init(self, key: Array | None = None, *, batch: int | tuple[int, ...] = ()) -> State:
        """The state before any row, for one stream or a `batch` of them."""
        plan, arrays = self.plan()
        return compiled.init(
            plan, (batch,) if isinstance(batch, int) else tuple(batch), arrays, key
        )

    def step(
        self,
        state: State,
        row: Any,
        *,
        exog: Any = None,
        covariates: Any = None,
        labels: Any = None,
    ) -> tuple[State, Array]:
        """Absorb one row. Returns the new state and that row's regime probabilities."""
        plan, arrays = self.plan()
        rows = series.read_row(row, exog, covariates, labels, plan.names)
        dispatch.check_state(state)
        dispatch.check_side_inputs(rows, plan.sizes, width=False)
        after, probs = compiled.step(plan, arrays, state, rows)
        if status := dispatch.failure(after.status):
            as_series = Rows(*(None if a is None else np.reshape(a, (1, -1)) for a in rows))
            labels = None if labels is None else as_series.labels[0]
            dispatch.raise_for(status, plan, as_series._replace(labels=labels), state, None)
        return after, probs

    def forecast(
        self,
        y: Any = None,
        horizon: int | None = None,
        *,
        state: Any = None,
        future_exog: Any = None,
        future_covariates: Any = None,
        key: Array | None = None,
        **inputs: Any,
    ) -> Any:
        """The `Forecast` of the `horizon` rows after `y`, or after `state`.

        A model with regressors or covariates needs their future values, one row for each step.
        """
        horizon, plan = check_count("horizon", horizon), self.plan()[0]
        gaps: list[Rows | None] = []
        if y is not None:
            data = series.read(y, **inputs, names=plan.names, learn=False)
            parts, gaps = map(
                list,
                zip(*(split_off_gap(rows, plan.sizes.order) for rows in data.parts), strict=True),
            )
            past = dispatch.apply(
                *self.plan(), compiled.filter_task, data._replace(parts=parts), state, key
            )
            state = [each.state for each in past] if data.is_list else past.state
        elif state is None:
            raise ValueError("`forecast` needs the past rows `y`, or a `state`.")
        elif inputs:
            raise ValueError(
                f"`{min(inputs)}` goes with past rows, and there are none; "
                "future values go in `future_exog` and `future_covariates`."
            )

        def one(model: Model, number: int, state: Any, *given: Any, strict: bool) -> Forecast:
            future = future_rows(plan, horizon, *given, prefix="future_")  # type: ignore[misc]
            return forecast(
                *model.plan(), state, gaps[number] if gaps else None, future, key, strict
            )

        if not isinstance(state, list | tuple):
            return one(self, 0, state, future_exog, future_covariates, strict=True)
        exog = series.split("future_exog", future_exog, len(state))
        covariates = series.split("future_covariates", future_covariates, len(state))
        each = enumerate(zip(state, exog, covariates, strict=True))
        return [one(self.member(number), number, *given, strict=False) for number, given in each]

    def member(self, number: int) -> Self:
        """One model of a batch; a single model is every member of its own."""
        plan, arrays = self.plan()
        return plan.model([array[number] for array in arrays]) if plan.batch_shape else self


class Generative(Model):
    """A model that can also draw new series."""

    def sample(
        self, key: Array, length: int, *, exog: Any = None, covariates: Any = None
    ) -> tuple[Array, Array]:
        """Draw `(regimes, y)`, of shapes (length,) and (length, channels)."""
        future = future_rows(self.plan()[0], check_count("length", length), exog, covariates)
        return compiled.sample(*self.plan(), future, key)


# Beside the models rather than on them: a model's attributes are its pytree.
_PLANS: dict[int, tuple[Plan, list[Any]]] = {}
