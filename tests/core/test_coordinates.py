"""The map between a model and a point, with what is held, shared, tied or stationary."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.fitting.restrictions import Restrictions

pytestmark = pytest.mark.usefixtures("float64")


class Lags(jh.Emission):
    level: jax.Array = jh.parameter()
    ar: jax.Array = jh.parameter(jh.stationary, shared=True)
    order = 3

    def log_density(self, y, lags, exog):
        return jax.scipy.stats.norm.logpdf(y[0], self.level + self.ar @ lags[:, 0])


def test_any_numbers_give_stationary_lags_and_come_back_from_them():
    rng, rebuild = np.random.default_rng(0), jh.unconstrained(Lags([0, 1], [0.5, 0, 0.1]))[1]
    for free in 1.5 * rng.normal(size=(50, 3)):
        block = rebuild({"level": np.zeros(2), "ar": free})
        assert np.abs(np.roots([1, *-np.asarray(block.ar)])).max() < 1
        assert_allclose(jh.unconstrained(block)[0]["ar"], free, atol=1e-6)


def test_lags_that_are_not_stationary_or_not_whole_are_refused():
    with pytest.raises(ValueError, match="stationary autoregression"):
        Lags([0, 1], [0.5, 0.4, 0.2])
    with pytest.raises(ValueError, match="name all its lags"):
        jh.unconstrained(Lags([0, 1], [0.5, 0, 0.1]), "ar[0]")


def test_a_fit_of_stationary_lags_is_least_squares():
    rng, y = np.random.default_rng(0), np.zeros(400)
    for t in range(3, 400):
        y[t] = 1 + y[t - 3 : t] @ [0.2, -0.5, 1.2] + rng.normal()
    fit = jh.fit(jh.HMM(jh.MarkovChain([[1.0]]), Lags([0], [0, 0, 0])), y, tol=1e-9)
    design = np.column_stack([np.ones(397), y[2:-1], y[1:-2], y[:-3]])
    expected = np.linalg.lstsq(design, y[3:])[0]
    assert_allclose(np.r_[fit.model.emission.level, fit.model.emission.ar], expected, atol=1e-4)
    errors = np.sqrt(np.linalg.inv(design.T @ design).diagonal())
    assert_allclose(fit.standard_errors.emission.ar, errors[1:], rtol=0.01)


def test_every_point_obeys_what_is_held_shared_and_tied():
    chain = jh.MarkovChain([[0.8, 0.2, 0], [0.1, 0.8, 0.1], [0.1, 0.2, 0.7]])
    model = jh.HMM(chain, jh.Gaussian([0, 1, 2], [1, 1, 1]))
    ties = [("emission.mean[1]", "emission.mean[2]")]
    entries = Restrictions.of(["level"], ["chain.transition[1, 1]"], ties).entries(model)
    coordinates = Coordinates(model, entries)
    assert sum(mask.sum() for mask in coordinates.independent().values()) == 4 + 2 + 1
    for point in np.random.default_rng(0).normal(size=(5, coordinates.size)):
        built = coordinates.build(point)
        transition, (mean, sd) = built.chain.transition, (built.emission.mean, built.emission.sd)
        assert_allclose(transition.sum(1), 1)
        assert_array_equal([transition[0, 2], transition[1, 1]], [0, 0.8])
        assert_allclose(mean[1], mean[2])
        assert_allclose(sd, np.full(3, np.exp(coordinates.shaped(point)["emission.sd"][0])))
