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

from jaxhmm.backend.numerics import is_float_array
from jaxhmm.core.constraints import Constraint
from jaxhmm.core.parameters import Block


def blocks(tree: PyTree) -> Iterator[Block]:
    """Every block in `tree`, each before those that it holds."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, Block)):
        if isinstance(node, Block):
            yield node
            yield from blocks(list(vars(node).values()))


def _constrained(model: PyTree) -> Iterator[tuple[Block, str, Constraint, Array]]:
    for block in blocks(model):
        for field in dataclasses.fields(block):
            value = getattr(block, field.name)
            if "constraint" in field.metadata and value is not None:
                yield block, field.name, field.metadata["constraint"], value


def violation(model: PyTree) -> str | None:
    """In words, the first parameter of a concrete model that is outside its constraint."""
    for block, name, constraint, value in _constrained(model):
        try:
            constraint.check(name, np.asarray(value))
        except ValueError as error:
            return f"{type(block).__name__}: {str(error).removesuffix('.')}"
    return None


def holds(model: PyTree) -> Bool[Array, ""]:
    """Whether every parameter is inside its constraint. It can be traced."""
    flags = (rule.holds(jnp.asarray(value)).all() for _, _, rule, value in _constrained(model))
    return reduce(jnp.logical_and, flags, jnp.ones((), bool))


def slopes(model: PyTree, field: str, width: int) -> Float[Array, " columns"]:
    """The most that one unit of each input column adds to a level, in units of its noise.

    A block keeps such coefficients in `field`, with the columns last. One that has no noise
    works in logs or logits, whose unit is 1.
    """
    steepest = jnp.zeros(width)
    for block in blocks(model):
        value = vars(block).get(field)
        if value is None or not is_float_array(value) or value.shape[-1:] != (width,):
            continue
        noise = block.noise() if hasattr(block, "noise") else None
        if noise is not None:
            by_channel = value.shape[-2:-1] == noise.shape
            value = value / (noise[:, None] if by_channel else noise.max())
        steepest = jnp.maximum(steepest, jnp.abs(value).reshape(-1, width).max(0))
    return jax.lax.stop_gradient(steepest)
