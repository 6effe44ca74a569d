import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.particle import plain_features, plain_posterior

from jaxhmm.backend import conjugate
from jaxhmm.inference.particle import regression, streams
from jaxhmm.inference.particle.features import features, make_basis
from jaxhmm.inference.particle.regression import Student


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_features_are_the_sines_and_cosines_of_equation_9(dtype, tolerance):
    rng = np.random.default_rng(0)
    x, frequencies = rng.normal(size=(200, 3)), rng.normal(size=(7, 3))
    found = features(make_basis(frequencies.astype(dtype), 0.5), x.T.astype(dtype))
    assert found.dtype == dtype
    assert_allclose(found.T, plain_features(x, frequencies, 0.5), atol=tolerance)


def test_student_density_matches_scipy_at_any_degrees_of_freedom(float64):
    dof = np.array([2.0, 3.0, 11.0, 300.0, 1e7])
    student = Student(jnp.full((1, 5), 0.3), jnp.full((1, 5), 4.0), jnp.asarray(dof))
    found = jax.jit(Student.log_density)(student, jnp.array([[5.0]]))
    assert_allclose(found[0], stats.t.logpdf(5.0, dof, 0.3, 2.0), rtol=1e-9)


def test_student_draws_have_the_student_distribution():
    uniform = np.random.default_rng(0).random((2, 1, 20_000))
    draws = jax.jit(Student.sample)(Student(1.0, 4.0, 3.0), uniform)
    assert stats.kstest(draws[0], stats.t(3, 1.0, 2.0).cdf).pvalue > 0.01


def test_recursive_updates_equal_the_batch_fit_along_each_particles_own_ancestry(float64):
    rng, rows, particles, size = np.random.default_rng(0), 40, 4, 5
    inputs, targets = (
        rng.normal(size=(rows, size, particles)),
        rng.normal(size=(rows, 2, particles)),
    )
    which, ancestors = rng.integers(0, [[[2]], [[particles]]], (2, rows, particles), np.int32)
    ancestors[:, 0], wanted, ridge = 1, np.arange(rows) != 9, np.linspace(0.1, 2, size)

    @jax.jit
    def run():
        nothing = conjugate.statistics(jnp.zeros((size, 1)), jnp.zeros((2, 1)), jnp.zeros(1))
        prior = jax.tree.map(lambda x: jnp.stack([x, x]), regression.posterior(nothing, ridge))

        def step(bank, item):
            row, inputs, targets, which, ancestors, wanted = item
            bank = streams.inherit(bank, ancestors)
            lookup = streams.look_up(bank, which, inputs)
            bank = streams.learn(bank, lookup, targets, wanted, row % streams.DELAY)
            bank = jax.lax.cond((row + 1) % streams.DELAY, lambda bank: bank, streams.fold, bank)
            return bank, lookup.predicted.log_density(targets).sum(axis=0)

        items = jnp.arange(rows), inputs, targets, which, ancestors, wanted
        bank, terms = jax.lax.scan(step, streams.start(prior, particles), items)
        return jax.tree.map(lambda x: x[1], streams.weights_of(bank, 2)), terms

    recursive, terms = run()
    line = [2]
    for row in range(rows - 1, 0, -1):
        line.insert(0, ancestors[row, line[0]])
    own = np.flatnonzero((which[range(rows), line] == 1) & wanted)
    own = own, ..., np.array(line)[own]
    mean, covariance, squares = plain_posterior(inputs[own], targets[own], ridge)

    @jax.jit
    def at_once(inputs, targets):
        sums = conjugate.statistics(inputs.T, targets.T, jnp.ones(len(inputs)))
        return regression.posterior(sums, ridge), regression.log_evidence(sums, ridge)

    batch, log_evidence = at_once(inputs[own], targets[own])
    for found in jax.tree.map(np.asarray, (recursive, batch)):
        assert found.dof == 2 + len(own[0])
        assert_allclose(found.mean, mean, atol=1e-10)
        assert_allclose(found.root @ found.root.T, covariance, atol=1e-10)
        assert_allclose(found.variance * found.dof, squares, rtol=1e-10)
    assert_allclose(np.asarray(terms)[own].sum(), log_evidence, rtol=1e-10)
