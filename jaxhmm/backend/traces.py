"""Traced programs kept on disk, for a process that is too short to repay tracing them.

JAX's compilation cache is looked up by the traced program, so on its own it leaves every command
to trace its fit again, which takes longer than running it. Only the command line turns this on.
Like JAX's cache, the folder holds programs, so the command line uses only a private one.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxhmm.backend.atomic import replacing

folder: Path | None = None


def kept(n_static: int, effort: Callable = lambda *_: ()) -> Callable[[Callable], Callable]:
    """`xla.jit` as a decorator, reusing a trace in `folder` if set.

    The function must depend on nothing but its arguments and this package's source. Its static
    arguments must pickle, to the same bytes in every process.
    """
    import jax

    from jaxhmm.backend import xla

    def decorate(function: Callable) -> Callable:
        jitted = xla.jit(function, n_static, effort)
        loaded: dict[Any, Callable] = {}

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if folder is None:
                return jitted(*arguments)
            statics = arguments[:n_static]
            leaves, structure = jax.tree.flatten(arguments[n_static:])
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                return jitted(*arguments)
            types = tuple(repr(jax.typeof(leaf)) for leaf in leaves)
            key = (statics, structure, types, jax.dtypes.canonicalize_dtype(float).name)
            if key not in loaded:
                traced = functools.partial(_export, function, statics, structure, leaves)
                loaded[key] = _program(
                    folder,
                    (function.__module__, function.__name__, key),
                    traced,
                    effort(*arguments),
                )
            return loaded[key](leaves)

        return call

    return decorate


def _export(function: Callable, statics: tuple, structure: Any, leaves: list) -> tuple[bytes, Any]:
    """The function from leaves to leaves, and a hollow result: equinox's treedefs do not pickle."""
    import jax
    import jax.export

    found = []

    def flat(*leaves: Any) -> list:
        results, tree = jax.tree.flatten(function(*statics, *structure.unflatten(leaves)))
        found.append(jax.tree.unflatten(tree, [0] * len(results)))
        return results

    return bytes(jax.export.export(jax.jit(flat))(*leaves).serialize()), found[0]


class _ResultReader(pickle.Unpickler):
    """Builds plain values and this package's records, and can name nothing else to call."""

    def find_class(self, module: str, name: str) -> type:
        import equinox as eqx

        kind = getattr(sys.modules.get(module), name, None)
        ours = module.startswith("jaxhmm.") and getattr(kind, "__module__", None) == module
        if ours and isinstance(kind, type) and issubclass(kind, eqx.Module | tuple):
            return kind
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a result")


def _program(
    folder: Path, key: Any, trace: Callable[[], tuple[bytes, Any]], effort: Any
) -> Callable:
    import jax
    import jax.export

    from jaxhmm.backend import xla

    name = hashlib.sha256(_surroundings() + pickle.dumps(key)).hexdigest()
    path = folder / f"{name}.trace"
    try:
        serialised, hollow = _ResultReader(io.BytesIO(path.read_bytes())).load()
    except (OSError, EOFError, pickle.UnpicklingError):
        serialised, hollow = trace()
        with contextlib.suppress(OSError), replacing(path) as draft:
            draft.write_bytes(pickle.dumps((serialised, hollow)))
    program = xla.jit(jax.export.deserialize(serialised).call, 0, lambda *_: effort)
    tree = jax.tree.structure(hollow)
    return lambda leaves: jax.tree.unflatten(tree, program(*leaves))


@functools.cache
def _surroundings() -> bytes:
    """All else that a trace depends on: our source, the libraries under it, and JAX's settings."""
    from importlib.metadata import version

    import jax

    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [sys.version, jax.default_backend(), jax.device_count()]
    versions += [version(name) for name in ("jax", "jaxlib", "optax", "equinox", "numpy")]
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    return digest.digest() + repr((versions, settings)).encode()
