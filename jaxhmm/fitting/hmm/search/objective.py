"""The log-likelihood, or the log posterior, with all that one E-step says about it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import if_any, select
from jaxhmm.chains.base import Transitions
from jaxhmm.core.compiled import Plan
from jaxhmm.core.paths import prefixed, within
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION, Restrictions
from jaxhmm.fitting.hmm.search import initialise
from jaxhmm.fitting.hmm.search.initialise import Features
from jaxhmm.fitting.hmm.search.parameterisation import Parameterisation, Point
from jaxhmm.fitting.hmm.search.scaling import Scaling
from jaxhmm.fitting.hmm.training import Padded
from jaxhmm.inference.exact import gradient as scoring

HostArray = Any
"""A JAX array inside a compiled program, and a NumPy array on the host."""


@dataclasses.dataclass(frozen=True)
class Specification:
    """All that shapes a fit's compiled programs."""

    plan: Plan  # of one model
    mixing: Any  # what the engine may assume of every chain of the job
    restrictions: Restrictions
    max_iter: int
    states: int  # hidden ones
    sort_by: str | None = None  # "level", "variance", "either", or None to keep the numbering
    restarts: bool = False
    keeps_numbering: bool = False  # whether restarts number their regimes as the start does
    penalised: bool = False
    prunes: bool = False  # whether a regime must pay for its parameters, or else go unused
    whole_rows: bool = False  # whether rows that lack only some channels are ruled out
    has_atoms: bool = False  # whether the fit, not its user, gave the emission some
    lanes: tuple[int, ...] = (1,)  # the starts that run at once: on an excerpt, and on all rows


class Hyperparameters(NamedTuple):
    """What the host has decided about one fit."""

    resolution: Float[HostArray, " channels"]  # of rounded data, or 0
    comparable: Bool[HostArray, " channels"]  # whether a constant regime can be trusted
    strength: Float[HostArray, " channels"]
    chain_strength: Float[HostArray, ""]
    stickiness: Float[HostArray, ""]
    allows_thin: Bool[HostArray, ""]  # whether the prior can carry a regime that has too few rows
    tolerance: Float[HostArray, ""]  # or 0 for the default


class Setting(NamedTuple):
    """One fit in standard units, apart from its rows."""

    anchor: list[Array]  # the model whose held entries and zeros stay
    scaling: Scaling
    given: Hyperparameters
    floor: Float[Array, " channels"]
    dead: Bool[Array, " channels"]
    origin: Point
    lower: Point
    upper: Point


class Observations(NamedTuple):
    """The series of one fit. All but `batches` hold their rows end to end."""

    batches: tuple[Padded, ...]
    window: Window
    transitions: Transitions
    n_rows: Float[Array, ""]  # usable ones
    n_values: Float[Array, " channels"]  # observed in them
    features: Features | None

    @classmethod
    def of(cls, batches: tuple[Padded, ...], emission: Any, restarts: bool) -> "Observations":
        windows = jax.vmap(emission.window, (0, None), -2)
        window = _joined([windows(batch.rows, emission.blank_history()) for batch in batches])
        window = jax.tree.map(xla.laid_out, window)
        transitions = Transitions(None, None)
        if batches[0].rows.covariates is not None:
            covariates = [jnp.moveaxis(rows.covariates[:, 1:], -1, 0) for rows, _ in batches]
            real = [jnp.arange(1, rows.y.shape[1]) < lengths[:, None] for rows, lengths in batches]
            transitions = Transitions(_joined(covariates), _joined(real))

        def count(part: Window, once: Array) -> tuple[Array, Array]:
            return jnp.sum(once * part.usable), jnp.sum(once * part.observed, 1)

        n_rows, n_values = sum_over_rows(count, window, jnp.ones_like(window.y[:1]))
        clusters = restarts and emission.n_regimes > 1
        features = initialise.describe(window, emission.n_regimes) if clusters else None
        return cls(batches, window, transitions, n_rows, n_values, features)


def _joined(parts: list[Any]) -> Any:
    """Arrays that end in axes of series and rows, end to end."""

    def join(*arrays: Array) -> Array:
        flat = [a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in arrays]
        return jnp.concatenate(flat, -1)

    return jax.tree.map(join, *parts)


class Start(NamedTuple):
    """How a run begins, if it is about to."""

    due: Bool[Array, ""]
    fresh: Bool[Array, ""]  # from a clustering, rather than from the model at hand
    single: Bool[Array, ""]  # with all regimes alike, so that it is the one-regime fit
    draws: Float[Array, " draws"]


class Expectations(NamedTuple):
    log_likelihood: Array
    weights: Float[Array, "table_rows rows"]
    transitions: Float[Array, "states regimes rows"]
    first: Float[Array, "series states"]


class Evaluation(NamedTuple):
    value: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    gradient: Point
    maximised: Point  # by one M-step
    occupancy: Float[Array, " regimes"]  # each regime's expected number of usable rows
    stay: Float[Array, " regimes"]  # the share of its rows that the same regime follows
    precondition: Callable[[Point], Point]


class Objective:
    def __init__(self, spec: Specification, setting: Setting, observations: Observations) -> None:
        self.spec, self.setting, self.observations = spec, setting, observations
        anchor, given = spec.plan.model(setting.anchor), setting.given
        entries, self.regimes = spec.restrictions.entries(anchor), spec.plan.sizes.regimes
        self.coordinates = Parameterisation(anchor, entries, setting.scaling)
        self.of_emission = entries.context(floor=setting.floor, dead=setting.dead).part(EMISSION)
        self.of_chain = entries.context().part(CHAIN)
        if spec.penalised:
            self.of_emission = self.of_emission._replace(strength=given.strength)
            prior = {"strength": given.chain_strength, "stickiness": given.stickiness}
            self.of_chain = self.of_chain._replace(**prior)

    @property
    def slow_gain(self) -> Array:
        """The gain per step below which quasi-Newton steps get on faster than EM's."""
        return 1e-2 + 1e-5 * self.observations.n_values.sum()

    @property
    def tolerance(self) -> Array:
        """A gain that is not worth a step."""
        _, _, _, rows, values, _ = self.observations
        asked = self.setting.given.tolerance
        rounding = 2 * jnp.finfo(values.dtype).eps * values.sum()
        return jnp.where(asked > 0, asked, 1e-5 + 5e-9 * rows) + rounding

    def spare(self, occupancy: Array) -> Bool[Array, " regimes"]:
        """The regimes that have little more than their imaginary rows."""
        return occupancy < spare_rows(self.setting.given.strength.max())

    def expect(self, model: Any) -> Expectations:
        """The E-step."""
        batches, window, (covariates, _), *_ = self.observations
        if self.regimes == 1:
            weights = window.usable[None].astype(window.y.dtype)
            pairs = jnp.zeros((1, 1, 1 if covariates is None else covariates.shape[1]))
            first = jnp.zeros((sum(len(batch.lengths) for batch in batches), 1))
            value = model.emission.estimator().weighted_sum(window, weights)
            return Expectations(value, weights, pairs, first)
        engine = model.engine(self.spec.mixing)

        def one(rows: Any, length: Int[Array, ""]) -> dict[str, Array]:
            return scoring.expectations(
                engine.request(), engine.problem(engine.init(), rows, length)
            )

        found = [jax.vmap(one)(*batch) for batch in batches]
        weights = jnp.concatenate([a["weights"].reshape(-1, a["weights"].shape[-1]) for a in found])
        states = model.chain.graph().states
        if covariates is None:
            counts: Any = sum(each["counts"].sum(0) for each in found)
            pairs = counts.reshape(states, -1, self.regimes).sum(1)[..., None]
        else:
            pairs = _joined([each["pairs"][:, :-1].transpose(2, 3, 0, 1) for each in found])
        first = jnp.concatenate([each["first"] for each in found])
        return Expectations(
            sum(each["total"].sum() for each in found),  # type: ignore[arg-type]
            xla.laid_out(weights.T),
            pairs,
            first.reshape(len(first), states, -1).sum(2),
        )

    def by_regime(self, values: Array) -> Array:
        """Sums over the hidden states of each regime, which come first."""
        return values.reshape(self.regimes, -1, *values.shape[1:]).sum(1)

    def _started(self, model: Any, weights: Array, start: Start) -> tuple[Any, Array]:
        """A model to take a first M-step from, and the weights for that step."""
        batches, window, _, _, _, features = self.observations
        usable, draws, old = window.usable, start.draws, self.by_regime(weights)
        new = jnp.ones_like(old)
        if features is not None:
            points = initialise.points_of(features, usable, draws)
            spare = self.spare(old.sum(1)) if self.spec.prunes else None
            new = jnp.where(
                start.fresh,
                initialise.clustered(points, usable, draws),
                initialise.regrouped(old, points, draws, spare),
            )
        if self.spec.keeps_numbering:
            new = initialise.numbered_as(old, new)
        if batches[0].rows.labels is not None:
            known = (
                _joined([rows.labels for rows, _ in batches]) == np.arange(self.regimes)[:, None]
            )
            new = initialise.with_labels(new, known, 1e-4 ** (start.fresh * draws[6]))
        new = jnp.where(usable, jnp.where(start.single, 1 / self.regimes, new), 0)
        transition = initialise.first_transition(new, start.fresh, draws)
        chain = model.chain.estimator(self.of_chain).start(transition)
        chain = chain.estimator(self.of_chain).with_first(jnp.ones(self.regimes))
        emission = model.emission.estimator(self.of_emission).start(window, new, draws[7])
        paths = len(weights) // self.regimes
        return model.replace(chain=chain, emission=emission), jnp.repeat(new / paths, paths, 0)

    def evaluate(self, point: Point, start: Start) -> Evaluation:
        """Of a start that is due, only `maximised` has a meaning."""
        coordinates, window = self.coordinates, self.observations.window
        model = coordinates.build(point)
        log_likelihood, weights, pairs, first = self.expect(model)
        weights = jnp.where(window.usable, jnp.where(start.single, 1 / len(weights), weights), 0)
        if self.spec.restarts:
            usual = self.spec.plan.arrays_of(model), weights

            def started() -> tuple[list[Array], Array]:
                new, shares = self._started(model, weights, start)
                return select(start.due, (self.spec.plan.arrays_of(new), shares), usual)

            arrays, weights = if_any(start.due, started, lambda: usual)
            model = self.spec.plan.model(arrays)

        chain, emission, transitions = model.chain, model.emission, self.observations.transitions
        value = log_likelihood
        if self.spec.penalised:
            value += emission.estimator(self.of_emission).log_prior(window)
            value += chain.estimator(self.of_chain).log_prior(transitions)
            if getattr(chain, "initial", None) is not None:
                possible = self._log_initial(chain) > -jnp.inf
                imaginary = self.of_chain.strength * possible / possible[0].sum() / len(first)
                first += imaginary
                value += self._first_term(chain, imaginary + 0 * first)
        of_chain = chain.estimator(self.of_chain).statistics(transitions, pairs)
        of_emission = emission.estimator(self.of_emission).statistics(window, weights)
        occupancy, begun = self.by_regime(weights.sum(1)), self.by_regime(first.sum(0))
        shares = (occupancy + 1e-9) / (occupancy + 1e-9).sum()

        def expected(point: Point) -> Array:
            moved = coordinates.build(point)
            chain_part = moved.chain.estimator().expected(of_chain) + self._first_term(
                moved.chain, first
            )
            return chain_part + moved.emission.estimator().expected(of_emission)

        def precondition(gradient: Point) -> Point:
            free = coordinates.apportioned(gradient, shares)
            step = chain.estimator(self.of_chain).precondition(of_chain, within(free, CHAIN))
            step = prefixed(
                chain.estimator().precondition_first(step, within(free, CHAIN), begun), CHAIN
            )
            rest = emission.estimator(self.of_emission).precondition(
                of_emission, within(free, EMISSION)
            )
            return coordinates.averaged(step | prefixed(rest, EMISSION), shares)

        moved = chain.estimator(self.of_chain).maximise(of_chain)
        moved = moved.estimator(self.of_chain).with_first(begun)
        best = model.replace(
            chain=select(start.due, chain, moved),
            emission=emission.estimator(self.of_emission).maximise(of_emission),
        )
        maximised = coordinates.locate(best, shares)
        # An M-step knows nothing of ties, so it would lead tied parameters astray.
        tied = coordinates.flat(dict.fromkeys(coordinates.entries.tied, True), np)
        maximised = jnp.where(jnp.isfinite(maximised) & (start.due | ~tied), maximised, point)
        counts = self.by_regime(pairs.sum(2))
        stay = counts.diagonal() / (counts.sum(1) + 1e-9)
        gradient = jax.grad(expected)(point)
        return Evaluation(value, log_likelihood, gradient, maximised, occupancy, stay, precondition)

    def _log_initial(self, chain: Any) -> Float[Array, "series states"]:
        if not chain.n_covariates:
            return chain.log_initial(None)[None]
        batches = self.observations.batches
        covariates = jnp.concatenate([rows.covariates[:, 0] for rows, _ in batches])
        return jax.vmap(chain.log_initial)(covariates)

    def _first_term(self, chain: Any, first: Array) -> Array:
        return jnp.sum(first * jnp.where(first > 0, self._log_initial(chain), 0))


def spare_rows(strength: Any) -> Any:
    """A regime with fewer rows than this counts as unused."""
    return 3 * (strength + 1)
