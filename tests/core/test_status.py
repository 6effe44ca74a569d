"""A verb is right or it fails, and says why."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import MATRIX

import jaxhmm as jh

CHAIN = jh.MarkovChain(MATRIX)
MODEL = jh.HMM(CHAIN, jh.Gaussian([0, 1], [1, 0.5]))
STEPS = np.arange(100.0)
Y = np.random.default_rng(0).normal(size=100)
DRIVEN = jh.HMM(
    jh.CovariateChain([[0, -2], [-1, 0]], np.ones((2, 2, 1)) * [[1], [0]]), MODEL.emission
)
INVALID = jh.Status.INVALID_PARAMETERS


def with_transition(matrix):
    return MODEL.replace(chain=CHAIN.replace(transition=np.float32(matrix)))


LEFT = with_transition([[1.2, 0.3], [0.2, 0.8]])


@pytest.mark.parametrize(
    "verb",
    [
        lambda model: model.filter(Y),
        lambda model: model.log_likelihood(Y),
        lambda model: model.step(MODEL.init(), 0.0),
        lambda model: model.forecast(state=MODEL.init(), horizon=2),
        lambda model: model.sample(jax.random.key(0), 5),
    ],
)
def test_every_verb_names_a_parameter_that_has_left_its_constraint(verb):
    with pytest.raises(jh.InputError, match=r"Row 0 of `transition` sums to 1\.5.*jh\.tune"):
        verb(LEFT)


def test_traced_parameters_outside_their_constraints_give_a_status():
    status = jax.jit(lambda model: model.filter(Y).status)
    negative = MODEL.replace(emission=MODEL.emission.replace(sd=np.float32([1, -0.5])))
    models = [MODEL, LEFT, with_transition([[1.1, -0.1], [0.2, 0.8]]), negative]
    assert [status(model) for model in models] == [0, INVALID, INVALID, INVALID]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models).filter(Y)
    assert_array_equal(batch.status, [0, INVALID, INVALID, INVALID])
    assert_allclose(batch.probs[0], MODEL.filter(Y).probs, atol=1e-5)
    assert np.isnan(batch.probs[1:]).all()


def test_a_plain_optimiser_on_the_leaves_cannot_beat_the_likelihood():
    both = jax.jit(jax.value_and_grad(lambda model: -model.log_likelihood(Y)))
    value, slope = both(MODEL)
    assert np.isfinite(value)
    stepped = optax.apply_updates(MODEL, jax.tree.map(lambda leaf: -1e-3 * leaf, slope))
    value, slope = both(stepped)
    assert np.isnan(value)
    assert np.isnan(slope.chain.transition).all()


@pytest.mark.parametrize(
    ("build", "role", "y"),
    [
        (
            lambda level: jh.HMM(
                CHAIN, jh.Autoregression([-0.05 * level] * 2, [[0], [0]], 1, exog=[[0.05]] * 2)
            ),
            "exog",
            Y + 0.05 * STEPS,
        ),
        (
            lambda level: jh.HMM(
                jh.CovariateChain([[0, -0.05 * level], [0, 0]], [[[0], [0.05]], [[0], [0]]]),
                MODEL.emission,
            ),
            "covariates",
            Y,
        ),
    ],
)
def test_an_input_that_float32_cannot_resolve_is_refused(build, role, y):
    expected = build(0).filter(y, **{role: STEPS}).log_likelihood
    assert_allclose(build(1e4).filter(y, **{role: 1e4 + STEPS}).log_likelihood, expected, 1e-4)
    with pytest.raises(jh.InputError, match=rf"column 'time' of `{role}` .* float64"):
        build(1.7e9).filter(y, **{role: pd.Series(1.7e9 + STEPS, name="time")})
    with jax.enable_x64(True):
        found = build(1.7e9).filter(y, **{role: 1.7e9 + STEPS}).log_likelihood
    assert_allclose(found, expected, 1e-5)


def test_the_first_row_of_a_new_series_needs_no_covariates():
    x = pd.Series(Y).shift(1)
    result = DRIVEN.filter(Y, covariates=x)
    even = DRIVEN.replace(chain=DRIVEN.chain.replace(initial=np.float32([0.5, 0.5])))
    assert_allclose(result.probs, even.filter(Y, covariates=x.fillna(7)).probs, atol=1e-6)
    state, probs = DRIVEN.step(DRIVEN.init(), Y[0], covariates=np.nan)
    assert_allclose(probs, result.probs[0], atol=1e-6)
    with pytest.raises(jh.InputError, match=r"^`covariates` is missing"):
        DRIVEN.step(state, Y[1], covariates=np.nan)
    with pytest.raises(jh.InputError, match="Row 0 of `covariates` is missing"):
        DRIVEN.filter(Y, result.state, covariates=x)


def test_a_value_outside_the_support_is_named_with_its_date_and_column():
    model = jh.HMM(CHAIN, jh.Poisson([[1, 2], [3, 4]]), columns=("a", "b"))
    table = pd.DataFrame({"a": 1, "b": [0, 2, 2.5]}, pd.date_range("2020-01-01", periods=3))
    with pytest.raises(jh.InputError, match=r"\(2020-01-03\).* is 2\.5, which is not a count") as e:
        model.filter(table)
    assert (e.value.argument, e.value.row, e.value.column) == ("y", 2, "b")
    with pytest.raises(jh.InputError, match="is -1, which is not a count"):
        model.step(model.init(), [-1, 0])


def test_a_failure_under_a_bare_grad_is_nan():
    for model, y in ((LEFT, Y), (MODEL, Y + np.inf)):
        assert np.isnan(jax.value_and_grad(lambda model, y: model.log_likelihood(y))(model, y)[0])
