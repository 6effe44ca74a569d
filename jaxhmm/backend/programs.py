"""What can be read off a user's traced function: a digest of its work, and the memory it needs."""

import enum
import hashlib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxhmm.backend.cache import maps
from jaxhmm.backend.deferred import expanded

Built = TypeVar("Built")

REMEMBERED = 32


class _Built:
    """What `Program.reused` has built, the most recently used last."""

    def __init__(self) -> None:
        self.by_key: dict[tuple, Any] = {}
        maps.ROOM.holders.add(self)

    def cache_clear(self) -> None:
        self.by_key.clear()


_BUILT = _Built()


class Program:
    """A traced function.

    `digest` is a hash of how the results follow from the arguments and from the data that is
    closed over. It is the same in every process. Names, the order of independent operations and
    work that no result depends on, such as a debugging print, do not change it.
    """

    def __init__(self, traced: ClosedJaxpr) -> None:
        digests = _Digests()
        self.digest = digests.of(traced).hex()
        self.calls_back = digests.calls_back
        self.peak_bytes = _peak_bytes(traced.jaxpr, {})

    def reused(self, build: Callable[[], Built], *identity: Any) -> Built:
        """`build()`, or what it gave for the same program and the same `identity` before.

        `jax.jit` alone would keep the data that a function saw first, even once it has changed.
        """
        maps.ROOM.make()
        key, known = (self.digest, *identity), _BUILT.by_key
        try:
            hash(key)
        except TypeError:
            return build()
        if self.calls_back:
            return build()
        known[key] = built = known.pop(key, None) or build()
        if len(known) > REMEMBERED:
            del known[next(iter(known))]
        return built


def _hashed(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


class _Digests:
    def __init__(self) -> None:
        self.known: dict[int, bytes] = {}  # a function that is called often is one object
        self.calls_back = False  # to Python, whose work no digest can see

    def of(self, value: Any) -> bytes:
        if isinstance(value, ClosedJaxpr):
            return self._program(value.jaxpr, value.consts)
        if isinstance(value, Jaxpr):
            return self._program(value, [None] * len(value.constvars))
        if isinstance(value, tuple | list):
            return _hashed(map(self.of, value))
        if isinstance(value, str | int | float | enum.Enum | np.dtype | type):
            return str(value).encode()
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if hasattr(value, "__array__"):
            return np.asarray(value).tobytes()
        return b""  # a layout, a sharding or a Python function, whose text may hold an address

    def _program(self, jaxpr: Jaxpr, constants: Any) -> bytes:
        if not jaxpr.constvars and id(jaxpr) in self.known:
            return self.known[id(jaxpr)]
        found = {variable: self.of(place) for place, variable in enumerate(jaxpr.invars)}
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            found[variable] = _hashed([self.of(constant)])

        def read(atom: Any) -> bytes:
            source = _hashed([self.of(atom.val)]) if isinstance(atom, Literal) else found[atom]
            kind = [str(getattr(atom.aval, name, "")) for name in ("dtype", "shape")]
            return source + "".join(kind).encode()

        for equation in jaxpr.eqns:
            given = expanded(equation)
            self.calls_back |= "callback" in given
            options = [value for name, value in sorted(given.items()) if name != "name"]
            work = _hashed(
                [self.of([equation.primitive.name, options]), *map(read, equation.invars)]
            )
            found |= {out: work + self.of(place) for place, out in enumerate(equation.outvars)}
        self.known[id(jaxpr)] = _hashed(map(read, jaxpr.outvars))
        return self.known[id(jaxpr)]


def _peak_bytes(jaxpr: Jaxpr, known: dict[int, int]) -> int:
    """The most memory that the intermediate values take at once, if none is fused away."""
    if id(jaxpr) in known:
        return known[id(jaxpr)]
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    given = {*jaxpr.invars, *jaxpr.constvars}
    peak = held = sum(map(_bytes, live - given))
    for equation in reversed(jaxpr.eqns):
        read = {atom for atom in equation.invars if not isinstance(atom, Literal)}
        held += sum(map(_bytes, read - live - given))
        inner = [_peak_bytes(each, known) for each in jaxprs_in_params(expanded(equation))]
        peak = max(peak, held + max(inner, default=0))
        held -= sum(_bytes(out) for out in equation.outvars if out in live)
        live |= read
    known[id(jaxpr)] = peak
    return peak


def _bytes(variable: Any) -> int:
    kind = variable.aval
    return math.prod(kind.shape) * kind.dtype.itemsize if hasattr(kind, "dtype") else 0
