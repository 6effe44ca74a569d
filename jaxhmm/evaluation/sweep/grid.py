"""The runs of a sweep: every point of a grid, times the repeats."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxhmm.backend.numerics import float_dtype
from jaxhmm.core.parameters import check_count
from jaxhmm.evaluation.sweep.table import REPEAT, column_of
from jaxhmm.inputs.messages import InputError, Option


class RunGroup(NamedTuple):
    """The runs that share their static values, and so one compiled program."""

    statics: dict[str, Any]
    rows: np.ndarray  # their places in the table


class SweepGrid:
    """Rows run through the first axis slowest, and through the repeats fastest."""

    def __init__(self, axes: Mapping[str, Any] | None, repeats: int) -> None:
        axes = {} if axes is None else axes
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise InputError(
                Option("grid"), ' must map names to lists of values, as in {"stay": [0.9]}.'
            )
        if REPEAT in axes:
            raise InputError(
                f"The table has its own column {REPEAT!r}; rename that in ", Option("grid"), "."
            )
        self.axes = {name: _values(name, values) for name, values in axes.items()}
        self.traced = {
            name: np.array(values, float_dtype())
            for name, values in self.axes.items()
            if _are_floats(values)
        }
        self.shape = (*map(len, self.axes.values()), check_count("repeats", repeats))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def groups(self) -> Iterator[RunGroup]:
        rows = np.arange(len(self)).reshape(self.shape)
        choices: list[Any] = [
            [slice(None)] if name in self.traced else range(len(values))
            for name, values in self.axes.items()
        ]
        for places in itertools.product(*choices):
            chosen = zip(self.axes.items(), places, strict=True)
            statics = {name: values[at] for (name, values), at in chosen if name not in self.traced}
            yield RunGroup(statics, rows[places].ravel())

    def arguments(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The repeat and the traced values of each of `rows`."""
        *places, repeat = np.unravel_index(rows, self.shape)
        at = dict(zip(self.axes, places, strict=True))
        return repeat.astype(np.uint32), {name: v[at[name]] for name, v in self.traced.items()}

    def columns(self) -> dict[str, np.ndarray]:
        """The table's first columns, with the values as they were given."""
        *places, repeat = np.unravel_index(np.arange(len(self)), self.shape)
        columns = {
            name: (np.array(values) if name in self.traced else column_of(values))[at]
            for (name, values), at in zip(self.axes.items(), places, strict=True)
        }
        return columns | {REPEAT: repeat}


def _values(name: str, values: Any) -> list[Any]:
    single = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if single or isinstance(values, set | frozenset) or not isinstance(values, Iterable):
        raise InputError(
            f"The entry {name!r} of ", Option("grid"), f" must be a list of values, not {values!r}."
        )
    given = list(np.asarray(values) if hasattr(values, "__array__") else values)
    if not given:
        raise InputError(
            f"The entry {name!r} of ", Option("grid"), " is empty; give it at least one value."
        )
    return [value.item() if _is_plain_scalar(value) else value for value in given]


def _is_plain_scalar(value: Any) -> bool:
    return isinstance(value, np.integer | np.bool_ | np.str_)


def _are_floats(values: list[Any]) -> bool:
    """Whether these are numbers with a float among them, or float arrays of one shape."""
    if all(isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values):
        return not all(isinstance(value, numbers.Integral) for value in values)
    shapes = set(map(_float_shape, values))
    return len(shapes) == 1 and None not in shapes


def _float_shape(value: Any) -> tuple[int, ...] | None:
    if type(value) in (list, tuple):
        shapes = set(map(_float_shape, value))
        shape = shapes.pop() if len(shapes) == 1 else None
        return None if shape is None else (len(value), *shape)
    is_float = isinstance(value, float) or getattr(getattr(value, "dtype", 0), "kind", "") == "f"
    return np.shape(value) if is_float else None
