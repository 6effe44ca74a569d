"""A file's series in the form that the library's fits take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from jaxhmm.cli.dataset.data import Data
from jaxhmm.cli.dataset.saved import Saved
from jaxhmm.cli.dataset.transforms import prepare


@dataclass(frozen=True)
class Training:
    data: Data
    values: list[np.ndarray]
    start: Any  # a model, or None

    @classmethod
    def of(cls, data: Data, start: Saved | None, *, causal: bool) -> "Training":
        values = [prepare(one.values, data.recipe, causal=causal)[0] for one in data.series]
        for series, own in zip(data.series, values, strict=True):
            if data.recipe.each and np.isnan(own).all():
                raise ValueError(f"{series.name!r} has no values, so it can have no model.")
        if start is None:
            return cls(data, values, None)
        model = start.model
        if start.recipe.each:
            model = stack([start.model_for(one, data) for one in data.series])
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
            "y": [pl.DataFrame(own, signals, orient="row") for own in self.values]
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
        return fit.replace(model=fit.model.replace(regime_names=names))


def stack(items: list[Any]) -> Any:
    """Models or states of one structure, as one with a leading axis."""
    import jax

    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)
