import os
from pathlib import Path

import pytest

from jaxhmm.cli.process.effort import compile_quickly

# The suite is nearly all compilation. `XLA_FLAGS= pytest` runs it fully optimised instead, and
# tests/exact/test_optimised.py always does.
compile_quickly()
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or its threads spin beside the other workers

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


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
