"""Conjugate updates and draws: linear regression with unknown noise, and the Dirichlet.

The outputs of a regression share their features, and so one covariance of the weights. Where the
sums of squares are a vector, each output has its own inverse-gamma variance. Where they are a
matrix, the outputs have one inverse-Wishart covariance. Use `vmap` for several regressions.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, ndtri, xlogy
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul

Squares = Float[Array, " outputs"] | Float[Array, "outputs outputs"]


class SufficientStatistics(NamedTuple):
    """All that a regression needs of its rows."""

    gram: Float[Array, "features features"]
    cross: Float[Array, "features outputs"]
    squares: Squares
    rows: Float[Array, ""]


class RegressionPrior(NamedTuple):
    """Weights ~ N(mean, noise x inverse(precision)); a `mean` of `None` is zero.

    The noise is InvGamma(dof / 2, squares / 2) for each output, or InvWishart(dof, squares). A
    `precision` that is a vector is the matrix's diagonal.
    """

    precision: Float[Array, "features features"] | Float[Array, " features"]
    squares: Squares | float
    dof: Float[ArrayLike, ""]
    mean: Float[Array, "features outputs"] | None = None


class RegressionPosterior(NamedTuple):
    """The weights' covariance is noise x root root', and `variance` is squares / dof."""

    mean: Float[Array, "features outputs"]
    root: Float[Array, "features features"]
    variance: Squares
    dof: Float[Array, ""]


def statistics(
    features: Float[Array, "features rows"],
    targets: Float[Array, "outputs rows"],
    weight: Float[Array, " rows"],
    full: bool = False,
) -> SufficientStatistics:
    """Sum the rows, each counted `weight` times. With `full`, the outputs may be correlated."""
    weighted = features * weight
    squares = matmul(weight * targets, targets.T) if full else jnp.sum(weight * targets**2, -1)
    gram, cross = matmul(weighted, features.T), matmul(weighted, targets.T)
    return SufficientStatistics(gram, cross, squares, weight.sum())


def _half_solve(matrix: Array, right: Array) -> tuple[Array, Array]:
    """With L the Cholesky factor of `matrix`, return its diagonal and inverse(L) @ right.

    Each step writes one row, which at a hundred features is ten times faster than `linalg`'s.
    """

    def add_row(pivot: int, done: Array) -> Array:
        row = table[pivot] - matmul(done[:, pivot], done)
        return done.at[pivot].set(row * jax.lax.rsqrt(row[pivot]))

    table = jnp.concatenate([matrix, right], axis=1)
    if not len(matrix):
        return jnp.diagonal(matrix), right
    done = jax.lax.fori_loop(0, len(matrix), add_row, jnp.zeros_like(table))
    return jnp.diagonal(done), done[:, len(matrix) :]


def _products(left: Array, right: Array, like: Squares) -> Squares:
    return matmul(left.T, right) if like.ndim == 2 else jnp.sum(left * right, axis=0)


def _with_prior(prior: RegressionPrior, sums: SufficientStatistics) -> SufficientStatistics:
    """The prior of the weights counts as further rows."""
    precision = prior.precision if prior.precision.ndim == 2 else jnp.diag(prior.precision)
    sums = sums._replace(gram=sums.gram + precision)
    if prior.mean is None:
        return sums
    pull = matmul(precision, prior.mean)
    squares = sums.squares + _products(prior.mean, pull, sums.squares)
    return sums._replace(cross=sums.cross + pull, squares=squares)


def _squares(prior: RegressionPrior, sums: SufficientStatistics, explained: Array) -> Squares:
    left = sums.squares - _products(explained, explained, sums.squares)
    return prior.squares + (left if left.ndim == 2 else jnp.maximum(left, 0))


@jax.jit
def update(prior: RegressionPrior, sums: SufficientStatistics) -> RegressionPosterior:
    """Return the posterior after all the rows at once."""
    sums, size = _with_prior(prior, sums), len(sums.gram)
    right = jnp.concatenate([jnp.eye(size, dtype=sums.gram.dtype), sums.cross], axis=1)
    inverse, explained = jnp.split(_half_solve(sums.gram, right)[1], [size], axis=1)
    dof = jnp.add(prior.dof, sums.rows)
    variance = _squares(prior, sums, explained) / dof
    return RegressionPosterior(matmul(inverse.T, explained), inverse.T, variance, dof)


@jax.jit
def log_evidence(prior: RegressionPrior, sums: SufficientStatistics) -> Float[Array, ""]:
    """Return the log-density of the targets, with the weights and the noise integrated out."""
    sums, outputs = _with_prior(prior, sums), sums.cross.shape[1]
    diagonal, explained = _half_solve(sums.gram, sums.cross)
    if prior.precision.ndim == 2:
        before = _half_solve(prior.precision, sums.cross[:, :0])[0]
    else:
        before = jnp.sqrt(prior.precision)
    shared = jnp.sum(jnp.log(before / diagonal)) - sums.rows / 2 * math.log(math.pi)

    def log_normaliser(squares: Squares, dof: ArrayLike) -> Array:
        if squares.ndim == 1:
            return jnp.sum(gammaln(dof / 2) - dof / 2 * jnp.log(squares))
        whitener = linalg.inverse_root(squares)
        return gammaln((dof - jnp.arange(outputs)) / 2).sum() + dof * linalg.log_diagonal(whitener)

    after = log_normaliser(_squares(prior, sums, explained), prior.dof + sums.rows)
    start = jnp.broadcast_to(prior.squares, sums.squares.shape)
    return outputs * shared + after - log_normaliser(start, prior.dof)


@jax.jit
def draw(
    key: PRNGKeyArray, posterior: RegressionPosterior
) -> tuple[Float[Array, "features outputs"], Squares]:
    """Draw the weights, and the noise's variances or covariance."""
    mean, root, variance, dof = posterior
    (size, outputs), full = mean.shape, variance.ndim == 2
    gamma_key, normal_key = jax.random.split(key)
    shapes = (dof - full * jnp.arange(outputs)) / 2
    chi_square = 2 * jnp.exp(draw_log_gamma(gamma_key, shapes.astype(mean.dtype)))
    normal = jax.random.normal(normal_key, (size + full * outputs, outputs), mean.dtype)
    change = matmul(root, normal[:size])
    if not full:
        noise = variance * dof / chi_square
        return mean + change * jnp.sqrt(noise), noise
    # Bartlett's decomposition of a Wishart matrix with the identity as its scale.
    lower = jnp.tril(normal[size:], -1) + jnp.diag(jnp.sqrt(chi_square))
    inverse = linalg.inverse_root(matmul(lower, lower.T))
    factor = matmul(inverse, linalg.root(variance * dof).T)
    return mean + matmul(change, factor), matmul(factor.T, factor)


@jax.jit
def draw_log_dirichlet(
    key: PRNGKeyArray, concentration: Float[Array, "... outcomes"]
) -> Float[Array, "... outcomes"]:
    """Draw the logs of probabilities, which do not underflow. A concentration of 0 gives -inf."""
    allowed = concentration > 0
    logs = draw_log_gamma(key, jnp.where(allowed, concentration, 1))
    return jax.nn.log_softmax(jnp.where(allowed, logs, -jnp.inf))


@jax.jit
def draw_log_gamma(key: PRNGKeyArray, shape: Float[Array, "..."]) -> Float[Array, "..."]:
    """The logs of gamma draws with rate 1, by Marsaglia and Tsang (2000).

    All entries share one rejection loop. JAX's own has a loop for each, which is far slower.
    """
    centre, tiny = shape + 2 / 3, jnp.finfo(shape.dtype).tiny  # of a draw whose shape is 1 more

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, logs, wanted = carry
        own = jax.random.fold_in(key, count)
        first, second, third = jax.random.uniform(own, (3, *shape.shape), shape.dtype, tiny)
        normal = ndtri(first)
        log_cube = 3 * jnp.log1p(normal / jnp.sqrt(9 * centre))
        # NaN, where the cube is negative, is rejected too.
        accepted = jnp.log(second) < normal**2 / 2 + centre * (log_cube - jnp.expm1(log_cube))
        drawn = jnp.log(centre) + log_cube + jnp.log(third) / shape
        return count + 1, jnp.where(wanted, drawn, logs), wanted & ~accepted

    start = (
        jnp.zeros((), jnp.uint32),
        jnp.full_like(shape, jnp.nan),
        (shape > 0) & (shape < jnp.inf),
    )
    return jax.lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


def dirichlet_log_ratio(
    concentration: Float[Array, "... outcomes"], counts: Array, probs: Array
) -> Float[Array, ""]:
    """The log of the prior's density at `probs` over the posterior's, summed over leading axes."""

    def log_beta(values: Array) -> Array:
        each = gammaln(jnp.where(concentration > 0, values, 1)).sum(-1)
        return each - gammaln(jnp.where(concentration.any(-1), values.sum(-1), 1))

    counts = jnp.where(concentration > 0, counts, 0)
    evidence = log_beta(concentration + counts) - log_beta(concentration)
    return evidence.sum() - xlogy(counts, probs).sum()
