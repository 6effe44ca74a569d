"""The particle filter: Ajirak et al. (2024), equations 27 to 34, with a quota for each class.

Draws and resampling carry no gradient. Each weight carries the score of its particle's whole
path instead, which is the stop-gradient estimator of Ścibior and Wood (2021).

Rows come in blocks. All that depends on no particle is worked out for a whole block before its
rows run, and the results are summarised after them, so that a row itself is a few operations.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import einsum, float_dtype, if_any_on_cpu, log_sum_exp, safe_log, total
from jaxhmm.backend.platform import by_platform, is_accelerator
from jaxhmm.core.distributions import Draws
from jaxhmm.core.engine import FORECAST_PATHS, Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.inference.particle import novelty, paths, smoothing
from jaxhmm.inference.particle.channels import Standardised
from jaxhmm.inference.particle.classes import History, as_stored, inherited
from jaxhmm.inference.particle.draws import (
    inherit,
    normal,
    resample,
    resample_and_sum,
    unfused,
    uniforms,
)
from jaxhmm.inference.particle.novelty import Novelty
from jaxhmm.inference.particle.proposal import Proposal, log_background, transform
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.smoothing import Generation, unless_padding
from jaxhmm.inference.particle.streams import Streams
from jaxhmm.inference.particle.system import SwitchingMaps, bounded, log_evidence, standard_if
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
    streams: tuple[Streams, ...] | None = None  # each particle's own posteriors, if it learns
    novelty: Float[Array, ""] | None = None


class Population(NamedTuple):
    """The part of the belief that passes from row to row."""

    state: Float[Array, "latent particles"]
    log_weight: Float[Array, " particles"]
    history: History
    streams: Any


class NumberedRows(NamedTuple):
    """Rows with their place in the stream."""

    rows: Rows
    before: Float[Array, "... channels"]
    number: Int[Array, "..."]
    first: Bool[Array, "..."]  # whether a series starts here
    real: Bool[Array, "..."]


class RowInputs(NamedTuple):
    """All that a row needs and that depends on no particle."""

    observed: Standardised
    allowed: Bool[Array, " classes"]
    proposal: Proposal | None  # with a leading axis of classes
    log_background: Float[Array, ""] | None
    first: Bool[Array, ""]
    number: Int[Array, ""]
    real: Bool[Array, ""]


class RowDraws(NamedTuple):
    key: Array
    to_resample: Float[Array, " classes"]
    to_propose: Float[Array, "classes ... latent per_class"]  # normal if guided, else uniform


Outputs = tuple[Estimate, Generation]


class ParticleFilter(Engine):
    """All particles share the posteriors that training left."""

    system: SwitchingMaps
    per_class: int = eqx.field(static=True)
    guided: bool = eqx.field(static=True)
    tempering: Float[Array, ""] | None = None
    novelty: Novelty | None = None

    def classes(self) -> Int[Array, " particles"]:
        shape = len(self.system.rotation), self.per_class
        return jax.lax.broadcasted_iota(jnp.int32, shape, 0).ravel()

    def noise(self) -> Array:
        channels = self.system.channels
        sd = channels.scale * jnp.sqrt(self.system.observation.variance())
        return jnp.where(channels.reach > 0, sd, jnp.inf)

    def init(self, key: Array) -> Particles:
        size, latent = len(self.classes()), self.system.rotation.shape[-1]
        return Particles(
            state=jnp.zeros((latent, size)),
            # Not weakly typed, or the second `step` would compile again.
            log_weight=jnp.full(size, -math.log(size), float_dtype()),
            history=as_stored(self.system.process.start(jax.random.fold_in(key, 2**32 - 1), size)),
            row=jnp.int32(0),
            last=jnp.full_like(self.system.channels.centre, jnp.nan),
            key=jax.random.key_data(key),
            novelty=None if self.novelty is None else self.novelty.stationary(),
        )

    # What a filter whose particles learn does differently.

    def predict_state(self, streams: Any, ancestors: Array, previous: Array) -> tuple[Student, Any]:
        """Each class's prediction of its particles' states, and a memo for the next two methods."""
        return jax.vmap(type(self.system.dynamics).predict)(self.system.dynamics, previous), None

    def predict_row(self, memo: Any, state: Array) -> tuple[Student, Any]:
        return self.system.observation.predict(state), None

    def learn(self, memo: Any, row: RowInputs, rotated: Array) -> Any:
        return None

    @property
    def block(self) -> int:
        """The rows in a block. Each costs an accelerator launches, but `step` pads to one."""
        return 64 if is_accelerator() else 16

    def phase(self, belief: Particles) -> Array | None:
        """The next row's place in its block, if blocks must end at fixed rows."""
        return None

    def run_rows(self, start: Population, rows: tuple[RowInputs, RowDraws]) -> PyTree:
        """Advance through one block."""
        advance = jax.jit(lambda *given: self.advance(*given))  # traced once

        @jax.checkpoint
        def body(before: Population, row: tuple[RowInputs, RowDraws]) -> PyTree:
            return unless_padding(advance, before, row, row[0].real)

        return jax.lax.scan(body, start, rows)

    def without_tables(self, population: Population) -> Population:
        """The part that a row changes, which is what `run_rows` returns."""
        return population

    def end_block(self, start: Population, end: Population, full: Array) -> Population:
        return end

    # Before the rows.

    def _inputs(self, row: NumberedRows) -> RowInputs:
        system = stop_gradient(self.system)
        observed = self.system.channels.standardise(row.rows.y, row.before)
        value, seen, proposal = stop_gradient(observed.value)[None], observed.seen[None], None
        if self.novelty is not None:
            before = system.channels.as_lags(row.before, jnp.nan)
            value = jnp.vstack([value, jnp.nan_to_num(before)])
            seen = jnp.vstack([seen, ~jnp.isnan(before)])
        guides = jax.vmap(system.guide)(value, seen)
        guide = jax.tree.map(lambda x: x[0], guides)
        if self.guided:
            # A linear map's weights are too well known to widen its predictions by much.
            propose = partial(Proposal.of, guide, adapts=not system.dynamics.is_linear)
            variance = jax.vmap(type(system.dynamics).variance)(system.dynamics)
            proposal = jax.vmap(propose)(system.rotation, jnp.where(row.first, 1, variance))
        allowed = row.rows.allowed(len(system.rotation))
        background = None if self.novelty is None else log_background(guides)
        return RowInputs(observed, allowed, proposal, background, row.first, row.number, row.real)

    def _draws(self, key: Array, number: Array) -> RowDraws:
        n_classes, latent, _ = self.system.rotation.shape
        key = jax.random.fold_in(jax.random.wrap_key_data(key), number)
        shape = (n_classes, *(() if self.guided else (2,)), latent, self.per_class)
        to_resample, uniform = uniforms(key, (n_classes,), shape)
        return RowDraws(key, to_resample, normal(uniform) if self.guided else uniform)

    # One row.

    def _resample(self, uniform: Array, before: Population, first: Array) -> tuple[Array, Array]:
        """Each class's ancestors, and the log-weights that they hand on."""
        process = self.system.process
        probs = process.transition_probs(before.history, self.classes())
        log_share = before.log_weight + safe_log(jnp.where(first, process.first()[:, None], probs))
        peak = stop_gradient(log_share).max(axis=1, keepdims=True)
        share = unfused(_shares, stop_gradient(log_share), peak)
        ancestors, sums = jax.vmap(partial(resample_and_sum, size=self.per_class))(uniform, share)
        log_total = peak + jnp.log(sums)[:, None]
        chosen = jax.vmap(inherit)(log_share, ancestors)
        log_weight = log_total - math.log(self.per_class) + _score(chosen)
        return ancestors, jnp.where(chosen > -jnp.inf, log_weight, -jnp.inf)

    def _propose(self, draws: Array, prior: Student, row: RowInputs) -> tuple[Array, Array]:
        """Draw each class's states in its own coordinates, with log(prior / proposal)."""
        if row.proposal is None:
            rotated, log_proposal = jax.vmap(Student.sample)(stop_gradient(prior), draws), None
        else:
            draw = jax.vmap(Proposal.draw)
            rotated, log_proposal = draw(row.proposal, draws, stop_gradient(prior))
        log_prior = total(jax.vmap(Student.log_density)(prior, rotated), axis=1)
        return rotated, _score(log_prior) if log_proposal is None else log_prior - log_proposal

    def advance(
        self, before: Population, given: tuple[RowInputs, RowDraws]
    ) -> tuple[Population, tuple[Array, Generation]]:
        """Absorb one row. Returns its log predictive density in standardised units."""
        system, classes, (row, draws) = self.system, self.classes(), given
        ancestors, log_before = self._resample(draws.to_resample, before, row.first)
        previous = inherit(bounded(before.state), ancestors.ravel())
        previous = jnp.moveaxis(previous.reshape(-1, *ancestors.shape), 0, 1)
        prior, memo = self.predict_state(before.streams, ancestors.ravel(), previous)
        prior = standard_if(row.first, prior)
        rotated, log_ratio = self._propose(draws.to_propose, prior, row)
        state = _unrotated(system.rotation, rotated).reshape(before.state.shape)
        predicted, memo = self.predict_row(memo, state)
        log_weight = jnp.where(row.allowed[:, None], log_before + log_ratio, -jnp.inf)
        log_weight += log_evidence(predicted, *row.observed[:2]).reshape(log_weight.shape)
        log_weight, log_total = _normalised(log_weight)
        if self.tempering is not None:
            log_weight = _tempered(log_before, log_weight, self.tempering)
        history, old = (
            inherited(before.history, ancestors.ravel()),
            inherit(classes, ancestors.ravel()),
        )
        history = system.process.advance(draws.key, history, old, classes)
        after = Population(state, log_weight.ravel(), history, self.learn(memo, row, rotated))
        return after, (log_total, Generation(log_weight, ancestors, rotated, prior))

    # After the rows.

    def _estimate(self, row: RowInputs, log_total: Array, generation: Generation) -> Estimate:
        weight, (_, seen, log_outside, extreme) = jnp.exp(generation.log_weight), row.observed
        probs, latent = generation.summary(weight, self.system.rotation)
        # With nothing observed the true term is 0, and the estimate only its Monte Carlo error.
        log_total -= jnp.where(~seen.any() & row.allowed.all(), stop_gradient(log_total), 0)
        extras = {"latent": latent, "ess": 1 / jnp.sum(weight**2)}
        if row.log_background is not None:
            log_known = jnp.where(seen.any(), log_total, 0)
            extras["novelty"] = novelty.log_ratio(row.log_background, log_known, extreme)
        return Estimate(probs, log_total + log_outside, extras)

    # Whole series.

    def _blocks(
        self, belief: Particles, rows: Rows, length: Length, restarts: Array | None, count: int
    ) -> NumberedRows:
        """The rows in `count` blocks."""
        phase = self.phase(belief)
        index = jnp.arange(count * self.block, dtype=jnp.int32) - (0 if phase is None else phase)
        index = index.reshape(count, self.block)
        # Padding takes the number of the next real row, whose entry in a log is still free.
        number = belief.row + index.clip(0, length)

        def take(array: Array, index: Array = index) -> Array:
            return array.at[index.clip(0)].get(mode="clip")

        before = jnp.where(index[..., None] > 0, take(rows.y, index - 1), belief.last)
        first = (number == 0) | (False if restarts is None else take(restarts))
        real = (index >= 0) & (index < length)
        return NumberedRows(jax.tree.map(take, rows), before, number, first, real)

    def _count_blocks(self, belief: Particles, rows: Rows) -> int:
        return -(-(len(rows.y) + (self.block - 1) * (self.phase(belief) is not None)) // self.block)

    def _block_runner(self, key: Array) -> Callable[[Population, NumberedRows], PyTree]:
        @jax.jit  # traced once, however often it is used
        def run(start: Population, block: NumberedRows) -> tuple[Population, Outputs]:
            inputs = jax.vmap(self._inputs)(block)
            draws = jax.vmap(partial(self._draws, key))(block.number)
            end, (log_total, generations) = self.run_rows(start, (inputs, draws))
            return end, (jax.vmap(self._estimate)(inputs, log_total, generations), generations)

        def unless_blank(start: Population, block: NumberedRows) -> tuple[Population, Outputs]:
            def skipped() -> PyTree:
                blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, start, block)[1])
                return self.without_tables(start), blank

            end, outputs = if_any_on_cpu(block.real, lambda: run(start, block), skipped)
            return self.end_block(start, end, block.real[-1]), outputs

        return unless_blank

    def _unblocked(self, belief: Particles, rows: Rows, outputs: PyTree) -> PyTree:
        phase = self.phase(belief)

        def unblock(x: Array) -> Array:
            x = x.reshape(-1, *x.shape[2:])
            return jax.lax.dynamic_slice_in_dim(x, 0 if phase is None else phase, len(rows.y))

        return jax.tree.map(unblock, outputs)

    def _finish(
        self,
        belief: Particles,
        end: Population,
        rows: Rows,
        length: Length,
        estimate: Estimate,
        smooth: bool = False,
    ) -> tuple[Particles, Estimate]:
        last = jnp.where(length > 0, rows.y[length - 1], belief.last)
        end = end._replace(history=as_stored(end.history))
        after = belief.replace(**end._asdict(), row=belief.row + length, last=last)
        if self.novelty is None or belief.novelty is None:
            return after, estimate
        extras = dict(estimate.extras or {})
        now, extras["novelty"] = self.novelty.run(belief.novelty, extras["novelty"], length, smooth)
        return after.replace(novelty=now), estimate._replace(extras=extras)

    def step(self, belief: Particles, row: Rows) -> tuple[Particles, Estimate]:
        # As the first row of a block, so that it is rounded as in `filter`: resampling would turn
        # the least difference into one of Monte Carlo size.
        rows = jax.tree.map(lambda x: x[None], row)
        block = NumberedRows(row, belief.last, belief.row, belief.row == 0, jnp.array(True))
        block = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.block, *x.shape)), block)
        inputs = jax.vmap(self._inputs)(jax.lax.optimization_barrier(block))
        inputs = jax.tree.map(lambda x: x[0], jax.lax.optimization_barrier(inputs))
        end, outputs = self.advance(
            _population(belief), (inputs, self._draws(belief.key, belief.row))
        )
        end = self.end_block(end, end, (belief.row + 1) % self.block == 0)
        estimate = jax.tree.map(lambda x: x[None], self._estimate(inputs, *outputs))
        after, estimate = self._finish(belief, end, rows, jnp.int32(1), estimate)
        return after, jax.tree.map(lambda x: x[0], estimate)

    def scan(
        self, belief: Particles, rows: Rows, length: Length, restarts: Array | None = None
    ) -> tuple[Population, Outputs]:
        """Run all rows. A new series starts at each of `restarts`, though what was learnt stays."""
        blocks = self._blocks(belief, rows, length, restarts, self._count_blocks(belief, rows))
        run = jax.checkpoint(self._block_runner(belief.key))
        end, outputs = jax.lax.scan(run, _population(belief), blocks)
        return end, self._unblocked(belief, rows, outputs)

    def filter(self, belief: Particles, rows: Rows, length: Length) -> tuple[Particles, Estimate]:
        end, (estimate, _) = self.scan(belief, rows, length)
        return self._finish(belief, end, rows, length, estimate)

    def smooth(self, belief: Particles, rows: Rows, length: Length) -> tuple[Particles, Estimate]:
        start, run = _population(belief), self._block_runner(belief.key)
        segments, size = smoothing.segment_sizes(
            start, self._count_blocks(belief, rows), self.block
        )
        blocks = self._blocks(belief, rows, length, None, segments * size)
        end, estimate, (probs, latent) = smoothing.smooth(
            run, start, blocks, blocks.real, segments, self.system.rotation
        )
        estimate = estimate._replace(probs=probs, extras=estimate.extras | {"latent": latent})
        estimate = self._unblocked(belief, rows, estimate)
        return self._finish(belief, end, rows, length, estimate, smooth=True)

    # Rows ahead.

    def learnt_system(self, belief: Particles) -> SwitchingMaps:
        """The system to forecast from."""
        return self.system

    def _paths(
        self, belief: Particles, key: Array, length: int, summarise: Callable, count: int
    ) -> tuple[Array, Array, Any]:
        pick_key, path_key = jax.random.split(key)
        picked = resample(jax.random.uniform(pick_key), jnp.exp(belief.log_weight), count)
        history = inherited(_population(belief).history, picked)
        start = paths.PathEnds(self.classes()[picked], belief.state[:, picked], history)
        system, first = self.learnt_system(belief), belief.row == 0
        return paths.draw_paths(system, path_key, start, first, length, summarise)

    def simulate(
        self,
        belief: Particles,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Array, Any]:
        probs, _, found = self._paths(belief, key, len(future.y), summarise, count)
        return probs, found

    def moments(self, belief: Particles, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        found = self.simulate(belief, future, key, lambda y: Draws(y).moments(), MOMENT_PATHS)
        probs, (mean, variance) = found
        return probs, mean, variance

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        frozen = ParticleFilter(self.system, 1, self.guided)
        return frozen.sample_from(frozen.init(jax.random.split(key)[0]), key, future)

    def sample_from(self, belief: Particles, key: Array, future: Rows) -> tuple[Array, Array]:
        _, classes, y = self._paths(belief, key, len(future.y), lambda y: y, 1)
        return classes[:, 0], y[:, 0]


def _population(belief: Particles) -> Population:
    return Population(
        belief.state, belief.log_weight, as_stored(belief.history, undo=True), belief.streams
    )


def _shares(log_share: Array, peak: Array) -> Array:
    return jnp.where(peak > -jnp.inf, jnp.exp(log_share - peak), 1)


def _unrotated(rotation: Array, rotated: Array) -> Float[Array, "latent classes per_class"]:
    # A CPU would fuse a product that is written out into each feature, and repeat it there.
    return by_platform(
        rotation,
        rotated,
        cpu=partial(einsum, "kij,kjm->ikm"),
        accelerator=lambda *given: transform(*given).swapaxes(0, 1),
    )


@jax.custom_jvp
def _score(log_density: Array) -> Array:
    """Zero, with the gradient of `log_density`, which is so computed only for a gradient."""
    # A sum of no terms costs nothing, and gives the result its tangent's batch axes under `vmap`.
    return jnp.zeros_like(log_density) + log_density[:0].sum()


_score.defjvp(lambda primals, tangents: (_score(*primals), tangents[0]))


def _normalised(log_mass: Array) -> tuple[Array, Float[Array, ""]]:
    log_total = log_sum_exp(log_mass.ravel())
    return log_mass - jnp.where(log_total > -jnp.inf, log_total, 0), log_total


def _tempered(log_before: Array, log_after: Array, power: Array) -> Array:
    """Raise each class's gain to `power`, and leave the weights within a class as they are."""
    before, after = log_sum_exp(log_before, axis=1), log_sum_exp(log_after, axis=1)
    gain = jnp.where(after > -jnp.inf, after - before, 0)
    return _normalised(log_after + (power - 1) * gain[:, None])[0]
