import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxhmm as jh
from jaxhmm.backend import deferred, platform
from jaxhmm.backend.programs import Program

ONE = np.ones((), np.float32)


def tells_the_schedule(factor, x):
    return factor * x + platform.is_accelerator()


def scheduled(x, factor=0):
    return deferred.call(tells_the_schedule, factor, x, x)


def test_the_work_is_traced_for_the_device_that_it_is_compiled_for():
    with platform.scheduled_for(None):
        assert jax.jit(scheduled)(ONE) == scheduled(ONE) == (jax.default_backend() != "cpu")
        exported = jax.export.export(jax.jit(scheduled), platforms=["cuda"])(ONE)
    assert "dense<1.0" in exported.mlir_module()
    with platform.as_accelerator():
        assert jax.jit(scheduled)(ONE) == 1


def test_a_programs_digest_sees_the_deferred_work():
    digests = [Program(jax.make_jaxpr(scheduled, 1)(ONE, factor)).digest for factor in (2, 3, 2)]
    assert digests[0] == digests[2] != digests[1]


def test_nested_vmaps_trace_an_emission_for_only_one_schedule():
    class Counted(jh.Emission):
        mean: jax.Array = jh.parameter()

        def log_density(self, y, lags, exog):
            return counted(y - self.mean)

    # Once to see that it can wait, and once for the recursions.
    counted = chex.assert_max_traces(lambda residual: -(residual**2), n=2)
    chain = jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]])

    def value(mean):
        return jh.HMM(chain, Counted(mean)).log_likelihood(np.zeros((4, 20, 1)))

    assert jax.jit(jax.vmap(jax.vmap(value)))(np.zeros((2, 3, 2))).shape == (2, 3, 4)


def test_a_users_emission_may_close_over_a_traced_value():
    @jax.jit
    def value(scale):
        class Closure(jh.Emission):
            mean: jax.Array = jh.parameter()

            def log_density(self, y, lags, exog):
                return jax.scipy.stats.norm.logpdf(y, self.mean, scale)

        chain = jh.MarkovChain(np.full((2, 2), 0.5))
        return jh.HMM(chain, Closure([0.0, 1.0])).log_likelihood(jnp.arange(5.0))

    logs = stats.norm.logpdf(np.arange(5)[:, None], [0, 1], 2)
    assert_allclose(value(2.0), special.logsumexp(logs, 1, 0.5).sum(), rtol=1e-5)


def test_an_unknown_schedule_is_refused(monkeypatch):
    monkeypatch.setenv(platform.VARIABLE, "gpu")
    with pytest.raises(ValueError, match='must be "accelerator" or unset'):
        platform._asked_for()
