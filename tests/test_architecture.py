"""Imports point one way, and the public names are all there."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxhmm as jh

PACKAGE = Path(jh.__file__).parent
# A part imports only from those before it.
LAYERS = "backend inputs core chains emissions systems inference significance metrics fitting"
LAYERS = [*LAYERS.split(), "evaluation", "storage", "plot", "datasets", "cli", "__main__"]
# Within `inference`, a part imports only from earlier groups. So no engine imports another.
SHARED = ("edges", "partial_rows", "predictive", "rounding")
INFERENCE = [SHARED, ("exact", "kalman", "kernel", "particle"), ("tempered",)]


def imported_parts(path, package="jaxhmm"):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                if name.startswith(f"{package}.") and not name.startswith(f"{package}.__"):
                    yield name.removeprefix(f"{package}.").split(".")[0]


def test_imports_point_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(imported_parts(path)) <= set(LAYERS[: LAYERS.index(own) + 1]), path


def test_no_engine_imports_another():
    folder, rank = PACKAGE / "inference", {p: i for i, group in enumerate(INFERENCE) for p in group}
    for path in set(folder.rglob("*.py")) - {folder / "__init__.py"}:
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        assert own in rank, f"give {own} a place in INFERENCE"
        for other in set(imported_parts(path, "jaxhmm.inference")) - {own}:
            assert rank[other] < rank[own], f"{path} imports {other}"


def test_no_folder_is_crowded():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
    for folder in PACKAGE.rglob("*/"):
        assert len(list(folder.glob("*.py"))) <= 18, folder


def test_every_public_name_loads_is_typed_and_is_in_the_manual():
    tree = ast.parse((PACKAGE / "__init__.py").read_text("utf-8"))
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert typed == set(jh.__all__)
    manual = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    for name in jh.__all__:
        assert getattr(jh, name).__doc__ or name in ("simplex", "positive", "positive_definite")
        assert f"`{name}`" in manual or f"::: jaxhmm.{name}\n" in manual, name
    with pytest.raises(AttributeError, match="no attribute 'fit_hm'"):
        jh.fit_hm  # noqa: B018


@pytest.mark.parametrize("frozen", [False, True])
def test_importing_the_library_leaves_the_collector_as_it_was(frozen):
    script = f"""
import gc, jaxhmm
if {frozen}:
    gc.freeze()
before = gc.isenabled(), gc.get_freeze_count() > 1000
jaxhmm.InputError
assert (gc.isenabled(), gc.get_freeze_count() > 1000) == before == (True, {frozen})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_the_library_changes_no_setting_of_jax():
    script = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import jaxhmm
for name in jaxhmm.__all__:
    getattr(jaxhmm, name)
assert os.environ == before[0]
assert all(jax.config.values[name] == value for name, value in before[1].items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
