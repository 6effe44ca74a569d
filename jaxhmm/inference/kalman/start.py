"""The state before row 0: as it is given, or stationary where it can be and diffuse elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.inference.kalman.gaussians import Gaussians
from jaxhmm.systems.base import WIDE_START, Equations, LinearSystem

# By the bytes of a float: the state is followed for 2 to this power of rows. After more, a unit
# root that was rounded would fade too.
DOUBLINGS = {4: 18, 8: 24}
FADED, LARGEST = 1e-6, 1e15


def first_state(system: LinearSystem, probs: Float[Array, " regimes"], narrow: bool) -> Gaussians:
    """With plain shapes. `probs` are row 0's, and `narrow` says that the start is known to be."""
    equations = system.equations()
    zeros = jnp.zeros_like(equations.dynamics[0])
    if (cov := system.initial_cov) is None:
        settles = jnp.ones(len(zeros), bool) if narrow else _settles(equations.dynamics)
        mean, cov = _stationary(equations, settles)
        mean, cov = (
            (probs if len(a) > 1 else jnp.ones(1)) @ a.swapaxes(0, -2) for a in (mean, cov)
        )
        found = Gaussians(mean, cov, jnp.diag(~settles) + zeros, jnp.ones((), bool))
    else:
        found = Gaussians(zeros[0], cov, zeros, jnp.zeros((), bool))
        if not narrow:
            is_wide, root = _is_wide(equations, cov), linalg.singular_root(cov)
            found = found._replace(cov=jnp.where(is_wide, 0, cov), wide=jnp.where(is_wide, root, 0))
    return found if system.initial_mean is None else found._replace(mean=system.initial_mean)


def _doublings(like: Array) -> int:
    return DOUBLINGS[like.dtype.itemsize]


def _settles(dynamics: Float[Array, "regimes size size"]) -> Bool[Array, " size"]:
    """The entries that forget their start in every regime."""

    def square(_: Array, power: Array) -> Array:
        return matmul(power, power).clip(-LARGEST, LARGEST)

    power = jax.lax.fori_loop(0, _doublings(dynamics), square, jax.lax.stop_gradient(dynamics))
    return jnp.all(abs(power) < FADED, (0, 2))


def _stationary(equations: Equations, settles: Array) -> tuple[Array, Array]:
    """Each regime's own mean and covariance of those entries, by doubling."""
    block = settles & settles[:, None]

    def double(carry: tuple[Array, ...], _: None) -> tuple[tuple, None]:
        power, mean, cov = carry
        mean, cov = mean + matmul(power, mean), cov + matmul(matmul(power, cov), power.mT)
        return (matmul(power, power), mean, cov), None

    power = jnp.where(block, equations.dynamics, 0)
    mean, cov = (
        jnp.broadcast_to(each, (max(len(each), len(power)), *each.shape[1:]))
        for each in ((settles * equations.state_intercept)[..., None], block * equations.state_cov)
    )
    _, mean, cov = jax.lax.scan(double, (power, mean, cov), None, _doublings(power))[0]
    return mean[..., 0], cov


def noise_variances(equations: Equations) -> Float[Array, "regimes channels"]:
    """What two rows' noise adds to each channel. The state's may take a row to reach it."""
    dynamics, state_cov, loading, cov, *_ = equations
    spread = state_cov + matmul(matmul(dynamics, state_cov), dynamics.mT)
    return jnp.sum(matmul(loading, spread) * loading, -1) + jnp.diagonal(cov, axis1=1, axis2=2)


def _is_wide(equations: Equations, cov: Array) -> Bool[Array, ""]:
    """Whether this precision would lose the noise in a sum with `cov`."""
    seen = einsum("kci,ij,kcj->kc", equations.loading, cov, equations.loading)
    limit = WIDE_START * np.finfo(np.float32).eps / np.finfo(cov.dtype).eps
    noise = noise_variances(equations)
    return jnp.any((seen > limit * noise) & (noise > 0))
