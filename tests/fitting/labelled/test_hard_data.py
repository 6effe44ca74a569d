from functools import cache

import numpy as np
import pytest
from support.hard_labelled import CHANGES, FAULTS, LABELS, TEST, TRAINING, assert_mostly_right

import jaxhmm as jh


@cache
def clean():
    return jh.fit_labelled(TRAINING, LABELS, gp=False).model


@pytest.mark.slow
@pytest.mark.parametrize("case", CHANGES)
def test_hard_rows_are_learned_from(case, monkeypatch):
    # Each new blend would compile for seconds, so these are judged on their held-out rows.
    monkeypatch.setattr("jaxhmm.fitting.labelled.fit.total_log_likelihood", lambda *_: 0.0)
    candidates = jh.fit_labelled(CHANGES[case](TRAINING), LABELS, gp=False).candidates
    assert candidates[0].accuracy > 0.84
    assert max(entry.brier for entry in candidates) < 0.6


@pytest.mark.slow
def test_float64_resolves_a_level_of_1e9(float64):
    model = jh.fit_labelled(TRAINING + 1e9, LABELS, gp=False).model
    assert_mostly_right(model.filter(TEST + 1e9))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_sensor_that_fails_after_training_is_left_out(fault):
    assert_mostly_right(clean().filter(FAULTS[fault](TEST)))


@pytest.mark.parametrize("shift", [20, 1e4])
def test_a_series_outside_the_training_range_is_novel(shift):
    assert clean().filter(TEST + shift).novelty.min() > 0.9
    assert np.mean(clean().filter(TEST).novelty > 0.5) < 0.02


def test_a_blank_series_gets_no_confident_class():
    assert clean().filter(TEST + np.nan).probs.max() < 0.6
