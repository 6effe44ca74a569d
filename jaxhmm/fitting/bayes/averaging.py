"""What the draws say together: a representative model, and regime probabilities with their band."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import map_in_batches
from jaxhmm.core import compiled
from jaxhmm.core.compiled import Plan, Task
from jaxhmm.core.constraints import Angle, angle, positive, real, wrapped
from jaxhmm.core.paths import Parameter, parameters_of, with_parameters
from jaxhmm.fitting.rows import FitRows, Padded
from jaxhmm.inputs.series import Data

# With many rows the draws differ little, so fewer will do.
MOST_DRAWS, FEWEST_DRAWS, NUMBERS_IN_ALL, NUMBERS_AT_ONCE = 512, 16, 2**25, 2**18


def unwrapped(item: Parameter) -> np.ndarray:
    """A parameter's draws. Angles lie about their mean direction, so that they can be ordered."""
    values = np.asarray(item.value)
    if not isinstance(item.constraint, Angle):
        return values
    centre = np.angle(np.exp(1j * values).mean(0))
    return centre + wrapped(values - centre)


def representative(draws: Any) -> Any:
    """Each parameter's median; its mean where medians could leave its set."""
    found = {}
    for path, item in parameters_of(draws).items():
        values, constraint = unwrapped(item), item.constraint
        joint = constraint not in (real, positive, angle)
        centre = values.mean(0, float) if joint else np.median(values, 0)
        centre = wrapped(centre) if isinstance(constraint, Angle) else centre
        found[path] = np.where((values == values[0]).all(0), item.value[0], centre).astype(
            values.dtype
        )
    first = jax.tree.map(lambda leaf: leaf[0] if isinstance(leaf, np.ndarray) else leaf, draws)
    return with_parameters(first, found)


def thinned(draws: Any, numbers: int) -> Any:
    """A power of two of the draws, evenly spaced, each of which will give so many `numbers`."""
    (plan, arrays), most = (
        draws.plan(),
        min(max(NUMBERS_IN_ALL // numbers, FEWEST_DRAWS), MOST_DRAWS),
    )
    total = plan.batch_shape[0]
    count = 1 << min(most, total).bit_length() - 1
    chosen = np.arange(count) * total // count
    return plan.model([np.asarray(array)[chosen] for array in arrays])


@traces.kept(
    2, lambda plan, task, arrays, batch: xla.effort_for(batch.rows.y.size * 16, split=False)
)
def _each_draw(plan: Plan, task: Task, arrays: list[Any], batch: Padded) -> tuple[Array, Array]:
    rows = compiled.as_floats(batch.rows)

    def one(arrays: list[Any]) -> tuple[Array, Array]:
        engine, key = plan.engine(arrays), jax.random.key(0)
        each = jax.vmap(lambda rows, length: task(engine, engine.init(key), rows, length, key)[1])
        return tuple(each(rows, batch.lengths)[:2])  # type: ignore[return-value]

    numbers = math.prod(rows.y.shape[:2]) * max(plan.sizes.regimes, plan.sizes.channels)
    return map_in_batches(one, arrays, min(16, NUMBERS_AT_ONCE // numbers))


def by_draw(
    draws: Any, task: Task, data: Data
) -> list[tuple[Float[np.ndarray, "draws rows K"], np.ndarray]]:
    """For each series, some draws' probabilities of the regimes and log densities of the rows."""
    rows, found = FitRows.of(data, pooled=True), {}
    padded = sum(math.prod(batch.rows.y.shape[:2]) for batch in rows.batches)
    plan, arrays = thinned(draws, padded * draws.n_regimes).plan()
    for numbers, batch in zip(rows.numbers, rows.batches, strict=True):
        both = jax.device_get(_each_draw(plan, task, arrays, batch))
        for place, (number, length) in enumerate(
            zip(numbers, np.asarray(batch.lengths), strict=True)
        ):
            found[number] = tuple(array[:, place, :length] for array in both)
    return [found[number] for number in sorted(found)]


def shaped_like(data: Data, each: list[np.ndarray]) -> Any:
    """One array for each series, in the form that the series were given in."""
    if data.is_list:
        return each
    return jax.device_put(np.stack(each).reshape(data.parts[0].y.shape[:-2] + each[0].shape))
