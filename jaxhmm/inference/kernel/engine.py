"""The kernel filter, smoother and forecast, for any method of estimating the weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import float_dtype
from jaxhmm.core.distributions import Ask
from jaxhmm.core.engine import FORECAST_PATHS, Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.window import history_after
from jaxhmm.inference import edges, predictive, rounding
from jaxhmm.inference.kernel.gaps import LastLags
from jaxhmm.inference.kernel.method import Evidence, KernelMethod, RegimeWeights, normalised
from jaxhmm.inference.kernel.paths import ForecastPaths
from jaxhmm.inference.kernel.references import References
from jaxhmm.inputs.series import Rows


class KernelBelief(Block):
    """All that the filter keeps between rows. Its size is fixed."""

    history: Float[Array, "lags channels"]  # newest first
    last_lags: LastLags | None
    tracker: Any
    memory: References


class KernelEngine(Engine):
    emission: Emission
    method: KernelMethod
    reference: Float[Array, "rows channels"] | None

    def init(self, key: Array) -> KernelBelief:
        tracker, memory = self.method.start()
        if (reference := self._reference()) is not None:
            tracker, seen = self.method.describe(tracker, reference, len(reference.y))
            tracker, memory = self.method.restart(tracker), memory.pushed(seen, len(reference.y))
        last_lags = LastLags.none(self.emission.blank_history()) if self.emission.order else None
        return KernelBelief(self._blank_history(), last_lags, tracker, memory)

    def step(self, belief: KernelBelief, row: Rows) -> tuple[KernelBelief, Estimate]:
        belief, estimate = self.filter(belief, jax.tree.map(lambda array: array[None], row), 1)
        return belief, jax.tree.map(lambda array: array[0], estimate)

    def absorb(
        self, belief: KernelBelief, rows: Rows, length: Any
    ) -> tuple[KernelBelief, Evidence, RegimeWeights]:
        """The belief after the rows, their evidence, and their causal weights."""
        series = self.evidence(rows, belief.history)
        tracker, seen = self.method.describe(belief.tracker, series, length)
        weights = self.method.weigh(belief.memory, seen, length)
        history = history_after(belief.history, rows.y, length)
        last_lags = belief.last_lags and belief.last_lags.after(belief.history, rows.y, length)
        after = KernelBelief(history, last_lags, tracker, belief.memory.pushed(seen, length))
        return after, series, weights

    def filter(
        self, belief: KernelBelief, rows: Rows, length: Any
    ) -> tuple[KernelBelief, Estimate]:
        after, series, weights = self.absorb(belief, rows, length)
        return after, _estimate(series, weights, weights)

    def smooth(
        self, belief: KernelBelief, rows: Rows, length: Length
    ) -> tuple[KernelBelief, Estimate]:
        after, series, causal = self.absorb(belief, rows, length)
        weights = self.method.interpolate(series, length, self._reference())
        return after, _estimate(series, weights, causal)

    def log_likelihood_to_edges(self, belief: KernelBelief, rows: Rows, length: Length) -> Array:
        return edges.log_likelihood(self, belief, rows, length)

    def one_step(
        self, belief: KernelBelief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        _, series, weights = self.absorb(belief, rows, length)
        probs, lags = normalised(weights.predictive), belief.history[: self.emission.order]
        found = predictive.each_row(self.emission, probs, rows, lags, key, ask)
        return Estimate(probs, series.log_peak + log_below_peak(series, weights)), found

    def noise(self) -> Float[Array, " channels"] | None:
        return self.emission.noise()

    def loses_rows(self, belief: KernelBelief, rows: Rows, length: Length) -> Bool[Array, ""]:
        history = belief.history[: self.emission.order]
        return rounding.loses_rows(self.emission, rows, history, length)

    def evidence(self, rows: Rows, history: Array) -> Evidence:
        """An impossible or undefined row shows in `log_peak`, and is otherwise as if missing."""
        table, usable = self.emission.log_evidence(rows, history[: self.emission.order])
        table = jnp.where(rows.allowed(table.shape[1]), table, -jnp.inf)
        peak = jax.lax.stop_gradient(table.max(-1))
        finite = jnp.isfinite(peak)
        ratios = jnp.exp(jnp.where(finite[:, None], table - peak[:, None], 0))
        return Evidence(rows.y, history, ratios, peak, usable & finite)

    def moments(self, belief: KernelBelief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        if not self.emission.traits.can_sample:
            return self.filter(belief, future, len(future.y))[1].probs, None, None
        return super().moments(belief, future, key)

    def simulate(
        self,
        belief: KernelBelief,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Float[Array, "horizon regimes"], Any]:
        paths = ForecastPaths(self.emission, self.method, self.evidence, belief, future)
        weights, draws = paths.simulate(key, count)
        return normalised(weights), jax.lax.map(summarise, draws)

    def _blank_history(self) -> Array:
        rows = max(self.emission.order, self.method.history_rows)
        return jnp.full((rows, self.emission.n_channels), jnp.nan, float_dtype())

    def _reference(self) -> Evidence | None:
        if self.reference is None:
            return None
        rows = Rows(self.reference.reshape(len(self.reference), -1))
        return self.evidence(rows, self._blank_history())


def log_below_peak(series: Evidence, causal: RegimeWeights) -> Float[Array, " rows"]:
    """Each row's log predictive density, less `log_peak`."""
    # Over the weights' own sum, so that a row with no evidence adds exactly 0.
    return jnp.log(jnp.sum(causal.predictive * series.ratios, -1) / jnp.sum(causal.predictive, -1))


def _estimate(series: Evidence, weights: RegimeWeights, causal: RegimeWeights) -> Estimate:
    """Vasilyev (2014), equation 4."""
    probs = normalised(weights.fitted * series.ratios)
    return Estimate(probs, series.log_peak + log_below_peak(series, causal), weights.extras)
