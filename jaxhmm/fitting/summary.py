"""A fit in words and tables."""

import math
from typing import Any

import numpy as np

from jaxhmm.backend import traces, xla
from jaxhmm.backend.tables import aligned
from jaxhmm.chains.base import Chain
from jaxhmm.core.compiled import Plan
from jaxhmm.core.constraints import real
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.core.estimation import SummaryLine, summary_lines
from jaxhmm.fitting.blocks import blocks_of, reference_entries
from jaxhmm.fitting.standard_errors import Uncertainty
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


def block_names(model: Any) -> list[str]:
    """A line that names the model's chain and emission, if it has any."""
    names = " and ".join(type(block).__name__ for block in blocks_of(model).values())
    order = model.sizes().order
    return [f"Blocks: {names}" + f" of order {order}" * bool(order)] * bool(names)


def overview(fit: Any) -> list[str]:
    lines = [
        *block_names(fit.model),
        f"Rows: {fit.n_rows}   Parameters: {fit.n_params}   "
        f"AIC: {fit.aic:.3f}   BIC: {fit.bic:.3f}",
    ]
    strength = np.max(fit.given.strength) or float(fit.given.chain_strength)
    if strength or fit.given.stickiness:
        lines.append(f"Prior: strength {strength:.3g}, stickiness {fit.given.stickiness:.3g}")
    return lines


def chain_of(model: Any) -> Any:
    """The model's chain, if it has just one."""
    chains = list(blocks_of(model, Chain).values())
    return chains[0] if len(chains) == 1 else None


def lines_of(model: Any, names: Names) -> list[SummaryLine]:
    """The rows of a table of estimates. A chain's come last, and only with several regimes."""
    regimes = model.sizes().regimes
    lines = list(summary_lines(model, names, regimes))
    chains = tuple(blocks_of(model, Chain))
    lines.sort(key=lambda line: line.path.startswith(chains))
    return [line for line in lines if regimes > 1 or not line.path.startswith(chains)]


@traces.kept(1, lambda *_: xla.QUICKEST)
def _long_run(plan: Plan, arrays: list[Any], covariates: Any) -> Any:
    chain = chain_of(plan.model(arrays))
    return None if chain is None else chain.long_run(covariates)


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
    if fit.spec.plan.sizes.covariates:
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
    coordinates: Coordinates, names: Names, known: Uncertainty | None, robust: bool
) -> list[str]:
    model, entries = coordinates.anchor, coordinates.entries
    count, by_construction = model.sizes().regimes, coordinates.flat(reference_entries(model), np)
    values = coordinates.flat({path: item.value for path, item in coordinates.items.items()}, np)
    held, shared = coordinates.flat(entries.held, np), coordinates.flat(entries.shared, np)
    places = coordinates.shaped(np.arange(coordinates.size))
    lines = lines_of(model, names)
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
