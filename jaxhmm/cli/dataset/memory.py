"""What a filter remembers of each sequence between pieces of a stream, and between runs."""

import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxhmm.cli.commands.training import stack
from jaxhmm.cli.dataset.data import Series
from jaxhmm.cli.dataset.saved import Saved
from jaxhmm.cli.dataset.transforms import Past


@dataclass(frozen=True)
class Checksum:
    """How many rows there were, and their checksum: a way to know rows that have no time."""

    rows: int = 0
    checksum: int = 0

    def extended(self, values: np.ndarray) -> "Checksum":
        plain = np.ascontiguousarray(np.nan_to_num(values, nan=np.inf), "<f8")
        return Checksum(self.rows + len(values), zlib.crc32(plain.tobytes(), self.checksum))

    def begins(self, values: np.ndarray) -> bool:
        return Checksum().extended(values[: self.rows]) == self


@dataclass(frozen=True)
class Place:
    """Where one sequence has got to."""

    state: Any
    past: Past
    time: int | float | None  # of the last row; dates count microseconds from 1970
    dated: bool
    everything: Checksum
    last_file: Checksum

    def rows_seen(self, series: Series) -> int:
        """How many of the first rows of `series` have been filtered before."""
        if series.ticks is not None and self.time is not None:
            return int(np.searchsorted(series.ticks, self.time, side="right"))
        known = (seen for seen in (self.everything, self.last_file) if seen.begins(series.values))
        return max((seen.rows for seen in known), default=0)


def _fingerprint(saved: Saved) -> str:
    """The same for the same parameters and preparation, wherever the model file is."""
    import jax

    recipe = saved.recipe
    digest = hashlib.sha256(
        json.dumps([recipe.inputs, recipe.transform, recipe.standardize]).encode()
    )
    for leaf in jax.tree.leaves(saved.model):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def save_places(path: Path, places: dict[str, Place], saved: Saved, habits: dict[str, str]) -> None:
    """One state with a leading axis of sequences; the names of the fields are a file format."""
    from jaxhmm.storage import save

    states = stack([place.state for place in places.values()])
    sequences = [
        {
            "name": name,
            "time": place.time,
            "dated": place.dated,
            "past": {field: array.tolist() for field, array in vars(place.past).items()},
            "everything": vars(place.everything),
            "last_file": vars(place.last_file),
        }
        for name, place in places.items()
    ]
    save(path, states, {"model": _fingerprint(saved), "sequences": sequences, "habits": habits})


def load_places(path: Path | None, saved: Saved) -> tuple[dict[str, Place], dict[str, str]]:
    """Each sequence's place, and how the data were spelled. A new file has neither."""
    import jax

    from jaxhmm.core.results import State
    from jaxhmm.storage import load_with_metadata

    if path is None or not path.exists():
        return {}, {}
    states, metadata = load_with_metadata(path)
    if not isinstance(states, State) or "sequences" not in metadata:
        raise ValueError(f"{path} is not a state that `jaxhmm filter --state` wrote.")
    if metadata["model"] != _fingerprint(saved):
        raise ValueError(
            f"{path} belongs to another model: name a new state file, and filter the history again."
        )
    states = jax.tree.map(np.asarray, states)

    def place(at: int, entry: dict[str, Any]) -> Place:
        return Place(
            jax.tree.map(lambda leaf: leaf[at], states),
            Past(**{field: np.array(values, float) for field, values in entry["past"].items()}),
            entry["time"],
            entry["dated"],
            Checksum(**entry["everything"]),
            Checksum(**entry["last_file"]),
        )

    places = {entry["name"]: place(at, entry) for at, entry in enumerate(metadata["sequences"])}
    return places, metadata["habits"]
