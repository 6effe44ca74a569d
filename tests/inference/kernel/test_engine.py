"""Hard data, symmetries, gradients and forecasts. Series share a length, to compile little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.models_kernel import autoregression, noisy, runs

import jaxhmm as jh

ROWS = 1500
REGIMES = runs(2, ROWS, 50)
Y = noisy(REGIMES)
both_kinds = pytest.mark.parametrize("method", ["likelihood", "adaptive"])


def kernel(method, **options):
    return jh.KernelHMM(autoregression(2, **options), method)


def changed(rows, value):
    y = Y.copy()
    y[rows] = value
    return y


HARD = {
    "outlier first": changed(0, 1e6),
    "outlier inside": changed(100, -1e6),
    "outlier last": changed(-1, 1e6),
    "outliers of 1e15": changed([60, 61, 200], 1e15),
    "long gap": changed(slice(100, 1100), np.nan),
    "all missing": changed(slice(None), np.nan),
    "stuck": changed(slice(500), 0.75),
    "zeros": changed(slice(None, None, 3), 0),
    "far away": Y + 1e4,
    "random walk": np.cumsum(Y - 0.75),
    "integers": np.round(Y).astype(int),
    "booleans": Y > 0.75,
}


@both_kinds
def test_hard_data_gives_probabilities_and_the_filter_recovers(method):
    model = kernel(method)
    for verb in (model.filter, model.smooth):
        clean = np.mean(verb(Y).regimes[-300:] != REGIMES[-300:])
        for name, y in HARD.items():
            result = verb(y)
            assert_allclose(result.probs.sum(-1), 1, atol=1e-5, err_msg=name)
            assert np.isfinite(result.log_likelihood), name
            if name.startswith(("outlier", "long gap")):
                assert np.mean(result.regimes[-300:] != REGIMES[-300:]) < clean + 0.04, name
    blank = model.filter(HARD["all missing"])
    assert_allclose(blank.probs, 0.5, atol=1e-5)
    assert blank.log_likelihood == 0


@both_kinds
def test_units_and_numbering_change_nothing(method):
    model = kernel(method)
    for verb in ("filter", "smooth"):
        expected = getattr(model, verb)(Y).probs
        for scale in (1e-8, 1e8):
            rescaled = kernel(method, scale=scale, level=3 * scale)
            assert_allclose(getattr(rescaled, verb)(scale * (Y + 3)).probs, expected, atol=1e-3)
        swapped = jh.KernelHMM(model.emission.renumbered(np.array([1, 0])), method)
        assert_allclose(getattr(swapped, verb)(Y).probs[:, ::-1], expected, atol=1e-3)


@both_kinds
def test_identical_regimes_stay_equally_likely(method):
    same = jh.KernelHMM(autoregression(2).renumbered(np.array([0, 0])), method)
    assert_allclose(same.smooth(Y).probs, 0.5, atol=1e-4)


def test_blocks_are_causal_and_resume_as_one_pass():
    model = kernel("likelihood")
    y = np.concatenate([Y, Y[::-1]])
    first, other = model.filter(Y), model.filter(changed(slice(701, None), 1e5))
    assert_array_equal(other.probs[:701], first.probs[:701])
    second = model.filter(y[ROWS:], first.state)
    assert_allclose(second.probs, model.filter(y).probs[ROWS:], atol=1e-3)


def test_a_level_that_float32_cannot_resolve_is_refused():
    with pytest.raises(ValueError, match="float64"):
        kernel("likelihood", level=1e9).filter(Y + 1e9)


@pytest.mark.parametrize("method", ["likelihood", "plain"])
def test_one_row_of_one_regime_has_its_density(method):
    result = jh.KernelHMM(jh.Gaussian([0.0], sd=[2.0]), method).smooth(jnp.ones(1))
    assert_array_equal(result.probs, [[1]])
    assert_allclose(result.log_likelihood, stats.norm.logpdf(1, 0, 2), rtol=1e-6)


def test_labels_bind_and_an_impossible_row_is_named():
    model, table, labels = jh.KernelHMM(jh.Precomputed(2)), np.zeros((20, 2)), np.arange(20) % 2
    table[4] = np.nan
    assert_allclose(model.filter(table, labels=labels).probs, np.eye(2)[labels], rtol=1e-6)
    table[11, 1] = -np.inf
    with pytest.raises(ValueError, match="Row 11 is impossible"):
        model.filter(table, labels=labels)


@both_kinds
def test_gradients_match_finite_differences(float64, method):
    y = changed([9, 77], np.nan)[:150]
    point, rebuild = ravel_pytree(jh.KernelHMM(autoregression(2), method, window=60))
    both = jax.jit(jax.value_and_grad(lambda point: rebuild(point).log_likelihood(jnp.array(y))))
    steps = 1e-6 * np.eye(len(point))
    slopes = [(both(point + step)[0] - both(point - step)[0]) / 2e-6 for step in steps]
    assert np.abs(slopes).min() > 1e-4
    assert_allclose(both(point)[1], slopes, rtol=1e-5, atol=1e-7)


def test_the_gradient_of_a_batch_is_the_sum_of_its_series():
    y = np.reshape(Y[:80], (2, 40, 1))

    @jax.jit
    def slope(shares):
        model = jh.KernelHMM(autoregression(2), window=24)
        return jax.grad(lambda model: model.log_likelihood(y) @ shares)(model).bandwidth

    first, second, both = map(slope, np.float32([[1, 0], [0, 1], [1, 1]]))
    assert np.abs(first - second).max() > 1e-3
    assert_allclose(first + second, both, rtol=1e-3)


def test_vmap_tries_a_grid_of_bandwidths():
    grid = np.array([[0.15, 0.1, 1.0], [0.5, 0.03, 0.2]], np.float32)

    def score(bandwidth):
        return jh.KernelHMM(autoregression(2), bandwidth=bandwidth).filter(Y).log_likelihood

    found = jax.vmap(score)(grid)
    assert_allclose(found, list(map(score, grid)), rtol=1e-6)
    assert abs(found[0] - found[1]) > 0.1


@pytest.mark.slow
@both_kinds
def test_forecast_matches_paths_stepped_one_by_one(method):
    model = jh.KernelHMM(autoregression(2), method, window=40)
    state = model.filter(Y[:70]).state
    forecast = model.forecast(state=state, horizon=4)

    def advance(state, key):
        probs = model.step(state, jnp.nan)[1]
        regime_key, key = jax.random.split(key)
        regime = jax.random.choice(regime_key, 2, p=probs)
        y = model.emission.sample(key, regime, state.belief.history[:1], jnp.zeros(0))
        return model.step(state, y)[0], (probs, y)

    keys = jax.random.split(jax.random.key(5), (5000, 4))
    probs, y = jax.jit(jax.vmap(lambda keys: jax.lax.scan(advance, state, keys)[1]))(keys)
    assert_allclose(forecast.probs[0], probs[0, 0], atol=1e-5)
    assert_allclose(forecast.probs, probs.mean(0), atol=0.015)
    assert_allclose(forecast.mean, y.mean(0), atol=0.06)
    assert_allclose(forecast.variance, y.var(0), rtol=0.08)


@pytest.mark.slow
def test_forecast_after_a_gap_draws_the_missing_lags():
    ar, y = np.array([0.6, 0.3]), np.array([9.0, 9.0, 5.0, 6.0, np.nan, np.nan, 4.0])
    model = jh.KernelHMM(jh.Autoregression([0.0], [ar], sd=[1.0]), window=4)
    first = ar @ [6, 5]
    mean, sd = ar @ [4, ar @ [first, 6]], np.sqrt(1 + 0.3**2 * (1 + 0.6**2))
    quantiles = model.forecast(y, 1).quantiles([0.1, 0.5, 0.9])
    assert_allclose(stats.norm.cdf(quantiles.ravel(), mean, sd), [0.1, 0.5, 0.9], atol=0.01)


def test_a_table_of_log_likelihoods_forecasts_the_cycle_that_it_showed():
    table = np.where(np.eye(3)[np.arange(120) % 3], 0, -9.0)
    forecast = jh.KernelHMM(jh.Precomputed(3)).forecast(table, 4)
    assert_array_equal(forecast.probs.argmax(-1), [0, 1, 2, 0])
    assert forecast.mean is None


@pytest.mark.slow
def test_a_missing_lag_is_drawn_given_the_channel_that_was_seen():
    cov, ar = [[[1, 0.9], [0.9, 1]]] * 2, np.broadcast_to(0.9 * np.eye(2), (2, 1, 2, 2))
    model = jh.KernelHMM(jh.Autoregression(np.zeros((2, 2)), ar, cov=cov), window=10)
    ahead = model.forecast(np.vstack([np.zeros((5, 2)), [np.nan, -3]]), 1)
    assert_allclose(ahead.mean[0, 0], 0.9 * 0.9 * -3, atol=0.02)
    assert_allclose(ahead.variance[0, 0], 1 + 0.81 * 0.19, atol=0.03)


def test_one_step_is_the_forecast_from_the_rows_before():
    model = jh.KernelHMM(jh.Autoregression([0.0, 2.0], [[0.5], [0.1]], [1.0, 0.5]), window=10)
    y = np.random.default_rng(0).normal(1, 1.5, 12)
    each, last = model.one_step(y), model.forecast(y[:-1], 1)
    assert_allclose(each.probs[-1], last.probs[0], atol=1e-4)
    assert_allclose(each.mean[-1], last.mean[0], atol=0.02)
