"""A Bayesian fit in words and tables."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jaxhmm.backend import traces, xla
from jaxhmm.core.compiled import Plan
from jaxhmm.core.estimation import SummaryLine
from jaxhmm.core.paths import trainable
from jaxhmm.fitting import summary
from jaxhmm.fitting.bayes import averaging
from jaxhmm.fitting.blocks import reference_entries


def lines(fit: Any) -> list[str]:
    model, total = fit.model, fit.draws.batch_shape[0]
    found = [
        *summary.block_names(model),
        f"Prior: strength {fit.prior.strength:.3g}, stickiness {fit.prior.stickiness:.3g}",
        f"Sampler: {fit.sampler}, {fit.n_chains} chain(s) of {total // fit.n_chains} draws",
        f"Highest R-hat: {fit.r_hat:.3f}   Lowest effective sample size: {fit.ess:.0f}",
    ]
    probs = np.asarray(fit.n_regimes_probs)
    if np.count_nonzero(probs) > 1 or fit.stickiness is not None:
        each = ", ".join(f"{k} ({probs[k]:.2f})" for k in np.flatnonzero(probs >= 0.005))
        found.append(f"Number of regimes, with its (probability): {each}")
    if fit.stickiness is not None and model.n_regimes > 1:
        found.append(f"Learnt stickiness: {fit.stickiness:.3g} imaginary stays")
    return [*found, "", *_estimates(fit)]


@traces.kept(1, lambda *_: xla.QUICKEST)
def _durations(plan: Plan, arrays: list[Any]) -> Array:
    return summary.chain_of(plan.model(arrays)).expected_durations


def _cells(draws: np.ndarray) -> tuple[str, str]:
    """A median with its standard deviation, and its interval."""
    if (draws == draws[0]).all():
        return f"{draws[0]:.6g} (fixed)", ""
    low, median, high = np.quantile(draws, [0.025, 0.5, 0.975])
    return f"{median:.6g} ({np.std(draws, dtype=float):.4g})", f"[{low:.4g}, {high:.4g}]"


def _estimates(fit: Any) -> list[str]:
    model, items, count = fit.model, trainable(fit.draws), fit.n_regimes
    lines, chain = summary.lines_of(model, model.names), summary.chain_of(model)
    if len(lines) * count > summary.MOST_CELLS:
        return ["There are too many estimates to show; see `.model` and `.interval`."]
    values = {path: averaging.unwrapped(item) for path, item in items.items()}
    by_construction = reference_entries(model)

    def cell(line: SummaryLine, regime: int) -> tuple[str, str]:
        own: Any = values[line.path]
        first = (regime,)[: own.ndim - 1 - len(line.entry)]
        draws, is_probability = (
            own[:, *first, *line.entry],
            items[line.path].constraint.is_probability,
        )
        absent = (draws == (0 if is_probability else -np.inf)).all()
        if absent or (
            line.path in by_construction and by_construction[line.path][*first, *line.entry]
        ):
            return "", ""
        if regime and draws.std() and (not first or (draws == own[:, 0, *line.entry]).all()):
            return "the same", ""
        if line.against is not False:
            other = 1 - draws if line.against is True else own[:, *first, *line.against]
            draws = np.log(draws / other) if other.all() else draws
        return _cells(draws)

    rows = []
    for line in lines:
        cells, intervals = zip(*(cell(line, regime) for regime in range(count)), strict=True)
        if any(cells):
            rows += [[line.label, *cells], ["", *intervals]]
    if count > 1 and chain and not chain.n_covariates and hasattr(chain, "expected_durations"):
        durations = _durations(*fit.draws.plan())
        cells, intervals = zip(*map(_cells, np.asarray(durations).T), strict=True)
        rows += [["Expected duration", *cells], ["", *intervals]]
    title = "Posterior medians, with (standard deviations) and [95% credible intervals]"
    return [title, *summary.side_by_side(summary.regime_titles(model.names, count), rows)]
