import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxhmm as jh

NOISE = np.random.default_rng(0).normal(size=100)


@pytest.mark.slow
def test_the_statistic_is_twice_the_gain_over_one_gaussian_and_only_regimes_make_it_rare():
    y = np.repeat([0, 3, 0, 3], 25) + NOISE
    found = jh.likelihood_ratio_test(y, n_samples=19)
    gain = found.alternative.model.log_likelihood(y) - stats.norm.logpdf(y, y.mean(), y.std()).sum()
    assert_allclose(found.statistic, 2 * gain, rtol=1e-4)
    assert found.p_value == 0.05 and found.samples.shape == (19,)
    plain = jh.likelihood_ratio_test(NOISE, n_samples=19)
    assert plain.p_value == (1 + np.sum(plain.samples >= plain.statistic)) / 20 > 0.1
    # One Gaussian's parameters do not matter to the statistic, so the same draws give the same.
    assert_allclose(np.median(plain.samples), np.median(found.samples), rtol=0.05)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (NOISE, {"n_regimes": 1}, "at least 2"),
        ([NOISE, NOISE], {}, "one series"),
        (NOISE, {"family": jh.Gaussian([0, 1], 1)}, "fixes the number"),
    ],
)
def test_what_cannot_be_tested_is_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        jh.likelihood_ratio_test(y, **options)
