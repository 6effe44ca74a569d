"""Every walk here pads to 256 rows and has three series or one, so that few graphs compile."""

import logging
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxhmm as jh
from jaxhmm.evaluation.backtest.refits import Refitter
from jaxhmm.inputs import series

ROWS, FIRST, STEP = 250, 100, 30
REGIMES = np.arange(ROWS) // 20 % 2
NOISE = np.random.default_rng(0).normal(size=(3, ROWS))
SERIES = (2.5 * REGIMES + NOISE * (1 + 0.3 * REGIMES))[..., None]
SERIES[0, [50, 140]] = np.nan
START = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([2.0, 0.0], sd=[1.0, 1.0]))


def walk(y, **options):
    return jh.walk_forward(y, FIRST, STEP, **options)


@pytest.fixture(scope="module")
def walked():
    return walk(SERIES)


def plain_filter(numbers, y):
    leave = special.expit(numbers[:2])
    transition = np.array([[1 - leave[0], leave[0]], [leave[1], 1 - leave[1]]])
    densities = np.nan_to_num(stats.norm.pdf(y, numbers[2:4], np.exp(numbers[4:])), nan=1)
    prior, probs, terms = leave[::-1] / leave.sum(), [], []
    for density in densities:
        terms.append(prior @ density)
        probs.append(prior * density / terms[-1])
        prior = probs[-1] @ transition
    return np.array(probs), np.log(terms)


@pytest.mark.parametrize("window", [None, 120])
def test_each_block_is_the_filter_of_the_maximum_likelihood_on_its_past(walked, window):
    found, y = walked if window is None else walk(SERIES, window=window), SERIES[0]
    for now in (100, 160, 220):
        start = max(0, now - (window or now))
        best = optimize.minimize(
            lambda numbers, past: -plain_filter(numbers, past)[1].sum(),
            [-3, -3, 0, 2.5, 0, 0],
            args=(y[start:now],),
        )
        probs, terms = plain_filter(best.x, y[start : now + STEP])
        assert_allclose(found.probs[0, now : now + STEP], probs[-STEP:], atol=2e-3)
        assert_allclose(found.log_predictive[0, now : now + STEP], terms[-STEP:], atol=5e-3)


def test_training_rows_have_no_estimate_and_the_rest_say_when_their_model_was_fitted(walked):
    assert_array_equal(walked.regimes[:, :FIRST], -1)
    assert_array_equal(walked.log_predictive[:, :FIRST], 0)
    assert_array_equal(
        walked.fitted_at[0], np.repeat([-1, 100, 130, 160, 190, 220], [100, *[30] * 5])
    )
    assert_allclose(walked.log_likelihood, walked.log_predictive.sum(1), rtol=1e-6)


@pytest.mark.parametrize("row", [100, 131, 219, 220])
def test_changing_later_rows_changes_no_earlier_row(walked, row):
    changed = SERIES.copy()
    changed[:, row:] = 1 + 1.5 * changed[:, row:][:, ::-1]
    found = walk(changed)
    assert_array_equal(found.probs[:, :row], walked.probs[:, :row])
    assert_array_equal(found.log_predictive[:, :row], walked.log_predictive[:, :row])
    assert np.all(found.log_predictive[:, row] != walked.log_predictive[:, row])


def test_a_list_of_other_lengths_agrees_and_compiles_nothing_new(walked, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        found = jh.walk_forward([SERIES[0, :171], SERIES[1, :90], SERIES[2, :240]], FIRST, STEP)
    assert not any("Compiling" in record.message for record in caplog.records)
    assert_allclose(found[0].probs, walked.probs[0, :171], atol=1e-5)
    assert_allclose(found[2].probs, walked.probs[2, :240], atol=1e-5)
    assert found[1].status != 0 and found[1].probs.shape == (90, 2)


def test_a_bad_series_spoils_no_other_and_one_that_starts_late_is_waited_for(walked):
    y = SERIES.copy()
    y[1, 200], y[2, :110] = np.inf, np.nan
    found = walk(y)
    assert_array_equal(found.status, [0, jh.Status.INFINITE, 0])
    assert_allclose(found.probs[0], walked.probs[0], atol=1e-5)
    assert_array_equal(found.regimes[1], -1)
    assert_array_equal(found.regimes[2, :130], -1)
    assert np.mean(found.regimes[2, 160:] != REGIMES[160:]) < 0.1


def test_regimes_keep_their_numbers_when_their_levels_cross():
    # Sorting by level, as each new search does, would swap them.
    level = np.where(REGIMES, np.linspace(14, -14, ROWS), 0)
    y = (level + NOISE * np.where(REGIMES, 4, 0.2))[..., None]
    found = walk(y, window=120)
    assert np.all(jh.metrics.error_rate(REGIMES, found) < 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lost a regime")
def test_a_regime_that_first_appears_after_the_training_rows_is_found():
    regimes = np.where(np.arange(ROWS) < 110, 0, REGIMES)
    found = walk((5 * regimes + NOISE)[..., None])
    late = np.where(np.arange(ROWS) < 190, -1, regimes)
    assert np.all(jh.metrics.error_rate(late, found, relabel=True) < 0.05)


@pytest.mark.slow
def test_refits_go_on_after_an_outlier_as_if_it_were_missing():
    y, blank = SERIES.copy(), SERIES.copy()
    y[0, 150], blank[0, 150] = 1e6, np.nan
    found = walk(y)
    np.testing.assert_array_equal(found.fitted_at, walk(blank).fitted_at)
    np.testing.assert_allclose(found.probs[0, 170:], walk(blank).probs[0, 170:], atol=1e-3)


def test_a_refit_that_collapses_leaves_the_last_model_in_use():
    y = SERIES.copy()
    y[0, 131::4] = -40
    with pytest.warns(RuntimeWarning, match="3 of 12 refits"):
        found = walk(y)
    assert found.fitted_at[0, -1] == 130


@pytest.mark.slow
def test_a_start_gives_the_numbering_and_labels_are_not_seen_before_their_row():
    index = pd.date_range("2020-01-01", periods=ROWS)
    y = pd.Series(SERIES[0, :, 0], index)
    labels = pd.Series(np.array(["high", "low"])[1 - REGIMES], index)
    start = START.replace(regime_names=("high", "low"))
    found = walk(y, start=start, labels=labels)
    assert 0 < jh.metrics.error_rate(labels, found) < 0.15
    assert found.to_frame(like=y).index.equals(index)
    labels.iloc[190:] = "low"
    assert_array_equal(walk(y, start=start, labels=labels).probs[:220], found.probs[:220])
    y.iloc[230] = np.inf
    with pytest.raises(ValueError, match=r"Row 230 \(2020-08-18\) of `y` is infinite"):
        walk(y, start=start, labels=labels)
    with pytest.raises(ValueError, match="No window of `y` can support 2 regimes"):
        walk(y * np.nan, start=start, labels=labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`min_train` is 500, but `y` has only 250 rows"),
        ({"min_train": 0}, "`min_train` must be"),
        ({"refit_every": 2.5}, "`refit_every` must be"),
        ({"window": -1}, "`window` must be"),
        ({"pool": True}, "by itself"),
        ({"min_train": 100, "family": "normal"}, "`family` is 'normal'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jh.walk_forward(SERIES, **options)


def test_each_row_is_forecast_by_the_model_then_in_use(walked):
    forecast, levels = walked.forecast, [0.05, 0.5]
    quantiles = np.asarray(forecast.quantiles(levels))
    assert len(walked.models) == 5 and quantiles.shape == (2, 3, ROWS, 1)
    assert np.isnan(quantiles[:, :, :FIRST]).all() and np.isnan(forecast.mean[:, :FIRST]).all()
    for number in (0, 4):
        emission, block = walked.models[number].emission, FIRST + number * STEP + np.arange(STEP)
        mean, sd = np.asarray(emission.mean)[:, None], np.asarray(emission.sd)[:, None]
        probs = np.asarray(forecast.probs)[:, block]
        density = np.sum(probs * stats.norm.pdf(SERIES[:, block], mean, sd), -1)
        assert_allclose(np.log(density), walked.log_predictive[:, block], atol=1e-4)
        assert_allclose(forecast.mean[:, block, 0], np.sum(probs * mean, -1), atol=1e-5)
        below = np.sum(probs * stats.norm.cdf(quantiles[:, :, block], mean, sd), -1)
        assert_allclose(below.T - levels, 0, atol=1e-4)


def test_changing_a_row_changes_no_forecast_up_to_it(walked):
    changed = SERIES.copy()
    changed[:, 175:] *= -1
    old, new = (
        np.asarray(each.forecast.quantiles([0.05, 0.5])) for each in (walked, walk(changed))
    )
    assert_array_equal(new[:, :, :176], old[:, :, :176])
    assert np.all(new[:, :, 176:] != old[:, :, 176:])


@pytest.mark.slow
def test_the_family_of_the_first_rows_outlasts_a_stretch_of_zeros():
    y = np.random.default_rng(0).random(ROWS) < np.where(REGIMES, 0.8, 0.2)
    y[100:220] = 0
    found = jh.walk_forward(y.astype(float), FIRST, 20)
    assert np.isfinite(found.log_predictive).all() and np.all(found.log_predictive[FIRST:] < 0)
    assert len({jax.tree.structure(model) for model in found.models}) == 1
    assert found.forecast.to_frame().shape[0] == ROWS


def with_a_new_value(kind):
    """Rows whose first window hides a value of row 171, and the options that fit them."""
    rng = np.random.default_rng(0)
    flags = 1.0 * (rng.random(ROWS) < np.where(REGIMES, 0.9, 0.1))
    if kind in ("counts", "symbols"):
        flags[[171, 230]] = 2
        return flags, {"family": "categorical"} if kind == "symbols" else {}
    # The regimes change places, so that a new fit by itself would number them the other way.
    y = rng.gamma(np.where(REGIMES, 200, 4), np.where(REGIMES, 1 / 200, 0.1))
    y[100:] *= np.where(REGIMES, 1, np.linspace(1, 25, ROWS))[100:]
    y[[171, 230]] = 0
    if kind == "channel":  # only the other channel shows a zero from the start
        y = np.c_[y, rng.gamma(2, size=ROWS) * (np.arange(ROWS) % 10 > 0)]
    return y, {"family": "gamma"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lost a regime")
@pytest.mark.parametrize("kind", ["counts", "symbols", "gamma", "channel"])
def test_a_value_that_the_first_rows_rule_out_widens_the_model_at_the_next_refit(kind):
    y, options = with_a_new_value(kind)
    with pytest.warns(RuntimeWarning, match="1 row.* ruled out"):
        found = walk(y, **options)
    assert_array_equal(np.flatnonzero(~np.isfinite(found.log_predictive)), [171])
    assert np.isfinite(found.probs[FIRST:]).all() and np.isfinite(found.forecast.mean[FIRST:]).all()
    assert found.status == 0 and len(found.models) == 5 and found.fitted_at[190] == 190
    assert jh.metrics.error_rate(np.where(np.arange(ROWS) < 190, -1, REGIMES), found) < 0.3
    before = walk(y[:171], **options)
    assert_allclose(found.log_predictive[:171], before.log_predictive, atol=1e-6)
    assert_allclose(found.forecast.mean[:171], before.forecast.mean, atol=1e-6)


@pytest.mark.slow
def test_a_value_that_no_model_of_the_family_allows_is_still_refused():
    y, options = with_a_new_value("gamma")
    y[200] = -1
    with pytest.raises(jh.InputError, match=r"Row 200 .* not positive or 0"):
        walk(y, **options)


def test_a_backtest_tests_its_own_forecasts_and_is_compared_with_another(walked):
    forecast, rows = walked.forecast, np.isfinite(SERIES[:, FIRST:, 0]).sum(1)
    edge, mean = forecast.quantiles([0.05, 0.5]), forecast.expected_shortfall([0.05, 0.5])
    excess = np.maximum(edge - SERIES, 0) / (edge - mean)
    ratio = np.nanmean(excess[..., 0], -1) / np.array([[0.05], [0.5]])
    assert_allclose(walked.shortfall_test([0.05, 0.5]).ratio, ratio, rtol=1e-4)
    assert_array_equal(walked.coverage_test([0.05, 0.5]).breaches, np.sum(excess > 0, (2, 3)))
    blurred = START.replace(chain=jh.MarkovChain(np.full((2, 2), 0.5))).filter(SERIES)
    found = jh.metrics.diebold_mariano(walked, blurred)
    assert_array_equal(found.rows, rows)
    assert np.all(found.difference < 0) and np.all(found.p_value < 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("own_starts", [False, True])
def test_series_in_groups_of_like_length_get_what_separate_calls_give(monkeypatch, own_starts):
    monkeypatch.setattr(series, "groups", lambda *_: [[0, 4], [3, 1], [2]])
    y = [SERIES[1, :40], SERIES[0, :200], SERIES[1], SERIES[2, :171], SERIES[1, :50]]
    starts, start = [None] * 5, None
    if own_starts:  # only series 1 and 2 are numbered from the highest level
        flipped = START.replace(emission=jh.Gaussian([0.0, 2.0], sd=[1.0, 1.0]))
        starts = [flipped, START, START, flipped, flipped]
        start = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    found = walk(y, start=start)
    monkeypatch.undo()
    for number in (1, 2, 3):
        alone = walk(y[number], start=starts[number])
        assert_allclose(found[number].probs, alone.probs, atol=1e-5)
        assert_allclose(found[number].forecast.mean, alone.forecast.mean, atol=1e-5)
        assert_array_equal(found[number].fitted_at, alone.fitted_at)
        assert len(found[number].models) == len(alone.models)
    for number, length in ((0, 40), (4, 50)):
        short = found[number]
        assert short.status == jh.Status.UNDEFINED and short.models == []
        assert_array_equal(short.probs, np.full((length, 2), np.nan))
        assert_array_equal(short.fitted_at, np.full(length, -1))
        assert_array_equal(short.forecast.quantiles(0.05), np.full((length, 1), np.nan))


def test_a_refusal_names_the_series_by_its_place_in_the_list():
    y = [np.ones(40)] * 9 + [np.ones(9000), np.full(9000, 2.0)]
    y[10][7] = -1
    with pytest.raises(jh.InputError, match="series 10") as refusal:
        walk(y, family="poisson")
    assert (refusal.value.series, refusal.value.row) == (10, 7)
    with pytest.raises(jh.InputError, match="one for each series"):
        walk(y, start=jax.tree.map(lambda leaf: np.stack([leaf] * 2), START))


@pytest.mark.slow
def test_groups_of_other_lengths_share_the_family_that_all_their_first_rows_imply():
    flags = (SERIES[1] > 1.25).astype(float)  # by themselves, they would be Bernoulli
    found = jh.walk_forward([flags] * 4 + [np.resize(SERIES[2], (9000, 1))], FIRST, 5000, FIRST)
    assert {type(each.models[0].emission) for each in found} == {jh.Gaussian}


@pytest.mark.parametrize(
    ("lengths", "min_train"),
    [
        ([50] * 2000 + [50_000], 500),
        ([50] * 2000 + [50_000], 30),
        ([50] * 2000 + [50_000], 40_000),
        ([int(50_000 / rank) + 40 for rank in range(1, 1000)], 100),
    ],
)
def test_memory_is_in_proportion_to_the_rows(monkeypatch, lengths, min_train):
    class Stopped(Exception):
        pass

    def stop(*_):
        raise Stopped

    # By the first fit, every series has its padded rows and the room for its results.
    monkeypatch.setattr(Refitter, "__init__", stop)
    y = [np.zeros(length) for length in lengths]
    tracemalloc.start()
    try:
        with pytest.raises(Stopped):
            jh.walk_forward(y, min_train)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * sum(lengths)
