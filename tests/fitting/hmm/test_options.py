"""Priors, ties, control of the search, comparisons, and options that cannot take effect."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from support.blocks import EMISSIONS, MATRIX, Laplace, side_inputs

import jaxhmm as jh

Z = np.repeat([0, 1, 0, 1], 75)
Y = 4 * Z + np.random.default_rng(0).normal(size=300)
START = jh.HMM(jh.MarkovChain(MATRIX), jh.Gaussian([0, 1], [1, 1]))


def forward(transition, mean, sd, y):
    """The log-likelihood, from the stationary distribution, in plain NumPy."""
    probs, total = np.linalg.matrix_power(transition, 2**14)[0], 0
    for density in stats.norm.pdf(y[:, None], mean, sd):
        total += np.log(probs @ density)
        probs = probs * density / (probs @ density) @ transition
    return total


@pytest.mark.slow
def test_a_prior_is_imaginary_rows_and_stays(float64):
    y, strength, stickiness = Y[50:130], 3, 20

    def loss(free):
        stay, mean, sd = 1 / (1 + np.exp(-free[:2])), free[2:4], np.exp(free[4:])
        transition = np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        rows = strength * stats.norm.logpdf(y[:, None], mean, sd).mean(0).sum()
        chain = strength / 2 * np.log(transition).sum() + stickiness * np.log(stay).sum()
        return -forward(transition, mean, sd, y) - rows - chain

    best = optimize.minimize(loss, [3, 3, 0, 4, 0, 0])
    fit = jh.fit_hmm(y, prior=jh.Prior(strength, stickiness))
    found = fit.model.chain.transition, fit.model.emission.mean, fit.model.emission.sd
    assert_allclose(fit.history[-1], -best.fun, atol=1e-4)
    assert_allclose(found[1], best.x[2:4], atol=2e-3)
    assert_allclose(fit.log_likelihood, forward(*map(np.asarray, found), y), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_with_a_prior_spare_regimes_go_unused(seed):
    y = 4 * Z + np.random.default_rng(seed).normal(size=300)
    fit = jh.fit_hmm(y, 5, prior=jh.Prior())
    assert_allclose(np.sort(fit.occupancy)[-2:], 150, atol=10)
    assert "all but unused" in fit.summary()


@pytest.mark.slow
def test_a_weak_prior_carries_regimes_with_fewer_rows_than_parameters():
    rng = np.random.default_rng(0)
    regimes = np.repeat([0, 1, 2, 0, 1], [30, 30, 6, 30, 30])
    y = 6 * rng.normal(size=(3, 12))[regimes] + rng.normal(size=(126, 12))
    fit = jh.fit_hmm(y, 3)
    assert_allclose(np.sort(fit.occupancy), [6, 60, 60], atol=0.01)
    assert "a weak prior holds" in fit.summary()


@pytest.mark.slow
def test_ties_hold_across_parameters_and_units_and_count_by_rank(float64):
    rng, regimes = np.random.default_rng(0), np.arange(300) // 25 % 3
    y = np.column_stack([4 * regimes + rng.normal(size=300), 50 + 1.2 * rng.normal(size=300)])
    stays = tuple(f"chain.transition[{k}, {k}]" for k in range(3))
    leaves = tuple(f"chain.transition[{i}, {j}]" for i in range(3) for j in range(3) if i != j)
    tied = [stays, leaves, ("emission.sd[:, 0]", "emission.sd[:, 1]"), "emission.mean[:, 1]"]
    fit = jh.fit_hmm(y, 3, covariance="diagonal", tied=tied)
    assert fit.n_params == len(fit.params) == 1 + 3 + 4

    def built(free):
        leave = 1 / (2 + np.exp(free[0]))
        mean = np.column_stack([free[1:4], np.full(3, free[4])])
        emission = jh.Gaussian(mean, np.exp(free[5:, None]) * np.ones(2))
        return jh.HMM(jh.MarkovChain(leave + (1 - 3 * leave) * np.eye(3)), emission)

    best = optimize.minimize(lambda free: -built(free).log_likelihood(y), [4, 0, 4, 8, 50, 0, 0, 0])
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-3)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-3), fit.model, built(best.x))
    assert np.isfinite(fit.covariance()).all()


@pytest.mark.slow
def test_max_iter_and_tol_end_a_run_and_the_history_shows_it():
    whole, short = jh.fit_hmm(Y, start=START), jh.fit_hmm(Y, start=START, max_iter=3)
    loose = jh.fit_hmm(Y, start=START, tol=10.0)
    assert (len(short.history), bool(short.converged)) == (3, False)
    assert len(loose.history) < len(whole.history)
    assert_allclose(
        whole.history[np.array([0, -1])], [START.log_likelihood(Y), whole.log_likelihood], rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("emission", ["diagonal", "student_vector", "regression", "mixture"])
def test_em_steps_alone_climb_most_of_the_way(emission, float64):
    truth = jh.HMM(jh.MarkovChain(MATRIX, [0.5, 0.5]), EMISSIONS[emission]())
    inputs, rng = side_inputs(truth, 150), np.random.default_rng(0)
    y = np.array(truth.sample(jax.random.key(0), 150, **inputs)[1])
    y[rng.random(y.shape) < 0.1] = np.nan
    start = truth.replace(chain=jh.MarkovChain([[0.5, 0.5], [0.6, 0.4]], [0.5, 0.5]))
    fit = jh.fit_hmm(y, start=start, **inputs)
    gains = np.diff(fit.history[:4])  # a step that lost would have been refused, and gain 0
    assert gains.min() > 0
    assert gains.sum() > 3
    assert_allclose(fit.model.log_likelihood(y, **inputs), fit.log_likelihood, rtol=1e-9)


@pytest.mark.slow
def test_more_starts_escape_a_bad_start_and_keep_its_numbering():
    y = 4 * (np.arange(300) // 25 % 3) ** 2 + np.random.default_rng(0).normal(size=300)
    start = jh.HMM(jh.MarkovChain(0.7 * np.eye(3) + 0.1), jh.Gaussian([17, 15, 2], [1, 1, 2]))
    alone, more = jh.fit_hmm(y, start=start), jh.fit_hmm(y, start=start, n_starts=20)
    assert more.log_likelihood > alone.log_likelihood + 50
    assert_allclose(np.sort(more.model.emission.mean), [0, 4, 16], atol=0.3)
    assert more.model.emission.mean[2] < 5


@pytest.mark.slow
@pytest.mark.parametrize("as_list", [False, True])
def test_cross_validation_picks_the_true_number_of_regimes(as_list):
    y = (
        np.split(np.resize(Z, 600) * 3 + np.random.default_rng(1).normal(size=600), 6)
        if as_list
        else Y
    )
    comparison = jh.compare_hmms(y, (1, 2), criterion="cv")
    assert comparison.best is comparison.fits[2, 0]
    assert "best held out" in comparison.summary().splitlines()[2]
    # One Gaussian has a closed form, so its held-out score can be had without the library.
    flat = np.concatenate(y) if as_list else y
    folds = np.arange(600) // 100 % 5 if as_list else np.arange(300) // 60
    each = [(flat[folds == f], flat[folds != f]) for f in range(5)]
    expected = sum(stats.norm.logpdf(held, rest.mean(), rest.std()).sum() for held, rest in each)
    assert_allclose(comparison.held_out[1, 0], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_summary_sets_regimes_side_by_side_and_names_what_it_shows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rate": Y, "gap": rng.normal(size=300), "rain": rng.normal(size=300)})
    inputs = {"exog": table[["gap"]], "covariates": table[["rain"]]}
    fit = jh.fit_hmm(table[["rate"]], family="student", switching=["level", "exog"], **inputs)
    lines = {line.split("  ")[0]: line for line in fit.summary().splitlines()}
    assert {"gap", "scale", "rain on log-odds of next 1"} <= lines.keys()
    assert "sd" not in lines
    assert "sorted by the level of rate" in fit.summary()
    assert "the same" in lines["scale"]
    assert all(f"{value:.6g}" in lines["intercept"] for value in fit.estimates[2])
    assert lines["log-odds of next 1"].count("(") == 1  # staying is the reference


def test_a_grid_of_covariates_gives_a_chain_for_each():
    chain = jh.CovariateChain([[0, -2], [-1, 0]], [[[0], [1]], [[0], [0]]])
    grid = np.linspace(-2, 2, 5)
    for shaped in (grid, grid[:, None]):
        assert_allclose(chain.at(shaped).transition[:, 0, 1], 1 / (1 + np.exp(2 - grid)), rtol=1e-5)
    assert chain.at([0.5]).stationary.shape == (2,)
    with pytest.raises(jh.InputError, match="takes 2 on the last axis"):
        jh.CovariateChain(np.zeros((2, 2)), np.zeros((2, 2, 2))).at(grid)


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"n_components": 3}, "n_components"),
        ({"n_symbols": 3}, "n_symbols"),
        ({"family": "poisson", "order": 1}, "order"),
        ({"family": "poisson", "covariance": "full"}, "covariance"),
        ({"family": "mixture", "form": "hamilton"}, "form"),
        ({"family": "mixture", "exog": Y}, "exog"),
        ({"form": "hamilton", "order": 1, "exog": Y}, "exog"),
        ({"family": Laplace([0, 0], [1, 1]), "order": 1}, "order"),
        ({"family": Laplace([0, 0], [1, 1]), "n_regimes": 3}, "n_regimes"),
        ({"family": ["gaussian", "poisson"]}, "family"),
        ({"start": START, "family": "student"}, "family"),
        ({"start": START, "n_components": 2}, "n_components"),
        ({"start": START, "sort_by": "level"}, "sort_by"),
        ({"switching": ["ar"]}, "switching"),
        ({"tied": ["emission.sd[0]", "emission.sd[1]"]}, "tied"),
        ({"tied": [("emission.sd[0]", "emission.sd[1]")], "switching": ["level"]}, "tied"),
        ({"start": START, "key": jax.random.key(0)}, "key"),
        ({"prior": 1.0}, "prior"),
        ({"tol": -1}, "tol"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused_by_name(options, argument):
    with pytest.raises(jh.InputError) as caught:
        jh.fit_hmm(np.round(np.abs(Y)), **options)
    assert caught.value.argument == argument
