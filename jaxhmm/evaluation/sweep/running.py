"""`sweep`: run what is still to do, batch by batch, and gather the table."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import float_dtype
from jaxhmm.backend.progress import progress
from jaxhmm.core.parameters import check_count
from jaxhmm.evaluation.sweep.batches import Graph, from_first_process
from jaxhmm.evaluation.sweep.folder import Folder
from jaxhmm.evaluation.sweep.grid import Grid
from jaxhmm.evaluation.sweep.table import REPEAT, Table


def sweep(
    experiment: Callable[..., Any],
    grid: Mapping[str, Any] | None = None,
    repeats: int = 1,
    key: Array | None = None,
    out: str | os.PathLike | None = None,
    *,
    batch_size: int | None = None,
) -> Table:
    """Run `experiment(key, **point)` at each point of `grid`, `repeats` times.

    Repeat r gets `fold_in(key, r)` at every point. Float values are traced; each choice of the
    others compiles once. `out` is a folder that keeps finished batches, for the same call to
    resume from. `batch_size` is how many runs one device takes at once.
    """
    runs, seed = Grid(grid, repeats), _seed(key)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    graphs = [Graph(experiment, runs, group, seed) for group in runs.groups()]
    _check_names(graphs, runs)
    results, folder = _Results(graphs, len(runs)), None
    if out is not None:
        with _failing_together():
            if jax.process_index() == 0:
                folder = Folder(out, _identity(graphs, runs, seed))
                for rows, found in folder.batches():
                    results.add(rows, found)
        results.share()
    with progress("Sweeping", len(runs)) as report:
        for graph in graphs:
            waiting = graph.rows[~results.done[graph.rows]]
            width = min(batch_size, len(graph.rows)) if batch_size else graph.width()
            for start in range(0, len(waiting), size := width * jax.device_count()):
                report(results.count)
                rows = waiting[start : start + size]
                results.add(rows, found := graph.run(rows, width))
                if folder is not None:
                    folder.keep(rows, found)
    return Table(runs.columns() | {name: results.column(name) for name in graphs[0].names})


def _seed(key: Any) -> np.ndarray:
    """The data of a Threefry key: other generators draw differently in batches of other sizes."""
    key = jax.random.key(0) if key is None else key
    try:
        typed = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
        data = np.asarray(jax.random.key_data(typed))
    except (AttributeError, TypeError):
        data = None
    if data is None or typed.ndim:
        raise ValueError("`key` must be one JAX random key, as in `jax.random.key(0)`.")
    return data if data.shape == (2,) else np.asarray(jax.random.bits(typed, (2,), np.uint32))


def _check_names(graphs: list[Graph], grid: Grid) -> None:
    names = set(graphs[0].names)
    if not names:
        raise ValueError('The experiment must return its results, as in {"error": error}.')
    if taken := names & {REPEAT, *grid.axes}:
        raise ValueError(f"The table already has a column {min(taken)!r}; rename that result.")
    for graph in graphs:
        if different := names.symmetric_difference(graph.names):
            raise ValueError(
                f"The experiment returns {min(different)!r} at some grid points only; "
                "return NaN at the others."
            )


def _identity(graphs: list[Graph], grid: Grid, seed: np.ndarray) -> dict[str, Any]:
    def plain(name: str, values: list[Any]) -> list[Any]:
        if name in grid.traced:
            return [str(value.tolist()) for value in grid.traced[name]]
        # Any other object shows in the digest, by what the experiment does with it.
        return [repr(v) if isinstance(v, str | int | float | None) else "..." for v in values]

    work = repr([(graph.program.digest, sorted(graph.names)) for graph in graphs])
    return {
        "precision": float_dtype().name,
        "grid": [[name, plain(name, values)] for name, values in grid.axes.items()],
        "number of repeats": grid.shape[-1],
        "key": seed.tolist(),
        "experiment": hashlib.sha256(work.encode()).hexdigest(),
    }


@contextmanager
def _failing_together() -> Iterator[None]:
    """If the block raises on process 0, raise on the others too, or they would wait for ever."""
    try:
        yield
    except Exception:
        from_first_process(True)
        raise
    if from_first_process(False):
        raise ValueError("Process 0 could not use the folder `out`; its error says why.")


class _Results:
    """Each graph's results so far. Their shapes may differ from graph to graph."""

    def __init__(self, graphs: list[Graph], length: int) -> None:
        self.graphs, self.done, self.count = graphs, np.zeros(length, bool), 0
        self.owner = np.empty(length, np.int32)
        for number, graph in enumerate(graphs):
            self.owner[graph.rows] = number
        self.found = [
            {name: np.zeros((len(g.rows), *s.shape), s.dtype) for name, s in g.shapes.items()}
            for g in graphs
        ]

    def add(self, rows: np.ndarray, found: dict[str, np.ndarray]) -> None:
        number = self.owner[rows[0]]
        places = np.searchsorted(self.graphs[number].rows, rows)
        for name, array in self.found[number].items():
            array[places] = found[name]
        self.done[rows] = True
        self.count += len(rows)

    def share(self) -> None:
        self.done, self.found = jax.tree.map(from_first_process, (self.done, self.found))

    def column(self, name: str) -> np.ndarray:
        parts = [found[name] for found in self.found]
        if len({part.shape for part in parts}) > 1:
            parts = [np.fromiter(part, object, len(part)) for part in parts]
        column = np.empty((len(self.done), *parts[0].shape[1:]), np.result_type(*parts))
        for graph, part in zip(self.graphs, parts, strict=True):
            column[graph.rows] = part
        return column
