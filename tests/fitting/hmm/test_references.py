"""Published fits of real data, and the peers' answers on simulated data."""

import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from support import econ
from support.blocks import COV, LEVELS, MATRIX

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", econ.CASES)
def test_reference_parameters_give_the_reference_likelihood(name, shared_data):
    case = econ.Case(shared_data, name)
    result = case.model().smooth(case.y, **case.inputs)
    assert_allclose(result.log_likelihood, case.facts["log_likelihood"], atol=2e-4)
    if "smoothed_0" in case.facts:
        expected = case.facts["smoothed_0"]
        assert_allclose(np.asarray(result.probs)[-len(expected) :, 0], expected, atol=1e-4)


# benchmarks/references.py does all the cases; these are one of each kind of search.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fedfunds_const", "fedfunds_lag", "fedfunds_exog", "fedfunds_3state", "gnp_tvtp"]
)
def test_the_default_fit_reaches_the_best_known_maximum(name, shared_data):
    case = econ.Case(shared_data, name)
    fit = case.fit()
    assert fit.converged
    assert fit.log_likelihood > case.best_known - 1e-3
    assert fit.n_rows == case.facts["n_obs"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedfunds_exog", "mumps"])
def test_standard_errors_match_the_reference(name, shared_data):
    case = econ.Case(shared_data, name)
    assert case.worst_standard_error() < 0.02


def test_posteriors_match_statsmodels():
    rng = np.random.default_rng(0)
    y = rng.normal(size=300) + np.arange(300) // 30 % 2
    model = jh.HMM(jh.MarkovChain(MATRIX), jh.Autoregression([0, 1], [[0.3], [-0.2]], [0.8, 1.2]))
    peer = MarkovRegression(y[1:], 2, exog=y[:-1], switching_variance=True)
    theirs = peer.smooth([0.9, 0.25, 0, 1, 0.3, -0.2, 0.64, 1.44], cov_type="none")
    assert_allclose(model.log_likelihood(y), theirs.llf, rtol=1e-12)
    assert_allclose(model.filter(y).probs[1:], theirs.filtered_marginal_probabilities, atol=1e-9)
    assert_allclose(model.smooth(y).probs[1:], theirs.smoothed_marginal_probabilities, atol=1e-9)


def test_posteriors_and_path_match_hmmlearn():
    y = np.random.default_rng(0).normal(1, 1.5, (300, 2))
    peer = GaussianHMM(2, "full")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = map(
        np.array, ([0.3, 0.7], MATRIX, LEVELS, COV)
    )
    model = jh.HMM(jh.MarkovChain(MATRIX, [0.3, 0.7]), jh.Gaussian(LEVELS, cov=COV))
    assert_allclose(model.smooth(y).probs, peer.predict_proba(y), atol=1e-9)
    assert_array_equal(model.viterbi(y), peer.predict(y))
