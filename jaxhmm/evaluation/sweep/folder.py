"""The folder in which a sweep keeps its finished batches."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

import jaxhmm
from jaxhmm.backend.atomic import replacing
from jaxhmm.inputs.messages import InputError, Message, Option

FORMAT = 1
MANIFEST, BATCHES = "sweep.json", "runs-*.safetensors"
ROWS, RESULT, CHECKSUM = "rows", "result.", "sha256"

Shapes = dict[str, jax.ShapeDtypeStruct]
Batch = tuple[np.ndarray, dict[str, np.ndarray]]
"""Some runs' places in the table, and their results."""


class SweepFolder:
    """`identity` says, part by part, which sweep this is. A folder with another is refused."""

    def __init__(self, path: str | os.PathLike, identity: dict[str, Any]) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(Option("out"), f" must be a folder, but {str(self.path)!r} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        versions = f"jaxhmm {jaxhmm.__version__} and JAX {jax.__version__}"
        manifest = {"format": FORMAT, "versions": versions, "identity": identity}
        if (self.path / MANIFEST).exists() or any(self.path.glob(BATCHES)):
            self._check(manifest)
        else:
            with replacing(self.path / MANIFEST) as draft:
                draft.write_text(json.dumps(manifest, indent=2), encoding="utf-8")

    def _check(self, manifest: dict[str, Any]) -> None:
        where = f"The folder {str(self.path)!r}"
        advice = Message("give another ", Option("out"), ", or empty this one.")
        try:
            saved = json.loads((self.path / MANIFEST).read_bytes())
            version, identity = saved["format"], dict(saved["identity"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"{where} has no readable {MANIFEST}; ", advice) from None
        if version != FORMAT:
            raise InputError(f"{where} was written by a newer jaxhmm; upgrade, or ", advice)
        for part, value in manifest["identity"].items():
            if identity.get(part) != value:
                same = saved.get("versions") == manifest["versions"]
                then = "" if same else f" (it was run with {saved.get('versions')})"
                raise InputError(f"{where} holds a sweep with a different {part}{then}; ", advice)

    def batches(self, expected: Callable[[np.ndarray], Shapes]) -> Iterator[Batch]:
        """The whole batches. A damaged one is deleted, so that its runs are done again.

        `expected(rows)` gives the shape and type of one run's results, or raises a `ValueError`.
        """
        for path in sorted(self.path.glob(BATCHES)):
            try:
                batch = _decoded(path.read_bytes(), expected)
            except (SafetensorError, KeyError, ValueError):
                path.unlink()
            else:
                yield batch

    def keep(self, rows: np.ndarray, results: dict[str, np.ndarray]) -> None:
        named = {RESULT + name: array for name, array in results.items()}
        arrays = {name: _storable(a) for name, a in (named | {ROWS: rows.astype("<i8")}).items()}
        arrays[CHECKSUM] = np.frombuffer(_digest({k: a.tobytes() for k, a in arrays.items()}), "u1")
        with replacing(self.path / BATCHES.replace("*", f"{rows[0]:010}")) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays))


def _storable(array: np.ndarray) -> np.ndarray:
    """A type that safetensors lacks for NumPy, such as bfloat16 or a complex one, goes as bytes."""
    array = np.ascontiguousarray(array)
    return array if array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 else array.view("u1")


def _digest(contents: dict[str, bytes]) -> bytes:
    parts = (name.encode() + hashlib.sha256(own).digest() for name, own in sorted(contents.items()))
    return hashlib.sha256(b"".join(parts)).digest()


def _decoded(data: bytes, expected: Callable[[np.ndarray], Shapes]) -> Batch:
    """Shapes and types come from the experiment, so the checksum covers only names and bytes."""
    contents = {name: tensor["data"] for name, tensor in safetensors.deserialize(data)}
    checksum = contents.pop(CHECKSUM, None)  # version 0.1 wrote none
    if checksum not in (None, _digest(contents)):
        raise ValueError("The checksum differs.")
    rows = np.frombuffer(contents.pop(ROWS), "<i8")
    results = {
        name: np.frombuffer(contents.pop(RESULT + name), own.dtype).reshape(len(rows), *own.shape)
        for name, own in expected(rows).items()
    }
    if contents:
        raise ValueError("There are other results.")
    return rows, results
