"""Tune a kernel model's bandwidths on its own predictive likelihood, with no labels."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhmm.backend import platform
from jaxhmm.backend.cache.filtered import FilteredJit
from jaxhmm.backend.numerics import cast_floats, float_dtype, is_traced, map_in_batches
from jaxhmm.core import dispatch, status
from jaxhmm.core.results import Fit
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting.descent import minimise
from jaxhmm.inference.kernel.engine import log_below_peak
from jaxhmm.inference.kernel.model import KernelHMM
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError
from jaxhmm.inputs.series import Rows, SeriesLike, SeriesList, SideInput
from jaxhmm.inputs.words import Alphabets

STEPS = 40
LEARNING_RATE = 0.1
# The search has converged if its last steps gained less than this share of the least gain kept.
SETTLED, LAST_STEPS = 0.1, 5
# For each regime, and each row of a series and its window: a block's weights and their gradients.
BYTES_A_ROW = 2**13


class KernelFit(Fit):
    """What `fit_kernel` returns.

    Args:
        gain: The log-likelihood that the search added.
        least_gain: Schwarz's penalty. The tuned bandwidths are kept only if they gain more.
    """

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
    y: SeriesLike | SeriesList,
    emission: Emission,
    *,
    method: str = "likelihood",
    exog: SideInput = None,
    labels: SideInput = None,
    bandwidth: Sequence[float] | ArrayLike | None = None,
    lags: int | None = None,
    window: int | None = None,
    reference: SeriesLike | None = None,
    columns: tuple[str, ...] | None = None,
    exog_columns: tuple[str, ...] | None = None,
    regime_names: tuple[str, ...] | None = None,
    alphabets: Alphabets | None = None,
) -> KernelFit:
    """A `KernelHMM` whose bandwidths are tuned on `y`, if that gains more than chance would.

    Args:
        y: A series, a batch or a list of series. Several are pooled.
        emission: Each regime's distribution of a row. It is not changed.
        method: "likelihood", or the paper's "plain" or "adaptive".
        exog: The emission's regressors.
        labels: Known regimes, if there are any.
        bandwidth: The three constants that the search starts from.
        lags: How many rows back the context of a row looks.
        window: How many past rows are remembered.
        reference: An unlabelled series to learn from before each series.
        columns: The channels to pick from a table, in the emission's order.
        exog_columns: The same for the regressors.
        regime_names: A name for each regime.
        alphabets: For each channel, the words that stand for the emission's codes, or `None`.

    Examples:
        >>> y = np.repeat([0, 4, 0], 40) + np.random.default_rng(0).normal(size=120)
        >>> bool(jh.fit_kernel(y, jh.Gaussian([0, 4], 1)).tuned)
        False
    """
    names = series.Names(columns, exog_columns, None, regime_names, alphabets)
    data = series.read(y, exog, labels=labels, names=names, words=False)
    start = KernelHMM(emission, method, bandwidth, lags, window, reference, **data.names._asdict())
    parts = data.series()
    if not is_traced((start, data.parts)):
        _check(start, data)
    batches = []
    for members in series.groups([len(part.y) for part in parts]):
        length = series.bucket(len(parts[members[-1]].y), series.FIT_REPEATS * len(members))
        batches.append(series.stack([parts[number] for number in members], length, float_dtype()))
    return _search(cast_floats(start), batches)


def _check(model: KernelHMM, data: series.Data) -> None:
    """Raise what filtering would, with the series and the row."""
    sizes, parts = model.sizes(), data.series()
    dispatch.check_widths(parts[0], sizes)
    status.check_data(data, sizes.regimes, sizes.log_table)
    y, exog, _, labels = (
        None if each[0] is None else list(each) for each in zip(*parts, strict=True)
    )
    for number, result in enumerate(model.filter(y, exog=exog, labels=labels)):  # type: ignore[arg-type]
        if code := int(result.status):
            row = int(np.argmin(np.isfinite(result.log_predictive)))
            raise InputError(status.explain(code, data.place(number, row)))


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

    # One series fills a CPU's cache, but leaves an accelerator idle.
    needed = BYTES_A_ROW * (rows.y.shape[1] + engine.method.window) * model.n_regimes
    at_once = platform.device_memory() // needed if platform.is_accelerator() else 1
    return map_in_batches(one, (rows, lengths), at_once).reshape(-1, 2)


@FilteredJit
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
