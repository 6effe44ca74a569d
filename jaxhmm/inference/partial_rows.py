"""What the known channels of a row say about its missing ones, under correlated noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import is_linear


class Conditioning(NamedTuple):
    """A Gaussian vector, given some of its first entries."""

    shift: Float[Array, " size"]  # of its mean
    gain: Float[Array, "size channels"]
    cov: Float[Array, "size size"]
    distance: Float[Array, ""]  # of the known entries from their mean, squared
    log_scale: Float[Array, ""]  # half the log determinant of their covariance

    @classmethod
    def of(cls, cov: Array, errors: Array, known: Bool[Array, " channels"]) -> "Conditioning":
        """`errors` are the known values less their means."""
        channels, errors = len(known), jnp.where(known, errors, 0)
        block = jnp.where(known & known[:, None], cov[:channels, :channels], jnp.eye(channels))
        whitener = linalg.inverse_root(block)
        loadings = matmul(jnp.where(known, cov[:, :channels], 0), whitener.mT)
        gain, scores = matmul(loadings, whitener), matmul(whitener, errors)
        rest = cov - matmul(loadings, loadings.mT)
        log_scale = -linalg.log_diagonal(whitener)
        return cls(matmul(gain, errors), gain, rest, jnp.sum(scores**2), log_scale)


def completed(
    emission: Emission, key: Array, regime: Array, y: Array, lags: Array, exog: Array
) -> Float[Array, " channels"]:
    """The row `y`, with each NaN drawn given its other values.

    The channels of an emission that is not linear are taken to be independent given the regime.
    """
    known, (key, mixing_key) = ~jnp.isnan(y), jax.random.split(key)
    if not is_linear(emission) or len(y) == 1:
        drawn = emission.sample(key, regime, lags, exog)
        return jnp.where(known, y, jnp.reshape(drawn, y.shape).astype(y.dtype))
    mean, noise = emission.moments(lags, exog)[0][regime], emission.linear().noise
    gaussian = noise._replace(dof=None)
    given = Conditioning.of(gaussian.covariance()[regime], y - mean, known)
    draw = gaussian.sample(key, regime)
    draw -= matmul(given.gain, draw * known)
    if noise.dof is not None:
        dof = noise.dof[regime]
        chi_square = 2 * jax.random.gamma(mixing_key, (dof + known.sum()) / 2, dtype=y.dtype)
        draw *= jnp.sqrt((dof + given.distance) / chi_square)
    return jnp.where(known, y, mean + given.shift + draw)
