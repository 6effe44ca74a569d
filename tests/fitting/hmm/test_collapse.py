"""The rules of collapse, which are the same for every family and inside every wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import COV, EMISSIONS, FAMILIES, LEVELS

import jaxhmm as jh
from jaxhmm.core.coordinates import built, free_of
from jaxhmm.core.estimation import FitContext
from jaxhmm.core.paths import within
from jaxhmm.emissions.window import Window
from jaxhmm.fitting.hmm.collapse import collapse, noise_limits, shortage, spectral_radii
from jaxhmm.inputs.series import Rows

pytestmark = pytest.mark.usefixtures("float64")


def judged(emission, occupancy, **restrictions):
    def run(floor, occupancy):
        context = FitContext(floor=floor, dead=floor < 0, **restrictions)
        return collapse(emission, occupancy, jnp.outer(occupancy, floor > 0), context)[:3]

    found = jax.jit(run)(np.full(emission.n_channels, 1e-8), np.array(occupancy, float))
    return [np.asarray(flags).tolist() for flags in found]


@pytest.mark.parametrize("family", [jh.Gaussian, jh.Gamma])
def test_a_regime_is_thin_narrow_or_constant(family):
    assert judged(family([1, 1], [1, 1]), [3, 99])[:2] == [[True, False], [False, False]]
    assert judged(family([1, 1], [1, 1]), [3, 3])[0] == [False, False]
    assert judged(family([1, 1], [0.01, 1]), [8, 99])[:2] == [[False, False], [True, False]]
    assert judged(family([1, 1], [1e-4, 1]), [50, 99])[1:] == [[False, False], [[True], [False]]]


def test_a_regime_whose_noise_is_shared_needs_fewer_rows():
    shared = {"sd": np.ones(2, bool)}
    assert judged(jh.Gaussian([0, 1], [1, 1]), [2, 99], shared=shared)[0] == [False, False]


def test_a_part_is_judged_on_its_own_channels_and_on_the_rows_that_are_off_its_atom():
    inflated = jh.ZeroInflated(jh.Gaussian([1, 1, 1], [1e-4, 1, 1e-4]), [0, 0.98, 1])
    emission = jh.Product([inflated, jh.Poisson([1, 1, 1])], channels=[[1], [0]])
    thin, _, constant = judged(emission, [99, 99, 99])
    assert thin == [False, True, False]
    assert constant == [[False, True], [False, False], [False, False]]


def test_a_full_covariance_inside_a_product_has_its_dependent_channel_and_its_shortage():
    emission = jh.Product([jh.Poisson([1, 2]), jh.Gaussian(LEVELS, cov=COV)], [[1], [0, 2]])
    steps = np.random.default_rng(0).normal(size=(50, 1)) * [1, 2, 3]
    dead = jax.jit(noise_limits)(emission, steps, np.zeros(3), np.zeros(3, bool))[1]
    assert_array_equal(dead, [False, False, True])
    assert "2 full covariance(s) of 2 channels" in str(shortage(emission, 4, FitContext()))
    assert shortage(emission, 5, FitContext()) is None
    assert shortage(emission, 4, FitContext(shared={"parts[1].cov": True})) is None


def test_spectral_radii_are_seen_through_any_wrapper():
    first, second = (jh.Autoregression([0, 0], ar, 1) for ar in ([[1.2], [0.1]], [[0], [-0.5]]))
    inside = jh.Product([jh.Poisson([1, 2]), jh.ZeroInflated(first, [0.1, 0.1]), second])
    assert_allclose(spectral_radii(inside), [1.2, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["student_vector", "hamilton", "poisson", "mixture", "own", "negative_binomial", "movement"],
)
def test_an_atom_of_no_probability_and_a_prior_of_no_strength_change_nothing(name):
    bare, rng = (EMISSIONS | FAMILIES)[name](), np.random.default_rng(0)
    channels, exog = bare.n_channels, rng.normal(size=(40, bare.n_exog)) if bare.n_exog else None
    y = jh.HMM(jh.MarkovChain(np.full((2, 2), 0.5)), bare).sample(jax.random.key(0), 40, exog=exog)[
        1
    ]
    window = Window.of(Rows(y, exog), bare.blank_history())
    weights = rng.dirichlet(np.ones(2 ** (1 + bare.memory)), 40).T * window.usable

    def found(emission, context):
        estimator = emission.estimator(context)
        sums, free = estimator.statistics(window, weights), free_of(emission)
        slope = jax.grad(lambda free: built(emission, free).estimator().expected(sums))(free)
        by_path = slope, estimator.precondition(sums, slope), free_of(estimator.maximise(sums))
        rows = np.array([2.0, 38])
        collapsed = collapse(emission, rows, np.outer(rows, np.ones(channels)), context)
        return emission.log_table(window), collapsed, by_path

    @jax.jit
    def both(zero, at, floor, strength):
        context = FitContext(floor=floor, dead=floor < 0)
        inflated, weak = jh.ZeroInflated(bare, zero, at), context._replace(strength=strength)
        assert [s.discrete for s in inflated.support] == [s.discrete for s in bare.support]
        rest = inflated.estimator(weak).log_prior(window), inflated.traits.can_collapse
        return found(bare, context), found(inflated, weak), rest

    given = jnp.zeros((2, channels)), y[5], jnp.full(channels, 1e-8), jnp.zeros(channels)
    plain, (*wrapped, by_path), (prior, can_collapse) = both(*given)
    assert prior == 0 and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(by_path))
    assert_array_equal(can_collapse, bare.traits.can_collapse)
    wrapped = *wrapped, tuple(within(each, "emission.") for each in by_path)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-10), wrapped, plain)
