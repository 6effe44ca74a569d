"""The posterior that a sampler is given: a fit's rows and prior, in standard units."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxhmm.backend import traces, xla
from jaxhmm.backend.progress import progress
from jaxhmm.fitting.hmm.prior import Prior
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION
from jaxhmm.fitting.hmm.search import programs, waves
from jaxhmm.fitting.hmm.search.objective import Objective, Observations, Setting, Specification
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.inference.exact.model import HMM

LEAST_SHARE, FEWEST_ROWS = 0.01, 5  # of a regime that is not negligible
WEAKEST = 1e-12
MOST_STEPS = 100  # in one call
NUMBERS_A_CALL = 2**25  # so that progress shows, and Ctrl-C is heard

Steps = TypeVar("Steps")
Seed = UInt32[np.ndarray, " 2"]


class Chains(NamedTuple):
    """How many chains to run, and for how long."""

    n_chains: int
    n_warmup: int
    n_draws: int
    seed: Seed
    report: Callable[[int], None] = lambda steps: None  # told how many more steps are done

    @contextlib.contextmanager
    def reporting(self, task: str, steps: int | None) -> Iterator["Chains"]:
        """These chains, with a progress bar for so many `steps`."""
        done = 0

        def report(more: int) -> None:
            nonlocal done
            show(done := done + more)

        with progress(task, steps) as show:
            yield self._replace(report=report)


class Target(eqx.Module):
    spec: Specification = eqx.field(static=True)
    setting: Setting
    observations: Observations

    @classmethod
    def of(cls, job: Job) -> "Target":
        search = {"restarts": False, "prunes": False, "max_iter": 1, "lanes": (1,)}
        spec = dataclasses.replace(job.spec, penalised=True, **search)  # type: ignore[arg-type]
        return cls(spec, *jax.device_put(waves.prepared(job)))

    def with_prior(self, prior: Prior) -> "Target":
        given = self.setting.given
        values = {"strength": prior.strength, "chain_strength": prior.strength}
        values["stickiness"] = prior.stickiness
        changes = {name: np.full_like(getattr(given, name), a) for name, a in values.items()}
        return Target(
            self.spec, self.setting._replace(given=given._replace(**changes)), self.observations
        )

    def objective(self) -> Objective:
        return Objective(self.spec, self.setting, self.observations)

    @property
    def n_regimes(self) -> int:
        return self.spec.plan.sizes.regimes

    @property
    def length(self) -> int:
        """Of all series end to end, with their padding."""
        return self.observations.window.y.shape[-1]

    @property
    def numbers(self) -> int:
        """About how many one chain works through in one pass."""
        return self.observations.window.y.size * self.spec.states

    def slices(self, steps: int, passes: int) -> list[np.int32]:
        """`steps` of so many `passes` each, cut into calls."""
        size = min(max(NUMBERS_A_CALL // (passes * self.numbers), 1), MOST_STEPS)
        return [np.int32(min(size, steps - done)) for done in range(0, steps, size)]


def looped(target: Target, *_: object) -> xla.Effort:
    """The compiler's options for a program that takes thousands of steps."""
    return xla.effort_for(target.numbers * 64, split=len(target.observations.window.y) > 4)


def once(target: Target, *_: object) -> xla.Effort:
    return xla.effort_for(target.numbers * 4, split=True)


def is_conjugate(job: Job) -> bool:
    """Whether both blocks can be drawn given the regimes."""
    model = job.spec.plan.model([array[0] for array in job.arrays])
    entries = job.spec.restrictions.entries(model)
    blocks = (model.chain, CHAIN), (model.emission, EMISSION)
    found = (
        block.estimator(entries.context().part(prefix)).conjugate() for block, prefix in blocks
    )
    return not entries.tied and all(each is not None for each in found)


class Trace(NamedTuple):
    """What a sampler keeps of each step, on leading axes of chains and steps."""

    arrays: list[Any]
    log_density: Float[Any, "..."]  # up to a constant
    overlap: Float[Array, "... regimes regimes"]  # the rows that a reference's regimes share


def keys_at(seed: Seed, step: Array, chains: int) -> PRNGKeyArray:
    """Each chain's key for one step, however the steps are cut into calls."""
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    return jax.random.split(jax.random.fold_in(key, step), chains)


def first_steps(kept: Steps, count: np.int32) -> Steps:
    """On the host, the part of what `recorded` returned that it filled."""
    return jax.tree.map(lambda array: np.array(np.asarray(array)[:count]), kept)


def joined(parts: list[Steps]) -> Steps:
    """The steps of several calls, with the chains on the first axis."""
    return jax.tree.map(lambda *each: np.concatenate(each).swapaxes(0, 1), *parts)


def recorded(
    step: Callable[[Any, Array], tuple[Any, Any]], state: Any, count: Array, like: Any
) -> Any:
    """A `scan` of `count` steps. Since that is traced, one program serves every length."""

    def visit(number: Array, carry: tuple) -> tuple:
        state, kept = step(carry[0], number)
        return state, jax.tree.map(lambda whole, part: whole.at[number].set(part), carry[1], kept)

    blank = jax.tree.map(lambda a: jnp.zeros((MOST_STEPS, *a.shape), a.dtype), like)
    return jax.lax.fori_loop(np.int32(0), count, visit, (state, blank))


def gentle_strength(table: Array, weights: Array, observations: Observations) -> Float[Array, ""]:
    """The most imaginary rows, up to one, that cost no regime over half a nat a channel."""
    rows, window = weights.sum(1), observations.window
    own = jnp.sum(weights * jnp.where(weights > 0, table, 0), 1) / (rows + 1e-9)
    cost = 2 * (own - jnp.where(window.usable, table, 0).sum(1) / rows.sum()) / len(window.y)
    counted = rows >= jnp.maximum(LEAST_SHARE * rows.sum(), FEWEST_ROWS)
    return jnp.fmax(1 / jnp.max(cost, where=counted, initial=1), WEAKEST)


class Appraisal(NamedTuple):
    strength: Float[Array, ""]  # of the default prior
    order: Int[Array, " regimes"]  # in which a fit would sort the regimes
    weights: Float[Array, "regimes rows"]  # if rows were independent


@traces.kept(0, once)
def appraise(target: Target, arrays: list[Any], occupancy: Array) -> Appraisal:
    objective, model = target.objective(), target.spec.plan.model(arrays)
    table, weights, _ = programs.rough_weights(model, target.observations.window, occupancy)
    order = jnp.arange(target.n_regimes)
    if target.spec.sort_by is not None:
        order = programs.sorting(objective, model, weights)[0]
    strength = gentle_strength(table, weights, target.observations)
    return Appraisal(strength, order, objective.by_regime(weights))


@traces.kept(0, lambda *_: xla.QUICK)
def in_data_units(target: Target, arrays: list[Any], orders: Array | None) -> list[Any]:
    """A batch of models in the data's own units, each with its regimes in its order."""
    plan, scaling = target.spec.plan, target.setting.scaling.inverse()

    def one(arrays: list[Any], order: Array | None) -> list[Any]:
        model: HMM = plan.model(arrays)
        return plan.arrays_of(scaling.model(model if order is None else model.renumbered(order)))

    return jax.vmap(one)(arrays, orders)
