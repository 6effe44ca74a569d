"""Ordinary data on which a fit can converge to a wrong answer. Most share a shape."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh

Z = np.repeat([0, 1, 0, 1], 75)


def flips(rng, rows, stay):
    return np.cumsum(rng.random(rows) > stay) % 2


def accuracy(fit, y, regimes, **inputs):
    return np.mean(np.asarray(fit.model.smooth(y, **inputs).regimes) == regimes)


def says(fit, words):
    return any(words in notice for notice in fit.notices)


@pytest.mark.slow
@pytest.mark.parametrize("stay", [0.5, 0.8, 0.99])
@pytest.mark.parametrize("off", [0, 3.3])
def test_a_meter_is_off_or_on_in_every_row(stay, off):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        on = flips(rng, 2000, stay)
        y = np.where(on, 100 + 5 * rng.normal(size=2000), off)
        fit = jh.fit_hmm(y)
        assert fit.converged
        assert accuracy(fit, y, on) == 1
        assert_allclose(fit.model.emission.mean, [off, 100], atol=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("decimals", [1, 8])
def test_rainfall_keeps_its_dry_days(decimals):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        y = np.round(flips(rng, 2000, 0.8) * (0.1 + rng.gamma(1, 5, 2000)), decimals)
        assert accuracy(jh.fit_hmm(y), y, y > 0) > 0.99


@pytest.mark.parametrize("decimals", [1, 8])
def test_stale_prices_give_regimes_of_volatility(decimals):
    rng = np.random.default_rng(0)
    regimes = flips(rng, 2000, 0.99)
    y = np.round(rng.normal(size=2000) * (1 + 3 * regimes), decimals) * (rng.random(2000) > 0.3)
    fit = jh.fit_hmm(y)
    assert accuracy(fit, y, regimes) > 0.95
    assert_allclose(fit.model.emission.zero, 0.3, atol=0.06)
    assert says(fit, "is exactly 0 in")
    assert_allclose(fit.model.log_likelihood(y), fit.log_likelihood, rtol=1e-5)


@pytest.mark.slow
def test_a_sensor_that_saturates_at_both_ends_keeps_its_regimes():
    rng = np.random.default_rng(0)
    regimes = flips(rng, 2000, 0.97)
    y = np.clip(97 + 2.5 * regimes + rng.normal(size=2000), 96.1, 99.9)
    assert accuracy(jh.fit_hmm(y), y, regimes) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("levels", [(10, 20, 40), (0, 1, 2), (-0.3, 1e-3, 7)])
def test_exact_levels_are_the_regimes(levels):
    for regimes in (np.arange(300) % 3, np.where(np.arange(300) == 50, 1, np.arange(300) // 100)):
        fit = jh.fit_hmm(y := np.take(levels, regimes), 3, sort_by="level")
        assert fit.converged
        assert accuracy(fit, y, regimes) == 1
        assert_allclose(fit.model.emission.mean, levels, atol=1e-6)


@pytest.mark.slow
def test_rounding_bounds_the_noise():
    rng = np.random.default_rng(0)
    y = np.round(1.5 * Z + 0.5 * rng.normal(size=300))
    fit = jh.fit_hmm(y)
    assert accuracy(fit, y, Z) > 0.98
    assert np.min(fit.model.emission.sd) > 12**-0.5


@pytest.mark.slow
@pytest.mark.parametrize("values", [(-1, 1), (3.5, 220)])
def test_any_two_values_fit_as_zero_and_one_do(values):
    flags = np.random.default_rng(0).random(300) < np.where(Z, 0.85, 0.1)
    plain, fit = jh.fit_hmm(flags), jh.fit_hmm(y := np.take(values, flags))
    assert_allclose(fit.log_likelihood, plain.log_likelihood, atol=1e-3)
    assert_allclose(fit.model.smooth(y).probs, plain.model.smooth(flags).probs, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_flag_beside_a_measurement_does_not_take_over(seed):
    rng = np.random.default_rng(seed)
    y = np.column_stack([4 * Z + rng.normal(size=300), rng.random(300) < np.where(Z, 0.6, 0.02)])
    assert accuracy(jh.fit_hmm(y), y, Z) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_nearly_collinear_channels_fit_as_their_difference_does(x64):
    rng = np.random.default_rng(0)
    spread, common = 0.001 * (4 * Z + rng.normal(size=300)), 100 + 10 * rng.normal(size=300)
    quotes = np.column_stack([common, common + spread])
    with jax.enable_x64(x64):
        fit, apart = jh.fit_hmm(quotes), jh.fit_hmm(np.column_stack([common, spread]))
        assert_allclose(fit.log_likelihood, apart.log_likelihood, atol=1e-2)
        assert_allclose(fit.model.log_likelihood(quotes), fit.log_likelihood, atol=0.5)
        assert abs(accuracy(fit, quotes, Z) - 0.5) > 0.49
        assert fit.converged
        assert not fit.notices
        errors = np.asarray(fit.standard_errors.emission.mean)[:, 0]
        assert_allclose(errors, 10 / np.sqrt(150), rtol=0.2)


def long_series(rng, means, rows=100_000):
    regimes = np.cumsum(rng.random(rows) > 0.99) % len(means)
    return regimes, np.take(means, regimes) + rng.normal(size=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "known"), [(0, np.s_[:1000]), (1, np.s_[60_123:60_800]), (2, np.s_[7::9000])]
)
def test_labels_number_the_regimes_of_a_long_series(seed, known):
    rng = np.random.default_rng(seed)
    regimes, y = long_series(rng, rng.permutation([0, 2, 4]))
    labels = np.full(len(y), -1)
    labels[known] = regimes[known]
    assert accuracy(jh.fit_hmm(y, 3, labels=labels), y, regimes) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "rows", "level", "sd"),
    [(49_000, 1000, 8, 1), (3_000, 60, -5, 1), (70_100, 200, 1.5, 6)],
)
def test_a_rare_episode_in_a_long_series_gets_its_regime(first, rows, level, sd):
    rng = np.random.default_rng(first)
    y = long_series(rng, [0, 3])[1]
    y[first : first + rows] = level + sd * rng.normal(size=rows)
    fit = jh.fit_hmm(y, 3)
    assert_allclose(np.min(fit.occupancy), rows, rtol=0.1)


@pytest.mark.slow
def test_one_regime_is_said_to_do_as_well_exactly_when_its_bic_does():
    spoke = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        sd = np.array([1, 1 + 2 * rng.random() ** 2, 1 + 8 * rng.random() ** 6])
        y = rng.normal(size=300) * sd[np.arange(300) // 50 % 3]
        fit, one = jh.fit_hmm(y, 3, n_starts=7), jh.fit_hmm(y, 1)
        spoke.append(says(fit, "one does as well"))
        assert spoke[-1] == (one.bic <= fit.bic), seed
    assert 30 < sum(spoke) < 170


@pytest.mark.slow
def test_clean_data_with_clear_regimes_get_no_notice():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        y = rng.uniform(2.5, 9) * Z + rng.normal(size=300) * np.where(Z, rng.uniform(0.3, 1.5), 1)
        y = 10 ** rng.uniform(-4, 4) * np.round(y + rng.normal(), rng.choice([1, 2, 9]))
        fit = jh.fit_hmm(y)
        assert (bool(fit.converged), fit.notices) == (True, ()), seed


@pytest.mark.slow
def test_a_channel_whose_values_all_serve_as_lags_is_refused_by_name():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["cpi", "gdp"])
    table.loc[table.index != 200, "gdp"] = np.nan
    with pytest.raises(jh.InputError, match="'gdp' has no value whose lags") as caught:
        jh.fit_hmm(table, order=1)
    assert caught.value.column == "gdp"


@pytest.mark.slow
def test_regressors_and_covariates_that_add_nothing_are_not_counted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 4 * Z + x + rng.normal(size=300)
    for exog in (np.column_stack([x, 2 * x + 1]), np.column_stack([x, np.ones(300)])):
        fit = jh.fit_hmm(y, exog=exog)
        assert fit.n_params == 8
        assert says(fit, "adds nothing")
    assert jh.fit_hmm(y, exog=np.column_stack([x, x**2])).n_params == 10


def test_a_notice_names_the_date_of_an_outlier():
    y = 4 * Z + np.random.default_rng(0).normal(size=300)
    y[40] = 1e5
    fit = jh.fit_hmm(pd.Series(y, pd.date_range("2020-01-01", periods=300)))
    assert says(fit, "2020-02-10")


@pytest.mark.slow
def test_a_list_is_padded_in_proportion_to_its_rows():
    rng = np.random.default_rng(0)
    parts = [4 * Z[60:110] + rng.normal(size=50) for _ in range(200)]
    parts.insert(7, 4 * np.resize(Z, 5000) + rng.normal(size=5000))
    fit = jh.fit_hmm(parts, initial="free")
    assert sum(batch.rows.y.size for batch in fit.rows.batches) < 2 * 15_000
    assert_allclose(fit.log_likelihood, sum(fit.model.log_likelihood(parts)), rtol=1e-5)
    assert_allclose(fit.model.emission.mean, [0, 4], atol=0.05)


@pytest.mark.slow
def test_separate_fits_of_unequal_series_come_back_in_order():
    rng = np.random.default_rng(0)
    parts = [
        level + 4 * np.resize(Z, rows) + rng.normal(size=rows)
        for level, rows in [(0, 300), (10, 9000), (20, 290)]
    ]
    parts[2] = np.where(rng.random(290) < 0.2, 0, parts[2])
    fits = jh.fit_hmm(parts, pool=False)
    assert_allclose(fits.model.emission.mean[:, 0], [0, 10, 20], atol=0.3)
    assert_array_equal(np.asarray(fits.model.emission.zero).any(1), [False, False, True])
    assert_allclose(fits.model.log_likelihood(parts), fits.log_likelihood, rtol=1e-5)
    assert_allclose(fits[2].standard_errors.emission.mean, 120**-0.5, rtol=0.3)
