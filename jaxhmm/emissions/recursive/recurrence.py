"""The recurrence x[t] = factor[t] x[t - 1] + term[t], along the last axis, from x[-1] = 0."""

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
    return by_platform(factor, term, cpu=_row_by_row, accelerator=_parallel_in_time)


def _row_by_row(factor: Values, term: Values) -> Values:
    def step(last: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (now := last * row[0] + row[1]), now

    rows = jnp.moveaxis(factor, -1, 0), jnp.moveaxis(term, -1, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(term[..., 0]), rows)[1], 0, -1)


def _parallel_in_time(factor: Values, term: Values) -> Values:
    def composed(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return lax.associative_scan(composed, (factor, term), axis=term.ndim - 1)[1]
