"""`KernelHMM`: known regimes, and no transition matrix."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from jaxhmm.backend.numerics import is_traced
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.constraints import Constraint, positive
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count, check_shape, parameter, static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import Autoregression, Gaussian
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.inference.kernel.densities import DensityMatching
from jaxhmm.inference.kernel.engine import KernelEngine
from jaxhmm.inference.kernel.likelihood import LocalLikelihood
from jaxhmm.inference.kernel.method import KernelMethod
from jaxhmm.inference.kernel.systems import solve_adaptive, solve_plain
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option, Part, Place
from jaxhmm.inputs.series import SeriesLike
from jaxhmm.inputs.words import Alphabets

BANDWIDTHS = {
    "likelihood": (0.3, 0.1, 2.0),
    "plain": (2.0, 0.9, 1.2),
    "adaptive": (2.0, 0.9, 1.2),
}
SOLVERS = {"plain": solve_plain, "adaptive": solve_adaptive}
AVERAGED_ROWS = 20
CONTEXT_LAGS = 8
WINDOW = 2000
MOST_LAGS = 1000
LONGEST_WINDOW = 10**6
MOST_REGIMES, MOST_MATCHED_REGIMES = 1000, 32
REFERENCE = Option("reference")


class SeriesConstraint(Constraint):
    """A series: NaN is missing, and a table of log-likelihoods may hold -inf."""

    def check(self, name: str, value: np.ndarray) -> None:
        if (value == np.inf).any():
            raise InputError(Option(name), " holds infinity; use NaN for a missing value.")


class KernelHMM(Model):
    """Regimes with known distributions, which follow one another in an unknown way.

    It learns how from the series as it reads it, after Vasilyev (2014).

    Args:
        emission: Each regime's distribution of a row.
        method: "likelihood", for any emission, or the paper's "plain" or "adaptive", for a scalar
            Gaussian autoregression.
        bandwidth: The method's three positive constants. `fit_kernel` tunes them.
        lags: How many rows back the context of a row looks.
        window: How many past rows are remembered; by default 2,000.
        reference: An unlabelled series to learn from beforehand.

    Examples:
        >>> model = jh.KernelHMM(jh.Gaussian([0, 4], 1))
        >>> model.filter([0.2, -0.5, 0.1, 3.8, 4.4]).regimes.tolist()
        [0, 0, 0, 1, 1]
    """

    emission: Emission = eqx.field()
    method: str = static()
    bandwidth: Any = parameter(positive)
    lags: int | None = static()
    window: int | None = static()
    reference: Any = parameter(SeriesConstraint(), trainable=False)

    def __init__(
        self,
        emission: Emission,
        method: str = "likelihood",
        bandwidth: Sequence[float] | ArrayLike | None = None,
        lags: int | None = None,
        window: int | None = None,
        reference: SeriesLike | None = None,
        *,
        columns: tuple[str, ...] | None = None,
        exog_columns: tuple[str, ...] | None = None,
        covariate_columns: tuple[str, ...] | None = None,
        regime_names: tuple[str, ...] | None = None,
        alphabets: Alphabets | None = None,
    ) -> None:
        if not isinstance(method, str) or method not in BANDWIDTHS:
            raise InputError(
                Option("method"), f' is "likelihood", "plain" or "adaptive", not {method!r}.'
            )
        self.emission, self.method, self.lags, self.window = emission, method, lags, window
        self.bandwidth = BANDWIDTHS[method] if bandwidth is None else bandwidth
        names = series.Names(columns, alphabets=alphabets)
        self.reference = None if reference is None else _read_reference(reference, names)
        self.columns, self.exog_columns, self.alphabets = columns, exog_columns, alphabets
        self.covariate_columns, self.regime_names = covariate_columns, regime_names

    def __check_init__(self) -> None:
        if not isinstance(self.emission, Emission):
            kind = type(self.emission).__name__
            raise InputError(
                Option("emission"), f" must be an Emission such as Gaussian, not a {kind}."
            )
        if self.emission.memory:
            raise InputError(
                f"{type(self.emission).__name__} depends on past regimes, so it goes with `HMM` "
                "only; use `Autoregression.from_mean` here."
            )
        if isinstance(self.emission, RecursiveEmission):
            raise InputError(
                f"{type(self.emission).__name__} carries a state from row to row, so it goes with "
                "`HMM` only."
            )
        check_shape("bandwidth", self.bandwidth, "three constants; try a grid with jax.vmap", (3,))
        for name, most in (("lags", MOST_LAGS), ("window", LONGEST_WINDOW)):
            if (value := getattr(self, name)) is not None and check_count(name, value) > most:
                raise InputError(Option(name), f" is {value:,}, but can be at most {most:,}.")
        if (regimes := self.emission.n_regimes) > MOST_REGIMES:
            raise InputError(
                f"The emission has {regimes:,} regimes, above the limit of {MOST_REGIMES:,}: "
                f"each row would update matrices of {regimes**2:,} numbers."
            )
        if self.method in SOLVERS:
            _check_for_paper(self.emission, self.method)
        if self.reference is not None:
            _check_reference(self.reference, self.emission)
        self.check_names()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.bandwidth.shape[:-1]

    def sizes(self) -> Sizes:
        emission = self.emission
        widths = emission.n_regimes, emission.n_channels, emission.n_exog
        return Sizes(*widths, log_table=emission.reads_log_table)

    def engine(self, hint: Any) -> KernelEngine:
        emission: Any = self.emission
        window = self.window or WINDOW
        method: KernelMethod
        if self.method in SOLVERS:
            lags, solve = self.lags or max(CONTEXT_LAGS, emission.order), SOLVERS[self.method]
            method = DensityMatching(self.bandwidth, lags, window, emission.linear(), solve)
        else:
            lags = self.lags or AVERAGED_ROWS
            method = LocalLikelihood(self.bandwidth, lags, window, emission.n_regimes)
        return KernelEngine(emission, method, self.reference)


def _read_reference(reference: SeriesLike, names: series.Names) -> Any:
    try:
        data = series.read(reference, names=names, learn=False)
    except InputError as error:
        raise InputError(*map(_of_reference, error.message.parts)) from None
    if data.is_list or data.parts[0].y.ndim > 2:
        raise InputError(REFERENCE, " must be one series; join several with missing rows between.")
    y = data.parts[0].y
    return y[:, 0] if getattr(reference, "ndim", 2) == 1 else y


def _of_reference(part: Part) -> Part:
    """A part of a message about `y`, made to be about `reference`."""
    if isinstance(part, Place) and part.argument == "y":
        return part._replace(argument=REFERENCE.name)
    return REFERENCE if part == Option("y") else part


def _check_reference(reference: Any, emission: Emission) -> None:
    if emission.n_exog:
        resume = Option("state", ...)
        raise InputError(REFERENCE, " has no regressors; filter it, and resume with ", resume, ".")
    if (*reference.shape, 1)[1] != emission.n_channels:
        raise InputError(
            REFERENCE,
            f" has shape {reference.shape}, but the emission has {emission.n_channels} channel(s).",
        )
    if is_traced(reference):
        return
    if not emission.reads_log_table and np.isinf(reference).any():
        raise InputError(REFERENCE, " holds infinity; use NaN for a missing value.")
    if np.isnan(reference[emission.order :]).all():
        raise InputError(REFERENCE, " has no row to learn from: all are missing, or only lags.")


def _check_for_paper(emission: Any, method: str) -> None:
    """The paper's equations hold for a scalar, stationary, Gaussian autoregression."""
    fault = None
    if type(emission) not in (Gaussian, Autoregression):
        fault = f"is a {type(emission).__name__}"
    elif emission.n_channels > 1:
        fault = f"has {emission.n_channels} channels"
    elif emission.n_regimes > MOST_MATCHED_REGIMES:
        fault = f"has more than {MOST_MATCHED_REGIMES} regimes"
    elif emission.n_exog:
        fault = "has regressors"
    elif getattr(emission, "dof", None) is not None:
        fault = "has Student t noise"
    elif emission.order and not is_traced(emission.ar):
        for regime, ar in enumerate(np.asarray(emission.ar).reshape(emission.n_regimes, -1)):
            # A unit root that rounding has moved inside the circle is still one.
            if np.abs(np.roots([1, *-ar])).max() > 1 - 8 * np.finfo(ar.dtype).eps:
                fault = f"is not stationary in regime {regime}"
    if fault:
        raise InputError(
            Option("method", method),
            f" needs a scalar, stationary Gaussian autoregression, but the emission {fault}; "
            'use the default method, "likelihood".',
        )
