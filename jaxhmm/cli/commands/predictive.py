"""Means, quantiles and shortfalls as columns, for `forecast` and `backtest`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from jaxhmm.cli.dataset.loading import split_names
from jaxhmm.cli.dataset.recipe import Recipe

if TYPE_CHECKING:
    from jaxhmm.core.results import Forecast

USUAL_LEVELS = (0.05, 0.95)


class NumericSignal(NamedTuple):
    """A signal that has a mean, which one of words has not."""

    channel: int
    suffix: str  # of its columns
    is_discrete: bool
    is_angle: bool  # which has no sum, and no lowest values


def numeric_signals(model: Any, recipe: Recipe) -> list[NumericSignal]:
    from jaxhmm.emissions.base import REAL
    from jaxhmm.emissions.continuous.circular import ANGLE

    suffixes = [""] if recipe.each == "column" else [f"_{signal}" for signal in recipe.signals]
    supports = getattr(getattr(model, "emission", None), "support", [REAL] * len(suffixes))
    return [
        NumericSignal(channel, suffix, support.discrete, support == ANGLE)
        for channel, (suffix, support) in enumerate(zip(suffixes, supports, strict=False))
        if not (recipe.alphabets and recipe.alphabets[channel])
    ]


def level_name(kind: str, level: float) -> str:
    return f"{kind}{100 * level:02.12g}"


@dataclass(frozen=True)
class Summaries:
    """What is wanted of each row's distribution, beside its mean and standard deviation."""

    levels: tuple[float, ...]
    chosen: bool  # whether the user gave the levels
    shortfall: bool
    cumulative: bool

    @classmethod
    def of(cls, quantiles: str | None, shortfall: bool, cumulative: bool = False) -> "Summaries":
        levels = USUAL_LEVELS if quantiles is None else _levels(quantiles)
        if shortfall and not levels:
            raise ValueError("--shortfall is the mean below a quantile: give --quantiles a level.")
        return cls(levels, bool(quantiles and levels), shortfall, cumulative)

    def check(self, signals: list[NumericSignal]) -> None:
        """Refuse an option that no signal can answer."""
        if self.chosen and not signals:
            raise ValueError("--quantiles needs a signal of numbers, and this model has none.")
        for option in ("shortfall", "cumulative"):
            if getattr(self, option) and all(signal.is_angle for signal in signals):
                raise ValueError(f"--{option} needs a signal of numbers that are not angles.")

    def columns(
        self, forecast: "Forecast", signals: list[NumericSignal], centre: Any, scale: Any
    ) -> list[pl.Series]:
        """In the data's units, where the model saw (value - `centre`) / `scale`."""
        signals = [] if forecast.mean is None else signals
        self.check(signals)
        if not signals:
            return []
        if self.cumulative:
            forecast = forecast.cumulative()
            centre = centre * np.arange(1, len(forecast.probs) + 1)[:, None]
            signals = [signal for signal in signals if not signal.is_angle]

        def by_level(kind: str, ask: Any) -> dict[str, np.ndarray]:
            found = centre + scale * np.asarray(ask(list(self.levels))) if self.levels else ()
            return {level_name(kind, q): own for q, own in zip(self.levels, found, strict=True)}

        summaries = {
            "mean": centre + scale * np.asarray(forecast.mean),
            "sd": scale * np.sqrt(np.asarray(forecast.variance)),
        } | by_level("q", forecast.quantiles)
        shortfalls = by_level("es", forecast.expected_shortfall) if self.shortfall else {}
        return [
            pl.Series(kind + signal.suffix, own[:, signal.channel], nan_to_null=True)
            for signal in signals
            for kind, own in (summaries if signal.is_angle else summaries | shortfalls).items()
        ]


def _levels(text: str) -> tuple[float, ...]:
    try:
        levels = [] if text == "none" else sorted(set(map(float, split_names(text))))
        if all(0 < level < 1 for level in levels):
            return tuple(levels)
    except ValueError:
        pass
    raise ValueError(f"--quantiles takes levels between 0 and 1, as in 0.05,0.95, not {text!r}.")
