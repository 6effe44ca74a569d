"""A fit in words and tables."""

import math
from typing import Any

import numpy as np

from jaxhmm.backend import traces, xla
from jaxhmm.backend.tables import aligned
from jaxhmm.core.compiled import Plan
from jaxhmm.core.constraints import real
from jaxhmm.core.estimation import SummaryLine
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION, reference_entries
from jaxhmm.fitting.hmm.search.parameterisation import Parameterisation
from jaxhmm.fitting.hmm.standard_errors import Uncertainty
from jaxhmm.inputs.series import Names

REGIMES_A_TABLE, MOST_CELLS = 4, 1000
NORMAL_QUANTILE = 1.959964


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
    lines = [
        f"Blocks: {type(chain).__name__} and {type(emission).__name__}{order}",
        f"Rows: {fit.n_rows}   Parameters: {fit.n_params}   "
        f"AIC: {fit.aic:.3f}   BIC: {fit.bic:.3f}",
    ]
    if fit.spec.penalised:
        strength, stickiness = np.max(fit.given.strength), float(fit.given.stickiness)
        lines.append(f"Prior: strength {strength:.3g}, stickiness {stickiness:.3g}")
    if chain.n_regimes == 1:
        return lines
    if fit.spec.sort_by is None:
        return [*lines, "The regimes keep the numbering of the start, labels or restrictions."]
    columns, rule = fit.model.columns, "variance" if fit.by_variance else "level"
    channel = f" of {columns[0]}" if columns else " of channel 0" * (emission.n_channels > 1)
    return [*lines, f"The regimes are sorted by the {rule}{channel}, lowest first."]


@traces.kept(1, lambda *_: xla.QUICKEST)
def _long_run(plan: Plan, arrays: list[Any], covariates: Any) -> Any:
    return plan.model(arrays).chain.long_run(covariates)


def regime_titles(names: Names, count: int) -> list[str]:
    return [
        f"Regime {k} {name}".strip() for k, name in enumerate(names.regime_names or [""] * count)
    ]


def side_by_side(titles: list[str], rows: list[list[str]]) -> list[str]:
    """Tables of a few regimes each. A row is its label, and then a cell for each regime."""
    lines = []
    for first in range(1, len(titles) + 1, REGIMES_A_TABLE):
        table = [[row[0], *row[first : first + REGIMES_A_TABLE]] for row in [["", *titles], *rows]]
        lines += ["", *aligned([row for row in table if any(row)])]
    return lines[1:]


def regimes(fit: Any) -> list[str]:
    occupancy, typical, where = np.asarray(fit.occupancy), None, ""
    rows = [["Share of rows", *(f"{share:.3f}" for share in occupancy / occupancy.sum())]]
    if fit.model.chain.n_covariates:
        each = [
            np.asarray(part.covariates)[np.arange(part.y.shape[1]) < np.asarray(lengths)[:, None]]
            for part, lengths in fit.rows.batches
        ]
        typical, where = np.nanmean(np.concatenate(each), 0), " at mean covariates"
    if (found := _long_run(*fit.model.plan(), typical)) is not None:
        shares, durations = map(np.asarray, found)
        rows.append([f"Long-run share{where}", *(f"{share:.3f}" for share in shares)])
        rows.append([f"Expected duration{where}", *(f"{rows:.4g} rows" for rows in durations)])
    return side_by_side(regime_titles(fit.model.names, len(occupancy)), rows)


def estimates(
    coordinates: Parameterisation, names: Names, known: Uncertainty | None, robust: bool
) -> list[str]:
    model, entries = coordinates.anchor, coordinates.entries
    count, by_construction = model.chain.n_regimes, coordinates.flat(reference_entries(model), np)
    values = coordinates.flat({path: item.value for path, item in coordinates.items.items()}, np)
    held, shared = coordinates.flat(entries.held, np), coordinates.flat(entries.shared, np)
    places = coordinates.shaped(np.arange(coordinates.size))
    lines = [
        line._replace(path=EMISSION + line.path) for line in model.emission.summary_lines(names)
    ]
    if count > 1:
        lines += [
            line._replace(path=CHAIN + line.path) for line in model.chain.summary_lines(names)
        ]
    if len(lines) * count > MOST_CELLS:
        return [f"The {coordinates.size:,} estimates are in `.model`."]

    def place_of(path: str, regime: int, index: tuple[int, ...]) -> int:
        return int(places[path][(regime,)[: places[path].ndim - len(index)] + index])

    def cell(line: SummaryLine, regime: int) -> tuple[str, str]:
        """An estimate with its standard error, and its interval."""
        at, constraint = (
            place_of(line.path, regime, line.entry),
            coordinates.items[line.path].constraint,
        )
        value = values[at]
        if by_construction[at] or value == -math.inf or (constraint.is_probability and value == 0):
            return "", ""
        if regime and (shared[at] or places[line.path].ndim == len(line.entry)):
            return "the same", ""
        slopes, fixed = {at: 1.0}, held[at] or (constraint.is_probability and value == 1)
        if line.against is True and value < 1:
            value, slopes = math.log(value / (1 - value)), {at: 1 / (value * (1 - value))}
        elif isinstance(line.against, tuple):
            other = place_of(line.path, regime, line.against)
            with np.errstate(divide="ignore"):
                value, slopes = (
                    np.log(value / values[other]),
                    {at: 1 / value, other: -1 / values[other]},
                )
        if fixed or known is None:
            return f"{value:.6g}" + " (fixed)" * bool(fixed), ""
        own, slope = list(slopes), np.array(list(slopes.values()))
        error = np.sqrt(np.abs(slope @ known.covariance[np.ix_(own, own)] @ slope))
        if not error > 0:
            edge = known.at_bound[own].any() or error == 0
            return f"{value:.6g}", "on the boundary" if edge else "not identified"
        scale = constraint if line.against is False else real
        low, high = scale.interval(float(value), NORMAL_QUANTILE * float(error))
        return f"{value:.6g} ({error:.4g})", f"[{low:.4g}, {high:.4g}]"

    rows = []
    for line in lines:
        cells, intervals = zip(*(cell(line, regime) for regime in range(count)), strict=True)
        if any(cells):
            rows += [[line.label, *cells], ["", *intervals]]
    title = "Estimates; there are too many for standard errors to be shown"
    if known is not None:
        title = f"Estimates, with ({'robust ' * robust}standard errors) and [95% intervals]"
    return [title, *side_by_side(regime_titles(names, count), rows)]
