"""The compiled passes: an engine's maths for one series, checked and mapped over a batch."""

import copy
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxhmm.backend import sharding, traces, xla
from jaxhmm.backend.numerics import (
    blank_if,
    blank_in_place,
    cast_floats,
    float_dtype,
    if_any_on_cpu,
    is_traced,
)
from jaxhmm.core import status as checks
from jaxhmm.core import validity
from jaxhmm.core.engine import Belief, Engine, Estimate, Length
from jaxhmm.core.results import Posterior, State
from jaxhmm.inputs import lag_gaps
from jaxhmm.inputs.lag_gaps import Gaps
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names, Rows

Task = Callable[[Any, Belief, Rows, Length, Array], tuple[Belief, Estimate]]
"""A verb's work on one series. It is hashed, so use functions and frozen dataclasses."""


class Sizes(NamedTuple):
    """The widths of a model's input and output."""

    regimes: int
    channels: int
    exog: int = 0
    covariates: int = 0
    log_table: bool = False  # `y` holds log-likelihoods, so it may hold -inf
    order: int = 0  # if the engine can forecast through a gap: the lags that it needs before it
    light: bool = False  # a row takes so little work that only whole series are worth a core
    small_steps: bool = False  # even for one series, no operation is worth splitting
    step_numbers: int = 0  # in one row's step, if that is far more than the regimes
    carries_lags: bool = False  # whether its belief stands in for the lags that are missing

    @property
    def in_lanes(self) -> bool:
        """Whether a batch is best shared among the cores by whole series."""
        return self.light or self.step_numbers > 0


class Plan:
    """All of a model but its arrays. Made once, since flattening costs more than a short pass."""

    def __init__(self, model: Any) -> None:
        leaves, self.structure = jax.tree.flatten(model)
        numeric = [isinstance(leaf, Array | np.ndarray | np.generic | float) for leaf in leaves]
        self.constants = tuple((i, leaf) for i, leaf in enumerate(leaves) if not numeric[i])
        self.batch_shape: tuple[int, ...] = model.batch_shape
        arrays = self.arrays_of(model)
        rank = len(self.batch_shape)
        one = [jax.ShapeDtypeStruct(np.shape(array)[rank:], np.float32) for array in arrays]
        self.sizes: Sizes = (self.model(one) if rank else model).sizes()
        self.names: Names = model.names
        self.hint: Hashable = model.hint()
        # Whether the parameters are inside their constraints; `None` if the pass must find out.
        self.valid = None if rank or is_traced(arrays) else not validity.violation(model)
        self.gaps: Gaps = "unknown"
        self._identify()

    def _identify(self) -> None:
        shapes = (self.structure, self.constants, self.batch_shape, self.sizes)
        self._identity = (*shapes, self.hint, self.valid, self.gaps)
        self._hash = hash(self._identity)
        self.streams: dict[tuple, Any] = {}  # this one model's compiled steps
        self._by_gaps: dict[Gaps, Plan] = {self.gaps: self}

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        # equinox's structures do not survive a copy, but a model with blank leaves does.
        structure: Any = self.structure
        hollow = structure.unflatten([0] * structure.num_leaves)
        kept = ("constants", "batch_shape", "sizes", "names", "hint", "valid", "gaps")
        return {name: getattr(self, name) for name in kept} | {"structure": hollow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, structure=jax.tree.structure(state["structure"]))
        self._identify()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def arrays_of(self, model: Any) -> list[Any]:
        constant = dict(self.constants)
        return [leaf for i, leaf in enumerate(jax.tree.leaves(model)) if i not in constant]

    def model(self, arrays: list[Any]) -> Any:
        leaves = list(arrays)
        for position, constant in self.constants:
            leaves.insert(position, constant)
        return jax.tree.unflatten(self.structure, leaves)

    def engine(self, arrays: list[Any]) -> Engine:
        return self.model(cast_floats(arrays)).engine(self.hint).for_gaps(self.gaps)

    def for_rows(self, series: list[Any], state: Any) -> "Plan":
        """This plan, knowing whether lags are missing in or after `series` that follow `state`."""
        if not self.sizes.carries_lags:
            return self
        return self.for_gaps(lag_gaps.of_call(series, state))

    def for_gaps(self, gaps: Gaps) -> "Plan":
        if gaps not in self._by_gaps:
            self._by_gaps[gaps] = plan = copy.copy(self)
            plan.gaps = gaps
            plan._identify()
        return self._by_gaps[gaps]

    def holds(self, arrays: list[Any]) -> Bool[Array, ""] | bool:
        """Whether the parameters of one model are inside their constraints."""
        return validity.holds(self.model(arrays)) if self.valid is None else self.valid


def over_batch(function: Callable, operands: list[Any], shapes: list[tuple[int, ...]]) -> Any:
    """Map `function` over the operands' batch shapes, which are aligned at their last axis."""
    batch = max(shapes, key=len)
    for shape in shapes:
        if shape != batch[len(batch) - len(shape) :]:
            raise InputError(
                f"A batch of shape {shape} cannot pair with one of shape {batch}; "
                "the model, the state and the data must each be single or share their batch."
            )
    for rank in range(1, len(batch) + 1):
        function = jax.vmap(function, [0 if len(shape) >= rank else None for shape in shapes])
    return sharding.on_each_device(function, operands, shapes)


def keys_for(key: Array | None, shape: tuple[int, ...], numbers: Array | None = None) -> Array:
    """One key for each series: the caller's if there is one series, else folded by its number."""
    key = jax.random.key(0) if key is None else key
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if not shape:
        return key
    numbers = jnp.arange(np.prod(shape)) if numbers is None else numbers
    return jax.vmap(partial(jax.random.fold_in, key))(numbers).reshape(shape)


def _fresh(plan: Plan, engine: Engine, key: Array) -> State:
    zeros = partial(jnp.zeros, dtype=jnp.int32)
    return State(engine.init(key), zeros(()), zeros(plan.sizes.channels))


def resumed(plan: Plan, engine: Engine, state: State | None, key: Array) -> State:
    if state is None:
        return _fresh(plan, engine, key)
    state = state.replace(belief=engine.upgraded(state.belief))
    expected = jax.eval_shape(lambda: _fresh(plan, engine, key))
    (leaves, structure), (wanted, wanted_structure) = map(jax.tree.flatten, (state, expected))
    if structure != wanted_structure or [a.shape for a in leaves] != [a.shape for a in wanted]:  # type: ignore[operator]
        raise InputError(
            Option("state"),
            " comes from a model of another kind or size; start again from `model.init()`.",
        )
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), state, expected)


def as_floats(rows: Rows) -> Rows:
    values = (None if array is None else array.astype(float_dtype()) for array in rows[:3])
    return Rows(*values, rows.labels)  # type: ignore[call-arg]


def _checked(
    plan: Plan,
    task: Task,
    arrays: list[Any],
    state: State | None,
    rows: Rows,
    length: Array | None,
    key: Array,
) -> Posterior:
    engine, rows = plan.engine(arrays), as_floats(rows)
    started = state is not None and engine.has_started(state.belief)
    state = resumed(plan, engine, state, key)
    padded, length = length is not None, jnp.int32(len(rows.y)) if length is None else length
    belief, (probs, terms, extras) = task(engine, state.belief, rows, length, key)
    if terms.ndim and padded:
        terms = jnp.where(jnp.arange(len(terms)) < length, terms, 0)
    total = jnp.sum(terms)
    short = rows.y.size <= checks.QUICK_SCREEN
    if terms.ndim and not short:
        broken = ~jnp.isfinite(total)
        impossible = if_any_on_cpu(broken, lambda: jnp.any(terms == -jnp.inf), lambda: broken)
    else:
        impossible = jnp.any(terms == -jnp.inf)
    unresolved = checks.count_unresolved(state.unresolved, rows, length, engine.noise(), engine)
    screened = checks.screen(
        rows,
        plan.sizes.regimes,
        plan.sizes.log_table,
        total if engine.shows_infinity else None,
        started,
    )
    valid = plan.holds(arrays)
    lost = engine.loses_rows(state.belief, rows, length)
    status = checks.judge(screened, valid, unresolved, lost, impossible, total)
    status = jnp.where(state.status != 0, state.status, status)
    failed = status != 0
    if valid is not True:  # as a factor, so that the gradient is NaN too, and not zero
        total *= jnp.where(valid, 1, np.nan).astype(total.dtype)
    total = jnp.where(status == checks.Status.IMPOSSIBLE.value, -jnp.inf, blank_if(failed, total))
    blank = blank_if if short else blank_in_place
    probs, extras = jax.tree.map(partial(blank, failed), (probs, extras or {}))
    after = None if belief is None else State(belief, status, unresolved)
    per_row: Any = terms if terms.ndim else None
    return Posterior(probs, total, per_row, status, after, extras, plan.names.regime_names)


def effort_for(plan: Plan, rows: Rows) -> xla.Effort:
    sizes, once = plan.sizes, xla.expects_one_pass()
    if sizes.light:
        work = rows.y.size * sizes.regimes * math.prod(plan.batch_shape)
        return xla.effort_for(work, split=rows.y.ndim <= 2, once=once)
    if sizes.small_steps and (rows.y.ndim <= 2 or sizes.in_lanes):
        return xla.effort_for(0, split=False) if once else xla.UNSPLIT
    return xla.WIDE


@traces.kept(2, lambda plan, task, arrays, state, rows, *_: effort_for(plan, rows))
def run(
    plan: Plan,
    task: Task,
    arrays: list[Any],
    state: State | None,
    rows: Rows,
    lengths: Array | None,
    key: Array | None,
    numbers: Array | None = None,
) -> Posterior:
    """Do `task` on each series. `numbers` are the series' places in their list."""
    rows, one = rows.with_channels(), partial(_checked, plan, task)
    shapes = [plan.batch_shape, () if state is None else state.status.shape, rows.y.shape[:-2]]
    batch = max(shapes, key=len)
    operands = [arrays, state, rows, lengths, keys_for(key, batch, numbers)]
    return over_batch(one, operands, [*shapes, np.shape(lengths), batch])  # type: ignore[arg-type]


def filter_task(engine: Engine, belief: Belief, rows: Rows, length: Length, key: Array) -> Any:
    return engine.filter(belief, rows, length)


def smooth_task(engine: Engine, belief: Belief, rows: Rows, length: Length, key: Array) -> Any:
    return engine.smooth(belief, rows, length)


def likelihood_task(engine: Engine, belief: Belief, rows: Rows, length: Length, key: Array) -> Any:
    return None, (None, engine.log_likelihood_to_edges(belief, rows, length), None)


def _step_task(engine: Engine, belief: Belief, rows: Rows, length: Length, key: Array) -> Any:
    return engine.step(belief, jax.tree.map(lambda array: array[0], rows))


@traces.kept(1, lambda plan, arrays, state, row: effort_for(plan, row))
def step(plan: Plan, arrays: list[Any], state: State, row: Rows) -> tuple[State, Array]:
    """Absorb one row of each series."""
    batch = state.status.shape

    def as_series(role: str, array: Any, width: int) -> Any:
        if array is None:
            return None
        if array.shape != (*batch, width) and (width, array.shape) != (1, batch):
            raise InputError(
                Option(role),
                f" has shape {array.shape}, but this model and state take "
                f"{(*batch, width)}: one row at a time.",
            )
        return array.reshape(*batch, 1, width)

    roles = ("row", "exog", "covariates", "labels")
    rows = Rows(*map(as_series, roles, row, (*plan.sizes[1:4], 1)))
    rows = rows._replace(labels=None if row.labels is None else rows.labels[..., 0])
    result = run(plan, _step_task, arrays, state, rows, None, None)
    assert result.state is not None
    return result.state, result.probs


@traces.kept(2, lambda *_: xla.QUICKEST)
def init(plan: Plan, batch: tuple[int, ...], arrays: list[Any], key: Array | None) -> State:
    batch = max(batch, plan.batch_shape, key=len)

    def one(arrays: list[Any], key: Array) -> State:
        return _fresh(plan, plan.engine(arrays), key)

    return over_batch(one, [arrays, keys_for(key, batch)], [plan.batch_shape, batch])
