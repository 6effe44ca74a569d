from functools import cache

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.hard_labelled import CHANGES, FAULTS, LABELS, TEST, TRAINING, assert_mostly_right

import jaxhmm as jh


def fitted(y=TRAINING, labels=LABELS):
    fit = jh.fit_gp(y, labels, latent_dim=2, n_features=4)
    assert fit.converged
    return fit.model.with_options(n_particles=32)


clean = cache(fitted)


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("case", CHANGES)
def test_hard_rows_are_learned_from(case, double):
    change = CHANGES[case]
    with jax.enable_x64(double):
        assert_mostly_right(fitted(change(TRAINING)).filter(change(TEST)))


def test_float64_resolves_a_level_of_1e9(float64):
    assert_mostly_right(fitted(TRAINING + 1e9).filter(TEST + 1e9))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sensor_that_fails_after_training_is_left_out(fault):
    assert_mostly_right(clean().filter(FAULTS[fault](TEST)))


@pytest.mark.parametrize("shift", [20, 1e4])
def test_a_series_outside_the_training_range_is_novel(shift):
    result = clean().filter(TEST + shift)
    assert result.novelty.min() > 0.9
    assert np.mean(clean().filter(TEST).novelty > 0.5) < 0.02
    assert result.log_predictive.max() < clean().filter(TEST).log_predictive.min()


def test_a_random_walk_may_go_further_than_a_stationary_channel():
    reach = fitted(CHANGES["a random walk"](TRAINING)).channels.reach
    assert reach[:3].max() < 8 < 15 < reach[3]


@pytest.mark.slow
def test_classes_that_are_alike_get_no_confident_answer():
    noise = np.random.default_rng(0).normal(size=(2, *TEST.shape))
    model = jh.fit_gp(noise[0], LABELS).model
    assert np.mean(model.filter(noise[1]).probs > 0.99) < 0.01


def test_renumbering_the_labels_renumbers_the_answer():
    swapped = fitted(labels=1 - LABELS).filter(TEST).probs
    assert np.abs(swapped[:, ::-1] - clean().filter(TEST).probs).mean() < 0.04


def test_absorbing_periodic_and_unreachable_classes_are_respected():
    def filtered(transition):
        return clean().with_options(chain=jh.MarkovChain(transition, [1, 0])).filter(TEST).probs

    assert_allclose(filtered([[1, 0], [0.5, 0.5]])[:, 0], 1)
    assert_allclose(filtered([[0, 1], [1, 0]])[:, 1], np.arange(len(TEST)) % 2)
    absorbed = filtered([[1, 1e-30], [0, 1]])
    assert absorbed[39, 0] > 0.99 and absorbed[-1, 1] > 0.99


def test_probabilities_are_calibrated_on_the_models_own_rows():
    model = clean().with_options(chain=jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5]))
    draws = [model.sample(jax.random.key(seed), len(TEST)) for seed in range(5)]
    probs = np.concatenate([model.filter(np.asarray(y)).probs[:, 1] for _, y in draws])
    happened = np.concatenate([regimes for regimes, _ in draws])
    for low in (0.0, 0.25, 0.5, 0.75):
        among = (probs >= low) & (probs <= low + 0.25)
        assert abs(probs[among].mean() - happened[among].mean()) < 0.08
