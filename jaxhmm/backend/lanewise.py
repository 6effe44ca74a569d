"""A function of arrays that end in an axis of lanes, each of which it treats by itself.

`vmap` puts a batch first, where XLA does not vectorise it. Here a batch becomes more lanes, and so
do the directions of a Jacobian. `custom_vmap` cannot do that, since it cannot be transposed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from jaxhmm.backend import platform, sharding, xla

VECTOR = 16  # lanes; a loop over any other multiple ends in slow, single steps


def call(
    function: Callable[[Any], Any],
    given: PyTree,
    identity: str,
    one_kernel: bool,
    panel: int,
) -> PyTree:
    """`function(given)`. An array of one lane stands for all, and every result has them all.

    `function` closes over no array, and `identity` tells it from others. With `one_kernel`, it
    and its forward derivative are compiled by `xla.one_kernel`. A CPU gives it at most a `panel`
    of lanes at a time: as many as fit its cache, or one if it can then skip work.
    """
    leaves, structure = jax.tree.flatten(given)
    shapes, results = jax.tree.flatten(jax.eval_shape(function, given))

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

    work = _Work(flat, [(each.shape[:-1], each.dtype) for each in shapes], one_kernel, panel)
    return jax.tree.unflatten(results, _PRIMITIVE.bind(*leaves, work=work, identity=identity))


class _Work:
    """`kinds` are the results' shapes, less their lanes, and types. A derivative's `reverse` is
    its transpose."""

    def __init__(
        self,
        function: Callable,
        kinds: list,
        one_kernel: bool,
        panel: int,
        reverse: "_Work | None" = None,
    ) -> None:
        self.function, self.kinds, self.reverse = function, kinds, reverse
        self.one_kernel, self.panel, self.x64 = one_kernel, panel, jax.enable_x64.value

    def __call__(self, *arrays: Array) -> list[Array]:
        function = xla.one_kernel(self.function) if self.one_kernel else self.function
        lanes = _lanes(arrays)
        count = 1 if platform.is_accelerator() else -(-lanes // self.panel)
        size = lanes if count == 1 else min(self.panel, -(-lanes // (count * VECTOR)) * VECTOR)

        def in_panels(array: Array) -> Array:
            filled = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -lanes % size)], "edge")
            return jnp.moveaxis(filled.reshape(*array.shape[:-1], -(-lanes // size), size), -2, 0)

        def on_panel(own: dict[int, Array]) -> list[Array]:
            given = dict(enumerate(arrays)) | own
            return [_spread(each, size) for each in function(*given.values())]

        def joined(panels: Array) -> Array:
            shape = *panels.shape[1:-1], len(panels) * size
            return jnp.moveaxis(panels, 0, -2).reshape(shape)[..., :lanes]

        with jax.enable_x64(self.x64):  # it may be compiled after the caller's scope has ended
            if count == 1:
                return on_panel({})
            own = {place: in_panels(a) for place, a in enumerate(arrays) if a.shape[-1] > 1}
            return list(map(joined, jax.lax.map(on_panel, own)))

    def derivative(self, count: int, moving: list[int], kinds: list) -> "_Work":
        """Of the float results, in the `moving` ones of `count` arguments, which have `kinds`."""

        def of_moving(arrays: tuple[Array, ...], *values: Array) -> list[Array]:
            own = dict(enumerate(arrays[:count])) | dict(zip(moving, values, strict=True))
            found = self.function(*own.values())
            return [_spread(each, _lanes(arrays)) for each in found if each.dtype.kind == "f"]

        def point(arrays: tuple[Array, ...]) -> list[Array]:
            return [_spread(arrays[place], _lanes(arrays)) for place in moving]

        def forward(*arrays: Array) -> list[Array]:
            changes = [_spread(each, _lanes(arrays)) for each in arrays[count:]]
            return jax.jvp(partial(of_moving, arrays), point(arrays), changes)[1]

        def backward(*arrays: Array) -> list[Array]:
            slopes = [_spread(each, _lanes(arrays)) for each in arrays[count:]]
            return list(jax.vjp(partial(of_moving, arrays), *point(arrays))[1](slopes))

        floats = [kind for kind in self.kinds if kind[1].kind == "f"]
        # Across many lanes, the way back has operations that are too large for one kernel.
        reverse = _Work(backward, kinds, self.one_kernel and self.panel == 1, self.panel)
        return _Work(forward, floats, self.one_kernel, self.panel, reverse)


def _lanes(arrays: Any) -> int:
    return max(each.shape[-1] for each in arrays)


def _spread(array: Array, lanes: int) -> Array:
    return jnp.broadcast_to(array, (*array.shape[:-1], lanes))


def _types(*given: Any, work: _Work, identity: str) -> list:
    """The results' lanes are spread over devices as the arguments' are."""
    like = max(given, key=lambda each: (each.shape[-1], each.sharding.mesh.size))

    def result(shape: tuple[int, ...], dtype: Any) -> Any:
        spec = PartitionSpec(*[None] * len(shape), like.sharding.spec[-1])
        shape, spread = (*shape, like.shape[-1]), like.sharding.update(spec=spec)
        return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=spread)

    return [result(*kind) for kind in work.kinds]


def _batched(arrays: tuple[Array, ...], axes: tuple, **options: Any) -> tuple[list, list]:
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays = tuple(
        array[..., None, :] if axis is None else jnp.moveaxis(array, axis, -2)
        for array, axis in zip(arrays, axes, strict=True)
    )
    inner = _lanes(arrays)

    def folded(array: Array, axis: int | None) -> Array:
        own = array.shape[:-2]
        if axis is None and array.shape[-1] == 1:
            return array.reshape(*own, 1)
        return jnp.broadcast_to(array, (*own, size, inner)).reshape(*own, size * inner)

    found = _PRIMITIVE.bind(*map(folded, arrays, axes), **options)
    return [a.reshape(*a.shape[:-1], size, inner) for a in found], [a.ndim - 1 for a in found]


def _forward(arrays: tuple, changes: tuple, *, work: _Work, identity: str) -> tuple[list, list]:
    found = _PRIMITIVE.bind(*arrays, work=work, identity=identity)
    moving = [place for place, each in enumerate(changes) if type(each) is not ad.Zero]
    kinds = [(arrays[place].shape[:-1], arrays[place].dtype) for place in moving]
    options = {"work": work.derivative(len(arrays), moving, kinds), "identity": f"{identity} jvp"}
    slopes = iter(_PRIMITIVE.bind(*arrays, *(changes[place] for place in moving), **options))
    return found, [
        next(slopes) if each.dtype.kind == "f" else ad.Zero(jax.typeof(each).to_tangent_aval())
        for each in found
    ]


def _backward(slopes: list, *arrays: Any, work: _Work, identity: str) -> list:
    assert work.reverse is not None
    count, slopes = len(arrays) - len(work.reverse.kinds), list(map(ad.instantiate_zeros, slopes))
    options = {"work": work.reverse, "identity": f"{identity} transposed"}
    found = _PRIMITIVE.bind(*arrays[:count], *slopes, **options)

    def like(change: Any, slope: Array) -> Array | None:
        if not ad.is_undefined_primal(change):
            return None
        return slope.sum(-1, keepdims=True) if change.aval.shape[-1] == 1 else slope

    return [*[None] * count, *map(like, arrays[count:], found)]


def _run(*arrays: Array, work: _Work, identity: str) -> list[Array]:
    lanes = _lanes(arrays)
    if lanes == 1 or sharding.open_mesh(arrays) is None:
        return work(*arrays)
    # A caller's `vmap` has made lanes of a batch that is spread over devices.
    batches = [(lanes,) * (array.shape[-1] > 1) for array in arrays]

    def moved(arrays: Any, source: int, target: int) -> list[Array]:
        pairs = zip(arrays, batches, strict=True)
        return [jnp.moveaxis(a, source, target) if batch else a for a, batch in pairs]

    def on_own_lanes(*own: Array) -> list[Array]:
        return [jnp.moveaxis(each, -1, 0) for each in work(*moved(own, 0, -1))]

    found = sharding.on_each_device(on_own_lanes, moved(arrays, -1, 0), batches)
    return [jnp.moveaxis(each, 0, -1) for each in found]


_PRIMITIVE = Primitive("jaxhmm_lanewise")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_types)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run))
batching.primitive_batchers[_PRIMITIVE] = _batched
ad.primitive_jvps[_PRIMITIVE] = _forward
ad.primitive_transposes[_PRIMITIVE] = _backward
