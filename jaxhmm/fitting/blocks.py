"""What the chains and emissions inside any model say about their own parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxhmm.chains.base import Chain
from jaxhmm.core.paths import Masks, prefixed
from jaxhmm.emissions.base import Emission
from jaxhmm.inference.exact.model import HMM


def blocks_of(model: Any, kind: Any = Chain | Emission) -> dict[str, Any]:
    """The outermost blocks of this `kind`, by the start of their paths, such as "chain."."""
    nodes = jax.tree.flatten_with_path(model, lambda node: isinstance(node, kind))[0]
    return {
        jax.tree_util.keystr(path).removeprefix(".") + ".": node
        for path, node in nodes
        if isinstance(node, kind)
    }


def _gathered(model: Any, masks_of: Callable[[Any], Masks]) -> Masks:
    each = (prefixed(masks_of(b.estimator()), start) for start, b in blocks_of(model).items())
    return {path: mask for masks in each for path, mask in masks.items()}


def reference_entries(model: Any) -> Masks:
    """The entries that are held by construction."""
    return _gathered(model, lambda estimator: estimator.reference_entries())


def on_boundary(model: Any, occupancy: np.ndarray) -> Masks:
    """The estimates that have run to the edge of their set, so have no standard error."""
    return _gathered(model, lambda estimator: estimator.on_boundary(occupancy))


def support_of(model: Any) -> Any:
    """The values that each channel can take, where it is known that an emission sees them."""
    is_known = isinstance(model, HMM) and not model.sizes().log_table
    return model.emission.support if is_known else None


def storable(model: Any, precision: np.dtype) -> Any:
    """A model, or a batch of them, on the host and in `precision`."""

    def is_emission(node: Any) -> bool:
        return isinstance(node, Emission)

    def reshaped(node: Any) -> Any:
        return node.estimator().storable(precision) if is_emission(node) else node

    return rounded(jax.tree.map(reshaped, model, is_leaf=is_emission), precision)


def rounded(tree: Any, precision: np.dtype) -> Any:
    """With each array of floats in `precision`. A user's block may hold anything else too."""

    def cast(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and leaf.dtype.kind == "f"
        return leaf.astype(precision) if is_float else leaf

    with np.errstate(over="ignore"):
        return jax.tree.map(cast, tree)


def on_device(tree: Any) -> Any:
    """With each array on the device, in one call."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = iter(jax.device_put([leaf for leaf in leaves if hasattr(leaf, "dtype")]))
    placed = [next(arrays) if hasattr(leaf, "dtype") else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, placed)
