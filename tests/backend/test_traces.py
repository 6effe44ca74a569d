"""Compiled programs outlive the process, and never give another program's answer."""

import dataclasses
import gc
import mmap
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from numpy.testing import assert_array_equal
from scipy import stats

import jaxhmm as jh
from jaxhmm.backend import numerics, platform, programs, traces
from jaxhmm.backend.cache import fingerprints, maps, patches, store
from jaxhmm.core.results import Posterior
from jaxhmm.emissions import registry

X = np.arange(3.0)


@pytest.fixture
def fresh(cache_folder):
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


def test_a_program_prepared_from_shapes_is_the_one_that_is_called(fresh, cache_folder):
    power = fresh()
    power.prepare(3, power.prepare(2, X).probs)
    assert fresh.traced == [2, 3]
    assert_array_equal(power(3, power(2, X).probs).probs, X**6)
    assert power.prepare(2, X) is None
    later = fresh()
    later.prepare(3, later.prepare(2, X).probs)
    shutil.rmtree(cache_folder)  # both have been read
    assert_array_equal(later(3, later(2, X).probs).probs, X**6)
    assert fresh.traced == [2, 3]


def test_a_prepared_program_keeps_the_precision_of_its_caller(fresh):
    with jax.enable_x64(True):
        fresh()(2, X)
        power = fresh()
        assert power.prepare(2, X).probs.dtype == np.float64
        assert_array_equal(power(2, X + 1e-9).probs, (X + 1e-9) ** 2, strict=True)
    assert fresh.traced == [2]


def test_a_prepared_program_that_fails_to_load_is_compiled(fresh, monkeypatch):
    fresh()(2, X)
    monkeypatch.setattr(serialize_executable, "deserialize_and_load", None)
    power = fresh()
    power.prepare(2, X)
    assert_array_equal(power(2, X).probs, X**2)
    assert fresh.traced == [2, 2]


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(
    fresh, cache_folder, monkeypatch
):
    monkeypatch.setattr(fingerprints, "_source", lambda: "upgraded since the import")
    fresh()(2, X)
    assert not list(cache_folder.iterdir())


def test_gradients_and_debugging_switches_pass_through(fresh):
    power = fresh()
    assert jax.grad(lambda x: power(2, x).probs)(3.0) == 6
    power(2, X * np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        power(2, X * np.nan)


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "shared"])
def test_a_damaged_program_is_made_again_in_silence_and_healed(fresh, cache_folder, damage, capfd):
    fresh()(3, X)
    (other,) = cache_folder.iterdir()
    fresh()(2, X)
    (path,) = set(cache_folder.iterdir()) - {other}
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= damage == "flip"
    contents = {"cut": whole[:100], "empty": b"", "swap": other.read_bytes()}
    path.write_bytes(contents.get(damage, whole))
    path.chmod(0o666 if damage == "shared" else 0o600)
    for _ in range(2):
        assert_array_equal(fresh()(2, X).probs, X**2)
    assert fresh.traced == [3, 2, 2]
    assert capfd.readouterr().err == ""


def test_the_programs_used_longest_ago_make_room(fresh, cache_folder, monkeypatch):
    for exponent in (2, 3):
        fresh()(exponent, X)
    for path in cache_folder.iterdir():
        os.utime(path, (0, 0))
    size = max(path.stat().st_size for path in cache_folder.iterdir())
    monkeypatch.setattr(store, "MOST_BYTES", 2.5 * size)
    for exponent in (2, 4, 2, 3):
        fresh()(exponent, X)
    assert fresh.traced == [2, 3, 4, 3]
    assert len(list(cache_folder.iterdir())) == 2


@dataclasses.dataclass(frozen=True)
class Own:
    pass


def own():
    pass


@pytest.mark.parametrize("static", [Own, Own(), own, (1, frozenset([own])), lambda: None])
def test_a_users_own_code_is_never_kept(fresh, cache_folder, static):
    assert_array_equal(fresh()(static, X).probs, X**2)
    assert not list(cache_folder.iterdir())


def replace(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value, raising=False)


@pytest.mark.parametrize(
    "change",
    {
        "method": replace(jh.Gamma, "log_table", own),
        "inherited method": replace(jh.Gamma, "_table", own),
        "special method": replace(jh.Gamma, "__post_init__", own),
        "class attribute": replace(jh.Emission, "reads_log_table", True),
        "function": replace(numerics, "safe_log", jnp.log),
        "constant": replace(numerics, "UNROLLED", 4),
        "constant by an array": replace(numerics, "UNROLLED", X),
        "code": replace(numerics.safe_log, "__code__", own.__code__),
        "code of a property": replace(jh.Gamma.support.fget, "__code__", own.__code__),
        "default": replace(jh.Gamma.estimator, "__defaults__", (None,)),
        "table": lambda patch: patch.setitem(registry.FAMILIES, "gamma", "gaussian.Gaussian"),
        "operation of JAX": replace(jnp, "log", jnp.log2),
        "import hook": lambda patch: patch.delitem(patches._RECORDS, numerics.__name__),
    }.items(),
    ids=lambda item: item[0],
)
def test_a_patched_library_neither_loads_nor_stores(fresh, cache_folder, change):
    fresh()(2, X)
    (stored,) = cache_folder.iterdir()
    with pytest.MonkeyPatch.context() as patch:
        change[1](patch)
        for exponent in (2, 3):
            fresh()(exponent, X)
    assert fresh.traced == [2, 2, 3]
    assert list(cache_folder.iterdir()) == [stored]


def test_subclassing_pickling_and_importing_are_not_patches(fresh, monkeypatch):
    class Mine(jh.Gamma):
        def log_density(self, y, lags, exog):
            return y

    fresh()(2, X)
    monkeypatch.setattr(np, "float", float, raising=False)  # as scripts do for older packages
    pickle.dumps((jh.Gamma([1.0], [1.0]), jh.Prior(), jh.positive))
    for name in jh.__all__:
        getattr(jh, name)
    fresh()(2, X)
    assert fresh.traced == [2]


def test_a_trace_that_jax_remembers_from_under_a_patch_is_not_stored(cache_folder):
    inner = jax.jit(lambda values: values + numerics.UNROLLED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numerics, "UNROLLED", -1)
        jax.jit(lambda values: inner(values))(X)
    assert_array_equal(traces.kept(0)(lambda values: inner(values))(X), X + numerics.UNROLLED)
    assert list(cache_folder.iterdir())


def test_clearing_jaxs_caches_lets_a_patch_take_effect(cache_folder, monkeypatch):
    shift = traces.kept(0)(lambda values: values + numerics.UNROLLED)
    shift(X)
    monkeypatch.setattr(numerics, "UNROLLED", -1)
    monkeypatch.setattr(jax._src.util, "_caches", {shift: jax._src.util._caches[shift]})
    jax._src.util.clear_all_caches()  # as `jax.clear_caches` does, but other tests keep theirs
    assert_array_equal(shift(X), X - 1)


def test_a_program_that_calls_back_is_not_kept(cache_folder):
    heard = []

    @traces.kept(0)
    def report(values):
        jax.debug.callback(heard.append, values)
        return values

    jax.block_until_ready(report(X))
    assert len(heard) == 1
    assert not list(cache_folder.iterdir())


def test_a_folder_that_is_off_unusable_or_shared_costs_only_time(
    fresh, cache_folder, monkeypatch, caplog
):
    cache_folder.mkdir()
    cache_folder.chmod(0o1777)
    (cache_folder.parent / "file").touch()
    for setting in (cache_folder, "off", cache_folder.parent / "file" / "cache"):
        monkeypatch.setenv(store.VARIABLE, str(setting))
        for _ in range(2):
            assert_array_equal(fresh()(2, X).probs, X**2)
    assert len(fresh.traced) == 6
    assert not list(cache_folder.iterdir())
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
def test_a_second_process_neither_traces_nor_compiles_and_gives_the_same_answers(cache_folder):
    compilations, answers = printed(SCRIPT, 600)
    assert compilations != "0"
    assert printed(SCRIPT, 600) == ["0", answers]
    assert printed(SCRIPT, 630)[0] == "0"


@pytest.mark.slow
def test_programs_are_whole_though_jaxs_own_cache_is_on(cache_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    script = "import jax; from jaxhmm.backend import traces; print(traces.kept(0)(jax.nn.elu)(-1.))"
    expected = printed(script)
    shutil.rmtree(cache_folder)
    assert printed(script) == printed(script) == expected


GAMMA = """
from unittest import mock
import jax, jaxhmm as jh
{}
model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gamma([2.0], [1.0]))
print(0, float(model.log_likelihood([1.0, 3.0])))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        "jh.Gamma.log_table = lambda self, window: -window.y",
        # Before the library is imported, and disguised.
        "import functools; log = jax.numpy.log\n"
        "jax.numpy.log = functools.wraps(log)(lambda x: 2 * log(x))",
        # It is over before the call, but a module that was imported meanwhile has a copy.
        "with mock.patch('jaxhmm.emissions.special.stirling', lambda shape: shape): jh.Gamma",
    ],
    ids=["method", "operation", "copied"],
)
def test_a_patch_in_one_process_does_not_reach_the_next(cache_folder, patch):
    expected = pytest.approx(stats.gamma(4, scale=0.5).logpdf([1, 3]).sum(), rel=1e-5)
    assert float(printed(GAMMA.format(patch))[1]) != expected
    assert float(printed(GAMMA.format(""))[1]) == expected


@pytest.mark.slow
def test_flags_that_xla_has_read_count_after_they_have_left_the_environment(cache_folder):
    script = """
import os, sys, jax
from jaxhmm.backend import traces
os.environ["XLA_FLAGS"] = sys.argv[1]
jax.jit(abs)(1.0)
del os.environ["XLA_FLAGS"]
print(0, traces.kept(0)(jax.numpy.isnan)(float("nan")))
"""
    careless = "--xla_cpu_enable_fast_math=true --xla_cpu_fast_math_honor_nans=false"
    assert printed(script, careless)[1] == "False\n"
    assert printed(script, "")[1] == "True\n"


@pytest.fixture
def counted(monkeypatch):
    """A function of the library's, one of a user's, and a list of their traces."""
    if not maps.count():
        pytest.skip("only Linux limits memory maps")
    monkeypatch.setattr(maps, "ROOM", maps.Room())  # other tests keep their programs
    traced = []
    ours = traces.kept(0)(lambda x: traced.append(x.size) or 2 * x)
    gc.collect()
    gc.freeze()  # or each release would walk over all that other tests have left
    yield ours, jax.jit(lambda x: traced.append("user") or x + 1), traced
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_library_releases_its_own_programs_before_the_limit_of_maps(
    counted, monkeypatch, request, on_disk
):
    ours, users, traced = counted
    if on_disk:
        request.getfixturevalue("cache_folder")
    users(X)
    gc.collect()
    limit = maps.count() + 90
    monkeypatch.setattr(maps, "limit", lambda: limit)
    for size in range(2, 50):  # each takes three maps or more
        assert ours(np.ones(size)).shape == (size,)
        assert maps.count() < limit
    users(X)
    assert traced.count("user") == 1


def test_maps_that_are_not_the_librarys_release_nothing(counted, monkeypatch):
    ours, users, traced = counted
    monkeypatch.setattr(maps, "LARGEST_PROGRAM", 10**9)  # so that every new call counts them
    others = [mmap.mmap(-1, 1) for _ in range(min(46_000, maps.limit() - 5000) - maps.count())]
    for size in (1, 2, 3, 1, 2):
        users(X)
        ours(np.ones(size))
    del others
    assert traced == ["user", 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["tune", "sweep"])
def test_the_programs_of_tune_and_sweep_are_released_too(counted, monkeypatch, verb):
    monkeypatch.setattr(programs, "_BUILT", programs._Built())
    model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]]), jh.Gaussian([0, 2], 1))

    def maps_before_and_after_release(rows):
        if verb == "tune":
            jh.tune(model, lambda model: -model.log_likelihood(np.ones(rows)), steps=2)
        else:
            jh.sweep(lambda key: {"a": model.log_likelihood(jax.random.normal(key, (rows,)))})
        held = maps.count()
        for holder in list(maps.ROOM.holders):
            holder.cache_clear()
        gc.collect()
        return held, maps.count()

    _, before = maps_before_and_after_release(5)
    held, after = maps_before_and_after_release(6)
    assert after - before < (held - before) / 2
