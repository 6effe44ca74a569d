"""Markov-switching GARCH, in the form of Haas, Mittnik and Paolella (2004)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import einsum, is_traced, matmul
from jaxhmm.core.constraints import positive
from jaxhmm.core.coordinates import Free, built, free_of
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, solve_information
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.paths import trainable
from jaxhmm.emissions.base import (
    REAL,
    Blueprint,
    Emission,
    Support,
    Traits,
    per_channel,
    sum_observed,
)
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    Follows,
    SortKeys,
    Spread,
    centring,
    weighted_moments,
)
from jaxhmm.emissions.gaussian import check_exog
from jaxhmm.emissions.recursive import recurrence
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.emissions.recursive.coefficients import (
    LEAST_ROOM,
    MOST_NEWS,
    Coefficient,
    DegreesOfFreedom,
    Leverage,
    Memory,
    Skew,
)
from jaxhmm.emissions.recursive.form import VarianceForm
from jaxhmm.emissions.recursive.innovations import Each, Innovations, Rowwise, ScaledInnovations
from jaxhmm.emissions.recursive.mean import Mean, inputs_of
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units

FIRST_DOF = 8.0
LEAST_UNEXPLAINED = 1e-6  # of a channel's variance, by its lags
MOST_PERSISTENCE = 1 - (1 - MOST_NEWS) * LEAST_ROOM
# The imaginary rows that draw each regime towards the one-regime fit, where estimates run off.
WEAK_STRENGTH = 50.0
SLOPES = "ar", "exog"  # the fields with several entries for each regime and channel


class _Scores(NamedTuple):
    """The weighted rows' gradient and information, in a fit's coordinates."""

    gradient: Float[Array, "regimes channels entries"]  # in the order of `_places`
    information: Float[Array, "regimes channels entries entries"]
    rows: Float[Array, " regimes"]


class Garch(RecursiveEmission):
    """A variance that follows the shocks. Each regime's recursion runs all the time:

        e[t] = y[t] - mean - sum of ar[lag] * y[t - lag] - exog x[t]
        h[t] = omega + (alpha + gamma * (e[t-1] < 0)) * e[t-1]**2 + beta * h[t-1]

    `h[0]` is the long-run variance, and row 0 adds no evidence. Where a value, a lag or a regressor
    is missing, the squared shock takes its expectation. Parameters are (K,), or (K, D) for
    independent channels.

    Args:
        omega: The constant of the variance.
        alpha: The weight of the last squared shock.
        beta: The weight of the last variance. `persistence` must be below 1.
        gamma: The further weight of a negative shock (Glosten, Jagannathan and Runkle 1993), at
            least `-alpha`.
        mean: The mean of a row or, with lags or regressors, its intercept; by default 0.
        dof: Above 2. With it the noise is Student t, scaled to a variance of 1.
        skew: Hansen's (1994) lambda, between -1 and 1. Below 0, the left tail is the longer.
        ar: (K, p) or (K, D, p), the coefficients of each channel's own lags, lag 1 first.
        exog: (K, E) or (K, D, E), the coefficients of the regressors.

    Examples:
        >>> emission = jh.Garch(omega=[0.02, 0.3], alpha=[0.05, 0.1], beta=[0.9, 0.8], dof=6)
        >>> [round(each, 2) for each in emission.long_run_variance.tolist()]
        [0.4, 3.0]
    """

    takes = frozenset({"volatility", "order", "exog"})
    conditions_on_first_row = True

    omega: Any = parameter(positive)
    alpha: Any = parameter(Coefficient())
    beta: Any = parameter(Memory())
    gamma: Any = parameter(Leverage(), default=None)
    mean: Any = parameter(default=None)
    dof: Any = parameter(DegreesOfFreedom(), default=None)
    skew: Any = parameter(Skew(), default=None)
    ar: Any = parameter(role="lag", default=None)
    exog: Any = parameter(role="slope", default=None)

    def __check_init__(self) -> None:
        shape = getattr(self.omega, "shape", None)
        if not shape or len(shape) > 2 or not self.omega.size:
            raise ValueError(
                f"`omega` has shape {shape}, but must be (regimes,) or (regimes, channels)."
            )
        if self.alpha is None or self.beta is None:
            raise ValueError("`alpha` and `beta` must be numbers; to leave one out, give 0.")
        for name, value in vars(self).items():
            if name not in SLOPES:
                check_shape(name, value, "one for each of `omega`", shape, shape[:1], ())
        if self.ar is not None:
            order = self.ar.shape[-1] if self.ar.ndim > 1 else 1
            shapes = (*shape, order), (self.n_regimes, self.n_channels, order)
            check_shape("ar", self.ar, "each channel's own lags in each regime", *shapes)
        check_exog(self.exog, self.n_regimes, self.n_channels)
        if is_traced(self):
            return
        Skew().check("skew", np.asarray(0 if self.skew is None else self.skew))
        if self.dof is not None:
            DegreesOfFreedom().check("dof", np.asarray(self.dof))
        with jax.ensure_compile_time_eval():
            up, down = map(np.asarray, self._shock_weights())
            persistence = np.asarray(self._persistence())
        if (down < 0).any() and (up >= 0).all():
            raise ValueError("`alpha + gamma` must not be negative, or a variance could be.")
        if (persistence >= 1).any():
            raise ValueError(
                f"Regime {persistence.max(1).argmax()} has a persistence of "
                f"{persistence.max():.6g}, so no long-run variance; "
                f"`alpha{' + gamma / 2' * (self.gamma is not None)} + beta` must be below 1."
            )

    @property
    def n_regimes(self) -> int:
        return self.omega.shape[0]

    @property
    def n_channels(self) -> int:
        return (*self.omega.shape, 1)[1]

    @property
    def order(self) -> int:
        return 0 if self.ar is None else self.ar.shape[-1]

    @property
    def n_exog(self) -> int:
        return 0 if self.exog is None else self.exog.shape[-1]

    @property
    def support(self) -> tuple[Support, ...]:
        return (REAL,) * self.n_channels

    @property
    def persistence(self) -> Array:
        """`alpha + gamma / 2 + beta`, shaped like `omega`. With `skew`, the half is the share of
        the noise's variance that its negative values give."""
        return self._persistence().reshape(self.omega.shape)

    @property
    def long_run_variance(self) -> Array:
        """Each regime's variance of the shocks if it lasted for ever, shaped like `omega`."""
        return self.initial_state().reshape(self.omega.shape)

    def _each(self, name: str) -> Each:
        """A field for each regime and channel. Those of `SLOPES` keep their last axis."""
        value, shape = getattr(self, name), (self.n_regimes, self.n_channels)
        if name in SLOPES:
            value = jnp.zeros((*shape, 0), self.omega.dtype) if value is None else value
            return value.reshape(*shape, value.shape[-1])
        value = jnp.zeros((), self.omega.dtype) if value is None else value
        return per_channel(value, *shape)

    def _mean(self) -> Mean:
        return Mean(*map(self._each, ("mean", *SLOPES)))

    def _innovations(self) -> Innovations:
        dof, skew = (None if getattr(self, n) is None else self._each(n) for n in ("dof", "skew"))
        return Innovations(dof, skew)

    def _shock_weights(self) -> tuple[Each, Each]:
        """Of a positive squared shock, and of a negative one."""
        return self._each("alpha"), self._each("alpha") + self._each("gamma")

    def _persistence(self) -> Each:
        leverage = 0 if self.gamma is None else self._each("gamma") * self._innovations().downside()
        return self._each("alpha") + leverage + self._each("beta")

    def initial_state(self) -> Each:
        room = 1 - self._persistence()
        return self._each("omega") / jnp.where(room > 0, room, jnp.nan)

    def next_state(self, state: Each, y: Array, exog: Array) -> Each:
        if self.order:
            raise ValueError("`next_state` is given no lags, so it cannot find this row's shock.")
        return self._stepped(state, y - self._mean().at(y[:0], exog), jnp.ones(y.shape, bool))

    def state_after_gap(self, state: Each, y: Array, seen: Array) -> Each:
        # It is given no lags or regressors, without which no shock is known.
        known = seen & (not self.order and not self.n_exog)
        return self._stepped(state, y - self._each("mean"), known)

    def _stepped(self, state: Each, shock: Each, known: Bool[Array, " channels"]) -> Each:
        factor, term = self._recurrence(shock[..., None], known[:, None])
        return factor[..., 0] * state + term[..., 0]

    def given(self, state: Each) -> Emission:
        return ScaledInnovations(self._mean(), state, self._innovations())

    def _recurrence(
        self, shock: Rowwise, known: Bool[Array, "channels rows"]
    ) -> tuple[Rowwise, Rowwise]:
        """The next row's variance is this row's times the first, plus the second."""
        each = *map(self._each, ("omega", "beta")), *self._shock_weights()
        omega, beta, up, down, persistence = (a[..., None] for a in (*each, self._persistence()))
        news = (up if self.gamma is None else jnp.where(shock < 0, down, up)) * shock**2
        return jnp.where(known, beta, persistence), omega + jnp.where(known, news, 0)

    def _advanced(self, state: Each, row: Window) -> Each:
        return self._stepped(state, row.y - self._mean().at(row.lags, row.exog), self._known(row))

    def _known(self, window: Window) -> Bool[Array, "channels ..."]:
        """The values whose shocks can be worked out."""
        assert window.has_inputs is not None
        return window.seen & window.has_inputs if self.order or self.n_exog else window.seen

    def _states(self, first: Each, window: Window) -> Rowwise:
        y, lags, exog, known = map(recurrence.shifted, (*window[:3], self._known(window)))
        factor, term = self._recurrence(y - self._mean().of(lags, exog), known)
        begins = jnp.arange(term.shape[-1]) == 0 if window.begins is None else window.begins
        return recurrence.solve(
            jnp.where(begins, 0, factor), jnp.where(begins, first[..., None], term)
        )

    def _log_densities(self, states: Rowwise, window: Window) -> Rowwise:
        return self._innovations().log_density(self._mean().shocks(window), states)

    def _table_given(self, states: Rowwise, window: Window) -> Float[Array, "regimes rows"]:
        return sum_observed(self._log_densities(states, window), window)

    def _variance_form(self) -> VarianceForm:
        has_means = any(np.ndim(getattr(self, name)) for name in ("mean", *SLOPES))
        return VarianceForm(
            mean=self._mean(),
            **{name: self._each(name) for name in ("omega", "alpha", "beta", "gamma")},
            downside=jnp.broadcast_to(self._innovations().downside(), self._each("omega").shape),
            long_run=self.initial_state(),
            signs_differ=self.gamma is not None and self.n_regimes > 1 and has_means,
            atoms=(),
        )

    def noise(self) -> Float[Array, " channels"]:
        return jnp.sqrt(self.initial_state()).max(0)

    def refreshed(self) -> Self:
        """The nearest stationary model with no negative weight, for optimisers."""
        own = self
        if own.gamma is not None:
            least = -own._each("alpha")
            own = own.replace(gamma=jnp.maximum(own.gamma, _reduced(least, own.gamma, jnp.max)))
        shrink = MOST_PERSISTENCE / jnp.maximum(own._persistence(), MOST_PERSISTENCE)
        names = [name for name in ("alpha", "beta", "gamma") if getattr(own, name) is not None]
        least = min((getattr(own, name) for name in names), key=jnp.ndim)
        shrink = _reduced(shrink, least, jnp.min)
        return own.replace(**{name: (getattr(own, name).T * shrink.T).T for name in names})

    # What a fit uses.

    @classmethod
    def template(cls, blueprint: Blueprint) -> Self:
        def full(value: float, wanted: bool = True) -> np.ndarray | None:
            return np.full(blueprint.shape, value) if wanted else None

        family = blueprint.family
        return cls(
            *(full(0.05), full(0.05), full(0.85), full(0.0, blueprint.volatility == "gjr")),
            *(
                full(0.0),
                full(FIRST_DOF, family != "gaussian"),
                full(0.0, family == "skew_student"),
            ),
            ar=np.zeros((*blueprint.shape, blueprint.order)) if blueprint.order else None,
            exog=blueprint.exog(blueprint.shape),
        )

    @property
    def traits(self) -> Traits:
        tails = "gaussian" if self.dof is None else "student"
        family = tails if self.skew is None else f"skew_{tails}"
        return Traits(
            can_sample=True,
            smooth=True,
            linear=False,
            # A wild value enters the variance of the rows after it, whatever the noise is.
            light_tails=np.ones(self.n_channels, bool),
            can_collapse=np.ones(self.n_channels, bool),
            covariances={},
            options={"family": family, "volatility": "garch" if self.gamma is None else "gjr"},
        )

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return _GarchEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in super().summary_lines(names):
            if line.path == "ar":
                _, of, channel = line.label.partition(" of ")
                line = line._replace(label=f"lag {line.entry[-1] + 1}{of}{channel}")
            yield line


class _GarchEstimator(EmissionEstimator):
    """There is no M-step: the statistics are the scores, for the method of scoring."""

    block: Garch

    def start(self, window: Window, weights: Array, draw: Array) -> Garch:
        # Each regime's own mean and variance, with dynamics from a wide range.
        block = self._regressed(window, weights)
        slopes = block._mean()._replace(intercept=jnp.zeros((1, 1), weights.dtype))
        mean, variance = weighted_moments(window._replace(y=slopes.shocks(window)[0]), weights)
        # Regimes that have the same rows must get the same start.
        shares = weights.sum(1, keepdims=True) / weights.sum()
        luck = (np.array([1, 7, 49])[:, None, None] * draw + 13 * shares) % 1
        luck = jnp.full_like(luck, 0.5) if block.n_regimes == 1 else luck
        room = 0.003 * 100 ** luck[0]
        news = room**0.5 * (0.2 + 0.6 * luck[1])
        values = {
            "omega": jnp.maximum(room * variance, self.context.floor),
            "alpha": news if block.gamma is None else news / 2,
            "beta": 1 - room - news,
            "gamma": news,
            "mean": mean * luck[2],
            "dof": jnp.full_like(mean, FIRST_DOF),
            "skew": jnp.zeros_like(mean),
        }
        if block.n_regimes == 1:
            values["mean"] = mean
        found = {
            name: _reduced(jnp.broadcast_to(values[name], mean.shape), item.value, jnp.mean)
            for name, item in trainable(block).items()
            if name not in SLOPES
        }
        return self._within_reach(block.replace(**found))

    def _regressed(self, window: Window, weights: Array) -> Garch:
        """The block with the slopes of least squares on all the rows, in every regime."""
        block = self.block
        if not (block.order or block.n_exog):
            return block
        inputs, each = inputs_of(window), window.observed * weights.sum(0)
        weighted = inputs * each[:, None]
        gram = einsum("dit,djt->dij", weighted, inputs)
        cross = einsum("dit,dt->di", weighted, window.y)
        found = solve_information(gram[None], cross[None, ..., None], weights.sum()[None])[..., 0]
        parts = jnp.split(jnp.repeat(found[..., 1:], block.n_regimes, 0), [block.order], -1)
        return block.replace(**self._shaped(dict(zip(SLOPES, parts, strict=True))))

    def _shaped(self, values: dict[str, Array]) -> dict[str, Array]:
        """From the shapes of `_each` to those of the block's own fields, as far as it has them."""
        return {
            name: value.reshape(like.shape) if name in SLOPES else _reduced(value, like, jnp.mean)
            for name, value in values.items()
            if (like := getattr(self.block, name)) is not None
        }

    def _within_reach(self, guess: Garch) -> Garch:
        """`guess` with what is held restored, and the rest lowered if that is not stationary."""

        block = self.block

        def held_and(share: Array) -> Any:
            found = {}
            for name, item in trainable(guess).items():
                lowered = name in ("alpha", "beta", "gamma")
                value = item.value * (_reduced(share, item.value, jnp.min) if lowered else 1)
                held = self.context.is_held(name, value)
                found[name] = jnp.where(held, getattr(block, name), value)
            return block.replace(**found)

        if not self.context.held.keys() & {"alpha", "beta", "gamma", "skew"}:
            return guess
        ones = jnp.ones((block.n_regimes, block.n_channels), block.omega.dtype)
        least, most = (held_and(share)._persistence() for share in (0 * ones, ones))
        return held_and(jnp.minimum(1, 0.9 * (1 - least) / jnp.maximum(most - least, 1e-9)))

    def _expanded(self) -> Garch:
        block = self.block
        return block.replace(**{name: block._each(name) for name in trainable(block)})

    def _places(self) -> dict[str, Any]:
        """Where each field lies among the entries of one regime and channel."""
        places: dict[str, Any] = {}
        count = 0
        for name, item in sorted(trainable(self.block).items()):
            size = item.value.shape[-1] if name in SLOPES else 1
            places[name] = slice(count, count + size) if name in SLOPES else count
            count += size
        return places

    def _joined(self, values: Free) -> Float[Array, "regimes channels entries"]:
        """Fields in the shapes of `_each`, in the order of `_places`."""
        return jnp.concatenate([jnp.atleast_3d(values[name]) for name in self._places()], -1)

    def statistics(self, data: Window, weights: Array) -> _Scores:
        # One pass in forward mode: each regime's rows depend on its own parameters alone.
        weights, anchor = self.with_prior(data, weights).weights, self._expanded()
        free, each = free_of(anchor), jnp.where(data.observed, weights[:, None], 0)
        places, entries = self._places(), np.arange(self._joined(free).shape[-1])

        def terms(shift: Array) -> tuple[Rowwise, Rowwise]:
            own = built(anchor, {name: free[name] + shift[at] for name, at in places.items()})
            variance = own._states(own.initial_state(), data)
            return own._log_densities(variance, data), variance

        axes = jnp.eye(len(entries), dtype=weights.dtype)
        (_, variance), (scores, slopes) = jax.vmap(
            lambda axis: jax.jvp(terms, (0 * axes[0],), (axis,)), out_axes=(None, -2)
        )(axes)
        weighted = scores * each[..., None, :]
        gradient = weighted.sum(-1)
        if self.block.dof is not None:
            return _Scores(gradient, einsum("kdit,kdjt->kdij", weighted, scores), weights.sum(1))
        # Under Gaussian noise a few large shocks dominate the scores: take their expected square.
        weighted = slopes * (each / (2 * variance**2))[..., None, :]
        information = einsum("kdit,kdjt->kdij", weighted, slopes)
        if "skew" in places:
            information = information.at[..., places["skew"], places["skew"]].add(each.sum(-1))
        if of_mean := [entries[places[name]] for name in ("mean", *SLOPES) if name in places]:
            inputs, at = inputs_of(data)[:, int("mean" not in places) :], np.hstack(of_mean)
            gram = einsum("kdit,djt->kdij", inputs * (each / variance)[..., None, :], inputs)
            information = information.at[..., at[:, None], at].add(gram)
        return _Scores(gradient, information, weights.sum(1))

    def expected(self, statistics: _Scores) -> Array:
        return jnp.sum(statistics.gradient * self._joined(free_of(self._expanded())))

    def precondition(self, statistics: _Scores, gradient: Free) -> Free:
        # A step of the method of scoring, in the coordinates that are neither held nor pinned.
        spread = {name: self.block.replace(**gradient)._each(name) for name in gradient}
        slopes = self._joined({n: a * gradient[n].size / max(a.size, 1) for n, a in spread.items()})
        moving = slopes != 0
        coupled = (moving[..., None] & moving[..., None, :]) | np.eye(slopes.shape[-1], dtype=bool)
        matrix = jnp.where(coupled, statistics.information, 0)
        step = solve_information(matrix, slopes[..., None], statistics.rows)[..., 0]
        return self._shaped({name: step[..., at] for name, at in self._places().items()})

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        block = self.block
        self._check_coordinates()
        lowest = jnp.log(self.context.floor)
        found = {"omega": (lowest if block.omega.ndim == 2 else lowest[0], math.inf)}
        if block.gamma is not None:
            least = jnp.where(self.context.is_held("gamma", block.gamma), -block.gamma, 0)
            found["alpha"] = jnp.maximum(least, 0), MOST_NEWS
        return super().bounds() | found

    def _check_coordinates(self) -> None:
        """Those of `gamma` and `beta` depend on other fields, so are shared only with them."""
        block = self.block
        joint = ["alpha", "gamma", *["skew", "dof"] * (block.skew is not None)]
        joint = (
            [name for name in joint if name in trainable(block)]
            if block.gamma is not None
            else ["alpha"]
        )
        if any(getattr(block, name).shape != block.beta.shape for name in joint):
            raise ValueError(f"To be fitted, {', '.join(joint)} and beta must have one shape.")
        for name, others in (("gamma", ["alpha"]), ("beta", joint)):
            shared = self.context.is_shared(name, block.beta)
            for other in others:
                if (shared & ~self.context.is_shared(other, block.beta)).any():
                    raise InputError(
                        Option("switching"),
                        f" shares `{name}` but not `{other}`; to share it alone, give it to ",
                        Option("tied"),
                        ".",
                    )

    def _typical_square(self) -> Each:
        """The squared scale of the noise after a long run of shocks of the standard unit."""
        block = self.block
        news = sum(block._shock_weights()) / 2
        # Beside a series that its lags all but predict, the shocks are far below that unit.
        unexplained = (1 - block._each("ar").sum(-1) ** 2).max(0).clip(LEAST_UNEXPLAINED)
        variance = (block._each("omega") / unexplained + news) / (1 - block._each("beta"))
        return variance if block.dof is None else variance * (1 - 2 / block._each("dof"))

    def spreads(self) -> list[Spread]:
        channels, variance = np.arange(self.block.n_channels), self._typical_square()[:, None]
        return [Spread(channels, len(trainable(self.block)), variance=variance, is_recursive=True)]

    def weak_prior(self, window: Window, weights: Array) -> Array:
        block = self.block
        if block.n_regimes == 1:
            return jnp.zeros(block.n_channels)
        free, edge = free_of(block), jnp.zeros((block.n_regimes, block.n_channels), bool)
        for name, (lower, upper) in self.bounds().items():
            reached = (free[name] < lower + 1e-6) | (free[name] > upper - 1e-6)
            edge |= per_channel(reached & ~self.context.is_held(name, reached), *edge.shape)
        # A regime that is always on an atom has no use for its variance.
        has_values = matmul(weights, window.observed.T.astype(weights.dtype)) > 0.5
        return WEAK_STRENGTH * jnp.any(edge & has_values, 0)

    def follows(self) -> tuple[np.ndarray, int]:
        block = self.block
        how = Follows.SCALE if block.mean is None else Follows.CENTRE_AND_SCALE
        is_common = block.mean is not None and block.mean.size < block.omega.size
        if block.order or block.n_exog:
            how = Follows.SCALE if is_common else min(how, centring(self.context, "mean"))
        exog = how if block.n_exog else Follows.NOTHING
        if is_common and block.n_channels > 1:
            how = Follows.NOTHING
        return np.full(block.n_channels, how), exog

    def rescaled(self, y: Units, exog: Units) -> Garch:
        block = self.block
        mean = dict(zip(("mean", *SLOPES), block._mean().rescaled(y, exog), strict=True))
        return block.replace(omega=block.omega / y.scale**2, **self._shaped(mean))

    def sort_keys_on(self, window: Window, weights: Array) -> SortKeys:
        # Not the long-run variance, which near a unit root is far from any that the rows show.
        mean = self.block._mean()
        squares = jax.vmap(lambda own, shocks: weighted_moments(window._replace(y=shocks), own)[0])(
            weights[:, None], mean.shocks(window) ** 2
        )
        level, variance = mean.intercept[:, 0], squares[:, 0, 0]
        # Regimes of volatility are told apart by their means only where the noise cannot hide them.
        apart = jnp.where(jnp.ptp(level) ** 2 > variance.mean(), level, 0)
        if self.block.order or self.block.n_exog:
            level = super().sort_keys_on(window, weights)[0]
        return level, apart, variance


def _reduced(values: Each, like: Array, reduction: Any) -> Array:
    """One value for each entry of a parameter, which may stand for all channels or regimes."""
    return reduction(values, tuple(range(like.ndim, 2)))
