"""A subclass of a built-in block is scored and fitted by what it replaces, and nothing stale."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.blocks import CHAINS, EMISSIONS, FAMILIES, MATRIX, side_inputs

import jaxhmm as jh
from jaxhmm.core.coordinates import built, free_of
from jaxhmm.core.estimation import FitContext
from jaxhmm.core.parameters import assemble
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Rows

pytestmark = pytest.mark.usefixtures("float64")
CHAIN = jh.MarkovChain(MATRIX, [0.5, 0.5])
Z = np.repeat([0, 1, 0, 1], 75)
Y = 4 * Z + np.random.default_rng(0).laplace(size=300)


def as_subclass(block, **members):
    kind = type("Own", (type(block),), members)
    return assemble(kind, {f.name: getattr(block, f.name) for f in dataclasses.fields(block)})


@pytest.mark.parametrize("method", ["log_density", "log_table"])
@pytest.mark.parametrize("name", [*EMISSIONS, *FAMILIES])
def test_half_a_density_halves_the_table_and_the_fit_s_gradient(name, method):
    parent = (EMISSIONS | FAMILIES)[name]()
    model = jh.HMM(CHAIN, parent)
    inputs = side_inputs(model, 8)
    y = model.sample(jax.random.key(0), 8, **inputs)[1]
    window = Window.of(Rows(y, **inputs), parent.blank_history())

    def halved(self, *given):
        return getattr(super(type(self), self), method)(*given) / 2

    def found(block):
        table = block.prepared().log_table(window)
        weights = jnp.ones_like(table) * window.usable
        sums = block.estimator().statistics(window, weights)
        slopes = jax.grad(lambda free: built(block, free).estimator().expected(sums))
        row = block.log_density(window.y[:, -1], window.lags[..., -1], window.exog[:, -1])
        return table, row, slopes(free_of(block))

    own = as_subclass(parent, **{method: halved})
    half, whole = jax.jit(lambda *blocks: [found(block) for block in blocks])(own, parent)
    jax.tree.map(lambda a, b: assert_allclose(2 * a, b, atol=1e-9), half, whole)
    assert own.estimator().conjugate() is None and not own.estimator().uses_em


class Peaked(jh.Gaussian):
    def log_density(self, y, lags, exog):
        return -jnp.abs(y - self.mean) / self.sd - jnp.log(2 * self.sd)


WRAPPERS = {
    "bare": lambda emission: emission,
    "product": lambda emission: jh.Product([emission]),
    "inflated": lambda emission: jh.ZeroInflated(emission, [0, 0]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_replaced_density_is_the_one_that_verbs_and_their_gradients_use(wrapper):
    def own(mean):
        return jh.HMM(CHAIN, WRAPPERS[wrapper](Peaked(mean, [1, 2]))).log_likelihood(Y[:20])

    def plain(mean):
        table = jax.scipy.stats.laplace.logpdf(Y[:20, None], mean, np.array([1.0, 2]))
        return jh.HMM(CHAIN, jh.Precomputed(2)).log_likelihood(table)

    mean = np.array([0.0, 3])
    jax.tree.map(assert_allclose, *(jax.jit(jax.value_and_grad(f))(mean) for f in (own, plain)))
    model = jh.HMM(CHAIN, WRAPPERS[wrapper](Peaked(mean, [1, 2])))
    density = stats.laplace.pdf(1.0, mean, [1, 2])
    assert_allclose(model.step(model.init(), 1.0)[1], density / density.sum())


@pytest.mark.slow
def test_a_replaced_density_is_fitted_and_refuses_what_came_with_the_old_one():
    fit = jh.fit_hmm(Y, family=Peaked([0, 0], [1, 1]))
    assert_allclose(fit.log_likelihood, fit.model.log_likelihood(Y))
    assert_allclose(fit.model.emission.sd, 1, atol=0.15)  # a Gaussian's would be 1.4
    with pytest.raises(ValueError, match="Peaked has no `sample`"):
        fit.model.sample(jax.random.key(0), 5)
    with pytest.raises(ValueError, match="Peaked has no `cdf`"):
        fit.model.residuals(Y)
    with pytest.raises(ValueError, match="need an autoregression"):
        fit.model.impulse_responses(2)


def test_a_subclass_may_keep_its_parent_s_sampler_by_naming_it():
    parent = jh.Gaussian([0, 4], [1, 2])
    own = as_subclass(parent, log_density=Peaked.log_density, sample=jh.Gaussian.sample)
    row = jax.random.key(0), 1, np.zeros((0, 1)), np.zeros(0)
    assert own.traits.can_sample and own.sample(*row) == parent.sample(*row)


def test_a_density_from_a_mixin_counts_as_replaced():
    class Flat:
        def log_density(self, y, lags, exog):
            return 0 * self.rate - 3

    class Own(Flat, jh.Poisson):
        pass

    assert_allclose(jh.HMM(CHAIN, Own([1, 2])).log_likelihood([1, 5]), -6)


def test_a_replaced_cdf_gives_the_residuals():
    def cdf(self, y, lags, exog):
        return jax.nn.sigmoid(y - self.mean)[:, None]

    model = jh.HMM(jh.MarkovChain([[1]]), as_subclass(jh.Gaussian([0], [1]), cdf=cdf))
    assert_allclose(np.ravel(model.residuals([2.0])), stats.norm.ppf(stats.logistic.cdf(2)))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("parent", [jh.Gaussian, jh.Gamma])
def test_a_replaced_m_step_is_the_one_that_is_taken(parent, wrapper):
    class Own(parent):
        def m_step(self, window, weights):
            return self.replace(mean=weights.sum(1))

    estimator = WRAPPERS[wrapper](Own([1, 2], [1, 1])).estimator(FitContext(floor=np.zeros(1)))
    window = Window.of(Rows(np.ones((3, 1))), np.zeros((0, 1)))
    moved = estimator.maximise(estimator.statistics(window, np.array([[1.0] * 3, [2] * 3])))
    assert estimator.uses_em and estimator.conjugate() is None
    assert_allclose(jax.tree.leaves(moved)[0], [3, 6])


def test_several_counts_with_a_replaced_density_cannot_be_inflated_together():
    own = as_subclass(jh.Poisson(np.ones((2, 2))), log_density=lambda self, *row: -self.rate)
    with pytest.raises(ValueError, match="together"):
        jh.ZeroInflated(own, np.full((2, 2), 0.1))


def test_a_garch_follows_a_replaced_recursion_and_refuses_a_replaced_density():
    class Still(jh.Garch):
        def next_state(self, state, y, exog):
            return state

    own = Still(omega=[0.1, 0.4], alpha=[0.1, 0.1], beta=[0.8, 0.8])
    y, plain = Y[:20], jh.HMM(CHAIN, jh.Gaussian([0, 0], [1, 2]))
    assert_allclose(
        jh.HMM(CHAIN, own).log_likelihood(y), plain.log_likelihood(np.r_[np.nan, y[1:]])
    )
    assert own.estimator().bounds()["alpha"][0] == 0
    with pytest.raises(TypeError, match="`given`"):
        as_subclass(own, log_density=Peaked.log_density)


def reversed_transitions(self, covariates):
    return super(type(self), self).log_transitions(covariates)[:, ::-1]


@pytest.mark.parametrize("name", ["markov", "covariate"])
def test_replaced_transitions_are_the_ones_that_verbs_and_their_gradients_use(name):
    parent = CHAINS[name]()
    own, emission = (
        as_subclass(parent, log_transitions=reversed_transitions),
        Peaked([0, 4], [1, 2]),
    )
    inputs = side_inputs(jh.HMM(parent, emission), 20)

    def swapped(chain):
        fields = {n: a[:, ::-1] for n, a in vars(chain).items() if a is not None}
        return assemble(type(parent), vars(chain) | fields)

    def value(chain):
        return jh.HMM(chain, emission).log_likelihood(Y[65:85], **inputs)

    assert_allclose(value(own), value(swapped(own)))
    found = (jax.jit(jax.grad(f))(own) for f in (value, lambda chain: value(swapped(chain))))
    jax.tree.map(assert_allclose, *found)
    assert own.estimator().conjugate() is None and own.long_run(np.zeros(1)) is None


def test_replaced_transitions_are_fitted():
    own = as_subclass(
        jh.MarkovChain([[0.3, 0.7], [0.7, 0.3]]), log_transitions=reversed_transitions
    )
    fit = jh.fit_hmm(Y, start=jh.HMM(own, Peaked([0, 4], [1, 1])))
    assert_allclose(fit.log_likelihood, fit.model.log_likelihood(Y))
    assert_allclose(np.diag(fit.model.chain.transition), 0.01, atol=0.01)
    with pytest.raises(AttributeError, match="replaces `log_transitions`"):
        fit.model.chain.expected_durations  # noqa: B018


def test_a_replaced_initial_distribution_takes_the_gradient_from_the_field():
    own = as_subclass(CHAIN, log_initial=lambda self, covariates: jnp.log(np.array([0.2, 0.8])))
    emission = jh.Gaussian([0, 4], [1, 2])
    value, slope = jax.value_and_grad(lambda c: jh.HMM(c, emission).log_likelihood(Y[:9]))(
        own.replace(initial=np.array([1.0, 0]))
    )
    assert_allclose(
        value, jh.HMM(jh.MarkovChain(MATRIX, [0.2, 0.8]), emission).log_likelihood(Y[:9])
    )
    assert not slope.initial.any() and own.estimator().conjugate() is None
