"""What `walk_forward` returns."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm.core.distributions import Question
from jaxhmm.core.model import Model
from jaxhmm.core.results import Forecast, Posterior, Source, State
from jaxhmm.core.status import Status
from jaxhmm.inputs.series import Rows


class Refits(eqx.Module):
    """With the series' axes and then one of refits: the model in use, its state after its
    training rows, and the block of rows that it predicts."""

    models: Model
    states: State
    blocks: Rows
    first: int = eqx.field(static=True)  # the row at which the blocks begin


class Backtest(Posterior):
    """The filtered probabilities of each row, from a model that was fitted on earlier rows only.

    Rows with no model yet have NaN. `fitted_at`, (..., T), is the row before which each row's
    model was fitted, or -1.

    Args:
        refits: What `models` and `forecast` are made from.
    """

    refits: Refits = eqx.field(kw_only=True)

    @functools.cached_property
    def models(self) -> list[Model]:
        """The model in use after each refit; for a batch of series, a batch of models.

        Where no fit has succeeded yet, its parameters are NaN.
        """
        rank, step = np.ndim(self.status), self.refits.blocks.y.shape[-2]
        arrays, rest = eqx.partition(self.refits.models, eqx.is_array)

        def model(number: int) -> Model:
            own = jax.tree.map(lambda array: np.take(array, number, rank), arrays)
            return eqx.combine(jax.device_put(own), rest)

        return list(map(model, range(-(-(self.probs.shape[-2] - self.refits.first) // step))))

    @functools.cached_property
    def forecast(self) -> Forecast:
        """As from `one_step`: each row given the rows before it, by the model then in use."""
        y, exog, covariates, _ = self.refits.blocks
        each = self.refits.models.one_step(
            y, state=self.refits.states, exog=exog, covariates=covariates
        )
        source = _Consecutive(each.source, self.refits.first, self.probs.shape[-2])
        probs, mean, variance = jax.tree.map(source.joined, (each.probs, each.mean, each.variance))
        found = {"probs": probs, "mean": mean, "variance": variance}
        return each.replace(**found, status=self.status, source=source)


def unpredicted(length: int, like: Backtest) -> Backtest:
    """The result of a series that ends within the training rows. `like` is another series'."""

    def blank(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        return np.full_like(leaf[:1], np.nan) if leaf.dtype.kind == "f" else leaf[:1]

    probs = np.full((length, like.probs.shape[-1]), np.nan, like.probs.dtype)
    return like.replace(
        probs=probs,
        log_likelihood=probs[0, 0],
        log_predictive=probs[:, 0].copy(),
        status=np.int32(Status.UNDEFINED),
        extras={"fitted_at": np.full(length, -1, np.int32)},
        refits=jax.tree.map(blank, like.refits),
    )


class _Consecutive(Source):
    """The forecasts of blocks of rows, end to end."""

    blocks: Source
    first: int = eqx.field(static=True)
    length: int = eqx.field(static=True)

    def joined(self, blocks: Any) -> jax.Array:
        rows = np.asarray(blocks).reshape(*blocks.shape[:-3], -1, blocks.shape[-1])
        widths = [(0, 0)] * (rows.ndim - 2) + [(self.first, 0), (0, 0)]
        return jax.device_put(np.pad(rows, widths, constant_values=np.nan)[..., : self.length, :])

    def answer(self, question: Question, levels: Any = None) -> jax.Array:
        found = np.asarray(self.blocks.answer(question, levels))
        return self.joined(found.swapaxes(-3, -4) if question == "draws" else found)
