import os
from importlib.metadata import version
from pathlib import Path

import pytest

# The suite is nearly all compilation, which these flags halve. `XLA_FLAGS= pytest` runs it fully
# optimised instead, and tests/inference/exact/test_optimised.py always does.
QUICK = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # later ones stop at a flag that they have dropped
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or its threads spin beside the other workers
# No test, and no process that one starts, may use the user's own cache. Its tests name a folder.
os.environ["JAXHMM_CACHE"] = "off"

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """The library checks this only for its own programs, and the tests compile many others."""
    from jaxhmm.backend import traces

    traces.release_if_crowded(30_000)


@pytest.fixture
def float64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return SHARED_DATA
