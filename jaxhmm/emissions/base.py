"""The base class of everything that a regime can emit."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, total
from jaxhmm.core.parameters import Block, derived
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Rows


class Emission(Block):
    """The law of a row given its regime. A subclass declares parameters and gives `log_density`.

    Set `order`, `n_channels` and `n_exog` on the subclass if it has lags, several channels or
    regressors. `sample` is needed only to sample and forecast, and `cdf` only for residuals.
    """

    @derived
    def n_regimes(self) -> int:
        """By default, the length of the first parameter that is not a scalar."""
        return next(leaf.shape[0] for leaf in jax.tree.leaves(self) if getattr(leaf, "shape", ()))

    @derived
    def n_channels(self) -> int:
        return 1

    @derived
    def order(self) -> int:
        """How many past rows a row depends on."""
        return 0

    @derived
    def n_exog(self) -> int:
        return 0

    @property
    def memory(self) -> int:
        """How many past regimes a row depends on. With any, tables have one row for each path."""
        return 0

    @property
    def reads_log_table(self) -> bool:
        """Whether `y` holds log-likelihoods rather than values."""
        return False

    @property
    def can_sample(self) -> bool:
        return type(self).sample is not Emission.sample and not self.reads_log_table

    @abc.abstractmethod
    def log_density(
        self,
        y: Float[Array, " channels"],
        lags: Float[Array, "order channels"],
        exog: Float[Array, " regressors"],
    ) -> Float[Array, "regimes ..."]:
        """One row's log-density in each regime; `lags[0]` is the row before.

        Where channels are independent, return (regimes, channels): missing ones are then left out.
        """

    def sample(self, key: Array, regime: Int[Array, ""], lags: Array, exog: Array) -> Array:
        """Draw one row."""
        raise ValueError(f"{type(self).__name__} has no `sample`, so it cannot draw rows.")

    def cdf(self, y: Array, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        """Each channel's probability of a value up to `y`, in each regime."""
        raise ValueError(f"{type(self).__name__} has no `cdf`, so it has no pseudo-residuals.")

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        """The probabilities below and above `y`. A count shares its own mass between them."""
        below = self.cdf(y, lags, exog)
        return below, 1 - below

    def moments(self, exog: Array) -> tuple[Array, Array] | None:
        """Each regime's mean and variance, (regimes, channels), where there are no lags."""
        return None

    def noise(self) -> Float[Array, " channels"] | None:
        """Each channel's largest noise scale, if rounding the data could drown it."""
        return None

    def renumbered(self, order: Any) -> Self:
        """New regime k is old regime `order[k]`."""

        def permute(leaf: Any) -> Any:
            return leaf[order] if getattr(leaf, "shape", ())[:1] == (len(order),) else leaf

        return jax.tree.map(permute, self)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        """The log-density of what is observed in each row; 0 where nothing is."""
        table = jax.vmap(self.log_density, -1, -1)(window.y, window.lags, window.exog)
        shape, regimes, channels = table.shape[:-1], self.n_regimes, len(window.y)
        if shape == (regimes, channels):
            return sum_observed(table, window)
        if shape != (regimes,):
            raise ValueError(
                f"`log_density` of {type(self).__name__} returned shape {shape}, but must return "
                f"({regimes},) or ({regimes}, {channels}); check `n_regimes` and `n_channels`."
            )
        # A joint density cannot leave a channel out, so such a row is reported, not guessed.
        partial_row = jnp.where(window.usable, jnp.nan, 0)
        return jnp.where(total(window.observed, jnp.logical_and), table, partial_row)

    def prepared(self) -> Any:
        """A pytree with this `log_table`, and with the work that no row affects already done."""
        return self

    def blank_history(self) -> Float[Array, "order channels"]:
        """The lags of a series' first row: all missing."""
        return jnp.full((self.order, self.n_channels), jnp.nan, float_dtype())

    def first_lags(self) -> Float[Array, "order channels"]:
        """The lags from which a sampled series starts."""
        return jnp.zeros_like(self.blank_history())

    def log_evidence(
        self, rows: Rows, history: Float[Array, "order channels"]
    ) -> tuple[Float[Array, "rows regimes"], Bool[Array, " rows"]]:
        """A series' table of log-densities, and which rows are usable. Labels are not applied."""
        window = Window.of(rows, history)
        return self.log_table(window).T, window.usable


class TableEmission(Emission):
    """An emission written for many rows at once, which is how the built-in ones are fast."""

    @abc.abstractmethod
    def log_table(self, window: Window) -> Float[Array, "regimes rows"]: ...

    def log_density(self, y: Array, lags: Array, exog: Array) -> Float[Array, " regimes"]:
        return self.log_table(one_row(y, lags, exog))[:, 0]

    def cdf(self, y: Array, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        return self.tails(y, lags, exog)[0]

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        raise ValueError(f"{type(self).__name__} has no ordered values, so no pseudo-residuals.")


def one_row(y: Array, lags: Array, exog: Array) -> Window:
    return Window.masking(*(jnp.asarray(a, float_dtype())[..., None] for a in (y, lags, exog)))


def sum_observed(terms: Float[Array, "regimes channels rows"], window: Window) -> Array:
    """Add up independent channels' log-densities, leaving out the missing."""
    return total(jnp.where(window.observed, terms, 0), axis=1)
