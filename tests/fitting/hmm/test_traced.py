"""A fit under `jit` or `vmap` is the plain call's, or says that it has not converged."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.fitting.hmm import outliers, repeats
from jaxhmm.fitting.rows import FitRows
from jaxhmm.inputs import series

ROWS = 600


def drawn(kind, seed):
    """Rows, and the regimes that made them."""
    rng = np.random.default_rng(seed)
    z, noise = np.cumsum(rng.random(ROWS) > 0.96) % 2, rng.normal(size=ROWS)
    levels, at = 3 * z + noise, np.arange(ROWS)
    kinds = {
        "rounded": np.round(noise * (0.35 + 2 * z)),
        "rounded to cents": 50 + 0.01 * np.round(noise * (0.3 + 3 * z)),
        "rounded levels": np.round(4 * z + noise * (0.3 + z)),
        "off or on": z * (100 + 5 * noise),
        "one outlier": np.where(at == 100 + seed, 1e4, levels),
        "missing codes": np.where(at % 60 == seed, -9999, levels),
        "three outliers": np.where(at % 200 == seed, 1e3 * (3 + noise / 9), levels),
        "short episode": np.where(abs(at - 300) < 2, 9 + noise / 5, noise),
        "stale zeros": noise * (1 + 3 * z) * (rng.random(ROWS) > 0.3),
        "ceiling": np.minimum(2 * z + noise, 2),
        "two values": 1.0 * (rng.random(ROWS) < 0.1 + 0.8 * z),
    }
    return kinds[kind], z


@functools.cache
def traced():
    return jax.jit(lambda y: jh.fit_hmm(y, 2))


SAME_TYPE = ["rounded", "rounded to cents", "rounded levels", "off or on", "one outlier"]
SAME_TYPE += ["three outliers", "short episode"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SAME_TYPE)
def test_it_is_the_plain_fit(kind):
    for seed in range(4):
        y, z = drawn(kind, seed)
        found, plain = traced()(y), jh.fit_hmm(y, 2)
        assert found.converged and plain.converged
        assert (found.n_rows, found.n_params) == (plain.n_rows, plain.n_params)
        assert_allclose(found.log_likelihood, plain.log_likelihood, rtol=5e-3)
        scale = np.asarray(plain.model.emission.sd)
        assert_allclose(found.model.emission.sd, scale, rtol=0.01)
        assert_allclose(
            (found.model.emission.mean - plain.model.emission.mean) / scale, 0, atol=0.01
        )
        if kind != "short episode":
            kept = np.where(abs(y) > 900, np.nan, y)
            assert np.mean(found.model.smooth(kept).regimes == z) > 0.9


@pytest.mark.parametrize("kind", ["stale zeros", "missing codes", "ceiling", "two values"])
def test_it_has_not_converged_where_the_plain_fit_changes_the_models_type(kind):
    for seed in range(3):
        y, _ = drawn(kind, seed)
        assert type(jh.fit_hmm(y, 2).model.emission) is not jh.Gaussian
        assert not traced()(y).converged


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_it_has_not_converged_on_rows_that_a_plain_call_refuses(value):
    y = drawn("one outlier", 0)[0]
    y[100 if np.isinf(value) else slice(2, None)] = value
    with pytest.raises(ValueError, match=r"infinite|too few"):
        jh.fit_hmm(y, 2)
    assert not traced()(y).converged


@pytest.mark.parametrize("pool", [True, False])
def test_a_trace_may_close_over_concrete_rows(pool):
    batch = jax.numpy.asarray(np.stack([drawn("rounded", seed)[0] for seed in (0, 1)])[..., None])
    start = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 0], [1, 2]))
    shape = jax.eval_shape(lambda: jh.fit_hmm(batch, start=start, pool=pool).log_likelihood).shape
    assert shape == (() if pool else (2,))


@pytest.mark.slow
def test_a_template_with_the_atom_makes_the_traced_fit_the_plain_one():
    y, z = drawn("stale zeros", 0)
    family = jh.ZeroInflated(jh.Gaussian([0, 0], [1, 1]), zero=[0.5, 0.5])
    found = jax.jit(lambda y: jh.fit_hmm(y, family=family))(y)
    assert found.converged
    assert_allclose(found.log_likelihood, jh.fit_hmm(y).log_likelihood, atol=0.01)
    assert np.mean(found.model.smooth(y).regimes == z) > 0.9


@pytest.mark.slow
def test_a_weak_prior_holds_a_rate_that_runs_off_in_just_the_series_that_need_it():
    rng, z = np.random.default_rng(0), np.repeat([0, 1, 0, 1], 50)
    batch = np.stack([rng.poisson(np.where(z, 9, low)) for low in (0, 2, 0)])[..., None] * 1.0
    found = jax.jit(jax.vmap(lambda y: jh.fit_hmm(y, 2, family="poisson")))(batch)
    plain = jh.fit_hmm(batch, 2, family="poisson", pool=False)
    assert [notice.kind for notice in plain.notices] == ["weak_prior"]
    assert found.converged.all() and (found.model.emission.rate > 1e-4).all()
    assert_allclose(found.model.emission.rate, plain.model.emission.rate, rtol=0.02)
    assert ["Prior" in fit.summary() for fit in (found[0], found[1])] == [True, False]


@pytest.mark.slow
def test_a_sweep_of_rounded_series_gives_the_plain_calls_answers():
    def experiment(key):
        flips, noise = jax.random.split(key)
        z = jax.numpy.cumsum(jax.random.uniform(flips, (ROWS,)) > 0.96) % 2
        y = jax.numpy.round(jax.random.normal(noise, (ROWS,)) * (0.35 + 2 * z))
        fit = jh.fit_hmm(y, 2, family="gaussian")
        return {"y": y, "converged": fit.converged, "value": fit.log_likelihood}

    found = jh.sweep(experiment, repeats=40)
    plain = jh.fit_hmm(np.asarray(found["y"])[..., None], 2, family="gaussian", pool=False)
    assert np.all(found["converged"])
    assert_allclose(found["value"], plain.log_likelihood, atol=0.01)


@pytest.mark.slow
def test_the_survey_finds_the_same_with_numpy_and_jax_and_what_was_put_in():
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=ROWS)
    stale = np.where(np.arange(ROWS) % 5 == 0, 0, np.where(np.arange(ROWS) % 20 == 1, 7, smooth))
    wild = np.where(np.arange(ROWS) == 9, 1e3, np.where(np.arange(ROWS) % 7 == 0, np.nan, smooth))
    filled = smooth[np.arange(ROWS) // 10 * 10 + np.minimum(np.arange(ROWS) % 10, 5)]
    y = np.stack([smooth, np.round(4 * smooth) / 4, stale, smooth > 0, wild, filled])[..., None]

    def surveyed(y):
        rows = FitRows.of(series.read(y), pooled=False)
        return repeats.survey(rows, np.ones(1, bool), 2, True), outliers.find(rows, 0, True)

    for found, (flags,) in (surveyed(y), jax.jit(surveyed)(y)):
        assert_allclose(found.resolution[:, 0], [0, 0.25, 0, 0, 0, 0])
        assert_array_equal(found.levels[:, 0], [False, False, False, True, False, False])
        assert_allclose(found.atoms[2, 0], [0, 7, 0, 0])
        shares = np.zeros((6, 4))
        shares[2, :2], shares[5, repeats.LAST_VALUE] = (0.2, 0.05), 0.4
        assert_allclose(found.shares[:, 0], shares, rtol=1e-6)
        assert np.argwhere(flags).tolist() == [[4, 9, 0]]
