"""What counts and symbols share: a generalised linear model for each regime and channel.

Without regressors the statistics are two matrix products and the M-step is exact. With them the
M-step is one damped step of Newton's method.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, float_dtype, matmul
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FEWEST_EVENTS
from jaxhmm.core.paths import Masks
from jaxhmm.emissions.base import Emission, sum_observed
from jaxhmm.emissions.conjugate import DirichletShares
from jaxhmm.emissions.estimator import (
    EmissionEstimator,
    centring,
)
from jaxhmm.emissions.gaussian import check_exog
from jaxhmm.emissions.linear.restricted import restricted_solve
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.units import Units

WEAK_EVENTS = 0.1  # imaginary ones of each outcome in each regime
MOST_COUPLED = 64  # coefficients of one channel that are solved for together
TINY = 1e-10

# A count or a flag has one outcome, and a categorical channel has one for each symbol.
ByOutcome = Float[Array, "regimes channels outcomes"]
ByRow = Float[Array, "regimes channels outcomes rows"]


class EventSums(NamedTuple):
    """The statistics. Coefficients are a level and then the slopes."""

    gradient: Float[Array, "regimes channels outcomes coefficients"]
    rows: Float[Array, "regimes channels 1"]
    events: ByOutcome | None = None  # without regressors
    information: Float[Array, "regimes systems size size"] | None = None  # with them
    extra: Any = None  # what a family needs for its other parameters


class ImaginaryRows(NamedTuple):
    """The prior, as an amount for each observed row."""

    weight: Float[Array, "channels 1 1"]  # on the row itself
    rows: Float[Array, "channels 1 1"]  # that have its regressors, but do not depend on them
    events: Float[Array, "channels outcomes 1"]  # in those


class DiscreteRegression(Emission):
    """Independent channels whose level, on the scale of a link, is linear in the regressors."""

    takes = frozenset({"exog"})
    _level: ClassVar[str]  # the field's name

    @abc.abstractmethod
    def _terms(self, window: Window) -> Float[Array, "regimes channels rows"]:
        """Each channel's log-probability."""

    @abc.abstractmethod
    def _events(self, y: Float[Array, "channels rows"]) -> Float[Array, "channels outcomes rows"]:
        """How often each outcome occurs in each row."""

    # The defaults are those of counts, with a log link.

    def _link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def _means(self, links: ByRow) -> ByRow:
        return jnp.exp(links)

    def _cumulant(self, links: ByRow) -> Float[Array, "regimes channels 1 rows"]:
        return jnp.exp(links)

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.n_regimes, self.n_channels, 1

    @property
    def n_channels(self) -> int:
        return (*getattr(self, self._level).shape, 1)[1]

    @property
    def n_exog(self) -> int:
        return 0 if self._exog is None else (1, *self._exog.shape)[-1]

    @property
    def _exog(self) -> Any:
        return vars(self)["exog"]

    def _check_shapes(self) -> None:
        level = getattr(self, self._level)
        if level.ndim not in (1, 2) or not level.size:
            raise ValueError(
                f"`{self._level}` has shape {level.shape}, but must be (K,) or (K, D)."
            )
        check_exog(self._exog, self.n_regimes, self.n_channels)

    @property
    def _levels(self) -> ByOutcome:
        return getattr(self, self._level).reshape(self._shape)

    def _links(self, exog: Float[Array, "regressors rows"]) -> ByRow:
        """Without regressors, one row stands for all."""
        links = self._link(self._levels)[..., None]
        return links if self._exog is None else links + self._effects(exog)

    def _effects(self, exog: Float[Array, "regressors rows"]) -> ByRow:
        return einsum("kdve,et->kdvt", self._exog.reshape(*self._shape, -1), exog)

    def _row_means(self, exog: Float[Array, "regressors rows"]) -> ByRow:
        return self._levels[..., None] if self._exog is None else self._means(self._links(exog))

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return sum_observed(self._terms(window), window)


class RegressionEstimator(EmissionEstimator):
    """It takes weights of (regimes, rows), or of (regimes, channels, rows)."""

    block: DiscreteRegression

    # The defaults are those of counts, with a log link.

    def _highest(self, dtype: np.dtype) -> Any:
        """Of a mean whose link is finite."""
        return jnp.finfo(dtype).max ** 0.9

    def _variances(self, means: Array) -> Array:
        return means

    def _discount(self, means: ByRow) -> Array | float:
        """What a row is worth, if its variance exceeds `_variances`."""
        return 1.0

    def _trials(self, events: ByRow, rows: Array) -> Array:
        """The weight that goes with `events`, of which impossible ones have been dropped."""
        return rows

    def _topped_up(self, frequency: Array, strength: Array) -> tuple[Array, Array]:
        """The events, and the rows, that a prior needs beyond its own to hold rare outcomes."""
        return lacking(frequency, strength, WEAK_EVENTS), jnp.zeros_like(strength)

    def _weak_strength(self, frequency: Float[Array, "channels outcomes"]) -> Array:
        """The imaginary rows that give each outcome `WEAK_EVENTS`."""
        return WEAK_EVENTS / jnp.maximum(frequency[:, 0], WEAK_EVENTS)

    def _packed(self, level: Any, slopes: Any, xp: Any = jnp) -> Any:
        """(regimes, channels, outcomes, coefficients)."""
        parts = [level] + [slopes] * (self.block._exog is not None)
        return xp.concatenate([part.reshape(*self.block._shape, -1) for part in parts], -1)

    def _unpacked(self, packed: Array) -> Free:
        block = self.block
        found = {block._level: packed[..., 0].reshape(getattr(block, block._level).shape)}
        if block._exog is not None:
            found["exog"] = packed[..., 1:].reshape(block._exog.shape)
        return found

    def _coefficients(self) -> Array:
        block = self.block
        return self._packed(block._link(block._levels), block._exog)

    def _mask(self, of: Callable[[str, Array], np.ndarray]) -> np.ndarray:
        block = self.block
        slopes = None if block._exog is None else of("exog", block._exog)
        return self._packed(of(block._level, getattr(block, block._level)), slopes, np)

    def _with(self, levels: ByOutcome, slopes: Array | None) -> Any:
        # An estimate never becomes an exact 0 or 1, which nothing could undo.
        block = self.block
        constraint = type(block).__dataclass_fields__[block._level].metadata["constraint"]
        old = getattr(block, block._level)
        free = constraint.unconstrain(jnp.maximum(levels.reshape(old.shape), 1e-13))
        return block.replace(**{block._level: constraint.constrain(free, old, False)}, exog=slopes)

    @property
    def _possible(self) -> Array:
        """(regimes, channels, outcomes, 1): all but the exact zeros and ones."""
        return jnp.isfinite(self.block._link(self.block._levels))[..., None]

    def _sums(self, window: Window, weights: Array) -> tuple[ByOutcome, Array]:
        """The weighted events, and the weighted rows."""
        events = jnp.where(window.observed[:, None], self.block._events(window.y), 0)
        both = jnp.concatenate([events, window.observed[:, None].astype(events.dtype)], 1)
        sums = einsum("kt,dvt->kdv" if weights.ndim == 2 else "kdt,dvt->kdv", weights, both)
        return sums[..., :-1], sums[..., -1:]

    def _frequencies(self, window: Window) -> tuple[Float[Array, "channels outcomes"], Array]:
        """Of all the rows; and how many rows those are, (channels, 1)."""
        events, rows = sum_over_rows(self._sums, window, jnp.ones_like(window.y[:1]))
        return events[0] / (rows[0] + TINY), rows[0] + TINY

    def _imaginary(self, window: Window) -> ImaginaryRows:
        """The sample's own rows, but for less than one that ignores the regressors.

        That one holds data which are wholly separated.
        """
        frequency, count = self._frequencies(window)
        strength = jnp.broadcast_to(self.context.strength, self.block.n_channels)[:, None]
        flat, (events, rows) = strength / (1 + strength), self._topped_up(frequency, strength)
        amounts = strength - flat, flat + rows, flat * frequency + events
        return ImaginaryRows(*((amount / count)[..., None] for amount in amounts))

    def _amounts(
        self, window: Window, weights: Array, prior: ImaginaryRows | None, discount: Any = 1.0
    ) -> tuple[ByRow, Array]:
        """The events and the trials in each row or, without regressors, in all rows together.

        With a `prior`, `weights` end in a row of ones.
        """
        if self.block._exog is None:
            events, rows = (sums[..., None] for sums in self._sums(window, weights))
        else:
            each = weights[:, None] if weights.ndim == 2 else weights
            rows = (each * window.observed)[:, :, None]
            events = rows * self.block._events(window.y)
        if prior is None:
            events, rows = discount * events, discount * rows
        else:
            events = discount * (events[:-1] + prior.weight * events[-1]) + prior.events * rows[-1]
            rows = discount * (rows[:-1] + prior.weight * rows[-1]) + prior.rows * rows[-1]
        events = jnp.where(self._possible, events, 0)
        return events, self._trials(events, rows)

    @property
    def _is_coupled(self) -> bool:
        """Whether the outcomes of a channel make one system. Apart, their steps are shorter."""
        return 1 < self.block._shape[2] <= MOST_COUPLED // (1 + self.block.n_exog)

    def _information(self, means: ByRow, rows: Array, inputs: Array) -> Array:
        (regimes, _, outcomes), size = self.block._shape, len(inputs)
        if self._is_coupled:
            curvature = means[:, :, :, None] * (jnp.eye(outcomes)[..., None] - means[:, :, None])
            curvature *= rows[:, :, None]
        else:
            outcomes, curvature = 1, rows * self._variances(means)
        curvature = curvature.reshape(-1, inputs.shape[1])
        if len(curvature) > size:
            found = einsum("ct,ijt->cij", curvature, inputs[:, None] * inputs)
        else:
            found = einsum("cit,jt->cij", curvature[:, None] * inputs, inputs)
        found = found.reshape(regimes, -1, outcomes, outcomes, size, size)
        if self._is_coupled:
            # A common change of the levels has no effect; give it a curvature all the same.
            expected = jnp.sum(rows * means, -1)
            pairs = expected[..., None] * expected[:, :, None]
            found = found.at[..., 0, 0].add(pairs / (rows.sum(-1)[..., None] + TINY))
        return found.swapaxes(3, 4).reshape(regimes, -1, outcomes * size, outcomes * size)

    def statistics(self, data: Window, weights: Array) -> EventSums:
        prior = None if self.context.strength is None else self._imaginary(data)
        if prior is not None:
            weights = jnp.concatenate([weights, jnp.ones_like(weights[:1])])

        def part(window: Window, weights: Array) -> EventSums:
            means = self.block._row_means(window.exog)
            events, rows = self._amounts(window, weights, prior, self._discount(means))
            scores = events - rows * means
            if prior is None and means.dtype == jnp.float32:
                scores = self._careful_scores(window, weights, events, scores)
            scores = jnp.where(self._possible, scores, 0)
            extra = self._extra(window, weights, prior)
            if self.block._exog is None:
                return EventSums(scores, rows[..., 0], events[..., 0], extra=extra)
            inputs = _inputs(window)
            information = self._information(means, rows, inputs)
            return EventSums(matmul(scores, inputs.T), rows.sum(-1), None, information, extra)

        return sum_over_rows(part, data, weights)

    def _careful_scores(self, window: Window, weights: Array, events: ByRow, plain: ByRow) -> ByRow:
        """The events less those expected, in another form if the `plain` difference can cancel."""
        return plain

    def _extra(self, window: Window, weights: Array, prior: ImaginaryRows | None) -> Any:
        return None

    def expected(self, statistics: EventSums) -> Array:
        return jnp.sum(statistics.gradient * jnp.where(self._possible, self._coefficients(), 0))

    def log_prior(self, data: Window) -> Array:
        return self._log_imaginary(data, self._imaginary(data))

    def _log_imaginary(self, data: Window, prior: ImaginaryRows) -> Array:
        def part(window: Window, once: Array) -> Array:
            events, rows = self._amounts(window, jnp.concatenate([0 * once, once]), prior)
            links = self.block._links(window.exog)
            cumulant = self.block._cumulant(links)
            rest = rows * jnp.where(jnp.isfinite(cumulant), cumulant, 0)
            return jnp.sum(events * jnp.where(self._possible, links, 0)) - rest.sum()

        return sum_over_rows(part, data, jnp.ones_like(data.y[:1]))

    @property
    def uses_em(self) -> bool:
        return True

    def _solved(self, sums: EventSums, right: Array) -> Array:
        """The inverse information times `right`, which is (regimes, systems, size, columns)."""
        assert sums.information is not None
        restrictions = self.context.is_held, self.context.is_shared
        masks = (self._mask(of).reshape(right.shape[:3]) for of in restrictions)
        return restricted_solve(sums.information, right, sums.rows.max((1, 2)), *masks)

    def _newton(self, sums: EventSums, gradient: Array) -> Array:
        assert sums.information is not None
        right = gradient.reshape(*sums.information.shape[:3], 1)
        return self._solved(sums, right)

    def _diagonal_blocks(self, matrix: Array) -> Float[Array, "regimes channels outcomes _ _"]:
        size = 1 + self.block.n_exog
        blocks = matrix.reshape(*matrix.shape[:2], *(matrix.shape[-1] // size, size) * 2)
        return einsum("ksvivj->ksvij", blocks).reshape(*self.block._shape, size, size)

    def maximise(self, statistics: EventSums) -> Any:
        block = self.block
        gradient, rows, events, information, _ = statistics
        if information is None:
            assert events is not None
            rows = jnp.broadcast_to(rows, events.shape)
            events, rows = (self.context.pooled(block._level, sums) for sums in (events, rows))
            return self._with((events + TINY * block._levels) / (rows + TINY), None)
        step = self._newton(statistics, gradient).reshape(gradient.shape)
        # The root mean square change of each link. Its log1p is the exact step of a lone rate.
        own = self._diagonal_blocks(information)
        squares = jnp.abs(einsum("...i,...ij,...j->...", step, own, step))
        size = jnp.sqrt(squares / (own[..., 0, 0] + TINY))[..., None] + TINY
        moved = self._coefficients() + step * jnp.minimum(1, (0.1 + jnp.log1p(size)) / size)
        return self._with(block._means(moved[..., :1])[..., 0], self._unpacked(moved)["exog"])

    def precondition(self, statistics: EventSums, gradient: Free) -> Free:
        block, rows = self.block, statistics.rows
        packed = self._packed(gradient[block._level], gradient.get("exog"))
        if statistics.events is None:
            return self._unpacked(self._newton(statistics, packed).reshape(packed.shape))
        # The mean of seen and expected keeps a step short where those differ by a large factor.
        both = self._variances(block._levels) + self._variances(statistics.events / (rows + TINY))
        return self._unpacked(packed / (rows * both / 2 + 1e-8)[..., None])

    def start(self, window: Window, weights: Array, draw: Array) -> Any:
        block = self.block
        events, rows = sum_over_rows(self._sums, window, weights)
        frequency = (events.sum(0) + 0.5 / block._shape[2]) / (rows.sum(0) + 1)
        links = block._link((events + frequency) / (rows + 1))
        fresh = self._packed(links, None if block._exog is None else jnp.zeros_like(block._exog))
        kept = self._mask(self.context.is_held) | ~self._possible
        moved = jnp.where(kept, self._coefficients(), fresh)
        return self._with(block._means(moved[..., :1])[..., 0], self._unpacked(moved).get("exog"))

    def weak_prior(self, window: Window, weights: Array) -> Array:
        block, context = self.block, self.context
        sums = type(self)(block, context._replace(strength=None)).statistics(window, weights)
        if block._exog is None:
            rows = context.pooled(block._level, jnp.broadcast_to(sums.rows, block._shape))
            rare = rows * self._variances(block._levels) < FEWEST_EVENTS
            off = (rare[..., None] & self._possible & ~self._mask(context.is_held)).any()
            if block.n_channels == 1:  # where each value is a regime, no later row is impossible
                has_regime = (jnp.ptp(block._levels, 0) > 0.5) | ~self._possible.any((0, 3))
                off &= ~(rare.all() & has_regime.all())
        else:
            off = self._is_separated(window, weights, sums)
        # All channels are held alike, or the next search would find another that runs off.
        return off * self._weak_strength(self._frequencies(window)[0]) * (1 + block.n_exog)

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        return {} if self.block.n_exog else super().on_boundary(occupancy)

    def _dirichlet(self, count: Callable[[Window, Array], Array]) -> Conjugate | None:
        if self.block.n_exog:
            return None
        return DirichletShares.counting(self.block, self.context, self.block._level, count)

    def _is_separated(self, data: Window, weights: Array, sums: EventSums) -> Array:
        """Whether neither the size nor the sign of some rows' links is known."""
        assert sums.information is not None
        shape = sums.information.shape
        shared = self._mask(self.context.is_shared).reshape(shape[:3])
        shares = np.where(shared, 1 / self.block.n_regimes, 1)
        right = jnp.asarray(shares[..., None] * np.eye(shape[-1]), sums.rows.dtype)
        inverse = self._diagonal_blocks(self._solved(sums, right))

        def count(window: Window, weights: Array) -> Array:
            inputs, links = _inputs(window), self.block._links(window.exog)
            variance = jnp.sum(matmul(inverse, inputs) * inputs, -2)
            unknown = (variance > 1 / FEWEST_EVENTS) & (variance > links**2 / 4) & self._possible
            each = weights[:, None] if weights.ndim == 2 else weights
            return jnp.sum(each * window.observed * unknown.any(2), -1)

        return (sum_over_rows(count, data, weights) > 0.5).any()

    def follows(self) -> tuple[np.ndarray, int]:
        return super().follows()[0], centring(self.context, self.block._level)

    def rescaled(self, y: Units, exog: Units) -> Any:
        block = self.block
        if block._exog is None:
            return block
        level = block._row_means(exog.centre[:, None])
        # A level that has run off must not round to an exact 0 or 1, which no search could leave.
        inside = level.clip(jnp.finfo(level.dtype).tiny ** 0.9, self._highest(level.dtype))
        level = jnp.where(self._possible, inside, level).reshape(getattr(block, block._level).shape)
        return block.replace(**{block._level: level}, exog=block._exog * exog.scale)


def lacking(frequency: Array, strength: Array, least_frequency: Any) -> Array:
    """The imaginary events that a rare outcome gets, beyond those in `strength` average rows."""
    least = jnp.minimum(WEAK_EVENTS, strength * least_frequency)
    return jnp.maximum(least - strength * frequency, 0)


def check_distinct(name: str, values: Any) -> None:
    """Refuse values that JAX's precision cannot tell apart."""
    if len(np.unique(np.asarray(values, float_dtype()))) < len(values):
        raise ValueError(
            f"`{name}` holds {values}, which are not all different in {float_dtype()}; "
            "recode them as small numbers."
        )


def _inputs(window: Window) -> Float[Array, "coefficients rows"]:
    return jnp.concatenate([jnp.ones_like(window.y[:1]), window.exog])
