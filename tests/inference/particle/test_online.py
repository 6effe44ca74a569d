import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.particle import signals, small_model

import jaxhmm as jh


def online_model():
    return small_model(rows=40, waves=2, particles=32).with_options(online=True)


@pytest.mark.slow
def test_stepping_and_resuming_from_a_file_equal_one_pass(tmp_path):
    model, y = online_model(), signals(45)
    y[5], y[11, 0], y[13] = np.nan, np.nan, 1e6
    state, stepped = model.init(), []
    whole = model.filter(y, state)
    for number, row in enumerate(y):
        state, probs = model.step(state, row)
        stepped.append(probs)
        if number == 20:
            jh.save(tmp_path / "state", state)
    assert_allclose(np.array(stepped), whole.probs, atol=1e-4)
    resumed = model.filter(y[21:], jh.load(tmp_path / "state"))
    assert_allclose(resumed.probs, whole.probs[21:], atol=1e-4)
    # Row 0 has no predecessor; rows 5 and 13 say nothing; row 11 is incomplete.
    dynamics, observation = (bank.lineage.count for bank in resumed.state.belief.streams)
    assert_array_equal(dynamics.sum(axis=0), 45 - 3)
    assert_array_equal(observation, 45 - 3)


def test_particles_learn_an_offset_that_training_never_saw():
    model, y = online_model(), signals(384) + np.array([3.0, 1.5, 4.0])
    state, terms = model.init(jax.random.key(1)), []
    for part in np.split(y, 3):
        result = model.filter(part, state)
        state, terms = result.state, [*terms, *result.log_predictive.tolist()]
    assert np.mean(terms[:3]) < np.mean(terms[-100:]) - 3
