"""Saved models and states: whole, safe to load, and readable by every later release."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import EMISSIONS, PAIRS, make

import jaxhmm as jh
from jaxhmm import storage

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    jh.save(tmp_path / "model", make("markov", "full"))
    return tmp_path / "model"


@pytest.mark.parametrize(("chain", "emission"), PAIRS)
def test_every_model_round_trips_bit_for_bit_and_opens_in_the_other_precision(
    chain, emission, tmp_path
):
    with jax.enable_x64(True):
        model = make(chain, emission).replace(regime_names=("=1+1", 'a"b'))
        jh.save(tmp_path / "model", model)
        jax.tree.map(assert_array_equal, jh.load(tmp_path / "model", like=model), model)
    single = jh.load(tmp_path / "model", like=EMISSIONS[emission]())
    assert {leaf.dtype for leaf in jax.tree.leaves(single)} == {np.dtype(np.float32)}
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-7), single, model)


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(SAVED.glob("*.model")), ids=lambda file: file.stem)
def test_files_of_released_versions_give_the_answers_saved_with_them(file):
    model, kept = storage.load_with_metadata(file)
    inputs = {role: np.array(values) for role, values in kept["inputs"].items()}
    result = model.filter(**inputs, state=jh.load(file.with_suffix(".state")))
    assert np.abs(result.probs - np.array(kept["probs"])).mean() < kept["tolerance"]


def test_a_stream_resumes_in_the_other_precision_after_an_outlier(path, tmp_path):
    y = np.random.default_rng(0).normal(size=(40, 2))
    y[19] = 1e6
    with jax.enable_x64(True):
        model = jh.load(path)
        jh.save(tmp_path / "state", model.filter(y[:20]).state)
        expected = np.asarray(model.filter(y).probs)[20:]
    resumed = jh.load(path).filter(y[20:], state=jh.load(tmp_path / "state"))
    assert_allclose(resumed.probs, expected, atol=1e-5)


def test_a_batch_opens_even_if_one_of_its_fits_failed(tmp_path):
    batch = jax.tree.map(lambda leaf: np.stack([leaf * np.nan, leaf]), make("markov", "full"))
    jh.save(tmp_path / "batch", batch)
    jax.tree.map(assert_array_equal, jh.load(tmp_path / "batch"), batch)


def test_a_users_emission_needs_like(tmp_path):
    jh.save(tmp_path / "model", make("markov", "own"))
    with pytest.raises(ValueError, match="your own Laplace; pass a model that has one as `like=`"):
        jh.load(tmp_path / "model")


def test_one_model_of_a_users_opens_a_batch_but_no_other_shapes(tmp_path):
    one = make("markov", "own")
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 3), one)
    jh.save(tmp_path / "batch", batch)
    jax.tree.map(assert_array_equal, jh.load(tmp_path / "batch", like=one), batch)
    jh.save(tmp_path / "wider", one.replace(emission=batch.emission))
    with pytest.raises(ValueError, match="other shapes than the one in `like`"):
        jh.load(tmp_path / "wider", like=one)


def rewrite(path, change=lambda contents: contents, **header):
    """Change a file as someone who knows the format could, with a right checksum."""
    with safetensors.safe_open(path, "numpy") as file:
        old, arrays = file.metadata(), safetensors.numpy.load_file(path)
    contents = change(old["contents"])
    new = {"contents": contents, "sha256": storage._digest(contents, arrays)}
    safetensors.numpy.save_file(arrays, path, old | new | header)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_text("date,growth\n"), "not a jaxhmm file"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "did not write it"),
        (lambda path: rewrite(path, version="2"), "format version 2, newer"),
        (lambda path: rewrite(path, sha256="0"), "damaged"),
        (lambda path: rewrite(path, lambda c: c.replace('"HMM"', '"antigravity.x"')), "not know"),
        (
            lambda path: rewrite(
                path,
                lambda c: c.replace('"emission.mean"', '"chain.transition"').replace(
                    '"emission.cov"', '"chain.transition"'
                ),
            ),
            "Cannot load",
        ),
    ],
)
def test_a_file_that_is_not_a_model_is_refused_with_its_cause(spoil, message, path):
    spoil(path)
    with pytest.raises(ValueError, match=message):
        jh.load(path)
    assert "antigravity" not in sys.modules


def test_a_changed_byte_is_refused_or_changes_nothing(path):
    whole, model, rng = path.read_bytes(), jh.load(path), np.random.default_rng(0)
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            loaded = jh.load(path)
        except ValueError:
            continue
        jax.tree.map(assert_array_equal, loaded, model)


def test_a_forged_tree_is_refused_or_is_a_whole_model(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    strangers = [None, -1, "x", [], {}, [[1.5]], {"array": "emission.mean"}, {"block": "State"}]

    def forge(contents):
        tree = node = json.loads(contents)
        key = "item"
        while isinstance(node[key], dict) and rng.random() < 0.85:
            node, key = node[key], str(rng.choice(list(node[key])))
        node[key] = strangers[rng.integers(len(strangers))]
        return json.dumps(tree)

    for _ in range(400):
        path.write_bytes(whole)
        rewrite(path, forge)
        try:
            model = jh.load(path)
        except ValueError:
            continue
        assert model.sizes()[:2] == (2, 2)
        assert all(not names or len(names) == 2 for names in model.names), model


def test_a_missing_file_or_folder_and_a_fit_are_named(tmp_path):
    model = make("markov", "full")
    with pytest.raises(FileNotFoundError, match="There is no file"):
        jh.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        jh.save(tmp_path / "absent" / "model", model)
    with pytest.raises(ValueError, match=r"pass its `\.model`"):
        jh.save(tmp_path / "model", jh.Fit(model, 0.0, True))


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals and a limit on file sizes")
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))", 1),
        ("os.fsync = lambda _: os.kill(os.getpid(), 9)", -getattr(signal, "SIGKILL", 9)),
    ],
    ids=["full disk", "kill"],
)
def test_a_save_that_fails_leaves_the_old_file_whole(fault, status, path):
    before = path.read_bytes()
    script = f"""
import os, resource, sys, jaxhmm as jh
model, save = jh.HMM(jh.MarkovChain([[1]]), jh.Poisson([1])), jh.save
{fault}
save(sys.argv[1], model)
"""
    run = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True)
    assert run.returncode == status, run.stderr
    assert path.read_bytes() == before
    if status == 1:
        assert b"File too large" in run.stderr
        assert list(path.parent.iterdir()) == [path]
