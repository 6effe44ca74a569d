"""`walk_forward`: which rows each fit and each prediction may see."""

import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple, Unpack, overload

import equinox as eqx
import jax
import numpy as np

from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.backend.progress import progress
from jaxhmm.core import status as checks
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior, State
from jaxhmm.core.status import Status
from jaxhmm.evaluation.backtest.refits import Refitter, Span, filtered, members
from jaxhmm.evaluation.backtest.result import Backtest, Refits, unpredicted
from jaxhmm.evaluation.keywords import FitKeywords, options_for_each
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.problem import THIN
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Message, Option, Place
from jaxhmm.inputs.series import Data, Rows, SeriesLike, SeriesList, SideInput

MANY_ROWS = 2**17  # in one refit of all series
# How much padding may multiply the rows of a group of series. Each group compiles its own refits.
GROWTH = 2


@overload
def walk_forward(
    y: SeriesList,
    min_train: int = 500,
    refit_every: int = 20,
    window: int | None = None,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    **fit_options: Unpack[FitKeywords],
) -> list[Backtest]: ...
@overload
def walk_forward(
    y: SeriesLike,
    min_train: int = 500,
    refit_every: int = 20,
    window: int | None = None,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    **fit_options: Unpack[FitKeywords],
) -> Backtest: ...
def walk_forward(
    y: SeriesLike | SeriesList,
    min_train: int = 500,
    refit_every: int = 20,
    window: int | None = None,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    **fit_options: Unpack[FitKeywords],
) -> Backtest | list[Backtest]:
    """Filter and forecast each row with a model that was fitted on earlier rows only.

    Args:
        y: A series, a batch or a list of series. Each series has its own model.
        min_train: The rows of the first fit, which get no estimate. They settle the model's
            structure, such as its family, until a row has a value that it rules out.
        refit_every: How many rows each model predicts before it is fitted again.
        window: The most rows of a fit. By default it takes all the rows so far.
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        labels: Known regimes. A label is used only once its row is among the training rows.
        **fit_options: Those of `fit_hmm`, such as `n_regimes` and `volatility`.

    Returns:
        A `Posterior` that also has `.forecast`, `.models` and `.fitted_at`, or one for each series
        of a list.

    Examples:
        >>> live = jh.walk_forward(jh.datasets.us_gdp().growth, min_train=120, refit_every=40)
        >>> len(live.models), live.forecast.quantiles(0.05).shape
        (3, (202, 1))
    """
    check_count("min_train", min_train)
    check_count("refit_every", refit_every)
    if window is not None:
        check_count("window", window)
    options = options_for_each("walk_forward", fit_options)
    data = series.read(y, exog, covariates, labels, names=options.names)
    if is_traced(data.parts):
        raise InputError("`walk_forward` cannot be traced; pass it the whole batch of series.")
    lengths = [part.y.shape[-2] for part in data.parts]
    if max(lengths) <= min_train:
        raise InputError(
            Option("min_train"),
            f" is {min_train:,}, but ",
            Option("y"),
            f" has only {max(lengths):,} rows; lower it, to leave some rows to predict.",
        )
    # A group that ends within the training rows has nothing to predict.
    groups = [sorted(g) for g in series.groups(lengths, GROWTH) if lengths[g[-1]] > min_train]
    walks = [
        _Walk(data._replace(parts=[data.parts[n] for n in group]), min_train, refit_every, window)
        for group in groups
    ]
    with progress("Refitting", sum(walk.end - min_train for walk in walks)) as report:
        refitters, done = _first_fits(walks, groups, data, options), 0
        for walk, refitter in zip(walks, refitters, strict=True):
            walk.run(refitter, report, done)
            done += walk.end - min_train
    results = [walk.results() for walk in walks]
    if ruled_out := sum(int(np.isneginf(walk.log_predictive).sum()) for walk in walks):
        text = f"{ruled_out:,} row(s) had a value that the earlier rows' model ruled out, so their "
        text += "`log_predictive` is -inf; the next refit allowed for it. A `family` that allows "
        text += "it from the start avoids this."
        warnings.warn(Message(text), RuntimeWarning, stacklevel=2)
    if kept := sum(walk.kept for walk in walks):
        text = f"{kept:,} of {sum(walk.refits for walk in walks):,} refits collapsed or lost a "
        text += "regime, so the model before each stayed in use; `fitted_at` shows where."
        warnings.warn(Message(text), RuntimeWarning, stacklevel=2)
    if not data.is_list:
        return results[0][0]
    found = dict(zip(chain(*groups), chain(*results), strict=True))
    return [
        found[number] if number in found else unpredicted(part.y, like=results[0][0])
        for number, part in enumerate(data.parts)
    ]


def _first_fits(
    walks: list["_Walk"], groups: list[list[int]], data: Data, options: FitOptions
) -> list[Refitter]:
    """One for each walk. Their series are fitted together, so that all get one structure."""
    if len(groups[0]) == len(data.parts):
        return [Refitter(walks[0].opening_rows(), options, data.names)]
    numbers = np.concatenate(groups)
    order, start = np.argsort(numbers), options.start
    first = jax.tree.map(lambda *a: np.concatenate(a)[order], *(w.opening_rows() for w in walks))
    numbers = numbers[order]
    if start is not None and start.batch_shape:
        if start.batch_shape != (len(data.parts),):
            raise InputError(
                "A batch of starts in ", Option("start"), " needs one for each series."
            )
        options = options.changed(start=members(start, numbers))
    try:
        whole = Refitter(first, options, data.names)
    except InputError as error:  # it counts only the series that it was given
        parts = (
            part._replace(series=int(numbers[part.series]))
            if isinstance(part, Place) and part.series is not None
            else part
            for part in error.message.parts
        )
        raise type(error)(*parts) from None
    return [whole.narrowed(np.searchsorted(numbers, group)) for group in groups]


class _Stage(NamedTuple):
    """The refits of one structure."""

    refitter: Refitter
    first: int  # row that they predict
    history: list[tuple[list[np.ndarray], State, Rows]]


class _Walk:
    """The rows of some series of like length, and their estimates so far."""

    def __init__(self, data: Data, min_train: int, refit_every: int, window: int | None) -> None:
        self.data, self.first = data, min_train
        self.rows, self.lengths = jax.tree.map(np.asarray, data.stacked())
        self.single = not data.is_list and data.parts[0].y.ndim == 2
        self.end = int(self.lengths.max())
        self.window, self.step = min(window or self.end, self.end), min(refit_every, self.end)
        self.opening = min(self.first, self.window)
        self.log_predictive = np.zeros(self.rows.y.shape[:2], float_dtype())
        self.fitted_at = np.full(self.rows.y.shape[:2], -1, np.int32)
        self.status = np.zeros(len(self.lengths), np.int32)
        self.stages: list[_Stage] = []
        # The values that a later structure could allow, and those that the one in use did not.
        self.allowed, self.ruled_out = np.zeros((2, *self.rows.y.shape), bool)
        self.kept = self.refits = 0

    def training(self, start: int, stop: int, size: int, live: np.ndarray) -> Span:
        """Rows `start` to `stop` of the `live` series, padded to `size`. No later row is in it."""
        rows = jax.tree.map(lambda array: array[:, start:stop], self.rows)
        # The other inputs are padded with themselves, so that their centres and scales stay.
        again = np.arange(size) % (stop - start)
        exog, covariates = jax.tree.map(lambda array: array[:, again], rows[1:3])
        rows = series.pad(
            Rows(np.where(live[:, None, None], rows.y, np.nan), labels=rows.labels), size
        )
        lengths = np.full(len(live), stop - start, np.int32)
        return Span(rows._replace(exog=exog, covariates=covariates), lengths)

    def recent(self, now: int, live: np.ndarray) -> Span:
        """The rows before `now`, as many as the first fit has."""
        size = series.bucket(self.opening, series.FIT_REPEATS)
        return self.training(now - self.opening, now, size, live)

    def opening_rows(self) -> Span:
        return self.recent(self.first, self.lengths > self.first)

    def run(self, refitter: Refitter, report: Callable[[int], None], done: int) -> None:
        """Predict every row after the first fit's. `report` counts them on from `done`."""
        # One size for every window, so that each program compiles once; two, if there is much work.
        size = series.bucket(min(self.window, self.end - 1), series.FIT_REPEATS)
        half = size // 2 if size * len(self.lengths) > MANY_ROWS else 0
        sizes, support = refitter.plan.sizes, refitter.support
        if not refitter.asked.has_values:
            support = refitter.widest_support(self.data)
            self.allowed = np.isfinite(self.rows.y) & ~checks.outside(self.rows.y, support)
        if self.single:
            checks.check_data(self.data, sizes.regimes, sizes.log_table, support)
        self.probs = np.full((*self.fitted_at.shape, sizes.regimes), np.nan, float_dtype())
        fitted_at, searched_at = np.full((2, len(self.lengths)), self.first)
        replaced = refitter.usable
        self.stages.append(_Stage(refitter, self.first, []))
        for now in range(self.first, self.end, self.step):
            report(done + now - self.first)
            start, live = max(0, now - self.window), (self.lengths > now) & (self.status == 0)
            training = self.training(start, now, half if now - start <= half else size, live)
            if self.ruled_out[live, self.stages[-1].first : now].any():
                refitter = refitter.successor(training, self._possible(training, start, now))
                self.stages.append(_Stage(refitter, now, []))
                replaced, fitted_at[:], searched_at[:] = refitter.usable, now, now
                self.refits += int(live.sum())
            elif now > self.first:
                # Search anew when the rows have doubled or been replaced; sooner, after a poor fit.
                poor = ~replaced | (refitter.estimates.grade >= THIN)
                wait = np.where(poor, self.opening // 4, np.minimum(searched_at, self.window))
                searching = live & (now - searched_at >= wait) & refitter.may_search
                replaced = refitter.refit(training, self.recent(now, searching), searching)
                fitted_at[replaced], searched_at[searching] = now, now
                self.refits += int(live.sum())
                self.kept += int(np.sum(live & ~replaced & refitter.usable))
            self._predict(refitter, training, now, live & refitter.usable, fitted_at)

    def _possible(self, span: Span, start: int, stop: int) -> Span:
        """`span`, which holds these rows, without the values that were ruled out."""
        y = span.rows.y.copy()
        y[:, : stop - start][self.ruled_out[:, start:stop]] = np.nan
        return span._replace(rows=span.rows._replace(y=y))

    def _filtered(
        self, refitter: Refitter, model: Model, state: State | None, now: int, stop: int
    ) -> tuple[Rows, Posterior]:
        """A block and its filter, which passes over the values that `model` rules out."""
        # With no labels: a row's own is what is being predicted.
        block = jax.tree.map(lambda array: array[:, now:stop], self.rows._replace(labels=None))
        allowed, ruled_out = self.allowed[:, now:stop], self.ruled_out[:, now:stop]
        ruled_out |= allowed & checks.outside(block.y, refitter.support)
        # A value in the support can still have no probability, which only the filter shows.
        may_pass = (allowed | np.isnan(block.y)).all(2)
        whole = Span(series.pad(block, self.step), np.full_like(self.lengths, self.step))
        while True:
            span = self._possible(whole, now, stop)
            found = filtered(model, span, state)
            failed = np.asarray(found.log_predictive)[:, : stop - now] == -np.inf
            failed &= (failed.cumsum(1) == 1) & may_pass
            if not (more := failed[..., None] & allowed & ~ruled_out).any():
                return span.rows, found
            ruled_out |= more

    def _predict(
        self, refitter: Refitter, training: Span, now: int, live: np.ndarray, fitted_at: np.ndarray
    ) -> None:
        stop, model = min(now + self.step, self.end), refitter.model(refitter.estimates.arrays)
        past = filtered(model, training)
        block, found = self._filtered(refitter, model, past.state, now, stop)
        status, terms = np.asarray(found.status), np.asarray(found.log_predictive)
        if self.single and live[0] and status[0]:
            self._raise(int(status[0]), past, terms[0], now, int(training.lengths[0]))
        # With no model yet, only a fault of the input counts.
        faulty = (status > Status.UNRESOLVED) & (status != Status.INVALID_PARAMETERS)
        self.status = np.where(self.status == 0, status * (live | faulty), self.status)
        self.probs[live, now:stop] = np.asarray(found.probs)[live, : stop - now]
        terms = np.where(self.ruled_out[:, now:stop].any(2), -np.inf, terms[:, : stop - now])
        self.log_predictive[live, now:stop] = terms[live]
        self.fitted_at[live, now:stop] = fitted_at[live, None]
        arrays = [_blanked(array, ~live) for array in refitter.estimates.arrays]
        self.stages[-1].history.append((arrays, jax.device_get(past.state), block))

    def _raise(self, status: int, past: Posterior, terms: np.ndarray, now: int, rows: int) -> None:
        terms = np.append(np.asarray(past.log_predictive)[0, :rows], terms)
        row = now - rows + int(np.argmin(np.isfinite(terms)))
        raise InputError(checks.explain(status, self.data.place(None, row)))

    def results(self) -> list[Backtest]:
        """One for each part of the data: a series of a list, or the whole batch."""
        never = (self.fitted_at < 0).all(1) & (self.status == 0)
        if self.single and never[0]:
            raise InputError(
                "No window of ",
                Option("y"),
                f" can support {self.probs.shape[-1]} regimes: every fit collapsed or had too few "
                "rows. A fit of the same rows says more.",
            )
        status = np.where(never, Status.UNDEFINED, self.status).astype(np.int32)
        failed = status != 0
        self.probs[failed], self.log_predictive[failed], self.fitted_at[failed] = np.nan, np.nan, -1
        total = self.log_predictive.sum(1, dtype=float).astype(float_dtype())
        total[status == Status.IMPOSSIBLE] = -np.inf

        def joined(stage: _Stage) -> Refits:
            arrays, states, blocks = jax.tree.map(lambda *each: np.stack(each, 1), *stage.history)
            models = stage.refitter.model([_blanked(array, failed) for array in arrays])
            return Refits(models, states, blocks, stage.first)

        refits, rest = eqx.partition(tuple(map(joined, self.stages)), eqx.is_array)

        def backtest(pick: Callable, place: Callable, length: int) -> Backtest:
            per_row = (self.probs, self.log_predictive, self.fitted_at)
            probs, terms, fitted_at = (place(pick(array[:, :length])) for array in per_row)
            return Backtest(
                *(probs, place(pick(total)), terms, place(pick(status)), None),
                *({"fitted_at": fitted_at}, self.data.names.regime_names),
                refits=eqx.combine(jax.tree.map(pick, refits), rest),
                y=pick(self.rows.y[:, :length]).copy(),
            )

        if self.data.is_list:
            each = enumerate(self.lengths)
            return [backtest(lambda a, i=i: a[i], lambda a: a, length) for i, length in each]
        batch = self.data.parts[0].y.shape[:-2]
        return [backtest(lambda a: a.reshape(batch + a.shape[1:]), jax.device_put, self.end)]


def _blanked(array: np.ndarray, series: np.ndarray) -> Any:
    return np.where(series, np.nan, array.T).T if array.dtype.kind == "f" else array
