import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.models_labelled import tempered_blend
from support.models_particle import switching_gp

from jaxhmm.backend.platform import as_accelerator
from jaxhmm.inference.particle.novelty import Novelty


@pytest.mark.parametrize("accelerator", [False, True])
def test_the_chain_matches_a_sum_over_all_paths(accelerator):
    chain, ratios = Novelty(0.1, 0.7), np.float32([0.5, -3, 2, 4, -1, 0.3, 9, 9])
    transition = np.array([[0.9, 0.1], [0.3, 0.7]])

    def exact(rows):
        paths = np.array(list(itertools.product((0, 1), repeat=rows)))
        first = (np.array([0.6, 0.4]) @ transition)[paths[:, 0]]
        mass = (
            first * transition[paths[:, :-1], paths[:, 1:]].prod(1) * np.exp(paths @ ratios[:rows])
        )
        return mass @ paths / mass.sum()

    with as_accelerator(accelerator):
        run = jax.jit(lambda: [chain.run(np.float32(0.4), ratios, 6, s) for s in (False, True)])
        (last, filtered), (_, smoothed) = run()
    assert_allclose(filtered[:6], [exact(rows)[-1] for rows in range(1, 7)], rtol=1e-4)
    assert_allclose(smoothed[:6], exact(6), rtol=1e-4)
    assert last == filtered[5]


@pytest.mark.slow
@pytest.mark.parametrize("example", [switching_gp, tempered_blend])
def test_a_stream_gives_the_filters_novelty_and_it_rises_on_unknown_rows(example):
    model, y = example()
    y = y.copy()
    y[30:] += np.array([15, -4, -20])
    state, stepped = model.init(), []
    for row in y:
        state, _ = model.step(state, row)
        stepped.append(state.novelty)
    novelty = np.asarray(model.filter(y).novelty)
    assert_allclose(stepped, novelty, atol=1e-4)
    assert novelty[:30].max() < 0.5 < novelty[33:].min()
