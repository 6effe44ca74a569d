"""Models and states as safetensors files: arrays, and a JSON tree that says where they belong."""

import dataclasses
import hashlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxhmm.backend.atomic import replacing
from jaxhmm.backend.numerics import cast_floats
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import Block, assemble, check_all
from jaxhmm.core.results import Fit, State
from jaxhmm.emissions import registry
from jaxhmm.inputs.messages import Notice

FORMAT_VERSION = 1
# The only modules that loading imports. A file names classes, never modules.
BLOCK_MODULES = (
    "chains.markov",
    "chains.covariate",
    "chains.durations",
    "inference.exact.model",
    *registry.modules(),
    "inference.kernel.model",
    "inference.kalman.model",
    "systems.structures",
    "inference.particle.model",
    "inference.tempered",
    "fitting.bayes.report",
)
# What earlier releases called things: old class name to new and, by new class name, old field
# name to new.
RENAMED_BLOCKS: dict[str, str] = {
    "Pilots": "FilterBank",
}
RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "FilterBank": {"moves": "transitions", "record": "log_weights", "position": "probs"},
    "LaggedBelief": {"log_laws": "log_filtered"},
}


def save(path: str | os.PathLike, item: Model | State | Fit, metadata: dict | None = None) -> None:
    """Write a model or a state to a file, which appears whole or not at all.

    Args:
        path: The file. One that exists is replaced.
        item: A model, a state or the result of `fit_bayes`. Of any other fit, pass its `.model`.
        metadata: Anything that JSON can hold, to keep beside it.

    Examples:
        >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
        >>> jh.save("two.model", model)
        >>> jh.load("two.model").n_regimes
        2
    """
    if not _can_be_saved(item):
        advice = "; pass its `.model`" if hasattr(item, "model") else ""
        raise ValueError(f"`save` takes a model or a state, not a {type(item).__name__}{advice}.")
    arrays: dict[str, np.ndarray] = {}
    contents = json.dumps({"item": _encode(item, "", arrays), "metadata": metadata or {}})
    header = {
        "format": "jaxhmm",
        "version": str(FORMAT_VERSION),
        "contents": contents,
        "sha256": _digest(contents, arrays),
    }
    with replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, header))


def load(path: str | os.PathLike, like: Block | None = None) -> Model | State | Fit:
    """Read a model or a state, in JAX's precision. Loading runs no code from the file.

    Args:
        path: A file that `save` wrote, in this release or an earlier one.
        like: For a model with your own `Emission`: a model or an emission of the same structure.

    Raises:
        ValueError: The file is damaged, is not jaxhmm's, or is from a later release.
    """
    return load_with_metadata(path, like)[0]


def load_with_metadata(path: str | os.PathLike, like: Any = None) -> tuple[Any, dict]:
    """As `load`, and also return the `metadata` that was saved."""
    name = repr(os.fspath(path))
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {name}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            ours = header.get("format") == "jaxhmm"
            arrays = {key: file.get_tensor(key) for key in (file.keys() if ours else ())}
    except (safetensors.SafetensorError, TypeError, AttributeError):
        raise ValueError(f"{name} is not a jaxhmm file, or it is cut short.") from None
    if not ours:
        raise ValueError(f"{name} is a safetensors file, but jaxhmm did not write it.")
    if header.get("version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{name} has format version {header.get('version')}, newer than this jaxhmm reads "
            f"({FORMAT_VERSION}); upgrade jaxhmm."
        )
    if header.get("sha256") != _digest(header.get("contents", ""), arrays):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum.")
    try:
        contents = json.loads(header["contents"])
        item = _Decoder(arrays, like).decode(contents["item"])
        if not _can_be_saved(item):
            raise ValueError("it holds neither a model nor a state.")
        if not isinstance(item, State):
            eqx.filter_eval_shape(_check_structure, item.model if isinstance(item, Fit) else item)
        return item, contents["metadata"]
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise ValueError(f"Cannot load {name}: {error}") from None


def _can_be_saved(item: object) -> bool:
    is_whole_fit = isinstance(item, Fit) and getattr(item, "can_be_saved", False)
    return is_whole_fit or isinstance(item, Model | State)


def _check_structure(model: Model) -> None:
    """The constructors' checks of shapes. Values pass: a batch may hold a fit that failed."""
    for _ in model.batch_shape:
        model = jax.tree.map(lambda leaf: leaf[0] if eqx.is_array(leaf) else leaf, model)
    for block in (*vars(model).values(), model):
        if isinstance(block, Block) and _is_ours(type(block)):
            check_all(block)


def _digest(contents: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(contents.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("jaxhmm.")


def _encode(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    def each(items: Any) -> dict[str, Any]:
        return {key: _encode(value, f"{path}.{key}", arrays) for key, value in items}

    if node is None or type(node) in (bool, int, float, str, Notice):
        return node
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        arrays[path[1:]] = np.array(node, order="C")
        return {"array": path[1:]}
    if type(node) is tuple:
        return list(each(enumerate(node)).values())
    if type(node) is dict:
        return {"dict": each(node.items())}
    if isinstance(node, Block) and _is_ours(type(node)):
        fields = ((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
        return {"block": type(node).__name__, "fields": each(fields)}
    if _is_ours(type(node)):
        raise TypeError(f"{type(node).__name__} is not a Block, so it cannot be saved.")
    leaves = each(enumerate(_numeric_leaves(node)))
    return {"custom": type(node).__name__, "leaves": list(leaves.values())}


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)


def _numeric_leaves(node: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(node) if _is_numeric(leaf)]


def _block_named(name: str) -> type:
    # Most files need few of the modules, and each import makes the command line wait.
    for module in BLOCK_MODULES:
        importlib.import_module(f"jaxhmm.{module}")
        pending: list[type] = [Block]
        while pending:
            kind = pending.pop()
            if kind.__name__ == name and _is_ours(kind):
                return kind
            pending += kind.__subclasses__()
    raise ValueError(f"it holds a {name}, which this jaxhmm does not know; upgrade jaxhmm.")


@dataclasses.dataclass
class _Decoder:
    arrays: dict[str, np.ndarray]
    like: Any
    # A user's blocks with more leading axes than `like`, until their model accounts for them.
    batched: list[tuple[str, tuple[int, ...]]] = dataclasses.field(default_factory=list)

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return jax.device_put(cast_floats(self.arrays[node["array"]]))
        if "dict" in node:
            return {key: self.decode(value) for key, value in node["dict"].items()}
        if "custom" in node:
            return self.custom(node["custom"], list(map(self.decode, node["leaves"])))
        return self.block(
            _block_named(RENAMED_BLOCKS.get(node["block"]) or node["block"]), node["fields"]
        )

    def block(self, kind: type, saved: dict[str, Any]) -> Any:
        fields = dataclasses.fields(kind)
        # A field added since the file was written takes its default.
        values = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        renamed = RENAMED_FIELDS.get(kind.__name__, {})
        values |= {renamed.get(name, name): self.decode(value) for name, value in saved.items()}
        if values.keys() != {field.name for field in fields}:
            raise ValueError(f"its {kind.__name__} has other fields than this jaxhmm expects.")
        block = assemble(kind, values)
        while isinstance(block, Model | State) and self.batched:
            name, batch = self.batched.pop()
            if batch != getattr(block, "batch_shape", None):
                raise ValueError(f"its {name} has other shapes than the one in `like`.")
        return block

    def custom(self, name: str, saved: list[Any]) -> Any:
        def matches(node: Any) -> bool:
            return type(node).__name__ == name

        found = [node for node in jax.tree.leaves(self.like, is_leaf=matches) if matches(node)]
        if not found:
            raise ValueError(f"it holds your own {name}; pass a model that has one as `like=`.")
        given = _numeric_leaves(found[0])
        extra = (np.shape(a)[: np.ndim(a) - np.ndim(b)] for a, b in zip(saved, given, strict=False))
        batch = max(extra, key=len, default=())
        expected = [(batch if eqx.is_array(leaf) else ()) + np.shape(leaf) for leaf in given]
        if expected != list(map(np.shape, saved)):
            raise ValueError(f"its {name} has other shapes than the one in `like`.")
        self.batched += [(name, batch)] * bool(batch)
        values = iter(saved)
        return jax.tree.map(lambda leaf: next(values) if _is_numeric(leaf) else leaf, found[0])
