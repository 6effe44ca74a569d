"""Rows far beyond training, in both fits. The fits share their shapes."""

from functools import cache

import numpy as np
import pytest

import jaxhmm as jh

LABELS = np.arange(640) // 40 % 2
NOISE = np.random.default_rng(0).normal(size=(2, 640, 4))
# Channels 0 and 1 rise in class 1, where channel 0 is also steadier. The others tell nothing.
TRAINING, TEST = NOISE * np.where(np.outer(LABELS, [1, 0, 0, 0]), 0.5, 1)
TRAINING, TEST = (y + np.outer(LABELS, [4, 4, 0, 0]) for y in (TRAINING, TEST))
NORMAL = TEST[LABELS == 0][:100]
pytestmark = pytest.mark.parametrize("fit", ["fit_gp", "fit_labelled"])


@cache
def fitted(fit, corroborated=True):
    y = TRAINING if corroborated else np.c_[TRAINING[:, :1], NOISE[0, :, 1:]]
    options = {"latent_dim": 2, "n_features": 4} if fit == "fit_gp" else {"gp": False}
    return getattr(jh, fit)(y, LABELS, **options).model


def shifted(by, rows=np.s_[40:70]):
    y = NORMAL.copy()
    y[rows] += by
    return y


@pytest.mark.slow
@pytest.mark.parametrize("level", [12, 16, 40, 300])
def test_a_value_far_out_counts_for_the_class_on_its_side(fit, level):
    for model, channels in ((fitted(fit), [1, 1, 0, 0]), (fitted(fit, False), [1, 0, 0, 0])):
        result = model.filter(shifted(level * np.array(channels)))
        assert np.all(result.probs[42:70, 1] > 0.9) and np.all(result.probs[74:, 1] < 0.5)
        assert result.novelty[42:70].min() > 0.5
        assert np.all(model.filter(shifted(-level * np.array(channels))).probs[42:70, 0] > 0.9)


def test_a_sensor_at_the_end_of_its_scale_is_not_taken_for_stuck(fit):
    y = NORMAL.copy()
    y[40:, 0] = 40.0
    assert np.all(fitted(fit, False).filter(y).probs[42:, 1] > 0.9)


def test_a_channel_that_the_others_contradict_is_a_failed_sensor(fit):
    assert np.mean(fitted(fit).filter(shifted([20, 0, 0, 0])).regimes == 0) > 0.95


def test_a_single_spike_is_forgotten_and_a_gross_one_ignored(fit):
    model = fitted(fit)
    assert np.all(model.filter(shifted([20, 20, 0, 0], 40)).regimes[42:] == 0)
    assert np.all(model.filter(shifted(1e6, 40)).regimes[2:] == 0)
    assert np.all(model.filter(shifted([1e6, 1e6, 0, 0])).regimes[43:70] == 1)
