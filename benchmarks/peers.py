"""Simulated problems, and dynamax, hmmlearn and statsmodels set up at their best for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import (
    hmm_filter,
    hmm_posterior_mode,
    hmm_smoother,
    parallel_inference,
)
from hmmlearn.hmm import GaussianHMM
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import jaxhmm as jh


class Parameters(NamedTuple):
    """Each channel is an autoregression on its own lags, with independent noise."""

    transition: np.ndarray
    intercept: np.ndarray  # (K, D)
    ar: np.ndarray  # (K, p)
    sd: np.ndarray  # (K, D)

    @classmethod
    def draw(cls, rng, regimes, channels, order, separation=1.5):
        transition = 0.95 * np.eye(regimes) + 0.05 * rng.dirichlet(np.full(regimes, 3), regimes)
        levels = np.column_stack([rng.permutation(regimes) for _ in range(channels)])
        ar = rng.uniform(-0.3, 0.5, (regimes, order)) / max(order, 1)
        sd = rng.uniform(0.7, 1.3, (regimes, channels))
        return cls(transition, separation * levels / np.sqrt(channels), ar, sd)

    @property
    def stationary(self):
        return np.linalg.matrix_power(self.transition, 2**12)[0]

    def model(self, initial=None):
        chain = jh.MarkovChain(self.transition, initial)
        if not self.ar.size:
            return jh.HMM(chain, jh.Gaussian(self.intercept, self.sd))
        return jh.HMM(chain, jh.Autoregression(self.intercept, self.ar, self.sd))

    def sample(self, rng, series, length):
        """(series, length, D). A long series is drawn in pieces, which is quicker in NumPy."""
        pieces = -(-length // 1000)
        count, order = series * pieces, self.ar.shape[1]
        regime = rng.choice(len(self.sd), count, p=self.stationary / self.stationary.sum())
        y = np.zeros((order + min(length, 1000), count, self.sd.shape[1]))
        edges = self.transition.cumsum(1)[:, :-1]
        for row in range(order, len(y)):
            y[row] = self.intercept[regime] + self.sd[regime] * rng.normal(size=y[row].shape)
            for lag in range(order):
                y[row] += self.ar[regime, lag, None] * y[row - 1 - lag]
            regime = (edges[regime] < rng.random((count, 1))).sum(1)
        return y[order:].swapaxes(0, 1).reshape(series, -1, y.shape[-1])[:, :length].copy()


def log_table(parameters, y, length=None):
    """The log-densities that dynamax takes: plain JAX, which is faster than its own emissions."""
    order, mean = parameters.ar.shape[1], parameters.intercept
    for lag in range(order):
        mean = mean + parameters.ar[:, lag, None] * jnp.roll(y, lag + 1, 0)[:, None]
    terms = -0.5 * ((y[:, None] - mean) / parameters.sd) ** 2
    table = terms.sum(-1) - jnp.log(parameters.sd * np.sqrt(2 * np.pi)).sum(-1)
    if order or length is not None:
        rows = jnp.arange(len(y))[:, None]
        table = jnp.where(
            (rows >= order) & (rows < (len(y) if length is None else length)), table, 0
        )
    return table


DYNAMAX = {
    "likelihood": lambda *given: hmm_filter(*given).marginal_loglik,
    "filter": lambda *given: hmm_filter(*given).filtered_probs,
    "smoother": lambda *given: hmm_smoother(*given).smoothed_probs,
    "Viterbi": hmm_posterior_mode,
}
PARALLEL = {
    "likelihood": lambda *given: parallel_inference.hmm_filter(*given).marginal_loglik,
    "filter": lambda *given: parallel_inference.hmm_filter(*given).filtered_probs,
    "smoother": lambda *given: parallel_inference.hmm_smoother(*given).smoothed_probs,
}


def dynamax_function(work, parameters, batched, verbs=DYNAMAX):
    """Of the parameters, the series and their lengths or `None`: jitted, and in JAX's precision."""
    initial = jnp.asarray(parameters.stationary)
    verb = verbs["likelihood" if work == "gradient" else work]

    def one(parameters, y, length=None):
        return verb(initial, parameters.transition, log_table(parameters, y, length))

    each = jax.vmap(one, (None, 0, 0)) if batched else one
    return jax.jit(jax.grad(lambda *given: each(*given).sum()) if work == "gradient" else each)


def dynamax(work, parameters, y):
    """Series of different lengths are padded and masked."""
    compiled = dynamax_function(work, parameters, isinstance(y, list) or y.ndim == 3)
    parameters = jax.tree.map(jnp.asarray, parameters)
    if not isinstance(y, list):
        return lambda: compiled(parameters, y, None)

    def padded():
        lengths = np.array([len(part) for part in y])
        batch = np.zeros((len(y), lengths.max(), y[0].shape[1]), y[0].dtype)
        for target, part in zip(batch, y, strict=True):
            target[: len(part)] = part
        found = np.asarray(compiled(parameters, batch, lengths))
        return (
            list(found) if found.ndim == 1 else [a[:n] for a, n in zip(found, lengths, strict=True)]
        )

    return padded


def hmmlearn_model(parameters, **options):
    model = GaussianHMM(
        len(parameters.sd), "diag", implementation="scaling", init_params="", **options
    )
    model.startprob_ = parameters.stationary / parameters.stationary.sum()
    model.transmat_, model.means_ = parameters.transition, parameters.intercept
    model.covars_ = parameters.sd**2
    return model


def hmmlearn(work, parameters, y):
    """It has no filter, no lags and no float32."""
    if parameters.ar.size or work not in ("likelihood", "smoother", "Viterbi"):
        return None
    parts = y if isinstance(y, list) else list(np.asarray(y).reshape(-1, *y.shape[-2:]))
    rows, lengths = np.concatenate(parts).astype(float), [len(part) for part in parts]
    model = hmmlearn_model(parameters)
    verb = {"likelihood": model.score, "smoother": model.predict_proba, "Viterbi": model.predict}
    return lambda: verb[work](rows, lengths)


def statsmodels_model(y, regimes, order):
    y = np.asarray(y, float).ravel()
    lags = (
        np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)]) if order else None
    )
    return MarkovRegression(y[order:], regimes, exog=lags, switching_variance=True)


def statsmodels_vector(parameters):
    parts = (
        parameters.transition[:, :-1].T,
        parameters.intercept,
        parameters.ar.T,
        parameters.sd**2,
    )
    return np.concatenate([part.ravel() for part in parts])


def statsmodels(work, parameters, y):
    """It takes one scalar series, and has no Viterbi and no float32."""
    if (
        isinstance(y, list)
        or y.shape[1:] != (1,)
        or work not in ("likelihood", "filter", "smoother")
    ):
        return None
    model, vector = statsmodels_model(y, *parameters.ar.shape), statsmodels_vector(parameters)
    return {
        "likelihood": lambda: model.loglike(vector),
        "filter": lambda: model.filter(vector, return_raw=True).filtered_marginal_probabilities.T,
        "smoother": lambda: model.smooth(vector, return_raw=True).smoothed_marginal_probabilities.T,
    }[work]
