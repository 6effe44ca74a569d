"""The model that `fit_labelled` builds, unless the Gaussian process wins."""

import dataclasses
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxhmm.backend.numerics import is_traced, log_sum_exp
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import fraction
from jaxhmm.core.engine import Estimate, Length
from jaxhmm.core.parameters import check_shape, parameter, static
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.panel import Panel
from jaxhmm.emissions.window import Window
from jaxhmm.inference.exact.engine import ExactBelief, ExactEngine, GapBelief
from jaxhmm.inference.exact.forward_backward.solve import Mixing
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inference.exact.simulation import Simulation
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inference.particle.maps import part
from jaxhmm.inference.particle.novelty import Novelty, log_ratio
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Rows


def with_forgetting(chain: MarkovChain, forgetting: ArrayLike) -> MarkovChain:
    """`chain`, with a share of each transition drawn afresh from its initial distribution."""
    arrays = chain.transition, chain.initial, forgetting
    transition, initial, share = map((jnp if is_traced(arrays) else np).asarray, arrays)
    fresh = share[..., None, None] * initial[..., None, :] * (transition > 0)
    # What would have gone to a forbidden regime follows the chain.
    mixed = fresh + transition * (1 - fresh.sum(-1, keepdims=True))
    return chain.replace(transition=mixed.astype(transition.dtype))


class TemperedHMM(HMM):
    """An HMM that trusts its past less than its chain says, because rows are correlated.

    Args:
        chain: A `MarkovChain` with an `initial` distribution. Forecasts and samples follow it.
        emission: Any emission; with `novelty`, a `Rescaled` one.
        forgetting: When regimes are inferred, the share of the belief that is drawn afresh at each
            row: from `chain.initial`, among the transitions that the chain allows.
        novelty: The chain behind a posterior's `.novelty`, if it is to have one.
        background: With `novelty`, the distribution of a standardised row of an unknown class: an
            emission of one regime, with one lag.
    """

    forgetting: Float[Any, ""] = parameter(fraction, default=0.0)
    novelty: Novelty | None = None
    background: Emission | None = part(trainable=False, default=None)

    def __check_init__(self) -> None:
        if not self.chain.by_matrix or self.chain.initial is None:
            raise InputError(
                Option("chain"), " must be a plain MarkovChain with an `initial` to forget into."
            )
        check_shape("forgetting", self.forgetting, "one number", self.batch_shape)
        if self.novelty is not None and not (
            self.background and isinstance(self.emission, Rescaled)
        ):
            raise InputError(Option("novelty"), " needs a `background` and a `Rescaled` emission.")

    def forgetful_chain(self) -> MarkovChain:
        """The chain by which regimes are inferred."""
        return with_forgetting(self.chain, self.forgetting)

    def hint(self) -> Mixing:
        return HMM.hint(self.replace(chain=self.forgetful_chain()))

    def engine(self, hint: Mixing) -> "TemperedEngine":
        inferred = self.forgetful_chain(), self.emission, hint
        return TemperedEngine(*inferred, self.chain, self.novelty, self.background)


class NoveltyBelief(ExactBelief):
    novelty: Float[Array, ""] = dataclasses.field(kw_only=True)


class TemperedEngine(ExactEngine):
    future_chain: MarkovChain
    novelty: Novelty | None
    background: Emission | None

    def _simulation(self, belief: ExactBelief | GapBelief, future: Rows) -> Simulation:
        plain = ExactEngine(self.future_chain, self.emission, self.mixing, gaps=self.gaps)
        return plain._simulation(belief, future)

    def init(self, key: Array | None = None) -> ExactBelief:
        belief = super().init(key)
        return _with(belief, self.novelty.stationary()) if self.novelty else belief

    def _log_ratios(self, belief: ExactBelief, rows: Rows, log_predictive: Array) -> Array:
        emission = cast(Rescaled, self.emission)
        background, last = emission.replace(inner=self.background), belief.history[:1]
        # Only the row before is read, so that it is never taken for stuck.
        window = Window.of(rows, last)
        y, lags = window.unmasked()
        lags = jnp.concatenate([lags, jnp.full_like(lags, np.nan)])
        log_background = background.log_table(Window.masking(y, lags, window.exog))[0]
        return log_ratio(log_background, log_predictive, emission.channels.is_extreme(rows.y))

    def step(self, belief: ExactBelief, row: Rows) -> tuple[ExactBelief, Estimate]:
        after, estimate = super().step(belief, row)
        if self.novelty is None:
            return after, estimate
        rows = jax.tree.map(lambda array: array[None], row)
        ratio = self._log_ratios(belief, rows, estimate.log_predictive)[0]
        now = self.novelty.step(cast(NoveltyBelief, belief).novelty, ratio)
        return _with(after, now), estimate._replace(extras={"novelty": now})

    def _run(self, probs: str, belief: ExactBelief, rows: Rows, length: Length) -> tuple:
        after, estimate = super()._run(probs, belief, rows, length)
        if self.novelty is None:
            return after, estimate
        ratios = self._log_ratios(belief, rows, estimate.log_predictive)
        now, each = self.novelty.run(
            cast(NoveltyBelief, belief).novelty, ratios, length, probs == "smoothed"
        )
        return _with(after, now), estimate._replace(extras={"novelty": each})


def _with(belief: ExactBelief, novelty: Array) -> NoveltyBelief:
    return NoveltyBelief(**vars(belief), novelty=novelty)


class Background(Emission):
    """One regime: an even mixture of `anywhere` and `walks`, which have one lag."""

    anywhere: Emission
    walks: tuple[Emission, ...]

    @property
    def n_regimes(self) -> int:
        return 1

    @property
    def n_channels(self) -> int:
        return self.anywhere.n_channels

    @property
    def order(self) -> int:
        return 1

    def log_table(self, window: Window) -> Float[Array, "1 rows"]:
        tables = Panel.of((self.anywhere, *self.walks)).tables(window)[:, 0]
        tables = jnp.where(tables == 0, tables[0], tables)  # a walk that lacks its lag
        return jnp.where(tables[0] == 0, 0, log_sum_exp(tables) - math.log(len(tables)))[None]


class Rescaled(Emission):
    """An emission of the standardised channels numbered `live`.

    It looks for stuck and extreme values, and so reads one row further back than `inner`.
    """

    inner: Emission
    channels: Channels
    live: tuple[int, ...] = static()

    @property
    def n_regimes(self) -> int:
        return self.inner.n_regimes

    @property
    def n_channels(self) -> int:
        return self.channels.centre.shape[0]

    @property
    def order(self) -> int:
        return self.inner.order + 1

    def renumbered(self, order: Int[ArrayLike, " regimes"]) -> "Rescaled":
        return self.replace(inner=self.inner.renumbered(order))

    def _units(self) -> Channels:
        return jax.lax.stop_gradient(self.channels)

    def _live(self, value: Float[Array, "... channels"]) -> Float[Array, "... live"]:
        return value if len(self.live) == self.n_channels else value[..., np.array(self.live)]

    def _lags(self, lags: Float[Array, "order ... channels"]) -> Array:
        return self._live(self._units().as_lags(lags[:-1], lags[1:]))

    def _spread(self, value: Float[Array, "... live"], fill: float) -> Array:
        whole = jnp.full((*value.shape[:-1], self.n_channels), fill, value.dtype)
        return whole.at[..., np.array(self.live)].set(value)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        y, lags = (array.mT for array in window.unmasked())
        value, seen, log_outside, _ = self._units().standardise(y, lags[0])
        value = self._live(jnp.where(seen, value, np.nan))
        inner = Window.masking(value.T, self._lags(lags).mT, window.exog)
        return self.inner.log_table(inner) + log_outside

    def prepared(self) -> "Rescaled":
        return self.replace(inner=self.inner.prepared())

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        drawn = self.inner.sample(key, regime, self._lags(lags), exog)
        return self._units().restore(self._spread(drawn, 0))

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        value = ((y - self.channels.centre) / self.channels.scale)[np.array(self.live)]
        below, above = self.inner.tails(value, self._lags(lags), exog)
        return self._spread(below, 0.5), self._spread(above, 0.5)

    def first_lags(self) -> Array:
        return self.blank_history()

    def noise(self) -> Array | None:
        noise = self.inner.noise()
        return None if noise is None else self._spread(noise, np.inf) * self.channels.scale
