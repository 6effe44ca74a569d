"""An autoregression carries its missing lags, so that no value that is there is lost."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from support.blocks import COV, LEVELS, MATRIX, VAR, make, side_inputs
from support.enumeration import marginals, prior_of

import jaxhmm as jh
from jaxhmm.backend import platform
from jaxhmm.inference.exact.gaps import filtering
from jaxhmm.inputs.series import Rows

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)


def vector(chain=None):
    return jh.HMM(chain or jh.MarkovChain(MATRIX), jh.Autoregression(LEVELS, VAR, cov=COV))


def gappy(model, rows, missing, seed=0):
    inputs = side_inputs(model, rows, seed)
    y = np.array(model.sample(jax.random.key(seed), rows, **inputs)[1])
    for place in missing:
        y[place] = np.nan
    return y, inputs


def joint_gaussian(emission, path, y, exog=None):
    """The mean and the covariance of all rows after the first `order`, which are whole."""
    (rows, channels), order = y.shape, emission.order
    is_hamilton = isinstance(emission, jh.HamiltonAutoregression)
    level = np.reshape(emission.mean if is_hamilton else emission.intercept, (-1, channels))
    mean, loadings = np.nan_to_num(y), np.zeros((rows, channels, rows, channels))
    for t in range(order, rows):
        k = path[t]
        mean[t] = level[k] + (0 if exog is None else np.asarray(emission.exog[k]) @ exog[t])
        cov = emission.sd[k] ** 2 * np.eye(channels) if emission.cov is None else emission.cov[k]
        loadings[t, :, t] = np.linalg.cholesky(cov)
        for lag, ar in enumerate(np.reshape(emission.ar[k], (order, channels, channels)), 1):
            mean[t] += ar @ (mean[t - lag] - is_hamilton * level[path[t - lag]])
            loadings[t] += np.tensordot(ar, loadings[t - lag], 1)
    loadings = loadings[order:].reshape((rows - order) * channels, -1)
    return mean[order:].ravel(), loadings @ loadings.T


def all_paths(model, y, exog=None, covariates=None):
    """Each path's joint probability with the values, with the missing ones integrated out."""
    paths = list(itertools.product(range(model.n_regimes), repeat=len(y)))
    prior, values = prior_of(model.chain, covariates), y[model.emission.order :].ravel()
    seen, mass = ~np.isnan(values), []
    for path in paths:
        mean, cov = joint_gaussian(model.emission, path, y, exog)
        density = stats.multivariate_normal.pdf(values[seen], mean[seen], cov[seen][:, seen])
        mass.append(prior(path) * density)
    return np.array(paths), np.array(mass)


def test_one_missing_lag_does_not_discard_a_row_that_decides_the_regime():
    ar = np.tile(0.2 * np.eye(2), (2, 1, 1, 1))
    emission = jh.Autoregression([[-3, -3], [0, 0]], ar, sd=1)
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.02, 0.98]]), emission)
    y = np.array([[0, 0]] * 3 + [[0, np.nan], [-6, np.nan]])
    model = model.replace(emission=emission.replace(sd=jnp.ones(2)))
    expected = marginals(*all_paths(model, y))[-1]
    assert expected[0] > 0.9999
    assert_allclose(model.filter(y).probs[-1], expected, atol=1e-9)


def hamilton():
    emission = jh.HamiltonAutoregression([-1.0, 2.0], [[0.5], [-0.3]], [1.0, 0.7])
    return jh.HMM(make("covariate", "full").chain, emission)


EXACT = {
    "vector": (vector, [(2, 0), 4, (6, 1)]),
    "durations": (lambda: vector(make("semi_markov", "full").chain), [(2, 0), 4, (6, 1)]),
    "hamilton": (hamilton, [3]),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "vector")) for c in EXACT]
)
def test_every_verb_is_exact_where_the_hidden_state_remembers_the_row_of_the_gap(case):
    model = EXACT[case][0]()
    y, inputs = gappy(model, 7, EXACT[case][1])
    paths, mass = all_paths(model, y, **inputs)
    found, law, hot = model.smooth(y, **inputs), mass / mass.sum(), np.eye(2)[paths]
    assert_allclose(found.log_likelihood, np.log(mass.sum()), rtol=1e-9)
    assert_allclose(found.probs, marginals(paths, mass), atol=1e-9)
    pairs = np.einsum("p,pti,ptj->tij", law, hot[:, :-1], hot[:, 1:])
    assert_allclose(model.pairwise(y, **inputs), pairs, atol=1e-9)
    assert_allclose(model.fixed_lag(3).filter(y, **inputs).probs[-1], found.probs[3], atol=1e-9)
    if case != "durations":  # whose best path of hidden states also says when the first run began
        assert_array_equal(model.viterbi(y, **inputs), paths[mass.argmax()])
    drawn = np.asarray(model.sample_paths(KEY, y, 20_000, **inputs))
    assert_allclose(
        np.bincount(drawn @ 2 ** np.arange(7)[::-1], minlength=128) / 2e4, law, atol=0.012
    )


def test_longer_gaps_stay_close_to_a_sum_over_paths():
    model, errors = vector(), []
    for seed in range(6):
        places = np.argwhere(np.random.default_rng(seed).random((6, 2)) < 0.5) + np.array([1, 0])
        y, _ = gappy(model, 7, list(map(tuple, places)), seed)
        paths, mass = all_paths(model, y)
        found = model.smooth(y)
        errors.append(abs(found.probs - marginals(paths, mass)).max())
        assert_allclose(found.log_likelihood, np.log(mass.sum()), atol=0.02)
    assert max(errors) < 0.04  # the manual's figure


def test_one_regime_is_a_kalman_filter_whose_predictions_and_residuals_are_exact():
    rng = np.random.default_rng(0)
    ar, exog = rng.uniform(-0.4, 0.4, (1, 2, 2, 2)), rng.normal(size=(1, 2, 1))
    model = jh.HMM(
        jh.MarkovChain([[1.0]]), jh.Autoregression([[1, -2]], ar, cov=COV[:1], exog=exog)
    )
    y, inputs = gappy(model, 14, [(3, 0), 4, 5, (7, 1), (8, 1), (9, 0), (13, 1)])
    mean, cov = joint_gaussian(model.emission, [0] * 14, y, **inputs)
    values, (centre, variance) = y[2:].ravel(), np.zeros((2, 24))
    for place in range(24):
        past = ~np.isnan(values) & (np.arange(24) < place - place % 2)
        gain = np.linalg.solve(cov[past][:, past], cov[past, place])
        centre[place] = mean[place] + gain @ (values - mean)[past]
        variance[place] = cov[place, place] - gain @ cov[past, place]
    found = model.one_step(y, **inputs)
    assert_allclose(found.mean[2:].ravel(), centre)
    assert_allclose(found.quantiles(0.05)[2:].ravel(), stats.norm.ppf(0.05, centre, variance**0.5))
    assert_allclose(model.residuals(y, **inputs)[2:].ravel(), (values - centre) / variance**0.5)
    assert_allclose(model.log_likelihood(y, **inputs), np.log(all_paths(model, y, **inputs)[1][0]))


def test_it_is_kims_filter_of_the_same_switching_linear_system():
    model = vector()
    y, _ = gappy(model, 60, [(slice(3, 40), 1), slice(20, 24), (slice(45, None, 2), 0)])
    system = jh.LinearSystem(
        np.array(VAR)[:, 0], COV, np.eye(2), None, LEVELS, None, y[0], np.zeros((2, 2))
    )
    expected, found = jh.SwitchingKalman(model.chain, system).filter(y[1:]), model.filter(y)
    assert_allclose(found.probs[1:], expected.probs, atol=1e-9)
    assert_allclose(found.log_predictive[1:], expected.log_predictive, atol=1e-9)


def wrapped():
    """Atoms around one part of a product, beside counts and a Student autoregression."""
    lagged = jh.ZeroInflated(jh.Autoregression([0, 3], [[0.5], [0.2]], [1, 0.7]), [0.3, 0.1])
    student = jh.Autoregression([1, -1], [[0.3, 0.2], [0.1, -0.4]], [1, 2], dof=[4.0, 8.0])
    return jh.HMM(jh.MarkovChain(MATRIX), jh.Product([jh.Poisson([2, 7]), lagged, student]))


@pytest.mark.parametrize("build", [vector, pytest.param(wrapped, marks=pytest.mark.slow)])
def test_streams_batches_lists_and_traced_calls_agree(build):
    model = build()
    y, _ = gappy(model, 12, [0, (1, 1), (2, 1), (3, 0), (7, -1), 8, (11, 1)])
    whole, _ = gappy(model, 12, [])
    expected, state = model.filter(y), model.init()
    for row, probs in zip(y, expected.probs, strict=True):
        state, stepped = model.step(state, row)
        assert_allclose(stepped, probs, atol=1e-10)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), state, expected.state)
    assert_allclose(model.filter(y[9:], model.filter(y[:9]).state).probs, expected.probs[9:])
    traced = jax.jit(lambda y: model.filter(y).probs)
    for own, in_batch in zip((y, whole), model.filter(np.stack([y, whole])).probs, strict=True):
        assert_allclose([in_batch, traced(own)], [model.filter(own).probs] * 2, atol=1e-10)
    assert_allclose(model.filter([y[:5], whole])[0].probs, expected.probs[:5], atol=1e-10)


def test_a_channel_that_starts_late_costs_only_its_own_first_value_in_any_units_and_order():
    model = vector()
    y, _ = gappy(model, 12, [(slice(6), 0)])
    found = model.filter(y)
    assert (np.asarray(found.log_predictive) != 0).tolist() == [False] + [True] * 11
    scale, shift, (intercept, ar) = (
        np.array([1e4, 1e-3]),
        np.array([5e5, 2]),
        map(np.array, (LEVELS, VAR)),
    )
    ar = ar * scale[:, None] / scale
    intercept = intercept * scale + shift - ar[:, 0] @ shift
    cov = np.array(COV) * np.outer(scale, scale)
    other = jh.Autoregression(intercept[:, ::-1], ar[..., ::-1, ::-1], cov=cov[:, ::-1, ::-1])
    moved = model.replace(emission=other).filter((y * scale + shift)[:, ::-1])
    assert_allclose(moved.probs, found.probs, atol=1e-7)
    assert_allclose(moved.log_likelihood, found.log_likelihood - np.log(scale) @ [5, 11])


def test_a_late_random_walk_at_a_high_level_is_no_outlier():
    emission = jh.Autoregression(LEVELS, np.tile(np.diag([0.0, 1]), (2, 1, 1, 1)), [[1, 1], [1, 2]])
    model, y = jh.HMM(jh.MarkovChain(MATRIX), emission), np.c_[np.zeros(12), np.arange(12.0)]
    y[:6, 1] = np.nan
    assert_allclose(model.filter(y + np.array([0, 1e6])).probs, model.filter(y).probs, atol=1e-9)


def test_rows_start_anew_after_one_that_lacks_a_value_and_a_regressor():
    model = make("markov", "regression")
    y, inputs = gappy(model, 9, [4])
    inputs["exog"][4] = np.nan
    counted = np.asarray(model.filter(y, **inputs).log_predictive) != 0
    assert np.flatnonzero(counted).tolist() == [2, 3, 7, 8]


@pytest.mark.slow
def test_a_part_of_a_product_does_not_lose_a_value_to_another_parts_gap():
    model = wrapped()
    y, _ = gappy(model, 9, [(4, 0)])
    counts, *lagged = model.emission.parts
    table = stats.poisson.logpmf(np.nan_to_num(y[:, :1]), counts.rate) * ~np.isnan(y[:, :1])
    rest = jh.Product(lagged)
    table += np.asarray(rest.log_evidence(Rows(y[:, 1:]), rest.blank_history())[0])
    table[:2] = 0
    expected = jh.HMM(model.chain, jh.Precomputed(2)).log_likelihood(np.asarray(table))
    assert_allclose(model.log_likelihood(y), expected)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [False, True])
def test_a_missing_value_may_have_been_the_atom(repeats):
    emission = jh.ZeroInflated(jh.Autoregression([2.0], [[0.5]], 1), [0.3], repeats=repeats)
    model, atom = jh.HMM(jh.MarkovChain([[1.0]]), emission), 6.0 * repeats
    lag_mean = 0.3 * atom + 0.7 * 5
    lag_variance = 0.7 + 0.3 * 0.7 * (5 - atom) ** 2
    expected = 0.7 * stats.norm.pdf(3.3, 2 + 0.5 * lag_mean, (1 + lag_variance / 4) ** 0.5)
    assert_allclose(model.log_likelihood([6.0, np.nan, 3.3]), np.log(expected))


@pytest.mark.slow
def test_student_noise_keeps_its_tails_across_a_gap():
    model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Autoregression([0.0], [[0.8]], 1, dof=4.0))
    for value in (0.0, 2.0, 5.0, 30.0):

        def joint(lag, value=value):
            return stats.t.pdf(lag, 4) * stats.t.pdf(value - 0.8 * lag, 4)

        expected = integrate.quad(joint, -200, 200, points=[0, value / 0.8])[0]
        assert_allclose(
            model.log_likelihood([0, np.nan, value]),
            np.log(expected),
            atol=0.7 if value > 5 else 0.2,
        )


@pytest.mark.slow
def test_the_gradient_is_the_likelihoods_also_at_a_transition_of_zero():
    y, _ = gappy(vector(), 9, [(0, 1), (2, 0), 4, 5, (6, 1)])

    def value(leave, ar, sd):
        chain = jh.MarkovChain(jnp.array([[0.9, 0.1], [leave, 1 - leave]]), [0.5, 0.5])
        return jh.HMM(chain, jh.Autoregression(LEVELS, ar * np.array(VAR), sd=sd)).log_likelihood(y)

    at, value = np.array([0.0, 1, 0.9]), jax.jit(value)
    slopes = [(value(*(at + 1e-7 * axis)) - value(*at)) / 1e-7 for axis in np.eye(3)]
    assert_allclose(jax.grad(value, (0, 1, 2))(*at), slopes, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", [False, True])
def test_a_gradient_that_goes_in_blocks_is_the_same(accelerator, monkeypatch):
    model = vector()
    y = np.stack([gappy(model, 11, [(2, 0), 4, (n, 1)])[0] for n in (5, 9)])

    def gradient():
        return jax.grad(lambda model: model.log_likelihood(y).sum())(model)

    expected = gradient()
    monkeypatch.setattr(filtering, "MOST_KEPT", 0)
    jax.clear_caches()
    with platform.as_accelerator(accelerator):
        jax.tree.map(assert_allclose, gradient(), expected)


@pytest.mark.slow
def test_a_forecast_starts_from_a_state_whose_lags_are_missing():
    model = vector()
    y, _ = gappy(model, 5, [(4, 1)])
    state, blank = model.filter(y).state, np.vstack([y, np.full((2, 2), np.nan)])
    paths, mass = all_paths(model, blank)
    seen, first, second, below = ~np.isnan(blank[1:].ravel()), 0, 0, 0
    ahead = model.forecast(state=state, horizon=2)
    for path, share in zip(paths, mass / mass.sum(), strict=True):
        mean, cov = joint_gaussian(model.emission, path, blank)
        gain = np.linalg.solve(cov[seen][:, seen], cov[seen, -4:]).T
        centre = mean[-4:] + gain @ (blank[1:].ravel() - mean)[seen]
        variance = np.diag(cov[-4:, -4:] - gain @ cov[seen, -4:])
        first, second = first + share * centre, second + share * (centre**2 + variance)
        below += share * stats.norm.cdf(ahead.quantiles(0.1).ravel(), centre, variance**0.5)
    assert_allclose(ahead.mean.ravel(), first)
    assert_allclose(ahead.variance.ravel(), second - first**2)
    assert_allclose(below, 0.1, atol=0.006)
    drawn = jax.vmap(lambda key: model.sample(key, 2, state=state)[1])(jax.random.split(KEY, 8000))
    assert_allclose(drawn.mean(0).ravel(), first, atol=0.08)


@pytest.mark.parametrize("lag", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_state_from_an_earlier_release_carries_on(lag):
    model = vector() if lag is None else vector().fixed_lag(lag)
    y, _ = gappy(vector(), 12, [(9, 0)])
    state = model.filter(y[:9]).state
    if lag is None:
        old = state.belief.replace(unknown=None)
    else:
        old = state.belief.replace(now=state.belief.now.replace(unknown=None), evidence=None)
    state, expected = state.replace(belief=old), model.filter(y).probs[9:]
    assert_allclose(model.filter(y[9:], state).probs, expected)
    for row, probs in zip(y[9:], expected, strict=True):
        state, stepped = model.step(state, row)
        assert_allclose(stepped, probs)
