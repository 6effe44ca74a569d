"""Samples, forecasts and residuals."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.blocks import MATRIX, make, side_inputs
from support.enumeration import all_paths

import jaxhmm as jh

KEY = jax.random.key(0)


def scalar_autoregression(level=0.0):
    emission = jh.Autoregression.from_mean([level, level + 2], [[0.6], [-0.3]], [0.5, 1.5])
    return jh.HMM(jh.MarkovChain(MATRIX), emission)


def future_mixture(model, y, horizon):
    """The weight, mean and variance of the row `horizon` ahead on each path of regimes."""
    paths, mass = all_paths(model, np.append(y, [np.nan] * horizon))
    intercept, ar, sd = (
        np.ravel(getattr(model.emission, name)) for name in ("intercept", "ar", "sd")
    )
    mean, variance = y[-1], 0
    for regime in paths[:, len(y) :].T:
        mean, variance = (
            intercept[regime] + ar[regime] * mean,
            ar[regime] ** 2 * variance + sd[regime] ** 2,
        )
    return mass / mass.sum(), mean, variance, paths[:, -1]


def test_forecast_moments_and_quantiles_match_a_sum_over_future_paths(float64):
    model, y, levels = scalar_autoregression(), np.array([0.3, 2.2, 1.4]), [0.05, 0.5, 0.9]
    forecast = model.forecast(y, 4)
    quantiles = np.asarray(forecast.quantiles(levels))
    assert quantiles.shape == (3, 4, 1)
    for step in range(4):
        weight, mean, variance, regime = future_mixture(model, y, step + 1)
        assert_allclose(forecast.probs[step, 1], weight @ regime, atol=1e-10)
        assert_allclose(forecast.mean[step], weight @ mean, atol=1e-10)
        assert_allclose(
            forecast.variance[step],
            weight @ (variance + mean**2) - (weight @ mean) ** 2,
            atol=1e-10,
        )
        assert_allclose(
            stats.norm.cdf(quantiles[:, step], mean, np.sqrt(variance)) @ weight, levels, atol=0.01
        )


def test_forecast_variance_does_not_cancel_at_a_high_level():
    y = np.array([0.25, 2.25, 1.5])
    low, high = (scalar_autoregression(level).forecast(y + level, 4) for level in (0, 1e4))
    assert_allclose(high.variance, low.variance, rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chain", "emission"),
    [
        ("covariate", "hamilton"),
        ("semi_markov", "student_vector"),
        ("yule_simon", "poisson"),
        ("markov", "mixture"),
    ],
)
def test_exact_moments_agree_with_simulated_paths(chain, emission):
    model = make(chain, emission)
    past, future = side_inputs(model, 6), side_inputs(model, 3, seed=1)
    y = np.asarray(model.sample(KEY, 6, **past)[1])
    forecast = model.forecast(y, 3, **past, **{f"future_{role}": v for role, v in future.items()})
    draws = np.asarray(forecast.quantiles((np.arange(4000) + 0.5) / 4000))
    assert_allclose(draws.mean(0), forecast.mean, atol=0.02 * np.sqrt(forecast.variance.max()))
    assert_allclose(draws.var(0), forecast.variance, rtol=0.06)


@pytest.mark.slow
def test_ninety_percent_intervals_cover_ninety_percent():
    model = scalar_autoregression()
    y = np.asarray(jax.vmap(lambda key: model.sample(key, 43)[1])(jax.random.split(KEY, 4000)))
    # The law ahead depends on the past only through two numbers, so near neighbours share it.
    states = model.filter(y[:, :40]).state
    order = np.lexsort([y[:, 39, 0], np.round(np.exp(states.belief.log_probs[:, 0]) * 3)])
    groups = order.reshape(50, -1)
    middles = jax.tree.map(lambda leaf: np.asarray(leaf)[groups[:, 40]], states)
    low, high = np.asarray(model.forecast(state=middles, horizon=3).quantiles([0.05, 0.95]))[
        :, :, None
    ]
    covered = (low <= y[groups, 40:]) & (y[groups, 40:] <= high)
    assert_allclose(covered.mean((0, 1, 3)), 0.9, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chain", "emission"), [("covariate", "hamilton"), ("semi_markov", "student_vector")]
)
def test_on_its_own_samples_a_model_is_calibrated_and_its_residuals_are_normal(chain, emission):
    model = make(chain, emission)
    inputs = side_inputs(model, 2000)
    regimes, y = map(np.asarray, model.sample(KEY, 2000, **inputs))
    residuals = np.asarray(model.residuals(y, **inputs))
    assert np.isnan(residuals[: model.emission.order]).all()
    assert min(stats.kstest(channel[2:], "norm").pvalue for channel in residuals.T) > 0.01
    probs = np.asarray(model.predicted(y, **inputs))[:, 1]
    for low, high in itertools.pairwise([0, 0.3, 0.6, 1]):
        inside = (low <= probs) & (probs <= high)
        assert abs((regimes - probs)[inside].sum()) <= 2 * np.sqrt(inside.sum())


def test_a_forecast_after_a_missing_row_starts_from_what_is_known(float64):
    model, y = scalar_autoregression(), np.array([0.3, 2.2, 1.4])
    later = model.forecast(np.append(y, np.nan), 3)
    expected = model.forecast(y, 4)
    assert_allclose(later.probs, expected.probs[1:], atol=1e-10)
    assert_allclose(later.mean, expected.mean[1:], atol=1e-10)
    assert_allclose(later.variance, expected.variance[1:], atol=1e-10)


def test_precomputed_forecasts_only_probabilities_and_cannot_be_sampled():
    model = jh.HMM(jh.MarkovChain(MATRIX), jh.Precomputed(2))
    forecast = model.forecast([[0, -np.inf]], 2)
    assert_allclose(forecast.probs, [MATRIX[0], MATRIX[0] @ np.array(MATRIX)], rtol=1e-6)
    assert forecast.mean is None
    with pytest.raises(ValueError, match="cannot be sampled"):
        model.sample(KEY, 3)


def test_a_forecast_asks_for_future_regressors():
    model = make("markov", "regression")
    with pytest.raises(ValueError, match="needs `future_exog=`"):
        model.forecast(np.zeros(5), 2, exog=np.zeros(5))
    with pytest.raises(ValueError, match="`future_exog` must have 2 rows"):
        model.forecast(np.zeros(5), 2, exog=np.zeros(5), future_exog=np.zeros(3))
