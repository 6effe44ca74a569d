"""How the parallel schedule holds a level's rows, so that the compiler does well with them.

Row r of all the groups is one value, with the groups on its last axis. The rows are a list of such
values if the loops are unrolled, and otherwise are stacked on a first axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend import deferred, xla
from jaxhmm.chains.graphs import Graph

# Separate states make a graph that grows with their square, and takes as long to compile.
MOST_SEPARATE_STATES = 4
LEAF, CPU_GROUPS = 8, 256
# Products in one step of doubling that take about as long as the launches that it saves.
DOUBLED_WORK = 2**22


class Grouping(NamedTuple):
    leaf: int  # rows of the series in a group
    branching: int  # rows of each higher level in a group
    unrolled: bool  # a loop's steps cannot be fused, so on a GPU each would be some launches
    separate: bool = False  # whether each state has its own array
    doubled: int = 0  # a level of up to so many rows is scanned by doubling
    apart: bool = False  # whether each step is compiled by itself, so that a CPU vectorises it

    @classmethod
    def for_accelerator(cls, graph: Graph, series: int, length: int, unrolled: bool) -> "Grouping":
        """Loops that are not `unrolled` launch more, and compile sooner."""
        if unrolled and graph.width == 1 and graph.states <= MOST_SEPARATE_STATES:
            return cls(LEAF, LEAF, unrolled, separate=True)
        # Doubling repeats its work at each step, so it takes a small level or a small share.
        small = DOUBLED_WORK // (series * graph.states**3)
        return cls(LEAF, 2, unrolled, doubled=max(small, length // (32 * LEAF) + 1))

    @classmethod
    def for_cpu(cls, length: int) -> "Grouping":
        """Two levels, the first with enough groups to be worth each operation's dispatch."""
        return cls(-(-length // CPU_GROUPS), CPU_GROUPS, unrolled=False, apart=True)

    def message(self, array: Float[Array, "states ..."]) -> Any:
        return list(array) if self.separate else array

    def matrix(self, array: Float[Array, "states regimes ..."]) -> Any:
        return list(map(list, array)) if self.separate else array

    def stored(self, values: PyTree) -> PyTree:
        """Computed once. Left alone, XLA stores many of the steps in between instead."""
        return lax.optimization_barrier(values) if self.separate else values

    def rounded_once(self, logs: Float[Array, "states rows"]) -> Any:
        """`logs` as a message that XLA may not compute again, with other rounding, for each use.

        An outlier's log-density is so large that its last digit would overflow `exp`.
        """
        if self.apart or deferred.EMULATING.get():
            return self.message(xla.laid_out(logs))
        return lax.optimization_barrier(self.message(logs))

    def split(self, values: PyTree, size: int, prepare: Callable = lambda row: row) -> Any:
        """The rows on the last axis, in groups of `size`, and each after `prepare`."""

        def padded(array: Array) -> Array:
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % size)])

        def stacked(array: Array) -> Array:
            return jnp.moveaxis(array.reshape(*array.shape[:-1], -1, size), -1, 0)

        def strided(row: int) -> Any:
            return jax.tree.map(lambda array: lax.slice_in_dim(array, row, None, size, -1), values)

        values = jax.tree.map(padded, values)
        if not self.unrolled:
            return jax.vmap(prepare)(jax.tree.map(stacked, values))
        return self.stored([prepare(strided(row)) for row in range(size)])

    def joined(self, rows: Any, axis: int) -> Any:
        """The rows in order: first in one array (`axis` 0), or last in a value (`axis` -1)."""
        if not self.unrolled:
            order = jnp.moveaxis(rows, -1, 0).reshape(-1, *rows.shape[1:-1])
            return jnp.moveaxis(order, 0, axis)
        rows = self.stored(rows)
        if axis:
            return jax.tree.map(lambda *r: jnp.stack(r, -1).reshape(*r[0].shape[:-1], -1), *rows)
        pieces, shape = jax.tree.leaves(rows), jax.eval_shape(jnp.asarray, rows[0]).shape[:-1]
        return jnp.stack([piece.T for piece in pieces], 1).reshape(-1, *shape)

    def row(self, rows: Any, number: int) -> Any:
        return rows[number] if self.unrolled else jax.tree.map(lambda array: array[number], rows)

    def each(self, function: Callable[..., tuple], *rows: Any) -> tuple:
        if not self.unrolled:
            return jax.vmap(function)(*rows)
        return tuple(map(list, zip(*map(_traced_once(function), *rows), strict=True)))

    def scan(
        self, step: Callable, carry: Any, rows: Any, first: int = 0, reverse: bool = False
    ) -> tuple[Any, Any]:
        """`step(carry, number, row)` gives the next carry, and a tuple of values or `None`."""
        if not self.unrolled:
            numbers = np.arange(len(jax.tree.leaves(rows)[0]), dtype=np.int32)
            items = jax.tree.map(lambda array: array[first:], (numbers, rows))
            return lax.scan(lambda carry, item: step(carry, *item), carry, items, reverse=reverse)
        step, found = _traced_once(step), {}
        for number in range(first, len(rows))[:: -1 if reverse else 1]:
            carry, found[number] = step(carry, np.int32(number), rows[number])
        columns = zip(*(found[number] or () for number in sorted(found)), strict=True)
        return carry, tuple(map(list, columns))


def _traced_once(step: Callable) -> Callable:
    # A CPU's compiler takes minutes and gigabytes to fuse a group's steps in logs.
    return jax.jit(xla.apart(step) if deferred.EMULATING.get() else step)
