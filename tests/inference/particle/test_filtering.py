"""The filter on a linear model, where every path of classes has a Kalman filter."""

from functools import cache

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import particle as linear
from support.particle import enumerate_paths, signals, small_model

import jaxhmm as jh

Y = signals(14)[7:]
Y[2, 1], Y[4] = np.nan, np.nan
TRANSITION, INITIAL = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.2, 0.8])


@cache
def crowded():
    return small_model(particles=40_000)


def markov_probability(path):
    return INITIAL[path[0]] * TRANSITION[path[:-1], path[1:]].prod()


@pytest.mark.slow
def test_filter_and_smoother_match_enumeration():
    paths, masses, states = enumerate_paths(Y)
    shares, result = masses / masses.sum(), crowded().smooth(Y)
    assert_allclose(result.log_likelihood, np.log(masses.sum()), atol=0.05)
    assert_allclose(result.probs[-1, 1], shares @ paths[:, -1], atol=0.015)
    assert_allclose(result.latent[-1], shares @ states, atol=0.015)
    assert_allclose(result.probs[:, 1], shares @ paths, atol=0.015)
    assert result.log_predictive[4] == 0
    assert np.all((result.ess > 1000) & (result.ess < 40_001))


def test_bootstrap_with_a_markov_chain_and_labels_matches_enumeration():
    chain = jh.MarkovChain(TRANSITION, INITIAL)
    model = crowded().with_options(proposal="bootstrap", chain=chain)
    result = model.filter(Y, labels=[-1, -1, -1, 1, -1, -1, -1])
    paths, masses, _ = enumerate_paths(Y, markov_probability)
    masses *= paths[:, 3]
    assert_allclose(result.log_likelihood, np.log(masses.sum()), atol=0.15)
    assert_allclose(result.probs[-1, 1], masses @ paths[:, -1] / masses.sum(), atol=0.03)
    assert_array_equal(result.probs[3], [0, 1])
    stuck = model.with_options(chain=jh.MarkovChain(np.eye(2), INITIAL))
    with pytest.raises(ValueError, match="Row 3 is impossible"):
        stuck.filter(Y, labels=[0, -1, -1, 1, -1, -1, -1])


@pytest.mark.slow
def test_mean_gradient_matches_the_exact_one():
    model, y, step = small_model(particles=2000), Y[:5], 1e-4

    @jax.jit
    def gradients(keys):
        def one(key):
            found = jax.grad(lambda model: model.log_likelihood(y, key=key))(model)
            return found.chain.rho[0], found.dynamics.noise[1, 0], found.observation.noise[0, 2]

        return jax.lax.map(one, keys)

    def exact(rho, state, noise):
        state_sd, noise_sd = linear.STATE_SD.copy(), linear.NOISE_SD.copy()
        state_sd[1, 0] += state
        noise_sd[2] += noise

        def probability(path):
            return linear.yule_simon_probability(path, (0.5 + rho, 1.5))

        return np.log(enumerate_paths(y, probability, state_sd, noise_sd)[1].sum())

    found = np.array(gradients(jax.random.split(jax.random.key(0), 100)))
    expected = [(exact(*change) - exact(*-change)) / (2 * step) for change in step * np.eye(3)]
    error = found.std(axis=1) / 10
    assert np.all(error < 0.1 * np.abs(expected)), "too noisy to tell"
    assert np.all(np.abs(found.mean(axis=1) - expected) < 4 * error + 0.01)


def test_forecast_matches_enumeration_one_row_ahead():
    y = Y[:4]
    paths, masses, states = enumerate_paths(np.r_[y, np.full((1, 3), np.nan)])
    shares = masses / masses.sum()
    forecast = crowded().forecast(state=crowded().smooth(y).state, horizon=2)
    assert_allclose(forecast.probs[0, 1], shares @ paths[:, -1], atol=0.02)
    mean = (forecast.mean[0] - linear.CENTRE) / linear.SCALE
    assert_allclose(mean, linear.LOADINGS @ (shares @ states), atol=0.04)
    assert np.all(forecast.variance > (linear.SCALE * linear.NOISE_SD) ** 2)


def test_samples_follow_the_chain_and_each_class_s_dynamics():
    model = crowded().with_options(chain=jh.MarkovChain(TRANSITION), n_particles=2)
    regimes, y = map(np.asarray, model.sample(jax.random.key(0), 20_000))
    assert_allclose([regimes[1:][regimes[:-1] == k].mean() for k in (0, 1)], [0.1, 0.7], atol=0.02)
    state = (y - linear.CENTRE) / linear.SCALE @ np.linalg.pinv(linear.LOADINGS).T
    for k in (0, 1):
        rows = np.flatnonzero(regimes[1:] == k)
        residuals = state[rows + 1] - state[rows] @ linear.SLOPES[k].T
        assert_allclose(residuals.mean(axis=0), linear.SHIFTS[k], atol=0.04)


def test_tempering_raises_the_odds_of_a_row_to_its_power():
    chain = jh.MarkovChain([[0.5, 0.5], [0.5, 0.5]])
    model = small_model(particles=4000).with_options(chain=chain).replace(tempering=np.float32(0.3))
    paths, masses, _ = enumerate_paths(Y[:2], lambda path: 1.0)
    odds = masses @ paths[:, 1] / (masses @ (1 - paths[:, 1]))
    probs = model.filter(Y[:2]).probs[1]
    assert abs(np.log(odds)) > 0.5
    assert_allclose(np.log(probs[1] / probs[0]), 0.3 * np.log(odds), atol=0.03)
