"""Hamilton's (1989) autoregression, whose rows depend on the regimes of their lags."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import einsum
from jaxhmm.core.constraints import cholesky_factor, positive, positive_definite
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext
from jaxhmm.core.parameters import assemble, check_shape, parameter
from jaxhmm.emissions.base import Blueprint, Traits
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    SortKeys,
    weighted_moments,
)
from jaxhmm.emissions.gaussian import Autoregression, blank_ar, check_ar, check_noise
from jaxhmm.emissions.linear.emission import LinearEmission, blank_noise
from jaxhmm.emissions.linear.estimator import LinearEstimator
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.noise import Noise
from jaxhmm.emissions.window import Window

MOST_PATHS = 2**16


class HamiltonAutoregression(LinearEmission):
    """y[t] - mean[z[t]] = sum of ar[z[t], lag] (y[t - lag] - mean[z[t - lag]]) + noise.

    It goes with `HMM` only, whose hidden state becomes the last `order + 1` regimes.

    Args:
        mean: (K,), or (K, D) for D channels.
        ar: (K, p) or (K, p, D, D), lag 1 first.
        sd: (K,) or (K, D): the noise of independent channels.
        cov: (K, D, D), in place of `sd`.
        dof: (K,) or one number, for Student t noise.
        root: The lower Cholesky factor of `cov`, in place of it.
    """

    takes = frozenset({"order", "form", "covariance"})

    mean: Any = parameter()
    ar: Any = parameter(role="lag")
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    dof: Any = parameter(positive, default=None)
    root: Any = parameter(cholesky_factor, default=None, kw_only=True)

    def __check_init__(self) -> None:
        regimes, channels = check_noise("mean", self.mean, self.sd, self.cov, self.root)
        check_ar(self.ar, regimes, channels)
        check_shape("dof", self.dof, "one for each regime, or one for all", (regimes,), ())
        check_paths(self.n_regimes, self.order)

    def uncentred(self) -> Autoregression:
        """The same arrays, read as if `mean` were an intercept."""
        noise = {"sd": self.sd, "cov": self.cov, "root": self.root, "dof": self.dof}
        return assemble(
            Autoregression, {"intercept": self.mean, "ar": self.ar, "exog": None} | noise
        )

    @property
    def n_channels(self) -> int:
        return self.uncentred().n_channels

    @property
    def order(self) -> int:
        return self.ar.shape[1]

    @property
    def memory(self) -> int:
        return self.order

    def linear(self) -> Linear:
        """One regression for each path of regimes, with the newest regime varying slowest."""
        mean, ar, exog, noise = self.uncentred().linear()
        paths = np.array(list(itertools.product(range(self.n_regimes), repeat=self.order + 1)))
        now = paths[:, 0]
        intercept = mean[now] - einsum("spij,spj->si", ar[now], mean[paths[:, 1:]])
        noise = Noise(*(None if part is None else jnp.asarray(part)[now] for part in noise))
        return Linear(intercept, ar[now], exog[now], noise)

    def own_form(self) -> Linear:
        return self.uncentred().linear()

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        check_paths(blueprint.n_regimes, blueprint.order)
        noise = blank_noise(blueprint, blueprint.shape)
        return cls(np.zeros(blueprint.shape), blank_ar(blueprint), **noise)

    @property
    def traits(self) -> Traits:
        traits = super().traits
        return traits._replace(options=traits.options | {"form": "hamilton"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _HamiltonEstimator(self, context)


class _HamiltonEstimator(LinearEstimator):
    block: HamiltonAutoregression

    @property
    def uses_em(self) -> bool:
        return False

    def start(self, window: Window, weights: Array, draw: Array) -> HamiltonAutoregression:
        block = self.block
        shared = {path: mask for path, mask in self.context.shared.items() if path != "mean"}
        plain = block.uncentred().estimator(self.context._replace(held={}, shared=shared))
        plain = plain.at(plain.start(window, weights, draw))
        lagged = plain.maximise(plain.statistics(window, weights))
        mean = weighted_moments(window, weights)[0].reshape(block.mean.shape)
        noise = {block.noise_field: getattr(lagged, block.noise_field)}
        return block.replace(mean=mean, ar=lagged.ar, **noise)

    def precondition(self, statistics: Any, gradient: Free) -> Free:
        block = self.block

        def by_regime(sums: Array) -> Array:
            return sums.reshape(block.n_regimes, -1, *sums.shape[1:]).sum(1)

        sums = jax.tree.map(by_regime, statistics.sums)
        others = {path: slope for path, slope in gradient.items() if path != "mean"}
        others["intercept"] = jnp.zeros_like(block.mean)
        plain = block.uncentred().estimator(self.context._replace(held={}))
        step = plain.precondition(statistics._replace(sums=sums), others)
        del step["intercept"]
        variance = block.own_form().noise.scales() ** 2 / (sums.rows[:, None] + 0.5)
        return step | {"mean": gradient["mean"] * variance.reshape(block.mean.shape)}

    def sort_keys(self) -> SortKeys:
        _, mean, variance = super().sort_keys()
        return mean, mean, variance


def check_paths(regimes: int, order: int) -> None:
    if (paths := regimes ** (order + 1)) > MOST_PATHS:
        raise ValueError(
            f"Hamilton's form with {regimes} regimes and {order} lags has {paths:,} paths of "
            f"regimes, above the limit of {MOST_PATHS:,}; use the intercept form, or fewer lags."
        )
