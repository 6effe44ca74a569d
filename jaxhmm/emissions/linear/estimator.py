"""Weighted least squares for an emission with a linear mean, and the update of its noise."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.core.coordinates import Free
from jaxhmm.core.paths import Masks
from jaxhmm.core.validity import keeps_every_direction
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    Follows,
    SortKeys,
    Spread,
    centring,
    has_too_few,
)
from jaxhmm.emissions.linear.conjugate import GaussianRegression
from jaxhmm.emissions.linear.form import Linear, Sums
from jaxhmm.emissions.linear.restricted import least_squares
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.units import Units

FEWEST_DOF, GAUSSIAN_DOF = 0.3, 1e3


class RegressionSums(NamedTuple):
    sums: Sums
    anchor: Linear  # whose residuals were summed


class LinearEstimator(EmissionEstimator):
    @property
    def _exact_rows(self) -> int:
        """With no more rows than this, a regime's own noise could fit them exactly."""
        block = self.block
        inputs = 1 + block.order * block.n_channels + block.n_exog
        return inputs + (1 if block.noise_field == "sd" else block.n_channels)

    def statistics(self, data: Window, weights: Array) -> RegressionSums:
        scorer, paths = self.block._scorer(), self.block.n_regimes**self.block.memory
        sums = functools.partial(scorer.sums, paths=paths)
        return RegressionSums(sum_over_rows(sums, *self.with_prior(data, weights)), scorer.form)

    def expected(self, statistics: RegressionSums) -> Array:
        return self.block._scorer().expected(*statistics)

    @property
    def _is_regression(self) -> bool:
        """Whether each channel has its own coefficients and noise, in each regime."""
        block = self.block
        sizes = {"sd": block.n_channels, "ar": block.order * block.n_channels**2}
        found = ((block._field(name), size * block.n_regimes) for name, size in sizes.items())
        return all(value is None or value.size == size for value, size in found)

    @property
    def uses_em(self) -> bool:
        return self._is_regression

    def _joined(self, by_path: dict[str, Any], xp: Any, blank: Any) -> Any:
        """Coefficients as (regimes, channels, inputs), in the order of the regression's inputs."""
        block = self.block
        regimes, channels, order = block.n_regimes, block.n_channels, block.order

        def part(name: str, *shape: int) -> Any:
            found = by_path.get(name)
            if found is None:
                return np.full((regimes, *shape), blank)
            if name == "ar" and found.ndim == 2:
                found = found[..., None, None] * np.eye(channels, dtype=bool)
            return found.reshape(regimes, *shape)

        lags = part("ar", order, channels, channels).swapaxes(1, 2).reshape(regimes, channels, -1)
        parts = [part(block.level, channels, 1), lags, part("exog", channels, block.n_exog)]
        return xp.concatenate(parts, -1)

    def _split(self, joined: Array) -> Free:
        block = self.block
        regimes, channels, order = block.n_regimes, block.n_channels, block.order
        lags = joined[..., 1 : 1 + order * channels].reshape(regimes, channels, order, channels)
        lags = lags.swapaxes(1, 2)
        if order and block._field("ar").ndim == 2:
            lags = jnp.trace(lags, axis1=2, axis2=3) / channels**2
        parts = {
            block.level: joined[..., 0],
            "ar": lags,
            "exog": joined[..., 1 + order * channels :],
        }
        return {
            name: part.reshape(old.shape)
            for name, part in parts.items()
            if (old := block._field(name)) is not None
        }

    def maximise(self, statistics: Any) -> Any:
        # Least squares for a change of coefficients, which rounds better than their value.
        block = self.block
        if not self.uses_em:
            return block
        count, gram, cross, scatter, dof_score = statistics.sums
        noise = statistics.anchor.noise
        held, shared = (self._joined(masks, np, False) for masks in self.context[:2])
        change = least_squares(gram, cross, noise.scales() ** -2, held, shared)
        product = "kdi,kdi->kd" if noise.cov is None else "kdi,kei->kde"
        explained = einsum(product, change, 2 * cross - matmul(change, gram))
        scatter -= explained if noise.cov is None else (explained + explained.mT) / 2
        found = {name: block._field(name) + step for name, step in self._split(change).items()}
        if dof_score is not None:
            dof = block._field("dof")
            step = self._dof_step((dof_score if dof.ndim else dof_score.sum()) * dof, count)
            found["dof"] = dof * jnp.exp(step.clip(-0.3, 0.3))
        return block.replace(**found, **{block.noise_field: self._noise(scatter, count)})

    def _noise(self, scatter: Array, count: Array) -> Array:
        block, context = self.block, self.context
        name, old = block.noise_field, block._field(block.noise_field)
        count = context.pooled(name, jnp.broadcast_to(count, scatter.shape[::-1]).T)
        variance = context.pooled(name, scatter) / jnp.maximum(count, 1e-9)
        enough = (count > 0) & ~has_too_few(count, self._exact_rows + 0.5)
        if name == "sd":
            new = jnp.sqrt(jnp.maximum(variance, context.floor))
        else:
            # Only enough to factor it: the fit raises each conditional variance to its floor.
            diagonal = jnp.diagonal(variance, axis1=1, axis2=2)
            lift = 20 * jnp.finfo(variance.dtype).eps * jnp.abs(diagonal) + 1e-3 * context.floor
            new = variance + (lift + jnp.maximum(-diagonal, 0))[..., None] * jnp.eye(len(lift.T))
            new = new if name == "cov" else linalg.root(new)
        # With a prior, the imaginary rows have every direction that the sample has.
        if context.strength is not None:
            enough |= context.strength.max() > 0
        return jnp.where(enough.reshape(old.shape), new.reshape(old.shape), old)

    def _dof_step(self, gradient: Array, rows: Array) -> Array:
        dof = self.block._field("dof")
        information = 1.5 * self.block.n_channels / (dof + 1) ** 2 + 1e-4
        return gradient / (information * ((rows if dof.ndim else rows.sum()) + 0.5))

    def precondition(self, statistics: Any, gradient: Free) -> Free:
        block = self.block
        rows, gram = statistics.sums.rows + 0.5, statistics.sums.gram
        noise, name = block.own_form().noise, block.noise_field
        slope, held = self._joined(gradient, jnp, 0.0), self._joined(self.context.held, np, False)
        change = least_squares(gram, slope, jnp.ones(slope.shape[:2]), held, np.zeros_like(held))
        if noise.cov is None:
            change *= noise.scales()[..., None] ** 2
            values = rows * block.n_channels * block.n_regimes / gradient[name].size
            scale = (gradient[name].T / (2 * (values if gradient[name].ndim else values.mean()))).T
        else:
            change, root = matmul(noise.cov, change), noise.factor()
            diagonal = jnp.diagonal(root, axis1=1, axis2=2)
            unit, ratios = root / diagonal[:, None], diagonal[..., None] / diagonal[:, None]
            mixing = jnp.tril(matmul(unit.mT, jnp.tril(gradient[name], -1)), -1) * ratios**2
            scale = matmul(unit, mixing) + gradient[name] * jnp.eye(len(unit.T)) / 2
            scale /= rows[:, None, None]
        # A subclass's own parameters get a plain step.
        step = {path: slope / rows.mean() for path, slope in gradient.items()}
        if "dof" in gradient:
            step["dof"] = self._dof_step(gradient["dof"], rows)
        return step | self._split(change) | {name: scale}

    def conjugate(self) -> GaussianRegression | None:
        block = self.block
        if block.memory or not self._is_regression:
            return None
        return GaussianRegression.of(
            block, self.context, block.level, "ar", "exog", block.noise_field
        )

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        block = self.block
        name, lowest = block.noise_field, jnp.log(self.context.floor) / 2
        if name != "sd":
            lowest = jnp.where(np.eye(block.n_channels, dtype=bool), lowest, -np.inf)
        elif block._field(name).ndim < 2:
            lowest = lowest.max()
        found = super().bounds() | {name: (lowest, math.inf)}
        if "dof" in found:
            found["dof"] = math.log(FEWEST_DOF), math.log(10 * GAUSSIAN_DOF)
        return found

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        dof = self.block._field("dof")
        return {} if dof is None else {"dof": np.asarray(dof) > GAUSSIAN_DOF}

    def spreads(self) -> list[Spread]:
        block, name = self.block, self.block.noise_field
        own = not any(name in masks and masks[name].all() for masks in self.context[:2])
        variance = block.own_form().noise.conditional_scales()[:, None] ** 2
        return [Spread(np.arange(block.n_channels), own * self._exact_rows, variance=variance)]

    def entries_of(self, flags: np.ndarray) -> Masks:
        found, ar = super().entries_of(flags), self.block._field("ar")
        found.pop("ar", None)
        if ar is not None and (ar.ndim == 4 or self.block.n_channels == 1):
            own = flags[:, None, :, None] if ar.ndim == 4 else flags
            found["ar"] = np.broadcast_to(own, ar.shape)
        if "cov" in found:
            found["cov"] = found["cov"] | found["cov"].mT
        return found

    def follows(self) -> tuple[np.ndarray, int]:
        block = self.block
        if not (self._is_regression or block.n_channels == 1):
            return super().follows()
        mixed = block.level == "intercept" and (block.order or block.n_exog)
        how = centring(self.context, block.level) if mixed else Follows.CENTRE_AND_SCALE
        return np.full(block.n_channels, how), how

    def rescaled(self, y: Units, exog: Units) -> Any:
        block = self.block
        form, scale, name = block.own_form(), y.scale, block.noise_field
        level = form.intercept
        if block.level == "intercept":
            level += einsum("kpij,j->ki", form.ar, y.centre) + matmul(form.exog, exog.centre)
        found = {block.level: y.of(level), "exog": form.exog * exog.scale / scale[:, None]}
        if block.order and block._field("ar").ndim == 4:
            found["ar"] = form.ar * scale / scale[:, None]
        noise = block._field(name)
        divisors = {"cov": scale * scale[:, None], "root": scale[:, None]}
        found[name] = noise / divisors.get(name, scale if noise.ndim == 2 else scale[0])
        old = {name: block._field(name) for name in found}
        return block.replace(
            **{n: found[n].reshape(a.shape) for n, a in old.items() if a is not None}
        )

    def sort_keys(self) -> SortKeys:
        form = self.block.own_form()
        pull = jnp.maximum(1 - form.ar[:, :, 0, 0].sum(1), 0.02)
        return form.intercept[:, 0] / pull, form.intercept[:, 0], form.noise.scales()[:, 0] ** 2

    def storable(self, dtype: np.dtype) -> Any:
        return self.block.replace(**storable_noise(self.block._field("cov"), dtype))


def storable_noise(cov: np.ndarray | None, dtype: np.dtype) -> dict[str, Any]:
    """The change to a Cholesky factor, if rounding `cov` to `dtype` would lose a direction."""
    if cov is None or np.finfo(dtype).eps <= np.finfo(cov.dtype).eps:
        return {}
    finite = np.isfinite(cov).all((-2, -1), keepdims=True)
    usable = np.where(finite, cov, np.eye(cov.shape[-1]))
    try:
        if keeps_every_direction(usable, dtype):
            return {}
    except np.linalg.LinAlgError:  # of a fit that failed
        return {}
    return {"cov": None, "root": np.where(finite, np.linalg.cholesky(usable), np.nan)}
