"""Blocked Gibbs sampling: the parameters given a path, and then a whole path given them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.backend import traces
from jaxhmm.backend.numerics import matmul, select
from jaxhmm.chains.conjugate import Hierarchy, PathCounts
from jaxhmm.emissions.window import Window
from jaxhmm.fitting.bayes import imputation
from jaxhmm.fitting.bayes.target import (
    Chains,
    Seed,
    Target,
    Trace,
    first_steps,
    joined,
    keys_at,
    looped,
    recorded,
)
from jaxhmm.fitting.hmm import missing_lags
from jaxhmm.fitting.hmm.problem import window_of
from jaxhmm.fitting.rows import Padded, by_batch
from jaxhmm.inference.exact.forward_backward import paths, solve
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.series import Rows

NO_REGIME = -1


class Sweep(NamedTuple):
    """One chain's state. With no regime in its `path`, the next step keeps the parameters."""

    arrays: list[Any]
    path: Int[Array, " rows"]  # of all series, end to end
    log_likelihood: Float[Array, ""]
    hierarchy: Hierarchy | None = None  # if the number of regimes is unknown
    values: list[Any] | None = None  # each batch's `y`, with draws in its gaps, if it lacks lags

    @classmethod
    def of(cls, target: Target, chains: int, path: Any, hierarchy: Any = None) -> "Sweep":
        """So many chains at the target's own model."""
        path = np.broadcast_to(np.asarray(path, np.int32), target.length)
        one = cls(target.constants.anchor, path, target.sample.n_rows, hierarchy)
        if target.spec.gaps != "none":
            one = one._replace(values=list(map(imputation.interpolated, target.sample.batches)))
        return jax.tree.map(lambda array: np.stack([np.asarray(array)] * chains), one)


class Gibbs:
    """The steps of one chain."""

    def __init__(self, target: Target) -> None:
        self.target, self.problem, self.plan = target, target.problem(), target.spec.plan
        self.batches, self.window, self.transitions = target.sample[:3]
        places = [
            np.broadcast_to(np.arange(b.rows.y.shape[1]), b.rows.y.shape[:2]) for b in self.batches
        ]
        self.begins = np.concatenate([each.ravel() == 0 for each in places])
        real = [each < b.lengths[:, None] for each, b in zip(places, self.batches, strict=True)]
        self.real = jnp.concatenate([each.ravel() for each in real])
        chain, emission = self.conjugates(self.problem.coordinates.anchor)
        self.priors = chain.prior(self.transitions), emission.prior(self.window)

    def conjugates(self, model: HMM) -> tuple[Any, Any]:
        chain, emission = self.problem.of_chain, self.problem.of_emission
        return model.chain.estimator(chain).conjugate(), model.emission.estimator(
            emission
        ).conjugate()

    def members(self, path: Array) -> Float[Array, "regimes rows"]:
        """1 where a row of a series is in a regime."""
        found = self.real & (path == np.arange(self.target.n_regimes)[:, None])
        return found.astype(self.window.y.dtype)

    def weights(self, path: Array) -> Float[Array, "regimes rows"]:
        return self.members(jnp.where(self.window.usable, path, NO_REGIME))

    def counts(self, path: Array) -> PathCounts:
        regimes, counted = self.target.n_regimes, self.real & ~self.begins & (path >= 0)
        cells = jnp.where(
            counted[1:] & (path[:-1] >= 0), path[:-1] * regimes + path[1:], regimes**2
        )
        pairs = jnp.zeros(regimes**2, self.window.y.dtype).at[cells].add(1, mode="drop")
        return PathCounts(pairs.reshape(regimes, regimes), self.members(path)[:, self.begins].T)

    def _path(
        self, key: PRNGKeyArray, model: HMM, batches: tuple[Padded, ...], window: Window
    ) -> tuple[Array, Array]:
        """By forward filtering and backward sampling; and the log-likelihood."""
        if self.target.n_regimes == 1:
            weights = window.usable[None].astype(window.y.dtype)
            value = model.emission.estimator().weighted_sum(window, weights)
            return jnp.zeros(self.target.length, jnp.int32), value
        engine = model.engine(self.target.spec.hint).for_gaps("none")
        log_transitions = model.chain.log_transitions(None)
        if self.target.spec.stand_ins:
            engine, batches = missing_lags.tabulated(engine, batches, window)

        def one(rows: Rows, length: Array, uniforms: Array) -> tuple[Array, Array]:
            problem = engine.problem(engine.init(), rows, length)
            found = solve.infer(engine.request("log_states", "total"), problem)
            path = paths.drawn(
                engine.graph, found["log_states"].T, log_transitions, length, uniforms
            )
            return path, found["total"]

        uniforms = jax.random.uniform(key, (self.target.length, 1), jnp.float32)
        each = zip(batches, by_batch(uniforms, batches), strict=True)
        found = [jax.vmap(one)(*batch, own) for batch, own in each]
        path = jnp.concatenate([path.ravel() for path, _ in found])
        return path, sum((value.sum() for _, value in found), jnp.zeros(()))

    def _imputed(self, key: PRNGKeyArray, emission: Any, values: list, path: Array) -> list[Array]:
        redrawn = jax.vmap(functools.partial(imputation.redrawn, emission))
        each = enumerate(zip(self.batches, values, by_batch(path, self.batches), strict=True))
        return [
            redrawn(jax.random.split(jax.random.fold_in(key, n), len(y)), batch.rows, y, regimes)
            for n, (batch, y, regimes) in each
        ]

    def step(self, key: PRNGKeyArray, state: Sweep) -> Sweep:
        chain_key, emission_key, path_key = jax.random.split(key, 3)
        model, counts, hierarchy = self.plan.model(state.arrays), self.counts(state.path), None
        of_chain, of_emission = self.conjugates(model)
        if state.hierarchy is None:
            chain = of_chain.draw(chain_key, self.priors[0], self.transitions, counts)
        else:
            stays, rows = self.target.constants.given.stickiness, self.target.length
            hierarchy, chain = state.hierarchy.drawn(chain_key, model.chain, counts, stays, rows)
        batches, window = self.batches, self.window
        if state.values is not None:
            each = zip(batches, state.values, strict=True)
            batches = tuple(Padded(rows._replace(y=y), lengths) for (rows, lengths), y in each)
            window = window_of(batches, model.emission)
        weights = self.members(jnp.where(window.usable, state.path, NO_REGIME))
        emission = of_emission.draw(emission_key, self.priors[1], window, weights)
        arrays = self.plan.arrays_of(model.replace(chain=chain, emission=emission))
        arrays = select((state.path >= 0).any(), arrays, state.arrays)
        model = self.plan.model(arrays)
        path, log_likelihood = self._path(path_key, model, batches, window)
        gap_key = jax.random.fold_in(path_key, 1)
        values = state.values and self._imputed(gap_key, model.emission, state.values, path)
        return Sweep(arrays, path, log_likelihood, hierarchy, values)


@traces.kept(0, looped)
def advance(
    target: Target, states: Sweep, seed: Seed, done: Array, count: Array, reference: Any
) -> tuple[Sweep, Trace | None]:
    """`count` more steps of each chain. They are kept if the regimes have a `reference`."""
    chains, regimes = len(states.path), target.n_regimes

    def step(states: Sweep, number: Array) -> tuple[Sweep, Trace | None]:
        states = jax.vmap(gibbs.step)(keys_at(seed, done + number, chains), states)
        if reference is None:
            return states, None
        overlap = matmul(reference, jax.vmap(gibbs.weights)(states.path).mT)
        return states, Trace(states.arrays, states.log_likelihood, overlap)

    like = Trace(states.arrays, states.log_likelihood, jnp.zeros((chains, regimes, regimes)))
    with target.opened():
        gibbs = Gibbs(target)
        return recorded(step, states, count, None if reference is None else like)


class Sweeps:
    """The host's side of the chains."""

    def __init__(self, target: Target, states: Sweep, chains: Chains, done: int = 0) -> None:
        self.target, self.states, self.chains, self.done = target, states, chains, done

    def run(self, steps: int, reference: Any = None) -> list[Trace]:
        parts = []
        for count in self.target.slices(steps, len(self.states.path)):
            given = (
                self.target,
                self.states,
                self.chains.seed,
                np.int32(self.done),
                count,
                reference,
            )
            self.states, trace = jax.device_get(advance(*given))
            parts.append(first_steps(trace, count))
            self.done += int(count)
            self.chains.report(int(count))
        return parts

    def begin(self) -> Float[np.ndarray, "regimes rows"]:
        """Take a first step. Return the share of the chains that put each row in each regime."""
        regimes, dtype = np.arange(self.target.n_regimes)[:, None], self.states.log_likelihood.dtype
        self.run(1, np.zeros((len(regimes), self.target.length), dtype))
        return np.mean(self.states.path[:, None] == regimes, 0, dtype)

    def sample(self, reference: Float[np.ndarray, "regimes rows"]) -> Trace:
        self.run(self.chains.n_warmup, reference)
        return joined(self.run(self.chains.n_draws, reference))
