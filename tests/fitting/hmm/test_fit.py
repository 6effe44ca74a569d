"""Fits of simulated data. Most share one shape, since each new one is compiled."""

import jax
import numpy as np
import pandas as pd
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from support.blocks import MATRIX, PAIRS, make, side_inputs

import jaxhmm as jh

ROWS = 250


def regimes_of(rows=ROWS):
    return np.arange(rows) // 25 % 2


def two_levels(seed=0, gap=3.0, sd=(1.0, 1.0)):
    regimes = regimes_of()
    return gap * regimes + np.take(sd, regimes) * np.random.default_rng(seed).normal(size=ROWS)


def accuracy(fit, y, **inputs):
    return np.mean(np.asarray(fit.model.smooth(y, **inputs).regimes) == regimes_of())


@pytest.fixture(scope="module")
def plain_fit():
    return jh.fit_hmm(pd.DataFrame({"growth": two_levels()}))


@pytest.fixture(scope="module")
def peer_fit():
    return MarkovRegression(two_levels(), 2, switching_variance=True).fit(
        [0.95, 0.05, 0, 3, 1, 1], cov_type="approx", gtol=1e-8
    )


def test_estimates_and_criteria_match_statsmodels(plain_fit, peer_fit):
    assert plain_fit.converged
    assert plain_fit.model.emission.mean.dtype == np.float32
    assert_allclose(
        [plain_fit.log_likelihood, plain_fit.aic, plain_fit.bic],
        [peer_fit.llf, peer_fit.aic, peer_fit.bic],
        rtol=1e-6,
    )
    assert_allclose(plain_fit.model.emission.mean, peer_fit.params[2:4], atol=1e-3)
    assert_allclose(
        plain_fit.model.log_likelihood(two_levels()), plain_fit.log_likelihood, rtol=1e-6
    )


@pytest.mark.slow
def test_plain_and_robust_standard_errors_match_statsmodels(plain_fit, peer_fit):
    errors = plain_fit.standard_errors
    assert_allclose(
        [*errors.chain.transition[:, 0], *errors.emission.mean], peer_fit.bse[:4], rtol=2e-3
    )
    robust = dict(
        zip(plain_fit.params, np.sqrt(plain_fit.covariance(robust=True).diagonal()), strict=True)
    )
    theirs = np.sqrt(peer_fit.cov_params_robust.diagonal())
    assert_allclose(
        [robust["chain.transition[0, 1]"], robust["emission.mean[1]"]], theirs[[0, 3]], rtol=5e-3
    )
    assert len(robust) == plain_fit.n_params == 6


def test_summary_gives_criteria_durations_and_errors(plain_fit):
    summary = plain_fit.summary()
    for part in (
        f"BIC: {plain_fit.bic:.3f}",
        f"{plain_fit.model.chain.expected_durations[0]:.4g} rows",
        f"{plain_fit.standard_errors.emission.mean[1]:.4g}",
    ):
        assert part in summary
    assert "did not converge" not in summary
    assert "did not converge" in plain_fit.replace(converged=False).summary()


def test_a_model_fitted_on_a_frame_picks_its_column_by_name(plain_fit):
    table = pd.DataFrame({"other": 0.0, "growth": two_levels()})
    assert_array_equal(
        plain_fit.model.filter(table).probs, plain_fit.model.filter(two_levels()).probs
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_no_fit_depends_on_the_units(scale, shift, float64):
    y = two_levels(gap=1.5)
    base, moved = jh.fit_hmm(y), jh.fit_hmm(y * scale + shift)
    assert_allclose(
        moved.model.smooth(y * scale + shift).probs, base.model.smooth(y).probs, atol=1e-4
    )
    assert_allclose(moved.log_likelihood + ROWS * np.log(scale), base.log_likelihood, atol=1e-4)


def test_a_level_that_float32_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match="float64"):
        jh.fit_hmm(two_levels() + 1e9)


def test_regimes_are_sorted_by_what_separates_them():
    assert accuracy(jh.fit_hmm(two_levels(sd=(1.2, 0.8))), two_levels(sd=(1.2, 0.8))) > 0.97
    y = two_levels(gap=-0.3, sd=(0.5, 3))
    assert accuracy(jh.fit_hmm(y), y) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_regime_collapses_onto_scattered_zeros(seed):
    y = two_levels(seed, gap=0, sd=(1, 4))
    y[np.random.default_rng(seed).random(ROWS) < 1 / 3] = 0
    fit = jh.fit_hmm(y)
    assert_allclose(fit.model.emission.sd, [1, 4], rtol=0.35)
    assert accuracy(fit, np.where(y == 0, np.nan, y)) > 0.85


@pytest.mark.parametrize("quiet", [1e-3, 0])
def test_a_real_quiet_regime_is_kept(quiet):
    y = two_levels(gap=0, sd=(quiet, 1))
    fit = jh.fit_hmm(y)
    assert accuracy(fit, y) > 0.99
    assert fit.model.emission.sd[0] < 1.2e-3


@pytest.mark.parametrize("row", [0, 100, ROWS - 1])
@pytest.mark.parametrize("size", [15, 300, 1e6])
def test_no_regime_collapses_onto_an_outlier(size, row):
    y = two_levels(gap=5)
    y[row] = size
    fit = jh.fit_hmm(y)
    assert accuracy(fit, y) > 0.97
    assert_allclose(fit.model.log_likelihood(y), fit.log_likelihood, rtol=1e-5)
    if size > 15:
        assert f"in row {row}, so the estimates leave that out" in fit.summary()
        y[row] = np.nan
        assert_allclose(fit.model.emission.sd, jh.fit_hmm(y).model.emission.sd, rtol=1e-4)


@pytest.mark.slow
def test_a_code_for_missing_values_gets_no_regime_but_a_rare_far_regime_does():
    y = two_levels()
    y[::31] = -9999
    assert accuracy(jh.fit_hmm(y), y) > 0.95
    y = two_levels(gap=0)
    y[100:108] += 1000
    assert_allclose(jh.fit_hmm(y).occupancy, [ROWS - 8, 8], atol=1e-3)


def test_a_fill_value_beyond_float32s_squares_is_left_out():
    y = two_levels()
    y[9] = 1e30
    assert_allclose(jh.fit_hmm(y).model.emission.mean, [0, 3], atol=0.3)


@pytest.mark.slow
def test_whole_numbers_and_booleans_fit():
    rounded, flags = np.round(two_levels()).astype(int), two_levels() > 1.5
    assert accuracy(jh.fit_hmm(rounded), rounded) > 0.97
    assert accuracy(jh.fit_hmm(flags), flags) > 0.95


def test_data_with_one_regime_or_none_is_said_not_to_support_two():
    assert "hardly support 2 regimes" in jh.fit_hmm(two_levels(gap=0)).summary()
    with pytest.raises(ValueError, match="cannot support 2 regimes"):
        jh.fit_hmm(np.full(ROWS, 4.2))


@pytest.mark.slow
def test_dead_duplicated_and_partly_missing_channels_fit_with_a_notice():
    y = np.column_stack([two_levels(), 2 * two_levels(), np.full(ROWS, 7.0), two_levels(1)])
    y[::5, 3] = np.nan
    fit = jh.fit_hmm(y)
    assert accuracy(fit, y) > 0.98
    assert ["Channel 2 is constant" in fit.notices[0], "combinations" in fit.notices[1]] == [
        True
    ] * 2
    assert_allclose(fit.model.log_likelihood(y), fit.log_likelihood, rtol=1e-3)


@pytest.mark.slow
def test_a_pooled_fit_of_a_list_reaches_hmmlearns_maximum(float64):
    parts = [
        np.column_stack([two_levels(seed), two_levels(seed + 9)])[seed * 30 :] for seed in range(3)
    ]
    peer = GaussianHMM(2, "diag", n_iter=500, tol=1e-9, random_state=0, covars_prior=0, min_covar=0)
    data = np.concatenate(parts), [len(part) for part in parts]
    fit = jh.fit_hmm(parts, covariance="diagonal", initial="free")
    assert_allclose(fit.log_likelihood, peer.fit(*data).score(*data), atol=1e-3)


def test_word_labels_name_and_number_the_regimes():
    y, words = two_levels(), np.full(ROWS, "", object)
    words[:5], words[30:35] = "slump", "boom"
    fit = jh.fit_hmm(y, labels=words)
    model = fit.model
    assert not fit.notices
    assert model.regime_names == ("boom", "slump")
    assert_allclose(model.emission.mean, [3, 0], atol=0.3)
    assert model.smooth(y).to_frame()["regime"][10] == "slump"


@pytest.mark.slow
def test_a_start_keeps_its_numbering_its_zeros_and_what_is_fixed(float64):
    rng, regimes = np.random.default_rng(0), np.arange(ROWS) // 84
    exog = rng.normal(5, 1, (ROWS, 2))
    y = 4 * (2 - regimes) + exog @ [0.5, 0] + exog[:, 1] * regimes / 3 + rng.normal(size=ROWS)
    chain = jh.MarkovChain([[0.9, 0.1, 0], [0, 0.95, 0.05], [0, 0, 1]], [1, 0, 0])
    start = jh.HMM(
        chain,
        jh.Autoregression([7, 4, 0.25], np.zeros((3, 0)), [1, 2, 3], exog=np.full((3, 2), 0.3)),
    )
    options = {
        "switching": ("level", "emission.exog[:, 1]"),
        "fixed": ("chain.transition[1, 2]", "emission.intercept[2]"),
    }
    fit = jh.fit_hmm(y, start=start, exog=exog, **options)
    found = fit.model.emission
    assert_array_equal(fit.model.chain.transition == 0, chain.transition == 0)
    assert (fit.model.chain.transition[1, 2], found.intercept[2]) == (0.05, 0.25)
    assert_allclose([np.ptp(found.sd), np.ptp(found.exog[:, 0])], 0, atol=1e-12)
    assert fit.n_params == 1 + 2 + 1 + 3 + 1
    slope = jax.jit(jax.grad(lambda model: model.log_likelihood(y, exog=exog)))(fit.model).emission
    assert_allclose(
        [*slope.intercept[:2], *slope.exog[:, 1], slope.exog[:, 0].sum(), slope.sd.sum()],
        0,
        atol=0.1,
    )


@pytest.mark.slow
def test_separate_fits_equal_single_ones_and_a_bad_series_spoils_no_other():
    batch = np.stack([two_levels(seed) for seed in range(3)])[..., None]
    batch[1], batch[2, 9] = np.nan, 1e6
    fits = jh.fit_hmm(batch, pool=False)
    assert_array_equal(fits.converged, [True, False, True])
    assert "row 9 of series 2" in fits.notices[0]
    assert "series 1 " in fits.notices[1]
    for one in (0, 2):
        single = jh.fit_hmm(batch[one]).model.emission
        assert_allclose(fits[one].model.emission.mean, single.mean, atol=1e-3)
    assert_allclose(fits.model.log_likelihood(batch)[::2], fits.log_likelihood[::2], rtol=1e-5)


@pytest.mark.slow
def test_a_fit_runs_under_jit_in_float32(plain_fit):
    value = jax.jit(lambda y: jh.fit_hmm(y, 2, n_starts=4).log_likelihood)(two_levels())
    assert_allclose(value, plain_fit.log_likelihood, atol=0.01)


@pytest.mark.slow
def test_a_comparison_scores_the_same_rows_and_picks_the_true_order():
    y = two_levels()
    y[60] = np.nan
    comparison = jh.compare_hmms(y, n_regimes=2, order=(0, 1))
    assert [int(fit.n_rows) for fit in comparison.fits.values()] == [ROWS - 2] * 2
    assert comparison.best is comparison.fits[2, 0]
    assert "lowest BIC" in comparison.summary().splitlines()[1]


@pytest.mark.slow
@pytest.mark.parametrize("volatility", [None, "garch"])
def test_a_comparison_scores_the_same_values_whatever_is_missing(volatility):
    rng = np.random.default_rng(0)
    y, exog = rng.normal(size=(2, 120, 1 if volatility else 2)), rng.normal(size=(2, 120))
    y[0, :30, 0] = y[0, 50] = y[1, [1, 70, 72], -1] = y[1, 90] = exog[1, [20, 90]] = np.nan
    options = {"exog": list(exog), "volatility": volatility}
    fits = jh.compare_hmms(list(y), 1, (0, 1, 2), **options).fits
    assert {int(fit.n_rows) for fit in fits.values()} == {
        int(jh.fit_hmm(list(y), 1, 2, **options).n_rows)
    }
    # They are nested, so a fall would come from a value that only the higher order scored.
    gains = np.diff([fit.log_likelihood for fit in fits.values()])
    assert (gains > -0.05).all()


def simulated(chain, emission):
    truth = make(chain, emission)
    inputs = side_inputs(truth, ROWS)
    return truth, np.asarray(truth.sample(jax.random.key(1), ROWS, **inputs)[1]), inputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("emission", "options"),
    [
        ("student_vector", {"family": "student", "order": 1}),
        ("hamilton", {"form": "hamilton", "order": 2}),
        ("poisson", {"family": "poisson"}),
        ("categorical", {"family": "categorical"}),
        ("mixture", {"family": "mixture"}),
    ],
)
def test_each_family_is_fitted_at_least_as_well_as_the_truth(emission, options):
    truth, y, inputs = simulated("markov", emission)
    fit = jh.fit_hmm(y, **options, **inputs)
    assert fit.converged
    assert 0 < fit.log_likelihood - truth.log_likelihood(y, **inputs) < 2 * fit.n_params
    assert_allclose(fit.model.log_likelihood(y, **inputs), fit.log_likelihood, rtol=1e-5)


# benchmarks/recovery.py --pairs fits all of them; here each chain has one emission.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("chain", "emission"),
    [("covariate", "full"), ("semi_markov", "own"), ("yule_simon", "regression")],
)
def test_any_pair_climbs_from_a_start(chain, emission):
    assert (chain, emission) in PAIRS
    truth, y, inputs = simulated(chain, emission)
    fit = jh.fit_hmm(y, start=truth, **inputs)
    assert 0 < fit.log_likelihood - truth.log_likelihood(y, **inputs) < 2 * fit.n_params
    assert_allclose(fit.model.log_likelihood(y, **inputs), fit.log_likelihood, rtol=1e-5)


@pytest.mark.slow
def test_restarts_on_an_excerpt_still_find_a_long_series_maximum():
    regimes = regimes_of(40_000)
    y = regimes + np.random.default_rng(0).normal(size=len(regimes))
    truth = jh.HMM(jh.MarkovChain([[0.96, 0.04], [0.04, 0.96]]), jh.Gaussian([0, 1], [1, 1]))
    assert jh.fit_hmm(y, n_starts=4).log_likelihood > truth.log_likelihood(y)


START = jh.HMM(jh.MarkovChain(MATRIX), jh.Gaussian([0, 1], [1, 1]))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1.0, 2.0], {}, "2 usable row"),
        ([np.nan] * 9, {}, "0 usable row"),
        ([1, 2, np.inf, 4, 5], {}, "Row 2 of `y` is infinite"),
        ([1, 2, 2.5, 4, 5], {"family": "poisson"}, "Row 2 of `y` is 2.5, which is not a count"),
        (np.eye(9, 20).tolist(), {"covariance": "full"}, "too few for 2 full covariance"),
        (range(9), {"family": "normal"}, "must be one of 'gaussian'"),
        (range(9), {"n_regimes": 0}, "`n_regimes` must be a whole number"),
        (range(9), {"switching": ["mean"]}, "`switching` holds 'mean'"),
        (range(9), {"fixed": ["emission.sd"]}, "`fixed` needs values"),
        (range(9), {"fixed": {"emission.sigma": 1}}, "no parameter 'emission.sigma'"),
        (range(9), {"fixed": {"emission.sd": -1}}, "must be positive"),
        (range(9), {"start": START, "n_regimes": 3}, "`start` has 2"),
        (range(9), {"labels": [0, 1]}, "one row of `labels` for each row"),
        (range(9), {"form": "hamilton", "n_regimes": 10, "order": 12}, "10,000,000,000,000 paths"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_hmm(list(y), **options)
