"""Scores of estimated regimes, and scores and tests of forecasts. Each can be traced.

`truth` is (..., T): integers with -1 for unknown or, against a `Posterior` that has regime names,
words. The estimate is a `Posterior` or its `.regimes` or `.probs`. A batch gives one score for
each series, and so does a list. Rows with no truth or no estimate are skipped, and a series with
none left, such as one that failed, scores NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhmm import significance
from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior, read_levels
from jaxhmm.emissions.special import deviance
from jaxhmm.inputs import frames, labels, series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import SeriesLike, SeriesList
from jaxhmm.significance import DieboldMariano, ShortfallTest

# How many regimes relabelling allows for when the regimes are traced and no count is given.
TRACED_REGIMES = 32

Regimes = Int[Array, " rows"]
Truth = SeriesLike | SeriesList
Estimated = Posterior | SeriesLike | Sequence[Posterior] | SeriesList


def error_rate(
    truth: Truth, estimate: Estimated, relabel: bool = False, *, n_regimes: int | None = None
) -> Float[Array, "..."]:
    """The share of rows that are wrong.

    Args:
        truth: The true regimes.
        estimate: A `Posterior`, or the estimated regimes.
        relabel: Whether to renumber the estimated regimes first, as suits them best.
        n_regimes: K. By default, enough for every value; under `jit`, a `Posterior`'s.

    Examples:
        >>> float(jh.metrics.error_rate([0, 0, 1, 1], [1, 1, 0, 1], relabel=True))
        0.25
    """
    pairs = _read(truth, estimate)
    if not relabel:
        return _score(_error_rate, pairs)
    return _score(_relabelled_error_rate, pairs, _count(pairs, estimate, n_regimes, TRACED_REGIMES))


def confusion_matrix(
    truth: Truth, estimate: Estimated, n_regimes: int | None = None
) -> Float[Array, "... regimes regimes"]:
    """Counts of rows: entry [i, j] is truly in regime i and estimated as j.

    Args:
        truth: The true regimes.
        estimate: A `Posterior`, or the estimated regimes.
        n_regimes: K. By default, enough for every value; under `jit`, a `Posterior`'s.
    """
    pairs = _read(truth, estimate)
    return _score(_confusion, pairs, _count(pairs, estimate, n_regimes))


def best_relabelling(
    truth: Truth, estimate: Estimated, n_regimes: int | None = None
) -> Int[Array, "... regimes"]:
    """Estimated regime j agrees best with the truth as regime `result[j]`.

    Args:
        truth: The true regimes.
        estimate: A `Posterior`, or the estimated regimes.
        n_regimes: K. By default, enough for every value; under `jit`, a `Posterior`'s.
    """
    pairs = _read(truth, estimate)
    return _score(_relabelling, pairs, _count(pairs, estimate, n_regimes))


def detection_delay(truth: Truth, estimate: Estimated) -> Float[Array, "..."]:
    """The mean number of rows from a true switch until the estimate first names the new regime.

    A stay that is never detected counts in full. With no true switch, the delay is NaN.

    Args:
        truth: The true regimes.
        estimate: A `Posterior`, or the estimated regimes.
    """
    return _score(_detection_delay, _read(truth, estimate))


def false_alarms(truth: Truth, estimate: Estimated) -> Float[Array, "..."]:
    """How many times the estimate switches into a regime that is not the true one at that row.

    Args:
        truth: The true regimes.
        estimate: A `Posterior`, or the estimated regimes.
    """
    return _score(_false_alarms, _read(truth, estimate))


def brier_score(truth: Truth, probs: Estimated) -> Float[Array, "..."]:
    """The mean squared distance from the probabilities to the true regime's indicator: 0 to 2.

    Args:
        truth: The true regimes.
        probs: A `Posterior`, or the probabilities, (..., T, K).
    """
    return _score(_brier_score, _read(truth, probs, probs=True))


def log_score(truth: Truth, probs: Estimated) -> Float[Array, "..."]:
    """The mean of minus the log probability of the true regime; infinite if one is zero.

    A probability under 1e-38 is zero in float32, so score a very sure model in float64.

    Args:
        truth: The true regimes.
        probs: A `Posterior`, or the probabilities, (..., T, K).
    """
    return _score(_log_score, _read(truth, probs, probs=True))


def predictive_densities(posterior: Posterior) -> np.ndarray:
    """`log_predictive` with NaN for rows that add nothing, such as lags and gaps.

    Args:
        posterior: The result of a filter, a smoother or `walk_forward`.
    """
    library: Any = jnp if is_traced(posterior.log_predictive) else np
    terms = library.asarray(posterior.log_predictive)
    return library.where(terms == 0, np.nan, terms)


class Coverage(NamedTuple):
    """How often a quantile was breached. A small p-value speaks against the forecasts.

    Attributes:
        rows: How many rows have both a value and a quantile.
        breaches: How many of those are below their quantile.
        rate: Their share.
        kupiec: The p-value of Kupiec's (1995) test that breaches come at the rate `q`.
        independence: That of Christoffersen's (1998) test that breaches do not cluster.
        christoffersen: That of his test of both at once, which he calls conditional coverage.
    """

    rows: Int[Array, "..."]
    breaches: Int[Array, "..."]
    rate: Float[Array, "..."]
    kupiec: Float[Array, "..."]
    independence: Float[Array, "..."]
    christoffersen: Float[Array, "..."]


def pinball_loss(y: Truth, quantile: Truth, q: ArrayLike | list[float]) -> Float[Array, "..."]:
    """The mean of (y - quantile) (q - [y < quantile]), which the true quantile makes least.

    Args:
        y: The values: a series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
        quantile: Each row's forecast, shaped like `y`, with a first axis for several levels.
        q: The level, or several.

    Returns:
        A loss for each level, series and, if there are several, channel.

    Examples:
        >>> float(jh.metrics.pinball_loss([1.0, -3.0], [-1.0, -1.0], 0.25))
        1.0
    """
    return _score_quantiles(_pinball, y, q, quantile=quantile)


def coverage_test(y: Truth, quantile: Truth, q: ArrayLike | list[float]) -> Coverage:
    """Test whether values fall below their quantiles at the right rate, and not in clusters.

    Args:
        y: The values: a series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
        quantile: Each row's forecast, shaped like `y`, with a first axis for several levels.
        q: The level, or several.

    Returns:
        Counts and p-values, for each level, series and, if there are several, channel.

    Examples:
        >>> y = np.random.default_rng(0).normal(size=1000)
        >>> found = jh.metrics.coverage_test(y, np.full(1000, -1.0), 0.05)
        >>> int(found.rows), bool(found.kupiec < 0.001)
        (1000, True)
    """
    return _score_quantiles(_coverage, y, q, quantile=quantile)


def shortfall_test(
    y: Truth, quantile: Truth, shortfall: Truth, q: ArrayLike | list[float]
) -> ShortfallTest:
    """Test whether values fall further below their quantiles than the expected shortfalls say.

    If the forecasts are right, max(quantile - y, 0) / (q (quantile - shortfall)) has a mean of 1
    in every row. A shortfall above its quantile gives NaN.

    Args:
        y: The values: a series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
        quantile: Each row's forecast, shaped like `y`, with a first axis for several levels.
        shortfall: Each row's expected shortfall at the same levels, shaped like `quantile`.
        q: The level, or several.

    Returns:
        Counts, that mean and its p-value, for each level, series and, if there are several,
        channel.

    Examples:
        >>> y = 1.3 * np.random.default_rng(0).normal(size=1000)
        >>> found = jh.metrics.shortfall_test(y, np.full(1000, -1.96), np.full(1000, -2.34), 0.025)
        >>> bool(found.ratio > 2), bool(found.p_value < 0.001)
        (True, True)
    """
    test = significance.shortfall_test
    return _score_quantiles(test, y, q, quantile=quantile, shortfall=shortfall)


def diebold_mariano(first: Estimated, second: Estimated, lags: int | None = None) -> DieboldMariano:
    """Test whether two forecasts of the same rows are equally good.

    Args:
        first: A backtest or another `Posterior`, whose loss is minus each row's log predictive
            density; or any loss of each row, (..., T), with NaN for none; or a list of either.
        second: The same, of the other forecast.
        lags: How many autocovariances enter the standard error. By default the cube root of the
            number of rows, rounded up.

    Returns:
        The difference in mean loss and its p-value, for each series.

    Examples:
        >>> y = np.random.default_rng(0).normal(size=500)
        >>> found = jh.metrics.diebold_mariano(y**2, (y - 1) ** 2)
        >>> bool(found.difference < 0), bool(found.p_value < 0.001)
        (True, True)
    """
    if _is_list(first):
        each: Any = zip(first, series.split("second", second, len(first)), strict=True)  # type: ignore[arg-type]
        return _stacked([diebold_mariano(one, other, lags) for one, other in each], 0)
    _check_indexes("first", first, second)
    one, other = _losses(first), _losses(second)
    if one.shape != other.shape or not one.ndim or not one.size:
        raise InputError(
            Option("first"),
            f" has shape {one.shape} and ",
            Option("second"),
            f" has shape {other.shape}, but both must be of the rows of the same series.",
        )
    with np.errstate(invalid="ignore"):  # a row that both found impossible is skipped
        differences = one - other
    if differences.ndim == 1 and not is_traced(differences):  # or every new length would compile
        extra = 0, series.bucket(len(differences)) - len(differences)
        differences = np.pad(differences, extra, constant_values=np.nan)
    return _compared(None if lags is None else check_count("lags", lags, least=0), differences)


def _losses(forecast: Any) -> Any:
    if isinstance(forecast, Posterior):
        return -predictive_densities(forecast)
    return forecast if is_traced(forecast) else np.asarray(forecast, float)


@traces.kept(1, lambda *_: xla.QUICK)
def _compared(lags: int | None, differences: Array) -> DieboldMariano:
    test = partial(significance.diebold_mariano, lags=lags)
    for _ in range(differences.ndim - 1):
        test = jax.vmap(test)  # type: ignore[assignment]
    return test(differences.astype(float_dtype()))


def _pinball(y: Array, quantile: Array, q: Array) -> Array:
    scored = ~jnp.isnan(y) & ~jnp.isnan(quantile)
    error = jnp.where(scored, y - quantile, 0)
    return jnp.sum(error * (q - (error < 0))) / _total(scored)


def _coverage(y: Array, quantile: Array, q: Array) -> Coverage:
    scored, breach = ~jnp.isnan(y) & ~jnp.isnan(quantile), y < quantile
    before = jnp.concatenate([jnp.full(1, -1), _latest(scored)[:-1]])
    outcomes = jnp.stack([scored & ~breach, breach])
    follows = (before >= 0) & outcomes[:, before]
    counts, pairs = outcomes.sum(1, jnp.int32), jnp.sum(follows[:, None] & outcomes, 2, jnp.int32)

    def statistic(seen: Array, expected: Array) -> Array:
        least = jnp.maximum(seen, 1).astype(expected.dtype)
        terms = deviance(least, expected - least, jnp.log(expected / least))
        return 2 * jnp.sum(jnp.where(seen > 0, terms, expected))

    rows = _total(scored)
    rate = statistic(counts, rows * jnp.stack([1 - q, q]))
    memory = statistic(pairs, jnp.outer(pairs.sum(1) / jnp.maximum(pairs.sum(), 1), pairs.sum(0)))
    tails = (
        *jax.scipy.special.erfc(jnp.sqrt(jnp.stack([rate, memory]) / 2)),
        jnp.exp(-(rate + memory) / 2),
    )
    p_values = (jnp.where(rows > 0, tail, np.nan) for tail in tails)
    return Coverage(counts.sum(dtype=jnp.int32), counts[1], counts[1] / rows, *p_values)


def _score_quantiles(metric: Callable, y: Any, q: Any, **forecasts: Any) -> Any:
    levels = read_levels(q)
    if _is_list(y):
        parts = {name: series.split(name, value, len(y)) for name, value in forecasts.items()}
        scores = [
            _score_quantiles(metric, own, levels, **{name: a[number] for name, a in parts.items()})
            for number, own in enumerate(y)
        ]
        return _stacked(scores, levels.ndim)
    for value in forecasts.values():
        _check_indexes("y", y, value)
    y = series.read(y, words=False).parts[0].y
    values = [_read_forecast(*item, levels.shape + y.shape) for item in forecasts.items()]
    if not is_traced((y, values)) and _is_wide(forecasts["quantile"]):
        level = np.where(np.isfinite(y), y, 0)  # only differences count, which rounding would lose
        y, values = y - level, [value - level for value in values]
    if y.ndim == 2 and not is_traced((y, values)):  # or every new length would compile
        extra = [(0, series.bucket(len(y)) - len(y)), (0, 0)]
        y = np.pad(np.asarray(y, float), extra, constant_values=np.nan)
        values = [np.pad(value, [(0, 0)] * levels.ndim + extra) for value in values]
    return _by_channel(metric, y, values, levels)


def _is_wide(quantile: Any) -> bool:
    """Whether it has more digits than JAX. If not, `y` is rounded like it, so that ties hold."""
    return np.asarray(quantile).itemsize > float_dtype().itemsize


def _read_forecast(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    value = value if isinstance(value, jax.core.Tracer) else np.asarray(value, float)
    if value.shape not in (shape, shape[:-1] if shape[-1] == 1 else shape):
        raise InputError(
            Option(name),
            f" has shape {value.shape}, but must be {shape}: a value for each level and row of ",
            Option("y"),
            ".",
        )
    return value.reshape(shape)


def _stacked(scores: list[Any], axis: int) -> Any:
    stack: Any = jnp.stack if is_traced(scores) else np.stack
    return jax.device_put(jax.tree.map(lambda *parts: stack(parts, axis), *scores))


@traces.kept(1, lambda *_: xla.QUICK)
def _by_channel(metric: Callable, y: Array, forecasts: list[Array], levels: Array) -> Any:
    levels = levels.reshape(levels.shape + (1,) * (y.ndim - 1))
    arrays = jnp.broadcast_arrays(*(array.astype(float_dtype()).mT for array in (y, *forecasts)))
    levels = jnp.broadcast_to(levels, arrays[0].shape[:-1])
    for _ in range(levels.ndim):
        metric = jax.vmap(metric)
    return jax.tree.map(lambda a: a[..., 0] if a.shape[-1] == 1 else a, metric(*arrays, levels))


def _check_indexes(name: str, *both: Any) -> None:
    first, second = map(frames.index_of, both)
    if first is not None and second is not None and not first.equals(second):
        raise InputError(
            Option(name), " and the estimate have different indexes; align them first."
        )


def _scored(truth: Regimes, estimate: Regimes) -> Bool[Array, " rows"]:
    return (truth >= 0) & (estimate >= 0)


def _total(flags: Array) -> Array:
    return jnp.sum(flags, dtype=jnp.int32).astype(float_dtype())


def _error_rate(truth: Regimes, estimate: Regimes) -> Array:
    scored = _scored(truth, estimate)
    return _total(scored & (truth != estimate)) / _total(scored)


def _confusion(truth: Regimes, estimate: Regimes, regimes: int) -> Array:
    scored = _scored(truth, estimate)
    counts = jnp.zeros((regimes, regimes), jnp.int32).at[truth, estimate].add(scored, mode="drop")
    complete = jnp.any(scored) & (jnp.sum(counts) == jnp.sum(scored))
    return jnp.where(complete, counts.astype(float_dtype()), np.nan)


def _assignment(counts: Float[Array, "regimes regimes"]) -> Int[Array, " regimes"]:
    true, estimated = optax.assignment.hungarian_algorithm(-jnp.nan_to_num(counts))
    return jnp.zeros_like(true).at[estimated].set(true)


def _relabelling(truth: Regimes, estimate: Regimes, regimes: int) -> Array:
    counts = _confusion(truth, estimate, regimes)
    return jnp.where(jnp.isnan(counts[0]), -1, _assignment(counts))


def _relabelled_error_rate(truth: Regimes, estimate: Regimes, regimes: int) -> Array:
    counts = _confusion(truth, estimate, regimes)
    right = _assignment(counts) == jnp.arange(regimes)[:, None]
    return jnp.sum(jnp.where(right, 0, counts)) / jnp.sum(counts)


def _latest(flags: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """The last flagged row up to each row, or -1."""
    return jax.lax.cummax(jnp.where(flags, jnp.arange(len(flags)), -1))


def _switches(regimes: Regimes, known: Bool[Array, " rows"]) -> Bool[Array, " rows"]:
    """The known rows whose regime differs from that of the known row before."""
    before = jnp.concatenate([jnp.full(1, -1), _latest(known)[:-1]])
    return known & (before >= 0) & (regimes != regimes[before])


def _detection_delay(truth: Regimes, estimate: Regimes) -> Array:
    scored = _scored(truth, estimate)
    switches = _switches(truth, scored)
    started = _latest(switches)
    waiting = scored & (started > _latest(scored & (truth == estimate)))
    return _total(waiting) / _total(switches)


def _false_alarms(truth: Regimes, estimate: Regimes) -> Array:
    scored = _scored(truth, estimate)
    alarms = _switches(estimate, estimate >= 0) & scored & (truth != estimate)
    return jnp.where(jnp.any(scored), _total(alarms), np.nan)


def _mean_loss(loss: Callable[[Array, Array], Array], truth: Regimes, probs: Array) -> Array:
    scored = (truth >= 0) & ~jnp.isnan(probs).any(-1)
    is_true = truth[:, None] == jnp.arange(probs.shape[-1])
    # A skipped row is made a perfect answer, so that no NaN reaches the gradient.
    losses = loss(is_true, jnp.where(scored[:, None], probs, is_true))
    return jnp.where(jnp.any(truth >= probs.shape[-1]), np.nan, jnp.sum(losses) / _total(scored))


def _brier_score(truth: Regimes, probs: Float[Array, "rows regimes"]) -> Array:
    return _mean_loss(lambda is_true, p: jnp.square(p - is_true), truth, probs)


def _log_score(truth: Regimes, probs: Float[Array, "rows regimes"]) -> Array:
    return _mean_loss(lambda is_true, p: -jnp.log(jnp.where(is_true, p, 1)), truth, probs)


def _score(metric: Callable, pairs: Any, *sizes: int) -> Array:
    if isinstance(pairs, list):
        scores = [_score(metric, pair, *sizes) for pair in pairs]
        return jnp.stack(scores) if is_traced(scores) else jax.device_put(np.stack(scores))
    truth, estimate = pairs
    if truth.ndim == 1 and not is_traced(pairs):  # or every new length would compile
        extra = [(0, series.bucket(len(truth)) - len(truth)), (0, 0)]
        truth = np.pad(truth, extra[:1], constant_values=labels.UNKNOWN)
        estimate = np.pad(estimate, extra[: estimate.ndim])
    return _compiled(metric, sizes, truth, estimate)


@traces.kept(2, lambda *_: xla.QUICK)
def _compiled(metric: Callable, sizes: tuple, truth: Array, estimate: Array) -> Array:
    def mapped(truth: Array, estimate: Array) -> Array:
        return metric(truth, estimate, *sizes)

    for _ in range(truth.ndim - 1):
        mapped = jax.vmap(mapped)
    return mapped(truth, estimate)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Posterior) or getattr(item, "ndim", 0) or frames.is_table(item)
        for item in value
    )


def _read(truth: Any, estimate: Any, probs: bool = False) -> Any:
    """`(truth, estimate)` as arrays with the same rows, or a list of such pairs."""
    if _is_list(truth) or (_is_list(estimate) and isinstance(truth, list | tuple)):
        if isinstance(estimate, Posterior) or len(truth) != len(estimate):
            raise InputError(
                Option("truth"), f" is a list of {len(truth)} series; give as many estimates."
            )
        return [_read(*pair, probs) for pair in zip(truth, estimate, strict=True)]
    _check_indexes("truth", truth, estimate)
    if isinstance(estimate, Posterior):
        [truth], _ = labels.encode([truth], estimate.regime_names, learn=False)
        estimate = estimate.probs if probs else estimate.regimes
    elif probs:
        [truth], _ = labels.encode([truth], None, learn=False)
        estimate = estimate if isinstance(estimate, jax.Array) else np.asarray(estimate, float)
    else:
        if np.shape(estimate)[:-1] == np.shape(truth) and _is_float(estimate):
            raise ValueError("This metric takes regimes, not probabilities; pass `.regimes`.")
        worded = {labels.encode([each], None, learn=True)[1] is None for each in (truth, estimate)}
        if len(worded) > 1:
            raise ValueError("Words cannot be compared with numbers; pass the `Posterior` itself.")
        (truth, estimate), _ = labels.encode([truth, estimate], None, learn=True)
    rows = estimate.shape[:-1] if probs else estimate.shape
    if not truth.size or not truth.ndim or truth.shape not in (rows, rows[-1:]):
        raise InputError(
            Option("truth"),
            f" has shape {truth.shape} but the estimate has shape {estimate.shape}; "
            f"give one true regime and {'K probabilities' if probs else 'one estimate'} a row.",
        )
    if probs and not is_traced(truth):
        _check_below(estimate.shape[-1], truth)
    library: Any = np if isinstance(truth, np.ndarray) else jnp
    return library.broadcast_to(truth, rows), estimate


def _is_float(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "") == "f"


def _check_below(regimes: int, found: Any) -> None:
    if (largest := int(np.max(np.asarray(found)))) >= regimes:
        raise ValueError(f"There is a regime {largest}, but the regimes are 0 to {regimes - 1}.")


def _count(pairs: Any, estimate: Any, given: int | None, if_traced: int | None = None) -> int:
    """The number of regimes: as given, or enough for every value."""
    first = estimate[0] if _is_list(estimate) else estimate
    known = first.probs.shape[-1] if isinstance(first, Posterior) else 0
    arrays = [np.asarray(array) for array in jax.tree.leaves(pairs) if not is_traced(array)]
    largest = max((int(array.max()) for array in arrays), default=0)
    if given is not None:
        _check_below(check_count("n_regimes", given), largest)
        return given
    if is_traced(pairs) and not known:
        if if_traced is None:
            raise InputError(
                "Under `jit` the regimes cannot be counted; pass ", Option("n_regimes"), "."
            )
        known = if_traced
    return max(known, largest + 1, 1)
