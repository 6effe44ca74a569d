"""The one map between a model and free coordinates, for optimisers and samplers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import cast_floats, einsum, matmul
from jaxhmm.core.constraints import Constraint, positive, positive_definite, simplex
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
from jaxhmm.inputs.messages import InputError, Option

Tree = TypeVar("Tree")
Free = dict[str, Array]
"""A number for each entry of the parameters that move, by path."""
Point = Float[Array, " coordinates"]
"""The same numbers in one vector."""


class Entries(NamedTuple):
    """Restrictions on a model's entries. Each mask lists only the parameters that have some."""

    held: Masks = {}  # noqa: RUF012
    shared: Masks = {}  # noqa: RUF012  # by all regimes
    tied: dict[str, np.ndarray] = {}  # noqa: RUF012  # each entry's group, from 1; 0 for none


class Coordinates:
    """Every entry that moves has a coordinate. A shared one is read from regime 0's.

    Args:
        anchor: The model whose structure, held entries and exact zeros stay.
        entries: What is held, shared or tied.
        paths: The parameters that move; by default, those that are declared trainable.
        bounded: Whether the caller keeps within a fit's bounds, which allows coordinates that
            reach the edge of a set. Without, any numbers give a valid model.
        scaling: The units that `anchor` is in, if not the data's own, in which ties hold.
    """

    def __init__(
        self,
        anchor: Any,
        entries: Entries = Entries(),  # noqa: B008
        *,
        paths: Iterable[str] | None = None,
        bounded: bool = False,
        scaling: Any = None,
    ) -> None:
        self.anchor, self.entries, self.bounded, self.scaling = anchor, entries, bounded, scaling
        found = trainable(anchor) if paths is None else parameters_of(anchor)
        self.items = {path: found[path] for path in (found if paths is None else paths)}
        self.size = sum(item.value.size for item in self.items.values())

    @classmethod
    def moving(cls, model: Any, names: str | Iterable[str] | None = None) -> "Coordinates":
        """Hold all but the entries that are named. By default, what is trainable moves."""
        named = entries_named(model, trainable(model) if names is None else names)
        held = {path: ~mask for path, mask in named.items() if mask.any()}
        return cls(model, Entries(held), paths=held)

    @functools.cached_property
    def ties(self) -> "Ties | None":
        return Ties(self.anchor, self.entries) if self.entries.tied else None

    def flat(self, by_path: dict[str, Any], xp: Any = jnp) -> Any:
        """One value for each coordinate. A parameter that is not listed gets zeros."""
        parts = (
            xp.broadcast_to(by_path.get(path, False), item.value.shape).ravel()
            for path, item in self.items.items()
        )
        return xp.concatenate(list(parts))

    def shaped(self, point: Any) -> Free:
        return _shaped(self.items, point)

    def marked(self, test: Callable[[Constraint], bool]) -> np.ndarray:
        """The coordinates whose constraint passes `test`."""
        return self.flat({path: test(item.constraint) for path, item in self.items.items()}, np)

    def _constraint(self, path: str, values: dict[str, Array]) -> Constraint:
        constraint = self.items[path].constraint
        siblings = within(values, path[: path.rfind(".") + 1])
        return constraint.among(siblings) if self.bounded else constraint

    def free(self, model: Any = None) -> Free:
        """The coordinates of the anchor, or of a like model, with no regard to what is shared."""
        values = _values(self.anchor if model is None else model)
        return {p: self._constraint(p, values).unconstrain(values[p]) for p in self.items}

    def assembled(self, free: Free) -> Any:
        """The model at `free`, which obeys every constraint and restriction."""
        values, (held, shared, _) = _values(self.anchor), self.entries
        for path in sorted(free, key=lambda path: self.items[path].constraint.rank):
            own, mask = free[path], held.get(path, np.zeros(free[path].shape, bool))
            own = jnp.where(shared[path], own[:1], own) if path in shared else own
            values[path] = self._constraint(path, values).constrain(own, values[path], mask)
        model = with_parameters(self.anchor, values)
        if self.ties is None:
            return model
        if self.scaling is None:
            return self.ties.project(model)
        return self.scaling.model(self.ties.project(self.scaling.inverse().model(model)))

    def build(self, point: Point) -> Any:
        return self.assembled(self.shaped(point))

    def averaged(self, free: Free, shares: Float[Array, " regimes"]) -> Point:
        """The point for `free`, where the regimes have these `shares` of the rows."""
        means = {
            path: jnp.where(mask, einsum("k,k...->...", shares, free[path]), free[path])
            for path, mask in self.entries.shared.items()
        }
        return self.flat(free | means)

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
                masks[path] &= ~self.entries.shared[path] | (np.indices(value.shape)[0] == 0)
        return self.ties.independent(masks) if tied and self.ties else masks


def _values(model: Any) -> dict[str, Array]:
    return {path: item.value for path, item in parameters_of(model).items()}


def _shaped(items: dict[str, Parameter], flat: Any) -> dict[str, Any]:
    found, start = {}, 0
    for path, item in items.items():
        found[path] = flat[start : (start := start + item.value.size)].reshape(item.value.shape)
    return found


def free_of(block: Any) -> Free:
    """A block's trainable parameters in the coordinates of a fit."""
    return Coordinates(block, bounded=True).free()


def built(anchor: Any, free: Free) -> Any:
    """The block at such coordinates."""
    return Coordinates(anchor, bounded=True).assembled(free)


def refreshed(model: Tree) -> Tree:
    """Any pytree of blocks, with what they cache brought up to date with their parameters."""
    return jax.tree.map(
        lambda node: node.refreshed() if isinstance(node, Block) else node,
        model,
        is_leaf=lambda node: isinstance(node, Block),
    )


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
    coordinates = Coordinates.moving(cast_floats(model), trainable)
    return coordinates.free(), lambda free: refreshed(coordinates.assembled(free))


class Ties:
    """`matrix @ values = totals`, over the parameters that have a tied entry.

    The equations include what those parameters must obey anyway, such as rows that sum to 1.
    """

    def __init__(self, model: Any, entries: Entries) -> None:
        found = parameters_of(model)
        self.items = {path: found[path] for path in entries.tied}
        self.free = ~self._flat(entries.held, bool)
        unit, groups = np.eye(len(self.free)), self._flat(entries.tied, int)
        given = []
        for path, places in _shaped(self.items, np.arange(len(unit))).items():
            constraint, own = self.items[path].constraint, unit[places]
            if constraint is simplex:
                given += [(row, 1) for row in own.sum(-2).reshape(-1, len(unit))]
            if constraint is positive_definite:
                given += [(row, 0) for row in (own - own.swapaxes(-2, -3)).reshape(-1, len(unit))]
            if path in entries.shared:
                given += [(row, 0) for row in (own - own[:1])[entries.shared[path]]]
        asked = [
            (unit[place] - unit[np.argmax(groups == group)], 0)
            for place, group in enumerate(groups)
            if group
        ]
        matrix, totals = map(np.array, zip(*given, *asked, strict=True))
        kept = independent_rows(matrix * self.free)
        self.matrix, self.totals, self.count = matrix[kept], totals[kept], kept[len(given) :].sum()
        if not self.count:
            raise InputError(Option("tied"), " names only entries that are fixed or equal anyway.")

    def _flat(self, by_path: dict[str, Any], dtype: Any, xp: Any = np) -> Any:
        shapes = {path: item.value.shape for path, item in self.items.items()}
        return xp.hstack([by_path.get(p, np.zeros(s, dtype)).ravel() for p, s in shapes.items()])

    def project(self, model: Any) -> Any:
        """The nearest model that obeys the equations. Small probabilities and scales move least."""
        found, metrics = {p: a for p, a in parameters_of(model).items() if p in self.items}, {}
        for path, (value, constraint, *_) in found.items():
            metrics[path] = value**2 if constraint is positive else jnp.ones_like(value)
            if constraint.is_probability:
                metrics[path] = value if constraint is simplex else value * (1 - value)
        values = self._flat({path: item.value for path, item in found.items()}, float, jnp)
        matrix = self.matrix.astype(values.dtype)
        reach = matrix * self._flat(metrics, float, jnp) * self.free
        gram = matmul(reach, matrix.T)
        gram += jnp.diag(8 * jnp.finfo(gram.dtype).eps * gram.diagonal() + (gram.diagonal() == 0))
        error = matmul(matrix, values) - self.totals
        values -= matmul(linalg.solve(gram, error[:, None])[:, 0], reach)
        return with_parameters(model, _shaped(self.items, values))

    def independent(self, masks: Masks) -> Masks:
        """`masks`, which mark one entry for each degree of freedom, less one for each tie."""
        candidates = self._flat(masks, bool)
        _, sizes, axes = np.linalg.svd(self.matrix[:, self.free])
        directions = np.zeros((len(candidates), len(axes) - len(sizes)))
        directions[self.free] = axes[len(sizes) :].T
        return masks | _shaped(self.items, independent_rows(directions * candidates[:, None]))


def independent_rows(matrix: np.ndarray) -> np.ndarray:
    """Mark each row that is no combination of those before it."""
    basis, kept = matrix[:0], np.zeros(len(matrix), bool)
    for place, row in enumerate(matrix):
        rest = row - basis.T @ (basis @ row)
        if (size := np.linalg.norm(rest)) > 1e-8:
            basis, kept[place] = np.vstack([basis, rest / size]), True
    return kept
