"""A Markov chain given its path: under a Dirichlet prior, or a sticky hierarchical one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.backend import conjugate
from jaxhmm.backend.numerics import safe_log
from jaxhmm.chains.base import Transitions, log_stationary
from jaxhmm.core.conjugacy import Conjugate, draw_shares, with_vague

MOST_CANDIDATES = 32
# The means of the exponential priors, in transitions out of each regime.
MEAN_CONCENTRATION, MEAN_STICKINESS = 10.0, 100.0
NOVELTY = 0.1  # the top-level concentration: how readily a transition finds a new regime


class PathCounts(NamedTuple):
    pairs: Float[Array, "regimes regimes"]
    first: Float[Array, "series regimes"]


class DirichletTransitions(Conjugate):
    """Each row of the matrix has its own Dirichlet, and so has a free `initial`."""

    def prior(self, data: Transitions) -> Array:
        chain, context = self.block, self.context
        rows = with_vague(self.imaginary_weights(data)[..., 0], chain.transition > 0)
        if chain.initial is None:
            return rows
        possible = chain.initial > 0
        return jnp.vstack([rows, with_vague(context.strength / possible.sum(), possible)])

    def _stacked(self, counts: PathCounts) -> Array:
        if self.block.initial is None:
            return counts.pairs
        return jnp.vstack([counts.pairs, counts.first.sum(0)])

    def draw(self, key: PRNGKeyArray, prior: Array, data: Any, weights: PathCounts) -> Any:
        chain, concentration = self.block, jnp.where(prior > 0, prior + self._stacked(weights), 0)
        if chain.initial is not None:
            drawn = draw_shares(key, concentration)
            return chain.replace(transition=drawn[:-1], initial=drawn[-1])
        # The first rows are not conjugate. Choosing among proposals and the matrix at hand, in
        # proportion to the probability that each gives those rows, corrects for that exactly.
        proposal_key, choice_key = jax.random.split(key)
        count = min(3 + len(weights.first), MOST_CANDIDATES)
        proposals = draw_shares(
            proposal_key, jnp.broadcast_to(concentration, (count, *prior.shape))
        )
        candidates = jnp.concatenate([chain.transition[None], proposals])
        logs = jnp.sum(weights.first.sum(0) * jax.vmap(log_stationary)(safe_log(candidates)), 1)
        return chain.replace(transition=candidates[jax.random.categorical(choice_key, logs)])

    def log_ratio(self, prior: Array, data: Any, weights: PathCounts) -> Array:
        transition = self.block.transition
        return conjugate.dirichlet_log_ratio(prior[: len(transition)], weights.pairs, transition)


class Hierarchy(NamedTuple):
    """The weak limit of the sticky hierarchical Dirichlet process (Fox et al. 2011).

    Row j of the matrix is Dirichlet(concentration x shares + stickiness at j), and `shares` is also
    the distribution of a first row. Both numbers have exponential priors.
    """

    shares: Float[Array, " regimes"]
    concentration: Float[Array, ""]
    stickiness: Float[Array, ""]

    @classmethod
    def vague(cls, regimes: int, dtype: np.dtype) -> "Hierarchy":
        values = np.full(regimes, 1 / regimes), MEAN_CONCENTRATION, MEAN_STICKINESS
        arrays: list = [np.asarray(value, dtype) for value in values]
        return cls(*arrays)

    def _rows(self, stays: Array) -> Float[Array, "regimes regimes"]:
        staying = (self.stickiness + stays) * jnp.eye(len(self.shares))
        return self.concentration * self.shares + staying

    def drawn(
        self, key: PRNGKeyArray, chain: Any, counts: PathCounts, stays: Array, rows: int
    ) -> tuple["Hierarchy", Any]:
        """The next hierarchy and chain. `stays` are imaginary; `rows` bounds the transitions."""
        seat_key, top_key, chain_key = jax.random.split(key, 3)
        regimes, pairs = len(self.shares), counts.pairs.ravel()
        # The Chinese restaurant franchise: whether each transition was drawn afresh, and whence.
        ends = jnp.cumsum(pairs).astype(jnp.int32)
        cell = jnp.cumsum(jnp.zeros(rows, jnp.int32).at[ends].add(1, mode="drop"))
        real, cell = cell < len(pairs), jnp.minimum(cell, len(pairs) - 1)
        earlier = jnp.arange(rows) - (ends - pairs)[cell]
        luck = jax.random.uniform(seat_key, (rows,), pairs.dtype)
        luck *= self._rows(stays).ravel()[cell] + earlier
        target = cell % regimes
        beyond = luck - self.concentration * self.shares[target]
        shared = jnp.zeros(regimes).at[target].add(real & (beyond <= 0))
        sticky = real & (cell // regimes == target) & (beyond > 0) & (beyond <= self.stickiness)

        visits, total = counts.pairs.sum(1), self.concentration + self.stickiness + stays
        shapes = [
            NOVELTY / regimes + shared + counts.first.sum(0),
            jnp.full(regimes, total),
            jnp.maximum(visits, 1),
            1 + jnp.stack([shared.sum(), sticky.sum()]),
        ]
        logs = conjugate.draw_log_gamma(top_key, jnp.concatenate(shapes))
        top, own, others, numbers = jnp.split(logs, regimes * np.arange(1, 4))
        # A beta variable for each row makes both numbers gamma (Teh et al. 2006).
        rate = jnp.sum(jnp.where(visits > 0, jnp.logaddexp(own, others) - own, 0))
        numbers = jnp.exp(numbers) / (rate + 1 / np.array([MEAN_CONCENTRATION, MEAN_STICKINESS]))
        after = Hierarchy(jnp.maximum(jax.nn.softmax(top), 1e-12), *numbers.astype(top.dtype))
        transition = draw_shares(chain_key, after._rows(stays) + counts.pairs)
        return after, chain.replace(transition=transition, initial=after.shares)

    def log_ratio(self, chain: Any, counts: PathCounts, stays: Array) -> Float[Array, ""]:
        """As `Conjugate.log_ratio`, given this hierarchy."""
        return conjugate.dirichlet_log_ratio(self._rows(stays), counts.pairs, chain.transition)
