"""`KernelHMM`: known regimes, and no transition matrix."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxhmm.backend.numerics import is_traced
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.constraints import Constraint, positive
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count, check_shape, parameter, static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import Autoregression, Gaussian
from jaxhmm.inference.kernel.densities import DensityMatching
from jaxhmm.inference.kernel.engine import KernelEngine
from jaxhmm.inference.kernel.likelihood import LocalLikelihood
from jaxhmm.inference.kernel.method import KernelMethod
from jaxhmm.inference.kernel.systems import solve_adaptive, solve_plain
from jaxhmm.inputs import series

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


class Observations(Constraint):
    """A series: NaN is missing, and a table of log-likelihoods may hold -inf."""

    def check(self, name: str, value: np.ndarray) -> None:
        if (value == np.inf).any():
            raise ValueError(f"`{name}` holds infinity; use NaN for a missing value.")


class KernelHMM(Model):
    """Regimes with known laws, which follow one another in an unknown way (Vasilyev, 2014).

    `method` is "likelihood", for any emission, or the paper's "plain" or "adaptive". `bandwidth`
    is the method's three positive constants, `lags` how far back a context looks, `window` how many
    past rows are remembered, and `reference` an unlabelled series to learn from beforehand.
    """

    emission: Emission = eqx.field()
    method: str = static()
    bandwidth: Any = parameter(positive)
    lags: int | None = static()
    window: int | None = static()
    reference: Any = parameter(Observations(), trainable=False)

    def __init__(
        self,
        emission: Emission,
        method: str = "likelihood",
        bandwidth: Any = None,
        lags: int | None = None,
        window: int | None = None,
        reference: Any = None,
        *,
        columns: tuple[str, ...] | None = None,
        exog_columns: tuple[str, ...] | None = None,
        covariate_columns: tuple[str, ...] | None = None,
        regime_names: tuple[str, ...] | None = None,
    ) -> None:
        if not isinstance(method, str) or method not in BANDWIDTHS:
            raise ValueError(f'`method` is "likelihood", "plain" or "adaptive", not {method!r}.')
        self.emission, self.method, self.lags, self.window = emission, method, lags, window
        self.bandwidth = BANDWIDTHS[method] if bandwidth is None else bandwidth
        self.reference = None if reference is None else _read_reference(reference, columns)
        self.columns, self.exog_columns = columns, exog_columns
        self.covariate_columns, self.regime_names = covariate_columns, regime_names

    def __check_init__(self) -> None:
        if not isinstance(self.emission, Emission):
            kind = type(self.emission).__name__
            raise ValueError(f"`emission` must be an Emission such as Gaussian, not a {kind}.")
        if self.emission.memory:
            raise ValueError(
                f"{type(self.emission).__name__} depends on past regimes, so it goes with `HMM` "
                "only; use `Autoregression.from_mean` here."
            )
        check_shape("bandwidth", self.bandwidth, "three constants; try a grid with jax.vmap", (3,))
        for name, most in (("lags", MOST_LAGS), ("window", LONGEST_WINDOW)):
            if (value := getattr(self, name)) is not None and check_count(name, value) > most:
                raise ValueError(f"`{name}` is {value:,}, but can be at most {most:,}.")
        if (regimes := self.emission.n_regimes) > MOST_REGIMES:
            raise ValueError(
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


def _read_reference(reference: Any, columns: tuple[str, ...] | None) -> Any:
    try:
        data = series.read(reference, names=series.Names(columns))
    except ValueError as error:
        raise ValueError(str(error).replace("`y`", "`reference`")) from None
    if data.is_list or data.parts[0].y.ndim > 2:
        raise ValueError("`reference` must be one series; join several with missing rows between.")
    y = data.parts[0].y
    return y[:, 0] if getattr(reference, "ndim", 2) == 1 else y


def _check_reference(reference: Any, emission: Emission) -> None:
    if emission.n_exog:
        raise ValueError("`reference` has no regressors; filter it, and resume with `state=`.")
    if (*reference.shape, 1)[1] != emission.n_channels:
        raise ValueError(
            f"`reference` has shape {reference.shape}, but the emission has "
            f"{emission.n_channels} channel(s)."
        )
    if not (emission.reads_log_table or is_traced(reference)) and np.isinf(reference).any():
        raise ValueError("`reference` holds infinity; use NaN for a missing value.")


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
        raise ValueError(
            f'Method "{method}" needs a scalar, stationary Gaussian autoregression, but the '
            f'emission {fault}; use the default method, "likelihood".'
        )
