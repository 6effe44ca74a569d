"""The paper's two methods, against scipy and against the equations of docs/kernel.md in NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support.models_kernel import autoregression, noisy, runs

import jaxhmm as jh
from jaxhmm.inference.kernel.densities import Neighbourhood
from jaxhmm.inference.kernel.references import References
from jaxhmm.inference.kernel.systems import condition_numbers, solve_adaptive, solve_plain

WINDOW = 90


def hermite(degree, z):
    return special.eval_hermitenorm(degree, z) * np.exp(-(z**2) / 2)


def solve(matrix, side, method):
    """The weights, the system's number and its condition number."""
    size = matrix.shape[1]
    found = np.ones(size)
    if method == "adaptive" and size > 2:
        scale = np.sqrt([1, 0.5, 0.75, 1.875][:size])
        design, target = matrix[1:] / scale[:, None], side[1:] / scale
        trace, found = np.sum(design**2), found / size
        normal = design.T @ design / trace + 1e-6 * np.eye(size)
        pull = design.T @ target / trace + 1e-6 / size
        for _, (i, j) in itertools.product(range(20), itertools.combinations(range(size), 2)):
            move = np.eye(size)[i] - np.eye(size)[j]
            best = move @ (pull - normal @ found) / (move @ normal @ move)
            found = found + move * np.clip(best, -found[i], found[j])
        return found, 0, np.linalg.cond(np.vstack([matrix[0], design]))
    systems = [[0, 1], [1, 2], [0, 2]] if method == "adaptive" else [list(range(size))]
    conditions = [np.linalg.cond(matrix[rows]) for rows in systems]
    best = np.argmin(conditions)
    if conditions[best] <= 1e5:
        solved = np.linalg.solve(matrix[systems[best]], side[systems[best]]).clip(0)
        found = solved if solved.any() else found
    return found / found.sum(), best + 1, conditions[best]


def transcription(emission, y, method, smooth):
    """Each row's probabilities, log predictive density, system and condition number."""
    intercept, ar, sd = map(np.asarray, (emission.intercept, emission.ar, emission.sd))
    (size, order), unit = ar.shape, np.sqrt(np.mean(sd**2))
    centre = np.mean(intercept / (1 - ar.sum(1)))
    shifts = [*range(1, 9), *(range(-order - 1, -order - 8, -1) if smooth else ())]

    def value(t):
        return y[t] if 0 <= t < len(y) else np.nan

    rows = np.arange(len(y))
    means = np.array([intercept + ar @ [value(t - 1 - k) for k in range(order)] for t in rows])
    density = stats.norm.pdf(y[:, None], means, sd)
    usable, x, means = ~np.isnan(density[:, 0]), (y - centre) / unit, (means - centre) / unit
    context = np.nan_to_num([[(value(t - k) - centre) / unit for k in shifts] for t in rows])
    context /= 0.9 * 1.2 ** (np.abs(shifts) - (not smooth))
    spread = np.sqrt((sd / unit) ** 2 + 4)

    def one_row(n):
        reach = (abs(n - rows) <= WINDOW // 2) if smooth else (rows < n) & (n - rows <= WINDOW)
        near = usable & reach & (rows != n)
        own_density = density[n] if usable[n] else np.ones(size)
        if not near.any():
            return *own_density / own_density.sum(), np.log(own_density.mean()), np.nan, np.nan
        weights = special.softmax(-0.5 * np.sum((context[near] - context[n]) ** 2, 1))
        count, average = 1 / np.sum(weights**2), weights @ means[near]

        def solved(at, method):
            side = [weights @ hermite(r, (at - x[near]) / 2) for r in range(size)]
            matrix = [
                (2 / spread) ** (r + 1) * hermite(r, (at - average) / spread) for r in range(size)
            ]
            found, *rest = solve(np.array([np.ones(size), *matrix]), np.array([1, *side]), method)
            return (count * found + 1 / size) / (count + 1), *rest

        blind = solved(average.mean(), "adaptive")[0]
        own, *rest = solved(x[n], method) if usable[n] else (blind, -1, np.inf)
        return *own * own_density / (own @ own_density), np.log(blind @ own_density), *rest

    found = np.array([one_row(n) for n in rows])
    return found[:, :size], *found[:, size:].T


@pytest.mark.parametrize(
    ("method", "regimes", "order", "verb"),
    [
        ("plain", 2, 0, "filter"),
        ("adaptive", 2, 1, "filter"),
        ("adaptive", 2, 2, "smooth"),
        ("plain", 3, 1, "smooth"),
        ("adaptive", 4, 2, "filter"),
    ],
)
def test_methods_match_a_numpy_transcription(float64, method, regimes, order, verb):
    emission = autoregression(regimes, order, scale=3.0, level=-7.0)
    y = 3 * noisy(runs(regimes, 200)) - 7
    y[[30, 31, 140]] = np.nan
    result = getattr(jh.KernelHMM(emission, method, window=WINDOW), verb)(y)
    probs, terms, system, condition = transcription(emission, y, method, verb == "smooth")
    assert_allclose(result.probs, probs, atol=1e-9)
    solved = ~np.isnan(system)
    assert_array_equal(result.system[solved], system[solved])
    assert_allclose(result.condition[solved], condition[solved], rtol=1e-7)
    if verb == "filter":
        assert_allclose(result.log_predictive, terms, atol=1e-9)


def test_kernel_sums_and_their_derivatives_match_scipy(float64):
    rng = np.random.default_rng(0)
    context, values, query = rng.normal(size=(50, 3)), rng.normal(size=50), rng.normal(size=3)
    near = References(context, jnp.tile(values[:, None], 4), np.ones(50, bool))
    around = Neighbourhood.of(query[None], near, near.usable[None])
    weights = stats.multivariate_normal(query).pdf(context)
    kde = stats.gaussian_kde(values, 1.0, weights)
    width = np.sqrt(kde.covariance.item())
    # The derivatives of scipy's estimate at 0.4, from a polynomial through it.
    curve = np.polynomial.Chebyshev.interpolate(lambda step: kde(0.4 + step), 24)
    expected = [np.sqrt(2 * np.pi) * width * (-width) ** r * curve.deriv(r)(0) for r in range(3)]
    assert_allclose(around.derivatives(jnp.array([0.4]), width)[0], expected, atol=1e-9, rtol=0)
    assert_allclose(around.size, kde.neff, rtol=1e-9)


@pytest.mark.parametrize("solver", [solve_plain, solve_adaptive])
def test_singular_and_vanishing_systems_give_uniform_weights(solver):
    same, vanished = [[1, 1], [0.3, 0.3], [0.1, 0.1]], [[1, 1], [1e-30, 2e-30], [-1e-30, 1e-30]]
    found = solver(jnp.array([same, vanished]), jnp.array([[1, 0.2, 0.3], [1, 0.5, 0.1]]))
    assert_array_equal(found.weights, 0.5)
    assert condition_numbers(jnp.zeros((2, 2))) == np.inf


@pytest.mark.parametrize("regimes", [3, 7])
def test_condition_numbers_and_solutions_are_lapacks_for_graded_matrices(regimes, float64):
    rng = np.random.default_rng(regimes)
    matrices = rng.normal(size=(50, regimes, regimes)) * np.logspace(0, -2, regimes)[:, None]
    weights = rng.dirichlet(np.ones(regimes), 50)
    found = solve_plain(matrices, np.einsum("tij,tj->ti", matrices, weights))
    assert_allclose(found.condition, np.linalg.cond(matrices), rtol=1e-9)
    assert_allclose(found.weights[found.condition < 1e5], weights[found.condition < 1e5], atol=1e-9)
