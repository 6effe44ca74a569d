"""Small models for the particle engine's tests, built from known states so that no fit compiles."""

import itertools
from functools import cache

import jax
import numpy as np

import jaxhmm as jh
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.classes import ClassProcess
from jaxhmm.inference.particle.maps import (
    Examples,
    GaussianProcesses,
    RowsByMap,
    Solution,
    fingerprint,
)
from jaxhmm.inference.particle.novelty import Novelty
from jaxhmm.inference.particle.proposal import Line

SLOPES = np.array([[[0.9, 0.2], [-0.3, 0.7]], [[-0.5, 0.0], [0.4, 0.3]]])
SHIFTS = np.array([[0.1, 0.0], [-0.3, 0.4]])
STATE_SD = np.array([[0.3, 0.5], [0.6, 0.4]])
ROTATIONS = np.array([np.eye(2), [[0.8, -0.6], [0.6, 0.8]]])
LOADINGS = np.array([[1.0, 0.2], [-0.5, 0.8], [0.3, -0.9]])
NOISE_SD = np.array([0.4, 0.5, 0.3])
CENTRE, SCALE = np.array([1.0, -2.0, 0.0]), np.array([2.0, 0.5, 3.0])


def plain_features(x, frequencies, length_scale):
    angles = x @ frequencies.T / (length_scale * np.sqrt(x.shape[1] / 2))
    waves = np.c_[np.sin(angles), np.cos(angles)] / np.sqrt(max(len(frequencies), 1))
    return np.c_[np.ones(len(x)), x, waves]


def plain_posterior(features, targets, ridge):
    """The weights' mean and covariance, and b."""
    covariance = np.linalg.inv(features.T @ features + np.diag(ridge))
    mean = covariance @ features.T @ targets
    return mean, covariance, 0.002 + ((targets - features @ mean) ** 2).sum(0) + ridge @ mean**2


def bank(inputs, targets, owners, noise, waves):
    count = len(noise)
    frequencies = np.random.default_rng(count).normal(size=(count, waves, 2))
    prior = np.ones(count), np.tile([1e3, 1e3, 1.0], (count, 1)), frequencies
    ridge = 1 / np.repeat(prior[1][0], [1, 2, 2 * waves])
    solved = [
        plain_posterior(plain_features(inputs[rows], own, 1.0), targets[rows], ridge)
        for own, rows in zip(frequencies, owners == np.arange(count)[:, None], strict=True)
    ]
    means, covariances, _ = map(np.array, zip(*solved, strict=True))
    solution = Solution(means, np.linalg.cholesky(covariances), fingerprint(*prior))
    grouping = RowsByMap.of(owners, count)
    blocks = (np.moveaxis(x[grouping.rows], 1, 2) for x in (inputs, targets))
    examples = Examples(*blocks, grouping.weight, grouping.owner)
    return GaussianProcesses(*prior[:2], noise, frequencies, examples, solution)


def small_model(rows=20_000, waves=0, particles=64):
    """With the default rows and no waves, this is the linear-Gaussian model of the constants."""
    x, owners = np.random.default_rng(0).normal(size=(rows, 2)), np.arange(rows) % 2
    moved = (
        np.einsum("nij,nj->ni", SLOPES[owners], x)
        + SHIFTS[owners]
        + bool(waves) * np.sin(2 * x) / 4
    )
    rotated = np.einsum("nij,ni->nj", ROTATIONS[owners], moved)
    return jh.SwitchingGP(
        ClassProcess([0.5, 1.5]),
        bank(x, rotated, owners, STATE_SD, waves),
        bank(x, x @ LOADINGS.T, 0 * owners, NOISE_SD[None], waves),
        ROTATIONS,
        Line(np.zeros(3), LOADINGS, NOISE_SD),
        Channels(CENTRE, SCALE, np.full(3, 30.0), np.ones(3)),
        particles,
        novelty=Novelty(),
    )


def signals(rows, seed=0):
    """A series from the linear model, whose class changes every ten rows."""
    rng, y = np.random.default_rng(seed), []
    x = rng.normal(size=2)
    for regime in np.arange(rows) // 10 % 2:
        y.append(LOADINGS @ x + NOISE_SD * rng.normal(size=3))
        shock = ROTATIONS[regime] @ (STATE_SD[regime] * rng.normal(size=2))
        x = SLOPES[regime] @ x + SHIFTS[regime] + shock
    return CENTRE + SCALE * np.array(y)


def yule_simon_probability(path, rho=(0.5, 1.5)):
    """The probability of a path of two classes, with each rho integrated out by quadrature."""
    multiples = np.geomspace(1e-4, 40, 2000)
    mass = np.tile(multiples * np.exp(-multiples), (2, 1))
    mass, run = mass / mass.sum(1, keepdims=True), 1
    for old, new in itertools.pairwise(path):
        values = rho[old] * multiples
        mass[old] *= (run if old == new else values) / (values + run)
        run = run + 1 if old == new else 1
    return mass.sum(1).prod() / 2


def enumerate_paths(
    y, probability=yule_simon_probability, state_sd=STATE_SD, noise_sd=NOISE_SD, maps=None
):
    """Every class path, its joint density with `y` by a Kalman filter, and its last state."""
    slopes, shifts = maps or (SLOPES, SHIFTS)
    paths, masses, states = np.array(list(itertools.product((0, 1), repeat=len(y)))), [], []
    for path in paths:
        mass, mean, cov = probability(path), np.zeros(2), np.eye(2)
        for row, (k, value) in enumerate(zip(path, (y - CENTRE) / SCALE, strict=True)):
            if row:
                mean = slopes[k] @ mean + shifts[k]
                cov = (
                    slopes[k] @ cov @ slopes[k].T + ROTATIONS[k] * state_sd[k] ** 2 @ ROTATIONS[k].T
                )
            seen = ~np.isnan(value)
            loadings, error = LOADINGS[seen], (value - LOADINGS @ mean)[seen]
            spread = loadings @ cov @ loadings.T + np.diag(noise_sd[seen] ** 2)
            mass *= np.exp(-error @ np.linalg.solve(spread, error) / 2) / SCALE[seen].prod()
            mass /= np.sqrt(np.linalg.det(2 * np.pi * spread))
            gain = cov @ loadings.T @ np.linalg.inv(spread)
            mean, cov = mean + gain @ error, cov - gain @ loadings @ cov
        masses.append(mass)
        states.append(mean)
    return paths, np.array(masses), np.array(states)


@cache
def experiment():
    """Experiment 1 at low noise, made small: 3,000 training rows, and the short test."""
    from jaxhmm.datasets import ajirak

    keys = jax.random.split(jax.random.key(1), 3)
    world = ajirak.World.draw(keys[0])
    classes = np.array(ajirak.short_test(keys[1], 4000))
    y = np.array(world.signals(keys[2], classes), float)
    return y[:3000], classes[:3000], y[3000:], classes[3000:]
