"""Hamilton's (1989) autoregression, whose rows depend on the regimes of their lags."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.numerics import einsum
from jaxhmm.core.constraints import positive, positive_definite
from jaxhmm.core.parameters import assemble, parameter
from jaxhmm.emissions.gaussian import Autoregression, Linear, LinearEmission
from jaxhmm.emissions.noise import Noise

MOST_PATHS = 2**16


class HamiltonAutoregression(LinearEmission):
    """y[t] - mean[z[t]] = sum of ar[z[t], lag] (y[t - lag] - mean[z[t - lag]]) + noise.

    Shapes are as in `Autoregression`. It goes with `HMM` only, whose hidden state becomes the
    last `order + 1` regimes.
    """

    mean: Any = parameter()
    ar: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    dof: Any = parameter(positive, default=None)

    def __check_init__(self) -> None:
        try:
            Autoregression.__check_init__(self.uncentred())
        except ValueError as error:
            raise ValueError(str(error).replace("`intercept`", "`mean`")) from None
        check_paths(self.n_regimes, self.order)

    def uncentred(self) -> Autoregression:
        """The same arrays, read as if `mean` were an intercept."""
        noise = {"sd": self.sd, "cov": self.cov, "dof": self.dof}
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


def check_paths(regimes: int, order: int) -> None:
    if (paths := regimes ** (order + 1)) > MOST_PATHS:
        raise ValueError(
            f"Hamilton's form with {regimes} regimes and {order} lags has {paths:,} paths of "
            f"regimes, above the limit of {MOST_PATHS:,}; use the intercept form, or fewer lags."
        )
