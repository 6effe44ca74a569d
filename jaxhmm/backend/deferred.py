"""A call that is traced only when its program is compiled, and only for that program's device.

`lax.platform_dependent` traces every schedule, and `custom_vmap` traces them again for each `vmap`
around it. For a short series that takes longer than all else. Here they see only the shapes.

Measured on 600 rows with JAX 0.10: with `platform_dependent` in place of the primitive, the first
call of a verb or of its gradient takes 1.5 to 2 times as long. Later calls and fits take the same.
Tracing for the default device alone is as quick, but gives an exported program the wrong schedule.
"""

import contextvars
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import float_dtype, is_traced

# Within a deferred call: whether an accelerator's schedule is being compiled for a CPU.
EMULATING = contextvars.ContextVar("emulating", default=False)


def call(
    function: Callable[[Any, Any], Any],
    options: Hashable,
    given: PyTree,
    like: PyTree,
    now: bool = False,
) -> PyTree:
    """`function(options, given)`, in which `platform.is_accelerator()` tells of the target device.

    The result has the shapes and types of `like`. It can be neither differentiated nor mapped, so
    call it inside `custom_jvp` and `custom_vmap`. `function` must be defined at a module's top.
    With `now` it is traced at once, for the default device: see `can_wait`.
    """
    leaves, structure = jax.tree.flatten(given)
    arrays = [leaf for leaf in leaves if eqx.is_array(leaf)]
    constants = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    # A module's switches hold where this is called, and no longer where it is compiled.
    switches = frozenset(item for item in contextvars.copy_context().items() if item[1] is True)
    body = _Body(function, options, structure, constants, switches, float_dtype() == np.float64)
    shapes, results = jax.tree.flatten(like)
    if now:
        return jax.tree.unflatten(results, body.run(platform.is_accelerator(), *arrays))
    kinds = tuple((each.shape, each.dtype) for each in shapes)
    found = _PRIMITIVE.bind(*arrays, body=body, kinds=kinds, forced=platform.is_forced())
    return jax.tree.unflatten(results, found)


def can_wait(probe: Callable[[Any], Any], given: PyTree) -> bool:
    """Whether the users' code in `given`, which `probe` runs, could also be traced later.

    It cannot if it prints, or if it closes over a traced value, which would be gone by then.
    """
    leaves, structure = jax.tree.flatten(given)
    if _is_ours(structure) and not any(map(callable, leaves)):
        return True
    arrays, rest = eqx.partition(given, eqx.is_array)
    traced = jax.make_jaxpr(lambda arrays: probe(eqx.combine(arrays, rest)))(arrays)
    return not traced.effects and not is_traced(traced.consts)


def expanded(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters of an equation of a jaxpr. For a deferred call, the jaxpr of its work."""
    if equation.primitive is not _PRIMITIVE:
        return equation.params
    accelerator = equation.params["forced"] or platform.is_accelerator()
    types = (atom.aval for atom in equation.invars)
    with equation.ctx.manager:
        return {"jaxpr": _traced(equation.params["body"], accelerator, *types)}


@lru_cache(1024)  # also keeps each jaxpr alive, for callers that know it by its `id`
def _traced(body: "_Body", accelerator: bool, *types: Any) -> ClosedJaxpr:
    return jax.make_jaxpr(partial(body.run_once, accelerator))(*types)


class _Body(NamedTuple):
    function: Callable[[Any, Any], Any]
    options: Hashable
    structure: Any
    constants: tuple
    switches: frozenset
    x64: bool

    def run(self, accelerator: bool, *arrays: Array) -> list[Array]:
        def work() -> list[Array]:
            for switch, value in self.switches:
                switch.set(value)
            given = iter(arrays)
            leaves = [next(given) if leaf is None else leaf for leaf in self.constants]
            return jax.tree.leaves(self.function(self.options, self.structure.unflatten(leaves)))

        with platform.scheduled_for(accelerator):
            return contextvars.Context().run(work)

    def run_once(self, accelerator: bool, *arrays: Array) -> list[Array]:
        """As `run`, from JAX's cache of traces."""
        with jax.enable_x64(self.x64), platform.scheduled_for(accelerator):
            return _jitted(self, accelerator, *arrays)


_jitted = jax.jit(_Body.run, static_argnums=(0, 1))


def _is_ours(structure: Any) -> bool:
    node = structure.node_data()
    ours = node is None or node[0].__module__.partition(".")[0] in ("jaxhmm", "builtins")
    return ours and all(map(_is_ours, structure.children()))


def _work(accelerator: bool, *arrays: Array, body: _Body, kinds: tuple, forced: bool) -> list:
    if forced and not accelerator:
        body = body._replace(switches=body.switches | {(EMULATING, True)})
    return body.run_once(accelerator or forced, *arrays)


def _types(*given: Any, kinds: tuple, **_: Any) -> list:
    mesh = max((each.sharding.mesh for each in given), key=lambda mesh: len(mesh.axis_names))
    whole = NamedSharding(mesh, PartitionSpec())
    return [jax.core.ShapedArray(*kind, sharding=whole) for kind in kinds]


_PRIMITIVE = Primitive("jaxhmm_deferred")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(
    lambda *arrays, **given: _work(jax.default_backend() != "cpu", *arrays, **given)
)
_PRIMITIVE.def_abstract_eval(_types)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(partial(_work, False)), platform="cpu")
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(partial(_work, True)))
