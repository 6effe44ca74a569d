import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxhmm as jh
from jaxhmm.evaluation.sweep.batches import Graph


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
    rows_run, run = [], Graph.run
    monkeypatch.setattr(
        Graph, "run", lambda g, rows, w: (rows_run.extend(rows), run(g, rows, w))[1]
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


def test_damaged_files_are_named(tmp_path):
    jh.sweep(**USUAL, out=tmp_path)
    batch = min(tmp_path.glob("runs-*"))
    batch.write_bytes(batch.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{batch.name}' is damaged"):
        jh.sweep(**USUAL, out=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        jh.sweep(**USUAL, out=batch)
    (tmp_path / "sweep.json").unlink()
    with pytest.raises(ValueError, match=r"no readable sweep\.json"):
        jh.sweep(**USUAL, out=tmp_path)
