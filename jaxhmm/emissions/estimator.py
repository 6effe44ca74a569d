"""How a fit estimates an emission. The default needs only the density, and uses any `m_step`."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.estimation import Estimator, FitContext, Weighted, weighted_estimate
from jaxhmm.core.parameters import is_users
from jaxhmm.core.paths import Masks, trainable, with_parameters
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.units import Units

SortKeys = tuple[Array, Array, Array]


class Follows(enum.IntEnum):
    """Which changes of an input's units an emission can follow."""

    NOTHING = 0
    SCALE = 1
    CENTRE_AND_SCALE = 2


class Spread(NamedTuple):
    """The noise of some channels that are estimated together, for a fit to judge collapse by.

    Each regime has one part, or one for each component of a mixture.
    """

    channels: np.ndarray
    exact_rows: int = 0  # how many rows a part's own parameters could fit exactly
    shares: Any = 1.0  # (regimes, parts, channels): of a regime's values, each part's
    variance: Float[Array, "regimes parts channels"] | None = None  # None if nothing is known
    relative: Array | None = None  # on a scale on which parts compare, if `variance` is none such
    is_recursive: bool = False  # whether the variance follows the rows, so that no floor holds it


class EmissionEstimator(Estimator):
    """Rows that are not usable have no weight."""

    def log_terms(self, data: Window) -> Float[Array, "regimes rows"]:
        return self.block.log_table(data)

    def imaginary_weights(self, data: Window) -> Array:
        # The sample's own rows are draws from the one-regime fit.
        regimes, paths = self.block.n_regimes, self.block.n_regimes**self.block.memory
        each = self.context.strength.max() / (paths * jnp.maximum(data.usable.sum(), 1))
        return jnp.broadcast_to(each * data.usable, (regimes * paths, len(data.usable)))

    def sum_over_rows(self, statistic: Callable[[Any, Array], Any], rows: Weighted) -> PyTree:
        if rows.data.begins is not None:  # blocks would cut a recursion
            return statistic(*rows)
        return sum_over_rows(statistic, *rows)

    @property
    def uses_em(self) -> bool:
        return is_users(type(self.block), "m_step")

    def maximise(self, statistics: Any) -> Any:
        return self.block.m_step(*statistics) if self.uses_em else self.block

    def start(self, window: Window, weights: Float[Array, "regimes rows"], draw: Array) -> Any:
        """Where `maximise` begins, for a first sharing of the rows and a uniform `draw`."""
        block = self.block
        if self.uses_em:
            return block
        mean, variance = weighted_moments(window, weights)
        shares = weights.sum(1) / (weights.sum() + 1e-9)
        # A guess from the fields' roles, which is kept only where it fits better.
        guess = {}
        for path, item in trainable(block).items():
            value = mean if item.role == "level" else variance
            value = value if item.by_regime(block.n_regimes) else matmul(shares, value)
            if item.role in ("level", "scale") and item.value.size == value.size:
                value = value if item.role == "level" else jnp.sqrt(value)
                guess[path] = value.reshape(item.value.shape)
        weights = jnp.repeat(weights, block.n_regimes**block.memory, 0)
        return weighted_estimate(self, with_parameters(block, guess), Weighted(window, weights))

    def spreads(self) -> list[Spread]:
        """Its noise, with each channel in one of them."""
        return [Spread(np.arange(self.block.n_channels))]

    def entries_of(self, flags: Bool[np.ndarray, "regimes channels"]) -> Masks:
        """The entries that describe the flagged channels of each regime."""
        found, (regimes, channels) = {}, flags.shape
        for path, item in trainable(self.block).items():
            shape = item.value.shape
            if item.by_regime(regimes) and (channels == 1 or shape[1:2] == (channels,)):
                own = flags.any(1) if channels == 1 else flags
                found[path] = np.broadcast_to(own.T, shape[::-1]).T
        return found

    def weak_prior(self, window: Window, weights: Array) -> Float[Array, " channels"]:
        """For each channel whose estimates have run off, the `strength` that holds them; else 0."""
        return jnp.zeros(self.block.n_channels)

    def follows(self) -> tuple[np.ndarray, int]:
        """The changes of units that `rescaled` can follow: of each channel, and of `exog`."""
        return np.full(self.block.n_channels, Follows.NOTHING), Follows.NOTHING

    def rescaled(self, y: Units, exog: Units) -> Any:
        """The emission that says of rows in these units what the block says of the rows."""
        return self.block

    def measured(self, window: Window) -> Bool[Array, "channels rows"]:
        """The values whose density changes with the units: those that are not on an atom."""
        return window.observed

    def sort_keys(self) -> SortKeys | None:
        """Each regime's long-run level, its mean and its variance, on the first channel."""
        block = self.block
        found = None if block.order else block.moments(block.first_lags(), jnp.zeros(block.n_exog))
        return None if found is None else (found[0][:, 0], found[0][:, 0], found[1][:, 0])

    def sort_keys_on(self, window: Window, weights: Float[Array, "regimes rows"]) -> SortKeys:
        """`sort_keys` from each regime's own rows, for when its parameters do not give them."""
        mean, variance = weighted_moments(window, weights)
        return mean[:, 0], mean[:, 0], variance[:, 0]

    def storable(self, dtype: np.dtype) -> Any:
        """The block, or a batch of them, on the host, in a form that `dtype` can hold."""
        return self.block


def has_too_few(rows: Float[Array, "regimes ..."], fewest: float) -> Bool[Array, "regimes ..."]:
    """Whether each regime has under `fewest` rows, where the sample is large enough to ask it."""
    return rows < jnp.minimum(fewest, 0.5 * rows.mean(0))


def weighted_moments(window: Window, weights: Float[Array, "regimes rows"]) -> tuple[Array, Array]:
    """Each regime's mean and variance of each channel's observed values."""
    seen = matmul(weights, window.observed.T.astype(weights.dtype)) + 1e-9
    mean = matmul(weights, jnp.where(window.observed, window.y, 0).T) / seen
    squares = jnp.where(window.observed, window.y - mean[..., None], 0) ** 2
    return mean, jnp.sum(weights[:, None] * squares, -1) / seen


def centring(context: FitContext, level: str) -> Follows:
    """Centring an input mixes its slopes with `level`, which must then be free to move."""
    restricted = level in context.held or level in context.shared
    return Follows.SCALE if restricted else Follows.CENTRE_AND_SCALE
