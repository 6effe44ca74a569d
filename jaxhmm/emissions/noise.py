"""Gaussian and Student t noise, diagonal or full, with any channels missing."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul, total
from jaxhmm.emissions.continuous.incomplete import beta_tails
from jaxhmm.emissions.linear import gaps
from jaxhmm.emissions.special import stirling

LOG_TWO_PI = math.log(2 * math.pi)
Residuals = Float[Array, "regimes channels rows"]
Observed = Bool[Array, "channels rows"]


class Noise(NamedTuple):
    """Each regime's noise. Either `sd` or `cov` is given; with `dof` that is its scale."""

    sd: Float[Array, "regimes channels"] | None
    cov: Float[Array, "regimes channels channels"] | None = None
    dof: Float[Array, " regimes"] | None = None
    root: Float[Array, "regimes channels channels"] | None = None  # of `cov`, with more digits

    @classmethod
    def of(cls, sd: Any, cov: Any, root: Any, dof: Any = None) -> "Noise":
        return cls(sd, cov if root is None else matmul(root, root.mT), dof, root)

    def whitener(self) -> Float[Array, "regimes channels channels"]:
        """The inverse of the Cholesky factor of `cov`."""
        return linalg.inverse_root(self.cov) if self.root is None else _inverse_lower(self.root)

    def factor(self) -> Float[Array, "regimes channels channels"]:
        """The Cholesky factor of the scale matrix."""
        if self.cov is None:
            return self.scales()[..., None] * jnp.eye(self.scales().shape[1])
        return linalg.root(self.cov) if self.root is None else self.root

    def conditional_scales(self) -> Float[Array, "regimes channels"]:
        """Each channel's scale, given the channels before it."""
        if self.cov is None:
            return self.scales()
        return 1 / jnp.diagonal(self.whitener(), axis1=1, axis2=2)

    def scales(self) -> Float[Array, "regimes channels"]:
        if self.cov is None:
            assert self.sd is not None
            return self.sd
        return jnp.sqrt(jnp.diagonal(self.cov, axis1=1, axis2=2))

    def covariance(self) -> Float[Array, "regimes channels channels"]:
        """The noise's own covariance, which is infinite at 2 degrees of freedom or fewer."""
        scales = self.scales()
        cov = scales[..., None] ** 2 * jnp.eye(scales.shape[1]) if self.cov is None else self.cov
        if self.dof is None:
            return cov
        dof = self.dof[:, None, None]
        return jnp.where(dof > 2, cov * dof / jnp.where(dof > 2, dof - 2, 1), jnp.inf)

    def density(self) -> "Density":
        channels = self.scales().shape[1]
        if self.cov is None or channels == 1:
            whitener, log_scale = 1 / self.scales(), jnp.log(self.scales())
        else:
            whitener = self.whitener()
            log_scale = -linalg.log_diagonal(whitener)
        if self.dof is None:
            return Density(self, whitener, log_scale, None)
        constants = log_student_peak(self.dof, jnp.arange(1, channels + 1)[:, None])
        return Density(self, whitener, log_scale, constants)

    def standardised(self, residuals: Residuals, sizes: Array) -> tuple[Array, Array]:
        """Whitened residuals; and, in their units, the size of all that is rounded on the way to
        them. `sizes` are those of the means, in units of `scales`."""
        scales = self.scales()
        if self.cov is None:
            return residuals / scales[..., None], sizes
        whitener = self.whitener()
        gains = (whitener * scales[:, None]) ** 2
        # Rounding `cov` costs the square of what rounding its root does.
        own = 0 if self.root is not None else gains.sum(-1, keepdims=True)
        return matmul(whitener, residuals), jnp.sqrt(matmul(gains, sizes**2 + 1)) + own

    def sample(self, key: Array, regime: Array) -> Float[Array, " channels"]:
        normal_key, mixing_key = jax.random.split(key)
        draw = jax.random.normal(normal_key, self.scales().shape[1:])
        if self.cov is None:
            draw = draw * self.scales()[regime]
        else:
            draw = matmul(self.factor()[regime], draw)
        if self.dof is None:
            return draw
        half = self.dof[regime] / 2
        return draw * jnp.sqrt(half / jax.random.gamma(mixing_key, half))

    def tails(self, residuals: Float[Array, "regimes channels"]) -> tuple[Array, Array]:
        """Each channel's probability below and above its residual."""
        score = residuals / self.scales()
        if self.dof is None:
            return ndtr(score), ndtr(-score)
        dof = self.dof[:, None]
        far = beta_tails(dof / 2, 0.5, dof, score**2).below / 2
        return jnp.where(score < 0, far, 1 - far), jnp.where(score < 0, 1 - far, far)

    def shortfall(self, residuals: Float[Array, "regimes channels"]) -> Array:
        """The integral of each channel's distribution function up to its residual."""
        score = residuals / self.scales()
        partial_mean = jnp.exp(-(score**2 + LOG_TWO_PI) / 2)
        if self.dof is not None:
            dof = self.dof[:, None]
            logs = (1 - dof) / 2 * jnp.log1p(score**2 / dof) + log_student_peak(dof, 1)
            partial_mean = jnp.where(dof > 1, dof / (dof - 1) * jnp.exp(logs), jnp.inf)
        return residuals * self.tails(residuals)[0] + self.scales() * partial_mean


class Density(NamedTuple):
    """Noise with its constants worked out, ready to score many blocks of rows."""

    noise: Noise
    whitener: Array  # 1 / sd, or the inverse Cholesky factor of `cov`
    log_scale: Array  # half the log determinant: of each channel, or of `cov`
    constants: Float[Array, "observed regimes"] | None  # of Student's t

    def log(self, residuals: Residuals, observed: Observed) -> Float[Array, "regimes rows"]:
        return self.log_at(*self.distances(residuals, observed), observed)

    def log_at(self, distance: Array, log_scale: Any, observed: Observed) -> Array:
        count = total(observed.astype(distance.dtype))
        if self.noise.dof is None or self.constants is None:
            return -0.5 * distance - (log_scale + 0.5 * LOG_TWO_PI * count)
        dof, counts = self.noise.dof[:, None], jnp.arange(1, len(observed) + 1)[:, None, None]
        constant = total(jnp.where(count == counts, self.constants[..., None], 0))
        return constant - log_scale - (dof + count) / 2 * jnp.log1p(distance / dof)

    def distances(self, residuals: Residuals, observed: Observed) -> tuple[Array, Array]:
        """The squared Mahalanobis distance and half the log determinant, on observed channels."""
        residuals = jnp.where(observed, residuals, 0)
        if self.whitener.ndim == 2:
            log_scale = jnp.where(observed, self.log_scale[..., None], 0)
            return _over_channels((residuals * self.whitener[..., None]) ** 2), _over_channels(
                log_scale
            )
        usable = total(observed, jnp.logical_or)
        missing, whole = usable & ~observed, jnp.where(usable, self.log_scale[:, None], 0)

        def whole_rows() -> tuple[Array, Array]:
            return _over_channels(matmul(self.whitener, residuals) ** 2), whole

        def partial_rows() -> tuple[Array, Array]:
            whitened = matmul(self.whitener, residuals)
            found = gaps.fill(self.whitener, whitened, missing)
            return _over_channels((whitened + found.whitened) ** 2), whole + found.log_scale

        return gaps.branch(missing, partial_rows, whole_rows)

    def completed(self, residuals: Residuals, observed: Observed, weights: Array) -> tuple:
        """Residuals with the missing ones expected from the rest, and their summed uncertainty."""
        residuals, cov = jnp.where(observed, residuals, 0), self.noise.cov
        if len(observed) == 1:
            return residuals, 0.0
        missing = total(observed, jnp.logical_or) & ~observed
        if cov is None:
            missed = gaps.branch(
                missing,
                lambda: matmul(weights, missing.T.astype(weights.dtype)),
                lambda: jnp.zeros_like(self.whitener),
            )
            return residuals, missed * self.noise.scales() ** 2

        def partial_rows() -> tuple[Array, Array]:
            found = gaps.fill(self.whitener, matmul(self.whitener, residuals), missing, weights)
            return residuals + found.residuals, found.covariance

        return gaps.branch(missing, partial_rows, lambda: (residuals, jnp.zeros_like(cov)))


def log_student_peak(dof: Array, channels: Array | int) -> Array:
    """The log-density of a standard Student t at 0.

    A difference of two `gammaln` loses every digit when `dof` is large, and JAX's `betaln` has
    only seven near 16.
    """
    first, half = dof / 2, channels / 2
    rise = (first + half - 1) * jnp.log1p(half / first) - half
    return stirling(first + half) - stirling(first) + rise - half * LOG_TWO_PI


def _inverse_lower(matrix: Array) -> Array:
    """By forward substitution."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)

    def substitute(inverse: Array, place: Array) -> tuple[Array, None]:
        row = matrix[:, place, None]
        found = (identity[place] - matmul(row, inverse)) / row[..., place, None]
        return inverse + identity[place, :, None] * found, None

    return jax.lax.scan(substitute, jnp.zeros_like(matrix), jnp.arange(len(identity)))[0]


def _over_channels(terms: Residuals) -> Float[Array, "regimes rows"]:
    return total(terms, axis=1)
