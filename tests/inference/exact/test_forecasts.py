"""`one_step`, exact quantiles, forecasts through a gap, and impulse responses."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import jaxhmm as jh
from jaxhmm.core import forecasting
from jaxhmm.fitting.hmm.collapse import spectral_radii

KEY, MATRIX = jax.random.key(0), np.array([[0.8, 0.2], [0.4, 0.6]])
LEVELS = np.array([0.001, 0.3, 0.99])
AR = np.array([[[[0.9, 0.0], [0.3, 0.5]]], [[[0.2, -0.6], [0.1, 1.1]]]])
COV = np.array([[[1, 0.9], [0.9, 1]], [[2, -1], [-1, 3]]])
INTERCEPT = np.array([[0.0, 0.0], [1.0, -1.0]])


def switching_var():
    return jh.HMM(jh.MarkovChain(MATRIX), jh.Autoregression(INTERCEPT, AR, cov=COV))


@pytest.mark.parametrize("unit", [1e-6, 1e5])
def test_one_step_is_the_mixture_of_student_regimes_in_any_units(unit):
    intercept, ar, sd, dof = np.array([[0, 9 * unit], [0.5, -0.2], [unit, 3 * unit], [1.5, 7]])
    model = jh.HMM(jh.MarkovChain(MATRIX), jh.Autoregression(intercept, ar[:, None], sd, dof=dof))
    y = pd.Series(unit * np.array([0.3, 8, np.nan, 7, -1, 0.4]), pd.date_range("2020", periods=6))
    found, known = model.one_step(y), [1, 2, 4, 5]
    assert_allclose(found.probs, model.predicted(y), atol=1e-6)
    assert np.isnan(np.asarray(found.mean)[:, 0]).tolist() == [True] + [False] * 5
    assert found.to_frame(like=y).index.equals(y.index)
    probs, mean = np.asarray(found.probs)[known], intercept + ar * y.shift().values[known, None]
    edges = np.asarray(found.quantiles(LEVELS))[:, known]
    below = np.sum(probs * stats.t.cdf(edges, dof, mean, sd), -1)
    assert_allclose(below.T / LEVELS, 1, rtol=2e-4)
    parts = [
        stats.t.expect(args=(dof[k],), ub=(edges[1, 0, 0] - mean[0, k]) / sd[k]) for k in range(2)
    ]
    below = sd * parts + mean[0] * stats.t.cdf(edges[1, 0], dof, mean[0], sd)
    assert_allclose(found.expected_shortfall(LEVELS)[1, 1], probs[0] @ below / 0.3, rtol=1e-4)


def test_quantiles_land_on_counts_and_atoms():
    parts = jh.Poisson([3.0, 400.0]), jh.ZeroInflated(jh.Gaussian([1, 5], 1), [0.6, 0.1])
    ahead = jh.HMM(jh.MarkovChain(MATRIX), jh.Product(parts)).forecast([[2, 0.0]], 2)
    counts, edges = np.arange(600), np.asarray(ahead.quantiles(LEVELS))
    mass = np.asarray(ahead.probs) @ stats.poisson.pmf(counts, [[3], [400]])
    assert_array_equal(edges[..., 0], (mass.cumsum(1) < LEVELS[:, None, None]).sum(-1))
    assert_array_equal(edges[1, :, 1], 0)
    lowest = np.diff(np.minimum(mass.cumsum(1), 0.3), prepend=0) @ counts / 0.3
    assert_allclose(ahead.expected_shortfall(LEVELS)[1, :, 0], lowest, rtol=1e-4)


def test_angles_on_either_side_of_the_cut_are_forecast_near_it():
    ahead = jh.HMM(jh.MarkovChain(MATRIX), jh.VonMises([3.1, -3.1], [50, 50])).forecast([3.1], 2)
    assert np.all(np.cos(ahead.mean) < -0.99) and np.all(ahead.variance < 0.03)
    assert np.all(np.diff(ahead.quantiles([0.05, 0.95]), axis=0) < 0.6)


class Uniform(jh.Emission):
    low: jax.Array = jh.parameter()

    def log_density(self, y, lags, exog):
        return jax.scipy.stats.uniform.logpdf(y, self.low)

    def sample(self, key, regime, lags, exog):
        return self.low[regime] + jax.random.uniform(key)


def test_with_no_distribution_function_each_series_of_a_list_is_simulated():
    model = jh.HMM(jh.MarkovChain(MATRIX), Uniform([0.0, 1.0]))
    first, second = model.one_step([np.array([0.5, 0.5]), np.array([1.5, 1.5, 0.2])])
    assert_allclose([first.mean[1], second.mean[1]], [[0.7], [1.1]], atol=0.03)
    assert_allclose(second.quantiles(0.2)[1], 0.5, atol=0.05)
    assert_allclose(second.paths.mean(0), second.mean, atol=1e-4)
    with pytest.raises(ValueError, match="own past"):
        second.cumulative()


def given_the_gap(start, gap):
    """The next row's mean and variance, by conditioning one Gaussian for each path of regimes."""
    rows, found = len(gap) + 1, []
    values = np.append(gap, [np.nan] * 2)
    known = ~np.isnan(values)
    for path in itertools.product(range(2), repeat=rows):
        path, system = list(path), np.eye(2 * rows)
        system[2:, :-2] -= linalg.block_diag(*AR[path[1:], 0])
        mean = np.linalg.solve(system, INTERCEPT[path].ravel())
        cov = np.linalg.solve(system, np.linalg.solve(system, linalg.block_diag(*COV[path])).T)
        block = cov[known][:, known]
        weight = (start @ MATRIX)[path[0]] * MATRIX[path[:-1], path[1:]].prod()
        weight *= stats.multivariate_normal.pdf(values[known], mean[known], block)
        gain = np.linalg.solve(block, cov[known]).T
        mean, cov = mean + gain @ (values - mean)[known], cov - gain @ cov[known]
        found.append([weight, *mean[-2:], *(cov.diagonal() + mean**2)[-2:]])
    found = np.array(found)
    mean, square = np.average(found[:, 1:], 0, found[:, 0]).reshape(2, 2)
    return mean, square - mean**2


@pytest.mark.parametrize("gap", [[[np.nan, -3.0]], [[np.nan, -3.0], [np.nan, 2.0]]])
def test_a_missing_channel_is_forecast_from_the_observed_one(gap):
    model, past = switching_var(), np.zeros((5, 2))
    mean, variance = given_the_gap(np.asarray(model.filter(past).probs[-1]), np.array(gap))
    ahead = model.forecast(np.vstack([past, gap]), 1)
    assert_allclose([ahead.mean[0], ahead.variance[0]], [mean, variance], rtol=1e-4)
    assert_allclose(ahead.paths.mean(0)[0], mean, atol=0.05)
    assert_allclose(ahead.paths.var(0)[0], variance, rtol=0.05)


@pytest.mark.slow
def test_a_large_student_shock_in_one_channel_widens_the_other():
    emission = jh.Autoregression(INTERCEPT[:1], 0.9 * np.eye(2)[None, None], cov=COV[:1], dof=8)
    ahead = jh.HMM(jh.MarkovChain([[1.0]]), emission).forecast([[0, 0], [np.nan, -3]], 1)
    expected = 8 / 6 + 0.81 * 0.19 * (8 + 9) / (8 + 1 - 2)
    assert_allclose([ahead.mean[0, 0], ahead.variance[0, 0]], [-2.43, expected], rtol=1e-5)
    assert_allclose(ahead.paths[:, 0, 0].var(), expected, rtol=0.03)


def test_a_sample_from_a_state_goes_on_from_its_lags_or_is_refused():
    model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Autoregression([0], [[0.5]], 1e-3))
    y = model.sample(KEY, 3, state=model.filter([8.0]).state)[1]
    assert_allclose(y[:, 0], [4, 2, 1], atol=0.01)
    with pytest.raises(ValueError, match="lags"):
        model.sample(KEY, 3, state=model.filter([np.nan]).state)


def test_pooling_a_batch_of_models_mixes_their_forecasts():
    each = jax.vmap(lambda mean: jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian(mean, 1.0)))
    ahead = forecasting.pooled(each(np.array([[-5.0], [5.0]])).forecast([0.0], 2))
    assert_allclose(ahead.variance, 26, rtol=1e-6)
    assert_allclose(ahead.quantiles(0.25), -5, atol=0.03)
    assert_allclose(ahead.cumulative().variance[1], 102, rtol=1e-6)


def test_impulse_responses_average_the_products_over_paths_of_regimes():
    expected = np.zeros((2, 4, 2, 2))
    for path in map(list, itertools.product(range(2), repeat=4)):
        products = itertools.accumulate(
            AR[path[1:], 0], lambda old, new: new @ old, initial=np.eye(2)
        )
        expected[path[0]] += MATRIX[path[:-1], path[1:]].prod() * np.array(list(products))
    assert_allclose(switching_var().impulse_responses(4), expected, atol=1e-6)
    orthogonal = switching_var().impulse_responses(4, orthogonal=True)
    assert_allclose(orthogonal, expected @ np.linalg.cholesky(COV)[:, None], atol=1e-5)


def test_the_spectral_radius_is_the_largest_root_of_the_lag_polynomial():
    ar = [[1.5, -0.6], [0.5, 0.6]]
    expected = [np.abs(np.roots([1, -a, -b])).max() for a, b in ar]
    assert_allclose(spectral_radii(jh.Autoregression([0, 0], ar, 1)), expected, rtol=1e-6)
