"""Many independent Gaussian channels, as matrix products.

Expanding (y - mean)^2 saves a residual for each regime and channel, but its terms can cancel. So it
is used only while the means lie so few standard deviations apart that no digit that counts is lost.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.noise import LOG_TWO_PI
from jaxhmm.emissions.window import Window

FARTHEST = {np.dtype(np.float32): 4.0, np.dtype(np.float64): 300.0}


class Wide(NamedTuple):
    centre: Float[Array, " channels"]
    offsets: Float[Array, "regimes channels"]  # of the means from the centre
    sd: Float[Array, "regimes channels"]

    @classmethod
    def of(cls, mean: Array, sd: Array) -> "Wide":
        return cls(mean.mean(0), mean - mean.mean(0), sd)

    @property
    def cancels(self) -> Bool[Array, "regimes channels"]:
        return ~(jnp.abs(self.offsets) < FARTHEST[self.sd.dtype] * self.sd)

    def _powers(self, window: Window) -> tuple[Array, Array, Array]:
        centred = jnp.where(window.observed, window.y - self.centre[:, None], 0)
        return window.observed.astype(centred.dtype), centred, centred**2

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        pull = self.offsets / self.sd**2
        constant = -(pull * self.offsets + LOG_TWO_PI) / 2 - jnp.log(self.sd)
        seen, first, second = self._powers(window)
        return matmul(constant, seen) + matmul(pull, first) - matmul(0.5 / self.sd**2, second)

    def moments(self, window: Window, weights: Array) -> tuple[Array, Array]:
        """The weighted sums of the residuals, and of their squares with missing ones expected."""
        seen, first, second = (matmul(weights, power.T) for power in self._powers(window))
        cross = first - self.offsets * seen
        missed = weights.sum(1, keepdims=True) - seen
        return cross, second - self.offsets * (first + cross) + missed * self.sd**2
