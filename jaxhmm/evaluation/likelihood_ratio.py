"""A test of the number of regimes, by a parametric bootstrap (McLachlan 1987).

Under the null some parameters are not identified, so the statistic is not chi-squared.
"""

from typing import Unpack

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import cast_floats, float_dtype, is_traced, widest_floats
from jaxhmm.core.parameters import Block, check_count
from jaxhmm.emissions.base import Emission
from jaxhmm.evaluation.keywords import ModelKeywords, options_for_each
from jaxhmm.fitting.fit import fit_data
from jaxhmm.fitting.hmm import families
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.fitting.options import FitOptions
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Rows, SeriesLike, SideInput


class LikelihoodRatio(Block):
    """The result of `likelihood_ratio_test`.

    Args:
        statistic: Twice the log-likelihood that the last regime adds.
        p_value: The share of the series, the real one among them, whose statistic is as large.
        samples: The statistic of each series that was drawn from `null`; NaN if a fit failed.
        null: The fit with one regime fewer.
        alternative: The fit with `n_regimes`.
    """

    statistic: float
    p_value: float
    samples: np.ndarray
    null: HMMFit
    alternative: HMMFit

    def __repr__(self) -> str:
        return f"LikelihoodRatio(statistic={self.statistic:.4g}, p_value={self.p_value:.3g})"


def likelihood_ratio_test(
    y: SeriesLike,
    n_regimes: int = 2,
    n_samples: int = 199,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    key: Array | None = None,
    **fit_options: Unpack[ModelKeywords],
) -> LikelihoodRatio:
    """Test whether a series needs `n_regimes`, or one fewer would do.

    Series are drawn from the fit with one fewer, with the real one's regressors, first lags and
    missing values. Each is then fitted both ways, just as the real one is.

    Args:
        y: One series.
        n_regimes: The number under test, at least 2.
        n_samples: How many series to draw. The least p-value is 1 / (n_samples + 1).
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        key: The random key of the draws. Without it, a fixed seed.
        **fit_options: Those of `fit_hmm` that suit both numbers of regimes, such as `order`.

    Returns:
        The `.statistic` and its `.p_value`. A small p-value speaks for `n_regimes`.

    Examples:
        >>> y = np.repeat([0, 4, 0, 4], 25) + np.random.default_rng(0).normal(size=100)
        >>> jh.likelihood_ratio_test(y, n_regimes=2, n_samples=19).p_value
        0.05
    """
    check_count("n_regimes", n_regimes, least=2)
    check_count("n_samples", n_samples)
    options, data = (
        options_for_each("likelihood_ratio_test", fit_options),
        series.read(y, exog, covariates),
    )
    _check(options, data)
    larger = options.with_family_of(data).changed(n_regimes=n_regimes)
    smaller = larger.changed(n_regimes=n_regimes - 1)
    # Pooled, a fit says why it cannot be made.
    null = fit_data(data, smaller.changed(pool=True))
    real = jax.tree.map(np.asarray, data.parts[0])
    drawn = _drawn(null.model, real, n_samples, jax.random.key(0) if key is None else key)
    # The real series goes with the rest, so that the same search serves all.
    every = Data([real._replace(y=own) for own in (real.y, *drawn)], True, data.names)
    precision = float_dtype()
    with widest_floats():  # for the difference of two large numbers
        fits = [fit_data(every, each) for each in (smaller, larger)]
        gains = np.subtract(*(np.asarray(each.log_likelihood) for each in fits[::-1]))
        alternative = fits[1][0]
    statistics = np.where(np.isfinite(gains), np.maximum(2 * gains, 0), np.nan)
    statistic, samples = float(statistics[0]), statistics[1:]
    if np.isnan(statistic) or np.isnan(samples).mean() > 0.5:
        which = "it" if np.isnan(statistic) else "most series that are drawn from the smaller model"
        raise InputError(Option("y"), f" cannot be tested: the fits of {which} fail.")
    p_value = (1 + np.sum(samples >= statistic)) / (1 + np.sum(samples >= 0))
    alternative = alternative.replace(model=cast_floats(alternative.model))
    return LikelihoodRatio(statistic, float(p_value), samples.astype(precision), null, alternative)


def _check(options: FitOptions, data: Data) -> None:
    if data.is_list or data.parts[0].y.ndim > 2 or is_traced(data.parts):
        raise InputError(Option("y"), " must be one series, and cannot be traced.")
    templates = any(isinstance(each, Emission) for each in families.members(options.family))
    given = {
        "start": options.start is not None,
        "tied": options.restrictions.tied,
        "family": templates,
    }
    for name in filter(given.get, given):
        raise InputError(
            Option(name), " fixes the number of regimes, but the test fits two numbers."
        )


def _drawn(model: HMM, real: Rows, count: int, key: Array) -> np.ndarray:
    order, (_, exog, covariates, _) = model.emission.order, real
    state = model.init(batch=count)
    # Missing lags could start no series; the model then gives its own.
    start = order if order and not np.isnan(real.y[:order]).any() else 0
    if start:
        first = jax.tree.map(lambda array: array[:start], real)
        state = model.filter(first.y, state, exog=first.exog, covariates=first.covariates).state
    exog, covariates = jax.tree.map(lambda array: np.nan_to_num(array[start:]), (exog, covariates))
    y = np.repeat(real.y[None], count, 0).astype(float)
    y[:, start:] = model.sample(
        key, len(real.y) - start, state=state, exog=exog, covariates=covariates
    )[1]
    return np.where(np.isnan(real.y), np.nan, y)
