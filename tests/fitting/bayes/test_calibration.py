"""Simulation-based calibration (Talts et al. 2018).

Parameters are drawn from the prior, and rows from them, with NumPy and SciPy. If a sampler is
right, the rank of the truth among its draws is uniform.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxhmm as jh
from jaxhmm.chains import conjugate as of_chains
from jaxhmm.fitting.bayes import gibbs, nuts
from jaxhmm.fitting.bayes.target import Target
from jaxhmm.fitting.fit import job_of
from jaxhmm.fitting.hmm.problem import Observations
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.rows import Padded
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Rows

pytestmark = pytest.mark.usefixtures("float64")
ROWS, KEPT = 12, 9


def target_of(y, prior, **options):
    data, options = series.read(y), FitOptions(n_regimes=2, n_starts=1, **options)
    return Target.of(job_of(data, options, options.template(data))).with_prior(prior)


def with_rows(target, y):
    emission = target.spec.plan.model(target.constants.anchor).emission
    batches = (Padded(Rows(y[None]), jnp.array([ROWS])),)
    return Target(target.spec, target.constants, Observations.of(batches, emission, target.spec))


def path_of(rng, transition):
    leaving = transition[[1, 0], [0, 1]]
    path = [rng.choice(2, p=leaving / leaving.sum())]
    while len(path) < ROWS:
        path.append(rng.choice(2, p=transition[path[-1]]))
    return path


def assert_uniform_ranks(truth, draws):
    """`truth` is (problems, statistics), and `draws` is (problems, KEPT, statistics)."""
    for ranks in np.sum(draws < truth[:, None], 1).T:
        counts = np.bincount(ranks // 2, minlength=(KEPT + 1) // 2)
        assert stats.chisquare(counts).pvalue > 1e-3, counts


def symmetric(*parameters):
    """Statistics that no numbering of the regimes changes, from (..., 2) arrays."""
    each = [f(a, -1) for a in parameters for f in (np.min, np.max)]
    return np.stack([*each, np.sum(parameters[0] * parameters[1], -1)], -1)


def gibbs_draws(target, series_, thinning=6):
    fixed = gibbs.Gibbs(target).priors
    start = jax.tree.map(lambda a: a[0], gibbs.Sweep.of(with_rows(target, series_[0]), 1, 0))

    def one(key, y):
        sampler = gibbs.Gibbs(with_rows(target, y))
        sampler.priors = fixed

        def step(state, key):
            return (state := sampler.step(key, state)), state.arrays

        arrays = jax.lax.scan(step, start, jax.random.split(key, (KEPT + 4) * thinning))[1]
        return [array[4 * thinning :: thinning] for array in arrays]

    keys = jax.random.split(jax.random.key(0), len(series_))
    return target.spec.plan.model(jax.device_get(jax.jit(jax.vmap(one))(keys, series_)))


def stays(transition):
    return np.diagonal(transition, axis1=-2, axis2=-1)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "channels"), [(0, 1), (1, 1), (0, 2)])
def test_the_regression_sampler_is_calibrated(order, channels):
    rng = np.random.default_rng(order)
    base = rng.normal(size=(50, channels)).cumsum(1)
    base[0, 0] = np.nan if channels > 1 else 0
    target = target_of(base, jh.Prior(2, 3), order=order)
    rows, prior = jax.device_get(jax.jit(lambda t: gibbs.Gibbs(t).priors)(target))
    np.testing.assert_allclose(rows, [[4.5, 1.5], [1.5, 4.5]])
    spread, truth, series_ = np.linalg.cholesky(np.linalg.inv(prior.precision)), [], []
    for _ in range(300):
        transition = np.array([rng.dirichlet(row) for row in rows])
        squares = prior.squares.reshape(channels, channels)
        cov = stats.invwishart.rvs(float(prior.dof), squares, 2, rng).reshape(2, *squares.shape)
        root = np.linalg.cholesky(cov)
        weights = prior.mean + spread @ rng.normal(size=(2, *prior.mean.shape)) @ root.mT
        y = np.zeros((ROWS, channels))
        for t, k in list(enumerate(path_of(rng, transition)))[order:]:
            inputs = np.r_[1, y[t - order : t].ravel()]
            y[t] = inputs @ weights[k] + root[k] @ rng.normal(size=channels)
        y[3:6, 1:] = y[8:10, :-1] = np.nan  # of two channels, one is sometimes missing
        series_.append(y)
        truth.append(symmetric(weights[:, -1, -1], cov[:, 0, -1], stays(transition)))

    found = gibbs_draws(target, np.array(series_))
    emission = found.emission
    last = emission.ar[..., 0] if order else emission.mean.reshape(-1, KEPT, 2, channels)[..., -1]
    noise = emission.sd**2 if channels == 1 else emission.cov[..., 0, 1]
    assert_uniform_ranks(np.array(truth), symmetric(last, noise, stays(found.chain.transition)))


@pytest.mark.slow
def test_the_poisson_sampler_is_calibrated():
    rng = np.random.default_rng(0)
    base = rng.poisson(3, 50)
    target, truth, series_ = target_of(base, jh.Prior(1), family="poisson"), [], []
    for _ in range(300):
        transition = rng.dirichlet([1, 1], 2)
        rate = rng.gamma(base.mean() + 0.5, 1 / (1 + 0.5 / (base.mean() + 0.01)), 2)
        series_.append(rng.poisson(rate[path_of(rng, transition)])[:, None])
        truth.append(symmetric(rate, stays(transition)))
    found = gibbs_draws(target, np.array(series_, float))
    draws = symmetric(found.emission.rate, stays(found.chain.transition))
    assert_uniform_ranks(np.array(truth), draws)


class Logistic(jh.Emission):
    centre: jax.Array = jh.parameter()
    scale: jax.Array = jh.parameter(jh.positive)

    def log_density(self, y, lags, exog):
        return jax.scipy.stats.logistic.logpdf(y, self.centre, self.scale)


@pytest.mark.slow
def test_nuts_is_calibrated_with_an_own_emission_and_bounds():
    rng, problems, thinning = np.random.default_rng(0), 150, 3
    target = target_of(rng.normal(size=50), jh.Prior(0), family=Logistic([0, 0], [1, 1]))
    # The log-odds of two transitions, two centres, and two log scales that are at least -0.3.
    centre, width = np.array([-1, -1, -1, 1, 0, 0.0]), np.array([1, 1, 0.7, 0.7, 0.4, 0.4])
    lower = np.array([-np.inf] * 4 + [-0.3] * 2)
    origin, target = np.asarray(target.constants.origin), nuts.with_vague_chain(target)
    assert origin[0] == origin[1] == origin[2] == origin[3]
    geometry = nuts.Geometry(
        np.array([1, 2, 4, 5, 6, 7]),
        centre + origin[0] * (width == 1),
        width,
        width / 2,
        lower,
        -2 * lower[:1] + 0 * width,
    )
    free = rng.normal(centre, width, (20 * problems, 6))
    leave = special.expit(free[:, :2])
    # The chain's vague prior is half a transition each way.
    kept = (free > lower).all(1) & (
        rng.random(len(free)) < 4 * np.sqrt(leave * (1 - leave)).prod(1)
    )
    truth, series_ = [], []
    for (a, b), own in zip(leave[kept][:problems], free[kept], strict=False):
        path, scale = path_of(rng, np.array([[1 - a, a], [b, 1 - b]])), np.exp(own[4:])
        series_.append(rng.logistic(own[2:4][path], scale[path])[:, None])
        truth.append([1 - a, 1 - b, *own[2:4], *scale])

    def one(seed, y):
        own, root = with_rows(target, y), 0.8 * width
        value, gradient = nuts.LogPosterior(own.problem(), geometry).evaluate(geometry.centre)[:2]
        walker = nuts.NutsState(geometry.centre, value, gradient * root, 0.4, np.ones(5))
        walkers = jax.tree.map(lambda a: jnp.array(a, float)[None], walker)
        schedule = nuts.Schedule(seed, 0, (KEPT + 2) * thinning, False, False)
        kept = nuts.advance(own, geometry, root, walkers, schedule, jnp.zeros((2, ROWS)))[1]
        return [array[2 * thinning :: thinning, 0][:KEPT] for array in kept.trace.arrays]

    seeds = rng.integers(2**32, size=(problems, 2), dtype=np.uint32)
    found = target.spec.plan.model(jax.device_get(jax.jit(jax.vmap(one))(seeds, np.array(series_))))
    draws = [stays(found.chain.transition), found.emission.centre, found.emission.scale]
    assert_uniform_ranks(np.array(truth), np.concatenate(draws, -1))


@pytest.mark.slow
def test_the_hierarchy_of_the_transitions_is_calibrated(monkeypatch):
    monkeypatch.setattr(of_chains, "NOVELTY", 3.0)
    rng, regimes, rows, extra, thinning = np.random.default_rng(0), 3, 60, 2.0, 60
    truth, counts = [], []
    for _ in range(400):
        shares = rng.dirichlet(np.ones(regimes))
        concentration, stickiness = rng.exponential([10, 100])
        weights = concentration * shares + (stickiness + extra) * np.eye(regimes)
        transition = np.array([rng.dirichlet(row) for row in weights])
        path, pairs = [rng.choice(regimes, p=shares)], np.zeros((regimes, regimes))
        while len(path) < rows:
            path.append(rng.choice(regimes, p=transition[path[-1]]))
        np.add.at(pairs, (path[:-1], path[1:]), 1)
        counts.append((pairs, np.eye(regimes)[path[:1]]))
        truth.append([shares[path[0]], concentration, stickiness, transition[path[0], path[0]]])
    blank = jh.MarkovChain(np.eye(regimes), np.eye(regimes)[0])

    def one(key, counts):
        def step(hierarchy, key):
            after, chain = hierarchy.drawn(key, blank, counts, extra, rows)
            k = counts.first.argmax()
            return after, jnp.array([after.shares[k], *after[1:], chain.transition[k, k]])

        keys = jax.random.split(key, (KEPT + 2) * thinning)
        return jax.lax.scan(step, of_chains.Hierarchy.vague(regimes, float), keys)[1]

    keys = jax.random.split(jax.random.key(0), len(counts))
    counts = of_chains.PathCounts(*map(np.array, zip(*counts, strict=True)))
    draws = np.asarray(jax.jit(jax.vmap(one))(keys, counts))
    assert_uniform_ranks(np.array(truth), draws[:, 2 * thinning :: thinning])
