"""The library's refusals and notices, with options for its arguments and lines for its rows."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from jaxhmm.cli.dataset.data import FileData, FileSeries
from jaxhmm.cli.messages import in_command_terms, listed, say
from jaxhmm.inputs.messages import InputError, Place


@dataclass(frozen=True)
class Wording:
    """`series` are those that the library was given, in its order."""

    data: FileData
    series: Sequence[FileSeries]

    def __call__(self, message: object) -> str:
        return in_command_terms(message, self._place)

    def _place(self, place: Place) -> str:
        data, recipe = self.data, self.data.recipe
        known = place.series is not None or len(self.series) == 1
        series = self.series[place.series or 0] if known else None
        signals = recipe.signals if series is None else data.signals_of(series)
        roles = {"exog": recipe.exog, "covariates": recipe.covariates, "labels": [recipe.labels]}
        names = roles.get(place.argument or "", signals)
        if place.argument not in (None, "y", *roles):
            return str(place)
        parts = []
        if place.column is not None or (place.argument in roles and len(names) == 1):
            by_number = not isinstance(place.column, str) or recipe.each == "column"
            at = place.column if isinstance(place.column, int) else 0
            parts.append(f"column {listed([names[at] if by_number else place.column])}")
        elif place.argument in roles:
            parts.append(f"the {place.argument}")
        if series is not None and place.row is not None and place.row < len(series):
            parts.insert(0, data.row_name(series, place.row))
        elif series is not None and series.name and (recipe.each != "column" or not parts):
            parts.append(f"{'column' if recipe.each == 'column' else 'sequence'} {series.name!r}")
        where = f"{', '.join(parts)} of {data.source}" if parts else data.source
        # The value that the library goes on to quote is then not the file's.
        is_value = place.argument not in roles and None not in (place.row, place.column)
        steps = [f"--transform {recipe.transform}"] * bool(recipe.transform)
        steps += ["--standardize"] * recipe.standardize
        return f"{where} (after {' and '.join(steps)})" if is_value and steps else where


@contextmanager
def worded_for(data: FileData, series: Sequence[FileSeries]) -> Iterator[None]:
    """Word whatever the library refuses or warns of in the block."""
    wording = Wording(data, series)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda warning, *_, **__: say(wording(warning))
            yield
    except InputError as error:
        raise ValueError(wording(error)) from error
