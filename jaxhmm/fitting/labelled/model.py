"""The model that `fit_labelled` builds, unless the Gaussian process wins."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import is_traced
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import fraction
from jaxhmm.core.parameters import check_shape, parameter, static
from jaxhmm.emissions.base import TableEmission
from jaxhmm.emissions.window import Window
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.forward_backward.solve import Mixing
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inference.particle.channels import Channels
from jaxhmm.inputs.series import Rows


class TemperedHMM(HMM):
    """An HMM that trusts its past less than its chain says, because rows are correlated.

    When it infers regimes, a share `forgetting` of its belief is drawn afresh at each row: from
    `chain.initial`, among the moves that the chain allows. Forecasts and samples follow the chain.
    """

    forgetting: Any = parameter(fraction, default=0.0)

    def __check_init__(self) -> None:
        if not isinstance(self.chain, MarkovChain) or self.chain.initial is None:
            raise ValueError("`chain` must be a MarkovChain with an `initial` law to forget into.")
        check_shape("forgetting", self.forgetting, "one number", self.batch_shape)

    def forgetful_chain(self) -> MarkovChain:
        """The chain by which regimes are inferred."""
        arrays = self.chain.transition, self.chain.initial, self.forgetting
        xp: Any = jnp if is_traced(arrays) else np
        transition, initial, forgetting = map(xp.asarray, arrays)
        fresh = forgetting[..., None, None] * initial[..., None, :] * (transition > 0)
        # What would have gone to a forbidden regime follows the chain.
        mixed = fresh + transition * (1 - fresh.sum(-1, keepdims=True))
        return self.chain.replace(transition=mixed)

    def hint(self) -> Mixing:
        return HMM.hint(self.replace(chain=self.forgetful_chain()))

    def engine(self, hint: Mixing) -> "TemperedEngine":
        return TemperedEngine(self.forgetful_chain(), self.emission, hint, self.chain)


class TemperedEngine(ExactEngine):
    ahead: MarkovChain

    def _process(self, belief: Any, future: Rows) -> Any:
        return ExactEngine(self.ahead, self.emission, self.mixing)._process(belief, future)


class Rescaled(TableEmission):
    """An emission of the standardised channels numbered `live`.

    It takes wild and stuck values as missing, and so reads one row further back than `inner`.
    """

    inner: Any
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

    def renumbered(self, order: Any) -> "Rescaled":
        return self.replace(inner=self.inner.renumbered(order))

    def _units(self) -> Channels:
        return jax.lax.stop_gradient(self.channels)

    def _standard(self, y: Float[Array, "... channels"]) -> Float[Array, "... live"]:
        value, seen, _ = self._units().standardise(y)
        value = jnp.where(seen, value, np.nan)
        return value if len(self.live) == self.n_channels else value[..., np.array(self.live)]

    def _lags(self, lags: Float[Array, "order ... channels"]) -> Array:
        return self._standard(self._units().unstuck(lags[:-1], lags[1:]))

    def _spread(self, value: Float[Array, "... live"], fill: float) -> Array:
        whole = jnp.full((*value.shape[:-1], self.n_channels), fill, value.dtype)
        return whole.at[..., np.array(self.live)].set(value)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        y, lags = (array.mT for array in window.unmasked())
        y = self._units().unstuck(y, lags[0])
        inner = Window.masking(self._standard(y).T, self._lags(lags).mT, window.exog)
        return self.inner.log_table(inner) + self._units().standardise(y).log_outside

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

    def noise(self) -> Array:
        return self._spread(self.inner.noise(), np.inf) * self.channels.scale
