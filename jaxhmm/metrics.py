"""Scores of estimated regimes against true ones. Each can be traced, and lower is better.

`truth` is (..., T): integers with -1 for unknown or, against a `Posterior` that has regime names,
words. The estimate is a `Posterior` or its `.regimes` or `.probs`. A batch gives one score for
each series, and so does a list. Rows with no truth or no estimate are skipped, and a series with
none left, such as one that failed, scores NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior
from jaxhmm.inputs import frames, labels, series

# How many regimes relabelling allows for when the regimes are traced and no count is given.
TRACED_REGIMES = 32

Regimes = Int[Array, " rows"]


def error_rate(
    truth: Any, estimate: Any, relabel: bool = False, *, n_regimes: int | None = None
) -> Array:
    """The share of rows that are wrong; with `relabel`, under the best renumbering."""
    pairs = _read(truth, estimate)
    if not relabel:
        return _score(_error_rate, pairs)
    return _score(_relabelled_error_rate, pairs, _count(pairs, estimate, n_regimes, TRACED_REGIMES))


def confusion_matrix(truth: Any, estimate: Any, n_regimes: int | None = None) -> Array:
    """(K, K) counts of rows: entry [i, j] is truly in regime i and estimated as j."""
    pairs = _read(truth, estimate)
    return _score(_confusion, pairs, _count(pairs, estimate, n_regimes))


def best_relabelling(truth: Any, estimate: Any, n_regimes: int | None = None) -> Array:
    """(K,) integers: estimated regime j agrees best with the truth as regime `result[j]`."""
    pairs = _read(truth, estimate)
    return _score(_relabelling, pairs, _count(pairs, estimate, n_regimes))


def detection_delay(truth: Any, estimate: Any) -> Array:
    """The mean number of rows from a true switch until the estimate first names the new regime.

    A stay that is never detected counts in full. With no true switch, the delay is NaN.
    """
    return _score(_detection_delay, _read(truth, estimate))


def false_alarms(truth: Any, estimate: Any) -> Array:
    """How many times the estimate switches into a regime that is not the true one at that row."""
    return _score(_false_alarms, _read(truth, estimate))


def brier_score(truth: Any, probs: Any) -> Array:
    """The mean squared distance from the probabilities to the true regime's indicator: 0 to 2."""
    return _score(_brier_score, _read(truth, probs, probs=True))


def log_score(truth: Any, probs: Any) -> Array:
    """The mean of minus the log probability of the true regime; infinite if one is zero."""
    return _score(_log_score, _read(truth, probs, probs=True))


def predictive_densities(posterior: Posterior) -> np.ndarray:
    """`log_predictive` on the host, with NaN for rows that add nothing, such as lags and gaps."""
    terms = np.asarray(posterior.log_predictive)
    # Their term is the log of a sum of probabilities: zero, but for rounding.
    return np.where(np.abs(terms) < 64 * np.finfo(terms.dtype).eps, np.nan, terms)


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
    right = jnp.sum(counts[_assignment(counts), jnp.arange(regimes)])
    return (jnp.sum(counts) - right) / jnp.sum(counts)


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


@partial(jax.jit, static_argnums=(0, 1))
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
            raise ValueError(f"`truth` is a list of {len(truth)} series; give as many estimates.")
        return [_read(*pair, probs) for pair in zip(truth, estimate, strict=True)]
    indexes = frames.index_of(truth), frames.index_of(estimate)
    if indexes[0] is not None and indexes[1] is not None and not indexes[0].equals(indexes[1]):
        raise ValueError("`truth` and the estimate have different indexes; align them first.")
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
        raise ValueError(
            f"`truth` has shape {truth.shape} but the estimate has shape {estimate.shape}; "
            f"give one true regime and {'K probabilities' if probs else 'one estimate'} a row."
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
            raise ValueError("Under `jit` the regimes cannot be counted; pass `n_regimes`.")
        known = if_traced
    return max(known, largest + 1, 1)
