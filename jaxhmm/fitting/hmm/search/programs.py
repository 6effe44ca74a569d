"""The compiled parts of a search: set it up, advance it, and read off its result.

Each takes a first axis of fits. The host calls `advance` again and again, so that it can show
progress and hear Ctrl-C; under a caller's trace, `whole` does all three.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import cast_floats, log_sum_exp, map_in_batches, safe_log, select
from jaxhmm.core import compiled
from jaxhmm.core.constraints import Probability
from jaxhmm.core.paths import parameters_of, prefixed, trainable, with_parameters
from jaxhmm.emissions.estimator import weighted_moments
from jaxhmm.emissions.linear import gaps
from jaxhmm.fitting.hmm.collapse import collapse, noise_limits
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION
from jaxhmm.fitting.hmm.search import multistart
from jaxhmm.fitting.hmm.search.degeneracy import SOUND, THIN, persists
from jaxhmm.fitting.hmm.search.excerpt import excerpt
from jaxhmm.fitting.hmm.search.multistart import Budget, Multistart
from jaxhmm.fitting.hmm.search.objective import (
    HostArray,
    Hyperparameters,
    Objective,
    Observations,
    Setting,
    Specification,
)
from jaxhmm.fitting.hmm.search.parameterisation import Parameterisation
from jaxhmm.fitting.hmm.search.scaling import aliased, scaling_of, some_steps
from jaxhmm.fitting.hmm.training import Padded

WIDE_ROW = 16
UNBOUNDED = np.int32(2**30)


class Brief(NamedTuple):
    """What is given of one fit."""

    arrays: list[Any]  # of the template or the start
    seeded: (
        Any  # whether they are a start; of a template, only the held entries have the data's units
    )
    batches: tuple[Padded, ...]
    given: Hyperparameters


class Stage(NamedTuple):
    observations: Observations
    search: Multistart


class Outcome(NamedTuple):
    """What a search found, in the data's units."""

    arrays: list[Any]
    log_likelihood: Float[HostArray, ""]
    history: Float[HostArray, " max_iter"]
    converged: Bool[HostArray, ""]
    grade: Int[HostArray, ""]
    trapped: Bool[HostArray, ""]  # whether a run that was not sound climbed as high
    has_thin: Bool[HostArray, ""]  # whether a regime has fewer rows than it needs without a prior
    episode: Bool[HostArray, ""]  # whether a short episode made such a regime climb higher
    occupancy: Float[HostArray, " regimes"]
    by_variance: Bool[HostArray, ""]  # whether that is what the regimes were sorted by
    n_params: Int[HostArray, ""]
    n_rows: Int[HostArray, ""]
    n_values: Float[HostArray, " channels"]
    single_bic: Float[HostArray, ""]  # no less than the one-regime fit's; NaN if that was not tried
    constant: Bool[HostArray, "regimes channels"]
    in_runs: Bool[HostArray, ""]  # whether every constant regime persists
    dead: Bool[HostArray, " channels"]
    floor: Float[HostArray, " channels"]
    noise: Float[HostArray, " channels"]  # to check that the caller's precision resolves it
    aliased: tuple[HostArray, HostArray]  # the regressors and covariates that add nothing
    strength: Float[HostArray, " channels"]  # that would hold the estimates which have run off
    chain_runs_off: Bool[HostArray, ""]
    storable: Bool[HostArray, ""]  # in float32


def _effort(spec: Specification, *given: Any, passes: int = 1) -> xla.Effort:
    """A small fit is over long before faster code would repay its compilation."""
    batches = jax.tree.leaves(given, lambda node: isinstance(node, Padded))
    arrays = [batch.rows.y for batch in batches if isinstance(batch, Padded)]
    work = sum(y.size for y in arrays) * spec.states * max(spec.lanes) * passes
    if work <= xla.SMALL_WORK and passes == 1:
        return xla.QUICKEST
    # Less effort compiles three times as fast, and these loops of small operations lose nothing.
    wide = len(arrays[0]) == 1 and arrays[0].shape[-1] > WIDE_ROW
    return xla.WIDE if wide and work > xla.SMALL_WORK_ONCE else (*xla.QUICK, *xla.UNSPLIT)


def _looped(spec: Specification, together: int, *given: Any) -> xla.Effort:
    return _effort(spec, *given, passes=2)


def each_fit(spec: Specification, function: Callable, items: Any, most: int = 2**30) -> Any:
    """`function(*item)` for each fit, so many at a time."""
    with gaps.ruled_out(spec.whole_rows):
        if len(jax.tree.leaves(items)[0]) > 1:
            return map_in_batches(lambda item: function(*item), items, most)
        found = function(*jax.tree.map(lambda array: array[0], items))
    return jax.tree.map(lambda array: jnp.asarray(array)[None], found)


def _begin(spec: Specification, draws: Array, brief: Brief) -> tuple[Setting, tuple[Stage, ...]]:
    model, given = spec.plan.model(cast_floats(brief.arrays)), cast_floats(brief.given)
    batches = tuple(Padded(compiled.as_floats(rows), lengths) for rows, lengths in brief.batches)
    entries = spec.restrictions.entries(model)
    scaling, dead = scaling_of(model, batches, entries)
    batches = tuple(Padded(scaling.rows(rows), lengths) for rows, lengths in batches)
    own, converted = trainable(model), scaling.model(model)
    values = {
        path: jnp.where(brief.seeded | entries.held.get(path, False), item.value, own[path].value)
        for path, item in trainable(converted).items()
    }
    anchor = with_parameters(converted, values)
    resolution = given.resolution / scaling.y.scale
    floor, dead = noise_limits(anchor.emission, some_steps(batches), resolution, dead)
    context, coordinates = entries.context(floor=floor), Parameterisation(anchor, entries, scaling)
    bounds = prefixed(anchor.chain.estimator(context.part(CHAIN)).bounds(), CHAIN)
    bounds |= prefixed(anchor.emission.estimator(context.part(EMISSION)).bounds(), EMISSION)
    lower, upper = (
        coordinates.flat({path: pair[side] for path, pair in bounds.items()}).astype(floor.dtype)
        for side in (0, 1)
    )
    even = jnp.full(spec.plan.sizes.regimes, 1 / spec.plan.sizes.regimes)
    origin = coordinates.locate(anchor, even).clip(lower, upper)
    setting = Setting(
        spec.plan.arrays_of(anchor), scaling, given, floor, dead, origin, lower, upper
    )

    samples, stages = [batches], list[Stage]()
    if len(spec.lanes) > 1:
        samples.insert(0, (excerpt(batches, len(even)),))
    for lanes, sample in zip(spec.lanes, samples, strict=True):
        observations = Observations.of(sample, anchor.emission, spec.restarts)
        pending = np.arange(2) < (min(lanes, 2) if stages else brief.seeded)
        objective = Objective(spec, setting, observations)
        search = Multistart.of(objective, lanes, draws.astype(floor.dtype), jnp.asarray(pending))
        stages.append(Stage(observations, search))
    return setting, tuple(stages)


def _advance(
    spec: Specification, draws: Array, limits: tuple, setting: Setting, stage: Stage, budget: Budget
) -> Multistart:
    objective, draws = (
        Objective(spec, setting, stage.observations),
        draws.astype(setting.floor.dtype),
    )
    return multistart.advance(objective, stage.search, budget, draws, *limits)


def rough_weights(model: Any, window: Any, occupancy: Array) -> tuple[Array, Array, Array]:
    """The table, and what it says of each row's regime and density if rows are independent."""
    table = model.emission.log_table(window)
    paths = len(table) // len(occupancy)
    joint = table + jnp.repeat(safe_log(occupancy / occupancy.sum() / paths), paths)[:, None]
    density = log_sum_exp(joint)
    weights = jnp.where(window.usable, jnp.exp(joint - density), 0)
    return table, weights, jnp.where(window.usable, density, 0)


def sorting(objective: Objective, model: Any, weights: Array) -> tuple[Array, Array]:
    """The regimes by the first channel's level or variance; "either" takes the wider gap."""
    if (keys := model.emission.estimator().sort_keys()) is None:
        mean, variance = weighted_moments(
            objective.observations.window, objective.by_regime(weights)
        )
        keys = mean[:, 0], mean[:, 0], variance[:, 0]
    level, mean, variance = keys
    # The two terms of the Bhattacharyya distance, summed over all pairs of regimes.
    both = variance + variance[:, None] + 1e-30
    level_gap = jnp.sum((mean - mean[:, None]) ** 2 / (4 * both))
    variance_gap = jnp.sum(jnp.log(both / (2 * jnp.sqrt(variance * variance[:, None]) + 1e-30))) / 2
    asked = objective.spec.sort_by
    by_variance = variance_gap > level_gap if asked == "either" else jnp.bool(asked == "variance")
    key, places = jnp.where(by_variance, variance, level), np.arange(len(level))
    ranks = jnp.sum((key < key[:, None]) | ((key == key[:, None]) & (places < places[:, None])), 1)
    return jnp.argmax(ranks == places[:, None], 1), by_variance


def _counted(objective: Objective) -> tuple[Array, Array, tuple[Array, Array]]:
    """The degrees of freedom, those of one regime, and the inputs' columns that add none."""
    coordinates, batches = objective.coordinates, objective.observations.batches
    entries, items = coordinates.entries, coordinates.items
    levels = [p for p, item in items.items() if item.role == "level" and p.startswith(EMISSION)]
    free_level = not all(path in entries.held and entries.held[path].all() for path in levels)
    idle = aliased(batches, "exog", free_level), aliased(batches, "covariates", True)
    total = single = jnp.int32(0)
    for path, mask in coordinates.independent(tied=False).items():
        columns = idle[path.startswith(CHAIN)]
        if items[path].role == "slope" and mask.shape[-1:] == columns.shape:
            mask &= ~columns
        total += mask.sum().astype(jnp.int32)
        if path.startswith(EMISSION):
            own = mask[0] if items[path].by_regime(objective.regimes) else mask
            single += own.sum().astype(jnp.int32)
    return total - (int(coordinates.ties.count) if coordinates.ties else 0), single, idle


def _jacobian(objective: Objective, weight: Any = 1) -> Array:
    """What the log-likelihood gains from being taken in standard units."""
    measured = objective.coordinates.anchor.emission.estimator().measured(
        objective.observations.window
    )
    return jnp.sum(weight * measured.sum(1) * jnp.log(objective.setting.scaling.y.scale))


def _finish(spec: Specification, brief: Brief, setting: Setting, stage: Stage) -> Outcome:
    objective, (observations, search) = Objective(spec, setting, stage.observations), stage
    best = jax.tree.map(lambda array: array[0], search.best)
    model, occupancy = objective.coordinates.build(best.found.point), best.found.occupancy
    window, context = observations.window, objective.of_emission
    weights = rough_weights(model, window, occupancy)[1]
    strength = model.emission.estimator(context).weak_prior(window, weights)
    (thin, _, constant), by_variance = collapse(model.emission, occupancy, context), jnp.bool(False)
    chain_runs_off, in_runs = (
        model.chain.estimator().runs_off(),
        jnp.all(persists(best.found) | ~constant.any(1)),
    )
    if spec.sort_by is not None:
        order, by_variance = sorting(objective, model, weights)
        chain, emission = model.chain.renumbered(order), model.emission.renumbered(order)
        model = model.replace(chain=chain, emission=emission)
        occupancy, constant = occupancy[order], constant[order]

    fitted, given = setting.scaling.inverse().model(model), spec.plan.model(brief.arrays)
    found, exact = parameters_of(fitted), {}
    for path, item in parameters_of(cast_floats(given)).items():
        held = objective.coordinates.entries.held.get(path, False) | (not item.trainable)
        exact[path] = select(held, item.value, found[path].value)
    scale, (n_params, one_regime, idle) = setting.scaling.y.scale, _counted(objective)
    jacobian, noise = _jacobian(objective), fitted.emission.noise()
    imaginary = len(occupancy) * setting.given.strength / jnp.maximum(observations.n_rows, 1)
    enough = (observations.n_rows >= 2 * len(occupancy)) & (observations.n_values > 0).all()
    return Outcome(
        arrays=spec.plan.arrays_of(with_parameters(fitted, exact)),
        log_likelihood=best.found.log_likelihood - jacobian,
        history=best.history - jacobian - _jacobian(objective, imaginary),
        converged=best.converged & enough & (best.grade <= (SOUND if spec.restarts else THIN)),
        grade=best.grade,
        trapped=(best.grade > SOUND) | (search.unsound >= best.score),
        has_thin=thin.any(),
        episode=search.episode > best.score,
        occupancy=occupancy,
        by_variance=by_variance,
        n_params=n_params,
        n_rows=observations.n_rows.astype(jnp.int32),
        n_values=observations.n_values,
        single_bic=one_regime * jnp.log(observations.n_rows) - 2 * (search.single - jacobian),
        constant=constant,
        in_runs=in_runs,
        dead=setting.dead,
        floor=setting.floor * scale**2,
        noise=jnp.full_like(scale, jnp.inf) if noise is None else noise,
        aliased=idle,
        strength=strength,
        chain_runs_off=chain_runs_off,
        storable=_storable(model.emission, fitted.emission),
    )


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


@traces.kept(1, _effort)
def begin(spec: Specification, draws: Array, briefs: Brief) -> tuple[Setting, tuple[Stage, ...]]:
    return each_fit(spec, functools.partial(_begin, spec, draws), (briefs,))


@traces.kept(2, _looped)
def advance(
    spec: Specification, together: int, draws: Array, limits: tuple, *fits: Any
) -> Multistart:
    """`limits` are the rounds and the steps in each; `fits` their settings, stages and budgets."""
    return each_fit(spec, functools.partial(_advance, spec, draws, limits), fits, together)


@traces.kept(1, _effort)
def finish(spec: Specification, briefs: Brief, settings: Setting, stages: Stage) -> Outcome:
    return each_fit(spec, functools.partial(_finish, spec), (briefs, settings, stages))


@functools.partial(jax.jit, static_argnums=(0, 1))
def whole(
    spec: Specification, together: int, draws: Array, briefs: Brief, budgets: tuple
) -> Outcome:
    def one(brief: Brief, budgets: tuple[Budget, ...]) -> Outcome:
        (setting, stages), last = _begin(spec, draws, brief), None
        for stage, budget in zip(stages, budgets, strict=True):
            stage = carried_on(last, stage)
            limits = UNBOUNDED, multistart.ROUND
            last = stage._replace(search=_advance(spec, draws, limits, setting, stage, budget))
        assert last is not None
        return _finish(spec, brief, setting, last)

    return each_fit(spec, one, (briefs, budgets), together)


def carried_on(last: Stage | None, stage: Stage) -> Stage:
    """`stage`, about to start from the best points of the one before it."""
    if last is None:
        return stage
    return stage._replace(search=stage.search._replace(best=last.search.best))


class Examination(NamedTuple):
    """What is seldom needed of a fitted model."""

    log_likelihood: Float[HostArray, ""]
    independent: Float[HostArray, ""]  # the log-likelihood if the chain had no memory
    gentle: Float[HostArray, ""]  # a prior's strength that costs each regime under a nat a channel


@traces.kept(1, _effort)
def examine(spec: Specification, briefs: Brief) -> Examination:
    def one(brief: Brief) -> Examination:
        setting, (stage,) = _begin(spec, jnp.zeros((1, 1)), brief)
        objective, window = Objective(spec, setting, stage.observations), stage.observations.window
        model, rows = objective.coordinates.anchor, stage.observations.n_rows
        value, weights, *_ = objective.expect(model)
        weights = jnp.where(window.usable, weights, 0)
        occupancy = weights.sum(1) + 1e-9
        table, _, density = rough_weights(model, window, objective.by_regime(occupancy))
        own = jnp.sum(weights * jnp.where(weights > 0, table, 0), 1) / occupancy
        cost = jnp.maximum(2 * (own - table.sum(1) / rows) / len(window.y), 1)
        gentle = jnp.exp(-jnp.sum(occupancy * jnp.log(jnp.fmin(cost, 1e12))) / rows)
        jacobian = _jacobian(objective)
        return Examination(value - jacobian, density.sum() - jacobian, gentle)

    return each_fit(spec, one, (briefs,))
