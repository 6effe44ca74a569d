"""The autoregressions inside an emission, and which values of a series with gaps are scored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import total
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.inflated import ZeroInflated
from jaxhmm.emissions.linear.emission import LinearEmission, is_linear
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Rows


class LinearPart(NamedTuple):
    """An autoregression, on some `channels` of the whole emission."""

    emission: LinearEmission
    channels: np.ndarray
    # The wrappers that give it atoms, innermost first, each with its channels among theirs.
    wrappers: tuple[tuple[ZeroInflated, np.ndarray], ...] = ()


def linear_parts(emission: Any) -> list[LinearPart]:
    if not emission.order:
        return []
    if is_linear(emission):
        return [LinearPart(emission, np.arange(emission.n_channels))]
    if type(emission) not in (Product, ZeroInflated):  # a subclass may score its rows otherwise
        return []
    found = [
        part._replace(channels=child.channels[part.channels])
        for child in emission.children()
        for part in linear_parts(child.emission)
    ]
    if isinstance(emission, Product):
        return found
    return [p._replace(wrappers=(*p.wrappers, (emission, p.channels))) for p in found]


def split(emission: Any, window: Window) -> tuple[Any, list[Bool[Array, "channels rows"]]]:
    """The table of all but the `linear_parts`, and the values that each of those emitted.

    `window` may have values that are `observed` although a lag is missing.
    """
    if not linear_parts(emission):
        assert window.gaps is not None
        has_lags = ~window.gaps[1].any((0, 1))
        return emission.log_table(window._replace(observed=window.observed & has_lags)), []
    if is_linear(emission):
        return 0.0, [window.seen]
    table: Any = 0.0
    emitted: list[Array] = []
    if isinstance(emission, ZeroInflated):
        atoms, rest = emission._split(window)
        table, window = emission._beside().log_choices(atoms, window), rest
    for child in emission.children():
        own, flags = split(child.emission, child.window(window))
        table, emitted = table + own, emitted + flags
    return table, emitted


class Scoring(NamedTuple):
    """Which values count.

    As in a complete series, the first `order` rows only serve as lags. So do the first values of
    an autoregression's channel that starts later. A row that lacks both a regressor and a value
    says nothing of that value, so the rows after it start anew.
    """

    scored: Bool[Array, "rows channels"]
    has_exog: Bool[Array, " rows"]
    # Before each row, and after all:
    waiting: Int[Array, "rows channels"]  # how many values are yet to serve only as lags
    n_whole: Int[Array, " rows"]  # of the newest lags
    in_gap: Bool[Array, " rows"]  # unless those are all the lags, or all the series so far

    @classmethod
    def of(cls, emission: Emission, rows: Rows, history: Array, waiting: Array) -> "Scoring":
        order, own_order = emission.order, np.zeros(emission.n_channels, np.int32)
        for part in linear_parts(emission):
            own_order[part.channels] = part.emission.order

        def count(before: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, tuple]:
            (waiting, n_whole), (seen, has_exog) = before, row
            begun = total(seen | (waiting < order), jnp.logical_or)
            is_whole = total(seen, jnp.logical_and)
            left = jnp.maximum(waiting - (seen | (begun & (waiting > own_order))), 0)
            left = jnp.where(has_exog | is_whole, left, order)
            return ((left, jnp.where(is_whole, jnp.minimum(n_whole + 1, order), 0)),) * 2

        seen, first = ~jnp.isnan(rows.y), (waiting, n_whole_in(history))
        has_exog = jnp.ones(len(seen), bool) if rows.exog is None else ~jnp.isnan(rows.exog).any(1)
        later = jax.lax.scan(count, first, (seen, has_exog))[1]
        waiting, n_whole = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)
        in_gap = total(waiting != order - n_whole[:, None], jnp.logical_or, 1)
        scored = seen & has_exog[:, None] & (waiting[:-1] == 0)
        return cls(scored, has_exog, waiting, n_whole, in_gap)


def n_whole_in(history: Float[Array, "order channels"]) -> Int[Array, ""]:
    return jnp.cumprod(~jnp.isnan(history).any(1)).sum(dtype=jnp.int32)
