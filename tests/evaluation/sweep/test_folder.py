import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jaxhmm as jh
from jaxhmm.evaluation.sweep.batches import CompiledExperiment


def shifted(shift, data=(1.0, 2.0), talks=False):
    def experiment(key, scale, size):
        draws = jax.random.normal(key, (size,))
        if talks:
            jax.debug.print("{}", draws)
        return {"x": scale * draws[0] + shift + np.array(data), "positive": draws[0] > 0}

    return experiment


USUAL = {"experiment": shifted(0.0), "grid": {"scale": [1.0, 2.0], "size": [1, 2]}, "repeats": 5}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def computed(monkeypatch):
    rows_run, run = [], CompiledExperiment.run
    monkeypatch.setattr(
        CompiledExperiment, "run", lambda g, rows, w: (rows_run.extend(rows), run(g, rows, w))[1]
    )
    return rows_run


def test_only_missing_runs_are_done_again_whatever_the_batch_size(tmp_path, computed):
    first = jh.sweep(**USUAL, out=tmp_path / "new" / "folder", batch_size=4)
    (tmp_path / "new" / "folder" / "runs-0000000004.safetensors").unlink()
    computed.clear()
    second = jh.sweep(**USUAL, out=tmp_path / "new" / "folder", batch_size=3)
    assert computed == [4, 10, 11, 12]
    assert list(first) == list(second)
    for name in first:
        assert_array_equal(first[name], second[name], strict=True)


def test_the_same_work_in_a_new_function_with_a_debugging_print_resumes(tmp_path, computed):
    jh.sweep(**USUAL, out=tmp_path)
    computed.clear()
    jh.sweep(**USUAL | {"experiment": shifted(0.0, talks=True)}, out=tmp_path)
    assert not computed


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"experiment": shifted(1e-3)}, "experiment"),
        ({"experiment": shifted(0.0, data=(1.0, 3.0))}, "experiment"),
        ({"grid": {"scale": [1.0, 3.0], "size": [1, 2]}}, "grid"),
        ({"grid": {"size": [1, 2], "scale": [1.0, 2.0]}}, "grid"),
        ({"repeats": 6}, "number of repeats"),
        ({"key": jax.random.key(1)}, "key"),
    ],
)
def test_a_different_sweep_is_refused_and_the_folder_kept(tmp_path, change, part):
    jh.sweep(**USUAL, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"different {part};"):
        jh.sweep(**USUAL | change, out=tmp_path)
    assert contents(tmp_path) == before


def test_a_batch_with_any_bit_flipped_or_cut_short_is_done_again_in_silence(
    tmp_path, computed, capsys
):
    arguments = USUAL | {"grid": {"scale": [1.0], "size": [1]}, "repeats": 4, "batch_size": 2}
    first = jh.sweep(**arguments, out=tmp_path)
    batch = max(tmp_path.glob("runs-*"))
    whole = batch.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        for at in range(0, len(whole), 3)
    ]
    for damaged in [*flipped, b"", whole[:-1]]:
        batch.write_bytes(damaged)
        computed.clear()
        again = jh.sweep(**arguments, out=tmp_path)
        chex.assert_trees_all_equal(dict(again), dict(first))
        assert computed in ([], [2, 3])  # a flip in the header may change nothing that is read
    assert batch.read_bytes() == whole
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float16", "complex64", "int4"])
def test_results_of_any_type_resume(tmp_path, computed, dtype):
    def experiment(key):
        draws = (3 * jax.random.normal(key, (3,))).astype(dtype)
        return {"all": draws, "one": draws[0], "none": draws[:0]}

    first = jh.sweep(experiment, repeats=2, out=tmp_path)
    computed.clear()
    again = jh.sweep(experiment, repeats=2, out=tmp_path)
    chex.assert_trees_all_equal_shapes_and_dtypes(dict(again), dict(first))
    assert (again["all"].tobytes(), computed) == (first["all"].tobytes(), [])
    assert again.summary()["one"] == pytest.approx(first["one"].astype("complex64").mean())


def test_batches_without_a_checksum_as_version_0_1_wrote_them_resume(tmp_path, computed):
    first = jh.sweep(**USUAL, out=tmp_path)
    for batch in tmp_path.glob("runs-*"):
        arrays = safetensors.numpy.load_file(batch)
        del arrays["sha256"]
        safetensors.numpy.save_file(arrays, batch)
    computed.clear()
    chex.assert_trees_all_equal(dict(jh.sweep(**USUAL, out=tmp_path)), dict(first))
    assert not computed


def test_a_folder_that_is_no_sweep_s_is_refused(tmp_path):
    jh.sweep(**USUAL, out=tmp_path)
    batch = min(tmp_path.glob("runs-*"))
    with pytest.raises(ValueError, match="is a file"):
        jh.sweep(**USUAL, out=batch)
    (tmp_path / "sweep.json").unlink()
    with pytest.raises(ValueError, match=r"no readable sweep\.json"):
        jh.sweep(**USUAL, out=tmp_path)
