"""A batch that is spread over devices: each device runs its own series, and none waits."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxhmm.backend import xla

Shape = tuple[int, ...]


def open_mesh(tree: Any) -> Any:
    """The mesh over which the traced arrays in `tree` may be spread, or `None`."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        spread = mesh.size > 1 or AxisType.Explicit in mesh.axis_types
        if spread and AxisType.Manual not in mesh.axis_types:
            return mesh
    return None


def on_each_device(function: Callable, operands: list[Any], shapes: list[Shape]) -> Any:
    """`function(*operands)`, which maps over batch `shapes` that are aligned at their last axis.

    Left to itself, the compiler would gather a batch that a loop takes a few series at a time.
    """
    mesh = open_mesh(operands)
    if mesh is None:
        return function(*operands)
    batch, explicit = max(shapes, key=len), AxisType.Explicit in mesh.axis_types
    axes = _stated_axes(operands, shapes, len(batch)) if explicit else _likely_axes(mesh, batch)
    specs = tuple(PartitionSpec(*axes[len(batch) - len(shape) :]) for shape in shapes)
    if explicit:
        operands = [
            jax.sharding.reshard(operand, NamedSharding(mesh, spec))
            for operand, spec in zip(operands, specs, strict=True)
        ]
    whole = PartitionSpec(*axes)
    if (explicit or any(axes)) and _can_map(mesh, axes):
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
        return mapped(*operands)
    # A caller's `vmap` may hold the axis that is spread, so the compiler is left to it.
    if not explicit:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=whole)(*operands)


def _can_map(mesh: Any, axes: tuple) -> bool:
    """From JAX 0.11, `shard_map` needs an axis of its own, and none that a `vmap` holds."""
    if jax.__version_info__ < (0, 11):
        return True
    held = xla.vmapped_mesh_axes()
    return not (held.issuperset(mesh.axis_names) or held.intersection(jax.tree.leaves(axes)))


def _stated_axes(operands: list[Any], shapes: list[Shape], rank: int) -> tuple:
    """The mesh axes of each batch axis, from the first array that is spread over any."""
    for operand, shape in zip(operands, shapes, strict=True):
        for leaf in jax.tree.leaves(operand):
            if any(axes := tuple(jax.typeof(leaf).sharding.spec)[: len(shape)]):
                return (None,) * (rank - len(shape)) + axes
    return (None,) * rank


def _likely_axes(mesh: Any, batch: Shape) -> tuple:
    """A trace does not show how `Auto` axes are used: pair them with the batch's, in order."""
    left, axes = list(batch), [() for _ in batch]
    for place, (name, size) in enumerate(mesh.shape.items()):
        fitting = [axis for axis, length in enumerate(left) if length % size == 0]
        if fitting:
            axis = place if place in fitting else fitting[0]
            left[axis] //= size
            axes[axis] += (name,)  # type: ignore[assignment]
    return tuple(names or None for names in axes)
