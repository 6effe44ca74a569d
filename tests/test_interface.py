"""What `help()` and an editor show of the public names is complete, and its examples run."""

import ast
import collections
import doctest
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import pytest

import jaxhmm as jh

PACKAGE = Path(jh.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}


def is_ours(item):
    return str(getattr(item, "__module__", "")).startswith("jaxhmm")


def public_items():
    """The exported functions and classes, and the classes that the functions return."""
    found = {}
    for name in jh.__all__:
        item = getattr(jh, name)
        if inspect.ismodule(item):
            names = getattr(item, "__all__", None) or [
                each
                for each, value in vars(item).items()
                if getattr(value, "__module__", "") == item.__name__ and not each.startswith("_")
            ]
            found |= {f"{name}.{each}": getattr(item, each) for each in names}
        else:
            found[name] = item
    for item in list(found.values()):
        result = getattr(item, "__annotations__", {}).get("return")
        for kind in (result, *getattr(result, "__args__", ())):
            if inspect.isclass(kind) and is_ours(kind) and kind not in found.values():
                found[kind.__name__] = kind
    usable = inspect.isclass, inspect.isfunction
    return {name: item for name, item in found.items() if any(test(item) for test in usable)}


PUBLIC = public_items()


def described(*docstrings):
    """The names that have an entry under `Args:` or `Attributes:`."""
    text = "\n".join(inspect.cleandoc(each or "") + "\n" for each in docstrings)
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n|\n)+)", text, re.MULTILINE)
    return set(re.findall(r"^    \**(\w+)(?: \(.*\))?: *\n? *\S", "".join(sections), re.MULTILINE))


def gaps_in(function, docstring):
    signature = inspect.signature(function)
    if not docstring:
        yield "has no docstring"
    # Like `dataclasses.field`, it must pass for a value of the field's own type.
    is_field = function is jh.parameter
    if signature.return_annotation in (signature.empty, Any) and not is_field:
        yield "has no return type"
    for name, parameter in signature.parameters.items():
        if name in ("self", "cls"):
            continue
        vague = parameter.annotation is Any and name in ("y", "inputs")
        if vague or parameter.annotation is parameter.empty:
            yield f"gives `{name}` no type"
        if name not in described(docstring):
            yield f"does not describe `{name}`"


def gaps_in_class(kind):
    bases = [base for base in kind.__mro__ if is_ours(base)]
    fields = {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "_fields", ())}
    if inspect.isfunction(kind.__init__) and is_ours(kind.__init__):
        fields = set(inspect.signature(kind.__init__).parameters) - {"self"}
    for name in sorted(fields - described(*(base.__doc__ for base in bases))):
        yield f"{kind.__name__} does not describe `{name}`"
    for name in sorted({name for base in bases for name in vars(base) if name[0] != "_"}):
        versions = [vars(base)[name] for base in bases if name in vars(base)]
        versions = [getattr(each, "__func__", each) for each in versions]
        if inspect.isfunction(versions[0]) and is_ours(versions[0]):
            docstring = next((each.__doc__ for each in versions if each.__doc__), None)
            for gap in gaps_in(versions[0], docstring):
                yield f"{versions[0].__qualname__} {gap}"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_types_and_describes_every_argument(name):
    item = PUBLIC[name]
    gaps = gaps_in_class(item) if inspect.isclass(item) else gaps_in(item, item.__doc__)
    assert not (found := list(gaps)), "\n".join(found)


def test_the_check_of_a_signature_can_fail():
    def verb(y: Any, rows, key: int) -> Any:
        """Do it.

        Args:
            y: A series.
            key:
        """

    assert list(gaps_in(verb, verb.__doc__)) == [
        "has no return type",
        "gives `y` no type",
        "gives `rows` no type",
        "does not describe `rows`",
        "does not describe `key`",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("module", [name for name, text in SOURCES.items() if ">>> " in text])
def test_the_examples_in_docstrings_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(
        importlib.import_module(module.removesuffix(".__init__")),
        globs={"jh": jh, "jax": jax, "jnp": jax.numpy, "np": np, "pd": pd},
        optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS,
    )
    assert results.attempted and not results.failed


def test_a_class_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for module, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    repeated = [f"{name}: {', '.join(found)}" for name, found in homes.items() if len(found) > 1]
    assert not repeated, "\n".join(repeated)
