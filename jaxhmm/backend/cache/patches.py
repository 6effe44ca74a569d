"""Whether the code in memory is still the code of the files, which is what names a stored program.

Each of the library's modules is recorded as its import ends: its names, its classes' members, its
functions' code and defaults, and its tables. This module imports nothing heavy, so it can go first.
"""

import contextvars
import functools
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

PACKAGE = "jaxhmm"
# These come before the first record, or only handle finished programs.
_UNWATCHED = (f"{PACKAGE}.backend.cache", f"{PACKAGE}.backend.collector")
# Where the library's maths gets its operations.
NAMESPACES = (
    "jax",
    "jax.lax",
    "jax.nn",
    "jax.numpy",
    "jax.numpy.linalg",
    "jax.random",
    "jax.scipy.linalg",
    "jax.scipy.special",
    "math",
    "numpy",
    "numpy.linalg",
    "scipy.special",
)
_MAKERS = {"builtins", "contextlib", "functools", "typing", "jaxlib", "ml_dtypes"}
_MAKERS |= {name.partition(".")[0] for name in NAMESPACES}
_IMPORTING = contextvars.ContextVar("importing", default=False)
_behaviour = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class _Record:
    """One module as it was."""

    def __init__(self, module: ModuleType) -> None:
        self.name, self.is_ours = module.__name__, module.__name__.startswith(PACKAGE)
        self.mappings: list[Mapping] = []
        self.copies: list[dict] = []
        self.functions: list[FunctionType] = []
        self.contents: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._add_mapping(vars(module), deep=self.is_ours)
        self.behaviours = list(map(_behaviour, self.functions))

    def holds(self) -> bool:
        try:
            return (
                (self.mappings == self.copies or self._differs_harmlessly())
                and list(map(_behaviour, self.functions)) == self.behaviours
                and all(_contents(live) == old for live, old in self.contents)
            )
        except (ValueError, TypeError):  # an array was compared with what took its place
            return False

    def _differs_harmlessly(self) -> bool:
        """Python adds submodules, and notes like `__slotnames__`. We call no new name of others."""
        if not self.is_ours:
            return self.copies[0].items() <= self.mappings[0].items()
        for live, copy in zip(self.mappings, self.copies, strict=True):
            for name in live.keys() - copy.keys():
                is_note = _is_pythons(name) and not callable(live[name])
                if is_note or isinstance(live[name], ModuleType):
                    copy[name] = live[name]
        return self.mappings == self.copies

    def _add_mapping(self, live: Mapping, deep: bool = True) -> None:
        self.mappings.append(live)
        self.copies.append(old := dict(live))
        for name, value in old.items() if deep else ():
            if type(value) is FunctionType or not _is_pythons(name):
                self._add(value)

    def _add(self, value: Any) -> None:
        if (kind := type(value)) is FunctionType:
            self.functions.append(value)
            if value.__kwdefaults__:
                self._add_mapping(value.__kwdefaults__, deep=False)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, type):
                if value.__module__ == self.name:
                    self._add_mapping(vars(value))
            elif kind is dict and value:  # an empty one is for what the process finds out
                self._add_mapping(value)
            elif (kind in (list, set) and value) or kind.__name__ == "ndarray":
                self.contents.append((value, _contents(value)))
            elif kind is tuple:
                for part in value:
                    self._add(part)
            elif kind is property:
                self._add(value.fget)
            elif kind in (classmethod, staticmethod):
                self._add(value.__func__)


def _is_pythons(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__")


def _contents(value: Any) -> Any:
    return value.tobytes() if hasattr(value, "tobytes") else value.copy()


def _is_foreign(value: Any) -> bool:
    """Whether a member of a namespace was put there by somebody else."""
    if type(value) is FunctionType:  # `functools.wraps` disguises its `__module__`
        home = value.__globals__.get("__name__")
    elif type(value) is functools.partial:
        return _is_foreign(value.func)
    else:
        home = getattr(value, "__module__", None) if callable(value) else None
    return isinstance(home, str) and home.partition(".")[0] not in _MAKERS


_RECORDS: dict[str, _Record] = {}
_patched: list[str] = []  # the modules in which a change was first seen


def ruled_out() -> bool:
    """Whether nothing has been replaced. A no is final, since copies of a patch may live on."""
    _look()
    return not _patched and _all_are_recorded()


def _look() -> None:
    if not _patched:
        _patched.extend(_changed())


def _changed() -> list[str]:
    for name in NAMESPACES:  # these may have been patched before the library was imported
        if name not in _RECORDS and _is_imported(module := sys.modules.get(name)):
            if any(map(_is_foreign, list(vars(module).values()))):
                return [name]
            _RECORDS[name] = _Record(module)  # type: ignore[arg-type]
    return [name for name, record in list(_RECORDS.items()) if not record.holds()]


def _is_imported(module: ModuleType | None) -> bool:
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _all_are_recorded() -> bool:
    """A module that another import hook has loaded, and perhaps rewritten, has no record."""
    own = (name for name in list(sys.modules) if name.startswith(f"{PACKAGE}."))
    return all(
        name in _RECORDS
        or name == f"{PACKAGE}.backend"
        or name.startswith(_UNWATCHED)
        or not _is_imported(sys.modules.get(name))
        for name in own
    )


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        outermost, token = not _IMPORTING.get(), _IMPORTING.set(True)
        try:
            super().exec_module(module)
        finally:
            _IMPORTING.reset(token)
        _RECORDS.setdefault(module.__name__, _Record(module))  # a reload counts as a change
        if outermost:  # `from ... import` copies a patch, which then outlasts its removal
            _look()


class _Finder:
    """Finds the library's modules as Python would, and has each one recorded."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        if not name.startswith(f"{PACKAGE}.") or name.startswith(_UNWATCHED):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def watch() -> None:
    """Record the library's modules from now on. Other import hooks keep their precedence."""
    if PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
