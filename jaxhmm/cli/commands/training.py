"""A file's series in the form that the library's fits take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from jaxhmm.cli.dataset.data import FileData
from jaxhmm.cli.dataset.saved import SavedModel, stack
from jaxhmm.cli.dataset.transforms import prepare, with_scales
from jaxhmm.cli.dataset.wording import Wording


@dataclass(frozen=True)
class TrainingData:
    data: FileData
    values: list[np.ndarray]
    start: Any  # a model, or None

    @classmethod
    def of(
        cls, data: FileData, start: SavedModel | None, rows: int | None = None
    ) -> "TrainingData":
        """Any standardising is by each sequence's first `rows`, or by all of it."""
        data = with_scales(data, rows)
        values = [
            prepare(one.values, data.recipe, causal=True, name=one.name)[0] for one in data.series
        ]
        for series, own in zip(data.series, values, strict=True):
            if data.recipe.each and np.isnan(own).all():
                raise ValueError(f"{series.name!r} has no values, so it can have no model.")
        if start is None:
            return cls(data, values, None)
        model = start.model
        if start.recipe.each:
            model = stack([start.model_for(one.name, data.recipe) for one in data.series])
        # The recipe has picked the columns already, perhaps under other names.
        return cls(
            data, values, model.replace(columns=None, exog_columns=None, covariate_columns=None)
        )

    @property
    def n_classes(self) -> int:
        known = [one.labels.max() for one in self.data.series if one.labels is not None]
        return len(self.data.recipe.classes) or 1 + int(max(known, default=-1))

    def arguments(self) -> dict[str, Any]:
        """`y`, and whichever of `exog`, `covariates` and `labels` there are, with their names."""
        recipe, series = self.data.recipe, self.data.series
        signals = ("value",) if recipe.each == "column" else recipe.signals
        found: dict[str, list] = {
            "y": [_frame(own, signals, recipe.alphabets) for own in self.values]
        }
        for role, names in (("exog", recipe.exog), ("covariates", recipe.covariates)):
            if names:
                found[role] = [
                    pl.DataFrame(getattr(one, role), names, orient="row") for one in series
                ]
        if recipe.labels:
            found["labels"] = [one.labels for one in series]
        alone = len(series) == 1 and not recipe.each
        return {role: items[0] if alone else items for role, items in found.items()}

    def named(self, fit: Any) -> Any:
        """The fit with its regimes called by their labels; any others go by number."""
        classes = self.data.recipe.classes
        if not classes:
            return fit
        names = (*classes, *(f"regime {k}" for k in range(len(classes), fit.model.n_regimes)))
        models = {part: getattr(fit, part) for part in ("model", "draws") if hasattr(fit, part)}
        return fit.replace(**{k: own.replace(regime_names=names) for k, own in models.items()})

    def summary(self, fit: Any, member: int | None = None) -> str:
        """The summary of a fit to every series or to one, with its notices in the user's terms."""
        series = self.data.series if member is None else [self.data.series[member]]
        return fit.replace(notices=tuple(map(Wording(self.data, series), fit.notices))).summary()


def _frame(
    values: np.ndarray, names: tuple[str, ...], alphabets: tuple[tuple[str, ...] | None, ...]
) -> pl.DataFrame:
    """Symbols go to the library as words, so that the model remembers them."""
    frame = pl.DataFrame(values, names, orient="row")
    return frame.with_columns(
        pl.Series(name, words, pl.Enum(words)).gather(frame[name].fill_nan(None).cast(pl.UInt32))
        for name, words in zip(names, alphabets, strict=False)
        if words
    )
