"""Forecast paths: each draws its next row from its weights, and then filters it as `step` would."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import if_any
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import pushed
from jaxhmm.inference.kernel.method import Evidence, KernelMethod
from jaxhmm.inference.kernel.references import References
from jaxhmm.inference.partial_rows import completed
from jaxhmm.inputs.series import Rows

DRAWN_ROWS_AT_ONCE = 512
FEWEST_PATHS_AT_ONCE = 16


class ForecastPaths(NamedTuple):
    """A group of paths is one block of rows. Its references are the real past, held once, and
    every row that the group has drawn, of which each path counts only its own."""

    emission: Emission
    method: KernelMethod
    evidence: Callable[[Rows, Array], Evidence]
    belief: Any
    future: Rows

    def simulate(self, key: Array, count: int) -> tuple[Float[Array, "horizon regimes"], Array]:
        """The mean weights of each step, and the draws: (horizon, paths, channels)."""
        fitting = max(FEWEST_PATHS_AT_ONCE, DRAWN_ROWS_AT_ONCE // len(self.future.y))
        size = min(count, 1 << fitting.bit_length() - 1)
        keys = jax.random.split(key, count // size)
        weights, draws = jax.lax.map(partial(self._group, size), keys)
        draws = draws.swapaxes(0, 1).reshape(len(self.future.y), count, -1)
        return weights.mean(0), draws

    def _group(self, size: int, key: Array) -> tuple[Array, Array]:
        belief, horizon, window = self.belief, len(self.future.y), self.method.window
        # The step at which each reference was seen, and the paths that saw it.
        when = np.concatenate([np.arange(-window, 0), np.repeat(np.arange(horizon), size)])
        whose = np.hstack(
            [np.ones((size, window), bool), np.tile(np.eye(size, dtype=bool), horizon)]
        )

        def describe(trackers: Any, histories: Array, blank: Rows, y: Array) -> tuple[Any, Any]:
            def one(tracker: Any, history: Array, y: Array) -> tuple[Any, References]:
                row = jax.tree.map(lambda array: array[None], blank._replace(y=y))
                tracker, seen = self.method.describe(tracker, self.evidence(row, history), 1)
                return tracker, jax.tree.map(lambda array: array[0], seen)

            return jax.vmap(one)(trackers, histories, y)

        def advance(carry: tuple, item: tuple[Array, Rows]) -> tuple[tuple, tuple[Array, Array]]:
            (trackers, histories, lags, known), (step, blank) = carry, item
            ahead = describe(trackers, histories, blank, jnp.tile(blank.y, (size, 1)))[1]
            counts = whose & known.usable & (when >= step - window)
            weights = self.method.estimate(ahead, known, counts).predictive
            gap_keys, keys = jax.random.split(jax.random.fold_in(key, step), (2, size))
            if (last := belief.last_lags) is not None:

                def replay(lags: Array, weights: Array, key: Array) -> Array:
                    return last.replayed(
                        lags, lambda seen, *given: self._draw(blank, seen, weights, *given), key
                    )

                replays = partial(jax.vmap(replay), lags, weights, gap_keys)
                lags = if_any((step == 0) & (last.age > 0), replays, lambda: carry[2])
            y = jax.vmap(partial(self._draw, blank, None))(weights, keys, lags)
            trackers, seen = describe(trackers, histories, blank, y)
            write = partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=window + step * size, axis=0
            )
            push = jax.vmap(pushed)
            carry = trackers, push(histories, y), push(lags, y), jax.tree.map(write, known, seen)
            return carry, (weights.mean(0), y)

        start = belief.tracker, belief.history, belief.history[: self.emission.order]
        start = jax.tree.map(lambda array: jnp.broadcast_to(array, (size, *array.shape)), start)
        known = jax.tree.map(
            lambda array: jnp.pad(array, [(0, horizon * size), (0, 0)][: array.ndim]), belief.memory
        )
        steps = jnp.arange(horizon, dtype=jnp.int32), self.future
        return jax.lax.scan(advance, (*start, known), steps)[1]

    def _draw(
        self, blank: Rows, seen: Array | None, weights: Array, key: Array, lags: Array
    ) -> Array:
        """A row, given the channels of it that were `seen`."""
        regime_key, value_key = jax.random.split(key)
        regime = jax.random.choice(regime_key, len(weights), p=weights)
        exog = jnp.zeros(0) if blank.exog is None else blank.exog
        if seen is not None:
            return completed(self.emission, value_key, regime, seen, lags, exog)
        y = self.emission.sample(value_key, regime, lags, exog)
        return jnp.reshape(y, blank.y.shape).astype(blank.y.dtype)
