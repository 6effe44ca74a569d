"""Does the default fit find the best maximum? Simulated problems, beside the truth and the peers.

python benchmarks/recovery.py [--problems 100] [--seed 0] [--only plain|awkward|pairs]

The awkward problems are in awkward.py. `pairs`, which runs only if asked for, fits every chain
with every emission, starting from the truth.
"""

import argparse
import itertools
import logging
import sys
import warnings
from pathlib import Path

import awkward
import jax
import numpy as np
import peers
from hmmlearn.hmm import GaussianHMM

import jaxhmm as jh

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import blocks

# Rows, regimes, channels and order. Problems share these, since each compiles for seconds.
SHAPES = [
    (250, 2, 1, 0),
    (500, 2, 1, 2),
    (500, 3, 1, 0),
    (500, 3, 1, 1),
    (1000, 4, 1, 0),
    (500, 2, 3, 1),
    (500, 3, 4, 0),
    (1000, 5, 2, 0),
]
FEWEST_ROWS, NARROWEST = 5, 0.1


def statsmodels_fit(y, regimes, order):
    fit = peers.statsmodels_model(y, regimes, order).fit(cov_type="none")
    return fit.llf, fit.smoothed_marginal_probabilities.sum(0), np.sqrt(fit.params[-regimes:])


def hmmlearn_fit(y, regimes, order):
    model = GaussianHMM(regimes, random_state=0).fit(y)
    sd = np.sqrt(model.covars_.diagonal(axis1=1, axis2=2))
    occupancy = model.predict_proba(y).sum(0)
    # Ours starts from the stationary law, so theirs is scored that way too.
    model.startprob_ = model.get_stationary_distribution()
    return model.score(y), occupancy, sd


def best_peer(y, regimes, order):
    """The highest default fit that has not collapsed."""
    values = [-np.inf]
    for fit in [statsmodels_fit] * (y.shape[1] == 1) + [hmmlearn_fit] * (order == 0):
        try:
            value, occupancy, sd = fit(y, regimes, order)
        except (ValueError, RuntimeError, np.linalg.LinAlgError):
            continue
        if np.isfinite(value) and occupancy.min() > FEWEST_ROWS and sd.min() > NARROWEST:
            values.append(value)
    return max(values)


def recover(problems, seed):
    over_truth, over_peers = [], []
    for number in range(problems):
        rng = np.random.default_rng([seed, number])
        rows, regimes, channels, order = shape = SHAPES[number % len(SHAPES)]
        separation = rng.uniform(0.75, 3)
        truth = peers.Parameters.draw(rng, regimes, channels, order, separation)
        [y] = truth.sample(rng, 1, rows)
        value = float(jh.fit_hmm(y, regimes, order, covariance="diagonal").log_likelihood)
        over_truth.append(value - float(truth.model().log_likelihood(y)))
        over_peers.append(value - best_peer(y, regimes, order))
        if over_truth[-1] < 0 or over_peers[-1] < -0.01:
            gaps = f"{over_truth[-1]:+.2f} on the truth, {over_peers[-1]:+.2f} on a peer"
            print(f"Problem {number}, {shape}, separation {separation:.1f}: {gaps}", flush=True)
    over_truth, over_peers = np.array(over_truth), np.array(over_peers)
    compared = over_peers[np.isfinite(over_peers)]
    print(f"At least as good as the true parameters: {np.sum(over_truth >= 0)} of {problems}")
    print(
        f"Of {len(compared)} with a peer's fit, below it by over 0.01: {np.sum(compared < -0.01)}"
    )
    print(f"Above it by over 0.01: {np.sum(compared > 0.01)}")


def error_of(model, y, regimes, labels):
    """The share of rows that are wrong, under the best numbering unless labels give one."""
    found = np.asarray(model.smooth(y, labels=labels).regimes)
    orders = itertools.permutations(range(model.n_regimes))
    orders = [next(orders)] if labels is not None else orders
    return min(np.mean(np.take(order, found) != regimes) for order in orders)


def recover_awkward(problems, seed):
    excess, noticed = [], []
    for number in range(problems):
        rng = np.random.default_rng([seed, number, 1])
        kind, stay, regimes, transition, (y, table, labels) = awkward.draw(rng, number)
        count = len(transition)
        truth = jh.HMM(jh.MarkovChain(transition), jh.Precomputed(count))
        fit = jh.fit_hmm(y, count, labels=labels)
        errors = error_of(fit.model, y, regimes, labels), error_of(truth, table, regimes, labels)
        excess.append(errors[0] - errors[1])
        noticed.append(bool(fit.notices) or not fit.converged)
        missed = kind == "rare_episode" and np.min(fit.occupancy) > 2 * np.bincount(regimes).min()
        if excess[-1] > 0.02 or missed:
            problem = f"Problem {number}, {kind}, {len(y):,} rows, K={count}, stay {stay:.3f}"
            print(
                f"{problem}: {errors[0]:.1%} wrong, the truth {errors[1]:.1%}",
                *fit.notices,
                flush=True,
            )
    excess = np.array(excess)
    print(f"Within 2 points of the true model's error: {np.sum(excess <= 0.02)} of {problems}")
    print(f"Over 10 points worse, with no notice: {np.sum((excess > 0.1) & ~np.array(noticed))}")


def fit_pairs(rows=500):
    print(
        "| Chain | Emission | Gain on the truth | Parameters | Converged |\n|---|---|--:|--:|---|"
    )
    for chain, emission in blocks.PAIRS:
        truth = blocks.make(chain, emission)
        inputs = blocks.side_inputs(truth, rows)
        y = np.asarray(truth.sample(jax.random.key(1), rows, **inputs)[1])
        fit = jh.fit_hmm(y, start=truth, **inputs)
        gain = fit.log_likelihood - truth.log_likelihood(y, **inputs)
        print(
            f"| {chain} | {emission} | {gain:.2f} | {fit.n_params} | {fit.converged} |", flush=True
        )
        jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["plain", "awkward", "pairs"])
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    if options.only == "pairs":
        fit_pairs()
    for name, run in (("plain", recover), ("awkward", recover_awkward)):
        if options.only in (None, name):
            run(options.problems, options.seed)


if __name__ == "__main__":
    main()
