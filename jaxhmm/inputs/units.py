"""Each column's own centre and scale, so that no fit depends on the data's units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

SURVEYED_ROWS = 2**14


class Units(NamedTuple):
    """A value in these units is (value - centre) / scale."""

    centre: Float[Array, " columns"]
    scale: Float[Array, " columns"]

    def of(self, values: Float[Array, "... columns"]) -> Array:
        return (values - self.centre) / self.scale

    def inverse(self) -> "Units":
        return Units(-self.centre / self.scale, 1 / self.scale)


def typical_size(values: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """The geometric mean of the nonzero sizes: no outlier or run of zeros moves it far."""
    sizes = jnp.where(jnp.isnan(values), 0, jnp.abs(values))
    counted = sizes > 1e-9 * sizes.mean(0)
    logs = jnp.log(jnp.where(counted, sizes, 1)).sum(0) / jnp.maximum(counted.sum(0), 1)
    return jnp.where(counted.any(0), jnp.exp(logs), 0)


def survey(values: Float[Array, "rows columns"]) -> tuple[Units, Bool[Array, " columns"]]:
    """Robust units of columns in which NaN is missing, and which of them never vary."""
    lowest = jax.lax.reduce(values, jnp.asarray(jnp.inf, values.dtype), jnp.fmin, [0])
    width = jax.lax.reduce(values, jnp.asarray(-jnp.inf, values.dtype), jnp.fmax, [0]) - lowest
    dead = ~(width > 0)
    lowest = jnp.where(jnp.isinf(lowest), 0, lowest)
    some = values[:: max(1, len(values) // SURVEYED_ROWS) | 1]
    count = jnp.maximum(jnp.sum(~jnp.isnan(some), 0), 1)

    def improve(centre: Array, _: None) -> tuple[Array, Array]:
        size = typical_size(some - centre)
        return centre + jnp.nansum(jnp.clip(some - centre, -6 * size, 6 * size), 0) / count, size

    centre, sizes = jax.lax.scan(improve, lowest + jnp.nansum(some - lowest, 0) / count, length=3)
    # For Gaussian values the geometric mean size is about half the standard deviation.
    scale = jnp.where(sizes[-1] > 0, 2 * sizes[-1], width)
    return Units(centre, jnp.where(dead, jnp.where(lowest == 0, 1, jnp.abs(lowest)), scale)), dead
