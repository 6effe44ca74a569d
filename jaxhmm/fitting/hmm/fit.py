"""`fit_hmm`: the fit of a model whose structure is described by options."""

from collections.abc import Iterable, Mapping
from typing import Literal

from jaxtyping import Array, ArrayLike

from jaxhmm.fitting.fit import fit_given
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.fitting.options import MAX_ITER
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.restrictions import SWITCHES
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.series import SeriesLike, SeriesList, SideInput


def fit_hmm(
    y: SeriesLike | SeriesList,
    n_regimes: int | None = None,
    order: int | None = None,
    *,
    family: Family | None = None,
    form: Literal["intercept", "hamilton"] | None = None,
    volatility: Literal["garch", "gjr"] | None = None,
    switching: Iterable[str] = tuple(SWITCHES),
    covariance: Literal["full", "diagonal"] | None = None,
    initial: Literal["stationary", "free"] | None = None,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    start: HMM | None = None,
    fixed: Iterable[str] | Mapping[str, ArrayLike] = (),
    tied: Iterable[Iterable[str]] = (),
    prior: Prior | None = None,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    sort_by: Literal["level", "variance"] | None = None,
    pool: bool = True,
    key: Array | None = None,
    n_components: int | None = None,
    n_symbols: int | None = None,
) -> HMMFit:
    """Fit a Markov-switching model by maximum likelihood, from many starts.

    An option that cannot take effect is refused.

    Args:
        y: A series, (T,) or (T, D); a batch, (N, T, D); or a list of series. NaN is missing.
        n_regimes: By default 2, or as many as `labels`, `start` or `family` have.
        order: The number of lags; by default 0.
        family: A name such as `"student"` or `"poisson"`; an `Emission`, as a template; or a list
            of those by channel, or a dictionary by column. By default words are categorical, a
            channel of two values is Bernoulli, and the rest are Gaussian.
        form: `"intercept"`, the default, or `"hamilton"`, which centres each lag by its own
            regime's mean.
        volatility: `"garch"`, or `"gjr"` with leverage, for a variance that follows the shocks.
        switching: What differs between the regimes: any of `"level"`, `"ar"`, `"exog"` and
            `"variance"`, or entries such as `"emission.exog[:, 0]"`. The rest is shared.
        covariance: `"full"`, the default, or `"diagonal"`.
        initial: `"stationary"`, the default, or `"free"` to estimate row 0's distribution.
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        labels: The regimes that are known, as numbers or words.
        start: A model to start from. It gives the structure and the numbering, and its zeros stay
            zero. There are no other starts unless `n_starts` asks for them.
        fixed: Parameters that keep their value in `start` or in a template, by path; or values by
            path, such as `{"emission.mean": 0}`.
        tied: Groups of entries that are equal, such as
            `[("chain.transition[0, 0]", "chain.transition[1, 1]")]`.
        prior: With one, the fit is the posterior's mode. By default a weak one is used only where
            the maximum runs off; `Prior(0)` forbids that.
        n_starts: Exactly so many starts. By default they go on until they agree or stop gaining.
        max_iter: The most steps of each start.
        tol: A start has converged once it promises a smaller gain in log-likelihood than this.
        sort_by: Number the regimes by the first channel's `"level"` or `"variance"`. By default,
            by whichever separates them more.
        pool: Whether all series share one model. If not, the result is a batch of fits.
        key: A random key for the starts. The default gives the same fit every time.
        n_components: Of each regime, with `family="mixture"`; by default 2.
        n_symbols: With `family="categorical"`; by default the data say.

    Returns:
        The fit, with `.model`, `.summary()`, `.bic` and `.standard_errors`.

    Examples:
        >>> import jaxhmm as jh
        >>> fit = jh.fit_hmm(jh.datasets.us_gdp().growth, n_regimes=2)
        >>> bool(fit.converged), fit.model.n_regimes
        (True, 2)
    """
    return fit_given(**locals())  # type: ignore[return-value]
