"""Forward-backward that is parallel in time, with no loop that depends on the data.

A group of rows acts as one row of a coarser model: its evidence is the probability of those rows
given the group's first state, and its transitions lead from that state to the next group's first.
So groups are folded, level by level, until one is left. On the way back down, each group is
scanned from its exact messages. The steps are those of the sequential recursion at every level,
so scaled probabilities are as safe here as there.

All of this is for one series.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import select, zero_where
from jaxhmm.chains.graphs import Paths
from jaxhmm.inference.exact.forward_backward import outputs, paths
from jaxhmm.inference.exact.forward_backward.evidence import (
    Trellis,
    log_table_of,
    log_transitions_of,
)
from jaxhmm.inference.exact.forward_backward.groups import LEAF, Grouping
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring, peak_of

# A group's transitions cost as much as this many messages; with more states, chunks rerun instead.
MOST_STATES = 32

Message = Any
"""(states, groups) or, if the states are separate, a list of one array for each."""


def run(
    semiring: LogSemiring, wanted: frozenset[str], grouping: Grouping, problem: Trellis
) -> dict[str, Any]:
    """The `wanted` results, which `in_order` must then finish."""
    graph, (length, _), covariates = semiring.graph, problem.rows.y.shape, problem.rows.covariates
    size = min(grouping.leaf, length)
    padded = -(-length // size) * size
    following = None
    if covariates is not None:
        following = jnp.pad(covariates, ((0, padded + 1 - length), (0, 0)), "edge")[1:].T
    log_transitions = log_transitions_of(problem.chain, semiring, following)
    transitions = semiring.encode(log_transitions)
    table = log_table_of(problem, graph)
    # Row 0's prior joins its evidence, since only logs can hold a prior with zeros.
    logs = table + jnp.where(jnp.arange(length) == 0, problem.log_prior[:, None], 0)
    rows = _Row(grouping.rounded_once(logs), None, transitions)
    level = _Level(
        semiring, grouping, size, rows, problem.length, bool(wanted & outputs.BACKWARD - {"path"})
    )
    if wanted == {"total"}:
        return {"total": level.total}
    _, filtered, terms = level.forward
    ordered = partial(grouping.joined, axis=0)

    def final() -> Array:
        def step(kept: Message, row: Array, message: Message) -> tuple[Message, None]:
            return select(row == level.last, message, kept), None

        ends = jnp.asarray(grouping.stored(grouping.scan(step, level.uninformed, filtered)[0]))
        return semiring.log(ends[:, (problem.length - 1) // size])

    def path() -> Array:
        return paths.best(graph, ordered(filtered).T, log_transitions, problem.length)

    def plain(messages: Any) -> Any:
        return jax.tree.map(semiring.plain, messages)

    def of_regimes(messages: Any) -> Any:
        return messages if grouping.separate else outputs.to_regimes(graph, ordered(messages))

    def exact_terms() -> Any:
        # Row 0's evidence holds its prior, so only the table can tell.
        opens_blank = (jnp.arange(level.groups) == 0) & outputs.is_blank(table[:, 0])

        def step(_: None, number: Array, item: tuple[_EncodedRow, Array]) -> tuple[None, tuple]:
            row, term = item
            blank = reduce(
                jnp.logical_and, (e == semiring.one for e in row.evidence), row.offset == 0
            )
            return None, (zero_where(blank | (opens_blank & (number == 0)), term),)

        pairs = grouping.each(lambda *pair: (pair,), level.rows, terms)[0]
        return grouping.scan(step, None, pairs)[1][0]

    results = {
        "total": lambda: level.total,
        "terms": lambda: exact_terms() if grouping.separate else ordered(exact_terms()),
        "filtered": lambda: of_regimes(plain(filtered)),
        "smoothed": lambda: of_regimes(plain(level.smoothed[0])),
        "log_states": lambda: ordered(jax.tree.map(semiring.log, filtered)),
        "final": final,
        "path": path,
    }
    found = {name: results[name]() for name in wanted & results.keys()}
    if rest := wanted - found.keys():
        smoothed, revisions = level.smoothed
        messages = (ordered(each)[..., None] for each in (filtered, plain(smoothed), revisions))
        before, after, revised = messages
        own, last = jnp.moveaxis(transitions, -1, 0)[..., None], problem.length[None] - 1
        block = outputs.SmoothedBlock(semiring, before, after, revised, own, last).results(
            problem.emission.memory
        )
        found |= {name: block[name]()[..., 0] for name in rest}
    return found


def in_order(found: dict[str, Any], grouping: Grouping, length: int) -> dict[str, Array]:
    """The results of `run` as arrays, without padding. This is a step of its own so that it can
    follow a `cond`, whose results are always stored, and fuse with what comes after."""

    def of_rows(rows: Any) -> Array:
        return (grouping.joined(rows, 0) if isinstance(rows, list) else rows)[:length]

    return {
        name: of_rows(each) if name in outputs.ROW_BY_ROW else each for name, each in found.items()
    }


class _Row(NamedTuple):
    """Rows of any level, along the last axis."""

    logs: Message  # of the evidence given the state, less `offset`
    offset: Any  # (rows,), or `None` for zeros
    transitions: Any  # out of the row

    def encoded(self, semiring: LogSemiring) -> "_EncodedRow":
        return _EncodedRow(jax.tree.map(semiring.encode, self.logs), *self[1:])


class _EncodedRow(NamedTuple):
    evidence: Message  # in the semiring
    offset: Any
    transitions: Any


def _shifted(row: _Row) -> _Row:
    """The same row, with evidence of at most 1."""
    peak = peak_of(row.logs)
    logs = jax.tree.map(lambda logs: logs - peak, row.logs)
    return _Row(logs, peak if row.offset is None else row.offset + peak, row.transitions)


def _followed(steps: Any, semiring: LogSemiring, first: _Row, second: _EncodedRow) -> _Row:
    """Two rows as one: the filter's step over the second, from each state of the first."""

    def from_state(log: Array, prior: Message) -> tuple[Array, Message]:
        filtered, norm = steps.absorb(prior, second.evidence)
        return log + semiring.log(norm), steps.push(filtered, second.transitions)

    logs, transitions = jax.vmap(from_state)(first.logs, first.transitions)
    return _Row(logs, first.offset + second.offset, transitions)


@dataclasses.dataclass(frozen=True)
class _Separate:
    """A semiring's steps on a list with an array for each state. They are purely elementwise, so
    XLA fuses a whole group's into one launch, which keeps the messages in registers."""

    semiring: LogSemiring

    def absorb(self, prior: list, evidence: list) -> tuple[list, Array]:
        joint = list(map(self.semiring.times, prior, evidence))
        norm = self.semiring.add(joint)
        return [self.semiring.divide(each, norm) for each in joint], norm

    def pull(self, values: list, transitions: Any) -> list:
        return [self.semiring.add(list(map(self.semiring.times, values, r))) for r in transitions]

    def push(self, probs: list, transitions: Any) -> list:
        return self.pull(probs, zip(*transitions, strict=True))


class _Apart:
    """A semiring's steps, which XLA may not fuse with their neighbours."""

    def __init__(self, semiring: LogSemiring) -> None:
        steps = semiring.absorb, semiring.push, semiring.pull
        self.absorb, self.push, self.pull = map(xla.apart, steps)


class _Level:
    """The rows of one level in groups of `size`, of which the first `count` are real."""

    def __init__(
        self,
        semiring: LogSemiring,
        grouping: Grouping,
        size: int,
        rows: _Row,
        count: Array,
        smooths: bool,
    ) -> None:
        self.smooths = smooths
        self.semiring, self.grouping, self.size, self.count = semiring, grouping, size, count
        self.steps: Any = _Separate(semiring) if grouping.separate else semiring
        if grouping.apart and size < jax.tree.leaves(rows.logs)[0].shape[-1]:
            self.steps = _Apart(semiring)
        self.length = jax.tree.leaves(rows.logs)[0].shape[-1]
        self.groups = -(-self.length // size)
        # The last real row, counted from each group's first.
        self.last: Int[Array, " groups"] = (
            count - 1 - size * jnp.arange(self.groups, dtype=np.int32)
        )
        self.uninformed = grouping.message(
            jnp.full((semiring.graph.states, self.groups), semiring.one, rows.transitions.dtype)
        )
        self.shared = grouping.matrix(rows.transitions) if rows.transitions.shape[-1] == 1 else None
        own = grouping.matrix(rows.transitions) if self.shared is None else None

        self.rows = grouping.split(
            rows._replace(transitions=None), size, lambda row: _shifted(row).encoded(semiring)
        )
        if own is not None:
            # Only slices, which are not worth storing.
            each = grouping._replace(separate=False).split(own, size)
            self.rows = grouping.each(
                lambda row, own: (row._replace(transitions=own),), self.rows, each
            )[0]

    def _whole(self, row: _EncodedRow) -> _EncodedRow:
        return row if self.shared is None else row._replace(transitions=self.shared)

    def _scan(self, step: Callable, carry: Any, first: int = 0, reverse: bool = False) -> Any:
        """`step(carry, number, row)` over the rows from `first`."""

        def advance(carry: Any, number: Array, row: _EncodedRow) -> Any:
            return step(carry, number, self._whole(row))

        return self.grouping.scan(advance, carry, self.rows, first, reverse)

    @cached_property
    def above(self) -> "_Level | _Doubled":
        """The next level, in which each of these groups is one row."""
        semiring, states = self.semiring, self.semiring.graph.states

        def step(carry: _Row, number: Array, row: _EncodedRow) -> tuple[_Row, tuple | None]:
            after, real = _followed(self.steps, semiring, carry, row), number <= self.last
            if self.size <= LEAF:
                return select(real, after, carry), None
            # Running sums over a long group would lose digits, so they are added up afterwards.
            after = _shifted(after)
            kept = select(real, after._replace(offset=carry.offset), carry)
            return kept, (jnp.where(real, after.offset, 0),)

        first = self._whole(self.grouping.row(self.rows, 0))
        matrix = jnp.asarray(first.transitions)
        if semiring.graph.width > 1:
            certain = np.where(np.eye(states)[..., None], semiring.one, semiring.zero)
            matrix = jax.vmap(semiring.push, (0, None))(jnp.asarray(certain, matrix.dtype), matrix)
        matrix = jnp.broadcast_to(matrix, (states, states, self.groups))
        matrix = jax.vmap(self.grouping.message)(matrix)
        zeros = jnp.zeros((states, self.groups), first.offset.dtype)
        last, terms = self._scan(step, _Row(zeros, zeros[0], matrix), 1)
        logs, offset, matrix = self.grouping.stored(last)
        offset += first.offset + (terms[0].sum(0) if terms else 0)
        logs = jax.tree.map(
            lambda own, later: semiring.log(own) + later,
            first.evidence,
            self.grouping.message(logs),
        )
        rows = _Row(logs, offset, jax.vmap(jnp.asarray)(matrix))
        dense = dataclasses.replace(semiring, graph=Paths(states, 0))
        count = -(-self.count // self.size)
        if 1 < self.groups <= self.grouping.doubled:
            return _Doubled(dense, rows, count, self.smooths)
        size = min(self.grouping.branching, self.groups)
        return _Level(dense, self.grouping, size, rows, count, self.smooths)

    @cached_property
    def total(self) -> Float[Array, ""]:
        if self.groups > 1:
            return self.above.total
        terms = self.grouping.joined(self.forward[2], 0)
        return jnp.sum(jnp.where(jnp.arange(self.size) < self.count, terms, 0))

    def priors(self) -> Message:
        """Into each row from those before it."""
        return self._in_order(self.forward[0])

    def laters(self) -> Message:
        """Into each row from those after it."""
        return self._in_order(self.backward[0])

    def _in_order(self, messages: Any) -> Message:
        return jax.tree.map(lambda a: a[..., : self.length], self.grouping.joined(messages, -1))

    @cached_property
    def forward(self) -> tuple[Any, Any, Any]:
        """Each row's predicted and filtered distribution, and its term of the log-likelihood."""

        def step(prior: Any, _: Array, row: _EncodedRow) -> Any:
            filtered, norm = self.steps.absorb(prior, row.evidence)
            term = self.semiring.log(norm) + row.offset
            return self.steps.push(filtered, row.transitions), (prior, filtered, term)

        return self._scan(step, self.above.priors() if self.groups > 1 else self.uninformed)[1]

    @cached_property
    def backward(self) -> tuple[Any, Any]:
        """The probability of the rows after each row, given the next state and given its own."""

        def step(later: Any, number: Array, row: _EncodedRow) -> Any:
            unless_last = partial(jnp.where, number >= self.last, self.semiring.one)
            ahead = jax.tree.map(unless_last, self.steps.pull(later, row.transitions))
            return self.steps.absorb(ahead, row.evidence)[0], (later, ahead)

        later = self.above.laters() if self.groups > 1 else self.uninformed
        return self._scan(step, later, reverse=True)[1]

    @cached_property
    def smoothed(self) -> tuple[Any, Any]:
        """Each row's smoothed distribution, and the next row's smoothed over its predicted."""

        def one(filtered: Message, later: Message, ahead: Message) -> tuple[Message, Message]:
            smoothed, norm = self.steps.absorb(filtered, ahead)
            return smoothed, jax.tree.map(lambda each: self.semiring.divide(each, norm), later)

        return self.grouping.each(one, self.forward[1], *self.backward)


class _Doubled:
    """A level of few rows, each of which is folded with all before it, and with all after it.

    Each step doubles the reach (Hillis and Steele, 1986): more work than a tree, in fewer launches.
    """

    def __init__(self, semiring: LogSemiring, rows: _Row, count: Array, backward: bool) -> None:
        self.semiring, self.count, self.length = semiring, count, len(rows.offset)
        places = jnp.arange(self.length, dtype=np.int32)
        # The rows twice, once for each direction, so that the same launches serve both.
        rows = jax.tree.map(lambda array: jnp.tile(array, 1 + backward), _shifted(rows))

        def step(rows: _Row, item: tuple[Array, ...]) -> tuple[_Row, None]:
            first, second = (
                jax.tree.map(lambda array, at=at: array.at[..., at].get(mode="clip"), rows)
                for at in item[:2]
            )
            return select(
                item[2],
                _shifted(_followed(semiring, semiring, first, second.encoded(semiring))),
                rows,
            ), None

        reach = 2 ** np.arange((self.length - 1).bit_length(), dtype=np.int32)[:, None]
        own = jnp.broadcast_to(places, (len(reach), self.length))
        items = [(own - reach, own, own >= reach)]
        items += [(own + self.length, own + reach + self.length, own + reach < count)] * backward
        self.rows = jax.lax.scan(
            step, rows, tuple(map(jnp.hstack, zip(*items, strict=True))), unroll=2
        )[0]

    @property
    def total(self) -> Float[Array, ""]:
        logs, offset = (array[..., self.count - 1] for array in self.rows[:2])
        return offset + self.semiring.log(self.semiring.add(self.semiring.encode(logs)))

    def priors(self) -> Message:
        semiring = self.semiring
        before = jax.tree.map(lambda array: array[..., : self.length - 1], self.rows)
        filtered = semiring.absorb(before.encoded(semiring).evidence, jnp.array(semiring.one))[0]
        after = semiring.push(filtered, before.transitions)
        return jnp.pad(after, ((0, 0), (1, 0)), constant_values=semiring.one)

    def laters(self) -> Message:
        return self.semiring.encode(jnp.pad(self.rows.logs[:, self.length + 1 :], ((0, 0), (0, 1))))
