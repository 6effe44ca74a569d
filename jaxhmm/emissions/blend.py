"""An ensemble of emissions, whose probabilities of each row's regime are averaged."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import is_traced, log_sum_exp, safe_log
from jaxhmm.core.constraints import positive, simplex
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.panel import Panel
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option


class Blend(Emission):
    """A weighted average of what each of `parts` makes of a row.

    Part j's evidence is raised to `powers[j]` and turned into regime probabilities, with `shares`
    as the prior. These are averaged by `weights`, so that no part can overrule the rest by being
    sure; a part that lacks its lags abstains. The average over `shares`, raised to `sharpness`, is
    the row's evidence.

    Evidence says nothing of how likely the row itself is. That comes from `laws`.

    Args:
        parts: The emissions that give the evidence.
        laws: The emissions that give the rows' distribution. The first that has its lags gives a
            row's density, mixed over `shares`, and draws new rows. The last must need no lags.
        weights: One for each part, summing to 1.
        powers: The power of each part's evidence.
        shares: Each regime's prior probability.
        sharpness: The power of the averaged evidence.
    """

    parts: tuple[Emission, ...]
    laws: tuple[Emission, ...]
    weights: Float[Any, " parts"] = parameter(simplex)
    powers: Float[Any, " parts"] = parameter(positive)
    shares: Float[Any, " regimes"] = parameter(simplex, trainable=False)
    sharpness: Float[Any, ""] = parameter(positive, default=1.0)

    def __check_init__(self) -> None:
        for name, group in (("parts", self.parts), ("laws", self.laws)):
            if not (type(group) is tuple and group and all(isinstance(e, Emission) for e in group)):
                raise InputError(Option(name), " must be a tuple of one or more emissions.")
        members = self.parts + self.laws
        if len({(each.n_regimes, each.n_channels) for each in members}) > 1:
            raise InputError(
                Option("parts"),
                " and ",
                Option("laws"),
                " must all have the same regimes and channels.",
            )
        if any(each.memory or each.n_exog or each.reads_log_table for each in members):
            raise InputError("A `Blend` takes no regressors, Hamilton's form or `Precomputed`.")
        if self.laws[-1].order:
            raise InputError(
                "The last of ", Option("laws"), " must need no lags: a first row has none."
            )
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

    def renumbered(self, order: Int[ArrayLike, " regimes"]) -> "Blend":
        parts, laws = (tuple(e.renumbered(order) for e in each) for each in (self.parts, self.laws))
        return self.replace(parts=parts, laws=laws, shares=self.shares[order])

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return Blend.prepared(self).log_table(window)

    def prepared(self) -> "_PreparedBlend":
        panel = Panel.of(self.parts + self.laws)
        return _PreparedBlend(panel, self.weights, self.powers, self.shares, self.sharpness)

    def _by_density(self, lags: Array, compute: Callable[[Emission, Array], PyTree]) -> PyTree:
        """`compute(emission, its lags)` for the first of `laws` whose lags are all there."""
        usable = jnp.stack([~jnp.isnan(lags[: each.order]).any() for each in self.laws])
        found = [compute(each, jnp.nan_to_num(lags[: each.order])) for each in self.laws]
        return jax.tree.map(lambda *each: _first(usable, each), *found)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return self._by_density(lags, lambda each, own: each.sample(key, regime, own, exog))

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._by_density(lags, lambda each, own: each.tails(y, own, exog))

    def first_lags(self) -> Array:
        return self.blank_history()

    def noise(self) -> Array | None:
        return self.laws[-1].noise()

    def _rounding(self, window: Window) -> Rounding:
        return self.laws[-1]._rounding(window._replace(lags=window.lags[:0]))


class _PreparedBlend(NamedTuple):
    panel: Panel
    weights: Array
    powers: Array
    shares: Array
    sharpness: Array

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        tables, count = self.panel.tables(window), len(self.weights)
        usable, log_shares = jnp.any(tables != 0, 1), jnp.log(self.shares)[:, None]
        log_probs = jax.nn.log_softmax(self.powers[:, None, None] * tables[:count] + log_shares, 1)
        active = usable[:count] & (self.weights[:, None] > 0)
        # If all abstain, each one gives the prior.
        log_weights = jnp.where(active | ~active.any(0), safe_log(self.weights)[:, None], -jnp.inf)
        pooled = log_sum_exp(log_probs + log_weights[:, None]) - log_shares
        ratio = jax.nn.log_softmax(self.sharpness * pooled + log_shares, 0) - log_shares
        density = _first(usable[count:], log_sum_exp(tables[count:] + log_shares, 1))
        return jnp.where(usable.any(0), ratio + density, 0)


def _first(usable: Bool[Array, "laws ..."], values: Sequence[Array] | Array) -> Array:
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = jnp.where(usable[number], values[number], chosen)
    return chosen
