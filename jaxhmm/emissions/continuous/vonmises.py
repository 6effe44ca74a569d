"""Angles, such as turning angles, wind directions and phases."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e, i1e
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.constraints import angle, positive, wrapped
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext
from jaxhmm.core.parameters import parameter
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Blueprint, Support, Traits, sum_observed
from jaxhmm.emissions.continuous.circular import ANGLE
from jaxhmm.emissions.continuous.spread import MeanAndSpread, ResidualEstimator, ResidualSums
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    SortKeys,
    Spread,
)
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option

LEAST_CONCENTRATION = 1e-6  # of an estimate
NODES = 32


class VonMises(MeanAndSpread):
    """Angles in radians, with a density in proportion to exp(concentration * cos(y - mean)).

    Angles that differ by whole turns are the same. Estimates and draws lie between -pi and pi.

    Args:
        mean: The mean directions: (K,), or (K, D) for D independent channels.
        concentration: In the same shape. Near 0 the angles are uniform; when it is large, their
            standard deviation is about 1 / sqrt(concentration).

    Examples:
        >>> jh.VonMises(mean=[np.pi, 0], concentration=[0.6, 2]).n_regimes
        2
    """

    mean: Any = parameter(angle)
    concentration: Any = parameter(positive)

    def __check_init__(self) -> None:
        self._check_spread("concentration")

    @property
    def support(self) -> tuple[Support, ...]:
        return (ANGLE,) * self.n_channels

    def _residuals(self, y: Array) -> tuple[Array, Array]:
        """sin(y - mean) and 1 - cos(y - mean), from half angles, which keep their digits."""
        half = self._table(self.mean)[..., None] / 2
        sin, cos = jnp.sin(y / 2), jnp.cos(y / 2)
        across = sin * jnp.cos(half) - cos * jnp.sin(half)
        return 2 * across * (cos * jnp.cos(half) + sin * jnp.sin(half)), 2 * across**2

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        kappa = self._table(self.concentration)[..., None]
        return sum_observed(-kappa * self._residuals(window.y)[1] - _log_constant(kappa), window)

    def _rounding(self, window: Window) -> Rounding:
        mean, kappa = (self._table(each)[..., None] for each in (self.mean, self.concentration))
        scores = jnp.sqrt(2 * kappa * self._residuals(window.y)[1])
        return Rounding.of(scores, jnp.maximum(jnp.abs(window.y), jnp.abs(mean)) * jnp.sqrt(kappa))

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        # Kent, Ganeiber and Mardia's (2018) rejection sampler, for half the angle.
        twice = 2 * self._table(self.concentration)[regime]
        width = 1 + 1 / (twice + jnp.hypot(1, twice))

        def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            key, found = carry
            key, own = jax.random.split(key)
            first, second = jax.random.uniform(own, (2, *twice.shape), twice.dtype)
            half = jnp.arctan(jnp.tan(math.pi * (first - 0.5)) / jnp.sqrt(1 + 2 * twice / width))
            energy = width / 2 + twice * jnp.sin(half) ** 2
            refused = second > energy * jnp.exp(1 - energy)
            return key, jnp.where((found == jnp.inf) & ~refused, 2 * half, found)

        first = key, jnp.full_like(twice, jnp.inf)
        found = jax.lax.while_loop(lambda carry: jnp.any(carry[1] == jnp.inf), propose, first)[1]
        return wrapped(self._table(self.mean)[regime] + found)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        # The mean direction, and the square of the circular standard deviation.
        kappa = self._table(self.concentration)
        log_length = jnp.where(
            kappa > 1, jnp.log1p(-_shortfall(kappa)), jnp.log(i1e(kappa) / i0e(kappa))
        )
        return wrapped(self._table(self.mean)), -2 * log_length

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._arcs(y)[0]

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        # An exact reversal is both the least angle and the greatest, so it is in neither tail.
        reversal = math.pi - jnp.abs(_principal(y)) < 1e-6
        below, above = (jnp.where(reversal, 0.5, arc) for arc in self._arcs(y))
        return below, above

    def _arcs(self, y: Array) -> tuple[Array, Array]:
        """The probabilities of the arcs from -pi to `y`, and from `y` to pi."""
        mean, kappa = _principal(self._table(self.mean)), self._table(self.concentration)
        y = _principal(y)
        arc = _from_antipode(y - mean, kappa) - _from_antipode(-math.pi - mean, kappa)
        return (arc + (y > mean)).clip(0, 1), ((y <= mean) - arc).clip(0, 1)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        rows = np.zeros((1, 1)) if blueprint.values is None else blueprint.values()
        low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
        if ((high - low > 90) & (low >= -360) & (high <= 360)).any():
            raise InputError(
                Option("y"),
                " seems to hold angles in degrees; give radians, between -pi and pi or 0 and 2 pi.",
            )
        return cls(np.zeros(blueprint.shape), np.ones(blueprint.shape))

    @property
    def traits(self) -> Traits:
        return super().traits._replace(options={"family": "vonmises"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _VonMisesEstimator(self, context)


class _VonMisesEstimator(ResidualEstimator):
    block: VonMises

    def expected(self, statistics: ResidualSums) -> Array:
        block = self.block
        rows, sines, distances, anchor = statistics
        kappa = block._table(block.concentration)
        moved = distances - sines * (block._table(block.mean) - anchor)  # to first order
        return -jnp.sum(kappa * moved + rows * _log_constant(kappa))

    def _direction(self, east: Array, north: Array) -> Array:
        block, context = self.block, self.context
        mean = jnp.arctan2(context.pooled("mean", north), context.pooled("mean", east))
        return jnp.where(
            context.is_held("mean", block.mean), block.mean, mean.reshape(block.mean.shape)
        )

    def maximise(self, statistics: ResidualSums) -> VonMises:
        block = self.block
        rows, sines, distances, anchor = statistics
        kappa = block._table(block.concentration)
        # An empty regime stays as it is.
        rows, distances = rows + 1e-10, distances + 1e-10 * _shortfall(kappa)
        cosines, sin, cos = rows - distances, jnp.sin(anchor), jnp.cos(anchor)
        east, north = cosines * cos - sines * sin, cosines * sin + sines * cos
        mean = self._direction(kappa * east, kappa * north)
        turn = block._table(mean) - anchor
        distances += 2 * cosines * jnp.sin(turn / 2) ** 2 - sines * jnp.sin(turn)
        distances, rows = (self.context.pooled("concentration", a) for a in (distances, rows))
        shortfall = distances / rows
        kappa = guess = _rough_concentration(shortfall.clip(1e-15, 1 - LEAST_CONCENTRATION))
        for _ in range(2):
            kappa *= guess / _rough_concentration(_shortfall(kappa))
        return block.replace(mean=mean, concentration=kappa.reshape(mean.shape))

    def precondition(self, statistics: ResidualSums, gradient: Free) -> Free:
        block = self.block
        (rows, sines, distances, _), kappa = statistics, block._table(block.concentration)
        length = jnp.maximum(jnp.hypot(sines, rows - distances), rows * (1 - _shortfall(kappa)))
        information = {
            "mean": kappa * length,
            "concentration": rows * kappa**2 / (2 + 1.5 * kappa**2),
        }
        return {
            n: gradient[n] / (a.reshape(block.mean.shape) + 1e-8) for n, a in information.items()
        }

    def start(self, window: Window, weights: Array, draw: Array) -> VonMises:
        east, north = (
            matmul(weights, (window.observed * f(window.y)).T) for f in (jnp.cos, jnp.sin)
        )
        mean = self._direction(east, north)
        return self.block.replace(mean=mean, concentration=jnp.ones_like(mean))

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        limits = math.log(LEAST_CONCENTRATION), -jnp.log(self.context.floor)
        return super().bounds() | {"concentration": limits}

    def sort_keys(self) -> SortKeys:
        mean, _, variance = super().sort_keys()  # type: ignore[misc]
        # Directions are compared about their own mean, so those on either side of pi are near.
        return mean, wrapped(mean - jnp.arctan2(jnp.sin(mean).sum(), jnp.cos(mean).sum())), variance

    def spreads(self) -> list[Spread]:
        kappa = self.block._table(self.block.concentration)
        return self._spreads(1 / kappa, _shortfall(kappa))


def _principal(radians: Array) -> Array:
    """`wrapped`, which leaves an angle in range unrounded."""
    return jnp.where(jnp.abs(radians) <= math.pi, radians, wrapped(radians))


def _log_constant(kappa: Array) -> Array:
    return jnp.log(math.tau * i0e(kappa))


def _shortfall(kappa: Array) -> Array:
    """1 less the mean resultant length."""
    large = 1 / jnp.maximum(kappa, 100)
    series = large * (1 / 2 + large * (1 / 8 + large * (1 / 8 + large * 25 / 128)))
    return jnp.where(kappa > 100, series, 1 - i1e(kappa) / i0e(kappa))


def _rough_concentration(shortfall: Array) -> Array:
    """Banerjee et al.'s (2005) inverse of `_shortfall`."""
    length = 1 - shortfall
    return length * (2 - length**2) / (shortfall * (1 + length))


def _from_antipode(offset: Array, kappa: Array) -> Array:
    """The mass between the mean's antipode and an angle within a turn of the mean, with a sign."""
    size = jnp.abs(offset)
    near = jnp.minimum(size, math.tau - size)
    # Gauss and Legendre's rule, as far as the density matters.
    far = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(jnp.sin(near / 2) ** 2 + 18 / kappa, 1)))
    nodes, weights = (a.astype(kappa.dtype) for a in np.polynomial.legendre.leggauss(NODES))
    angles = near[..., None] + (far - near)[..., None] * (1 + nodes) / 2
    density = jnp.exp(-2 * kappa[..., None] * jnp.sin(angles / 2) ** 2)
    mass = matmul(density, weights) * (far - near) / (2 * math.tau * i0e(kappa))
    return jnp.where((offset > 0) == (size < math.pi), -mass, mass)
