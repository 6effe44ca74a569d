"""The posterior that a sampler is given: a fit's problem, with a prior."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxhmm.backend import traces, xla
from jaxhmm.backend.progress import progress
from jaxhmm.emissions.window import Window
from jaxhmm.fitting.hmm import findings
from jaxhmm.fitting.hmm.problem import HMMProblem
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.restrictions import CHAIN, EMISSION, context_of
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Instance, Job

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


class Target(Instance):
    @classmethod
    def of(cls, job: Job) -> "Target":
        found = schedule.instance_of(job)
        return cls(dataclasses.replace(found.spec, penalised=True), found.constants, found.sample)

    def with_prior(self, prior: Prior) -> "Target":
        values = {"strength": prior.strength, "chain_strength": prior.strength}
        return self.with_given(**values, stickiness=prior.stickiness)

    def with_given(self, **values: Any) -> "Target":
        given = self.constants.given
        changes = {name: np.full_like(getattr(given, name), a) for name, a in values.items()}
        return Target(
            self.spec, self.constants._replace(given=given._replace(**changes)), self.sample
        )

    @property
    def is_hmm(self) -> bool:
        return self.spec.problem is HMMProblem

    @property
    def n_regimes(self) -> int:
        return self.spec.plan.sizes.regimes

    @property
    def length(self) -> int:
        """Of all series end to end, with their padding."""
        return self.sample.window.y.shape[-1]

    def slices(self, steps: int, passes: int) -> list[np.int32]:
        """`steps` of so many `passes` each, cut into calls."""
        size = min(max(NUMBERS_A_CALL // (passes * self.numbers), 1), MOST_STEPS)
        return [np.int32(min(size, steps - done)) for done in range(0, steps, size)]


def looped(target: Target, *_: object) -> xla.Effort:
    """The compiler's options for a program that takes thousands of steps."""
    return xla.effort_for(target.numbers * 64, split=target.spec.plan.sizes.channels > 4)


def once(target: Target, *_: object) -> xla.Effort:
    return xla.effort_for(target.numbers * 4, split=True)


def is_conjugate(job: Job) -> bool:
    """Whether both blocks can be drawn given the regimes."""
    if job.spec.problem is not HMMProblem:
        return False
    entries = job.spec.restrictions.entries(model := job.first_model)
    if job.knowing_gaps().spec.gaps != "none" and not model.emission.traits.linear:
        return False  # only a plain autoregression's missing values can be drawn
    blocks = (model.chain, CHAIN), (model.emission, EMISSION)
    found = (block.estimator(context_of(entries).part(path)).conjugate() for block, path in blocks)
    return not entries.tied and all(each is not None for each in found)


class Trace(NamedTuple):
    """What a sampler keeps of each step, on leading axes of chains and steps."""

    arrays: list[Any]
    log_density: Float[Any, "..."]  # up to a constant
    overlap: Any  # (..., regimes, regimes): the rows shared with a reference's, if there is one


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


def gentle_strength(table: Array, weights: Array, window: Window) -> Float[Array, ""]:
    """The most imaginary rows, up to one, that cost no regime over half a nat a channel."""
    rows, costs = findings.prior_costs(table, weights, window)
    counted = rows >= jnp.maximum(LEAST_SHARE * rows.sum(), FEWEST_ROWS)
    return jnp.fmax(1 / jnp.max(costs, where=counted, initial=1), WEAKEST)


class AsMixture(NamedTuple):
    """What an HMM's emission says of the rows, if they are taken to be independent."""

    strength: Float[Array, ""]  # of the default prior
    order: Int[Array, " regimes"]  # in which a fit would sort the regimes
    weights: Float[Array, "regimes rows"]


@traces.kept(0, once)
def as_mixture(target: Target, arrays: list[Any], occupancy: Array) -> AsMixture:
    problem, model, window = target.problem(), target.spec.plan.model(arrays), target.sample.window
    table, weights, _ = findings.rough_weights(model, window, occupancy)
    order = findings.sorting(problem, model)[0]
    return AsMixture(gentle_strength(table, weights, window), order, problem.by_regime(weights))


@traces.kept(0, lambda *_: xla.QUICK)
def in_data_units(target: Target, arrays: list[Any], orders: Array | None) -> list[Any]:
    """A batch of models in the data's own units, each with its regimes in its order."""
    plan, problem = target.spec.plan, target.problem()

    def one(arrays: list[Any], order: Array | None) -> list[Any]:
        model = plan.model(arrays)
        model = model if order is None else model.renumbered(order)
        return plan.arrays_of(problem.in_data_units(model))

    return jax.vmap(one)(arrays, orders)
