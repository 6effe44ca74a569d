"""Forecasts from a series that ends in a gap, whose lags must be drawn first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import total
from jaxhmm.core.engine import Length
from jaxhmm.core.parameters import Block
from jaxhmm.emissions.window import history_after, pushed

LONGEST_REPLAY = 128


class LastLags(Block):
    """The last run of complete rows that can serve as lags, and how long ago it ended."""

    values: Float[Array, "order channels"]  # newest first; zeros until there is one
    age: Int[Array, ""]  # at most LONGEST_REPLAY

    @classmethod
    def none(cls, history: Float[Array, "order channels"]) -> "LastLags":
        return cls(jnp.zeros_like(history), jnp.int32(LONGEST_REPLAY))

    def after(self, history: Array, y: Float[Array, "rows channels"], length: Length) -> "LastLags":
        order, rows = len(self.values), jnp.arange(len(y), dtype=jnp.int32)
        whole = ~jnp.isnan(jnp.concatenate([history[:order][::-1], y])).any(-1)
        runs = jnp.stack([whole[lag + 1 : lag + 1 + len(y)] for lag in range(order)])
        end = jnp.max(jnp.where(total(runs, jnp.logical_and) & (rows < length), rows + 1, 0))
        values = jnp.where(end > 0, history_after(history[:order], y, end), self.values)
        age = jnp.minimum(length - end + jnp.where(end > 0, 0, self.age), LONGEST_REPLAY)
        return LastLags(values, age.astype(jnp.int32))

    def replayed(self, lags: Array, draw: Callable[..., Array], key: Array) -> Array:
        """`lags` with the missing ones filled in, by `draw(row, key, lags)` through the gap."""

        def advance(drawn: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
            ago, key = item
            seen = lags.at[ago].get(mode="fill", fill_value=jnp.nan)
            y = draw(seen, key, drawn)
            return jnp.where(ago < self.age, pushed(drawn, y), drawn), None

        items = jnp.arange(LONGEST_REPLAY)[::-1], jax.random.split(key, LONGEST_REPLAY)
        return jax.lax.scan(advance, self.values, items)[0]
