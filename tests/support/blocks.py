"""One example of each chain and each emission, all with two regimes and nothing symmetric."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh


class Laplace(jh.Emission):
    centre: jax.Array = jh.parameter()
    scale: jax.Array = jh.parameter(jh.positive)

    def log_density(self, y, lags, exog):
        return -jnp.abs(y - self.centre) / self.scale - jnp.log(2 * self.scale)

    def sample(self, key, regime, lags, exog):
        return self.centre[regime] + self.scale[regime] * jax.random.laplace(key, (1,))


MATRIX, SWAP = [[0.9, 0.1], [0.25, 0.75]], [[0, 1], [1, 0]]
COV = [[[1.0, 0.4], [0.4, 0.8]], [[1.5, -0.5], [-0.5, 0.6]]]
VAR = [[[[0.4, 0.2], [-0.1, 0.3]]], [[[0.1, -0.3], [0.2, 0.5]]]]
LEVELS = [[0.0, 0.5], [2.5, -1.0]]

CHAINS = {
    "markov": lambda: jh.MarkovChain(MATRIX),
    "covariate": lambda: jh.CovariateChain(
        [[0, -2.2], [-1.1, 0]], [[[0.0], [0.8]], [[-0.5], [0.0]]]
    ),
    "semi_markov": lambda: jh.SemiMarkovChain(SWAP, [[0.1, 0.2, 0.7], [0.0, 0.4, 0.6]], [0.8, 0.6]),
    "yule_simon": lambda: jh.YuleSimon([0.4, 0.9], initial=[0.3, 0.7], cap=3),
}
EMISSIONS = {
    "diagonal": lambda: jh.Gaussian(LEVELS, sd=[[1.0, 0.7], [0.8, 1.2]]),
    "full": lambda: jh.Gaussian(LEVELS, cov=COV),
    "regression": lambda: jh.Autoregression(
        [0, 2.5], [[0.3, 0.1], [0.2, -0.2]], [1, 0.7], exog=[[0.5], [-1]]
    ),
    "student_vector": lambda: jh.Autoregression(LEVELS, VAR, cov=COV, dof=[5.0, 9.0]),
    "hamilton": lambda: jh.HamiltonAutoregression([0, 3], [[0.4, 0.1], [0.2, -0.2]], [1, 0.7]),
    "poisson": lambda: jh.Poisson([2.0, 20.0], exog=[[0.3], [-0.2]]),
    "categorical": lambda: jh.Categorical(
        [[0.8, 0.15, 0.05], [0.05, 0.15, 0.8]],
        np.arange(6.0).reshape(2, 3, 1) % 3 / [[[4]], [[-3]]],
    ),
    "mixture": lambda: jh.GaussianMixture(
        [[0.6, 0.4], [0.3, 0.7]], [[-1, 1], [4, 7]], [[0.5, 0.6], [0.7, 0.9]]
    ),
    "own": lambda: Laplace([0.0, 3.0], [0.7, 1.0]),
}
PAIRS = [
    (chain, emission)
    for chain in CHAINS
    for emission in EMISSIONS
    if emission != "hamilton" or chain in ("markov", "covariate")
]


# Emissions with a support of their own. Each has one chain, since every pair is a compilation.
WIDE = np.random.default_rng(0).uniform(0.1, 0.9, (2, 5))
SLOPES = [[[0.4], [-0.3]], [[-0.2], [0.5]]]
FAMILIES = {
    "movement": lambda: jh.Product(
        [
            jh.VonMises([3.1, 0.2], [0.8, 2.5]),
            jh.ZeroInflated(jh.Gamma([0.4, 3.0], [0.5, 2.0]), [0.3, 0.05]),
        ],
        channels=[[1], [0]],
    ),
    "negative_binomial": lambda: jh.NegativeBinomial([[2, 30], [9, 4]], [[1, 6], [3, 0.7]], SLOPES),
    "inflated_counts": lambda: jh.ZeroInflated(
        jh.Poisson([[1.5, 6], [7, 0.8]], SLOPES), [[0.4, 0.1], [0.2, 0.3]]
    ),
    "spikes": lambda: jh.Poisson(5 * WIDE),
    "logistic": lambda: jh.Bernoulli([0.2, 0.7], [[1.5], [-0.5]], values=(-1, 1)),
    "flags": lambda: jh.Bernoulli(WIDE),
    "alphabets": lambda: jh.Categorical(
        [[[0.7, 0.3, 0], [0.2, 0.3, 0.5]], [[0.1, 0.9, 0], [0.6, 0.3, 0.1]]],
        symbols=[(0, 1), (-5, 10, 40)],
    ),
    "multinomial": lambda: jh.Multinomial([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]], total=6),
}
FAMILY_PAIRS = list(zip(itertools.cycle(CHAINS), FAMILIES))


def make(chain, emission):
    return jh.HMM(CHAINS[chain](), (EMISSIONS | FAMILIES)[emission]())


def side_inputs(model, rows, seed=0):
    sizes, rng = model.sizes(), np.random.default_rng(seed)
    widths = {"exog": sizes.exog, "covariates": sizes.covariates}
    return {role: rng.normal(size=(rows, width)) for role, width in widths.items() if width}
