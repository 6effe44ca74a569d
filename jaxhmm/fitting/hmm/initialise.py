"""Where restarts begin: ways to share the rows among the regimes, of several kinds."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.gaussian import inputs
from jaxhmm.emissions.window import Window

SETTINGS = 6


def draws_needed(regimes: int) -> int:
    """How many uniform numbers make one start."""
    return SETTINGS + regimes


def describe(window: Window) -> Float[Array, "3 channels rows"]:
    """What may tell regimes apart: each row's level, and the sign and size of its surprise."""

    def tamed(values: Array) -> Array:
        return jnp.clip(values, -4, 4)

    def standardised(values: Array) -> Array:
        count = jnp.maximum(window.observed.sum(-1, keepdims=True), 1)
        mean = jnp.where(window.observed, values, 0).sum(-1, keepdims=True) / count
        centred = jnp.where(window.observed, values - mean, 0)
        return centred / jnp.sqrt(jnp.sum(centred**2, -1, keepdims=True) / count + 1e-30)

    y, given = standardised(window.y), inputs(window)
    # Twice, since the first spread may be all an outlier's.
    surprise = y = standardised(tamed(standardised(tamed(y))))
    if len(given):
        given = jnp.where(window.usable, jnp.concatenate([jnp.ones_like(y[:1]), given]), 0)
        gram = matmul(given, given.T)
        gram += jnp.eye(len(gram)) * (1e-6 * gram + 1e-9)
        raw = jnp.where(window.observed, window.y, 0)
        fitted = matmul(linalg.solve(gram, matmul(given, raw.T)).T, given)
        surprise = tamed(standardised(raw - fitted))
    return standardised(jnp.stack([y, surprise, jnp.sqrt(jnp.abs(surprise))]))


def share_rows(
    features: Float[Array, "3 channels rows"], usable: Array, regimes: int, draws: Array
) -> Float[Array, "regimes rows"]:
    """One start's weights: cluster the smoothed features and time, each given a random say."""
    rows = features.shape[-1]
    place = jnp.cumsum(usable, dtype=features.dtype)
    count = jnp.maximum(place[-1], 1)
    # Averages over 1 to 31 rows, since regimes may last for any time.
    reach = jnp.floor(16 ** (draws[0] ** 2) - 0.5).astype(jnp.int32)
    sums = jnp.pad(
        jnp.pad(jnp.cumsum(features, -1), ((0, 0), (0, 0), (17, 0))),
        ((0, 0), (0, 0), (0, 16)),
        "edge",
    )
    ahead, behind = (
        jax.lax.dynamic_slice_in_dim(sums, at, rows, -1) for at in (17 + reach, 16 - reach)
    )
    smooth = ahead - behind
    smooth /= jnp.sqrt(jnp.sum(smooth**2, (1, 2), keepdims=True) / count + 1e-30)
    say = draws[1:5] ** 3 * np.array([1.5, 1, 1, 0.3])
    points = jnp.concatenate(
        [(smooth * say[:3, None, None]).reshape(-1, rows), 3.5 * say[3] * place[None] / count]
    )

    def seed(carry: tuple[Array, Array], draw: Array) -> tuple[tuple[Array, Array], Array]:
        # As in k-means++, but capped, so that outliers are not all chosen.
        nearest, odds = carry
        edges = jnp.cumsum(jnp.where(usable, odds, 0))
        chosen = jnp.minimum(jnp.sum(edges <= draw * edges[-1]), rows - 1)
        distance = jnp.sum((points - points[:, chosen, None]) ** 2, 0)
        nearest = jnp.minimum(nearest, distance)
        return (nearest, jnp.minimum(nearest, 8 * jnp.sum(usable * nearest) / count)), distance

    first = (jnp.full(rows, jnp.inf, points.dtype), jnp.ones(rows, points.dtype))
    (nearest, _), distances = jax.lax.scan(seed, first, draws[SETTINGS:])
    return (distances == nearest) + 1e-3 / regimes


def first_moves(regimes: int, draws: Array) -> Float[Array, "regimes regimes"]:
    """One start's transitions: from no persistence at all to stays of about 30 rows."""
    leave = 30 ** -draws[5]
    return (1 - leave) * jnp.eye(regimes) + leave / regimes


def with_labels(weights: Array, allowed: Array, draws: Array) -> Float[Array, "regimes rows"]:
    """Give labelled rows to their regimes, and those regimes little else."""
    known = allowed & ~allowed.all(0)
    trust = jnp.where(known.any(1, keepdims=True), 1e-4 ** draws[4], 1)
    return jnp.where(known.any(0), known, trust * weights)
