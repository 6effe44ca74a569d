"""A name for a compiled program that changes with everything that could change its answer."""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import re
import sys
import types
from importlib import metadata
from pathlib import Path

import jax

from jaxhmm.backend import xla
from jaxhmm.backend.cache import patches
from jaxhmm.backend.platform import device_memory

PACKAGE = str(Path(__file__).parents[2])
LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "blackjax", "numpy", "scipy", "ml_dtypes")
# The code of these is pinned by a version or by our source. Any other may change unseen.
_PINNED = {"jaxhmm", *LIBRARIES, "builtins", "collections", "copyreg", "functools", "_operator"}
_VARIABLES = ("JAXHMM_", "XLA_FLAGS", "LIBTPU_", "NVIDIA_TF32_", "PJRT_NPROC", "NPROC")
_HARMLESS = re.compile(r"_log_|logging|traceback|dump|cache|explain|one_pass", re.IGNORECASE)


def of(*parts: object) -> str | None:
    """The name of the program that `parts` specify here; `None` if a user's code may be in it."""
    if _SOURCE is None or not patches.ruled_out() or (specified := spelled(parts)) is None:
        return None
    settings = [*jax.config.values.items()]
    settings += [item for item in os.environ.items() if item[0].startswith(_VARIABLES)]
    chosen = sorted(repr(item) for item in settings if not _HARMLESS.search(item[0]))
    in_this_thread = re.sub(r" at 0x\w+", "", repr(xla.trace_settings()))
    surroundings = repr((_SOURCE, _machine(), chosen, in_this_thread, xla.flags_in_force()))
    return hashlib.sha256(surroundings.encode() + specified).hexdigest()


def spelled(value: object) -> bytes | None:
    """`value` as the same bytes in every process; `None` if it holds a user's class or function."""
    file = io.BytesIO()
    pickler = _Speller(file)
    pickler.fast = True  # no memo, which would tell equal objects from identical ones
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return file.getvalue()


class _Speller(pickle.Pickler):
    def persistent_id(self, value: object) -> list[bytes] | None:
        named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        module = (value if named else type(value)).__module__ or ""
        if module.partition(".")[0] not in _PINNED:
            raise pickle.PicklingError(f"{module} is not part of the library")
        if not isinstance(value, set | frozenset):
            return None
        # A set's order differs between processes. A member with no spelling fails to sort.
        return sorted([b"", *map(spelled, value)])  # type: ignore[list-item]


def _source() -> str | None:
    # With plain strings: every process pays for this, and `pathlib` would double it.
    found = (os.path.join(folder, name) for folder, _, names in os.walk(PACKAGE) for name in names)
    digest, paths = hashlib.sha256(), sorted(path for path in found if path.endswith(".py"))
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(path.removeprefix(PACKAGE)) + file.read())
    except OSError:
        return None
    return digest.hexdigest() if paths else None


# Read on import, so that it is the source of the code that runs.
_SOURCE = _source()


def source_is_unchanged() -> bool:
    """Whether the package is still as it was on import. If not, old and new may be mixed."""
    return _source() == _SOURCE


@functools.cache
def _machine() -> tuple:
    versions = [sys.version]
    for library in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            # What was imported may not be the first on the path, or may have been upgraded since.
            imported = getattr(sys.modules.get(library), "__version__", None)
            versions.append(f"{library} {imported or metadata.version(library)}")
    devices = [(each.device_kind, each.client.platform_version) for each in jax.devices()]
    return versions, devices, device_memory(), xla.CORES, platform.machine(), _processor()


def _processor() -> list[str]:
    """The CPU's model and features. Where they cannot be read, programs stay on this host."""
    found = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):  # the first core's
            if line.startswith(("model", "cpu family", "flags", "Features", "CPU part")):
                found.append(line)
    return found or [platform.node()]
