"""What is known in closed form of a switching autoregression: its moments and its responses.

The lags are stacked in one vector, whose moments are carried jointly with the hidden state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul, safe_log, total
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import is_linear
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.recursive.base import variance_form
from jaxhmm.inference.exact.chain_ahead import ChainAhead, exog_of, over_rows, rows_at
from jaxhmm.inference.exact.joint import Joint
from jaxhmm.inference.partial_rows import Conditioning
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


class _Given(NamedTuple):
    """The stacked lags after a row, given each of its hidden states."""

    probs: Float[Array, " states"]
    mean: Float[Array, "states size"]
    cov: Float[Array, "states size size"]


class LinearForecast(NamedTuple):
    form: Linear
    chain: ChainAhead

    def _noise(self) -> tuple[Array, Array]:
        """Each state's covariance or, where that is infinite, its scale; and where it is."""
        noise, each = self.form.noise, self.chain.graph.to_states
        heavy = jnp.isinf(cov := noise.covariance()).any((1, 2))
        scale = noise._replace(dof=None).covariance()
        return each(jnp.where(heavy[:, None, None], scale, cov)), each(heavy)

    def _updated(
        self, state: Array, mean: Array, cov: Array, noise: Array, row: Rows
    ) -> tuple[Array, Conditioning]:
        """One step of the Kalman filter, on the values that `row` has. `noise` holds roots."""
        each, channels = self.chain.graph.to_states, len(row.y)
        shift, slopes = (each(part)[state] for part in companion(self.form, exog_of(row)))
        mean, carried = shift + matmul(slopes, mean), matmul(slopes, linalg.singular_root(cov))
        fresh = jnp.pad(noise[state], ((0, len(mean) - channels), (0, 0)))
        root = jnp.concatenate([carried, fresh], 1)
        given = Conditioning.of(root, row.y - mean[:channels], ~jnp.isnan(row.y))
        return mean + given.shift, given

    def _through(self, probs: Array, lags: Array, gap: Rows) -> _Given:
        """By Kim's (1994) filter, which is exact for one regime, or for a gap of two rows.

        `probs` have taken in the first row already. Student t noise is exact in that row only.
        """
        graph, noise, first = self.chain.graph, self.form.noise, rows_at(gap, 0)
        scale = later = graph.to_states(noise.factor())
        update = jax.vmap(self._updated, (0, None, None, None, None))
        mean, given = update(
            jnp.arange(graph.states), lags, jnp.zeros(lags.shape * 2), scale, first
        )
        cov = given.cov
        if noise.dof is not None:
            dof = graph.to_states(noise.dof)
            left = dof + jnp.sum(~jnp.isnan(first.y)) - 2
            cov *= jnp.where(left > 0, (dof + given.distance) / left, 1)[:, None, None]
            later *= jnp.sqrt(dof / jnp.where(dof > 2, dof - 2, dof))[:, None, None]

        def step(last: _Given, row: Rows) -> tuple[_Given, None]:
            pairs = jax.vmap(update, (0, 0, 0, None, None))
            mean, given = pairs(graph.successors(), *last[1:], later, row)
            logs = safe_log(last.probs[:, None] * self.chain.transitions(row))
            weights = jax.nn.softmax(logs - given.distance / 2 - given.log_scale, None)
            probs = graph.merge(weights, total, 0.0)
            shares = (weights / jnp.where(weights > 0, graph.spread(probs), 1))[..., None]
            merged = graph.merge(shares * mean, total, 0.0)
            offset = mean - graph.spread(merged)
            cov = given.cov + offset[..., None] * offset[..., None, :]
            return _Given(probs, merged, graph.merge(shares[..., None] * cov, total, 0.0)), None

        return jax.lax.scan(step, _Given(probs, mean, cov), rows_at(gap, slice(1, None)))[0]

    def moments(
        self, probs: Array, history: Array, rows: Rows, gap: int, summed: bool
    ) -> tuple[Array, Array, Array]:
        """State probabilities, means and variances of the `rows` after the first `gap`."""
        chain, channels, future = self.chain, history.shape[1], rows_at(rows, slice(gap, None))
        lags = history.ravel() if len(history) else jnp.zeros(channels)
        joint = Joint.known(lags, chain.graph.states)
        (noise, heavy), unbounded = self._noise(), jnp.zeros((), bool)
        if gap:
            probs, mean, cov = self._through(probs, lags, rows_at(rows, slice(gap)))
            centre, unbounded = matmul(probs, mean), jnp.any((probs > 0) & heavy)
            offset = mean - centre
            second = probs[:, None, None] * (cov + offset[..., None] * offset[:, None])
            joint = Joint(centre, probs[:, None] * offset, second).pushed(chain, rows_at(future, 0))
            probs = chain.push(probs, rows_at(future, 0))
        by_row = chain.state_probs(probs, future)

        def step(joint: Joint, row: Rows, following: Rows, number: Array) -> tuple:
            shift, slopes = map(chain.graph.to_states, companion(self.form, exog_of(row)))
            probs = by_row[number]
            joint = joint.after(probs, shift, slopes, probs[:, None, None] * noise)
            return joint.pushed(chain, following), joint.moments(channels, summed)

        mean, variance = over_rows(step, joint.with_sum(channels) if summed else joint, future)[1]
        unbounded |= jnp.any((by_row > 0) & heavy, 1)
        unbounded = jnp.cumsum(unbounded) > 0 if len(history) else unbounded
        return by_row, mean, jnp.where(unbounded[:, None], jnp.inf, variance)
