"""The particle smoother: the last row's weights, passed back through the generations.

Passing each weight to its particle's ancestor is exact in the limit of many particles, but with few
it soon rests on one path. Backward reweighting (Doucet et al. 2000) shares it among all ancestors
that could have led to the same state. That keeps the paths diverse, but ignores how an ancestor's
run lengths and learnt posteriors bear on later rows. So the share that is reweighted falls with the
effective sample size: nearly all with hundreds of particles, and none in the limit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import if_any_on_cpu, select, total
from jaxhmm.inference.particle.proposal import transform
from jaxhmm.inference.particle.regression import Student

# At this effective sample size, half of the weight is reweighted.
HALF_REWEIGHTED = 300
# A particle is compared with so many of its class's ancestors, spread evenly over them.
GROUP = 32
# A series whose generations hold more numbers than this runs twice, in segments.
MOST_STORED = 2**20

Weights = Float[Array, "classes per_class"]


class Generation(NamedTuple):
    """One row's particles. Whatever a verb leaves unread is never computed."""

    log_weight: Weights
    ancestors: Int[Array, "classes per_class"]
    rotated: Float[Array, "classes latent per_class"]  # the states, in their class's coordinates
    prior: Student  # of those states, given each ancestor

    def summary(self, weight: Weights, rotation: Array) -> tuple[Array, Array]:
        """The classes' probabilities and the state's mean."""
        probs, sums = weight.sum(axis=1), jnp.sum(weight[:, None] * self.rotated, -1, keepdims=True)
        return probs / probs.sum(), transform(rotation, sums).sum(axis=0)[:, 0] / probs.sum()

    def passed_back(self, weight: Weights) -> Weights:
        """The smoothing weights of the row before."""
        reweighted = jax.vmap(_reweighted)(weight, self.rotated, self.prior)
        kept = 1 / (1 + (HALF_REWEIGHTED * jnp.sum(weight**2)) ** 2)
        mixed = (kept * weight + (1 - kept) * reweighted).ravel()
        earlier = jnp.zeros_like(mixed).at[self.ancestors.ravel()].add(mixed)
        return earlier.reshape(weight.shape) / jnp.where(earlier.any(), earlier.sum(), 1)


def _reweighted(weight: Array, state: Array, prior: Student) -> Array:
    """Share each of one class's weights out, by how well each ancestor predicts that state."""
    count = len(weight)
    groups = -(-count // GROUP)
    size = -(-count // groups)

    def grouped(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*x.shape[:-1], count)) if x.ndim else jnp.full(count, x)
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, groups * size - count)], mode="edge")
        return x.reshape(*x.shape[:-1], size, groups).mT

    real = (np.arange(groups * size) < count).reshape(size, groups).T
    # [group, ancestor, particle]
    each = Student(*(grouped(x)[..., None] for x in prior))
    logs = total(each.log_density(grouped(state)[:, :, None]))
    logs = jnp.where(real[..., None], logs, -jnp.inf)
    odds = jnp.exp(logs - logs.max(axis=1, keepdims=True))
    shares = jnp.where(real, grouped(weight), 0) / odds.sum(axis=1)
    return jnp.sum(odds * shares[:, None], axis=2).T.ravel()[:count]


def segment_sizes(population: PyTree, blocks: int, block_rows: int) -> tuple[int, int]:
    """How many segments to run, and the blocks in each, so that memory grows as a square root."""
    latent, particles = population.state.shape
    stored = blocks * block_rows * particles * (3 * latent + 1)
    checkpoint = sum(leaf.size for leaf in jax.tree.leaves(population))
    segments = min(math.isqrt(stored // checkpoint), blocks)
    if stored <= MOST_STORED or segments < 3:
        return 1, blocks
    return segments, -(-blocks // segments)


def smooth(
    run_block: Callable[[PyTree, PyTree], PyTree],
    start: PyTree,
    blocks: PyTree,
    real: Bool[Array, "blocks rows"],
    segments: int,
    rotation: Float[Array, "classes latent latent"],
) -> tuple[PyTree, PyTree, tuple[Array, Array]]:
    """Return the last population, and each row's filtered estimate and smoothed `summary`."""

    @jax.jit  # traced once
    def back(weight: Weights, generation: Generation) -> tuple[Weights, tuple[Array, Array]]:
        return generation.passed_back(weight), generation.summary(weight, rotation)

    def backward(weight: Weights, generations: Generation, real: Array) -> PyTree:
        def body(weight: Weights, row: tuple[Generation, Array]) -> PyTree:
            return unless_padding(back, weight, *row)

        rows = jax.tree.map(lambda x: x.reshape(real.size, *x.shape[2:]), (generations, real))
        weight, summaries = jax.lax.scan(body, weight, rows, reverse=True)
        return weight, jax.tree.map(lambda x: x.reshape(*real.shape, -1), summaries)

    def last_weights(end: PyTree) -> Weights:
        return jnp.exp(end.log_weight).reshape(len(rotation), -1)

    if segments == 1:
        end, (estimates, generations) = jax.lax.scan(run_block, start, blocks)
        return end, estimates, backward(last_weights(end), generations, real)[1]

    def first_pass(before: PyTree, segment: PyTree) -> PyTree:
        after, (estimates, _) = jax.lax.scan(run_block, before, segment)
        return after, (before, estimates)

    def second_pass(weight: Weights, item: PyTree) -> PyTree:
        before, segment, real = item
        return backward(weight, jax.lax.scan(run_block, before, segment)[1][1], real)

    blocks, real = jax.tree.map(lambda x: x.reshape(segments, -1, *x.shape[1:]), (blocks, real))
    end, (starts, estimates) = jax.lax.scan(first_pass, start, blocks)
    summaries = jax.lax.scan(second_pass, last_weights(end), (starts, blocks, real), reverse=True)
    return end, *jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (estimates, summaries[1]))


def unless_padding(advance: Callable, carry: PyTree, item: PyTree, real: Array) -> PyTree:
    """`advance` if `real`. A CPU skips padding, and an accelerator masks it rather than wait."""

    def general() -> PyTree:
        after, outputs = advance(carry, item)
        return select(real, after, carry), outputs

    def skipped() -> PyTree:
        return carry, jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, carry, item)[1])

    return if_any_on_cpu(real, general, skipped)
