"""Model files as the command line writes them: the model, its recipe and its summary."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.roles import describe
from jaxhmm.cli.messages import listed

if TYPE_CHECKING:
    import jax

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class SavedModel:
    model: Any
    recipe: Recipe
    summary: str
    restrictions: dict[str, Any] = field(default_factory=dict)  # the options that a refit keeps
    sampled: Any = None  # the `BayesFit`, of which `model` is the middle

    def save(self, path: Path) -> None:
        from jaxhmm.storage import save

        metadata = {"summary": self.summary, "restrictions": self.restrictions}
        save(
            path,
            self.model if self.sampled is None else self.sampled,
            metadata | {"recipe": self.recipe.to_json()},
        )

    def describe(self) -> str:
        recipe = self.recipe
        lines = [describe(recipe)] if recipe.signals else []
        if recipe.missing:
            lines.append(f"Missing: {', '.join(f'{code:g}' for code in recipe.missing)}.")
        if recipe.transform:
            lines.append(f"Transform: {recipe.transform}.")
        if recipe.standardize:
            lines.append("Each sequence is standardised by itself.")
        if recipe.fill_gaps:
            lines.append("Gaps in time are filled with empty rows.")
        if recipe.classes:
            names = (f"p_{regime} {name!r}" for regime, name in enumerate(recipe.classes))
            lines.append(f"Regimes: {', '.join(names)}.")
        return "\n".join([*lines, self.summary])

    def model_for(self, name: str, recipe: Recipe) -> Any:
        """The model, or the named series' own after `fit --each`."""
        members = self.recipe.members
        if not self.recipe.each:
            return self.model
        if self.recipe.each == "column":
            at = recipe.signals.index(name)
        elif name in members:
            at = members.index(name)
        else:
            raise ValueError(
                f"There is a model for each of the sequences {listed(members)}, but none for "
                + (f"{name!r}." if name else "rows without one: pass --sequence.")
            )
        return self.model.member(at)

    def predictor_for(self, name: str, recipe: Recipe) -> Any:
        """What filters, smooths and forecasts a series: its model, or the average of the draws."""
        return self.model_for(name, recipe) if self.sampled is None else self._average

    @cached_property
    def _average(self) -> Any:
        from jaxhmm.cli.dataset.draws import AverageOfDraws

        return AverageOfDraws(self.sampled)

    def check_width(self, data: FileData) -> None:
        """A model saved from Python may not know its columns' names."""
        signals = data.recipe.signals
        if not self.recipe.signals and len(signals) != self.model.n_channels:
            raise ValueError(
                f"The model takes {self.model.n_channels} column(s), but {data.source} offers "
                f"{listed(signals)}: pick with --columns."
            )


def load_model(path: Path) -> SavedModel:
    """Open a model from `jaxhmm fit` or from `jaxhmm.save`."""
    path.stat()  # a wrong name is refused without the wait for JAX
    from jaxhmm.core.model import Model
    from jaxhmm.storage import load_with_metadata

    item, metadata = load_with_metadata(path)
    model, sampled = model_and_draws(item)
    if not isinstance(model, Model):
        raise ValueError(f"{path} holds a filter's state, not a model: it goes after --state.")
    if "recipe" in metadata:
        recipe = Recipe.from_json(metadata["recipe"])
    elif model.batch_shape:
        raise ValueError(f"{path} holds a batch of models with no names: save one of them.")
    else:
        recipe = Recipe(
            signals=model.columns or (),
            exog=model.exog_columns or (),
            covariates=model.covariate_columns or (),
        )
    recipe = replace(recipe, classes=model.regime_names or (), alphabets=model.alphabets or ())
    summary = metadata.get("summary") or (repr(model) if sampled is None else sampled.summary())
    return SavedModel(model, recipe, summary, metadata.get("restrictions", {}), sampled)


def model_and_draws(item: Any) -> tuple[Any, Any]:
    """A model, and the fit that it came in if that has draws."""
    return (item.model, item) if hasattr(item, "draws") else (item, None)


def side_inputs(series: FileSeries) -> dict[str, np.ndarray]:
    """The keyword arguments that every verb takes beside the signals."""
    inputs = {"exog": series.exog, "covariates": series.covariates, "labels": series.labels}
    return {name: array for name, array in inputs.items() if array is not None}


def key_from(seed: int | None) -> "jax.Array | None":
    import jax

    return None if seed is None else jax.random.key(seed)


def stack(items: list[Tree]) -> Tree:
    """Models or states of one structure, as one with a leading axis."""
    import jax

    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)
