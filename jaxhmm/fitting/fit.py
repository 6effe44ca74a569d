"""`fit`: read the options and the data, run the search, and say what it found."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import (
    float_dtype,
    is_float_array,
    is_traced,
    is_tracing,
    widest_floats,
)
from jaxhmm.backend.progress import progress
from jaxhmm.core import dispatch, status
from jaxhmm.core.model import Model
from jaxhmm.core.paths import trainable
from jaxhmm.fitting import diagnosis, standard_errors
from jaxhmm.fitting.blocks import support_of
from jaxhmm.fitting.hmm import diagnosis as hmm_diagnosis
from jaxhmm.fitting.hmm import estimate as hmm
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.fitting.likelihood import LikelihoodProblem
from jaxhmm.fitting.options import MAX_ITER, FitOptions, check_model
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.report import ModelFit
from jaxhmm.fitting.rows import FitRows
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Hyperparameters, Job, Outcome, Specification
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Notice, Option
from jaxhmm.inputs.series import Data, SeriesLike, SeriesList, SideInput


def fit(
    model: Model,
    y: SeriesLike | SeriesList,
    *,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    fixed: Iterable[str] | Mapping[str, ArrayLike] = (),
    tied: Iterable[Iterable[str]] = (),
    prior: Prior | None = None,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    pool: bool = True,
    key: Array | None = None,
) -> ModelFit:
    """Fit any model by maximum likelihood, from itself and from further starts.

    Args:
        model: Any model whose likelihood has a gradient, your own included. It gives the structure
            and the first start. Its exact zeros stay zero.
        y: A series, (T,) or (T, D); a batch, (N, T, D); or a list of series. NaN is missing.
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        labels: The regimes that are known, as numbers or words.
        fixed: Parameters that keep their value in `model`, by path; or values by path, such as
            `{"emission.mean": 0}`.
        tied: Groups of entries that are equal, such as
            `[("chain.transition[0, 0]", "chain.transition[1, 1]")]`.
        prior: With one, the fit is the posterior's mode.
        n_starts: Exactly so many starts, of which `model` is the first. By default they go on
            until they agree or stop gaining.
        max_iter: The most steps of each start.
        tol: A start has converged once it promises a smaller gain in log-likelihood than this.
        pool: Whether all series share one model. If not, the result is a batch of fits, and
            `model` may be a batch with a start for each.
        key: A random key for the starts. The default gives the same fit every time.

    Returns:
        The fit, with `.model`, `.summary()`, `.bic` and `.standard_errors`.

    Examples:
        >>> guess = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 1], [1, 1]))
        >>> fit = jh.fit(guess, jh.datasets.us_gdp().growth)
        >>> bool(fit.converged), int(fit.n_params)
        (True, 6)
    """
    given = dict(locals())
    check_model("model", given.pop("model"))
    return fit_given(**given, start=model, restarts=True)


def fit_given(y: Any, exog: Any, covariates: Any, labels: Any, **given: Any) -> ModelFit:
    """The fit for a user's arguments. The others are those of `FitOptions`."""
    options = FitOptions(**given)
    if options.key is not None and not options.has_restarts:
        cause = " draws the starts, but the given model is the only one; raise "
        raise InputError(Option("key"), cause, Option("n_starts"), ".")
    data = series.read(y, exog, covariates, labels, names=options.names)
    # A summary nearly always follows one fit, and a core is idle while the search compiles.
    return fit_data(data, options, meanwhile=standard_errors.prepare if options.pool else None)


def fit_data(
    data: Data,
    options: FitOptions,
    atoms: bool | None = None,
    like: Data | None = None,
    meanwhile: Any = None,
) -> Any:
    """The fit, once its input has been read.

    `atoms` settles whether repeated values get probabilities of their own. `like` are the data
    that give the model its structure, if not these. `meanwhile` is as a `Job` has it.
    """
    with widest_floats(), progress("Fitting"):
        model, notices = options.template(like or data), list[Notice]()
        if not (options.pool or is_traced((data.parts, model))):
            dispatch.check_widths(data.parts[0], model.plan()[0].sizes)
            if support := support_of(model.member(0)):
                data, notices = diagnosis.within_support(data, model.n_regimes, support)
        job = job_of(data, options, model)._replace(meanwhile=meanwhile)
        job, outcome, more = solved(job, data, options, atoms)
        notices += more
    too_large = diagnosis.unresolved(outcome, job.rows)
    # An outlier that was set aside may be impossible, and then so are the data.
    possible = abs(outcome.log_likelihood) < np.inf
    outcome = outcome._replace(converged=outcome.converged & possible & ~too_large)
    if not is_tracing():
        if job.rows.pooled and too_large[0]:
            raise InputError(status.explain(status.Status.UNRESOLVED, None))
        notices += diagnosis.notices(outcome, too_large, job.rows.pooled)
    kind = ModelFit if outcome.findings is None else HMMFit
    return kind.of(job, outcome, data.names, tuple(notices))


def job_of(data: Data, options: FitOptions, model: Any) -> Job:
    """The search that fits `model`, which is the options' template."""
    rows, one, prior = FitRows.of(data, options.pool), model.member(0), options.prior or Prior(0)
    plan, fits, seeded = one.plan()[0], rows.n_fits, options.start is not None
    dispatch.check_widths(data.parts[0], sizes := plan.sizes)
    if model.batch_shape not in ((), () if options.pool else (fits,)):
        raise InputError(
            "A batch of starts needs ", Option("pool", False), " and one series for each."
        )
    spec = Specification(
        problem=LikelihoodProblem,
        plan=plan,
        restrictions=options.restrictions,
        max_iter=options.max_iter,
        states=max(sizes.regimes, sizes.step_numbers),
        hint=model.lasting_hint(),
        restarts=options.has_restarts,
        keeps_numbering=seeded,
        penalised=not prior.is_flat,
    )
    xp: Any = jnp if is_traced((model, vars(prior))) else np

    def for_all(value: Any, *shape: int, dtype: Any = None) -> Any:
        return xp.full((fits, *shape), value, dtype or float_dtype())

    rank, arrays = len(model.batch_shape), []
    for leaf in model.plan()[1]:  # a user's model may hold integers too
        kept = None if isinstance(leaf, float) or is_float_array(leaf) else leaf.dtype
        arrays.append(for_all(leaf, *np.shape(leaf)[rank:], dtype=kept))
    given = Hyperparameters(
        resolution=for_all(0, sizes.channels),
        comparable=for_all(False, sizes.channels, dtype=bool),
        strength=for_all(prior.strength, sizes.channels),
        chain_strength=for_all(prior.strength),
        stickiness=for_all(prior.stickiness),
        allows_thin=for_all(prior.strength) > 0,
        allows_spikes=for_all(True, dtype=bool),
        tolerance=for_all(0 if options.tol is None else max(options.tol, 1e-30)),
    )
    job = Job(spec, rows, arrays, np.full(fits, seeded), given, options.n_starts, options.key)
    if hmm.applies_to(model):
        job = hmm.specialised(job, options, model)
    elif n_coordinates := sum(item.value.size for item in trainable(one).values()):
        job = job.changed(n_draws=1 + sizes.regimes + n_coordinates)
    else:
        raise InputError(f"This {type(one).__name__} has no parameter to fit.")
    if not is_traced((data.parts, one)):
        _check(job, data, one)
    return job


def _check(job: Job, data: Data, model: Any) -> None:
    """Refuse rows that cannot be fitted. A series that has its own fit mostly fails by itself."""
    sizes, support = job.spec.plan.sizes, support_of(model)
    if job.rows.pooled:
        usable = diagnosis.usable_rows(data, sizes, support)
        if hmm.applies_to(model):
            hmm_diagnosis.check_rows(usable, job, model)
        diagnosis.check_varies(job.rows, sizes.regimes)
    elif support is not None:
        diagnosis.check_support(data, sizes.regimes, support)


def solved(
    job: Job, data: Data, options: FitOptions, atoms: bool | None = None
) -> tuple[Job, Outcome, list[Notice]]:
    """The best outcome, with the job that gave it. One fit that is of no use is refused."""
    if job.spec.problem is not LikelihoodProblem:
        return hmm.solved(job, data, options, atoms)
    outcome = schedule.solve(job)
    if job.rows.pooled and not is_tracing():
        diagnosis.check_outcome(jax.tree.map(lambda array: array[0], outcome), data)
    return job, outcome, []
