"""Running a recursion over many lanes at once, in blocks of rows that stay in the cache.

A lane is a series or, where there are too few to fill the machine, a chunk of one. A chunk first
runs from a guess. It then runs again from its neighbour's final message, but only until it meets
its earlier self; this repeats until every chunk starts where its neighbour ended. So the answer
is the sequential one, however slowly the chain forgets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import select, total

SHORTEST_CHUNK = 256
# Fewer would gain less than their second run and their compilation cost.
FEWEST_CHUNKS = 8
# Lanes run fastest in whole vectors of this many.
VECTOR = 16
ZERO = np.int32(0)


class Layout(NamedTuple):
    """How a batch is cut. `chunks * blocks * rows` covers the length of a series."""

    series: int
    chunks: int  # of each series
    blocks: int  # of each chunk
    rows: int  # of each block
    width: int  # lanes that run together

    @classmethod
    def whole(cls, series: int, length: int) -> "Layout":
        """One plain scan, which is what automatic differentiation needs."""
        return cls(series, 1, 1, length, series)

    @classmethod
    def tiled(cls, series: int, length: int, width: int, tile: int, shortest: int) -> "Layout":
        """At most `width` lanes together, in blocks of about `tile` rows over all lanes.

        No chunk has fewer than `shortest` rows.
        """
        chunks = length // max(SHORTEST_CHUNK, shortest)
        if 2 * series > width or chunks < FEWEST_CHUNKS:
            chunks = 1
        elif series * chunks > width:
            # Whole groups of lanes, with chunks long enough to make the second run a small part.
            groups = max(1, series * length // (width * 4 * SHORTEST_CHUNK))
            chunks = min(chunks, max(1, groups * width // series))
        else:
            chunks = 1 << (chunks.bit_length() - 1)
        if series * chunks > 4 * width and chunks > 1:
            # Padding would copy the input and every result.
            near = range(min(chunks * 9 // 8, length // max(shortest, 1)), chunks * 7 // 8, -1)
            chunks = next((count for count in near if length % (count * 8) == 0), chunks)
        lanes, span = series * chunks, -(-length // chunks)
        even = -(-lanes // -(-lanes // width))
        width = min(width, lanes, -(-even // VECTOR) * VECTOR)
        longest = max(tile // width, 16)
        if chunks > 1:
            longest = min(longest, 64)
        elif span <= longest * (4 if lanes == width else 1):
            return cls(series, 1, 1, span, width)
        rows = min(range(longest, longest // 2, -1), key=lambda rows: (-span % rows, rows % 8))
        return cls(series, chunks, -(-span // rows), rows, width)

    @property
    def lanes(self) -> int:
        return self.series * self.chunks

    @property
    def groups(self) -> int:
        """Of lanes that run together. The last overlaps the one before, and repeats some work."""
        return -(-self.lanes // self.width)

    @property
    def span(self) -> int:
        """The rows of one lane."""
        return self.blocks * self.rows

    @property
    def panel(self) -> int:
        """How many series to take at a time. A pass takes no more."""
        if self.chunks == 1:
            return self.width
        return 1 if self.lanes >= self.series * self.width else self.series

    def join(self, array: Array, length: int) -> Array:
        """(lanes, span, ...) to (series, length, ...)."""
        return array.reshape(self.series, -1, *array.shape[2:])[:, :length]

    def per_lane(self, array: Array) -> Array:
        """(series, ...) to (lanes, ...)."""
        return array if self.chunks == 1 else jnp.repeat(array, self.chunks, 0)

    def offsets(self) -> Int[Array, " lanes"]:
        """The row of its series at which each lane begins."""
        return jnp.arange(self.lanes, dtype=jnp.int32) % self.chunks * self.span


class Tile(NamedTuple):
    """One block of rows of the lanes that run together."""

    layout: Layout
    lane: Any
    block: Any
    active: Bool[Array, " width"] | None = None  # the lanes whose results are wanted; None is all

    @property
    def row(self) -> Any:
        return self.block * self.layout.rows

    def of_lanes(self, array: Array, axis: int = 0) -> Array:
        return lax.dynamic_slice_in_dim(
            array, self.lane, self.layout.width, axis, allow_negative_indices=False
        )

    def read(self, array: Float[Array, "lanes values"], columns: int, extra: int) -> Array:
        """This tile of `array`, which has `columns` values a row, and `extra` more rows."""
        size = (self.layout.width, (self.layout.rows + extra) * columns)
        return _slice(array, (self.lane, self.row * columns), size)

    def write(self, buffer: Float[Array, "lanes span ..."], values: Array) -> Array:
        """Store (rows, ..., width) values in a buffer laid out as the user wants it."""
        return self._store(buffer, jnp.moveaxis(values, -1, 0), (self.lane, self.row), 0)

    def note(self, buffer: Float[Array, "blocks ... lanes"], values: Array) -> Array:
        """Store this block's (..., width) values."""
        start = (self.block, *[0] * (buffer.ndim - 2), self.lane)
        return self._store(buffer, values[None], start, -1)

    def stash(self, scratch: Float[Array, "groups span states width"], values: Array) -> Array:
        """Keep (rows, states, width) values for the next pass."""
        return self._store(scratch, values[None], self._in_scratch(), -1)

    def recall(self, scratch: Float[Array, "groups span states width"]) -> Array:
        return _slice(scratch, self._in_scratch(), (1, self.layout.rows, *scratch.shape[2:]))[0]

    def _in_scratch(self) -> tuple:
        return (self.lane + self.layout.width - 1) // self.layout.width, self.row

    def _store(self, buffer: Array, values: Array, start: tuple, lane_axis: int) -> Array:
        if self.active is not None:
            active = jnp.moveaxis(self.active.reshape(-1, *[1] * (values.ndim - 1)), 0, lane_axis)
            values = jnp.where(active, values, _slice(buffer, start, values.shape))
        places = _start(start, buffer.ndim)
        return lax.dynamic_update_slice(buffer, values, places, allow_negative_indices=False)


def _start(start: tuple, rank: int) -> list[Any]:
    return [lax.convert_element_type(place, np.int32) for place in start] + [ZERO] * (
        rank - len(start)
    )


def _slice(array: Array, start: tuple, size: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(array, _start(start, array.ndim), size, allow_negative_indices=False)


class Pass(NamedTuple):
    """`body` takes a tile, the (states, width) message into it and the buffers, and updates both.

    `start` is each lane's first message, or a guess where that depends on another chunk.
    """

    body: Callable[[Tile, Array, Any], tuple[Array, Any]]
    start: Float[Array, "states lanes"]
    reverse: bool


def run_passes(
    layout: Layout,
    passes: list[Pass],
    buffers: Any,
    remaining: Int[Array, " lanes"],
    met: Callable[[Array, Array], Bool[Array, "states width"]],
) -> Any:
    """Make the passes over every tile that has real rows, and return the buffers.

    `remaining` counts the real rows from each lane's first.
    """
    first, groups = Tile(layout, ZERO, ZERO), layout.groups
    for each in passes:

        def visit(number: Any, carry: tuple, each: Pass = each) -> tuple:
            number = groups - 1 - number if each.reverse else number
            lane = jnp.minimum(number * layout.width, layout.lanes - layout.width)
            group = first._replace(lane=lane)
            return _Group(group, each, group.of_lanes(remaining)).settle(carry[0], carry[1], met)

        if layout.chunks == 1:
            buffers = _Group(first, each, remaining).run(buffers)
        elif groups == 1:
            buffers = _Group(first, each, remaining).settle(buffers, each.start, met)[0]
        else:
            buffers = lax.fori_loop(ZERO, np.int32(groups), visit, (buffers, each.start))[0]
    return buffers


class _Group(NamedTuple):
    """One pass over the lanes that run together."""

    tile: Tile
    direction: Pass
    remaining: Int[Array, " width"]

    def _blocks(self) -> Array:
        layout = self.tile.layout
        return jnp.clip(-(-jnp.max(self.remaining) // layout.rows), 0, layout.blocks)

    def _run_block(self, step: Array, blocks: Array, carry: tuple, active: Any = None) -> tuple:
        block = blocks - 1 - step if self.direction.reverse else step
        return self.direction.body(self.tile._replace(block=block, active=active), *carry)

    def run(self, buffers: Any) -> Any:
        """Run lanes that are whole series."""
        carry = (self.direction.start, buffers)
        if self.tile.layout.blocks == 1:
            return self.direction.body(self.tile, *carry)[1]
        blocks = self._blocks()
        return lax.fori_loop(ZERO, blocks, lambda i, c: self._run_block(i, blocks, c), carry)[1]

    def settle(self, buffers: Any, ends: Array, met: Callable) -> tuple[Any, Array]:
        """Run chunks until each began with the message on which its neighbour ended."""
        (layout, first_lane, *_), reverse, blocks = (
            self.tile,
            self.direction.reverse,
            self._blocks(),
        )
        lanes = first_lane + jnp.arange(layout.width, dtype=jnp.int32)
        follows = lanes % layout.chunks != (layout.chunks - 1 if reverse else 0)
        beside = jnp.clip(lanes[-1] + 1 if reverse else first_lane - 1, 0, layout.lanes - 1)
        outside = lax.dynamic_slice_in_dim(ends, beside, 1, 1)
        start = self.tile.of_lanes(self.direction.start, 1)

        def at(seen: Array, step: Any) -> Array:
            return lax.dynamic_index_in_dim(seen, step, 0, False, allow_negative_indices=False)

        def put(seen: Array, step: Array, message: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                seen, message, step, 0, allow_negative_indices=False
            )

        def begin(last: Array) -> Array:
            shifted = [last[:, 1:], outside] if reverse else [outside, last[:, :-1]]
            return jnp.where(follows, jnp.concatenate(shifted, 1), start)

        def differs(message: Array, earlier: Array) -> Bool[Array, " width"]:
            return ~total(met(message, earlier), jnp.logical_and)

        def advance(carry: tuple) -> tuple:
            step, message, active, seen, last, buffers = carry
            seen = put(seen, step, jnp.where(active, message, at(seen, step)))
            message, buffers = self._run_block(step, blocks, (message, buffers), active)
            step += 1
            last = jnp.where(active & (step == blocks), message, last)
            active &= (step < blocks) & differs(message, at(seen, step))
            again = (ZERO, begin(last), live & differs(begin(last), seen[0]))
            return *select(jnp.any(active), (step, message, active), again), seen, last, buffers

        # The message that each lane had before each block, when it last ran there.
        seen = jnp.full((layout.blocks, *start.shape), np.nan, start.dtype)
        live, last = self.remaining > 0, self.tile.of_lanes(ends, 1)
        carry = (ZERO, begin(last), live & differs(begin(last), seen[0]), seen, last, buffers)
        *_, last, buffers = lax.while_loop(lambda carry: jnp.any(carry[2]), advance, carry)
        return buffers, lax.dynamic_update_slice_in_dim(ends, last, first_lane, 1)
