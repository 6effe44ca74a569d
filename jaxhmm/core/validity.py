"""What a model's parameters must satisfy, and what they ask of the precision of its input.

Constructors check values, but a pytree can be changed without one, as an optimiser does.
"""

import dataclasses
from collections.abc import Iterator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.core.parameters import Block


def blocks(tree: PyTree) -> Iterator[Block]:
    """Every block in `tree`, each before those that it holds."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, Block)):
        if isinstance(node, Block):
            yield node
            yield from blocks(list(vars(node).values()))


def constrained(model: PyTree) -> Iterator[tuple[Block, dataclasses.Field, Array]]:
    """Every parameter, with its block and its field."""
    for block in blocks(model):
        for field in dataclasses.fields(block):
            value = getattr(block, field.name)
            if "constraint" in field.metadata and value is not None:
                yield block, field, value


def violation(model: PyTree) -> str | None:
    """In words, the first parameter of a concrete model that is outside its constraint."""
    for block, field, value in constrained(model):
        try:
            field.metadata["constraint"].check(field.name, np.asarray(value))
        except ValueError as error:
            return f"{type(block).__name__}: {str(error).removesuffix('.')}"
    return None


def holds(model: PyTree) -> Bool[Array, ""]:
    """Whether every parameter is inside its constraint. It can be traced."""
    flags = (
        field.metadata["constraint"].holds(jnp.asarray(value)).all()
        for _, field, value in constrained(model)
    )
    return reduce(jnp.logical_and, flags, jnp.ones((), bool))


def keeps_every_direction(cov: np.ndarray, dtype: np.dtype) -> bool:
    """Whether covariances that are rounded to `dtype` keep each channel's variance given those
    before it, to a part in a hundred. It raises `LinAlgError` unless they are positive definite."""
    cov = cov.astype(float)
    whitener = np.linalg.inv(np.linalg.cholesky(cov))
    growth = whitener**2 @ np.diagonal(cov, axis1=-2, axis2=-1)[..., None]
    return bool(growth.max() * np.finfo(dtype).eps < 0.01)


def slopes(model: PyTree, role: str, width: int) -> Float[Array, " columns"]:
    """The most that one unit of each column of "exog" or "covariates" adds to a level.

    It is in units of the block's noise. One that has none works in logs or logits, whose unit is 1.
    """
    steepest = jnp.zeros(width)
    for block, field, value in constrained(model):
        is_slope = field.metadata.get("role") == "slope" or field.name == "exog"
        is_chain = hasattr(block, "n_covariates")
        if not is_slope or is_chain != (role == "covariates") or jnp.shape(value)[-1:] != (width,):
            continue
        noise = block.noise() if hasattr(block, "noise") else None
        if noise is not None:
            by_channel = value.shape[-2:-1] == noise.shape
            value = value / (noise[:, None] if by_channel else noise.max())
        steepest = jnp.maximum(steepest, jnp.abs(value).reshape(-1, width).max(0))
    return jax.lax.stop_gradient(steepest)
