"""Hard data and hard chains, in both precisions, against the textbook recursion in float64."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.enumeration import sequential

import jaxhmm as jh
from jaxhmm.backend import platform

# Every series pads to the same length, so each verb compiles once for each arithmetic.
ROWS = 1100
STICKY = np.array([[0.9, 0.07, 0.03], [0.05, 0.9, 0.05], [0.02, 0.08, 0.9]])
INITIAL, MEAN, SD = np.array([0.5, 0.3, 0.2]), np.array([0.0, 2.0, 5.0]), np.array([1, 0.7, 1.5])


@pytest.fixture(params=[32, 64], autouse=True)
def tolerance(request):
    with jax.enable_x64(request.param == 64):
        yield 2e-4 if request.param == 32 else 1e-8


def ordinary():
    regimes = np.arange(ROWS) // 20 % 3
    y = MEAN[regimes] + SD[regimes] * np.random.default_rng(0).normal(size=ROWS)
    return y.astype(np.float32).astype(float)


def changed(where, value):
    y = ordinary()
    y[where] = value
    return y


def check(y, tolerance, transition=STICKY, initial=INITIAL, mean=MEAN, sd=SD):
    model = jh.HMM(jh.MarkovChain(transition, initial), jh.Gaussian(mean, sd))
    table = np.nan_to_num(stats.norm.logpdf(y[:, None], mean, sd))
    peaks = table.max(1, keepdims=True)
    value, filtered, smoothed, _ = sequential(np.array(transition, float), initial, table - peaks)
    result = model.smooth(y)
    assert_allclose(model.filter(y).probs, filtered, atol=tolerance)
    assert_allclose(result.probs, smoothed, atol=tolerance)
    assert_allclose(result.log_likelihood, value + peaks.sum(), rtol=tolerance, atol=tolerance)
    return model


SERIES = {
    "all missing": lambda: changed(slice(None), np.nan),
    "a gap of 1,000": lambda: changed(slice(50, 1050), np.nan),
    "outlier first": lambda: changed(0, 1e6),
    "outlier within": lambda: changed(500, -1e6),
    "outlier last": lambda: changed(-1, 1e6),
    "a third zeros": lambda: changed(slice(None, None, 3), 0),
    "stuck": lambda: changed(slice(300, None), 1.25),
    "random walk": lambda: np.round(np.cumsum(ordinary() - 2.3) * 64) / 64,
    "far outside": lambda: np.round(ordinary() * 64) / 64 + 1000,
}
CHAINS = {
    "absorbing": ([[0.99, 0.01, 0], [0, 0.99, 0.01], [0, 0, 1]], [1, 0, 0]),
    "periodic": (np.roll(np.eye(3), 1, 1), INITIAL),
    "unreachable": ([[0.9, 0.1, 0], [0.1, 0.9, 0], [0.3, 0.3, 0.4]], [0.5, 0.5, 0]),
    "rates of 1e-30": (np.eye(3) + 1e-30 * (1 - np.eye(3)), INITIAL),
}


@pytest.mark.parametrize("name", SERIES)
def test_hard_series_get_the_textbook_answer(name, tolerance):
    check(SERIES[name](), tolerance)


@pytest.mark.parametrize("name", CHAINS)
def test_hard_chains_get_the_textbook_answer(name, tolerance):
    # Where a chain never forgets, float32's roundings of the evidence add up.
    check(ordinary(), 10 * tolerance, *CHAINS[name])


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_a_change_of_units_changes_nothing(scale, tolerance):
    check(ordinary() * scale, tolerance, mean=MEAN * scale, sd=SD * scale)


@pytest.mark.parametrize("transition", [STICKY, CHAINS["unreachable"][0]])
def test_a_row_with_no_evidence_scores_exactly_zero(transition):
    gaps = np.r_[0, 5:300:3, ROWS - 1]
    model = jh.HMM(jh.MarkovChain(transition, INITIAL), jh.Gaussian(MEAN, SD))
    terms = np.asarray(model.filter(changed(gaps, np.nan)).log_predictive)
    assert_array_equal(np.flatnonzero(terms == 0), gaps)


def test_identical_regimes_follow_the_chain_alone(tolerance):
    check(ordinary(), tolerance, mean=0 * MEAN, sd=0 * SD + 2)


def test_renumbering_the_regimes_renumbers_the_answer(tolerance):
    model, y, order = check(ordinary(), tolerance), ordinary(), [2, 0, 1]
    expected = np.asarray(model.smooth(y).probs)[:, order]
    assert_allclose(model.renumbered(order).smooth(y).probs, expected, atol=tolerance)


def test_a_level_of_1e9_is_right_in_float64_and_refused_in_float32(tolerance):
    if jax.config.jax_enable_x64:
        check(ordinary() + 1e9, tolerance, mean=MEAN + 1e9)
    else:
        with pytest.raises(ValueError, match="float64"):
            check(ordinary() + 1e9, tolerance, mean=MEAN + 1e9)


def test_a_series_no_longer_than_its_lags_has_no_evidence():
    emission = jh.Autoregression(MEAN, np.full((3, 2), 0.2), SD)
    model = jh.HMM(jh.MarkovChain(STICKY, INITIAL), emission)
    for rows in (1, 2):
        result = model.smooth(ordinary()[:rows])
        assert_allclose(result.probs, [INITIAL, INITIAL @ STICKY][:rows], atol=1e-6)
        assert_allclose(result.log_likelihood, 0, atol=1e-6)


def test_one_regime_gives_the_plain_likelihood():
    y = ordinary()[:50]
    result = jh.HMM(jh.MarkovChain([[1]]), jh.Gaussian([1], [2])).smooth(y)
    assert_allclose(result.probs, 1, atol=1e-6)
    assert_allclose(result.log_likelihood, stats.norm.logpdf(y, 1, 2).sum(), rtol=1e-6)


def test_an_impossible_row_is_named_and_spoils_no_other_series():
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0, 1]], [1, 0]), jh.Categorical(np.eye(2)))
    good, bad = np.array([0.0, 0, 1, 1, 1]), np.array([0.0, 0, 1, 0, 1])
    assert model.log_likelihood(bad) == -np.inf
    with pytest.raises(ValueError, match="Row 3 is impossible"):
        model.filter(bad)
    both = jax.jit(model.filter)(np.stack([good, bad])[..., None])
    assert_array_equal(both.status, [jh.Status.OK, jh.Status.IMPOSSIBLE])
    assert_array_equal(both.regimes, [good, [-1] * 5])
    assert_allclose(both.log_likelihood, [np.log(0.09), -np.inf], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("accelerated", [False, True])
def test_an_outliers_rounding_makes_no_row_impossible(accelerated):
    emission = jh.Autoregression([0.0, 1.2], [[0.3, 0.1], [0.2, -0.1]], sd=[0.9, 1.1])
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), emission)
    y = np.random.default_rng(0).normal(size=(1, 6000, 1))
    y[0, ::50, 0] = np.geomspace(1e4, 1e8, 120)
    with platform.as_accelerator(accelerated):
        found = jax.jit(lambda model: model.smooth(y))(model)
    assert not found.status.any()
    assert (np.asarray(found.regimes)[0, 50::50] == 1).all()  # the wider regime
