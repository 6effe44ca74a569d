"""`step`: one row of a stream, where the call costs more than the arithmetic.

Each array that a call takes or returns costs about a microsecond. So a small state travels as one
buffer, and comes back as NumPy views of it.
"""

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from jaxhmm.backend import forks, traces, xla
from jaxhmm.backend.numerics import float_dtype, is_traced, is_tracing
from jaxhmm.core import compiled, dispatch
from jaxhmm.core.compiled import Plan
from jaxhmm.core.results import State
from jaxhmm.inputs.series import Data, Rows

MOST_PACKED = 1024  # values in a state


def step(plan: Plan, arrays: list[Any], state: State, row: Rows) -> tuple[State, Array]:
    """Absorb one row. A plain call on one stream raises if it fails."""
    forks.refuse_child()
    if plan.sizes.carries_lags:
        plan = _for_gaps(plan, state, row)
    stream = None if is_tracing() else _stream(plan, arrays, state, row)
    words = None if stream is None else stream.packed(state)
    if stream is None or words is None:
        _check(plan, state, row)
        after, probs = compiled.step(plan, arrays, state, row)
        status = dispatch.failure(after.status)
    else:
        after, probs = stream.advance(arrays, state, words, row)
        status = int(after.status)
    if status:
        one = Rows(*(None if a is None else np.reshape(a, (1, -1)) for a in row))
        one = one._replace(labels=None if row.labels is None else one.labels[0])
        dispatch.raise_for(status, plan, arrays, Data([one], False, plan.names), state, None)
    return after, probs


def _for_gaps(plan: Plan, state: State, row: Rows) -> Plan:
    try:
        in_gap = state.belief.in_gap
    except AttributeError:  # it is refused later
        return plan
    if type(row.y) is type(in_gap) is np.ndarray and not in_gap.ndim:  # far quicker for one stream
        return plan.for_gaps("some" if in_gap or math.isnan(sum(row.y.flat)) else "none")
    return plan.for_rows([row.y], state)


def _check(plan: Plan, state: State, row: Rows) -> None:
    dispatch.check_state(state)
    dispatch.check_side_inputs(row, plan.sizes, width=False)


class _Packing(NamedTuple):
    """A state as a vector of integers as wide as a float. Each leaf starts at a word."""

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def word(self) -> np.dtype:
        return np.dtype(f"i{float_dtype().itemsize}")

    @property
    def offsets(self) -> list[int]:
        leaves = zip(self.shapes, self.dtypes, strict=True)
        sizes = [math.prod(shape) * kind.itemsize for shape, kind in leaves]
        return np.cumsum([0, *(-(-size // self.word.itemsize) for size in sizes)]).tolist()

    def record(self) -> np.dtype:
        """The same vector as a NumPy record, which has a field for each leaf."""
        *starts, end = (self.word.itemsize * offset for offset in self.offsets)
        formats = list(zip(self.dtypes, self.shapes, strict=True))
        names = [f"leaf{number}" for number in range(len(starts))]
        return np.dtype({"names": names, "formats": formats, "offsets": starts, "itemsize": end})

    def pack(self, state: State) -> Array:
        leaves = zip(jax.tree.leaves(state), self.dtypes, strict=True)
        return jnp.concatenate([_to_words(leaf.astype(kind), self.word) for leaf, kind in leaves])

    def unpack(self, words: Array) -> State:
        parts = zip(jnp.split(words, self.offsets[1:-1]), self.shapes, self.dtypes, strict=True)
        return self.structure.unflatten(_from_words(*part) for part in parts)


def _to_words(leaf: Array, word: np.dtype) -> Array:
    """The bytes that NumPy would hold for `leaf`."""
    values = leaf.ravel()
    if values.size == 1 and leaf.dtype.kind != "f":  # the same bytes, in fewer operations
        return values.astype(word)
    return jnp.pad(values, (0, -values.size % (word.itemsize // leaf.dtype.itemsize))).view(word)


def _from_words(words: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if math.prod(shape) == 1 and dtype.kind != "f":
        return words.astype(dtype).reshape(shape)
    return words.view(dtype)[: math.prod(shape)].reshape(shape)


@traces.kept(2, lambda plan, packing, arrays, words, row: compiled.effort_for(plan, row))
def _packed_step(
    plan: Plan, packing: _Packing, arrays: list[Any], words: Array, row: Rows
) -> tuple[Array, Array]:
    after, probs = compiled.step(plan, arrays, packing.unpack(words), row)
    return packing.pack(after), probs


class _Stream:
    """One model's compiled step for one kind of row."""

    def __init__(self, plan: Plan, packing: _Packing, arrays: list[Any], row: Rows) -> None:
        self.packing, self.record, self.word = packing, packing.record(), packing.word
        self.fields = self.record.names or ()
        blank = np.zeros(packing.offsets[-1], self.word)
        self.call = _packed_step.specialised(plan, packing, arrays, blank, row)
        self.recent: tuple[tuple[State, Any], ...] = ()  # states whose buffers are at hand

    def packed(self, state: State) -> Any:
        """The buffer of `state`, or `None` if it has other shapes than this stream's."""
        for known, words in self.recent:
            if known is state:
                return words
        leaves, structure = jax.tree_util.tree_flatten(state)
        if (structure, tuple(map(np.shape, leaves))) != self.packing[:2]:
            return None
        record = np.zeros(1, self.record)
        record[0] = tuple(map(np.asarray, leaves))
        return np.frombuffer(record, self.word)

    def advance(self, arrays: list, state: State, words: Any, row: Rows) -> tuple[State, Array]:
        changed, probs = self.call(*arrays, words, *[np.asarray(a) for a in row if a is not None])
        record = np.ndarray((), self.record, np.asarray(changed))
        after = self.packing.structure.unflatten([record[field] for field in self.fields])
        self.recent = (after, changed), (state, words)
        return after, probs


def _stream(plan: Plan, arrays: list[Any], state: State, row: Rows) -> _Stream | None:
    """The stream for this kind of row, if states such as this one can be packed."""
    key = (xla.call_settings(), *[a if a is None else (a.shape, a.dtype) for a in row])
    if (stream := plan.streams.get(key)) is not None:
        return stream
    _check(plan, state, row)
    leaves, structure = jax.tree.flatten(state)
    single = (
        not plan.batch_shape and not np.ndim(state.status) and not is_traced((arrays, leaves, row))
    )
    small = sum(map(np.size, leaves)) <= MOST_PACKED
    # A value that is narrower than a word is read from the word's first bytes.
    if not (single and small and sys.byteorder == "little"):
        return None
    # A state from an earlier release gains arrays in its first step.
    if plan.sizes.carries_lags and structure != _structure_of_state(plan, arrays):
        return None
    dtypes = [jnp.result_type(leaf) for leaf in leaves]
    dtypes = [float_dtype() if dtype.kind == "f" else dtype for dtype in dtypes]
    packing = _Packing(structure, tuple(map(np.shape, leaves)), tuple(dtypes))
    plan.streams[key] = stream = _Stream(plan, packing, arrays, jax.device_get(row))
    return stream


def _structure_of_state(plan: Plan, arrays: list[Any]) -> PyTreeDef:
    return jax.tree.structure(jax.eval_shape(lambda: compiled.init(plan, (), arrays, None)))
