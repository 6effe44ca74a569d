"""What the known channels of a row say about its missing ones, under correlated noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import is_linear


class Conditioning(NamedTuple):
    """A Gaussian vector, given some of its first entries."""

    shift: Float[Array, " size"]  # of its mean
    root: Float[Array, "size sources"]  # of its covariance
    distance: Float[Array, ""]  # of the known entries from their mean, squared

    @classmethod
    def of(cls, root: Array, errors: Array, known: Bool[Array, " channels"]) -> "Conditioning":
        """`errors` are the known values less their means.

        It takes them one by one, and works on the root: the covariance of nearly collinear
        channels has lost what their difference says.
        """
        errors = jnp.where(known, errors, 0)

        def absorb(last: Conditioning, channel: Array) -> tuple[Conditioning, None]:
            own = jnp.where(known[channel], last.root[channel], 0)
            scale = jnp.sqrt(jnp.where(known[channel], jnp.sum(own**2), 1))
            score = jnp.where(known[channel], errors[channel] - last.shift[channel], 0) / scale
            loadings = matmul(last.root, own / scale)
            shift, root = last.shift + loadings * score, last.root - loadings[:, None] * own / scale
            return cls(shift, root, last.distance + score**2), None

        start = cls(jnp.zeros_like(root[:, 0]), root, jnp.zeros((), root.dtype))
        return jax.lax.scan(absorb, start, jnp.arange(len(known)))[0]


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
    given = Conditioning.of(noise.factor()[regime], y - mean, known)
    draw = matmul(given.root, jax.random.normal(key, y.shape, y.dtype))
    if noise.dof is not None:
        dof = noise.dof[regime]
        chi_square = 2 * jax.random.gamma(mixing_key, (dof + known.sum()) / 2, dtype=y.dtype)
        draw *= jnp.sqrt((dof + given.distance) / chi_square)
    return jnp.where(known, y, mean + given.shift + draw)
