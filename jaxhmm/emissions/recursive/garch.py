"""Markov-switching GARCH, in the form of Haas, Mittnik and Paolella (2004)."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import einsum, is_traced
from jaxhmm.core.constraints import positive
from jaxhmm.core.coordinates import Free, built, free_of
from jaxhmm.core.estimation import FitContext, solve_information
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.paths import trainable
from jaxhmm.emissions.base import (
    REAL,
    Blueprint,
    Collapse,
    Emission,
    Follows,
    Support,
    per_channel,
    sum_observed,
    weighted_moments,
)
from jaxhmm.emissions.recursive import recurrence
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.emissions.recursive.coefficients import (
    Coefficient,
    DegreesOfFreedom,
    Leverage,
    Memory,
    Skew,
)
from jaxhmm.emissions.recursive.innovations import Each, Innovations, Rowwise, ScaledInnovations
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.units import Units

FIRST_DOF, FEWEST_DOF, MOST_DOF, MOST_SKEW = 8.0, 2.05, 500.0, 0.99
# In a fit, a shock's weight is at most the first, and `beta` leaves at least the second's share of
# what remains below 1. So float32 still tells the persistence from 1.
MOST_NEWS, LEAST_ROOM = 0.98, 1e-4
MOST_PERSISTENCE = 1 - (1 - MOST_NEWS) * LEAST_ROOM
# The imaginary rows that draw each regime towards the one-regime fit, where estimates run off.
WEAK_STRENGTH = 50.0
NARROW, CONSTANT = 1e-3, 1e-6  # squared scales, in standard units


class _Scores(NamedTuple):
    """The weighted rows' gradient and information, in a fit's coordinates."""

    gradient: dict[str, Each]
    information: Float[Array, "regimes channels fields fields"]  # in the order of sorted names
    rows: Float[Array, " regimes"]


class Garch(RecursiveEmission):
    """A variance that follows the shocks. Each regime's recursion runs all the time:

        e[t] = y[t] - mean
        h[t] = omega + (alpha + gamma * (e[t-1] < 0)) * e[t-1]**2 + beta * h[t-1]

    `h[0]` is the long-run variance, and row 0 adds no evidence. Across a missing value, the
    squared shock takes its expectation. Parameters are (K,), or (K, D) for independent channels.

    Args:
        omega: The constant of the variance.
        alpha: The weight of the last squared shock.
        beta: The weight of the last variance. `persistence` must be below 1.
        gamma: The further weight of a negative shock (Glosten, Jagannathan and Runkle 1993), at
            least `-alpha`.
        mean: The mean of a row; by default 0.
        dof: Above 2. With it the noise is Student t, scaled to a variance of 1.
        skew: Hansen's (1994) lambda, between -1 and 1. Below 0, the left tail is the longer.

    Examples:
        >>> emission = jh.Garch(omega=[0.02, 0.3], alpha=[0.05, 0.1], beta=[0.9, 0.8], dof=6)
        >>> [round(each, 2) for each in emission.long_run_variance.tolist()]
        [0.4, 3.0]
    """

    takes = frozenset({"volatility"})
    conditions_on_first_row = True

    omega: Any = parameter(positive)
    alpha: Any = parameter(Coefficient())
    beta: Any = parameter(Memory())
    gamma: Any = parameter(Leverage(), default=None)
    mean: Any = parameter(default=None)
    dof: Any = parameter(DegreesOfFreedom(), default=None)
    skew: Any = parameter(Skew(), default=None)

    def __check_init__(self) -> None:
        shape = getattr(self.omega, "shape", None)
        if not shape or len(shape) > 2 or not self.omega.size:
            raise ValueError(
                f"`omega` has shape {shape}, but must be (regimes,) or (regimes, channels)."
            )
        if self.alpha is None or self.beta is None:
            raise ValueError("`alpha` and `beta` must be numbers; to leave one out, give 0.")
        for name, value in vars(self).items():
            check_shape(name, value, "one for each of `omega`", shape, shape[:1], ())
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
    def can_sample(self) -> bool:
        return True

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
        """Each regime's variance if it lasted for ever, shaped like `omega`."""
        return self.initial_state().reshape(self.omega.shape)

    def _each(self, name: str) -> Each:
        value = getattr(self, name)
        value = jnp.zeros((), self.omega.dtype) if value is None else value
        return per_channel(value, self.n_regimes, self.n_channels)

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
        return self.state_after_gap(state, y, jnp.ones(y.shape, bool))

    def state_after_gap(self, state: Each, y: Array, seen: Array) -> Each:
        factor, term = self._recurrence(y[:, None], seen[:, None])
        return factor[..., 0] * state + term[..., 0]

    def given(self, state: Each) -> Emission:
        return ScaledInnovations(self._each("mean"), state, self._innovations())

    def _recurrence(self, y: Array, seen: Bool[Array, "channels rows"]) -> tuple[Rowwise, Rowwise]:
        """The next row's variance is this row's times the first, plus the second."""
        each = *map(self._each, ("omega", "beta", "mean")), *self._shock_weights()
        omega, beta, mean, up, down, persistence = (
            a[..., None] for a in (*each, self._persistence())
        )
        shock = y - mean
        news = (up if self.gamma is None else jnp.where(shock < 0, down, up)) * shock**2
        return jnp.where(seen, beta, persistence), omega + jnp.where(seen, news, 0)

    def _advanced(self, state: Each, row: Window) -> Each:
        return self.state_after_gap(state, row.y, row.seen)

    def _states(self, first: Each, window: Window) -> Rowwise:
        factor, term = self._recurrence(*map(recurrence.shifted, (window.y, window.seen)))
        begins = jnp.arange(term.shape[-1]) == 0 if window.begins is None else window.begins
        return recurrence.solve(
            jnp.where(begins, 0, factor), jnp.where(begins, first[..., None], term)
        )

    def _log_densities(self, states: Rowwise, window: Window) -> Rowwise:
        return self._innovations().log_density(window.y - self._each("mean")[..., None], states)

    def _table_given(self, states: Rowwise, window: Window) -> Float[Array, "regimes rows"]:
        return sum_observed(self._log_densities(states, window), window)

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
        )

    def options(self) -> dict[str, Any]:
        tails = "gaussian" if self.dof is None else "student"
        return {
            "family": tails if self.skew is None else f"skew_{tails}",
            "volatility": "garch" if self.gamma is None else "gjr",
        }

    @property
    def is_smooth(self) -> bool:
        return True

    @property
    def light_tails(self) -> np.ndarray:
        # A wild value enters the variance of the rows after it, whatever the noise is.
        return np.ones(self.n_channels, bool)

    @property
    def can_collapse(self) -> np.ndarray:
        return np.zeros(self.n_channels, bool)  # `weak_prior` holds a regime off repeated values

    def start(self, window: Window, weights: Array, draw: Array, context: FitContext) -> Self:
        # Each regime's own mean and variance, with dynamics from a wide range.
        mean, variance = weighted_moments(window, weights)
        # Regimes that have the same rows must get the same start.
        shares = weights.sum(1, keepdims=True) / weights.sum()
        luck = (np.array([1, 7, 49])[:, None, None] * draw + 13 * shares) % 1
        luck = jnp.full_like(luck, 0.5) if self.n_regimes == 1 else luck
        room = 0.003 * 100 ** luck[0]
        news = room**0.5 * (0.2 + 0.6 * luck[1])
        values = {
            "omega": jnp.maximum(room * variance, context.floor),
            "alpha": news if self.gamma is None else news / 2,
            "beta": 1 - room - news,
            "gamma": news,
            "mean": mean * luck[2],
            "dof": jnp.full_like(mean, FIRST_DOF),
            "skew": jnp.zeros_like(mean),
        }
        if self.n_regimes == 1:
            values["mean"] = mean
        found = {
            name: _reduced(jnp.broadcast_to(values[name], mean.shape), item.value, jnp.mean)
            for name, item in trainable(self).items()
        }
        return self._within_reach(self.replace(**found), context)

    def _within_reach(self, guess: Self, context: FitContext) -> Self:
        """`guess` with what is held restored, and the rest lowered if that is not stationary."""

        def held_and(share: Array) -> Any:
            found = {}
            for name, item in trainable(guess).items():
                lowered = name in ("alpha", "beta", "gamma")
                value = item.value * (_reduced(share, item.value, jnp.min) if lowered else 1)
                found[name] = jnp.where(context.is_held(name, value), getattr(self, name), value)
            return self.replace(**found)

        if not context.held.keys() & {"alpha", "beta", "gamma", "skew"}:
            return guess
        ones = jnp.ones((self.n_regimes, self.n_channels), self.omega.dtype)
        least, most = (held_and(share)._persistence() for share in (0 * ones, ones))
        return held_and(jnp.minimum(1, 0.9 * (1 - least) / jnp.maximum(most - least, 1e-9)))

    def _expanded(self) -> Self:
        return self.replace(**{name: self._each(name) for name in trainable(self)})

    def statistics(self, data: Window, weights: Array, context: FitContext) -> _Scores:
        # One pass in forward mode: each regime's rows depend on its own parameters alone.
        weights, anchor = super().statistics(data, weights, context).weights, self._expanded()
        free, each = free_of(anchor), jnp.where(data.observed, weights[:, None], 0)

        def terms(shift: Array) -> tuple[Rowwise, Rowwise]:
            own = built(
                anchor, {name: free[name] + shift[i] for i, name in enumerate(sorted(free))}
            )
            variance = own._states(own.initial_state(), data)
            return own._log_densities(variance, data), variance

        axes = jnp.eye(len(free), dtype=weights.dtype)
        (_, variance), (scores, slopes) = jax.vmap(
            lambda axis: jax.jvp(terms, (0 * axes[0],), (axis,)), out_axes=(None, -2)
        )(axes)
        weighted = scores * each[..., None, :]
        gradient = dict(zip(sorted(free), jnp.moveaxis(weighted.sum(-1), -1, 0), strict=True))
        if self.dof is not None:
            return _Scores(gradient, einsum("kdit,kdjt->kdij", weighted, scores), weights.sum(1))
        # Under Gaussian noise a few large shocks dominate the scores: take their expected square.
        weighted = slopes * (each / (2 * variance**2))[..., None, :]
        own = {"mean": jnp.sum(each / variance, -1), "skew": each.sum(-1)}
        added = jnp.stack([own.get(name, 0 * own["mean"]) for name in sorted(free)], -1)
        information = einsum("kdit,kdjt->kdij", weighted, slopes) + added[..., None] * axes
        return _Scores(gradient, information, weights.sum(1))

    def expected(self, statistics: _Scores) -> Array:
        free = free_of(self._expanded())
        return jnp.stack([slope * free[name] for name, slope in statistics.gradient.items()]).sum()

    def maximise(self, statistics: _Scores, context: FitContext) -> Self:
        return self

    def precondition(self, statistics: _Scores, gradient: Free, context: FitContext) -> Free:
        # A step of the method of scoring, in the coordinates that are neither held nor pinned.
        names, shape = sorted(gradient), (self.n_regimes, self.n_channels)
        spread = [per_channel(gradient[n], *shape) * gradient[n].size for n in names]
        slopes = jnp.stack(spread, -1) / math.prod(shape)
        moving = slopes != 0
        coupled = (moving[..., None] & moving[..., None, :]) | np.eye(len(names), dtype=bool)
        matrix = jnp.where(coupled, statistics.information, 0)
        step = solve_information(matrix, slopes[..., None], statistics.rows)[..., 0]
        return {n: _reduced(step[..., i], gradient[n], jnp.mean) for i, n in enumerate(names)}

    def bounds(self, context: FitContext) -> dict[str, tuple[Any, Any]]:
        lowest = jnp.log(context.floor)
        found = {
            "omega": (lowest if self.omega.ndim == 2 else lowest[0], math.inf),
            "alpha": (0.0, MOST_NEWS),
            "beta": (0.0, -math.log(LEAST_ROOM)),
            "gamma": (0.0, MOST_NEWS),
            "mean": (-math.inf, math.inf),
            "dof": (1 / MOST_DOF, 1 / FEWEST_DOF),
            "skew": (-MOST_SKEW, MOST_SKEW),
        }
        self._check_coordinates(context)
        if self.gamma is not None:
            least = jnp.where(context.is_held("gamma", self.gamma), -self.gamma, 0)
            found["alpha"] = jnp.maximum(least, 0), MOST_NEWS
        return {name: found[name] for name in trainable(self)}

    def _check_coordinates(self, context: FitContext) -> None:
        """Those of `gamma` and `beta` depend on other fields, so are shared only with them."""
        joint = ["alpha", "gamma", *["skew", "dof"] * (self.skew is not None)]
        joint = (
            [name for name in joint if name in trainable(self)]
            if self.gamma is not None
            else ["alpha"]
        )
        if any(getattr(self, name).shape != self.beta.shape for name in joint):
            raise ValueError(f"To be fitted, {', '.join(joint)} and beta must have one shape.")
        for name, others in (("gamma", ["alpha"]), ("beta", joint)):
            shared = context.is_shared(name, self.beta)
            for other in others:
                if (shared & ~context.is_shared(other, self.beta)).any():
                    raise InputError(
                        Option("switching"),
                        f" shares `{name}` but not `{other}`; to share it alone, give it to ",
                        Option("tied"),
                        ".",
                    )

    def _typical_square(self) -> Each:
        """The squared scale of the noise after a long run of shocks of the standard unit."""
        news = sum(self._shock_weights()) / 2
        variance = (self._each("omega") + news) / (1 - self._each("beta"))
        return variance if self.dof is None else variance * (1 - 2 / self._each("dof"))

    def collapse(self, occupancy: Array, context: FitContext) -> Collapse:
        square = self._typical_square()
        thin = occupancy < jnp.minimum(len(trainable(self)) + 2, 0.5 * occupancy.mean())
        return Collapse(thin, jnp.any(square < NARROW, 1), (square < CONSTANT) & ~context.dead)

    def weak_prior(self, window: Window, weights: Array, context: FitContext) -> Array:
        if self.n_regimes == 1:
            return jnp.zeros(self.n_channels)
        free, edge = free_of(self), jnp.zeros((self.n_regimes, self.n_channels), bool)
        for name, (lower, upper) in self.bounds(context).items():
            reached = (free[name] < lower + 1e-6) | (free[name] > upper - 1e-6)
            edge |= per_channel(reached & ~context.is_held(name, reached), *edge.shape)
        # Under heavy tails, as many other rows are needed to keep a regime off a repeated value.
        repeats = jnp.sum((self._typical_square() < NARROW) * weights.sum(1, keepdims=True), 0)
        return jnp.where(edge.any(0), jnp.maximum(WEAK_STRENGTH, repeats), 0)

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        how = Follows.SCALE if self.mean is None else Follows.CENTRE_AND_SCALE
        if self.mean is not None and self.mean.size < self.omega.size and self.n_channels > 1:
            how = Follows.NOTHING
        return np.full(self.n_channels, how), Follows.NOTHING

    def rescaled(self, y: Units, exog: Units) -> Self:
        own = self.replace(omega=self.omega / y.scale**2)
        if self.mean is None:
            return own
        return own.replace(mean=_reduced(y.of(self._each("mean")), self.mean, jnp.mean))

    def sort_keys(self) -> tuple[Array, Array, Array]:
        mean = self._each("mean")[:, 0]
        return mean, mean, self.initial_state()[:, 0]


def _reduced(values: Each, like: Array, reduction: Any) -> Array:
    """One value for each entry of a parameter, which may stand for all channels or regimes."""
    return reduction(values, tuple(range(like.ndim, 2)))
