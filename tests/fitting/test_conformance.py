"""What holds of the fit of every chain and every emission, built in or a user's own.

Each case draws rows from a true model, and fits them from a start some way off. The idea is that of
`test_coherent_algorithms` in HiddenMarkovModels.jl.
"""

import copy
import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from support import blocks
from support.fitting import em_values

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("float64")

ROWS, EM_STEPS = 500, 25
# In nats. The default stops sooner, where the gradient is small only beside the curvature.
TOL = 1e-9


def fit(model, y, **options):
    return jh.fit(model, y, n_starts=1, tol=TOL, **options)


class Gumbel(jh.Emission):
    """A user's family that gives only its density."""

    mode: jax.Array = jh.parameter()
    scale: jax.Array = jh.parameter(jh.positive)

    def log_density(self, y, lags, exog):
        z = (y - self.mode) / self.scale
        return -z - jnp.exp(-z) - jnp.log(self.scale)


class Exponential(jh.Emission):
    """A user's family that also gives its M-step."""

    rate: jax.Array = jh.parameter(jh.positive)

    def log_density(self, y, lags, exog):
        return jnp.log(self.rate) - self.rate * y

    def m_step(self, window, weights):
        return self.replace(rate=weights.sum(1) / (weights @ window.y[0]))


# The fit never sees these two, so it cannot lean on their `sample`.
class DrawnGumbel(Gumbel):
    def sample(self, key, regime, lags, exog):
        return self.mode[regime] + self.scale[regime] * jax.random.gumbel(key, (1,))


class DrawnExponential(Exponential):
    def sample(self, key, regime, lags, exog):
        return jax.random.exponential(key, (1,)) / self.rate[regime]


class Decaying(jh.Chain):
    """A user's chain, whose log transitions are not finite at a covariate of 0."""

    rate: jax.Array = jh.parameter(jh.positive)
    n_regimes, n_covariates = 2, 1

    @property
    def batch_shape(self):
        return self.rate.shape

    def log_transitions(self, covariates):
        log_stay = -self.rate * covariates[0]
        return jnp.where(np.eye(2, dtype=bool)[..., None], log_stay, jnp.log(-jnp.expm1(log_stay)))

    def log_initial(self, covariates):
        return jnp.log(jnp.full(2, 0.5))

    def renumbered(self, order):
        return self


DRAWN_BY = {Gumbel: DrawnGumbel, Exponential: DrawnExponential}
CHAINS = blocks.CHAINS | {"own_chain": lambda: Decaying(0.2)}
EMISSIONS = (blocks.EMISSIONS | blocks.FAMILIES) | {
    # In place of Laplace's density, at whose kinks the gradient need not vanish.
    "own": lambda: Gumbel([0.0, 4.0], [0.7, 1.0]),
    "own_m_step": lambda: Exponential([2.0, 0.1]),
    # With one channel, as in `blocks`, a rare symbol's slope runs off, and a prior must hold it.
    "categorical": lambda: jh.Categorical(
        [[[0.7, 0.2, 0.1], [0.2, 0.7, 0.1]], [[0.1, 0.2, 0.7], [0.2, 0.1, 0.7]]],
        0.3 * np.cos(np.arange(12.0)).reshape(2, 2, 3, 1),
    ),
    "gamma": lambda: jh.Gamma([0.5, 4.0], [0.4, 1.5]),
    "von_mises": lambda: jh.VonMises([3.0, 0.2], [2.0, 4.0]),
    "garch": lambda: jh.Garch([0.1, 0.6], [0.15, 0.2], [0.6, 0.6], mean=[0.0, 4.0]),
}
CASES = {name: ("markov", name) for name in EMISSIONS}
CASES |= {name: (name, "diagonal") for name in CHAINS if name != "markov"}


def cases(*quick):
    marks = {name: () if name in quick else pytest.mark.slow for name in CASES}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in CASES])


class Case(NamedTuple):
    truth: jh.HMM
    start: jh.HMM
    y: np.ndarray
    inputs: dict


@functools.cache
def case(name, seed=0):
    chain, emission = CHAINS[CASES[name][0]](), EMISSIONS[CASES[name][1]]()
    truth = jh.HMM(chain, emission)
    inputs = blocks.side_inputs(truth, ROWS, seed)
    if isinstance(chain, Decaying):  # times between rows
        inputs["covariates"] = np.random.default_rng(seed).uniform(0.2, 1.5, (ROWS, 1))
    if drawn := DRAWN_BY.get(type(emission)):
        emission = drawn(**vars(emission))
    y = jh.HMM(chain, emission).sample(jax.random.key(seed), ROWS, **inputs)[1]

    free, rebuild = jh.unconstrained(truth)
    point, unravel = ravel_pytree(free)
    shift = np.random.default_rng(0).uniform(-0.2, 0.2, point.shape)
    # By chance, a shift to one side may be likelier than the truth.
    sides = (rebuild(unravel(point + sign * shift)) for sign in (1, -1))
    start = min(sides, key=lambda model: model.log_likelihood(y, **inputs))
    if isinstance(chain, Decaying):
        start = start.replace(chain=Decaying(0.02))
    return Case(truth, start, np.asarray(y), inputs)


@functools.cache
def fitted(name, seed=0):
    """From the same start, whichever rows the seed draws."""
    *_, y, inputs = case(name, seed)
    return fit(case(name).start, y, **inputs)


def assert_same_fit(found, expected):
    assert found.converged and expected.converged
    assert_allclose(found.log_likelihood, expected.log_likelihood, rtol=0, atol=1e-5)
    for ours, theirs in zip(*map(jax.tree.leaves, (found.model, expected.model)), strict=True):
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def test_every_public_chain_and_emission_has_a_case():
    def kinds(node):
        yield type(node)
        inner = jax.tree.leaves(vars(node), lambda each: isinstance(each, jh.Emission))
        for each in inner:
            if isinstance(each, jh.Emission):
                yield from kinds(each)

    tested = {kind for make in (CHAINS | EMISSIONS).values() for kind in kinds(make())}
    public = {getattr(jh, name) for name in jh.__all__}
    public = {k for k in public if isinstance(k, type) and issubclass(k, jh.Chain | jh.Emission)}
    bases = {jh.Chain, jh.Emission, jh.RecursiveEmission}
    # These give evidence of the regimes, and no density of the rows to maximise.
    evidence = {jh.Precomputed, jh.Logistic, jh.Blend}
    assert public - tested == bases | evidence


@cases("diagonal", "own_m_step")
def test_em_never_falls(name):
    _, start, y, inputs = case(name)
    if hasattr(start.chain, "initial"):
        # A stationary first row depends on the transitions, which their M-step leaves out.
        start = start.replace(chain=start.chain.replace(initial=jnp.array([0.4, 0.6])))
    values = em_values(start, y, EM_STEPS, **inputs)
    assert len(values) == EM_STEPS + 1 and np.isfinite(values).all()
    assert np.diff(values).min() > -1e-8
    assert values[-1] > values[0] + 0.1


@cases("diagonal", "own_m_step")
def test_the_fit_is_at_least_as_likely_as_the_truth(name):
    (truth, start, y, inputs), found = case(name), fitted(name)
    of_start, of_truth, of_fit = (
        m.log_likelihood(y, **inputs) for m in (start, truth, found.model)
    )
    assert of_start < of_truth <= of_fit
    assert_allclose(found.log_likelihood, of_fit, rtol=0, atol=1e-6)


@cases("diagonal")
def test_the_gradient_of_the_public_likelihood_vanishes(name):
    (_, start, y, inputs), found = case(name), fitted(name)

    @jax.jit
    def steepest(model):
        free, rebuild = jh.unconstrained(model)
        gradient = jax.grad(lambda free: rebuild(free).log_likelihood(y, **inputs))(free)
        return jnp.abs(ravel_pytree(gradient)[0]).max()

    assert found.converged
    assert steepest(found.model) < 1e-2 < 1 < steepest(start)


@cases("diagonal")
def test_a_traced_fit_is_the_plain_one(name):
    _, start, y, inputs = case(name)
    assert_same_fit(jax.jit(lambda y, inputs: fit(start, y, **inputs))(y, inputs), fitted(name))


@cases("diagonal")
def test_each_fit_of_a_batch_is_the_plain_one(name):
    each = [(one.y, one.inputs) for one in (case(name), case(name, 1))]
    y, inputs = jax.tree.map(lambda *arrays: np.stack(arrays), *each)
    batch = fit(case(name).start, y, pool=False, **inputs)
    assert_same_fit(batch[0], fitted(name))
    assert_same_fit(batch[1], fitted(name, 1))


@cases("diagonal")
def test_a_pickled_or_copied_fit_is_the_plain_one(name):
    _, start, y, inputs = case(name)
    found = fit(start, y, **inputs)  # a new one, which has yet to work out its standard errors
    for twin in (pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
        jax.tree.map(assert_array_equal, twin.model, fitted(name).model)
        assert twin.summary() == fitted(name).summary()
