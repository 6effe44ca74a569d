"""A mixture of Gaussians in each regime."""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend.numerics import log_sum_exp, safe_log
from jaxhmm.core.constraints import cholesky_factor, positive, positive_definite, simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import (
    UNRESTRICTED,
    FitContext,
    SummaryLine,
    column_name,
    share_step,
    shares,
)
from jaxhmm.core.parameters import assemble, check_shape, parameter
from jaxhmm.core.paths import Masks
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Blueprint, Emission, Traits
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    Spread,
)
from jaxhmm.emissions.gaussian import Gaussian, check_one_noise
from jaxhmm.emissions.linear.emission import blank_noise
from jaxhmm.emissions.linear.estimator import storable_noise
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units


class GaussianMixture(Emission):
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

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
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

    def _rounding(self, window: Window) -> Rounding:
        return self.components()._rounding(window)

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        parts = (blueprint.n_regimes, blueprint.n_components)
        shape = parts + blueprint.shape[1:]
        return cls(np.full(parts, 1 / parts[1]), np.zeros(shape), **blank_noise(blueprint, shape))

    @property
    def traits(self) -> Traits:
        traits, own = self.components().traits, {"n_components": self.weights.shape[1]}
        return traits._replace(linear=False, options=traits.options | own | {"family": "mixture"})

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _MixtureEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in super().summary_lines(names):
            channels = ", ".join(column_name(names.columns, "channel", d) for d in line.entry[1:])
            name = "weight" if line.path == "weights" else line.path
            name += f" of {channels}" * bool(channels)
            yield line._replace(label=f"{name}, component {line.entry[0]}")


class _MixtureEstimator(EmissionEstimator):
    """The components are estimated as the regimes of one `Gaussian`."""

    block: GaussianMixture

    @property
    def _components(self) -> EmissionEstimator:
        context = self.context._replace(held=_flat(self.context.held), shared={}, strength=None)
        return self.block.components().estimator(context)

    def _nested(self, arrays: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape(*self.block.weights.shape, *a.shape[1:]), arrays)

    def _with_components(self, components: Gaussian) -> GaussianMixture:
        return self.block.replace(**self._nested(vars(components)))

    @property
    def uses_em(self) -> bool:
        return True

    def start(self, window: Window, weights: Array, draw: Array) -> GaussianMixture:
        # Each regime's one Gaussian, with its components pulled apart in level or in width.
        regimes, count = self.block.weights.shape
        each = self.block.components().estimator(self._components.context._replace(held={}))
        alike = each.maximise(each.statistics(window, jnp.repeat(weights, count, 0)))
        scales, name = alike.linear().noise.scales(), alike.noise_field
        ranks = np.tile(np.linspace(-1, 1, count), regimes)
        mean = alike.mean + (draw * ranks[:, None] * scales).reshape(alike.mean.shape)
        wider = (0.8 * 2 ** (ranks * (1 - draw))) ** (1 + (name == "cov"))
        apart = alike.replace(mean=mean, **{name: (getattr(alike, name).T * wider).T})
        even = jnp.full_like(self.block.weights, 1 / count)
        return self._with_components(apart).replace(weights=even)

    def statistics(self, data: Window, weights: Array) -> PyTree:
        joint, weights = self.block._log_joint(data), self.with_prior(data, weights).weights
        each = weights[:, None] * jnp.exp(joint - log_sum_exp(joint, 1)[:, None])
        return self._components.statistics(data, _flat(each))

    def expected(self, statistics: Any) -> Array:
        counts = self._nested(statistics.sums.rows)
        mixing = jnp.sum(counts * jnp.where(counts > 0, safe_log(self.block.weights), 0))
        return mixing + self._components.expected(statistics)

    def maximise(self, statistics: Any) -> GaussianMixture:
        counts, old = self._nested(statistics.sums.rows), self.block.weights
        weights = shares(counts, old, self.context.is_held("weights", old))
        return self._with_components(self._components.maximise(statistics)).replace(weights=weights)

    def precondition(self, statistics: Any, gradient: Free) -> Free:
        slopes = _flat({path: slope for path, slope in gradient.items() if path != "weights"})
        step, counts = self._components.precondition(statistics, slopes), statistics.sums.rows
        mixing = share_step(gradient["weights"], self._nested(counts), self.block.weights)
        return self._nested(step) | {"weights": mixing}

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        # They are the same for every component, so they broadcast.
        return super().bounds() | self._components.bounds()

    def spreads(self) -> list[Spread]:
        [each] = self._components.spreads()
        variance = self.block._by_regime(each.variance)  # type: ignore[arg-type]
        return [each._replace(shares=self.block.weights[..., None], variance=variance)]

    def entries_of(self, flags: np.ndarray) -> Masks:
        each = np.repeat(flags, self.block.weights.shape[1], 0)
        return self._nested(self._components.entries_of(each))

    def follows(self) -> tuple[np.ndarray, int]:
        return self._components.follows()

    def rescaled(self, y: Units, exog: Units) -> GaussianMixture:
        return self._with_components(self._components.rescaled(y, exog))

    def storable(self, dtype: np.dtype) -> GaussianMixture:
        return self.block.replace(**storable_noise(self.block.cov, dtype))


def _flat(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays)
