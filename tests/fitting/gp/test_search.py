import numpy as np
import pytest
from support.particle import experiment

from jaxhmm.fitting.gp import search
from jaxhmm.fitting.gp.rows import prepare
from jaxhmm.inputs import series

CLASSES = np.arange(3000) // 150 % 2


def compared(y, labels, latent_dim=None):
    prepared = prepare(series.read(y, labels=labels), labels.max() + 1)
    return search.compare(prepared, False, latent_dim, None)


def chosen(y, labels, latent_dim=None):
    return search.choose(compared(y, labels, latent_dim))


def embedded(states):
    rng = np.random.default_rng(1)
    frame = np.linalg.qr(rng.normal(size=(20, states.shape[1])))[0]
    return states @ frame.T + 0.05 * rng.normal(size=(len(states), 20))


@pytest.mark.slow
def test_the_papers_experiment_gets_the_papers_form():
    # Runs of 20 to 80 rows suit neither class process, so either may be chosen.
    assert chosen(*experiment()[:2])._replace(counted=False) == search.Form(2, 50)


def test_the_latent_space_grows_to_hold_the_direction_in_which_the_classes_differ():
    states = np.random.default_rng(0).normal(size=(3000, 4)) * [4, 3, 2, 0.3]
    for row in range(1, 3000):
        states[row, 3] += (0.9 if CLASSES[row] else -0.9) * states[row - 1, 3]
    form = chosen(embedded(states), CLASSES)
    assert (form.latent_dim, form.memory) == (4, True)


def test_a_faint_difference_in_level_is_found_with_the_given_size():
    states = np.random.default_rng(0).normal(size=(3000, 6)) * [4, 4, 3, 3, 2, 0.2]
    states[:, 5] += CLASSES
    form = chosen(embedded(states), CLASSES, latent_dim=2)
    assert (form.latent_dim, form.discriminant) == (2, True)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_without_labels_the_latent_size_comes_from_the_spectrum(size):
    y = embedded(np.random.default_rng(0).normal(size=(500, size)))
    table = prepare(series.read(np.c_[y, y[:, 0]]), 2).table
    assert search.form_without_labels(table, None, None).latent_dim == size


@pytest.mark.parametrize("shape", [(12, 40), (400, 1), (400, 3)])
def test_scores_are_finite_with_few_rows_one_channel_or_whole_numbers(shape):
    rng, labels = np.random.default_rng(0), 2 * np.arange(shape[0]) // shape[0]
    y = rng.poisson(0.5 + labels[:, None], shape)
    assert all(score.mean < 1.5 for score in compared(y, labels).values())
