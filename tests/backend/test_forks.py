"""A forked child is refused where it would hang, and only there."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, numpy as np, jaxhmm as jh

def in_child(work):
    if not os.fork():
        signal.alarm(120)
        try:
            work()
            print("ran", flush=True)
        except RuntimeError as error:
            print("refused" if "spawn" in str(error) else error, flush=True)
        os._exit(0)
    os.wait()

def make():
    return jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]]), jh.Gaussian([0, 2], 1))

y = np.arange(20.0)
jh.HMM, jh.fit_hmm, jh.sweep
in_child(lambda: float(make().log_likelihood(y)))
model = make()
state = model.step(model.init(), 1.0)[0]
in_child(lambda: model.filter(y))
in_child(model.init)
in_child(lambda: model.step(state, 1.0))
in_child(lambda: jh.fit_hmm(y))
in_child(lambda: jh.sweep(lambda key, a: {"b": a}, {"a": [1.0]}))
print(model.step(state, 1.0)[1].size)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_child_is_refused_once_its_parent_has_a_model():
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", SCRIPT], text=True)
    assert printed.split() == ["ran", *["refused"] * 5, "2"]
