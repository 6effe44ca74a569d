"""What follows from having a linear mean and Gaussian or Student t noise: verbs, and a fit."""

import abc
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FitContext, SummaryLine, column_name
from jaxhmm.core.paths import Masks, Parameter
from jaxhmm.emissions.base import (
    QUIETEST,
    Blueprint,
    Collapse,
    Follows,
    TableEmission,
    centring,
    one_row,
)
from jaxhmm.emissions.linear.conjugate import GaussianRegression
from jaxhmm.emissions.linear.form import Linear, Scorer, Sums
from jaxhmm.emissions.linear.least_squares import least_squares
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.messages import Message, Option
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units

FIRST_DOF, FEWEST_DOF, GAUSSIAN_DOF = 6.0, 0.3, 1e3
# The variance, in standard units, of a channel given others of which it is a combination.
DEPENDENT_VARIANCE = 1e-3


class RegressionSums(NamedTuple):
    sums: Sums
    anchor: Linear  # whose residuals were summed


class LinearEmission(TableEmission):
    """A subclass has a level, and one of `sd`, `cov` and `root`; and maybe `ar`, `exog`, `dof`."""

    level: ClassVar[str] = "mean"

    @abc.abstractmethod
    def linear(self) -> Linear:
        """One regression for each row of its table."""

    def own_form(self) -> Linear:
        """Its parameters in the standard shapes, for each regime."""
        return self.linear()

    @property
    def noise_field(self) -> str:
        return next(name for name in ("sd", "cov", "root") if getattr(self, name) is not None)

    @property
    def _is_plain(self) -> bool:
        """Whether the density is still the linear one, which a subclass may have replaced."""
        return type(self).log_table is LinearEmission.log_table

    def _scorer(self) -> Scorer:
        form = self.linear()
        return Scorer(form, form.noise.density())

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self._scorer().log_table(window)

    def prepared(self) -> PyTree:
        return self._scorer() if self._is_plain else self

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return self.row_moments(lags, exog)[0][regime] + self.linear().noise.sample(key, regime)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        form = self.linear()
        return form.noise.tails(form.residuals(one_row(y, lags, exog))[..., 0])

    def moments(self, exog: Array) -> tuple[Array, Array] | None:
        return None if self.order else self.row_moments(self.first_lags(), exog)

    def row_moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        form = self.linear()
        mean = -form.residuals(one_row(jnp.zeros(self.n_channels), lags, exog))[..., 0]
        return mean, jnp.diagonal(form.noise.covariance(), axis1=1, axis2=2)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        form = self.linear()
        return form.noise.shortfall(form.residuals(one_row(y, lags, exog))[..., 0])

    def noise(self) -> Float[Array, " channels"]:
        noise = self.linear().noise
        return (noise.scales() if noise.root is None else noise.conditional_scales()).max(0)

    def _field(self, name: str) -> Any:
        return getattr(self, name, None)

    def options(self) -> dict[str, Any]:
        family = "gaussian" if self._field("dof") is None else "student"
        covariance = "diagonal" if self.noise_field == "sd" else "full"
        wide = {"covariance": covariance} if self.n_channels > 1 else {}
        return {"family": family, "form": "intercept"} | wide

    @property
    def light_tails(self) -> np.ndarray:
        return np.full(self.n_channels, self._field("dof") is None)

    @property
    def _is_regression(self) -> bool:
        """Whether each channel has its own coefficients and noise, in each regime."""
        sizes = {"sd": self.n_channels, "ar": self.order * self.n_channels**2}
        found = ((self._field(name), size * self.n_regimes) for name, size in sizes.items())
        return all(value is None or value.size == size for value, size in found)

    @property
    def uses_em(self) -> bool:
        return self._is_regression

    @property
    def _fewest_rows(self) -> float:
        """With no more rows than this, a regime's own noise could fit them exactly."""
        inputs = 1 + self.order * self.n_channels + self.n_exog
        return inputs + (1 if self.noise_field == "sd" else self.n_channels) + 0.5

    def statistics(self, data: Window, weights: Array, context: FitContext) -> PyTree:
        rows, scorer = super().statistics(data, weights, context), self._scorer()
        sums = functools.partial(scorer.sums, paths=self.n_regimes**self.memory)
        found = RegressionSums(sum_over_rows(sums, *rows), scorer.form)
        return found if self._is_plain else _Replaced(*found, rows)

    def expected(self, statistics: Any) -> Array:
        if not self._is_plain:
            return super().expected(statistics.rows)
        return self._scorer().expected(*statistics)

    def _joined(self, by_path: dict[str, Any], xp: Any, blank: Any) -> Any:
        """Coefficients as (regimes, channels, inputs), in the order of the regression's inputs."""
        regimes, channels, order = self.n_regimes, self.n_channels, self.order

        def part(name: str, *shape: int) -> Any:
            found = by_path.get(name)
            if found is None:
                return np.full((regimes, *shape), blank)
            if name == "ar" and found.ndim == 2:
                found = found[..., None, None] * np.eye(channels, dtype=bool)
            return found.reshape(regimes, *shape)

        lags = part("ar", order, channels, channels).swapaxes(1, 2).reshape(regimes, channels, -1)
        parts = [part(self.level, channels, 1), lags, part("exog", channels, self.n_exog)]
        return xp.concatenate(parts, -1)

    def _split(self, joined: Array) -> Free:
        regimes, channels, order = self.n_regimes, self.n_channels, self.order
        lags = joined[..., 1 : 1 + order * channels].reshape(regimes, channels, order, channels)
        lags = lags.swapaxes(1, 2)
        if order and self._field("ar").ndim == 2:
            lags = jnp.trace(lags, axis1=2, axis2=3) / channels**2
        parts = {
            self.level: joined[..., 0],
            "ar": lags,
            "exog": joined[..., 1 + order * channels :],
        }
        return {
            name: part.reshape(old.shape)
            for name, part in parts.items()
            if (old := self._field(name)) is not None
        }

    def maximise(self, statistics: Any, context: FitContext) -> Self:
        # Least squares for a change of coefficients, which rounds better than their value.
        if not self.uses_em:
            return self
        count, gram, cross, scatter, dof_score = statistics.sums
        noise = statistics.anchor.noise
        held, shared = (self._joined(masks, np, False) for masks in context[:2])
        change = least_squares(gram, cross, noise.scales() ** -2, held, shared)
        product = "kdi,kdi->kd" if noise.cov is None else "kdi,kei->kde"
        explained = einsum(product, change, 2 * cross - matmul(change, gram))
        scatter -= explained if noise.cov is None else (explained + explained.mT) / 2
        found = {name: self._field(name) + step for name, step in self._split(change).items()}
        if dof_score is not None:
            dof = self._field("dof")
            step = self._dof_step((dof_score if dof.ndim else dof_score.sum()) * dof, count)
            found["dof"] = dof * jnp.exp(step.clip(-0.3, 0.3))
        return self.replace(**found, **{self.noise_field: self._noise(scatter, count, context)})

    def _noise(self, scatter: Array, count: Array, context: FitContext) -> Array:
        name, old = self.noise_field, self._field(self.noise_field)
        count = context.pooled(name, jnp.broadcast_to(count, scatter.shape[::-1]).T)
        variance = context.pooled(name, scatter) / jnp.maximum(count, 1e-9)
        enough = count > jnp.minimum(self._fewest_rows, 0.5 * count.mean(0))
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
        dof = self._field("dof")
        information = 1.5 * self.n_channels / (dof + 1) ** 2 + 1e-4
        return gradient / (information * ((rows if dof.ndim else rows.sum()) + 0.5))

    def precondition(self, statistics: Any, gradient: Free, context: FitContext) -> Free:
        rows, gram = statistics.sums.rows + 0.5, statistics.sums.gram
        noise, name = self.own_form().noise, self.noise_field
        slope, held = self._joined(gradient, jnp, 0.0), self._joined(context.held, np, False)
        change = least_squares(gram, slope, jnp.ones(slope.shape[:2]), held, np.zeros_like(held))
        if noise.cov is None:
            change *= noise.scales()[..., None] ** 2
            values = rows * self.n_channels * self.n_regimes / gradient[name].size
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

    def conjugate(self, context: FitContext) -> GaussianRegression | None:
        if self.memory or not (self._is_plain and self._is_regression):
            return None
        return GaussianRegression.of(self, context, self.level, "ar", "exog", self.noise_field)

    def bounds(self, context: FitContext) -> dict[str, tuple[Any, Any]]:
        name, lowest = self.noise_field, jnp.log(context.floor) / 2
        if name != "sd":
            lowest = jnp.where(np.eye(self.n_channels, dtype=bool), lowest, -np.inf)
        elif self._field(name).ndim < 2:
            lowest = lowest.max()
        found = super().bounds(context) | {name: (lowest, math.inf)}
        if "dof" in found:
            found["dof"] = math.log(FEWEST_DOF), math.log(10 * GAUSSIAN_DOF)
        return found

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        dof = self._field("dof")
        return {} if dof is None else {"dof": np.asarray(dof) > GAUSSIAN_DOF}

    def noise_limits(self, steps: Array, resolution: Array, dead: Array) -> tuple[Array, Array]:
        floor, dead = super().noise_limits(steps, resolution, dead)
        if self.noise_field == "sd":
            return floor, dead
        # Directions only, so that neither outliers nor jumps between regimes pass for dependence.
        steps = jnp.where(jnp.isnan(steps), 0, steps)
        lengths = jnp.linalg.norm(steps, axis=1, keepdims=True)
        directions = steps / jnp.where(lengths > 0, lengths, 1)
        spread = matmul(directions.T, directions)
        own, small = spread.diagonal(), max(1e-12, 100 * jnp.finfo(steps.dtype).eps)
        spread += jnp.diag(small * own + (own == 0))
        # The share of a channel's variance that the channels before it leave unexplained.
        left = linalg.inverse_root(spread).diagonal() ** -2 / spread.diagonal()
        dependent = left < 10 * small * len(own)
        floor = jnp.maximum(
            floor * jnp.maximum(left, small / QUIETEST**2), resolution**2 / math.tau
        )
        return jnp.where(dependent, DEPENDENT_VARIANCE, floor), dead | dependent

    def collapse(self, occupancy: Array, context: FitContext) -> Collapse:
        variance, name = self.own_form().noise.conditional_scales() ** 2, self.noise_field
        own = not any(name in masks and masks[name].all() for masks in context[:2])
        thin = occupancy < jnp.minimum(
            self._fewest_rows + 1 if own else 1.5, 0.5 * occupancy.mean()
        )
        alive = ~context.dead
        log_scale = jnp.sum(alive * jnp.log(variance), 1) / jnp.maximum(2 * alive.sum(), 1)
        narrow = log_scale < jnp.sum(occupancy * log_scale) / occupancy.sum() - math.log(20)
        narrow &= own & (occupancy > 0.5) & (occupancy < 6 * self._fewest_rows)
        return Collapse(thin, narrow, (variance < 1.5 * context.floor) & alive)

    def shortage(self, rows: int, context: FitContext) -> Message | None:
        name = self.noise_field
        matrices = 1 if name in context.shared else self.n_regimes
        if name == "sd" or name in context.held or rows > matrices * self.n_channels:
            return None
        what = f"{matrices} full covariance(s) of {self.n_channels} channels; use "
        return Message(what, Option("covariance", "diagonal"), ".")

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        if not (self._is_plain and (self._is_regression or self.n_channels == 1)):
            return super().follows(context)
        mixed = self.level == "intercept" and (self.order or self.n_exog)
        how = centring(context, self.level) if mixed else Follows.CENTRE_AND_SCALE
        return np.full(self.n_channels, how), how

    def rescaled(self, y: Units, exog: Units) -> Self:
        form, scale, name = self.own_form(), y.scale, self.noise_field
        level = form.intercept
        if self.level == "intercept":
            level += einsum("kpij,j->ki", form.ar, y.centre) + matmul(form.exog, exog.centre)
        found = {self.level: y.of(level), "exog": form.exog * exog.scale / scale[:, None]}
        if self.order and self._field("ar").ndim == 4:
            found["ar"] = form.ar * scale / scale[:, None]
        noise = self._field(name)
        divisors = {"cov": scale * scale[:, None], "root": scale[:, None]}
        found[name] = noise / divisors.get(name, scale if noise.ndim == 2 else scale[0])
        old = {name: self._field(name) for name in found}
        return self.replace(
            **{n: found[n].reshape(a.shape) for n, a in old.items() if a is not None}
        )

    def sort_keys(self) -> tuple[Array, Array, Array]:
        form = self.own_form()
        pull = jnp.maximum(1 - form.ar[:, :, 0, 0].sum(1), 0.02)
        return form.intercept[:, 0] / pull, form.intercept[:, 0], form.noise.scales()[:, 0] ** 2

    def storable(self, dtype: np.dtype) -> Self:
        return self.replace(**storable_noise(self._field("cov"), dtype))

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in super().summary_lines(names):
            if line.path not in ("cov", "root") or line.entry[0] >= line.entry[1]:
                yield line

    def label(self, path: str, item: Parameter, index: tuple[int, ...], names: Names) -> str:
        def channel(place: int) -> str:
            return column_name(names.columns, "channel", index[place])

        if path == "ar":
            effect = f" of {channel(2)} on {channel(1)}" if index[1:] else ""
            return f"lag {index[0] + 1}{effect}"
        if path in ("sd", "cov") and self._field("dof") is not None:
            path = "scale" if path == "sd" else "scale matrix"
        if item.value.ndim == 3 and item.role == "scale":
            return f"{path} of {channel(0)}, {channel(1)}"
        return super().label(path, item, index, names)


class _Replaced(NamedTuple):
    """The statistics of a subclass with another density: the sums still make a good step."""

    sums: Sums
    anchor: Linear
    rows: Any


def blank_noise(blueprint: Blueprint, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Unit noise, as keyword arguments, for a level of this `shape`."""
    noise = {"sd": np.ones(shape)}
    if blueprint.n_channels > 1 and blueprint.covariance == "full":
        noise = {"cov": np.zeros((*shape, 1)) + np.eye(shape[-1])}
    if blueprint.family == "student":
        noise["dof"] = np.full(blueprint.n_regimes, FIRST_DOF)
    return noise


def storable_noise(cov: np.ndarray | None, dtype: np.dtype) -> dict[str, Any]:
    """The change to a Cholesky factor, if rounding `cov` to `dtype` would lose a direction."""
    if cov is None or np.finfo(dtype).eps <= np.finfo(cov.dtype).eps:
        return {}
    finite = np.isfinite(cov).all((-2, -1), keepdims=True)
    try:
        root = np.linalg.cholesky(np.where(finite, cov, np.eye(cov.shape[-1])))
    except np.linalg.LinAlgError:  # of a fit that failed
        return {}
    left = np.diagonal(root, axis1=-2, axis2=-1) ** 2 / np.sum(root**2, -1)
    if left.min() > 200 * np.finfo(dtype).eps:
        return {}
    return {"cov": None, "root": np.where(finite, root, np.nan)}
