"""Examples for the conformance suite, which collects EXAMPLES from every support/models_*.py.

Each is a function that returns (model, y), with y a NumPy array of shape (about 40, channels).
It is called once in each precision. Set `monte_carlo = True` on it if its answers are random.
"""

import numpy as np

import jaxhmm as jh


def series(channels, rows=40):
    rng = np.random.default_rng(channels)
    y = rng.normal(size=(rows, channels)) + 1.5 * (np.arange(rows) // 10 % 2)[:, None]
    y[7], y[20, 0] = np.nan, np.nan
    return y


def markov_autoregression():
    emission = jh.Autoregression([0.0, 1.2], [[0.3, 0.1], [0.2, -0.1]], sd=[0.9, 1.1])
    return jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), emission), series(1)


def durations_with_full_covariance():
    cov = [[[1.0, 0.4], [0.4, 1.0]], [[1.5, -0.2], [-0.2, 0.8]]]
    emission = jh.Gaussian([[0.0, 0.0], [1.5, 1.5]], cov=cov)
    return jh.HMM(jh.YuleSimon([0.5, 1.5], cap=4), emission), series(2)


def steps_angles_and_counts():
    steps = jh.ZeroInflated(jh.Gamma([0.5, 2.0], [0.6, 1.5]), [0.2, 0.1])
    counts = jh.ZeroInflated(jh.NegativeBinomial([1.0, 4.0], [2.0, 3.0]), [0.3, 0.1])
    shares = jh.Multinomial([[0.6, 0.4], [0.3, 0.7]], total=4)
    flags = jh.Bernoulli([0.2, 0.7], values=(0, 1e6))
    codes = jh.Categorical([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]], symbols=[(0, 1, 3, 1e6)])
    y = series(7)
    y[:, 0], y[:, 2:] = np.maximum(y[:, 0], 0), np.round(y[:, 2:] ** 2)
    # The suite triples the later rows and sets a row to 1e6, which must stay in the support.
    y[:, 5:] = np.where(np.isnan(y[:, 5:]), np.nan, y[:, 5:] > 1) * [1e6, 1]
    y[25:, 5] = 0
    turns = jh.VonMises([0.0, 1.5], [1.0, 2.0])
    emission = jh.Product([steps, turns, counts, shares, flags, codes])
    return jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), emission), y


def garch_with_leverage():
    emission = jh.Garch([0.1, 0.4], [0.05, 0.1], [0.8, 0.7], [0.1, 0.05], [0.0, 1.0], [6.0, 9.0])
    return jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), emission), series(1)


def garch_with_lags():
    emission = jh.Garch([0.1, 0.4], [0.1, 0.2], [0.8, 0.7], mean=[0.0, 1.0], ar=[[0.3], [-0.2]])
    return jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.3, 0.7]]), emission), series(1)


EXAMPLES = [
    markov_autoregression,
    durations_with_full_covariance,
    steps_angles_and_counts,
    garch_with_leverage,
    garch_with_lags,
]
