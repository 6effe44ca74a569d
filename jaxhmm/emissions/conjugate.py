"""Rates and probabilities given the regimes, and emissions that are made of conjugate parts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.backend import conjugate
from jaxhmm.backend.numerics import matmul
from jaxhmm.core.conjugacy import Conjugate, draw_shares, with_vague
from jaxhmm.core.constraints import LOWEST_LOG
from jaxhmm.core.estimation import FitContext
from jaxhmm.emissions.window import Window

VAGUE_EVENTS = 0.5


class GammaRates(Conjugate):
    """A Poisson's `rate`. The vague prior is half an event, at the one-regime rate."""

    def _sums(self, window: Window, weights: Array) -> tuple[Array, Array]:
        events = matmul(weights, jnp.where(window.observed, window.y, 0).T)
        return events, matmul(weights, window.observed.T.astype(weights.dtype))

    def prior(self, data: Window) -> tuple[Array, Array]:
        events, rows = self._sums(data, self.imaginary_weights(data))
        all_events, all_rows = self._sums(data, jnp.ones_like(data.y[:1]))
        overall = (all_events + VAGUE_EVENTS) / jnp.maximum(all_rows, 1)
        return events + VAGUE_EVENTS, rows + VAGUE_EVENTS / overall

    def draw(self, key: PRNGKeyArray, prior: tuple, data: Window, weights: Array) -> Any:
        events, rows = map(jnp.add, prior, self._sums(data, weights))
        logs = jnp.maximum(conjugate.draw_log_gamma(key, events) - jnp.log(rows), LOWEST_LOG)
        return self.block.replace(rate=jnp.exp(logs).reshape(self.block.rate.shape))

    def log_ratio(self, prior: tuple, data: Window, weights: Array) -> Array:
        rate = self.block.rate.reshape(len(weights), -1)

        def log_density(events: Array, rows: Array) -> Array:
            return jnp.sum(events * jnp.log(rows * rate) - rows * rate - gammaln(events))

        return log_density(*prior) - log_density(*map(jnp.add, prior, self._sums(data, weights)))


@dataclasses.dataclass
class DirichletShares(Conjugate):
    """A field of probabilities. `count` gives the weighted number of each outcome, on a last axis.

    Of two outcomes the field may hold only the first one's probability.
    """

    block: Any
    context: FitContext
    field: str
    count: Callable[[Window, Array], Float[Array, "regimes ... outcomes"]]

    @classmethod
    def counting(cls, block: Any, context: FitContext, field: str, count: Callable) -> Self | None:
        """`None` if the field is restricted. The block must have no other parameter to draw."""
        restricted = field in context.held or field in context.shared
        return None if restricted else cls(block, context, field, count)

    def _shares(self, like: Array) -> Array:
        value = getattr(self.block, self.field)
        whole = value if value.size == like.size else jnp.stack([value, 1 - value], -1)
        return whole.reshape(like.shape)

    def prior(self, data: Window) -> Array:
        counts = self.count(data, self.imaginary_weights(data))
        return with_vague(counts, self._shares(counts) > 0)

    def draw(self, key: PRNGKeyArray, prior: Array, data: Window, weights: Array) -> Any:
        old = getattr(self.block, self.field)
        shares = draw_shares(key, jnp.where(prior > 0, prior + self.count(data, weights), 0))
        if old.size != shares.size:  # so that it does not round to an exact 1
            most = jnp.where(prior[..., 1] > 0, 1 - np.finfo(np.float32).eps, 1)
            shares = jnp.minimum(shares[..., 0], most)
        return self.block.replace(**{self.field: shares.reshape(old.shape)})

    def log_ratio(self, prior: Array, data: Window, weights: Array) -> Array:
        return conjugate.dirichlet_log_ratio(prior, self.count(data, weights), self._shares(prior))


Narrowing = Callable[[Window, Array], tuple[Window, Array]]
"""From an emission's weighted rows to those of one of its parts."""


@dataclasses.dataclass
class IndependentParts(Conjugate):
    """Parts that are independent given the regimes. `join` makes the emission of their draws."""

    block: Any
    parts: list[tuple[Conjugate, Narrowing]]
    join: Callable[..., Any]

    @classmethod
    def joining(cls, block: Any, parts: list[tuple[Any, Narrowing]], join: Callable) -> Self | None:
        """`None` unless every part is conjugate."""
        return None if any(part is None for part, _ in parts) else cls(block, parts, join)

    def prior(self, data: Window) -> list:
        blank = jnp.zeros((self.block.n_regimes, data.y.shape[1]))
        return [part.prior(narrow(data, blank)[0]) for part, narrow in self.parts]

    def draw(self, key: PRNGKeyArray, prior: list, data: Window, weights: Array) -> Any:
        each = zip(self.parts, prior, jax.random.split(key, len(prior)), strict=True)
        return self.join(*(p.draw(k, own, *narrow(data, weights)) for (p, narrow), own, k in each))

    def log_ratio(self, prior: list, data: Window, weights: Array) -> Array:
        each = zip(self.parts, prior, strict=True)
        return sum(
            (p.log_ratio(own, *narrow(data, weights)) for (p, narrow), own in each), jnp.zeros(())
        )
