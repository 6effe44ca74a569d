"""`jit` for the library's own outermost calls, whose compiled programs outlive the process.

JAX's compilation cache is a global setting, and is looked up by the traced program, so every
process would still trace. Here a program is looked up by its function and arguments alone.
"""

import contextlib
import functools
import pickle
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxhmm.backend import fingerprints, store, xla
from jaxhmm.backend.numerics import is_traced, is_tracing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_IN_MEMORY = 512  # programs of one function


class Executable(NamedTuple):
    """A function from leaves to leaves, and the structure of its result."""

    compiled: jax.stages.Compiled
    result: PyTreeDef


def kept(
    n_static: int, effort: Callable[..., xla.Effort] = lambda *_: ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jax.jit` as a decorator, with the first `n_static` arguments static.

    An outermost call is compiled with the options `effort(*arguments)`, and kept on disk unless
    its arguments hold a user's class or function. Arguments are positional. The function must
    depend only on them, on this package's source and on JAX's settings.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.cache
        def jitted(chosen: xla.Effort) -> Callable:
            options = xla.compiler_options(chosen)
            return jax.jit(function, static_argnums=range(n_static), compiler_options=options)

        by_call: dict[tuple, Executable | xla.Effort] = {}
        by_name: dict[str, Executable] = {}  # NumPy and JAX arrays share a program

        def find(arguments: tuple, leaves: list, structure: PyTreeDef) -> Executable | xla.Effort:
            chosen, statics = effort(*arguments), arguments[:n_static]
            if (folder := store.folder()) is None or not _is_plain(leaves):
                return chosen
            types = [repr(jax.typeof(leaf)) for leaf in leaves]
            place = (function.__module__, function.__qualname__)
            if (name := fingerprints.of(place, statics, structure, types, chosen)) is None:
                return chosen
            if (found := by_name.get(name) or _load(folder, name)) is None:
                found = _compile(function, statics, structure, leaves, chosen)
                _save(folder, name, found)
            return _remembered(by_name, name, found)

        @functools.wraps(function)
        def call(*arguments: Any) -> Result:
            if is_tracing():  # only an outermost `jit` may have options
                return jitted(())(*arguments)
            leaves, structure = jax.tree_util.tree_flatten(arguments[n_static:])
            key = (arguments[:n_static], structure, xla.call_settings(), *map(_kind, leaves))
            if (found := by_call.get(key)) is None:
                found = _remembered(by_call, key, find(arguments, leaves, structure))
            if isinstance(found, Executable):
                return found.result.unflatten(found.compiled(*leaves))
            return jitted(found)(*arguments)

        return call  # type: ignore[return-value]

    return decorate


def _kind(leaf: Any) -> tuple:
    """All that a program assumes of an argument."""
    if type(leaf) is np.ndarray:
        return leaf.shape, leaf.dtype
    return type(leaf), jax.typeof(leaf), getattr(leaf, "sharding", None)


def _remembered(table: dict, key: object, value: Result) -> Result:
    if len(table) >= MOST_IN_MEMORY:
        table.clear()
    table[key] = value
    return value


def _is_plain(leaves: Sequence[object]) -> bool:
    """Whether this call runs on the default device, with nothing that needs `jit` to see it."""
    if not xla.TESTED or any(xla.call_settings()[1:]) or is_traced(leaves):
        return False
    if jax.process_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        return False
    default = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return all(leaf.sharding == default for leaf in leaves if isinstance(leaf, jax.Array))


def _compile(
    function: Callable, statics: tuple, structure: PyTreeDef, leaves: list, effort: xla.Effort
) -> Executable:
    found = []

    def flat(*leaves: object) -> list:
        results, tree = jax.tree.flatten(function(*statics, *structure.unflatten(leaves)))
        found.append(tree)
        return results

    flat.__name__ = function.__name__
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        # What comes out of JAX's own cache serialises without its kernels, so make that miss.
        flat.__name__ += f"_{uuid.uuid4().hex}"
    # From the types alone: a result must not be tied to a device because these arguments were.
    types = [
        jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
        for kind in map(jax.typeof, leaves)
    ]
    lowered = jax.jit(flat, compiler_options=xla.compiler_options(effort)).lower(*types)
    return Executable(lowered.compile(), found[0])


def _save(folder: Path, name: str, executable: Executable) -> None:
    # JAX refuses a program that calls back into Python, with an error of any kind.
    with contextlib.suppress(Exception):
        program, arguments, _ = serialize_executable.serialize(executable.compiled)
        # equinox's structures do not survive pickling, but a result with blank leaves does.
        hollow = executable.result.unflatten([0] * executable.result.num_leaves)
        survives = jax.tree.structure(pickle.loads(pickle.dumps(hollow))) == executable.result
        if survives and fingerprints.source_is_unchanged():
            store.write(folder, name, pickle.dumps((program, arguments.num_leaves, hollow)))


def _load(folder: Path, name: str) -> Executable | None:
    if (contents := store.read(folder, name)) is None:
        return None
    try:
        program, n_arguments, hollow = pickle.loads(contents)
        if b"lapack_" in program:
            _bind_lapack()
        results, result = jax.tree.flatten(hollow)
        trees = map(jax.tree.structure, [((0,) * n_arguments, {}), results])
        compiled = serialize_executable.deserialize_and_load(
            program, *trees, execution_devices=jax.devices()[:1]
        )
    except Exception:  # whatever the cause, compiling again mends it
        return None
    return Executable(compiled, result)


@functools.cache
def _bind_lapack() -> None:
    """jaxlib finds LAPACK's routines only when it lowers a call, and crashes without them."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
