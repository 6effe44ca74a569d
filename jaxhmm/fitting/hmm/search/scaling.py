"""A model and its data in standard units, so that no fit depends on the data's own."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.estimator import Follows
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION, Entries
from jaxhmm.fitting.hmm.training import Padded
from jaxhmm.inputs.series import Rows
from jaxhmm.inputs.units import SURVEYED_ROWS, Units, survey


class Scaling(NamedTuple):
    """The units of `y`, `exog` and `covariates`."""

    y: Units
    exog: Units
    covariates: Units

    def inverse(self) -> "Scaling":
        return Scaling(*(units.inverse() for units in self))

    def rows(self, rows: Rows) -> Rows:
        arrays = (None if a is None else units.of(a) for units, a in zip(self, rows, strict=False))
        return Rows(*arrays, rows.labels)  # type: ignore[call-arg]

    def model(self, model: Any) -> Any:
        """The model that says of the rows in these units what `model` says of the rows."""
        chain = model.chain.estimator().rescaled(self.covariates) or model.chain
        return model.replace(
            chain=chain, emission=model.emission.estimator().rescaled(self.y, self.exog)
        )


def end_to_end(batches: tuple[Padded, ...], role: str) -> Float[Array, "rows columns"]:
    """One input of all series, in which padding is missing."""
    parts = []
    for rows, lengths in batches:
        values = getattr(rows, role)
        if role != "y":  # whose padding is missing already
            real = jnp.arange(values.shape[1]) < lengths[:, None]
            values = jnp.where(real[..., None], values, jnp.nan)
        parts.append(values.reshape(-1, values.shape[-1]))
    return jnp.concatenate(parts)


def scaling_of(
    model: Any, batches: tuple[Padded, ...], entries: Entries
) -> tuple[Scaling, Bool[Array, " channels"]]:
    """Robust units, as far as the model can follow them; and the channels that never vary."""
    # A tied level is no more free to move than a shared one.
    context = entries.context()._replace(shared=entries.shared | entries.tied)
    y, exog = model.emission.estimator(context.part(EMISSION)).follows()
    covariates = Follows.NOTHING
    if model.chain.n_covariates and model.chain.estimator().rescaled(
        _unchanged(model.chain.n_covariates)
    ):
        covariates = Follows(1 + model.chain.estimator(context.part(CHAIN)).can_centre())

    def units(role: str, how: Any) -> tuple[Units, Any]:
        if getattr(batches[0].rows, role) is None:
            return _unchanged(0), None
        (centre, scale), dead = survey(end_to_end(batches, role))
        centre = jnp.where(np.equal(how, Follows.CENTRE_AND_SCALE), centre, 0)
        return Units(centre, jnp.where(np.equal(how, Follows.NOTHING), 1, scale)), dead

    own, dead = units("y", y)
    return Scaling(own, units("exog", exog)[0], units("covariates", covariates)[0]), dead


def _unchanged(columns: int) -> Units:
    return Units(jnp.zeros(columns), jnp.ones(columns))


def some_steps(batches: tuple[Padded, ...]) -> Float[Array, "rows channels"]:
    """Differences of neighbouring rows, from all over the data."""
    y = end_to_end(batches, "y")
    stride = max(1, len(y) // SURVEYED_ROWS) | 1
    return y[1::stride] - y[:-1:stride]


def aliased(batches: tuple[Padded, ...], role: str, constant: bool) -> Bool[Array, " columns"]:
    """The columns that are combinations of those before them, and of a `constant`."""
    if getattr(batches[0].rows, role) is None:
        return jnp.zeros(0, bool)
    values = end_to_end(batches, role)
    whole = ~jnp.isnan(values).any(1, keepdims=True)
    values = jnp.where(whole, jnp.concatenate([constant * whole, values], 1), 0)
    gram = matmul(values.T, values)
    own, small = gram.diagonal(), max(1e-13, 20 * jnp.finfo(gram.dtype).eps)
    left = linalg.inverse_root(gram + jnp.diag(small * own + (own == 0))).diagonal() ** -2
    return ((left < 10 * len(own) * small * own) | (own == 0))[1:]
