"""Simulated problems that trip a fit up, each with its true model's table of log-likelihoods."""

from typing import NamedTuple

import numpy as np
from scipy.stats import norm


class Awkward(NamedTuple):
    y: np.ndarray
    table: np.ndarray  # (rows, regimes)
    labels: np.ndarray | None = None


def plain(rng, regimes, mean, sd):
    y = rng.normal(mean[regimes], sd[regimes])
    return Awkward(y, norm.logpdf(y[:, None], mean, sd))


def exact_level(rng, regimes, mean, sd):
    """One regime, such as a meter that is off, has a single value."""
    y, table, _ = plain(rng, regimes, mean, sd)
    off = rng.integers(len(mean))
    table[:, off], table[regimes == off] = -np.inf, -np.inf
    table[regimes == off, off] = 0
    return Awkward(np.where(regimes == off, mean[off], y), table)


def saturation(rng, regimes, mean, sd):
    y, table, _ = plain(rng, regimes, mean, sd)
    ceiling = mean.max() + rng.uniform(-0.5, 1.5) * sd[mean.argmax()]
    table[y > ceiling] = norm.logsf(ceiling, mean, sd)
    return Awkward(np.minimum(y, ceiling), table)


def rounding(rng, regimes, mean, sd):
    step = rng.uniform(0.3, 1.5)
    y = step * np.round(plain(rng, regimes, mean, sd).y / step)
    distance = -np.abs(y[:, None] - mean)
    mass = norm.cdf((distance + step / 2) / sd) - norm.cdf((distance - step / 2) / sd)
    return Awkward(y, np.log(mass + 1e-300))


def zero_inflation(rng, regimes, mean, sd):
    y, table, _ = plain(rng, regimes, mean + rng.choice([0, 20]), sd)
    zero = rng.uniform(0.05, 0.4, rng.choice([1, len(mean)])) * np.ones(len(mean))
    zeros = rng.random(len(y)) < zero[regimes]
    table = np.where(zeros[:, None], np.log(zero), table + np.log1p(-zero))
    return Awkward(np.where(zeros, 0, y), table)


def binary_channel(rng, regimes, mean, sd):
    y, table, _ = plain(rng, regimes, mean, sd)
    probs = rng.choice([0.02, 0.3, 0.6, 0.95], len(mean))
    flags = rng.random(len(y)) < probs[regimes]
    table += np.log(np.where(flags[:, None], probs, 1 - probs))
    return Awkward(np.column_stack([y, flags]), table)


def collinear(rng, regimes, mean, sd):
    y, table, _ = plain(rng, regimes, mean, sd)
    common = 100 + 10 * rng.normal(size=len(y))
    return Awkward(np.column_stack([common, common + 10 ** rng.uniform(-3, -1) * y]), table)


def few_labels(rng, regimes, mean, sd):
    labels = np.full(len(regimes), -1)
    for regime in range(len(mean)):
        labels[rng.choice(np.flatnonzero(regimes == regime), 5)] = regime
    return plain(rng, regimes, mean, sd)._replace(labels=labels)


def rare_episode(rng, regimes, mean, sd):
    """The last regime occurs once, in 1% of the rows or fewer. It changes `regimes`."""
    rows = max(20, int(len(regimes) * 10 ** rng.uniform(-3, -2)))
    first, last = rng.integers(len(regimes) - rows), len(mean) - 1
    regimes[regimes == last] = 0
    regimes[first : first + rows] = last
    return plain(rng, regimes, mean, sd)


KINDS = [
    *(exact_level, saturation, rounding, zero_inflation),
    *(binary_channel, collinear, few_labels, rare_episode),
]
SIZES = [(1000, 2), (1000, 3), (10_000, 3), (200_000, 3)]


def draw(rng, number):
    """A kind, its stay probability, the true regimes, their transition matrix and the problem."""
    kind = KINDS[number % len(KINDS)]
    rows, count = SIZES[number // len(KINDS) % len(SIZES)]
    while True:  # until every regime occurs
        stay = 1 - 0.5 * 500 ** -rng.random()
        jumps = (rng.random(rows) > stay) * rng.integers(1, count, rows)
        regimes = np.cumsum(jumps) % count
        if np.bincount(regimes, minlength=count).min() > rows / 10:
            break
    mean = rng.permutation(np.cumsum(rng.uniform(3, 5, count))) - 5
    problem = kind(rng, regimes, mean, rng.uniform(0.7, 1.3, count))
    counts = np.full((count, count), 1e-3)
    np.add.at(counts, (regimes[:-1], regimes[1:]), 1)
    return kind.__name__, stay, regimes, counts / counts.sum(1, keepdims=True), problem
