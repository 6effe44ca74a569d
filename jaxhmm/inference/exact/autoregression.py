"""What is known in closed form of a switching autoregression: its moments and its responses.

The lags are stacked in one vector, whose moments are carried jointly with the hidden state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import is_linear
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.recursive.base import variance_form
from jaxhmm.inference.exact.chain_ahead import ChainAhead, exog_of, over_rows, rows_at
from jaxhmm.inference.exact.gaps.ahead import LagMixture
from jaxhmm.inference.exact.joint import Joint
from jaxhmm.inputs.series import Rows


def mean_form(emission: Emission) -> Linear | None:
    """Each regime's regression, if the emission's mean is linear in its lags."""
    if is_linear(emission):
        return emission.own_form()
    form = variance_form(emission)
    return None if form is None else form.linear()


def companion(form: Linear, exog: Array) -> tuple[Array, Array]:
    """Each regime's map of the stacked lags to the next row's: shift + slopes @ lags."""
    regimes, order, channels, _ = form.ar.shape
    size = max(order, 1) * channels
    slopes = jnp.broadcast_to(jnp.eye(size, k=-channels), (regimes, size, size))
    slopes = slopes.at[:, :channels, : order * channels].set(form.slopes()[..., : order * channels])
    shift = form.intercept + matmul(form.exog, exog)
    return jnp.pad(shift, ((0, 0), (0, size - channels))), slopes


def responses(
    form: Linear, chain: ChainAhead, rows: Rows, orthogonal: bool
) -> Float[Array, "regimes horizon channels channels"]:
    """The expected product of the companion matrices, from each regime as it is entered."""
    graph, (regimes, _, channels, _) = chain.graph, form.ar.shape
    slopes = graph.to_states(companion(form, jnp.zeros(form.exog.shape[-1]))[1])
    impact = jnp.broadcast_to(jnp.eye(channels), (regimes, channels, channels))
    if orthogonal:
        noise = form.noise
        impact = impact * noise.scales()[:, None] if noise.cov is None else noise.factor()
        if noise.dof is not None:
            impact *= jnp.sqrt(noise.dof / (noise.dof - 2))[:, None, None]

    def step(joint: Array, row: Rows, following: Rows, number: Array) -> tuple[Array, Array]:
        return matmul(slopes, chain.push(joint, following)), joint[:, :channels].sum(0)

    def one(start: Array, impact: Array) -> Array:
        stacked = jnp.pad(impact, ((0, slopes.shape[-1] - channels), (0, 0)))
        return over_rows(step, graph.entered(start, 0.0)[:, None, None] * stacked, rows)[1]

    return jax.vmap(one)(jnp.eye(regimes), impact)


class LinearForecast(NamedTuple):
    form: Linear
    chain: ChainAhead

    def _noise(self) -> tuple[Array, Array]:
        """Each state's covariance or, where that is infinite, its scale; and where it is."""
        noise, each = self.form.noise, self.chain.graph.to_states
        heavy = jnp.isinf(cov := noise.covariance()).any((1, 2))
        scale = noise._replace(dof=None).covariance()
        return each(jnp.where(heavy[:, None, None], scale, cov)), each(heavy)

    def _from_mixture(self, lags: LagMixture, first: Rows) -> Joint:
        [(_, (mean, root))], probs = lags.parts, lags.pairs.sum(1)
        centre = mean[0] + matmul(probs, mean - mean[0])
        offset = mean - centre
        second = matmul(root, root.mT) + offset[..., None] * offset[:, None]
        joint = Joint(centre, probs[:, None] * offset, probs[:, None, None] * second)
        return joint.pushed(self.chain, first)

    def moments(
        self, probs: Array, history: Array, rows: Rows, lags: LagMixture | None, summed: bool
    ) -> tuple[Array, Array, Array]:
        """State probabilities, means and variances of `rows`."""
        chain, channels, (noise, heavy) = self.chain, history.shape[1], self._noise()
        by_row, unbounded = chain.state_probs(probs, rows), jnp.zeros((), bool)
        if lags is None:
            known = history.ravel() if len(history) else jnp.zeros(channels)
            joint = Joint.known(known, chain.graph.states)
        else:
            joint = self._from_mixture(lags, rows_at(rows, 0))
            unbounded = lags.is_uncertain & jnp.any((lags.pairs.sum(1) > 0) & heavy)

        def step(joint: Joint, row: Rows, following: Rows, number: Array) -> tuple:
            shift, slopes = map(chain.graph.to_states, companion(self.form, exog_of(row)))
            probs = by_row[number]
            joint = joint.after(probs, shift, slopes, probs[:, None, None] * noise)
            return joint.pushed(chain, following), joint.moments(channels, summed)

        mean, variance = over_rows(step, joint.with_sum(channels) if summed else joint, rows)[1]
        unbounded |= jnp.any((by_row > 0) & heavy, 1)
        unbounded = jnp.cumsum(unbounded) > 0 if len(history) else unbounded
        return by_row, mean, jnp.where(unbounded[:, None], jnp.inf, variance)
