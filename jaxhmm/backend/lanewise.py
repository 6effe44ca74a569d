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
from jaxtyping import Array, PyTree

from jaxhmm.backend import xla


def call(
    function: Callable[[Any], Any],
    given: PyTree,
    identity: str,
    one_kernel: bool,
    one_by_one: bool = False,
) -> PyTree:
    """`function(given)`. An array of one lane stands for all, and every result has them all.

    `function` closes over no array, and `identity` tells it from others. With `one_kernel`, it
    and its forward derivative are compiled by `xla.one_kernel`. With `one_by_one`, it is given
    one lane at a time, and so can skip the work that a lane does not need.
    """
    leaves, structure = jax.tree.flatten(given)
    shapes, results = jax.tree.flatten(jax.eval_shape(function, given))

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

    work = _Work(flat, [(each.shape[:-1], each.dtype) for each in shapes], one_kernel, one_by_one)
    return jax.tree.unflatten(results, _PRIMITIVE.bind(*leaves, work=work, identity=identity))


class _Work:
    """`kinds` are the results' shapes, less their lanes, and types. A derivative's `reverse` is
    its transpose."""

    def __init__(
        self,
        function: Callable,
        kinds: list,
        one_kernel: bool,
        one_by_one: bool,
        reverse: "_Work | None" = None,
    ) -> None:
        self.function, self.kinds, self.reverse = function, kinds, reverse
        self.one_kernel, self.one_by_one, self.x64 = one_kernel, one_by_one, jax.enable_x64.value

    def __call__(self, *arrays: Array) -> list[Array]:
        function = xla.one_kernel(self.function) if self.one_kernel else self.function

        def on_lane(own: dict[int, Array]) -> list[Array]:
            given = dict(enumerate(arrays)) | {place: a[..., None] for place, a in own.items()}
            return [each[..., 0] for each in function(*given.values())]

        with jax.enable_x64(self.x64):  # it may be compiled after the caller's scope has ended
            if self.one_by_one and _lanes(arrays) > 1:
                own = {n: jnp.moveaxis(a, -1, 0) for n, a in enumerate(arrays) if a.shape[-1] > 1}
                return [jnp.moveaxis(each, 0, -1) for each in jax.lax.map(on_lane, own)]
            return [_spread(each, _lanes(arrays)) for each in function(*arrays)]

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
        reverse = _Work(backward, kinds, self.one_kernel and self.one_by_one, self.one_by_one)
        return _Work(forward, floats, self.one_kernel, self.one_by_one, reverse)


def _lanes(arrays: Any) -> int:
    return max(each.shape[-1] for each in arrays)


def _spread(array: Array, lanes: int) -> Array:
    return jnp.broadcast_to(array, (*array.shape[:-1], lanes))


def _types(*given: Any, work: _Work, identity: str) -> list:
    return [jax.core.ShapedArray((*shape, _lanes(given)), dtype) for shape, dtype in work.kinds]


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
    return work(*arrays)


_PRIMITIVE = Primitive("jaxhmm_lanewise")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_types)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_run))
batching.primitive_batchers[_PRIMITIVE] = _batched
ad.primitive_jvps[_PRIMITIVE] = _forward
ad.primitive_transposes[_PRIMITIVE] = _backward
