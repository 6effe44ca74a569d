"""`fit_hmm`: read the options and the data, run the search, and say what it found."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import (
    float_dtype,
    is_float_array,
    is_traced,
    is_tracing,
    where_flagged,
    widest_floats,
)
from jaxhmm.backend.progress import progress
from jaxhmm.core import dispatch
from jaxhmm.fitting.hmm import diagnosis, outliers, repeats
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.hmm.options import MAX_ITER, FitOptions
from jaxhmm.fitting.hmm.prior import Prior
from jaxhmm.fitting.hmm.report import HMMFit, report
from jaxhmm.fitting.hmm.restrictions import SWITCHES
from jaxhmm.fitting.hmm.search import waves
from jaxhmm.fitting.hmm.search.degeneracy import THIN, UNDEFINED
from jaxhmm.fitting.hmm.search.objective import Hyperparameters, Specification
from jaxhmm.fitting.hmm.search.programs import Outcome
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.fitting.hmm.training import FitRows
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Message, Option
from jaxhmm.inputs.series import Data, SeriesLike, SeriesList, SideInput

WEAK_TRANSITIONS = 0.1  # imaginary ones out of each regime, beside a weak prior on the emission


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
    given = dict(locals())
    inputs = [given.pop(name) for name in ("y", "exog", "covariates", "labels")]
    options = FitOptions(**given)
    if start is not None and key is not None and (n_starts or 1) == 1:
        cause = " draws the starts, but ", Option("start"), " is the only one; add "
        raise InputError(Option("key"), *cause, Option("n_starts"), ".")
    return fit_data(series.read(*inputs, names=options.names), options)


def fit_data(
    data: Data, options: FitOptions, atoms: bool | None = None, like: Data | None = None
) -> HMMFit:
    """`fit_hmm`, once its input has been read.

    `atoms` settles whether repeated values get probabilities of their own. `like` are the data
    that give the model its structure, if not these.
    """
    precision, notices = float_dtype(), tuple[Message, ...]()
    with widest_floats(), progress("Fitting"):
        job, repeated = job_of(data, options, options.template(like or data))
        outcome = waves.solve(job)
        if not is_tracing():
            job, outcome, notices = reviewed(job, outcome, repeated, data, options, atoms)
    if not is_tracing():
        diagnosis.check_precision(outcome, job.rows)
    return report(job, outcome, data.names, precision, notices)


def job_of(data: Data, options: FitOptions, model: HMM) -> tuple[Job, repeats.Repeats]:
    """The search that fits `model`, which is the options' template; and the repeated values."""
    restrictions, seeded = options.restrictions, options.start is not None
    rows, one = FitRows.of(data, options.pool), model.member(0)
    (plan, _), fits, concrete = one.plan(), rows.n_fits, not is_traced(data.parts)
    dispatch.check_widths(data.parts[0], plan.sizes)
    if model.batch_shape not in ((), () if options.pool else (fits,)):
        raise InputError(
            "A batch of starts needs ", Option("pool", False), " and one series for each."
        )
    restrictions.check_effect(one)
    unlabelled, alike = data.parts[0].labels is None, restrictions.treats_regimes_alike(one)
    sortable = unlabelled and alike and not seeded
    if options.sort_by is not None and not sortable:
        raise InputError(
            Option("sort_by"),
            " would undo the numbering that a start, labels or fixed entries give.",
        )
    prior = options.prior or Prior(0)
    spec = Specification(
        plan=plan,
        mixing=model.plan()[0].hint,
        restrictions=restrictions,
        max_iter=options.max_iter,
        states=one.chain.graph().states * plan.sizes.regimes**one.emission.memory,
        sort_by=(options.sort_by or "either") if sortable else None,
        restarts=not seeded or (options.n_starts or 1) > 1,
        keeps_numbering=seeded,
        penalised=not prior.is_flat,
        prunes=not prior.is_flat and not seeded,
        whole_rows=concrete and _has_whole_rows(rows),
    )
    channels = (
        one.emission.traits.can_collapse
        if concrete and not is_traced(one)
        else np.zeros(plan.sizes.channels, bool)
    )
    repeated = repeats.survey(rows, channels, plan.sizes.regimes, concrete)
    xp: Any = jnp if is_traced((model, vars(prior))) else np

    def for_all(value: Any, *shape: int, dtype: Any = None) -> Any:
        return xp.broadcast_to(xp.asarray(value, dtype or float_dtype()), (fits, *shape))

    rank, arrays = len(model.batch_shape), []
    for leaf in model.plan()[1]:  # a user's emission may hold integers too
        kept = None if isinstance(leaf, float) or is_float_array(leaf) else leaf.dtype
        arrays.append(for_all(leaf, *np.shape(leaf)[rank:], dtype=kept))
    given = Hyperparameters(
        resolution=repeated.resolution,
        comparable=repeated.comparable,
        strength=for_all(prior.strength, plan.sizes.channels),
        chain_strength=for_all(prior.strength),
        stickiness=for_all(prior.stickiness),
        allows_thin=for_all(prior.strength) > 0,
        tolerance=for_all(0 if options.tol is None else max(options.tol, 1e-30)),
    )
    compares = sortable and options.pool and not is_tracing()
    job = Job(
        spec, rows, arrays, np.full(fits, seeded), given, options.n_starts, options.key, compares
    )
    if concrete and not is_traced(one):
        diagnosis.check_data(data, job, one)
    return job, repeated


def _has_whole_rows(rows: FitRows) -> bool:
    """Whether each row has all its channels or none."""
    gaps = (np.isnan(y) for _, y in rows.flat() if y.shape[-1] > 1)
    return all((missing == missing[..., :1]).all() for missing in gaps)


def reviewed(
    job: Job,
    outcome: Outcome,
    repeated: repeats.Repeats,
    data: Data,
    options: FitOptions,
    forced: bool | None,
) -> tuple[Job, Outcome, tuple[Message, ...]]:
    """Search again where atoms, gross outliers or a maximum that runs off call for it."""
    atoms = held = thin = np.zeros(job.rows.n_fits, bool)
    if not options.has_values and forced is not False:
        job, outcome, atoms = repeats.with_atoms(job, outcome, repeated, bool(forced))
    all_rows, n_rows = job.rows, outcome.n_rows
    job, outcome, flags = outliers.escape(job, outcome)
    if options.prior is None:
        job, outcome, held, thin = _with_weak_prior(job, outcome)
    notices = list(outliers.notices(all_rows, flags, data))
    if job.rows.pooled:
        found = jax.tree.map(lambda array: array[0], outcome)
        diagnosis.check_outcome(found, job, data)
        if notices:
            rest = f"the rest give {found.log_likelihood:.4f}"
            notices.append(Message(f"The log-likelihood, AIC and BIC count every row; {rest}."))
        notices += diagnosis.atom_notices(repeated, data) if atoms[0] else []
        if held[0]:
            emission = job.spec.plan.model(found.arrays).emission
            light = bool((emission.traits.light_tails & emission.traits.can_collapse).all())
            notices.append(diagnosis.prior_notice(bool(thin[0]), light))
        notices += diagnosis.notices(found, job, data)
    else:
        outcome = outcome._replace(converged=outcome.converged & outcome.storable)
        notices += diagnosis.batch_notices(outcome, atoms, held)
    if (spoilt := outliers.by_fit(all_rows, flags)).any():
        value = waves.examine(job._replace(rows=all_rows), outcome, spoilt).log_likelihood
        value = np.where(spoilt, value, outcome.log_likelihood)
        outcome = outcome._replace(log_likelihood=value, n_rows=n_rows)
    return job, outcome, tuple(notices)


def _with_weak_prior(job: Job, plain: Outcome) -> tuple[Job, Outcome, np.ndarray, np.ndarray]:
    """Also which fits it holds, and which of those have a regime with too few rows."""
    runs_off = (plain.grade == THIN) | plain.strength.any(1) | plain.chain_runs_off
    thin = (plain.grade == THIN) | plain.episode
    if not (tried := (runs_off | thin) & (plain.grade < UNDEFINED)).any():
        return job, plain, tried, thin
    strength = plain.strength
    if thin.any():
        strength = np.fmax(strength, waves.examine(job, plain, thin).gentle[:, None])
    chain_strength = np.where(plain.chain_runs_off, 1, WEAK_TRANSITIONS)
    given = job.given._replace(strength=strength, chain_strength=chain_strength, allows_thin=thin)
    penalised = again = job.changed(penalised=True)._replace(given=given)
    if not job.spec.keeps_numbering:
        again = again._replace(arrays=plain.arrays, seeded=np.ones_like(tried))
    found = waves.solve(again, tried, plain)
    # A short episode must still be the best use of a regime once it cannot be fitted exactly.
    held = tried & (runs_off | (found.has_thin & (found.log_likelihood > plain.log_likelihood)))
    if not held.any():
        return job, plain, held, thin
    job = penalised._replace(given=where_flagged(held, given, job.given))
    return job, where_flagged(held, found, plain), held, thin
