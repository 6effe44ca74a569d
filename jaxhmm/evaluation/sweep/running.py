"""`sweep`: run what is still to do, batch by batch, and gather the table."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import forks
from jaxhmm.backend.numerics import float_dtype
from jaxhmm.backend.progress import progress
from jaxhmm.core.parameters import check_count
from jaxhmm.evaluation.sweep.batches import CompiledExperiment, from_first_process
from jaxhmm.evaluation.sweep.folder import Shapes, SweepFolder
from jaxhmm.evaluation.sweep.grid import SweepGrid
from jaxhmm.evaluation.sweep.table import REPEAT, Table
from jaxhmm.inputs.messages import InputError, Option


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

    Args:
        experiment: A traceable function that returns a dictionary of arrays.
        grid: Names and their lists of values. Floats are traced; each choice of the other values
            compiles once.
        repeats: How many runs each point gets.
        key: Repeat r gets `fold_in(key, r)` at every point. The default is `jax.random.key(0)`.
        out: A folder that keeps finished batches, for the same call to resume from.
        batch_size: How many runs one device takes at once. The default fits its memory.

    Returns:
        A row for each run: the grid's values, `repeat`, then the results.

    Examples:
        >>> def experiment(key, scale):
        ...     return {"draw": scale * jax.random.normal(key)}
        >>> table = jh.sweep(experiment, {"scale": [1.0, 2.0]}, repeats=3)
        >>> list(table), len(table["draw"]), len(table.summary()["draw_se"])
        (['scale', 'repeat', 'draw'], 6, 2)
    """
    forks.refuse_child()
    runs, seed = SweepGrid(grid, repeats), _seed(key)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    programs = [CompiledExperiment(experiment, runs, group, seed) for group in runs.groups()]
    _check_names(programs, runs)
    results, folder = _Results(programs, len(runs)), None
    if out is not None:
        with _failing_together():
            if jax.process_index() == 0:
                folder = SweepFolder(out, _identity(programs, runs, seed))
                for rows, found in folder.batches(results.shapes_of):
                    results.add(rows, found)
        results.share()
    with progress("Sweeping", len(runs)) as report:
        for program in programs:
            waiting = program.rows[~results.done[program.rows]]
            width = min(batch_size, len(program.rows)) if batch_size else program.width()
            for start in range(0, len(waiting), size := width * jax.device_count()):
                report(results.count)
                rows = waiting[start : start + size]
                results.add(rows, found := program.run(rows, width))
                if folder is not None:
                    folder.keep(rows, found)
    return Table(runs.columns() | {name: results.column(name) for name in programs[0].names})


def _seed(key: Any) -> np.ndarray:
    """The data of a Threefry key: other generators draw differently in batches of other sizes."""
    key = jax.random.key(0) if key is None else key
    try:
        typed = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
        data = np.asarray(jax.random.key_data(typed))
    except (AttributeError, TypeError):
        data = None
    if data is None or typed.ndim:
        raise InputError(Option("key"), " must be one JAX random key, as in `jax.random.key(0)`.")
    return data if data.shape == (2,) else np.asarray(jax.random.bits(typed, (2,), np.uint32))


def _check_names(programs: list[CompiledExperiment], grid: SweepGrid) -> None:
    names = set(programs[0].names)
    if not names:
        raise ValueError('The experiment must return its results, as in {"error": error}.')
    if taken := names & {REPEAT, *grid.axes}:
        raise ValueError(f"The table already has a column {min(taken)!r}; rename that result.")
    for program in programs:
        if different := names.symmetric_difference(program.names):
            raise ValueError(
                f"The experiment returns {min(different)!r} at some grid points only; "
                "return NaN at the others."
            )


def _identity(
    programs: list[CompiledExperiment], grid: SweepGrid, seed: np.ndarray
) -> dict[str, Any]:
    def plain(name: str, values: list[Any]) -> list[Any]:
        if name in grid.traced:
            return [str(value.tolist()) for value in grid.traced[name]]
        # Any other object shows in the digest, by what the experiment does with it.
        return [repr(v) if isinstance(v, str | int | float | None) else "..." for v in values]

    work = repr([(program.traced.digest, sorted(program.names)) for program in programs])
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
    """Each program's results so far. Their shapes may differ from program to program."""

    def __init__(self, programs: list[CompiledExperiment], length: int) -> None:
        self.programs, self.done, self.count = programs, np.zeros(length, bool), 0
        self.owner = np.empty(length, np.int32)
        for number, program in enumerate(programs):
            self.owner[program.rows] = number
        self.found = [
            {name: np.zeros((len(g.rows), *s.shape), s.dtype) for name, s in g.shapes.items()}
            for g in programs
        ]

    def shapes_of(self, rows: np.ndarray) -> Shapes:
        """Of one run's results. `rows` must be runs of one program that are still to do."""
        known = len(rows) and rows.min() >= 0 and rows.max() < len(self.done)
        if not known or np.ptp(self.owner[rows]) or self.done[rows].any():
            raise ValueError("These rows are no batch of this sweep.")
        return self.programs[self.owner[rows[0]]].shapes

    def add(self, rows: np.ndarray, found: dict[str, np.ndarray]) -> None:
        number = self.owner[rows[0]]
        places = np.searchsorted(self.programs[number].rows, rows)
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
        for program, part in zip(self.programs, parts, strict=True):
            column[program.rows] = part
        return column
