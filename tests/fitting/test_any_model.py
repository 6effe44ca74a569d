"""`fit` on a model of a user's own, checked against the EM of an `HMM` with its likelihood."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.own_model import Levels, Scales, as_hmm

import jaxhmm as jh
from jaxhmm.core.compiled import Sizes

STAYS = [[0.9, 0.1], [0.1, 0.9]]
GUESS = Levels(STAYS, [0.0, 1.0], 2.0)


def drawn(seed, rows=300, levels=(0, 3), scales=(1, 1)):
    rng = np.random.default_rng(seed)
    regimes = np.cumsum((rng.random(rows) > 0.94) * rng.integers(1, len(levels), rows))
    regimes %= len(levels)
    return regimes, np.take(levels, regimes) + np.take(scales, regimes) * rng.normal(size=rows)


Z, Y = drawn(0)


@functools.cache
def both():
    return jh.fit(GUESS, Y), jh.fit_hmm(Y, **as_hmm(GUESS))


def assert_same_estimates(own, hmm, **tolerance):
    assert_allclose(own.mean, hmm.emission.mean, **tolerance)
    assert_allclose(own.sd * np.ones(2), hmm.emission.sd, **tolerance)
    assert_allclose(own.transition, hmm.chain.transition, **tolerance)


def test_it_reaches_the_maximum_of_em_and_keeps_the_numbering():
    own, hmm = both()
    assert own.converged and type(own.model) is Levels
    assert_allclose(own.log_likelihood, hmm.log_likelihood, atol=1e-3)
    assert_allclose(own.log_likelihood, own.model.log_likelihood(Y), atol=1e-3)
    assert_same_estimates(own.model, hmm.model, atol=2e-3)
    assert (own.n_params, own.n_rows) == (5, 300)
    assert_allclose(own.bic, hmm.bic, atol=1e-2)
    assert_allclose(own.occupancy, np.bincount(Z), atol=8)


def test_standard_errors_and_the_summary_are_those_of_the_hmm():
    own, hmm = both()
    assert_same_estimates(own.standard_errors, hmm.standard_errors, rtol=0.01)
    assert_same_estimates(own.robust_standard_errors, hmm.robust_standard_errors, rtol=0.01)
    assert set(own.params) == {"mean[0]", "mean[1]", "sd", "transition[0, 1]", "transition[1, 0]"}
    text = own.summary()
    assert "Levels with 2 regimes" in text and "the same" in text
    assert f"({float(own.standard_errors.sd):.4g})" in text
    assert pickle.loads(pickle.dumps(own)).summary() == text


@pytest.mark.parametrize(("centre", "scale"), [(0, 1e-4), (5e3, 100), (-40, 1), (0, 1e5)])
def test_a_start_in_the_wrong_units_still_finds_the_maximum(centre, scale):
    found = jh.fit(GUESS, centre + scale * Y)
    assert found.converged
    assert_allclose(found.log_likelihood + 300 * np.log(scale), both()[1].log_likelihood, atol=0.01)


@pytest.mark.slow
def test_further_starts_find_a_use_for_a_regime_that_begins_far_from_every_row():
    far = Levels(STAYS, [1.0, 25.0], 2.0)
    assert_allclose(jh.fit(far, Y).log_likelihood, both()[1].log_likelihood, atol=1e-3)
    assert jh.fit(far, Y, n_starts=1).log_likelihood < both()[1].log_likelihood - 50


@pytest.mark.slow
def test_three_regimes_with_their_own_noise_reach_the_best_of_em():
    start = Scales(np.full((3, 3), 0.05) + 0.85 * np.eye(3), [0.0, 0.1, 0.2], [1.0, 1, 1])
    for seed in range(4):
        _, y = drawn(seed, 400, (0, 2, 7), (0.5, 1, 2))
        found, best = jh.fit(start, y), jh.fit_hmm(y, n_starts=32, **as_hmm(start))
        assert found.converged
        assert found.log_likelihood > best.log_likelihood - 0.01


def test_a_regime_that_shrinks_onto_one_row_is_no_maximum():
    start = Scales(STAYS, [1.5, Y.max()], [2.0, 1e-3])
    stuck = jh.fit(start, Y, n_starts=1, fixed=["mean"])
    assert not stuck.converged
    assert [notice.kind for notice in stuck.notices] == ["collapsed"]
    found = jh.fit(start, Y)
    assert found.converged
    assert_allclose(np.sort(found.model.mean), [0, 3], atol=0.25)


@pytest.mark.slow
def test_fixed_tied_labels_gaps_and_lists_act_as_they_do_on_an_hmm():
    y = np.where(np.arange(300) % 11 == 3, np.nan, Y)
    inputs = {"labels": [np.where(np.arange(200) < 20, Z[:200], -1), np.full(100, -1)]}
    series, options = [y[:200], y[200:]], as_hmm(GUESS)
    stays = [("transition[0, 0]", "transition[1, 1]")]
    own = jh.fit(GUESS, series, fixed={"mean[0]": 0.2}, tied=stays, **inputs)
    options["fixed"] = {"chain.initial": 0.5, "emission.mean[0]": 0.2}
    hmm = jh.fit_hmm(series, tied=[[f"chain.{name}" for name in stays[0]]], **options, **inputs)
    assert own.converged and own.n_params == hmm.n_params == 3 and own.n_rows == hmm.n_rows
    assert_same_estimates(own.model, hmm.model, atol=2e-3)
    assert own.model.mean[0] == np.float32(0.2) and own.standard_errors.mean[0] == 0


@pytest.mark.slow
def test_a_prior_is_the_same_imaginary_data_as_an_hmms(float64):
    prior, start = jh.Prior(3, 40), Scales(STAYS, [0.0, 1.0], [2.0, 2.0])
    own = jh.fit(start, Y, prior=prior, n_starts=1)

    def log_posterior(model):
        rows = jax.scipy.stats.norm.logpdf(Y[:, None], model.mean, model.sd).sum() * 3 / 300
        moves = jnp.sum((1.5 + 40 * np.eye(2)) * jnp.log(model.transition))
        return model.log_likelihood(Y) + rows + moves

    expected = jh.tune(start, lambda model: -log_posterior(model)).model
    jax.tree.map(functools.partial(assert_allclose, atol=1e-3), own.model, expected)
    assert_allclose(own.history[-1], log_posterior(own.model), atol=1e-6)
    assert_allclose(own.log_likelihood, own.model.log_likelihood(Y), atol=1e-6)


@pytest.mark.slow
def test_a_batch_and_a_traced_fit_give_the_plain_calls_answers():
    batch = np.stack([Y, drawn(1)[1], np.full(300, np.nan)])[..., None]
    plain = [jh.fit(GUESS, y).model.mean for y in batch[:2]]
    for fits in (jh.fit(GUESS, batch, pool=False), jax.vmap(lambda y: jh.fit(GUESS, y))(batch)):
        assert_array_equal(fits.converged, [True, True, False])
        assert_allclose(fits.model.mean[:2], plain, atol=0.01)


@pytest.mark.slow
def test_an_hmm_gets_further_starts_that_keep_its_numbering():
    start = jh.HMM(jh.MarkovChain(STAYS), jh.Gaussian([40.0, 1.0], [1.0, 1.0]))
    found, best = jh.fit(start, Y), jh.fit_hmm(Y)
    assert_allclose(found.log_likelihood, best.log_likelihood, atol=1e-3)
    swapped = jh.fit(best.model.renumbered([1, 0]), Y)
    assert_allclose(swapped.model.emission.mean[::-1], best.model.emission.mean, atol=1e-3)


class OwnEngine(jh.HMM):
    """The fit cannot know what its engine does."""

    def engine(self, hint):
        return super().engine(hint)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e5])
def test_many_parameters_reach_the_maximum_of_em_in_any_unit(scale):
    y = scale * (Z[:, None] + np.random.default_rng(0).normal(size=(300, 13)))
    means = scale * np.repeat([[0.3], [0.6]], 13, 1)
    blocks = jh.MarkovChain(STAYS), jh.Gaussian(means, np.full((2, 13), 2.0 * scale))
    own, hmm = (jh.fit(kind(*blocks), y, n_starts=1) for kind in (OwnEngine, jh.HMM))
    assert own.converged
    assert_allclose(own.log_likelihood, hmm.log_likelihood, atol=0.02)


@pytest.mark.slow
def test_a_traced_fit_climbs_from_a_start_in_the_wrong_units():
    start, y = Levels(STAYS, [-1.0, 1.0], 1.0), 1e3 * (Y - 1.5)
    found = jax.jit(lambda y: jh.fit(start, y, n_starts=1))(y)
    assert found.converged
    assert_allclose(found.log_likelihood + 300 * np.log(1e3), both()[1].log_likelihood, atol=0.02)


class Wrapper(jh.Model):
    """It holds the library's blocks, and builds on their engine."""

    hmm: jh.HMM

    def engine(self, hint):
        return self.hmm.engine(self.hmm.hint())

    def sizes(self):
        return Sizes(2, 1, covariates=1)

    @property
    def batch_shape(self):
        return self.hmm.batch_shape


@pytest.mark.slow
def test_the_blocks_inside_a_model_keep_their_references_and_their_words():
    x = np.random.default_rng(1).normal(size=(300, 1))
    chain = jh.CovariateChain([[0, -2.0], [-2.0, 0]], np.zeros((2, 2, 1)))
    inner = jh.HMM(chain, jh.Gaussian([0.0, 1.0], [1.0, 1.0]))
    own, hmm = (jh.fit(m, Y, covariates=x, n_starts=1) for m in (Wrapper(inner), inner))
    assert own.converged and own.n_params == hmm.n_params
    assert_allclose(own.log_likelihood, hmm.log_likelihood, atol=1e-3)
    assert_allclose(own.standard_errors.hmm.chain.effects, hmm.standard_errors.chain.effects, 0.02)
    assert "Expected duration at mean covariates" in own.summary()


@pytest.mark.slow
def test_its_posterior_lies_about_the_maximum_with_the_spread_of_its_standard_errors():
    own, drawn = both()[0], jh.fit_bayes(Y, start=GUESS, n_draws=500)
    assert drawn.converged and drawn.sampler == "NUTS"
    assert_allclose(drawn.model.mean, own.model.mean, atol=0.03)
    assert_allclose(drawn.draws.mean.std(0), own.standard_errors.mean, rtol=0.15)
    assert_allclose(drawn.draws.sd.std(), own.standard_errors.sd, rtol=0.15)
    assert_allclose(drawn.probs, own.model.smooth(Y).probs, atol=0.1)
    assert "Posterior medians" in drawn.summary()


@pytest.mark.slow
def test_a_backtest_refits_it_as_it_does_the_hmm():
    options = {"min_train": 150, "refit_every": 50}
    own = jh.walk_forward(Y, start=GUESS, **options)
    hmm = jh.walk_forward(Y, **options, **as_hmm(GUESS))
    assert_allclose(own.probs[150:], hmm.probs[150:], atol=5e-3)
    assert_array_equal(own.fitted_at, hmm.fitted_at)
    assert_allclose(own.log_likelihood, hmm.log_likelihood, atol=0.02)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jh.fit(jh.Gaussian([0, 1], 1), Y), "`model` must be a model .* not a Gaussian"),
        (lambda: jh.fit(Y, GUESS), "`model` must be a model"),
        (lambda: jh.fit(GUESS, np.c_[Y, Y]), "2 .*1"),
        (lambda: jh.fit(GUESS, Y, fixed=["level"]), "no parameter 'level'"),
        (lambda: jh.fit(GUESS, Y, n_starts=1, key=jax.random.key(0)), "`key` draws the starts"),
        (lambda: jh.fit(GUESS, Y[:3]), "too few"),
        (lambda: jh.fit(GUESS, np.r_[Y, np.inf]), "Row 300 .* infinite"),
        (lambda: jh.fit_bayes(Y, order=1, start=GUESS), "`order` cannot apply"),
    ],
)
def test_bad_input_is_refused_by_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        call()
