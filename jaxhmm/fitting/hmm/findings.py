"""What is read off an HMM's best point: the order of its regimes, and any signs of trouble."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import if_any, log_sum_exp, safe_log
from jaxhmm.core.constraints import Probability
from jaxhmm.core.paths import Masks, trainable
from jaxhmm.emissions.window import Window
from jaxhmm.fitting.hmm.collapse import collapse, has_floor
from jaxhmm.fitting.hmm.degeneracy import Marks, spikes
from jaxhmm.fitting.hmm.scaling import aliased
from jaxhmm.fitting.problem import SOUND, THIN
from jaxhmm.fitting.restrictions import CHAIN, EMISSION
from jaxhmm.fitting.search.multistart import Multistart
from jaxhmm.fitting.specification import HostArray


class Findings(NamedTuple):
    unsound_as_high: Bool[HostArray, ""]  # whether a run that was not sound climbed as high
    has_thin: Bool[HostArray, ""]  # whether a regime has fewer rows than it needs without a prior
    episode: Bool[HostArray, ""]  # whether a short episode made such a regime climb higher
    by_variance: Bool[HostArray, ""]  # whether that is what the regimes were sorted by
    single_bic: Float[HostArray, ""]  # no less than the one-regime fit's; NaN if that was not tried
    memory: Float[HostArray, ""]  # what the log-likelihood would lose if the chain had none
    constant: Bool[HostArray, "regimes channels"]
    scarce: Bool[HostArray, "regimes channels"]  # whether its values are too few to estimate from
    spikes: Float[HostArray, "regimes channels"]  # how far each reaches from its peak; 0 if none
    peaks: Float[HostArray, "regimes channels"]  # each regime's likeliest row, if there is a spike
    unbounded: Bool[HostArray, ""]  # whether a variance that no floor holds has all but vanished
    in_runs: Bool[HostArray, ""]  # whether every constant regime persists
    dead: Bool[HostArray, " channels"]
    floor: Float[HostArray, " channels"]
    aliased: tuple[HostArray, HostArray]  # the regressors and covariates that add nothing
    strength: Float[HostArray, " channels"]  # that would hold the estimates which have run off
    weak_strength: Float[HostArray, ""]  # of a prior that costs a regime under a nat a channel
    chain_runs_off: Bool[HostArray, ""]
    storable: Bool[HostArray, ""]  # in float32


class Sorted(NamedTuple):
    """The best model in the data's units, with its regimes in their final order."""

    model: Any
    occupancy: Float[Array, " regimes"]
    masks: Masks  # one entry for each degree of freedom, before ties
    findings: Findings


def of(problem: Any, search: Multistart) -> Sorted:
    best, constants, sample = search.winner, problem.constants, problem.sample
    model, usage = problem.model_at(best.found.point), best.found.details
    occupancy, window, marked = usage.occupancy, sample.window, Marks(*search.marked)
    weights = rough_weights(model, window, occupancy)[1]
    thin, narrow, constant, scarce = collapse(
        model.emission, occupancy, usage.n_values, problem.of_emission
    )
    widths = spikes(problem, model.emission, usage, constant)
    order, by_variance = sorting(problem, model)
    ordered = model if problem.spec.sort_by is None else model.renumbered(order)
    fitted, (masks, one_regime, idle) = problem.in_data_units(ordered), _counted(problem)
    single = search.baseline.details.log_likelihood - problem.log_jacobian()
    single = jnp.where(jnp.isnan(search.baseline.value), jnp.nan, single)
    episode = marked.episode > best.score

    def for_remedies() -> tuple[Array, Array, Array]:
        # A spike on a stray value would make any prior look costly.
        known = window._replace(observed=window.observed & ~scarce.any(0)[:, None])
        table, weights, density = rough_weights(model, known, occupancy)
        rows, costs = prior_costs(table, weights, known)
        log_cost = jnp.sum(rows * jnp.log(jnp.fmin(costs.clip(1), 1e12))) / sample.n_rows
        likeliest = jnp.where(known.usable, table, -jnp.inf).reshape(len(occupancy), -1).argmax(1)
        peaks = window.y.T[likeliest % table.shape[1]]
        return usage.log_likelihood - density.sum(), jnp.exp(-log_cost), peaks

    # Few fits have repeated values or a thin regime, and the rest are spared a pass.
    repeated = constants.given.comparable.any() | constant.any() | problem.spec.has_atoms
    repeated |= widths.any() | ~constants.given.allows_spikes
    needed = repeated | episode | (best.grade == THIN)
    nothing = jnp.zeros_like(single), jnp.zeros_like(single), jnp.zeros_like(widths)
    memory, weak_strength, peaks = if_any(needed, for_remedies, lambda: nothing)
    findings = Findings(
        unsound_as_high=(best.grade > SOUND) | (marked.unsound >= best.score),
        has_thin=thin.any() | scarce.any(),
        episode=episode,
        by_variance=by_variance,
        single_bic=one_regime * jnp.log(sample.n_rows) - 2 * single,
        memory=memory,
        constant=constant[order],
        scarce=scarce[order],
        spikes=widths[order] * constants.scaling.y.scale,
        peaks=constants.scaling.y.inverse().of(peaks[order]),
        unbounded=narrow.any() & (not has_floor(model.emission).all()),
        in_runs=jnp.all(usage.persists() | ~constant.any(1)),
        dead=constants.dead,
        floor=constants.floor * constants.scaling.y.scale**2,
        aliased=idle,
        strength=model.emission.estimator(problem.of_emission).weak_prior(window, weights),
        weak_strength=weak_strength,
        chain_runs_off=model.chain.estimator().runs_off(),
        storable=_storable(ordered.emission, fitted.emission),
    )
    return Sorted(fitted, occupancy[order], masks, findings)


def rough_weights(model: Any, window: Window, occupancy: Array) -> tuple[Array, Array, Array]:
    """The table, and what it says of each row's regime and density if rows are independent."""
    table = model.emission.log_table(window)
    paths = len(table) // len(occupancy)
    joint = table + jnp.repeat(safe_log(occupancy / occupancy.sum() / paths), paths)[:, None]
    density = log_sum_exp(joint)
    weights = jnp.where(window.usable, jnp.exp(joint - density), 0)
    return table, weights, jnp.where(window.usable, density, 0)


def prior_costs(table: Array, weights: Array, window: Window) -> tuple[Array, Array]:
    """Each regime's rows, and what one imaginary row would cost it, in half nats a channel."""
    rows = weights.sum(1)
    own = jnp.sum(weights * jnp.where(weights > 0, table, 0), 1) / (rows + 1e-9)
    return rows, 2 * (own - jnp.where(window.usable, table, 0).sum(1) / rows.sum()) / len(window.y)


def sorting(problem: Any, model: Any) -> tuple[Int[Array, " regimes"], Array]:
    """The regimes by the first channel's level or variance; "either" takes the wider gap."""
    asked, places = problem.spec.sort_by, jnp.arange(problem.regimes)
    if asked is None:
        return places, jnp.bool(False)
    if (keys := model.emission.estimator().sort_keys()) is None:
        weights = problem.by_regime(problem.expect(model).weights)
        keys = model.emission.estimator().sort_keys_on(problem.sample.window, weights)
    level, mean, variance = keys
    # The two terms of the Bhattacharyya distance, summed over all pairs of regimes.
    both = variance + variance[:, None] + 1e-30
    level_gap = jnp.sum((mean - mean[:, None]) ** 2 / (4 * both))
    variance_gap = jnp.sum(jnp.log(both / (2 * jnp.sqrt(variance * variance[:, None]) + 1e-30))) / 2
    by_variance = variance_gap > level_gap if asked == "either" else jnp.bool(asked == "variance")
    key = jnp.where(by_variance, variance, level)
    ranks = jnp.sum((key < key[:, None]) | ((key == key[:, None]) & (places < places[:, None])), 1)
    return jnp.argmax(ranks == places[:, None], 1), by_variance


def _counted(problem: Any) -> tuple[Masks, Array, tuple[Array, Array]]:
    """The degrees of freedom, how many one regime has, and the inputs' columns that add none."""
    coordinates, batches = problem.coordinates, problem.sample.batches
    entries, items = coordinates.entries, coordinates.items
    levels = [p for p, item in items.items() if item.role == "level" and p.startswith(EMISSION)]
    free_level = not all(path in entries.held and entries.held[path].all() for path in levels)
    idle = aliased(batches, "exog", free_level), aliased(batches, "covariates", True)
    masks, single = coordinates.independent(tied=False), jnp.int32(0)
    for path, item in items.items():
        columns = idle[path.startswith(CHAIN)]
        if item.role == "slope" and item.value.shape[-1:] == np.shape(columns):
            masks[path] &= ~columns
        if path.startswith(EMISSION):
            own = masks[path][0] if item.by_regime(problem.regimes) else masks[path]
            single += own.sum().astype(jnp.int32)
    return masks, single, idle


def _storable(standard: Any, fitted: Any) -> Array:
    """Whether rates and probabilities at regressors of zero are within float32's reach."""
    fine, before = jnp.bool(True), trainable(standard)
    for path, (value, constraint, _, role, _) in trainable(fitted).items():
        if fitted.n_exog and role == "level" and constraint.is_logarithmic:
            lost = (value > 1e30) | ((value < 1e-30) & (before[path].value > 0))
            if isinstance(constraint, Probability):  # whose complement is not stored
                lost |= value > 1 - 6e-6
            fine &= ~(lost & (jnp.abs(constraint.unconstrain(before[path].value)) < 10)).any()
    return fine
