"""Weighted least squares for each regime, with coefficients that may be held or shared."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum
from jaxhmm.core.estimation import solve_information


def least_squares(
    gram: Float[Array, "regimes inputs inputs"],
    cross: Float[Array, "regimes channels inputs"],
    precision: Float[Array, "regimes channels"],
    held: np.ndarray,
    shared: np.ndarray,
) -> Float[Array, "regimes channels inputs"]:
    """The change of coefficients. Collinear inputs and empty regimes get none."""
    regimes, _, size = held.shape
    if not held.any() and not shared.any():
        return solve_information(gram, cross.mT, gram[:, 0, 0]).mT
    # One system for each channel, whose unknowns a 0/1 design matrix assigns to the regimes.
    unknown = np.where(shared, 0, np.arange(regimes)[:, None, None]) * size + np.arange(size)
    design = (unknown[..., None] == np.arange(regimes * size)) & ~held[..., None]
    design = design[..., design.any((0, 1, 2))].astype(gram.dtype)
    if not design.size:
        return jnp.zeros_like(cross)
    weighted = design * (precision / precision.mean(0))[..., None, None]
    matrix = einsum("kdiu,kij,kdjv->duv", weighted, gram, design)
    right = einsum("kdiu,kdi->du", weighted, cross)
    solution = solve_information(matrix[None], right[None, ..., None], gram[:, 0, 0].sum()[None])
    return einsum("kdiu,du->kdi", design, solution[0, ..., 0])
