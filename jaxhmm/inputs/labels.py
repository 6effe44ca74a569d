"""Known regimes, given as integers or words, to integers with -1 for unknown."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.inputs import frames
from jaxhmm.inputs.messages import InputError, Option

UNKNOWN = -1
_LABELS = Option("labels")


def encode(
    groups: Sequence[Any], names: tuple[str, ...] | None, *, learn: bool
) -> tuple[list[Any], tuple[str, ...] | None]:
    """Number each series' labels. With `learn`, words that are new become the regimes' names.

    They are sorted, unless an ordered categorical column gives their order.
    """
    read = [_values(labels) for labels in groups]
    words = {word for values, _ in read for word in _words(values)}
    if words and names is None:
        if not learn:
            raise InputError(_LABELS, " are words, but the model has no `regime_names`.")
        order = next((order for _, order in read if order), ())
        ordered = [word for word in order if word in words]
        names = (*ordered, *sorted(words.difference(ordered)))
    if strangers := words.difference(names or ()):
        raise InputError(
            "In ", _LABELS, f", {min(strangers)!r} is none of the model's regimes {names}."
        )
    return [_number(values, names if words else None) for values, _ in read], names


def _values(labels: Any) -> tuple[Any, tuple | None]:
    if frames.is_table(labels):
        return frames.read_values(labels)
    if labels is None or isinstance(labels, jax.core.Tracer | np.ndarray):
        return labels, None
    if isinstance(labels, jax.Array):
        return np.asarray(labels), None
    return np.array(labels, object), None  # or NumPy would spell a NaN among words as "nan"


def _words(values: Any) -> set[str]:
    if values is None or values.dtype.kind not in "OUT":
        return set()
    return {v.strip() for v in set(values.ravel().tolist()) if isinstance(v, str)} - {""}


def _number(values: Any, names: tuple[str, ...] | None) -> Any:
    if values is None:
        return None
    if isinstance(values, jax.core.Tracer):
        return jnp.where(jnp.isnan(values), UNKNOWN, values).astype(jnp.int32)
    if values.dtype.kind in "OUT":
        flat = values.ravel().tolist()
        codes = {value: _code(value, names) for value in set(flat)}
        values = np.array([codes[value] for value in flat], float).reshape(values.shape)
    numbers = np.where(np.isnan(values), UNKNOWN, values)
    wrong = (numbers != np.round(numbers)) | (numbers < UNKNOWN) | (numbers >= 2**31)
    if wrong.any():
        raise InputError(
            _LABELS, f" holds {numbers[wrong][0]:g}; number regimes from 0, with -1 for unknown."
        )
    return numbers.astype(np.int32)


def _code(value: Any, names: tuple[str, ...] | None) -> float:
    if isinstance(value, str):
        return names.index(value.strip()) if names and value.strip() else UNKNOWN
    if not isinstance(value, int | float | np.number | np.bool_):
        return UNKNOWN  # None, or a library's own marker for a blank
    if names and not np.isnan(value) and value != UNKNOWN:
        raise InputError(_LABELS, f" mixes words with the number {value}; use one or the other.")
    return float(value)
