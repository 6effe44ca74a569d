"""A model's parameters by path, such as "emission.sd", with what their fields declare."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_float_array
from jaxhmm.core.constraints import Constraint, real

Masks = dict[str, Any]
"""For each parameter's path, a boolean array of its shape."""


class Parameter(NamedTuple):
    value: Array
    constraint: Constraint
    trainable: bool
    role: str
    shared: bool = False  # whether it is declared to have no axis of regimes

    def by_regime(self, regimes: int) -> bool:
        """Whether its first axis counts the regimes."""
        return not self.shared and self.value.shape[:1] == (regimes,)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def parameters_of(model: Any) -> dict[str, Parameter]:
    """Every float leaf by its path, such as "emission.sd", with what its field declares."""
    found: dict[str, Parameter] = {}

    def visit(node: Any, path: tuple, field: Any, trainable: bool) -> None:
        if is_float_array(node):
            constraint = field.get("constraint", real)
            role = field.get("role") or constraint.role
            shared = field.get("shared", False) or node.ndim == field.get("shared_rank")
            found[_name(path)] = Parameter(node, constraint, trainable, role, shared)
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


def trainable(block: Any) -> dict[str, Parameter]:
    """The parameters that a fit moves."""
    return {path: item for path, item in parameters_of(block).items() if item.trainable}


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

    With `whole`, part of a set of entries that move together, such as a covariance, is refused.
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
        constraint = found[entry[1]].constraint
        joint = tuple(range(max(mask.ndim - constraint.joint_axes, 0), mask.ndim))
        if whole and (mask.any(joint) != mask.all(joint)).any():
            raise ValueError(f"{path!r} is part of {constraint.whole}.")
    return masks


def _parse_index(text: str) -> tuple:
    def parse(part: str) -> int | slice:
        if ":" not in part:
            return int(part)
        return slice(*(int(bound) if bound.strip() else None for bound in part.split(":")))

    return tuple(map(parse, text[1:-1].replace("][", ",").split(",")))
