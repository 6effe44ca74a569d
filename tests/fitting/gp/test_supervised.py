"""Nearly every fit here has the same sizes, so that one compilation serves them all."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.particle import experiment

import jaxhmm as jh
from jaxhmm.fitting.gp.rows import prepare
from jaxhmm.inputs import series

SIZES = {"latent_dim": 2, "n_features": 50}
Y, LABELS, TEST, TRUTH = experiment()


@cache
def fitted():
    return jh.fit_gp(Y, LABELS)


def accuracy(model, y=TEST):
    return np.mean(np.asarray(model.filter(y).regimes) == TRUTH)


def test_the_default_fit_classifies_new_rows_and_finds_the_noise():
    fit = fitted()
    assert accuracy(fit.model) > 0.95
    assert_allclose(fit.model.observation.noise[0] * fit.model.channels.scale, 0.1, rtol=0.25)
    assert fit.converged
    assert "Latent size 2, 50 frequencies" in fit.summary()
    each_row = fit.model.filter(TEST).log_likelihood / len(TEST)
    assert_allclose(fit.log_likelihood / len(Y), each_row, atol=0.7)


def test_a_change_of_units_changes_nothing():
    scale = np.geomspace(1e-8, 1e8, 10)
    model = jh.fit_gp((Y + 100) * scale, LABELS, **SIZES).model
    found, expected = model.filter((TEST + 100) * scale), fitted().model.filter(TEST)
    assert np.abs(found.probs - expected.probs).mean() < 0.01
    assert_allclose(found.log_likelihood, expected.log_likelihood, rtol=0.03)


def test_messy_training_data_still_gives_a_good_model():
    rng, y, labels = np.random.default_rng(0), Y.copy(), LABELS.copy()
    y[rng.random(y.shape) < 0.2], y[1000:1200], labels[2000:2300] = np.nan, np.nan, -1
    y[rng.random(len(y)) < 0.9, 2] = np.nan
    y[:, 0], y[:, 9], y[[0, 1500, -1], 3:6] = 7.0, y[:, 8], 1e6
    fit = jh.fit_gp(np.split(y, [700, 701]), np.split(labels, [700, 701]), **SIZES)
    assert accuracy(fit.model, np.c_[TEST[:, :9], TEST[:, 8]]) > 0.9
    assert "constant or empty are ignored: 0." in fit.summary()
    assert "9 value(s) far outside" in fit.summary()
    assert "row 799, channel 3 of series 2" in fit.notices[1]


@pytest.mark.slow
def test_rows_of_a_class_that_training_lacked_are_novel():
    for unknown in range(3):
        known = unknown != LABELS
        labels = np.where(known, LABELS - (unknown < LABELS), -1)
        model = jh.fit_gp(np.where(known[:, None], Y, np.nan), labels, **SIZES).model
        novelty, novel = np.asarray(model.filter(TEST).novelty), unknown == TRUTH
        assert np.mean(novelty[novel, None] > novelty[~novel]) > 0.9
        assert np.mean(novelty[~novel] > 0.5) < 0.02


@pytest.mark.slow
def test_the_filter_recovers_from_outliers_and_a_long_gap():
    model, y = fitted().model, TEST.copy()
    y[[0, 500, -1]] = 1e6
    assert accuracy(model, y) > 0.95
    gap = model.filter(np.full_like(TEST, np.nan), model.filter(TEST).state)
    assert gap.log_likelihood == 0
    assert np.mean(model.filter(TEST, gap.state).regimes == TRUTH) > 0.94


def test_names_and_order_are_kept_from_a_frame():
    frame, words = pd.DataFrame(Y).add_prefix("s"), np.array(["a", "b", "c"])[LABELS]
    model = jh.fit_gp(frame, words, ordinal=True, **SIZES).model
    assert (model.columns, model.regime_names) == (tuple(frame), ("a", "b", "c"))
    assert model.chain.ordinal


@pytest.mark.slow
def test_sequential_training_gives_all_classes_the_same_coordinates():
    model = jh.fit_gp(Y, LABELS, training="sequential", latent_dim=2, n_features=16).model
    assert accuracy(model) > 0.94


def test_a_fit_with_given_sizes_can_be_traced_and_prepares_the_same_rows():
    def fit(y, labels):
        return jh.fit_gp(y, labels, n_regimes=3, **SIZES).model

    traced = jax.eval_shape(jax.vmap(fit), Y[None], LABELS[None])
    assert traced.rotation.shape == (1, 3, 2, 2)

    def table(y, labels):
        return prepare(series.read(y, labels=labels), 3).table

    assert_allclose(jax.jit(table)(Y, LABELS).value, table(Y, LABELS).value, atol=1e-4)
    with pytest.raises(ValueError, match="give `latent_dim` and `n_features`"):
        jax.eval_shape(lambda y: jh.fit_gp(y, LABELS), Y)


@pytest.mark.parametrize(
    ("y", "labels", "options", "message"),
    [
        (Y, LABELS[:-1], {}, "one row of `labels` for each row"),
        (Y, np.r_[LABELS[:-2], 3, 3], {}, "Class 3 has 2 labelled row"),
        (Y, LABELS, {"n_regimes": 2}, "is 2, but the regimes are 0 to 1"),
        (Y, LABELS * 10**6, {}, "number classes from 0"),
        (Y, np.arange(len(Y)), {}, "3,000 classes, above the limit"),
        (np.zeros((9, 10**5)), LABELS[:9], {}, "100,000 channels, above the limit"),
        (Y[:1], LABELS[:1] * 0, {}, "No channel of `y` varies"),
        (np.r_[Y[:-1], [[np.inf] * 10]], LABELS, {}, "Row 2999 of `y` is infinite"),
        (Y + 1e9, LABELS, {}, "float64"),
        (Y, LABELS, {"latent_dim": 11}, "only 10 channel"),
        (Y, LABELS, {"n_features": 10**6}, "above the limit"),
        (Y, LABELS, {"ordinal": "no"}, "`ordinal` must be True or False"),
        (Y, LABELS, {"training": "online"}, "`training` must be"),
    ],
)
def test_bad_training_input_is_named(y, labels, options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_gp(y, labels, **options)
