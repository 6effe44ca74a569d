"""The means and variances ahead of a switching GARCH.

A squared shock is expected to be the variance of the row's regime, plus the squared distance
between the regimes' means. So the expected variances follow a linear recursion, jointly with the
hidden state. An average over paths would be no use: under heavy tails its own variance is infinite.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.emissions.recursive.form import VarianceForm
from jaxhmm.inference.exact.chain_ahead import ChainAhead, exog_of, over_rows
from jaxhmm.inference.exact.joint import Joint
from jaxhmm.inputs.series import Rows

ByState = Float[Array, "states regimes channels"]


class Expected(NamedTuple):
    """Before a row, and jointly with its hidden state."""

    probs: Float[Array, " states"]
    lags: Joint  # of each channel by itself, on a first axis
    variances: ByState

    @classmethod
    def known(cls, probs: Array, history: Array, variances: Array) -> "Expected":
        lags = history if len(history) else jnp.zeros_like(variances[:1])
        each = jax.vmap(Joint.known, (1, None))(lags, len(probs))
        return cls(probs, each, probs[:, None, None] * variances)

    @classmethod
    def of_paths(
        cls, count: int, states: Int[Array, " paths"], histories: Array, variances: Array
    ) -> "Expected":
        """From equally weighted paths, which are each in one of `count` states."""

        def lags(values: Float[Array, "paths order"]) -> Joint:
            centre = values[0] + (values - values[0]).mean(0)
            offset = values - centre
            products = offset[:, :, None] * offset[:, None]
            return Joint(centre, by_state(offset, states, count), by_state(products, states, count))

        probs = by_state(jnp.ones(len(states), variances.dtype), states, count)
        return cls(probs, jax.vmap(lags, 2)(histories), by_state(variances, states, count))


def by_state(values: Float[Array, "paths ..."], states: Array, count: int) -> Array:
    """The mean over paths of `values` times each state's indicator."""
    return jax.ops.segment_sum(values, states, count) / len(states)


def sign_terms(form: VarianceForm, y: Array, regime: Array, lags: Array, exog: Array) -> Array:
    """How far each regime's squared negative shock exceeds that of the row's own `regime`.

    It is 0 where the means agree. Elsewhere it has no closed form, but it grows only as the shock
    does, and not as its square, so paths give its mean well.
    """
    squares = jnp.minimum(y - form.mean.at(lags, exog), 0) ** 2
    for atom in form.atoms:  # which has no shock
        squares *= y != (lags[0] if atom.at is None else atom.at)
    return squares - squares[regime]


class GarchForecast(NamedTuple):
    form: VarianceForm
    chain: ChainAhead

    def moments(
        self, start: Expected, rows: Rows, gap: int, signs: Array | None, summed: bool
    ) -> tuple[Array, Array, Array]:
        """State probabilities, means and variances of the `rows` after a blank `gap`.

        `signs` are the means of `sign_terms` in each row and state, if they can differ from 0.
        """

        def step(before: Expected, row: Rows, following: Rows, number: Array) -> tuple:
            probs = before.probs / before.probs.sum()
            lags, variances = self._after(before._replace(probs=probs), exog_of(row))
            if signs is not None:
                variances += self.form.gamma * signs[number]
            found = jax.vmap(lambda own: own.moments(1, summed), out_axes=1)(lags)
            after = Expected(
                self.chain.push(probs, following),
                jax.vmap(lambda own: own.pushed(self.chain, following))(lags),
                self.chain.push(variances, following),
            )
            return after, (probs, *(each[0] for each in found))

        if gap:
            start = over_rows(step, start, rows, slice(gap))[0]
        if summed:
            start = start._replace(lags=jax.vmap(lambda own: own.with_sum(1))(start.lags))
        return over_rows(step, start, rows, slice(gap, None))[1]

    def _after(self, before: Expected, exog: Array) -> tuple[Joint, ByState]:
        """The lags and the variances after a row, jointly with that row's hidden state."""
        form, each, (probs, lags, variances) = self.form, self.chain.graph.to_states, before
        regimes = each(jnp.arange(len(form.omega)))
        own = variances[jnp.arange(len(probs)), regimes]
        shares, means = form.choices()
        levels = means.intercept + matmul(means.exog, exog)

        def channel(lags: Joint, shares: Array, levels: Array, ars: Array, own: Array) -> tuple:
            level, ar, order = levels[0], ars[0], ars.shape[2]
            size, shares = max(order, 1), shares[:, regimes]
            slopes = jnp.tile(jnp.eye(size, k=-1), (*levels.shape, 1, 1))
            slopes = slopes.at[..., 0, :order].set(ars)
            shift = jnp.pad(levels[..., None], ((0, 0), (0, 0), (0, size - 1)))
            noise = jnp.zeros_like(shares).at[0].set(shares[0] * own)[..., None, None]
            after = lags.after_any(shares, probs, shift[:, regimes], slopes[:, regimes], noise)
            # The squared distance from the mean of each state's own regime to every regime's.
            tilt = each(ar)[:, None] - ar
            apart = each(level)[:, None] - level + matmul(tilt, lags.centre[:order])
            squares = probs[:, None] * apart**2
            squares += 2 * apart * einsum("skp,sp->sk", tilt, lags.first[:, :order])
            squares += einsum("skp,spq,skq->sk", tilt, lags.second[:, :order, :order], tilt)
            return after, squares

        by_channel = jax.vmap(channel, (0, 2, 2, 2, 1), (0, 2))
        lags, distances = by_channel(lags, shares, levels, means.ar, own)
        news = form.alpha * (own[:, None] + distances)
        news += form.gamma * (each(form.downside) * own)[:, None]
        if form.atoms:  # across one, each regime's squared shock takes its own expectation
            shocked = each(shares[0])[:, None]
            across = (form.alpha + form.gamma * form.downside) * variances
            news = shocked * news + (1 - shocked) * across
        return lags, probs[:, None, None] * form.omega + news + form.beta * variances
