"""A small state travels in one buffer, and nothing else about it changes."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.blocks import MATRIX

import jaxhmm as jh

MODEL = jh.HMM(jh.MarkovChain(MATRIX), jh.Autoregression([0, 1], [[0.3], [-0.2]], [1, 0.5]))
Y = np.random.default_rng(0).normal(size=(2, 12))


@pytest.mark.parametrize("x64", [False, True])
def test_streams_that_take_turns_with_one_model_each_equal_their_filter(x64):
    with jax.enable_x64(x64):
        states = [MODEL.filter(y[:4]).state for y in Y]
        for row in range(4, 12):
            states = [MODEL.step(state, y[row])[0] for state, y in zip(states, Y, strict=True)]
        for state, y in zip(states, Y, strict=True):
            expected = MODEL.filter(y).state
            chex.assert_trees_all_equal_shapes_and_dtypes(state, expected)
            chex.assert_trees_all_close(state, expected, atol=1e-12 if x64 else 1e-5)


def test_an_earlier_state_can_be_stepped_again():
    start, _ = MODEL.step(MODEL.init(), 0.5)
    for value in (2.0, -1.0, 2.0):
        assert_allclose(MODEL.step(start, value)[1], MODEL.filter([0.5, value]).probs[1], atol=1e-6)


def test_a_model_that_has_streamed_still_takes_a_batch_and_refuses_a_foreign_state():
    MODEL.step(MODEL.init(), np.zeros(1))
    assert MODEL.step(MODEL.init(batch=1), np.zeros(1))[1].shape == (1, 2)
    other = jh.HMM(MODEL.chain, jh.Gaussian([0, 1], 1))
    for model, state in ((MODEL, other.init()), (other, MODEL.init())):
        with pytest.raises(jh.InputError, match="another kind or size"):
            model.step(state, np.zeros(1))
    assert other.step(other.init(), np.zeros(1))[1].shape == (2,)


def test_a_step_that_is_compiled_unfused_equals_the_filter():
    model = jh.HMM(jh.MarkovChain(np.eye(8) / 2 + 1 / 16), jh.Gaussian(np.arange(8) / 4, 1))
    _, probs = model.step(model.step(model.init(), Y[0, 0])[0], Y[0, 1])
    assert_allclose(probs, model.filter(Y[0, :2]).probs[1], atol=1e-6)


UNTESTED = """
import jax, numpy as np
jax.__version_info__ = (99, 0, 0)
import jaxhmm as jh
from jaxhmm.backend import xla

assert not xla.TESTED
model = jh.HMM(jh.MarkovChain([[0.75, 0.25], [0.5, 0.5]]), jh.Gaussian([0, 2], 1))
state, y = model.init(), np.array([0.1, 1.7, 0.9, 2.2])
for row, x64 in enumerate([False, True, False, True]):
    jax.config.update("jax_enable_x64", not x64)  # the scope outranks it
    with jax.enable_x64(x64):
        state, probs = model.step(state, y[row])
        expected = np.asarray(model.filter(y).probs)[row]
        np.testing.assert_allclose(probs, expected, atol=1e-6, strict=True)
"""


@pytest.mark.slow
def test_a_stream_follows_the_precision_on_a_jax_that_was_not_tested():
    subprocess.run([sys.executable, "-c", UNTESTED], check=True)
