"""A family that is defined outside the package gets all that a built-in one does."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.blocks import MATRIX, Laplace

import jaxhmm as jh

CENTRES, SCALES = np.array([-6.0, 0, 3, 12]), np.array([1, 0.4, 0.8, 2])
CHAIN = jh.MarkovChain(0.92 * np.eye(4) + 0.02)
Z = np.repeat([0, 1, 0, 1], 75)


def four_regimes(scale=1.0, shift=0.0):
    truth = jh.HMM(CHAIN, Laplace(CENTRES * scale + shift, SCALES * scale))
    return truth, np.asarray(truth.sample(jax.random.key(0), 1000)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e3, 1e5), (1e-4, 0)])
def test_a_density_alone_fits_four_regimes_from_a_template_of_zeros(scale, shift):
    truth, y = four_regimes(scale, shift)
    fit = jh.fit_hmm(y, family=Laplace(np.zeros(4), np.ones(4)), sort_by="level")
    assert fit.converged
    assert 0 < fit.log_likelihood - truth.log_likelihood(y) < 2 * fit.n_params
    assert_allclose((fit.model.emission.centre - shift) / scale, CENTRES, atol=0.4)
    # A Laplace regime of n rows knows its centre and its scale to scale / sqrt(n).
    errors, known = fit.standard_errors.emission, SCALES * scale / np.sqrt(fit.occupancy)
    assert_allclose(errors.scale, known, rtol=0.3)
    assert_allclose(errors.centre, known, rtol=0.5)
    assert f"{errors.scale[2]:.4g}" in fit.summary()


def two_regimes():
    return 4 * Z + np.random.default_rng(0).laplace(size=300) * (1 + Z)


def test_what_does_not_switch_is_shared_and_counted_once():
    fit = jh.fit_hmm(two_regimes(), family=Laplace([0, 0], [1, 1]), switching=["level"])
    assert (np.ptp(fit.model.emission.scale), fit.n_params) == (0, 5)
    assert_allclose(fit.model.emission.centre, [0, 4], atol=0.4)


class Waiting(jh.Emission):
    rate: jax.Array = jh.parameter(jh.positive)

    def log_density(self, y, lags, exog):
        return jnp.log(self.rate) - self.rate * y


class WaitingByEM(Waiting):
    def m_step(self, window, weights):
        return self.replace(rate=weights.sum(1) / (weights @ window.y[0]))


def test_an_m_step_is_used_and_leads_to_the_same_maximum(float64):
    y = np.random.default_rng(0).exponential(np.where(Z, 900.0, 100.0))
    start = jh.HMM(jh.MarkovChain(MATRIX, [0.5, 0.5]), WaitingByEM([1 / 50, 1 / 2000]))
    weights = np.asarray(start.smooth(y).probs)
    one_step = jh.fit_hmm(y, start=start, max_iter=2).model.emission.rate
    assert_allclose(one_step, weights.sum(0) / (y @ weights), rtol=1e-9)
    plain, by_em = (jh.fit_hmm(y, family=kind([1, 1])) for kind in (Waiting, WaitingByEM))
    assert_allclose(by_em.model.emission.rate, plain.model.emission.rate, rtol=1e-3)
    assert_allclose(plain.model.emission.rate, [1 / 100, 1 / 900], rtol=0.2)
    with pytest.raises(jh.InputError, match="nothing to differ in"):
        jh.fit_hmm(y, family=Waiting([1, 1]), switching=["level"])


@pytest.mark.slow
def test_a_subclass_of_a_built_in_family_keeps_its_em_and_may_replace_its_density():
    class Renamed(jh.Gaussian):
        pass

    class Doubled(jh.Gaussian):
        def log_table(self, window):
            return super().log_table(window._replace(y=window.y / 2)) - np.log(2) * window.usable

    y = two_regimes()
    plain, renamed = jh.fit_hmm(y), jh.fit_hmm(y, family=Renamed([0, 0], [1, 1]))
    assert_array_equal(renamed.history, plain.history)
    doubled = jh.fit_hmm(y, start=jh.HMM(plain.model.chain, Doubled([0, 3], [1, 1])))
    assert_allclose(2 * doubled.model.emission.mean, plain.model.emission.mean, atol=1e-2)


@pytest.mark.slow
def test_an_own_family_walks_forward():
    live = jh.walk_forward(two_regimes(), 200, 50, family=Laplace([0, 0], [1, 1]))
    assert np.mean(np.asarray(live.regimes)[200:] == Z[200:]) > 0.9


class Sticky(jh.Chain):
    """Two regimes that are left equally often."""

    odds: jax.Array = jh.parameter(jh.positive)
    n_regimes, batch_shape = 2, ()

    def log_transitions(self, covariates):
        return jnp.log(jnp.where(np.eye(2), self.odds, 1) / (1 + self.odds))[..., None]

    def log_initial(self, covariates):
        return jnp.log(jnp.full(2, 0.5))

    def renumbered(self, order):
        return self


@pytest.mark.slow
def test_an_own_chain_reaches_the_maximum_of_the_tied_markov_chain():
    y, stays = two_regimes(), [("chain.transition[0, 0]", "chain.transition[1, 1]")]
    own = jh.fit_hmm(y, start=jh.HMM(Sticky(3.0), jh.Gaussian([0, 3], [1, 1])))
    tied = jh.fit_hmm(y, tied=stays)
    assert_allclose(own.log_likelihood, tied.log_likelihood, atol=1e-3)
    assert own.n_params == tied.n_params == len(tied.params) == 5
    odds, error = own.model.chain.odds, own.standard_errors.chain.odds
    assert_allclose(tied.standard_errors.chain.transition, error / (1 + odds) ** 2, rtol=0.02)
    assert "odds" in own.summary()


def test_an_own_optimiser_stays_inside_the_constraints():
    y, model = two_regimes(), jh.HMM(jh.MarkovChain(MATRIX), jh.Gaussian([0, 3], [1, 1]))
    free, rebuild = jh.unconstrained(model)
    adam = optax.adam(0.1)

    def step(carry, _):
        slope = jax.grad(lambda free: -rebuild(free).log_likelihood(y))(carry[0])
        change, state = adam.update(slope, carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    found = rebuild(jax.lax.scan(step, (free, adam.init(free)), length=300)[0][0])
    assert_allclose(found.log_likelihood(y), jh.fit_hmm(y).log_likelihood, atol=0.01)


def test_no_fitting_module_asks_for_a_blocks_type_or_spells_a_fields_path():
    blocks, pending = set(), [jh.Chain, jh.Emission]
    [getattr(jh, name) for name in jh.__all__]
    while pending:
        found = pending.pop().__subclasses__()
        blocks |= {kind.__name__ for kind in found}
        pending += found
    package = Path(jh.__file__).parent
    for path in [*package.glob("fitting/**/*.py"), *package.glob("evaluation/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                head, _, field = node.value.partition(".")
                assert not (head in ("chain", "emission") and field.isidentifier()), path
            if isinstance(node, ast.Call | ast.Compare | ast.MatchClass):
                text = ast.unparse(node)
                if isinstance(node, ast.MatchClass) or text.startswith(
                    ("isinstance(", "issubclass(", "type(")
                ):
                    named = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
                    assert not named & blocks, f"{path}: {text}"


def test_a_chain_is_fitted_to_a_table_of_log_likelihoods():
    table = np.where(np.eye(2, dtype=bool)[Z], 0, -np.inf)
    fit = jh.fit_hmm(table, start=jh.HMM(jh.MarkovChain(MATRIX, [0.5, 0.5]), jh.Precomputed(2)))
    assert_allclose(fit.model.chain.transition[:, 1], [2 / 150, 148 / 149], rtol=1e-3)
    assert (fit.n_params, fit.notices) == (3, ())


def test_an_own_family_may_hold_integers_and_functions():
    class Picked(jh.Emission):
        centres: jax.Array = jh.parameter()
        places: jax.Array
        shape: object

        def log_density(self, y, lags, exog):
            return self.shape(y - self.centres[self.places])

    emission = Picked([3.0, 1.0], jnp.array([1, 0]), jax.scipy.stats.norm.logpdf)
    y = 4 * Z + np.random.default_rng(0).normal(size=300)
    fit = jh.fit_hmm(y, start=jh.HMM(jh.MarkovChain(MATRIX), emission))
    assert_allclose(fit.model.emission.centres, [y[Z == 1].mean(), y[Z == 0].mean()], atol=0.02)
