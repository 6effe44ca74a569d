"""The folder in which a sweep keeps its finished batches."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

import jaxhmm
from jaxhmm.backend.atomic import replacing

FORMAT = 1
MANIFEST, BATCHES = "sweep.json", "runs-*.safetensors"
ROWS, RESULT = "rows", "result."

Batch = tuple[np.ndarray, dict[str, np.ndarray]]
"""Some runs' places in the table, and their results."""


class Folder:
    """`identity` says, part by part, which sweep this is. A folder with another is refused."""

    def __init__(self, path: str | os.PathLike, identity: dict[str, Any]) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"`out` must be a folder, but {str(self.path)!r} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        versions = f"jaxhmm {jaxhmm.__version__} and JAX {jax.__version__}"
        manifest = {"format": FORMAT, "versions": versions, "identity": identity}
        if (self.path / MANIFEST).exists() or any(self.path.glob(BATCHES)):
            self._check(manifest)
        else:
            with replacing(self.path / MANIFEST) as draft:
                draft.write_text(json.dumps(manifest, indent=2), encoding="utf-8")

    def _check(self, manifest: dict[str, Any]) -> None:
        where, advice = f"The folder {str(self.path)!r}", "give another `out`, or empty this one."
        try:
            saved = json.loads((self.path / MANIFEST).read_bytes())
            version, identity = saved["format"], dict(saved["identity"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise ValueError(f"{where} has no readable {MANIFEST}; {advice}") from None
        if version != FORMAT:
            raise ValueError(f"{where} was written by a newer jaxhmm; upgrade, or {advice}")
        for part, value in manifest["identity"].items():
            if identity.get(part) != value:
                same = saved.get("versions") == manifest["versions"]
                then = "" if same else f" (it was run with {saved.get('versions')})"
                raise ValueError(f"{where} holds a sweep with a different {part}{then}; {advice}")

    def batches(self) -> Iterator[Batch]:
        for path in sorted(self.path.glob(BATCHES)):
            try:
                arrays = safetensors.numpy.load(path.read_bytes())
                rows = arrays.pop(ROWS)
            except (SafetensorError, KeyError):
                raise ValueError(
                    f"{str(path)!r} is damaged; delete it, and its runs will be done again."
                ) from None
            yield rows, {name.removeprefix(RESULT): array for name, array in arrays.items()}

    def keep(self, rows: np.ndarray, results: dict[str, np.ndarray]) -> None:
        arrays = {ROWS: rows} | {RESULT + name: array for name, array in results.items()}
        data = safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})
        with replacing(self.path / BATCHES.replace("*", f"{rows[0]:010}")) as draft:
            draft.write_bytes(data)
