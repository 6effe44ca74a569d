"""`Garch`, and an emission of the user's own with a state."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxhmm as jh
from jaxhmm.backend import platform
from jaxhmm.emissions.recursive import recurrence

pytestmark = pytest.mark.usefixtures("float64")

KEY, TRANSITION = jax.random.key(0), np.array([[0.95, 0.05], [0.2, 0.8]])
VALUES = {
    "omega": [0.05, 0.4],
    "alpha": [0.03, 0.2],
    "beta": [0.85, 0.6],
    "gamma": [0.12, -0.1],
    "mean": [0.1, -0.3],
    "dof": [9.0, 6.0],
    "skew": [-0.3, 0.2],
}
Y = np.random.default_rng(0).standard_t(5, 60)
Y[[7, 20, 21]] = np.nan


def skewed_model():
    return jh.HMM(jh.MarkovChain(TRANSITION), jh.Garch(**VALUES))


def hansen(z, dof, skew):
    """Hansen (1994), equations 10 to 13."""
    c = np.exp(special.gammaln((dof + 1) / 2) - special.gammaln(dof / 2)) / np.sqrt(
        np.pi * (dof - 2)
    )
    a = 4 * skew * c * (dof - 2) / (dof - 1)
    b = np.sqrt(1 + 3 * skew**2 - a**2)
    side = np.where(z < -a / b, 1 - skew, 1 + skew)
    return b * c * (1 + ((b * z + a) / side) ** 2 / (dof - 2)) ** (-(dof + 1) / 2)


def plain_filter(y):
    """Each row's log density, and the regime probabilities and variances of the row after."""
    omega, alpha, beta, gamma, mean, dof, skew = map(np.array, VALUES.values())
    downside = integrate.quad_vec(lambda z: z**2 * hansen(z, dof, skew), -np.inf, 0)[0]
    persistence = alpha + gamma * downside + beta
    prior, variance, terms = np.array([0.8, 0.2]), omega / (1 - persistence), []
    for row, value in enumerate(y):
        shock, sd = value - mean, np.sqrt(variance)
        joint = prior * (hansen(shock / sd, dof, skew) / sd if row and value == value else 1)
        terms.append(np.log(joint.sum()))
        prior = joint / joint.sum() @ TRANSITION
        news = (alpha + gamma * (shock < 0)) * shock**2 + beta * variance
        variance = omega + (news if value == value else persistence * variance)
    return np.array(terms), prior, variance


def test_the_filter_is_a_plain_loop_with_leverage_skew_and_missing_rows():
    assert_allclose(skewed_model().filter(Y).log_predictive, plain_filter(Y)[0], atol=1e-7)


def test_a_stream_and_a_saved_state_carry_the_variance(tmp_path):
    model = skewed_model()
    state = model.init()
    for value in Y[:22]:
        state, _ = model.step(state, value)
    jh.save(tmp_path / "state", state)
    jh.save(tmp_path / "model", model)
    middle = jh.load(tmp_path / "model").filter(Y[22:40], jh.load(tmp_path / "state"))
    last = model.filter(Y[40:], middle.state)
    terms = np.append(middle.log_predictive, last.log_predictive)
    assert_allclose(terms, plain_filter(Y)[0][22:], atol=1e-7)


@pytest.mark.parametrize("order", [0, 1])
def test_a_shock_whose_lag_or_regressor_is_missing_takes_its_expectation(order, tmp_path):
    x = np.where(np.isin(np.arange(60), [0, 30]), np.nan, np.cos(np.arange(60)))
    emission = jh.Garch([0.1], [0.2], [0.7], ar=[[0.5]] if order else None, exog=[[2.0]])
    variance, terms = 1.0, []
    for shock in Y - 0.5 * (np.r_[np.nan, Y[:-1]] if order else 0) - 2 * x:
        terms.append(np.nan_to_num(stats.norm.logpdf(shock, scale=variance**0.5)))
        variance = 0.1 + 0.2 * (shock**2 if shock == shock else variance) + 0.7 * variance
    jh.save(tmp_path / "model", jh.HMM(jh.MarkovChain([[1.0]]), emission))
    model = jh.load(tmp_path / "model")
    first = model.filter(Y[:40], exog=x[:40])
    rest = model.filter(Y[40:], first.state, exog=x[40:])
    assert_allclose(np.append(first.log_predictive, rest.log_predictive), terms, atol=1e-12)


@pytest.mark.slow
def test_the_gradient_is_the_slope_of_the_likelihood():
    free, rebuild = jh.unconstrained(skewed_model())
    value = jax.jit(jax.value_and_grad(lambda free: rebuild(free).log_likelihood(Y)))
    for name, slope in value(free)[1].items():
        step = 1e-6 * np.random.default_rng(1).normal(size=slope.shape)
        up, down = (value(free | {name: free[name] + sign * step})[0] for sign in (1, -1))
        assert_allclose((up - down) / 2, np.sum(slope * step), rtol=1e-4)


@pytest.mark.slow
def test_the_next_rows_quantiles_shortfalls_and_draws_follow_its_density():
    model, (_, probs, variance) = skewed_model(), plain_filter(Y)
    mean, dof, skew = (np.array(VALUES[name]) for name in ("mean", "dof", "skew"))

    def density(y):
        return probs @ (hansen((y - mean) / variance**0.5, dof, skew) / variance**0.5)

    ahead, levels = model.forecast(Y, 2), np.array([0.01, 0.4, 0.9])
    edges, means = ahead.quantiles(levels)[:, 0, 0], ahead.expected_shortfall(levels)[:, 0, 0]
    for level, edge, shortfall in zip(levels, edges, means, strict=True):
        assert_allclose(integrate.quad(density, -np.inf, edge)[0], level, rtol=1e-6)
        below = integrate.quad(lambda y: y * density(y), -np.inf, edge)[0]
        assert_allclose(below / level, shortfall, rtol=1e-6)
    assert_allclose(
        ahead.variance[0], probs @ (variance + mean**2) - (probs @ mean) ** 2, rtol=1e-7
    )
    shares = np.mean(np.asarray(ahead.paths)[:, 0] < np.asarray(edges), 0)
    assert np.all(np.abs(shares - levels) < 4 * np.sqrt(levels * (1 - levels) / 2**16))


def test_the_variance_ahead_returns_to_its_long_run_value_and_adds_up():
    model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Garch([0.1], [0.05], [0.8], gamma=[0.1]))
    ahead = model.forecast([0.0, -6.0], 8)
    expected = 1 + (0.1 + 0.15 * 36 + 0.8 * 0.9 - 1) * 0.9 ** np.arange(8)
    assert_allclose(ahead.variance[:, 0], expected, rtol=1e-12)
    assert_allclose(ahead.cumulative().variance[:, 0], expected.cumsum(), rtol=1e-12)
    states = jax.tree.map(lambda a: np.repeat(a[None], 4000, 0), model.filter([0.0, -6.0]).state)
    assert_allclose(np.var(model.sample(KEY, 3, state=states)[1], (0, 2)), expected[:3], rtol=0.1)


@pytest.mark.slow
def test_quantiles_of_a_sample_are_breached_at_their_rates_and_not_in_clusters():
    model, levels = skewed_model(), [0.01, 0.05]
    y = np.asarray(model.sample(KEY, 8000)[1])
    found = jh.metrics.coverage_test(y, model.one_step(y).quantiles(levels), levels)
    assert np.all(found.christoffersen > 0.01)
    steady = np.quantile(y, levels)[:, None] * np.ones(len(y))
    assert jh.metrics.coverage_test(y, steady, levels).independence[1] < 0.01


@pytest.mark.slow
def test_msgarchs_estimates_give_its_likelihood_quantiles_and_shortfalls(shared_data):
    known = json.loads((shared_data / "families/references.json").read_text())["smi_garch"]
    y = pd.read_csv(shared_data / "families/smi.csv").iloc[:, -1]
    emission = jh.Garch(known["omega"], known["alpha"], known["beta"])
    model, levels = jh.HMM(jh.MarkovChain(known["transition"]), emission), [0.01, 0.05]
    assert_allclose(model.log_likelihood(y), known["log_likelihood"], atol=1e-6, rtol=0)
    ahead = model.forecast(y, 1)
    found = ahead.quantiles(levels), ahead.expected_shortfall(levels)
    for name, values in zip(("next_quantiles", "next_expected_shortfall"), found, strict=True):
        assert_allclose(values.ravel(), list(known[name].values()), atol=1e-5)
    fit = jh.fit_hmm(y, volatility="garch", fixed={"emission.mean": 0})
    assert fit.log_likelihood > -3389.2963 and not fit.notices


@pytest.mark.parametrize("forced", [False, True])
def test_the_recurrence_is_a_loop_on_either_schedule(forced):
    factor, term = np.random.default_rng(0).random((2, 3, 77))
    expected = term.copy()
    for row in range(1, 77):
        expected[:, row] += factor[:, row] * expected[:, row - 1]
    with platform.as_accelerator(forced):
        assert_allclose(jax.jit(recurrence.solve)(factor, term), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": [0.85, 0.9]}, "Regime 1 has a persistence of 1.05"),
        ({"gamma": [0.1, -0.3]}, r"`alpha \+ gamma` must not be negative"),
        ({"dof": 2}, "`dof` must be above 2"),
        ({"skew": 1.2}, "`skew` must lie between -1 and 1"),
        ({"alpha": [0.1] * 3}, "`alpha` has shape"),
        ({"ar": [0.1, 0.2]}, r"`ar` has shape \(2,\), but must be \(2, 1\)"),
        ({"exog": [[0.1]]}, "`exog` has shape"),
    ],
)
def test_bad_parameters_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        jh.Garch(**VALUES | changes)


def test_no_free_numbers_make_a_model_that_is_not_stationary():
    free, rebuild = jh.unconstrained(skewed_model())
    emission = rebuild({name: 6 * np.array([1, -1]) - a for name, a in free.items()}).emission
    assert np.all(emission.persistence < 1) and np.all(emission.alpha + emission.gamma >= 0)


def test_an_atom_is_a_gap_to_the_variance(tmp_path):
    y = np.where(np.arange(len(Y)) % 4 == 0, 0, Y)
    model = jh.HMM(jh.MarkovChain(TRANSITION), jh.ZeroInflated(jh.Garch(**VALUES), [[0.3]]))
    choices = np.where(np.isnan(y), 0, np.log(np.where(y == 0, 0.3, 0.7)))
    terms = plain_filter(np.where(y == 0, np.nan, y))[0] + choices * (np.arange(len(y)) > 0)
    first = model.filter(y[:9])
    jh.save(tmp_path / "model", model)
    rest = jh.load(tmp_path / "model").filter(y[9:], state=first.state)
    assert_allclose(np.append(first.log_predictive, rest.log_predictive), terms, atol=1e-8)


@pytest.mark.slow
def test_the_variances_ahead_of_a_garch_with_atoms_are_those_of_its_paths():
    values = {"mean": [0.5, -0.5], "gamma": [0.1, 0.05], "ar": [[0.5], [0.2]]}
    inner = jh.Garch([0.1, 0.8], [0.15, 0.1], [0.6, 0.7], **values)
    stale = jh.ZeroInflated(jh.ZeroInflated(inner, [[0.3]], repeats=True), [0.1, 0.3], [2.0])
    model = jh.HMM(jh.MarkovChain(TRANSITION), stale)
    y = np.array([0.3, 2, -1, -1, 4, 4])
    ahead, state = model.forecast(y, 6), model.filter(y).state
    keys = jax.random.split(KEY, 100_000)
    paths = np.asarray(jax.vmap(lambda key: model.sample(key, 6, state=state)[1])(keys))
    assert_allclose(ahead.mean, paths.mean(0), atol=0.03)
    assert_allclose(ahead.variance, paths.var(0), rtol=0.03)
    assert_allclose(ahead.cumulative().variance, paths.cumsum(1).var(0), rtol=0.03)
    state, stepped = model.init(), []
    for value in y:
        state, probs = model.step(state, value)
        stepped.append(probs)
    assert_allclose(stepped, model.filter(y).probs, atol=1e-10)


def test_a_state_is_refused_where_nothing_would_carry_it():
    with pytest.raises(ValueError, match="state"):
        emission = jh.Product([jh.ZeroInflated(jh.Garch(**VALUES), [0.1, 0.1])])
        jh.HMM(jh.MarkovChain(TRANSITION), emission).filter(Y)


class Counts(jh.RecursiveEmission):
    """Poisson counts whose rate follows the last count."""

    base: jax.Array = jh.parameter(jh.positive)
    weight: jax.Array = jh.parameter(jh.positive)

    def initial_state(self):
        return self.base

    def next_state(self, state, y, exog):
        return self.base + self.weight * y + 0.3 * state

    def given(self, state):
        return jh.Poisson(state)


@pytest.mark.slow
def test_your_own_state_is_sampled_filtered_forecast_and_fitted():
    model = jh.HMM(jh.MarkovChain([[1.0]]), Counts([2.0], [0.4]))
    y = np.array(model.sample(KEY, 500)[1][:, 0])
    y[10], rates = np.nan, [2.0]
    for value in y[:-1]:
        rates.append(2 + 0.4 * value + 0.3 * rates[-1] if value == value else rates[-1])
    assert abs(np.nanmean(y - rates)) < 0.4
    terms = np.nan_to_num(stats.poisson.logpmf(y, rates))
    assert_allclose(model.filter(y).log_predictive, terms, atol=1e-9)
    assert_allclose(model.one_step(y).quantiles(0.1)[:, 0], stats.poisson.ppf(0.1, rates))
    fit = jh.fit_hmm([y, y[:300]], family=Counts([1.0], [0.1]))
    assert fit.log_likelihood > terms.sum() + terms[:300].sum()
    assert_allclose(fit.log_likelihood, sum(fit.model.log_likelihood([y, y[:300]])))


def test_a_state_that_turns_nan_fails_the_series():
    class Broken(Counts):
        def next_state(self, state, y, exog):
            return state * jnp.sqrt(y - 1)

    with pytest.raises(ValueError, match="Row 2"):
        jh.HMM(jh.MarkovChain([[1.0]]), Broken([2.0], [0.4])).filter([3, 0, 2])
