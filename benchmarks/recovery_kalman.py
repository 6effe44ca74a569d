"""Does `fit_kalman` find the regimes of simulated systems, with no labels?

python benchmarks/recovery_kalman.py [--draws 10] [--seed 0]

Each system has random dynamics in each regime, under one loading. A fit is right if its smoother
comes within 3 points of the true model's accuracy.
"""

import argparse
import itertools
import time

import jax
import numpy as np

import jaxhmm as jh

# Rows, regimes, entries of the state and channels. In the first three the state is the larger.
SHAPES = [(1000, 2, 2, 1), (5000, 2, 2, 1), (2000, 2, 4, 2), (1500, 2, 2, 5), (2000, 3, 3, 6)]
MARGIN = 0.03


def random_model(rng, regimes, size, channels):
    def covariance():
        root = rng.normal(size=(size, size)) / np.sqrt(size)
        return 0.1 * root @ root.T + 0.05 * np.eye(size)

    turns = np.linalg.qr(rng.normal(size=(regimes, size, size)))[0] * rng.choice([-1, 1], size)
    system = jh.LinearSystem(
        dynamics=rng.uniform(0.85, 0.98, (regimes, 1, 1)) * turns,
        state_cov=np.stack([covariance() for _ in range(regimes)]),
        loading=rng.normal(size=(channels, size)),
        cov=np.diag(rng.uniform(0.05, 0.5, channels)),
        state_intercept=0.2 * rng.normal(size=(regimes, size)),
        initial_cov=np.eye(size),
    )
    leaving = rng.uniform(0.01, 0.05)
    transition = (1 - leaving) * np.eye(regimes) + leaving * (1 - np.eye(regimes)) / (regimes - 1)
    return jh.SwitchingKalman(jh.MarkovChain(transition), system)


def accuracy(model, y, regimes):
    found, orders = model.smooth(y).regimes, itertools.permutations(range(model.n_regimes))
    return max(np.mean(np.array(order)[found] == regimes) for order in orders)


def draw(shape, seed):
    """The fit's accuracy and log-likelihood, less the true model's; and its seconds."""
    rows, regimes, size, channels = shape
    truth = random_model(np.random.default_rng([seed, *shape]), regimes, size, channels)
    path, y = map(np.asarray, truth.sample(jax.random.key(seed), rows))
    began = time.perf_counter()
    fit = jh.fit_kalman(y, regimes, latent_dim=size)
    seconds = time.perf_counter() - began
    gained = accuracy(fit.model, y, path) - accuracy(truth, y, path)
    return gained, float(fit.log_likelihood - truth.log_likelihood(y)), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Rows | K | d | D | Right | As likely as the truth | Median fit, s |")
    print("|--:" * 7 + "|")
    for shape in SHAPES:
        seeds = range(options.seed, options.seed + options.draws)
        gained, nats, seconds = np.array([draw(shape, seed) for seed in seeds]).T
        cells = *shape, np.sum(gained >= -MARGIN), np.sum(nats >= 0), f"{np.median(seconds):.1f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
