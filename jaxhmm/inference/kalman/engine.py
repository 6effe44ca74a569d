"""The engine of `SwitchingKalman`: it lays a series out for the filters, and reads the results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import (
    blank_if,
    float_dtype,
    gated,
    map_in_batches,
    matmul,
    safe_log,
    total,
)
from jaxhmm.chains.base import Chain, transitions_into
from jaxhmm.core.distributions import Ask, Asking
from jaxhmm.core.engine import FORECAST_PATHS, ROW_DRAWS, Engine, Estimate, Length
from jaxhmm.core.parameters import Block
from jaxhmm.inference.kalman import ahead, gaussians, lanes, smoothing, start
from jaxhmm.inference.kalman.ahead import Future, RowMixture
from jaxhmm.inference.kalman.collapsing import Collapsed, Collapsing, Series, StepInputs
from jaxhmm.inference.kalman.gaussians import Gaussians
from jaxhmm.inference.predictive import CPU_ROWS
from jaxhmm.inputs.series import Rows
from jaxhmm.systems.base import RANKS, Equations, System

# A variance that is still infinite is given as about this many times the noise's.
UNKNOWN = 1e10


class KalmanBelief(Block):
    """`Gaussians`, one for each hidden state of the last row."""

    log_probs: Float[Array, " states"]
    started: Bool[Array, ""]
    mean: Float[Array, "states size"]
    cov: Float[Array, "states size size"]
    wide: Float[Array, "states size size"]
    is_flat: Bool[Array, ""]


class KalmanEngine(Engine):
    chain: Chain
    system: System
    collapsing: Collapsing = eqx.field(static=True)
    n_exog: int = eqx.field(static=True)

    def _typical(self) -> Any:
        return self.system.linear(jnp.ones(self.n_exog, float_dtype()))

    @property
    def _is_narrow(self) -> bool:
        """Whether the start needs no part of its own."""
        if (known := self.collapsing.assumptions.narrow_start) is not None:
            return known
        # float64 has the digits for any covariance that is given in earnest.
        return float_dtype() == np.float64 and self._typical().initial_cov is not None

    def init(self, key: Array | None = None) -> KalmanBelief:
        graph = self.collapsing.graph
        if self.chain.n_covariates:  # row 0's are not known yet
            logs = jnp.full(graph.states, -np.log(graph.states), float_dtype())
        else:
            logs = self.chain.log_initial(None)
        probs = graph.to_regimes(jnp.exp(logs), total)
        first = start.first_state(self._typical(), probs, self._is_narrow)._asdict()
        for name in ("mean", "cov", "wide"):
            first[name] = jnp.broadcast_to(first[name], (graph.states, *first[name].shape))
        return KalmanBelief(logs, jnp.zeros((), bool), **first)

    def noise(self) -> Array:
        variances = start.noise_variances(self._typical().equations()).max(0)
        return jax.lax.stop_gradient(jnp.where(variances > 0, jnp.sqrt(variances), jnp.inf))

    def _equations(self, rows: Rows) -> tuple[Equations, Equations]:
        """The arrays that all rows share, and those that follow the regressors."""
        common, by_row = self._typical().equations(), Equations(*[None] * len(RANKS))
        if rows.exog is None:
            return common, by_row
        exog = jnp.where(jnp.isnan(rows.exog), 1, rows.exog)
        each = jax.vmap(lambda own: self.system.linear(own).equations())(exog)
        varies = Equations(*(self._follows_exog(place, exog) for place in range(len(common))))
        return eqx.filter(common, varies, inverse=True), eqx.filter(each, varies)

    def _follows_exog(self, place: int, exog: Array) -> bool:
        one = jax.vmap(lambda own: self.system.linear(own).equations()[place], out_axes=None)
        try:
            jax.eval_shape(one, exog)
        except ValueError:  # `vmap` refuses to return as common what is not
            return True
        return False

    def _log_first(self, belief: KalmanBelief, rows: Rows) -> Float[Array, " states"]:
        if rows.covariates is None:
            return belief.log_probs
        return gated(~belief.started, self.chain).log_initial(rows.covariates[0])

    def _series(self, belief: KalmanBelief, rows: Rows, length: Length | int) -> Series:
        graph, (common, by_row) = self.collapsing.graph, self._equations(rows)
        logs, y, allowed = transitions_into(self.chain, rows, belief.started), rows.y, None
        fixed: Array | None = logs
        varying = None
        if rows.covariates is not None:
            fixed, varying = None, jnp.moveaxis(logs, -1, 0)[..., None]
        sources = graph.merge(jnp.ones((graph.states, graph.regimes), y.dtype), total, 0.0)
        first = graph.spread(self._log_first(belief, rows) - safe_log(sources))[..., None]
        if rows.exog is not None:
            y = jnp.where(jnp.isnan(rows.exog).any(1, keepdims=True), jnp.nan, y)
        if rows.labels is not None:
            allowed = rows.allowed(graph.regimes)[:, None, :, None]
        is_real = (jnp.arange(len(y)) < length)[:, None, None, None]
        return Series(
            StepInputs(
                jax.tree.map(partial(_by_new_regime, 0), common), fixed, first, None, None, None
            ),
            StepInputs(
                jax.tree.map(partial(_by_new_regime, 1), by_row),
                varying,
                None,
                y[..., None, None, None],
                allowed,
                is_real,
            ),
        )

    def _filtered(self, belief: KalmanBelief) -> Collapsed:
        def by_old(array: Array) -> Array:
            return jnp.moveaxis(array, 0, -1)[..., None, None]

        is_flat, started = (flag[None, None, None] for flag in (belief.is_flat, belief.started))
        if self._is_narrow:
            cov = belief.cov
            if not self.collapsing.assumptions.narrow_start:  # the state may be from float32
                cov += matmul(belief.wide, belief.wide.mT)
            state = Gaussians(by_old(belief.mean), by_old(cov))
        else:
            wide = belief.wide[:1] if self._shares_wide else belief.wide
            state = Gaussians(by_old(belief.mean), by_old(belief.cov), by_old(wide), is_flat)
        return Collapsed(by_old(belief.log_probs), state, started)

    @property
    def _shares_wide(self) -> bool:
        switching = self._typical().by_regime().keys()
        is_diagonal = self.collapsing.assumptions.diagonal or self._typical().n_channels == 1
        return not switching & {"dynamics", "loading", *["cov"] * (not is_diagonal)}

    def _belief(self, found: Collapsed, before: KalmanBelief) -> KalmanBelief:
        def plain(array: Array) -> Array:
            array = jnp.moveaxis(array[..., 0, 0], -1, 0)
            return jnp.broadcast_to(array, (len(before.log_probs), *array.shape[1:]))

        mean, cov, wide, _ = jax.tree.map(plain, found.state)
        wide = jnp.zeros_like(cov) if wide is None else wide
        started = found.started[0, 0, 0]
        return KalmanBelief(plain(found.log_probs), started, mean, cov, wide, before.is_flat)

    def _wide_scale(self, is_flat: Array) -> Array:
        """The factor on `wide @ wide.T` that stands for a flat start's."""
        equations = self._typical().equations()
        noise, loading = start.noise_variances(equations).max(), abs(equations.loading).max()
        scale = UNKNOWN * jnp.where((noise > 0) & (loading > 0), noise / loading**2, 1)
        return jax.lax.stop_gradient(jnp.where(is_flat, scale, 1))

    def _whole(self, state: Gaussians) -> Gaussians:
        """With one covariance, in which a large variance stands for an infinite one."""
        if state.wide is None or state.is_flat is None:
            return state
        part = lanes.product(state.wide, lanes.transposed(state.wide))
        return Gaussians(state.mean, state.cov + self._wide_scale(state.is_flat) * part)

    def _estimate(self, probs: Array, state: Gaussians, terms: Array) -> Estimate:
        """Of one row, with the moments of the state over all regimes."""
        weights, (mean, cov, *_) = probs[:, 0, 0], self._whole(state)
        mean, cov = mean[..., 0, 0], cov[..., 0, 0]
        latent = total(jnp.where(weights > 0, weights * mean, 0), axis=1)
        offset = mean - latent[:, None]
        cov = total(jnp.where(weights > 0, weights * (cov + offset[:, None] * offset), 0), axis=2)
        extras = {"latent": latent, "latent_cov": (cov + cov.T) / 2}
        return Estimate(self.collapsing.graph.to_regimes(weights, total), terms.ravel()[0], extras)

    def step(self, belief: KalmanBelief, row: Rows) -> tuple[KalmanBelief, Estimate]:
        series = self._series(belief, jax.tree.map(lambda array: array[None], row), 1)
        after, term, *_ = self.collapsing.step(self._filtered(belief), _first_row(series))
        estimate = self._estimate(jnp.exp(after.log_probs), after.state, term)
        return self._belief(after, belief), estimate

    def filter(self, belief: KalmanBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        series = self._series(belief, rows, length)
        last, terms, each = self.collapsing.run(self._filtered(belief), series, keep=True)
        found = jax.vmap(self._estimate)(jnp.exp(each.log_probs), each.state, terms)
        return self._belief(last, belief), found

    def log_likelihood(self, belief: KalmanBelief, rows: Rows, length: Length) -> Array:
        series = self._series(belief, rows, length)
        return self.collapsing.run(self._filtered(belief), series, keep=False)[1].ravel()

    def _before_each(
        self, belief: KalmanBelief, series: Series
    ) -> tuple[Collapsed, Array, Collapsed]:
        """As `Collapsing.run`, with the result before each row."""

        def shifted(first: Array, each: Array) -> Array:
            return jnp.concatenate([jnp.broadcast_to(first, each[:1].shape), each[:-1]])

        last, terms, each = self.collapsing.run(first := self._filtered(belief), series, keep=True)
        return last, terms, jax.tree.map(shifted, first, each)

    def smooth(self, belief: KalmanBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        series = self._series(belief, rows, length)
        last, terms, befores = self._before_each(belief, series)
        scale = self._wide_scale(belief.is_flat)
        probs, states = smoothing.smoothed(self.collapsing, befores, last, series, scale)
        probs /= probs.sum(1, keepdims=True)
        return self._belief(last, belief), jax.vmap(self._estimate)(probs, states, terms)

    def _mixture(self, before: Collapsed, row: StepInputs, key: Array, count: int) -> tuple:
        """The regimes' probabilities in a row, and its distribution."""
        logs, source, equations = self.collapsing.sources(before, row)
        mean, cov, *_ = self._whole(gaussians.predicted(source, equations))
        loading, weights = equations.loading, jnp.exp(logs) / jnp.exp(logs).sum()
        mean = equations.intercept + lanes.applied(loading, mean)
        cov = equations.cov + lanes.product(lanes.product(loading, cov), lanes.transposed(loading))

        def by_part(array: Array) -> Array:
            array = jnp.broadcast_to(array, array.shape[:-3] + weights.shape)
            return jnp.moveaxis(array.reshape(*array.shape[:-3], -1), -1, 0)

        probs = weights.sum(0)[:, 0]
        if self.collapsing.method == "imm":
            probs = self.collapsing.graph.to_regimes(weights[:, 0, 0], total)
        return probs, RowMixture(by_part(weights), by_part(mean), by_part(cov), key, count)

    def _each_row(
        self, belief: KalmanBelief, rows: Rows, length: Any, key: Array, ask: Ask, count: int
    ) -> tuple[Estimate, Any]:
        _, terms, befores = self._before_each(belief, series := self._series(belief, rows, length))

        def one(item: tuple[Collapsed, StepInputs, Array]) -> tuple[Array, Any]:
            probs, mixture = self._mixture(item[0], series.row(item[1]), item[2], count)
            return probs, ask(mixture)

        keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(len(terms)))
        most = CPU_ROWS * ROW_DRAWS // count
        probs, found = map_in_batches(one, (befores, series.by_row, keys), most)
        if rows.exog is not None:
            found = jax.tree.map(partial(jax.vmap(blank_if), jnp.isnan(rows.exog).any(1)), found)
        return Estimate(probs, terms.ravel()), found

    def one_step(
        self, belief: KalmanBelief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        return self._each_row(belief, rows, length, key, ask, ROW_DRAWS)

    def moments(self, belief: KalmanBelief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        # With no values to weigh them by, a merge keeps the first two moments exactly.
        ask = Asking("moments")
        estimate, found = self._each_row(belief, future, len(future.y), key, ask, ROW_DRAWS)
        return estimate.probs, found[0], found[1]

    def summed_moments(self, belief: KalmanBelief, future: Rows, key: Array) -> tuple[Array, Array]:
        engine, belief = self._summing(belief)
        return engine.moments(belief, future, key)[1:]

    def _summing(self, belief: KalmanBelief) -> tuple["KalmanEngine", KalmanBelief]:
        """An engine whose rows are the running sums of this one's."""
        more = 0, self._typical().n_channels
        cov, wide = (jnp.pad(each, ((0, 0), more, more)) for each in (belief.cov, belief.wide))
        belief = belief.replace(mean=jnp.pad(belief.mean, ((0, 0), more)), cov=cov, wide=wide)
        assumptions = self.collapsing.assumptions._replace(diagonal=True, noisy=False)
        collapsing = Collapsing(self.collapsing.graph, self.collapsing.method, assumptions)
        system = ahead.RunningSums(self.system)
        return KalmanEngine(self.chain, system, collapsing, self.n_exog), belief

    def ahead(self, belief: KalmanBelief, future: Rows, key: Array, ask: Ask) -> Any:
        is_normal = self.collapsing.graph.states == 1
        if is_normal and not _asks_for_draws(ask):
            return self._each_row(belief, future, len(future.y), key, ask, FORECAST_PATHS)[1]
        found = super().ahead(belief, future, key, ask)
        if _asks_for_draws(ask):
            return found
        first = jax.tree.map(lambda array: array[:1], future)
        exact = self._each_row(belief, first, 1, key, ask, FORECAST_PATHS)[1]
        return jax.tree.map(lambda rest, own: rest.at[:1].set(own), found, exact)

    def summed(self, belief: KalmanBelief, future: Rows, key: Array, ask: Ask) -> Any:
        if _asks_for_draws(ask):
            return super().summed(belief, future, key, ask)
        engine, belief = self._summing(belief)
        return engine.ahead(belief, future, key, ask)

    def _paths(
        self, belief: KalmanBelief, future: Rows, key: Array, count: int, summarise: Callable
    ) -> Any:
        graph, keys = self.collapsing.graph, jax.random.split(key, 3)
        wide = matmul(belief.wide, belief.wide.mT)
        # A new series starts at its mean, as far as its start is flat.
        is_drawn = belief.started | ~belief.is_flat
        cov = belief.cov + wide * self._wide_scale(belief.is_flat) * is_drawn
        logs = jnp.where(belief.started, belief.log_probs, self._log_first(belief, future))
        states, latent = ahead.drawn(keys[0], count, jnp.exp(logs), belief.mean, cov)
        into = jnp.moveaxis(transitions_into(self.chain, future, belief.started), -1, 0)
        into = jnp.broadcast_to(into, (len(future.y), *into.shape[1:]))
        moved = graph.successors()[states, jax.random.categorical(keys[1], into[0][states])]
        rows = Future(graph, *self._equations(future), jnp.roll(into, -1, 0))
        return rows.paths(keys[2], jnp.where(belief.started, moved, states), latent, summarise)

    def simulate(
        self,
        belief: KalmanBelief,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Array, Any]:
        found = self._paths(belief, future, key, count, lambda _, y: summarise(y))
        return self.moments(belief, future, key)[0], found

    def sample(self, key: Array, future: Rows) -> tuple[Array, Array]:
        return self.sample_from(self.init(), key, future)

    def sample_from(self, belief: KalmanBelief, key: Array, future: Rows) -> tuple[Array, Array]:
        return self._paths(belief, future, key, 1, lambda regimes, y: (regimes[0], y[0]))


def _by_new_regime(axis: int, array: Array) -> Array:
    return jnp.moveaxis(array, axis, -1)[..., None, :, None]


def _first_row(series: Series) -> StepInputs:
    return series.row(jax.tree.map(lambda array: array[0], series.by_row))


def _asks_for_draws(ask: Ask) -> bool:
    """Draws of several rows must come from whole paths."""
    return getattr(ask, "question", None) == "draws"
