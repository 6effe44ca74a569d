"""The verbs that every model has."""

import abc
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxhmm.core import compiled, dispatch, forecasting, in_sample, streaming
from jaxhmm.core.compiled import Plan, Sizes, Task
from jaxhmm.core.engine import Engine
from jaxhmm.core.parameters import Block, static
from jaxhmm.core.results import Forecast, Posterior, State
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names, RowLike, Rows, SeriesLike, SeriesList, SideInput
from jaxhmm.inputs.words import Alphabets

States = State | Sequence[State] | None
"""Where to resume: one state or, with a list of series, one for each."""


class Inputs(TypedDict, total=False):
    """The keywords of every verb, for its overloads."""

    exog: SideInput
    covariates: SideInput
    labels: SideInput
    key: Array | None


class Model(Block):
    """A model of regimes: the base of `HMM`, `SwitchingKalman`, `KernelHMM` and `SwitchingGP`.

    Every verb takes `y` as one series, (T,) or (T, D); as a batch, (..., T, D); or as a list of
    series, and then returns a list. A series is an array or a pandas or polars table, in time
    order, with NaN for a missing value. A plain call on one series raises `InputError` if it
    fails. Otherwise a series that fails gets NaN and a `Status`.

    Args:
        columns: The channels' names, by which they are picked from a table.
        exog_columns: The same for the regressors.
        covariate_columns: The same for the covariates.
        regime_names: A name for each regime, which labels may then use.
        alphabets: For each channel, the words that stand for the codes 0, 1, ..., or `None` if it
            holds numbers.
    """

    columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    exog_columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    covariate_columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    regime_names: tuple[str, ...] | None = static(default=None, kw_only=True)
    alphabets: Alphabets | None = static(default=None, kw_only=True)

    @abc.abstractmethod
    def engine(self, hint: Any) -> Engine:
        """The array maths of one model of the batch. It is called inside the compiled pass.

        Args:
            hint: What `hint()` returned.
        """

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

    def lasting_hint(self) -> Hashable:
        """What `engine` may assume of every model that a fit reaches from this one, if anything."""
        return None

    def check_names(self) -> None:
        """Refuse names that do not fit. Subclasses call this once their own checks have passed."""
        if all(names is None for names in self.names):
            return
        sizes = self.plan()[0].sizes
        counts = (sizes.channels, sizes.exog, sizes.covariates, sizes.regimes)
        for field, names, count in zip(Names._fields, self.names, counts, strict=False):
            if names is not None and not (_are_words(names) and len(names) == count):
                raise InputError(
                    Option(field), f" must be {count} different strings, not {names!r}."
                )
        if self.alphabets is not None and not (
            len(self.alphabets) == sizes.channels
            and all(words is None or _are_words(words) for words in self.alphabets)
        ):
            raise InputError(
                Option("alphabets"),
                f" must hold, for each of {sizes.channels} channel(s), a list of different words "
                f"or None, not {self.alphabets!r}.",
            )

    @property
    def n_regimes(self) -> int:
        """K, the number of regimes."""
        return self.plan()[0].sizes.regimes

    @property
    def n_channels(self) -> int:
        """D, the number of values in a row."""
        return self.plan()[0].sizes.channels

    @property
    def names(self) -> Names:
        """All that the model remembers of its training tables."""
        return Names(*(getattr(self, field) for field in Names._fields))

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
        y: SeriesLike | SeriesList,
        *,
        pick: Callable[[Posterior], Any] = lambda result: result,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        state: States = None,
        key: Array | None = None,
    ) -> PyTree:
        """Read the input and do `task` on each series. Every verb is made of this.

        Args:
            task: The work on one series, given the engine.
            y: A series, a batch or a list of series.
            pick: What to return of each `Posterior`. Its arrays may be NumPy's.
            exog: The emission's regressors.
            covariates: The drivers of the transitions.
            labels: Known regimes.
            state: Where to resume.
            key: The random key.
        """
        plan, arrays = self.plan()
        if isinstance(y, jax.Array) and y.size > 1 and exog is covariates is labels is None:
            # Nothing to convert. A (T,) series gets its channel axis inside the compiled pass.
            data = series.Data([Rows(y)], False, plan.names)
        else:
            data = series.read(y, exog, covariates, labels, names=plan.names, learn=False)
        return dispatch.apply(plan, arrays, task, data, state, key, pick)

    @overload
    def filter(
        self, y: SeriesList, state: States = None, **inputs: Unpack[Inputs]
    ) -> list[Posterior]: ...
    @overload
    def filter(
        self, y: SeriesLike, state: State | None = None, **inputs: Unpack[Inputs]
    ) -> Posterior: ...
    def filter(
        self,
        y: SeriesLike | SeriesList,
        state: States = None,
        *,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Posterior | list[Posterior]:
        """The regime probabilities of each row, given the rows up to it.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, to carry on from its last row.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C). Row t drives the one into row t.
            labels: Known regimes, (T,): integers with -1 for unknown, or words with blanks.
            key: The random key of an engine that draws. Without it, a fixed seed.

        Returns:
            A `Posterior`, or one for each series of a list.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> today = model.filter([0.2, -0.5, 3.8])
            >>> today.regimes.tolist()
            [0, 0, 1]
            >>> model.filter([2.0], state=today.state).regimes.tolist()
            [1]
        """
        task = compiled.filter_task
        return self.apply(
            task, y, exog=exog, covariates=covariates, labels=labels, state=state, key=key
        )

    @overload
    def smooth(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[Inputs]
    ) -> list[Posterior]: ...
    @overload
    def smooth(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[Inputs]
    ) -> Posterior: ...
    def smooth(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Posterior | list[Posterior]:
        """The regime probabilities of each row, given the whole series.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C). Row t drives the one into row t.
            labels: Known regimes, (T,): integers with -1 for unknown, or words with blanks.
            key: The random key of an engine that draws. Without it, a fixed seed.

        Returns:
            A `Posterior`, or one for each series of a list.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> model.smooth([0.2, 3.8, np.nan, 4.1]).regimes.tolist()
            [0, 1, 1, 1]
        """
        task = compiled.smooth_task
        return self.apply(
            task, y, exog=exog, covariates=covariates, labels=labels, state=state, key=key
        )

    @overload
    def log_likelihood(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[Inputs]
    ) -> list[Float[Array, ""]]: ...
    @overload
    def log_likelihood(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[Inputs]
    ) -> Float[Array, "..."]: ...
    def log_likelihood(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Float[Array, "..."] | list[Float[Array, ""]]:
        """The log density of each series. It can be differentiated.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, on whose rows to condition.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C). Row t drives the one into row t.
            labels: Known regimes, (T,). The density is then of the rows and labels together.
            key: The random key of an engine that draws. Without it, a fixed seed.

        Returns:
            One value for each series: -inf if it is impossible under the model.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian([0], 1))
            >>> round(float(model.log_likelihood([0.0, 1.0])), 3)
            -2.338
        """
        return self.apply(
            compiled.likelihood_task,
            y,
            pick=lambda result: result.log_likelihood,
            exog=exog,
            covariates=covariates,
            labels=labels,
            state=state,
            key=key,
        )

    def init(self, key: Array | None = None, *, batch: int | tuple[int, ...] = ()) -> State:
        """The state before any row.

        Args:
            key: The random key of an engine that draws. Without it, a fixed seed.
            batch: How many streams run side by side, or their shape. By default, one.
        """
        plan, arrays = self.plan()
        return compiled.init(
            plan, (batch,) if isinstance(batch, int) else tuple(batch), arrays, key
        )

    def step(
        self,
        state: State,
        row: RowLike,
        *,
        exog: RowLike = None,
        covariates: RowLike = None,
        labels: RowLike = None,
    ) -> tuple[State, Float[Array, "... regimes"]]:
        """Absorb one row of a stream. Stepping through a series equals filtering it.

        Args:
            state: From `init`, from the last `step`, or the `.state` of a `Posterior`.
            row: A value, one for each channel, or values by column name.
            exog: This row's regressors.
            covariates: The drivers of the transition into this row.
            labels: This row's regime, if it is known.

        Returns:
            The new state, and this row's regime probabilities.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> state, probs = model.step(model.init(), 2.0)
            >>> print(np.round(probs, 2))
            [0.5 0.5]
        """
        plan, arrays = self.plan()
        if (
            type(row) is np.ndarray
            and row.dtype.kind == "f"
            and exog is covariates is labels is None
        ):
            return streaming.step(plan, arrays, state, Rows(row))
        return streaming.step(
            plan, arrays, state, series.read_row(row, exog, covariates, labels, plan.names)
        )

    @overload
    def forecast(
        self,
        y: SeriesList,
        horizon: int,
        *,
        state: States = None,
        future_exog: SideInput = None,
        future_covariates: SideInput = None,
        **inputs: Unpack[Inputs],
    ) -> list[Forecast]: ...
    @overload
    def forecast(
        self,
        *,
        horizon: int,
        state: Sequence[State],
        future_exog: SideInput = None,
        future_covariates: SideInput = None,
        key: Array | None = None,
    ) -> list[Forecast]: ...
    @overload
    def forecast(
        self,
        y: SeriesLike | None = None,
        horizon: int | None = None,
        *,
        state: State | None = None,
        future_exog: SideInput = None,
        future_covariates: SideInput = None,
        **inputs: Unpack[Inputs],
    ) -> Forecast: ...
    def forecast(
        self,
        y: SeriesLike | SeriesList | None = None,
        horizon: int | None = None,
        *,
        state: States = None,
        future_exog: SideInput = None,
        future_covariates: SideInput = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Forecast | list[Forecast]:
        """The distribution of the rows that follow `y`, or `state`.

        Args:
            y: The past rows: a series, a batch or a list of series.
            horizon: H, how many rows ahead.
            state: Where the past rows end or, with `y`, where they begin.
            future_exog: The regressors of the rows ahead, (H, E), if the model has any.
            future_covariates: Their covariates, (H, C), if the model has any.
            exog: The regressors of the past rows.
            covariates: The covariates of the past rows.
            labels: The known regimes of the past rows.
            key: The random key of simulated paths. Without it, a fixed seed.

        Returns:
            A `Forecast`, or one for each series of a list.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> ahead = model.forecast([3.8, 4.1], horizon=2)
            >>> [round(mean, 2) for mean in ahead.mean[:, 0].tolist()]
            [3.6, 3.28]
        """
        return forecasting.forecast(
            self,
            y,
            horizon,
            state=state,
            future_exog=future_exog,
            future_covariates=future_covariates,
            key=key,
            exog=exog,
            covariates=covariates,
            labels=labels,
        )

    @overload
    def one_step(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[Inputs]
    ) -> list[Forecast]: ...
    @overload
    def one_step(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[Inputs]
    ) -> Forecast: ...
    def one_step(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Forecast | list[Forecast]:
        """The distribution of each row, given only the rows before it.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C). Row t drives the one into row t.
            labels: Known regimes, (T,). A row's own label is not used to forecast it.
            key: The random key of anything that is simulated. Without it, a fixed seed.

        Returns:
            A `Forecast` with T rows, or one for each series of a list. A row that lacks a
            regressor, or a lag that the model cannot carry, has NaN for all but its `probs`.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> each = model.one_step([3.8, 4.1, 0.2])
            >>> [round(mean, 1) for mean in each.mean[:, 0].tolist()]
            [2.0, 3.6, 3.6]
            >>> each.quantiles([0.01, 0.05]).shape
            (2, 3, 1)
        """
        plan, arrays = self.plan()
        data = series.read(y, exog, covariates, labels, names=plan.names, learn=False)
        return in_sample.one_step(plan, arrays, data, state, key)

    def member(self, number: int) -> Self:
        """One model of a batch. A single model is every member of its own.

        Args:
            number: Its place along the first axis of the batch.
        """
        plan, arrays = self.plan()
        return plan.model(dispatch.members_of(arrays, number)) if plan.batch_shape else self


class Generative(Model):
    """A model that can also draw new series."""

    def sample(
        self,
        key: Array,
        length: int,
        *,
        state: State | None = None,
        exog: SideInput = None,
        covariates: SideInput = None,
    ) -> tuple[Int[Array, "... rows"], Float[Array, "... rows channels"]]:
        """Draw a new series, or the rows that follow a state.

        Args:
            key: The random key.
            length: T, how many rows.
            state: The `.state` of a result, whose rows these are to follow.
            exog: The regressors of those rows, (T, E), if the model has any.
            covariates: Their covariates, (T, C), if the model has any.

        Returns:
            The regimes, (T,), and the rows, (T, D). A channel of words is drawn as its codes.

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> regimes, y = model.sample(jax.random.key(0), 100)
            >>> regimes.shape, y.shape
            ((100,), (100, 1))
        """
        return forecasting.sample(self, key, length, exog, covariates, state)


def _are_words(names: object) -> bool:
    return (
        isinstance(names, tuple)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names)
    )


# Beside the models rather than on them: a model's attributes are its pytree.
_PLANS: dict[int, tuple[Plan, list[Any]]] = {}
