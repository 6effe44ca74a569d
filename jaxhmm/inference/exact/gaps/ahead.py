"""The distribution of rows whose lags are not all known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import map_in_batches, matmul, total
from jaxhmm.chains.graphs import Graph
from jaxhmm.core.parameters import assemble
from jaxhmm.emissions.base import Emission, Support, Traits
from jaxhmm.emissions.composite import Composite
from jaxhmm.emissions.gaussian import Autoregression
from jaxhmm.emissions.linear.emission import is_linear
from jaxhmm.inference.exact.gaps.filtering import UnknownLags
from jaxhmm.inference.exact.gaps.gaussians import Lags, sd_ratio
from jaxhmm.inference.exact.gaps.parts import LinearPart, linear_parts

NUMBERS_AT_ONCE = 2**22


class LagMixture(NamedTuple):
    """The lags of the next row: a Gaussian or t vector for each hidden state of the last."""

    pairs: Float[Array, "states regimes"]  # the probability of that state and the next regime
    history: Float[Array, "order channels"]
    parts: list[tuple[LinearPart, Lags]]  # with the known entries in their means

    @classmethod
    def of(
        cls, emission: Emission, pairs: Array, history: Array, unknown: UnknownLags
    ) -> "LagMixture":
        """Before a series' first `order` rows have passed, the missing lags stay NaN."""
        parts, blank = [], jnp.where((unknown.waiting > 0).all(), np.nan, 0)
        for part, (mean, root) in zip(linear_parts(emission), unknown.lags, strict=True):
            known = history[: part.emission.order, part.channels].ravel()
            parts.append((part, Lags(jnp.where(jnp.isnan(known), mean + blank, known), root)))
        return cls(pairs, history, parts)

    @property
    def is_uncertain(self) -> Bool[Array, ""]:
        return jnp.isnan(self.history).any()

    def within(self, order: int, channels: np.ndarray) -> "LagMixture":
        """Of one emission in a product."""
        places = np.zeros(self.history.shape[1], int)
        places[channels] = np.arange(len(channels))
        parts = [
            (part._replace(channels=places[part.channels]), lags)
            for part, lags in self.parts
            if part.channels[0] in channels
        ]
        return LagMixture(self.pairs, self.history[:order, channels], parts)

    def histories(self, key: Array, graph: Graph, states: Array) -> Float[Array, "draws order _"]:
        """A draw of the lags for each of these hidden states of the last row."""

        def one(item: tuple[Array, Array]) -> Array:
            history, state = self.history, item[1]
            for number, (part, (mean, root)) in enumerate(self.parts):
                key, mixing_key = jax.random.split(jax.random.fold_in(item[0], number))
                draw = matmul(root[state], jax.random.normal(key, mean.shape[1:], mean.dtype))
                if (dof := part.emission.linear().noise.dof) is not None:
                    dof = graph.to_states(dof) + jnp.sum(~jnp.isnan(history[0, part.channels]))
                    half = dof[state] / 2
                    draw *= jnp.sqrt(half / jax.random.gamma(mixing_key, half, dtype=half.dtype))
                    draw /= sd_ratio(dof)[state, 0]
                own = (mean[state] + draw).reshape(part.emission.order, -1)
                history = history.at[: len(own), part.channels].set(own)
            return history

        most = NUMBERS_AT_ONCE // self.history.size**2
        return map_in_batches(one, (jax.random.split(key, len(states)), states), most)


class PairPredictions(Emission):
    """A row after each pair of an old and a new regime, which are its own regimes.

    Its regressors are those of `emission`, and then each autoregression's means and scales.
    """

    emission: Any

    @property
    def n_regimes(self) -> int:
        return self.emission.n_regimes**2

    @property
    def n_channels(self) -> int:
        return self.emission.n_channels

    @property
    def support(self) -> tuple[Support, ...]:
        return self.emission.support

    @property
    def traits(self) -> Traits:
        return self.emission.traits._replace(linear=False)

    def inputs(self, graph: Graph, flows: Array, predictions: list, exog: Array | None) -> tuple:
        """Each row's probabilities of the pairs and its regressors, from each transition's."""
        shape = len(flows), graph.regimes, graph.width, graph.regimes, -1
        flows = flows.reshape(shape)
        probs = flows.sum(2, keepdims=True)
        shares = jnp.where(probs > 0, flows / jnp.where(probs > 0, probs, 1), 1 / graph.width)
        columns = [] if exog is None else [exog]
        for mean, scale in jax.tree.map(lambda array: array.reshape(shape), predictions):
            centre, unit = jnp.sum(shares * mean, 2, keepdims=True), scale.max(2, keepdims=True)
            squares = shares * ((scale / unit) ** 2 + ((mean - centre) / unit) ** 2)
            both = centre, unit * jnp.sqrt(squares.sum(2, keepdims=True))
            columns += [each.reshape(len(flows), -1) for each in both]
        return probs.reshape(len(flows), -1), jnp.concatenate(columns, 1)

    @property
    def predicted(self) -> Bool[np.ndarray, " channels"]:
        """The channels that read no lag but through those means."""

        def of(emission: Any) -> np.ndarray:
            found = np.full(emission.n_channels, is_linear(emission) or not emission.order)
            is_wrapper = isinstance(emission, Composite) and linear_parts(emission)
            if is_wrapper and not vars(emission).get("repeats"):
                for child in emission.children():
                    found[child.channels] = of(child.emission)
            return found

        return of(self.emission)

    def _after(self, old: Array, inputs: Array) -> tuple[Emission, Array, Array]:
        """The emission that follows an `old` regime, with its lags and its regressors."""
        regimes, used = self.emission.n_regimes, self.emission.n_exog

        def replaced(emission: Any) -> Emission:
            nonlocal used
            if not linear_parts(emission):
                return emission
            if isinstance(emission, Composite):
                return emission.with_children([replaced(c.emission) for c in emission.children()])
            shape = 2, regimes, regimes, emission.n_channels
            mean, scale = inputs[used : (used := used + np.prod(shape))].reshape(shape)[:, old]
            no_lags, dof = jnp.zeros((regimes, emission.order)), emission.own_form().noise.dof
            fields = {"intercept": mean, "ar": no_lags, "sd": scale, "dof": dof}
            return assemble(Autoregression, dict.fromkeys(("cov", "exog", "root")) | fields)

        emission = replaced(self.emission)
        return emission, emission.first_lags(), inputs[: emission.n_exog]

    def _ask(self, question: Callable[..., Any], inputs: Array) -> Any:
        olds = jnp.arange(self.emission.n_regimes)
        found = jax.vmap(lambda old: question(*self._after(old, inputs)))(olds)
        return jax.tree.map(lambda array: array.reshape(self.n_regimes, -1), found)

    def log_density(self, y: Array, lags: Array, exog: Array) -> Array:
        return total(self._ask(lambda own, *given: own.log_density(y, *given), exog), axis=1)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        old, new = jnp.divmod(regime, self.emission.n_regimes)
        emission, *given = self._after(old, exog)
        return emission.sample(key, new, *given)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._ask(lambda own, *given: own.cdf(y, *given), exog)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._ask(lambda own, *given: own.tails(y, *given), exog)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        return self._ask(lambda own, *given: own.shortfall(y, *given), exog)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        return self._ask(lambda own, *given: own.moments(*given), exog)
