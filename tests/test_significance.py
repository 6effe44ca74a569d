"""The backtest of shortfalls, and Diebold and Mariano's test. All in float32."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.regression.linear_model import OLS

import jaxhmm as jh

Q = 0.025


def student_tail(dof):
    edge = stats.t.ppf(Q, dof)
    return edge, -(dof + edge**2) / (dof - 1) * stats.t.pdf(edge, dof) / Q


@pytest.mark.parametrize(("rows", "level"), [(500, 0), (200_000, 50)])
def test_the_shortfall_test_is_of_nolde_and_ziegel_s_function(rows, level):
    rng = np.random.default_rng(0)
    scale = np.exp(np.sin(np.arange(rows) / 30))
    y, edge, mean = (
        (level + scale * each).astype(np.float32).astype(float)
        for each in (rng.standard_t(5, rows), *student_tail(5))
    )
    y[3], mean[8] = np.nan, np.nan
    found = jh.metrics.shortfall_test(y, edge, mean, Q)
    identification = mean - edge + (y <= edge) * (edge - y) / Q
    ratios = 1 + (identification / (edge - mean))[np.isfinite(identification)]
    statistic = np.log(ratios.mean()) * ratios.mean() / stats.sem(ratios)
    assert (found.rows, found.breaches) == (rows - 2, np.sum(ratios > 1e-9))
    assert_allclose(found[2:], [ratios.mean(), statistic, stats.norm.sf(statistic)], atol=1e-4)


def test_right_shortfalls_are_seldom_rejected_and_thin_tails_mostly_are():
    y = np.random.default_rng(0).standard_t(4, (2000, 1000, 1))
    edge, mean = (np.full(y.shape, each) for each in student_tail(4))
    assert 0.03 < np.mean(jh.metrics.shortfall_test(y, edge, mean, Q).p_value < 0.05) < 0.07
    # The quantile is right, so no count of breaches could tell. The tail beyond it is Gaussian.
    thin = edge * stats.norm.pdf(stats.norm.ppf(Q)) / Q / -stats.norm.ppf(Q)
    assert np.mean(jh.metrics.shortfall_test(y, edge, thin, Q).p_value < 0.05) > 0.75


def test_shortfalls_with_no_breach_no_room_or_the_wrong_side():
    y, ones = np.array([0.0, 3.0, 1.0, 2.0]), np.ones(4)
    given = [(-ones, -2 * ones), (ones, ones), (ones, 2 * ones), (0 * ones, 0 * ones)]
    found = jh.metrics.shortfall_test([y] * 4, *map(list, zip(*given, strict=True)), 0.1)
    assert_array_equal(found.ratio, [0, np.inf, np.nan, np.nan])
    assert_array_equal(found.p_value, [1, 0, np.nan, np.nan])
    with pytest.raises(jh.InputError, match="`shortfall` has shape"):
        jh.metrics.shortfall_test(y, ones, ones[:3], 0.1)


@pytest.mark.parametrize(
    ("rows", "lags", "used", "unit"), [(1000, None, 10, 1), (1001, None, 11, 1e-25), (90, 0, 0, 1)]
)
def test_diebold_and_mariano_s_statistic_is_a_regression_s_with_newey_west(rows, lags, used, unit):
    noise = np.random.default_rng(0).normal(size=(2, rows + 1))
    first, second = 1e4 + (noise[:, 1:] + noise[:, :-1]) ** 2
    peer = OLS(first - second, np.ones(rows)).fit(cov_type="HAC", cov_kwds={"maxlags": used})
    late = (unit * np.r_[np.full(7, np.nan), each] for each in (first, second))
    found = jh.metrics.diebold_mariano(*late, lags)
    expected = np.r_[rows, unit * peer.params, peer.tvalues, peer.pvalues]
    assert_allclose(found, expected, rtol=1e-4)


def test_equally_good_forecasts_are_seldom_told_apart_even_under_jit():
    noise = np.random.default_rng(0).normal(size=(2, 2000, 501))
    losses = (noise[..., 1:] + 0.8 * noise[..., :-1]) ** 2
    assert 0.035 < np.mean(jax.jit(jh.metrics.diebold_mariano)(*losses).p_value < 0.05) < 0.075


def test_a_forecast_is_as_good_as_itself_and_rows_must_match():
    losses = [np.arange(5.0), np.arange(9.0)]
    assert_array_equal(jh.metrics.diebold_mariano(losses, losses).p_value, [1, 1])
    with pytest.raises(jh.InputError, match="the same series"):
        jh.metrics.diebold_mariano(*losses)
