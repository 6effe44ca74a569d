import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxhmm as jh

SCALAR = jh.Gaussian([0.0, 1.0], sd=1.0)
WIDE = jh.Gaussian([[0.0, 0.0], [1.0, 1.0]], sd=1.0)
REGRESSION = jh.Autoregression([0.0, 1.0], [[0.1], [0.1]], sd=1.0, exog=[[1.0], [2.0]])


@pytest.mark.parametrize(
    ("emission", "fault"),
    [
        (jh.Precomputed(2), "is a Precomputed"),
        (jh.Poisson([1.0, 2.0]), "is a Poisson"),
        (WIDE, "has 2 channels"),
        (REGRESSION, "has regressors"),
        (jh.Autoregression([0.0, 1.0], [[0.1], [0.1]], sd=1.0, dof=4.0), "has Student t"),
        (jh.Autoregression([0.0, 1.0], [[0.1, 0.0], [0.7, 0.3]], sd=1.0), "stationary in regime 1"),
    ],
)
def test_only_the_default_method_takes_any_emission(emission, fault):
    assert jh.KernelHMM(emission).n_regimes == 2
    for method in ("plain", "adaptive"):
        with pytest.raises(ValueError, match=f'{fault}.*default method, "likelihood"'):
            jh.KernelHMM(emission, method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "`method` is"),
        ({"bandwidth": 0.5}, r"`bandwidth` has shape \(\)"),
        ({"bandwidth": [1, 0, 1]}, "`bandwidth` must be positive"),
        ({"lags": 0}, "`lags` must be a whole number"),
        ({"window": 2.5}, "`window` must be a whole number"),
        ({"window": 10**9}, "at most"),
        ({"emission": jh.Precomputed(10**5)}, "10,000,000,000 numbers"),
        ({"emission": jh.Gaussian(np.arange(99.0), sd=1.0), "method": "plain"}, "32 regimes"),
        ({"reference": []}, "`reference` is empty"),
        ({"reference": [np.nan, np.nan]}, "no row to learn from"),
        ({"reference": [0.0, -np.inf]}, "`reference` holds infinity"),
        ({"reference": np.zeros((5, 2))}, "has 1 channel"),
        ({"reference": [np.zeros(3), np.zeros(4)]}, "must be one series"),
        ({"emission": REGRESSION, "reference": [0.0]}, "resume with `state=`"),
        ({"emission": jh.HamiltonAutoregression([0, 1], [[0.1], [0.1]], 1.0)}, "`HMM` only"),
        ({"emission": jh.Garch([0.1, 0.2], [0.1, 0.1], [0.8, 0.8])}, "carries a state"),
        ({"emission": [0.0, 1.0]}, "must be an Emission"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jh.KernelHMM(**{"emission": SCALAR} | options)


def test_default_bandwidth_is_a_leaf_and_omitted_options_stay_none():
    model = jh.KernelHMM(SCALAR, "plain")
    assert any(leaf is model.bandwidth for leaf in jax.tree.leaves(model))
    assert (model.lags, model.window, model.reference) == (None, None, None)


def test_a_reference_frame_is_read_by_column_name():
    frame = pd.DataFrame({"b": [1.0, np.nan], "other": [0, 0], "a": [2.0, 3.0]})
    model = jh.KernelHMM(WIDE, reference=frame, columns=("a", "b"))
    assert_array_equal(model.reference, [[2, 1], [3, np.nan]])
