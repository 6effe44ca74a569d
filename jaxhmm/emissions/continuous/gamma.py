"""Positive values, such as step lengths, durations and rainfall."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.constraints import positive
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext
from jaxhmm.core.parameters import parameter
from jaxhmm.emissions.base import POSITIVE, Blueprint, Emission, Support, Traits, sum_observed
from jaxhmm.emissions.continuous.incomplete import gamma_tails
from jaxhmm.emissions.continuous.spread import (
    ByChannel,
    MeanAndSpread,
    ResidualEstimator,
    ResidualSums,
)
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    Follows,
    Spread,
    weighted_moments,
)
from jaxhmm.emissions.inflated import ZeroInflated
from jaxhmm.emissions.linear.restricted import restricted_solve
from jaxhmm.emissions.special import deviance, stirling
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.units import Units


class Gamma(MeanAndSpread):
    """Positive values with a gamma distribution, of shape (mean / sd)² and scale sd² / mean.

    Args:
        mean: (K,), or (K, D) for D independent channels.
        sd: The standard deviations, in the same shape.

    Examples:
        >>> steps = jh.Gamma(mean=[0.3, 3.0], sd=[0.4, 4.0])
        >>> jh.ZeroInflated(steps, zero=[0.01, 0.0]).n_regimes
        2
    """

    mean: Any = parameter(positive, role="level")
    sd: Any = parameter(positive)

    def __check_init__(self) -> None:
        self._check_spread("sd")

    @property
    def support(self) -> tuple[Support, ...]:
        return (POSITIVE,) * self.n_channels

    @property
    def _shape(self) -> ByChannel:
        return self._table(self.mean / self.sd) ** 2

    def _residuals(self, y: Array) -> tuple[Array, Array]:
        """y / mean - 1, and that less its log1p."""
        mean = self._table(self.mean)[..., None]
        excess = (y - mean) / mean
        return excess, deviance(1.0, excess, jnp.log(y) - jnp.log(mean))

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        y, shape = jnp.where(window.y > 0, window.y, 1), self._shape[..., None]
        terms = _log_constant(shape) - shape * self._residuals(y)[1] - jnp.log(y)
        return sum_observed(jnp.where(window.y > 0, terms, -jnp.inf), window)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        shape = self._shape[regime]
        y = self._table(self.mean)[regime] * jax.random.gamma(key, shape) / shape
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._table(self.mean), self._table(self.sd) ** 2

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return gamma_tails(self._shape, self._shape * (y / self._table(self.mean)))[:2]

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        mean, shape = self._table(self.mean), self._shape
        found = gamma_tails(jnp.stack([shape, shape + 1]), shape * (y / mean))
        (below, partial_mean), density = found.below, found.density[0]
        # The two are equal, but the first cancels near the mean and the second near 0.
        low, high = y * below - mean * partial_mean, (y - mean) * below + mean * density / shape
        return jnp.where(y < mean / 2, low, high)

    def noise(self) -> Array:
        return self._table(self.sd).max(0)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Emission:
        plain = cls(np.ones(blueprint.shape), np.ones(blueprint.shape))
        if blueprint.values is None or not (zeros := (blueprint.values() == 0).any(0)).any():
            return plain
        return ZeroInflated(plain, np.broadcast_to(0.1 * zeros, blueprint.shape))

    @property
    def traits(self) -> Traits:
        return super().traits._replace(options={"family": "gamma"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _GammaEstimator(self, context)


class _GammaEstimator(ResidualEstimator):
    block: Gamma

    def expected(self, statistics: ResidualSums) -> Array:
        block = self.block
        rows, excess, deviances, anchor = statistics
        # The deviances' sum, to first order in the mean.
        moved = deviances - excess * jnp.log(block._table(block.mean) / anchor)
        return jnp.sum(rows * _log_constant(block._shape) - block._shape * moved)

    def maximise(self, statistics: ResidualSums) -> Gamma:
        block = self.block
        rows, excess, deviances, anchor = statistics
        # An empty regime stays as it is.
        rows, deviances = rows + 1e-10, deviances + 1e-10 / (2 * block._shape)
        change = jnp.where(block._table(self.context.is_held("mean", block.mean)), 0, excess / rows)
        change = jnp.maximum(change, 1e-6 - 1)
        gap = deviances / rows - deviance(1.0, change, jnp.log1p(change))
        gap = jnp.maximum(gap, jnp.finfo(gap.dtype).eps * (deviances / rows) + 1e-15)
        # Minka's (2002) guess at the shape for which log(shape) - digamma(shape) is `gap`.
        shape = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
        shape = jax.lax.fori_loop(0, 3, lambda _, a: a * _log_constant_slope(a) / gap, shape)
        mean = anchor * (1 + change)
        sd = (mean / jnp.sqrt(shape)).reshape(block.sd.shape)
        return block.replace(mean=mean.reshape(sd.shape), sd=sd)

    def precondition(self, statistics: ResidualSums, gradient: Free) -> Free:
        block = self.block
        rows, shape = statistics.rows, block._shape
        # The information of the log mean and that of the log shape are orthogonal.
        own = 2 + 2 / (1 + 2 * shape)
        matrix = jnp.stack([shape + own, -own, -own, own], -1).reshape(*rows.shape, 2, 2)

        def both(of: Any, xp: Any = np) -> Any:
            return xp.stack([block._table(of(name, block.mean)) for name in ("mean", "sd")], -1)

        right = both(lambda name, _: gradient[name], jnp)[..., None]
        masks = both(self.context.is_held), both(self.context.is_shared)
        step = restricted_solve(rows[..., None, None] * matrix, right, rows.max(1), *masks)
        return {n: step[..., i, 0].reshape(block.sd.shape) for i, n in enumerate(("mean", "sd"))}

    def start(self, window: Window, weights: Array, draw: Array) -> Gamma:
        block = self.block
        mean = weighted_moments(window, weights)[0].reshape(block.mean.shape)
        held = self.context.is_held("mean", mean)
        mean = jnp.where(held, block.mean, jnp.where(mean > 0, mean, 1))
        return block.replace(mean=mean, sd=mean)

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        return super().bounds() | {"sd": (jnp.log(self.context.floor) / 2, np.inf)}

    def follows(self) -> tuple[np.ndarray, int]:
        return np.full(self.block.n_channels, Follows.SCALE), Follows.NOTHING

    def rescaled(self, y: Units, exog: Units) -> Gamma:
        block = self.block
        return block.replace(mean=block.mean / y.scale, sd=block.sd / y.scale)

    def spreads(self) -> list[Spread]:
        return self._spreads(self.block._table(self.block.sd) ** 2, 1 / self.block._shape)


def _log_constant(shape: Array) -> Array:
    return jnp.log(shape) - stirling(shape)


def _log_constant_slope(shape: Array) -> Array:
    """log(shape) - digamma(shape), with its digits where the shape is large."""
    return jax.jvp(_log_constant, (shape,), (jnp.ones_like(shape),))[1]
