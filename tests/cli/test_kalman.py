"""`fit --engine kalman`, and the other commands on its file."""

import numpy as np
import pandas as pd
import pytest
from support.command import jaxhmm, succeeds
from support.models_kalman import staying

import jaxhmm as jh


def test_the_tables_hold_the_state_and_its_sd(frame):
    system = jh.LinearSystem([[0.9]], [[[0.1]], [[2.0]]], [[1]], [[0.5]])
    jh.save("m", model := jh.SwitchingKalman(staying(0.9, 0.8), system))
    frame[:50].to_csv("first.csv", index=False)
    names = "first", "data", "data"
    pieces = [jaxhmm(f"filter m {name}.csv --columns y --state s").table for name in names]
    assert (len(pieces[2]), list(pieces[2])) == (0, list(pieces[0]))
    found, expected = pd.concat(pieces[:2]), model.filter(frame.y)
    np.testing.assert_allclose(found.state_0, expected.latent[:, 0], atol=1e-9)
    np.testing.assert_allclose(found.state_sd_0**2, expected.latent_cov[:, 0, 0], atol=1e-9)


@pytest.mark.slow
def test_a_structure_is_fitted_as_in_python(frame):
    fitted = succeeds("fit data.csv -o m --columns y --structure regression")
    assert "step sd of intercept" in fitted.out
    expected = jh.fit_kalman(frame.y, structure="regression").model.smooth(frame.y)
    found = jaxhmm("smooth m data.csv").table
    np.testing.assert_allclose(found.state_intercept, expected.latent[:, 0], atol=1e-3)
    assert len(jaxhmm("forecast m data.csv --horizon 3").table) == 3


def test_the_options_of_other_engines_are_refused(frame):
    assert "--family" in jaxhmm("fit data.csv -o m --engine kalman --family student").err
