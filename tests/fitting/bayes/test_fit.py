"""`fit_bayes` as its users call it. Most fits have one shape, so that they share programs."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxhmm as jh
from jaxhmm.fitting.bayes import mixing

TRUTH = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.2, 0.8]]), jh.Gaussian([0, 4], [1, 1.5]))


def simulated(seed, rows=120, regimes=2):
    rng = np.random.default_rng(seed)
    path = np.cumsum(rng.random(rows) < 0.1) % regimes
    return path, 4.0 * path + rng.normal(size=rows)


@pytest.fixture(scope="module")
def y():
    return simulated(0)[1]


@pytest.fixture(scope="module")
def fit(y):
    return jh.fit_bayes(y, 2)


@pytest.mark.slow
def test_a_tiny_posterior_matches_enumeration_and_quadrature():
    y, strength, stickiness = np.array([0.1, -0.6, 0.4, 3.1, 2.2, 2.8, 0.9]), 0.5, 1.0
    nodes, sizes = np.polynomial.legendre.leggauss(60)
    a, b = np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2)  # the chances of leaving each regime
    each = (1 + strength) / 2
    chain = (
        np.outer(sizes, sizes)
        * (a * b) ** (each - 1)
        * ((1 - a) * (1 - b)) ** (each - 1 + stickiness)
    )
    mean, log_sd = np.meshgrid(np.linspace(-25, 28, 700), np.linspace(-2.5, 3.5, 100))
    sd = np.exp(log_sd)
    prior = stats.invgamma.pdf(sd**2, 1 + strength / 2, scale=1.5 * strength * y.var()) * sd**2
    prior *= stats.norm.pdf(mean, y.mean(), sd / np.sqrt(strength))
    densities, transition = (
        stats.norm.pdf(y[:, None, None], mean, sd),
        np.array([[1 - a, a], [b, 1 - b]]),
    )
    sums = np.zeros(4)
    for path in map(np.array, itertools.product((0, 1), repeat=len(y))):
        moves = chain * (b, a)[path[0]] / (a + b) * transition[path[:-1], path[1:]].prod(0)
        emitted = [prior * densities[path == k].prod(0) for k in (0, 1)]
        expected = [
            np.average(2 - a - b, weights=moves),
            sum(np.average(np.tanh(mean), weights=own) for own in emitted),
            sum(np.average(log_sd, weights=own) for own in emitted),
        ]
        sums += moves.sum() * emitted[0].sum() * emitted[1].sum() * np.array([1, *expected])

    draws = jh.fit_bayes(y, 2, prior=jh.Prior(strength, stickiness)).draws
    found = [
        np.trace(draws.chain.transition, axis1=1, axis2=2),
        np.tanh(draws.emission.mean).sum(1),
        np.log(draws.emission.sd).sum(1),
    ]
    for own, exact in zip(found, sums[1:] / sums[0], strict=True):
        error = own.std() / np.sqrt(mixing.r_hat_and_ess(own.reshape(4, -1))[1])
        assert error < 0.025
        assert abs(own.mean() - exact) < 4 * error


def test_with_clear_regimes_the_posterior_is_near_the_maximum_and_its_errors(y, fit):
    best = jh.fit_hmm(y, 2)
    assert fit.converged and fit.sampler == "Gibbs" and not fit.notices
    assert fit.draws.batch_shape == (4000,) and fit.n_regimes_probs.tolist() == [0, 0, 1]
    for name in ("mean", "sd"):
        estimate, error = (getattr(a.emission, name) for a in (best.model, best.standard_errors))
        low, high = fit.interval(f"emission.{name}", 0.9)
        assert (np.abs(getattr(fit.model.emission, name) - estimate) < error / 2).all()
        np.testing.assert_allclose(high - low, 2 * 1.645 * error, rtol=0.15)
    np.testing.assert_allclose(fit.log_likelihood, fit.model.log_likelihood(y), rtol=1e-6)


def test_the_draws_follow_a_change_of_units_and_of_key(y, fit):
    other = jh.fit_bayes(1e-6 * y + 3e-5, 2)
    np.testing.assert_allclose(other.draws.emission.sd, 1e-6 * fit.draws.emission.sd, rtol=1e-4)
    np.testing.assert_allclose(other.probs, fit.probs, atol=1e-4)
    means = [
        jh.fit_bayes(y, 2, key=k(1)).draws.emission.mean
        for k in (jax.random.key, jax.random.PRNGKey)
    ]
    np.testing.assert_array_equal(*means)
    assert (means[0] != fit.draws.emission.mean).mean() > 0.99


def test_regimes_that_swap_their_numbers_are_matched():
    y = np.array([0.1, -0.2, 0.2, 3.0, 3.3, 2.8])
    fit = jh.fit_bayes(y, 2, prior=jh.Prior(0.5))
    means = np.asarray(fit.draws.emission.mean)
    # Unmatched, each regime would be the higher one half of the time.
    assert np.mean(means[:, 0] < means[:, 1]) > 0.75
    assert fit.probs[0, 0] > 0.6 and fit.probs[-1, 1] > 0.6


@pytest.mark.slow
def test_labels_keep_their_numbers():
    path, y = simulated(1)
    fit = jh.fit_bayes(y, 2, labels=np.where(np.arange(len(y)) % 9, -1, 1 - path), n_draws=1000)
    assert fit.model.emission.mean[0] > 3 > fit.model.emission.mean[1]
    np.testing.assert_allclose(fit.probs[::9, 0], path[::9], atol=1e-6)


@pytest.mark.slow
def test_probabilities_are_the_mean_over_the_draws_within_their_band(y, fit):
    transition, mean, sd = (np.asarray(a, float) for a in jax.tree.leaves(fit.draws))
    evidence = stats.norm.pdf(y[:, None, None], mean, sd)
    leaving = transition[:, [1, 0], [0, 1]]
    forward, backward = [leaving * evidence[0]], [np.ones_like(mean)]
    for t in range(1, len(y)):
        forward.append(np.einsum("ni,nij->nj", forward[-1], transition) * evidence[t])
        backward.insert(0, np.einsum("nij,nj->ni", transition, backward[0] * evidence[-t]))
    filtered, smoothed = np.array(forward), np.array(forward) * backward
    filtered, smoothed = (a / a.sum(2, keepdims=True) for a in (filtered, smoothed))
    np.testing.assert_allclose(fit.probs, smoothed.mean(1), atol=0.025)
    np.testing.assert_allclose(fit.filter(y).probs, filtered.mean(1), atol=0.025)
    result, band = fit.smooth(), np.quantile(smoothed, [0.05, 0.95], 1)
    np.testing.assert_allclose((result.low, result.high), band, atol=0.07)
    np.testing.assert_array_equal(fit.interval("probs"), (result.low, result.high))

    ahead, predicted = fit.forecast(3), np.einsum("ni,nij->nj", filtered[-1], transition)
    np.testing.assert_allclose(ahead.probs[0], predicted.mean(0), atol=0.01)
    centre = np.sum(predicted * mean, 1).mean()
    variance = np.sum(predicted * (sd**2 + (mean - centre) ** 2), 1).mean()
    np.testing.assert_allclose((ahead.mean[0, 0], ahead.variance[0, 0]), (centre, variance), 0.04)
    below = predicted * special.ndtr((float(ahead.quantiles(0.1)[0, 0]) - mean) / sd)
    assert below.sum(1).mean() == pytest.approx(0.1, abs=0.015)


def test_too_few_draws_do_not_converge_and_say_what_to_do(y):
    short = jh.fit_bayes(y, 2, n_draws=10)
    assert not short.converged and "`n_draws=1000`" in short.notices[0]
    assert "n_draws" in short.summary() and "maximum" not in short.summary()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_gets_the_chains_and_agrees_on_how_they_mix(fit):
    arviz = pytest.importorskip("arviz")
    posterior = fit.to_arviz().posterior
    assert posterior["emission.mean"].dims == ("chain", "draw", "regime")
    np.testing.assert_array_equal(posterior["emission.sd"][1, 0], fit.draws.emission.sd[1000])
    r_hat, ess = fit.diagnostics("chain.transition")
    np.testing.assert_allclose(r_hat, arviz.rhat(posterior)["chain.transition"], rtol=1e-4)
    np.testing.assert_allclose(ess, arviz.ess(posterior)["chain.transition"], rtol=0.02)
    assert fit.r_hat >= r_hat.max() - 1e-4 and fit.ess <= ess.min() + 1

    # Slow chains that disagree, with ties.
    slow = np.random.default_rng(0).normal(size=(3, 201)).cumsum(1).round()
    np.testing.assert_allclose(
        mixing.r_hat_and_ess(slow), (arviz.rhat(slow), arviz.ess(slow)), 0.05
    )


def test_a_saved_fit_keeps_its_draws(fit, tmp_path):
    jh.save(tmp_path / "fit", fit)
    loaded = jh.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.draws.emission.mean, fit.draws.emission.mean)
    np.testing.assert_allclose(loaded.probs, fit.probs, atol=1e-6)
    np.testing.assert_allclose(loaded.forecast(3).mean, fit.forecast(3).mean, rtol=1e-5)
    assert loaded.summary() == fit.summary() and "Expected duration" in fit.summary()


@pytest.mark.slow
def test_a_list_with_gaps_regressors_and_mixed_families_is_fitted_by_gibbs_sampling():
    rng, ys, xs, paths = np.random.default_rng(0), [], [], []
    for seed, rows in enumerate((100, 90, 110)):
        (path, level), x = simulated(seed, rows), rng.normal(50, 10, rows)
        y = np.stack([level + 0.2 * x, rng.random(rows) < 0.1 + 0.7 * path], 1)
        y[rng.random(y.shape) < 0.1] = np.nan
        ys.append(y), xs.append(x), paths.append(path)
    family = ["gaussian", jh.Bernoulli([0.5, 0.5])]
    fit = jh.fit_bayes(ys, family=family, exog=xs, initial="free", n_draws=250)
    assert fit.converged and fit.sampler == "Gibbs"
    for name, truth in (
        ("emission.parts[0].exog", [[0.2], [0.2]]),
        ("emission.parts[1].probs", [0.1, 0.8]),
    ):
        low, high = fit.interval(name, 0.995)
        assert (
            (low < np.array(truth)).all()
            and (high > np.array(truth)).all()
            and (high - low < 0.3).all()
        )
    assert all(np.mean(p.argmax(1) == own) > 0.95 for p, own in zip(fit.probs, paths, strict=True))


def test_a_restricted_model_is_drawn_by_nuts_and_obeys_its_restrictions(y):
    found = jh.fit_bayes(
        y, 2, switching=["level"], fixed={"emission.mean[0]": 0.1}, n_draws=150, n_warmup=100
    )
    draws = found.draws.emission
    assert found.converged and found.sampler == "NUTS"
    assert (draws.mean[:, 0] == np.float32(0.1)).all() and (draws.sd[:, 0] == draws.sd[:, 1]).all()
    # The chances of leaving each regime, by quadrature, with the emission at its median.
    a, b = np.meshgrid(*[np.linspace(0.005, 0.6, 120)] * 2)
    transition, emission = np.array([[1 - a, a], [b, 1 - b]]), found.model.emission
    evidence = stats.norm.pdf(y[:, None], emission.mean, emission.sd)[..., None, None]
    forward = np.array([b, a]) / (a + b) * evidence[0]
    for row in evidence[1:]:
        forward = np.einsum("i...,ij...->j...", forward, transition) * row
    weights = forward.sum(0) * transition.prod((0, 1)) ** ((found.prior.strength - 1) / 2)
    for own, grid in zip(
        np.asarray(found.draws.chain.transition)[:, [0, 1], [1, 0]].T, (a, b), strict=True
    ):
        mean = np.average(grid, weights=weights)
        assert own.mean() == pytest.approx(mean, abs=0.01)
        assert own.var() == pytest.approx(np.average((grid - mean) ** 2, weights=weights), rel=0.3)
    assert "0.1 (fixed)" in found.summary() and "the same" in found.summary()


@pytest.mark.slow
def test_the_data_choose_the_number_of_regimes():
    for seed in (2, 3):
        path, y = simulated(seed)
        found = jh.fit_bayes(1e5 * y, max_regimes=5)
        assert found.n_regimes == 2 == found.n_regimes_probs.argmax() and found.converged
        assert found.n_regimes_probs.shape == (6,) and found.n_regimes_probs.sum() == pytest.approx(
            1
        )
        assert np.mean(found.probs.argmax(1) == path) > 0.95 and found.stickiness > 5
    assert jh.fit_bayes(simulated(0, regimes=1)[1], max_regimes=5, n_draws=200).n_regimes == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n_regimes": 2, "max_regimes": 5}, "max_regimes"),
        ({"start": TRUTH, "max_regimes": 5}, "max_regimes"),
        ({"pool": False}, "pool"),
        ({"prior": jh.Prior(0, 5)}, "prior"),
        ({"n_starts": 3}, "n_starts"),
        ({"fixed": {"emission.mean": 0}}, "fixed"),
        ({"n_draws": 1}, "n_draws"),
        ({"key": 3}, "key"),
        ({"family": "gaussian", "n_symbols": 3}, "n_symbols"),
        ({"labels": np.arange(120) % 4, "max_regimes": 3}, "labels"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(y, options, named):
    with pytest.raises(ValueError, match=f"`{named}"):
        jh.fit_bayes(y, **options)


def test_bad_questions_are_refused(y, fit):
    with pytest.raises(jh.InputError, match=r"emission\.mean, emission\.sd"):
        fit.interval("emission.men")
    with pytest.raises(jh.InputError, match="level"):
        fit.interval("emission.mean", 90)
    with pytest.raises(jh.InputError, match="labels"):
        fit.smooth(labels=np.zeros(len(y), int))
    with pytest.raises(jh.InputError, match="cannot run under"):
        jax.jit(lambda y: jh.fit_bayes(y, 2).r_hat)(y)
