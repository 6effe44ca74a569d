"""What the exact and kernel engines would launch on an H100, by XLA's GPU compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import launches

import jaxhmm as jh
from jaxhmm.inputs import lag_gaps

pytestmark = [launches.needs_compiler, pytest.mark.slow]
KEY = jax.random.key(0)
VERBS = {
    "smooth": lambda model, y: model.smooth(y),
    "gradient": jax.grad(lambda model, y: model.log_likelihood(y).sum()),
    "viterbi": lambda model, y: model.viterbi(y),
    "sample_paths": lambda model, y: model.sample_paths(KEY, y, 1),
    "sample": lambda model, y: model.sample(KEY, y.shape[1]),
}


def gaussian(regimes, left_to_right):
    chain = jh.MarkovChain(0.9 * np.eye(regimes) + 0.1 / regimes)
    if left_to_right:
        transition = np.triu(chain.transition) / np.triu(chain.transition).sum(1, keepdims=True)
        chain = jh.MarkovChain(transition, np.eye(regimes)[0])
    return jh.HMM(chain, jh.Gaussian(np.arange(regimes), np.ones(regimes)))


def counted(verb, model, series, rows):
    y = jax.ShapeDtypeStruct((series, rows, 1), np.float32)
    # Not forced: the schedule must follow from the device that the program is compiled for.
    return launches.count(lambda y: VERBS[verb](model, y), y, forced=False)


@pytest.mark.parametrize(
    ("verb", "regimes", "left_to_right", "series", "rows"),
    [
        ("gradient", 8, False, 1, 30_000_000),
        ("viterbi", 8, True, 1, 30_000_000),
        ("sample_paths", 2, True, 30_000, 1_000),
        ("sample", 8, False, 1, 30_000_000),
    ],
)
def test_a_verb_takes_at_most_400_launches_and_no_open_loop(
    verb, regimes, left_to_right, series, rows
):
    found = counted(verb, gaussian(regimes, left_to_right), series, rows)
    assert found.launches <= 400 and not found.open_loops, found


@pytest.mark.parametrize(("left_to_right", "series"), [(False, 30_000), (True, 1)])
def test_the_smoother_writes_at_most_8_times_its_probabilities(left_to_right, series):
    found = counted("smooth", gaussian(3, left_to_right), series, 1000)
    assert found.written <= 8 * (series * 1000 * 3 * 4), found
    assert found.launches <= 400 and not found.open_loops and not found.host_reads, found


def test_the_kernel_filter_takes_under_one_launch_a_row():
    model, y = jh.KernelHMM(jh.Gaussian([0, 1], 1)), jax.ShapeDtypeStruct((400, 700, 1), np.float32)
    found = launches.count(lambda y: model.filter(y).probs, y, forced=False)
    assert found.launches < 700 and not found.host_reads, found


def test_the_count_sees_loops_and_their_bytes():
    def loops(x):
        x = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), x)
        return jax.lax.while_loop(lambda x: x[0] < 9, jnp.exp, x)

    found = launches.count(loops, np.zeros(10**5, np.float32))
    assert 50 < found.launches < 160 and found.open_loops == 1 and found.host_reads
    assert 51 * 4e5 <= found.written < 60 * 4e5


def test_separate_fits_run_together(monkeypatch):
    # Of complete series. A count takes a `cond`'s dearer branch, which here is for missing lags.
    monkeypatch.setattr(lag_gaps, "of_likelihood", lambda batches: "none")

    def launched(fits):
        y = jax.ShapeDtypeStruct((fits, 700, 1), np.float32)
        return launches.count(lambda y: jh.fit_hmm(y, 2, 1, pool=False).log_likelihood, y).launches

    few = launched(8)
    assert few <= 5000
    assert launched(800) <= 10 * few
