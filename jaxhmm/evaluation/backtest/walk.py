"""`walk_forward`: which rows each fit and each prediction may see."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.backend.progress import progress
from jaxhmm.core import status as checks
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior
from jaxhmm.core.status import Status
from jaxhmm.evaluation.backtest.refits import Refitter, Span
from jaxhmm.fitting.hmm.search import degeneracy
from jaxhmm.inputs import series
from jaxhmm.inputs.series import BLANK, Data, Names

PADDING_STEP = 128


def walk_forward(
    y: Any,
    min_train: int = 500,
    refit_every: int = 20,
    window: int | None = None,
    *,
    exog: Any = None,
    covariates: Any = None,
    labels: Any = None,
    **fit_options: Any,
) -> Any:
    """The `Posterior` of each row from a model that was fitted on earlier rows only.

    `fit_hmm(..., **fit_options)` is run on the first `min_train` rows, which get no estimate, and
    again every `refit_every` rows, on all the rows so far or on the last `window` of them. Each
    series has its own model. `.fitted_at` is the row before which each row's model was fitted.
    """
    check_count("min_train", min_train)
    check_count("refit_every", refit_every)
    if window is not None:
        check_count("window", window)
    if fit_options.pop("pool", False):
        raise ValueError("`walk_forward` fits each series by itself, so it takes no `pool=True`.")
    names = getattr(fit_options.get("start"), "names", Names())
    data = series.read(y, exog, covariates, labels, names=names)
    if is_traced(data.parts):
        raise ValueError("`walk_forward` cannot be traced; pass it the whole batch of series.")
    if data.names.regime_names and fit_options.get("start") is None:
        fit_options.setdefault("n_regimes", max(2, len(data.names.regime_names)))
    walk = _Walk(data, min_train, refit_every, window)
    with progress("Refitting", walk.end - min_train) as report:
        walk.run(fit_options, report)
    return walk.results()


class _Walk:
    """The rows of all series, and their estimates so far."""

    def __init__(self, data: Data, min_train: int, refit_every: int, window: int | None) -> None:
        self.data, self.first, self.step = data, min_train, refit_every
        self.rows, self.lengths = jax.tree.map(np.asarray, data.stacked())
        self.single = not data.is_list and data.parts[0].y.ndim == 2
        self.end = int(self.lengths.max())
        self.window = min(window or self.end, self.end)
        if self.end <= min_train:
            raise ValueError(
                f"`min_train` is {min_train:,}, but `y` has only {self.end:,} rows; "
                "lower it, to leave some rows to predict."
            )
        self.log_predictive = np.zeros(self.rows.y.shape[:2], float_dtype())
        self.fitted_at = np.full(self.rows.y.shape[:2], -1, np.int32)
        self.status = np.zeros(len(self.lengths), np.int32)
        self.kept = self.refits = 0

    def span(self, start: int, stop: int, size: int | None = None) -> Span:
        """Rows `start` to `stop`, padded to `size`. Nothing after `stop` is in it."""
        rows = jax.tree.map(lambda array: array[:, start:stop], self.rows)
        lengths = np.maximum(np.minimum(self.lengths, stop) - start, 1).astype(np.int32)
        return Span(series.pad(rows, size or stop - start), lengths)

    def run(self, options: dict[str, Any], report: Any) -> None:
        opening = min(self.first, self.window)
        refitter = Refitter(self.span(self.first - opening, self.first), options)
        sizes = refitter.plan.sizes
        if self.single:
            checks.check_input(self.data.parts[0], sizes.regimes, sizes.log_table)
        self.probs = np.full((*self.fitted_at.shape, sizes.regimes), np.nan, float_dtype())
        # One size for every window, so that each pass compiles once.
        size = -(-min(self.window + self.step, self.end) // PADDING_STEP) * PADDING_STEP
        fitted_at, searched_at = np.full((2, len(self.lengths)), self.first)
        sound = refitter.usable
        for now in range(self.first, self.end, self.step):
            report(now - self.first)
            start, live = max(0, now - self.window), (self.lengths > now) & (self.status == 0)
            if now > self.first:
                # Search anew when the rows have doubled or been replaced; sooner, after a poor fit.
                poor = ~sound | (refitter.models.fault >= degeneracy.THIN)
                wait = np.where(poor, opening // 4, np.minimum(searched_at, self.window))
                searching = live & (now - searched_at >= wait) & (options.get("start") is None)
                training, recent = self.span(start, now, size), self.span(now - opening, now)
                sound = refitter.refit(training, recent, searching)
                fitted_at[sound], searched_at[searching] = now, now
                self.refits += int(live.sum())
                self.kept += int(np.sum(live & ~sound & refitter.usable))
            self._predict(refitter, start, now, size, live & refitter.usable, fitted_at)

    def _predict(
        self, refitter: Refitter, start: int, now: int, size: int, live: Any, fitted_at: Any
    ) -> None:
        stop = min(now + self.step, self.end)
        span = self.span(start, stop, size)
        if span.rows.labels is not None:  # a row's own label is what is being predicted
            known = np.where(np.arange(size) < now - start, span.rows.labels, BLANK.labels)
            span = span._replace(rows=span.rows._replace(labels=known))
        found, new = refitter.filter(span), np.s_[now - start : stop - start]
        status, terms = np.asarray(found.status), np.asarray(found.log_predictive)
        if self.single and live[0] and status[0]:
            row = start + int(np.argmin(np.isfinite(terms[0])))
            raise ValueError(checks.explain(status[0], row))
        # With no model yet, only a fault of the input counts.
        self.status = np.maximum(
            self.status, np.where(live | (status > Status.UNRESOLVED), status, 0)
        )
        self.probs[live, now:stop] = np.asarray(found.probs)[live, new]
        self.log_predictive[live, now:stop] = terms[live, new]
        self.fitted_at[live, now:stop] = fitted_at[live, None]

    def results(self) -> Any:
        never = (self.fitted_at < 0).all(1) & (self.status == 0)
        if self.single and never[0]:
            raise ValueError(
                f"No window of `y` can support {self.probs.shape[-1]} regimes: every fit collapsed "
                "or had too few rows. `fit_hmm` on the same rows says more."
            )
        if self.kept:
            warnings.warn(
                f"{self.kept:,} of {self.refits:,} refits collapsed or lost a regime, so the model "
                "before each stayed in use; `.fitted_at` shows where.",
                RuntimeWarning,
                stacklevel=3,
            )
        status = np.where(never, Status.UNDEFINED, self.status).astype(np.int32)
        failed = status != 0
        self.probs[failed], self.log_predictive[failed], self.fitted_at[failed] = np.nan, np.nan, -1
        total = self.log_predictive.sum(1, dtype=float).astype(float_dtype())
        total[status == Status.IMPOSSIBLE] = -np.inf

        def posterior(by_row: Any, by_series: Any) -> Posterior:
            probs, terms, fitted_at = map(by_row, (self.probs, self.log_predictive, self.fitted_at))
            extras, names = {"fitted_at": fitted_at}, self.data.names.regime_names
            return Posterior(probs, by_series(total), terms, by_series(status), None, extras, names)

        if self.data.is_list:
            return [
                posterior(lambda a, i=i, n=length: a[i, :n], lambda a, i=i: a[i])
                for i, length in enumerate(self.lengths)
            ]

        def shaped(array: np.ndarray) -> Any:
            return jax.device_put(array.reshape(self.data.parts[0].y.shape[:-2] + array.shape[1:]))

        return posterior(shaped, shaped)
