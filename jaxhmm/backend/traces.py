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
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxhmm.backend import collector, fingerprints, store, xla
from jaxhmm.backend.numerics import is_traced, is_tracing

Result = TypeVar("Result")

MOST_IN_MEMORY = 512  # programs of one function


class Executable(NamedTuple):
    """A function from leaves to leaves, and the structure of its result."""

    compiled: jax.stages.Compiled
    result: PyTreeDef


def kept(
    n_static: int, effort: Callable[..., xla.Effort] = lambda *_: ()
) -> Callable[[Callable[..., Result]], "Kept[Result]"]:
    """`jax.jit` as a decorator, with the first `n_static` arguments static.

    An outermost call is compiled with the options `effort(*arguments)`, and kept on disk unless
    its arguments hold a user's class or function. Arguments are positional. The function must
    depend only on them, on this package's source and on JAX's settings.
    """
    return lambda function: Kept(function, n_static, effort)


class Kept(Generic[Result]):
    """A function that `kept` has decorated."""

    def __init__(self, function: Callable[..., Result], n_static: int, effort: Callable) -> None:
        functools.update_wrapper(self, function)
        self.function, self.n_static, self.effort = function, n_static, effort
        self._jitted = functools.cache(self._jit)
        self._by_call: dict[tuple, Executable | xla.Effort] = {}
        self._by_name: dict[str, Executable] = {}  # NumPy and JAX arrays share a program

    def __call__(self, *arguments: Any) -> Result:
        if is_tracing():  # only an outermost `jit` may have options
            return self._jitted(())(*arguments)
        leaves, structure = jax.tree_util.tree_flatten(arguments[self.n_static :])
        key = (arguments[: self.n_static], structure, xla.call_settings(), *map(_kind, leaves))
        if (found := self._by_call.get(key)) is None:
            found = _remembered(self._by_call, key, self._find(arguments))
        if isinstance(found, Executable):
            return found.result.unflatten(found.compiled(*leaves))
        return self._jitted(found)(*arguments)

    def specialised(self, *arguments: Any) -> Callable[..., list]:
        """The function from leaves to leaves, for arguments of just these types and settings."""
        if isinstance(found := self._find(arguments), Executable):
            return found.compiled
        statics, jitted = arguments[: self.n_static], self._jitted(found)
        structure: Any = jax.tree.structure(arguments[self.n_static :])
        jitted.eval_shape(*arguments)  # type: ignore[attr-defined]  # so that refusals come now
        return lambda *leaves: jax.tree.leaves(jitted(*statics, *structure.unflatten(leaves)))

    def _jit(self, effort: xla.Effort) -> Callable:
        options, statics = xla.compiler_options(effort), range(self.n_static)
        return jax.jit(self.function, static_argnums=statics, compiler_options=options)

    def _find(self, arguments: tuple) -> Executable | xla.Effort:
        """The executable, loaded or made and saved; or else the options for a plain `jit`."""
        effort, statics = self.effort(*arguments), arguments[: self.n_static]
        leaves, structure = jax.tree.flatten(arguments[self.n_static :])
        if (folder := store.folder()) is None or not _is_plain(leaves):
            return effort
        types = [repr(jax.typeof(leaf)) for leaf in leaves]
        place = (self.function.__module__, self.function.__qualname__)
        if (name := fingerprints.of(place, statics, structure, types, effort)) is None:
            return effort
        if (found := self._by_name.get(name) or _load(folder, name)) is None:
            found = _compile(self.function, statics, structure, leaves, effort)
            _save(folder, name, found)
        return _remembered(self._by_name, name, found)


def _kind(leaf: Any) -> tuple:
    """All that a program assumes of an argument."""
    if (kind := type(leaf)) is np.ndarray:
        return leaf.shape, leaf.dtype
    if hasattr(kind, "aval") and not issubclass(kind, jax.core.Tracer):
        return leaf.aval, leaf.sharding
    return kind, jax.typeof(leaf), getattr(leaf, "sharding", None)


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
    default = jax.device_put(0).sharding
    return all(leaf.sharding == default for leaf in leaves if isinstance(leaf, jax.Array))


@collector.paused()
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
        in_tree, out_tree = map(jax.tree.structure, [((0,) * n_arguments, {}), results])
        compiled = serialize_executable.deserialize_and_load(
            program, in_tree, out_tree, execution_devices=jax.devices()[:1]
        )
    except Exception:  # whatever the cause, compiling again mends it
        return None
    return Executable(compiled, result)


@functools.cache
def _bind_lapack() -> None:
    """jaxlib finds LAPACK's routines only when it lowers a call, and crashes without them."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
