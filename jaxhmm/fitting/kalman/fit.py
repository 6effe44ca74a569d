"""`fit_kalman`: the fit of a switching linear system whose structure is named."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from jaxhmm.backend.numerics import is_tracing, widest_floats
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.parameters import check_count
from jaxhmm.fitting import diagnosis, standard_errors
from jaxhmm.fitting.fit import fit_data
from jaxhmm.fitting.kalman import extremes, starts
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.report import ModelFit
from jaxhmm.inference.kalman.collapsing import Method
from jaxhmm.inference.kalman.model import SwitchingKalman
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Rows, SeriesLike, SeriesList, SideInput

Structure = Literal["free", "factor", "trend", "regression"]
TAKES = {
    "free": ("latent_dim",),
    "factor": ("order", "error_order", "quarterly"),
    "trend": ("order",),
    "regression": ("exog",),
}
FIT_OPTIONS = ("fixed", "tied", "prior", "n_starts", "max_iter", "tol", "pool", "key")
ERROR_ORDER = 2
# A free system's noise often tends to a singular one, by ever smaller gains.
FREE_TOLERANCE = 0.02


def fit_kalman(
    y: SeriesLike | SeriesList,
    n_regimes: int = 2,
    structure: Structure = "free",
    *,
    latent_dim: int | None = None,
    order: int | None = None,
    error_order: int = ERROR_ORDER,
    quarterly: Iterable[str | int] = (),
    method: Method = "kim",
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    **fit_options: Any,
) -> ModelFit:
    """Fit a `SwitchingKalman` of a ready-made structure, from a start that suits it.

    Args:
        y: A series, (T,) or (T, D); a batch, (N, T, D); or a list of series. NaN is missing.
        n_regimes: K.
        structure: `"free"`: switching dynamics, intercepts and noise under one loading.
            `"factor"`: one factor of several growth rates, whose intercept switches.
            `"trend"`: one series in levels, as a trend whose growth switches and a cycle.
            `"regression"`: coefficients that are random walks, and noise that switches.
        latent_dim: The entries of a free state; by default one for each channel, from 2 to 4.
        order: The lags of the factor, by default 0; or of the cycle, by default 2.
        error_order: The lags of each channel's error in the factor model.
        quarterly: The factor model's channels, by name or number, that hold a quarter's growth in
            its last month and are missing in the others.
        method: `"kim"` or `"imm"`, as in `SwitchingKalman`.
        exog: The regressors of `"regression"`. It adds a constant unless they have one.
        covariates: What drives the transition into each row.
        labels: The regimes that are known, as numbers or words.
        **fit_options: `fixed`, `tied`, `prior`, `n_starts`, `max_iter`, `tol`, `pool` and `key`,
            as for `fit`. For `"free"` and `"factor"` there is one start unless you ask for more.

    Returns:
        The fit, with `.model`, `.summary()`, `.bic` and `.standard_errors`.
    """
    if is_tracing():
        raise InputError("`fit_kalman` reads the data for its start; under `jit`, use `jh.fit`.")
    if unknown := fit_options.keys() - set(FIT_OPTIONS):
        raise TypeError(f"fit_kalman() got an unexpected keyword argument {min(unknown)!r}")
    quarterly = (quarterly,) if isinstance(quarterly, str | int) else tuple(quarterly)
    given = {"latent_dim": latent_dim, "order": order, "exog": exog, "quarterly": quarterly or None}
    _check_options(structure, given | {"error_order": None if error_order == ERROR_ORDER else 0})
    if structure == "free" and fit_options.get("tol") is None:
        fit_options["tol"] = FREE_TOLERANCE
    options = FitOptions(**fit_options, restarts=structure in ("trend", "regression"))
    data, regimes = series.read(y, exog, covariates, labels), check_count("n_regimes", n_regimes)
    data = data._replace(parts=jax.device_get(data.parts))
    diagnosis.usable_rows(data, Sizes(regimes, channels := data.parts[0].y.shape[-1]), None)
    if structure in ("trend", "regression") and channels > 1:
        text = f" has {channels} channels, but "
        raise InputError(Option("y"), text, Option("structure", structure), " takes one.")
    lags = check_count("order", 2 * (structure == "trend") if order is None else order, least=0)
    size = check_count("latent_dim", max(2, min(channels, 4)) if latent_dim is None else latent_dim)
    errors = check_count("error_order", error_order, least=0), _numbers(quarterly, data)
    _check_support(data, "latent_dim", regimes * size**2 * (structure == "free"))
    _check_support(data, "order", lags)
    _check_support(data, "error_order", channels * error_order * (structure == "factor"))
    begin: dict[str, Callable[[list[Rows]], starts.FirstModel]] = {
        "free": lambda own: starts.free(own, regimes, size, options.key),
        "factor": lambda own: starts.factor(own, regimes, lags, *errors),
        "trend": lambda own: starts.trend(own, regimes, lags),
        "regression": lambda own: starts.regression(own, regimes),
    }

    def fitted(data: Data) -> ModelFit:
        each = list(_each_series(data))
        with widest_floats():
            groups = [each] if options.pool else [[rows] for rows in each]
            models = [_model(begin[structure](own), own[0], method) for own in groups]
            start = models[0] if options.pool else jax.tree.map(lambda *a: np.stack(a), *models)
        meanwhile = standard_errors.prepare if options.pool else None
        return fit_data(data, options.changed(start=start), meanwhile=meanwhile)

    if structure == "factor":
        return extremes.robust_fit(fitted, data, list(_each_series(data)))
    return fitted(data)


def _check_options(structure: str, given: dict[str, Any]) -> None:
    if structure not in TAKES:
        names = ", ".join(map(repr, TAKES))
        raise InputError(Option("structure"), f" is {structure!r}, but must be one of {names}.")
    for name, value in given.items():
        if value is not None and name not in TAKES[structure]:
            raise InputError(
                Option(name), " has no effect with ", Option("structure", structure), "."
            )


def _check_support(data: Data, option: str, n_dynamics: int) -> None:
    """Before a start is made, since its size grows with the square of the state's."""
    if n_dynamics > (values := sum(np.sum(~np.isnan(part.y)) for part in data.parts)):
        text = f"The state's dynamics would have {n_dynamics:,} parameters, but the data have only "
        raise InputError(f"{text}{values:,} values; lower ", Option(option), ".")


def _numbers(channels: tuple, data: Data) -> tuple[int, ...]:
    names, count = data.names.columns or (), data.parts[0].y.shape[-1]
    for channel in channels:
        if channel not in (*names, *range(count)):
            have = ", ".join(names) or f"0 to {count - 1}"
            raise InputError(
                Option("quarterly"), f" names {channel!r}, but the channels are {have}."
            )
    return tuple(sorted({names.index(own) if own in names else int(own) for own in channels}))


def _each_series(data: Data) -> Iterator[Rows]:
    for part in data.parts:
        for index in np.ndindex(part.y.shape[:-2]):
            yield jax.tree.map(lambda array, index=index: array[index], part)


def _model(start: starts.FirstModel, rows: Rows, method: Method) -> SwitchingKalman:
    if rows.covariates is None:
        return SwitchingKalman(MarkovChain(start.transition), start.system, method)
    effects = np.zeros((*start.transition.shape, rows.covariates.shape[-1]))
    logs = np.log(start.transition / start.transition.diagonal()[:, None])
    return SwitchingKalman(CovariateChain(logs, effects), start.system, method)
