"""`fit_bayes`: find where the chains begin, run them, and say whether they agree."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import float_dtype, is_tracing, widest_floats
from jaxhmm.core import compiled, dispatch
from jaxhmm.core.estimation import entry_name
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count
from jaxhmm.core.paths import trainable
from jaxhmm.fitting import blocks
from jaxhmm.fitting.bayes import averaging, gibbs, matching, mixing, nuts, starting
from jaxhmm.fitting.bayes.report import BayesFit
from jaxhmm.fitting.bayes.starting import StartingPoint
from jaxhmm.fitting.bayes.target import Chains, Target, Trace, as_mixture, in_data_units
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.options import MAX_ITER, FitOptions
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.restrictions import SWITCHES, with_held
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Notice, Option
from jaxhmm.inputs.series import Data, SeriesLike, SeriesList, SideInput

HIGHEST_R_HAT, LOWEST_ESS, MOST_DIVERGENT = 1.05, 100, 0.02
FEWEST_DRAWS = 4


def fit_bayes(
    y: SeriesLike | SeriesList,
    n_regimes: int | None = None,
    order: int | None = None,
    *,
    max_regimes: int = starting.MAX_REGIMES,
    n_chains: int = 4,
    n_draws: int = 1000,
    n_warmup: int = 300,
    prior: Prior | None = None,
    key: Array | None = None,
    family: Family | None = None,
    form: Literal["intercept", "hamilton"] | None = None,
    volatility: Literal["garch", "gjr"] | None = None,
    switching: Iterable[str] = tuple(SWITCHES),
    covariance: Literal["full", "diagonal"] | None = None,
    initial: Literal["stationary", "free"] | None = None,
    exog: SideInput = None,
    covariates: SideInput = None,
    labels: SideInput = None,
    start: Model | None = None,
    fixed: Iterable[str] | Mapping[str, ArrayLike] = (),
    tied: Iterable[Iterable[str]] = (),
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    sort_by: Literal["level", "variance"] | None = None,
    pool: bool = True,
    n_components: int | None = None,
    n_symbols: int | None = None,
) -> BayesFit:
    """Draw from the posterior of a Markov-switching model, and by default of its number of regimes.

    Conjugate models use blocked Gibbs sampling, and all others NUTS. An option that cannot take
    effect is refused.

    Args:
        y: A series, (T,) or (T, D); a batch, (N, T, D); or a list of series. NaN is missing.
        n_regimes: By default the data choose, unless `start`, a template or named `labels` do.
        order: The number of lags; by default 0.
        max_regimes: The most that the data may choose.
        n_chains: The number of chains, which run side by side.
        n_draws: The draws that are kept of each chain.
        n_warmup: The steps of each chain before those.
        prior: Its `strength` must be above 0. By default it is the most, up to 1, that hardly
            widens any regime of an `HMM`; other models get only a vague prior.
        key: A random key. The default gives the same draws every time.
        family: As in `fit_hmm`: a name, an `Emission` as a template, or one for each channel.
        form: `"intercept"`, the default, or `"hamilton"`.
        volatility: `"garch"` or `"gjr"`, for a variance that follows the shocks.
        switching: What differs between the regimes, as in `fit_hmm`.
        covariance: `"full"`, the default, or `"diagonal"`.
        initial: `"stationary"`, the default, or `"free"` to learn row 0's distribution.
        exog: The regressors of each row.
        covariates: What drives the transition into each row.
        labels: The regimes that are known, as numbers or words.
        start: A model that gives the structure, the numbering and where the search begins. It
            may be any whose likelihood has an exact gradient.
        fixed: Parameters that keep their value, as in `fit_hmm`.
        tied: Groups of entries that are equal, as in `fit_hmm`.
        n_starts: Of the search for the maximum at which the chains begin.
        max_iter: The most steps of each of those starts.
        tol: The gain in log-likelihood at which they stop.
        sort_by: Number the regimes by the first channel's `"level"` or `"variance"`.
        pool: Must be true: all series share one posterior.
        n_components: Of each regime, with `family="mixture"`.
        n_symbols: With `family="categorical"`; by default the data say.

    Returns:
        The fit, with `.draws`, `.interval()`, `.probs`, `.forecast()` and `.summary()`.

    Examples:
        >>> fit = jh.fit_bayes(jh.datasets.us_gdp().growth, n_regimes=2)
        >>> bool(fit.converged), fit.draws.emission.mean.shape
        (True, (4000, 2))
    """
    given = dict(locals())
    inputs = [given.pop(name) for name in ("y", "exog", "covariates", "labels")]
    least = {"max_regimes": 2, "n_chains": 1, "n_warmup": 0, "n_draws": FEWEST_DRAWS}
    sizes = {name: check_count(name, given.pop(name), n) for name, n in least.items()}
    max_regimes, seed = sizes.pop("max_regimes"), _seed(given.pop("key"))
    options = FitOptions(**given)
    _check(options)
    data = series.read(*inputs, names=options.names)
    chains, precision = (
        Chains(sizes["n_chains"], sizes["n_warmup"], sizes["n_draws"], seed),
        float_dtype(),
    )
    with widest_floats():
        beginning = starting.beginning(data, options, max_regimes, chains)
        with chains.reporting("Sampling", chains.n_warmup + chains.n_draws) as chains:
            drawn = _sampled(beginning, options.prior, chains)
    return _fit_of(drawn, beginning, data, chains, precision)


def _check(options: FitOptions) -> None:
    if is_tracing():
        raise InputError("`fit_bayes` cannot run under `jit`, `vmap` or `grad`; call it in a loop.")
    if not options.pool:
        raise InputError(Option("pool", False), " has no meaning here; fit each series by itself.")
    if options.prior is not None and not options.prior.strength > 0:
        raise InputError(
            Option("prior"), " needs a strength above 0, or a regime with no rows has no posterior."
        )


def _seed(key: Array | None) -> np.ndarray:
    """Any kind of key as two words, so that one program serves them all."""
    if key is None:
        return np.zeros(2, np.uint32)
    is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = np.asarray(jax.random.key_data(key) if is_typed else key)
    if words.dtype != np.uint32 or words.shape not in ((2,), (4,)):
        raise InputError(Option("key"), " must be one random key, such as `jax.random.key(0)`.")
    return np.random.SeedSequence(words).generate_state(2) if len(words) > 2 else words


class Drawn(NamedTuple):
    models: Any  # on the host, in the data's units
    log_density: np.ndarray
    prior: Prior
    divergent: float | None  # the share of NUTS's steps


def _sampled(beginning: StartingPoint, prior: Prior | None, chains: Chains) -> Drawn:
    target, occupancy = Target.of(beginning.job), beginning.occupancy
    anchor, divergent = target.constants.anchor, None
    if (prior := prior or beginning.prior) is None:
        prior = Prior(float(as_mixture(target, anchor, occupancy).strength) if target.is_hmm else 0)
    target = target.with_prior(prior)
    if beginning.is_conjugate:
        sweeps = gibbs.Sweeps(
            target, gibbs.Sweep.of(target, chains.n_chains, beginning.path), chains
        )
        reference: Any = sweeps.begin()
        if beginning.prior is not None:
            first = [array[0] for array in sweeps.states.arrays]
            reference = reference[np.asarray(as_mixture(target, first, occupancy).order)]
        trace = sweeps.sample(reference)
    else:
        target, reference = nuts.with_vague_chain(target), None
        if target.is_hmm:
            reference = np.asarray(as_mixture(target, anchor, np.ones_like(occupancy)).weights)
        geometry, position = nuts.geometry_of(target, occupancy)
        trace, _, diverged = nuts.NoUTurn(target, geometry, position, chains, reference).sample()
        divergent = float(np.mean(diverged))
    return Drawn(_models(target, trace, beginning), trace.log_density, prior, divergent)


def _models(target: Target, trace: Trace, beginning: StartingPoint) -> Any:
    arrays, _, overlaps = jax.tree.map(
        lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), trace
    )
    orders, given = None, beginning.job.first_model
    if overlaps is not None and (free := matching.interchangeable(target)).any():
        orders = matching.orders(overlaps, free)
    models = target.spec.plan.model(jax.device_get(in_data_units(target, arrays, orders)))
    return with_held(models, given, target.spec.restrictions.entries(given).held)


def _fit_of(
    drawn: Drawn, beginning: StartingPoint, data: Data, chains: Chains, precision: Any
) -> BayesFit:
    r_hat, ess, problems = _diagnosed(drawn, chains)
    problems += beginning.problems

    def rounded(array: Any) -> Any:
        return blocks.on_device(blocks.rounded(array, precision))

    draws = blocks.storable(drawn.models, precision).replace(**data.names._asdict())
    model, draws = blocks.on_device((averaging.representative(draws), draws))
    plan, arrays = model.plan()
    totals = dispatch.apply(
        plan, arrays, compiled.likelihood_task, data, None, None, lambda r: r.log_likelihood
    )
    total = sum(np.sum(np.asarray(each), dtype=float) for each in jax.tree.leaves(totals))
    return BayesFit(
        model=model,
        log_likelihood=rounded(np.float64(total)),
        converged=rounded(np.bool(not problems)),
        draws=draws,
        n_regimes_probs=rounded(beginning.n_regimes_probs),
        r_hat=rounded(r_hat),
        ess=rounded(ess),
        training=tuple(tuple(jax.tree.map(np.array, part)) for part in data.parts),
        is_list=data.is_list,
        n_chains=chains.n_chains,
        sampler="Gibbs" if beginning.is_conjugate else "NUTS",
        imaginary=(float(drawn.prior.strength), float(drawn.prior.stickiness)),
        stickiness=beginning.stickiness,
        notices=(*problems, *beginning.notices),
    )


def _diagnosed(drawn: Drawn, chains: Chains) -> tuple[Any, Any, list[Notice]]:
    """The highest R-hat, the lowest effective size, and what keeps the fit from `converged`."""
    values = {p: averaging.unwrapped(item) for p, item in trainable(drawn.models).items()}
    columns = [a.reshape(chains.n_chains, chains.n_draws, a[0].size) for a in values.values()]
    r_hat, ess = mixing.r_hat_and_ess(np.concatenate([*columns, drawn.log_density[..., None]], 2))
    if np.isnan(r_hat).all() or not np.isfinite(drawn.log_density).all():
        failure = "The sampler failed: its chains never moved, or their density is not finite."
        return np.float64(np.inf), np.float64(0), [Notice("sampler_failed", failure)]

    def name(place: np.intp) -> str:
        names = (
            entry_name(p, index) for p, a in values.items() for index in np.ndindex(a.shape[1:])
        )
        return next(itertools.islice(names, int(place), None), "the log density")

    worst, fewest, problems = np.nanargmax(r_hat), np.nanargmin(ess), []
    more = Option("n_draws", max(4 * chains.n_draws, 1000))
    fewer = ", or use fewer regimes if two of them are alike." * (drawn.models.n_regimes > 1) or "."
    if r_hat[worst] > HIGHEST_R_HAT:
        text = f"The chains disagree on {name(worst)} (R-hat {r_hat[worst]:.2f}); try "
        problems.append(Notice("r_hat", text, more, fewer))
    elif ess[fewest] < LOWEST_ESS:
        text = (
            f"The draws of {name(fewest)} are worth only {ess[fewest]:.0f} independent ones; try "
        )
        problems.append(Notice("few_draws", text, more, fewer))
    if (drawn.divergent or 0) > MOST_DIVERGENT:
        text = (
            f"{drawn.divergent:.0%} of the steps diverged, which biases the draws; try a stronger "
        )
        problems.append(Notice("divergences", text, Option("prior"), fewer))
    return r_hat[worst], ess[fewest], problems
