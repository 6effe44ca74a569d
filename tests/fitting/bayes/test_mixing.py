import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm.fitting.bayes import mixing


def test_every_entry_has_arvizs_rank_normalised_diagnostics():
    arviz = pytest.importorskip("arviz")
    draws = np.random.default_rng(0).normal(size=(4, 301, 3, 7))
    for row in range(1, 301):
        draws[:, row] += np.linspace(-0.3, 0.9, 7) * draws[:, row - 1]
    draws[0, :, 0, 0] *= 4  # only the folded draws show this
    draws[:, :, 1] = np.exp(3 * draws[:, :, 1])
    draws[:, :, 2] = draws[:, :, 2].round()
    r_hat, ess = mixing.r_hat_and_ess(draws)
    for entry in np.ndindex(3, 7):
        own = draws[:, :, *entry]
        assert_allclose(r_hat[entry], arviz.rhat(own), rtol=1e-6)
        assert_allclose(ess[entry], arviz.ess(own), rtol=0.01)
    assert r_hat[0, 0] > 1.1


def test_a_fixed_entry_has_none_and_stuck_chains_have_not_mixed():
    draws = np.ones((4, 301, 2))
    draws[..., 1] = np.arange(4)[:, None]
    r_hat, ess = mixing.r_hat_and_ess(draws)
    assert np.isnan(r_hat[0]) and np.isnan(ess[0])
    assert r_hat[1] > 100 and ess[1] < 10


def test_one_chain_that_drifts_disagrees_with_itself():
    drifting = np.linspace(0, 5, 100) + np.random.default_rng(0).normal(size=(1, 100))
    assert mixing.r_hat_and_ess(drifting)[0] > 1.3
