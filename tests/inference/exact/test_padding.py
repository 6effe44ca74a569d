"""A user's function sees no made-up regressor, covariate or value that spoils a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.backend import platform

pytestmark = pytest.mark.usefixtures("float64")


class Decaying(jh.Chain):
    """At a covariate of 0, leaving is impossible and has no derivative."""

    rate: jax.Array = jh.parameter(jh.positive)
    n_regimes, batch_shape, n_covariates = 2, (), 1

    def log_transitions(self, covariates):
        stay = jnp.exp(-self.rate * covariates[0])
        return jnp.log(jnp.where(np.eye(2)[..., None], stay, 1 - stay))

    def log_initial(self, covariates):
        return jnp.log(jnp.full(2, 0.5))

    def renumbered(self, order):
        return self


class AboveOne(jh.Emission):
    """Undefined unless the value and the regressor are above 1."""

    slope: jax.Array = jh.parameter()
    n_exog = 1

    def log_density(self, y, lags, exog):
        return -((jnp.log(y - 1) - self.slope * jnp.log(exog - 1)) ** 2)


MODEL = jh.HMM(Decaying(0.2), AboveOne([0.5, -1.0]))


def rows(length):
    y, exog, gaps = 1.5 + np.random.default_rng(length).uniform(size=(3, length))
    gaps[0] = 0  # no time passes before the first row
    y[2] = exog[4] = np.nan
    return y, exog, gaps


def by_recursion(model, y, exog, gaps):
    usable = ~np.isnan(y + exog)
    table = jax.vmap(lambda y, x: model.emission.log_density(y, None, x))(y[usable], exog[usable])
    table = jnp.zeros((len(y), 2)).at[np.flatnonzero(usable)].set(table)

    def step(logs, row):
        return jax.nn.logsumexp(logs[:, None] + row[0], 0) + row[1], None

    later = jnp.moveaxis(model.chain.log_transitions(gaps[None, 1:]), -1, 0), table[1:]
    return jax.nn.logsumexp(jax.lax.scan(step, np.log(0.5) + table[0], later)[0])


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("lengths", [(37,), (9, 37), (2101,)])
@pytest.mark.parametrize("verb", ["log_likelihood", "filter"])
def test_the_gradient_is_that_of_the_real_rows(verb, lengths, accelerator):
    series = [rows(length) for length in lengths]
    y, exog, gaps = map(list, zip(*series, strict=True))

    def value(model):
        found = getattr(model, verb)(y, exog=exog, covariates=gaps)
        return sum(getattr(each, "log_likelihood", each) for each in found)

    def expected(model):
        return sum(by_recursion(model, *each) for each in series)

    with platform.scheduled_for(accelerator):
        found = ravel_pytree(jax.jit(jax.value_and_grad(value))(MODEL))[0]
    known = ravel_pytree(jax.jit(jax.value_and_grad(expected))(MODEL))[0]
    assert np.isfinite(known).all()
    assert_allclose(found, known, rtol=1e-8)


def test_a_missing_row_leaves_a_recursion_s_gradient_finite():
    class Logs(jh.RecursiveEmission):
        weight: jax.Array = jh.parameter()

        def initial_state(self):
            return self.weight

        def next_state(self, state, y, exog):
            return state / 2 + self.weight * jnp.log(y - 1)

        def given(self, state):
            return jh.Gaussian(state, 1.0)

    def value(weight):
        return jh.HMM(jh.MarkovChain([[1.0]]), Logs(weight)).log_likelihood([3.0, np.nan, 2.0])

    slope = 3 - 0.4 + (2 - 0.4 * (0.5 + np.log(2))) * (0.5 + np.log(2))
    assert_allclose(jax.grad(value)(np.array([0.4])), slope)
