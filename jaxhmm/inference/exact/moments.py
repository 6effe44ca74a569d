"""The means and variances of the rows ahead and of their sums, and what follows from them alone."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import select
from jaxhmm.core.distributions import Ask, Asking, Draws
from jaxhmm.core.engine import FORECAST_PATHS
from jaxhmm.emissions.composite import Child
from jaxhmm.emissions.continuous.circular import circular_channels
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.linear.emission import is_linear
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.recursive.base import variance_form
from jaxhmm.emissions.recursive.form import VarianceForm
from jaxhmm.inference import predictive
from jaxhmm.inference.exact import volatility
from jaxhmm.inference.exact.autoregression import LinearForecast
from jaxhmm.inference.exact.chain_ahead import exog_of, over_rows, rows_at
from jaxhmm.inference.exact.joint import Joint
from jaxhmm.inference.exact.simulation import DrawInputs, Simulation
from jaxhmm.inference.exact.volatility import Expected, GarchForecast
from jaxhmm.inputs.series import Rows

# For `sign_terms`. They are a small part of a variance, which these give to about 0.1%.
SIGN_PATHS = 2**15
Moments = tuple[Float[Array, "horizon regimes"], Any, Any]


def moments(ahead: Simulation, key: Array, summed: bool = False) -> Moments | None:
    """Regime probabilities, and the means and variances of the rows or of their running sums.

    `None` if only plain draws can give them.
    """
    emission, chain, past = ahead.emission, ahead.chain, ahead.past
    if is_linear(emission):
        given = jnp.exp(ahead.log_first), past.history, ahead.rows, ahead.lags
        probs, mean, variance = LinearForecast(emission.linear(), chain).moments(*given, summed)
        return chain.by_regime(probs), mean, variance
    if (form := variance_form(emission)) is not None:
        probs, mean, variance = _of_garch(ahead, form, key, summed)
        return chain.by_regime(probs), mean, variance
    probs = chain.by_regime(ahead.state_probs())
    if not emission.traits.can_sample:
        return probs, None, None
    if emission.moments(past.history, ahead.exog(past, rows_at(ahead.rows, 0))) is None:
        return None
    if isinstance(emission, Product) and emission.order and not ahead.gap:
        parts = [moments(_part(ahead, child), key, summed) for child in emission.children()]
        found = emission._joined([part and part[1:] for part in parts])
        return found and (probs, *found)
    if not summed:
        mean, variance = ahead.refined(key, Asking("moments"), lambda: _averaged(ahead, key))
        return probs, mean, variance
    if ahead.is_memoryless and not circular_channels(emission).any():
        return probs, *_of_sums(ahead)
    return None


def is_normal(ahead: Simulation) -> bool:
    """Whether every row ahead, and every sum of them, is Gaussian."""
    emission = ahead.emission
    return emission.n_regimes == 1 and is_linear(emission) and emission.linear().noise.dof is None


def as_normal(found: Moments, key: Array, ask: Ask) -> Any:
    """`ask` of each Gaussian row, stacked."""

    def one(probs: Array, mean: Array, variance: Array) -> Any:
        row = Gaussian(mean[None], jnp.sqrt(variance)[None])
        return ask(predictive.RegimeMixture(row, probs, row.blank_history(), mean[:0], key, 1))

    return jax.vmap(one)(*found)


def _part(ahead: Simulation, child: Child) -> Simulation:
    """The future of one part of a product, which depends on no other."""
    history, rows = ahead.past.history[: child.emission.order, child.channels], ahead.rows
    exog = rows.exog if child.emission.n_exog else None
    rows = rows._replace(y=rows.y[:, child.channels], exog=exog)
    lags = ahead.lags and ahead.lags.within(child.emission.order, child.channels)
    past, lags = DrawInputs(history, None), lags if lags and lags.parts else None
    return ahead._replace(emission=child.emission, past=past, rows=rows, lags=lags)


def _of_garch(ahead: Simulation, form: VarianceForm, key: Array, summed: bool) -> Moments:
    forecast, count, gap = GarchForecast(form, ahead.chain), ahead.chain.graph.states, ahead.gap

    def signs(y: Array, states: Array, pasts: DrawInputs, row: Rows) -> Array:
        terms = jax.vmap(partial(volatility.sign_terms, form), (0, 0, 0, None))
        found = terms(y, ahead.regime(states), pasts.history, exog_of(row))
        return volatility.by_state(found, states, count)

    def onwards(start: Expected, own: Simulation, blank: int) -> Moments:
        rows = rows_at(own.rows, slice(own.gap, None))
        needed = form.signs_differ and len(rows.y) > 1
        found = own.paths(key, SIGN_PATHS, signs) if needed else None
        return forecast.moments(start, rows, blank, found, summed)

    start = Expected.known(jnp.exp(ahead.log_first), *ahead.past)  # type: ignore[arg-type]
    through_blanks = onwards(start, ahead._replace(gap=0), gap)
    if not gap:
        return through_blanks

    def reached(y: Array, states: Array, pasts: DrawInputs, row: Rows) -> Expected:
        return Expected.of_paths(count, states, *pasts)  # type: ignore[arg-type]

    # What the values in a gap say of the missing ones has no closed form.
    bridge = ahead._replace(rows=rows_at(ahead.rows, slice(gap + 1)))
    start = jax.tree.map(lambda array: array[0], bridge.paths(key, FORECAST_PATHS, reached))
    return select(jnp.isnan(ahead.rows.y).all(), through_blanks, onwards(start, ahead, 0))


def _of_sums(ahead: Simulation) -> tuple[Array, Array]:
    """Of the running sums of rows that depend on their regimes alone."""
    chain, by_row, history = ahead.chain, ahead.state_probs(), ahead.past.history
    no_slopes = jnp.zeros((chain.graph.states, 1, 1))

    def step(sums: Joint, row: Rows, following: Rows, number: Array) -> tuple:
        def channel(joint: Joint, mean: Array, variance: Array) -> tuple:
            # A sum is given an infinite variance later, where a row has one.
            noise = by_row[number] * jnp.where(jnp.isinf(variance), 0, variance)
            joint = joint.after(by_row[number], mean[:, None], no_slopes, noise[:, None, None])
            return joint.pushed(chain, following), joint.moments(1, summed=True)

        each = jax.tree.map(chain.graph.to_states, ahead.emission.moments(history, exog_of(row)))
        each = (array.reshape(chain.graph.states, -1) for array in each)
        return jax.vmap(channel, (0, 1, 1))(sums, *each)

    start = jax.vmap(Joint.known, (0, None))(jnp.zeros((history.shape[1], 2)), chain.graph.states)
    mean, variance = over_rows(step, start, ahead.rows)[1]
    return mean[..., 0], variance[..., 0]


def _averaged(ahead: Simulation, key: Array) -> tuple[Array, Array]:
    """Averages of each path's own moments, which are far less noisy than those of its draws."""
    emission = ahead.emission

    def summarise(y: Array, states: Array, pasts: DrawInputs, row: Rows) -> tuple[Array, Array]:
        def one(state: Array, past: DrawInputs) -> Any:
            found = emission.moments(past.history, ahead.exog(past, row))
            return jax.tree.map(lambda array: array[ahead.regime(state)], found)

        means, variances = jax.vmap(one)(states, pasts)
        mean, spread = predictive.as_draws(emission, means).moments()
        return mean + 0 * pasts.history[0].sum(), spread + Draws(variances).moments()[0]

    return ahead.paths(key, FORECAST_PATHS, summarise)
