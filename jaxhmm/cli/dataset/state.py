"""What a filter remembers of each sequence between pieces of a stream, and between runs."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhmm.cli.dataset.data import TimeAxis
from jaxhmm.cli.dataset.overlap import Checksum, SeenRows, comparable
from jaxhmm.cli.dataset.recipe import Recipe
from jaxhmm.cli.dataset.saved import SavedModel, stack
from jaxhmm.cli.dataset.transforms import Past
from jaxhmm.cli.files.names import fold

if TYPE_CHECKING:
    from jaxhmm.core.results import State


@dataclass(frozen=True)
class Bookmark:
    """Where one sequence has got to."""

    state: "State"
    past: Past
    seen: SeenRows
    axis: TimeAxis | None


@dataclass(frozen=True)
class StateFile:
    """One state with a leading axis of sequences. The names of the fields are a file format."""

    recipe: Recipe  # the model's, with the columns and spellings of the files seen
    bookmarks: dict[str, Bookmark] = field(default_factory=dict)

    def save(self, path: Path, saved: SavedModel) -> None:
        from jaxhmm.storage import save

        metadata = {
            "model": _fingerprint(saved),
            "sequences": [_entry(*item) for item in self.bookmarks.items()],
            "habits": self.recipe.habits,
            "signals": self.recipe.signals,
            "sequence": self.recipe.sequence,
        }
        save(path, stack([own.state for own in self.bookmarks.values()]), metadata)

    @classmethod
    def load(cls, path: Path | None, saved: SavedModel) -> "StateFile":
        """An empty one, if there is no such file yet."""
        import jax

        from jaxhmm.core.results import State
        from jaxhmm.storage import load_with_metadata

        recipe = saved.recipe
        if path is None or not path.exists():
            return cls(recipe)
        states, metadata = load_with_metadata(path)
        if not isinstance(states, State) or "sequences" not in metadata:
            raise ValueError(f"{path} is not a state that `jaxhmm filter --state` wrote.")
        if metadata["model"] != _fingerprint(saved):
            raise ValueError(
                f"{path} belongs to another model: name a new state file, and filter the "
                "history again."
            )
        states = jax.tree.map(np.asarray, states)
        bookmarks = {
            entry["name"]: _bookmark(entry, jax.tree.map(itemgetter(at), states), recipe)
            for at, entry in enumerate(metadata["sequences"])
        }
        habits = recipe.habits | metadata["habits"]
        axis = next(iter(bookmarks.values())).axis
        if axis is not None and axis.kind == "number":  # even if they now look like dates
            habits["numbered"] = fold(axis.name)
        recipe = replace(
            recipe,
            habits=habits,
            signals=recipe.signals or tuple(metadata.get("signals", ())),
            sequence=recipe.sequence or metadata.get("sequence") or recipe.sequence,
        )
        return cls(recipe, bookmarks)


def _fingerprint(saved: SavedModel) -> str:
    """The same for the same parameters and preparation, wherever the model file is."""
    import jax

    recipe = saved.recipe
    digest = hashlib.sha256(
        json.dumps([recipe.inputs, recipe.transform, recipe.standardize]).encode()
    )
    for leaf in jax.tree.leaves((saved.model, getattr(saved.sampled, "draws", None))):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _entry(name: str, bookmark: Bookmark) -> dict[str, Any]:
    def plain(record: Past | SeenRows) -> dict[str, Any]:
        return {
            key: vars(value) if isinstance(value, Checksum) else np.asarray(value).tolist()
            for key, value in vars(record).items()
        }

    return {
        "name": name,
        "axis": bookmark.axis,
        "past": plain(bookmark.past),
        **plain(bookmark.seen),
    }


def _bookmark(entry: dict[str, Any], state: "State", recipe: Recipe) -> Bookmark:
    if "axis" not in entry:
        entry = _from_first_format(entry, recipe)
    arrays: dict[str, Any] = {key: np.array(own, float) for key, own in entry["past"].items()}
    seen = SeenRows(
        np.array(entry["ticks"]),
        np.array(entry["tail"]),
        entry["head"] and np.array(entry["head"]),
        Checksum(**entry["everything"]),
        Checksum(**entry["last_file"]),
    )
    past = Past(matched=int(arrays.pop("matched")), **arrays)
    return Bookmark(state, past, seen, entry["axis"] and TimeAxis(*entry["axis"]))


def _from_first_format(entry: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Version 0.1 kept one row and its time, and `dated` was true of a time of day too."""
    last, time = entry["past"]["last"], entry["time"]
    ticks = [] if time is None else [time]
    kind = "dated or clock" if entry["dated"] else "number"
    return entry | {
        "axis": ((recipe.time or ("time",))[0], kind) if ticks else None,
        "past": entry["past"] | {"held": last, "matched": -1},
        "ticks": ticks,
        "tail": comparable(np.array([last]), np.array(ticks) if ticks else None),
        "head": None,
    }
