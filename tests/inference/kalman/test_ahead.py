"""Forecasts and samples of a switching linear system."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.models_kalman import CHAIN, Drifting, mixed, random_arrays

import jaxhmm as jh


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kim", "imm"])
def test_moments_ahead_are_those_of_every_path_and_paths_follow_them(method):
    arrays, transition = (
        random_arrays(np.random.default_rng(0), 2, 2, 2),
        np.array(CHAIN.transition),
    )
    model = jh.SwitchingKalman(CHAIN, jh.LinearSystem(**arrays), method)
    ahead, weights, means, covs = model.forecast(horizon=3, state=model.init()), [], [], []
    for path in itertools.product(range(2), repeat=3):
        # Each row as a linear map of the start and of all the noise.
        mean, root = (
            arrays["initial_mean"],
            np.linalg.cholesky(arrays["initial_cov"]) @ np.eye(2, 14),
        )
        rows, roots = [], []
        for row, regime in enumerate(path):
            dynamics, state_cov, loading, cov, shift, level = (
                a[regime] for a in list(arrays.values())[:6]
            )
            mean = shift + dynamics @ mean
            root = dynamics @ root + np.linalg.cholesky(state_cov) @ np.eye(2, 14, 2 + 4 * row)
            rows.append(level + loading @ mean)
            roots.append(loading @ root + np.linalg.cholesky(cov) @ np.eye(2, 14, 4 + 4 * row))
        weights.append(CHAIN.stationary[path[0]] * transition[path[:-1], path[1:]].prod())
        means.append(np.hstack([np.ravel(rows), np.cumsum(rows, 0).ravel()]))
        whole = np.vstack([*roots, *np.cumsum(roots, 0)])
        covs.append(whole @ whole.T)
    mean, cov = mixed(weights, means, covs)
    sums = ahead.cumulative()
    assert_allclose(np.ravel([ahead.mean, sums.mean]), mean, atol=1e-5)
    assert_allclose(np.ravel([ahead.variance, sums.variance]), cov.diagonal(), rtol=1e-4)
    paths = np.asarray(ahead.paths).reshape(-1, 6)
    assert_allclose(paths.mean(0), mean[:6], atol=0.04)
    assert_allclose(np.cov(paths.T), cov[:6, :6], atol=0.03 * cov.diagonal()[:6].max())
    quantiles, sds = np.ravel(ahead.quantiles(0.05)), np.sqrt(np.diagonal(covs, 0, 1, 2))
    reached = weights @ stats.norm.cdf(quantiles, np.array(means)[:, :6], sds[:, :6])
    assert_allclose(reached, 0.05, atol=0.004)
    assert_allclose(reached[:2], 0.05, atol=1e-4)


@pytest.mark.slow
def test_one_regime_has_a_random_walk_s_quantiles():
    model = jh.SwitchingKalman(jh.MarkovChain([[1.0]]), jh.LinearSystem([[1]], [[4]], [[1]]))
    found = model.forecast([3.0, 7.0], 4).quantiles(0.01)[:, 0]
    assert_allclose(found, stats.norm.ppf(0.01, 7, 2 * np.sqrt([1, 2, 3, 4])), atol=1e-4)


@pytest.mark.slow
def test_a_sample_is_as_its_own_forecasts_say_with_regressors():
    model = jh.SwitchingKalman(CHAIN, Drifting([0.1, 0.02], [0.5, 2]))
    exog = np.random.default_rng(0).normal(size=(4000, 2))
    regimes, y = model.sample(jax.random.key(0), len(exog), exog=exog)
    assert_allclose(np.mean(regimes), 2 / 7, atol=0.04)
    exog[100, 1] = np.nan
    each = model.one_step(y, exog=exog)
    assert np.isnan(each.mean[100]).all() and model.filter(y, exog=exog).log_predictive[100] == 0
    assert_allclose(np.nanmean((y - each.mean) ** 2 / each.variance), 1, atol=0.12)
    assert_allclose(np.mean(y < each.quantiles(0.05)), 0.05, atol=0.012)
