import jax
import numpy as np
import pytest
from support import launches
from support.particle import signals, small_model

from jaxhmm.backend.platform import as_accelerator


@launches.needs_compiler
@pytest.mark.parametrize(("online", "most"), [(False, 45), (True, 75)])
def test_a_guided_row_takes_few_launches_and_never_waits_for_the_host(online, most):
    model = small_model(rows=400, waves=50, particles=192).with_options(online=online)
    count = launches.count(lambda y: model.filter(y), jax.ShapeDtypeStruct((1024, 3), np.float32))
    assert count.launches <= most * 1024
    assert count.host_reads == count.open_loops == 0


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
def test_masking_the_padding_gives_the_answers_of_skipping_it(online):
    model, y = small_model(rows=40, waves=2, particles=32).with_options(online=online), signals(45)
    expected = model.filter(y)
    with as_accelerator():
        first = model.filter(y[:21])
        second = model.filter(y[21:], first.state)
    assert np.abs(np.r_[first.probs, second.probs] - expected.probs).mean() < 0.02
    assert second.state.belief.row == 45
