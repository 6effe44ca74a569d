"""The number of regimes, from the sticky hierarchical Dirichlet process.

Gibbs sampling is slow to remove a duplicate regime, and with many channels never finds a new one.
So the warm-up is a search. In each round one chain carries on, the others try a split, a merge or a
new regime, and all continue from the best. The draws that follow are plain Gibbs sampling.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend import traces, xla
from jaxhmm.chains.conjugate import Hierarchy
from jaxhmm.fitting.bayes.gibbs import NO_REGIME, Gibbs, Sweep, Sweeps
from jaxhmm.fitting.bayes.target import (
    FEWEST_ROWS,
    LEAST_SHARE,
    Chains,
    Target,
    gentle_strength,
    looped,
)
from jaxhmm.fitting.hmm import initialise
from jaxhmm.fitting.prior import Prior

FEWEST_LANES = 4
# With room for more regimes a step is several times slower, so that waits until few are spare.
QUICK_ROOM, SPARE = 14, 2
ROUND, MOST_ROUNDS, PATIENCE = 6, 300, 10  # steps; rounds; fruitless rounds, beside the regimes'
PRICE = 2.0  # of a regime, in nats, for its share at the top of the hierarchy
DECISIVE = 30.0  # nats, by which a small regime must explain its rows better than the large ones
OFTEN = 0.2  # of a regime's rows
THINNING = 5
# After so many steps, the count stops once one number of regimes has this share of them.
FEWEST_STEPS, SETTLED = 200, 0.95
FIRST_STEP = 2**30  # so that the random numbers are not those of the draws that follow


class StateScore(NamedTuple):
    """Of one chain's state."""

    score: Float[Array, ""]  # about the log evidence for its regimes
    rows: Float[Array, " regimes"]
    in_use: Bool[Array, " regimes"]
    strength: Float[Array, ""]  # of the default prior


@traces.kept(0, looped)
def _reviewed(target: Target, states: Sweep) -> StateScore:
    def one(state: Sweep) -> StateScore:
        model, weights = target.spec.plan.model(state.arrays), gibbs.weights(state.path)
        table, rows = xla.laid_out(model.emission.log_table(gibbs.window)), weights.sum(1)
        assert state.hierarchy is not None
        # Chib's (1995) identity, with the parameters' posterior taken given this one path.
        stays = target.constants.given.stickiness
        score = state.log_likelihood - PRICE * jnp.sum(rows > 0)
        score += state.hierarchy.log_ratio(model.chain, gibbs.counts(state.path), stays)
        score += gibbs.conjugates(model)[1].log_ratio(gibbs.priors[1], gibbs.window, weights)
        large = rows >= jnp.minimum(jnp.maximum(LEAST_SHARE * rows.sum(), FEWEST_ROWS), rows.max())
        rival = jnp.max(table, 0, where=large[:, None], initial=-jnp.inf)
        gain = jnp.sum(jnp.where(weights > 0, table - rival, 0), 1)
        in_use = large | ((rows >= FEWEST_ROWS) & (gain > DECISIVE))
        return StateScore(score, rows, in_use, gentle_strength(table, weights, gibbs.window))

    with target.opened():
        gibbs = Gibbs(target)
        return jax.vmap(one)(states)


@traces.kept(0, looped)
def _proposed(target: Target, state: Sweep, draws: Float[Array, "lanes draws"]) -> Array:
    """Other paths: with a regime split, merged, shared out or made from one stretch of rows."""
    with target.opened():
        gibbs, features = Gibbs(target), target.sample.features
        table = target.spec.plan.model(state.arrays).emission.log_table(gibbs.window)
    assert features is not None
    weights, usable = gibbs.weights(state.path), gibbs.window.usable
    rows = weights.sum(1)

    def one(draws: Array) -> Array:
        (kind, where, size), draws = draws[:3], draws[3:]
        by_neighbours = kind < 0.3
        draws = jnp.where(by_neighbours, initialise.splitting_by_level(draws), draws)
        points = initialise.points_of(features, usable, draws)
        regrouped = initialise.regrouped(weights, points, draws, rows == 0).argmax(0)
        reach = FEWEST_ROWS * (1 + rows.max() / (4 * FEWEST_ROWS)) ** size
        stretch = jnp.abs(features.place - where) * rows.sum() < reach
        born = jnp.where(stretch, rows.argmin(), state.path)
        dropped = jnp.argmin(jnp.where(rows > 0, rows * draws[initialise.SETTINGS :] ** 2, jnp.inf))
        kept = (rows > 0) & (jnp.arange(len(rows)) != dropped)
        heir = jnp.where(kept[:, None], table, -jnp.inf).argmax(0)
        shared_out = jnp.where(state.path == dropped, heir, state.path)
        path = jnp.where(kind < 0.6, regrouped, jnp.where(kind < 0.8, born, shared_out))
        path = jnp.where(kind < 0.1, state.path, path)

        def split(_: int, path: Array) -> Array:
            return _split_by(jnp.roll(path, jnp.where(where < 0.5, 1, -1)), path, usable, len(rows))

        path = jax.lax.fori_loop(0, by_neighbours * (1 + 3 * size).astype(int), split, path)
        return jnp.where(usable, path, NO_REGIME).astype(jnp.int32)

    return jax.vmap(one)(draws)


def _split_by(neighbours: Array, path: Array, usable: Array, regimes: int) -> Array:
    """`path`, in which a regime's rows get a new one for each regime that is often beside them.

    Regimes can emit the same values and differ only in what comes before or after.
    """
    pairs = jnp.where(usable & (neighbours >= 0), path * regimes + neighbours, regimes**2)
    counts = jnp.zeros(regimes**2, jnp.int32).at[pairs].add(1, mode="drop").reshape(regimes, -1)
    rows = counts.sum(1, keepdims=True)
    stays = np.arange(regimes) == counts.argmax(1, keepdims=True)
    leaves = (~stays & (counts >= FEWEST_ROWS) & (counts > OFTEN * rows)).ravel()
    free = jnp.flatnonzero(rows == 0, size=regimes**2, fill_value=NO_REGIME)
    new = jnp.append(jnp.where(leaves, free[leaves.cumsum() - 1], NO_REGIME), NO_REGIME)[pairs]
    return jnp.where(new == NO_REGIME, path, new)


class Count(NamedTuple):
    probs: Float[np.ndarray, " numbers"]  # entry k is P(k regimes are in use)
    by_chain: Float[np.ndarray, "chains numbers"]
    path: Int[np.ndarray, " rows"]  # a good one with the likeliest number, numbered from 0
    prior: Prior
    stickiness: float


def _default_prior(sweeps: Sweeps, now: Prior, review: StateScore, best: int, number: int) -> Prior:
    """The gentle strength or, with several channels, a greater one if the evidence prefers that.

    One quiet channel of one regime makes the gentle strength far too small for all the rest.
    """
    gentle, channels = float(review.strength[best]), len(sweeps.target.sample.window.y)
    if channels == 1:
        return Prior(gentle)
    tried = Prior(float(np.clip(now.strength * (1 / 3, 3)[number % 2], gentle, channels)))
    if tried == now:
        return now
    score = np.asarray(_reviewed(sweeps.target.with_prior(tried), sweeps.states).score)
    return tried if score[best] > review.score[best] else now


def _search(
    sweeps: Sweeps, prior: Prior | None, rng: np.random.Generator, enough: int
) -> tuple[Prior, int]:
    """Leave all chains at the best state, or at one with more than `enough` regimes.

    Return the prior, and the number of regimes in use.
    """
    target, lanes = sweeps.target, len(sweeps.states.path)
    settled, fruitless, used = prior or Prior(), 0, 1
    for number in range(MOST_ROUNDS):
        sweeps.target = target.with_prior(settled)
        sweeps.run(ROUND)
        review = jax.device_get(_reviewed(sweeps.target, sweeps.states))
        scores = np.where(np.isfinite(review.score), review.score, -np.inf)
        best = int(scores.argmax())
        counts = np.sum(review.in_use, 1)
        # The scores are noisy, the more so the more parameters there are.
        noise = PRICE + 0.5 * np.sqrt(
            sum(a[0].size for a in sweeps.states.arrays) * used / target.n_regimes
        )
        gained = scores[best] > scores[0] + noise
        best = best if gained or counts[best] < counts[0] else 0
        fruitless, used = 0 if gained else fruitless + 1, int(counts[best])
        settled = prior or _default_prior(sweeps, settled, review, best, number)
        state = jax.tree.map(lambda array, best=best: array[best], sweeps.states)
        sweeps.states = jax.tree.map(lambda array: np.stack([array] * lanes), state)
        if fruitless >= PATIENCE + 2 * used or used > enough:
            break
        draws = rng.random((lanes - 1, 3 + initialise.draws_needed(target.n_regimes)))
        sweeps.states.path[1:] = _proposed(target, state, draws.astype(scores.dtype))
    sweeps.states.path[1:] = sweeps.states.path[0]
    sweeps.target = target.with_prior(settled)
    return settled, used


def count(
    target_of: Callable[[int], Target],
    most: int,
    labelled: int,
    chains: Chains,
    prior: Prior | None,
) -> Count:
    """Up to `most` regimes. The first `labelled` are in use anyway, and keep their numbers."""
    lanes, rng = max(chains.n_chains, FEWEST_LANES), np.random.default_rng(chains.seed)
    path: Array | int = 0
    with chains.reporting("Looking for regimes", None) as looking:
        for room in sorted({min(max(QUICK_ROOM, labelled), most), most}):
            target = target_of(room)
            hierarchy = Hierarchy.vague(room, target.sample.n_rows.dtype)
            sweeps = Sweeps(target, Sweep.of(target, lanes, path, hierarchy), looking, FIRST_STEP)
            enough = room - SPARE if room < most else room
            settled, used = _search(sweeps, prior, rng, enough)
            if used <= enough:
                break
            path = sweeps.states.path[0]
        sweeps.run(chains.n_warmup // THINNING)
    with chains.reporting("Counting regimes", chains.n_draws) as sweeps.chains:
        return _tallied(sweeps, settled, labelled)


def _tallied(sweeps: Sweeps, prior: Prior, labelled: int) -> Count:
    regimes, lanes, chains = sweeps.target.n_regimes, len(sweeps.states.path), sweeps.chains
    tally, stickiness = np.zeros((lanes, regimes + 1)), []
    best: dict[int, tuple[float, np.ndarray]] = {}
    for done in range(0, chains.n_draws, THINNING):
        if done >= FEWEST_STEPS and tally.sum(0).max() >= SETTLED * tally.sum():
            break
        sweeps.run(THINNING)
        review = jax.device_get(_reviewed(sweeps.target, sweeps.states))
        stickiness.append(sweeps.states.hierarchy.stickiness)  # type: ignore[union-attr]
        for lane, in_use in enumerate(review.in_use | (np.arange(regimes) < labelled)):
            tally[lane, number := int(in_use.sum())] += 1
            if number not in best or review.score[lane] > best[number][0]:
                numbers = np.where(in_use, in_use.cumsum() - 1, NO_REGIME)
                best[number] = review.score[lane], numbers[sweeps.states.path[lane]]
    by_chain = tally / tally.sum(1, keepdims=True)
    probs = by_chain.mean(0)
    return Count(probs, by_chain, best[probs.argmax()][1], prior, float(np.median(stickiness)))
