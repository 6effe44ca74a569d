"""A point mass that a density could collapse onto: the last value, a zero, or one stray value."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh

Z, ROWS = np.repeat([0, 1, 0, 1], 75), np.arange(1400)
CHAIN = jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]])
MOVES = {
    "weekends": ROWS % 7 < 5,
    "nights": ROWS % 24 < 8,
    "every sixth row": ROWS % 6 == 0,
    "stuck": ROWS % 100 < 70,
    "at random": (np.random.default_rng(0).random(len(ROWS)) > 0.3) | (ROWS == 0),
}


def kinds(fit):
    return {notice.kind for notice in fit.notices}


def filled(moves, sd, seed=0):
    """An autoregression that stands still where it does not move, and its regimes."""
    rng = np.random.default_rng(seed)
    z = np.cumsum(rng.random(moves.sum()) > 0.98) % 2
    y = np.array(sd)[z] * rng.normal(size=len(z))
    for row in range(1, len(y)):
        y[row] += 0.6 * y[row - 1]
    return y[moves.cumsum() - 1], z


def test_a_repeat_has_its_own_probability_in_every_verb():
    emission = jh.Autoregression([0.5, -1], [[0.6], [0.2]], [1, 3])
    model = jh.HMM(CHAIN, jh.ZeroInflated(emission, [0.3, 0.1], repeats=True))
    y, zero = np.array([1, 1, 2.5, np.nan, 0.5, 0.5, 0.5, -1]), np.array([0.3, 0.1])
    slope, sd = np.array([0.6, 0.2]), np.array([1, 3])
    probs, terms, means = np.array([2, 1]) / 3, [0], [np.nan]
    lag, spread = y[0], 0  # a missing one has a mean and a variance in each regime before
    for last, value in itertools.pairwise(y):
        prior, mean = probs[:, None] * np.asarray(CHAIN.transition), [0.5, -1] + slope * lag
        moved = (1 - zero) * stats.norm.pdf(value, mean, np.sqrt(sd**2 + slope**2 * spread))
        joint = prior * np.nan_to_num(zero if value == last else moved, nan=1)
        centre = zero * lag + (1 - zero) * mean
        terms.append(np.log(joint.sum()))
        means.append(np.nan if np.isnan(last) else np.sum(prior * centre))
        probs, variance = (
            joint.sum(0) / joint.sum(),
            (1 - zero) * (sd**2 + zero * (mean - lag) ** 2),
        )
        lag, spread = (centre[:, None], variance[:, None]) if np.isnan(value) else (value, 0)
    assert_allclose(model.filter(y).log_predictive, terms, atol=1e-5)
    assert_allclose(model.one_step(y).mean[:, 0], means, atol=1e-5)
    drawn = np.asarray(model.sample(jax.random.key(0), 20_000)[1])[:, 0]
    assert_allclose(np.mean(drawn[1:] == drawn[:-1]), zero @ [2 / 3, 1 / 3], atol=0.015)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jh.ZeroInflated(jh.Gaussian([0, 1], 1), [0.1, 0.1], repeats=True),
        lambda: jh.ZeroInflated(jh.Autoregression([0], [[0.5]], 1), [0.1], [2], repeats=True),
    ],
)
def test_a_repeat_needs_a_lag_and_has_no_fixed_place(make):
    with pytest.raises(ValueError, match="`repeats` needs"):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("calendar", MOVES)
def test_a_filled_series_has_the_regimes_of_the_rows_that_moved(calendar, rounded):
    moves = MOVES[calendar]
    y, z = filled(moves, (1, 3))
    y = np.round(100 + y, 2) if rounded else y
    fit = jh.fit_hmm(y, order=1)
    assert fit.converged and kinds(fit) == {"repeats"}
    assert np.mean(np.asarray(fit.model.smooth(y).regimes)[moves] == z) > 0.93
    assert_allclose(fit.model.emission.sd, [1, 3], rtol=0.15)
    assert_allclose(fit.model.emission.zero, 1 - moves.mean(), atol=0.01)


@pytest.mark.slow
def test_a_pegged_stretch_is_a_regime_where_the_other_rows_have_only_one():
    moves = MOVES["stuck"]
    y = filled(moves, (1, 1))[0]
    fit = jh.fit_hmm(y, order=1)
    assert kinds(fit) == {"no_noise"}
    assert_array_equal(np.asarray(fit.model.smooth(y).regimes)[1:], moves[1:])


@pytest.mark.slow
def test_one_filled_channel_of_two_and_a_comparison_of_orders():
    moves = MOVES["weekends"]
    y, z = filled(moves, (1, 3))
    both = np.c_[y, np.random.default_rng(1).normal(size=len(y))]
    fit = jh.fit_hmm(both, order=1)
    assert_allclose(fit.model.emission.zero, [[2 / 7, 0]], atol=0.01)
    assert np.mean(np.asarray(fit.model.smooth(both).regimes)[moves] == z) > 0.93
    compared = jh.compare_hmms(y, 2, (0, 1))
    assert list(compared.fits) == [(2, 1)] and "repeat" in compared.refused[2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "atom"), [(0.3, 0), (0.5, 0), (0.4, 0.25)])
def test_stale_rows_leave_a_garch_its_tails(share, atom):
    truth = jh.HMM(jh.MarkovChain([[1.0]]), jh.Garch([0.05], [0.08], [0.87], dof=[6.0]))
    y = np.asarray(truth.sample(jax.random.key(0), 3000)[1])[:, 0]
    y = np.where(np.random.default_rng(0).random(3000) < share, atom, y)
    fit = jh.fit_hmm(y, 1, volatility="garch", family="student")
    ahead = fit.model.one_step(y)
    assert fit.converged and kinds(fit) == {"atom"}
    assert 4.5 < fit.model.emission.dof[0] < 8
    assert_allclose(np.nanmean(ahead.variance) ** 0.5, y.std(), rtol=0.1)
    assert 20 <= np.sum(y < np.asarray(ahead.quantiles(0.01))[:, 0]) <= 40


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_channel_that_a_regime_lacks_is_not_identified_there(seed):
    rng = np.random.default_rng(seed)
    y = np.c_[4 * Z + rng.normal(size=300), np.where(Z, rng.normal(size=300), np.nan)]
    fit = jh.fit_hmm(y)
    assert fit.converged and "not_identified" in kinds(fit)
    assert_array_equal(fit.scarce, [[False, True], [False, False]])
    assert np.mean(fit.model.smooth(y).regimes == Z) > 0.99
    assert fit.model.emission.cov[0, 1, 1] > 0.1**2
    assert_array_equal(np.isnan(fit.standard_errors.emission.mean), fit.scarce)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_sizes_that_exist_only_where_a_count_is_positive(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(np.where(Z, 5, 0.005))
    y = np.c_[counts, np.where(counts > 0, rng.gamma(3, size=300), np.nan)]
    fit = jh.fit_hmm(y, family=["poisson", "gamma"])
    assert fit.converged and fit.model.emission.parts[1].sd[0] > 0.2
    assert_array_equal(np.isnan(fit.standard_errors.emission.parts[1].sd), [True, False])


@pytest.mark.slow
def test_a_regime_of_five_rows_is_named(shared_data):
    table = pd.read_csv(shared_data / "state-space" / "indicators.csv", index_col=0)
    growth = 100 * np.diff(np.log(table.to_numpy()[:, :4]), axis=0)
    fit = jh.fit_hmm(growth, switching=["level"])
    assert any("holds only 5 of 795 rows" in notice for notice in fit.notices)


@pytest.mark.slow
def test_two_exact_levels_are_the_regimes_means():
    fit = jh.fit_hmm(np.repeat([3.0, 7, 3], [3, 3, 3]))
    assert fit.converged
    assert_allclose(3 + 4 * fit.model.emission.probs, [3, 7], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("cycle", [[0, 0, 1], [0, 1], [0, 0, 1, 1], [1, 1, 1, 0]])
def test_regimes_that_differ_only_in_what_follows_them_are_counted(cycle):
    fit = jh.fit_bayes(np.tile(cycle, 120 // len(cycle)), n_draws=200, n_warmup=100)
    assert fit.n_regimes_probs[len(cycle)] > 0.9


def switching_returns(seed):
    rng = np.random.default_rng(seed)
    z = np.cumsum(rng.random(600) > 0.97) % 2
    return rng, rng.normal(size=600) * np.where(z, 3, 1), z


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5])
def test_log_returns_of_one_tick_take_no_regime(seed):
    _, ticks, z = switching_returns(seed)
    y = np.diff(np.log(np.round(20 + 0.01 * np.r_[0, np.cumsum(np.round(ticks))], 2)))
    fit = jh.fit_hmm(y)
    assert fit.converged and "spike" in kinds(fit)
    assert np.mean(fit.model.smooth(y).regimes == z) > 0.9


def excess_returns(seed, stale):
    rng, y, _ = switching_returns(seed)
    rate = np.repeat(0.01 + 0.001 * np.cumsum(rng.normal(size=30)), 20)
    return np.where(rng.random(600) < stale, 0, y) - rate


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_stale_returns_less_a_drifting_rate_take_no_regime(seed):
    fit = jh.fit_hmm(y := excess_returns(seed, 0.4))
    assert fit.converged and "spike" in kinds(fit) and "outliers" not in kinds(fit)
    assert_allclose(np.ravel(fit.model.emission.sd), [1, 3], rtol=0.2)
    assert_allclose(fit.log_likelihood, fit.model.log_likelihood(y), rtol=1e-5)


@pytest.mark.slow
def test_a_narrow_cluster_keeps_its_regime_if_no_other_lasts():
    rng = np.random.default_rng(0)
    y = rng.normal(size=600) * np.where(rng.random(600) < 0.3, 0.002, 1)
    fit = jh.fit_hmm(y)
    assert fit.converged and "spike" in kinds(fit)
    assert_allclose(np.ravel(fit.model.emission.sd), [0.002, 1], rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("halt", [slice(300, 340), slice(560, None)])
def test_a_halt_under_garch_is_a_regime_on_its_atom(halt):
    truth = jh.HMM(jh.MarkovChain([[1.0]]), jh.Garch([0.05], [0.08], [0.87]))
    y = np.array(truth.sample(jax.random.key(0), 600)[1], float)[:, 0]
    y[halt] = 0
    fit = jh.fit_hmm(y, volatility="garch")
    assert fit.converged and "atom" in kinds(fit)
    assert_array_equal(fit.model.smooth(y).regimes, y != 0)
