"""Drawing paths ahead, for `sample` and `forecast`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxhmm.backend.numerics import matmul
from jaxhmm.inference.particle.classes import History
from jaxhmm.inference.particle.draws import uniforms
from jaxhmm.inference.particle.system import System, bounded, standard_if


class Walkers(NamedTuple):
    classes: Int[Array, " paths"]
    state: Float[Array, "latent paths"]
    history: History


def walk(
    system: System,
    key: PRNGKeyArray,
    start: Walkers,
    fresh: Bool[Array, ""] | bool,
    length: int,
    summarise: Callable[[Array], Any],
) -> tuple[Float[Array, "length classes"], Int[Array, "length paths"], Any]:
    """Return each row's class probabilities, classes, and summary of its (paths, channels) draws.

    If `fresh`, the first of these rows starts a series.
    """
    process = system.process

    def move(walkers: Walkers, row: Array) -> tuple[Walkers, Any]:
        row_key, count = jax.random.fold_in(key, row), len(walkers.classes)
        shapes = (count,), (2, *walkers.state.shape), (2, len(system.channels.centre), count)
        to_choose, to_move, to_emit = uniforms(row_key, *shapes)
        first = fresh & (row == 0)
        moves = process.moves(walkers.history, walkers.classes)
        moves = jnp.where(first, process.first()[:, None], moves)
        total = jnp.cumsum(moves, axis=0)
        classes = jnp.sum(total[:-1] <= total[-1] * to_choose, axis=0, dtype=walkers.classes.dtype)

        # A class at a time, so that memory does not grow with their number.
        def fill(state: Array, item: tuple) -> tuple[Array, None]:
            number, own, rotation = item
            turned = standard_if(first, own.predict(bounded(walkers.state))).sample(to_move)
            return jnp.where(classes == number, matmul(rotation, turned), state), None

        items = (jnp.arange(len(moves)), system.dynamics, system.rotation)
        state, _ = jax.lax.scan(fill, walkers.state, items)
        y = system.channels.restore(system.observation.predict(state).sample(to_emit).T)
        history = process.advance(row_key, walkers.history, walkers.classes, classes)
        return Walkers(classes, state, history), (moves.mean(axis=1), classes, summarise(y))

    return jax.lax.scan(move, start, jnp.arange(length))[1]
