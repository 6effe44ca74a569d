"""The sets that parameters live in: how to check a value, and how to move inside the set."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import log_sum_exp, matmul

# Wide enough for probabilities copied from a table with six decimals.
SUM_TOLERANCE = 1e-5


class Constraint:
    """Any finite number. Subclasses narrow it.

    A value and its free coordinates have the same shape. `held` marks the entries that keep the
    value which they have in `anchor`.
    """

    def check(self, name: str, value: np.ndarray) -> None:
        if not np.isfinite(value).all():
            raise ValueError(f"`{name}` holds NaN or infinity; give finite numbers.")

    def unconstrain(self, value: Array) -> Array:
        return value

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, free)

    def independent(self, value: Array, held: Array) -> Array:
        """Mark as many coordinates as the value has degrees of freedom."""
        return ~jnp.asarray(held)


class Positive(Constraint):
    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        if (value <= 0).any():
            raise ValueError(f"`{name}` must be positive, but holds {value.min():g}.")

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        limit = -np.log(jnp.finfo(free.dtype).tiny) - 1
        return jnp.where(held, anchor, jnp.exp(jnp.clip(free, -limit, limit)))


class LogOdds(Constraint):
    """The logs of unnormalised probabilities along the last axis. -inf stays -inf."""

    def check(self, name: str, value: np.ndarray) -> None:
        if not (value < np.inf).all() or not np.isfinite(value).any(-1).all():
            raise ValueError(
                f"`{name}` may hold -inf, but no NaN, no +inf and no row of only -inf."
            )

    def unconstrain(self, value: Array) -> Array:
        return jnp.where(value == -np.inf, 0, value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held | (anchor == -np.inf), anchor, free)

    def independent(self, value: Array, held: Array) -> Array:
        return ~held & (value > -np.inf)


class Fraction(Constraint):
    """At least 0 and below 1. An exact zero stays zero."""

    def check(self, name: str, value: np.ndarray) -> None:
        if not ((value >= 0) & (value < 1)).all():
            raise ValueError(f"`{name}` must be at least 0 and below 1.")

    def unconstrain(self, value: Array) -> Array:
        return jax.scipy.special.logit(jnp.where(value > 0, value, 0.5))

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        limit = -np.log(np.finfo(np.float32).eps)
        return jnp.where(held | (anchor == 0), anchor, jax.nn.sigmoid(free.clip(-limit, limit)))

    def independent(self, value: Array, held: Array) -> Array:
        return ~held & (value > 0)


class Simplex(Constraint):
    """Probabilities that sum to 1 along the last axis. Exact zeros stay zero."""

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        if (value < 0).any():
            raise ValueError(f"`{name}` holds {value.min():g}, but a probability is not negative.")
        sums = value.sum(-1, dtype=float)
        wrong = np.argwhere(np.abs(np.atleast_1d(sums) - 1) > SUM_TOLERANCE)
        if not len(wrong):
            return
        if value.ndim == 1:
            raise ValueError(f"`{name}` sums to {sums:.7g}, not 1.")
        transposed = value.ndim == 2 and np.allclose(value.sum(0), 1, atol=SUM_TOLERANCE)
        advice = "; its columns sum to 1, so pass its transpose." if transposed else "."
        row = ", ".join(map(str, wrong[0]))
        raise ValueError(f"Row {row} of `{name}` sums to {sums[*wrong[0]]:.7g}, not 1{advice}")

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(jnp.where(value > 0, value, 1))

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        held = held | (anchor == 0)
        left_over = 1 - jnp.sum(jnp.where(held, anchor, 0), -1, keepdims=True)
        total = log_sum_exp(jnp.where(held, -jnp.inf, free), -1)[..., None]
        # A share that underflowed would turn into an exact zero, which nothing can undo.
        lowest = np.log(jnp.finfo(free.dtype).tiny) + 1
        shares = jnp.exp(jnp.maximum(jnp.where(held, 0, free - total), lowest))
        return jnp.where(held, anchor, jnp.maximum(left_over, 0) * shares)

    def independent(self, value: Array, held: Array) -> Array:
        moving = ~held & (value > 0)
        largest = jnp.argmax(jnp.where(moving, value, -1), -1, keepdims=True)
        return moving & (jnp.arange(value.shape[-1]) != largest)


class PositiveDefinite(Constraint):
    """Covariance matrices on the last two axes. A matrix is held whole or not at all.

    The coordinates are the Cholesky factor's log diagonal and its rows divided by that diagonal,
    so that a change of units only shifts them.
    """

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        variances = np.diagonal(value, axis1=-2, axis2=-1).astype(float)
        if (variances > 0).all():
            correlation = value / np.sqrt(variances[..., None] * variances[..., None, :])
            if not np.allclose(correlation, correlation.swapaxes(-1, -2), rtol=0, atol=1e-5):
                raise ValueError(f"`{name}` must be symmetric.")
            if (np.linalg.eigvalsh(correlation) > 0).all():
                return
        raise ValueError(f"`{name}` must be positive definite, but is singular or indefinite.")

    def unconstrain(self, value: Array) -> Array:
        root = linalg.root(value)
        diagonal = jnp.diagonal(root, axis1=-2, axis2=-1)[..., None]
        return jnp.tril(root / diagonal, -1) + jnp.eye(value.shape[-1]) * jnp.log(diagonal)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        diagonal = jnp.exp(jnp.diagonal(free, axis1=-2, axis2=-1))[..., None]
        root = diagonal * (jnp.tril(free, -1) + jnp.eye(free.shape[-1]))
        return jnp.where(held, anchor, matmul(root, root.mT))

    def independent(self, value: Array, held: Array) -> Array:
        return ~held & jnp.tri(value.shape[-1], dtype=bool)


real = Constraint()
positive = Positive()
log_odds = LogOdds()
fraction = Fraction()
simplex = Simplex()
positive_definite = PositiveDefinite()
