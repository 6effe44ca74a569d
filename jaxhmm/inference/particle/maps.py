"""Gaussian-process maps, whose weight posterior always belongs to their hyperparameters."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.backend.conjugate import RegressionPosterior, SufficientStatistics, statistics
from jaxhmm.backend.numerics import einsum, float_dtype, is_traced, matmul
from jaxhmm.core.constraints import positive
from jaxhmm.core.parameters import Block, parameter
from jaxhmm.inference.particle import regression
from jaxhmm.inference.particle.features import AnyArray, features, library, make_basis
from jaxhmm.inference.particle.regression import Student

BLOCKS_PER_MAP = 8
LARGEST_BLOCK = 4096

Hyperparameters = tuple[Array, Array, Array]
"""Length scales, prior variances and frequencies."""


def part(trainable: bool = True, **field: Any) -> Any:
    """Declare a field that holds a block. With `trainable=False`, `tune` leaves it alone."""
    return eqx.field(metadata={"trainable": trainable}, **field)


class Map(NamedTuple):
    """What the filter needs of one map or, with a leading axis, of a bank of them."""

    basis: Float[Array, "features latent"]
    coefficients: Float[Array, "outputs+features features"]  # [mean | root], transposed
    noise: Float[Array, " outputs"]  # squared
    dof: Float[Array, ""]

    @classmethod
    def of(cls, basis: Array, weights: RegressionPosterior) -> "Map":
        return cls(basis, jnp.concatenate([weights.mean, weights.root], -1).mT, *weights[2:])

    @property
    def weights(self) -> RegressionPosterior:
        mean, root = jnp.split(self.coefficients.mT, [self.noise.shape[-1]], -1)
        return RegressionPosterior(mean, root, self.noise, self.dof)

    @property
    def is_linear(self) -> bool:
        return self.basis.shape[-2] == 1 + self.basis.shape[-1]

    def predict(self, points: Float[Array, "latent points"]) -> Student:
        return regression.predict(*self[1:], features(self.basis, points))

    def mean(self, points: Float[Array, "latent points"]) -> Float[Array, "outputs points"]:
        return matmul(self.coefficients[: len(self.noise)], features(self.basis, points))

    def variance(self) -> Float[Array, " outputs"]:
        return self.noise

    def certain(self) -> "Map":
        """The map without its weights' uncertainty, which is slight at its own training rows."""
        return self._replace(coefficients=self.coefficients[..., : self.noise.shape[-1], :])


class Examples(Block):
    """Training pairs, in blocks that each belong to one map. So K maps cost as much as one."""

    inputs: Float[Array, "blocks latent rows"] = parameter()
    targets: Float[Array, "blocks outputs rows"] = parameter()
    weight: Float[Array, "blocks rows"] = parameter()  # 0 in the padding
    owner: Float[Array, "blocks maps"] = parameter()  # one-hot

    @classmethod
    def of(
        cls,
        inputs: Float[Array, "latent rows"],
        targets: Float[Array, "outputs rows"],
        grouping: "RowsByMap",
    ) -> Self:
        inputs, targets = (jnp.moveaxis(x[:, grouping.rows], 0, 1) for x in (inputs, targets))
        return cls(inputs, targets, grouping.weight, grouping.owner)

    def counts(self) -> Float[Array, " maps"]:
        return matmul(self.weight.sum(axis=1), self.owner)

    def moments(self, basis: Float[Array, "maps features latent"]) -> SufficientStatistics:
        """Each map's sums, with its own features."""

        @jax.checkpoint
        def of_block(block: Examples) -> SufficientStatistics:
            own = basis[jnp.argmax(block.owner)]
            return statistics(features(own, block.inputs), block.targets, block.weight)

        sums = jax.lax.map(of_block, self)
        return jax.tree.map(lambda x: einsum("bm,b...->m...", self.owner, x), sums)

    def predictions(self, maps: Map) -> Float[Array, "blocks outputs rows"]:
        """Each map's mean at its own inputs."""

        def of_block(block: Examples) -> Array:
            return jax.tree.map(lambda x: x[jnp.argmax(block.owner)], maps).mean(block.inputs)

        return jax.lax.map(of_block, self)


class RowsByMap(NamedTuple):
    """Which row sits where in the blocks of `Examples`."""

    rows: Int[Array, "blocks rows"]
    weight: Float[Array, "blocks rows"]
    owner: Float[Array, "blocks maps"]

    @classmethod
    def of(cls, owners: Int[Array, " rows"], n_maps: int) -> "RowsByMap":
        """Group the rows by their map; -1 is none. The shapes do not depend on the values."""
        xp, count = library(owners), len(owners)
        size = min(-(-count // (BLOCKS_PER_MAP * n_maps)), LARGEST_BLOCK)
        member = owners == xp.arange(n_maps)[:, None]
        sizes = member.sum(axis=1)
        needed = -(-sizes // size)
        blocks = xp.arange(-(-count // size) + n_maps - 1)
        owner = (blocks[:, None] >= needed.cumsum()[:-1]).sum(axis=1)
        rank = (blocks - (needed.cumsum() - needed)[owner])[:, None] * size + xp.arange(size)
        order = xp.argsort(xp.where(owners < 0, n_maps, owners), stable=True)
        rows = order[((sizes.cumsum() - sizes)[owner, None] + rank).clip(0, count - 1)]
        real = rank < sizes[owner, None]
        return cls(rows, real.astype(float_dtype()), xp.eye(n_maps, dtype=float_dtype())[owner])


class Solution(Block):
    """A weight posterior, beside the hyperparameters that it was solved for."""

    mean: Float[Array, "maps features outputs"] = parameter()
    root: Float[Array, "maps features features"] = parameter()
    solved_for: Float[Array, "maps hyperparameters"] = parameter()


class GaussianProcesses(Block):
    """A bank of maps from the state, each a regression on random Fourier features.

    `prior_variance` has three columns: for the constant, the linear terms and the waves. The
    weight posterior is derived from `examples`. `solution` only remembers it, and is ignored as
    soon as a length scale, prior variance or frequency is not the one that it was solved for.
    """

    length_scale: Float[Array, " maps"] = parameter(positive)
    prior_variance: Float[Array, "maps 3"] = parameter(positive)
    noise: Float[Array, "maps outputs"] = parameter(positive)
    frequencies: Float[Array, "maps waves latent"] = parameter(trainable=False)
    examples: Examples = part(trainable=False)
    solution: Solution = part(trainable=False)

    def is_solved(self) -> bool:
        """Whether `solution` is known to be current; under a transformation it cannot be known."""
        if is_traced(self):
            return False
        prior = map(np.asarray, (self.length_scale, self.prior_variance, self.frequencies))
        return np.array_equal(fingerprint(*prior), self.solution.solved_for)

    def refreshed(self) -> Self:
        """A copy that remembers its current posterior, so that no verb has to solve for it."""
        if self.is_solved():
            return self
        prior = self.length_scale, self.prior_variance, self.frequencies
        solution = Solution(*_posterior(prior, self.examples, self.solution), fingerprint(*prior))
        return self.replace(solution=solution)

    def maps(self, solved: bool = False) -> Map:
        """The maps at the current hyperparameters. `solved` promises that `is_solved()` held."""
        prior = self.length_scale, self.prior_variance, self.frequencies
        mean, root = self.solution.mean, self.solution.root
        if not solved:
            mean, root = _posterior(prior, self.examples, self.solution)
        weights = RegressionPosterior(
            mean, root, self.noise**2, regression.PRIOR_DOF + self.examples.counts()
        )
        return Map.of(jax.vmap(make_basis)(self.frequencies, self.length_scale), weights)


def fingerprint(
    length_scale: AnyArray, prior_variance: AnyArray, frequencies: AnyArray
) -> AnyArray:
    """All that a posterior depends on besides its examples, as one row for each map."""
    *bank, waves, latent = frequencies.shape
    parts = [length_scale[..., None], prior_variance, frequencies.reshape(*bank, waves * latent)]
    return (jnp if is_traced(parts) else np).concatenate(parts, axis=-1)


def ridge_of(prior_variance: Float[Array, "... 3"], waves: int, latent: int) -> Array:
    """Each feature's prior precision."""
    return 1 / prior_variance[..., np.repeat([0, 1, 2], [1, latent, 2 * waves])]


def solve(prior: Hyperparameters, examples: Examples) -> RegressionPosterior:
    """The posterior of each map, from its examples."""
    length_scale, prior_variance, frequencies = prior
    sums = examples.moments(jax.vmap(make_basis)(frequencies, length_scale))
    return jax.vmap(regression.posterior)(sums, ridge_of(prior_variance, *frequencies.shape[1:]))


@jax.custom_jvp
def _posterior(
    prior: Hyperparameters, examples: Examples, solution: Solution
) -> tuple[Array, Array]:
    return jax.lax.cond(
        jnp.all(fingerprint(*prior) == solution.solved_for),
        lambda: (solution.mean, solution.root),
        lambda: solve(prior, examples)[:2],
    )


@_posterior.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    # The remembered posterior is a constant, but the true one moves with its prior.
    prior, examples, _ = primals
    _, change = jax.jvp(lambda prior: solve(prior, examples)[:2], (prior,), tangents[:1])
    return _posterior(*primals), change
