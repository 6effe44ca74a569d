"""A maximum-likelihood fit in words and tables."""

from typing import Any, NamedTuple

import numpy as np

from jaxhmm.backend import traces, xla
from jaxhmm.backend.tables import aligned
from jaxhmm.core.compiled import Plan

# Where zero is a hypothesis worth a z score.
TESTED = ("mean", "intercept", "ar", "exog", "effects")


class Entry(NamedTuple):
    """One number of a fitted model."""

    path: str
    place: tuple[int, ...]
    value: float
    error: float
    held: bool
    shared: bool
    on_boundary: bool

    @property
    def remark(self) -> str:
        """Why it has no standard error, if it has none."""
        if self.held or self.value == self.error == 0:
            return "fixed"
        if self.on_boundary or self.error == 0:
            return "on the boundary"
        return "not identified" if np.isnan(self.error) else ""


def entry_name(path: str, index: tuple[int, ...]) -> str:
    return f"{path}[{', '.join(map(str, index))}]" if index else path


def of_batch(fits: Any) -> str:
    table = [["Series", "Rows", "Log-likelihood", "AIC", "BIC", "Converged"]]
    columns = (fits.n_rows, fits.log_likelihood, fits.aic, fits.bic, fits.converged)
    for number, row in enumerate(zip(*map(np.asarray, columns), strict=True)):
        rows, value, aic, bic, converged = row
        scores = f"{value:.4f}", f"{aic:.2f}", f"{bic:.2f}"
        table.append([str(number), str(rows), *scores, "yes" if converged else "no"])
    return "\n".join([*aligned(table), *(f"Note: {notice}" for notice in fits.notices)])


def overview(fit: Any) -> list[str]:
    chain, emission = fit.model.chain, fit.model.emission
    order = f" of order {emission.order}" * bool(emission.order)
    return [
        f"Blocks: {type(chain).__name__} and {type(emission).__name__}{order}",
        f"Rows: {fit.n_rows}   Parameters: {fit.n_params}   "
        f"AIC: {fit.aic:.3f}   BIC: {fit.bic:.3f}",
    ]


@traces.kept(1, lambda *_: xla.QUICKEST)
def _long_run(plan: Plan, arrays: list[Any], covariates: Any) -> tuple[Any, Any]:
    chain = plan.model(arrays).chain
    chain = chain if covariates is None else chain.at(covariates)
    return chain.stationary, chain.expected_durations


def regimes(fit: Any) -> list[str]:
    table, typical = [["Regime", "Share of rows", "Long-run share", "Expected duration"]], None
    if fit.rows.covariates is not None:
        real = np.arange(fit.rows.y.shape[1]) < np.asarray(fit.lengths)[:, None]
        typical = np.asarray(fit.rows.covariates)[real].mean(0)
        table[0][-1] += " (at mean covariates)"
    occupancy = np.asarray(fit.occupancy)
    laws, durations = map(np.asarray, _long_run(*fit.model.plan(), typical))
    for regime, name in enumerate(fit.model.regime_names or ("",) * len(laws)):
        shares = f"{occupancy[regime] / occupancy.sum():.3f}", f"{laws[regime]:.3f}"
        table.append([f"{regime} {name}".strip(), *shares, f"{durations[regime]:.4g} rows"])
    return aligned(table)


def estimates(model: Any, entries: list[Entry], robust: bool) -> list[str]:
    table = [
        ["Parameter", "Regime", "Estimate", "Robust s.e." if robust else "Std. error", "z", ""]
    ]
    for entry in entries:
        path, place, value, error, *_ = entry
        if (entry.shared and place[0]) or (path == "emission.cov" and place[-1] > place[-2]):
            continue
        regime, numbers = "all" if entry.shared or not place else str(place[0]), ["", ""]
        if not entry.remark:
            numbers = [f"{error:.4g}", f"{value / error:.2f}" * (path.split(".")[-1] in TESTED)]
        table.append(
            [_label(model, path, place[1:]), regime, f"{value:.6g}", *numbers, entry.remark]
        )
    return aligned(table)


def _label(model: Any, path: str, place: tuple[int, ...]) -> str:
    """An entry's name in words. `place` is its index without the regime."""

    def column(names: tuple[str, ...] | None, kind: str, number: int) -> str:
        return names[number] if names else f"{kind} {number}"

    def channel(number: int) -> str:
        return column(model.columns, "channel", number)

    name = path.partition(".")[2]
    if name == "transition":
        return f"P(next is {place[0]})"
    if path == "chain.intercept":
        return f"log-odds of {place[0]}"
    if path == "chain.effects":
        return f"{column(model.covariate_columns, 'covariate', place[1])} on log-odds of {place[0]}"
    if name == "ar" and len(place) == 1:
        return f"lag {place[0] + 1}"
    if name == "ar" and len(place) == 3:
        return f"lag {place[0] + 1} of {channel(place[2])} on {channel(place[1])}"
    if name == "exog" and hasattr(model.emission, "intercept"):
        regressor = column(model.exog_columns, "exog", place[-1])
        return f"{regressor} on {channel(place[0])}" if place[1:] else regressor
    by_channel = name in ("mean", "intercept", "sd", "cov", "rate")
    if by_channel and place and not hasattr(model.emission, "weights"):
        return f"{name} of {', '.join(map(channel, place))}"
    return entry_name(name, place)
