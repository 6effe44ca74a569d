"""Time the likelihood of `SwitchingKalman` beside Kim's filter as a jitted scan of matrix calls.

python benchmarks/speed_kalman.py [--work series|batch|factor]

The peer checks nothing and takes no gaps. `factor` needs ../shared/data, and times the default fit
beside statsmodels' `DynamicFactor`, which has one regime.
"""

import argparse
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import timing
from jax.scipy.linalg import solve_triangular

import jaxhmm as jh

SHAPES = [(2, 2, 1), (2, 4, 2), (3, 4, 2), (3, 4, 20), (2, 10, 4), (2, 30, 4)]  # K, d and D
COINCIDENT = Path(__file__).resolve().parents[2] / "shared/data/state-space/coincident.csv"


def random_model(regimes, size, channels):
    rng, unit = np.random.default_rng(size), np.eye(size)
    system = jh.LinearSystem(
        dynamics=0.9 * np.linalg.qr(rng.normal(size=(regimes, size, size)))[0],
        state_cov=rng.uniform(0.05, 0.3, (regimes, 1, 1)) * unit,
        loading=rng.normal(size=(channels, size)),
        cov=np.diag(rng.uniform(0.3, 1, channels)),
        state_intercept=0.5 * rng.normal(size=(regimes, size)),
        initial_cov=unit,
    )
    return jh.SwitchingKalman(jh.MarkovChain(0.9 * np.eye(regimes) + 0.1 / regimes), system)


def with_matrix_calls(model, y):
    system, regimes = model.system, len(model.chain.transition)

    def kalman(mean, cov, dynamics, shift, noise, row):
        mean, cov = shift + dynamics @ mean, noise + dynamics @ cov @ dynamics.T
        root = jnp.linalg.cholesky(system.loading @ cov @ system.loading.T + system.cov)
        score = solve_triangular(root, row - system.loading @ mean, lower=True)
        reach = solve_triangular(root, system.loading @ cov, lower=True)
        density = jax.scipy.stats.norm.logpdf(score).sum() - jnp.log(root.diagonal()).sum()
        return mean + score @ reach, cov - reach.T @ reach, density

    pairs = jax.vmap(jax.vmap(kalman, (None, None, 0, 0, 0, None)), (0, 0, *[None] * 4))

    def step(carry, row):
        own = system.dynamics, system.state_intercept, system.state_cov
        means, covs, densities = pairs(*carry[1:], *own, row)
        logs = carry[0][:, None] + jnp.log(model.chain.transition) + densities
        shares, term = jax.nn.softmax(logs, 0), jax.nn.logsumexp(logs)
        offsets = means - (mean := jnp.einsum("ij,ija->ja", shares, means))
        cov = jnp.einsum("ij,ijab->jab", shares, covs + offsets[..., None] * offsets[..., None, :])
        return (jax.nn.logsumexp(logs, 0) - term, mean, cov), term

    cov = jnp.stack([system.initial_cov] * regimes)
    return jax.lax.scan(step, (jnp.full(regimes, -np.log(regimes)), 0 * cov[:, 0], cov), y)[1].sum()


def check(ours, theirs, name):
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, err_msg=name)


def likelihoods(table, shapes, series, rows):
    for shape in shapes:
        model = random_model(*shape)
        y = model.sample(jax.random.key(0), (series or 1) * rows)[1]
        y = y.reshape(series, rows, -1) if series else y
        peer = jax.jit(jax.vmap(with_matrix_calls, (None, 0)) if series else with_matrix_calls)
        calls = {
            "jaxhmm": lambda model=model, y=y: model.log_likelihood(y),
            "scan": lambda model=model, y=y, peer=peer: peer(model, y),
        }
        label = f"{series or 1} x {rows:,}, K={{}}, d={{}}, D={{}}".format(*shape)
        table.add("likelihood", label, timing.race(calls, check))


def factor(table):
    from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor

    levels = np.loadtxt(COINCIDENT, delimiter=",", skiprows=1, usecols=range(1, 5))
    y = 100 * np.diff(np.log(levels), axis=0)
    peer = DynamicFactor((y - y.mean(0)) / y.std(0), k_factors=1, factor_order=2, error_order=2)
    calls = {
        "jaxhmm": lambda: jh.fit_kalman(y, structure="factor").log_likelihood,
        "statsmodels": lambda: peer.fit(disp=False, maxiter=500).llf,
    }
    warnings.simplefilter("ignore")
    table.add("factor fit", f"{len(y)} x 4", timing.race(calls, lambda *_: None))


WORK = {
    "series": lambda table: likelihoods(table, SHAPES, 0, 5000),
    "batch": lambda table: likelihoods(table, SHAPES[:3], 128, 500),
    "factor": lambda table: COINCIDENT.exists() and factor(table),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORK, action="append")
    jax.config.update("jax_enable_x64", True)
    results = timing.Table("Switching linear systems, in float64")
    for name in parser.parse_args().work or WORK:
        WORK[name](results)
