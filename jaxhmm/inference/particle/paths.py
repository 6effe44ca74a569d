"""Drawing paths ahead, for `sample` and `forecast`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.backend.numerics import matmul
from jaxhmm.inference.particle.classes import History
from jaxhmm.inference.particle.draws import uniforms
from jaxhmm.inference.particle.system import SwitchingMaps, bounded, standard_if


class PathEnds(NamedTuple):
    """Where each simulated path stands."""

    classes: Int[Array, " paths"]
    state: Float[Array, "latent paths"]
    history: History


def draw_paths(
    system: SwitchingMaps,
    key: PRNGKeyArray,
    start: PathEnds,
    fresh: Bool[Array, ""] | bool,
    length: int,
    summarise: Callable[[Array], Any],
) -> tuple[Float[Array, "length classes"], Int[Array, "length paths"], Any]:
    """Return each row's class probabilities, classes, and summary of its (paths, channels) draws.

    If `fresh`, the first of these rows starts a series.
    """
    process = system.process

    def step(ends: PathEnds, row: Array) -> tuple[PathEnds, Any]:
        row_key, count = jax.random.fold_in(key, row), len(ends.classes)
        shapes = (count,), (2, *ends.state.shape), (2, len(system.channels.centre), count)
        to_choose, to_draw, to_emit = uniforms(row_key, *shapes)
        first = fresh & (row == 0)
        probs = process.transition_probs(ends.history, ends.classes)
        probs = jnp.where(first, process.first()[:, None], probs)
        total = jnp.cumsum(probs, axis=0)
        classes = jnp.sum(total[:-1] <= total[-1] * to_choose, axis=0, dtype=ends.classes.dtype)

        # A class at a time, so that memory does not grow with their number.
        def fill(state: Array, item: tuple) -> tuple[Array, None]:
            number, own, rotation = item
            rotated = standard_if(first, own.predict(bounded(ends.state))).sample(to_draw)
            return jnp.where(classes == number, matmul(rotation, rotated), state), None

        items = (jnp.arange(len(probs)), system.dynamics, system.rotation)
        state, _ = jax.lax.scan(fill, ends.state, items)
        y = system.channels.restore(system.observation.predict(state).sample(to_emit).T)
        history = process.advance(row_key, ends.history, ends.classes, classes)
        return PathEnds(classes, state, history), (probs.mean(axis=1), classes, summarise(y))

    return jax.lax.scan(step, start, jnp.arange(length))[1]
