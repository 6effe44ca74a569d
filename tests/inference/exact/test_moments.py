"""Forecasts in closed form, against sums over paths of regimes and quadrature."""

import itertools

import jax
import numpy as np
import pytest
from arch import arch_model
from numpy.testing import assert_allclose
from scipy import stats

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("float64")

ONE, TRANSITION = jh.MarkovChain([[1.0]]), np.array([[0.9, 0.1], [0.3, 0.7]])
PAST = np.array([0.3, -1.2, 0.8, 2.0, -1.5])
GARCH = {"omega": [0.1, 0.5], "alpha": [0.05, 0.25], "beta": [0.85, 0.5], "mean": [0.3, -0.6]}
AR = np.array([[0.5, -0.2], [-0.3, 0.1]])


@pytest.mark.parametrize("wide", [False, True])
def test_a_heavy_tailed_garch_has_its_variance_whatever_the_key(wide):
    with jax.enable_x64(wide):
        model = jh.HMM(ONE, jh.Garch([0.13], [0.1], [0.898], dof=[3.25]))
        ahead = model.forecast(np.zeros(40), 250, key=jax.random.key(3))
        found = ahead.variance[:, 0], ahead.cumulative().variance[:, 0]
    first = 65 * 0.898**40 + 0.13 * (1 - 0.898**40) / 0.102
    expected = 65 + (first - 65) * 0.998 ** np.arange(250)
    assert round(expected[-1], 1) == 26.8
    assert_allclose(found, [expected, expected.cumsum()], rtol=1e-10 if wide else 1e-4)


@pytest.mark.slow
def test_the_variance_of_a_sum_has_a_gradient_in_a_batch():
    def variance(omega):
        model = jh.HMM(ONE, jh.Garch(omega[None], 0.1, 0.8))
        return model.forecast([np.nan], 10).cumulative().variance[-1, 0]

    assert_allclose(jax.vmap(jax.grad(variance))(np.array([0.1, 3.0])), 100)


def by_quadrature(model, y, horizon, nodes):
    """The moments of the rows and of their sums, over all regimes and a grid of Gaussian noise."""
    emission, state = model.emission, model.filter(y).state.belief
    names = "omega", "alpha", "beta", "gamma", "mean"
    omega, alpha, beta, gamma, level = (np.array(getattr(emission, n), float) for n in names)
    ar, gamma = np.array(emission.ar), np.nan_to_num(gamma)
    noise, chance = np.polynomial.hermite_e.hermegauss(nodes)
    mass = np.exp(state.log_probs)[None]
    variance, lags, rows = np.array(state.recursion).T, y[None, :-3:-1], np.zeros((1, 0))
    for _ in range(horizon):
        path, regime, node = np.indices((len(mass), 2, nodes)).reshape(3, -1)
        weight = (mass @ TRANSITION)[path, regime] * chance[node] / chance.sum()
        means, variance = level + lags[path] @ ar.T, variance[path]
        own = np.arange(len(path)), regime
        value = means[own] + np.sqrt(variance[own]) * noise[node]
        shock = value[:, None] - means
        variance = omega + (alpha + gamma * (shock < 0)) * shock**2 + beta * variance
        mass, lags = weight[:, None] * np.eye(2)[regime], np.c_[value, lags[path, 0]]
        rows = np.c_[rows[path], value]
    return weight, rows


def moments_of(weight, rows):
    mean = weight @ rows
    return mean, weight @ (rows - mean) ** 2


def assert_moments(ahead, weight, rows, **tolerance):
    for found, values in ((ahead, rows), (ahead.cumulative(), rows.cumsum(1))):
        mean, variance = moments_of(weight, values)
        assert_allclose(found.mean[:, 0], mean, **tolerance)
        assert_allclose(found.variance[:, 0], variance, **tolerance)


def test_regimes_with_their_own_means_and_lags_feed_each_other_s_variances():
    model = jh.HMM(jh.MarkovChain(TRANSITION), jh.Garch(**GARCH, ar=AR))
    assert_moments(model.forecast(PAST, 4), *by_quadrature(model, PAST, 4, 3), rtol=1e-9)


@pytest.mark.slow
def test_leverage_counts_each_regime_s_own_falls():
    model = jh.HMM(jh.MarkovChain(TRANSITION), jh.Garch(**GARCH, gamma=[0.15, 0.3], ar=AR))
    assert_moments(model.forecast(PAST, 3), *by_quadrature(model, PAST, 3, 40), rtol=2e-3)


@pytest.mark.slow
def test_with_one_mean_leverage_takes_the_skew_of_the_regime_that_drew_the_shock():
    values = GARCH | {"mean": 0.2, "gamma": [0.1, 0.2], "dof": [3.0, 5.0], "skew": [-0.5, 0.4]}
    model = jh.HMM(jh.MarkovChain(TRANSITION), emission := jh.Garch(**values))
    omega, alpha, beta, gamma = (np.array(values[n]) for n in ("omega", "alpha", "beta", "gamma"))
    downside, state = (emission.persistence - alpha - beta) / gamma, model.filter(PAST).state.belief
    first, expected = np.exp(state.log_probs) @ TRANSITION, 0
    for path in itertools.product(range(2), repeat=4):
        variance = np.ravel(state.recursion)
        for regime in path[:-1]:
            variance = (
                omega + (alpha + gamma * downside[regime]) * variance[regime] + beta * variance
            )
        expected += first[path[0]] * TRANSITION[path[:-1], path[1:]].prod() * variance[path[-1]]
    assert_allclose(model.forecast(PAST, 4).variance[-1], expected, rtol=1e-10)


@pytest.mark.slow
def test_a_garch_with_lags_is_forecast_through_a_gap_at_the_end():
    model = jh.HMM(jh.MarkovChain(TRANSITION), jh.Garch(**GARCH, ar=AR))
    weight, rows = by_quadrature(model, PAST, 4, 3)
    blank = model.forecast(np.r_[PAST, np.nan, np.nan], 2)
    assert_moments(blank, weight, rows[:, 2:], rtol=1e-9)
    # A value after the missing one: each guess of that is weighed by the likelihood of both.
    guesses = np.linspace(-9, 9, 181)
    whole = np.c_[np.tile(PAST, (181, 1)), guesses, np.full(181, 3.0)][..., None]
    weight, each = np.exp(model.log_likelihood(whole)), model.forecast(whole, 2)
    mean, spread = moments_of(weight / weight.sum(), np.array(each.mean[..., 0]))
    found = model.forecast(np.r_[PAST, np.nan, 3.0], 2)
    assert_allclose(found.mean[:, 0], mean, atol=0.03)
    variance = spread + weight @ each.variance[..., 0] / weight.sum()
    assert_allclose(found.variance[:, 0], variance, rtol=0.03)


def test_lags_and_regressors_are_filtered_and_forecast_as_by_arch():
    y, x = np.random.default_rng(0).normal(size=(2, 306))
    emission = jh.Garch([0.1], [0.05], [0.7], [0.2], [0.3], ar=[[0.5, -0.2]], exog=[[0.4]])
    model, y = jh.HMM(ONE, emission), y[:300]
    peer = arch_model(y, x[:300, None], mean="ARX", lags=2, o=1)
    peer = peer.fix([0.3, 0.5, -0.2, 0.4, 0.1, 0.05, 0.2, 0.7])
    # The two start from different variances, which the later rows have forgotten.
    terms = stats.norm.logpdf(peer.resid, scale=peer.conditional_volatility)
    assert_allclose(model.filter(y, exog=x[:300]).log_predictive[100:], terms[100:], rtol=1e-9)
    ahead = model.forecast(y, 6, exog=x[:300], future_exog=x[300:])
    expected = peer.forecast(horizon=6, x=x[None, 300:])
    assert_allclose(ahead.mean.T, expected.mean, rtol=1e-9)
    assert_allclose(ahead.variance.T, expected.variance, rtol=1e-9)
    assert_allclose(model.impulse_responses(3).ravel(), [1, 0.5, 0.05], atol=1e-12)


def sums_over_regimes(model, y, intercept, ar, noise):
    """The mean and the variance of the sum of the next three rows of the last channel."""
    first, found = np.array(model.filter(y).probs[-1]) @ TRANSITION, []
    for path in map(list, itertools.product(range(2), repeat=3)):
        weight = first[path[0]] * TRANSITION[path[:-1], path[1:]].prod()
        inverse = np.linalg.inv(np.eye(3) - np.diag(ar[path][1:], -1))
        shift = intercept[path] + np.eye(3)[0] * ar[path[0]] * np.ravel(y)[-1]
        found.append((weight, inverse.sum(0) @ shift, inverse.sum(0) ** 2 @ noise[path]))
    weight, mean, variance = np.array(found).T
    return weight @ mean, weight @ (variance + mean**2) - (weight @ mean) ** 2


@pytest.mark.parametrize("kind", ["student", "counts", "product"])
def test_the_variance_of_a_sum_is_exact(kind):
    level, ar, y = np.array([0.5, 40.0]), np.array([0.6, -0.3]), np.array([1.0, 0.0, 2.0])
    emission, noise = jh.Autoregression(level, ar[:, None], [1, 2], dof=2.1), np.array([21, 84])
    if kind == "counts":
        emission, ar, noise = jh.Poisson(level), 0 * ar, level
    elif kind == "product":
        emission, y = jh.Product([jh.Poisson([1, 2]), emission]), np.c_[y, y]
    model = jh.HMM(jh.MarkovChain(TRANSITION), emission)
    found = model.forecast(y, 3).cumulative()
    expected = sums_over_regimes(model, y, level, ar, noise)
    assert_allclose([found.mean[-1, -1], found.variance[-1, -1]], expected, rtol=1e-9)


@pytest.mark.slow
def test_sums_with_no_closed_form_have_the_variance_of_each_series_paths():
    emission = jh.ZeroInflated(jh.Autoregression([0.0], [[0.9]], [1.0]), [0.3])
    sums = jh.HMM(ONE, emission).forecast(np.array([[[1.0]], [[9.0]]]), 3).cumulative()
    assert_allclose(sums.variance[:, 1:], np.var(sums.paths, 1)[:, 1:], rtol=1e-9)


def test_the_variance_of_a_long_sum_at_a_high_level_is_right_in_float32():
    with jax.enable_x64(False):
        model = jh.HMM(jh.MarkovChain(np.full((2, 2), 0.5)), jh.Gaussian([1e5, 1e5 + 1], 1))
        found = model.forecast([1e5], 1000).cumulative().variance
    assert_allclose(found[-1], 1250, rtol=1e-4)


def test_one_gaussian_regime_has_exact_quantiles_of_rows_and_sums():
    ahead = jh.HMM(ONE, jh.Autoregression([0.0], [[0.5]], [2.0])).forecast([4.0], 2)
    edge = stats.norm.ppf(1e-5)
    assert_allclose(ahead.quantiles(1e-5)[1], 1 + 5**0.5 * edge, rtol=1e-7)
    shortfall = 3 - 13**0.5 * stats.norm.pdf(edge) / 1e-5
    assert_allclose(ahead.cumulative().expected_shortfall(1e-5)[1], shortfall, rtol=1e-7)


def test_a_sum_of_one_row_has_that_row_s_exact_quantiles():
    ahead = jh.HMM(jh.MarkovChain(TRANSITION), jh.Gaussian([0, 0], [1, 3])).forecast(PAST, 2)
    rows, sums = ahead.quantiles(1e-4), ahead.cumulative().quantiles(1e-4)
    assert_allclose(sums[0], rows[0], rtol=1e-9)
    assert sums[1] < 1.2 * rows[1]
