"""What users pass (arrays, batches, lists, frames), turned into the arrays that engines see."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend.numerics import is_traced
from jaxhmm.inputs import frames
from jaxhmm.inputs import labels as labelling


class Rows(NamedTuple):
    """A series, a batch of them (leading axes), or one row (no time axis)."""

    y: Any  # (T, D); NaN is missing
    exog: Any = None  # (T, E)
    covariates: Any = None  # (T, C)
    labels: Any = None  # (T,) integers; -1 is unknown

    def with_channels(self) -> "Rows":
        return self._replace(y=self.y[:, None]) if self.y.ndim == 1 else self

    def allowed(self, n_regimes: int) -> Any:
        """(T, K) flags: the regimes that each row's label permits."""
        if self.labels is None:
            return jnp.ones((*self.y.shape[:-1], n_regimes), bool)
        return (self.labels[..., None] < 0) | (self.labels[..., None] == jnp.arange(n_regimes))


BLANK = Rows(y=np.nan, exog=0.0, covariates=0.0, labels=labelling.UNKNOWN)
"""What padding holds: a row that says nothing."""


class Names(NamedTuple):
    """What a model remembers of its training tables. Every model has these as fields."""

    columns: tuple[str, ...] | None = None
    exog_columns: tuple[str, ...] | None = None
    covariate_columns: tuple[str, ...] | None = None
    regime_names: tuple[str, ...] | None = None


class Data(NamedTuple):
    """The input of one call. Host data stay NumPy arrays, in the precision that they came in."""

    parts: list[Rows]  # one for a series or a batch; one for each series of a list
    is_list: bool
    names: Names

    def series(self) -> list[Rows]:
        """Each series by itself, however it was given."""
        return [
            jax.tree.map(lambda array, index=index: array[index], part)
            for part in self.parts
            for index in np.ndindex(part.y.shape[:-2])
        ]

    def stacked(self, length: int | None = None) -> tuple[Rows, np.ndarray]:
        """All series as one (N, T, ...) batch, padded to `length`, and their true lengths."""
        if self.is_list:
            return stack(self.parts, length or max(len(part.y) for part in self.parts))
        rank = self.parts[0].y.ndim - 2
        rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[rank:]), self.parts[0])
        count, own_length = rows.y.shape[:2]
        return pad(rows, length or own_length), np.full(count, own_length, np.int32)


def read(
    y: Any,
    exog: Any = None,
    covariates: Any = None,
    labels: Any = None,
    *,
    names: Names = Names(),  # noqa: B008
    learn: bool = True,
) -> Data:
    """Read one call's inputs. Columns are picked by `names`; with `learn`, new names are kept."""
    is_list = isinstance(y, list | tuple) and any(_is_series(item) for item in y)
    inputs = {"y": y, "exog": exog, "covariates": covariates, "labels": labels}
    groups = [split(role, value, len(y)) if is_list else [value] for role, value in inputs.items()]
    numbered, regime_names = groups[3], names.regime_names
    if labels is not None:
        numbered, regime_names = labelling.encode(groups[3], regime_names, learn=learn)
    columns, parts = list(names[:3]), []
    has_side_inputs = not (exog is covariates is labels is None)
    for position, given in enumerate(zip(*groups, strict=True)):
        if has_side_inputs:
            _check_indexes(given)
        arrays = []
        for slot, role in enumerate(Rows._fields[:3]):
            array, found = _numbers(given[slot], role, columns[slot])
            columns[slot] = columns[slot] or found
            arrays.append(array)
        known = numbered[position]
        if known is None and labels is not None:
            known = np.full(len(arrays[0]), labelling.UNKNOWN, np.int32)
        parts.append(
            _align(
                arrays[0],
                arrays[1],
                arrays[2],
                known,
                f"Series {position} of `y`" if is_list else "`y`",
            )
        )
    if is_list:
        _check_alike(parts)
    return Data(parts, is_list, Names(columns[0], columns[1], columns[2], regime_names))


def read_row(row: Any, exog: Any, covariates: Any, label: Any, names: Names) -> Rows:
    """Read one row of a stream: a number, a vector, or values by column name."""
    if label is not None:
        [label], _ = labelling.encode([label], names.regime_names, learn=False)
    return Rows(
        _vector(row, "row", names.columns),
        _vector(exog, "exog", names.exog_columns),
        _vector(covariates, "covariates", names.covariate_columns),
        label,
    )


def read_future(
    length: int, channels: int, exog: Any, covariates: Any, names: Names, prefix: str
) -> Rows:
    """Blank rows that carry the regressors and covariates of `length` rows yet to be drawn."""
    arrays = []
    for role, value, wanted in zip(Rows._fields[1:3], (exog, covariates), names[1:3], strict=True):
        array = _numbers(value, prefix + role, wanted)[0]
        array = array.reshape(-1, 1) if array is not None and array.ndim < 2 else array
        if array is not None and array.shape[-2] != length:
            raise ValueError(f"`{prefix}{role}` must have {length} rows, not {array.shape[-2]}.")
        arrays.append(array)
    batch = max((array.shape[:-2] for array in arrays if array is not None), key=len, default=())
    blank = np.broadcast_to(np.float32(np.nan), (*batch, length, channels))
    return _align(blank, arrays[0], arrays[1], None, "The future")


def _vector(value: Any, role: str, wanted: tuple[str, ...] | None) -> Any:
    if value is None and role != "row":
        return None
    if not isinstance(value, np.ndarray | jax.Array):
        index = frames.index_of(value)
        if wanted and index is not None and value.ndim == 1 and index.inferred_type == "string":
            value = value.to_dict()
        if wanted and isinstance(value, Mapping):
            if absent := [name for name in wanted if name not in value]:
                raise ValueError(f"The model needs {absent[0]!r}, which `{role}` does not have.")
            value = [value[name] for name in wanted]
        elif frames.is_table(value):
            return frames.read_numbers(value, role, wanted)[0].squeeze()
    return _array(value, role)


def _is_series(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 or frames.is_table(item)


def split(role: str, value: Any, count: int) -> Sequence[Any]:
    """An input that goes with a list of `count` series, as one item for each."""
    if value is None:
        return [None] * count
    if not isinstance(value, list | tuple) or len(value) != count:
        raise ValueError(f"`y` is a list of {count} series, so `{role}` must be a list of {count}.")
    return value


def _check_indexes(given: tuple) -> None:
    indexes = [(role, frames.index_of(v)) for role, v in zip(Rows._fields, given, strict=True)]
    indexes = [(role, index) for role, index in indexes if index is not None]
    for role, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"`{indexes[0][0]}` and `{role}` have different indexes; align them first."
            )


def _numbers(value: Any, role: str, wanted: tuple[str, ...] | None) -> tuple[Any, Any]:
    if value is None and role != "y":
        return None, None
    if not isinstance(value, np.ndarray | jax.Array) and frames.is_table(value):
        return frames.read_numbers(value, role, wanted)
    return _array(value, role), None


def _array(value: Any, role: str) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray | jax.Array):
        if value.dtype.kind in "cmM":
            raise ValueError(f"`{role}` must hold real numbers, not {value.dtype} values.")
        if isinstance(value, jax.Array) or (type(value) is np.ndarray and value.dtype.kind == "f"):
            return value
    try:
        return np.asarray(value, float)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (ValueError, TypeError) as error:
        cause = "its rows differ in length" if "inhomogeneous" in str(error) else error
        raise ValueError(f"`{role}` must be a regular array of numbers ({cause}).") from None


def _align(y: Any, exog: Any, covariates: Any, labels: Any, which: str) -> Rows:
    if y.ndim == 0:
        raise ValueError(f"{which} is a single value; a series has shape (T,) or (T, D).")
    if y.size == 0:
        raise ValueError(f"{which} is empty (its shape is {y.shape}); give at least one row.")
    y = y[:, None] if y.ndim == 1 else y
    if exog is covariates is labels is None:
        return Rows(y)
    per_row = y.shape[:-1]

    def fit(array: Any, role: str, trailing: int) -> Any:
        if array is None:
            return None
        given = array.shape
        if trailing and (array.ndim == 1 or (given == per_row and given[0] != per_row[-1])):
            array = array[..., None]
        if not trailing and given == (*per_row, 1):
            array = array[..., 0]
        rank = array.ndim - trailing
        if array.shape[:rank] not in (per_row, per_row[-1:]):
            raise ValueError(
                f"{which} has shape {y.shape} but `{role}` has shape {given}; "
                f"give one row of `{role}` for each row of `y`."
            )
        library = np if isinstance(array, np.ndarray) else jnp
        return library.broadcast_to(array, per_row + array.shape[rank:])

    return Rows(y, fit(exog, "exog", 1), fit(covariates, "covariates", 1), fit(labels, "labels", 0))


def _check_alike(parts: list[Rows]) -> None:
    def widths(part: Rows) -> list[Any]:
        return [None if array is None else array.shape[1] for array in part[:3]]

    first = widths(parts[0])
    for position, part in enumerate(parts):
        if part.y.ndim > 2:
            raise ValueError(f"Series {position} of `y` has shape {part.y.shape}, not (T, D).")
        for role, width, expected in zip(Rows._fields, widths(part), first, strict=False):
            if width != expected:
                raise ValueError(
                    f"`{role}` has {width or 0} columns in series {position}, "
                    f"but {expected or 0} in series 0."
                )


def bucket(length: int) -> int:
    """The length to pad to: a few lengths serve all series, so that a new one rarely compiles."""
    return 128 if length <= 128 else max(512, 1 << (length - 1).bit_length())


def pad(rows: Rows, length: int) -> Rows:
    """Extend an (N, T, ...) batch with blank rows."""
    if rows.y.shape[1] == length:
        return rows

    def extend(array: Any, blank: Any) -> Any:
        library: Any = np if isinstance(array, np.ndarray) else jnp
        widths = [(0, 0), (0, length - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
        array = array.astype(float) if np.isnan(blank) and array.dtype.kind != "f" else array
        return library.pad(array, widths, constant_values=blank)

    return Rows(*(None if a is None else extend(a, b) for a, b in zip(rows, BLANK, strict=True)))


def stack(series: Sequence[Rows], length: int, dtype: Any = float) -> tuple[Rows, np.ndarray]:
    """Series of different lengths as one padded batch, and their true lengths."""
    lengths = np.array([len(part.y) for part in series], np.int32)
    if is_traced(series):
        padded = [pad(jax.tree.map(lambda a: a[None], part), length) for part in series]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *padded), lengths

    def gather(arrays: tuple, blank: Any) -> Any:
        if arrays[0] is None:
            return None
        shape = (len(arrays), length, *arrays[0].shape[1:])
        batch = np.empty(shape, np.int32 if isinstance(blank, int) else dtype)
        for target, array in zip(batch, arrays, strict=True):
            target[: len(array)], target[len(array) :] = array, blank
        return batch

    with np.errstate(over="ignore"):  # the status reports what float32 cannot hold
        return Rows(*map(gather, zip(*series, strict=True), BLANK)), lengths
