"""The sets that parameters live in: how to check a value, and how to move inside the set."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import is_traced, log_sum_exp, matmul

# Wide enough for probabilities copied from a table with six decimals.
SUM_TOLERANCE = 1e-5
# An estimated probability or rate stays above about exp(this), so that what was never seen is not
# impossible.
LOWEST_LOG = -30.0


class Constraint:
    """Any finite number. Subclasses narrow it.

    A value and its free coordinates have the same shape. `held` marks the entries that keep the
    value which they have in `anchor`.
    """

    role: str = "level"  # of a field that declares none
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of the free coordinates, in a fit
    is_logarithmic = False  # whether a step of 1 in a free coordinate is large, in any units
    is_probability = False
    joint_axes = 0  # the last axes, along which entries move together, so are held together
    whole = ""  # completes "... is part of ", for such entries
    rank = 0  # in a fit, its coordinates may depend on the block's fields of a lower rank

    def check(self, name: str, value: np.ndarray) -> None:
        if not np.isfinite(value).all():
            raise ValueError(f"`{name}` holds NaN or infinity; give finite numbers.")

    def holds(self, value: Array) -> Bool[Array, "..."]:
        """`check` for traced values: flags that are all true if the value is in the set."""
        return jnp.isfinite(value)

    def unconstrain(self, value: Array) -> Array:
        return value

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, free)

    def independent(self, value: Any, held: Any) -> Any:
        """Mark as many coordinates as the value has degrees of freedom."""
        return ~held

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        """`value` plus and minus `margin`, taken on a scale that keeps both ends in the set."""
        return value - margin, value + margin

    def decoupled(self) -> "Constraint":
        """The same set, in the coordinates that suit a fit, which knows the data's units."""
        return self

    def among(self, fields: dict[str, Array]) -> "Constraint":
        """`decoupled`, given the values of the block's fields, for a set that depends on them."""
        return self.decoupled()


class Angle(Constraint):
    """Radians. Any number is allowed, and estimates lie between -pi and pi."""

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, wrapped(free))

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        if margin >= math.pi:
            return -math.pi, math.pi
        return wrapped(value - margin), wrapped(value + margin)


def wrapped(radians: Any) -> Any:
    """The same angle, between -pi and pi."""
    return (radians + math.pi) % math.tau - math.pi


class Positive(Constraint):
    role = "scale"
    is_logarithmic = True

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        if (value <= 0).any():
            raise ValueError(f"`{name}` must be positive, but holds {value.min():g}.")

    def holds(self, value: Array) -> Array:
        return (value > 0) & (value < jnp.inf)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        limit = -np.log(jnp.finfo(free.dtype).tiny) - 1
        return jnp.where(held, anchor, jnp.exp(jnp.clip(free, -limit, limit)))

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        factor = math.exp(min(margin / value, 700))
        return value / factor, value * factor


class LogOdds(Constraint):
    """The logs of unnormalised probabilities along the last axis. -inf stays -inf."""

    is_logarithmic = True

    def check(self, name: str, value: np.ndarray) -> None:
        if not (value < np.inf).all() or not np.isfinite(value).any(-1).all():
            raise ValueError(
                f"`{name}` may hold -inf, but no NaN, no +inf and no row of only -inf."
            )

    def holds(self, value: Array) -> Array:
        return (value < jnp.inf) & jnp.isfinite(value).any(-1, keepdims=True)

    def unconstrain(self, value: Array) -> Array:
        return jnp.where(value == -np.inf, 0, value)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held | (anchor == -np.inf), anchor, free)

    def independent(self, value: Any, held: Any) -> Any:
        return ~held & (value > -np.inf)


class Probability(Constraint):
    """From 0 to 1. An exact 0 or 1 stays so."""

    # Further from 1 than float32's rounding, or an estimate would become an exact 1.
    bounds = (LOWEST_LOG, -math.log(np.finfo(np.float32).eps))
    is_logarithmic = is_probability = True

    def check(self, name: str, value: np.ndarray) -> None:
        if not ((value >= 0) & (value <= 1)).all():
            raise ValueError(f"`{name}` must lie between 0 and 1.")

    def holds(self, value: Array) -> Array:
        return (value >= 0) & (value <= 1)

    def unconstrain(self, value: Array) -> Array:
        return jax.scipy.special.logit(value).clip(*self.bounds)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        exact = (anchor == 0) | (anchor == 1)
        return jnp.where(held | exact, anchor, jax.nn.sigmoid(_within(free, *self.bounds)))

    def independent(self, value: Any, held: Any) -> Any:
        return ~held & (value > 0) & (value < 1)

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        if not 0 < value < 1:
            return value, value
        odds = positive.interval(value / (1 - value), margin / (1 - value) ** 2)
        return 1 - 1 / (1 + odds[0]), 1 - 1 / (1 + odds[1])


class Fraction(Probability):
    """At least 0 and below 1. An exact zero stays zero."""

    def check(self, name: str, value: np.ndarray) -> None:
        if not ((value >= 0) & (value < 1)).all():
            raise ValueError(f"`{name}` must be at least 0 and below 1.")

    def holds(self, value: Array) -> Array:
        return (value >= 0) & (value < 1)


def _within(free: Array, lowest: float, highest: float) -> Array:
    """`clip`, with the whole gradient on a bound itself."""
    return jnp.where(free < lowest, lowest, jnp.where(free > highest, highest, free))


class Simplex(Constraint):
    """Probabilities that sum to 1 along the last axis. Exact zeros stay zero."""

    bounds = (LOWEST_LOG, 4.0)
    is_logarithmic = is_probability = True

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

    def holds(self, value: Array) -> Array:
        return (value >= 0) & (jnp.abs(value.sum(-1, keepdims=True) - 1) <= SUM_TOLERANCE)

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

    def independent(self, value: Any, held: Any) -> Any:
        moving = ~held & (value > 0)
        largest = (value * moving).argmax(-1, keepdims=True)
        return moving & (largest != np.arange(value.shape[-1]))

    def interval(self, value: float, margin: float) -> tuple[float, float]:
        return probability.interval(value, margin)


class CholeskyFactor(Constraint):
    """Lower-triangular matrices with a positive diagonal, each held whole or not at all.

    The coordinates are the log diagonal, and the rows divided by the diagonal, so that a change of
    units only shifts them. With `by_column` the columns are divided instead. That makes them each
    channel's regression on the channels before it, which stays apart from its noise even where
    the channels are nearly collinear.
    """

    role = "scale"
    joint_axes, whole = 2, "a covariance matrix; name whole matrices"

    def __init__(self, by_column: bool = False) -> None:
        self.by_column = by_column

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        if np.triu(value, 1).any() or (np.diagonal(value, axis1=-2, axis2=-1) <= 0).any():
            raise ValueError(f"`{name}` must be lower triangular, with a positive diagonal.")

    def holds(self, value: Array) -> Array:
        return jnp.isfinite(value) & (jnp.diagonal(value, axis1=-2, axis2=-1)[..., None] > 0)

    def _divisor(self, matrix: Array) -> Array:
        return jnp.expand_dims(jnp.diagonal(matrix, axis1=-2, axis2=-1), -1 - self.by_column)

    def _factor(self, free: Array) -> Array:
        return jnp.exp(self._divisor(free)) * (jnp.tril(free, -1) + jnp.eye(free.shape[-1]))

    def unconstrain(self, value: Array) -> Array:
        diagonal = self._divisor(value)
        return jnp.tril(value / diagonal, -1) + jnp.eye(value.shape[-1]) * jnp.log(diagonal)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, self._factor(free))

    def independent(self, value: Any, held: Any) -> Any:
        return ~held & np.tri(value.shape[-1], dtype=bool)

    def decoupled(self) -> Constraint:
        return type(self)(by_column=True)


class PositiveDefinite(CholeskyFactor):
    """Covariance matrices on the last two axes, in the coordinates of their Cholesky factors."""

    def check(self, name: str, value: np.ndarray) -> None:
        real.check(name, value)
        variances = np.diagonal(value, axis1=-2, axis2=-1).astype(float)
        if (variances > 0).all():
            correlation = value / np.sqrt(variances[..., None] * variances[..., None, :])
            if not np.allclose(correlation, correlation.swapaxes(-1, -2), rtol=0, atol=1e-5):
                raise ValueError(f"`{name}` must be symmetric.")
            if (np.linalg.eigvalsh(correlation) > 0).all():
                return
        raise ValueError(f"`{name}` must be positive definite, but is singular or indefinite.")

    def unconstrain(self, value: Array) -> Array:
        whitener = linalg.inverse_root(value)
        # From the whitener's diagonal, which has its digits when the matrix is nearly singular.
        diagonal = jnp.eye(value.shape[-1]) / self._divisor(whitener)
        return super().unconstrain(jnp.tril(matmul(value, whitener.mT), -1) + diagonal)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        root = self._factor(free)
        return jnp.where(held, anchor, matmul(root, root.mT))


class PositiveSemidefinite(CholeskyFactor):
    """Covariance matrices that may be singular. A column of their factor that is zero stays so."""

    def check(self, name: str, value: np.ndarray) -> None:
        real.check(name, value)
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            return  # the block names the shape that it needs
        variances = np.diagonal(value, axis1=-2, axis2=-1).astype(float)
        scales = np.sqrt(np.where(variances > 0, variances, np.abs(value).max() * 1e-30 + 1e-300))
        correlation = value / scales[..., None] / scales[..., None, :]
        if not np.allclose(correlation, correlation.swapaxes(-1, -2), rtol=0, atol=1e-5):
            raise ValueError(f"`{name}` must be symmetric.")
        is_diagonal = np.count_nonzero(value) == np.count_nonzero(variances)
        if variances.min() < 0 or (
            not is_diagonal and np.linalg.eigvalsh(correlation).min() < -1e-5
        ):
            raise ValueError(
                f"`{name}` must be positive semidefinite, but has a negative variance."
            )

    def holds(self, value: Array) -> Array:
        variances = jnp.diagonal(value, axis1=-2, axis2=-1)
        bound = jnp.sqrt(variances[..., None]) * jnp.sqrt(variances[..., None, :])
        return jnp.isfinite(value) & (jnp.abs(value) <= bound * (1 + 1e-4))

    def _kept(self, value: Any) -> Any:
        """The entries of the factor in a column that is not zero."""
        pivots = jnp.diagonal(linalg.singular_root(value), axis1=-2, axis2=-1)
        return (pivots > 0)[..., None, :] & np.tri(value.shape[-1], dtype=bool)

    def unconstrain(self, value: Array) -> Array:
        factor = jnp.where(self._kept(value), linalg.singular_root(value), jnp.eye(value.shape[-1]))
        return CholeskyFactor(by_column=True).unconstrain(factor)

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        has_noise = (jnp.diagonal(anchor, axis1=-2, axis2=-1) > 0)[..., None]
        root = CholeskyFactor(by_column=True)._factor(free) * (self._kept(anchor) & has_noise)
        return jnp.where(held, anchor, matmul(root, root.mT))

    def independent(self, value: Any, held: Any) -> Any:
        has_noise = (value.diagonal(axis1=-2, axis2=-1) > 0)[..., None]
        kept = self._kept(value)
        return ~held & has_noise & (kept if is_traced(kept) else np.asarray(kept))


class Stationary(Constraint):
    """The coefficients of a stationary autoregression, on the last axis, lag 1 first.

    The coordinates are the inverse tanh of the partial autocorrelations (Barndorff-Nielsen and
    Schou 1973). A scalar is one lag.
    """

    role = "lag"
    bounds = (-7.0, 7.0)  # so that float32 still tells a partial autocorrelation from 1
    is_logarithmic = True
    joint_axes, whole = 1, "a stationary autoregression; name all its lags"

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        with np.errstate(all="ignore"):
            if not (np.abs(_partial_autocorrelations(value.astype(float), np)) < 1).all():
                raise ValueError(f"`{name}` must be the lags of a stationary autoregression.")

    def holds(self, value: Array) -> Array:
        return jnp.abs(_partial_autocorrelations(value, jnp)) < 1

    def unconstrain(self, value: Array) -> Array:
        return jnp.arctanh(_partial_autocorrelations(value, jnp))

    def constrain(self, free: Array, anchor: Array, held: Array) -> Array:
        partial = jnp.atleast_1d(jnp.tanh(_within(free, *self.bounds)))
        lags = partial[..., :0]
        for lag in range(partial.shape[-1]):  # Durbin and Levinson's recursion
            last = partial[..., lag, None]
            lags = jnp.concatenate([lags - last * lags[..., ::-1], last], -1)
        return jnp.where(held, anchor, lags.reshape(free.shape))


def _partial_autocorrelations(value: Any, xp: Any) -> Any:
    lags = xp.atleast_1d(value)
    found = lags[..., :0]
    while lags.shape[-1]:
        lags, last = lags[..., :-1], lags[..., -1:]
        found = xp.concatenate([last, found], -1)
        lags = (lags + last * lags[..., ::-1]) / (1 - last**2)
    return found.reshape(value.shape)


real = Constraint()
angle = Angle()
positive = Positive()
log_odds = LogOdds()
probability = Probability()
fraction = Fraction()
simplex = Simplex()
stationary = Stationary()
cholesky_factor = CholeskyFactor()
positive_definite = PositiveDefinite()
positive_semidefinite = PositiveSemidefinite()
