"""The exact engine's hand-written derivatives against finite differences, in float64."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.core.coordinates import Coordinates

ROWS, SHIFT = 30, 1e-5
RNG = np.random.default_rng(0)
SIGNALS, DRIVERS = RNG.normal(size=(2, ROWS, 2))
SIGNALS[[4, 17]], SIGNALS[9, 0] = np.nan, np.nan
LABELS = np.where(np.arange(ROWS) == 12, 1, -1)


def left_to_right_with_labels():
    chain = jh.MarkovChain([[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]], [0.9, 0.1, 0])
    cov = [[[1.0, 0.3], [0.3, 0.8]], [[1.5, -0.2], [-0.2, 1.0]], [[0.7, 0.0], [0.0, 1.2]]]
    emission = jh.Gaussian([[0.0, 0.2], [0.8, -0.5], [-0.4, 0.3]], cov=cov)
    return jh.HMM(chain, emission), {"y": SIGNALS, "labels": LABELS}


def stationary_student_autoregression():
    emission = jh.Autoregression(
        [-0.3, 0.6], [[0.3], [-0.2]], sd=[0.8, 1.3], exog=[[0.2], [-0.4]], dof=[4.0, 9.0]
    )
    chain = jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]])
    return jh.HMM(chain, emission), {"y": SIGNALS[:, 0], "exog": DRIVERS[:, :1]}


def hamilton_with_covariates():
    chain = jh.CovariateChain([[0.0, -2.2], [-0.8, 0.0]], [[[0.0], [0.5]], [[-0.4], [0.0]]])
    emission = jh.HamiltonAutoregression([-0.3, 0.6], [[0.3], [-0.2]], sd=[0.8, 1.3])
    return jh.HMM(chain, emission), {"y": SIGNALS[:, 0], "covariates": DRIVERS[:, :1]}


def counts_with_durations():
    model = jh.HMM(jh.YuleSimon([0.6, 1.5], cap=4), jh.Poisson([1.0, 3.0]))
    return model, {"y": np.round(2 * np.abs(SIGNALS[:, 0]))}


def flattened(example, loss):
    """`loss` as a function of the model's free coordinates, and their values."""
    model, inputs = example()
    coordinates = Coordinates.moving(model)
    point, unravel = ravel_pytree(coordinates.free())
    return lambda point: loss(coordinates.assembled(unravel(point)), inputs), np.asarray(point)


def differences(function, point):
    shifts = SHIFT * np.eye(len(point))
    return np.array([function(point + by) - function(point - by) for by in shifts]) / (2 * SHIFT)


def likelihood(model, inputs):
    return model.log_likelihood(**inputs)


def supervised(model, inputs):
    filtered, smoothed = model.filter(**inputs), model.smooth(**inputs)
    truth = np.arange(ROWS) // 15
    return jh.metrics.brier_score(truth, filtered) + jh.metrics.brier_score(truth, smoothed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        left_to_right_with_labels,
        stationary_student_autoregression,
        hamilton_with_covariates,
        counts_with_durations,
    ],
)
def test_the_likelihoods_gradient_and_hessian_match_finite_differences(float64, example):
    loss, point = flattened(example, likelihood)
    both = jax.jit(jax.value_and_grad(loss))
    assert_allclose(both(point)[1], differences(lambda at: both(at)[0], point), 1e-6, 1e-7)
    hessian = jax.jit(jax.hessian(loss))(point)
    assert_allclose(hessian, differences(lambda at: both(at)[1], point), 1e-6, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("example", [left_to_right_with_labels, stationary_student_autoregression])
def test_gradients_through_the_probabilities_match_finite_differences(float64, example):
    loss, point = flattened(example, supervised)
    both = jax.jit(jax.value_and_grad(loss))
    assert_allclose(both(point)[1], differences(lambda at: both(at)[0], point), 1e-6, 1e-8)


@pytest.mark.parametrize(
    ("transition", "initial"),
    [
        ([[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]], [1, 0, 0]),
        ([[0.8, 0.1, 0.1], [0.1, 0.7, 0.2], [0.3, 0.3, 0.4]], [0.5, 0, 0.5]),
        ([[0.8, 0.2, 0], [0, 0.7, 0.3], [0.4, 0, 0.6]], None),
    ],
    ids=["left to right", "initial", "stationary"],
)
def test_the_gradient_at_a_probability_of_zero_is_the_limit_from_above(
    float64, transition, initial
):
    @jax.jit
    @jax.grad
    def gradient(chain):
        return jh.HMM(chain, jh.Precomputed(3)).log_likelihood(table)

    table, chain = (
        np.random.default_rng(1).normal(size=(12, 3)),
        jh.MarkovChain(transition, initial),
    )
    # Away from zero, the gradient is the one that the test above checks.
    nearby = gradient(jax.tree.map(lambda probs: probs + 1e-13 * (probs == 0), chain))
    chex.assert_trees_all_close(gradient(chain), nearby, rtol=1e-6)


def test_the_gradient_in_a_table_of_log_likelihoods_is_the_smoother():
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0, 1]], [1, 0]), jh.Precomputed(2))
    table = jnp.asarray(DRIVERS).at[3, 1].set(-np.inf)
    assert_allclose(jax.grad(model.log_likelihood)(table), model.smooth(table).probs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [likelihood, supervised])
def test_float32_gradients_are_finite_with_missing_rows_zeros_and_outliers(loss):
    model, inputs = left_to_right_with_labels()
    y = inputs["y"].copy()
    y[[0, 20, -1]] = [[1e6, 0], [-1e6, 1e6], [0, 1e6]]
    gradient = jax.jit(jax.grad(lambda model: loss(model, {"y": y})))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def with_edges(edge):
    """Probabilities of `edge` and 1 - `edge` in each kind of block, and rows that meet them."""
    parts = [
        jh.Categorical([[0.5, 0.5 - edge, edge], [0.2, 0.3, 0.5]]),
        jh.Bernoulli([[edge, 1 - edge], [0.5, 0.3]]),
        jh.Multinomial([[1 - edge, edge], [0.4, 0.6]]),
        jh.GaussianMixture([[1 - edge, edge], [0.5, 0.5]], [[0, 1], [1, 2]], np.ones((2, 2))),
        jh.ZeroInflated(jh.Gamma([1, 2], [1, 1]), [edge, 0.3]),
        jh.ZeroInflated(jh.Poisson([1, 2]), [edge, 0.3]),
    ]
    chain = jh.SemiMarkovChain(
        [[0, 1], [1, 0]], [[edge, 1 - edge], [0.5, 0.5]], [0.5, 0.3], [1 - edge, edge]
    )
    y = np.tile([0, 0, 1, 2, 0, 0.5, 1, 0], (ROWS, 1))
    y[[5, 9, 13, 17, 21], [0, 1, 2, 4, 6]] = [2, 1, 0, 1, 0]
    return jh.HMM(chain, jh.Product(parts)), y


@pytest.mark.slow
def test_the_gradient_at_any_probability_of_zero_or_one_is_the_limit_from_inside():
    found = jax.jit(jax.grad(jh.HMM.log_likelihood))(*with_edges(0))
    with jax.enable_x64(True):
        model, y = with_edges(1e-10)
        expected = jax.jit(jax.grad(jh.HMM.log_likelihood))(model, y)
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-3, atol=1e-3)


def test_an_exact_zero_stays_exact_in_the_likelihood_and_its_other_derivatives():
    # Any probability in place of the zero would outweigh regime 1, which lies 30 sd away.
    parts = [jh.Bernoulli([0, 0.5]), jh.Gaussian([0, 30], [1, 1])]
    model = jh.HMM(jh.MarkovChain([[0.5, 0.5]] * 2), jh.Product(parts))
    value, slopes = jax.value_and_grad(jh.HMM.log_likelihood)(model, np.array([[1, 0.0]]))
    assert_allclose(value, np.log(0.25 / np.sqrt(2 * np.pi)) - 450, rtol=1e-6)
    assert_allclose(slopes.emission.parts[1].mean, [0, -30], rtol=1e-5)


@pytest.mark.slow
def test_the_float32_gradient_of_nearly_collinear_channels_is_float64_s():
    root = np.float32([[[1, 0], [1, 3e-4]], [[1, 0], [0, 1]]]).astype(float)
    y = (DRIVERS @ root[0].T).astype(np.float32).astype(float)

    def slopes():
        model = jh.HMM(
            jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), jh.Gaussian(0 * root[0], root=root)
        )
        return np.asarray(jax.grad(jh.HMM.log_likelihood)(model, y).emission.root)[0, 1]

    with jax.enable_x64(True):
        expected = slopes()
    assert_allclose(slopes(), expected, rtol=0.01)
