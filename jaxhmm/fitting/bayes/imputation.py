"""An autoregression's missing values as further unknowns of the Gibbs sampler."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.fitting.rows import Padded
from jaxhmm.inference import partial_rows
from jaxhmm.inputs.series import Rows

Values = Float[Any, "series rows channels"]


def interpolated(batch: Padded) -> Values:
    """First values for the gaps inside each series. A row that lacks a regressor keeps its own."""
    y, exog = np.array(batch.rows.y), batch.rows.exog
    for own in y:
        seen = ~np.isnan(own)
        if (rows := np.flatnonzero(seen.any(1))).size:
            inner = np.arange(rows[0], rows[-1] + 1)
            for values, known in zip(own.T, seen.T, strict=True):
                places = np.flatnonzero(known)
                # The rows are in standard units, so 0 is typical of a channel that is never seen.
                values[inner] = np.interp(inner, places, values[known]) if places.size else 0
    return y if exog is None else np.where(np.isnan(exog).any(-1)[..., None], batch.rows.y, y)


def redrawn(
    emission: Any, key: PRNGKeyArray, rows: Rows, values: Array, path: Int[Array, " rows"]
) -> Float[Array, "rows channels"]:
    """One series' `values`, after a Metropolis step for each row that `rows` lack some of.

    A proposal follows the row's own regression, so only the rows that read it as a lag judge it.
    Rows that lie further apart than that are independent, and move together.
    """
    order, places, blank = emission.order, jnp.arange(len(path)), emission.blank_history()

    def later_terms(values: Array) -> Float[Array, " rows"]:
        table = emission.log_table(emission.window(rows._replace(y=values), blank))
        terms = jnp.pad(jnp.take_along_axis(table, path[None], 0)[0], (0, order))
        return sum(terms[lag : lag + len(path)] for lag in range(1, order + 1))  # type: ignore[return-value]

    def move(values: Array, turn: Array) -> tuple[Array, None]:
        row_key, accept_key = jax.random.split(jax.random.fold_in(key, turn))
        window = emission.window(rows._replace(y=values), blank)
        complete = jax.vmap(partial_rows.completed, (None, 0, 0, 0, -1, -1))
        keys = jax.random.split(row_key, len(path))
        drawn = complete(emission, keys, path, rows.y, window.lags, window.exog)
        moves = window.usable & (places % (order + 1) == turn)
        proposed = jnp.where(moves[:, None], drawn, values)
        gain = later_terms(proposed) - later_terms(values)
        accepted = jnp.log(jax.random.uniform(accept_key, gain.shape, gain.dtype)) < gain
        return jnp.where(accepted[:, None], proposed, values), None

    return jax.lax.scan(move, values, jnp.arange(order + 1))[0]
