"""The particle filter: Ajirak et al. (2024), equations 27 to 34, with a quota for each class.

Draws and resampling carry no gradient. Each weight carries the score of its particle's whole
path instead, which is the stop-gradient estimator of Ścibior and Wood (2021).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import einsum, if_any, log_sum_exp, matmul, safe_log, select
from jaxhmm.core.engine import FORECAST_PATHS, Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.inference.particle import paths
from jaxhmm.inference.particle.classes import History
from jaxhmm.inference.particle.draws import resample, uniforms
from jaxhmm.inference.particle.proposal import draw_guided
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.system import System, bounded, log_evidence, standard_if
from jaxhmm.inputs.series import Rows

# Their error in a forecast's mean is about 1% of its sd.
MOMENT_PATHS = 2**13


class Particles(Block):
    """The belief after `row` rows. Particle i is in class i // M; the weights sum to 1."""

    state: Float[Array, "latent particles"]
    log_weight: Float[Array, " particles"]
    history: History
    row: Int[Array, ""]
    last: Float[Array, " channels"]  # the last row's values
    key: Array
    streams: Any = None  # each particle's own posteriors, when it learns online


class Trace(NamedTuple):
    """What looking back needs of one row. Whatever a verb leaves unread is never computed."""

    origin: Float[Array, "classes classes"]  # [k, j]: the share of class k that came from j
    centres: Float[Array, "classes latent"]
    ancestors: Int[Array, " particles"]
    state: Float[Array, "latent particles"]


Outputs = tuple[Estimate, Trace]


def unless_padding(advance: Callable, belief: Any, row: Rows, real: Array) -> tuple[Any, Any]:
    """`advance` if the row is real. Padding costs nothing unless the batch has a real row there."""

    def general() -> tuple[Any, Any]:
        after, outputs = advance(belief, row)
        return select(real, after, belief), outputs

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, belief, row)[1])
    return if_any(real, general, lambda: (belief, blank))


class ParticleFilter(Engine):
    """All particles share the posteriors that training left."""

    system: System
    per_class: int = eqx.field(static=True)
    guided: bool = eqx.field(static=True)
    tempering: Float[Array, ""] | None = None

    def classes(self) -> Int[Array, " particles"]:
        size = len(self.system.rotation) * self.per_class
        return jnp.arange(size, dtype=jnp.int32) // self.per_class

    def noise(self) -> Array:
        channels = self.system.channels
        sd = channels.scale * jnp.sqrt(self.system.observation.variance())
        return jnp.where(channels.reach > 0, sd, jnp.inf)

    def init(self, key: Array) -> Particles:
        size, latent = len(self.classes()), self.system.rotation.shape[-1]
        history = self.system.process.start(jax.random.fold_in(key, 2**32 - 1), size)
        state, log_weight = jnp.zeros((latent, size)), -jnp.log(jnp.full(size, float(size)))
        last = jnp.full_like(self.system.channels.centre, jnp.nan)
        return Particles(state, log_weight, history, jnp.int32(0), last, jax.random.key_data(key))

    def predict_state(self, streams: Any, ancestors: Array, previous: Array) -> tuple[Student, Any]:
        """Each class's law of its particles' next states, and a memo for the next two methods."""
        return jax.vmap(type(self.system.dynamics).predict)(self.system.dynamics, previous), None

    def predict_row(self, memo: Any, state: Array) -> tuple[Student, Any]:
        return self.system.observation.predict(state), None

    def learn(self, memo: Any, belief: Particles, first: Array, *observed: Array) -> Any:
        return None

    def _choose(self, uniform: Array, belief: Particles, first: Array) -> tuple[Array, ...]:
        """Each class's ancestors, and the log-weights that they hand on."""
        process = self.system.process
        moves = process.moves(belief.history, self.classes())
        log_share = belief.log_weight + safe_log(jnp.where(first, process.first()[:, None], moves))
        log_total = stop_gradient(log_sum_exp(log_share, axis=1))[:, None]
        share = jnp.where(log_total > -jnp.inf, jnp.exp(stop_gradient(log_share) - log_total), 1)
        draw = partial(resample, size=self.per_class)
        ancestors = jax.vmap(draw)(uniform, share)
        chosen = jnp.take_along_axis(log_share, ancestors, axis=1)
        possible = chosen > -jnp.inf
        score = jnp.where(possible, chosen, 0) - stop_gradient(jnp.where(possible, chosen, 0))
        log_weight = jnp.where(possible, log_total - math.log(self.per_class) + score, -jnp.inf)
        return ancestors, log_weight

    def _propose(
        self, uniform: Array, prior: Student, value: Array, seen: Array
    ) -> tuple[Array, Array]:
        """Draw each class's states in its own coordinates, with log(prior / proposal)."""
        system, fixed = stop_gradient((self.system, prior))
        if self.guided:
            guide = system.guide(stop_gradient(value), seen)
            draw = jax.vmap(draw_guided, (0, 0, None, 0))
            turned, log_proposal = draw(uniform[:, 0], fixed, guide, system.rotation)
        else:
            turned, log_proposal = jax.vmap(Student.sample)(fixed, uniform), None
        log_prior = jax.vmap(Student.log_density)(prior, turned).sum(axis=1)
        return turned, log_prior - (
            stop_gradient(log_prior) if log_proposal is None else log_proposal
        )

    def advance(
        self, belief: Particles, row: Rows, restart: Bool[Array, ""] | bool = False
    ) -> tuple[Particles, Outputs]:
        """Absorb one row. With `restart` it begins a new series, though what was learnt stays."""
        system, classes = self.system, self.classes()
        n_classes = len(system.rotation)
        key = jax.random.fold_in(jax.random.wrap_key_data(belief.key), belief.row)
        draws = (n_classes, 1 if self.guided else 2, len(belief.state), self.per_class)
        to_choose, to_move = uniforms(key, (n_classes,), draws)
        first = (belief.row == 0) | restart
        y = system.channels.unstuck(row.y, belief.last)
        value, seen, log_outside = system.channels.standardise(y)

        ancestors, log_before = self._choose(to_choose, belief, first)
        previous = jnp.moveaxis(bounded(belief.state)[:, ancestors], 0, 1)
        prior, memo = self.predict_state(belief.streams, ancestors.ravel(), previous)
        turned, log_ratio = self._propose(to_move, standard_if(first, prior), value, seen)
        state = einsum("kij,kjm->ikm", system.rotation, turned).reshape(belief.state.shape)
        law, memo = self.predict_row(memo, state)
        log_weight = jnp.where(row.allowed(n_classes)[:, None], log_before + log_ratio, -jnp.inf)
        log_weight += log_evidence(law, value, seen).reshape(log_weight.shape)

        log_weight, log_total = _normalised(log_weight)
        if self.tempering is not None:
            log_weight = _tempered(log_before, log_weight, self.tempering)
        weight = jnp.exp(log_weight)
        history = jax.tree.map(lambda x: x[..., ancestors.ravel()], belief.history)
        history = system.process.advance(key, history, classes[ancestors.ravel()], classes)
        streams = self.learn(memo, belief, first, turned, value, seen)
        after = Particles(
            state, log_weight.ravel(), history, belief.row + 1, row.y, belief.key, streams
        )

        probs = weight.sum(axis=1)
        within = jnp.exp(jax.vmap(_normalised)(log_weight)[0])
        origin = einsum("km,kmj->kj", within, jax.nn.one_hot(classes[ancestors], n_classes))
        centres = jnp.sum(within * state.reshape(-1, *weight.shape), axis=-1).T
        extras = {"latent": matmul(probs, centres), "ess": 1 / jnp.sum(weight**2)}
        # With nothing observed the true term is 0, and the estimate only its Monte Carlo error.
        silent = ~seen.any() & row.allowed(n_classes).all()
        log_total -= jnp.where(silent, stop_gradient(log_total), 0)
        estimate = Estimate(probs / probs.sum(), log_total + log_outside, extras)
        return after, (estimate, Trace(origin, centres, ancestors.ravel(), state))

    def step(self, belief: Particles, row: Rows) -> tuple[Particles, Estimate]:
        after, (estimate, _) = self.advance(belief, row)
        return after, estimate

    def scan(self, belief: Particles, rows: Rows, length: Length) -> tuple[Particles, Outputs]:
        advance = jax.jit(lambda belief, row: self.advance(belief, row))  # traced once

        @jax.checkpoint
        def body(belief: Particles, item: tuple[Rows, Array]) -> tuple[Particles, Outputs]:
            return unless_padding(advance, belief, *item)

        return jax.lax.scan(body, belief, (rows, jnp.arange(len(rows.y)) < length))

    def filter(self, belief: Particles, rows: Rows, length: Length) -> tuple[Particles, Estimate]:
        after, (estimate, _) = self.scan(belief, rows, length)
        return after, estimate

    def smooth(self, belief: Particles, rows: Rows, length: Length) -> tuple[Particles, Estimate]:
        """Pass the classes' probabilities back through the shares that each came from.

        This is exact one row back, and needs no memory of the particles. Tracing their ancestors
        would be exact in the limit, but collapses to one path.
        """
        after, (estimate, trace) = self.scan(belief, rows, length)

        def back(later: Array, item: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            filtered, origin, is_last = item
            probs = jnp.where(is_last, filtered, later)
            earlier = matmul(probs, origin)
            return earlier / jnp.where(earlier.any(), earlier.sum(), 1), probs

        items = (estimate.probs, trace.origin, jnp.arange(len(rows.y)) >= length - 1)
        _, probs = jax.lax.scan(back, estimate.probs[0], items, reverse=True)
        latent = einsum("tk,tki->ti", probs, trace.centres)
        extras = {**(estimate.extras or {}), "latent": latent}
        return after, Estimate(probs, estimate.log_predictive, extras)

    def learnt_system(self, belief: Particles) -> System:
        """The system to forecast from."""
        return self.system

    def simulate(
        self,
        belief: Particles,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Array, Any]:
        pick_key, walk_key = jax.random.split(key)
        picked = resample(jax.random.uniform(pick_key), jnp.exp(belief.log_weight), count)
        start = paths.Walkers(self.classes(), belief.state, belief.history)
        start = jax.tree.map(lambda x: x[..., picked], start)
        system, first = self.learnt_system(belief), belief.row == 0
        probs, _, found = paths.walk(system, walk_key, start, first, len(future.y), summarise)
        return probs, found

    def moments(self, belief: Particles, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        def summarise(y: Array) -> tuple[Array, Array]:
            offset = y - y[0]  # a sum of thousands of large levels would round
            return y[0] + offset.mean(axis=0), offset.var(axis=0)

        probs, (mean, variance) = self.simulate(belief, future, key, summarise, MOMENT_PATHS)
        return probs, mean, variance

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        start_key, walk_key = jax.random.split(key)
        belief = self.init(start_key)
        start = paths.Walkers(self.classes(), belief.state, belief.history)
        start = jax.tree.map(lambda x: x[..., :1], start)
        _, classes, y = paths.walk(self.system, walk_key, start, True, len(future.y), lambda y: y)
        return classes[:, 0], y[:, 0]


def _normalised(log_mass: Array) -> tuple[Array, Float[Array, ""]]:
    log_total = log_sum_exp(log_mass.ravel())
    return log_mass - jnp.where(log_total > -jnp.inf, log_total, 0), log_total


def _tempered(log_before: Array, log_after: Array, power: Array) -> Array:
    """Raise each class's gain to `power`, and leave the weights within a class as they are."""
    before, after = log_sum_exp(log_before, axis=1), log_sum_exp(log_after, axis=1)
    gain = jnp.where(after > -jnp.inf, after - before, 0)
    return _normalised(log_after + (power - 1) * gain[:, None])[0]
