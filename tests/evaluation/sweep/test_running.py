import io
import logging
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.backend import platform, progress
from jaxhmm.evaluation.sweep import batches

KEY = jax.random.key(3)


def noise(key, scale, size):
    return {"total": scale * jax.random.normal(key, (size,)).sum(), "size_seen": size}


def test_the_table_is_what_a_plain_loop_gives():
    table = jh.sweep(noise, {"scale": [0.1, 2], "size": [3, 5]}, repeats=3, key=KEY)
    runs = [(scale, size, repeat) for scale in (0.1, 2) for size in (3, 5) for repeat in range(3)]
    assert list(table) == ["scale", "size", "repeat", "total", "size_seen"]
    assert list(zip(table["scale"], table["size"], table["repeat"], strict=True)) == runs
    looped = [noise(jax.random.fold_in(KEY, r), scale, size)["total"] for scale, size, r in runs]
    assert_allclose(table["total"], looped, rtol=1e-5)
    assert_array_equal(table["size_seen"], table["size"])
    assert all(type(column) is np.ndarray for column in table.values())


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")])
def test_draws_depend_only_on_the_seed_and_the_repeat(key):
    def draw(key, unused):
        return jax.random.bits(key)

    whole = jh.sweep(draw, {"unused": [0.0, 1.0]}, 7, key)["value"].reshape(2, 7)
    assert len(set(whole[0])) == 7
    assert_array_equal(whole[0], whole[1])
    assert_array_equal(
        jh.sweep(draw, {"unused": [5.0]}, 5, key, batch_size=3)["value"], whole[0, :5]
    )


def test_floats_are_traced_and_each_static_choice_is_traced_once():
    seen = []

    def experiment(key, rate, pair, method, limit):
        seen.append((method, limit))
        assert isinstance(rate, jax.core.Tracer) and isinstance(pair, jax.core.Tracer)
        return {"x": rate * pair[1]}

    grid = {"rate": np.linspace(0, 1, 9), "pair": [(1.0, 2.0), (3.0, 4.0)]}
    table = jh.sweep(experiment, grid | {"method": ["a", "b"], "limit": [None, 0.5]}, 10)
    assert seen == [("a", None), ("a", 0.5), ("b", None), ("b", 0.5)]
    assert_allclose(table["x"], table["rate"] * table["pair"][:, 1])
    assert list(table["limit"][::10][:2]) == [None, 0.5]


def test_results_may_be_nested_or_change_shape_with_the_grid():
    table = jh.sweep(lambda key, k: {"a": {"eye": jnp.eye(k), "pair": (k, 0.5)}}, {"k": [1, 2]}, 2)
    assert list(table) == ["k", "repeat", "a.eye", "a.pair.0", "a.pair.1"]
    assert [eye.shape for eye in table["a.eye"]] == [(1, 1), (1, 1), (2, 2), (2, 2)]
    assert_array_equal(table.summary()["a.eye"][1], np.eye(2))


def test_summary_gives_means_and_standard_errors():
    table = jh.sweep(noise, {"scale": [1.0, 3.0], "size": [3]}, 100)
    summary, totals = table.summary(), table["total"].reshape(2, 100)
    assert_array_equal(summary["scale"], [1, 3])
    assert_allclose(summary["total"], totals.mean(1), rtol=1e-5)
    assert_allclose(summary["total_se"], totals.std(1, ddof=1) / 10, rtol=1e-5)
    assert str(summary).split()[:4] == ["scale", "size", "total", "total_se"]
    assert str(table).endswith("200 rows in all")


def test_a_second_call_compiles_nothing_unless_the_data_it_sees_has_changed(caplog):
    data = {"weights": np.arange(3.0)}

    def experiment(key):
        return jnp.sum(data["weights"])

    jh.sweep(experiment)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert jh.sweep(experiment)["value"] == 3
    assert not any("Compiling" in record.message for record in caplog.records)
    data["weights"] = np.arange(3.0) * 2
    assert jh.sweep(experiment)["value"] == 6


def test_choices_that_differ_only_in_a_callback_are_kept_apart():
    def experiment(key, name):
        shape = jax.ShapeDtypeStruct((), np.int32)
        return jax.pure_callback(lambda: np.int32(len(name)), shape, vmap_method="sequential")

    assert_array_equal(jh.sweep(experiment, {"name": ["a", "bcd"]})["value"], [1, 3])


def test_large_runs_go_in_batches_that_fit_in_memory(monkeypatch):
    needed, run = [], batches.CompiledExperiment.run

    def measured(graph, rows, width):
        compiled = graph.mapped.lower(graph.seed, *graph.grid.arguments(rows)).compile()
        needed.append(compiled.memory_analysis().temp_size_in_bytes)
        return run(graph, rows, width)

    monkeypatch.setattr(batches, "CPU_BYTES", 2**20)
    monkeypatch.setattr(batches.CompiledExperiment, "run", measured)
    jh.sweep(lambda key: jnp.sort(jax.random.uniform(key, (4096,)))[7], repeats=800)
    assert 2**17 < max(needed) <= 2**20


def test_an_accelerator_takes_as_many_runs_at_once_as_its_memory_holds(monkeypatch):
    needed, run = [], batches.CompiledExperiment.run

    def measured(program, rows, width):
        compiled = program.mapped.lower(program.seed, *program.grid.arguments(rows)).compile()
        needed.append(compiled.memory_analysis().temp_size_in_bytes)
        return run(program, rows, width)

    @chex.assert_max_traces(n=2)  # once for each sweep, however many batches it has
    def experiment(key):
        return jnp.sort(jax.random.uniform(key, (16,)))[7]

    monkeypatch.setattr(batches.CompiledExperiment, "run", measured)
    with platform.as_accelerator():
        whole = jh.sweep(experiment, repeats=70_000)
        assert len(needed) == 1
        monkeypatch.setattr(platform, "device_memory", lambda: 2**23)
        assert_array_equal(jh.sweep(experiment, repeats=70_000)["value"], whole["value"])
    assert 2**19 < max(needed[1:]) <= 2**22 < needed[0]


def test_a_terminal_gets_a_progress_bar_and_a_file_none(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    jh.sweep(lambda key: 1)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    jh.sweep(lambda key: jax.random.normal(key), repeats=20)
    assert "Sweeping" in terminal.getvalue()


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        (noise, {"grid": [1, 2]}, "must map names"),
        (noise, {"grid": {"scale": 1.0}}, "list of values"),
        (noise, {"grid": {"scale": "abc"}}, "list of values"),
        (noise, {"grid": {"scale": []}}, "is empty"),
        (noise, {"grid": {"repeat": [1]}}, "own column"),
        (noise, {"repeats": 0}, "`repeats`"),
        (noise, {"batch_size": 0}, "`batch_size`"),
        (noise, {"key": 3}, "random key"),
        (noise, {"key": jax.random.split(KEY)}, "one JAX random key"),
        (lambda key: None, {}, "must return"),
        (lambda key: {"name": "a"}, {}, "must be numbers"),
        (lambda key, k: {"k": k}, {"grid": {"k": [1]}}, "already has a column 'k'"),
        (lambda key, k: {k: 1}, {"grid": {"k": ["a", "b"]}}, "some grid points only"),
    ],
)
def test_bad_input_is_refused_with_its_cause(experiment, options, message):
    with pytest.raises(ValueError, match=message):
        jh.sweep(experiment, **options)
