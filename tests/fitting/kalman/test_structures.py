"""`fit_kalman`, and the fit of any model on a user's `System`."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.models_kalman import Lam, staying

import jaxhmm as jh

NOISE = np.random.default_rng(0).normal(size=(60, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structure": "cycle"}, "must be one of 'free', 'factor'"),
        ({"structure": "trend"}, "has 2 channels"),
        ({"structure": "factor", "latent_dim": 3}, "latent_dim.* has no effect"),
        ({"structure": "factor", "quarterly": ["gdp"]}, "names 'gdp', but the channels are 0 to 1"),
        ({"latent_dim": 0}, "latent_dim"),
        ({"latent_dim": 100_000}, "only 120 values; lower `latent_dim`"),
        ({"structure": "factor", "error_order": 500}, "1,000 parameters.* lower `error_order`"),
    ],
)
def test_what_does_not_suit_the_structure_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        jh.fit_kalman(NOISE, **options)


@pytest.mark.slow
def test_drifting_coefficients_of_one_regime_have_the_maximum_that_statsmodels_finds(float64):
    structural = pytest.importorskip("statsmodels.tsa.statespace.structural")
    y = np.cumsum(NOISE[:, 0]) + 2 * NOISE[:, 1]
    peer = structural.UnobservedComponents(y, "local level", use_exact_diffuse=True).fit(disp=False)
    system = jh.fit_kalman(y, 1, "regression").model.system
    assert_allclose([system.sd[0] ** 2, system.step_sd[0] ** 2], peer.params, rtol=5e-3)


@pytest.mark.slow
def test_a_free_state_that_is_larger_than_the_row_finds_the_regimes():
    turns = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in (0.3, 1.2)]
    system = jh.LinearSystem(0.95 * np.array(turns), 0.1 * np.eye(2), [[1, 0]], [[0.1]])
    truth = jh.SwitchingKalman(staying(0.98, 0.98), system)
    regimes, y = truth.sample(jax.random.key(0), 1000)
    fit = jh.fit_kalman(y)
    right, best = (np.mean(model.smooth(y).regimes == regimes) for model in (fit.model, truth))
    assert max(right, 1 - right) > best - 0.03
    assert fit.log_likelihood > truth.log_likelihood(y)


@pytest.mark.slow
def test_lam_s_model_beats_its_published_values_as_a_user_s_system_and_as_a_trend(shared_data):
    levels = 100 * np.log(pd.read_csv(shared_data / "state-space/lam_gnp.csv").gnp[:152])
    rough = jh.SwitchingKalman(staying(0.8, 0.9), Lam([-0.5, 1], [0.5, 0], 1))
    fits = [jh.fit(rough, np.diff(levels), key=jax.random.key(seed)) for seed in range(6)]
    assert all(fit.converged and fit.log_likelihood > -219.349153 for fit in fits)
    trend = jh.fit_kalman(levels, structure="trend")
    assert_allclose(trend.log_likelihood, fits[0].log_likelihood, atol=1e-2)
    alternate = levels.where(levels.index % 2 == 0)  # so no row follows another
    fit = jh.fit_kalman(alternate, structure="trend")
    assert fit.log_likelihood >= trend.model.log_likelihood(alternate)


@pytest.mark.slow
def test_the_factor_dates_recessions_and_2020_takes_no_regime(shared_data):
    rows = pd.read_csv(shared_data / "state-space/indicators.csv")
    y = 100 * np.log(rows[["production", "income", "sales", "payrolls"]]).diff()[1:]
    truth = rows.recession[1:].to_numpy() == 1

    def scores(count):
        fit = jh.fit_kalman(y[:count], structure="factor")
        probs, own = np.asarray(fit.model.filter(y[:count]).probs[:, 0]), truth[:count]
        wins = stats.mannwhitneyu(probs[own], probs[~own]).statistic
        return wins / own.sum() / (~own).sum(), np.mean((probs - own) ** 2), fit.notices

    area, brier, notices = scores(np.sum(rows.month[1:] < "2020"))
    assert (area >= 0.96, brier < 0.065, notices) == (True, True, ())
    area, _, notices = scores(len(y))
    assert (area >= 0.95, notices[0].kind) == (True, "outliers")
