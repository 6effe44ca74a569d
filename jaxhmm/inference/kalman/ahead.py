"""Rows that have not been seen: one row's mixture, and simulated paths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.chains.graphs import Graph
from jaxhmm.core.distributions import ByLevel, Levels
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.inference.predictive import RegimeMixture
from jaxhmm.systems.base import Equations, LinearSystem, System


class RowMixture(NamedTuple):
    """One row's distribution: a Gaussian for each Kalman step of the filter."""

    probs: Float[Array, " parts"]
    mean: Float[Array, "parts channels"]
    cov: Float[Array, "parts channels channels"]
    key: Array
    n_draws: int

    def _marginals(self) -> RegimeMixture:
        variance = jnp.diagonal(self.cov, axis1=1, axis2=2).clip(jnp.finfo(self.cov.dtype).tiny)
        each = Gaussian(self.mean, jnp.sqrt(variance))
        return RegimeMixture(each, self.probs, each.blank_history(), self.probs[:0], self.key, 1)

    def moments(self) -> Any:
        return self._marginals().moments()

    def quantiles(self, levels: Levels) -> ByLevel:
        return self._marginals().quantiles(levels)

    def shortfalls(self, levels: Levels) -> ByLevel:
        return self._marginals().shortfalls(levels)

    def draws(self) -> Float[Array, "draws channels"]:
        return drawn(self.key, self.n_draws, self.probs, self.mean, self.cov)[1]


def drawn(key: Array, count: int, probs: Array, mean: Array, cov: Array) -> tuple[Array, Array]:
    """Draws of a mixture of Gaussians: each one's part, and its value."""
    part_key, key = jax.random.split(key)
    parts = jax.random.choice(part_key, len(probs), (count,), p=probs).astype(jnp.int32)
    noise = jax.random.normal(key, (count, mean.shape[1]), mean.dtype)
    return parts, mean[parts] + _each_applied(linalg.singular_root(cov), parts, noise)


def _each_applied(matrices: Array, which: Int[Array, " paths"], vectors: Array) -> Array:
    """`matrices[which] @ vectors`, with no copy of a matrix for each path."""
    if len(matrices) == 1:
        return einsum("ij,nj->ni", matrices[0], vectors)

    def add(found: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        own = einsum("ij,nj->ni", item[1], vectors)
        return jnp.where((which == item[0])[:, None], own, found), None

    zeros = jnp.zeros((len(vectors), matrices.shape[1]), vectors.dtype)
    items = jnp.arange(len(matrices)), matrices
    return jax.lax.scan(add, zeros, items, unroll=min(len(matrices), 4))[0]


class Future(NamedTuple):
    """The rows to draw, with plain shapes. Each array of the equations is in one of the two."""

    graph: Graph
    common: Equations
    by_row: Equations
    log_transitions: Float[Array, "rows states regimes"]  # out of each row

    def paths(
        self, key: Array, states: Array, latent: Array, summarise: Callable[[Array, Array], Any]
    ) -> Any:
        """`summarise(regimes, y)` of each row, from row 0's `states` and the `latent` before it."""
        common, by_row = map(_with_roots, (self.common, self.by_row))

        def advance(carry: tuple[Array, Array], item: tuple) -> tuple[tuple, Any]:
            (states, latent), (own, log_transitions, key) = carry, item
            row, regimes = eqx.combine(own, common), states // self.graph.width
            keys = jax.random.split(key, 3)

            def linear(shift: Array, slopes: Array, root: Array, key: Array) -> Array:
                noise = jax.random.normal(key, (len(latent), shift.shape[1]), latent.dtype)
                shift = shift[regimes] if len(shift) > 1 else shift
                moved = _each_applied(slopes, regimes, latent)
                return shift + moved + _each_applied(root, regimes, noise)

            latent = linear(row.state_intercept, row.dynamics, row.state_cov, keys[0])
            y = linear(row.intercept, row.loading, row.cov, keys[1])
            following = jax.random.categorical(keys[2], log_transitions[states])
            return (self.graph.successors()[states, following], latent), summarise(regimes, y)

        keys = jax.random.split(key, len(self.log_transitions))
        return jax.lax.scan(advance, (states, latent), (by_row, self.log_transitions, keys))[1]


def _with_roots(equations: Equations) -> Equations:
    state_cov, cov = jax.tree.map(linalg.singular_root, (equations.state_cov, equations.cov))
    return equations._replace(state_cov=state_cov, cov=cov)


class RunningSums(System):
    """A system whose state also holds the running sums of another's rows, and shows only those."""

    system: System

    def linear(self, exog: Array) -> LinearSystem:
        own = self.system.linear(exog)
        dynamics, state_cov, loading, cov, shift, intercept = own.equations()
        size, channels = own.latent_dim, own.n_channels
        unit = jnp.broadcast_to(jnp.eye(size), (len(loading), size, size))
        both, after = jnp.concatenate([unit, loading], 1), (size, 0)
        keeps = jnp.diag(jnp.pad(jnp.ones(channels), after))
        arrays = {
            "dynamics": jnp.pad(matmul(both, dynamics), ((0, 0), (0, 0), (0, channels))) + keeps,
            "state_cov": matmul(matmul(both, state_cov), both.mT)
            + jnp.pad(cov, ((0, 0), after, after)),
            "state_intercept": matmul(both, shift[..., None])[..., 0]
            + jnp.pad(intercept, ((0, 0), after)),
        }
        arrays = {name: each[0] if len(each) == 1 else each for name, each in arrays.items()}
        return own.replace(**arrays, loading=keeps[size:], cov=None, intercept=None)
