"""The filter whose particles keep learning, each with its own posteriors, as in the paper."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxhmm.backend.numerics import if_any, select
from jaxhmm.core.engine import Estimate, Length
from jaxhmm.inference.particle import streams
from jaxhmm.inference.particle.features import features
from jaxhmm.inference.particle.filtering import Outputs, ParticleFilter, Particles
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.streams import DELAY
from jaxhmm.inference.particle.system import System
from jaxhmm.inputs.series import Rows


def _join(array: Array) -> Array:
    """(classes, width, M) to (width, particles)."""
    return jnp.moveaxis(array, 0, 1).reshape(array.shape[1], -1)


def _with(belief: Particles, source: Particles | None, *names: str) -> Particles:
    """`belief` with some fields of its streams taken from `source`, or left out."""
    banks = [
        bank.replace(**{name: source and getattr(source.streams[i], name) for name in names})
        for i, bank in enumerate(belief.streams)
    ]
    return belief.replace(streams=tuple(banks))


def _fold_if(full: Array, belief: Particles) -> Particles:
    def fold(banks: tuple) -> tuple:
        return tuple(map(streams.fold, banks))

    return belief.replace(streams=jax.lax.cond(full, fold, lambda banks: banks, belief.streams))


class OnlineFilter(ParticleFilter):
    """`streams` holds two banks: the classes' dynamics, and the observation map."""

    def init(self, key: Array) -> Particles:
        observation = jax.tree.map(lambda x: x[None], self.system.observation.weights)
        size = len(self.classes())
        banks = streams.start(self.system.dynamics.weights, size), streams.start(observation, size)
        return super().init(key).replace(streams=banks)

    def predict_state(self, banks: Any, ancestors: Array, previous: Array) -> tuple[Student, Any]:
        banks = [streams.inherit(bank, ancestors) for bank in banks]
        inputs = _join(jax.vmap(features)(self.system.dynamics.basis, previous))
        lookup = streams.look_up(banks[0], self.classes(), inputs)

        def by_class(x: Array) -> Array:
            return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, self.per_class), -2, 0)

        return jax.tree.map(by_class, lookup.law), (banks, lookup)

    def predict_row(self, memo: Any, state: Array) -> tuple[Student, Any]:
        inputs = features(self.system.observation.basis, state)
        lookup = streams.look_up(memo[0][1], jnp.zeros_like(self.classes()), inputs)
        return lookup.law, (*memo, lookup)

    def learn(self, memo: Any, belief: Particles, first: Array, *observed: Array) -> Any:
        (dynamics, observation), moved, emitted = memo
        turned, value, seen = observed
        live, entry = self.system.channels.reach > 0, belief.row % DELAY
        # The channels share one covariance, so only a complete row can update it.
        complete = jnp.all(seen | ~live)
        return (
            streams.learn(dynamics, moved, _join(turned), seen.any() & ~first, entry),
            streams.learn(observation, emitted, value[:, None], complete, entry),
        )

    def step(self, belief: Particles, row: Rows) -> tuple[Particles, Estimate]:
        after, estimate = super().step(belief, row)
        return _fold_if(after.row % DELAY == 0, after), estimate

    def scan(
        self, belief: Particles, rows: Rows, length: Length, restarts: Array | None = None
    ) -> tuple[Particles, Outputs]:
        """Run blocks that end where `step` would fold, so that no row copies the tables."""
        phase, total = belief.row % DELAY, len(rows.y)
        index = jnp.arange((total + 2 * DELAY - 2) // DELAY * DELAY).reshape(-1, DELAY) - phase
        real = (index >= 0) & (index < length)
        restarts = jnp.zeros(total, bool) if restarts is None else restarts
        items = jax.tree.map(lambda x: x[jnp.clip(index, 0, total - 1)], (rows, restarts))

        @jax.jit  # traced once, for its shapes and its use
        def run_block(before: Particles, block: tuple) -> tuple[Particles, Outputs]:
            def run_row(light: Particles, item: tuple) -> tuple[Particles, Outputs]:
                after, outputs = self.advance(_with(light, before, "table"), *item[0])
                # Padding writes to an entry of the log that nothing points to yet.
                small = (_with(each, None, "table", "left", "right") for each in (after, light))
                return _with(select(item[1], *small), after, "left", "right"), outputs

            return jax.lax.scan(run_row, _with(before, None, "table"), block)

        @jax.checkpoint
        def body(before: Particles, block: tuple) -> tuple[Particles, Outputs]:
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_block, before, block)[1])
            idle = _with(before, None, "table"), blank
            light, outputs = if_any(block[1], lambda: run_block(before, block), lambda: idle)
            return _fold_if(block[1][-1], _with(light, before, "table")), outputs

        belief, outputs = jax.lax.scan(body, belief, (items, real))

        def unblock(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x.reshape(-1, *x.shape[2:]), phase, total)

        return belief, jax.tree.map(unblock, outputs)

    def learnt_system(self, belief: Particles) -> System:
        """The posteriors of the heaviest particle stand for all of them."""
        best = jnp.argmax(belief.log_weight)
        dynamics, observation = (streams.weights_of(bank, best) for bank in belief.streams)
        observation = jax.tree.map(lambda x: x[0], observation)
        return self.system._replace(
            dynamics=self.system.dynamics._replace(weights=dynamics),
            observation=self.system.observation._replace(weights=observation),
        )
