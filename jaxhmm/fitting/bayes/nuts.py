"""The no-U-turn sampler (Hoffman and Gelman 2014), with the regimes summed out of the likelihood.

blackjax takes the steps and adapts their size. The chains pool their warm-up to learn one
whitening of the coordinates, starting from the curvature at the maximum.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.backend import traces
from jaxhmm.backend.numerics import matmul
from jaxhmm.chains.base import Chain
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.fitting.bayes.target import (
    Chains,
    Seed,
    Target,
    Trace,
    first_steps,
    joined,
    keys_at,
    looped,
    once,
    recorded,
)
from jaxhmm.fitting.blocks import blocks_of
from jaxhmm.fitting.hmm.findings import rough_weights
from jaxhmm.fitting.problem import Evaluation
from jaxhmm.fitting.standard_errors import score_products

ACCEPTANCE, MOST_DOUBLINGS, PASSES_A_STEP = 0.85, 8, 32
MOST_DENSE = 300  # coordinates whose correlations are learnt
PROBED_AT_ONCE = 4
# The vague prior's standard deviations: of a logarithm, of log-odds, and in units of what one row
# would determine.
LOG_WIDTH, ODDS_WIDTH, ROW_WIDTH = 2.5, 5.0, 10.0
WINDOWS = (0.15, 0.25, 0.4, 0.2)  # shares of the warm-up; the last adapts only the step size

Position = Float[Any, " moving"]  # on the host or on the device


class Geometry(NamedTuple):
    """The coordinates that move, and their vague prior, which is Gaussian."""

    moving: Int[Any, " moving"]
    centre: Position
    width: Position
    scale: Position  # about the posterior's standard deviation
    lower: Position
    upper: Position


class NutsState(NamedTuple):
    """One chain's state."""

    position: Position
    log_density: Float[Array, ""]
    gradient: Position  # in the whitened coordinates
    step_size: Float[Any, ""]
    tuning: Float[Any, " 5"]  # the state of its dual averaging


class LogPosterior:
    def __init__(self, problem: Any, geometry: Geometry) -> None:
        self.problem, self.geometry = problem, geometry

    def _inside(self, position: Position) -> tuple[Position, Array]:
        """The position, bent smoothly to lie within its bounds; and the log of that map's slope."""
        scale, far = self.geometry.scale, 1e9
        below = jnp.maximum((self.geometry.lower - position) / scale, -far)
        above = jnp.maximum((position - self.geometry.upper) / scale, -far)
        below, above = jax.nn.softplus(below), jax.nn.softplus(above)
        return position + scale * (below - above), -jnp.sum(below + above)

    def point(self, position: Position) -> Array:
        return self.problem.origin.at[self.geometry.moving].set(self._inside(position)[0])

    def _vague(self, position: Position) -> Array:
        geometry, coordinates = self.geometry, self.problem.coordinates
        inside, log_density = self._inside(position)
        if coordinates.ties is not None:
            # Off the ties the model stays the same, so this term only limits how far a chain goes.
            untied = coordinates.entries._replace(tied={})
            loose = Coordinates(coordinates.anchor, untied, bounded=coordinates.bounded)
            both = (loose.free(each.build(self.point(position))) for each in (loose, coordinates))
            astray = jnp.subtract(*map(coordinates.flat, both))[geometry.moving]
            log_density -= jnp.sum((astray / geometry.scale) ** 2) / 2
        return log_density - jnp.sum(((inside - geometry.centre) / geometry.width) ** 2) / 2

    def evaluate(self, position: Position) -> Evaluation:
        """The problem's, with the vague prior in its value, and its gradient in `position`."""
        point, pull_back = jax.vjp(self.point, position)
        found = self.problem.evaluate(point)
        vague, slope = jax.value_and_grad(self._vague)(position)
        return found._replace(
            value=found.value + vague, gradient=pull_back(found.gradient)[0] + slope
        )


def with_vague_chain(target: Target) -> Target:
    """One more transition out of each regime is the chain's vague prior, as in Gibbs sampling."""
    return target.with_given(chain_strength=np.asarray(target.constants.given.chain_strength) + 1)


@traces.kept(0, once)
def _probe(target: Target, geometry: Geometry, positions: Array, axes: Array) -> tuple:
    """At each position: the log-density, its gradient, and roughly one coordinate's variance."""

    def one(position: Position, axis: Array) -> tuple[Array, Array, Array]:
        found, own = LogPosterior(problem, geometry).evaluate(position), geometry.moving[axis]
        variance = jnp.zeros_like(problem.origin).at[own].set(1)
        if problem.has_curvature and found.precondition:
            variance = found.precondition(variance)
        return found.value, found.gradient, variance[own]

    with target.opened() as problem:
        return jax.vmap(one)(positions, axes)


def _probed(target: Target, geometry: Geometry, positions: np.ndarray) -> list[np.ndarray]:
    """`_probe`, with position i for coordinate i."""
    count, found = len(positions), []
    for first in range(0, count, PROBED_AT_ONCE):
        own = np.arange(first, first + PROBED_AT_ONCE, dtype=np.int32) % count
        found.append(jax.device_get(_probe(target, geometry, positions[own], own)))
    return [np.concatenate(each)[:count] for each in zip(*found, strict=True)]


def geometry_of(target: Target, occupancy: np.ndarray) -> tuple[Geometry, np.ndarray]:
    """The geometry about the target's own model, and that model's position."""
    constants = jax.device_get(target.constants)
    coordinates = target.spec.problem.coordinates_of(target.spec, constants.anchor)
    chains = tuple(blocks_of(coordinates.anchor, Chain))
    moves = coordinates.flat(coordinates.independent(tied=False), np)
    moving, origin = np.flatnonzero(moves).astype(np.int32), constants.origin
    unbounded = coordinates.marked(lambda constraint: constraint.is_probability)
    ones = np.ones_like(origin[moving])
    bounds = (
        np.where(unbounded, -np.inf, constants.lower),
        np.where(unbounded, np.inf, constants.upper),
    )
    geometry = Geometry(moving, origin[moving], ones, 1e-6 * ones, *(a[moving] for a in bounds))

    variance = np.zeros_like(origin)
    if target.spec.problem.has_curvature:
        variance[moving] = _probed(target, geometry, np.tile(origin[moving], (len(moving), 1)))[2]
    else:
        with np.errstate(divide="ignore"):
            variance[moving] = 1 / np.asarray(score_products(target)).diagonal()[moving]
    scale = np.sqrt(np.where(np.isfinite(variance) & (variance > 0), variance, 0))
    centres: dict[str, Any] = {}
    widths: dict[str, Any] = {}
    scales = coordinates.shaped(scale)
    for path, free in coordinates.shaped(origin).items():
        constraint, unit = coordinates.items[path].constraint, scales[path] * occupancy.sum() ** 0.5
        reach: Any = 0
        centres[path] = free
        if path.startswith(chains) or constraint.is_probability:
            centres[path], reach = 0, 0 if constraint.is_logarithmic else np.abs(free)
        elif coordinates.items[path].by_regime(len(occupancy)):  # all regimes must have one prior
            shares = occupancy / occupancy.sum()
            centres[path], reach = np.tensordot(shares, free, 1), np.ptp(free, 0)
            unit = np.max(unit.T * np.sqrt(shares) * (shares > shares.max() / 100), -1).T
        if not constraint.is_logarithmic:
            widths[path] = np.where(unit > 0, ROW_WIDTH * unit, 1) + 3 * reach
        elif path.startswith(chains):
            widths[path] = 2 * ODDS_WIDTH
        else:
            widths[path] = ODDS_WIDTH if constraint.is_probability else LOG_WIDTH + reach
    centre, width = (
        coordinates.flat(a, np)[moving].astype(origin.dtype) for a in (centres, widths)
    )
    # Between two bounds, as degrees of freedom are, the maximum may have run off to one of them.
    lower, upper = np.nan_to_num((geometry.lower, geometry.upper), posinf=0, neginf=0)
    bounded = np.isfinite(geometry.lower) & np.isfinite(geometry.upper)
    centre = np.where(bounded, (lower + upper) / 2, centre)
    logs = coordinates.marked(lambda constraint: constraint.is_logarithmic)[moving]
    width = np.where(bounded, (upper - lower) / (1 + 4 * logs), width)
    most = np.where(bounded, (upper - lower) / 20, width / 4)
    scale = np.minimum(np.where(scale > 0, scale, np.inf)[moving], most)
    geometry = geometry._replace(centre=centre, width=width, scale=scale)
    return geometry, origin[moving].clip(centre - width, centre + width)


def _first_root(target: Target, geometry: Geometry, position: np.ndarray) -> np.ndarray:
    """A square root of the covariance, from secants, which a density with kinks also has."""
    scale = geometry.scale
    if len(scale) > MOST_DENSE:
        return scale
    ahead, behind = (_probed(target, geometry, position + np.diag(s))[1] for s in (scale, -scale))
    curvature = np.nan_to_num((behind - ahead) * scale / 2, posinf=0, neginf=0)
    sizes, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    return scale[:, None] * axes / np.sqrt(np.maximum(np.abs(sizes), 1e-2))


def _stretch(root: np.ndarray, positions: Float[np.ndarray, "draws moving"]) -> np.ndarray:
    """What takes `root` most of the way to that of these draws' covariance."""
    centred, prior = positions - positions.mean(0), 10 + (root.ndim - 1) * len(root)
    if root.ndim == 1:
        return np.sqrt((np.sum((centred / root) ** 2, 0) + prior) / (len(centred) + prior))
    whitened = np.linalg.solve(root, centred.T)
    scatter = whitened @ whitened.T + prior * np.eye(len(root), dtype=root.dtype)
    return np.linalg.cholesky(scatter / (len(centred) + prior))


class Schedule(NamedTuple):
    seed: Seed
    done: np.int32
    steps: np.int32  # to take
    adapts: np.bool
    afresh: np.bool  # whether a window of the warm-up begins


class NutsStep(NamedTuple):
    """What is kept of one step."""

    trace: Trace
    position: Position
    diverged: Array


@traces.kept(0, looped)
def advance(
    target: Target,
    geometry: Geometry,
    root: Array,
    walkers: NutsState,
    schedule: Schedule,
    reference: Float[Array, "regimes rows"] | None,
) -> tuple[NutsState, NutsStep]:
    from blackjax.adaptation import step_size
    from blackjax.mcmc import hmc, nuts

    problem = target.problem()
    density, times = LogPosterior(problem, geometry), matmul if root.ndim == 2 else jnp.multiply
    begin, adapt, adapted = step_size.dual_averaging_adaptation(ACCEPTANCE)
    chains, regimes = len(walkers.position), target.n_regimes

    def one(key: PRNGKeyArray, walker: NutsState) -> tuple[NutsState, NutsStep]:
        # Each step has whitened coordinates of its own, in which it starts at zero.
        @jax.custom_jvp
        def log_density(shift: Position) -> Array:
            return density.evaluate(walker.position + times(root, shift))[0]

        @log_density.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            value, gradient = density.evaluate(walker.position + times(root, primals[0]))[:2]
            return value, jnp.sum(times(gradient, root) * tangents[0])

        zero = jnp.zeros_like(walker.position)
        tuning = step_size.DualAveragingAdaptationState(*walker.tuning)
        size = jnp.where(schedule.adapts, jnp.exp(tuning.log_step_size), walker.step_size)
        state = hmc.HMCState(zero, walker.log_density, walker.gradient)
        state, info = nuts.build_kernel()(key, state, log_density, size, zero + 1, MOST_DOUBLINGS)
        tuning = adapt(tuning, info.acceptance_rate)
        size = jnp.where(schedule.adapts, adapted(tuning), size)
        position = walker.position + times(root, state.position)

        model, overlap = problem.model_at(density.point(position)), None
        if reference is not None:
            weights = rough_weights(model, target.sample.window, jnp.ones(regimes))[1]
            overlap = matmul(reference, problem.by_regime(weights).T)
        trace = Trace(target.spec.plan.arrays_of(model), state.logdensity, overlap)
        walker = NutsState(
            position, state.logdensity, state.logdensity_grad, size, jnp.array(tuning)
        )
        # To stop where the density ends, as a GARCH's does with its stationarity, biases nothing.
        ends = (
            info.trajectory_leftmost_state.logdensity + info.trajectory_rightmost_state.logdensity
        )
        return walker, NutsStep(trace, position, info.is_divergent & jnp.isfinite(ends))

    def step(walkers: NutsState, number: Array) -> tuple[NutsState, NutsStep]:
        keys = keys_at(schedule.seed, schedule.done + number, chains)
        return jax.vmap(one)(keys, walkers)

    begun = jax.vmap(lambda size: jnp.array(begin(size)))(walkers.step_size)
    walkers = walkers._replace(tuning=jnp.where(schedule.afresh, begun, walkers.tuning))
    models = jax.tree.map(lambda array: jnp.stack([array] * chains), target.constants.anchor)
    overlap = None if reference is None else jnp.zeros((chains, regimes, regimes))
    trace = Trace(models, walkers.log_density, overlap)
    with target.opened():
        like = NutsStep(trace, walkers.position, jnp.zeros(chains, bool))
        return recorded(step, walkers, jnp.asarray(schedule.steps), like)


class NoUTurn:
    """The host's side of chains that all begin at one position."""

    def __init__(
        self,
        target: Target,
        geometry: Geometry,
        position: np.ndarray,
        chains: Chains,
        reference: Any,
    ) -> None:
        self.target, self.geometry, self.chains, self.reference = (
            target,
            geometry,
            chains,
            reference,
        )
        self.root, self.done = _first_root(target, geometry, position), 0
        value, gradient, _ = (found[0] for found in _probed(target, geometry, position[None]))
        self.times = np.matmul if self.root.ndim == 2 else np.multiply
        size = np.asarray(0.5 / len(position) ** 0.25, value.dtype)
        one = NutsState(
            position, value, self.times(gradient, self.root), size, np.zeros(5, size.dtype)
        )
        self.walkers = jax.tree.map(lambda array: np.stack([array] * chains.n_chains), one)

    def _run(self, steps: int, adapts: bool) -> NutsStep:
        parts: list = []
        for count in self.target.slices(steps, PASSES_A_STEP * self.chains.n_chains):
            flags = np.bool(adapts), np.bool(not parts)
            schedule = Schedule(self.chains.seed, np.int32(self.done), count, *flags)
            given = self.target, self.geometry, self.root, self.walkers, schedule, self.reference
            self.walkers, kept = jax.device_get(advance(*given))
            parts.append(first_steps(kept, count))
            self.done += int(count)
            self.chains.report(int(count))
        return joined(parts)

    def sample(self) -> NutsStep:
        ends = np.round(np.cumsum([0, *WINDOWS]) * self.chains.n_warmup).astype(int)
        for number, steps in enumerate(np.diff(ends), 1):
            positions = self._run(steps, adapts=True).position if steps else None
            if positions is not None and number < len(WINDOWS):
                stretch = _stretch(self.root, np.concatenate(positions[:, steps // 5 :]))
                self.root = self.times(self.root, stretch)
                gradient = self.times(self.walkers.gradient, stretch)
                self.walkers = self.walkers._replace(gradient=gradient)
        return self._run(self.chains.n_draws, adapts=False)
