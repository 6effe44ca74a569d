import jax
import numpy as np
import pytest
from support.blocks import EMISSIONS, MATRIX, side_inputs

import jaxhmm as jh
from jaxhmm.fitting.hmm.search import Recipe, set_up
from jaxhmm.fitting.hmm.specification import Restrictions
from jaxhmm.inputs.series import Rows


@pytest.mark.parametrize(
    "emission", ["diagonal", "student_vector", "regression", "poisson", "categorical", "mixture"]
)
def test_with_a_free_initial_law_no_em_step_lowers_the_likelihood(emission, float64):
    truth = jh.HMM(jh.MarkovChain(MATRIX, [0.5, 0.5]), EMISSIONS[emission]())
    inputs, rng = side_inputs(truth, 150), np.random.default_rng(0)
    y = np.array(truth.sample(jax.random.key(0), 150, **inputs)[1])
    y[rng.random(y.shape) < 0.1] = np.nan
    rows = jax.tree.map(lambda array: array[None], Rows(y, inputs.get("exog")))
    restrictions = Restrictions(("level", "exog")) if emission == "regression" else Restrictions()
    start = truth.replace(chain=jh.MarkovChain([[0.5, 0.5], [0.6, 0.4]], [0.5, 0.5]))
    if emission == "regression":
        start = start.replace(
            emission=jax.tree.map(lambda leaf: leaf * 0 + leaf[0], start.emission)
        )

    @jax.jit
    def climb(rows, lengths):
        setting = set_up(Recipe(restrictions, "dense"), start, rows, lengths, standard=False)

        def step(model, _):
            point = setting.climber.em_step(setting.climber.unvisited(model))
            return point.model, point.log_likelihood

        return jax.lax.scan(step, setting.model, length=25)[1]

    gains = np.diff(climb(rows, np.array([150])))
    assert gains.min() > -1e-6
    assert gains.sum() > 3
