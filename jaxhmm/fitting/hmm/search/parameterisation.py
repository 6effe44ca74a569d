"""A model as one vector of free coordinates, which obeys the fit's restrictions."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum
from jaxhmm.core.coordinates import Free, built, free_of
from jaxhmm.core.paths import Masks, trainable
from jaxhmm.fitting.hmm.restrictions import Entries
from jaxhmm.fitting.hmm.search.scaling import Scaling
from jaxhmm.fitting.hmm.search.ties import Ties

Point = Float[Array, " coordinates"]


class Parameterisation:
    """Every trainable entry has a coordinate. A shared one is read from regime 0's."""

    def __init__(self, anchor: Any, entries: Entries, scaling: Scaling | None = None) -> None:
        self.anchor, self.entries, self.scaling = anchor, entries, scaling
        self.items = trainable(anchor)
        self.size = sum(item.value.size for item in self.items.values())

    @functools.cached_property
    def ties(self) -> Ties | None:
        return Ties(self.anchor, self.entries) if self.entries.tied else None

    def flat(self, by_path: dict[str, Any], xp: Any = jnp, blank: Any = False) -> Any:
        shapes = {path: item.value.shape for path, item in self.items.items()}
        parts = (
            xp.broadcast_to(by_path.get(p, blank), shape).ravel() for p, shape in shapes.items()
        )
        return xp.concatenate(list(parts))

    def shaped(self, point: Any) -> Free:
        found, start = {}, 0
        for path, item in self.items.items():
            found[path] = point[start : (start := start + item.value.size)].reshape(
                item.value.shape
            )
        return found

    def build(self, point: Point) -> Any:
        free = self.shaped(point)
        for path, mask in self.entries.shared.items():
            free[path] = jnp.where(mask, free[path][:1], free[path])
        model = built(self.anchor, free, self.entries.held)
        if self.ties is None:
            return model
        assert self.scaling is not None
        return self.scaling.model(self.ties.project(self.scaling.inverse().model(model)))

    def locate(self, model: Any, shares: Float[Array, " regimes"]) -> Point:
        """The coordinates of a model in which the regimes have these `shares` of the rows."""
        return self.averaged(free_of(model), shares)

    def averaged(self, free: Free, shares: Float[Array, " regimes"]) -> Point:
        for path, mask in self.entries.shared.items():
            free[path] = jnp.where(mask, einsum("k,k...->...", shares, free[path]), free[path])
        return self.flat(free)

    def apportioned(self, gradient: Point, shares: Float[Array, " regimes"]) -> Free:
        """The transpose of `averaged`: each regime gets its share of a common gradient."""
        free = self.shaped(gradient)
        for path, mask in self.entries.shared.items():
            free[path] = jnp.where(mask, jnp.multiply.outer(shares, free[path].sum(0)), free[path])
        return free

    def independent(self, tied: bool = True) -> Masks:
        """Mark one entry for each degree of freedom. With `tied`, the anchor must be concrete."""
        masks = {}
        for path, (value, constraint, *_) in self.items.items():
            held = self.entries.held.get(path, np.zeros(value.shape, bool))
            masks[path] = constraint.independent(value, held)
            if path in self.entries.shared:
                masks[path] &= ~self.entries.shared[path] | _first(value.shape)
        return self.ties.independent(masks) if tied and self.ties else masks


def _first(shape: tuple[int, ...]) -> np.ndarray:
    return (np.arange(shape[0]) == 0).reshape(-1, *[1] * (len(shape) - 1))
