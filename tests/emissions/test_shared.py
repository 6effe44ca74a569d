"""A field that is declared shared has no axis of regimes, even if its length is theirs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import MATRIX

import jaxhmm as jh
from jaxhmm.core.estimation import summary_lines
from jaxhmm.core.parameters import Block
from jaxhmm.inputs.series import Names


class Pooled(jh.Emission):
    sd: jax.Array = jh.parameter(jh.positive, shared=True)
    mean: jax.Array = jh.parameter()
    n_channels = 2

    def log_density(self, y, lags, exog):
        return jax.scipy.stats.norm.logpdf(y, self.mean, self.sd)


def test_the_regimes_are_counted_and_renumbered_without_it():
    assert Pooled([1, 2], np.zeros((3, 2))).n_regimes == 3
    inner = Pooled([1, 2], [[0, 1], [2, 3]])
    moved = jh.ZeroInflated(inner, [[0.1, 0.2], [0.3, 0.4]]).renumbered(np.array([1, 0]))
    assert_array_equal(moved.sd, inner.sd)
    assert_array_equal(moved.mean, inner.mean[::-1])


def test_an_emission_with_only_shared_fields_must_say_how_many_regimes_it_has():
    with pytest.raises(ValueError, match="set its `n_regimes`"):
        jh.HMM(jh.MarkovChain(MATRIX), Pooled([1, 2], 0))


def test_a_shared_sd_is_fitted_as_a_gaussian_s_that_does_not_switch(float64):
    regimes, rng = np.repeat([1, 0, 1, 0], 75), np.random.default_rng(0)
    y = 1e3 * (regimes[:, None] * [4, -30] + rng.normal(size=(300, 2)) * [1, 10])
    fit = jh.fit_hmm(y, family=Pooled([1, 1], np.zeros((2, 2))))
    peer = jh.fit_hmm(y, covariance="diagonal", switching=["level"])
    assert fit.converged and fit.n_params == peer.n_params == 8
    assert_allclose(fit.model.emission.sd, peer.model.emission.sd[0], rtol=1e-3)
    assert_allclose(fit.model.emission.mean, peer.model.emission.mean, atol=10)
    [line] = (line for line in fit.summary().splitlines() if line.startswith("sd of channel 1"))
    assert line.endswith("the same")


def test_any_block_has_summary_lines():
    class Holder(Block):
        ar: jax.Array = jh.parameter(jh.stationary, shared=True)
        level: jax.Array = jh.parameter()
        chain: jh.Chain

    block = Holder([0.5, 0.1], jnp.zeros(2), jh.MarkovChain(MATRIX))
    assert [line[:3] for line in summary_lines(block, Names(), 2)] == [
        ("ar[0]", "ar", (0,)),
        ("ar[1]", "ar", (1,)),
        ("level", "level", ()),
        ("P(next is 0)", "chain.transition", (0,)),
        ("P(next is 1)", "chain.transition", (1,)),
    ]
