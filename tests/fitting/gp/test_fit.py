import jax
import numpy as np
import pytest
from support.particle import experiment

import jaxhmm as jh
from jaxhmm.fitting.gp import clustering, rows, search
from jaxhmm.inputs import series

Y, _, TEST, TRUTH = experiment()


@pytest.mark.slow
def test_three_classes_are_found_without_labels_and_ordinal_ones_come_in_order():
    fit = jh.fit_gp(Y, np.full(len(Y), -1), ordinal=True)
    found = np.asarray(fit.model.filter(TEST).regimes)
    assert fit.model.n_regimes == 3 and dict(fit.class_counts)[3] == 0
    assert max(np.mean(found == TRUTH), np.mean(2 - found == TRUTH)) > 0.93
    assert fit.converged and not fit.notices


def clustered(y, classes=None):
    table = rows.prepare(series.read(y), 1).table
    form = search.form_without_labels(table, None, None)
    return clustering.cluster(table, form, classes, jax.random.key(0))[0][: len(y)]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 6])
def test_classes_that_differ_in_level_are_counted_whatever_the_units(count):
    rng = np.random.default_rng(count)
    truth = np.repeat(np.concatenate([rng.permutation(count) for _ in range(40)]), 50)[:2000]
    found = clustered(1e-6 * (4 * truth + rng.normal(size=2000)))
    assert len(set(found)) == count
    assert jh.metrics.error_rate(truth, found, relabel=True) < 0.04


@pytest.mark.slow
def test_a_rare_episode_in_a_long_series_gets_its_class():
    truth = np.arange(40_000) // 100 % 2
    truth[20_200:20_450] = 2
    y = np.array([0, 4, 10])[truth] + np.random.default_rng(0).normal(size=len(truth))
    found = clustered(y, 3)
    assert jh.metrics.confusion_matrix(truth, found)[2].max() > 240
    assert jh.metrics.error_rate(truth, found, relabel=True) < 0.02


@pytest.mark.slow
def test_a_traced_fit_needs_the_number_of_classes():
    def fit(y, **options):
        return jh.fit_gp(y, latent_dim=2, n_features=0, **options).model.rotation

    assert jax.eval_shape(lambda y: fit(y, n_regimes=3, ordinal=True), Y).shape == (3, 2, 2)
    with pytest.raises(ValueError, match="give `n_regimes`"):
        jax.eval_shape(fit, Y)


def test_too_few_rows_for_the_classes_are_refused():
    with pytest.raises(ValueError, match="needs at least 18 rows"):
        jh.fit_gp(Y[:9], n_regimes=3, latent_dim=2)


def test_likelihoods_are_summed_with_little_padding_however_uneven_the_series(monkeypatch):
    model, seen = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian([0], 1)), []
    y = [np.ones(50)] * 70 + [np.ones(5000)]

    def log_likelihood(self, y, key):
        seen.append(np.size(y))
        return np.nansum(y)

    monkeypatch.setattr(jh.HMM, "log_likelihood", log_likelihood)
    assert rows.total_log_likelihood(model, series.read(y), None) == 8500
    assert sum(seen) < 3 * 8500
