"""A posterior for each particle, updated at every row: Ajirak et al. (2024), equations 14 to 17.

With f = phi root, s = 1 + f.f and the error e, a row changes [mean | root] by the rank-one term

    - outer(root f, [-e / s | f / (s + sqrt(s))]).

Copying those matrices at each resampling would cost far more than the update. So the terms wait
in a short log that descendants point into, and are folded in every `DELAY` rows. This is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.conjugate import RegressionPosterior
from jaxhmm.backend.numerics import einsum, select
from jaxhmm.backend.platform import by_platform
from jaxhmm.core.parameters import Block
from jaxhmm.inference.particle.regression import Student

DELAY = 16


class Lineage(Block):
    """The small part of the streams, which follows the particles through resampling."""

    slot: Int[Array, " particles"]  # whose table the particle descends from
    author: Int[Array, "delay particles"]  # whose entry of the log it inherits
    updated: Int[Array, "delay particles"]  # the map that the entry changes, or -1
    squares: Float[Array, "maps outputs particles"]
    count: Int[Array, "maps particles"]  # rows learnt; an integer, so that it cannot saturate


class Streams(Block):
    """Each particle's posteriors of a bank of maps, less the terms waiting in the log."""

    table: Float[Array, "particles maps features outputs+features"]
    left: Float[Array, "delay particles outputs+features"]  # 0 in the outputs' places
    right: Float[Array, "delay particles outputs+features"]
    prior_dof: Float[Array, " maps"]
    lineage: Lineage


class Lookup(NamedTuple):
    """One map of each particle, evaluated at that particle's point."""

    which: Int[Array, " particles"]
    spread: Float[Array, "particles features"]  # f
    gain: Float[Array, "particles outputs+features"]  # the table times this is root f
    inflation: Float[Array, " particles"]  # s
    predicted: Student


def start(weights: RegressionPosterior, particles: int) -> Streams:
    """Give every particle the same bank of posteriors."""
    table = jnp.concatenate([weights.mean, weights.root], axis=-1)
    maps, _, width = table.shape
    squares = weights.variance * weights.dof[:, None]
    own = jnp.arange(particles, dtype=jnp.int32)
    lineage = Lineage(
        own,
        jnp.tile(own, (DELAY, 1)),
        jnp.full((DELAY, particles), -1, jnp.int32),
        jnp.repeat(squares[..., None], particles, axis=-1),
        jnp.zeros((maps, particles), jnp.int32),
    )
    log = jnp.zeros((DELAY, particles, width), table.dtype)
    return Streams(jnp.tile(table, (particles, 1, 1, 1)), log, log, weights.dof, lineage)


def inherit(streams: Streams, ancestors: Int[Array, " particles"]) -> Streams:
    """Hand each particle its ancestor's posteriors."""
    return streams.replace(lineage=jax.tree.map(lambda x: x[..., ancestors], streams.lineage))


def look_up(
    streams: Streams, which: Int[Array, " particles"], features: Float[Array, "features particles"]
) -> Lookup:
    """Predict from map `which` of each particle."""
    lineage = streams.lineage
    outputs = lineage.squares.shape[1]
    tables = streams.table.reshape(-1, *streams.table.shape[2:])
    places = lineage.slot * len(lineage.count) + which

    # A feature at a time, so that a CPU reads each table in place and gathers no copy.
    def in_turn(tables: Array, places: Array, features: Array) -> Array:
        def add(feature: Array, total: Array) -> Array:
            return total + features[feature, :, None] * tables[places, feature]

        blank = jnp.zeros((len(which), tables.shape[-1]), tables.dtype)
        return jax.lax.fori_loop(0, len(features), add, blank, unroll=8)

    def at_once(tables: Array, places: Array, features: Array) -> Array:
        return jnp.sum(features.T[..., None] * tables[places], axis=1)

    projected = by_platform(tables, places, features, cpu=in_turn, accelerator=at_once)
    entries, applies = (jnp.arange(DELAY), lineage.author.T), (lineage.updated == which).T
    left, right = streams.left[entries], streams.right[entries]

    def through(vector: Array, first: Array, second: Array) -> Array:
        return einsum("pd,pdj->pj", applies * einsum("pdi,pi->pd", first, vector), second)

    projected -= through(projected, left, right)
    spread, padded = projected[:, outputs:], projected.at[:, :outputs].set(0)
    gain = padded - through(padded, right, left)
    inflation = 1 + jnp.sum(spread**2, axis=1)
    own = jnp.arange(len(which))
    dof = streams.prior_dof[which] + lineage.count[which, own]
    variance = lineage.squares[which, :, own].T * inflation / dof
    return Lookup(which, spread, gain, inflation, Student(projected[:, :outputs].T, variance, dof))


def learn(
    streams: Streams,
    lookup: Lookup,
    targets: Float[Array, "outputs particles"],
    wanted: Bool[Array, ""],
    entry: Int[Array, ""],
) -> Streams:
    """Add one row, if it is `wanted`, as `entry` of the log."""
    which, spread, gain, inflation, predicted = lookup
    lineage = streams.lineage
    error = jnp.where(wanted, targets - predicted.location, 0)
    shrink = spread / (inflation + jnp.sqrt(inflation))[:, None]
    right = jnp.concatenate([-(error / inflation).T, shrink], axis=1)
    chosen = wanted & (jnp.arange(len(lineage.count))[:, None] == which)
    lineage = Lineage(
        lineage.slot,
        lineage.author.at[entry].set(jnp.arange(len(which), dtype=jnp.int32)),
        lineage.updated.at[entry].set(jnp.where(wanted, which, -1)),
        lineage.squares + chosen[:, None] * error**2 / inflation,
        lineage.count + chosen,
    )
    return streams.replace(
        left=streams.left.at[entry].set(gain),
        right=streams.right.at[entry].set(right),
        lineage=lineage,
    )


def _folded(streams: Streams, particles: Int[Array, " chosen"]) -> Array:
    """Some particles' tables, with their entries of the log applied."""
    lineage = streams.lineage
    slots, entries = lineage.slot[particles], (jnp.arange(DELAY), lineage.author.T[particles])
    applies = lineage.updated.T[particles, None] == jnp.arange(len(lineage.count))[:, None]

    def directions(slot: Array, left: Array) -> Array:
        return einsum("mfw,dw->mfd", streams.table[slot], left)

    # On a CPU one at a time, so that no table is copied.
    def in_turn(*items: Array) -> Array:
        return jax.lax.map(lambda item: directions(*item), items)

    left = by_platform(slots, streams.left[entries], cpu=in_turn, accelerator=jax.vmap(directions))
    left, right = left * applies[:, :, None], streams.right[entries][:, None, None]
    # Term by term, which XLA fuses into one pass over the tables.
    return streams.table[slots] - sum(left[..., d, None] * right[..., d, :] for d in range(DELAY))


def fold(streams: Streams, wanted: Bool[Array, ""] | bool = True) -> Streams:
    """Empty the log into the tables, if that is `wanted`."""
    lineage, own = streams.lineage, jnp.arange(len(streams.table), dtype=jnp.int32)
    empty = lineage.replace(slot=own, updated=jnp.full_like(lineage.updated, -1))
    table = _folded(streams.replace(lineage=select(wanted, lineage, empty)), own)
    return streams.replace(table=table, lineage=select(wanted, empty, lineage))


def weights_of(streams: Streams, particle: Int[Array, ""]) -> RegressionPosterior:
    """One particle's bank of posteriors."""
    table, lineage = _folded(streams, jnp.atleast_1d(particle))[0], streams.lineage
    dof = streams.prior_dof + lineage.count[:, particle]
    mean, root = jnp.split(table, [lineage.squares.shape[1]], axis=-1)
    return RegressionPosterior(mean, root, lineage.squares[..., particle] / dof[:, None], dof)
