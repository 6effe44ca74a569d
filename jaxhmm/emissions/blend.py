"""Several emissions that vote on each row's regime."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import is_traced, log_sum_exp, safe_log
from jaxhmm.core.constraints import positive, simplex
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.emissions.base import Emission, TableEmission
from jaxhmm.emissions.panel import Panel
from jaxhmm.emissions.window import Window


class Blend(TableEmission):
    """A weighted average of what each of `parts` makes of a row.

    Part j's evidence is raised to `powers[j]` and turned into regime probabilities, with `shares`
    as the prior. These are averaged by `weights`, so that no part can overrule the rest by being
    sure; a part that lacks its lags abstains. The average over `shares`, raised to `sharpness`, is
    the row's evidence.

    Evidence says nothing of how likely the row itself is. That comes from `laws`: the first of
    them that has its lags gives the row's density, mixed over `shares`, and draws new rows.
    """

    parts: tuple[Any, ...]
    laws: tuple[Any, ...]
    weights: Any = parameter(simplex)
    powers: Any = parameter(positive)
    shares: Any = parameter(simplex, trainable=False)
    sharpness: Any = parameter(positive, default=1.0)

    def __check_init__(self) -> None:
        for name, group in (("parts", self.parts), ("laws", self.laws)):
            if not (type(group) is tuple and group and all(isinstance(e, Emission) for e in group)):
                raise ValueError(f"`{name}` must be a tuple of one or more emissions.")
        members = self.parts + self.laws
        if len({(each.n_regimes, each.n_channels) for each in members}) > 1:
            raise ValueError("`parts` and `laws` must all have the same regimes and channels.")
        if any(each.memory or each.n_exog or each.reads_log_table for each in members):
            raise ValueError("A `Blend` takes no regressors, Hamilton's form or `Precomputed`.")
        if self.laws[-1].order:
            raise ValueError("The last of `laws` must need no lags: a first row has none.")
        check_shape("weights", self.weights, "one for each part", (len(self.parts),))
        check_shape("powers", self.powers, "one for each part", (len(self.parts),))
        check_shape("shares", self.shares, "one for each regime", (members[0].n_regimes,))
        check_shape("sharpness", self.sharpness, "one number", ())
        if not is_traced(self.shares):
            positive.check("shares", np.asarray(self.shares))

    @property
    def n_regimes(self) -> int:
        return self.shares.shape[0]

    @property
    def n_channels(self) -> int:
        return self.laws[0].n_channels

    @property
    def order(self) -> int:
        return max(each.order for each in self.parts + self.laws)

    def renumbered(self, order: Any) -> "Blend":
        parts, laws = (tuple(e.renumbered(order) for e in each) for each in (self.parts, self.laws))
        return self.replace(parts=parts, laws=laws, shares=self.shares[order])

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self.prepared().log_table(window)

    def prepared(self) -> "_Ballot":
        panel = Panel.of(self.parts + self.laws)
        return _Ballot(panel, self.weights, self.powers, self.shares, self.sharpness)

    def _by_law(self, lags: Array, compute: Any) -> Any:
        """`compute(law, its lags)` for the first law whose lags are all there."""
        usable = jnp.stack([~jnp.isnan(lags[: law.order]).any() for law in self.laws])
        found = [compute(law, jnp.nan_to_num(lags[: law.order])) for law in self.laws]
        return jax.tree.map(lambda *each: _first(usable, each), *found)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return self._by_law(lags, lambda law, own: law.sample(key, regime, own, exog))

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._by_law(lags, lambda law, own: law.tails(y, own, exog))

    def first_lags(self) -> Array:
        return self.blank_history()

    def noise(self) -> Array | None:
        return self.laws[-1].noise()


class _Ballot(NamedTuple):
    panel: Panel
    weights: Array
    powers: Array
    shares: Array
    sharpness: Array

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        tables, count = self.panel.tables(window), len(self.weights)
        usable, log_shares = jnp.any(tables != 0, 1), jnp.log(self.shares)[:, None]
        opinions = jax.nn.log_softmax(self.powers[:, None, None] * tables[:count] + log_shares, 1)
        speaks = usable[:count] & (self.weights[:, None] > 0)
        # If all abstain, each one's opinion is the prior.
        votes = jnp.where(speaks | ~speaks.any(0), safe_log(self.weights)[:, None], -jnp.inf)
        pooled = log_sum_exp(opinions + votes[:, None]) - log_shares
        ratio = jax.nn.log_softmax(self.sharpness * pooled + log_shares, 0) - log_shares
        density = _first(usable[count:], log_sum_exp(tables[count:] + log_shares, 1))
        return jnp.where(usable.any(0), ratio + density, 0)


def _first(usable: Bool[Array, "laws ..."], values: Any) -> Array:
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = jnp.where(usable[number], values[number], chosen)
    return chosen
