"""`jit` for the library's own outermost calls, whose compiled programs outlive the process.

JAX's compilation cache is a global setting, and is looked up by the traced program, so every
process would still trace. Here a program is looked up by its function and arguments alone.
"""

import contextlib
import functools
import pickle
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.backend import register_backend_cache
from jax.tree_util import PyTreeDef

from jaxhmm.backend import collector, forks, xla
from jaxhmm.backend.cache import fingerprints, maps, store
from jaxhmm.backend.numerics import is_traced, is_tracing

Result = TypeVar("Result")

MOST_IN_MEMORY = 512  # programs of one function
# Part of the key of JAX's caches. What they hold from other traces may have been made under a patch
# that has since been removed, so a program for the disk uses none of it.
_FOR_DISK = jax.make_user_context(False)


class Executable(NamedTuple):
    """A function from leaves to leaves, and the structure of its result."""

    compiled: jax.stages.Compiled
    result: PyTreeDef


class _Stored(NamedTuple):
    """A program as it is on disk."""

    program: bytes
    n_arguments: int
    hollow: Any  # equinox's structures do not survive pickling, but a result with blank leaves does
    types: list[tuple]  # of the result's leaves


class _Location(NamedTuple):
    folder: Path
    name: str


def kept(
    n_static: int, effort: Callable[..., xla.Effort] = lambda *_: ()
) -> Callable[[Callable[..., Result]], "Kept[Result]"]:
    """`jax.jit` as a decorator, with the first `n_static` arguments static.

    An outermost call is compiled with the options `effort(*arguments)`, and kept on disk unless
    its arguments hold a user's class or function, or the library is patched. Arguments are
    positional. The function must depend only on them, on this package and on JAX's settings.
    """
    return lambda function: Kept(function, n_static, effort)


class Kept(Generic[Result]):
    """A function that `kept` has decorated."""

    def __init__(self, function: Callable[..., Result], n_static: int, effort: Callable) -> None:
        functools.update_wrapper(self, function)
        self.function, self.n_static, self.effort = function, n_static, effort
        self.cache_clear()
        maps.ROOM.holders.add(self)
        register_backend_cache(self, function.__name__)  # for `jax.clear_caches`

    def cache_clear(self) -> None:
        """Let go of this function's programs in memory, and of no others."""
        # JAX keeps a program for as long as its function lives, so it is given a copy.
        copy = functools.wraps(self.function)(functools.partial(self.function))
        self._jitted = functools.cache(functools.partial(_jit, copy, self.n_static))
        self._by_call: dict[tuple, Executable | xla.Effort] = {}
        # By name, NumPy and JAX arrays share a program. Each entry is a wait for it.
        self._by_name: dict[str, Callable[[], Executable | None]] = {}

    def __call__(self, *arguments: Any) -> Result:
        forks.refuse_child()
        if is_tracing():  # only an outermost `jit` may have options
            return self._jitted(())(*arguments)
        leaves, key = self._keyed(arguments)
        if (found := self._by_call.get(key)) is None:
            found = self._find(arguments)
            _remembered(self._by_call, key, found)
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

    def prepare(self, *arguments: Any) -> Result | None:
        """Start to load or compile a call that is to come, and return the shapes of its result.

        They can stand for arguments in the next `prepare`, so several programs are made
        ready at once. It returns `None` if there is nothing to gain: the program is at hand,
        or cannot be kept.
        """
        if is_tracing() or self._keyed(arguments)[1] in self._by_call:
            return None
        place = self._place(arguments)
        if place is None or place.name in self._by_name:
            return None
        result: Any
        if (stored := _read(place)) is not None:
            result, types = jax.tree.structure(stored.hollow), stored.types
            future = _compilers().submit(_loaded, stored)
        else:
            lowered, result = self._lowered(arguments)
            types, future = _types(lowered), _compilers().submit(_compiled, lowered, result, place)
        _remembered(self._by_name, place.name, future.result)
        return result.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types
        )

    def _keyed(self, arguments: tuple) -> tuple[list, tuple]:
        leaves, structure = jax.tree_util.tree_flatten(arguments[self.n_static :])
        kinds = map(_kind, leaves)
        return leaves, (arguments[: self.n_static], structure, xla.call_settings(), *kinds)

    def _find(self, arguments: tuple) -> Executable | xla.Effort:
        """The executable, loaded or made and saved; or else the options for a plain `jit`."""
        maps.ROOM.make()
        if (place := self._place(arguments)) is None:
            return self.effort(*arguments)
        wait = self._by_name.pop(place.name, lambda: _loaded(_read(place)))
        found = wait() or _compiled(*self._lowered(arguments), place)
        _remembered(self._by_name, place.name, lambda: found)
        return found

    def _place(self, arguments: tuple) -> _Location | None:
        leaves, structure = jax.tree.flatten(arguments[self.n_static :])
        if (folder := store.folder()) is None or not _is_plain(leaves):
            return None
        types = [_spelled_type(jax.typeof(leaf)) for leaf in leaves]
        name = fingerprints.of(
            (self.function.__module__, self.function.__qualname__, self.effort(*arguments)),
            (arguments[: self.n_static], structure, types),
        )
        return None if name is None else _Location(folder, name)

    @collector.paused()
    def _lowered(self, arguments: tuple) -> tuple[jax.stages.Lowered, PyTreeDef]:
        """The function from leaves to leaves, and the structure of its result."""
        structure: Any
        leaves, structure = jax.tree.flatten(arguments[self.n_static :])
        found = []

        def flat(*leaves: object) -> list:
            result = self.function(*arguments[: self.n_static], *structure.unflatten(leaves))
            found.append(jax.tree.structure(result))
            return jax.tree.leaves(result)

        flat.__name__ = self.function.__name__
        if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            # What comes out of JAX's own cache serialises without its kernels, so make that miss.
            flat.__name__ += f"_{uuid.uuid4().hex}"
        # From the types alone: a result must not be tied to a device because these arguments were.
        types = [
            jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
            for kind in map(jax.typeof, leaves)
        ]
        options = xla.compiler_options(self.effort(*arguments))
        with _FOR_DISK(True):
            return jax.jit(flat, compiler_options=options).lower(*types), found[0]


def _jit(function: Callable, n_static: int, effort: xla.Effort) -> Callable:
    options = xla.compiler_options(effort)
    return jax.jit(function, static_argnums=range(n_static), compiler_options=options)


_spelled_type = functools.lru_cache(MOST_IN_MEMORY)(repr)


def _kind(leaf: Any) -> tuple:
    """All that a program assumes of an argument."""
    if (kind := type(leaf)) is np.ndarray:
        return leaf.shape, leaf.dtype
    if hasattr(kind, "aval") and not issubclass(kind, jax.core.Tracer):
        return leaf.aval, leaf.sharding
    return kind, jax.typeof(leaf), getattr(leaf, "sharding", None)


def _remembered(table: dict, key: object, value: object) -> None:
    if len(table) >= MOST_IN_MEMORY:
        table.clear()
    table[key] = value


def _is_plain(leaves: Sequence[object]) -> bool:
    """Whether this call runs on the default device, with nothing that needs `jit` to see it."""
    if not xla.TESTED or any(xla.call_settings()[1:]) or is_traced(leaves):
        return False
    if jax.process_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        return False
    default = jax.device_put(0).sharding
    return all(leaf.sharding == default for leaf in leaves if isinstance(leaf, jax.Array))


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(xla.CORES, 2), "jaxhmm-compiler")


def _compiled(lowered: jax.stages.Lowered, result: PyTreeDef, place: _Location) -> Executable:
    executable = Executable(lowered.compile(), result)
    _save(place, executable, _types(lowered))
    return executable


def _types(lowered: jax.stages.Lowered) -> list[tuple]:
    return [(out.shape, out.dtype, out.weak_type) for out in lowered.out_info]


def _save(place: _Location, executable: Executable, types: list[tuple]) -> None:
    # JAX refuses a program that calls back into Python, with an error of any kind.
    with contextlib.suppress(Exception):
        program, arguments, _ = serialize_executable.serialize(executable.compiled)
        hollow = executable.result.unflatten([0] * executable.result.num_leaves)
        survives = jax.tree.structure(pickle.loads(pickle.dumps(hollow))) == executable.result
        if survives and fingerprints.source_is_unchanged():
            store.write(*place, pickle.dumps(_Stored(program, arguments.num_leaves, hollow, types)))


def _read(place: _Location) -> _Stored | None:
    with contextlib.suppress(Exception):  # whatever the cause, compiling again mends it
        if (contents := store.read(*place)) is not None:
            return pickle.loads(contents)
    return None


def _loaded(stored: _Stored | None) -> Executable | None:
    if stored is None:
        return None
    program, n_arguments, hollow, _ = stored
    try:
        if b"lapack_" in program:
            _bind_lapack()
        results, result = jax.tree.flatten(hollow)
        in_tree, out_tree = map(jax.tree.structure, [((0,) * n_arguments, {}), results])
        compiled = serialize_executable.deserialize_and_load(
            program, in_tree, out_tree, execution_devices=jax.devices()[:1]
        )
    except Exception:  # likewise
        return None
    return Executable(compiled, result)


@functools.cache
def _bind_lapack() -> None:
    """jaxlib finds LAPACK's routines only when it lowers a call, and crashes without them."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
