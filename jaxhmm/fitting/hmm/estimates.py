"""EM's M-step: each block's best parameters, given how the rows are shared among the regimes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, log_sum_exp, matmul
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import simplex
from jaxhmm.core.unconstrained import Masks
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.discrete import Categorical, Poisson
from jaxhmm.emissions.gaussian import Autoregression, Gaussian, Scorer
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.emissions.window import Window, sum_over_rows

# An estimated probability stays above this, so that what was never seen is not impossible.
SMALLEST_ESTIMATE = 1e-14
# Added to a full covariance's diagonal, in proportion, so that float32 can still factor it.
GUARD = 2e-6
Weights = Float[Array, "regimes rows"]


class Rules(NamedTuple):
    """What an estimate must respect. Masks are NumPy arrays, by path."""

    held: Masks
    shared: Masks
    dead: Bool[Array, " channels"]  # those that never vary
    floor: Float[Array, " channels"]  # the least variance
    ridge: Float[Array, "channels channels"]  # variance in directions where the data have none

    @property
    def ridged(self) -> Array:
        return jnp.trace(self.ridge) > 1e-5

    def mask(self, kind: str, path: str, like: Array) -> np.ndarray:
        return getattr(self, kind).get(path, np.zeros(like.shape, bool))


def shares(counts: Array, old: Array, held: Any) -> Array:
    """Probabilities in proportion to `counts`. Zeros, held entries and unseen rows stay."""
    counts = counts + 1e-10 * old
    counts = jnp.maximum(counts, SMALLEST_ESTIMATE * counts.sum(-1, keepdims=True))
    return simplex.constrain(jnp.log(counts), old, held)


def estimate_chain(chain: Any, counts: Array, first: Array, rules: Rules) -> Any:
    """From expected moves and first regimes. Only a Markov chain has a closed form."""
    if not isinstance(chain, MarkovChain):
        return chain
    found = {
        name: shares(seen, old, rules.mask("held", f"chain.{name}", old))
        for name, seen in (("transition", counts), ("initial", first))
        if (old := getattr(chain, name)) is not None
    }
    return chain.replace(**found)


def has_estimate(emission: Emission) -> bool:
    """Whether `estimate_emission` can move this emission."""
    if type(emission) in (Poisson, Categorical):
        return True
    plain: Any = emission.components() if type(emission) is GaussianMixture else emission
    if type(plain) not in (Gaussian, Autoregression):
        return False
    form = plain.linear()
    full = {"sd": form.intercept, "ar": form.ar}
    return all(
        getattr(plain, name, None) is None or getattr(plain, name).size == like.size
        for name, like in full.items()
    )


def estimate_emission(emission: Any, window: Window, weights: Weights, rules: Rules) -> Any:
    """Degrees of freedom, and the regressors of counts and symbols, are left to the polish.

    Rows that are not usable must have no weight.
    """
    if not has_estimate(emission):
        return emission
    steps: dict[type, Any] = {
        Poisson: _poisson,
        Categorical: _categorical,
        GaussianMixture: _mixture,
    }
    return steps.get(type(emission), _linear)(emission, window, weights, rules)


def _pooled(values: Array, shared: np.ndarray) -> Array:
    """Sums over regimes, for the entries that they share."""
    return (
        jnp.where(shared.reshape(values.shape), values.sum(0), values) if shared.any() else values
    )


def _poisson(emission: Poisson, window: Window, weights: Weights, rules: Rules) -> Poisson:
    old = emission.rate
    seen = matmul(weights, jnp.where(window.observed, window.y, 0).T)
    expected = jnp.sum(weights[:, None] * window.observed * emission.rates(window.exog), -1)
    seen, expected = (
        _pooled(a, rules.mask("shared", "emission.rate", old)) for a in (seen, expected)
    )
    factor = ((seen + 1e-20) / (expected + 1e-20)).reshape(old.shape)
    rate = jnp.maximum(old * factor, SMALLEST_ESTIMATE)
    return emission.replace(rate=jnp.where(rules.mask("held", "emission.rate", old), old, rate))


def _categorical(emission: Categorical, window: Window, weights: Weights, rules: Rules) -> Any:
    old = emission.probs
    shape = (len(old), len(window.y), old.shape[-1])
    each = weights[:, None] * window.observed
    symbols = jnp.clip(window.y, 0, shape[2] - 1).astype(jnp.int32)
    counts = jnp.zeros(shape).at[:, jnp.arange(shape[1])[:, None], symbols].add(each)
    shared = rules.mask("shared", "emission.probs", old)
    counts = _pooled(counts, shared)
    if emission.exog is not None:
        expected = einsum("kdt,kdvt->kdv", each, jnp.exp(emission.log_probs(window.exog)))
        counts *= old.reshape(shape) / (_pooled(expected, shared) + 1e-20)
    held = rules.mask("held", "emission.probs", old)
    return emission.replace(probs=shares(counts.reshape(old.shape), old, held))


def _mixture(emission: GaussianMixture, window: Window, weights: Weights, rules: Rules) -> Any:
    joint = emission.log_joint(window)
    each = weights[:, None] * jnp.exp(joint - log_sum_exp(joint, 1)[:, None])
    held = {
        path: mask.reshape(-1, *mask.shape[2:])
        for path, mask in rules.held.items()
        if "emission" in path
    }
    rows, old = each.reshape(-1, each.shape[-1]), emission.weights
    parts = _linear(emission.components(), window, rows, rules._replace(held=held, shared={}))
    found = {
        name: getattr(parts, name).reshape(value.shape)
        for name in ("mean", "sd", "cov")
        if (value := getattr(emission, name)) is not None
    }
    mixed = shares(each.sum(-1), old, rules.mask("held", "emission.weights", old))
    return emission.replace(weights=mixed, **found)


def fewest_rows(emission: Any) -> float:
    """With no more rows than this, a regime's own noise could fit them exactly."""
    inputs = 1 + emission.order * emission.n_channels + emission.n_exog
    return inputs + (emission.n_channels if emission.cov is not None else 1) + 0.5


def _linear(emission: Any, window: Window, weights: Weights, rules: Rules) -> Any:
    """Weighted least squares for a change of coefficients, which rounds better than their value."""
    scorer: Scorer = emission.prepared()
    form, full = scorer.form, emission.cov is not None
    count, gram, cross, scatter = sum_over_rows(scorer.sums, window, weights)
    held, shared = (_coefficient_mask(emission, rules, kind) for kind in ("held", "shared"))
    change = _least_squares(gram, cross, form.noise.scales() ** -2, held, shared)
    explained = einsum(
        "kdi,kei->kde" if full else "kdi,kdi->kd", change, 2 * cross - matmul(change, gram)
    )
    scatter -= (explained + explained.mT) / 2 if full else explained

    level, (regimes, order, channels, _) = (
        "mean" if type(emission) is Gaussian else "intercept",
        form.ar.shape,
    )
    lags = change[..., 1 : 1 + order * channels].reshape(regimes, channels, order, channels)
    moves = {
        level: change[..., 0],
        "ar": lags.swapaxes(1, 2),
        "exog": change[..., 1 + order * channels :],
    }
    found = {
        name: old + move.reshape(old.shape)
        for name, move in moves.items()
        if (old := getattr(emission, name, None)) is not None
    }
    return emission.replace(**found, **_noise(emission, scatter, count, rules))


def _coefficient_mask(emission: Any, rules: Rules, kind: str) -> np.ndarray:
    """A mask of shape (regimes, channels, inputs), in the order of the regression's features."""
    regimes, channels, order = emission.n_regimes, emission.n_channels, emission.order

    def mask(name: str, *shape: int) -> np.ndarray:
        found = getattr(rules, kind).get(f"emission.{name}")
        return (
            np.zeros((regimes, *shape), bool) if found is None else found.reshape(regimes, *shape)
        )

    level = mask("mean", channels, 1) | mask("intercept", channels, 1)
    lags = mask("ar", order, channels, channels).swapaxes(1, 2).reshape(regimes, channels, -1)
    return np.concatenate([level, lags, mask("exog", channels, emission.n_exog)], -1)


def _least_squares(
    gram: Array, cross: Array, precision: Array, held: np.ndarray, shared: np.ndarray
) -> Float[Array, "regimes channels inputs"]:
    regimes, _, size = held.shape

    def damped(matrix: Array) -> Array:
        # Collinear inputs and empty regimes get no change, and the fixed point is not moved.
        return matrix + jnp.eye(matrix.shape[-1]) * (64 * jnp.finfo(gram.dtype).eps * matrix + 1e-9)

    if not held.any() and not shared.any():
        return linalg.solve(damped(gram), cross.mT).mT
    # One system for each channel, whose unknowns a 0/1 matrix hands out to the regimes.
    unknown = np.where(shared, 0, np.arange(regimes)[:, None, None]) * size + np.arange(size)
    hands = (unknown[..., None] == np.arange(regimes * size)) & ~held[..., None]
    hands = hands[..., hands.any((0, 1, 2))].astype(gram.dtype)
    if not hands.size:
        return jnp.zeros_like(cross)
    weighted = hands * (precision / precision.mean(0))[..., None, None]
    matrix = einsum("kdiu,kij,kdjv->duv", weighted, gram, hands)
    solution = linalg.solve(damped(matrix), einsum("kdiu,kdi->du", weighted, cross)[..., None])
    return einsum("kdiu,du->kdi", hands, solution[..., 0])


def _noise(emission: Any, scatter: Array, count: Array, rules: Rules) -> dict[str, Array]:
    name = "sd" if emission.cov is None else "cov"
    old = getattr(emission, name)
    shared = rules.mask("shared", f"emission.{name}", old)
    count = _pooled(
        jnp.broadcast_to(count.reshape(-1, *[1] * (scatter.ndim - 1)), scatter.shape), shared
    )
    variance = _pooled(scatter, shared) / jnp.maximum(count, 1e-9)
    if name == "sd":
        new, enough = jnp.sqrt(jnp.maximum(variance, rules.floor)), count > fewest_rows(emission)
    else:
        diagonal = jnp.diagonal(variance, axis1=1, axis2=2)
        lift = GUARD * jnp.abs(diagonal) + rules.floor + jnp.maximum(-diagonal, 0)
        new = variance + rules.ridge + lift[..., None] * jnp.eye(len(rules.floor))
        # The ridge covers the directions that all the rows together cannot.
        enough = count > jnp.minimum(fewest_rows(emission), 0.5 * count.mean(0))
    keep = rules.mask("held", f"emission.{name}", old) | ~enough.reshape(old.shape)
    return {name: jnp.where(keep, old, new.reshape(old.shape))}
