"""The filters and the smoother, against statsmodels, NumPy, a sum over paths and the HMM."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.models_kalman import CHAIN, collapsing_filter, over_paths, random_arrays

import jaxhmm as jh

TRANSITION, INITIAL = np.array([[0.9, 0.1], [0.25, 0.75]]), np.array([0.3, 0.7])
LOCAL_TREND = np.array([[1.0, 1], [0, 1]])


def with_gaps(rng, y):
    y = np.where(rng.random(y.shape) < 0.2, np.nan, y)
    y[len(y) // 2] = np.nan
    return y


def alone(**arrays):
    return jh.SwitchingKalman(jh.MarkovChain([[1.0]]), jh.LinearSystem(**arrays))


def peer(y, dynamics, state_cov, loading, cov, shift=0, intercept=0):
    smoother = pytest.importorskip("statsmodels.tsa.statespace.kalman_smoother").KalmanSmoother
    model = smoother(y.shape[1], len(dynamics), tolerance=0)
    model.bind(np.ascontiguousarray(y))
    model["transition"], model["state_cov"], model["design"] = dynamics, state_cov, loading
    model["obs_cov"], model["selection"] = cov, np.eye(len(dynamics))
    model["state_intercept"] = shift + np.zeros(len(dynamics))
    model["obs_intercept"] = intercept + np.zeros(y.shape[1])
    return model


def assert_equals_peer(model, y, expected, first=0, atol=1e-8):
    filtered, smoothed = model.filter(y), model.smooth(y)
    assert_allclose(filtered.log_predictive[first:], expected.llf_obs[first:], 0, atol)
    assert_allclose(filtered.latent[first:], expected.filtered_state.T[first:], 0, atol)
    assert_allclose(filtered.latent_cov[first:], expected.filtered_state_cov.T[first:], 0, atol)
    assert_allclose(smoothed.latent, expected.smoothed_state.T, 0, atol)
    assert_allclose(smoothed.latent_cov, expected.smoothed_state_cov.T, 0, atol)


@pytest.mark.parametrize("shape", [(2, 3), pytest.param((8, 7), marks=pytest.mark.slow)])
def test_one_regime_is_statsmodels_kalman_filter_and_smoother(shape, float64):
    rng = np.random.default_rng(0)
    arrays = {name: value[0] for name, value in list(random_arrays(rng, 1, *shape).items())[:6]}
    y = with_gaps(rng, rng.normal(size=(60, shape[1])))
    (other := peer(y, *arrays.values())).initialize_stationary()
    assert_equals_peer(alone(**arrays), y, other.smooth())


@pytest.mark.slow
def test_a_moving_average_with_no_noise_of_its_own_is_statsmodels(float64):
    y = np.random.default_rng(0).normal(size=(200, 1))
    arrays = {"dynamics": np.eye(2, k=-1), "state_cov": np.diag([1, 0]), "loading": [[1, 0.6]]}
    (other := peer(y, *map(np.array, arrays.values()), np.zeros((1, 1)))).initialize_stationary()
    assert_equals_peer(alone(**arrays), y, other.smooth())


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "atol"), [(True, 1e-8), (False, 2e-3)])
@pytest.mark.parametrize("initial_cov", [None, 1e14 * np.eye(2)], ids=["default", "given"])
def test_a_diffuse_start_is_statsmodels_exact_one(initial_cov, x64, atol):
    y = 300 + np.cumsum(np.random.default_rng(0).normal(size=(40, 1)), 0)
    y[[1, 2, 20]] = np.nan
    arrays = {"dynamics": LOCAL_TREND, "state_cov": np.diag([0.3, 0.01]), "loading": np.eye(1, 2)}
    (other := peer(y, *arrays.values(), np.eye(1))).initialize_diffuse()
    with jax.enable_x64(x64):
        model = alone(**arrays, cov=[[1]], initial_cov=initial_cov)
        assert_equals_peer(model, y, other.smooth(), first=4, atol=atol)
        assert model.filter(y).latent_cov[0, 1, 1] > 1e8
        assert (model.filter(y).log_predictive[:4] == 0).all() == (initial_cov is None)


LARGER = [("imm", 3, 2), ("kim", 8, 2), ("imm", 8, 3), ("kim", 2, 9)]


@pytest.mark.parametrize(
    ("method", "size", "channels"),
    [("kim", 3, 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in LARGER)],
)
def test_each_filter_is_its_transcription(method, size, channels, float64):
    rng = np.random.default_rng(1)
    arrays = random_arrays(rng, 2, size, channels)
    y = with_gaps(rng, rng.normal(size=(40, channels)))
    chain = jh.MarkovChain(TRANSITION, INITIAL)
    found = jh.SwitchingKalman(chain, jh.LinearSystem(**arrays), method).filter(y)
    expected = collapsing_filter(arrays, TRANSITION, INITIAL, y, method)
    for name, own in zip(
        ("probs", "log_predictive", "latent", "latent_cov"), expected, strict=True
    ):
        assert_allclose(getattr(found, name), own, atol=1e-10, err_msg=name)
    assert found.log_predictive[20] == 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kim", "imm"])
def test_the_smoother_is_near_a_sum_over_paths(method, float64):
    errors = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        arrays = random_arrays(rng, 2, 2, 1)
        for name in ("loading", "cov", "intercept"):
            arrays[name][1] = arrays[name][0]
        model = jh.SwitchingKalman(
            jh.MarkovChain(TRANSITION, INITIAL), jh.LinearSystem(**arrays), method
        )
        y = np.asarray(model.sample(jax.random.key(seed), 7)[1])
        total, probs, latent = over_paths(arrays, TRANSITION, INITIAL, y)
        found = model.smooth(y)
        gaps = found.log_likelihood - total, found.probs - probs, found.latent - latent
        errors.append([np.abs(gap).mean() for gap in gaps])
    assert (np.mean(errors, 0) < [0.03, 0.005, 0.02]).all()


CHAINS = {
    "markov": CHAIN,
    "zeros": jh.MarkovChain([[0.9, 0.1], [0, 1]], [1, 0]),
    "durations": jh.SemiMarkovChain([[0, 1], [1, 0]], [[0.2, 0.8], [0.5, 0.5]], [0.7, 0.5]),
    "covariates": jh.CovariateChain([[0, -2], [-1, 0]], [[[0], [1]], [[-1], [0]]]),
}


@pytest.mark.parametrize(
    ("chain", "method"),
    [
        ("markov", "kim"),
        pytest.param("zeros", "kim", marks=pytest.mark.slow),
        pytest.param("durations", "kim", marks=pytest.mark.slow),
        pytest.param("durations", "imm", marks=pytest.mark.slow),
        pytest.param("covariates", "imm", marks=pytest.mark.slow),
    ],
)
def test_with_no_memory_it_is_the_hmm(chain, method):
    rng, labels = np.random.default_rng(0), np.where(np.arange(30) == 20, 1, -1)
    given = {"labels": labels} | (
        {"covariates": rng.normal(size=30)} if chain == "covariates" else {}
    )
    y = with_gaps(rng, 1 + rng.normal(size=(30, 1)))
    system = jh.LinearSystem([[0]], [[[0.5]], [[2]]], [[1]], [[0.5]], [[0], [2]])
    model = jh.SwitchingKalman(CHAINS[chain], system, method)
    hmm = jh.HMM(CHAINS[chain], jh.Gaussian([0, 2], np.sqrt([1, 2.5])))
    found, expected = model.smooth(y, **given), hmm.smooth(y, **given)
    assert_allclose(found.probs, expected.probs, atol=1e-5)
    assert_allclose(found.log_predictive, expected.log_predictive, atol=1e-5)


@pytest.mark.slow
def test_a_value_that_is_known_adds_nothing_and_a_contradiction_is_impossible():
    y = np.random.default_rng(0).normal(size=(20, 1))
    once = alone(dynamics=[[0.5]], state_cov=[[1]], loading=[[1]])
    twice = alone(dynamics=[[0.5]], state_cov=[[1]], loading=[[1], [3]])
    expected = stats.norm.logpdf(y[1:] - 0.5 * y[:-1])[:, 0]
    assert_allclose(once.filter(y).log_predictive[1:], expected, atol=1e-5)
    assert_allclose(twice.filter(y * [1, 3]).log_predictive[1:], expected, atol=1e-5)
    with pytest.raises(jh.InputError, match="impossible"):
        twice.filter(y * [1, 2])


@pytest.mark.slow
def test_units_and_a_diffuse_level_change_no_probability():
    def smoothed(scale, level):
        state_cov = scale**2 * np.array([np.diag([0.01, 1e-4]), np.diag([0.01, 1.0])])
        system = jh.LinearSystem(LOCAL_TREND, state_cov, [[1, 0]], [[scale**2]])
        return jh.SwitchingKalman(CHAIN, system).smooth(scale * (level + y))

    y = np.r_[np.zeros(20), np.arange(0, 60, 3)] + np.random.default_rng(0).normal(size=40)
    expected = smoothed(1, 0)
    for scale, level in ((1e-6, 0), (1e6, 0), (1, 2000)):
        assert_allclose((found := smoothed(scale, level)).probs, expected.probs, atol=2e-3)
        assert_allclose(found.latent[:, 0] / scale - level, expected.latent[:, 0], atol=5e-3)


@pytest.mark.slow
def test_a_diffuse_start_ends_though_the_dynamics_switch(float64):
    dynamics = [np.eye(4) + step * np.eye(4, k=1) for step in (1, 0.5)]
    model = jh.SwitchingKalman(CHAIN, jh.LinearSystem(dynamics, np.eye(4), np.eye(1, 4), [[1]]))
    found = model.filter(np.random.default_rng(0).normal(size=12))
    assert_array_equal(found.log_predictive == 0, np.arange(12) < 4)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(2, 131), (20, 3)])
def test_a_batch_that_goes_in_panels_gives_each_series_and_its_gradient(size, count, float64):
    rng = np.random.default_rng(0)
    model = jh.SwitchingKalman(CHAIN, jh.LinearSystem(**random_arrays(rng, 2, size, 1)))
    y = rng.normal(size=(count, 12, 1))
    assert_allclose(model.filter(y).probs, [model.filter(own).probs for own in y], atol=1e-12)
    slope = jax.jit(jax.grad(lambda y: model.log_likelihood(y).sum()))
    assert_allclose(slope(y), [slope(own) for own in y], atol=1e-10)


@pytest.mark.slow
def test_a_batch_of_models_and_the_gradient_agree_with_plain_calls(float64):
    rng = np.random.default_rng(0)
    models = [
        jh.SwitchingKalman(CHAIN, jh.LinearSystem(**random_arrays(rng, 2, 2, 1))) for _ in "ab"
    ]
    y = with_gaps(rng, rng.normal(size=(3, 2, 30, 1)))
    found = jax.tree.map(lambda *leaves: np.stack(leaves), *models).log_likelihood(y)
    assert_allclose(found, [list(map(jh.Model.log_likelihood, models, pair)) for pair in y])
    slopes = jax.grad(jh.Model.log_likelihood)(models[0], y[0, 0]).system
    for name in ("dynamics", "state_cov", "cov", "initial_mean"):
        step = np.ones(getattr(slopes, name).shape)

        def at(size, name=name, step=step):
            value = getattr(models[0].system, name) + size * step
            return models[0].replace(system=models[0].system.replace(**{name: value}))

        change = at(1e-6).log_likelihood(y[0, 0]) - at(-1e-6).log_likelihood(y[0, 0])
        assert_allclose(np.sum(getattr(slopes, name) * step), change / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"loading": [1, 0]}, "`loading` has shape"),
        ({"dynamics": np.eye(3)}, r"`dynamics` has shape \(3, 3\), but must be \(2, 2\)"),
        ({"state_cov": [[1, 2], [2, 1]]}, "`state_cov` must be positive semidefinite"),
        ({"state_cov": [[0, 0.1], [0.1, 1]]}, "`state_cov` must be positive semidefinite"),
        ({"state_cov": [[1, 0.5], [0, 1]]}, "`state_cov` must be symmetric"),
        ({"cov": [[-1]]}, "`cov` must be positive semidefinite"),
        ({"cov": [1]}, "`cov` has shape"),
        ({"cov": np.ones((2, 1, 1)), "intercept": np.ones((3, 1))}, "number of regimes"),
        ({"cov": np.ones((3, 1, 1))}, "The chain has 2 regimes, but `cov` has 3"),
        ({"initial_mean": np.ones((2, 2))}, "`initial_mean` has shape"),
    ],
)
def test_a_system_that_makes_no_sense_is_refused(arrays, message):
    arrays = {"dynamics": np.eye(2), "state_cov": np.eye(2), "loading": [[1, 0]]} | arrays
    with pytest.raises(ValueError, match=message):
        jh.SwitchingKalman(CHAIN, jh.LinearSystem(**arrays))


def test_a_state_too_large_for_memory_is_refused():
    chain, unit = jh.MarkovChain(np.full((40, 40), 1 / 40)), np.eye(300)
    with pytest.raises(ValueError, match=r"A state of 300 entries.*GiB"):
        jh.SwitchingKalman(chain, jh.LinearSystem(unit, unit, unit[:1]))
