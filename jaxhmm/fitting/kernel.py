"""Tune a kernel model's bandwidths on its own predictive likelihood, with no labels."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import cast_floats, float_dtype, is_traced
from jaxhmm.core.results import Fit
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting.optimise import minimise
from jaxhmm.inference.kernel.engine import log_below_peak
from jaxhmm.inference.kernel.model import KernelHMM
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Rows

STEPS = 40
LEARNING_RATE = 0.1
# The search has converged if its last steps gained less than this share of the least gain kept.
SETTLED, LAST_STEPS = 0.1, 5


class KernelFit(Fit):
    """`gain` is the log-likelihood that the search added; it is kept only above `least_gain`."""

    gain: Float[Array, ""] = eqx.field(kw_only=True)
    least_gain: Float[Array, ""] = eqx.field(kw_only=True)

    @property
    def tuned(self) -> Bool[Array, ""]:
        """Whether the bandwidths moved from where they started."""
        return self.gain > self.least_gain

    def details(self) -> list[str]:
        verdict = "are tuned" if self.tuned else "keep their starting values"
        return [
            f"The bandwidths {verdict}: the search gained {max(float(self.gain), 0):.1f} in "
            f"log-likelihood, and chance could explain {float(self.least_gain):.1f}.",
            *super().details(),
        ]


def fit_kernel(
    y: Any,
    emission: Emission,
    *,
    method: str = "likelihood",
    exog: Any = None,
    labels: Any = None,
    **options: Any,
) -> KernelFit:
    """A `KernelHMM` whose bandwidths are tuned on `y`, where `y` shows that tuning gains.

    Lists and batches are pooled. `options` go to `KernelHMM`; its `bandwidth` is then the start.
    """
    names = series.Names(**{name: options.pop(name, None) for name in series.Names._fields})
    data = series.read(y, exog, labels=labels, names=names)
    start = KernelHMM(emission, method, **options, **data.names._asdict())
    # A list is grouped by length, so that one long series does not pad all the others.
    groups: dict[int, list[Rows]] = {}
    for part in data.series():
        groups.setdefault(series.bucket(len(part.y)), []).append(part)
    if not is_traced((start, data.parts)):
        _check(start, data.series())
    batches = [
        series.stack(parts, length, float_dtype()) for length, parts in sorted(groups.items())
    ]
    return _search(cast_floats(start), batches)


def _check(model: KernelHMM, parts: list[Rows]) -> None:
    """Raise what filtering would, and name the series."""
    for number, part in enumerate(parts):
        try:
            model.filter(part.y, exog=part.exog, labels=part.labels)
        except ValueError as error:
            raise ValueError(f"Series {number}: {error}" if len(parts) > 1 else error) from None


def _terms(model: KernelHMM, rows: Rows, lengths: Int[Array, " series"]) -> Float[Array, "rows 2"]:
    """Each row's log predictive density in two parts, of which the bandwidths move the second.

    An outlier's first part is so large that its rounding would pass for a gain.
    """
    engine = model.engine(None)
    belief = engine.init(jax.random.key(0))

    @jax.checkpoint
    def one(item: tuple[Rows, Array]) -> Array:
        _, evidence, weights = engine.absorb(belief, *item)
        return jnp.stack([evidence.log_peak, log_below_peak(evidence, weights)], -1)

    # Series go one by one, which bounds the memory.
    return jax.lax.map(one, (rows, lengths)).reshape(-1, 2)


@eqx.filter_jit
def _search(start: KernelHMM, batches: list[tuple[Rows, Any]]) -> KernelFit:
    def terms(bandwidth: Array) -> Array:
        model = start.replace(bandwidth=bandwidth)
        return jnp.concatenate([_terms(model, *batch) for batch in batches])

    before = terms(start.bandwidth)

    def loss(logs: Array) -> Array:
        # Row by row, since float32 cannot see a small gain in a large sum.
        return jnp.sum(before[:, 1] - terms(start.bandwidth * jnp.exp(logs))[:, 1])

    run = minimise(loss, jnp.zeros(3), optax.adam(LEARNING_RATE), STEPS)
    # Schwarz's penalty for three constants.
    least = 1.5 * jnp.log(jnp.maximum(jnp.count_nonzero(before.sum(1)), 2))
    kept = -run.loss > least
    settled = run.losses[-LAST_STEPS] - run.loss < SETTLED * jnp.maximum(least, -run.loss)
    return KernelFit(
        model=start.replace(bandwidth=start.bandwidth * jnp.exp(jnp.where(kept, run.point, 0))),
        log_likelihood=before.sum() - jnp.where(kept, run.loss, 0),
        converged=jnp.isfinite(before.sum()) & (settled | ~kept),
        gain=-run.loss,
        least_gain=least,
    )
