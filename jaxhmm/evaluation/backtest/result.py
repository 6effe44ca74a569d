"""What `walk_forward` returns."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxhmm import metrics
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
        refits: What `models` and `forecast` are made from: those of each structure in turn.
        y: The rows, (..., T, D).
    """

    refits: tuple[Refits, ...] = eqx.field(kw_only=True)
    y: Float[np.ndarray, "... rows channels"] = eqx.field(kw_only=True)

    @functools.cached_property
    def models(self) -> list[Model]:
        """The model in use after each refit; for a batch of series, a batch of models.

        Where no fit has succeeded yet, its parameters are NaN.
        """
        rank, step = np.ndim(self.status), self.refits[0].blocks.y.shape[-2]

        def model(models: Model, number: int) -> Model:
            arrays, rest = eqx.partition(models, eqx.is_array)
            own = jax.tree.map(lambda array: np.take(array, number, rank), arrays)
            return eqx.combine(jax.device_put(own), rest)

        return [
            model(refits.models, number)
            for refits in self.refits
            for number in range(refits.blocks.y.shape[rank])
            if refits.first + number * step < self.probs.shape[-2]
        ]

    @functools.cached_property
    def forecast(self) -> Forecast:
        """As from `one_step`: each row given the rows before it, by the model then in use."""

        def one_step(refits: Refits) -> Forecast:
            y, exog, covariates, _ = refits.blocks
            return refits.models.one_step(y, state=refits.states, exog=exog, covariates=covariates)

        each = list(map(one_step, self.refits))
        sources = tuple(own.source for own in each)
        source = _Consecutive(sources, self.refits[0].first, self.probs.shape[-2])
        parts = [{"probs": own.probs, "mean": own.mean, "variance": own.variance} for own in each]
        found = jax.tree.map(source.joined, *parts)
        return each[-1].replace(**found, status=self.status, source=source)

    def coverage_test(self, q: ArrayLike | list[float]) -> metrics.Coverage:
        """`metrics.coverage_test` of the forecasts' quantiles.

        Args:
            q: A level between 0 and 1, or several.
        """
        return metrics.coverage_test(self.y, self.forecast.quantiles(q), q)

    def shortfall_test(self, q: ArrayLike | list[float]) -> metrics.ShortfallTest:
        """`metrics.shortfall_test` of the forecasts' expected shortfalls.

        Args:
            q: A level between 0 and 1, or several.
        """
        forecast = self.forecast
        return metrics.shortfall_test(
            self.y, forecast.quantiles(q), forecast.expected_shortfall(q), q
        )


def unpredicted(y: np.ndarray, like: Backtest) -> Backtest:
    """The result of a series that ends within the training rows. `like` is another series'."""

    def blank(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        return np.full_like(leaf[:1], np.nan) if leaf.dtype.kind == "f" else leaf[:1]

    probs = np.full((len(y), like.probs.shape[-1]), np.nan, like.probs.dtype)
    return like.replace(
        probs=probs,
        log_likelihood=probs[0, 0],
        log_predictive=probs[:, 0].copy(),
        status=np.int32(Status.UNDEFINED),
        extras={"fitted_at": np.full(len(y), -1, np.int32)},
        refits=jax.tree.map(blank, like.refits[:1]),
        y=np.array(y),
    )


class _Consecutive(Source):
    """The forecasts of blocks of rows, end to end."""

    stages: tuple[Source, ...]
    first: int = eqx.field(static=True)
    length: int = eqx.field(static=True)

    def joined(self, *stages: Any) -> jax.Array:
        blocks = np.concatenate(stages, -3)
        rows = blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1])
        widths = [(0, 0)] * (rows.ndim - 2) + [(self.first, 0), (0, 0)]
        return jax.device_put(np.pad(rows, widths, constant_values=np.nan)[..., : self.length, :])

    def answer(self, question: Question, levels: Any = None) -> jax.Array:
        found = (np.asarray(stage.answer(question, levels)) for stage in self.stages)
        return self.joined(*(own.swapaxes(-3, -4) if question == "draws" else own for own in found))
