"""A model and its data in the data's own units, where every fit is done."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, log_sum_exp, matmul, safe_log
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.core.unconstrained import Masks
from jaxhmm.emissions.discrete import Categorical, Poisson
from jaxhmm.emissions.gaussian import Autoregression, Gaussian
from jaxhmm.emissions.hamilton import HamiltonAutoregression
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.fitting.hmm.estimates import has_estimate
from jaxhmm.inputs.series import Rows
from jaxhmm.inputs.units import SURVEYED_ROWS, Units, survey, typical_size

CONTINUOUS = (Gaussian, Autoregression, HamiltonAutoregression, GaussianMixture)
LEVELS: dict[type, str] = {Poisson: "rate", Categorical: "probs", Autoregression: "intercept"}
# Noise is at least this share of a channel's typical step from one row to the next.
QUIETEST = 1e-4
# The variance, in standard units, of a channel or a direction in which the data never vary.
DEAD_VARIANCE, RIDGE = 1e-6, 1e-3


class Frame(NamedTuple):
    """The units of `y`, `exog` and `covariates`; `None` leaves an input as it is."""

    y: Units | None
    exog: Units | None
    covariates: Units | None

    def inverse(self) -> "Frame":
        return Frame(*(None if units is None else units.inverse() for units in self))

    def rows(self, rows: Rows) -> Rows:
        arrays = (a if units is None else units.of(a) for units, a in zip(self, rows, strict=False))
        return Rows(*arrays, rows.labels)  # type: ignore[call-arg]

    def model(self, model: Any) -> Any:
        """The model that says of the rows in these units what `model` says of the rows."""
        chain, emission = model.chain, model.emission
        if self.covariates is not None:
            intercept = chain.intercept + matmul(chain.effects, self.covariates.centre)
            chain = chain.replace(
                intercept=intercept, effects=chain.effects * self.covariates.scale
            )
        if self.y is not None:
            emission = _continuous(emission, self.y, self.exog)
        elif self.exog is not None:
            emission = _log_linear(emission, self.exog)
        return model.replace(chain=chain, emission=emission)

    def log_jacobian(self, observed: Float[Array, " channels"]) -> Array:
        """What the log-likelihood gains from being taken in these units, given counts of values."""
        if self.y is None:
            return jnp.zeros(())
        return jnp.sum(observed * jnp.log(self.y.scale))


def frame_of(
    model: Any, rows: Rows, real: Array, held: Masks, shared: Masks
) -> tuple[Frame, Array]:
    """The units of (series, T, ...) rows, of which `real` are not padding; and the dead channels.

    Centring mixes levels with slopes, so it is left out where a level is held or shared.
    """
    emission = model.emission

    def units(values: Array, level: str | None = None) -> tuple[Units, Array]:
        if values is not rows.y:  # whose padding is NaN already
            values = jnp.where(real[..., None], values, jnp.nan)
        found, dead = survey(values.reshape(-1, values.shape[-1]))
        if level in held or level in shared:
            found = found._replace(centre=jnp.zeros_like(found.centre))
        return found, dead

    y = exog = covariates = None
    dead = jnp.zeros(rows.y.shape[-1], bool)
    level = LEVELS.get(type(emission))
    slopes = emission.order or emission.n_exog
    if type(emission) in CONTINUOUS:
        y, dead = units(rows.y, f"emission.{level}" if slopes else None)
        if emission.n_channels > 1 and not has_estimate(_as_regression(emission)):
            # One number serves several channels, so they must keep one scale.
            y = y._replace(scale=jnp.full_like(y.scale, y.scale.mean()))
    if level is not None and rows.exog is not None:
        exog = units(rows.exog, f"emission.{level}")[0]
    if isinstance(model.chain, CovariateChain):
        lone = held["chain.intercept"] & ~held["chain.effects"].all(-1)
        covariates = units(rows.covariates, "chain.intercept" if lone.any() else None)[0]
    return Frame(y, exog, covariates), dead


def _as_regression(emission: Any) -> Any:
    return emission.uncentred() if isinstance(emission, HamiltonAutoregression) else emission


def _log_linear(emission: Poisson | Categorical, units: Units) -> Any:
    shift, exog = matmul(emission.exog, units.centre), emission.exog * units.scale
    if isinstance(emission, Poisson):
        return emission.replace(
            rate=emission.rate * jnp.exp(shift.reshape(emission.rate.shape)), exog=exog
        )
    logs = safe_log(emission.probs) + shift
    return emission.replace(probs=jnp.exp(logs - log_sum_exp(logs, -1)[..., None]), exog=exog)


def _continuous(emission: Any, y: Units, exog: Units | None) -> Any:
    scale, changes = y.scale, {}
    rank = 2 if isinstance(emission, GaussianMixture) else 1
    name = "intercept" if isinstance(emission, Autoregression) else "mean"
    level = getattr(emission, name)
    each = level.reshape(*level.shape[:rank], -1)
    if isinstance(emission, Autoregression):
        form = emission.linear()
        each += einsum("kpij,j->ki", form.ar, y.centre)
        if exog is not None:
            each += matmul(form.exog, exog.centre)
            changes["exog"] = (form.exog * exog.scale / scale[:, None]).reshape(emission.exog.shape)
    changes[name] = y.of(each).reshape(level.shape)
    if emission.order and emission.ar.ndim == 4:
        changes["ar"] = emission.ar * scale / scale[:, None]
    if emission.cov is not None:
        changes["cov"] = emission.cov / (scale * scale[:, None])
    else:
        changes["sd"] = emission.sd / (scale if emission.sd.ndim > rank else scale[0])
    return emission.replace(**changes)


def noise_limits(
    y: Float[Array, "series rows channels"], dead: Bool[Array, " channels"], full: bool
) -> tuple[Float[Array, " channels"], Float[Array, "channels channels"]]:
    """From rows in standard units: the least variances, and a ridge for dependent channels."""
    steps = jnp.diff(y, axis=1).reshape(-1, y.shape[-1])
    steps = steps[:: max(1, len(steps) // SURVEYED_ROWS) | 1]
    step = typical_size(steps)
    floor = jnp.where(
        dead, DEAD_VARIANCE, (QUIETEST * jnp.where(step > 0, jnp.minimum(step, 1), 1)) ** 2
    )
    identity = jnp.eye(len(dead))
    if not full:
        return floor, 0 * identity
    # Directions only, so that neither outliers nor jumps between regimes pass for dependence.
    steps = jnp.where(jnp.isnan(steps), 0, steps)
    lengths = jnp.linalg.norm(steps, axis=1, keepdims=True)
    directions = steps / jnp.where(lengths > 0, lengths, 1)
    spread = matmul(directions.T, directions) * len(dead) / jnp.maximum(jnp.sum(lengths > 0), 1)
    small = max(1e-7, 100 * jnp.finfo(y.dtype).eps)
    null = small * linalg.solve(spread + identity * (small + (step == 0)), identity)
    return floor, jax.lax.stop_gradient(RIDGE * matmul(null, null))
