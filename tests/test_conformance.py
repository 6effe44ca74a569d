"""What must hold for every model of every engine."""

import importlib
import logging
from functools import cache
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.core import compiled, validity

EXAMPLES = [
    example
    for path in sorted((Path(__file__).parent / "support").glob("models_*.py"))
    for example in importlib.import_module(f"support.{path.stem}").EXAMPLES
]
pytestmark = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.__name__)


@cache
def filtered(example):
    model, y = example()
    return model, y, model.filter(y)


def assert_same_answer(example, probs, expected):
    """Equal to rounding or, where other random numbers were drawn, within Monte Carlo error."""
    if getattr(example, "monte_carlo", False):
        assert np.abs(np.asarray(probs) - np.asarray(expected)).mean() < 0.05
    else:
        assert_allclose(probs, expected, atol=1e-4)


def test_probabilities_sum_to_one_and_terms_to_the_likelihood(example):
    model, y, result = filtered(example)
    for probs in (result.probs, model.smooth(y).probs):
        chex.assert_shape(probs, (len(y), model.n_regimes))
        assert_allclose(probs.sum(-1), 1, atol=1e-5)
    assert_allclose(result.log_predictive.sum(), result.log_likelihood, rtol=1e-5)
    assert_allclose(model.log_likelihood(y), result.log_likelihood, rtol=1e-5)
    assert result.status == jh.Status.OK


def test_stepping_equals_filtering(example):
    model, y, result = filtered(example)
    state, stepped = model.init(), []
    for row in y:
        state, probs = model.step(state, row)
        stepped.append(probs)
    assert_allclose(np.array(stepped), result.probs, atol=1e-4)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, result.state, model.init())


def test_scan_takes_step_as_it_is(example):
    model, y, result = filtered(example)
    _, probs = jax.lax.scan(model.step, model.init(), y)
    assert_allclose(probs, result.probs, atol=1e-4)


def test_resuming_from_saved_files_equals_one_pass(example, tmp_path):
    model, y, result = filtered(example)
    first = model.filter(y[:17])
    jh.save(tmp_path / "model", model)
    jh.save(tmp_path / "state", first.state)
    loaded = jh.load(tmp_path / "model"), jh.load(tmp_path / "state")
    jax.tree.map(assert_array_equal, loaded, (model, first.state))
    second = loaded[0].filter(y[17:], state=loaded[1])
    assert_allclose(np.concatenate([first.probs, second.probs]), result.probs, atol=1e-4)
    assert_allclose(first.log_likelihood + second.log_likelihood, result.log_likelihood, rtol=1e-5)


def test_later_rows_change_no_earlier_filtered_row(example):
    model, y, result = filtered(example)
    changed = model.filter(np.concatenate([y[:25], y[25:][::-1] * 3]))
    assert_array_equal(changed.probs[:25], result.probs[:25])
    assert not np.array_equal(changed.probs[25:], result.probs[25:])


def test_a_row_changes_no_one_step_forecast_up_to_its_own(example):
    model, y, _ = filtered(example)
    changed = np.concatenate([y[:25], y[25:][::-1] * 3])
    before, after = model.one_step(y), model.one_step(changed)
    chex.assert_shape(before.probs, (len(y), model.n_regimes))
    assert_array_equal(after.probs[:26], before.probs[:26])
    assert not np.array_equal(after.probs[26:], before.probs[26:])
    if before.mean is not None:
        assert_array_equal(after.mean[:26], before.mean[:26])


def test_jit_takes_filter_as_it_is(example):
    model, y, result = filtered(example)
    assert_allclose(jax.jit(model.filter)(y).probs, result.probs, atol=1e-4)


@pytest.mark.slow
def test_vmap_and_list_agree_with_a_loop_and_one_bad_series_spoils_no_other(example):
    model, y, result = filtered(example)
    bad = y.copy()
    bad[5] = np.inf
    mapped = jax.vmap(model.filter)(np.stack([y, bad]))
    assert_same_answer(example, mapped.probs[0], result.probs)
    assert_array_equal(mapped.status, [jh.Status.OK, jh.Status.INFINITE])
    assert_array_equal(mapped.regimes[1], -1)
    short, whole = model.filter([y[:30], y])
    assert_same_answer(example, short.probs, result.probs[:30])
    assert_same_answer(example, whole.probs, result.probs)


@pytest.mark.slow
def test_gradient_is_finite_and_not_zero(example):
    model, y, _ = filtered(example)
    leaves = jax.tree.leaves(jax.jit(jax.grad(lambda model: model.log_likelihood(y)))(model))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    assert any(np.any(leaf) for leaf in leaves)


def test_a_second_call_compiles_nothing(example, caplog):
    model, y, _ = filtered(example)
    other = jax.tree.map(lambda leaf: jnp.array(leaf), model)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        other.filter(y[::-1]).regimes  # noqa: B018
        other.filter(y[:-3]).regimes  # noqa: B018
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0.0)
        assert caplog.records, "compilations are no longer logged, so this test sees nothing"


@pytest.mark.slow
def test_a_program_from_disk_gives_the_same_answer(example, cache_folder, monkeypatch):
    model, y, result = filtered(example)
    if not all(type(part).__module__.startswith("jaxhmm.") for part in validity.blocks(model)):
        pytest.skip("a user's own class is never kept")
    for _ in range(2):  # each time as in a new process
        monkeypatch.setattr(compiled.run, "_by_call", {})
        monkeypatch.setattr(compiled.run, "_by_name", {})
        chex.assert_trees_all_equal(model.filter(y), result)
        assert any(cache_folder.iterdir())
        monkeypatch.setattr(compiled.run, "_lowered", None)  # so it cannot be traced again


def test_float32_agrees_with_float64(example):
    model, y, single = filtered(example)
    with jax.enable_x64(True):
        double = model.filter(y)
    assert (single.probs.dtype, double.probs.dtype) == (np.float32, np.float64)
    assert_same_answer(example, single.probs, double.probs)


def test_filter_recovers_from_a_huge_outlier(example):
    model, y, _ = filtered(example)
    y = y.copy()
    y[3] = 1e6
    result = model.filter(y)
    assert np.isfinite(result.probs).all()
    assert np.isfinite(result.log_likelihood)
    assert result.log_predictive[-10:].min() > -1e3
