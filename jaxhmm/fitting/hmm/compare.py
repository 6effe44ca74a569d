"""Choosing the number of regimes and lags."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxhmm.backend.tables import aligned
from jaxhmm.core.parameters import check_count
from jaxhmm.fitting.hmm import outliers as traps
from jaxhmm.fitting.hmm.diagnosis import CannotSupport
from jaxhmm.fitting.hmm.fit import fit_hmm
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Rows


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Fits of the same rows, by `(n_regimes, order)`; and why the others were refused."""

    fits: dict[tuple[int, int], HMMFit]
    refused: dict[tuple[int, int], str]

    @property
    def best(self) -> HMMFit:
        """The fit with the lowest BIC."""
        return min(self.fits.values(), key=lambda fit: float(fit.bic))

    def summary(self) -> str:
        table = [["Regimes", "Order", "Rows", "Parameters", "Log-likelihood", "AIC", "BIC", ""]]
        for (regimes, order), fit in self.fits.items():
            remarks = ["lowest BIC"] * (fit is self.best) + ["not converged"] * (not fit.converged)
            counts = map(str, (regimes, order, fit.n_rows, fit.n_params))
            scores = (f"{float(score):.3f}" for score in (fit.log_likelihood, fit.aic, fit.bic))
            table.append([*counts, *scores, ", ".join(remarks)])
        reasons = [f"{k} regimes, order {p}: {reason}" for (k, p), reason in self.refused.items()]
        return "\n".join(aligned(table) + reasons)

    __repr__ = summary


def compare_hmms(
    y: Any,
    n_regimes: int | Iterable[int] = (1, 2, 3),
    order: int | Iterable[int] = 0,
    *,
    exog: Any = None,
    covariates: Any = None,
    labels: Any = None,
    **options: Any,
) -> Comparison:
    """Fit each number of regimes with each order. `options` go to `fit_hmm`.

    Every fit scores the rows that the highest order can, so that their criteria can be compared.
    """
    counts, orders = _choices("n_regimes", n_regimes, 1), _choices("order", order, 0)
    if options.get("start") is not None or not options.get("pool", True):
        raise ValueError("`compare_hmms` takes neither `start` nor `pool=False`.")
    if max(orders) and options.get("family") is None:
        options["family"] = "gaussian"  # one for all orders, even if the data are only 0 and 1
    data = series.read(y, exog, covariates, labels)
    rows, lengths = data.stacked()
    rows = jax.tree.map(lambda array: np.asarray(array)[None], rows)
    notices: tuple[str, ...] = ()
    if options.get("family") not in ("student", "categorical"):
        # Or the criteria would only say which model gives an outlier the most room.
        flags = traps.outliers(rows, max(orders), traps.GROSS)
        rows, notices = traps.without(rows, flags), traps.describe(rows, flags)
    parts = [jax.tree.map(lambda a, i=i, n=n: a[0, i, :n], rows) for i, n in enumerate(lengths)]
    given: dict[str, Any] = {
        role: [part[i] for part in parts]
        for i, role in enumerate(Rows._fields)
        if i and parts[0][i] is not None
    }
    fits, refused = {}, {}
    for regimes, lags in itertools.product(counts, orders):
        kept = [_held_back(part.y, max(orders) - lags) for part in parts]
        try:
            fit = fit_hmm(kept, regimes, lags, **given, **options)
        except CannotSupport as error:
            refused[regimes, lags] = str(error)
        else:
            named = fit.model.replace(**data.names._asdict())
            fits[regimes, lags] = fit.replace(model=named, notices=notices + fit.notices)
    if not fits:
        raise CannotSupport(next(iter(refused.values())))
    return Comparison(fits, refused)


def _held_back(y: np.ndarray, rows: int) -> np.ndarray:
    """`y` with `rows` more blank rows at its start and after each gap, as more lags would cost."""
    gaps = np.concatenate([[0, 1], 1 + np.cumsum(np.isnan(y).any(1))])
    places = np.arange(1, len(y) + 1)
    return np.where((gaps[places] > gaps[np.maximum(places - rows, 0)])[:, None], np.nan, y)


def _choices(name: str, value: int | Iterable[int], least: int) -> list[int]:
    values = list(value) if isinstance(value, Iterable) else [value]
    if not values:
        raise ValueError(f"`{name}` is empty; give at least one value to try.")
    return sorted({check_count(name, each, least) for each in values})
