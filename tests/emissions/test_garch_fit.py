"""Fits of one regime, which are quick to compile."""

import jax
import numpy as np
import pytest
from arch import arch_model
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


@pytest.mark.parametrize(
    "options", [{"order": 1}, {"exog": np.arange(50.0)}, {"family": "poisson"}]
)
def test_an_option_that_a_variance_model_lacks_is_refused(options):
    with pytest.raises(jh.InputError, match="has no meaning"):
        jh.fit_hmm(np.arange(50.0), **OPTIONS | options)
