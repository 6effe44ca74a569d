"""A mixture of Gaussians in each regime."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend.numerics import log_sum_exp, safe_log
from jaxhmm.core.constraints import cholesky_factor, positive, positive_definite, simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FitContext, column_name, share_step, shares
from jaxhmm.core.parameters import assemble, check_shape, parameter
from jaxhmm.core.paths import Parameter
from jaxhmm.emissions.base import Blueprint, Collapse, TableEmission
from jaxhmm.emissions.gaussian import Gaussian, check_one_noise
from jaxhmm.emissions.linear.emission import blank_noise, storable_noise
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import Message
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units


class GaussianMixture(TableEmission):
    """A mixture of M Gaussians in each regime.

    Args:
        weights: (K, M), the components' shares.
        mean: (K, M), or (K, M, D) for D channels.
        sd: Shaped like `mean`: the standard deviations of independent channels.
        cov: (K, M, D, D), in place of `sd`.
        root: The lower Cholesky factor of `cov`, in place of it.
    """

    takes = frozenset({"covariance", "n_components"})

    weights: Any = parameter(simplex)
    mean: Any = parameter()
    sd: Any = parameter(positive, default=None)
    cov: Any = parameter(positive_definite, default=None)
    root: Any = parameter(cholesky_factor, default=None, kw_only=True)

    def __check_init__(self) -> None:
        shape = self.weights.shape
        if len(shape) != 2 or not self.weights.size:
            raise ValueError(f"`weights` has shape {shape}, but must be (regimes, components).")
        check_one_noise(self.sd, self.cov, self.root)
        wide, meaning = (*shape, self.n_channels), "one for each of `weights`"
        check_shape("mean", self.mean, meaning, shape, wide)
        check_shape("sd", self.sd, meaning, shape, wide)
        check_shape("cov", self.cov, meaning, (*wide, self.n_channels))
        check_shape("root", self.root, meaning, (*wide, self.n_channels))

    @property
    def n_channels(self) -> int:
        return self.mean.shape[2] if self.mean.ndim > 2 else 1

    def components(self) -> Gaussian:
        """Every component of every regime, as the regimes of one `Gaussian`."""
        fields = {"mean": self.mean, "sd": self.sd, "cov": self.cov, "root": self.root}
        return assemble(Gaussian, _flat(fields))

    def _nested(self, arrays: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(*self.weights.shape, *a.shape[1:]), arrays)

    def _with_components(self, components: Gaussian) -> Self:
        return self.replace(**self._nested(vars(components)))

    def _by_regime(self, values: Array) -> Float[Array, "regimes components _"]:
        return values.reshape(*self.weights.shape, -1)

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.weights[..., None] * self._by_regime(values), 1)

    def _log_joint(self, window: Window) -> Float[Array, "regimes components rows"]:
        """The log-density of each row together with each component."""
        table = self._by_regime(self.components().log_table(window))
        return table + safe_log(self.weights)[..., None]

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return jnp.where(window.usable, log_sum_exp(self._log_joint(window), 1), 0)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        choice_key, noise_key = jax.random.split(key)
        component = jax.random.categorical(choice_key, safe_log(self.weights)[regime])
        flat = regime * self.weights.shape[1] + component
        return self.components().sample(noise_key, flat, lags, exog)

    def moments(self, exog: Array) -> tuple[Array, Array]:
        form = self.components().linear()
        mean = self._average(form.intercept)
        spread = (self._by_regime(form.intercept) - mean[:, None]) ** 2
        return mean, self._average(spread) + self._average(form.noise.scales() ** 2)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        below, above = self.components().tails(y, lags, exog)
        return self._average(below), self._average(above)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._average(self.components().shortfall(y, lags, exog))

    def noise(self) -> Array:
        return self.components().noise()

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        parts = (blueprint.n_regimes, blueprint.n_components)
        shape = parts + blueprint.shape[1:]
        return cls(np.full(parts, 1 / parts[1]), np.zeros(shape), **blank_noise(blueprint, shape))

    def options(self) -> dict[str, Any]:
        own = {"family": "mixture", "n_components": self.weights.shape[1]}
        return self.components().options() | own

    @property
    def uses_em(self) -> bool:
        return True

    @property
    def light_tails(self) -> np.ndarray:
        return np.ones(self.n_channels, bool)

    def _of_components(self, context: FitContext) -> FitContext:
        return context._replace(held=_flat(context.held), shared={}, strength=None)

    def start(self, window: Window, weights: Array, draw: Array, context: FitContext) -> Self:
        # Each regime's one Gaussian, with its components pulled apart in level or in width.
        count, context = self.weights.shape[1], self._of_components(context)._replace(held={})
        alike, weights = self.components(), jnp.repeat(weights, count, 0)
        alike = alike.maximise(alike.statistics(window, weights, context), context)
        scales, name = alike.linear().noise.scales(), alike.noise_field
        ranks = np.tile(np.linspace(-1, 1, count), self.n_regimes)
        mean = alike.mean + (draw * ranks[:, None] * scales).reshape(alike.mean.shape)
        wider = (0.8 * 2 ** (ranks * (1 - draw))) ** (1 + (name == "cov"))
        noise = {name: (getattr(alike, name).T * wider).T}
        even = self.replace(weights=jnp.full_like(self.weights, 1 / count))
        return even._with_components(alike.replace(mean=mean, **noise))

    def statistics(self, data: Window, weights: Array, context: FitContext) -> PyTree:
        joint, weights = self._log_joint(data), super().statistics(data, weights, context).weights
        each = weights[:, None] * jnp.exp(joint - log_sum_exp(joint, 1)[:, None])
        return self.components().statistics(data, _flat(each), self._of_components(context))

    def expected(self, statistics: Any) -> Array:
        counts = self._nested(statistics.sums.rows)
        mixing = jnp.sum(counts * jnp.where(counts > 0, safe_log(self.weights), 0))
        return mixing + self.components().expected(statistics)

    def maximise(self, statistics: Any, context: FitContext) -> Self:
        found = self.components().maximise(statistics, self._of_components(context))
        counts, held = self._nested(statistics.sums.rows), context.is_held("weights", self.weights)
        return self._with_components(found).replace(weights=shares(counts, self.weights, held))

    def precondition(self, statistics: Any, gradient: Free, context: FitContext) -> Free:
        slopes = _flat({path: slope for path, slope in gradient.items() if path != "weights"})
        step = self.components().precondition(statistics, slopes, self._of_components(context))
        counts = self._nested(statistics.sums.rows)
        mixing = share_step(gradient["weights"], counts, self.weights)
        return self._nested(step) | {"weights": mixing}

    def bounds(self, context: FitContext) -> dict[str, tuple[Any, Any]]:
        # They are the same for every component, so they broadcast.
        return super().bounds(context) | self.components().bounds(context)

    def noise_limits(self, steps: Array, resolution: Array, dead: Array) -> tuple[Array, Array]:
        return self.components().noise_limits(steps, resolution, dead)

    def collapse(self, occupancy: Array, context: FitContext) -> Collapse:
        rows, context = (occupancy[:, None] * self.weights).ravel(), self._of_components(context)
        _, narrow, constant = self._nested(self.components().collapse(rows, context))
        used = self._nested(rows > 0.5)[..., None]
        return Collapse(occupancy < 1.5, narrow.any(1), (constant & used).any(1))

    def shortage(self, rows: int, context: FitContext) -> Message | None:
        return self.components().shortage(rows, self._of_components(context))

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        return self.components().follows(context)

    def rescaled(self, y: Units, exog: Units) -> Self:
        return self._with_components(self.components().rescaled(y, exog))

    def storable(self, dtype: np.dtype) -> Self:
        return self.replace(**storable_noise(self.cov, dtype))

    def label(self, path: str, item: Parameter, index: tuple[int, ...], names: Names) -> str:
        channels = ", ".join(column_name(names.columns, "channel", d) for d in index[1:])
        name = "weight" if path == "weights" else path + f" of {channels}" * bool(channels)
        return f"{name}, component {index[0]}"


def _flat(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays)
