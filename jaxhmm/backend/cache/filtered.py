"""`equinox.filter_jit` whose programs can be released. equinox keeps its own until the exit."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from jaxhmm.backend.cache import maps


@jax.tree_util.register_pytree_node_class
class _Arrays:
    """A tree whose only leaves are its arrays. The others become part of its structure."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def tree_flatten(self) -> tuple[list, tuple]:
        leaves, structure = jax.tree.flatten(self.tree)
        others = tuple(None if eqx.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        return list(filter(eqx.is_array, leaves)), (structure, others)

    @classmethod
    def tree_unflatten(cls, rest: tuple, arrays: list) -> "_Arrays":
        (structure, others), given = rest, iter(arrays)
        return cls(structure.unflatten([other[1] if other else next(given) for other in others]))


class FilteredJit:
    """`jax.jit` of a function of positional arguments, for which all but arrays is static."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.cache_clear()
        maps.ROOM.holders.add(self)

    def cache_clear(self) -> None:
        def traced(arguments: _Arrays) -> _Arrays:
            maps.ROOM.make()
            return _Arrays(self.function(*arguments.tree))

        self.jitted = jax.jit(traced)

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(_Arrays(arguments)).tree
