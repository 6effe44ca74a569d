"""The likelihood's derivative in a probability that is exactly 0 or 1.

Engines work in logs, and the log of 0 has no derivative. So where a model has such a probability,
a second pass takes the derivative just inside the edge. The likelihood itself, and its derivatives
in all else, stay those of the exact model.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import held_still, if_any, select
from jaxhmm.core import validity
from jaxhmm.core.constraints import Simplex
from jaxhmm.core.engine import Belief, Engine, Length
from jaxhmm.inputs.series import Rows


def log_likelihood(
    engine: Engine, belief: Belief, rows: Rows, length: Length, matrices: bool = False
) -> Array:
    """`engine.log_likelihood`, summed, with the limit of its derivative at each edge.

    The edges of a chain that is `by_matrix` count only with `matrices`.
    """
    leaves, structure = jax.tree.flatten(engine)
    inner = _moved_inside(engine, matrices)
    places = [place for place, leaf in enumerate(leaves) if id(leaf) in inner]
    if not places:
        return engine.log_likelihood(belief, rows, length)
    probs = [leaves[place] for place in places]
    inside = [jax.lax.stop_gradient(inner[id(each)]) for each in probs]

    def with_probs(leaves: list, probs: list[Array]) -> Engine:
        changed = dict(enumerate(leaves)) | dict(zip(places, probs, strict=True))
        return jax.tree.unflatten(structure, changed.values())

    def total_inside(probs: list[Array], given: tuple) -> Array:
        leaves, belief, rows, length = given
        moved = with_probs(leaves, probs)
        belief = select(moved.has_started(belief), belief, moved.init(jax.random.key(0)))
        return _summed(moved, belief, rows, length)

    held = [
        jnp.where(p == q, p, jax.lax.stop_gradient(p)) for p, q in zip(probs, inside, strict=True)
    ]
    given = held_still((leaves, belief, rows, length))
    at_edges = _zero(probs, inside, given, total=total_inside)
    return _summed(with_probs(leaves, held), belief, rows, length) + at_edges


def _summed(engine: Engine, belief: Belief, rows: Rows, length: Length) -> Float[Array, ""]:
    terms = engine.log_likelihood(belief, rows, length)
    return jnp.sum(jnp.where(jnp.arange(len(terms)) < length, terms, 0)) if terms.ndim else terms


def _moved_inside(engine: Engine, matrices: bool) -> dict[int, Array]:
    """Each array of probabilities, by its `id`, with its edges moved as little as can be."""
    found = {}
    for block, field, value in validity.constrained(engine):
        constraint = field.metadata["constraint"]
        by_matrix = getattr(block, "by_matrix", False)
        if not constraint.is_probability or (by_matrix and not matrices):
            continue
        limits = np.finfo(value.dtype)
        moved = jnp.where(value == 0, limits.tiny**0.5, value)
        if not isinstance(constraint, Simplex):
            moved = jnp.minimum(moved, 1 - limits.epsneg)
        elif field.name == "transition" and not by_matrix:  # with durations, its diagonal must be 0
            moved = jnp.where(np.eye(len(value), dtype=bool), value, moved)
        found[id(value)] = moved
    return found


@eqx.filter_custom_jvp
def _zero(probs: list[Array], inside: list[Array], given: tuple, *, total: Callable) -> Array:
    """0, with the derivative of `total` at `inside`, in the entries where that is not `probs`."""
    return jnp.zeros((), probs[0].dtype)


@_zero.def_jvp
def _(primals: tuple, tangents: tuple, *, total: Callable) -> tuple[Array, Array]:
    (probs, inside, given), zero = primals, jnp.zeros((), primals[0][0].dtype)
    edges = jax.tree.map(jnp.not_equal, probs, inside)

    def limits() -> Any:
        value, slopes = jax.value_and_grad(total)(inside, given)
        return jax.tree.map(lambda e, s: jnp.where(e & jnp.isfinite(value), s, 0), edges, slopes)

    flags = jnp.stack([each.any() for each in edges])
    slopes = if_any(flags, limits, lambda: jax.tree.map(jnp.zeros_like, inside))
    pairs = zip(slopes, tangents[0], strict=True)
    return zero, sum((jnp.sum(a * change) for a, change in pairs if change is not None), zero)
