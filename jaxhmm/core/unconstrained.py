"""A model seen as unconstrained numbers, for optimisers and standard errors."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import cast_floats, is_float_array
from jaxhmm.core.constraints import CholeskyFactor, Constraint, real
from jaxhmm.core.parameters import Block

Masks = dict[str, Any]
"""For each parameter's path, a boolean array of its shape."""

Tree = TypeVar("Tree")


class Parameter(NamedTuple):
    value: Array
    constraint: Constraint
    trainable: bool
    role: str


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def parameters_of(model: Any) -> dict[str, Parameter]:
    """Every float leaf by its path, such as "emission.sd", with what its field declares."""
    found: dict[str, Parameter] = {}

    def visit(node: Any, path: tuple, field: Any, trainable: bool) -> None:
        if is_float_array(node):
            constraint = field.get("constraint", real)
            role = field.get("role") or constraint.role
            found[_name(path)] = Parameter(node, constraint, trainable, role)
            return
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        declared = {field.name: field.metadata for field in fields}
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        for key, child in children:
            if key:
                metadata: Any = declared.get(getattr(key[0], "name", ""), {})
                visit(child, path + key, metadata, trainable and metadata.get("trainable", True))

    visit(model, (), {}, True)
    return found


def with_parameters(model: Any, values: dict[str, Any]) -> Any:
    """A copy of `model` with the leaves at the given paths replaced."""
    return jax.tree.map_with_path(lambda path, leaf: values.get(_name(path), leaf), model)


def within(by_path: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The items whose paths begin with `prefix`, such as "emission.", by the rest of the path."""
    return {p.removeprefix(prefix): item for p, item in by_path.items() if p.startswith(prefix)}


def prefixed(by_path: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A block's items, by their paths in the block that holds it."""
    return {prefix + path: item for path, item in by_path.items()}


def entries_named(model: Any, paths: str | Iterable[str], whole: bool = True) -> Masks:
    """Mark what `paths` name: a block, a parameter, or entries as in "emission.ar[:, 0]".

    With `whole`, part of a covariance matrix is refused.
    """
    found = parameters_of(model)
    masks = {name: np.zeros(item.value.shape, bool) for name, item in found.items()}
    for path in [paths] if isinstance(paths, str) else paths:
        inside = [name for name in masks if re.match(rf"{re.escape(path)}($|[.\[])", name)]
        for name in inside:
            masks[name][...] = True
        if inside:
            continue
        entry = re.fullmatch(r"(.+?)((?:\[[-\d\s:,]+\])+)", path)
        if entry is None or entry[1] not in masks:
            raise ValueError(f"The model has no parameter {path!r}; it has {', '.join(masks)}.")
        mask = masks[entry[1]]
        try:
            mask[_parse_index(entry[2])] = True
        except (IndexError, ValueError, TypeError):
            raise ValueError(f"{path!r} is not an entry of shape {mask.shape}.") from None
        is_matrix = whole and isinstance(found[entry[1]].constraint, CholeskyFactor)
        if is_matrix and (mask != mask[..., :1, :1]).any():
            raise ValueError(f"{path!r} is part of a covariance matrix; name whole matrices.")
    return masks


def _parse_index(text: str) -> tuple:
    def parse(part: str) -> int | slice:
        if ":" not in part:
            return int(part)
        return slice(*(int(bound) if bound.strip() else None for bound in part.split(":")))

    return tuple(map(parse, text[1:-1].replace("][", ",").split(",")))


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
