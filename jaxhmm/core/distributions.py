"""What a forecast asks of one row's distribution, and the answers that draws give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Levels = Float[Array, " levels"]
ByLevel = Float[Array, "levels channels"]


class Distribution(Protocol):
    """Of one row. Quantiles and moments are each channel's own."""

    def moments(self) -> tuple[Array, Array] | tuple[None, None]:
        """The mean and the variance; `None` if the model emits no values."""

    def quantiles(self, levels: Levels) -> ByLevel: ...

    def shortfalls(self, levels: Levels) -> ByLevel:
        """The mean of the lowest share `level` of the outcomes."""

    def draws(self) -> Float[Array, "draws channels"]: ...


Ask = Callable[[Distribution], Any]
Question = Literal["moments", "quantiles", "shortfalls", "draws"]


@dataclass(frozen=True, eq=False)
class Asking:
    """An `Ask` that can be read."""

    question: Question
    levels: Array | None = None

    def __call__(self, distribution: Distribution) -> Any:
        given = () if self.levels is None else (self.levels.ravel(),)
        return getattr(distribution, self.question)(*given)


class Draws(NamedTuple):
    """Equally weighted draws."""

    values: Float[Array, "draws channels"]

    def moments(self) -> tuple[Array, Array]:
        offset = self.values - self.values[0]  # a sum of thousands of large levels would round
        return self.values[0] + offset.mean(0), offset.var(0)

    def quantiles(self, levels: Levels) -> ByLevel:
        # Always one of the draws, so that a quantile of counts is a count.
        return jnp.quantile(self.values, levels, axis=0, method="nearest")

    def shortfalls(self, levels: Levels) -> ByLevel:
        edge = self.quantiles(levels)
        excess = jnp.maximum(edge[:, None] - self.values, 0).mean(1)
        return edge - excess / jnp.maximum(levels, 1 / len(self.values))[:, None]

    def draws(self) -> Float[Array, "draws channels"]:
        return self.values


def of_running_sums(by_row: Float[Array, "horizon paths channels"], ask: Ask) -> Any:
    """`ask` of the paths' sums up to each row, stacked."""
    return jax.lax.map(lambda y: ask(Draws(y)), jnp.cumsum(by_row, 0))
