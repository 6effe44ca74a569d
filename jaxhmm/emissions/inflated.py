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
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, column_name
from jaxhmm.core.parameters import assemble, check_shape, parameter, static
from jaxhmm.emissions.base import (
    REAL,
    Emission,
    Support,
    Traits,
    per_channel,
    sum_observed,
)
from jaxhmm.emissions.composite import Child, Composite, CompositeEstimator
from jaxhmm.emissions.conjugate import DirichletShares, IndependentParts
from jaxhmm.emissions.continuous.circular import circular_channels, mixed_moments
from jaxhmm.emissions.discrete.regression import RegressionEstimator
from jaxhmm.emissions.estimator import EmissionEstimator, Follows, SortKeys, Spread
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.emissions.recursive.form import Atom, VarianceForm
from jaxhmm.emissions.window import FILLER, Window
from jaxhmm.inputs.series import Names, Rows
from jaxhmm.inputs.units import Units

# Values this close to an atom are the atom, so that it survives a change of precision or of units.
NEAR = 2.0**-23


class PreparedAtoms(NamedTuple):
    """Atoms beside a density."""

    inner: Any
    zero: Float[Array, "paths channels"]
    at: Float[Array, " channels"] | None  # None for the last value

    def split(self, window: Window) -> tuple[Bool[Array, "channels rows"], Window]:
        """Where the atoms are, and the window in which they are missing."""
        assert window.gaps is not None
        gaps, lag_gaps = window.gaps
        if self.at is None:
            equal = (window.y == window.lags[0]) & ~lag_gaps[0]
        else:
            equal = _is_near(window.y, self.at[:, None])
        atoms = equal & ~gaps & jnp.any(self.zero > 0, 0)[:, None]
        rest = window._replace(
            # The inner density may have no gradient at the atom, even where it is left out.
            y=jnp.where(atoms, FILLER, window.y),
            observed=window.observed & ~atoms,
            gaps=(gaps | atoms, lag_gaps),
            complete=None if window.complete is None else window.complete & ~atoms.any(0),
        )
        return window.observed & atoms, rest

    def log_choices(self, atoms: Array, window: Window) -> Float[Array, "regimes rows"]:
        """The log-probability that just these values are atoms."""
        zero = self.zero[..., None]
        return sum_observed(jnp.where(atoms, safe_log(zero), safe_log(1 - zero)), window)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        atoms, rest = self.split(window)
        return self.log_choices(atoms, window) + self.inner.log_table(rest)


class _Overlapping(NamedTuple):
    """Atoms among values that the inner emission gives too."""

    whole: "ZeroInflated"

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return sum_observed(log_sum_exp(self.whole._sources(window)), window)


class ZeroInflated(Composite):
    """Each channel is exactly 0 with probability `zero`, and otherwise follows `emission`.

    A count can also be 0 by itself, so its zeros have probability zero + (1 - zero) P(0). An
    emission with a state, such as `Garch`, crosses an atom as it does a missing value.

    Args:
        emission: The distribution of the other values.
        zero: (K,); (K, D) for D channels; or (1, D) if it is the same in all regimes. A channel
            with 0 in every regime has no atom.
        at: (D,), the atom's value on each channel, if it is not 0: a sensor's ceiling, say.
        repeats: Whether the atom is each channel's last value instead, as in a series that was
            filled forwards. `emission` must be continuous, and have lags.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.ZeroInflated(jh.Gaussian([5, 9], [1, 1]), zero=[0.3, 0.1]).n_regimes
        2
    """

    emission: Any
    zero: Any = parameter(probability)
    at: Any = parameter(trainable=False, default=None)
    repeats: bool = static(default=False)

    def __new__(cls, emission: Any = None, *_: Any, **__: Any) -> Self:
        return super().__new__(_kind_for(emission) if cls is ZeroInflated else cls)

    def __check_init__(self) -> None:
        if not isinstance(self.emission, Emission) or self.emission.reads_log_table:
            raise ValueError("`emission` must be one that emits values, such as Gamma(mean, sd).")
        if isinstance(self.emission, RecursiveEmission) and (
            self._overlaps or not isinstance(self, RecursiveEmission)
        ):
            raise ValueError(
                f"{type(self.emission).__name__} has a state that follows the whole series, so "
                "only `ZeroInflated` itself can wrap it, and only if its values are continuous."
            )
        if self.repeats and (self.at is not None or self._overlaps or not self.order):
            raise ValueError("`repeats` needs a continuous emission with lags, and no `at`.")
        regimes, channels = self.n_regimes, self.n_channels
        shapes = [(regimes,)] * (channels == 1) + [(regimes, channels), (1, channels)]
        check_shape("zero", self.zero, "a probability for each regime and channel", *shapes)
        check_shape("at", self.at, "one value for each channel", (channels,))
        discrete = np.array([support.discrete for support in self.emission.support])
        by_channel = isinstance(self.emission.estimator(), RegressionEstimator)
        if channels > 1 and discrete.any() and not by_channel:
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
    def _zero(self) -> Float[Array, "regimes channels"]:
        return per_channel(self.zero, self.n_regimes, self.n_channels)

    @property
    def _is_common(self) -> bool:
        """Whether several regimes have one `zero`."""
        return len(self.zero) < self.n_regimes

    @property
    def _by_path(self) -> Float[Array, "paths channels"]:
        return jnp.repeat(self._zero, self.n_regimes**self.memory, 0)

    @property
    def _at(self) -> Float[Array, " channels"]:
        return jnp.broadcast_to(0.0 if self.at is None else self.at, self.n_channels)

    def _place(self, lags: Array) -> Float[Array, " channels"]:
        """The atom of a row."""
        return lags[0] if self.repeats else self._at

    @property
    def _atoms(self) -> Any:
        """`_at`, on the host unless it is traced."""
        if is_traced(self.at):
            return self.at
        return np.zeros(self.n_channels) if self.at is None else np.asarray(self.at, float)

    @property
    def support(self) -> tuple[Support, ...]:
        def with_atom(inner: Support, at: Any) -> Support:
            if inner.contains is REAL.contains or (not is_traced(at) and inner.contains(at)):
                return inner
            words = f"{inner.words} or " + ("its atom" if is_traced(at) else f"{at:g}")
            return Support(words, lambda y: inner.contains(y) | _is_near(y, at), inner.discrete)

        if self.repeats:
            return self.emission.support
        return tuple(map(with_atom, self.emission.support, self._atoms))

    @property
    def traits(self) -> Traits:
        inner, xp = super().traits, jnp if is_traced(self.zero) else np
        has_atom = xp.asarray(self.zero).reshape(-1, self.n_channels).any(0)
        return inner._replace(can_collapse=inner.can_collapse & ~has_atom)

    @property
    def _overlaps(self) -> bool:
        """Whether the inner emission can also give the atom's value."""
        return all(support.discrete for support in self.emission.support)

    def _beside(self, inner: Any = None) -> PreparedAtoms:
        return PreparedAtoms(inner, self._by_path, None if self.repeats else self._at)

    def _split(self, window: Window) -> tuple[Bool[Array, "channels rows"], Window]:
        return self._beside().split(window)

    def _sources(self, window: Window) -> Float[Array, "2 regimes channels rows"]:
        """The log-probability of each discrete value as the atom, and as the inner emission's."""
        inner, zero = self.emission, self._zero[..., None]
        terms = inner._terms(window) if self.n_channels > 1 else inner.log_table(window)[:, None]
        atoms = jnp.where(_is_near(window.y, self._at[:, None]), safe_log(zero), -jnp.inf)
        return jnp.stack([atoms, safe_log(1 - zero) + terms])

    def _scorer(self) -> Any:
        if self._overlaps:
            return _Overlapping(self)
        return self._beside(self.emission.prepared())

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        atom_key, key = jax.random.split(key)
        atoms = jax.random.bernoulli(atom_key, self._by_path[regime])
        return jnp.where(atoms, self._place(lags), self.emission.sample(key, regime, lags, exog))

    def _mixed(self, atom: Array, inner: Array) -> Array:
        return self._by_path * atom + (1 - self._by_path) * inner.reshape(self._by_path.shape)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._mixed(y >= self._place(lags), self.emission.cdf(y, lags, exog))

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        below, above = self.emission.tails(y, lags, exog)
        at = self._place(lags)
        passed = jnp.where(y == at if self.repeats else _is_near(y, at), 0.5, y > at)
        return self._mixed(passed, below), self._mixed(1 - passed, above)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        if (inner := self.emission.shortfall(y, lags, exog)) is None:
            return None
        return self._mixed(jnp.maximum(y - self._place(lags), 0), inner)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        if (inner := self.emission.moments(lags, exog)) is None:
            return None
        pairs = (self._by_path, 1 - self._by_path), (self._place(lags), inner[0]), (0.0, inner[1])
        probs, mean, variance = (jnp.stack(jnp.broadcast_arrays(*pair), 1) for pair in pairs)
        return mixed_moments(probs, mean, variance, circular_channels(self))

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return (_OverlapEstimator if self._overlaps else _AtomEstimator)(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        yield from super().summary_lines(names)
        for channel, at in enumerate(self._atoms):
            name = f"{column_name(names.columns, 'channel', channel)} is " * (self.n_channels > 1)
            event = "unchanged" if self.repeats else f"exactly {at:g}"
            entry = (0, channel) if self._is_common else (channel,)[: self.zero.ndim - 1]
            yield SummaryLine(f"P({name}{event})", "zero", entry)


class RecursiveZeroInflated(ZeroInflated, RecursiveEmission):
    """What `ZeroInflated` makes of an emission with a state, to which an atom is a gap."""

    @property
    def conditions_on_first_row(self) -> bool:  # type: ignore[override]
        return self.emission.conditions_on_first_row

    def initial_state(self) -> Array:
        return self.emission.initial_state()

    def next_state(self, state: Array, y: Array, exog: Array) -> Array:
        return self._after(state, Rows(y, exog), self.blank_history())

    def given(self, state: Array) -> Emission:
        return inflated(self.emission.given(state), self.zero, self.at, self.repeats)

    def _advanced(self, state: Array, row: Window) -> Array:
        rest = self._split(jax.tree.map(lambda array: array[..., None], row))[1]
        return self.emission._advanced(state, jax.tree.map(lambda array: array[..., 0], rest))

    def _states(self, first: Array, window: Window) -> Array:
        return self.emission._states(first, self._split(window)[1])

    def _table_given(self, states: Array, window: Window) -> Float[Array, "regimes rows"]:
        atoms, rest = self._split(window)
        return self._beside().log_choices(atoms, window) + self.emission._table_given(states, rest)

    def _variance_form(self) -> VarianceForm | None:
        inner = self.emission._variance_form()
        return inner and inner.with_atom(Atom(self._zero, None if self.repeats else self._at))


def _kind_for(emission: Any) -> Any:
    return RecursiveZeroInflated if isinstance(emission, RecursiveEmission) else ZeroInflated


def inflated(emission: Emission, zero: Any, at: Any, repeats: bool) -> ZeroInflated:
    """With no checks, so that the arrays may be a batch."""
    fields = {"emission": emission, "zero": zero, "at": at, "repeats": repeats}
    return assemble(_kind_for(emission), fields)


class _AtomEstimator(CompositeEstimator):
    """Beside a density, an atom is missing to the inner emission.

    Its own statistics, under "zero", are the weights on the atoms and on other values.
    """

    def _window(self, child: Child, whole: Window) -> Window:
        return self.block._split(whole)[1]

    @property
    def _zero(self) -> Float[Array, "regimes channels"]:
        """With one row, if the regimes have one `zero`."""
        return self.block.zero.reshape(-1, self.block.n_channels)

    def _like_zero(self, counts: Float[Array, "2 regimes channels"]) -> Array:
        return counts.sum(1, keepdims=True) if self.block._is_common else counts

    def _counts(self, window: Window, weights: Array) -> Float[Array, "2 regimes channels"]:
        atoms, rest = self.block._split(window)
        each = weights.reshape(self.block.n_regimes, -1, weights.shape[-1]).sum(1)
        counts = [matmul(each, flags.T.astype(each.dtype)) for flags in (atoms, rest.observed)]
        return self._like_zero(jnp.stack(counts))

    def _estimated(self, counts: Array) -> Array:
        atoms, others = (self.context.pooled("zero", each) for each in counts)
        share = (atoms + 1e-10 * self._zero) / (atoms + others + 1e-10)
        return share.reshape(self.block.zero.shape)

    def _log_counts(self, counts: Array) -> Array:
        shares = jnp.stack([self._zero, 1 - self._zero])
        return jnp.sum(counts * jnp.where(counts > 0, safe_log(shares), 0))

    def _started(self, block: Any, counts: Array) -> Any:
        # Never so near 0 or 1 that EM could not leave.
        return block.replace(zero=self._estimated(counts + 0.1 * counts.mean(1, keepdims=True)))

    def start(self, window: Window, weights: Array, draw: Array) -> Any:
        return self._started(super().start(window, weights, draw), self._counts(window, weights))

    def statistics(self, data: Window, weights: Array) -> dict[str, Any]:
        counts = self._counts(*self.with_prior(data, weights))
        return super().statistics(data, weights) | {"zero": counts}

    def expected(self, statistics: dict[str, Any]) -> Array:
        return super().expected(statistics) + self._log_counts(statistics["zero"])

    def log_prior(self, data: Window) -> Array:
        counts = self._counts(data, self.imaginary_weights(data))
        return super().log_prior(data) + self._log_counts(counts)

    def maximise(self, statistics: dict[str, Any]) -> Any:
        return super().maximise(statistics).replace(zero=self._estimated(statistics["zero"]))

    def precondition(self, statistics: dict[str, Any], gradient: Free) -> Free:
        (atoms, others), zero = statistics["zero"], self._zero
        rows = atoms + others + 1e-10
        information = (rows * zero * (1 - zero) + atoms * others / rows) / 2 + 1e-8
        own = gradient["zero"] / information.reshape(self.block.zero.shape)
        return super().precondition(statistics, gradient) | {"zero": own}

    def conjugate(self) -> Conjugate | None:
        def count(window: Window, weights: Array) -> Array:
            return jnp.moveaxis(self._counts(window, weights), 0, -1)

        if self.block._is_common:
            return None
        own = DirichletShares.counting(self.block, self.context, "zero", count)
        parts: list = [(each, lambda *rows: rows) for each in (own, super().conjugate())]
        return IndependentParts.joining(self.block, parts, lambda a, b: b.replace(zero=a.zero))

    def spreads(self) -> list[Spread]:
        rest = 1 - self.block._zero[:, None]
        return [a._replace(shares=a.shares * rest[..., a.channels]) for a in super().spreads()]

    def follows(self) -> tuple[np.ndarray, int]:
        y, exog = super().follows()
        # Centring would round an atom differently from the rows that are on it.
        return y if self.block.repeats else np.minimum(y, Follows.SCALE), exog

    def rescaled(self, y: Units, exog: Units) -> Any:
        at = self.block.at
        return super().rescaled(y, exog).replace(at=None if at is None else y.of(at))

    def sort_keys(self) -> SortKeys | None:
        inner = super().sort_keys()
        return inner and self._with_atom(inner)

    def sort_keys_on(self, window: Window, weights: Array) -> SortKeys:
        return self._with_atom(super().sort_keys_on(window, weights))

    def _with_atom(self, inner: SortKeys) -> SortKeys:
        """A regime that is seldom anywhere else is at the atom. The others' order ignores it."""
        off, at = (self.block._zero[:, 0] > 0.9) & (not self.block.repeats), self.block._at[0]
        level, mean, variance = inner
        return jnp.where(off, at, level), jnp.where(off, at, mean), jnp.where(off, 0, variance)


class _OverlapEstimator(_AtomEstimator):
    """A discrete value on the atom is shared between it and the inner emission."""

    def _window(self, child: Child, whole: Window) -> Window:
        return whole

    def _shared(self, window: Window, weights: Array) -> Float[Array, "2 regimes channels rows"]:
        sources = self.block._sources(window)
        shares = jnp.exp(sources - log_sum_exp(sources))
        return jnp.where(window.observed & (shares > 0), shares, 0) * weights[:, None]

    def _inner_weights(self, shared: Array) -> Array:
        return shared[1] if self.block.n_channels > 1 else shared[1, :, 0]

    def _priors(self) -> tuple[EmissionEstimator, CompositeEstimator]:
        """With the prior on the whole, and with its part that holds the inner emission."""
        context, strength = self.context, self.context.strength
        whole = inner = context
        if strength is not None:
            inner = context._replace(strength=strength / (1 + strength))
            whole = context._replace(strength=strength - inner.strength)
        return EmissionEstimator(self.block, whole), CompositeEstimator(self.block, inner)

    def start(self, window: Window, weights: Array, draw: Array) -> Any:
        atoms, others = self._counts(window, weights)
        inner = CompositeEstimator.start(self, window, weights, draw)
        return self._started(inner, jnp.stack([atoms / 2, others + atoms / 2]))

    def statistics(self, data: Window, weights: Array) -> dict[str, Any]:
        whole, inner = self._priors()
        shared = self._shared(*whole.with_prior(data, weights))
        counts = self._like_zero(shared.sum(-1))
        return inner.statistics(data, self._inner_weights(shared)) | {"zero": counts}

    def log_prior(self, data: Window) -> Array:
        whole, inner = self._priors()
        return whole.log_prior(data) + inner.log_prior(data)

    def weak_prior(self, window: Window, weights: Array) -> Array:
        return super().weak_prior(window, self._inner_weights(self._shared(window, weights)))

    def conjugate(self) -> None:
        return None


def _is_near(y: Any, at: Any) -> Any:
    return abs(y - at) <= NEAR * abs(at)
