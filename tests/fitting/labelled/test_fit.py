"""`fit_labelled` from end to end. Each new shape compiles for seconds, so the tests share few."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.datasets import ajirak

WORDS = np.array(["calm", "swing", "trend"])
MEAN, AR = np.array([0.0, 0.0, 1.0]), np.array([0.0, -0.6, 0.7])


def simulated(seed, rows=500):
    """Three classes in a cycle, told apart mostly by their dynamics. One channel is dead."""
    rng = np.random.default_rng(seed)
    labels = (seed + np.cumsum(rng.random(rows) < 0.03)) % 3
    y = rng.normal(size=(rows, 3))
    for t in range(1, rows):
        y[t] += MEAN[labels[t]] + AR[labels[t]] * (y[t - 1] - MEAN[labels[t]])
    y[:, 2] = 4.0
    return pd.DataFrame(y + 100, columns=["a", "b", "dead"]), labels


def oracle(y):
    """The filter that knows the true model."""
    y, transition = y.to_numpy()[:, :2] - 100, 0.97 * np.eye(3) + 0.03 * np.roll(np.eye(3), 1, 1)
    belief, regimes = np.ones(3), [0]
    for before, row in itertools.pairwise(y):
        errors = row[:, None] - MEAN - AR * (before[:, None] - MEAN)
        belief = belief @ transition * np.exp(-np.sum(errors**2, 0) / 2)
        belief /= belief.sum()
        regimes.append(belief.argmax())
    return np.array(regimes)


def messy_training():
    """Words for labels, a fifth of them blank; missing rows and values; and a huge outlier."""
    rng, tables, labels = np.random.default_rng(9), [], []
    for seed in range(4):
        table, known = simulated(seed)
        table.iloc[50:60], table.iloc[100::40, 1], table.iloc[200, 0] = np.nan, np.nan, 1e7
        tables.append(table)
        labels.append(np.where(rng.random(len(known)) < 0.2, "", WORDS[known]))
    return tables, labels


@pytest.fixture(scope="module")
def fit():
    return jh.fit_labelled(*messy_training(), gp=False)


def test_messy_training_data_gives_nearly_the_oracles_accuracy(fit):
    tests = [simulated(seed) for seed in range(10, 16)]
    ours = [fit.model.filter(y[["dead", "b", "a"]]).regimes == labels for y, labels in tests]
    best = [oracle(y) == labels for y, labels in tests]
    assert np.mean(ours) > np.mean(best) - 0.02 > 0.8
    assert fit.model.regime_names == tuple(WORDS)


def test_the_summary_scores_every_candidate_and_names_what_was_ignored(fit):
    lines = fit.summary().splitlines()
    assert len(fit.candidates) > 15
    for entry in fit.candidates:
        assert any(line.startswith(entry.name) and f"{entry.brier:.4f}" in line for line in lines)
    assert " AR(" in fit.candidates[1].name
    assert fit.held_out == "4 folds of whole series"
    assert "'dead'" in fit.notices[0]
    assert fit.notices[1].startswith("4 value(s) far outside")


def test_the_log_likelihood_is_the_models(fit):
    each = [fit.model.filter(table).log_likelihood for table in messy_training()[0]]
    assert_allclose(fit.log_likelihood, np.sum(each), rtol=1e-5)


def test_a_change_of_units_changes_no_probability(fit):
    tables, labels = messy_training()

    def converted(table):
        return (table - 100) * [1e-8, -1e8, 3]

    other, y = jh.fit_labelled(list(map(converted, tables)), labels, gp=False), simulated(10)[0]
    assert_allclose(other.model.filter(converted(y)).probs, fit.model.filter(y).probs, atol=2e-3)


def test_unrelated_labels_score_no_better_than_guessing_on_held_out_rows(monkeypatch):
    monkeypatch.setattr(
        "jaxhmm.fitting.labelled.fit.total_log_likelihood", lambda *_: 0.0
    )  # seconds to compile
    tables, _ = messy_training()
    labels = [simulated(20 + seed)[1] for seed in range(4)]
    assert max(e.accuracy for e in jh.fit_labelled(tables, labels, gp=False).candidates) < 0.48


def test_a_saved_model_filters_as_before(fit, tmp_path):
    jh.save(tmp_path / "model", fit.model)
    y = simulated(10)[0]
    assert_array_equal(jh.load(tmp_path / "model").filter(y).probs, fit.model.filter(y).probs)


def test_without_lags_rows_still_name_the_class(fit):
    y, labels = simulated(11)
    y.iloc[::2] = np.nan
    assert np.mean((fit.model.filter(y).regimes == 2) == (labels == 2)) > 0.75


def test_samples_have_each_classs_level_dynamics_and_run_length(fit):
    regimes, y = map(np.asarray, fit.model.sample(jax.random.key(0), 6000))
    assert_array_equal(y[:, 2], 104)
    assert np.abs(y[:, :2] - 100).max() < 25
    assert 0.02 < np.mean(np.diff(regimes) != 0) < 0.045
    for k in range(3):
        rows = 1 + np.flatnonzero(regimes[1:] == k)
        assert abs(y[rows, 0].mean() - 100 - MEAN[k]) < 0.35
        assert abs(np.corrcoef(y[rows, 0], y[rows - 1, 0])[0, 1] - AR[k]) < 0.15


def test_a_forecast_follows_the_last_rows_even_if_the_very_last_is_missing(fit):
    y, labels = simulated(10)
    y = y[: np.flatnonzero(np.convolve(labels == 2, np.ones(20)) == 20)[0]].copy()
    y.iloc[-1] = np.nan
    forecast = fit.model.forecast(y, 2)
    assert forecast.probs[0, 2] > 0.6
    expected = 101 + AR[2] ** 2 * (y.iloc[-2, :2] - 101)
    assert_allclose(forecast.mean[0], [*expected, 104], atol=0.4)
    assert_allclose(forecast.variance[0, :2], 1 + AR[2] ** 2, atol=0.5)


def test_ordinal_classes_switch_between_neighbours_only(monkeypatch):
    monkeypatch.setattr("jaxhmm.fitting.labelled.fit.total_log_likelihood", lambda *_: 0.0)
    fit = jh.fit_labelled(*messy_training(), ordinal=True, gp=False)
    transition = fit.model.forgetful_chain().transition
    assert transition[0, 2] == transition[2, 0] == 0
    assert any("skip a class" in notice for notice in fit.notices)
    assert fit.candidates[0].accuracy > 0.75


@pytest.mark.slow
def test_the_gp_is_chosen_where_the_dynamics_are_not_linear():
    keys = jax.random.split(jax.random.key(0), 4)
    world = ajirak.World.draw(keys[0], 6)
    fit = jh.fit_labelled(*world.training(keys[1], series=20, rows=128))
    assert isinstance(fit.model, jh.SwitchingGP)
    assert fit.chosen.startswith("GP")
    assert fit.chosen in fit.summary().splitlines()[-1]
    assert not fit.notices, "the GP assumes no length of the runs"
    truth = ajirak.short_test(keys[2], 1000)
    assert np.mean(fit.model.filter(world.signals(keys[3], truth)).regimes == truth) > 0.94


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "needs `labels`"),
        (np.zeros(40), "at least two classes"),
        (np.full(40, -1), "at least two classes"),
        (np.arange(39) % 2, "one row of `labels` for each row"),
        (np.arange(40) % 2 + 1, "Class 0 has 0 labelled row.*number the rest from 0"),
        (np.where(np.arange(40) < 3, "rare", "usual"), "Class 'rare' has 3 labelled row"),
    ],
)
def test_labels_that_cannot_be_learned_from_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_labelled(np.arange(40.0), labels)


def test_a_key_that_nothing_would_use_is_refused():
    with pytest.raises(ValueError, match="`key` has no effect"):
        jh.fit_labelled(np.arange(40.0), np.arange(40) % 2, gp=False, key=jax.random.key(1))


def test_rows_that_cannot_be_learned_from_are_refused():
    labels = np.arange(40) % 2
    with pytest.raises(ValueError, match="Row 3 of `y` is infinite"):
        jh.fit_labelled(np.where(np.arange(40) == 3, np.inf, labels), labels)
    with pytest.raises(ValueError, match="No channel of `y` varies"):
        jh.fit_labelled(np.ones(40), labels)
    with pytest.raises(ValueError, match="float64"):
        jh.fit_labelled(1e9 + labels, labels)
    with pytest.raises(ValueError, match="5,000 channels, above the limit"):
        jh.fit_labelled(np.zeros((40, 5000)), labels)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda y: jh.fit_labelled(y, labels))(np.arange(40.0))
