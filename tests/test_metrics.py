import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm import metrics

TRUTH = np.array([0, 0, 0, 1, 1, 1, 1, 2, 2, 0, 0, 0])
GUESS = np.array([0, 1, 0, 0, 0, 1, 1, 1, 1, 0, 2, 0])


def posterior(probs, names=None):
    return jh.Posterior(probs, 0.0, np.zeros(len(probs)), 0, regime_names=names)


def test_a_small_case_gives_the_counts_worked_out_on_paper():
    assert metrics.error_rate(TRUTH, GUESS) == 6 / 12
    counts = [[4, 1, 1], [2, 2, 0], [0, 2, 0]]
    np.testing.assert_array_equal(metrics.confusion_matrix(TRUTH, GUESS), counts)
    # Two rows late, never within a stay of two rows, and at once.
    assert metrics.detection_delay(TRUTH, GUESS) == pytest.approx(4 / 3)
    assert metrics.false_alarms(TRUTH, GUESS) == 2


def test_scores_of_probabilities_match_their_definitions():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), len(TRUTH))
    brier = np.mean(np.sum((probs - np.eye(3)[TRUTH]) ** 2, 1))
    assert metrics.brier_score(TRUTH, probs) == pytest.approx(brier, rel=1e-5)
    log = -np.mean(np.log(probs[np.arange(len(TRUTH)), TRUTH]))
    assert metrics.log_score(TRUTH, posterior(probs)) == pytest.approx(log, rel=1e-5)
    assert metrics.log_score([0, 1], [[1.0, 0.0], [1.0, 0.0]]) == np.inf


def test_relabelling_finds_the_best_of_all_permutations():
    rng = np.random.default_rng(1)
    truth, guess = rng.integers(4, size=(2, 20, 30))
    orders = [np.array(order) for order in itertools.permutations(range(4))]
    best = np.min([np.mean(truth != order[guess], 1) for order in orders], 0)
    np.testing.assert_allclose(metrics.error_rate(truth, guess, relabel=True), best, rtol=1e-6)
    traced = jax.jit(lambda a, b: metrics.error_rate(a, b, relabel=True))(truth, guess)
    np.testing.assert_allclose(traced, best, rtol=1e-6)
    renumbered = np.take_along_axis(np.asarray(metrics.best_relabelling(truth, guess)), guess, 1)
    np.testing.assert_allclose(np.mean(truth != renumbered, 1), best)


@pytest.mark.parametrize(
    "metric",
    [metrics.error_rate, metrics.confusion_matrix, metrics.detection_delay, metrics.false_alarms],
)
def test_rows_with_no_truth_or_no_estimate_are_skipped(metric):
    truth = np.insert(np.r_[2, TRUTH], [4, 6, 12], -1)
    guess = np.insert(np.r_[-1, GUESS], [4, 6, 12], [0, 0, 2])
    np.testing.assert_allclose(metric(truth, guess), metric(TRUTH, GUESS))


def test_a_failed_series_scores_nan_and_spoils_no_other():
    guess = np.stack([GUESS, np.full_like(GUESS, -1)])
    probs = np.where(guess[..., None] < 0, np.nan, 0.1 + 0.7 * np.eye(3)[guess])

    @jax.jit
    def scores(truth, guess, probs):
        return [
            metrics.error_rate(truth, guess),
            metrics.error_rate(truth, guess, relabel=True, n_regimes=3),
            metrics.confusion_matrix(truth, guess, 3),
            metrics.detection_delay(truth, guess),
            metrics.false_alarms(truth, guess),
            metrics.brier_score(truth, probs),
            metrics.log_score(truth, probs),
        ]

    for both, alone in zip(
        scores(TRUTH, guess, probs), scores(TRUTH, GUESS, probs[0]), strict=True
    ):
        np.testing.assert_allclose(both[0], alone, rtol=1e-6, equal_nan=False)
        assert np.isnan(both[1]).all()


@pytest.mark.parametrize("metric", [metrics.brier_score, metrics.log_score])
def test_skipped_rows_and_exact_zeros_leave_the_gradient_finite(metric):
    probs = jnp.array([[1.0, 0.0], [0.0, 1.0], [np.nan, np.nan], [0.5, 0.5]])
    gradient = jax.grad(lambda p: metric(np.array([0, -1, 1, 1]), p))(probs)
    assert np.isfinite(gradient).all() and not gradient[1:3].any() and gradient[3, 1] < 0


def test_a_list_gives_one_score_for_each_series():
    found = metrics.error_rate([TRUTH, TRUTH[:3]], [GUESS, posterior(np.eye(3)[GUESS[:3]])])
    np.testing.assert_allclose(found, [1 / 2, 1 / 3], rtol=1e-6)


def test_words_are_matched_with_the_regimes_names():
    truth = pd.Series(["up", "down", None, "up"])
    named = posterior(np.eye(2)[[0, 0, 1, 0]], ("up", "down"))
    np.testing.assert_array_equal(metrics.confusion_matrix(truth, named), [[2, 0], [1, 0]])
    assert metrics.error_rate(truth, ["up", "up", "down", "up"]) == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.error_rate(TRUTH, GUESS[1:]), r"shape \(12,\) but .* \(11,\)"),
        (lambda: metrics.error_rate(TRUTH, np.eye(3)[GUESS]), "not probabilities"),
        (lambda: metrics.error_rate(["a", "b"], [0, 1]), "Words"),
        (lambda: metrics.brier_score(TRUTH, GUESS), "K probabilities"),
        (lambda: metrics.brier_score(TRUTH, np.ones((12, 2)) / 2), "regime 2"),
        (lambda: metrics.confusion_matrix(TRUTH, GUESS, 2), "regime 2"),
        (lambda: jax.jit(metrics.confusion_matrix)(TRUTH, GUESS), "n_regimes"),
        (lambda: metrics.error_rate(pd.Series(TRUTH), pd.Series(GUESS)[::-1]), "indexes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_coverage_tests_are_the_likelihood_ratios_of_the_breaches():
    rng = np.random.default_rng(0)
    breach = np.repeat(rng.random(150) < 0.08, 2) & (rng.random(300) < 0.8)
    y, quantile = np.append(np.where(breach, -2.0, 1.0), -9), np.append(np.full(300, -1.0), np.nan)
    found = jh.metrics.coverage_test(y, quantile, 0.05)
    rate = 2 * np.subtract(*stats.binom.logpmf(breach.sum(), 300, [breach.mean(), 0.05]))
    table = stats.contingency.crosstab(breach[:-1], breach[1:]).count
    memory = stats.chi2_contingency(table, False, "log-likelihood").statistic
    assert (found.rows, found.breaches) == (300, breach.sum())
    expected = stats.chi2.sf([rate, memory, rate + memory], [1, 1, 2])
    np.testing.assert_allclose(found[3:], expected, rtol=1e-3)


def test_pinball_loss_has_a_value_for_each_level_and_channel_and_skips_missing_rows():
    y, levels = np.random.default_rng(0).normal(size=(50, 3)), np.array([0.1, 0.7])[:, None, None]
    y[4, 1] = np.nan
    quantile = np.broadcast_to(stats.norm.ppf(levels), (2, 50, 3))
    expected = np.nanmean(np.maximum(levels * (y - quantile), (1 - levels) * (quantile - y)), 1)
    found = jh.metrics.pinball_loss(y, quantile, [0.1, 0.7])
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="`quantile` has shape"):
        jh.metrics.pinball_loss(y, quantile, 0.1)
