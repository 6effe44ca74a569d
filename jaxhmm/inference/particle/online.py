"""The filter whose particles keep learning, each with its own posteriors, as in the paper."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxhmm.backend.numerics import if_any_on_cpu, select
from jaxhmm.inference.particle import streams
from jaxhmm.inference.particle.features import features
from jaxhmm.inference.particle.filtering import (
    ParticleFilter,
    Particles,
    Population,
    RowDraws,
    RowInputs,
)
from jaxhmm.inference.particle.maps import Map
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.streams import DELAY
from jaxhmm.inference.particle.system import SwitchingMaps


def _join(array: Array) -> Array:
    """(classes, width, M) to (width, particles)."""
    return jnp.moveaxis(array, 0, 1).reshape(array.shape[1], -1)


def _with(population: Population, source: Population | None, *names: str) -> Population:
    """`population` with some fields of its streams taken from `source`, or left out."""
    banks = [
        bank.replace(**{name: source and getattr(source.streams[i], name) for name in names})
        for i, bank in enumerate(population.streams)
    ]
    return population._replace(streams=tuple(banks))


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

        return jax.tree.map(by_class, lookup.predicted), (banks, lookup)

    def predict_row(self, memo: Any, state: Array) -> tuple[Student, Any]:
        inputs = features(self.system.observation.basis, state)
        lookup = streams.look_up(memo[0][1], jnp.zeros_like(self.classes()), inputs)
        return lookup.predicted, (*memo, lookup)

    def learn(self, memo: Any, row: RowInputs, rotated: Array) -> Any:
        (dynamics, observation), moved, emitted = memo
        value, seen, _, extreme = row.observed
        live, entry = self.system.channels.reach > 0, row.number % DELAY
        # A winsorised value is not the true one. The channels share one covariance, so only a
        # complete row can update it.
        exact = True if self.system.channels.extremes is None else ~extreme
        informed, complete = exact & seen.any() & ~row.first, exact & jnp.all(seen | ~live)
        return (
            streams.learn(dynamics, moved, _join(rotated), informed, entry),
            streams.learn(observation, emitted, value[:, None], complete, entry),
        )

    @property
    def block(self) -> int:
        return DELAY

    def phase(self, belief: Particles) -> Array:
        return belief.row % DELAY

    def run_rows(self, start: Population, rows: tuple[RowInputs, RowDraws]) -> PyTree:
        """The tables stay out of the loop's carry, so that no row copies them."""

        def body(light: Population, row: tuple[RowInputs, RowDraws]) -> PyTree:
            after, outputs = self.advance(_with(light, start, "table"), row)
            # Padding writes to an entry of the log that nothing points to yet.
            small = (_with(each, None, "table", "left", "right") for each in (after, light))
            return _with(select(row[0].real, *small), after, "left", "right"), outputs

        return jax.lax.scan(body, self.without_tables(start), rows)

    def without_tables(self, population: Population) -> Population:
        return _with(population, None, "table")

    def end_block(self, start: Population, end: Population, full: Array) -> Population:
        population = _with(end, start, "table")

        def folded() -> tuple:
            return tuple(streams.fold(bank, full) for bank in population.streams)

        banks = if_any_on_cpu(full, folded, lambda: population.streams)
        return population._replace(streams=banks)

    def learnt_system(self, belief: Particles) -> SwitchingMaps:
        """The posteriors of the heaviest particle stand for all of them."""
        best = jnp.argmax(belief.log_weight)
        dynamics, observation = (streams.weights_of(bank, best) for bank in belief.streams or ())
        observation = jax.tree.map(lambda x: x[0], observation)
        return self.system._replace(
            dynamics=Map.of(self.system.dynamics.basis, dynamics),
            observation=Map.of(self.system.observation.basis, observation),
        )
