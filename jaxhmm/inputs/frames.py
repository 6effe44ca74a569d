"""pandas and polars tables, in and out."""

import contextlib
import functools
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxhmm.inputs.messages import InputError, Option, Place

# narwhals is imported on use: callers with plain arrays need not wait for it.
LIBRARIES = ("pandas", "polars")
_ISO_DATE = re.compile(r"\d{4}-\d\d")


class DataFrame(Protocol):
    """A pandas or polars DataFrame, whichever the input was."""

    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...
    def __getattr__(self, name: str, /) -> Any: ...


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas or polars Series or DataFrame."""
    kind: type = type(value)
    return _is_table_type(kind)


@functools.cache
def _is_table_type(kind: type) -> bool:
    theirs = any(base.__module__.partition(".")[0] in LIBRARIES for base in kind.__mro__)
    return theirs and hasattr(kind, "__len__")  # a marker such as `pd.NA` is none


def index_of(value: Any) -> Any:
    """The pandas index of `value`, or `None`."""
    return value.index if is_table(value) and hasattr(value, "iloc") else None


def _wrap(value: Any) -> Any:
    import narwhals as nw

    if hasattr(value, "factorize") and not hasattr(value, "iloc"):  # an index, or `.values`
        import pandas as pd

        value = pd.Series(value)
    if getattr(getattr(value, "columns", None), "has_duplicates", False):
        repeated = value.columns[value.columns.duplicated()][0]
        raise InputError(f"The table has more than one column named {repeated!r}.")
    return nw.from_native(value, eager_only=True, allow_series=True)


class InputValues(NamedTuple):
    """What an input holds."""

    values: Any  # floats; or objects, if there is text
    columns: tuple[str, ...] | None = None
    categories: tuple[tuple[int, tuple[str, ...]], ...] = ()  # by channel; empty if unordered


def read(value: Any, role: str, wanted: Sequence[str] | None, text: bool = False) -> InputValues:
    """A table as a (rows, columns) array, with `wanted` picked by name. `text` allows words."""
    import narwhals as nw

    table = _wrap(value)
    columns = [table] if isinstance(table, nw.Series) else list(table.iter_columns())
    named = all(isinstance(column.name, str) and column.name for column in columns)
    if wanted is not None and named and isinstance(table, nw.DataFrame):
        if absent := [name for name in wanted if name not in table.columns]:
            raise InputError(
                "The model needs the ",
                Place(column=absent[0]),
                ", but ",
                Option(role),
                f" has only {', '.join(map(repr, table.columns))}.",
            )
        columns = [table.get_column(name) for name in wanted]
    categorical = [column.dtype in (nw.Categorical, nw.Enum) for column in columns]
    text = text and (any(categorical) or any(c.dtype in (nw.String, nw.Object) for c in columns))
    array = np.full((len(table), len(columns)), np.nan, object if text else float)
    for position, column in enumerate(columns):
        try:
            if column.dtype.is_temporal():
                raise TypeError
            array[~column.is_null().to_numpy(), position] = column.drop_nulls().to_numpy()
        except (ValueError, TypeError):
            raise InputError(
                Place(role, column=column.name if named else position),
                f" holds {column.dtype} values, not numbers; drop it, or make it the index.",
            ) from None
    orders = tuple(
        (position, tuple(map(str, _order(columns[position]) or ())))
        for position in np.flatnonzero(categorical).tolist()
    )
    return InputValues(array, tuple(column.name for column in columns) if named else None, orders)


def time_columns(value: Any) -> dict[str, np.ndarray]:
    """The columns of a DataFrame that hold dates, or text that begins with an ISO date."""
    import narwhals as nw

    table, found = _wrap(value), {}
    for column in table.iter_columns() if isinstance(table, nw.DataFrame) else ():
        if column.dtype in (nw.Date, nw.Datetime):
            found[column.name] = column.dt.timestamp("us").cast(nw.Float64).to_numpy()
        elif column.dtype == nw.String and len(column) and _ISO_DATE.match(str(column[0])):
            with contextlib.suppress(ValueError):
                days = column.fill_null("NaT").to_numpy().astype("U10")
                found[column.name] = days.astype("datetime64[D]")
    return found


def _order(column: Any) -> tuple | None:
    import narwhals as nw

    return tuple(column.dtype.categories) if column.dtype == nw.Enum else None


def read_values(value: Any) -> tuple[np.ndarray, tuple | None]:
    """One column's values, with `None` for blanks, and their order if the column declares one."""
    import narwhals as nw

    column = _wrap(value)
    if isinstance(column, nw.DataFrame):
        if len(column.columns) != 1:
            raise InputError(Option("labels"), f" must be one column, not {len(column.columns)}.")
        column = next(column.iter_columns())
    values = np.full(len(column), None)
    values[~column.is_null().to_numpy()] = column.drop_nulls().to_numpy()
    return values, _order(column)


def write(columns: dict[str, np.ndarray], like: Any, index: Any) -> DataFrame:
    """A table in the library of `like`; if that is no table, in pandas where it is installed."""
    import narwhals as nw

    backend: Any = "pandas" if find_spec("pandas") else "polars"
    if is_table(like):
        backend = nw.get_native_namespace(_wrap(like))
    lists = {name: list(v) if v.dtype == object else v for name, v in columns.items()}
    table = nw.from_dict(lists, backend=backend).to_native()
    return table if index is None else table.set_axis(index)
