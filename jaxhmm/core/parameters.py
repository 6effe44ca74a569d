"""Blocks, and the fields on which they declare their parameters."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, dataclass_transform, get_args

import equinox as eqx
import jax
import numpy as np

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.core.constraints import Constraint, real

LARGEST_PRINTED = 64


Role = Literal["level", "scale", "slope", "lag"]


def parameter(
    constraint: Constraint = real,
    *,
    role: Role | None = None,
    shared: bool = False,
    trainable: bool = True,
    default: Any = dataclasses.MISSING,
    kw_only: bool = False,
) -> Any:
    """Declare a field of a block that holds a float array, or `None`.

    Args:
        constraint: The set that its values stay in, such as `jh.positive`.
        role: What it does, for `switching=`: a `"level"`, a `"scale"` of the noise, a `"slope"`
            on the regressors (its last axis) or a coefficient of a `"lag"`. By default a positive
            parameter is a scale, and any other is a level.
        shared: Whether all regimes share it, so that it has no axis of regimes.
        trainable: Whether fits and `tune` move it. `tune` still does if it is named.
        default: Its value if the constructor is given none.
        kw_only: Whether the constructor takes it by name only.

    Returns:
        A dataclass field.
    """
    if role not in (None, *get_args(Role)):
        raise ValueError(f"`role` is {role!r}, but must be one of {get_args(Role)}.")

    def convert(value: Any) -> Any:
        try:
            return None if value is None else to_float_array(value)
        except (ValueError, TypeError) as error:
            raise ValueError(f"A parameter must be a regular array of numbers: {error}") from None

    metadata = {"constraint": constraint, "role": role, "shared": shared, "trainable": trainable}
    return eqx.field(converter=convert, metadata=metadata, default=default, kw_only=kw_only)


def static(**field: Any) -> Any:
    """Declare a size, a name or an option: part of the structure, not a leaf."""
    return eqx.field(static=True, converter=_hashable, **field)


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


class derived:
    """Like `property`, but a subclass may replace it with a field."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.compute(instance)


@dataclass_transform(field_specifiers=(parameter, static, eqx.field))
class Block(eqx.Module):
    """A frozen pytree that checks its parameters, prints them, and can be saved."""

    # equinox would wrap each method in a new module. That is slower than filtering a row, and it
    # does not hash, so `jax.jit(model.filter)` would fail.
    __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Or the dataclass machinery would give each subclass a repr with no values.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "constraint" in field.metadata and value is not None and not is_traced(value):
                field.metadata["constraint"].check(field.name, np.asarray(value))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Nothing is converted or checked.

        Args:
            **changes: The new values, by field.
        """
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if unknown := changes.keys() - values.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return assemble(type(self), values | changes)

    def refreshed(self) -> Self:
        """This block with anything that it caches brought up to date with its parameters."""
        return self

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        parts = [f"{name}={_show(value)}" for name, value in values.items() if value is not None]
        line = f"{type(self).__name__}({', '.join(parts)})"
        if len(line) <= 80 and "\n" not in line:
            return line
        body = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
        return f"{type(self).__name__}({body}\n)"


def _definer(kind: type, name: str) -> type:
    return next((each for each in kind.__mro__ if name in vars(each)), object)


def is_users(kind: type, name: str) -> bool:
    """Whether a class from outside this package gives `kind` its member `name`."""
    return _definer(kind, name).__module__.partition(".")[0] not in ("jaxhmm", "builtins")


def is_newer(kind: type, name: str, other: str) -> bool:
    """Whether a more derived class gives `kind` its member `name` than gives it `other`."""
    return kind.__mro__.index(_definer(kind, name)) < kind.__mro__.index(_definer(kind, other))


def disinherit(kind: type, base: type, replaced: Iterable[str], derived: Iterable[str]) -> None:
    """If a user's class has `replaced` a member, drop the built-in ones `derived` from the old one.

    Python does the same to `__hash__` when `__eq__` is replaced. Each reverts to the default in
    `base` or, if there is none, refuses.
    """
    changed = [name for name in replaced if is_users(kind, name)]
    for name in derived:
        causes = [each for each in changed if is_newer(kind, each, name)]
        if causes and not is_users(kind, name) and _definer(kind, name) not in base.__mro__:
            setattr(kind, name, inspect.getattr_static(base, name, _refusal(name, causes[0])))


def _refusal(name: str, cause: str) -> property:
    def refuse(block: Block) -> None:
        raise AttributeError(f"{type(block).__name__} replaces `{cause}`, so it has no `{name}`.")

    return property(refuse)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer, or an error that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_shape(name: str, value: Any, meaning: str, *allowed: tuple[int, ...]) -> None:
    """Refuse a parameter that is given with none of the `allowed` shapes."""
    if value is not None and value.shape not in allowed:
        shapes = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"`{name}` has shape {value.shape}, but must be {shapes}: {meaning}.")


def check_all(block: Block) -> None:
    """Run the checks of a constructor on a block that was made without one."""
    for kind in type(block).__mro__:
        if "__check_init__" in vars(kind):
            kind.__check_init__(block)  # type: ignore[attr-defined]


def assemble(kind: type[Any], values: dict[str, Any]) -> Any:
    """Make a block straight from its fields, as unflattening a pytree does."""
    block = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(block, name, value)
    return block


def _show(value: Any) -> str:
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value) if isinstance(value, Block) else eqx.tree_pformat(value)
    if is_traced(value) or value.size > LARGEST_PRINTED:
        return f"<{value.dtype} array of shape {value.shape}>"
    digits: Any = {"float_kind": "{:.5g}".format}
    text = np.array2string(np.asarray(value), separator=", ", formatter=digits)
    return " ".join(text.split())
