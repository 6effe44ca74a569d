"""A fit depends on nothing outside it: not on the caller's arrays, other series or their names."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh

Z = np.repeat([0, 1, 0, 1], 75)
BATCH = (4 * Z + np.random.default_rng(0).normal(size=(7, 300)))[..., None]
Y = BATCH[0, :, 0]


@pytest.mark.slow
@pytest.mark.parametrize("form", [lambda a: a, list, lambda a: a[0], lambda a: pd.DataFrame(a[0])])
def test_arrays_that_are_overwritten_after_the_fit_leave_its_standard_errors(form):
    def fitted(spoil):
        y, exog = BATCH[:2].copy(), BATCH[2:4, ::-1].copy()
        fit = jh.fit_hmm(form(y), exog=form(exog), n_starts=2)
        if spoil:
            y[:], exog[:] = 2 * y[:, ::-1], 0
        return fit.covariance()

    assert_array_equal(fitted(spoil=True), fitted(spoil=False))


@pytest.mark.slow
def test_rows_that_are_overwritten_after_a_forecast_leave_its_quantiles():
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
    for shape in [(300,), (1, 512, 1), (2, 300, 1)]:
        y = np.resize(Y, shape).astype(np.float32)
        expected, found = model.one_step(y).quantiles([0.1]), model.one_step(y)
        y[:] = 0
        assert_array_equal(found.quantiles([0.1]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("twin", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_of_any_result_works_as_the_original_does(twin):
    batch = jh.fit_hmm(BATCH, pool=False)
    assert twin(batch)[3].summary() == batch[3].summary()
    tied = jh.fit_hmm(Y, tied=[("chain.transition[0, 0]", "chain.transition[1, 1]")])
    text = tied.summary()  # so that it has cached its coordinates
    assert twin(tied).summary() == text and twin(tied).params == tied.params
    noisy = jh.fit_hmm(np.where(np.arange(300) == 9, 1e4, Y))
    assert [notice.kind for notice in twin(noisy).notices] == ["outliers", "criteria"]
    ahead = tied.model.forecast(Y, 2)
    assert_array_equal(twin(ahead).quantiles([0.1]), ahead.quantiles([0.1]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MOSAIC", "weak prior"])
def test_no_columns_name_hides_a_notice_from_a_bayesian_fit(name):
    table = pd.DataFrame({"y": Y, name: np.ones(300)})
    table.loc[9, "y"] = 1e4
    kinds = [notice.kind for notice in jh.fit_bayes(table, 2, n_draws=100, n_warmup=20).notices]
    assert "constant_channel" in kinds and "outliers" in kinds and "criteria" not in kinds


@pytest.mark.slow
def test_an_explosive_autoregression_is_named_inside_a_product():
    rng, y = np.random.default_rng(0), np.ones(300)
    for t in range(1, 300):
        y[t] = (1.04 if Z[t] else 0.5) * y[t - 1] + rng.normal()
    fit = jh.fit_hmm(np.c_[y, rng.poisson(1 + 9 * Z)], order=1, family=["gaussian", "poisson"])
    assert "explosive" in [notice.kind for notice in fit.notices]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "family"),
    [
        (lambda y: y + 1e8, "gaussian"),
        (lambda y: y * 1e-4 - 3e4, "gaussian"),
        (lambda y: np.where(y > 12, np.inf, y), "gaussian"),
        (lambda y: np.where(y == y.max(), np.inf, y), "gaussian"),
        (lambda y: 0 * y + np.nan, "gaussian"),
        (lambda y: y - 10, "gamma"),
        (lambda y: y + 0.5, "poisson"),
    ],
)
def test_a_series_that_cannot_be_fitted_fails_alone(spoil, family):
    clean = np.round(BATCH + 10) if family == "poisson" else BATCH + 10
    batch = np.concatenate([clean[:3], spoil(clean[3:4]), clean[4:]])
    fits, expected = (jh.fit_hmm(y, 2, family=family, pool=False) for y in (batch, clean))
    assert_array_equal(fits.converged, others := np.arange(7) != 3)
    assert_allclose(fits.log_likelihood[others], expected.log_likelihood[others], rtol=1e-6)
    assert "series 3 " in {notice.kind: notice for notice in fits.notices}["not_converged"]


def test_a_batch_says_which_series_its_precision_cannot_resolve():
    notices = jh.fit_hmm(BATCH + 1e8 * (np.arange(7) == 5)[:, None, None], pool=False).notices
    assert notices[1].kind == "precision" and "Series 5" in notices[1] and "float64" in notices[1]


@pytest.mark.slow
def test_a_batch_names_an_impossible_value_and_is_refused_if_every_series_has_one():
    batch = BATCH + 10
    batch[3, 8] = -1
    notice = jh.fit_hmm(batch, family="gamma", pool=False).notices[0]
    assert notice.kind == "impossible" and "Row 8" in notice and "series 3 is -1" in notice
    with pytest.raises(jh.InputError, match="not positive"):
        jh.fit_hmm(BATCH, family="gamma", pool=False)
