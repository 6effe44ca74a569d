"""The schedule that is parallel in time gives the sequential answer, however its rows are grouped.

CI also runs the enumeration, gradient, hard-data and conformance tests on it: see `.ci/run`.
"""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import make, side_inputs
from support.enumeration import sequential

import jaxhmm as jh
from jaxhmm.backend import platform
from jaxhmm.inference.exact.forward_backward import groups

pytestmark = pytest.mark.usefixtures("float64")


def on_both(function):
    for accelerator in (False, True):
        with platform.scheduled_for(accelerator):
            yield function()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("regimes", "zeros", "doubled_work"), [(2, True, 0), (5, True, 4000), (9, False, 2**22)]
)
def test_series_of_any_length_match_the_textbook(regimes, zeros, doubled_work, monkeypatch):
    monkeypatch.setattr(groups, "DOUBLED_WORK", doubled_work)
    rng = np.random.default_rng(regimes)
    transition = rng.dirichlet(np.ones(regimes), regimes) + 20 * np.eye(regimes)
    transition = np.triu(transition) if zeros else transition
    transition /= transition.sum(1, keepdims=True)
    initial = np.r_[rng.dirichlet(np.ones(regimes - 1)), 0]
    model = jh.HMM(jh.MarkovChain(transition, initial), jh.Precomputed(regimes))
    # One program serves them all: the lengths end at every kind of place in the groups.
    tables = [rng.normal(size=(rows, regimes)) for rows in (1, 2, 8, 9, 31, 33, 64, 65, 127, 128)]
    with platform.as_accelerator():
        found = zip(tables, model.smooth(tables), model.viterbi(tables), strict=True)
    for table, result, best in found:
        value, filtered, smoothed, path = sequential(transition, initial, table)
        assert_allclose(result.probs, smoothed, atol=1e-10)
        assert_allclose(result.log_likelihood, value, rtol=1e-10)
        assert_allclose(np.exp(result.state.belief.log_probs), filtered[-1], atol=1e-10)
        assert_array_equal(best, path)


def test_where_many_paths_tie_viterbis_is_one_of_the_best():
    # A chain that alternates has two paths, and a mixture of them is impossible.
    model = jh.HMM(jh.MarkovChain([[0, 1], [1, 0]], [0.5, 0.5]), jh.Precomputed(2))
    with platform.as_accelerator():
        paths = model.viterbi([np.zeros((rows, 2)) for rows in range(119, 129)])
    assert all(np.diff(path).all() for path in paths)


@pytest.mark.slow
@pytest.mark.parametrize(("chain", "emission"), [("covariate", "hamilton"), ("yule_simon", "own")])
def test_draws_and_gradients_are_those_of_the_sequential_schedule(chain, emission):
    model, key = make(chain, emission), jax.random.key(0)
    inputs = side_inputs(model, 75)

    @jax.jit
    def work(model):
        regimes, y = model.sample(key, 75, **inputs)
        y = y.at[::7].set(np.nan)
        gradient = jax.grad(lambda model: model.log_likelihood(y, **inputs))(model)
        return regimes, model.sample_paths(key, y, 3, **inputs), jax.tree.leaves(gradient)

    chex.assert_trees_all_close(*on_both(lambda: work(model)), rtol=1e-8, atol=1e-10)


def test_a_failed_series_has_the_same_status_and_spoils_no_other():
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0, 1]], [1, 0]), jh.Categorical(np.eye(2)))
    y = np.tile(np.arange(40.0) >= 20, (3, 1)).astype(float)[..., None]
    y[1, 33], y[2, 9] = 0, np.inf
    own, accelerated = on_both(lambda: model.filter(y))
    assert_array_equal(accelerated.status, [jh.Status.OK, jh.Status.IMPOSSIBLE, jh.Status.INFINITE])
    assert_allclose(accelerated.probs, own.probs, atol=1e-12)
    assert_allclose(accelerated.log_likelihood, own.log_likelihood)
