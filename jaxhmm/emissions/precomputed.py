"""Log-likelihoods that were computed elsewhere."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import total
from jaxhmm.core.parameters import check_count, static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import Window


class Precomputed(Emission):
    """`y` is the (T, K) table of log-likelihoods. It may hold -inf; a row with NaN is missing.

    Args:
        n_regimes: K, the number of columns of the table.
    """

    reads_log_table = True

    n_regimes: int = static()

    def __check_init__(self) -> None:
        check_count("n_regimes", self.n_regimes)

    @property
    def n_channels(self) -> int:
        return self.n_regimes

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        raise ValueError("`Precomputed` holds only log-likelihoods, so it cannot be sampled.")

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        # Regimes can be compared only if all of them were scored.
        return jnp.where(total(window.observed, jnp.logical_and), window.y, 0)
