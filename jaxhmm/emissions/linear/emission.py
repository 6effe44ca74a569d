"""What follows from having a linear mean and Gaussian or Student t noise."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, TypeGuard

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, column_name
from jaxhmm.core.parameters import disinherit
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Blueprint, Emission, Traits, one_row
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
)
from jaxhmm.emissions.linear.estimator import LinearEstimator
from jaxhmm.emissions.linear.form import Linear, Scorer
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Names

FIRST_DOF = 6.0


class LinearEmission(Emission):
    """A subclass has a level, and one of `sd`, `cov` and `root`; and maybe `ar`, `exog`, `dof`."""

    level: ClassVar[str] = "mean"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Emission, ["linear"], ["estimator"])

    @abc.abstractmethod
    def linear(self) -> Linear:
        """One regression for each row of its table."""

    def own_form(self) -> Linear:
        """Its parameters in the standard shapes, for each regime."""
        return self.linear()

    @property
    def noise_field(self) -> str:
        return next(name for name in ("sd", "cov", "root") if getattr(self, name) is not None)

    def _scorer(self) -> Scorer:
        form = self.linear()
        return Scorer(form, form.noise.density())

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self._scorer().log_table(window)

    def prepared(self) -> Scorer:
        return self._scorer()

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return self._means(lags, exog)[regime] + self.linear().noise.sample(key, regime)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        form = self.linear()
        return form.noise.tails(form.residuals(one_row(y, lags, exog))[..., 0])

    def _means(self, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        return -self.linear().residuals(one_row(jnp.zeros(self.n_channels), lags, exog))[..., 0]

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        covariance = self.linear().noise.covariance()
        return self._means(lags, exog), jnp.diagonal(covariance, axis1=1, axis2=2)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array:
        form = self.linear()
        return form.noise.shortfall(form.residuals(one_row(y, lags, exog))[..., 0])

    def noise(self) -> Float[Array, " channels"]:
        noise = self.linear().noise
        return (noise.scales() if noise.root is None else noise.conditional_scales()).max(0)

    def _rounding(self, window: Window) -> Rounding:
        form = self.linear()
        both = form.residuals(window), form.term_sizes(window)
        residuals, sizes = (jnp.where(window.observed, each, 0) for each in both)
        return Rounding.of(*form.noise.standardised(residuals, sizes))

    def _field(self, name: str) -> Any:
        return getattr(self, name, None)

    @property
    def traits(self) -> Traits:
        gaussian, full = self._field("dof") is None, self.noise_field != "sd"
        options = {"family": "gaussian" if gaussian else "student", "form": "intercept"}
        if self.n_channels > 1:
            options["covariance"] = "full" if full else "diagonal"
        return super().traits._replace(
            linear=True,
            light_tails=np.full(self.n_channels, gaussian),
            covariances={self.noise_field: np.arange(self.n_channels)} if full else {},
            options=options,
        )

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return LinearEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        words = {} if self._field("dof") is None else {"sd": "scale", "cov": "scale matrix"}
        for line in super().summary_lines(names):
            label, path, entry, _ = line
            if path in ("cov", "root"):
                first, second = (column_name(names.columns, "channel", d) for d in entry)
                label = f"{path} of {first}, {second}"
            elif path == "ar":
                channels = [column_name(names.columns, "channel", d) for d in entry[:0:-1]]
                label = f"lag {entry[0] + 1}" + " of " * bool(channels) + " on ".join(channels)
            if path not in ("cov", "root") or entry[0] >= entry[1]:
                yield line._replace(label=label.replace(path, words.get(path, path), 1))


def is_linear(emission: Emission) -> TypeGuard[LinearEmission]:
    """Whether its `linear()` is its distribution, which a subclass may have replaced."""
    return isinstance(emission, LinearEmission) and emission.traits.linear


def blank_noise(blueprint: Blueprint, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Unit noise, as keyword arguments, for a level of this `shape`."""
    noise = {"sd": np.ones(shape)}
    if blueprint.n_channels > 1 and blueprint.covariance == "full":
        noise = {"cov": np.zeros((*shape, 1)) + np.eye(shape[-1])}
    if blueprint.family == "student":
        noise["dof"] = np.full(blueprint.n_regimes, FIRST_DOF)
    return noise
