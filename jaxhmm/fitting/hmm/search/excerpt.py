"""Stretches of a long sample, on which the starts are compared."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.fitting.hmm.training import Padded
from jaxhmm.inputs.series import BLANK, Rows

EXCERPT_ROWS, STRETCH = 2**13, 256


def is_long(batches: tuple[Padded, ...]) -> bool:
    return sum(np.prod(batch.rows.y.shape[-3:-1]) for batch in batches) > 3 * EXCERPT_ROWS


def excerpt(batches: tuple[Padded, ...], regimes: int) -> Padded:
    """Stretches spread evenly over the real rows, and some around each regime's labels."""
    shapes = [batch.rows.y.shape[:2] for batch in batches]
    size = min(STRETCH, max(shapes, key=np.prod)[1])
    flat = jax.tree.map(
        lambda *arrays: jnp.concatenate([a.reshape(-1, *a.shape[2:]) for a in arrays]),
        *(batch.rows for batch in batches),
    )
    lengths = jnp.concatenate([batch.lengths for batch in batches])
    offsets = np.cumsum([0, *(length for count, length in shapes for _ in range(count))])
    ends, count = jnp.cumsum(lengths), EXCERPT_ROWS // size
    places = ((np.arange(count) + 0.5) / count * ends[-1]).astype(jnp.int32)
    which = jnp.sum(ends <= places[:, None], 1)
    centres = places - (ends - lengths)[which]
    if flat.labels is not None:
        seen = jnp.cumsum(flat.labels == np.arange(regimes)[:, None], 1)
        labelled = jnp.sum(
            seen[:, None] <= np.array([[0.25], [0.75]]) * seen[:, -1:, None], 2
        ).ravel()
        series = jnp.sum(offsets[1:-1] <= labelled[:, None], 1)
        which = jnp.append(which, series)
        centres = jnp.append(centres, labelled - jnp.asarray(offsets)[series])
    first = jnp.clip(centres - size // 2, 0, jnp.maximum(lengths[which] - size, 0))
    kept = jnp.minimum(lengths[which], size)
    rows = (jnp.asarray(offsets)[which] + first)[:, None] + jnp.minimum(
        np.arange(size), kept[:, None] - 1
    )
    real = np.arange(size) < kept[:, None]
    picked = (
        a
        if a is None
        else a[rows]
        if blank is None
        else jnp.where(real.reshape(*real.shape, *[1] * (a.ndim - 1)), a[rows], blank)
        for a, blank in zip(flat, BLANK, strict=True)
    )
    return Padded(Rows(*picked), kept)
