"""The hints to XLA compile and are right with full optimisation, which the other tests turn off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import jax, numpy as np, jaxhmm as jh
from support.enumeration import sequential

# The widest and the deepest step that is one kernel, in each arithmetic, and one that is not.
for regimes, series, rows, zeros, x64 in [
    (2, 1, 70_001, False, False),
    (4, 130, 300, False, True),
    (8, 70, 300, False, False),
    (3, 70, 300, True, False),
    (16, 1, 5000, True, True),
    (20, 3, 3000, False, False),
]:
    rng = np.random.default_rng(regimes)
    transition = rng.dirichlet(np.ones(regimes), regimes) + 3 * np.eye(regimes)
    transition[0, -1] *= not zeros
    transition /= transition.sum(1, keepdims=True)
    initial, tables = np.full(regimes, 1 / regimes), rng.normal(size=(series, rows, regimes))
    value, _, smoothed, path = sequential(transition, initial, tables[-1])
    with jax.enable_x64(x64):
        model = jh.HMM(jh.MarkovChain(transition, initial), jh.Precomputed(regimes))
        result = model.smooth(tables)
        np.testing.assert_allclose(np.asarray(result.probs)[-1], smoothed, atol=1e-5)
        np.testing.assert_allclose(np.asarray(result.log_likelihood)[-1], value, rtol=1e-5)
        if regimes in (4, 8):
            assert np.mean(np.asarray(model.viterbi(tables))[-1] == path) > 0.99
"""


@pytest.mark.slow
def test_every_kind_of_kernel_compiles_and_matches_the_textbook_recursion():
    tests = str(Path(__file__).parents[2])
    settings = {"XLA_FLAGS": "", "PYTHONPATH": os.pathsep.join([tests, *sys.path])}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, check=True)
