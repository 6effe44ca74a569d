"""Where starts begin: ways to share the rows among the regimes.

A start clusters the rows afresh, or takes the best fit so far, merges two of its regimes and finds
a use for the one that is freed (Ueda et al. 2000).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.linear.form import inputs
from jaxhmm.emissions.window import Window

SETTINGS = 8
REACH = 16
FEWEST_FEATURES = 6
Weights = Float[Array, "regimes rows"]


class Features(NamedTuple):
    """What may tell regimes apart: each row's level, and the sign and size of its residual."""

    sums: Float[Array, "3 features padded_rows"]  # running, so that any moving average is cheap
    place: Float[Array, " rows"]  # among the usable rows, from 0 to 1


def draws_needed(regimes: int) -> int:
    """How many uniform numbers make one start."""
    return SETTINGS + regimes


def describe(window: Window, regimes: int) -> Features:
    count = jnp.maximum(window.observed.sum(-1, keepdims=True), 1)

    def standardised(values: Array) -> Array:
        mean = jnp.where(window.observed, values, 0).sum(-1, keepdims=True) / count
        centred = jnp.where(window.observed, values - mean, 0)
        return centred / jnp.sqrt(jnp.sum(centred**2, -1, keepdims=True) / count + 1e-30)

    def damped(gram: Array, share: float) -> Array:
        share = max(share, 100 * jnp.finfo(gram.dtype).eps)
        return gram + jnp.diag(share * gram.diagonal() + 1e-20)

    residual, given = standardised(window.y), inputs(window)
    level = residual
    if len(given):
        given = jnp.where(window.usable, jnp.concatenate([jnp.ones_like(level[:1]), given]), 0)
        slopes = linalg.solve(damped(matmul(given, given.T), 1e-11), matmul(given, level.T))
        residual = level - matmul(slopes.T, given)
    if len(residual) > 1:  # regimes may differ only in how nearly collinear channels part
        residual = jnp.where(window.observed, residual, 0)
        residual = matmul(
            linalg.inverse_root(damped(matmul(residual, residual.T), 1e-11)), residual
        )
    # Clipped twice, since the first spread may be all an outlier's.
    level, residual = jax.lax.fori_loop(
        0, 2, lambda _, both: standardised(both).clip(-4, 4), jnp.stack([level, residual])
    )
    features = standardised(jnp.stack([level, residual, jnp.sqrt(jnp.abs(residual))]))
    if len(level) > (most := max(FEWEST_FEATURES, regimes)):
        features = _principal(features, most)
    sums = jnp.pad(jnp.cumsum(features, -1), ((0, 0), (0, 0), (REACH + 1, 0)))
    place = jnp.cumsum(window.usable, dtype=sums.dtype)
    sums = jnp.pad(sums, ((0, 0), (0, 0), (0, REACH)), "edge")
    return Features(sums, place / jnp.maximum(place[-1], 1))


def _principal(features: Float[Array, "3 channels rows"], most: int) -> Array:
    """The directions that vary most and persist, by subspace iteration."""
    pairs = features[..., 1:] + features[..., :-1]
    spread = matmul(pairs, pairs.mT)

    def improve(_: int, axes: Array) -> Array:
        axes = matmul(axes, spread)
        gram = matmul(axes, axes.mT)
        gram += jnp.eye(most) * (1e-5 * gram + 1e-20)
        return matmul(linalg.inverse_root(gram), axes)

    first = np.random.default_rng(0).normal(size=(3, most, features.shape[1]))
    return matmul(jax.lax.fori_loop(0, 8, improve, first.astype(spread.dtype)), features)


def points_of(features: Features, usable: Array, draws: Array) -> Float[Array, "features rows"]:
    """The features averaged over 1 to 31 rows, and time, each with a random weight."""
    reach = jnp.floor(REACH ** (draws[0] ** 2) - 0.5).astype(jnp.int32)
    ahead, behind = (
        jax.lax.dynamic_slice_in_dim(features.sums, at, len(usable), -1)
        for at in (REACH + 1 + reach, REACH - reach)
    )
    smooth = jnp.where(usable, ahead - behind, 0)
    say = draws[1:5] ** 3 * np.array([1.5, 1, 1, 0.3], draws.dtype)
    size = say[:3] / jnp.sqrt(jnp.sum(smooth**2, (1, 2)) / jnp.maximum(usable.sum(), 1) + 1e-30)
    smooth = (smooth * size[:, None, None]).reshape(-1, len(usable))
    return jnp.concatenate([smooth, 3.5 * say[3] * features.place[None]])


def splitting_by_level(draws: Array) -> Array:
    """`draws` with which `regrouped` halves a regime by each row's own level, unsmoothed."""
    return draws.at[:SETTINGS].set(np.array([0, 1, 0, 0, 0, 0, 0, 1], draws.dtype))


def clustered(points: Array, usable: Array, draws: Array) -> Weights:
    """Each row goes to the nearest of some rows that are drawn as in k-means++."""
    rows, count = len(usable), jnp.maximum(usable.sum(), 1)

    def seed(carry: tuple[Array, Array], draw: Array) -> tuple[tuple[Array, Array], Array]:
        nearest, odds = carry
        edges = jnp.cumsum(jnp.where(usable, odds, 0))
        chosen = jnp.minimum(jnp.sum(edges <= draw * edges[-1]), rows - 1)
        distance = jnp.sum((points - points[:, chosen, None]) ** 2, 0)
        nearest = jnp.minimum(nearest, distance)
        # Capped, so that outliers are not all chosen.
        return (nearest, jnp.minimum(nearest, 8 * jnp.sum(usable * nearest) / count)), distance

    first = (jnp.full(rows, jnp.inf, points.dtype), jnp.ones(rows, points.dtype))
    (nearest, _), distances = jax.lax.scan(seed, first, draws[SETTINGS:])
    return (distances == nearest) + 1e-3 / len(distances)


def regrouped(weights: Weights, points: Array, draws: Array, spare: Array | None) -> Weights:
    """`weights` with two like regimes merged, and then a wide one split in two.

    Or the freed regime takes the stretch that lies farthest from its own regime. Where `spare`
    says which regimes are unused, it may also join those.
    """
    regimes, luck, kind = np.arange(len(weights)), draws[SETTINGS:], draws[6]
    points, dropping = points[:-1], False if spare is None else kind > 0.5

    def centres_of(weights: Array) -> tuple[Array, Array]:
        rows = weights.sum(1) + 1e-9
        return rows, matmul(weights, points.T) / rows[:, None]

    rows, centres = centres_of(weights)
    ward = jnp.sum((centres - centres[:, None]) ** 2, -1) / (1 / rows + 1 / rows[:, None])
    barred = regimes <= regimes[:, None]
    if spare is not None:
        barred |= dropping & (spare | spare[:, None])
    cost = jnp.where(barred, jnp.inf, ward * jnp.exp(2 * (luck + luck[:, None])))
    kept, freed = (regimes == index for index in jnp.divmod(cost.argmin(), len(regimes)))
    weights = jnp.where(freed[:, None], 0, weights + kept[:, None] * matmul(1.0 * freed, weights))

    rows, centres = centres_of(weights)
    offsets = (points - matmul(centres.T, weights)) * weights.sum(0)
    distance = jnp.sum(offsets**2, 0)
    farthest = distance.argmax()
    stretch = jnp.sum((points - points[:, farthest, None]) ** 2, 0) < distance
    spread = matmul(weights, distance) / rows
    wide = weights[jnp.argmax(jnp.sqrt(rows * luck[::-1]) * spread**2)]

    def project(_: int, scores: Array) -> Array:
        axis = matmul(offsets, wide * scores)
        return matmul(axis / (jnp.abs(axis).max() + 1e-30), offsets)

    # The farthest row breaks the tie where all lie equally far to either side.
    first = distance * (1 + (np.arange(len(distance)) == farthest))
    half = wide * (jax.lax.fori_loop(0, 4, project, first) > 0)
    taken = jnp.where(dropping, 0, jnp.where(draws[7] < 0.3, stretch, half))
    return jnp.where(freed[:, None], taken, weights * (1 - taken)) + 1e-6


def first_transition(weights: Weights, fresh: Array, draws: Array) -> Float[Array, "K K"]:
    """Of a `fresh` start, anything from no persistence to stays of about 30 rows."""
    leave, counts = 30 ** -draws[5], matmul(weights[:, :-1], weights[:, 1:].T) + 0.1 / len(weights)
    drawn = (1 - leave) * jnp.eye(len(weights)) + leave / len(weights)
    return jnp.where(fresh, drawn, counts / counts.sum(1, keepdims=True))


def numbered_as(reference: Weights, weights: Weights) -> Weights:
    """`weights` with their regimes paired, greedily, with those of `reference`."""
    regimes = np.arange(len(weights))

    def pair(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        overlap, order = carry
        new, old = jnp.divmod(overlap.argmax(), len(regimes))
        used = (regimes[:, None] == new) | (regimes == old)
        return (jnp.where(used, -1, overlap), jnp.where(regimes == new, old, order)), None

    first = matmul(reference.astype(weights.dtype), weights.T), jnp.arange(len(regimes))
    return weights[jax.lax.scan(pair, first, length=len(regimes))[0][1]]


def with_labels(weights: Weights, known: Bool[Array, "regimes rows"], trust: Array) -> Weights:
    """Give labelled rows to their regimes, which take only a share `trust` of their other rows."""
    trust = jnp.where(known.any(1, keepdims=True), trust, 1)
    return jnp.where(known.any(0), known, trust * numbered_as(known, weights))
