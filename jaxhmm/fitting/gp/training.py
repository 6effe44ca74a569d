"""Stochastic EM: fit the maps to the states, redraw the states, and repeat."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxhmm.backend import eigen, traces, xla
from jaxhmm.backend.conjugate import SufficientStatistics
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.fitting.gp import redraw
from jaxhmm.fitting.gp.rows import CHUNK, JoinedRows
from jaxhmm.fitting.gp.start import CHANNEL_FLOOR, RIDGE, STATE_FLOOR, fit_line, whiten
from jaxhmm.inference.particle import regression
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.classes import ClassProcess
from jaxhmm.inference.particle.draws import normal, uniforms
from jaxhmm.inference.particle.features import make_basis
from jaxhmm.inference.particle.maps import (
    Examples,
    GaussianProcesses,
    RowsByMap,
    Solution,
    fingerprint,
    ridge_of,
)
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inference.particle.proposal import Line

LENGTH_SCALES = 2.0 ** np.arange(-3, 3)
WAVE_VARIANCES = 10.0 ** np.arange(-2, 5)
VAGUE = 1e3
SWITCHED_OFF = 1e-12
ROUNDS = 5
FEWEST_PARTICLES = 192
FEWEST_PER_CLASS = 32


def _fit_bank(examples: Examples, frequencies: Array, memory: ArrayLike) -> GaussianProcesses:
    """Give each map the length scale and prior variance with the highest evidence."""
    count, waves, latent = frequencies.shape
    scales = jnp.asarray(LENGTH_SCALES if waves else [1.0])
    priors = jnp.array([[VAGUE, VAGUE, gain] for gain in (WAVE_VARIANCES if waves else [1.0])])
    priors = jnp.where(memory | (jnp.arange(3) == 0), priors, SWITCHED_OFF)
    ridges = ridge_of(priors, waves, latent)

    def try_scale(scale: Array) -> tuple[SufficientStatistics, Array]:
        sums = examples.moments(jax.vmap(make_basis, (0, None))(frequencies, scale))
        evidence = jax.vmap(jax.vmap(regression.log_evidence, (None, 0)), (0, None))(sums, ridges)
        return sums, jnp.where(jnp.isnan(evidence), -jnp.inf, evidence)

    sums, evidence = jax.lax.map(try_scale, scales)
    best = jnp.argmax(jnp.moveaxis(evidence, 1, 0).reshape(count, -1), axis=1)
    scale, gain = jnp.divmod(best, len(priors))
    sums = jax.tree.map(lambda x: x[scale, jnp.arange(count)], sums)
    weights = jax.vmap(regression.posterior)(sums, ridges[gain])
    prior = scales[scale], priors[gain]
    solution = Solution(weights.mean, weights.root, fingerprint(*prior, frequencies))
    return GaussianProcesses(*prior, jnp.sqrt(weights.variance), frequencies, examples, solution)


def _rotated(bank: GaussianProcesses, floor: Array) -> tuple[GaussianProcesses, Array]:
    """Rotate each map's outputs to the axes of its residuals, which gives it a full covariance."""
    examples, maps = bank.examples, bank.maps(solved=True)
    owners = jnp.argmax(examples.owner, axis=1)
    residuals = (examples.targets - examples.predictions(maps)) * examples.weight[:, None]
    scatter = einsum("bm,bir,bjr->mij", examples.owner, residuals, residuals)
    # The prior's share of b, which the residuals lack, is spread evenly over the axes.
    squares, rotation = eigen.eigh(scatter)
    dof = maps.weights.dof[:, None]
    extra = jnp.mean(bank.noise**2 - squares / dof, axis=1, keepdims=True)
    variance = jnp.maximum(squares / dof + jnp.maximum(extra, 0), floor)
    bank = bank.replace(
        noise=jnp.sqrt(variance),
        examples=examples.replace(targets=matmul(rotation[owners].mT, examples.targets)),
        solution=bank.solution.replace(mean=matmul(bank.solution.mean, rotation)),
    )
    return bank, rotation


def _filled(key: PRNGKeyArray, table: JoinedRows, state: Array, expected: Array) -> Array:
    """The values, with those that are missing drawn around what the last fit `expected`.

    The line through the seen residuals keeps a channel that is mostly missing from just
    repeating its own earlier guesses.
    """
    correction, variance = fit_line(state, table.value - expected, table.seen)
    noise = jnp.sqrt(variance)[:, None] * normal(*uniforms(key, expected.shape))
    return jnp.where(table.seen, table.value, expected + correction + noise)


def _line(state: Array, value: Array, weight: Array) -> Line:
    """Least squares, which for whitened states needs only the covariances."""
    share = weight / weight.sum()
    intercept, slope = matmul(value, share), matmul(value * share, state.T)
    variance = matmul(value**2, share) - intercept**2 - jnp.sum(slope**2, axis=1)
    return Line(intercept, slope, jnp.sqrt(jnp.maximum(variance, CHANNEL_FLOOR)))


@traces.kept(1, lambda *_: xla.QUICK)  # it compiles in half the time, and runs as fast
def train(
    waves: int,
    key: PRNGKeyArray,
    table: JoinedRows,
    channels: Channels,
    groupings: tuple[RowsByMap, RowsByMap],
    first: Float[Array, "latent rows"],
    memory: Bool[ArrayLike, ""],
    rounds: Int[ArrayLike, ""],
) -> tuple[SwitchingGP, Float[Array, ""]]:
    """Return the model, and the log-density of the standardised rows given their labels."""
    weight, transitions, emissions = table.weight(), *groupings
    classes, latent = transitions.owner.shape[1], len(first)
    keys = jax.random.split(key, (ROUNDS + 2, 2))
    frequencies = normal(*uniforms(keys[-1, 0], (classes + 1, waves, latent)))
    floor = jnp.where(memory, STATE_FLOOR, RIDGE)

    def fit(key: PRNGKeyArray, state: Array, expected: Array) -> tuple[SwitchingGP, Array]:
        state = whiten(state, weight)
        pairs = Examples.of(jnp.roll(state, 1, axis=1), state, transitions)
        dynamics, rotation = _rotated(_fit_bank(pairs, frequencies[1:], memory), floor)
        value = _filled(key, table, state, expected)
        observation = _fit_bank(Examples.of(state, value, emissions), frequencies[:1], True)
        observation = observation.replace(noise=jnp.maximum(observation.noise, CHANNEL_FLOOR**0.5))
        line = _line(state, value, weight)
        chain = ClassProcess(jnp.ones(classes))
        size = classes * max(FEWEST_PER_CLASS, -(-FEWEST_PARTICLES // classes))
        model = SwitchingGP(chain, dynamics, observation, rotation, line, channels, size)
        return model, state

    def expect(model: SwitchingGP, state: Array) -> Array:
        blocks = jnp.moveaxis(state.reshape(latent, -1, CHUNK), 1, 0)
        means = jax.lax.map(model.system(solved=True).observation.mean, blocks)
        return jnp.moveaxis(means, 0, 1).reshape(table.value.shape)

    def one_round(number: Array, carry: tuple) -> tuple:
        fit_key, draw_key = keys[number]
        model, state = fit(fit_key, *carry[2:])
        state, log_likelihood = redraw.in_chunks(model.system(solved=True), draw_key, table, state)
        return model, log_likelihood, state, expect(model, state)

    fit = jax.jit(fit)  # traced once, for its shapes and its use
    start = first, jnp.zeros_like(table.value)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit, key, *start)[0])
    return jax.lax.fori_loop(0, rounds + 1, one_round, (blank, jnp.zeros(()), *start))[:2]
