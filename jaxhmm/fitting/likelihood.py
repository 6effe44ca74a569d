"""The problem of fitting any model: its engine's likelihood, differentiated."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import cast_floats, if_any, map_in_batches, matmul
from jaxhmm.core import compiled
from jaxhmm.core.coordinates import Coordinates, Point, refreshed
from jaxhmm.core.engine import Engine
from jaxhmm.core.estimation import LONGEST_LOG_STEP, MOST_SCORES
from jaxhmm.fitting.problem import (
    COLLAPSED,
    SOUND,
    THIN,
    UNDEFINED,
    Evaluation,
    Iterate,
    ModelProblem,
    Start,
    Verdict,
)
from jaxhmm.fitting.restrictions import with_held
from jaxhmm.fitting.rows import Padded
from jaxhmm.fitting.search.multistart import Budget, Multistart
from jaxhmm.fitting.specification import Constants, FitInputs, Outcome, Specification
from jaxhmm.inputs.series import Rows

LARGEST_TERM = 50.0  # in nats, of a value that a model fits well, in any likely unit
SKETCHES = 8
DAMPING = 0.03  # of the information's diagonal, far from the top
# A step's numbers times the coordinates. Above it, the rows' scores are taken only now and then.
CHEAP_SCORES, MOST_SCORES_ONCE = 2000, 1024
FEWEST_ROWS = 1.5  # of a regime
# A regime has shrunk onto single rows if so few are within so many nats a channel of the likeliest.
SPIKE_ROWS, SPIKE_NATS = 5, 10.0


class Sample(NamedTuple):
    """The series of one fit."""

    batches: tuple[Padded, ...]
    n_rows: Float[Array, ""]  # that have a value
    n_values: Float[Array, " channels"]


class Filtered(NamedTuple):
    """What the filter says of a model."""

    occupancy: Float[Array, " regimes"]
    spiked: Bool[Array, ""]
    n_rows: Float[Array, ""]  # that enter the likelihood


class Metric(NamedTuple):
    """The curvature that the rows' scores suggest (Berndt, Hall, Hall and Hausman 1974)."""

    whitener: Array  # of the information, or of its diagonal
    a_row: Point  # each coordinate's information in one row

    def precondition(self, vector: Point) -> Point:
        if self.whitener.ndim == 1:
            return self.whitener**2 * vector
        return matmul(matmul(self.whitener, vector), self.whitener)


class LikelihoodProblem(ModelProblem):
    """The log-likelihood, plus the log prior if there is one. It asks only for an engine."""

    bounded = False  # as `Coordinates` takes it

    def __init__(self, spec: Specification, constants: Constants, sample: Any) -> None:
        coordinates = self.coordinates_of(spec, constants.anchor, constants.scaling)
        super().__init__(coordinates, constants.origin)
        self.spec, self.constants, self.sample = spec, constants, sample
        self.lower, self.upper = constants.lower, constants.upper
        self.keeps_first = spec.keeps_numbering
        self.regimes, self.restarts = spec.plan.sizes.regimes, spec.restarts

    @classmethod
    def coordinates_of(cls, spec: Specification, arrays: list, scaling: Any = None) -> Coordinates:
        anchor = spec.plan.model(arrays)
        entries = spec.restrictions.entries(anchor)
        return Coordinates(anchor, entries, bounded=cls.bounded, scaling=scaling)

    @classmethod
    def set_up(cls, spec: Specification, inputs: FitInputs) -> tuple[Constants, tuple[Padded, ...]]:
        """What the search starts from, and the rows in its units."""
        coordinates = cls.coordinates_of(spec, inputs.arrays)
        origin = coordinates.flat(coordinates.free())
        lower, upper = (
            coordinates.flat(
                {path: item.constraint.bounds[side] for path, item in coordinates.items.items()}
            ).astype(origin.dtype)
            for side in (0, 1)
        )
        constants = Constants(inputs.arrays, inputs.given, origin.clip(lower, upper), lower, upper)
        return constants, inputs.batches

    @classmethod
    def sample_of(
        cls, spec: Specification, constants: Constants, batches: tuple[Padded, ...]
    ) -> Any:
        observed = jnp.concatenate([_observed(batch) for batch in batches])
        dtype = constants.origin.dtype
        return Sample(batches, observed.any(1).sum(dtype=dtype), observed.sum(0, dtype=dtype))

    @classmethod
    def budget(cls, spec: Specification, rows: int, n_starts: int | None) -> Budget:
        """The starts beside the given one. They wait for it, and each changes the best so far."""
        if n_starts is not None:
            return Budget(least=n_starts - 1, patience=n_starts - 1, most=n_starts - 1)
        patience = 8 * spec.plan.sizes.regimes
        return Budget(least=patience, patience=patience, most=4 * patience)

    @classmethod
    def approximation(cls, spec: Specification) -> Specification | None:
        """A far cheaper problem with about the same maxima, on which to compare the starts."""
        return None

    @classmethod
    def is_smooth(cls, model: Any) -> bool:
        """Whether there are second derivatives, in coordinates whose scale is near 1."""
        return False

    @property
    def slow_gain(self) -> Array:  # type: ignore[override]
        return 1e-2 + 1e-5 * self.sample.n_values.sum()

    def tolerance(self, value: Array) -> Array:
        asked, values = self.constants.given.tolerance, self.sample.n_values.sum()
        size = values
        if self.constants.scaling is None:  # in the data's own units, a row's term may be large
            size += jnp.fmin(abs(value), LARGEST_TERM * values)
        rounding = 2 * jnp.finfo(values.dtype).eps * size
        return jnp.where(asked > 0, asked, 1e-5 + 5e-9 * self.sample.n_rows) + rounding

    def model_at(self, point: Point) -> Any:
        return refreshed(self.coordinates.build(point))

    def in_data_units(self, model: Any) -> Any:
        scaling = self.constants.scaling
        return model if scaling is None else scaling.inverse().model(model)

    def row_terms(self, point: Point) -> Float[Array, " rows"]:
        """Each row's log predictive density, with all series end to end."""
        return self._filtered(point)[0]

    def _engine(self, point: Point) -> Engine:
        return self.spec.engine(self.model_at(point))

    def _filtered(self, point: Point) -> tuple[Array, Filtered]:
        engine, batches = self._engine(point), self.sample.batches
        found = [jax.vmap(functools.partial(_filter, engine))(*batch) for batch in batches]
        terms = jnp.concatenate([terms.ravel() for terms, _ in found])
        probs = jnp.concatenate([probs.reshape(-1, self.regimes) for _, probs in found])
        used = jnp.concatenate([_observed(batch).any(1) for batch in batches]) & (terms != 0)
        n_rows = used.sum(dtype=terms.dtype)
        top = jnp.max(terms, where=used, initial=-jnp.inf)
        near_top = jnp.sum(used & (terms > top - SPIKE_NATS * self.spec.plan.sizes.channels))
        occupancy = jnp.where(used[:, None], probs, 0).sum(0)
        return terms, Filtered(occupancy, near_top < jnp.minimum(SPIKE_ROWS, n_rows / 2), n_rows)

    def blank_details(self) -> Any:
        zeros = functools.partial(jnp.zeros, dtype=self.origin.dtype)
        return zeros(()), Filtered(zeros(self.regimes), jnp.zeros((), bool), zeros(()))

    def blank_metric(self) -> Metric | None:
        if self.spec.plan.sizes.step_numbers * (size := len(self.origin)) <= CHEAP_SCORES:
            return None
        shape = (size,) * (1 + (size <= MOST_SCORES_ONCE))
        return Metric(jnp.zeros(shape, self.origin.dtype), jnp.zeros_like(self.origin))

    def metric_at(self, point: Point) -> Metric:
        return self._metric(*self._scored(point, MOST_SCORES_ONCE)[1:])

    def evaluate(self, point: Point, start: Start | None = None) -> Evaluation:
        if (metric := self.metric or self.blank_metric()) is None:
            likelihood, gradient, information, filtered = self._scored(point, MOST_SCORES)
            metric = self._metric(gradient, information, filtered)
        else:
            terms, pull_back, filtered = jax.vjp(self._filtered, point, has_aux=True)
            likelihood, [gradient] = terms.sum(), pull_back(jnp.ones_like(terms))
        value = likelihood
        if self.spec.penalised:
            prior, slope = jax.value_and_grad(lambda at: self._log_prior(self._engine(at)))(point)
            value, gradient = value + prior, gradient + slope

        def propose() -> Point:
            assert start is not None
            return self._perturbed(point, metric.a_row, filtered.occupancy, start.draws)

        proposal, details = propose if self.restarts else None, (likelihood, filtered)
        return Evaluation(value, gradient, metric.precondition, proposal, details)

    def _scored(self, point: Point, most: int) -> tuple[Array, Point, Array, Filtered]:
        """The log-likelihood, its gradient, the information, and what the filter says.

        The information is the outer product of the rows' scores. With over `most` coordinates it
        is only its diagonal, estimated from sums with random signs.
        """
        if len(point) <= most:

            def along(axis: Point) -> tuple[Array, Array, Filtered]:
                return jax.jvp(self._filtered, (point,), (axis,), has_aux=True)

            each = map_in_batches(along, jnp.eye(len(point), dtype=point.dtype), MOST_SCORES)
            scores, (terms, filtered) = each[1], jax.tree.map(lambda a: a[0], each[::2])
            return terms.sum(), scores.sum(1), matmul(scores, scores.T), filtered
        terms, pull_back, filtered = jax.vjp(self._filtered, point, has_aux=True)
        signs = jax.random.rademacher(jax.random.key(0), (SKETCHES, len(terms)), terms.dtype)
        sums = jax.vmap(pull_back)(jnp.vstack([jnp.ones_like(terms), signs]))[0]
        return terms.sum(), sums[0], jnp.mean(sums[1:] ** 2, 0), filtered

    def _metric(self, gradient: Point, information: Array, filtered: Filtered) -> Metric:
        diagonal = information.diagonal() if information.ndim == 2 else information
        a_row = self._of_one_row(diagonal, filtered)
        # Damped, so that no rank or unit breaks the step. As in Yamashita and Fukushima (2001),
        # the damping vanishes with the gradient, so it cannot hide a gain that is left.
        is_fixed = self.held | (diagonal == 0)
        distance = jnp.sqrt(jnp.mean(jnp.where(is_fixed, 0, gradient**2 / diagonal)))
        damping = DAMPING * jnp.minimum(distance, 1) + 1e-9 + 64 * jnp.finfo(a_row.dtype).eps
        added = damping * diagonal + 1e-2 * a_row + is_fixed
        if information.ndim == 1:
            return Metric(jax.lax.rsqrt(information + added), a_row)
        return Metric(linalg.inverse_root(information + jnp.diag(added)), a_row)

    def _of_one_row(self, information: Point, filtered: Filtered) -> Point:
        """Each coordinate's information in one row. The largest regime speaks for all."""
        found, occupancy = self.coordinates.shaped(information), filtered.occupancy + 1e-9
        for path, item in self.coordinates.items.items():
            if item.by_regime(self.regimes):
                found[path] = found[path][occupancy.argmax()] / occupancy.max()
            else:
                found[path] /= occupancy.sum()
        return self.coordinates.flat(found)

    def _perturbed(self, point: Point, a_row: Point, occupancy: Array, draws: Array) -> Point:
        """Some regimes become copies of the largest, and all move about as far as rows scatter."""
        size, luck, noise = jnp.split(draws, [1, 1 + self.regimes])
        copied, free = (luck < 1 / self.regimes) | (occupancy < SPIKE_ROWS), {}
        for path, own in self.coordinates.shaped(point).items():
            item = self.coordinates.items[path]
            if item.constraint.is_probability:  # one that is all but 0 would stay so
                own = own.clip(-LONGEST_LOG_STEP, LONGEST_LOG_STEP)
            elif item.by_regime(self.regimes):
                own = jnp.where(copied, own[occupancy.argmax()].T[..., None], own.T).T
            free[path] = own
        unit = jnp.where(a_row > 0, jax.lax.rsqrt(a_row), 0)
        unit = jnp.where(self.longest_step < np.inf, 0.5, unit)
        noise = jax.scipy.special.ndtri(noise.clip(1e-3, 1 - 1e-3))
        return jnp.where(self.held, point, self.coordinates.flat(free) + 2 * size * unit * noise)

    def _log_prior(self, engine: Engine) -> Array:
        """Imaginary rows and transitions. Labels make any engine score them in a given regime."""
        given, batches, regimes = self.constants.given, self.sample.batches, self.regimes
        second = min(1, batches[0].rows.y.shape[1] - 1)  # row 0 may have no covariates
        two_rows = _blank(jax.tree.map(lambda a: a[0, [second] * 2], batches[0].rows))
        pairs = np.indices((regimes, regimes), np.int32).reshape(2, -1).T

        def log_pairs(engine: Engine, labels: Any) -> Array:
            def one(pair: Array) -> Array:
                return _filter(engine, two_rows._replace(labels=pair), jnp.int32(2))[0]

            return jax.vmap(one)(labels).reshape(regimes, regimes, 2)

        # What is impossible goes unlabelled: even with no weight, it would spoil the gradient.
        possible = jnp.isfinite(jax.lax.stop_gradient(log_pairs(engine, pairs)).sum(2))
        counts = given.chain_strength / jnp.maximum(possible.sum(1, keepdims=True), 1)
        counts = possible * (counts + given.stickiness * jnp.eye(regimes))
        moves = log_pairs(engine, jnp.where(possible.reshape(-1, 1), pairs, -1))[..., 1]

        def in_regime(regime: Array) -> Array:
            labelled = tuple(_labelled(batch, regime) for batch in batches)
            only_labels = tuple(Padded(_blank(rows), lengths) for rows, lengths in labelled)
            return log_likelihood(engine, labelled) - log_likelihood(engine, only_labels)

        def of_rows() -> Array:
            stays, weight = possible.diagonal(), given.strength.max() / self.sample.n_rows
            each = jax.vmap(in_regime)(jnp.where(stays, jnp.arange(regimes, dtype=jnp.int32), -1))
            return weight * jnp.sum(stays * each)

        rows = if_any(given.strength > 0, of_rows, lambda: jnp.zeros((), moves.dtype))
        return jnp.sum(counts * moves) + rows

    def judge(self, found: Iterate) -> Verdict:
        occupancy, spiked, _ = found.details[1]
        thin = (occupancy < FEWEST_ROWS).any() & ~self.constants.given.allows_thin
        grade = jnp.where(spiked, COLLAPSED, jnp.where(thin, THIN, SOUND)) * (self.regimes > 1)
        grade = jnp.where(jnp.isfinite(found.value), grade, UNDEFINED)
        return Verdict(grade.astype(jnp.int32), found.value, jnp.zeros(0, bool))

    def outcome(self, inputs: FitInputs, search: Multistart) -> Outcome:
        best = search.winner
        likelihood, (occupancy, _, n_rows) = best.found.details
        return self._outcome(
            inputs,
            self.model_at(best.found.point),
            search,
            log_likelihood=likelihood,
            occupancy=occupancy,
            n_rows=jnp.where(best.grade < UNDEFINED, n_rows, self.sample.n_rows),
            masks=self.coordinates.independent(tied=False),
        )

    def _outcome(
        self,
        inputs: FitInputs,
        model: Any,
        search: Multistart,
        *,
        n_rows: Array,
        masks: dict[str, Any],
        **fields: Any,
    ) -> Outcome:
        """For a `model` in the data's units, whose degrees of freedom `masks` mark."""
        spec, best, ties = self.spec, search.winner, self.coordinates.ties
        model = with_held(model, spec.plan.model(inputs.arrays), self.coordinates.entries.held)
        noise, n_values = spec.engine(model).noise(), self.sample.n_values
        n_params = sum((mask.sum() for mask in masks.values()), -(ties.count if ties else 0))
        enough = (n_rows >= 2 * self.regimes) & (n_values > 0).all()
        return Outcome(
            arrays=spec.plan.arrays_of(model),
            history=best.history,
            converged=best.converged & enough & (best.grade <= (SOUND if spec.restarts else THIN)),
            grade=best.grade,
            n_params=jnp.asarray(n_params, jnp.int32),
            n_rows=n_rows.astype(jnp.int32),
            n_values=n_values,
            noise=jnp.full_like(n_values, jnp.inf) if noise is None else noise,
            **fields,
        )


def in_precision(inputs: FitInputs) -> FitInputs:
    """With every float in JAX's precision."""
    batches = tuple(Padded(compiled.as_floats(rows), lengths) for rows, lengths in inputs.batches)
    return cast_floats(inputs._replace(batches=batches))


def log_likelihood(engine: Engine, batches: tuple[Padded, ...]) -> Float[Array, ""]:
    """Of all series, as the model's verb gives it."""

    def one(rows: Rows, length: Array) -> Array:
        terms = engine.log_likelihood(engine.init(jax.random.key(0)), rows, length)
        return jnp.sum(terms, where=jnp.arange(len(terms)) < length) if terms.ndim else terms

    return sum((jax.vmap(one)(*batch).sum() for batch in batches), jnp.zeros(()))


def _filter(engine: Engine, rows: Rows, length: Array) -> tuple[Array, Array]:
    probs, terms, _ = engine.filter(engine.init(jax.random.key(0)), rows, length)[1]
    return jnp.where(jnp.arange(len(terms)) < length, terms, 0), probs


def _observed(batch: Padded) -> Bool[Array, "rows channels"]:
    return ~jnp.isnan(batch.rows.y).reshape(-1, batch.rows.y.shape[-1])


def _blank(rows: Rows) -> Rows:
    return rows._replace(y=jnp.full_like(rows.y, jnp.nan))


def _labelled(batch: Padded, regime: Array) -> Padded:
    real = jnp.arange(batch.rows.y.shape[1]) < batch.lengths[:, None]
    return Padded(batch.rows._replace(labels=jnp.where(real, regime, -1)), batch.lengths)
