"""Newton's step for each regime, with entries that may be held or shared."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.estimation import solve_information


def restricted_solve(
    information: Float[Array, "regimes systems size size"],
    right: Float[Array, "regimes systems size columns"],
    counts: Float[Array, " regimes"],
    held: np.ndarray,
    shared: np.ndarray,
) -> Array:
    """Solve for no change where `held`, and one change for all regimes where `shared`.

    The masks are (regimes, systems, size). A shared entry's right side is the regimes' sum.
    """
    own, common = (~held & ~shared)[..., None], shared[..., None]
    matrix = own * information * own.mT
    if not shared.any():
        return solve_information(matrix, own * right, counts)
    # Each regime's own entries are eliminated, which leaves one system for the shared ones.
    cross = own * information * common.mT
    both = solve_information(matrix, jnp.concatenate([cross, own * right], -1), counts)
    whole = common * jnp.concatenate([information * common.mT, right], -1)
    left, size = jnp.sum(whole - matmul(cross.mT, both), 0, keepdims=True), own.shape[-2]
    step = solve_information(left[..., :size], left[..., size:], counts.sum(keepdims=True))
    return step + both[..., size:] - matmul(both[..., :size], step)


def least_squares(
    gram: Float[Array, "regimes inputs inputs"],
    cross: Float[Array, "regimes channels inputs"],
    precision: Float[Array, "regimes channels"],
    held: np.ndarray,
    shared: np.ndarray,
) -> Float[Array, "regimes channels inputs"]:
    """The change of a regression's coefficients. Collinear inputs and empty regimes get none."""
    if not held.any() and not shared.any():
        return solve_information(gram, cross.mT, gram[:, 0, 0]).mT
    weight = (precision / precision.mean(0))[..., None, None] if shared.any() else 1
    information = jnp.broadcast_to(weight * gram[:, None], (*cross.shape, cross.shape[-1]))
    step = restricted_solve(information, weight * cross[..., None], gram[:, 0, 0], held, shared)
    return step[..., 0]
