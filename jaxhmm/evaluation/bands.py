"""How uncertain a fit leaves its model's impulse responses."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from jaxhmm.backend.numerics import to_float_array, widest_floats
from jaxhmm.core.paths import with_parameters
from jaxhmm.core.results import Fit
from jaxhmm.fitting.bayes.report import BayesFit
from jaxhmm.fitting.report import ModelFit
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import SideInput

Responses = Float[Array, "... regimes horizon channels channels"]


class ResponseBands(NamedTuple):
    """Impulse responses between two bounds, each shaped as `HMM.impulse_responses` gives them.

    Attributes:
        responses: Those of the fit's model.
        low: The lower end of each entry's band; NaN if the data do not determine the entry.
        high: The upper end.
    """

    responses: Responses
    low: Responses
    high: Responses


def impulse_response_bands(
    fit: Fit,
    horizon: int,
    *,
    level: float = 0.95,
    orthogonal: bool = False,
    covariates: SideInput = None,
    robust: bool = False,
) -> ResponseBands:
    """A fitted autoregression's impulse responses, with a pointwise band around each.

    Args:
        fit: From `fit_hmm`, whose standard errors give the bands by the delta method; or from
            `fit_bayes`, whose draws give them. A batch of fits gives a batch of bands.
        horizon: H, how many rows, with the shock's own as the first.
        level: The probability inside each band.
        orthogonal: Whether the shocks are uncorrelated and of one standard deviation.
        covariates: The drivers of the transitions into those rows, (H, C), if there are any.
        robust: Whether the standard errors are White's (1982) sandwich.

    Returns:
        `.responses`, `.low` and `.high`, each (K, H, D, D).

    Examples:
        >>> fit = jh.fit_hmm(jh.datasets.us_gdp().growth, n_regimes=1, order=1)
        >>> responses, low, high = jh.impulse_response_bands(fit, 4)
        >>> bool(0 < low[0, 1, 0, 0] < responses[0, 1, 0, 0] < high[0, 1, 0, 0])
        True
    """
    if not has_bands(fit):
        raise InputError(
            Option("fit"),
            f" must be the result of `fit_hmm` or `fit_bayes`, not a {type(fit).__name__}.",
        )
    tails, options = tails_of(level), {"orthogonal": orthogonal, "covariates": covariates}
    responses = fit.model.impulse_responses(horizon, **options)
    if isinstance(fit, BayesFit):
        if robust:
            raise InputError(Option("robust"), " has no meaning for draws from a posterior.")
        ends = np.quantile(fit.draws.impulse_responses(horizon, **options), tails, axis=0)
    else:
        assert isinstance(fit, ModelFit)
        fits = fit if fit.model.batch_shape else [fit]
        errors = np.reshape(
            [_errors(one, horizon, options, robust) for one in fits], responses.shape
        )
        ends = np.asarray(responses) + np.multiply.outer(special.ndtri(tails), errors)
    return ResponseBands(responses, to_float_array(ends[0]), to_float_array(ends[1]))


def has_bands(fit: Any) -> bool:
    return isinstance(fit, ModelFit | BayesFit) and isinstance(fit.model, HMM)


def tails_of(level: float) -> np.ndarray:
    """The probabilities below the two ends of a central band."""
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise InputError(Option("level"), f" must lie between 0 and 1, not {level!r}.")
    return np.array([1 - level, 1 + level]) / 2


def _errors(fit: ModelFit, horizon: int, options: dict[str, Any], robust: bool) -> np.ndarray:
    # The search's own model, whose entries are those that the covariance is of.
    model = fit._coordinates.anchor.replace(**fit.model.names._asdict())

    def responses(values: dict[str, Array]) -> Array:
        return with_parameters(model, values).impulse_responses(horizon, **options)

    with widest_floats():
        values = {path: to_float_array(a.value) for path, a in fit._coordinates.items.items()}
        slopes = jax.device_get(jax.jit(jax.jacfwd(responses))(values))
    return delta_errors(fit, slopes, robust)


def delta_errors(fit: ModelFit, slopes: Mapping[str, np.ndarray], robust: bool) -> np.ndarray:
    """The standard errors of values with these derivatives in the parameters, by path.

    An estimate on a boundary counts as known. A value that depends on one that the data do not
    determine gets NaN.
    """
    # Of all the entries, since `fit.covariance()` leaves out those that are tied to others.
    places = fit._coordinates.shaped(np.arange(fit._coordinates.size))
    own = np.concatenate([places[path].ravel() for path in slopes])
    columns = [
        slope.reshape(*slope.shape[: slope.ndim - places[path].ndim], places[path].size)
        for path, slope in slopes.items()
    ]
    jacobian = np.concatenate(columns, -1)
    covariance, at_bound = fit._known(robust)
    covariance = np.where(at_bound | at_bound[:, None], 0, covariance)[np.ix_(own, own)]
    jacobian = np.where(covariance.diagonal() == 0, 0, jacobian)
    variance = np.sum(jacobian @ np.nan_to_num(covariance) * jacobian, -1)
    undetermined = (jacobian[..., np.isnan(covariance.diagonal())] != 0).any(-1)
    return np.where(undetermined, np.nan, np.sqrt(np.abs(variance)))
