"""What `ajirak.py` compares `fit_gp` with: an oracle, and the training as the paper prints it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.conjugate import RegressionPosterior
from jaxhmm.datasets import ajirak
from jaxhmm.inference.particle import streams
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.classes import ClassProcess
from jaxhmm.inference.particle.features import make_basis
from jaxhmm.inference.particle.filtering import ParticleFilter
from jaxhmm.inference.particle.maps import Map
from jaxhmm.inference.particle.online import OnlineFilter
from jaxhmm.inference.particle.proposal import Line
from jaxhmm.inference.particle.regression import Student
from jaxhmm.inference.particle.system import GAUSSIAN_DOF, SwitchingMaps
from jaxhmm.inputs.series import Rows

ORACLE_PARTICLES = 200  # for each class
PRINTED_PARTICLES = 32


class TrueDynamics(NamedTuple):
    number: jax.Array
    sd: jax.Array
    is_linear = False

    def variance(self):
        return jnp.full(2, self.sd**2)

    def predict(self, points):
        location = ajirak.drift(points)[self.number]
        return Student(location, jnp.full_like(location, self.sd**2), jnp.asarray(GAUSSIAN_DOF))


class TrueObservation(NamedTuple):
    world: ajirak.World
    is_linear = False

    def mean(self, points):
        return self.world.observe(points)

    def variance(self):
        return jnp.full(len(self.world.linear), self.world.noise_sd**2)

    def predict(self, points):
        return Student(self.mean(points), self.variance()[:, None], jnp.asarray(GAUSSIAN_DOF))


def system_of(classes, dynamics, observation, line, centre, scale):
    process = ClassProcess(jnp.ones(classes), ordinal=True)
    channels = Channels(centre, scale, jnp.full_like(scale, 1e6), jnp.zeros_like(scale))
    rotation = jnp.tile(jnp.eye(2), (classes, 1, 1))
    return SwitchingMaps(process, dynamics, rotation, observation, line, channels)


def run(engine, key, y):
    return engine.filter(engine.init(key), Rows(y), len(y))


@jax.jit
def oracle(key, world, y):
    """The same filter's probabilities, given the true functions and noise."""
    states, signals = world.simulate(key, ajirak.short_test(key))
    inputs = jnp.column_stack([jnp.ones(len(states)), states])
    slopes = jnp.linalg.lstsq(inputs, signals)[0]
    line = Line(slopes[0], slopes[1:].T, (signals - inputs @ slopes).std(axis=0))
    dynamics = TrueDynamics(jnp.arange(3), jnp.full(3, world.state_sd))
    zero = jnp.zeros(y.shape[1])
    system = system_of(3, dynamics, TrueObservation(world), line, zero, zero + 1)
    return run(ParticleFilter(system, ORACLE_PARTICLES, True), key, y)[1].probs


def prior_map(key, outputs):
    """The paper's features alone, at length scale 1, with weights of unit prior variance."""
    noise, waves = 0.1, np.arange(103) > 2
    root = jnp.diag(waves / noise**0.5)
    weights = RegressionPosterior(
        jnp.zeros((103, outputs)), root, jnp.full(outputs, noise), jnp.asarray(4.0)
    )
    return Map.of(make_basis(jax.random.normal(key, (50, 2)), 1.0), weights)


def average(weights, shares):
    """The mean of several posteriors' parameters."""
    squared = weights._replace(root=weights.root @ weights.root.mT)
    mean = jax.tree.map(lambda x: jnp.tensordot(shares, x, 1), squared)
    values, axes = jnp.linalg.eigh(mean.root)
    return mean._replace(root=axes * jnp.sqrt(jnp.maximum(values, 0)))


@jax.jit
def printed_training(key, training):
    """Section III-B: one bootstrap filter for each class's series, then average the posteriors."""
    channels = training.shape[-1]
    centre, scale = training.mean(axis=(0, 1)), training.std(axis=(0, 1))
    keys = jax.random.split(key, 5)
    dynamics, observation = prior_map(keys[3], 2), prior_map(keys[4], channels)
    line = Line(jnp.zeros(channels), jnp.zeros((channels, 2)), jnp.ones(channels))  # unused
    bank = jax.tree.map(lambda x: x[None], dynamics)
    engine = OnlineFilter(
        system_of(1, bank, observation, line, centre, scale), PRINTED_PARTICLES, False
    )

    def one_class(item):
        belief, _ = run(engine, *item)

        def of(bank):
            each = jax.vmap(streams.weights_of, (None, 0))(bank, jnp.arange(PRINTED_PARTICLES))
            return average(jax.tree.map(lambda x: x[:, 0], each), jnp.exp(belief.log_weight))

        return tuple(map(of, belief.streams))

    transitions, emissions = jax.lax.map(one_class, (keys[:3], training))
    dynamics = Map.of(jnp.tile(dynamics.basis, (3, 1, 1)), transitions)
    observation = Map.of(observation.basis, average(emissions, jnp.full(3, 1 / 3)))
    return system_of(3, dynamics, observation, line, centre, scale)


@jax.jit
def printed_filter(key, system, y):
    return run(OnlineFilter(system, PRINTED_PARTICLES, False), key, y)[1].probs
