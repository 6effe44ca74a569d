"""The recurrence x[t] = factor[t] x[t - 1] + term[t], along the last axis, from x[-1] = 0."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxhmm.backend.platform import by_platform

Values = Float[Array, "... rows"]


def shifted(values: Array) -> Array:
    """Each row's predecessor; 0 for row 0."""
    return lax.pad(
        values, jnp.zeros((), values.dtype), [(0, 0, 0)] * (values.ndim - 1) + [(1, -1, 0)]
    )


def solve(factor: Values, term: Values) -> Values:
    """As a linear system, so that a derivative in either mode is one more pass of the same kind."""

    def backwards(_: object, term: Values) -> Values:
        return _run(shifted(factor[..., ::-1]), term[..., ::-1])[..., ::-1]

    return lax.custom_linear_solve(
        lambda x: x - factor * shifted(x), term, lambda _, term: _run(factor, term), backwards
    )


def _run(factor: Values, term: Values) -> Values:
    return by_platform(factor, term, cpu=_in_chunks, accelerator=_by_doubling)


def _composed(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def _by_doubling(factor: Values, term: Values) -> Values:
    return lax.associative_scan(_composed, (factor, term), axis=term.ndim - 1)[1]


def _in_chunks(factor: Values, term: Values) -> Values:
    """Two short loops over wide vectors: within all chunks at once, and then across them."""
    *lead, rows = term.shape
    span = 1 << math.isqrt(rows).bit_length() - 1

    def cut(values: Values) -> Float[Array, "span ... chunks"]:
        padded = jnp.pad(values, [(0, 0)] * len(lead) + [(0, -rows % span)])
        return jnp.moveaxis(padded.reshape(*lead, -1, span), -1, 0)

    def scanned(items: tuple[Array, Array]) -> tuple[Array, Array]:
        identity = jnp.ones_like(items[0][0]), jnp.zeros_like(items[1][0])
        return lax.scan(lambda *pair: (_composed(*pair),) * 2, identity, items)[1]

    decay, local = scanned((cut(factor), cut(term)))
    ends = scanned(jax.tree.map(lambda array: jnp.moveaxis(array[-1], -1, 0), (decay, local)))[1]
    whole = local + decay * shifted(jnp.moveaxis(ends, 0, -1))
    return jnp.moveaxis(whole, 0, -1).reshape(*lead, -1)[..., :rows]
