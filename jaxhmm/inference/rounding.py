"""Whether JAX's precision resolves each row in the regimes that could have emitted it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import held_still, if_any
from jaxhmm.backend.platform import by_platform
from jaxhmm.core.engine import Length
from jaxhmm.core.status import TYPICAL_ROWS
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import Window, history_after
from jaxhmm.inputs.series import Rows

FEWEST_SAMPLED = 8
BLOCKS = 32  # XLA sets aside a branch's memory even where it does not run


def loses_rows(
    emission: Emission, rows: Rows, history: Float[Array, "order channels"], length: Length
) -> Bool[Array, ""]:
    """One such row is enough, since a narrow regime may be a rare one."""
    emission, rows, history = held_still((emission, rows, history))
    if len(rows.y) == 1:
        return _look(emission, rows, history)
    # Few models have a regime that is too narrow for its level, and the others need no pass.
    coarse = _rounded(emission, _sampled(rows, length, emission.order))[0]

    def look(rows: Rows, history: Array) -> Array:
        # An accelerator would wait longer to choose than it takes to look.
        return coarse.any() & _look(emission, rows, history)

    return by_platform(rows, history, cpu=partial(_look_if, coarse, emission), accelerator=look)


def _rounded(emission: Emission, window: Window) -> tuple[Array, Array]:
    """The values that rounding might spoil, and those that it does."""
    coarse, lost, shared, far = emission._rounding(window)
    if emission.n_channels == 1 or emission.n_regimes == 1:
        return coarse, lost
    # An outlier usually decides its row. If it cannot, it drowns the channels that could.
    return coarse | shared, lost | (shared & far)


def _look(emission: Emission, rows: Rows, history: Array) -> Bool[Array, ""]:
    window = Window.of(rows, history)
    return jnp.any(_rounded(emission, window)[1] & window.observed)


def _look_if(coarse: Array, emission: Emission, rows: Rows, history: Array) -> Array:
    size = -(-len(rows.y) // BLOCKS)
    starts = np.minimum(size * np.arange(BLOCKS, dtype=np.int32), len(rows.y) - size)

    def look_from(start: Array) -> Array:
        block = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), rows)
        return _look(emission, block, history_after(history, rows.y, start))

    return if_any(coarse, lambda: jax.lax.map(look_from, starts).any(), lambda: jnp.zeros((), bool))


def _sampled(rows: Rows, length: Length, order: int) -> Window:
    """A few rows, back from the last, which show the series' level. Each stands for its lags."""
    count = min(max(len(rows.y) // TYPICAL_ROWS, FEWEST_SAMPLED), TYPICAL_ROWS)
    places = jnp.maximum(length - 1 - jnp.arange(count) * jnp.maximum(length // count, 1), 0)
    some = jax.tree.map(lambda array: array.at[places].get(mode="clip").T, rows)
    y, exog = some.y, jnp.zeros((0, count)) if some.exog is None else some.exog
    window = Window.masking(y, jnp.broadcast_to(y, (order, *y.shape)), exog)
    return window._replace(observed=jnp.ones(y.shape, bool))  # a gap must not hide a regime
