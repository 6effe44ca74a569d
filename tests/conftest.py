import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# The suite is nearly all compilation, which these flags halve. `XLA_FLAGS= pytest` runs it fully
# optimised instead, and tests/inference/exact/test_optimised.py always does.
QUICK = "--xla_backend_optimization_level=0"
# The older emitters halve that again. The library never asks for them, since they can miscompile a
# transpose; `.ci/run` repeats some tests on a later JAX, which has dropped both flags.
if version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or its threads spin beside the other workers
# Tracing makes many objects and little garbage. Python's default would spend an eighth of the time.
gc.set_threshold(200_000, 10, 10)
# No test, and no process that one starts, may use the user's own cache. Its tests name a folder.
os.environ["JAXHMM_CACHE"] = "off"

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_runtest_makereport(call):
    """The library releases only its own programs, and the tests compile many others."""
    if call.when != "call" or call.duration < 0.1:  # too short to have compiled much
        return
    import jax

    from jaxhmm.backend.cache import maps

    if maps.count() > min(40_000, 0.6 * maps.limit()):
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Where the test's programs are stored."""
    from jaxhmm.backend.cache import patches, store

    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(patches, "_patched", [])  # forget the patches of other tests
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return SHARED_DATA
