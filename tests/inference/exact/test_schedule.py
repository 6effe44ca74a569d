"""However a batch is cut into lanes, chunks and blocks, the answer is the sequential one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.blocks import make, side_inputs
from support.enumeration import sequential

import jaxhmm as jh
from jaxhmm.backend import threads
from jaxhmm.core import dispatch
from jaxhmm.inference.exact.forward_backward.tiling import Layout

STICKY = [[0.98, 0.015, 0.005], [0.01, 0.97, 0.02], [0.02, 0.01, 0.97]]
CHAINS = {
    "forgets quickly": (STICKY, 2.0),
    "forgets slowly": (np.eye(3) * 0.9997 + 1e-4, 0.03),
    "never forgets": ([[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]], 0.05),
    "periodic": ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], 0.02),
    "almost zeros": ([[1, 1e-30, 1e-30], [1e-30, 1, 1e-30], [1e-30, 1e-30, 1]], 1.0),
}
# With the chain traced, the schedule cannot tell beforehand whether it forgets.
SMOOTH_TRACED = jax.jit(lambda model, y: model.smooth(y))


def evidence(rng, shape, strength, regimes=3):
    truth = np.arange(shape[-1]) // 150 % regimes
    return strength * (rng.normal(size=(*shape, regimes)) + np.eye(regimes)[truth])


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_series_in_chunks_matches_the_textbook_recursion(name, float64):
    transition, strength = CHAINS[name]
    initial, table = [0.6, 0.4, 0], evidence(np.random.default_rng(0), (4100,), strength)
    table[1000:2100] = 0
    model = jh.HMM(jh.MarkovChain(transition, initial), jh.Precomputed(3))
    value, filtered, smoothed, path = sequential(np.array(transition, float), initial, table)
    result = SMOOTH_TRACED(model, table)
    assert_allclose(result.probs, smoothed, atol=1e-9)
    assert_allclose(result.log_likelihood, value, rtol=1e-10)
    assert_allclose(np.exp(result.state.belief.log_probs), filtered[-1], atol=1e-9)
    if name != "almost zeros":  # where every row of the gap is as good a place to move
        assert np.mean(model.viterbi(table) != path) < (0.3 if "forgets" in name else 1e-9)
        assert_allclose(
            score(model.viterbi(table), transition, table), score(path, transition, table)
        )


def score(path, transition, table):
    path = np.asarray(path)
    return (
        np.log(np.array(transition)[path[:-1], path[1:]]).sum()
        + table[np.arange(len(path)), path].sum()
    )


@pytest.mark.parametrize(("series", "rows", "regimes"), [(131, 307, 3), (3, 9001, 2), (70, 50, 9)])
def test_batches_of_awkward_sizes_match_the_textbook_recursion(series, rows, regimes):
    rng = np.random.default_rng(series)
    transition, initial = rng.dirichlet(np.ones(regimes), regimes), rng.dirichlet(np.ones(regimes))
    tables = evidence(rng, (series, rows), 1.0, regimes)
    model = jh.HMM(jh.MarkovChain(transition, initial), jh.Precomputed(regimes))
    probs, values = np.asarray(model.smooth(tables).probs), np.asarray(model.log_likelihood(tables))
    for number in (0, series // 2, series - 1):
        value, _, smoothed, _ = sequential(transition, initial, tables[number])
        assert_allclose(probs[number], smoothed, atol=2e-6)
        assert_allclose(values[number], value, rtol=2e-6, atol=1e-3)


def test_a_batch_on_several_cores_gives_what_one_core_does(monkeypatch, float64):
    model = jh.HMM(jh.MarkovChain(STICKY), jh.Precomputed(3))
    tables, key = evidence(np.random.default_rng(0), (200, 30), 1.0), jax.random.key(1)
    tables[199, 3] = np.inf
    monkeypatch.setattr(dispatch, "WORK_A_CORE", 1)
    found = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "CORES", count)
        found.append((model.smooth(tables), model.sample_paths(key, tables, 2)))
    jax.tree.map(lambda one, many: assert_allclose(many, one, atol=1e-12, strict=True), *found)


@pytest.mark.parametrize("regimes", [9, 20])
def test_many_regimes_have_the_textbook_path_and_gradient(regimes, float64):
    rng = np.random.default_rng(regimes)
    transition, initial = rng.dirichlet(np.ones(regimes), regimes), np.full(regimes, 1 / regimes)
    table, step = (
        evidence(rng, (150,), 1.0, regimes),
        rng.normal(size=transition.shape) * transition,
    )
    model = jh.HMM(jh.MarkovChain(transition, initial), jh.Precomputed(regimes))
    assert_array_equal(model.viterbi(table), sequential(transition, initial, table)[3])
    slope = jax.jit(jax.grad(lambda model: model.log_likelihood(table)))(model).chain.transition
    up, down = (sequential(transition + h * step, initial, table)[0] for h in (1e-5, -1e-5))
    assert_allclose(np.sum(slope * step), (up - down) / 2e-5, rtol=1e-6)


def test_a_batchs_gradient_is_the_sum_of_its_series_and_a_failed_one_can_be_left_out():
    model, y = make("markov", "diagonal"), np.random.default_rng(0).normal(size=(70, 40, 2))
    y[3, 5] = np.inf
    sound = np.arange(70) != 3
    whole = jax.jit(jax.grad(lambda model: model.log_likelihood(y)[sound].sum()))(model)
    one = jax.jit(jax.grad(lambda model, y: model.log_likelihood(y)))
    each = [jax.device_get(one(model, series)) for series in y[sound]]
    jax.tree.map(lambda a, *parts: assert_allclose(a, sum(parts), rtol=1e-4), whole, *each)


def test_lags_regressors_and_covariates_cross_the_edges_of_chunks(float64):
    model, rows = make("covariate", "regression"), 2500
    inputs = side_inputs(model, rows)
    y = np.array(model.sample(jax.random.key(0), rows, **inputs)[1])
    y[::97] = np.nan

    def step(state, row):
        return model.step(state, row[0], **row[1])

    _, stepped = jax.lax.scan(step, model.init(), (y, inputs))
    assert_allclose(model.filter(y, **inputs).probs, stepped, atol=1e-10)


def test_later_rows_change_no_bit_of_an_earlier_chunk():
    model = jh.HMM(jh.MarkovChain(STICKY), jh.Precomputed(3))
    table = evidence(np.random.default_rng(2), (8000,), 1.0)
    changed = np.vstack([table[:3000], 0.001 * table[3000:]])
    assert_array_equal(
        np.asarray(model.filter(table).probs)[:3000], np.asarray(model.filter(changed).probs)[:3000]
    )


def test_float32_keeps_its_precision_over_a_million_rows():
    y = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    # With two equal regimes the likelihood is a plain sum.
    model = jh.HMM(jh.MarkovChain([[0.75, 0.25], [0.125, 0.875]]), jh.Gaussian([0, 0], [1, 1]))
    result = model.smooth(y)
    assert_allclose(result.log_likelihood, stats.norm.logpdf(y.astype(float)).sum(), rtol=3e-7)
    assert_allclose(np.asarray(result.probs)[:, 0], 1 / 3, atol=5e-6)


def test_a_chain_that_never_forgets_keeps_float32s_precision_over_a_million_rows():
    y = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    # Regimes 0 and 1 are alike and never left, so their odds stay as they began.
    model = jh.HMM(jh.MarkovChain(np.eye(3), [0.2, 0.6, 0.2]), jh.Gaussian([0, 0, 1], 1))
    expected = stats.norm.logpdf(y.astype(float)).sum() + np.log(0.8)
    assert_allclose(model.log_likelihood(jax.device_put(y)), expected, rtol=1e-6)
    assert_allclose(np.asarray(model.filter(y).probs)[1000:, 0], 0.25, atol=1e-3)


def test_a_batch_of_models_pairs_with_a_batch_or_shares_one_series():
    models = [
        jh.HMM(jh.MarkovChain([[p, 1 - p], [0.2, 0.8]]), jh.Gaussian([0, p], [1, 2 * p]))
        for p in (0.3, 0.6, 0.9)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    y = np.random.default_rng(0).normal(size=(3, 60, 1))
    each = np.array([[model.log_likelihood(series) for series in y] for model in models])
    assert_allclose(stacked.log_likelihood(y), each.diagonal(), rtol=1e-5)
    assert_allclose(stacked.log_likelihood(list(y)), each.diagonal(), rtol=1e-5)
    assert_allclose(jax.vmap(lambda model: model.log_likelihood(y))(stacked), each, rtol=1e-5)


def test_every_layout_covers_its_series():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        series, length, order = (
            int(10 ** rng.uniform(0, 4)),
            int(10 ** rng.uniform(0, 7)),
            int(rng.integers(600)),
        )
        layout = Layout.tiled(series, length, int(2 ** rng.integers(9)), 2**14, order)
        assert length <= layout.chunks * layout.span < 1.3 * length + 64
        assert 1 <= layout.width <= layout.lanes
        assert layout.chunks == 1 or layout.span >= order
