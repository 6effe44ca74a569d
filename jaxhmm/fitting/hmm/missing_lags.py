"""The E-step of an autoregression with gaps, and the approximation that a search begins with.

Starts, M-steps and preconditioners read a window in which a channel's last value stands in for each
missing lag. The value and the gradient that decide a fit are the filter's own.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import held_still, if_any
from jaxhmm.core.engine import Length
from jaxhmm.core.parameters import static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import FILLER, Window
from jaxhmm.fitting.rows import Padded, by_batch
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.forward_backward import outputs
from jaxhmm.inference.exact.gaps import smoothing
from jaxhmm.inference.exact.gaps.parts import Scoring
from jaxhmm.inputs.series import Rows


def with_stand_ins(
    emission: Emission, approximate: bool, rows: Rows, length: Length
) -> tuple[Window, Bool[Array, ""]]:
    """A series' window with stand-ins, and whether any value that counts has one.

    An `approximate` likelihood leaves out a value that follows an unusually long gap of its own
    channel, which could look like an outlier.
    """
    blank, places = emission.blank_history(), jnp.arange(len(rows.y))[:, None]
    plain, seen = emission.window(rows, blank), ~jnp.isnan(rows.y)

    def completed() -> Window:
        waiting = jnp.full(emission.n_channels, emission.order, jnp.int32)
        counts = Scoring.of(emission, rows, blank, waiting).scored
        last, first = jax.lax.cummax(jnp.where(seen, places, -1)), seen.argmax(0)
        filled = jnp.take_along_axis(rows.y, jnp.maximum(last, first), 0)
        # A channel that starts late is taken to have been at its mean.
        filled = jnp.where(last < 0, jnp.nan_to_num(jnp.nanmean(rows.y, 0), nan=FILLER), filled)
        if approximate:
            usual = jnp.ceil((last[-1] - first) / jnp.maximum(seen.sum(0) - 1, 1))
            counts &= places - jnp.roll(last, 1, 0) <= usual
        lags = Window.of(rows._replace(y=filled), blank).lags
        return plain._replace(lags=lags, observed=plain.observed | counts.T)

    found = if_any(~seen & (places < length), completed, lambda: plain)
    return found, jnp.any(found.observed & ~plain.observed)


class Tabulated(Emission):
    """`y` is another emission's table."""

    reads_log_table = True

    n_regimes: int = static()
    n_past: int = static()

    @property
    def memory(self) -> int:
        return self.n_past

    @property
    def n_channels(self) -> int:
        return self.n_regimes ** (1 + self.memory)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return jnp.where(window.observed, window.y, 0)


def tabulated(
    engine: ExactEngine, batches: tuple[Padded, ...], window: Window
) -> tuple[ExactEngine, tuple[Padded, ...]]:
    """An engine and rows whose likelihood is that of `window`, which holds the rows end to end."""
    table = engine.emission.log_table(window).T
    table = jnp.where(jnp.isnan(table), -np.inf, table)  # or it would count as missing
    each = zip(batches, by_batch(table, batches), strict=True)
    batches = tuple(Padded(rows._replace(y=y, exog=None), lengths) for (rows, lengths), y in each)
    emission = Tabulated(engine.emission.n_regimes, engine.emission.memory)
    return dataclasses.replace(engine, emission=emission), batches


def expectations(engine: Any, rows: Rows, length: Length) -> dict[str, Array]:
    """As `gradient.expectations`. Only `total` can be differentiated."""
    found = engine.through_gaps(engine.init(), rows, length, "terms", "log_states", "shares")[0]
    states, pairs = smoothing.smoothed(engine.graph, held_still(found), length)
    weights = states if engine.emission.memory else engine.to_regimes(states)
    result = {"total": found.terms.sum(), "weights": weights, "first": states[0]}
    if rows.covariates is None:
        return result | {"counts": pairs.sum(0)}
    return result | {"pairs": outputs.to_regimes(engine.graph, pairs)}
