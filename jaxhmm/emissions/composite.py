"""Emissions that are made of others, which are independent given the regime."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend.numerics import is_traced
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import UNRESTRICTED, FitContext, SummaryLine, column_name
from jaxhmm.core.paths import Masks, prefixed, within
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Emission, Support, Traits
from jaxhmm.emissions.conjugate import IndependentParts
from jaxhmm.emissions.estimator import EmissionEstimator, Follows, SortKeys, Spread
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units


class Child(NamedTuple):
    """One emission inside another, and how to cut the other's inputs down to its own."""

    prefix: str  # of its parameters' paths
    emission: Emission
    channels: np.ndarray

    @property
    def extent(self) -> tuple[tuple[int, ...], int, int]:
        """Its channels, and how many lags and regressors it reads."""
        return tuple(self.channels.tolist()), self.emission.order, self.emission.n_exog

    def row(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        return lags[: self.emission.order, self.channels], exog[: self.emission.n_exog]

    def window(self, whole: Window) -> Window:
        return _narrowed(whole, *self.extent)

    def names(self, whole: Names) -> Names:
        columns = tuple(column_name(whole.columns, "channel", d) for d in self.channels)
        alphabets = whole.alphabets and tuple(whole.alphabets[d] for d in self.channels)
        return whole._replace(columns=columns, alphabets=alphabets)


def _narrowed(whole: Window, channels: tuple[int, ...], order: int, n_exog: int) -> Window:
    own: Any = np.array(channels)
    if (np.diff(own) == 1).all():  # a slice copies nothing
        own = slice(channels[0], channels[-1] + 1)
    gaps = whole.gaps and (whole.gaps[0][own], whole.gaps[1][:order, own])
    lags, exog = whole.lags[:order, own], whole.exog[:n_exog]
    return whole._replace(
        y=whole.y[own], lags=lags, exog=exog, observed=whole.observed[own], gaps=gaps
    )


class _PreparedChildren(eqx.Module):
    parts: tuple[Any, ...]
    extents: tuple = eqx.field(static=True)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        each = zip(self.parts, self.extents, strict=True)
        tables = (part.log_table(_narrowed(window, *extent)) for part, extent in each)
        return reduce(jnp.add, tables)


class Composite(Emission):
    """It forwards everything to its children. By default it has one, in its field `emission`."""

    def children(self) -> list[Child]:
        """The emissions inside it. Each of its channels is one child's."""
        inner = vars(self)["emission"]
        return [Child("emission.", inner, np.arange(inner.n_channels))]

    def with_children(self, emissions: Sequence[Emission]) -> Self:
        """A copy that holds other emissions.

        Args:
            emissions: One in place of each of `children`.
        """
        return self.replace(emission=emissions[0])

    def _joined(self, found: list[Any], xp: Any = jnp) -> Any:
        """The children's arrays, on a last axis in the order of `y`; None if any child has none."""
        if len(found) == 1 or any(own is None for own in found):
            return found[0] if len(found) == 1 else None
        order = np.argsort(np.concatenate([child.channels for child in self.children()]))
        return jax.tree.map(lambda *arrays: xp.concatenate(arrays, -1)[..., order], *found)

    @property
    def n_regimes(self) -> int:
        return self.children()[0].emission.n_regimes

    @property
    def n_channels(self) -> int:
        return sum(len(child.channels) for child in self.children())

    @property
    def order(self) -> int:
        return max(child.emission.order for child in self.children())

    @property
    def n_exog(self) -> int:
        return max(child.emission.n_exog for child in self.children())

    @property
    def memory(self) -> int:
        return max(child.emission.memory for child in self.children())

    @property
    def support(self) -> tuple[Support, ...]:
        found = {
            d: s
            for c in self.children()
            for d, s in zip(c.channels, c.emission.support, strict=True)
        }
        return tuple(found[channel] for channel in range(len(found)))

    @property
    def traits(self) -> Traits:
        children = self.children()
        each = [child.emission.traits for child in children]
        collapsing = [own.can_collapse for own in each]
        return Traits(
            can_sample=all(own.can_sample for own in each),
            smooth=all(own.smooth for own in each),
            linear=False,
            light_tails=self._joined([own.light_tails for own in each], np),
            can_collapse=self._joined(collapsing, jnp if is_traced(collapsing) else np),
            covariances={
                child.prefix + path: child.channels[channels]
                for child, own in zip(children, each, strict=True)
                for path, channels in own.covariances.items()
            },
            options=each[0].options if len(each) == 1 else {},
        )

    def _scorer(self) -> Any:
        children = self.children()
        parts = tuple(child.emission.prepared() for child in children)
        return _PreparedChildren(parts, tuple(child.extent for child in children))

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self._scorer().log_table(window)

    def prepared(self) -> PyTree:
        return self._scorer()

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        def draw(child: Child) -> Array:
            own = jax.random.fold_in(key, child.channels[0])
            return jnp.ravel(child.emission.sample(own, regime, *child.row(lags, exog)))

        return self._joined([draw(child) for child in self.children()])

    def _ask(self, method: str, lags: Array, exog: Array, *y: Array) -> Any:
        """A method of one row, whose results are (regimes, channels)."""

        def ask(child: Child) -> Any:
            given = *(own[child.channels] for own in y), *child.row(lags, exog)
            found = getattr(child.emission, method)(*given)
            return jax.tree.map(lambda array: array.reshape(-1, len(child.channels)), found)

        return self._joined([ask(child) for child in self.children()])

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._ask("cdf", lags, exog, y)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._ask("tails", lags, exog, y)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        return self._ask("shortfall", lags, exog, y)

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        return self._ask("moments", lags, exog)

    def noise(self) -> Array | None:
        found = [(child.emission.noise(), len(child.channels)) for child in self.children()]
        if all(own is None for own, _ in found):
            return None
        return self._joined([jnp.full(n, jnp.inf) if own is None else own for own, n in found])

    def _rounding(self, window: Window) -> Rounding:
        found = [c.emission._rounding(c.window(window)) for c in self.children()]
        transposed = partial(jax.tree.map, jnp.transpose)
        return transposed(self._joined(transposed(found)))

    def first_lags(self) -> Array:
        found = [child.emission.first_lags() for child in self.children()]
        return self._joined([jnp.pad(own, ((0, self.order - len(own)), (0, 0))) for own in found])

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return CompositeEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for child in (children := self.children()):
            own = child.names(names)
            alone = len(child.channels) == 1 < len(children)
            title = f"{column_name(own.columns, 'channel', 0)}: " * alone
            for line in child.emission.summary_lines(own):
                yield line._replace(label=title + line.label, path=child.prefix + line.path)


class CompositeEstimator(EmissionEstimator):
    """Each child has its own estimator, and its own statistics by its prefix."""

    def _each(self) -> Iterator[tuple[Child, EmissionEstimator]]:
        for child in self.block.children():
            yield child, child.emission.estimator(self.context.part(child.prefix, child.channels))

    def _window(self, child: Child, whole: Window) -> Window:
        """The rows as a child sees them."""
        return child.window(whole)

    def _rows(self, child: Child, whole: Window, weights: Array) -> tuple[Window, Array]:
        window = self._window(child, whole)
        return window, jnp.where(window.usable, weights, 0)

    def _by_path(self, each: Callable[[EmissionEstimator], dict[str, Any]]) -> dict[str, Any]:
        return {p: a for c, own in self._each() for p, a in prefixed(each(own), c.prefix).items()}

    @property
    def uses_em(self) -> bool:
        return any(own.uses_em for _, own in self._each())

    def reference_entries(self) -> Masks:
        return self._by_path(lambda own: own.reference_entries())

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        return super().bounds() | self._by_path(lambda own: own.bounds())

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        fields = {p: mask for p, mask in super().on_boundary(occupancy).items() if "." not in p}
        return fields | self._by_path(lambda own: own.on_boundary(occupancy))

    def start(self, window: Window, weights: Array, draw: Array) -> Any:
        found = [own.start(*self._rows(c, window, weights), draw) for c, own in self._each()]
        return self.block.with_children(found)

    def statistics(self, data: Window, weights: Array) -> dict[str, Any]:
        return {c.prefix: own.statistics(*self._rows(c, data, weights)) for c, own in self._each()}

    def expected(self, statistics: dict[str, Any]) -> Any:
        return sum(own.expected(statistics[child.prefix]) for child, own in self._each())

    def log_prior(self, data: Window) -> Any:
        return sum(own.log_prior(self._window(child, data)) for child, own in self._each())

    def maximise(self, statistics: dict[str, Any]) -> Any:
        found = [own.maximise(statistics[child.prefix]) for child, own in self._each()]
        return self.block.with_children(found)

    def precondition(self, statistics: dict[str, Any], gradient: Free) -> Free:
        step: Free = {}
        for (prefix, *_), own in self._each():
            step |= prefixed(own.precondition(statistics[prefix], within(gradient, prefix)), prefix)
        return step

    def conjugate(self) -> Conjugate | None:
        block = self.block
        parts: list = [(own.conjugate(), partial(self._rows, c)) for c, own in self._each()]
        return IndependentParts.joining(block, parts, lambda *drawn: block.with_children(drawn))

    def spreads(self) -> list[Spread]:
        return [
            spread._replace(channels=child.channels[spread.channels])
            for child, own in self._each()
            for spread in own.spreads()
        ]

    def entries_of(self, flags: np.ndarray) -> Masks:
        each = (prefixed(own.entries_of(flags[:, c.channels]), c.prefix) for c, own in self._each())
        return {path: mask for masks in each for path, mask in masks.items()}

    def weak_prior(self, window: Window, weights: Array) -> Array:
        found = [own.weak_prior(*self._rows(child, window, weights)) for child, own in self._each()]
        return self.block._joined(found)

    def follows(self) -> tuple[np.ndarray, int]:
        found = [(*own.follows(), child.emission.n_exog) for child, own in self._each()]
        exog = min((how for _, how, n_exog in found if n_exog), default=Follows.NOTHING)
        return self.block._joined([y for y, *_ in found], np), exog

    def rescaled(self, y: Units, exog: Units) -> Any:
        def rescaled(child: Child, own: EmissionEstimator) -> Emission:
            regressors = Units(*(array[: child.emission.n_exog] for array in exog))
            return own.rescaled(Units(*(array[child.channels] for array in y)), regressors)

        return self.block.with_children([rescaled(*pair) for pair in self._each()])

    def measured(self, window: Window) -> Array:
        found = [own.measured(self._window(child, window)).T for child, own in self._each()]
        return self.block._joined(found).T

    def sort_keys(self) -> SortKeys | None:
        return next(own for child, own in self._each() if 0 in child.channels).sort_keys()

    def sort_keys_on(self, window: Window, weights: Array) -> SortKeys:
        child, own = next(pair for pair in self._each() if 0 in pair[0].channels)
        return own.sort_keys_on(*self._rows(child, window, weights))

    def storable(self, dtype: np.dtype) -> Any:
        return self.block.with_children([own.storable(dtype) for _, own in self._each()])
