"""The families with a support of their own, through the verbs and the hooks of a fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import FAMILIES, FAMILY_PAIRS, MATRIX, SLOPES, make, side_inputs
from support.enumeration import all_paths, marginals

import jaxhmm as jh
from jaxhmm.core.coordinates import built, free_of
from jaxhmm.core.estimation import FitContext
from jaxhmm.emissions.linear.restricted import restricted_solve
from jaxhmm.emissions.window import Window

pytestmark = pytest.mark.usefixtures("float64")
CHAIN = jh.MarkovChain(MATRIX)
MANY = np.random.default_rng(0).dirichlet(np.ones(12), 2)
REGRESSIONS = {
    "symbols": lambda: jh.Categorical(MANY[:, :3] / MANY[:, :3].sum(1)[:, None], MANY[:, :3, None]),
    "many_symbols": lambda: jh.Categorical(MANY),
    "inflated": lambda: jh.ZeroInflated(jh.NegativeBinomial([2, 7], [1, 3]), [0.4, 0.1]),
    "poisson": lambda: jh.Poisson([[1, 3], [5, 2]], SLOPES),
}


@pytest.mark.parametrize(("chain", "emission"), FAMILY_PAIRS)
def test_the_smoother_matches_a_sum_over_paths_also_after_saving(chain, emission, tmp_path):
    model = make(chain, emission)
    inputs = side_inputs(model, 8)
    y = np.array(model.sample(jax.random.key(1), 8, **inputs)[1])
    y[3, 0] = y[5] = np.nan
    paths, mass = all_paths(model, y, **inputs)
    jh.save(tmp_path / "model", model)
    result = jh.load(tmp_path / "model").smooth(y, **inputs)
    assert_allclose(result.probs, marginals(paths, mass), atol=1e-9)
    assert_allclose(result.log_likelihood, np.log(mass.sum()), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, *REGRESSIONS])
def test_the_statistics_give_the_gradient_of_the_log_posterior_and_the_m_step_climbs(name):
    emission, rng = (FAMILIES | REGRESSIONS)[name](), np.random.default_rng(0)
    channels, rows = emission.n_channels, 60
    exog, weights = rng.normal(size=(emission.n_exog, rows)), rng.dirichlet([1, 1], rows).T
    context = FitContext(strength=np.full(channels, 1.5), floor=np.full(channels, 1e-9))
    missing, lags = rng.random((channels, rows)) < 0.1, np.zeros((0, channels, rows))

    @jax.jit
    def run(emission):
        keys, regimes = jax.random.split(jax.random.key(0), rows), np.arange(rows) % 2
        y = jax.vmap(emission.sample, (0, 0, -1, -1), -1)(keys, regimes, lags, exog)
        window = Window.masking(jnp.where(missing, jnp.nan, y), lags, exog)
        shares = weights * window.usable

        def objective(block):
            return jnp.sum(shares * block.log_table(window)) + block.estimator(context).log_prior(
                window
            )

        estimator = emission.estimator(context)
        sums, free = estimator.statistics(window, shares), free_of(emission)
        value, direct = jax.value_and_grad(lambda free: objective(built(emission, free)))(free)
        gradient = jax.grad(lambda free: built(emission, free).estimator().expected(sums))(free)
        return direct, gradient, objective(estimator.maximise(sums)) - value

    direct, gradient, gain = run(emission)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-7), gradient, direct)
    assert gain > 1


def test_a_restricted_step_solves_the_system_of_the_free_entries():
    rng = np.random.default_rng(0)
    roots, right = rng.normal(size=(2, 1, 3, 6)), rng.normal(size=(2, 1, 3, 1))
    information = roots @ roots.swapaxes(2, 3)
    held, shared = np.zeros((2, 2, 1, 3), bool)
    held[0, 0, 2] = shared[:, 0, 1] = True
    step = jax.jit(lambda *a: restricted_solve(*a, held, shared))(
        information, right, np.full(2, 50)
    )
    design = np.eye(5)[[[0, 1, 4], [2, 1, 3]]][..., :4]
    matrix = np.einsum("kiu,kij,kjv->uv", design, information[:, 0], design)
    expected = design @ np.linalg.solve(matrix, np.einsum("kiu,ki->u", design, right[:, 0, :, 0]))
    assert_allclose(step[:, 0, :, 0], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "bad", "words"),
    [
        ("gamma", -0.5, "positive"),
        ("negative_binomial", 1.5, "a count"),
        ("multinomial", -1, "a count"),
        ("bernoulli", 7, "1 or 2"),
        ("categorical", 1.5, "a symbol from 1 to 2"),
    ],
)
def test_a_value_outside_the_support_is_refused_with_its_place(family, bad, words):
    good = pd.DataFrame({"a": [1.0, 2] * 10, "b": [2.0, 1] * 10})
    spoilt = good.copy()
    spoilt.loc[13, "b"] = bad
    with pytest.raises(jh.InputError, match=words) as error:
        jh.fit_hmm([good, spoilt], family=family)
    assert all(part in str(error.value).lower() for part in ("series 1", "13", "'b'"))


def test_angles_in_degrees_are_refused():
    with pytest.raises(jh.InputError, match="degrees"):
        jh.fit_hmm(np.arange(0.0, 360, 5), family="vonmises")


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: jh.Gamma([1, 2], [1, 2, 3]), "`sd` has shape"),
        (lambda: jh.Bernoulli([0.2, 0.4], values=(3, 3)), "two different numbers"),
        (lambda: jh.Categorical([[0.5, 0.5]], symbols=[(4,)]), "no symbol"),
        (lambda: jh.Categorical([[0.5, 0.5]], symbols=[(4, 4)]), "different whole numbers"),
        (lambda: jh.Multinomial([[0.5, 0.5]], total=2.5), "whole number"),
        (lambda: jh.ZeroInflated(FAMILIES["multinomial"](), np.full((2, 3), 0.1)), "together"),
    ],
)
def test_a_constructor_names_what_is_wrong(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def test_values_that_float32_cannot_tell_apart_are_refused():
    model = jh.HMM(CHAIN, jh.Bernoulli([0.2, 0.7], values=(1e9, 1e9 + 1)))
    with jax.enable_x64(False), pytest.raises(ValueError, match="float32"):
        model.filter(np.array([1e9, 1e9 + 1]))


def test_a_forecast_of_angles_on_either_side_of_pi_points_to_pi():
    model = jh.HMM(jh.MarkovChain([[0.5, 0.5]] * 2), jh.VonMises([3.0, -3.0], [200, 200]))
    forecast = model.forecast(np.array([3.0]), 1)
    low, high = np.ravel(forecast.quantiles([0.05, 0.95]))
    assert abs(forecast.mean.item()) == pytest.approx(np.pi)
    assert forecast.variance.item() == pytest.approx(1 / 200 + (np.pi - 3) ** 2, rel=0.01)
    assert high - low == pytest.approx(2 * (np.pi - 3 + 1.28 / np.sqrt(200)), abs=0.02)


@pytest.mark.slow
def test_the_moments_and_shortfalls_of_a_product_are_those_of_its_draws():
    names = "negative_binomial", "inflated_counts", "logistic", "alphabets", "multinomial"
    steps = jh.ZeroInflated(jh.Gamma([1, 3], [1, 2]), [0.1, 0.3])
    emission, exog = jh.Product([FAMILIES[name]() for name in names] + [steps]), np.array([0.7])

    def draw(key):
        return emission.sample(key, 1, np.zeros((0, emission.n_channels)), exog)

    y = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 20_000)))
    mean, variance = np.asarray(jax.jit(emission.moments)(emission.first_lags(), exog))[:, 1]
    assert_array_equal(np.abs(y.mean(0) - mean) < 4 * np.sqrt(variance / len(y)), True)
    assert_allclose(y.var(0), variance, rtol=0.1)
    edge = np.round(mean) + 0.25
    row = edge, np.zeros((0, len(edge))), exog
    below, shortfall = jax.jit(lambda *row: (emission.cdf(*row), emission.shortfall(*row)))(*row)
    assert_allclose(below[1], np.mean(y <= edge, 0), atol=0.015)
    assert_allclose(shortfall[1], np.maximum(edge - y, 0).mean(0), rtol=0.05)


def test_the_kernel_engine_filters_steps_and_angles_nearly_as_the_true_chain_does():
    model = make("markov", "movement")
    regimes, y = model.sample(jax.random.key(0), 400)
    found, best = (each.filter(y).regimes for each in (jh.KernelHMM(model.emission), model))
    assert np.mean(found == regimes) > np.mean(best == regimes) - 0.05
