"""An emission with an atom: one value that has a probability of its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import is_traced, log_sum_exp, matmul, safe_log
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.constraints import probability
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FitContext, SummaryLine, column_name
from jaxhmm.core.parameters import check_shape, parameter
from jaxhmm.core.paths import Masks, prefixed, within
from jaxhmm.emissions.base import (
    Collapse,
    Emission,
    Follows,
    Support,
    TableEmission,
    per_channel,
    sum_observed,
)
from jaxhmm.emissions.conjugate import DirichletShares, IndependentParts
from jaxhmm.emissions.continuous.circular import circular_channels, mixed_moments
from jaxhmm.emissions.discrete.regression import DiscreteRegression
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.emissions.window import FILLER, Window
from jaxhmm.inputs.messages import Message
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units

INNER = "emission."
# Values this close to an atom are the atom, so that it survives a change of precision or of units.
NEAR = 2.0**-23


class _Counts(NamedTuple):
    atoms: Float[Array, "regimes channels"]
    others: Float[Array, "regimes channels"]
    inner: Any


class PreparedAtoms(NamedTuple):
    """Atoms beside a density."""

    inner: Any
    zero: Float[Array, "paths channels"]
    at: Float[Array, " channels"]

    def split(self, window: Window) -> tuple[Bool[Array, "channels rows"], Window]:
        """Where the atoms are, and the window in which they are missing."""
        present = jnp.any(self.zero > 0, 0)[:, None]
        atoms = window.observed & present & _is_near(window.y, self.at[:, None])
        # The inner density may have no gradient at the atom, even where it is left out.
        y = jnp.where(atoms, FILLER, window.y)
        return atoms, window._replace(y=y, observed=window.observed & ~atoms)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        (atoms, rest), zero = self.split(window), self.zero[..., None]
        which = jnp.where(atoms, safe_log(zero), safe_log(1 - zero))
        return sum_observed(which, window) + self.inner.log_table(rest)


class ZeroInflated(TableEmission):
    """Each channel is exactly 0 with probability `zero`, and otherwise follows `emission`.

    A count can also be 0 by itself, so its zeros have probability zero + (1 - zero) P(0).

    Args:
        emission: The distribution of the other values.
        zero: (K,), or (K, D) for D channels. A channel with 0 in every regime has no atom.
        at: (D,), the atom's value on each channel, if it is not 0: a sensor's ceiling, say.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.ZeroInflated(jh.Gaussian([5, 9], [1, 1]), zero=[0.3, 0.1]).n_regimes
        2
    """

    emission: Any
    zero: Any = parameter(probability)
    at: Any = parameter(trainable=False, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.emission, Emission) or self.emission.reads_log_table:
            raise ValueError("`emission` must be one that emits values, such as Gamma(mean, sd).")
        if isinstance(self.emission, RecursiveEmission):
            raise ValueError(
                f"{type(self.emission).__name__} has a state that follows the whole series, "
                "so it cannot be inflated."
            )
        regimes, channels = self.n_regimes, self.n_channels
        shapes = [(regimes,)] * (channels == 1) + [(regimes, channels)]
        check_shape("zero", self.zero, "a probability for each regime and channel", *shapes)
        check_shape("at", self.at, "one value for each channel", (channels,))
        discrete = np.array([support.discrete for support in self.emission.support])
        if channels > 1 and discrete.any() and not isinstance(self.emission, DiscreteRegression):
            zero = 0 if is_traced(self.zero) else np.asarray(self.zero)
            if discrete.all() or np.any(zero * discrete):
                raise ValueError(
                    f"The discrete channels of a {type(self.emission).__name__} cannot be inflated "
                    "together; in a `Product`, wrap the part that needs it."
                )

    def __getattr__(self, name: str) -> Any:
        """The inner emission's parameters can be read here too."""
        inner = vars(self).get("emission")
        if isinstance(inner, ZeroInflated) or name in getattr(inner, "__dataclass_fields__", ()):
            return getattr(inner, name)
        raise AttributeError(f"'ZeroInflated' object has no attribute {name!r}")

    @property
    def n_regimes(self) -> int:
        return self.emission.n_regimes

    @property
    def n_channels(self) -> int:
        return self.emission.n_channels

    @property
    def order(self) -> int:
        return self.emission.order

    @property
    def n_exog(self) -> int:
        return self.emission.n_exog

    @property
    def memory(self) -> int:
        return self.emission.memory

    @property
    def can_sample(self) -> bool:
        return self.emission.can_sample

    @property
    def _zero(self) -> Float[Array, "regimes channels"]:
        return per_channel(self.zero, self.n_regimes, self.n_channels)

    @property
    def _by_path(self) -> Float[Array, "paths channels"]:
        return jnp.repeat(self._zero, self.n_regimes**self.memory, 0)

    @property
    def _at(self) -> Float[Array, " channels"]:
        return jnp.broadcast_to(0.0 if self.at is None else self.at, self.n_channels)

    @property
    def support(self) -> tuple[Support, ...]:
        if is_traced(self.at):
            return super().support

        def with_atom(inner: Support, at: float) -> Support:
            if inner.contains(np.float64(at)):
                return inner
            return Support(
                f"{inner.words} or {at:g}",
                lambda y: inner.contains(y) | _is_near(y, at),
                inner.discrete,
            )

        atoms = np.broadcast_to(0 if self.at is None else np.asarray(self.at), self.n_channels)
        return tuple(map(with_atom, self.emission.support, atoms.tolist()))

    @property
    def _overlaps(self) -> bool:
        """Whether the inner emission can also give the atom's value."""
        return all(support.discrete for support in self.emission.support)

    def _split(self, window: Window) -> tuple[Bool[Array, "channels rows"], Window]:
        return PreparedAtoms(None, self._zero, self._at).split(window)

    def _sources(self, window: Window) -> Float[Array, "2 regimes channels rows"]:
        """The log-probability of each discrete value as the atom, and as the inner emission's."""
        inner, zero = self.emission, self._zero[..., None]
        terms = inner._terms(window) if self.n_channels > 1 else inner.log_table(window)[:, None]
        atoms = jnp.where(_is_near(window.y, self._at[:, None]), safe_log(zero), -jnp.inf)
        return jnp.stack([atoms, safe_log(1 - zero) + terms])

    def prepared(self) -> Self | PreparedAtoms:
        if self._overlaps:
            return self
        return PreparedAtoms(self.emission.prepared(), self._by_path, self._at)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        if self._overlaps:
            return sum_observed(log_sum_exp(self._sources(window)), window)
        return self.prepared().log_table(window)

    def measured(self, window: Window) -> Array:
        return self.emission.measured(self._split(window)[1])

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        atom_key, key = jax.random.split(key)
        atoms = jax.random.bernoulli(atom_key, self._by_path[regime])
        return jnp.where(atoms, self._at, self.emission.sample(key, regime, lags, exog))

    def _mixed(self, atom: Array, inner: Array) -> Array:
        return self._by_path * atom + (1 - self._by_path) * inner.reshape(self._by_path.shape)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._mixed(y >= self._at, self.emission.cdf(y, lags, exog))

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        below, above = self.emission.tails(y, lags, exog)
        passed = jnp.where(_is_near(y, self._at), 0.5, y > self._at)
        return self._mixed(passed, below), self._mixed(1 - passed, above)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        inner = self.emission.shortfall(y, lags, exog)
        return None if inner is None else self._mixed(jnp.maximum(y - self._at, 0), inner)

    def moments(self, exog: Array) -> tuple[Array, Array] | None:
        return self._mixed_moments(self.emission.moments(exog))

    def row_moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        return self._mixed_moments(self.emission.row_moments(lags, exog))

    def _mixed_moments(self, inner: tuple[Array, Array] | None) -> tuple[Array, Array] | None:
        if inner is None:
            return None
        pairs = (self._by_path, 1 - self._by_path), (self._at, inner[0]), (0.0, inner[1])
        probs, mean, variance = (jnp.stack(jnp.broadcast_arrays(*pair), 1) for pair in pairs)
        return mixed_moments(probs, mean, variance, circular_channels(self))

    def noise(self) -> Array | None:
        return self.emission.noise()

    def first_lags(self) -> Array:
        return self.emission.first_lags()

    def renumbered(self, order: Any) -> Self:
        return self.replace(emission=self.emission.renumbered(order), zero=self.zero[order])

    def options(self) -> dict[str, Any]:
        return self.emission.options()

    @property
    def uses_em(self) -> bool:
        return self.emission.uses_em

    @property
    def is_smooth(self) -> bool:
        return self.emission.is_smooth

    @property
    def light_tails(self) -> np.ndarray:
        return self.emission.light_tails

    @property
    def can_collapse(self) -> np.ndarray:
        has_atom = np.reshape(self.zero, (self.n_regimes, -1)).any(0)
        return self.emission.can_collapse & ~has_atom

    def reference_entries(self) -> Masks:
        return prefixed(self.emission.reference_entries(), INNER)

    def _counted(self, window: Window, weights: Array) -> tuple[Array, Array, Window, Array]:
        """The weight on the atoms and on other values, and the inner emission's weighted rows."""
        if self._overlaps:
            sources = self._sources(window)
            shares = jnp.exp(sources - log_sum_exp(sources))
            atoms, others = jnp.where(window.observed & (shares > 0), shares, 0) * weights[:, None]
            inner = others if self.n_channels > 1 else others[:, 0]
            return atoms.sum(-1), others.sum(-1), window, inner
        return self._apart(window, weights)

    def _apart(self, window: Window, weights: Array) -> tuple[Array, Array, Window, Array]:
        """`_counted`, if no value on the atom were the inner emission's."""
        atoms, rest = self._split(window)
        each = weights.reshape(self.n_regimes, -1, weights.shape[-1]).sum(1)
        counts = [matmul(each, flags.T.astype(each.dtype)) for flags in (atoms, rest.observed)]
        return counts[0], counts[1], rest, jnp.where(rest.usable, weights, 0)

    def _estimated(self, atoms: Array, others: Array, context: FitContext) -> Array:
        atoms, others = (context.pooled("zero", counts) for counts in (atoms, others))
        share = (atoms + 1e-10 * self._zero) / (atoms + others + 1e-10)
        return share.reshape(self.zero.shape)

    def start(self, window: Window, weights: Array, draw: Array, context: FitContext) -> Self:
        atoms, others, *rest = self._apart(window, weights)
        if self._overlaps:
            atoms, others, rest = atoms / 2, others + atoms / 2, [window, weights]
        inner = self.emission.start(*rest, draw, context.part(INNER))
        # Never so near 0 or 1 that EM could not leave.
        zero = self._estimated(atoms + 0.1 * atoms.mean(0), others + 0.1 * others.mean(0), context)
        return self.replace(emission=inner, zero=zero)

    def _imaginary(self, data: Window, context: FitContext) -> tuple[Array, Array]:
        return self._counted(data, self.imaginary_weights(data, context))[:2]

    def _priors(self, context: FitContext) -> tuple[FitContext, FitContext]:
        """For discrete values: the prior on the whole, and its part that holds the inner one."""
        inner = context.strength / (1 + context.strength)
        whole = context._replace(strength=context.strength - inner)
        return whole, context._replace(strength=inner).part(INNER)

    def statistics(self, data: Window, weights: Array, context: FitContext) -> _Counts:
        inner, penalised = context.part(INNER), context.strength is not None
        if penalised and self._overlaps:
            whole, inner = self._priors(context)
            weights = weights + self.imaginary_weights(data, whole)
        atoms, others, *rest = self._counted(data, weights)
        if penalised and not self._overlaps:
            atoms, others = map(jnp.add, (atoms, others), self._imaginary(data, context))
        return _Counts(atoms, others, self.emission.statistics(*rest, inner))

    def _log_counts(self, atoms: Array, others: Array) -> Array:
        pairs = (atoms, self._zero), (others, 1 - self._zero)
        return sum(jnp.sum(n * jnp.where(n > 0, safe_log(share), 0)) for n, share in pairs)  # type: ignore[return-value]

    def expected(self, statistics: _Counts) -> Array:
        return self._log_counts(*statistics[:2]) + self.emission.expected(statistics.inner)

    def log_prior(self, data: Window, context: FitContext) -> Array:
        if self._overlaps:
            whole, rest = self._priors(context)
            return super().log_prior(data, whole) + self.emission.log_prior(data, rest)
        inner = self.emission.log_prior(self._split(data)[1], context.part(INNER))
        return inner + self._log_counts(*self._imaginary(data, context))

    def maximise(self, statistics: _Counts, context: FitContext) -> Self:
        inner = self.emission.maximise(statistics.inner, context.part(INNER))
        return self.replace(emission=inner, zero=self._estimated(*statistics[:2], context))

    def precondition(self, statistics: _Counts, gradient: Free, context: FitContext) -> Free:
        atoms, others, inner = statistics
        step = self.emission.precondition(inner, within(gradient, INNER), context.part(INNER))
        rows, zero = atoms + others + 1e-10, self._zero
        information = (rows * zero * (1 - zero) + atoms * others / rows) / 2 + 1e-8
        own = gradient["zero"] / information.reshape(self.zero.shape)
        return prefixed(step, INNER) | {"zero": own}

    def conjugate(self, context: FitContext) -> Conjugate | None:
        def count(window: Window, weights: Array) -> Array:
            return jnp.stack(self._apart(window, weights)[:2], -1)

        if self._overlaps:
            return None
        own = DirichletShares.counting(self, context, "zero", count), lambda *rows: rows
        inner = self.emission.conjugate(context.part(INNER)), lambda *rows: self._apart(*rows)[2:]
        return IndependentParts.joining(self, [own, inner], lambda a, b: a.replace(emission=b))

    def bounds(self, context: FitContext) -> dict[str, tuple[Any, Any]]:
        return super().bounds(context) | prefixed(self.emission.bounds(context.part(INNER)), INNER)

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        return super().on_boundary(occupancy) | prefixed(
            self.emission.on_boundary(occupancy), INNER
        )

    def noise_limits(self, steps: Array, resolution: Array, dead: Array) -> tuple[Array, Array]:
        return self.emission.noise_limits(steps, resolution, dead)

    def collapse(self, occupancy: Array, context: FitContext) -> Collapse:
        rows = occupancy * (1 - self._zero).max(1)
        thin, narrow, constant = self.emission.collapse(rows, context.part(INNER))
        # A regime that is always on the atom has no use for the inner emission.
        used = rows > 0.5
        return Collapse((thin & used) | (occupancy < 1.5), narrow, constant & used[:, None])

    def weak_prior(self, window: Window, weights: Array, context: FitContext) -> Array:
        return self.emission.weak_prior(*self._counted(window, weights)[2:], context.part(INNER))

    def shortage(self, rows: int, context: FitContext) -> Message | None:
        return self.emission.shortage(rows, context.part(INNER))

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        y, exog = self.emission.follows(context.part(INNER))
        # Centring would round an atom differently from the rows that are on it.
        return np.minimum(y, Follows.SCALE), exog

    def rescaled(self, y: Units, exog: Units) -> Self:
        at = None if self.at is None else y.of(self.at)
        return self.replace(emission=self.emission.rescaled(y, exog), at=at)

    def sort_keys(self) -> tuple[Array, Array, Array] | None:
        if (inner := self.emission.sort_keys()) is None:
            return None
        # A regime that is seldom anywhere else is at the atom. The others' order ignores it.
        off, at = self._zero[:, 0] > 0.9, self._at[0]
        level, mean, variance = inner
        return jnp.where(off, at, level), jnp.where(off, at, mean), jnp.where(off, 0, variance)

    def storable(self, dtype: np.dtype) -> Self:
        return self.replace(emission=self.emission.storable(dtype))

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for line in self.emission.summary_lines(names):
            yield line._replace(path=INNER + line.path)
        atoms = np.broadcast_to(0 if self.at is None else np.asarray(self.at), self.n_channels)
        for channel, at in enumerate(atoms):
            name = f"{column_name(names.columns, 'channel', channel)} is " * (len(atoms) > 1)
            yield SummaryLine(f"P({name}exactly {at:g})", "zero", (channel,)[: self.zero.ndim - 1])


def _is_near(y: Any, at: Any) -> Any:
    return abs(y - at) <= NEAR * abs(at)
