"""When a regime owes its likelihood to a few rows, and how low its noise may go.

The rules are the same for every family. An emission says only what its noise is, in its `traits`
and its estimator's `spreads`. Variances are in standard units.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.core.estimation import FitContext
from jaxhmm.core.paths import parameters_of
from jaxhmm.core.validity import blocks
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.estimator import Spread, has_too_few
from jaxhmm.inputs.messages import Message, Option
from jaxhmm.inputs.units import typical_size

# Noise is at least this share of a channel's typical step from one row to the next.
QUIETEST = 1e-4
DEAD_VARIANCE = 1e-6  # of a channel that never varies
DEPENDENT_VARIANCE = 1e-3  # of a channel, given others of which it is a combination
NARROW_VARIANCE = 1e-3  # of a recursion that clings to a repeated value
FEWEST_REPEATS = 5  # fewer equal values may be a coincidence
NARROWER = 20  # times the usual scale, which makes a handful of rows suspect
HANDFUL = 6  # times the rows that could be fitted exactly


class Collapse(NamedTuple):
    """The ways in which a regime can owe its likelihood to a few rows."""

    thin: Bool[Array, " regimes"]  # it has too few rows for its parameters
    narrow: Bool[Array, " regimes"]  # it has a handful that lie far closer together than others'
    constant: Bool[Array, "regimes channels"]  # its noise is on the floor
    scarce: Bool[Array, "regimes channels"]  # it has the rows, but too few of them have this value


def collapse(
    emission: Emission,
    occupancy: Float[Array, " regimes"],
    n_values: Float[Array, "regimes channels"],
    context: FitContext,
) -> Collapse:
    """Which regimes have collapsed, given their expected numbers of rows and of values."""
    thin, narrow = has_too_few(occupancy, 1.5), jnp.zeros(len(occupancy), bool)
    constant = scarce = jnp.zeros(n_values.shape, bool)
    for spread in emission.estimator(context).spreads():
        shares = jnp.ones((len(occupancy), 1, len(spread.channels))) * spread.shares
        rows, fewest = occupancy[:, None] * shares.max(2), spread.exact_rows + 1.5
        seen = n_values[:, spread.channels]
        values = seen * shares.sum(1)
        # A regime that is always on an atom has no use for its density.
        used = (rows > 0.5) | (rows == occupancy[:, None])
        if rows.shape[1] == 1:  # a mixture may leave a component all but empty
            thin |= has_too_few(rows[:, 0], fewest) & used[:, 0]
        too_few = has_too_few(seen, fewest) | (has_too_few(values, fewest) & (values > 0.5))
        if spread.variance is not None:
            alive = ~context.dead[spread.channels]
            lowest = DEAD_VARIANCE if spread.is_recursive else 1.5 * context.floor[spread.channels]
            on_floor = jnp.any((spread.variance < lowest) & alive & used[..., None], 1)
            constant |= _on_channels(on_floor, spread.channels, emission.n_channels)
            narrow |= _is_narrow(spread, rows, alive).any(1)
            too_few |= on_floor & (values > 0.5) & (values < FEWEST_REPEATS - 0.5)
        has_gaps = values < rows.sum(1, keepdims=True) - 0.5
        scarce |= _on_channels(too_few & has_gaps, spread.channels, emission.n_channels)
    return Collapse(thin, narrow, constant & ~scarce, scarce & ~thin[:, None])


def _is_narrow(spread: Spread, rows: Array, alive: Array) -> Bool[Array, "regimes parts"]:
    variance = spread.variance if spread.relative is None else spread.relative
    assert variance is not None
    if spread.is_recursive:
        return jnp.any(variance < NARROW_VARIANCE, -1)
    log_scale = jnp.sum(alive * jnp.log(variance), -1) / jnp.maximum(2 * alive.sum(), 1)
    narrow = log_scale < jnp.sum(rows * log_scale) / rows.sum() - math.log(NARROWER)
    handful = (rows > 0.5) & (rows < HANDFUL * (spread.exact_rows + 0.5))
    return narrow & handful & (spread.exact_rows > 0)


def spike_widths(
    emission: Emission, usual: Array, context: FitContext
) -> Float[Array, "regimes channels"]:
    """Where noise is far below the `usual` variance of a step, a distance between the two; else 0.

    Clusters that lie far apart are that narrow too, but leave no rows for a wide regime or a tail.
    """
    variance = jnp.zeros((emission.n_regimes, emission.n_channels))
    for spread in emission.estimator(context).spreads():
        if spread.variance is not None and not spread.is_recursive:
            variance += _on_channels(spread.variance.max(1), spread.channels, emission.n_channels)
    narrow = (variance * NARROWER**2 < usual) & ~context.dead
    narrow &= ~narrow.all(0) | ~emission.traits.light_tails
    return jnp.where(narrow, jnp.sqrt(jnp.sqrt(variance * usual)), 0)


def _on_channels(values: Array, channels: np.ndarray, count: int) -> Array:
    """The values of some `channels`, among zeros. A scatter would compile more slowly."""
    own = np.arange(count)[:, None] == channels
    return values[:, own.argmax(1)] * own.any(1)


def has_floor(emission: Emission) -> Bool[np.ndarray, " channels"]:
    """Whether the least variance bounds each channel's density. It does not bound a recursion's."""
    found = np.ones(emission.n_channels, bool)
    for spread in emission.estimator().spreads():
        found[spread.channels] = not spread.is_recursive
    return found


def noise_limits(
    emission: Emission, steps: Float[Array, "rows channels"], resolution: Array, dead: Array
) -> tuple[Array, Array, Array]:
    """Each channel's least variance, whether it has no variance of its own, and its usual one.

    At the floor of rounded data, a density times the `resolution` is at most 1, as a probability
    is.

    Args:
        emission: What is fitted.
        steps: Differences of neighbouring rows.
        resolution: Of each channel, if it is rounded; else 0.
        dead: Whether each channel never varies.
    """
    step, rounding = typical_size(steps), jnp.asarray(resolution) ** 2 / math.tau
    rounding *= has_floor(emission)
    usual, dead = jnp.where(step > 0, jnp.minimum(step, 1), 1) ** 2, jnp.asarray(dead)
    floor = jnp.where(dead, DEAD_VARIANCE, jnp.maximum(QUIETEST**2 * usual, rounding))
    for channels in emission.traits.covariances.values():
        left, dependent = _unexplained(steps[:, channels])
        own = jnp.maximum(floor[channels] * left, rounding[channels])
        floor = floor.at[channels].set(jnp.where(dependent, DEPENDENT_VARIANCE, own))
        dead = dead.at[channels].set(dead[channels] | dependent)
        usual = usual.at[channels].multiply(left)
    return floor, dead, usual


def _unexplained(steps: Float[Array, "rows channels"]) -> tuple[Array, Array]:
    """The share of each channel's variance that those before it leave, and whether that is none."""
    # Directions only, so that neither outliers nor jumps between regimes pass for dependence.
    steps = jnp.where(jnp.isnan(steps), 0, steps)
    lengths = jnp.linalg.norm(steps, axis=1, keepdims=True)
    directions = steps / jnp.where(lengths > 0, lengths, 1)
    spread = matmul(directions.T, directions)
    own, small = spread.diagonal(), max(1e-12, 100 * jnp.finfo(steps.dtype).eps)
    spread += jnp.diag(small * own + (own == 0))
    left = linalg.inverse_root(spread).diagonal() ** -2 / spread.diagonal()
    return jnp.maximum(left, small / QUIETEST**2), left < 10 * small * len(own)


def shortage(emission: Emission, rows: int, context: FitContext) -> Message | None:
    """What so many usable rows are too few for, as the end of a sentence; None if enough."""
    for path, channels in emission.traits.covariances.items():
        matrices = math.prod(parameters_of(emission)[path].value.shape[path in context.shared : -2])
        if path not in context.held and rows <= matrices * len(channels):
            what = f"{matrices} full covariance(s) of {len(channels)} channels; use "
            return Message(what, Option("covariance", "diagonal"), ".")
    return None


def spectral_radii(emission: Emission) -> np.ndarray:
    """Each regime's largest, of any autoregression inside; above 1 it is explosive. On the host."""
    radii = np.zeros(emission.n_regimes)
    for block in blocks(emission):
        if isinstance(block, Emission) and block.order and block.traits.linear:
            radii = np.maximum(radii, _radii(np.asarray(vars(block)["ar"], np.float64)))
    return radii


def _radii(ar: np.ndarray) -> np.ndarray:
    """Of each regime's companion matrix."""
    ar = ar[..., None, None] if ar.ndim == 2 else ar
    regimes, order, channels, _ = ar.shape
    matrices = np.tile(np.eye(order * channels, k=-channels), (regimes, 1, 1))
    matrices[:, :channels] = ar.swapaxes(1, 2).reshape(regimes, channels, -1)
    return np.abs(np.linalg.eigvals(np.nan_to_num(matrices))).max(1)
