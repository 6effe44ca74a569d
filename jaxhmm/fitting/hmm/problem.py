"""The problem of fitting an HMM: standard units, clustered starts, and EM by Fisher's identity."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import if_any, matmul, select
from jaxhmm.chains.base import Transitions
from jaxhmm.core.coordinates import Point
from jaxhmm.core.paths import prefixed, trainable, with_parameters, within
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.fitting.hmm import collapse, degeneracy, findings, initialise, missing_lags
from jaxhmm.fitting.hmm.degeneracy import Usage
from jaxhmm.fitting.hmm.initialise import Features
from jaxhmm.fitting.hmm.scaling import scaling_of, some_steps
from jaxhmm.fitting.likelihood import LikelihoodProblem
from jaxhmm.fitting.problem import Evaluation, Iterate, Start, Verdict
from jaxhmm.fitting.restrictions import CHAIN, EMISSION, context_of
from jaxhmm.fitting.rows import Padded
from jaxhmm.fitting.search.multistart import Budget, Multistart
from jaxhmm.fitting.specification import Constants, FitInputs, Outcome, Specification
from jaxhmm.inference.exact import gradient as scoring

MANY_STATES = 200
SHORT = 1024  # rows: short series have the most maxima, and the cheapest starts


class Observations(NamedTuple):
    """The series of one fit. All but `batches` hold their rows end to end."""

    batches: tuple[Padded, ...]
    window: Window
    transitions: Transitions
    n_rows: Float[Array, ""]  # usable ones
    n_values: Float[Array, " channels"]  # observed in them
    features: Features | None
    lacks_lags: Any  # whether any value that counts does; `None` if that is ruled out

    @classmethod
    def of(cls, batches: tuple[Padded, ...], emission: Any, spec: Specification) -> "Observations":
        if spec.gaps == "none" and not spec.stand_ins:
            window, lacks_lags = window_of(batches, emission), None
        else:
            own = functools.partial(missing_lags.with_stand_ins, emission, spec.stand_ins)
            each = [jax.vmap(own, out_axes=(-2, 0))(*batch) for batch in batches]
            window = _joined([window for window, _ in each])
            lacks_lags = jnp.concatenate([flags for _, flags in each]).any()
        window = jax.tree.map(xla.laid_out, window)
        transitions = Transitions(None, None)
        if batches[0].rows.covariates is not None:
            covariates = [jnp.moveaxis(rows.covariates[:, 1:], -1, 0) for rows, _ in batches]
            real = [jnp.arange(1, rows.y.shape[1]) < lengths[:, None] for rows, lengths in batches]
            transitions = Transitions(_joined(covariates), _joined(real))

        def count(part: Window, once: Array) -> tuple[Array, Array]:
            return jnp.sum(once * part.usable), jnp.sum(once * part.observed, 1)

        n_rows, n_values = sum_over_rows(count, window, jnp.ones_like(window.y[:1]))
        clusters = spec.restarts and emission.n_regimes > 1
        features = initialise.describe(window, emission.n_regimes) if clusters else None
        return cls(batches, window, transitions, n_rows, n_values, features, lacks_lags)


def window_of(batches: tuple[Padded, ...], emission: Any) -> Window:
    """Of all series, end to end."""
    windows = jax.vmap(emission.window, (0, None), -2)
    return _joined([windows(batch.rows, emission.blank_history()) for batch in batches])


def _joined(parts: list[Any]) -> Any:
    """Arrays that end in axes of series and rows, end to end."""

    def join(*arrays: Array) -> Array:
        flat = [a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in arrays]
        return jnp.concatenate(flat, -1)

    return jax.tree.map(join, *parts)


class Expectations(NamedTuple):
    log_likelihood: Array
    weights: Float[Array, "table_rows rows"]
    transitions: Float[Array, "states regimes rows"]
    first: Float[Array, "series states"]


class HMMProblem(LikelihoodProblem):
    """One E-step gives the value, the gradient, the M-step and the preconditioner."""

    bounded = has_curvature = True
    n_marks = len(degeneracy.Marks._fields)
    sample: Observations

    def __init__(self, spec: Specification, constants: Constants, sample: Observations) -> None:
        super().__init__(spec, constants, sample)
        entries, given = self.coordinates.entries, constants.given
        limits = {"floor": constants.floor, "dead": constants.dead}
        self.of_emission = context_of(entries, **limits).part(EMISSION)
        self.of_chain = context_of(entries).part(CHAIN)
        if spec.penalised:
            self.of_emission = self.of_emission._replace(strength=given.strength)
            prior = {"strength": given.chain_strength, "stickiness": given.stickiness}
            self.of_chain = self.of_chain._replace(**prior)
        self.uses_em = self.coordinates.anchor.emission.estimator().uses_em

    @classmethod
    def set_up(cls, spec: Specification, inputs: FitInputs) -> tuple[Constants, tuple[Padded, ...]]:
        model, given, regimes = (
            spec.plan.model(inputs.arrays),
            inputs.given,
            spec.plan.sizes.regimes,
        )
        entries = spec.restrictions.entries(model)
        scaling, dead = scaling_of(model, inputs.batches, entries)
        batches = tuple(Padded(scaling.rows(rows), lengths) for rows, lengths in inputs.batches)
        own, converted = trainable(model), scaling.model(model)
        values = {
            path: jnp.where(inputs.seeded | entries.held.get(path, False), a.value, own[path].value)
            for path, a in trainable(converted).items()
        }
        anchor = with_parameters(converted, values)
        resolution = given.resolution / scaling.y.scale
        limits = collapse.noise_limits(anchor.emission, some_steps(batches), resolution, dead)
        floor, arrays = limits[0], spec.plan.arrays_of(anchor)
        context = context_of(entries, floor=floor)
        bounds = prefixed(anchor.chain.estimator(context.part(CHAIN)).bounds(), CHAIN)
        bounds |= prefixed(anchor.emission.estimator(context.part(EMISSION)).bounds(), EMISSION)
        coordinates = cls.coordinates_of(spec, arrays, scaling)
        lower, upper = (
            coordinates.flat({path: pair[side] for path, pair in bounds.items()}).astype(
                floor.dtype
            )
            for side in (0, 1)
        )
        origin = coordinates.averaged(coordinates.free(), jnp.full(regimes, 1 / regimes))
        origin = origin.clip(lower, upper)
        return Constants(arrays, given, origin, lower, upper, scaling, *limits), batches

    @classmethod
    def sample_of(
        cls, spec: Specification, constants: Constants, batches: tuple[Padded, ...]
    ) -> Observations:
        return Observations.of(batches, spec.plan.model(constants.anchor).emission, spec)

    @classmethod
    def budget(cls, spec: Specification, rows: int, n_starts: int | None) -> Budget:
        regimes = spec.plan.sizes.regimes
        if n_starts is not None or regimes == 1:
            most = (n_starts or 1) - spec.keeps_numbering
            budget = Budget(fresh=min(most, 16) or 1, least=most, patience=most, most=most)
        elif spec.states > max(MANY_STATES, regimes):  # each step is dear, and there are few maxima
            most = int(np.clip(2**14 // spec.states, 3, 12))
            budget = Budget(fresh=4, least=4, patience=4, most=most)
        elif rows <= SHORT:
            least, most = (12, 96) if regimes == 2 else (24, 192)
            budget = Budget(fresh=16, least=least, patience=most // 2, most=most)
        else:
            patience = 16 if regimes == 2 else 24
            budget = Budget(fresh=8, least=12, patience=patience, most=2 * patience + 8 * regimes)
        return budget._replace(
            # The more regimes, the less a clustering is worth beside a change to the best fit.
            fresh_in_four=3 if regimes <= 2 else 2 if regimes <= 4 else 1,
            # The baseline has all regimes alike, so it is the fit of one regime.
            baseline=spec.sort_by is not None and regimes > 1,
        )

    @classmethod
    def approximation(cls, spec: Specification) -> Specification | None:
        if spec.gaps == "none":
            return None
        return dataclasses.replace(spec, gaps="none", stand_ins=True)

    @property
    def differs_from_approximation(self) -> Any:
        return self.sample.lacks_lags

    @classmethod
    def is_smooth(cls, model: Any) -> bool:
        return model.emission.traits.smooth

    @property
    def baseline_margin(self) -> Array:  # type: ignore[override]
        """One regime is worth fitting only while BIC might prefer it."""
        return self.coordinates.size * jnp.log(self.sample.n_rows) / 2

    def model_at(self, point: Point) -> Any:
        return self.coordinates.build(point)

    def blank_details(self) -> Usage:
        none = jnp.zeros(self.regimes, self.origin.dtype)
        return Usage(none[0] - jnp.inf, none, none, jnp.outer(none, self.sample.n_values))

    def judge(self, found: Iterate) -> Verdict:
        return degeneracy.judge(self, found)

    def outcome(self, inputs: FitInputs, search: Multistart) -> Outcome:
        found = findings.of(self, search)
        outcome = self._outcome(
            inputs,
            found.model,
            search,
            n_rows=self.sample.n_rows,
            masks=found.masks,
            log_likelihood=search.winner.found.details.log_likelihood - self.log_jacobian(),
            occupancy=found.occupancy,
            findings=found.findings,
        )
        imaginary = (
            self.regimes * self.constants.given.strength / jnp.maximum(self.sample.n_rows, 1)
        )
        return outcome._replace(
            history=outcome.history - self.log_jacobian(1 + imaginary),
            converged=outcome.converged & found.findings.storable,
        )

    def log_jacobian(self, weight: Any = 1) -> Array:
        """What the log-likelihood gains from being taken in standard units."""
        measured = self.coordinates.anchor.emission.estimator().measured(self.sample.window)
        return jnp.sum(weight * measured.sum(1) * jnp.log(self.constants.scaling.y.scale))

    def expect(self, model: Any) -> Expectations:
        """The E-step."""
        return self._without_gaps(model) if self.spec.gaps == "none" else self._through_gaps(model)

    def _without_gaps(self, model: Any) -> Expectations:
        batches, window, (covariates, _), *_ = self.sample
        if self.regimes == 1:
            weights = window.usable[None].astype(window.y.dtype)
            pairs = jnp.zeros((1, 1, 1 if covariates is None else covariates.shape[1]))
            first = jnp.zeros((sum(len(batch.lengths) for batch in batches), 1))
            value = model.emission.estimator().weighted_sum(window, weights)
            return Expectations(value, weights, pairs, first)
        engine: Any = self.spec.engine(model).for_gaps("none")
        if self.spec.stand_ins:
            engine, batches = missing_lags.tabulated(engine, batches, window)

        def one(rows: Any, length: Int[Array, ""]) -> dict[str, Array]:
            return scoring.expectations(
                engine.request(), engine.problem(engine.init(), rows, length)
            )

        return self._gathered(model, [jax.vmap(one)(*batch) for batch in batches])

    def _through_gaps(self, model: Any) -> Expectations:
        one = functools.partial(missing_lags.expectations, self.spec.engine(model))
        return self._gathered(model, [jax.vmap(one)(*batch) for batch in self.sample.batches])

    def _gathered(self, model: Any, found: list[dict[str, Array]]) -> Expectations:
        covariates = self.sample.transitions.covariates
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
        (batches, window, *_), features = self.sample, self.sample.features
        usable, draws, old = window.usable, start.draws, self.by_regime(weights)
        new = jnp.ones_like(old)
        if features is not None:
            points = initialise.points_of(features, usable, draws)
            spare = degeneracy.spare(self, old.sum(1)) if self.spec.prunes else None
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
        new = jnp.where(usable, jnp.where(start.baseline, 1 / self.regimes, new), 0)
        transition = initialise.first_transition(new, start.fresh, draws)
        chain = model.chain.estimator(self.of_chain).start(transition)
        chain = chain.estimator(self.of_chain).with_first(jnp.ones(self.regimes))
        emission = model.emission.estimator(self.of_emission).start(window, new, draws[7])
        paths = len(weights) // self.regimes
        return model.replace(chain=chain, emission=emission), jnp.repeat(new / paths, paths, 0)

    def evaluate(self, point: Point, start: Start | None = None) -> Evaluation:
        coordinates, window, transitions = self.coordinates, *self.sample[1:3]
        model, due = coordinates.build(point), False if start is None else start.due
        (log_likelihood, weights, pairs, first), slope = self._expected_at(point, model)
        weights = jnp.where(window.usable, weights, 0)
        if start is not None and self.restarts:
            model, weights = self._restarted(model, weights, start)
        chain = model.chain.estimator(self.of_chain)
        emission, value = model.emission.estimator(self.of_emission), log_likelihood
        if self.spec.penalised:
            value += self._log_prior_of(model, first)
            first += self._imaginary_firsts(model.chain, first)
        of_chain = chain.statistics(transitions, pairs)
        of_emission = emission.statistics(window, weights)
        occupancy, begun = self.by_regime(weights.sum(1)), self.by_regime(first.sum(0))
        shares = (occupancy + 1e-9) / (occupancy + 1e-9).sum()

        def expected(point: Point) -> Array:
            moved = coordinates.build(point)
            value = moved.chain.estimator().expected(of_chain) + self._first_term(
                moved.chain, first
            )
            return value + moved.emission.estimator().expected(of_emission)

        def precondition(gradient: Point) -> Point:
            free = coordinates.apportioned(gradient, shares)
            step = chain.precondition(of_chain, within(free, CHAIN))
            step = prefixed(chain.precondition_first(step, within(free, CHAIN), begun), CHAIN)
            rest = emission.precondition(of_emission, within(free, EMISSION))
            return coordinates.averaged(step | prefixed(rest, EMISSION), shares)

        def maximise() -> Point:
            moved = chain.maximise(of_chain).estimator(self.of_chain).with_first(begun)
            best = model.replace(
                chain=select(due, model.chain, moved), emission=emission.maximise(of_emission)
            )
            maximised = coordinates.averaged(coordinates.free(best), shares)
            # An M-step knows nothing of ties, so it would lead tied parameters astray.
            tied = coordinates.flat(dict.fromkeys(coordinates.entries.tied, True), np)
            return jnp.where(jnp.isfinite(maximised) & (due | ~tied), maximised, point)

        counts = self.by_regime(pairs.sum(2))
        stay = counts.diagonal() / (counts.sum(1) + 1e-9)
        usage = Usage(log_likelihood, occupancy, stay, self._n_values(weights, occupancy))
        gradient = slope if self.spec.gaps == "some" else jax.grad(expected)(point)
        if self.spec.gaps == "unknown":
            gradient = jnp.where(self.sample.lacks_lags, slope, gradient)
        return Evaluation(value, gradient, precondition, maximise, usage)

    def _expected_at(self, point: Point, model: Any) -> tuple[Expectations, Any]:
        """Also the gradient, where Kim's approximation keeps Fisher's identity from giving it."""
        if self.spec.gaps == "none":
            return self.expect(model), None

        def value(point: Point) -> tuple[Array, Expectations]:
            found = self.expect(model := self.coordinates.build(point))
            prior = self._log_prior_of(model, found.first) if self.spec.penalised else 0
            return found.log_likelihood + prior, found

        def through_gaps() -> tuple[Expectations, Point]:
            return jax.grad(value, has_aux=True)(point)[::-1]

        def complete() -> tuple[Expectations, Point]:
            return self._without_gaps(model), jnp.zeros_like(point)

        if self.spec.gaps == "some":
            return through_gaps()
        return if_any(self.sample.lacks_lags, through_gaps, complete)

    def _imaginary_firsts(self, chain: Any, like: Array) -> Float[Array, "series states"]:
        if getattr(chain, "initial", None) is None:
            return jnp.zeros_like(like)
        possible = self._log_initial(chain) > -jnp.inf
        each = self.of_chain.strength * possible / possible[0].sum() / len(like)
        return jnp.broadcast_to(each, like.shape)

    def _log_prior_of(self, model: Any, first: Array) -> Array:
        value = model.emission.estimator(self.of_emission).log_prior(self.sample.window)
        value += model.chain.estimator(self.of_chain).log_prior(self.sample.transitions)
        if getattr(model.chain, "initial", None) is None:
            return value
        return value + self._first_term(model.chain, self._imaginary_firsts(model.chain, first))

    def _n_values(self, weights: Array, occupancy: Array) -> Float[Array, "regimes channels"]:
        observed = self.sample.window.observed
        if self.spec.whole_rows or len(observed) == 1:
            return jnp.repeat(occupancy[:, None], len(observed), 1)
        return self.by_regime(matmul(weights, observed.T.astype(weights.dtype)))

    def _restarted(self, model: Any, weights: Array, start: Start) -> tuple[Any, Array]:
        """The model and the weights of the M-step: new ones, if a start is due."""
        plan = self.spec.plan
        weights = jnp.where(start.baseline & self.sample.window.usable, 1 / len(weights), weights)
        usual = plan.arrays_of(model), weights

        def started() -> tuple[list[Array], Array]:
            new, shares = self._started(model, weights, start)
            return select(start.due, (plan.arrays_of(new), shares), usual)

        arrays, shares = if_any(start.due, started, lambda: usual)
        return plan.model(arrays), shares

    def _log_initial(self, chain: Any) -> Float[Array, "series states"]:
        if not chain.n_covariates:
            return chain.log_initial(None)[None]
        batches = self.sample.batches
        covariates = jnp.concatenate([rows.covariates[:, 0] for rows, _ in batches])
        return jax.vmap(chain.log_initial)(covariates)

    def _first_term(self, chain: Any, first: Array) -> Array:
        return jnp.sum(first * jnp.where(first > 0, self._log_initial(chain), 0))
