"""Special functions in forms that keep their digits in float32, and that XLA vectorises.

The densities follow Loader (2000): the textbook forms subtract huge terms where counts or shapes
are large.
"""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul, quick_log, total

_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
# With fewer terms a fused sum beats a matrix product.
FEWEST_IN_A_PRODUCT = 5


def _is_wide(value: Array) -> bool:
    return value.dtype == jnp.float64


def moderate_log(value: Array) -> Array:
    """The log of a value in float32's range."""
    return quick_log(value) if _is_wide(value) else jnp.log(value)


def softplus(value: Array) -> Array:
    """log(1 + exp(value))."""
    small = jnp.exp(jnp.where(value > 0, -value, value))
    if _is_wide(value):
        rest = jnp.where(
            small < 1e-4, small * (1 - small * (0.5 - small / 3)), quick_log(1 + small)
        )
    else:
        rest = jnp.log1p(small)
    return jnp.where(value > 0, value, 0) + rest


def _polynomial(coefficients: tuple[float, ...], value: Array) -> Array:
    return functools.reduce(lambda inner, own: own + value * inner, coefficients[::-1])  # type: ignore[arg-type, return-value]


def _shifted_stirling(value: Array) -> tuple[Array, Array, Array]:
    """Where `value` is too small for Stirling's series; the series further up; and the rest."""
    shift = 8 if _is_wide(value) else 3
    small = value < shift
    moved, low = jnp.where(small, value + shift, value), jnp.where(small, value, 0)
    log = moderate_log(moved)
    series = (math.log(math.tau) + log) / 2 + _polynomial(_STIRLING_SERIES, moved**-2) / moved
    product = functools.reduce(jnp.multiply, (low + step for step in range(1, shift + 1)))
    return small, series, moved * (log - 1) - jnp.where(small, moderate_log(product), 0)


def log_factorial(count: Array) -> Array:
    """Of whole numbers."""
    _, series, rest = _shifted_stirling(count)
    return jnp.where(count > 1, series + rest, 0)


def stirling(value: Array) -> Array:
    """log(value!) - value log(value) + value, of any positive value."""
    small, series, rest = _shifted_stirling(value)
    return series + jnp.where(small, rest - value * (moderate_log(value) - 1), 0)


def deviance(value: Array | float, gap: Array, log_ratio: Array) -> Array:
    """gap - value * log_ratio, where `log_ratio` is log(1 + gap / value).

    Where the two nearly cancel it is a series in `gap`, so `log_ratio` need not have every digit.
    """
    ratio = gap / (2 * value + gap)
    near = jnp.abs(ratio) < 0.25
    ratio = jnp.where(near, ratio, 0)
    odd = tuple(2 / (2 * n + 3) for n in range(12 if _is_wide(ratio) else 5))
    series = ratio * (gap - value * ratio**2 * _polynomial(odd, ratio**2))
    return jnp.where(near, series, gap - value * log_ratio)


def log_poisson(count: Array, mean: Array, log_mean: Array) -> Array:
    """The log of the probability of a `count`."""
    least = jnp.maximum(count, 1)
    terms = deviance(least, mean - least, log_mean - moderate_log(least)) + stirling(least)
    return -jnp.where(count > 0, terms, mean)


def summed_logs(
    logs: Float[Array, "regimes outcomes"], counts: Float[Array, "outcomes rows"]
) -> Float[Array, "regimes rows"]:
    """logs @ counts, in which a count of zero cancels even a log of -inf."""
    lowest = -1e30
    logs = jnp.where(logs == -jnp.inf, lowest, logs)
    if len(counts) < FEWEST_IN_A_PRODUCT:
        sums = total(logs[..., None] * counts, axis=1)
    else:
        sums = matmul(logs, counts)
    return jnp.where(sums < lowest / 2, -jnp.inf, sums)
