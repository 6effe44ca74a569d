"""Fits of autoregressions to series with gaps."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.sarimax import SARIMAX

import jaxhmm as jh

pytestmark = pytest.mark.slow


def regimes_and_level(seed, rows=500):
    rng = np.random.default_rng(seed)
    regimes = np.cumsum(rng.random(rows) > 0.97) % 2
    return rng, regimes, 3 * regimes + rng.normal(size=rows)


def accuracy(probs, regimes):
    share = np.mean(np.argmax(probs, 1) == regimes)
    return max(share, 1 - share)


def with_second_channel(pattern, seed):
    rng, regimes, level = regimes_and_level(seed)
    rows = np.arange(500)
    there = {
        "late": rows >= 400,
        "ended": rows < 100,
        "quarterly": rows % 3 == 2,
        "scattered": rng.random(500) < 0.3,
    }[pattern]
    return np.c_[level, np.where(there, 50 + 7 * rng.normal(size=500), np.nan)], regimes


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("pattern", ["late", "ended", "quarterly", "scattered"])
def test_a_channel_that_is_seldom_there_does_not_cost_the_other_its_rows(pattern, seed, float64):
    y, regimes = with_second_channel(pattern, seed)
    fit = jh.fit_hmm(y, order=1)
    found = fit.model.smooth(y)
    assert (bool(fit.converged), int(fit.n_rows)) == (True, 499)
    assert accuracy(found.probs, regimes) >= 0.98
    assert_allclose(fit.log_likelihood, found.log_likelihood, rtol=1e-8)
    assert float(jh.fit(fit.model, y, n_starts=1).log_likelihood) < fit.log_likelihood + 1e-3


def test_one_regime_has_the_maximum_and_the_errors_of_statsmodels(float64):
    rng = np.random.default_rng(0)
    truth = jh.HMM(jh.MarkovChain([[1.0]]), jh.Autoregression([1.0], [[0.8]], 2.0))
    y = np.array(truth.sample(jax.random.key(0), 400)[1][:, 0])
    y[1:][rng.random(399) < 0.5] = np.nan
    fit = jh.fit_hmm(y, 1, order=1)
    # Its first term is the density of row 0, on which ours is conditioned.
    peer = SARIMAX(y, order=(1, 0, 0), trend="c", loglikelihood_burn=1)
    peer = peer.fit(disp=False, method="nm", maxiter=5000, cov_type="approx")
    assert_allclose(fit.log_likelihood, peer.llf, atol=1e-4)
    assert_allclose(fit.model.emission.ar[0, 0], peer.params[1], atol=1e-3)
    assert_allclose(fit.standard_errors.emission.ar[0, 0], peer.bse[1], rtol=0.02)


def test_separate_and_traced_fits_are_the_plain_ones(float64):
    rng, _, whole = regimes_and_level(2, 200)
    y = np.stack([whole, np.where(rng.random(200) < 0.3, np.nan, whole)])[..., None]
    expected = [jh.fit_hmm(own, order=1).log_likelihood for own in y]
    assert_allclose(jh.fit_hmm(y, order=1, pool=False).log_likelihood, expected, atol=1e-3)
    traced = jax.jit(lambda y: jh.fit_hmm(y, order=1, family="gaussian").log_likelihood)
    assert_allclose([traced(own) for own in y], expected, atol=1e-3)


def test_hamiltons_form_and_student_noise_are_fitted_to_their_own_likelihood(float64):
    rng, regimes, y = regimes_and_level(3, 300)
    y[rng.random(300) < 0.3] = np.nan
    fit = jh.fit_hmm(y, order=2, form="hamilton", family="student")
    found = fit.model.smooth(y)
    assert fit.converged
    assert accuracy(found.probs, regimes) >= 0.95
    assert_allclose(fit.log_likelihood, found.log_likelihood, rtol=1e-8)


def test_gibbs_sampling_draws_the_missing_values():
    truth = jh.HMM(jh.MarkovChain([[1.0]]), jh.Autoregression([1.0], [[0.8]], 2.0))
    y = np.array(truth.sample(jax.random.key(0), 1000)[1][:, 0])
    y[np.arange(1000) % 3 > 0] = np.nan  # no value has its lag
    fit, drawn = jh.fit_hmm(y, 1, order=1), jh.fit_bayes(y, 1, order=1)
    assert (drawn.sampler, bool(drawn.converged)) == ("Gibbs", True)
    error = fit.standard_errors.emission.ar[0, 0]
    assert_allclose(drawn.draws.emission.ar.mean(), fit.model.emission.ar[0, 0], atol=error / 2)
    assert_allclose(drawn.draws.emission.ar.std(), error, rtol=0.2)


def test_the_posterior_counts_two_regimes_beside_a_channel_that_starts_late():
    y, regimes = with_second_channel("late", 0)
    fit = jh.fit_bayes(y, order=1)
    assert fit.model.n_regimes == 2
    assert accuracy(fit.probs, regimes) >= 0.98
