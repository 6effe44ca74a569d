"""A GARCH in one standard shape, from which its forecasts follow in closed form."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxhmm.backend.numerics import einsum
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.noise import Noise
from jaxhmm.emissions.recursive.innovations import Each
from jaxhmm.emissions.recursive.mean import Mean


class VarianceForm(NamedTuple):
    mean: Mean
    omega: Each
    alpha: Each
    beta: Each
    gamma: Each
    downside: Each  # the share of the noise's variance that its negative values give
    long_run: Each
    # Whether the sign of a shock counts, and can differ between the regimes' means.
    signs_differ: bool

    def linear(self) -> Linear:
        """The autoregression with this mean, and with noise of the long-run variance."""
        intercept, ar, exog = self.mean
        ar = einsum("kdp,de->kpde", ar, jnp.eye(ar.shape[1], dtype=ar.dtype))
        return Linear(intercept, ar, exog, Noise(jnp.sqrt(self.long_run)))
