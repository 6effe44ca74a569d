"""Each family's density, distribution function and draws, against scipy's."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxhmm as jh
from jaxhmm.emissions.window import Window

PRECISIONS = pytest.mark.parametrize("wide", [False, True], ids=["float32", "float64"])
COUNTS = np.array([0, 1, 2, 5, 7, 8, 9, 30, 100, 999, 1010, 99_500, 1e6])


def exact(values):
    """Numbers that both precisions hold, as a column of regimes."""
    return np.asarray(values, np.float32).astype(float)[:, None]


def table(emission, y, exog=None):
    y = np.reshape(y, (len(y), -1)).T
    exog = np.zeros((0, y.shape[1])) if exog is None else exog.T
    lags = np.zeros((0, *y.shape))
    return np.asarray(
        jax.jit(lambda e, *a: e.log_table(Window.masking(*a)))(emission, y, lags, exog)
    )


def each_row(emission, method, y):
    def one(emission, row):
        return getattr(emission, method)(row, np.zeros((0, len(row))), np.zeros(0))

    found = jax.jit(jax.vmap(one, (None, 0), -1))(emission, np.reshape(y, (len(y), -1)))
    return np.asarray(found, float)


def check(found, expected, wide):
    """scipy itself loses digits at the largest counts and shapes."""
    assert_allclose(found, expected, rtol=1e-9 if wide else 2e-5, atol=2e-8 if wide else 2e-5)


def gamma(mean, sd):
    mean, sd = exact(mean), exact(sd)
    return jh.Gamma(mean[:, 0], sd[:, 0]), stats.gamma((mean / sd) ** 2, scale=sd**2 / mean)


def negative_binomial(mean, size):
    mean, size = exact(mean), exact(size)
    return jh.NegativeBinomial(mean[:, 0], size[:, 0]), stats.nbinom(size, size / (size + mean))


@PRECISIONS
def test_the_gamma_density_matches_scipy_at_any_shape_and_scale(wide):
    y = exact([1e-30, 1e-6, 0.01, 0.7, 1, 3, 99.9, 100.2, 1e4, 3e7])[:, 0]
    with jax.enable_x64(wide):
        emission, peer = gamma([1, 0.3, 100, 2e7, 1e-5], [1, 3, 0.1, 1e7, 2e-5])
        check(table(emission, y), peer.logpdf(y), wide)


@PRECISIONS
def test_the_von_mises_density_matches_scipy_in_any_turn(wide):
    mean, kappa = exact([0, 3.1, -2, 1, 0.5]), exact([1e-4, 0.6, 30, 1e4, 3])
    y = exact([-3.14, -2.1, 0, 0.99, 1.02, 3.14, 6, -9])[:, 0]
    with jax.enable_x64(wide):
        found = table(jh.VonMises(mean[:, 0], kappa[:, 0]), y)
        check(found, stats.vonmises.logpdf(y, kappa, mean), wide)


@PRECISIONS
def test_the_negative_binomial_matches_scipy_up_to_the_poisson_limit(wide):
    with jax.enable_x64(wide):
        emission, peer = negative_binomial([0.01, 3, 7, 1e3, 1e5, 5], [2, 0.01, 7.5, 1e4, 40, 1e5])
        check(table(emission, COUNTS), peer.logpmf(COUNTS), wide)
        limit = table(jh.NegativeBinomial([4.0], [1e12]), COUNTS[:8])
        check(limit[0], stats.poisson.logpmf(COUNTS[:8], 4), wide)


@PRECISIONS
@pytest.mark.parametrize("largest", [12, 1e5])
def test_poisson_channels_match_scipy_at_small_and_large_rates(wide, largest):
    rate = exact([1e-9, 0.3, 2, 9, largest]).T * [[1], [0.5]]
    y = np.column_stack([np.roll(COUNTS, n) for n in range(5)])
    y[2], y[3, 1] = np.round(rate[0]), np.nan
    with jax.enable_x64(wide):
        expected = np.nansum(stats.poisson.logpmf(y, rate[:, None]), -1)
        check(table(jh.Poisson(rate), y), expected, wide)


@PRECISIONS
def test_a_logistic_regime_keeps_its_digits_far_from_the_boundary(wide):
    x, y = exact([-300, -40, -12, -1, 0, 2, 15, 60] * 2), np.repeat([0, 1], 8)
    with jax.enable_x64(wide):
        found = table(jh.Bernoulli([0.25], [[1.0]]), y, x)[0]
    expected = special.log_expit((2 * y - 1) * (x[:, 0] - np.log(3)))
    assert_allclose(found, expected, rtol=1e-10 if wide else 2e-5, atol=1e-37)


@PRECISIONS
def test_the_multinomial_matches_scipy_given_the_observed_total(wide):
    probs = np.array([[0.5, 0.25, 0.25], [0.875, 0.125, 0]])
    y = np.array([[0, 0, 0], [1, 0, 0], [3, 2, 0], [0, 0, 40], [50_100, 24_950, 25_000.0]])
    with jax.enable_x64(wide):
        found = table(jh.Multinomial(probs), np.vstack([y, [4, 2, np.nan]]))
    check(found[:, :-1], stats.multinomial.logpmf(y, y.sum(1), probs[:, None]), wide)
    check(found[:, -1], stats.binom.logpmf(4, 6, [2 / 3, 0.875]), wide)


def test_certain_flags_make_other_values_impossible_on_many_channels():
    probs, y = [[0, 1, 0.5, 0.5, 0.5], [0.5] * 5], np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 1]] * 3)
    found = table(jh.Bernoulli(probs), y)[:, :2]
    assert_allclose(found, [[3 * np.log(0.5), -np.inf], [5 * np.log(0.5)] * 2], rtol=1e-6)


@PRECISIONS
def test_both_tails_of_counts_and_positive_values_keep_their_digits(wide):
    y, rtol = np.array([0, 1, 3, 8, 25, 60.0]), 1e-7 if wide else 1e-3
    with jax.enable_x64(wide):
        emission, peer = negative_binomial([0.5, 4, 20, 6, 30], [2, 0.3, 50, 1e6, 9])
        half = peer.pmf(y) / 2
        expected = [peer.cdf(y - 1) + half, peer.sf(y) + half]
        assert_allclose(each_row(emission, "tails", y)[:, :, 0], expected, rtol, 1e-36)
        assert_allclose(each_row(emission, "cdf", y - 0.5)[:, 0], peer.cdf(y - 0.5), rtol, 1e-36)
        emission, peer = gamma([1, 20], [2, 5])
        expected = [peer.cdf(y), peer.sf(y)]
        assert_allclose(each_row(emission, "tails", y)[:, :, 0], expected, rtol, 1e-36)


@PRECISIONS
def test_the_von_mises_tails_are_the_arcs_on_either_side(wide):
    mean, kappa, y = [0, 3.0, -2, 7], [0.01, 2, 40, 5], np.array([-3, -1.9, 0, 0.5, 2.5, 3.1])
    with jax.enable_x64(wide):
        found = each_row(jh.VonMises(mean, kappa), "tails", y + 2 * np.pi * wide)[:, :, 0]

    def arc(mean, kappa, low, high):
        return integrate.quad(stats.vonmises(kappa, mean).pdf, low, high, epsabs=0)[0]

    arcs = np.vectorize(arc)
    ends = [(-np.pi, y), (y, np.pi)]
    expected = [arcs(np.c_[mean], np.c_[kappa], *each) for each in ends]
    assert_allclose(found, expected, rtol=1e-7 if wide else 1e-3)


def test_a_multinomial_channel_has_the_tails_of_its_binomial():
    y, probs = np.array([[0, 5, 0], [2, 3, 4], [0, 0, 0.0]]), np.array([0.5, 0.3, 0.2])
    below, above = each_row(jh.Multinomial([probs]), "tails", y)[:, 0]
    peer = stats.binom(y.sum(1), probs[:, None])
    assert_allclose(below, peer.cdf(y.T) - peer.pmf(y.T) / 2, rtol=1e-4)
    assert_allclose(above, peer.sf(y.T) + peer.pmf(y.T) / 2, rtol=1e-4)


def test_draws_follow_scipy_s_distributions():
    kappa, (steps, lengths), (counts, peer) = (
        [0.05, 3, 1e4],
        gamma([2], [3]),
        negative_binomial([6], [2]),
    )
    parts = [jh.VonMises([[3.0] * 3], [kappa]), steps, counts, jh.Poisson([3e6])]
    y = np.asarray(
        jh.HMM(jh.MarkovChain([[1]]), jh.Product(parts)).sample(jax.random.key(0), 8000)[1]
    )
    assert np.abs(y[:, :3]).max() <= np.float32(np.pi)
    turns = (y[:, :3].astype(float) - 3 + np.pi) % (2 * np.pi) - np.pi
    uniform = [*stats.vonmises.cdf(turns, kappa).T, lengths.cdf(y[:, 3])[0]]
    jitter = np.random.default_rng(0).random(len(y))
    for own, values in ((peer, y[:, 4]), (stats.poisson(3e6), y[:, 5].astype(float))):
        uniform.append(np.ravel(own.cdf(values) - jitter * own.pmf(values)))
    assert min(stats.kstest(values, "uniform").pvalue for values in uniform) > 1e-3


@PRECISIONS
def test_tails_keep_their_digits_at_large_shapes_and_counts(wide):
    scores, rtol = np.array([-6, -2, -0.01, 0.3, 5]), 1e-6 if wide else 3e-3
    with jax.enable_x64(wide):
        emission, peer = gamma([3], [3e-3])
        y = exact(3 + 3e-3 * scores)[:, 0]
        expected = [peer.cdf(y), peer.sf(y)]
        assert_allclose(each_row(emission, "tails", y)[:, :, 0], expected, rtol)
        y = np.round(1e6 + 1e3 * scores)
        counts = (jh.Poisson([1e6]), stats.poisson(exact([1e6]))), negative_binomial([1e6], [1e7])
        for emission, peer in counts:
            assert_allclose(each_row(emission, "cdf", y)[:, 0], peer.cdf(y), rtol)
        found = each_row(jh.Multinomial([[0.25, 0.75]], 4e6), "cdf", np.c_[y, y])[0, 0]
        assert_allclose(found, stats.binom.cdf(y, 4e6, 0.25), rtol)


@PRECISIONS
def test_student_s_t_matches_scipy_at_any_degrees_of_freedom(wide):
    dof, y = exact([0.3, 2, 17, 1e4, 1e9]), exact([-9, -2, 0, 1e-3, 0.4, 7])[:, 0]
    with jax.enable_x64(wide):
        emission = jh.Autoregression(np.zeros(5), np.zeros((5, 0)), 1, dof=dof[:, 0])
        check(table(emission, y), stats.t.logpdf(y, dof), wide)
        expected = [stats.t.cdf(y, dof), stats.t.sf(y, dof)]
        assert_allclose(each_row(emission, "tails", y)[:, :, 0], expected, 1e-9 if wide else 1e-4)


@PRECISIONS
@pytest.mark.parametrize("channels", [3, 7])
def test_a_row_with_gaps_has_the_marginal_density_of_nearly_collinear_channels(wide, channels):
    rng = np.random.default_rng(0)
    root = np.tril(rng.normal(size=(channels, channels)), -1) + np.eye(channels)
    root[:3, :3] = [[1, 0, 0], [1, 3e-4, 0], [0.6, 0, 0.8]]
    root = root.astype(np.float32).astype(float)
    seen = np.array(list(itertools.product([False, True], repeat=channels)))[1:]
    y = np.where(seen, rng.normal(size=seen.shape) @ root.T, np.nan).astype(np.float32)
    expected = []
    for row, own in zip(y, seen, strict=True):
        factor = np.linalg.qr(root[own].T, "r").T
        scores = np.linalg.solve(factor, row[own])
        expected.append(stats.norm.logpdf(scores).sum() - np.linalg.slogdet(factor)[1])
    with jax.enable_x64(wide):
        found = table(jh.Gaussian(np.zeros((1, channels)), root=root[None]), y.astype(float))
    assert_allclose(found[0], expected, rtol=0, atol=1e-9 if wide else 5e-3)
