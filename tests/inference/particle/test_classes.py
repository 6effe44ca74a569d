import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxhmm.inference.particle.classes import ClassProcess, inherited
from jaxhmm.inference.particle.draws import resample

RUNS = [(1, 3), (0, 40), (1, 12), (2, 5), (1, 1), (2, 9), (1, 60)]
PATH = np.repeat(*zip(*RUNS, strict=True)).astype(np.int32)


def hazard_by_quadrature(rows, shape, mean):
    """The probability that the class of the last of `rows` is left next."""
    rho = np.geomspace(1e-5, 100, 4000)
    mass, run = rho**shape * np.exp(-rho * shape / mean), 1
    for old, new in itertools.pairwise(rows):
        if old == rows[-1]:
            mass *= (run if old == new else rho) / (rho + run)
        run = run + 1 if old == new else 1
    return np.sum(mass * rho / (rho + run)) / mass.sum()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "particles"), [("grid", 1), ("gibbs", 4000)])
def test_hazard_matches_quadrature_along_a_known_path(method, particles):
    process = ClassProcess([1.0, 0.7, 2.0], 2.0, ordinal=True, method=method)

    def step(history, item):
        key, old, new = item
        old, new = jnp.full(particles, old), jnp.full(particles, new)
        keys = jax.random.split(key)
        stay = process.transition_probs(history, old)[old[0]]
        weight = jnp.where(old == new, stay, 1 - stay)  # as the quadrature: no destination
        ancestors = resample(jax.random.uniform(keys[0]), weight, particles)
        history = process.advance(keys[1], inherited(history, ancestors), old, new)
        return history, process.transition_probs(history, new).mean(axis=1)

    @jax.jit
    def run(key):
        items = jax.random.split(key, len(PATH)), np.r_[PATH[0], PATH[:-1]], PATH
        return jax.lax.scan(step, process.start(key, particles), items)[1]

    probs = np.asarray(run(jax.random.key(0)))
    rows = range(2, len(PATH))
    means = np.asarray(process.rho)[PATH]
    expected = [hazard_by_quadrature(PATH[: row + 1], 2.0, means[row]) for row in rows]
    assert_allclose(1 - probs[rows, PATH[rows]], expected, rtol=0.07)
    assert_allclose(probs.sum(axis=1), 1, atol=1e-5)
    assert probs[10, 2] == 0, "an ordinal class has no transition past its neighbour"
    # The urn holds 40 rows of class 0 and 14 of class 2, and each one's rho.
    assert_allclose(probs[-1, 0] / probs[-1, 2], 40 / 15, rtol=0.05)


def test_unordered_classes_reach_every_other_and_counters_do_not_saturate():
    process, now = ClassProcess([1.0, 1.0, 3.0]), jnp.zeros(1, jnp.int32)

    @jax.jit
    def run(key):
        history = process.start(key, 1)
        late = history | {"run": history["run"] + 2**24, "rows": history["rows"] + 2**24}
        return process.transition_probs(history, now), process.advance(key, late, now, now)

    probs, late = run(jax.random.key(0))
    assert_allclose(probs[2] / probs[1], 3, rtol=1e-5)
    assert late["run"][0] == late["rows"][0, 0] == 2**24 + 1


@pytest.mark.parametrize("size", [7, 3000])
def test_resampling_gives_each_particle_its_share_to_within_one(size):
    weight = np.random.default_rng(size).exponential(size=40).astype(np.float32)
    weight[[0, 5, 39]] = 0
    for uniform in (1e-7, 0.4, 0.999):
        counts = np.bincount(
            jax.jit(resample, static_argnums=2)(uniform, weight, size), minlength=40
        )
        assert np.abs(counts - size * weight / weight.sum()).max() < 1.001
        assert not counts[weight == 0].any()
