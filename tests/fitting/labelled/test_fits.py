import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from jaxhmm.fitting.labelled.linear import LinearCandidate, regress
from jaxhmm.fitting.labelled.logistic import fit_evidence
from jaxhmm.fitting.labelled.moments import moments
from jaxhmm.fitting.validation import LabelledRows


def one_series(y, labels):
    return LabelledRows(y, labels, np.zeros(len(y), int), labels.max() + 1)


def test_moments_are_right_where_values_are_missing_by_another_channels_value():
    rng = np.random.default_rng(0)
    cov = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])
    y = rng.multivariate_normal([0, 1, -1], cov, 20_000)
    y[(y[:, 0] > 0) & (rng.random(len(y)) < 0.6), 1] = np.nan
    y[rng.random(len(y)) < 0.3, 2] = np.nan
    assert np.nanmean(y[:, 1]) < 0.8
    found = moments(y)
    assert_allclose(found.mean, [0, 1, -1], atol=0.03)
    assert_allclose(found.cov, cov, atol=0.04)


def test_each_class_gets_its_own_lag_matrices():
    rng = np.random.default_rng(1)
    ar = np.array([[[[0.5, 0.3], [0, 0.2]], [[-0.4, 0], [0.1, 0]]], np.zeros((2, 2, 2))])
    ar[1, 1] = [[0, -0.3], [0.5, 0]]
    labels, y = np.arange(20_000) // 100 % 2, rng.normal(size=(20_000, 2))
    for t in range(2, len(y)):
        y[t] += labels[t] + ar[labels[t], 0] @ y[t - 1] + ar[labels[t], 1] @ y[t - 2]
    y[::50, 0] = np.nan
    fitted = regress(one_series(y, labels), 2)
    assert_allclose(fitted.ar, ar, atol=0.04)
    assert_allclose(fitted.intercept, [[0, 0], [1, 1]], atol=0.06)
    assert_allclose(fitted.cov, [np.eye(2)] * 2, atol=0.05)


def test_an_explosive_class_is_made_stable():
    y = 1.05 ** np.arange(100.0)[:, None] / 30
    assert 0.99 < regress(one_series(y, np.zeros(100, int)), 1).ar.item() < 1


@pytest.mark.parametrize("order", [0, 1])
def test_duplicated_channels_and_fewer_rows_than_channels_give_usable_covariances(order):
    y = np.tile(np.random.default_rng(2).normal(size=(12, 20)), 2)
    fitted = regress(one_series(y, np.arange(12) // 6), order)
    cov = LinearCandidate(order, True, 0, 1e-4).emission(fitted).cov
    assert np.isfinite(np.linalg.cholesky(np.asarray(cov))).all()


@pytest.mark.parametrize("penalty", [1e-4, 0.03])
def test_logistic_fit_reaches_the_minimum_that_scipy_finds(penalty):
    rng = np.random.default_rng(3)
    labels = rng.choice(3, 400, p=[0.6, 0.3, 0.1])
    inputs = (rng.normal(size=(400, 4)) + rng.normal(size=(3, 4))[labels]) * [1, 10, 0.1, 1] + 5
    design = np.c_[np.ones(400), (inputs - inputs.mean(0)) / inputs.std(0)]

    def loss(flat):
        weights = flat.reshape(5, 3)
        logs = special.log_softmax(design @ weights, 1)
        return -logs[range(400), labels].mean() + penalty * np.sum(weights[1:] ** 2) / 2

    best = optimize.minimize(loss, np.zeros(15), options={"gtol": 1e-7}).x.reshape(5, 3)
    # Class 1 is absent, and the last input is constant.
    inputs = np.c_[inputs, np.ones(400)]
    intercept, slopes = fit_evidence(inputs, np.array([0, 2, 3])[labels], 4, penalty)
    logits = (inputs @ slopes.T + intercept)[:, [0, 2, 3]] + np.log(np.bincount(labels))
    assert_allclose(special.softmax(logits, 1), special.softmax(design @ best, 1), atol=1e-3)
    assert not slopes[1].any()
    assert not slopes[:, -1].any()
