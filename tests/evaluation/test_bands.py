"""Bands on impulse responses."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.api import VAR

import jaxhmm as jh

EDGE = 1.959964


@pytest.mark.slow
def test_one_regime_has_the_bands_of_statsmodels_in_numbers_and_in_the_figure():
    ar = [[[[0.5, 0.2], [-0.3, 0.4]], [[-0.2, 0.0], [0.1, 0.2]]]]
    truth = jh.Autoregression([[1.0, 0.0]], ar, cov=[[[1.0, 0.6], [0.6, 4.0]]])
    y = np.asarray(jh.HMM(jh.MarkovChain([[1.0]]), truth).sample(jax.random.key(0), 2000)[1], float)
    fit, peer = jh.fit_hmm(y, 1, order=2), VAR(y).fit(2).irf(5)
    for orthogonal in (False, True):
        responses, low, high = jh.impulse_response_bands(fit, 6, orthogonal=orthogonal)
        # statsmodels divides the noise's squares by 1,993 rows, and not by 1,998.
        assert_allclose(responses[0], peer.orth_irfs if orthogonal else peer.irfs, 2e-3, 1e-5)
        for margin in (high - responses, responses - low):
            assert_allclose(margin[0], EDGE * peer.stderr(orth=orthogonal), 5e-3, 1e-6)
    drawn = jh.plot.impulse_responses(fit, 6, orthogonal=True).axes[1].collections[0]
    ends = np.r_[low[0, :, 0, 1], high[0, :, 0, 1]]
    assert_allclose(np.unique(drawn.get_paths()[0].vertices[:, 1]), np.unique(ends))
    assert not jh.plot.impulse_responses(fit, 6, level=None).axes[1].collections


@pytest.mark.slow
def test_switching_bands_count_the_chain_s_uncertainty_and_agree_with_a_posterior_s():
    truth = jh.Autoregression([0.0, 0.0], [[0.8], [-0.5]], sd=[0.5, 1.0])
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]]), truth)
    y = np.asarray(model.sample(jax.random.key(0), 1000)[1])
    fit = jh.fit_hmm(y, order=1)
    responses, low, high = jh.impulse_response_bands(fit, 3)
    # A row later, regime 0's response is its chance of each regime times that regime's lag.
    stay, (own, other) = fit.model.chain.transition[0, 0], np.ravel(fit.model.emission.ar)
    slopes = {"emission.ar[0, 0]": stay, "emission.ar[1, 0]": 1 - stay}
    slopes |= {"chain.transition[0, 0]": own - other, "chain.transition[0, 1]": other - own}
    gradient = np.array([slopes.get(name, 0) for name in fit.params])
    error = np.sqrt(gradient @ fit.covariance() @ gradient)
    assert_allclose((high - responses)[0, 1], EDGE * error, rtol=1e-3)
    drawn = jh.impulse_response_bands(jh.fit_bayes(y, 2, order=1), 3)
    assert_allclose(drawn.high - drawn.low, high - low, rtol=0.2)
    assert_allclose(drawn.low, low, atol=0.03)
    with pytest.raises(jh.InputError, match="between 0 and 1"):
        jh.impulse_response_bands(fit, 3, level=95)
    with pytest.raises(jh.InputError, match="not a HMM"):
        jh.impulse_response_bands(fit.model, 3)
