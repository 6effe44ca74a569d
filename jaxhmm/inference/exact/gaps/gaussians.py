"""Kim's (1994) step for the lags of one autoregression, some of which are not known.

The lags are stacked, newest first. It works on a root of their covariance, since the covariance of
nearly collinear channels has lost what their difference says. Student t noise takes the same step,
with the lags and the row as one t vector (Roth, Özkan and Gustafsson 2013).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import UNROLLED, matmul, select, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.noise import Density, Noise
from jaxhmm.inference.exact.gaps.parts import LinearPart

# A variance soars as the degrees of freedom near 2, and soon says little of the usual values.
FEWEST_MATCHED_DOF = 2.5


class Lags(NamedTuple):
    """Both are 0 for the entries that are known."""

    mean: Float[Array, "... size"]
    root: Float[Array, "... size sources"]


class PartRow(NamedTuple):
    """One row, on one autoregression's channels."""

    y: Float[Array, " channels"]  # NaN is missing
    lags: Float[Array, " size"]  # likewise
    emitted: Bool[Array, " channels"]  # by the autoregression, with all its regressors known
    scored: Bool[Array, " channels"]


class Absorbed(NamedTuple):
    """For each transition. `mean` and `scale` are of the row, given only the rows before it."""

    log_density: Float[Array, " pairs"]
    lags: Lags
    mean: Float[Array, "pairs channels"]
    scale: Float[Array, "pairs channels"]


class PairRegression(NamedTuple):
    """An autoregression after each transition, which are on the first axis."""

    intercept: Float[Array, "pairs channels"]
    slopes: Float[Array, "pairs channels size"]
    exog: Float[Array, "pairs channels regressors"]
    factor: Float[Array, "pairs channels channels"]
    density: Density
    atoms: tuple[tuple[Array, Array | None], ...]  # a share, and a value unless it repeats
    # Before a series: the level is `first_gain` times the row's intercept, and so uncertain.
    first_gain: Float[Array, "pairs channels channels"]
    first_root: Float[Array, "pairs size size"]
    unit: Float[Array, " channels"]  # in which no square overflows

    @classmethod
    def of(cls, part: LinearPart, graph: Graph) -> "PairRegression":
        def by_pair(array: Array) -> Array:
            each = graph.spread(graph.to_states(array))
            return each.reshape(graph.states * graph.regimes, *array.shape[1:])

        form, size = part.emission.linear(), part.emission.order * len(part.channels)
        arrays = form.intercept, form.slopes()[..., :size], form.exog, form.noise.factor()
        *arrays, first = jax.tree.map(by_pair, (*arrays, _before_series(form)))
        dof, constants = form.noise.dof, form.noise.density().constants
        if dof is not None and constants is not None:
            dof, constants = by_pair(dof), by_pair(constants.T).T
        density = Density(Noise(None, dof=dof), None, None, constants)  # type: ignore[arg-type]
        atoms = tuple(
            (by_pair(wrapper._by_path[:, own]), None if wrapper.repeats else wrapper._at[own])
            for wrapper, own in part.wrappers
        )
        unit = jax.lax.stop_gradient(form.noise.scales().max(0))
        return cls(*arrays, density, atoms, *first, unit)  # type: ignore[call-arg, arg-type]

    def _outside_gap(self, row: PartRow, intercept: Array, n_whole: Array) -> Lags:
        """The lags, of which only those before the series are not known."""
        lags = row.lags.reshape(-1, len(row.y))
        oldest = lags[jnp.clip(n_whole - 1, 0, len(lags) - 1)]
        level = jnp.where(n_whole > 0, oldest, _inner(self.first_gain, intercept[:, None]))
        early = np.arange(lags.size) // len(row.y) >= n_whole
        mean = jnp.where(early, jnp.tile(level, len(lags)), row.lags)
        return Lags(mean, self.first_root * (early & early[:, None]))

    def absorbed(
        self, lags: Lags, row: PartRow, exog: Array, in_gap: Array, n_whole: Array
    ) -> Absorbed:
        """The Kalman step of each transition, from the `lags` of the state that it leaves."""
        dof, channels, size = self.density.noise.dof, len(row.y), len(row.lags)
        intercept = self.intercept
        if self.exog.size:
            intercept += _inner(self.exog, jnp.nan_to_num(exog))
        lags = Lags(jnp.where(jnp.isnan(row.lags), lags.mean, row.lags), lags.root / sd_ratio(dof))
        mean, root = select(in_gap, lags, self._outside_gap(row, intercept, n_whole))

        # The row, and then its lags.
        mean = jnp.concatenate([intercept + _inner(self.slopes, mean[:, None]), mean], 1)
        root = jnp.block(
            [
                [_product(self.slopes, root), self.factor],
                [root, jnp.zeros((len(root), size, channels), root.dtype)],
            ]
        )
        scale = self.unit * _length(root[:, :channels] / self.unit[:, None])
        after, distance, log_scale = self._conditioned(Lags(mean, root), row)
        log_density = self.density.log_at(
            distance[:, None], log_scale[:, None], row.scored[:, None]
        )
        if dof is not None:
            left = dof + total(row.scored.astype(dof.dtype))
            growth = jnp.sqrt((dof + distance) / left)[:, None, None] * sd_ratio(left)
            after = after._replace(root=after.root * growth)
        for atom in self.atoms:
            after = self._with_atom(after, row, *atom)
        unknown = jnp.isnan(jnp.concatenate([row.y, row.lags]))[:size]
        kept = Lags(after.mean[:, :size] * unknown, after.root[:, :size] * unknown[:, None])
        return Absorbed(log_density[:, 0], kept, mean[:, :channels], scale)

    def _conditioned(self, joint: Lags, row: PartRow) -> tuple[Lags, Array, Array]:
        """Given the row's values, one by one. Also the squared distance of the scored ones from
        their mean, and half the log determinant of their covariance."""
        places, values = jnp.arange(len(row.y), dtype=jnp.int32), jnp.nan_to_num(row.y)
        # The scored ones come last, so that the order of the channels does not matter.
        keys = places + len(places) * row.scored
        ranks = total((keys[:, None] < keys).astype(jnp.int32))

        def absorb(carry: tuple[Lags, Array, Array], turn: Array) -> tuple[tuple, None]:
            (mean, root), distance, log_scale = carry
            channel = total(jnp.where(ranks == turn, places, 0))
            counts, unit = row.emitted[channel], self.unit[channel]
            own = jnp.where(counts, root[:, channel] / unit, 0)
            scale = jnp.sqrt(jnp.where(counts, _inner(own, own), 1))
            score = jnp.where(counts, values[channel] - mean[:, channel], 0) / unit / scale
            direction = (own / scale[:, None])[:, None]
            loadings = _inner(root, direction)
            joint = Lags(mean + loadings * score[:, None], root - loadings[..., None] * direction)
            distance += jnp.where(row.scored[channel], score**2, 0)
            log_scale += jnp.where(row.scored[channel], jnp.log(scale * unit), 0)
            return (joint, distance, log_scale), None

        zeros = jnp.zeros_like(joint.mean[:, 0])
        return jax.lax.scan(absorb, (joint, zeros, zeros), places)[0]

    def _with_atom(self, joint: Lags, row: PartRow, share: Array, at: Array | None) -> Lags:
        """A missing value may have been the atom. Its mean and its variance allow for that."""
        (mean, root), channels = joint, len(row.y)
        own, last = slice(channels), slice(channels, 2 * channels)
        offset = (mean[:, last] if at is None else at) - mean[:, own]
        sources = (root[:, last] if at is None else 0) - root[:, own]
        apart = jnp.concatenate([offset[..., None], sources], -1) / self.unit[:, None]
        spread = self.unit * _root(share * (1 - share) * _inner(apart, apart))
        added = jnp.eye(len(root[0]), channels, dtype=root.dtype) * spread[:, None]
        mean = jnp.concatenate([mean[:, own] + share * offset, mean[:, channels:]], 1)
        root = jnp.concatenate([root[:, own] + share[..., None] * sources, root[:, channels:]], 1)
        return Lags(mean, jnp.concatenate([root, added], -1))

    def merged(self, graph: Graph, shares: Float[Array, "states regimes"], pairs: Lags) -> Lags:
        """For each state, the Gaussian with the moments of the `pairs` that lead to it."""
        mean, root = (each.reshape(*shares.shape, *each.shape[1:]) for each in pairs)
        centre = graph.merge(shares[..., None] * mean, total, 0.0)
        root = jnp.concatenate([root, (mean - graph.spread(centre))[..., None]], -1)
        units = jnp.tile(self.unit, centre.shape[1] // len(self.unit))

        def eliminate(rest: Array, place: Array) -> tuple[Array, Array]:
            """A step of Gram-Schmidt, over the sources of all that lead to a state."""
            own = (rest[:, :, place] / units[place])[:, :, None]
            overlaps = graph.merge(shares[..., None] * _inner(rest, own), total, 0.0)
            square = overlaps[:, place, None] / units[place]
            length = jnp.sqrt(jnp.where(square > np.finfo(square.dtype).eps ** 2, square, 1))
            column = overlaps / length
            return rest - graph.spread(column / length)[..., None] * own, column

        columns = jax.lax.scan(eliminate, root, jnp.arange(len(units), dtype=jnp.int32))[1]
        return Lags(centre, jnp.moveaxis(columns, 0, -1))


def sd_ratio(dof: Float[Array, " count"] | None) -> Any:
    """Of a t vector's standard deviation to its scale, in the shape of a root."""
    if dof is None:
        return 1.0
    dof = jnp.maximum(dof, FEWEST_MATCHED_DOF)
    return jnp.sqrt(dof / (dof - 2))[:, None, None]


def _before_series(form: Linear) -> tuple[Array, Array]:
    """`first_gain` and `first_root`.

    The lags lie at a level that the regression would keep, to within its noise. Unlike a
    stationary distribution that always exists, and it widens smoothly towards a unit root.
    """
    scales, (_, order, channels, _) = form.noise.scales(), form.ar.shape
    identity = jnp.eye(channels, dtype=scales.dtype)
    pull = identity - form.ar.sum(1) * scales[:, None] / scales[..., None]
    precision = matmul(pull.mT, pull)
    ridge = 100 * np.finfo(scales.dtype).eps * (1 + jnp.trace(precision, axis1=1, axis2=2))
    spread = linalg.inverse_root(precision + ridge[:, None, None] * identity).mT
    gain = matmul(matmul(spread, spread.mT), pull.mT)
    gain += matmul(identity - matmul(gain, pull), gain)  # which undoes the ridge's pull to 0
    # Each older lag differs from the next by one row's noise.
    steps = [scales[..., None] * spread, *[form.noise.factor()] * (order - 1)]
    root = jnp.block([[step * (j <= i) for j, step in enumerate(steps)] for i in range(order)])
    return gain * scales[..., None] / scales[:, None], root


def _inner(left: Array, right: Array) -> Array:
    return total(left * right, axis=-1)


def _product(left: Array, right: Array) -> Array:
    if left.shape[-1] > UNROLLED:
        return matmul(left, right)
    return total(left[..., None] * right[:, None], axis=2)


def _root(square: Array) -> Array:
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def _length(vectors: Array) -> Array:
    return jnp.sqrt(_inner(vectors, vectors))
