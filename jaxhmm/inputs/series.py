"""What users pass (arrays, batches, lists, frames), turned into the arrays that engines see."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend import forks
from jaxhmm.backend.numerics import is_traced
from jaxhmm.inputs import frames, times
from jaxhmm.inputs import labels as labelling
from jaxhmm.inputs import words as wording
from jaxhmm.inputs.frames import InputValues
from jaxhmm.inputs.messages import InputError, Option, Place
from jaxhmm.inputs.words import Alphabets


class Shaped(Protocol):
    """A NumPy or JAX array, or a pandas or polars Series or DataFrame."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...


Value = float | str | None
SeriesLike = Shaped | Sequence[Value] | Sequence[Sequence[Value]]
"""One series, (T,) or (T, D), or a batch, (..., T, D)."""
SeriesList = Sequence[Shaped]
"""Series of any lengths. Verbs answer with a list."""
SideInput = SeriesLike | Sequence[SeriesLike | None] | None
"""Regressors, covariates or labels: one row for each row of `y`, and a list if that is one."""
RowLike = Value | Shaped | Sequence[Value] | Mapping[str, Value]
"""One row of a stream: a value, one for each channel, or values by column name."""

# Padding is free while it adds fewer rows than this to the work of a call.
SPARE_ROWS = 2**17
FIT_REPEATS = 512  # a fit passes over its rows at least about this often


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


BLANK = Rows(y=np.nan, exog=None, covariates=None, labels=labelling.UNKNOWN)
"""What padding holds: a row that says nothing. Its regressors and covariates repeat the last real
ones, since a user's function may be undefined at any others."""


class Names(NamedTuple):
    """What a model remembers of its training tables. Every model has these as fields."""

    columns: tuple[str, ...] | None = None
    exog_columns: tuple[str, ...] | None = None
    covariate_columns: tuple[str, ...] | None = None
    regime_names: tuple[str, ...] | None = None
    alphabets: Alphabets | None = None


class Data(NamedTuple):
    """The input of one call. Host data stay NumPy arrays, in the precision that they came in."""

    parts: list[Rows]  # one for a series or a batch; one for each series of a list
    is_list: bool
    names: Names
    indexes: tuple = ()  # each part's pandas index, or `None`

    def place(
        self,
        series: int | None,
        row: int | None,
        column: int | None = None,
        argument: str | None = None,
    ) -> Place:
        """A place as the user knows it: with the row's date and the column's name.

        `series` counts as in `series()`. It is left out if there is only the one, and so is the
        number of an only column. Without an `argument`, `column` is a channel of `y`.
        """
        first, slot = self.parts[0], Rows._fields.index(argument or "y")
        series, row, column = (None if n is None else int(n) for n in (series, row, column))
        index = self.indexes[(series or 0) if self.is_list else 0] if self.indexes else None
        name: str | int | None = None
        if column is not None and slot < 3:
            width = first[slot].shape[-1] if first[slot].ndim > 1 else 1
            known = self.names[:3][slot]
            name = known[column] if known and len(known) == width else column if width > 1 else None
        several = self.is_list or first.y.ndim > 2
        return Place(argument, series if several else None, row, name, times.label(index, row))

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
    words: bool = True,
) -> Data:
    """Read one call's inputs. Columns are picked by `names`; with `learn`, new names are kept.

    Channels of words become codes. Without `words`, those that `names` does not know are refused.
    """
    forks.refuse_child()
    is_list = isinstance(y, list | tuple) and any(_is_series(item) for item in y)
    inputs = {"y": y, "exog": exog, "covariates": covariates, "labels": labels}
    each = [split(role, value, len(y)) if is_list else [value] for role, value in inputs.items()]
    numbered, regime_names = each[3], names.regime_names
    if labels is not None:
        numbered, regime_names = labelling.encode(each[3], regime_names, learn=learn)
    columns, parts, indexes = list(names[:3]), [], []
    categories: dict[int, tuple[str, ...]] = {}
    for position, given in enumerate(zip(*each, strict=True)):
        number = position if is_list else None
        indexes.append(_shared_index(given, number))
        arrays = []
        for slot, role in enumerate(Rows._fields[:3]):
            cells = _cells(given[slot], role, columns[slot], names.alphabets)
            columns[slot] = columns[slot] or cells.columns
            arrays.append(cells.values)
            if slot == 0:
                categories.update(cells.categories)
        known = numbered[position]
        if known is None and labels is not None:
            known = np.full(len(arrays[0]), labelling.UNKNOWN, np.int32)
        parts.append(_align(Rows(arrays[0], arrays[1], arrays[2], known), Place("y", number)))
    if is_list:
        _check_alike(parts)
    names = Names(columns[0], columns[1], columns[2], regime_names, names.alphabets)
    data = Data(parts, is_list, names, tuple(indexes))
    if any(part.y.dtype == object for part in parts):
        return _coded(data, categories if learn and words else None)
    return data


def _coded(data: Data, categories: dict[int, tuple[str, ...]] | None) -> Data:
    def locate(part: int, row: int, channel: int) -> Place:
        within, row = divmod(row, data.parts[part].y.shape[-2])
        return data.place(part + within, row, channel, "y")

    tables = [np.asarray(part.y) for part in data.parts]
    tables, alphabets = wording.encode(tables, data.names.alphabets, categories, locate)
    parts = [part._replace(y=table) for part, table in zip(data.parts, tables, strict=True)]
    return data._replace(parts=parts, names=data.names._replace(alphabets=alphabets))


def read_row(row: Any, exog: Any, covariates: Any, label: Any, names: Names) -> Rows:
    """Read one row of a stream: a value, a vector, or values by column name."""
    if label is not None:
        [label], _ = labelling.encode([label], names.regime_names, learn=False)
    y = _vector(row, "row", names.columns, names.alphabets)
    if y.dtype == object:
        columns = names.columns or ()
        width = len(names.alphabets or columns or [0])
        table = y if width > 1 and y.ndim else y[..., None]

        def locate(_: int, __: int, channel: int) -> Place:
            return Place("row", column=dict(enumerate(columns)).get(channel, channel))

        y = wording.encode([table], names.alphabets, None, locate)[0][0].reshape(y.shape)
    return Rows(
        y,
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
        if frames.is_table(value):
            times.check_order(value, prefix + role)
        array = _cells(value, prefix + role, wanted).values
        array = array.reshape(-1, 1) if array is not None and array.ndim < 2 else array
        if array is not None and array.shape[-2] != length:
            raise InputError(
                Option(prefix + role), f" must have {length} rows, not {array.shape[-2]}."
            )
        arrays.append(array)
    batch = max((array.shape[:-2] for array in arrays if array is not None), key=len, default=())
    blank = np.broadcast_to(np.float32(np.nan), (*batch, length, channels))
    return _align(Rows(blank, *arrays), "The future")


def _vector(
    value: Any, role: str, wanted: tuple[str, ...] | None, alphabets: Alphabets | None = None
) -> Any:
    if value is None and role != "row":
        return None
    if not isinstance(value, np.ndarray | jax.Array):
        index = frames.index_of(value)
        if wanted and index is not None and value.ndim == 1 and index.inferred_type == "string":
            value = value.to_dict()
        if wanted and isinstance(value, Mapping):
            if absent := [name for name in wanted if name not in value]:
                raise InputError(
                    f"The model needs {absent[0]!r}, which ", Option(role), " does not have."
                )
            value = [value[name] for name in wanted]
        elif frames.is_table(value):
            return frames.read(value, role, wanted, role == "row").values.squeeze()
    return _array(value, role, alphabets)


def _is_series(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 or frames.is_table(item)


def split(role: str, value: Any, count: int) -> Sequence[Any]:
    """An input that goes with a list of `count` series, as one item for each."""
    if value is None:
        return [None] * count
    if not isinstance(value, list | tuple) or len(value) != count:
        raise InputError(
            Option(role), f" must be a list of {count}, since there are {count} series."
        )
    return value


def _shared_index(given: tuple, series: int | None) -> Any:
    """The pandas index of one series' inputs, if any has one. Times must agree and run forwards."""
    shared, owner = None, ""
    for role, value in zip(Rows._fields, given, strict=True):
        if value is None or not frames.is_table(value):
            continue
        index = frames.index_of(value)
        if shared is None or index is None:
            times.check_order(value, role, series)
            shared, owner = (shared, owner) if index is None else (index, role)
        elif not index.equals(shared):
            raise InputError(
                Option(owner),
                " and ",
                Place(role, series),
                " have different indexes; align them first.",
            )
    return shared


def _cells(
    value: Any, role: str, wanted: tuple[str, ...] | None, alphabets: Alphabets | None = None
) -> InputValues:
    if value is None and role != "y":
        return _ABSENT
    if frames.is_table(value):
        return frames.read(value, role, wanted, text=role == "y")
    return InputValues(_array(value, role, alphabets))


_ABSENT = InputValues(None)


def _array(value: Any, role: str, alphabets: Alphabets | None) -> Any:
    """Floats or, for observations that hold text, objects."""
    if isinstance(value, np.ndarray | jax.Array):
        if value.dtype.kind in "cmM":
            raise InputError(Option(role), f" must hold real numbers, not {value.dtype} values.")
        if (type(value) is np.ndarray and value.dtype.kind == "f") or isinstance(value, jax.Array):
            return value
        value = value.astype(str) if value.dtype.kind == "S" else value
        if isinstance(value, np.ma.MaskedArray):
            kind = object if value.dtype.kind in "OUT" else float
            value = np.ma.filled(value.astype(kind), np.nan)
    observed = role in ("y", "row")
    try:
        numbers = np.asarray(value, float)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (ValueError, TypeError) as error:
        ragged = "inhomogeneous" in str(error)
        if observed and not ragged and isinstance(value, str | list | tuple | np.ndarray):
            return np.array(value, object)
        cause = "its rows differ in length" if ragged else error
        raise InputError(Option(role), f" must be a regular array of numbers ({cause}).") from None
    # An alphabet may have words such as "1", which are not their own codes.
    spelled = observed and alphabets and np.asarray(value).dtype.kind in "OUT"
    return np.array(value, object) if spelled else numbers


def _align(rows: Rows, which: Place | str) -> Rows:
    y, exog, covariates, labels = rows
    if y.ndim == 0:
        raise InputError(which, " is a single value; a series has shape (T,) or (T, D).")
    if y.size == 0:
        raise InputError(which, f" is empty (its shape is {y.shape}); give at least one row.")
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
            raise InputError(
                which,
                f" has shape {y.shape} but ",
                Option(role),
                f" has shape {given}; give one row of ",
                Option(role),
                " for each row of ",
                Option("y"),
                ".",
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
            raise InputError(Place("y", position), f" has shape {part.y.shape}, not (T, D).")
        for role, width, expected in zip(Rows._fields, widths(part), first, strict=False):
            if width != expected:
                raise InputError(
                    Option(role),
                    f" has {width or 0} columns in ",
                    Place(series=position),
                    f", but {expected or 0} in ",
                    Place(series=0),
                    ".",
                )


def bucket(length: int, repeats: int = 1) -> int:
    """The length to pad to, where each row is paid for `repeats` times.

    Each new length compiles, so while padding is cheap a few lengths serve all series: 128, 512
    and the powers of two. As it gets dearer they move closer, until it wastes at most an eighth.
    """
    power = 1 << (length - 1).bit_length()
    coarse = 128 if length <= 128 else max(512, power)
    free = 1 << max(SPARE_ROWS // repeats, 1).bit_length() - 1
    step = max(min(coarse, free), power // 16)
    return -(-length // step) * step


def groups(lengths: Sequence[int], growth: float = 1.25) -> list[list[int]]:
    """The series' numbers, in a few groups of like length, so that memory follows the rows.

    Padded to its longest, a group has at most `growth` times its rows and a few thousand more.
    The groups and their members come shortest first.
    """
    found: list[list[int]] = []
    longest = rows = 0
    for number in np.argsort(lengths, kind="stable")[::-1].tolist():
        rows += lengths[number]
        if not found or longest * (len(found[-1]) + 1) > growth * rows + SPARE_ROWS // 16:
            found.append([])
            longest = rows = lengths[number]
        found[-1].append(number)
    return [members[::-1] for members in reversed(found)]


def pad(rows: Rows, length: int) -> Rows:
    """Extend an (N, T, ...) batch with blank rows."""
    if rows.y.shape[1] == length:
        return rows

    def extend(array: Any, blank: Any) -> Any:
        library: Any = np if isinstance(array, np.ndarray) else jnp
        widths = [(0, 0), (0, length - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
        if blank is None:
            return library.pad(array, widths, "edge")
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
            target[: len(array)], target[len(array) :] = (
                array,
                array[-1] if blank is None else blank,
            )
        return batch

    with np.errstate(over="ignore"):  # the status reports what float32 cannot hold
        return Rows(*map(gather, zip(*series, strict=True), BLANK)), lengths
