import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.models_exact import series

import jaxhmm as jh
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.tempered import Rescaled, TemperedHMM
from jaxhmm.inputs.series import Rows

TRANSITION, SHARES = np.array([[0.95, 0.05], [0.1, 0.9]]), np.array([0.7, 0.3])


def test_the_filter_forgets_but_forecasts_follow_the_chain():
    y, chain = series(1), jh.MarkovChain(TRANSITION, SHARES)
    model = TemperedHMM(chain, jh.Gaussian([0.0, 1.5], sd=1.0), 0.3)
    prior, expected = SHARES, []
    for value in y[:, 0]:
        belief = prior * np.exp(-np.nan_to_num((value - np.array([0, 1.5])) ** 2) / 2)
        expected.append(belief / belief.sum())
        prior = 0.7 * expected[-1] @ TRANSITION + 0.3 * SHARES
    assert_allclose(model.filter(y).probs, expected, atol=1e-5)
    ahead = [expected[-1] @ np.linalg.matrix_power(TRANSITION, h) for h in (1, 2, 3)]
    assert_allclose(model.forecast(y, 3).probs, ahead, atol=1e-5)


def test_forgetting_keeps_a_forbidden_transition_forbidden():
    transition = [[0.9, 0.1, 0], [0.1, 0.8, 0.1], [0, 0.1, 0.9]]
    model = TemperedHMM(jh.MarkovChain(transition, [0.2, 0.3, 0.5]), jh.Precomputed(3), 0.3)
    mixed = model.forgetful_chain().transition
    assert mixed[0, 2] == mixed[2, 0] == 0
    assert_allclose(mixed.sum(1), 1, atol=1e-6)


def test_a_chain_with_no_initial_distribution_is_refused():
    with pytest.raises(ValueError, match="`initial`"):
        TemperedHMM(jh.MarkovChain(TRANSITION), jh.Precomputed(2), 0.1)


def test_rescaling_keeps_the_density_and_takes_dead_values_and_those_out_of_reach_as_missing():
    inner = jh.Gaussian([[0.0, 0.0], [1.0, -1.0]], sd=1.0)
    emission = Rescaled(inner, Channels([10, 7, 0], [2, 1, 1e-3], [25, 0, 25], [0, 0, 0]), (0, 2))
    y = np.array([[11, 7, 1e-3], [11, -500, 1e-3], [11, 7, 50]])
    table = jax.jit(lambda y: emission.log_evidence(Rows(y), emission.blank_history())[0])(y)
    terms = jax.scipy.stats.norm.logpdf(
        y[0, ::2], np.array([[10, 0], [12, -1e-3]]), np.array([2, 1e-3])
    )
    assert_allclose(table[:2], [terms.sum(1)] * 2, rtol=1e-5)
    assert_allclose(np.diff(table[2]), np.diff(terms[:, 0]), atol=1e-5)
