"""Fits of a `Garch`."""

import itertools

import jax
import numpy as np
import pytest
from arch import arch_model
from arch.data import nasdaq, sp500
from numpy.testing import assert_allclose

import jaxhmm as jh

OPTIONS = {"n_regimes": 1, "family": "skew_student", "volatility": "gjr"}
FIELDS = ["mean", "omega", "alpha", "gamma", "beta", "dof", "skew"]  # in `arch`'s order


def drawn(alpha, gamma, seed):
    truth = jh.Garch([0.05], [alpha], [0.85], [gamma], [0.1], [7], [-0.2])
    model = jh.HMM(jh.MarkovChain([[1.0]]), truth)
    return np.asarray(model.sample(jax.random.key(seed), 2000)[1], float)


@pytest.mark.slow
def test_one_regime_agrees_with_arch_in_any_units_and_stays_stationary():
    # The second has the leverage of a volatility index: only rises count.
    y = [drawn(0.03, 0.15, 0), drawn(0.2, -0.2, 1)]
    growing = y[0] * np.exp(np.linspace(0, 6, 2000))[:, None]
    fits = jh.fit_hmm([*y, 1e-4 * y[0] + 0.01, growing], pool=False, **OPTIONS)
    emission = fits.model.emission
    found = np.hstack([getattr(emission, name) for name in FIELDS])
    assert np.all(fits.converged)
    for number, series in enumerate(y):
        peer = arch_model(series[:, 0], o=1, dist="skewt").fit(disp="off", cov_type="classic")
        assert np.all(np.abs(found[number] - peer.params) < 0.25 * peer.std_err)
    assert_allclose(found[2, 1:], found[0, 1:] * [1e-8, 1, 1, 1, 1, 1], rtol=0.01)
    assert np.all(emission.alpha + emission.gamma >= 0) and fits[3].model.emission.persistence < 1
    assert_allclose(fits[0].model.log_likelihood(y[0]), fits.log_likelihood[0], rtol=1e-5)


@pytest.mark.slow
def test_lags_and_regressors_agree_with_arch_on_each_channel_in_any_units():
    x = np.random.default_rng(0).normal(3, 2, size=(2000, 1))
    # The second channel is all but a random walk.
    slopes = {"ar": [[[0.5, -0.2], [1.2, -0.201]]], "exog": [[[0.4], [-0.02]]]}
    truth = jh.Garch([[0.05, 0.1]], 0.1, 0.8, mean=0.3, **slopes)
    y = jh.HMM(jh.MarkovChain([[1.0]]), truth).sample(jax.random.key(0), 2000, exog=x)[1]
    y = np.asarray(y, float)
    options = {"order": 2, "volatility": "garch", "pool": False}
    fits = jh.fit_hmm([y, 1e-3 * y + 1], 1, exog=[x, 100 * x - 7], **options)
    assert np.all(fits.converged)
    names = "mean", "ar", "exog", "omega", "alpha", "beta"
    found, errors = (
        np.hstack([np.reshape(getattr(each.emission, name), (2, -1)) for name in names])
        for each in (fits[0].model, fits[0].standard_errors)
    )
    for channel in range(2):
        peer = arch_model(y[:, channel], x, mean="ARX", lags=2, rescale=False)
        peer = peer.fit(disp="off", cov_type="classic", tol=1e-10)
        assert np.all(np.abs(found[channel] - peer.params) < 0.25 * peer.std_err)
        assert_allclose(errors[channel], peer.std_err, rtol=0.1)
    assert_allclose(fits.model.emission.ar[1], fits.model.emission.ar[0], atol=1e-3)
    assert_allclose(np.diff(fits.log_likelihood), 2 * 1998 * np.log(1e3), atol=0.02)
    assert_allclose(fits[0].model.log_likelihood(y, exog=x), fits.log_likelihood[0], rtol=1e-5)
    assert "lag 2 of channel 1" in fits[0].summary()


@pytest.mark.slow
def test_regimes_near_a_unit_root_are_numbered_by_how_calm_their_own_rows_are():
    misled = []
    for index, first in itertools.product((nasdaq, sp500), (0, 2000)):
        y = 100 * np.diff(np.log(index.load()["Adj Close"]))[first : first + 1000]
        fit = jh.fit_hmm(y, volatility="gjr", n_starts=4)
        emission, probs = fit.model.emission, np.asarray(fit.model.smooth(y).probs)[1:]
        calm, wild = np.sum(probs * (y[1:, None] - emission.mean) ** 2, 0) / probs.sum(0)
        assert fit.by_variance and calm < wild
        misled.append(emission.long_run_variance[0] > emission.long_run_variance[1])
    assert any(misled)
    shifted = np.random.default_rng(0).normal(size=1000) + 5 * (np.arange(1000) // 50 % 2)
    fit = jh.fit_hmm(shifted, volatility="gjr", n_starts=4)
    assert not fit.by_variance and np.diff(fit.model.emission.mean) > 4


@pytest.mark.parametrize("options", [{"covariance": "full"}, {"family": "poisson"}])
def test_an_option_that_a_variance_model_lacks_is_refused(options):
    with pytest.raises(jh.InputError, match="has no meaning"):
        jh.fit_hmm(np.arange(50.0), **OPTIONS | options)
