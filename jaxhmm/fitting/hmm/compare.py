"""Choosing the number of regimes and lags."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.tables import aligned
from jaxhmm.core.parameters import check_count
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting.diagnosis import CannotSupport
from jaxhmm.fitting.fit import fit_data
from jaxhmm.fitting.hmm import outliers
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.rows import FitRows
from jaxhmm.inference.exact.gaps.parts import Scoring, linear_parts
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Message, Option
from jaxhmm.inputs.series import Data, Rows, SeriesLike, SeriesList, SideInput

FOLDS = 5
CRITERIA = {"bic": "lowest BIC", "aic": "lowest AIC", "cv": "best held out"}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Fits of the same rows.

    Attributes:
        fits: Each fit, by `(n_regimes, order)`.
        refused: Why the other candidates have none.
        criterion: What `best` is chosen by.
        held_out: With `criterion="cv"`, each candidate's log-likelihood of rows it did not see.
    """

    fits: dict[tuple[int, int], HMMFit]
    refused: dict[tuple[int, int], Message]
    criterion: str = "bic"
    held_out: dict[tuple[int, int], float] = dataclasses.field(default_factory=dict)

    @property
    def best(self) -> HMMFit:
        """The fit that the criterion prefers."""
        if self.criterion == "cv":
            return self.fits[max(self.held_out, key=self.held_out.__getitem__)]
        return min(self.fits.values(), key=lambda fit: float(getattr(fit, self.criterion)))

    def summary(self) -> str:
        """A table of the candidates."""
        titles = ["Regimes", "Order", "Rows", "Parameters", "Log-likelihood", "AIC", "BIC"]
        table, best = [[*titles, *["Held out"] * bool(self.held_out), ""]], self.best
        for candidate, fit in self.fits.items():
            remarks = [CRITERIA[self.criterion]] * (fit is best) + ["not converged"] * (
                not fit.converged
            )
            counts = map(str, (*candidate, fit.n_rows, fit.n_params))
            scores: list[Any] = [fit.log_likelihood, fit.aic, fit.bic]
            scores += [self.held_out[candidate]] if self.held_out else []
            table.append(
                [*counts, *(f"{float(score):.3f}" for score in scores), ", ".join(remarks)]
            )
        reasons = [f"{k} regimes, order {p}: {reason}" for (k, p), reason in self.refused.items()]
        return "\n".join(aligned(table) + reasons)

    __repr__ = summary


def compare_hmms(
    y: SeriesLike | SeriesList,
    n_regimes: int | Iterable[int] = (1, 2, 3),
    order: int | Iterable[int] = 0,
    *,
    criterion: Literal["bic", "aic", "cv"] = "bic",
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    **options: Any,
) -> Comparison:
    """Fit each number of regimes with each order, and compare them.

    Every fit scores the rows that the highest order can, and has the same atoms, so that their
    criteria can be compared.

    Args:
        y: A series, a batch or a list, as for `fit_hmm`.
        n_regimes: The numbers of regimes to try.
        order: The numbers of lags to try.
        criterion: `"bic"`, `"aic"`, or `"cv"` for the likelihood of held-out rows. That holds out
            whole series in five folds or, with fewer than five series, blocks of time.
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        labels: The regimes that are known.
        **options: Other options of `fit_hmm`, for every candidate.

    Returns:
        The candidates, with `.best` and `.summary()`.
    """
    counts, orders = _choices("n_regimes", n_regimes, 1), _choices("order", order, 0)
    if criterion not in CRITERIA:
        raise InputError(
            Option("criterion"), f" is {criterion!r}, but must be 'bic', 'aic' or 'cv'."
        )
    if options.get("start") is not None or not options.get("pool", True):
        raise InputError(
            "A comparison takes neither ", Option("start"), " nor ", Option("pool", False), "."
        )
    data = series.read(y, exog, covariates, labels)
    data = data if data.is_list else _with_parts(data, data.series())
    common = FitOptions(n_regimes=max(counts), order=max(orders), **options)
    common = common.with_family_of(data)
    highest = common.template(data).emission
    data, notices = _without_outliers(data, highest)
    fits, refused = {}, {}

    def fitted(part: Data, regimes: int, lags: int, atoms: bool | None) -> HMMFit:
        own = common.changed(n_regimes=regimes, order=lags)
        return fit_data(_held_back(part, highest, lags), own, atoms, like=data)

    # The largest candidate says whether repeated values are atoms, for all of them.
    atoms, needs_lags = None, False
    for candidate in itertools.product(counts[::-1], orders[::-1]):
        try:
            if needs_lags and not candidate[1]:
                raise CannotSupport("Rows often repeat the last value, which takes a lag to model.")
            fit = fitted(data, *candidate, atoms)
        except CannotSupport as error:
            refused[candidate] = error.message
        else:
            fits[candidate], atoms = fit.replace(notices=notices + fit.notices), fit.spec.has_atoms
            needs_lags |= any(notice.kind == "repeats" for notice in fit.notices)
    if not fits:
        raise CannotSupport(refused[min(refused)])
    held_out = {}
    for k, p in sorted(fits) if criterion == "cv" else ():
        scored = _held_back(data, highest, p)
        held_out[k, p] = _cross_validated(
            functools.partial(fitted, regimes=k, lags=p, atoms=atoms), data, scored
        )
    return Comparison(
        dict(sorted(fits.items())), dict(sorted(refused.items())), criterion, held_out
    )


def _with_parts(data: Data, parts: list) -> Data:
    """`data` with other series: as a list, unless it was one series."""
    several = data.is_list or data.parts[0].y.ndim > 2
    indexes = data.indexes if len(parts) == len(data.parts) else ()
    return data._replace(parts=parts, is_list=several, indexes=indexes)


def _without_outliers(data: Data, emission: Emission) -> tuple[Data, tuple[Message, ...]]:
    """Or the criteria would only say which model gives an outlier the most room."""
    rows = FitRows.of(data, pooled=True)
    flags = outliers.find(rows, emission.order, emission.traits.light_tails)
    parts = list(data.parts)
    for numbers, own in zip(rows.numbers, flags, strict=True):
        for number, flagged in zip(numbers, own, strict=True):
            y = parts[number].y
            parts[number] = parts[number]._replace(y=np.where(flagged[: len(y)], np.nan, y))
    return _with_parts(data, parts), outliers.notices(rows, flags, data)


def _held_back(data: Data, highest: Emission, order: int) -> Data:
    """Without the values that `highest` takes only as lags, and that this `order` would score."""
    if order == highest.order:
        return data
    # A row that lacks both its values and its regressors makes the next series start anew.
    y = np.concatenate([np.vstack([part.y, np.nan * part.y[:1]]) for part in data.parts])
    carries = bool(linear_parts(highest))
    flags = [
        np.append(np.zeros(len(part.y)) if part.exog is None else part.exog.sum(1), np.nan)
        for part in data.parts
    ]
    exog = np.where(carries, np.concatenate(flags), np.nan)[:, None]
    first = jnp.full(highest.n_channels, highest.order, np.int32)
    waiting = Scoring.of(highest, Rows(y, exog), highest.blank_history(), first).waiting
    y = np.where(np.asarray(waiting)[:-1] > order, np.nan, y)
    each = np.split(y, np.cumsum([len(own) for own in flags]))
    parts = [part._replace(y=own[:-1]) for part, own in zip(data.parts, each, strict=False)]
    return _with_parts(data, parts)


def _cross_validated(fitted: Callable[[Data], HMMFit], data: Data, scored: Data) -> float:
    """The one-step log-likelihood of each fold's rows, under a fit to which they were missing."""
    total, lengths = 0.0, [len(part.y) for part in data.parts]
    for fold in range(FOLDS):
        if len(lengths) >= FOLDS:
            held = [np.full(n, number % FOLDS == fold) for number, n in enumerate(lengths)]
        else:
            held = [np.arange(n) * FOLDS // n == fold for n in lengths]
        parts = [
            part._replace(
                y=np.where(own[:, None], np.nan, part.y),
                labels=None if part.labels is None else np.where(own, -1, part.labels),
            )
            for part, own in zip(data.parts, held, strict=True)
        ]
        try:
            model = fitted(_with_parts(data, parts)).model
        except CannotSupport:
            return -np.inf
        y, exog, covariates, _ = (
            None if a[0] is None else list(a) for a in zip(*scored.parts, strict=True)
        )
        for found, own in zip(model.filter(y, exog=exog, covariates=covariates), held, strict=True):
            total += float(np.sum(np.asarray(found.log_predictive, float)[own]))
    return total if np.isfinite(total) else -np.inf


def _choices(name: str, value: int | Iterable[int], least: int) -> list[int]:
    values = list(value) if isinstance(value, Iterable) else [value]
    if not values:
        raise InputError(Option(name), " is empty; give at least one value to try.")
    return sorted({check_count(name, each, least) for each in values})
