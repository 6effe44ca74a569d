"""The training rows of `fit_gp` and `fit_labelled`: checked, standardised and joined end to end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import is_traced
from jaxhmm.core import status
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count
from jaxhmm.fitting.validation import LabelledRows
from jaxhmm.inference.particle.channels import Channels, measure, standardise_training
from jaxhmm.inference.particle.extremes import measure_extremes
from jaxhmm.inference.particle.features import AnyArray, library
from jaxhmm.inputs import series
from jaxhmm.inputs.labels import UNKNOWN
from jaxhmm.inputs.messages import InputError, Notice, Option, Part
from jaxhmm.inputs.series import Data

FEWEST_ROWS = 5
MOST_CLASSES = 500
MOST_CHANNELS = 10_000
MOST_NAMED = 5
# The joined rows are padded to a multiple of this.
CHUNK = 128
SERIES_AT_ONCE = 64


class JoinedRows(NamedTuple):
    """All training series end to end, standardised. Padding is unseen and unlabelled."""

    value: Float[AnyArray, "channels rows"]  # 0 where unseen
    seen: Bool[AnyArray, "channels rows"]
    labels: Int[AnyArray, " rows"]
    follows: Bool[AnyArray, " rows"]  # whether the row before belongs to the same series

    def weight(self) -> Float[AnyArray, " rows"]:
        """1 for each row that has a value."""
        return self.seen.any(axis=0).astype(self.value.dtype)

    def has_predecessor(self) -> Bool[AnyArray, " rows"]:
        """Whether a row and the one before it in its series both have values."""
        present = self.seen.any(axis=0)
        return self.follows & present & library(present).roll(present, 1)

    def pair_labels(self) -> Int[AnyArray, " rows"]:
        """The class whose dynamics each row is an example of, or -1."""
        return library(self.seen).where(self.has_predecessor(), self.labels, -1)


class Prepared(NamedTuple):
    """The training rows. Their arrays are NumPy's unless the data is traced."""

    table: JoinedRows
    channels: Channels
    log_outside: Float[Array, ""]
    classes: int
    notices: tuple[str, ...]

    def live(self) -> Int[np.ndarray, " live"]:
        """The channels that vary."""
        return np.flatnonzero(np.asarray(self.channels.reach))

    def labelled(self) -> LabelledRows:
        """The live channels, as cross-validation takes them."""
        table = self.table
        y = np.where(table.seen, table.value, np.nan)[self.live()].T
        labels = np.where(table.seen.any(axis=0), table.labels, -1)
        return LabelledRows(
            np.pad(y, ((0, 1), (0, 0)), constant_values=np.nan),
            np.pad(labels, (0, 1), constant_values=-1),
            np.cumsum(np.append(~table.follows, True)),
            self.classes,
        )

    def with_labels(self, labels: Int[Array, " rows"], classes: int) -> "Prepared":
        """With these classes, which also settle where extreme values begin."""
        table, reach = self.table._replace(labels=labels), self.channels.reach
        with jax.default_matmul_precision("highest"):
            reach = library(table.value).asarray(reach)
            extremes = measure_extremes(table.value, table.seen, labels, classes, reach)
        channels = self.channels.replace(extremes=extremes)
        return self._replace(table=table, channels=channels, classes=classes)


def prepare(data: Data, classes: int, most_channels: int = MOST_CHANNELS) -> Prepared:
    """Check and join the series."""
    traced, width = is_traced(data.parts), data.parts[0].y.shape[-1]
    for count, most, what in (
        (classes, MOST_CLASSES, "classes"),
        (width, most_channels, "channels"),
    ):
        if count > most:
            raise InputError(
                f"There are {count:,} {what}, above the limit of {most:,}: the fit would need "
                f"many matrices of {count**2:,} numbers."
            )
    if not traced:
        status.check_data(data, classes)
    xp = jnp if traced else np
    follows = np.concatenate([np.indices(part.y.shape[:-1])[-1].ravel() > 0 for part in data.parts])
    padded = series.bucket(len(follows), series.FIT_REPEATS)
    extra = padded + -padded % CHUNK - len(follows)
    y = [xp.asarray(part.y, float).reshape(-1, width) for part in data.parts]
    y = xp.concatenate([*y, np.full((extra, width), np.nan)])
    labels = xp.full(len(y), UNKNOWN, np.int32)
    if data.parts[0].labels is not None:
        known = [xp.asarray(part.labels).ravel() for part in data.parts]
        labels = xp.concatenate([*known, labels[:extra]])
    units = measure(y, labels, classes)
    value, seen, log_outside, _ = standardise_training(y, *units[:3])
    table = JoinedRows(value.T, seen.T, labels, xp.pad(follows, (0, extra)))
    notices = () if traced else _inspect(data, y, seen, units, np.flatnonzero(~follows))
    prepared = Prepared(table, Channels(*units), log_outside.sum(), classes, notices)
    return prepared.with_labels(labels, classes)


def _inspect(
    data: Data, y: np.ndarray, seen: AnyArray, units: tuple, starts: np.ndarray
) -> tuple[str, ...]:
    """Refuse channels that cannot be modelled, and say what is left out."""
    (centre, scale, reach, _), columns = units, data.names.columns
    if not reach.any():
        raise InputError(
            "No channel of ", Option("y"), " varies, so there is nothing to learn the classes from."
        )
    if np.any((reach > 0) & (np.abs(centre) > status.resolution_limit(scale))):
        raise InputError(status.explain(status.Status.UNRESOLVED, None))
    notices = []
    if dead := [repr(columns[i]) if columns else str(i) for i in np.flatnonzero(reach == 0)]:
        text = f"Channels that are constant or empty are ignored: {', '.join(dead)}."
        notices.append(Notice("constant_channel", text))
    if len(outliers := np.argwhere(np.isfinite(y) & (reach > 0) & ~seen)):
        places: list[Part] = []
        for row, channel in outliers[:MOST_NAMED]:
            number = int(np.searchsorted(starts, row, "right")) - 1
            places += ["; " if places else "", data.place(number, row - starts[number], channel)]
        more = f"; and {len(outliers) - MOST_NAMED} more" * (len(outliers) > MOST_NAMED)
        text = f"{len(outliers)} value(s) far outside their channel's range were taken as missing: "
        notices.append(Notice("outliers", text, *places, f"{more}."))
    return tuple(notices)


def count_classes(data: Data, n_regimes: int | None) -> int:
    names = data.names.regime_names
    if n_regimes is not None:
        classes = check_count("n_regimes", n_regimes)
        if names and len(names) != classes:
            raise InputError(
                Option("labels"),
                f" name {len(names)} classes, but ",
                Option("n_regimes"),
                f" is {classes}.",
            )
        return classes
    labels = [part.labels for part in data.parts]
    if is_traced(labels):
        raise InputError("Traced labels cannot be counted, so give ", Option("n_regimes"), ".")
    classes = len(names) if names else 1 + max(int(np.max(each)) for each in labels)
    if classes > (rows := sum(each.size for each in labels)):
        raise InputError(
            Option("labels"), f" holds {classes - 1} among {rows} rows; number classes from 0."
        )
    return classes


def check_classes(
    labels: np.ndarray, classes: int, names: tuple[str, ...] | None, usable: str
) -> None:
    """Refuse a class with too few `labels`, which are -1 in the rows that are not `usable`."""
    counts = np.bincount(labels + 1, minlength=classes + 1)[1:]
    if counts[number := int(counts.argmin())] < FEWEST_ROWS:
        raise InputError(
            f"Class {repr(names[number]) if names else number} has {counts[number]} labelled "
            f"row(s) {usable}, but needs at least {FEWEST_ROWS}; "
            "label more rows, or drop the class and number the rest from 0."
        )


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise InputError(Option(name), f" must be True or False, not {value!r}.")
    return bool(value)


def ordinal_notices(rows: LabelledRows, ordinal: bool) -> tuple[str, ...]:
    """Say so if neighbouring rows' labels skip a class."""
    labels, same = rows.labels, np.diff(rows.series) == 0
    skips = np.sum(same & (labels[1:] >= 0) & (labels[:-1] >= 0) & (abs(np.diff(labels)) > 1))
    if not (ordinal and skips):
        return ()
    text = " the model passes through the classes between, a row each."
    opening = f"The labels skip a class {skips} time(s). With "
    return (Notice("skipped_class", opening, Option("ordinal", True), text),)


def total_log_likelihood(model: Model, data: Data, key: Array) -> Float[AnyArray, ""]:
    """Of all series, a few at a time and with little padding."""
    if is_traced((model, data.parts)):
        return sum(model.log_likelihood(part.y, key=key).sum() for part in data.parts)
    each, total = data.series(), np.zeros(())
    for group in series.groups([len(part.y) for part in each]):
        length = series.bucket(len(each[group[-1]].y), series.FIT_REPEATS)
        size = -(-len(group) // -(-len(group) // SERIES_AT_ONCE))
        for start in range(0, len(group), size):
            y = series.stack([each[n] for n in group[start : start + size]], length)[0].y
            y = np.pad(y, [(0, size - len(y)), (0, 0), (0, 0)], constant_values=np.nan)
            terms = model.log_likelihood(y if size > 1 else [each[group[0]].y], key=key)
            total += np.sum(jax.device_get(terms), dtype=float)
    return total
