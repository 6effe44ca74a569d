import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxhmm.backend import conjugate
from jaxhmm.backend.conjugate import RegressionPrior

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 12)), np.array([[1, 0], [0.8, 0.5]]) @ RNG.normal(size=(2, 12))
MEAN, PRECISION = RNG.normal(size=(3, 2)), np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])
SQUARES, DOF = np.array([[2.0, 0.6], [0.6, 1.0]]), 5.0


def problem(full):
    prior = RegressionPrior(PRECISION, SQUARES if full else SQUARES.diagonal(), DOF, MEAN)
    return prior, conjugate.statistics(X, Y, np.ones(12), full)


def textbook():
    covariance = np.linalg.inv(X @ X.T + PRECISION)
    mean = covariance @ (X @ Y.T + PRECISION @ MEAN)
    error = Y - mean.T @ X
    return mean, covariance, SQUARES + error @ error.T + (mean - MEAN).T @ PRECISION @ (mean - MEAN)


@pytest.mark.parametrize("full", [False, True])
def test_evidence_is_likelihood_times_prior_over_posterior(full, float64):
    mean, covariance, squares = textbook()

    def log_density(mean, covariance, squares, dof):
        weights = stats.matrix_normal.logpdf(0 * mean, mean, covariance, np.eye(2))
        if full:
            return weights + stats.invwishart.logpdf(np.eye(2), dof, squares)
        return weights + stats.invgamma.logpdf(1, dof / 2, scale=squares.diagonal() / 2).sum()

    expected = stats.norm.logpdf(Y).sum() - log_density(mean, covariance, squares, DOF + 12)
    expected += log_density(MEAN, np.linalg.inv(PRECISION), SQUARES, DOF)
    assert_allclose(conjugate.log_evidence(*problem(full)), expected, rtol=1e-10)


@pytest.mark.parametrize("full", [False, True])
def test_draws_have_the_moments_of_the_textbook_posterior(full):
    mean, covariance, squares = textbook()
    keys = jax.random.split(jax.random.key(0), 20_000)
    weights, noise = jax.vmap(conjugate.draw, (0, None))(keys, conjugate.update(*problem(full)))
    expected = squares / (DOF + 12 - 3) if full else np.diag(squares.diagonal()) / (DOF + 12 - 2)
    assert_allclose(np.mean(noise, 0), expected if full else expected.diagonal(), atol=0.015)
    assert_allclose(np.mean(weights, 0), mean, atol=0.015)
    assert_allclose(np.cov(weights.reshape(-1, 6).T), np.kron(covariance, expected), atol=0.008)


def test_dirichlet_draws_keep_zeros_and_never_underflow():
    concentration = np.tile(np.float32([1e-4, 0, 1, 3]), (20_000, 1))
    logs = np.asarray(conjugate.draw_log_dirichlet(jax.random.key(0), concentration))
    assert np.isfinite(logs[:, 0]).all() and np.all(logs[:, 1] == -np.inf)
    assert stats.kstest(np.exp(logs[:, 2]), stats.beta(1, 3).cdf).pvalue > 0.01
