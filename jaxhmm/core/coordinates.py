"""The map between a model and free coordinates, for optimisers and samplers."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import cast_floats
from jaxhmm.core.constraints import Constraint
from jaxhmm.core.parameters import Block
from jaxhmm.core.paths import (
    Masks,
    Parameter,
    entries_named,
    parameters_of,
    trainable,
    with_parameters,
    within,
)

Tree = TypeVar("Tree")
Free = dict[str, Array]
"""A number for each free coordinate of a block's trainable parameters, by path."""


def free_of(block: Any) -> Free:
    """A block's trainable parameters in the coordinates of a fit."""
    found = trainable(block)
    values = {path: item.value for path, item in found.items()}
    return {
        path: _among(path, item, values).unconstrain(item.value) for path, item in found.items()
    }


def _among(path: str, item: Parameter, values: dict[str, Array]) -> Constraint:
    return item.constraint.among(within(values, path[: path.rfind(".") + 1]))


def built(anchor: Any, free: Free, held: Masks | None = None) -> Any:
    """The block at the coordinates `free`. What is `held` keeps its value in `anchor`."""
    found = parameters_of(anchor)
    values = {path: item.value for path, item in found.items()}
    for path in sorted(free, key=lambda path: found[path].constraint.rank):
        mask = (held or {}).get(path, np.zeros(free[path].shape, bool))
        values[path] = _among(path, found[path], values).constrain(free[path], values[path], mask)
    return with_parameters(anchor, values)


class Coordinates(eqx.Module):
    """The map between a model and a dictionary of unconstrained arrays.

    `held` marks the entries that keep their value in `anchor`; a parameter that it does not list
    stays out of the dictionary.
    """

    anchor: Any
    held: Masks

    @classmethod
    def of(cls, model: Any, held: Masks) -> "Coordinates":
        """Move every entry of `model` that `held` does not mark."""
        masks = {
            name: held.get(name, np.zeros(item.value.shape, bool))
            for name, item in parameters_of(model).items()
        }
        moving = {name: mask for name, mask in masks.items() if not mask.all()}
        return cls(model, moving)

    @classmethod
    def trainable(cls, model: Any, paths: str | Iterable[str] | None = None) -> "Coordinates":
        """Move what `paths` name or, by default, every field that is declared trainable."""
        if paths is None:
            paths = [name for name, item in parameters_of(model).items() if item.trainable]
        return cls.of(model, {name: ~mask for name, mask in entries_named(model, paths).items()})

    def at(self, model: Any) -> "Coordinates":
        """The same coordinates, anchored at another model of the same structure."""
        return Coordinates(model, self.held)

    def free(self) -> dict[str, Array]:
        """The anchor's coordinates."""
        found = parameters_of(self.anchor)
        return {name: found[name].constraint.unconstrain(found[name].value) for name in self.held}

    def build(self, free: dict[str, Array]) -> Any:
        """The model at `free`. Every constraint holds, whatever the numbers are."""
        found, values = parameters_of(self.anchor), {}
        for name, numbers in free.items():
            anchor, constraint, *_ = found[name]
            values[name] = constraint.constrain(numbers, anchor, self.held[name])
        return with_parameters(self.anchor, values)


def unconstrained(
    model: Tree, trainable: str | Iterable[str] | None = None
) -> tuple[dict[str, Array], Callable[[dict[str, Array]], Tree]]:
    """A model as unconstrained numbers, for your own optax, numpyro or blackjax loop.

    Args:
        model: Any model or block.
        trainable: The parameters that move, by path, such as `"emission.sd"` or
            `"chain.transition[0]"`. By default, all that are declared trainable.

    Returns:
        `free`, a dictionary of arrays by path, and `rebuild`, which turns any such dictionary
        into a valid model. Exact zeros among probabilities stay zero.

    Examples:
        >>> import jaxhmm as jh
        >>> free, rebuild = jh.unconstrained(jh.Gaussian(mean=[0, 3], sd=[1, 1]))
        >>> rebuild({name: value - 5 for name, value in free.items()}).sd > 0
        Array([ True,  True], dtype=bool)
    """
    coordinates = Coordinates.trainable(cast_floats(model), trainable)

    def rebuild(free: dict[str, Array]) -> Tree:
        return jax.tree.map(
            lambda node: node.refreshed() if isinstance(node, Block) else node,
            coordinates.build(free),
            is_leaf=lambda node: isinstance(node, Block),
        )

    return coordinates.free(), rebuild
