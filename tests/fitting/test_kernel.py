import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.models_kernel import autoregression, noisy, runs

import jaxhmm as jh

EMISSION = autoregression(2)
FRAMES = [pd.DataFrame({"rate": noisy(runs(2, rows, 40), rows)}) for rows in (420, 500)]


def fitted(frames=FRAMES, **options):
    return jh.fit_kernel(frames, EMISSION, method="adaptive", window=200, **options)


@pytest.mark.slow
def test_poor_bandwidths_are_tuned_and_the_pooled_likelihood_is_reported():
    fit = fitted(bandwidth=[2.0, 0.1, 1.0])
    assert fit.tuned
    assert fit.model.bandwidth[1] > 0.3
    each = [result.log_likelihood for result in fit.model.filter(FRAMES)]
    assert_allclose(fit.log_likelihood, sum(each), rtol=1e-5)
    assert fit.model.columns == ("rate",)
    assert "are tuned" in fit.summary()


@pytest.mark.parametrize("frames", [FRAMES, [frame * np.nan for frame in FRAMES]])
def test_defaults_are_kept_where_the_data_show_no_gain(frames):
    fit = fitted(frames)
    assert_array_equal(fit.model.bandwidth, jh.KernelHMM(EMISSION, "adaptive").bandwidth)
    assert fit.converged
    assert "keep their starting values" in fit.summary()


@pytest.mark.parametrize(
    ("rows", "value"),
    [([0, 200, -1], 1e6), (slice(10, 400), np.nan), (slice(300), 0.75), (slice(0, None, 3), 0)],
    ids=["outliers", "gap", "stuck", "zeros"],
)
def test_hard_rows_do_not_stop_the_search(rows, value):
    hard = FRAMES[0].copy()
    hard.iloc[rows] = value
    fit = fitted([hard, FRAMES[1]], bandwidth=[2.0, 0.1, 1.0])
    assert fit.gain != 0
    assert np.isfinite([fit.gain, fit.log_likelihood, *fit.model.bandwidth]).all()


@pytest.mark.slow
def test_the_size_of_an_outlier_does_not_change_the_gain():
    def gain(size):
        hard = FRAMES[0].copy()
        hard.iloc[-1] = size
        return fitted([hard, FRAMES[1]], bandwidth=[2.0, 0.1, 1.0]).gain

    assert_allclose(gain(1e15), gain(1e3), rtol=1e-3)


def test_a_bad_series_is_named():
    bad = FRAMES[1].copy()
    bad.iloc[3] = np.inf
    with pytest.raises(ValueError, match=r"Row 3.* of `y` in series 1 is infinite"):
        fitted([FRAMES[0], bad])
