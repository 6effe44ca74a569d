import os
import pickle

import jax
import numpy as np
import pytest

from jaxhmm.backend import traces
from jaxhmm.core.results import Posterior


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the function anew, as another process would, and lists each time that it is traced."""
    monkeypatch.setattr(traces, "folder", tmp_path)

    def fresh():
        @traces.kept(1)
        def power(exponent, values, key):
            fresh.traced.append(exponent)
            noise = 0 if key is None else jax.random.uniform(key)
            return Posterior(values["x"] ** exponent + noise, 0.0, 0.0, 0, regime_names=("a", "b"))

        return power

    fresh.traced = []
    return fresh


def test_a_trace_is_reused_only_for_the_same_statics_and_types(fresh):
    x = np.arange(3.0)
    for _ in range(2):
        for exponent, values in [(2, x), (3, x), (2, x + 1), (2, x[:2])]:
            found = fresh()(exponent, {"x": values}, None)
            np.testing.assert_array_equal(found.probs, values**exponent)
            assert found.regime_names == ("a", "b")
    with jax.enable_x64(True):
        assert fresh()(2, {"x": x}, None).probs.dtype == np.float64
    assert fresh.traced == [2, 3, 2, 2]


def test_keys_and_gradients_pass_through(fresh):
    key = jax.random.key(1)
    for _ in range(2):
        assert fresh()(2, {"x": 0.0}, key).probs == jax.random.uniform(key)
    assert jax.grad(lambda x: fresh()(2, {"x": x}, None).probs)(3.0) == 6


def test_a_trace_that_is_cut_short_or_from_other_source_is_made_again(fresh, monkeypatch):
    fresh()(2, {"x": 3.0}, None)
    (path,) = traces.folder.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert fresh()(2, {"x": 3.0}, None).probs == 9
    monkeypatch.setattr(traces, "_surroundings", lambda: b"a later release")
    fresh()(2, {"x": 3.0}, None)
    assert fresh.traced == [2, 2, 2]


def test_a_trace_that_names_a_function_is_not_obeyed(fresh, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "obeyed"),)

    fresh()(2, {"x": 3.0}, None)
    (path,) = traces.folder.iterdir()
    path.write_bytes(pickle.dumps((b"", Marker())))
    assert fresh()(2, {"x": 3.0}, None).probs == 9
    assert list(tmp_path.iterdir()) == [path]
