"""Work in other threads runs under the caller's settings."""

import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxhmm.backend import threads

OWN_SETTING = jax.make_user_context(1)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: OWN_SETTING(2),
    ],
)
def test_draws_do_not_depend_on_the_number_of_cores(monkeypatch, setting):
    monkeypatch.setattr(threads, "CORES", 2)

    def draw(seeds):
        each = [jax.random.uniform(jax.random.key(seed), (5,)) for seed in seeds]
        return OWN_SETTING.value * np.stack(each)

    with setting():
        assert_array_equal(threads.spread(draw, (np.arange(3),), 2), draw(np.arange(3)))


def test_work_goes_to_another_thread_and_may_start_more():
    def work():
        return threading.get_ident(), threads.beside(lambda: jax.config.jax_enable_x64)()

    with jax.enable_x64(True):
        thread, x64 = threads.beside(work)()
    assert thread != threading.get_ident()
    assert x64
