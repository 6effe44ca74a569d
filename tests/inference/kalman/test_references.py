"""Kim and Nelson's (1999) three models, and filterpy's IMM, on the data in state-space/."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.models_kalman import Drifting, KimYoo, Lam, staying

import jaxhmm as jh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]


@pytest.fixture
def table(shared_data):
    return lambda name: pd.read_csv(shared_data / "state-space" / f"{name}.csv")


def growth(levels):
    return 100 * np.diff(np.log(np.asarray(levels)), axis=0)


def test_lam_s_model_of_gnp(table):
    rows = table("lam_gnp")
    system = Lam([-1.291663, 0.945767], [1.260842, -0.353435], 0.801414)
    found = jh.SwitchingKalman(staying(0.442799, 0.950262), system).filter(growth(rows.gnp)[:151])
    assert_allclose(found.log_likelihood, -219.349153, atol=1e-5)
    assert_allclose(found.log_predictive[22:].sum(), -178.915776, atol=1e-5)
    cycle = rows.ref_filtered_cycle[1:152].to_numpy()
    assert_allclose(found.latent[~np.isnan(cycle), 0], cycle[~np.isnan(cycle)], atol=3e-5)


def test_drifting_coefficients_of_money_growth(table):
    rows = table("tvp_money")
    exog = np.c_[np.ones(len(rows)), rows[["dint", "inf", "surp", "m1lag"]]]
    steps = [0.073293919, 0.04261119, 0.023588799, 2.47e-7, 1.59e-7]
    system = Drifting(steps, [0.36080117, 0.89090006])
    model, y = jh.SwitchingKalman(staying(0.96090206, 0.93362125), system), rows.m1.to_numpy()
    assert_allclose(model.filter(y, exog=exog).log_predictive[10:].sum(), -106.76969, atol=1e-5)
    each = model.one_step(y, exog=exog)
    assert_allclose((y - each.mean[:, 0])[10:], rows.ref_forecast_error[10:], atol=1e-6)
    assert_allclose(each.variance[10:, 0], rows.ref_forecast_variance[10:], rtol=1e-6)


def test_kim_and_yoo_s_coincident_index(table):
    y = growth(table("coincident")[["ip", "gmyxpq", "mtq", "lpnag"]])
    system = KimYoo(
        [-1.4416, 0.2378],
        [0.3528, -0.0311],
        [0.5805, 0.2179, 0.4567, 0.1305, -0.0033, 0.0377],
        [[-0.0583, -0.0008], [-0.3111, -0.0242], [-0.3722, -0.0346], [0.0196, 0.3216]],
        [0.4816, 0.5561, 0.8023, 0.1442],
    )
    found = jh.SwitchingKalman(staying(0.8341, 0.972), system).filter(y - y.mean(0))
    assert_allclose(found.log_predictive[1:].sum(), -1280.4862, atol=1e-4)


def turning(rate):
    sin, cos = (np.sin(rate) / rate, (1 - np.cos(rate)) / rate) if rate else (1, 0)
    turn = np.cos(rate), np.sin(rate)
    return [
        [1, sin, 0, -cos],
        [0, turn[0], 0, -turn[1]],
        [0, cos, 1, sin],
        [0, turn[1], 0, turn[0]],
    ]


def test_filterpy_s_imm_on_a_turning_target(table):
    rows, noise = table("turning_target"), 0.01 * np.kron(np.eye(2), [[1 / 3, 1 / 2], [1 / 2, 1]])
    start = {"initial_mean": [0, 20, 0, 0], "initial_cov": np.eye(4)}
    dynamics = list(map(turning, (0, 0.1, -0.1)))
    system = jh.LinearSystem(dynamics, noise, np.eye(4)[::2], 25 * np.eye(2), **start)
    model = jh.SwitchingKalman(jh.MarkovChain(0.97 * np.eye(3) + 0.01), system, "imm")
    found = model.filter(y := rows[["y0", "y1"]].to_numpy())
    assert_allclose(found.log_likelihood, -12752.6988, atol=1e-4)
    assert_allclose(found.probs, rows[["imm_p0", "imm_p1", "imm_p2"]], atol=1e-6)
    assert_allclose(found.latent[:, ::2], rows[["imm_pos0", "imm_pos1"]], atol=1e-4)
    assert np.mean(model.smooth(y).regimes == rows.regime) > 0.99
