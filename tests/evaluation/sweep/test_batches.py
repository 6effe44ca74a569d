"""One sweep on one device, on four, on two processes, and across a kill: the same bits."""

import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import sweep_process

import jaxhmm as jh

RUNS = 2 * sweep_process.REPEATS


def start(result, folder, *options, devices=1):
    command = [sys.executable, sweep_process.__file__, result, folder, *options]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return subprocess.Popen(list(map(str, command)), env=direct | settings)


def finish(*processes):
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()


def in_this_process(**options):
    sizes = sweep_process.GRID, sweep_process.REPEATS
    with jax.default_device(jax.devices("cpu")[0]):
        return jh.sweep(sweep_process.experiment, *sizes, jax.random.key(5), **options)


@pytest.fixture(scope="module")
def expected():
    return in_this_process()


def assert_same_table(found, expected):
    for name, column in expected.items():
        assert_array_equal(found[name], column, strict=True)


@pytest.mark.slow
def test_a_killed_sweep_resumes_on_four_devices_with_nothing_lost_or_repeated(tmp_path, expected):
    paths = tmp_path / "result.npz", tmp_path / "folder"
    assert finish(start(*paths, "--kill-at", 3)) == [-signal.SIGKILL]
    assert finish(start(*paths, devices=4)) == [0]
    found = np.load(paths[0])
    assert found["devices"] == 4
    assert_array_equal(found["computed"], np.arange(3 * 6, RUNS))
    assert_same_table(found, expected)


@pytest.mark.slow
def test_two_processes_give_the_table_and_need_no_shared_folder(tmp_path, expected):
    in_this_process(out=tmp_path / "folder0")
    for batch in sorted((tmp_path / "folder0").glob("runs-*"))[1:]:
        batch.unlink()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = [
        start(tmp_path / f"{host}.npz", tmp_path / f"folder{host}", "--host", host, port)
        for host in (0, 1)
    ]
    assert finish(*hosts) == [0, 0]
    for host in (0, 1):
        found = np.load(tmp_path / f"{host}.npz")
        assert found["devices"] == 2
        assert_array_equal(found["computed"], np.arange(6, RUNS))
        assert_same_table(found, expected)


def test_the_batch_size_changes_only_the_rounding(expected):
    found = in_this_process(batch_size=RUNS)
    assert_array_equal(found["error"], expected["error"])
    assert_allclose(found["last"], expected["last"], atol=1e-6)
