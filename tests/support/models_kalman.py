"""Switching linear systems: examples for the conformance suite, and plain NumPy filters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from support.models_exact import series

import jaxhmm as jh

CHAIN = jh.MarkovChain([[0.9, 0.1], [0.25, 0.75]])


def kim_with_a_diffuse_level():
    state_cov = [np.diag([0.01, 0.3]), np.diag([0.5, 1.0])]
    system = jh.LinearSystem([[1, 0], [0, 0.6]], state_cov, [[1, 1], [0.5, 0]], np.diag([0.5, 1]))
    return jh.SwitchingKalman(CHAIN, system), series(2)


def imm_with_durations():
    chain = jh.SemiMarkovChain([[0, 1], [1, 0]], [[0.2, 0.3, 0.5], [0.5, 0.3, 0.2]], [0.7, 0.5])
    system = jh.LinearSystem([[[0.9]], [[0.2]]], [[0.5]], [[1]], [[0.5]], [[0], [1]])
    return jh.SwitchingKalman(chain, system, "imm"), series(1)


EXAMPLES = [kim_with_a_diffuse_level, imm_with_durations]


class Lam(jh.System):
    growth: jax.Array = jh.parameter(role="level")
    ar: jax.Array = jh.parameter(jh.stationary, shared=True)
    sd: jax.Array = jh.parameter(jh.positive, shared=True)

    def linear(self, exog):
        return jh.LinearSystem(
            dynamics=jnp.stack([self.ar, jnp.array([1.0, 0])]),
            state_cov=jnp.diag(jnp.array([1.0, 0])) * self.sd**2,
            loading=[[1.0, -1]],
            intercept=self.growth[:, None],
        )


class Drifting(jh.System):
    step: jax.Array = jh.parameter(jh.positive, shared=True)
    sd: jax.Array = jh.parameter(jh.positive)

    def linear(self, exog):
        unit, cov = jnp.eye(len(self.step)), self.sd[:, None, None] ** 2
        return jh.LinearSystem(unit, unit * self.step**2, exog[None], cov, initial_cov=100 * unit)


class KimYoo(jh.System):
    growth: jax.Array = jh.parameter(role="level")
    ar: jax.Array = jh.parameter(jh.stationary, shared=True)
    loading: jax.Array = jh.parameter(shared=True)
    error_ar: jax.Array = jh.parameter(jh.stationary, shared=True)
    sd: jax.Array = jh.parameter(jh.positive, shared=True)

    def linear(self, exog):
        factor = jnp.eye(3, k=-1).at[0, :2].set(self.ar)
        errors = (jnp.eye(2, k=-1).at[0].set(own) for own in self.error_ar)
        firsts = np.arange(3, 11, 2)
        loading = (
            jnp.eye(11)[firsts].at[:, 0].set(self.loading[:4]).at[3, 1:3].set(self.loading[4:])
        )
        return jh.LinearSystem(
            jax.scipy.linalg.block_diag(factor, *errors),
            jnp.diag(jnp.eye(11)[0].at[firsts].set(self.sd**2)),
            loading,
            state_intercept=self.growth[:, None] * jnp.eye(11)[0],
            initial_mean=jnp.zeros(11),
        )


def staying(*stays):
    return jh.MarkovChain([[stays[0], 1 - stays[0]], [1 - stays[1], stays[1]]])


def random_arrays(rng, regimes, size, channels):
    """The arguments of a `LinearSystem` in which everything switches."""

    def covariances(width):
        roots = rng.normal(size=(regimes, width, width)) / np.sqrt(width)
        return 0.3 * (roots @ roots.mT) + 0.1 * np.eye(width)

    return {
        "dynamics": 0.9 * np.linalg.qr(rng.normal(size=(regimes, size, size)))[0],
        "state_cov": covariances(size),
        "loading": rng.normal(size=(regimes, channels, size)),
        "cov": covariances(channels),
        "state_intercept": 0.3 * rng.normal(size=(regimes, size)),
        "intercept": 0.3 * rng.normal(size=(regimes, channels)),
        "initial_mean": rng.normal(size=size),
        "initial_cov": 2 * covariances(size)[0],
    }


def kalman_step(arrays, regime, mean, cov, y):
    dynamics, state_cov, loading, noise, shift, intercept = (
        value[regime] for value in list(arrays.values())[:6]
    )
    mean, cov = shift + dynamics @ mean, state_cov + dynamics @ cov @ dynamics.T
    if not (seen := ~np.isnan(y)).any():
        return mean, cov, 0.0
    loading, error = loading[seen], (y - intercept - loading @ mean)[seen]
    spread = loading @ cov @ loading.T + noise[np.ix_(seen, seen)]
    gain = np.linalg.solve(spread, loading @ cov).T
    density = stats.multivariate_normal.logpdf(error, cov=spread)
    return mean + gain @ error, cov - gain @ spread @ gain.T, density


def mixed(weights, means, covs):
    weights, means = np.ravel(weights) / np.sum(weights), np.array(means)
    offsets = means - weights @ means
    return weights @ means, np.tensordot(weights, covs + offsets[..., None] * offsets[:, None], 1)


def collapsing_filter(arrays, transition, initial, y, method):
    """Each row's probabilities, log density, and the state's mean and covariance."""
    regimes, found = range(len(initial)), []
    states = [(arrays["initial_mean"], arrays["initial_cov"])] * len(initial)
    flows = np.outer(initial, initial)
    for row in y:
        if method == "imm":
            sources = [mixed(flows[:, new], *zip(*states, strict=True)) for new in regimes]
        probs = np.zeros(len(initial))
        before, states = states, []
        for new in regimes:
            olds = before if method == "kim" else [sources[new]] * len(initial)
            means, covs, logs = zip(*(kalman_step(arrays, new, *s, row) for s in olds), strict=True)
            weights = flows[:, new] * np.exp(logs)
            probs[new] = weights.sum()
            states.append(mixed(weights, means, covs))
        moments = mixed(probs, *zip(*states, strict=True))
        found.append((probs / probs.sum(), np.log(probs.sum()), *moments))
        flows = found[-1][0][:, None] * transition
    return tuple(map(np.array, zip(*found, strict=True)))


def over_paths(arrays, transition, initial, y):
    """The log-likelihood, and each row's smoothed probabilities and state, from every path."""
    logs, paths, means = [], [], []
    for path in itertools.product(range(len(initial)), repeat=len(y)):
        log = np.log(initial[path[0]]) + np.log(transition[path[:-1], path[1:]]).sum()
        filtered = [(arrays["initial_mean"], arrays["initial_cov"])]
        for regime, row in zip(path, y, strict=True):
            *state, density = kalman_step(arrays, regime, *filtered[-1], row)
            log += density
            filtered.append(state)
        own = [filtered[-1][0]]
        for regime, (mean, cov) in zip(path[:0:-1], filtered[-2:0:-1], strict=True):
            ahead, spread, _ = kalman_step(arrays, regime, mean, cov, np.nan * y[0])
            own.append(
                mean + cov @ arrays["dynamics"][regime].T @ np.linalg.solve(spread, own[-1] - ahead)
            )
        logs.append(log)
        paths.append(path)
        means.append(own[::-1])
    weights = special.softmax(logs)
    probs = np.tensordot(weights, np.eye(len(initial))[np.array(paths)], 1)
    return special.logsumexp(logs), probs, np.tensordot(weights, means, 1)
