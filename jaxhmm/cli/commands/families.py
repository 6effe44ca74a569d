"""`--family`: one name, or one for each column."""

import re
from dataclasses import dataclass, replace
from typing import Any

from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.files.names import fold
from jaxhmm.cli.messages import listed
from jaxhmm.cli.options import HMMOptions, SourceOptions
from jaxhmm.emissions import registry

_PAIR = r"([^=]+)=([^,=]+)(?:,|$)"


@dataclass(frozen=True)
class FamilyChoice:
    """What the option says, before the file is read."""

    for_all: str | None
    by_column: dict[str, str]

    @classmethod
    def of(cls, shape: HMMOptions) -> "FamilyChoice":
        text = shape.family
        if text is None or "=" not in text:
            return cls(None if text is None else _known(text), {})
        pairs = [(column.strip(), _known(name)) for column, name in re.findall(_PAIR, text)]
        if re.sub(_PAIR, "", text) or len({fold(column) for column, _ in pairs}) < len(pairs):
            raise ValueError(
                f"--family takes each column once, as in step=gamma,angle=vonmises, not {text!r}."
            )
        return cls(None, dict(pairs))

    @property
    def counts_events(self) -> bool:
        """Whether a column of 0 and 1 is an ordinary signal."""
        return registry.FAMILIES.get(self.for_all or "", "").startswith("discrete.")

    def picking(self, source: SourceOptions) -> SourceOptions:
        """The columns that have a family are the signals, unless `--columns` says otherwise."""
        return replace(source, columns=source.columns or ",".join(self.by_column) or None)

    def argument(self, recipe: Recipe) -> str | dict[str, str] | None:
        """The library's `family`, with columns as the file spells them."""
        if not self.by_column:
            return self.for_all
        if recipe.each == "column":
            raise ValueError("--each gives every column the same kind of model: name one --family.")
        given = {fold(column): name for column, name in self.by_column.items()}
        signals = set(map(fold, recipe.signals))
        if stray := [column for column in self.by_column if fold(column) not in signals]:
            raise ValueError(
                f"--family names {listed(stray)}, but the signals are {listed(recipe.signals)}."
            )
        worded = zip(recipe.signals, recipe.alphabets, strict=False)
        given = {fold(signal): "categorical" for signal, words in worded if words} | given
        if unnamed := [signal for signal in recipe.signals if fold(signal) not in given]:
            raise ValueError(f"--family needs one for {listed(unnamed)} too.")
        return {signal: given[fold(signal)] for signal in recipe.signals}


def _known(text: str) -> str:
    names, name = registry.family_names(), text.strip().replace("-", "_")
    if name not in names:
        raise ValueError(
            f"--family takes one of {', '.join(names)}, or COLUMN=NAME for each column, "
            f"not {text!r}."
        )
    return name


def check_scalable(y: Any, family: str | dict[str, str] | None, recipe: Recipe) -> None:
    """Only a family of all real numbers means the same once its values are standardised."""
    from jaxhmm.emissions.base import REAL
    from jaxhmm.fitting.options import FitOptions
    from jaxhmm.inputs import series

    if isinstance(family, str) and family not in registry.FAMILIES:
        return  # noise for another option's model, which takes any number
    if isinstance(family, dict):
        family = {k: v if v in registry.FAMILIES else "gaussian" for k, v in family.items()}
    emission = FitOptions(family=family).template(series.read(y)).emission
    for signal, support in zip(recipe.signals, emission.support, strict=False):
        if support != REAL:
            raise ValueError(
                f"--standardize needs a family that takes any number, which that of {signal!r} "
                "does not: leave it out, or pass --family gaussian."
            )
