import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import particle as linear
from support.particle import enumerate_paths, signals, small_model

import jaxhmm as jh
from jaxhmm.inference.particle import smoothing

TRANSITION, INITIAL = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.2, 0.8])


def test_backward_reweighting_alone_matches_enumeration_for_a_markov_chain(monkeypatch):
    monkeypatch.setattr(smoothing, "HALF_REWEIGHTED", 1e9)
    y, chain = signals(14)[7:], jh.MarkovChain(TRANSITION, INITIAL)
    paths, masses, _ = enumerate_paths(
        y,
        lambda path: INITIAL[path[0]] * np.prod([TRANSITION[p] for p in itertools.pairwise(path)]),
    )
    result = small_model(particles=9002).with_options(chain=chain).smooth(y)
    assert_allclose(result.probs[:, 1], masses @ paths / masses.sum(), atol=0.025)


def test_the_smoothed_state_of_one_class_is_the_kalman_smoothers():
    y, rows = signals(10), 10
    slope, axes = linear.SLOPES[0], linear.ROTATIONS[0]
    # The states as one Gaussian vector: `steps @ states` are the independent shocks.
    steps = np.eye(2 * rows) - np.kron(np.eye(rows, k=-1), slope)
    shocks = np.kron(np.eye(rows), axes / linear.STATE_SD[0] ** 2 @ axes.T)
    shocks[:2, :2], shifts = np.eye(2), np.r_[0, 0, np.tile(linear.SHIFTS[0], rows - 1)]
    weighted = np.kron(np.eye(rows), linear.LOADINGS.T / linear.NOISE_SD**2)
    precision = steps.T @ shocks @ steps + weighted @ np.kron(np.eye(rows), linear.LOADINGS)
    eta = steps.T @ shocks @ shifts + weighted @ ((y - linear.CENTRE) / linear.SCALE).ravel()
    model = small_model(particles=40_000).with_options(chain=jh.MarkovChain(np.eye(2), [1, 0]))
    assert_allclose(model.smooth(y).latent.ravel(), np.linalg.solve(precision, eta), atol=0.02)


@pytest.mark.slow
def test_smoothing_in_segments_equals_one_pass(monkeypatch):
    model, y = small_model(rows=400), signals(200)
    whole = jax.jit(lambda y: model.smooth(y).probs)(y)
    monkeypatch.setattr(smoothing, "MOST_STORED", 0)
    engine = model.engine(True)
    assert smoothing.segment_sizes(engine.init(jax.random.key(0)), 13, 16)[0] > 2
    # Another shape, since the program above is cached.
    longer = np.r_[y, np.full((1, 3), np.nan)]
    assert np.abs(jax.jit(lambda y: model.smooth(y).probs)(longer)[:200] - whole).mean() < 0.003
