"""On hard input, float32 gives float64's answer or refuses."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxhmm as jh
from jaxhmm import metrics

ROWS, LEVELS = 120, [0.01, 0.9]
# Regime 0 is rare, and lies between the rows that a sample of them would take.
REGIMES = np.where(np.isin(np.arange(ROWS), [41, 42, 43, 97, 98]), 0, 1)
CHAIN = [[0.6, 0.4], [0.05, 0.95]]
# A level that is not refused may be rounded by up to a few hundredths of the noise.
TOLERANCE = 0.03


def gaussian(rng, level=1.0):
    mean, sd = np.array([level, 0]), np.array([1, 1 + level / 10])
    return lambda: jh.Gaussian(mean, sd), rng.normal(mean[REGIMES], sd[REGIMES])


def student(rng, dof=5.0):
    y = rng.standard_t(dof, ROWS) + REGIMES
    return lambda: jh.Autoregression([0, 1], np.zeros((2, 0)), [1, 1], dof=dof), y


def mixture(rng, level=1.0):
    mean, sd = np.array([[level, 0], [0, 1]]), np.array([[1, 1], [1, 1]]) + level / 10
    sd[0, 0] = 1
    y = rng.normal(mean[REGIMES, 0], sd[REGIMES, 0])
    return lambda: jh.GaussianMixture([[0.7, 0.3], [0.5, 0.5]], mean, sd), y


def inflated_gamma(rng, shape=2.0):
    shapes, mean = np.array([shape, 2]), np.array([50.0, 30])
    y = rng.gamma(shapes[REGIMES], (mean / shapes)[REGIMES]) * (np.arange(ROWS) % 11 > 0)
    return lambda: jh.ZeroInflated(jh.Gamma(mean, mean / np.sqrt(shapes)), [1e-3, 0.1]), y


def poisson(rng, rate=5.0):
    rates = np.array([rate, rate + 2 * np.sqrt(rate)])
    return lambda: jh.Poisson(rates, [[0.5], [0.5]]), rng.poisson(rates[REGIMES] * np.exp(EXOG / 2))


def negative_binomial(rng, mean=5.0, size=2.0):
    means = np.array([mean, mean + 2 * np.sqrt(mean)])
    y = rng.poisson(means[REGIMES] * rng.gamma(size, 1 / size, ROWS))
    return lambda: jh.NegativeBinomial(means, [size, size]), y


def multinomial(rng, total=20):
    probs = np.array([[0.3, 0.7], [0.3, 0.7] + np.array([0.3, -0.3]) / np.sqrt(total)])
    return lambda: jh.Multinomial(probs, total), rng.multinomial(total, probs[REGIMES])


def bernoulli(rng, rare=0.1):
    return lambda: jh.Bernoulli([rare, 0.5]), rng.random(ROWS) < 0.5


def categorical(rng, rare=0.1):
    return lambda: jh.Categorical([[rare, 1 - rare], [0.5, 0.5]]), rng.random(ROWS) < 0.5


EXOG = np.random.default_rng(0).normal(size=ROWS)
FAMILIES = [gaussian, student, mixture, inflated_gamma, poisson, negative_binomial, multinomial]
FAMILIES += [bernoulli, categorical]


def product(rng, hard):
    """All those families side by side, so that they compile once. `hard` has some's arguments."""
    makers, columns = zip(*(each(rng, *hard.get(each, ())) for each in FAMILIES), strict=True)
    return lambda: jh.Product([make() for make in makers]), np.column_stack(columns)


def von_mises(rng, concentration, turns=0):
    kappa = np.array([concentration, 1])
    y = rng.vonmises(3, kappa[REGIMES]) + 2 * np.pi * turns
    return lambda: jh.VonMises([3, 3], kappa), y


def random_walk(rng, level):
    sd = np.array([1, 1 + level / 100])
    y = level + np.cumsum(rng.normal(0, sd[REGIMES]))
    return lambda: jh.Autoregression([0, 0], [[1], [1]], sd), y


def hamilton(rng, level):
    sd = np.array([1, 1 + level / 100])
    y = rng.normal(level, sd[REGIMES])
    return lambda: jh.HamiltonAutoregression([level] * 2, [[0.1], [0.1]], sd), y


def garch(rng, level):
    sd = np.array([1, 1 + level / 100])
    arguments = {"omega": sd**2 / 10, "alpha": [0, 0.1], "beta": [0.9, 0.8], "dof": [1e6, 5]}
    return lambda: jh.Garch(mean=[level] * 2, **arguments), rng.normal(level, sd[REGIMES])


def collinear(rng, left, form):
    root = np.array(
        [[[1, 0, 0], [1, left, 0], [0.6, 0, 0.8]], [[2, 0, 0], [0, 2, 0], [1, 1, left]]]
    )
    noise = {"root": root} if form == "root" else {"cov": root @ root.mT}
    y = np.einsum("tij,tj->ti", root[REGIMES], rng.normal(size=(ROWS, 3)))
    return lambda: jh.Gaussian(np.zeros((2, 3)), **noise), y


def with_gaps(rng, y):
    y = np.array(y, float).reshape(ROWS, -1)
    y[:-3][(rng.random(y.shape) < 0.15)[:-3] & (REGIMES[:-3, None] == 1)] = np.nan
    return y


def every_verb(make, y):
    model = jh.HMM(jh.MarkovChain(CHAIN), make())
    given = {"exog": EXOG} if model.emission.n_exog else {}
    future = {"future_exog": EXOG[:1]} if given else {}
    filtered, each = model.filter(y, **given), model.one_step(y, **given)
    ahead = model.forecast(horizon=1, state=filtered.state, **future)
    found = {
        "filter": filtered.probs,
        "terms": filtered.log_predictive,
        "likelihood": model.log_likelihood(y, **given) / np.sqrt(ROWS),
        "smooth": model.smooth(y, **given).probs,
        "viterbi": model.viterbi(y, **given),
        "residuals": model.residuals(y, **given),
    }
    levels = {"mean": each.mean, "sd": np.sqrt(each.variance), "quantiles": each.quantiles(LEVELS)}
    levels |= {"shortfall": each.expected_shortfall(LEVELS), "forecast": ahead.mean}
    return jax.tree.map(lambda array: np.asarray(array, float), (found, levels))


def filter_alone(make, y):
    found = jh.HMM(jh.MarkovChain(CHAIN), make()).filter(y)
    return {"filter": np.asarray(found.probs), "terms": np.asarray(found.log_predictive)}, {}


def check_agrees(verbs, make, y):
    found, levels = verbs(make, y)
    with jax.enable_x64(True):
        expected, expected_levels = verbs(make, y)
    for name in found:
        assert_allclose(found[name], expected[name], rtol=0, atol=TOLERANCE, err_msg=name)
    for name in levels:
        sd = expected_levels["sd"][-1 if name == "forecast" else slice(None)]
        # A quantile that lies between two far regimes has no more digits than this.
        unit = sd + 1e-4 * np.abs(expected_levels[name])
        assert_allclose(levels[name] / unit, expected_levels[name] / unit, 0, TOLERANCE, True, name)


def check_refuses(make, y):
    model = jh.HMM(jh.MarkovChain(CHAIN), make())
    with pytest.raises(jh.InputError, match="float64"):
        model.filter(y, **{"exog": EXOG} if model.emission.n_exog else {})


def named(value):
    return getattr(value, "__name__", None) or str(value)


LARGE = {gaussian: [1e4], student: [1e4], mixture: [1e4], inflated_gamma: [1e8], poisson: [1e8]}
LARGE |= {negative_binomial: [1e7, 1e9], multinomial: [10**8]}
SMALL = {student: [2.5], inflated_gamma: [0.1], poisson: [1e-6], negative_binomial: [1e9, 0.5]}
SMALL |= {multinomial: [1], bernoulli: [1e-30], categorical: [1e-9]}


@pytest.mark.slow
@pytest.mark.parametrize("hard", [LARGE, SMALL], ids=["large", "small"])
def test_every_verb_of_every_family_agrees(hard):
    rng = np.random.default_rng(1)
    make, y = product(rng, hard)
    check_agrees(every_verb, make, with_gaps(rng, y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "hard"),
    [
        (gaussian, [1e6]),
        (mixture, [1e7]),
        (inflated_gamma, [1e13]),
        (poisson, [1e13]),
        (negative_binomial, [1e13, 1e13]),
        (multinomial, [10**13]),
    ],
    ids=named,
)
def test_a_regime_that_is_too_narrow_for_its_level_is_refused_inside_a_wrapper(family, hard):
    check_refuses(*product(np.random.default_rng(1), {family: hard}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "resolved", "unresolved"),
    [
        (random_walk, [1e4], [1e7]),
        (hamilton, [1e4], [1e7]),
        (garch, [1e4], [1e7]),
        (von_mises, [1e8], [1e13]),
        (von_mises, [1, 1000], [1e4, 1e4]),
        (collinear, [1e-4, "root"], [1e-7, "root"]),
        (collinear, [1e-2, "cov"], [1e-3, "cov"]),
    ],
    ids=named,
)
def test_other_families_agree_until_they_are_refused(family, resolved, unresolved):
    rng = np.random.default_rng(2)
    make, y = family(rng, *resolved)
    check_agrees(filter_alone, make, with_gaps(rng, y))
    make, y = family(rng, *unresolved)
    check_refuses(make, with_gaps(rng, y))


NARROW = jh.HMM(jh.MarkovChain(CHAIN), jh.Gaussian([1e6, 0], [0.05, 1e5]))


def test_only_the_series_that_visit_an_unresolved_regime_fail():
    away = np.random.default_rng(0).normal(0, 1e5, ROWS)
    away[7] = 1e12
    visiting = np.where(np.arange(ROWS) == 41, 1e6 + 0.03, away)
    found = NARROW.filter(np.stack([away, visiting])[..., None])
    assert list(found.status) == [jh.Status.OK, jh.Status.UNRESOLVED]
    state, _ = NARROW.step(NARROW.init(), away[0])
    with pytest.raises(jh.InputError, match="float64"):
        NARROW.step(state, visiting[41])


def test_an_outlier_is_not_refused_as_the_lag_of_a_missing_value():
    emission = jh.Autoregression([[0, 0]], [[0.5]], cov=[[[1, 0.5], [0.5, 1]]])
    y = np.array([[0, 0], [1e9, 0], [np.nan, 1]])
    found = jh.HMM(jh.MarkovChain([[1]]), emission).filter(y)
    assert_allclose(found.log_predictive[2], stats.norm.logpdf(1), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [NARROW.fixed_lag(1), jh.KernelHMM(NARROW.emission)], ids=type)
def test_other_engines_refuse_an_unresolved_regime(model):
    with pytest.raises(jh.InputError, match="float64"):
        model.filter([0, 5e4, 1e6, -1e5])


@pytest.mark.slow
def test_a_long_series_agrees():
    rng = np.random.default_rng(0)
    y = rng.normal(1e3 + 2 * (np.cumsum(rng.random(200_000) > 0.99) % 2))
    y[rng.random(len(y)) < 0.1] = np.nan
    check_agrees(filter_alone, lambda: jh.Gaussian([1e3, 1e3 + 2], [1, 1]), y)


@pytest.mark.parametrize("level", [0.01, 0.5, 0.999])
def test_a_coverage_test_of_many_rows_has_scipy_s_p_values(level):
    y = np.random.default_rng(0).random(1_000_000)
    found, breach = metrics.coverage_test(y, np.full(len(y), level), level), y < level
    rate = 2 * np.subtract(*stats.binom.logpmf(breach.sum(), len(y), [breach.mean(), level]))
    table = np.bincount(2 * breach[:-1] + breach[1:]).reshape(2, 2)
    memory = stats.chi2_contingency(table, False, "log-likelihood").statistic
    assert_allclose(found[3:], stats.chi2.sf([rate, memory, rate + memory], [1, 1, 2]), atol=1e-3)


def test_scores_of_quantiles_do_not_depend_on_the_level_of_the_data():
    y, quantile = np.random.default_rng(0).normal(size=ROWS), np.full(ROWS, -1.28)
    for metric in (metrics.pinball_loss, metrics.coverage_test):
        assert_allclose(metric(y + 1e9, quantile + 1e9, 0.1), metric(y, quantile, 0.1), rtol=1e-5)


@pytest.mark.slow
def test_scores_of_regimes_agree_on_many_rows():
    rng = np.random.default_rng(0)
    truth = np.cumsum(rng.random(1_000_000) > 0.99) % 2
    probs = np.abs(np.eye(2)[truth] - rng.beta(0.1, 2, len(truth)).clip(1e-9)[:, None])
    guess = probs.argmax(1)

    def scores():
        counted = metrics.error_rate, metrics.detection_delay, metrics.false_alarms
        found = [metric(truth, guess) for metric in counted]
        found += [metrics.error_rate(truth, 1 - guess, True)]
        found += [metrics.brier_score(truth, probs), metrics.log_score(truth, probs)]
        return np.append(np.array(found, float), metrics.confusion_matrix(truth, guess))

    with jax.enable_x64(True):
        expected = scores()
    assert_allclose(scores(), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_forecast_through_gaps_uses_the_difference_of_nearly_collinear_channels():
    root, lag = np.array([[1, 0, 0], [1, 1e-4, 0], [0.6, 0.5, 0.6]]), np.diag([0, 0, 0.9])
    y = np.random.default_rng(0).normal(size=(20, 3)) @ root.T
    y[-2:, 2] = np.nan
    emission = jh.Autoregression(np.zeros((1, 3)), [[lag]], root=[root])
    found = jh.HMM(jh.MarkovChain([[1]]), emission).forecast(y, 1)
    shocks = np.linalg.solve(root[:2, :2], y[-2:, :2].T).T @ root[2, :2]
    mean = 0.9**3 * y[-3, 2] + shocks @ [0.9**2, 0.9]
    variance = root[2] @ root[2] + 0.6**2 * (0.9**2 + 0.9**4)
    assert_allclose([found.mean[0, 2], found.variance[0, 2]], [mean, variance], atol=2e-3)
    assert_allclose(found.quantiles(0.5)[0, 2], mean, atol=0.03)


@pytest.mark.slow
def test_a_fit_of_gappy_rows_with_a_nearly_singular_regime_smooths_its_own_rows():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(200, 3))
    y[rng.random(y.shape) < 0.1] = np.nan
    fit = jh.fit_hmm(y, 3, order=1)
    assert_allclose(fit.model.smooth(y).log_likelihood, fit.log_likelihood, atol=0.05)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_outlier_that_would_drown_the_other_channels_is_refused(wrapped):
    emission = jh.Gaussian([[0, 0], [2, 0]], np.ones((2, 2)))
    if wrapped:
        emission = jh.Product([jh.Gaussian([0, 2], 1), jh.Gamma([3, 3], [1, 1])])
    model, y = jh.HMM(jh.MarkovChain(CHAIN), emission), np.c_[2 * REGIMES, np.ones(ROWS)]
    expected, y[41, 1] = model.filter(y).probs, 100
    assert_allclose(model.filter(y).probs, expected, atol=1e-3)
    y[41, 1] = 1e8
    with pytest.raises(jh.InputError, match="float64"):
        model.filter(y)


def test_a_quantile_s_level_that_would_round_to_1_is_refused():
    ahead = jh.HMM(jh.MarkovChain([[1]]), jh.Gaussian([0], 1)).forecast([0.0], 1)
    assert_allclose(
        ahead.quantiles([1e-9, 1 - 1e-5]).ravel(), stats.norm.ppf([1e-9, 1 - 1e-5]), 1e-3
    )
    with pytest.raises(jh.InputError, match="float64"):
        ahead.quantiles(1 - 1e-8)
