"""pandas and polars tables, in and out."""

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

# narwhals is imported on use: callers with plain arrays need not wait for it.
LIBRARIES = ("pandas", "polars")


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas or polars Series or DataFrame."""
    kind: type = type(value)
    return _is_table_type(kind)


@functools.cache
def _is_table_type(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] in LIBRARIES for base in kind.__mro__)


def index_of(value: Any) -> Any:
    """The pandas index of `value`, or `None`."""
    return value.index if is_table(value) and hasattr(value, "iloc") else None


def _wrap(value: Any) -> Any:
    import narwhals as nw

    if getattr(getattr(value, "columns", None), "has_duplicates", False):
        repeated = value.columns[value.columns.duplicated()][0]
        raise ValueError(f"The table has more than one column named {repeated!r}.")
    return nw.from_native(value, eager_only=True, allow_series=True)


def read_numbers(
    value: Any, role: str, wanted: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """A table as a (rows, columns) array, with `wanted` picked by name, and the columns' names."""
    import narwhals as nw

    table = _wrap(value)
    columns = [table] if isinstance(table, nw.Series) else list(table.iter_columns())
    named = all(isinstance(column.name, str) and column.name for column in columns)
    if wanted is not None and named and isinstance(table, nw.DataFrame):
        if absent := [name for name in wanted if name not in table.columns]:
            raise ValueError(
                f"The model needs the column {absent[0]!r}, "
                f"but `{role}` has only {', '.join(map(repr, table.columns))}."
            )
        columns = [table.get_column(name) for name in wanted]
    array = np.empty((len(table), len(columns)))
    for position, column in enumerate(columns):
        try:
            if column.dtype.is_temporal():
                raise TypeError
            known = ~column.is_null().to_numpy()
            array[:, position] = np.nan
            array[known, position] = column.drop_nulls().to_numpy()
        except (ValueError, TypeError):
            raise ValueError(
                f"Column {column.name!r} of `{role}` holds {column.dtype} values, not numbers; "
                "drop it, or make it the index."
            ) from None
    return array, tuple(column.name for column in columns) if named else None


def read_values(value: Any) -> tuple[np.ndarray, tuple | None]:
    """One column's values, with `None` for blanks, and their order if the column declares one."""
    import narwhals as nw

    column = _wrap(value)
    if isinstance(column, nw.DataFrame):
        if len(column.columns) != 1:
            raise ValueError(f"`labels` must be one column, not {len(column.columns)}.")
        column = next(column.iter_columns())
    values = np.full(len(column), None)
    values[~column.is_null().to_numpy()] = column.drop_nulls().to_numpy()
    ordered = nw.is_ordered_categorical(column)
    return values, tuple(column.cat.get_categories().to_list()) if ordered else None


def write(columns: dict[str, np.ndarray], like: Any, index: Any) -> Any:
    """A table in the library of `like`; if that is no table, in pandas where it is installed."""
    import narwhals as nw

    backend: Any = "pandas" if find_spec("pandas") else "polars"
    if is_table(like):
        backend = nw.get_native_namespace(_wrap(like))
    lists = {name: list(v) if v.dtype == object else v for name, v in columns.items()}
    table = nw.from_dict(lists, backend=backend).to_native()
    return table if index is None else table.set_axis(index)


def continue_index(index: Any, horizon: int) -> Any:
    """The next `horizon` entries of a regular pandas index; otherwise the steps 1, 2, ..."""
    import pandas as pd

    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1] + 1, periods=horizon, name=index.name)
    if isinstance(index, pd.DatetimeIndex):
        if (frequency := index.freq or index.inferred_freq) is not None:
            dates = pd.date_range(index[-1], periods=horizon + 1, freq=frequency, name=index.name)
            return dates[1:]
    elif pd.api.types.is_integer_dtype(index) and len(gaps := np.unique(np.diff(index))) == 1:
        return pd.Index(index[-1] + gaps[0] * np.arange(1, horizon + 1), name=index.name)
    return pd.RangeIndex(1, horizon + 1, name="step")
