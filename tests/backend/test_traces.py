"""Compiled programs outlive the process, and never give another program's answer."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxhmm.backend import fingerprints, platform, store, traces
from jaxhmm.core.results import Posterior

X = np.arange(3.0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh(folder):
    """Makes the function anew, as another process would, and lists each time that it is traced."""

    def fresh():
        @traces.kept(1)
        def power(exponent, values, key=None):
            fresh.traced.append(exponent)
            noise = 0 if key is None else jax.random.uniform(key, (3,))
            number = exponent if isinstance(exponent, int) else 2
            return Posterior(values**number + noise, 0.0, 0.0, 0, regime_names=("a", "b"))

        return power

    fresh.traced = []
    return fresh


def test_a_program_is_reused_only_for_the_same_statics_and_types(fresh):
    for _ in range(2):
        for exponent, values in [(2, X), (3, X), (2, jnp.asarray(X + 1)), (2, X[:2])]:
            found = fresh()(exponent, values)
            assert_array_equal(found.probs, values**exponent)
            assert found.regime_names == ("a", "b")
    assert fresh.traced == [2, 3, 2]


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: platform.as_accelerator(not platform.is_forced()),
    ],
)
def test_another_setting_of_jax_gets_another_program(fresh, setting):
    power, key = fresh(), jax.random.key(1)
    power(2, X, key)
    with setting():
        for function in (power, fresh()):
            expected = jnp.asarray(X) ** 2 + jax.random.uniform(key, (3,))
            assert_array_equal(function(2, X, key).probs, expected, strict=True)
    assert fresh.traced == [2, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(fingerprints, "_SOURCE", "a later release"),
        lambda patch: patch.setattr(fingerprints, "_machine", lambda: "another CPU"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    ],
)
def test_other_source_hardware_or_flags_get_another_program(fresh, monkeypatch, change):
    fresh()(2, X)
    change(monkeypatch)
    fresh()(2, X)
    assert fresh.traced == [2, 2]


def test_a_program_prepared_from_shapes_is_the_one_that_is_called(fresh):
    power = fresh()
    power.prepare(3, power.prepare(2, X).probs)
    assert fresh.traced == [2, 3]
    assert_array_equal(power(3, power(2, X).probs).probs, X**6)
    assert power.prepare(2, X) is fresh().prepare(2, X) is None
    assert fresh.traced == [2, 3]


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(fresh, folder, monkeypatch):
    monkeypatch.setattr(fingerprints, "_source", lambda: "upgraded since the import")
    fresh()(2, X)
    assert not list(folder.iterdir())


def test_gradients_and_debugging_switches_pass_through(fresh):
    power = fresh()
    assert jax.grad(lambda x: power(2, x).probs)(3.0) == 6
    power(2, X * np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        power(2, X * np.nan)


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "shared"])
def test_a_damaged_program_is_made_again_in_silence_and_healed(fresh, folder, damage, capfd):
    fresh()(3, X)
    (other,) = folder.iterdir()
    fresh()(2, X)
    (path,) = set(folder.iterdir()) - {other}
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= damage == "flip"
    contents = {"cut": whole[:100], "empty": b"", "swap": other.read_bytes()}
    path.write_bytes(contents.get(damage, whole))
    path.chmod(0o666 if damage == "shared" else 0o600)
    for _ in range(2):
        assert_array_equal(fresh()(2, X).probs, X**2)
    assert fresh.traced == [3, 2, 2]
    assert capfd.readouterr().err == ""


def test_the_programs_used_longest_ago_make_room(fresh, folder, monkeypatch):
    for exponent in (2, 3):
        fresh()(exponent, X)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    size = max(path.stat().st_size for path in folder.iterdir())
    monkeypatch.setattr(store, "MOST_BYTES", 2.5 * size)
    for exponent in (2, 4, 2, 3):
        fresh()(exponent, X)
    assert fresh.traced == [2, 3, 4, 3]
    assert len(list(folder.iterdir())) == 2


@dataclasses.dataclass(frozen=True)
class Own:
    pass


def own():
    pass


@pytest.mark.parametrize("static", [Own, Own(), own, (1, frozenset([own])), lambda: None])
def test_a_users_own_code_is_never_kept(fresh, folder, static):
    assert_array_equal(fresh()(static, X).probs, X**2)
    assert not list(folder.iterdir())


def test_a_program_that_calls_back_is_not_kept(folder):
    heard = []

    @traces.kept(0)
    def report(values):
        jax.debug.callback(heard.append, values)
        return values

    jax.block_until_ready(report(X))
    assert len(heard) == 1
    assert not list(folder.iterdir())


def test_a_folder_that_is_off_unusable_or_shared_costs_only_time(
    fresh, folder, monkeypatch, caplog
):
    folder.mkdir()
    folder.chmod(0o1777)
    (folder.parent / "file").touch()
    for setting in (folder, "off", folder.parent / "file" / "cache"):
        monkeypatch.setenv(store.VARIABLE, str(setting))
        for _ in range(2):
            assert_array_equal(fresh()(2, X).probs, X**2)
    assert len(fresh.traced) == 6
    assert not list(folder.iterdir())
    assert caplog.text.count("other users") == 1


def test_the_default_folder_is_private_and_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv(store.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "jaxhmm"
    assert sys.platform == "win32" or store.folder().stat().st_mode & 0o777 == 0o700


SCRIPT = """
import sys
import jax, numpy as np, jaxhmm as jh
from jaxhmm.backend import traces

events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
settings = dict(jax.config.values)
rng = np.random.default_rng(0)
y = (3 * np.repeat([0, 1, 0, 1], 160) + rng.normal(size=640))[: int(sys.argv[1])]
fit = jh.fit_hmm(y)
fit.summary()
model = fit.model
state, _ = model.step(model.init(), y[0])
ahead = model.forecast(y, 3)
answers = [model.smooth(y).regimes, model.viterbi(y), ahead.mean, state.status]
answers.append(model.sample(np.zeros(2, np.uint32), 5)[1])
compilations = sum("/compile/" in name for name in events)
answers.append(traces.kept(0)(jax.numpy.linalg.cholesky)(np.eye(2)))  # a call of LAPACK
assert all(jax.config.values[name] == value for name, value in settings.items())
print(compilations, [float(np.asarray(a).sum()) for a in answers])
"""


def printed(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split(" ", 1)


@pytest.mark.slow
def test_a_second_process_neither_traces_nor_compiles_and_gives_the_same_answers(folder):
    compilations, answers = printed(SCRIPT, 600)
    assert compilations != "0"
    assert printed(SCRIPT, 600) == ["0", answers]
    assert printed(SCRIPT, 630)[0] == "0"


@pytest.mark.slow
def test_programs_are_whole_though_jaxs_own_cache_is_on(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = "import jax; from jaxhmm.backend import traces; print(traces.kept(0)(jax.nn.elu)(-1.))"
    expected = printed(script)
    shutil.rmtree(folder)
    assert printed(script) == printed(script) == expected


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux limits memory maps")
def test_programs_are_released_before_the_process_runs_out_of_memory_maps(monkeypatch):
    traced = []
    double = traces.kept(0)(lambda x: traced.append(x.shape) or 2 * x)
    for size in (1, 1, 2, 1):
        double(np.ones(size))
    assert traced == [(1,), (2,)]
    monkeypatch.setattr(traces, "MOST_MAPS", 0)
    double(np.ones(3))
    assert double(np.ones(1)) == 2
    assert traced[2:] == [(3,), (1,)]
