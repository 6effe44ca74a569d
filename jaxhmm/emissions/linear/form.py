"""A regression in one standard shape: its density, and the sums that a fit needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import UNROLLED, einsum, if_any, matmul, total
from jaxhmm.emissions.linear.wide import Wide
from jaxhmm.emissions.noise import Density, Noise
from jaxhmm.emissions.window import Window


class Linear(NamedTuple):
    """A regression in one standard shape, whatever shapes its parameters were given in."""

    intercept: Float[Array, "regimes channels"]
    ar: Float[Array, "regimes order channels channels"]
    exog: Float[Array, "regimes channels regressors"]
    noise: Noise

    def slopes(self) -> Float[Array, "regimes channels inputs"]:
        """The coefficients of `inputs(window)`."""
        ar = self.ar.swapaxes(1, 2).reshape(*self.intercept.shape, -1)
        return jnp.concatenate([ar, self.exog], -1)

    def residuals(self, window: Window) -> Float[Array, "regimes channels rows"]:
        slopes, residuals = self.slopes(), window.y - self.intercept[..., None]
        if not slopes.size:
            return residuals
        if slopes[0].size > UNROLLED:
            return residuals - einsum("kdi,it->kdt", slopes, inputs(window))
        columns = [*(channel for lag in window.lags for channel in lag), *window.exog]
        for position, column in enumerate(columns):
            residuals -= slopes[..., position, None] * column
        return residuals

    def term_sizes(self, window: Window) -> Float[Array, "regimes channels #rows"]:
        """The root sum of squares of the mean's terms, each of which is rounded by itself.

        It is in units of each channel's noise, in which no square overflows.
        """
        scales = self.noise.scales()[..., None]
        squares, slopes = (self.intercept[..., None] / scales) ** 2, self.slopes() / scales
        if slopes.size:
            squares += total((slopes[..., None] * inputs(window)) ** 2, axis=2)
        return jnp.sqrt(squares)


class Sums(NamedTuple):
    rows: Float[Array, " regimes"]
    gram: Float[Array, "regimes inputs inputs"]  # the first input is a constant
    cross: Float[Array, "regimes channels inputs"]
    scatter: Float[Array, "regimes channels ..."]  # its diagonal, unless the noise has `cov`
    dof_score: Float[Array, " regimes"] | None = None


class Scorer(NamedTuple):
    form: Linear
    density: Density

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self._either(
            lambda: self.density.log(self.form.residuals(window), window.observed),
            lambda wide: wide.log_table(window),
        )

    def sums(self, window: Window, weights: Float[Array, "regimes rows"], paths: int = 1) -> Sums:
        """The statistics of a weighted regression of the residuals, with missing ones expected.

        One `gram` serves each run of so many `paths`.
        """

        def expanded(wide: Wide) -> Sums:
            count, (cross, scatter) = weights.sum(1), wide.moments(window, weights)
            return Sums(count, count[:, None, None], cross[..., None], scatter)

        return self._either(lambda: self._residual_sums(window, weights, paths), expanded)

    def _either(self, general: Callable[[], Any], expanded: Callable[[Wide], Any]) -> Any:
        mean, ar, exog, (sd, _, dof, _) = self.form
        if sd is None or dof is not None or ar.size or exog.size or mean.shape[1] <= UNROLLED:
            return general()
        wide = Wide.of(mean, sd)
        return if_any(wide.cancels, general, lambda: expanded(wide))

    def _residual_sums(self, window: Window, weights: Array, paths: int) -> Sums:
        form, density = self
        residuals, trusted, dof_score = form.residuals(window), weights, None
        if form.noise.dof is not None:
            dof, seen = form.noise.dof[:, None], total(window.observed.astype(weights.dtype))
            distance = density.distances(residuals, window.observed)[0]
            trusted = weights * (dof + seen) / (dof + distance)

            def logs(dof: Array) -> Array:
                return form.noise._replace(dof=dof).density().log_at(distance, 0, window.observed)

            slopes = jax.jvp(logs, (form.noise.dof,), (jnp.ones_like(form.noise.dof),))[1]
            dof_score = jnp.sum(weights * slopes, -1)
        residuals, uncertainty = density.completed(residuals, window.observed, weights)
        features = jnp.concatenate([jnp.ones_like(weights[:1]), inputs(window)])
        merged = trusted.reshape(-1, paths, trusted.shape[1]).sum(1) if paths > 1 else trusted
        if len(features) <= 8:
            gram = einsum("kt,ijt->kij", merged, features[:, None] * features)
        else:
            gram = einsum("kit,jt->kij", merged[:, None] * features, features)
        weighted = trusted[:, None] * residuals
        cross = einsum("kdt,it->kdi", weighted, features)
        if form.noise.cov is None:
            # Flat, since an axis of one channel makes XLA's reduction eight times slower.
            flat = (-1, residuals.shape[-1])
            squares = weighted.reshape(flat) * residuals.reshape(flat)
            scatter = matmul(squares, jnp.ones_like(squares[0])).reshape(cross.shape[:2])
        else:
            scatter = matmul(weighted, residuals.mT)
        count = gram[:, 0, 0] if form.noise.dof is None and paths == 1 else weights.sum(-1)
        return Sums(count, gram, cross, scatter + uncertainty, dof_score)

    def expected(self, sums: Sums, anchor: Linear) -> Float[Array, ""]:
        """The weighted log-likelihood, less a constant, from the `sums` of `anchor`.

        It is right to first order in the change of parameters.
        """
        form, (_, whitener, log_scale, _) = self
        change = jnp.concatenate(
            [(form.intercept - anchor.intercept)[..., None], form.slopes() - anchor.slopes()], -1
        )
        dof = form.noise.dof
        tails = 0 if dof is None or sums.dof_score is None else jnp.sum(sums.dof_score * dof)
        if whitener.ndim == 2:
            scatter = sums.scatter.reshape(whitener.shape) - 2 * jnp.sum(change * sums.cross, -1)
            return tails - jnp.sum(whitener**2 * scatter / 2 + sums.rows[:, None] * log_scale)
        scatter = sums.scatter - 2 * matmul(change, sums.cross.mT)
        distance = jnp.sum(matmul(whitener, scatter) * whitener)
        return tails - distance / 2 - jnp.sum(sums.rows * log_scale)


def inputs(window: Window) -> Float[Array, "inputs rows"]:
    """The lags, each with its channels together, and then the regressors."""
    return jnp.concatenate([window.lags.reshape(-1, window.y.shape[-1]), window.exog])
