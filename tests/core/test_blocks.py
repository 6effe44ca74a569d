"""Chains and emissions by themselves: what they refuse, and what can be read from them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.blocks import CHAINS, COV, LEVELS, MATRIX, SWAP, make

import jaxhmm as jh
from jaxhmm.backend import linalg
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.core.parameters import check_all
from jaxhmm.inputs.series import Rows


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jh.MarkovChain([[0.9, 0.2], [0.3, 0.7]]), "Row 0 of `transition` sums to 1.1"),
        (lambda: jh.MarkovChain(np.transpose(MATRIX)), "pass its transpose"),
        (lambda: jh.MarkovChain([[1.5, -0.5], [0, 1]]), "not negative"),
        (lambda: jh.MarkovChain([[0.5, 0.5]]), "square matrix"),
        (lambda: jh.MarkovChain([[0.9, 0.1], [0, 1]]), "reducible .* needs `initial`"),
        (lambda: jh.MarkovChain(MATRIX, [0.5, 0.4]), "`initial` sums to 0.9"),
        (lambda: jh.SemiMarkovChain(MATRIX, [[1.0], [1.0]]), "diagonal must be 0"),
        (lambda: jh.YuleSimon([1, 1], cap=10**9), "2,000,000,000 hidden states"),
        (lambda: jh.Gaussian([0, 1], [1, 0]), "`sd` must be positive"),
        (lambda: jh.Gaussian([0, np.nan], [1, 1]), "`mean` holds NaN"),
        (lambda: jh.Gaussian([0, 1], [1, 1, 1]), r"`sd` has shape \(3,\)"),
        (lambda: jh.Gaussian([0, 1]), "either `sd` or `cov`"),
        (lambda: jh.Gaussian(LEVELS, cov=np.ones((2, 2, 2))), "positive definite"),
        (lambda: jh.Autoregression([0, 1], [0.3, 0.2], [1, 1]), r"must be \(2, 1\)"),
        (lambda: jh.HMM(MATRIX, jh.Poisson([1, 2])), "MarkovChain"),
        (lambda: jh.HMM(jh.MarkovChain(MATRIX), jh.Poisson([1, 2, 3])), "the emission has 3"),
        (lambda: make("yule_simon", "hamilton"), "cannot go with durations"),
        (lambda: jh.HamiltonAutoregression([0] * 10, [[0] * 12] * 10, 1), "10,000,000,000,000"),
    ],
)
def test_a_bad_parameter_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_stationary_law_is_the_left_eigenvector():
    for seed in range(5):
        transition = np.random.default_rng(seed).dirichlet(np.ones(4), 4)
        expected = np.linalg.matrix_power(transition, 512)[0]
        assert_allclose(jh.MarkovChain(transition).stationary, expected, rtol=1e-5)


def test_tiny_rates_keep_their_stationary_law_and_durations_in_float32():
    rates = np.array([1, 2, 4, 8]) * 1e-30
    chain = jh.MarkovChain(np.eye(4) + np.roll(np.diag(rates), 1, 1))
    assert_allclose(chain.expected_durations, 1 / rates, rtol=1e-5)
    assert_allclose(chain.stationary, np.array([8, 4, 2, 1]) / 15, rtol=1e-4)


def test_an_absorbing_chain_ends_where_its_first_law_leads():
    chain = jh.MarkovChain([[0.5, 0.1, 0.4], [0, 1, 0], [0, 0, 1]], [1, 0, 0])
    assert_allclose(chain.stationary, [0, 0.2, 0.8], atol=1e-4)


def test_durations_have_their_textbook_means():
    # From the cap of 3, a geometric tail adds tail / (1 - tail) rows.
    means = np.array([0.1 + 0.4 + 0.7 * (3 + 4), 0.8 + 0.6 * (3 + 1.5)])
    assert_allclose(CHAINS["semi_markov"]().expected_durations, means, rtol=1e-5)
    assert_allclose(CHAINS["semi_markov"]().stationary, means / means.sum(), rtol=1e-5)
    yule = jh.YuleSimon([4.5, 6], SWAP, cap=2000).expected_durations
    assert_allclose(yule, stats.yulesimon.mean([4.5, 6]), rtol=1e-4)


def test_from_mean_gives_a_process_with_that_mean():
    emission = jh.Autoregression.from_mean([2.0, -3.0], [[0.3, 0.2], [0.5, -0.1]], [1, 1])
    assert_allclose(emission.intercept, [1.0, -1.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("chain", "emission"), [("semi_markov", "student_vector"), ("covariate", "mixture")]
)
def test_constraints_and_zeros_hold_at_any_coordinates(chain, emission):
    model, rng = make(chain, emission), np.random.default_rng(0)
    coordinates = Coordinates.moving(model)
    build, origin = jax.jit(lambda free: coordinates.assembled(free)), coordinates.free()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), build(origin), model)
    for _ in range(20):
        moved = build({name: rng.normal(0, 2, a.shape).astype("f") for name, a in origin.items()})
        check_all(moved.chain)
        check_all(moved.emission)
        if chain == "semi_markov":
            assert_array_equal(moved.chain.durations == 0, model.chain.durations == 0)


def test_linear_algebra_matches_numpy(float64):
    factors = np.random.default_rng(0).normal(size=(3, 6, 9))
    matrices = factors @ factors.mT
    assert_allclose(linalg.root(matrices), np.linalg.cholesky(matrices), atol=1e-10)
    assert_allclose(linalg.solve(matrices, factors), np.linalg.solve(matrices, factors), atol=1e-9)


def test_a_model_prints_its_values():
    text = repr(jh.HMM(jh.MarkovChain(MATRIX), jh.Gaussian(LEVELS, cov=COV)))
    assert "MarkovChain(transition=[[0.9, 0.1], [0.25, 0.75]])" in text
    assert "sd=" not in text


@pytest.mark.parametrize("apart", [1, 1e7])
def test_many_independent_channels_lose_no_digits_however_far_apart_the_regimes(apart, float64):
    rng = np.random.default_rng(0)
    mean, sd = 1e3 + apart * rng.normal(size=(2, 20)), rng.uniform(0.5, 2, (2, 20))
    y = np.where(rng.random((30, 20)) < 0.1, np.nan, mean[0] + rng.normal(size=(30, 20)))
    model = jh.HMM(jh.MarkovChain(MATRIX, [1, 0]), jh.Gaussian(mean, sd))
    table = model.emission.log_evidence(Rows(y), model.emission.blank_history())[0]
    assert_allclose(table, np.nansum(stats.norm.logpdf(y[:, None], mean, sd), -1), rtol=1e-11)
    slope = jax.jit(jax.grad(lambda model, y: model.log_likelihood(y)))(model, y).emission
    weights, scores = np.asarray(model.smooth(y).probs)[..., None], (y[:, None] - mean) / sd
    assert_allclose(slope.mean, np.nansum(weights * scores / sd, 0), atol=1e-9)
    assert_allclose(slope.sd, np.nansum(weights * (scores**2 - 1) / sd, 0), atol=1e-9)


@pytest.mark.parametrize("most_missing", [3, 12])
def test_a_row_with_gaps_has_the_density_of_its_observed_channels(most_missing, float64):
    rng = np.random.default_rng(0)
    factors, mean = rng.normal(size=(2, 12, 14)), rng.normal(size=(2, 12))
    cov, y = factors @ factors.mT, rng.normal(size=(500, 12))
    for row in y:
        row[rng.permutation(12)[: rng.integers(most_missing + 1)]] = np.nan
    emission = jh.Gaussian(mean, cov=cov)
    table = np.asarray(emission.log_evidence(Rows(y), emission.blank_history())[0])
    for row, found in zip(y[::7], table[::7], strict=True):
        seen = ~np.isnan(row)
        laws = zip(mean[:, seen], cov[:, seen][..., seen], strict=True)
        expected = [
            stats.multivariate_normal.logpdf(row[seen], *law) if seen.any() else 0 for law in laws
        ]
        assert_allclose(found, expected, atol=1e-9)
