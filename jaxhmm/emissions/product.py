"""Independent emissions side by side, each on its own channels."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import FitContext, SummaryLine, column_name
from jaxhmm.core.parameters import static
from jaxhmm.core.paths import Masks, prefixed, within
from jaxhmm.emissions.base import Collapse, Emission, Follows, Support, TableEmission
from jaxhmm.emissions.conjugate import IndependentParts
from jaxhmm.emissions.recursive.base import RecursiveEmission
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.messages import Message
from jaxhmm.inputs.series import Names
from jaxhmm.inputs.units import Units


class Factor:
    """One part of a product, and how to cut the product's inputs down to its own."""

    def __init__(self, number: int, emission: Emission, channels: tuple[int, ...]) -> None:
        self.prefix, self.emission = f"parts[{number}].", emission
        self.channels = np.array(channels)

    def row(self, lags: Array, exog: Array) -> tuple[Array, Array]:
        return lags[: self.emission.order, self.channels], exog[: self.emission.n_exog]

    @property
    def extent(self) -> tuple[tuple[int, ...], int, int]:
        """Its channels, and how many lags and regressors it reads."""
        return tuple(self.channels.tolist()), self.emission.order, self.emission.n_exog

    def window(self, whole: Window) -> Window:
        return _narrowed(whole, *self.extent)

    def weighted(self, whole: Window, weights: Array) -> tuple[Window, Array]:
        window = self.window(whole)
        return window, jnp.where(window.usable, weights, 0)

    def context(self, whole: FitContext) -> FitContext:
        return whole.part(self.prefix, self.channels)


def _narrowed(whole: Window, channels: tuple[int, ...], order: int, n_exog: int) -> Window:
    own: Any = np.array(channels)
    if (np.diff(own) == 1).all():  # a slice copies nothing
        own = slice(channels[0], channels[-1] + 1)
    gaps = whole.gaps and (whole.gaps[0][own], whole.gaps[1][:order, own])
    lags, exog = whole.lags[:order, own], whole.exog[:n_exog]
    return whole._replace(
        y=whole.y[own], lags=lags, exog=exog, observed=whole.observed[own], gaps=gaps
    )


class PreparedProduct(eqx.Module):
    parts: tuple[Any, ...]
    extents: tuple = eqx.field(static=True)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        each = zip(self.parts, self.extents, strict=True)
        tables = (part.log_table(_narrowed(window, *extent)) for part, extent in each)
        return functools.reduce(jnp.add, tables)


class Product(TableEmission):
    """Independent emissions side by side, such as a step length and a turning angle.

    Args:
        parts: The emissions, all with the same regimes. Each sees the lags of its own channels,
            and each that has regressors sees all of them.
        channels: For each part, the columns of `y` that it emits. By default they follow one
            another.

    Examples:
        >>> import jaxhmm as jh
        >>> jh.Product([jh.Gaussian([0, 3], [1, 1]), jh.Poisson([2, 9])]).n_channels
        2
    """

    parts: tuple[Emission, ...] = eqx.field(converter=tuple)
    channels: tuple[tuple[int, ...], ...] | None = static(default=None)

    def __check_init__(self) -> None:
        if not self.parts or not all(isinstance(part, Emission) for part in self.parts):
            raise ValueError("`parts` must be a list of emissions, such as [Gaussian(mean, sd)].")
        if len(counts := {part.n_regimes for part in self.parts}) > 1:
            raise ValueError(f"The parts must have the same regimes, but have {sorted(counts)}.")
        if len({part.n_exog for part in self.parts} - {0}) > 1:
            raise ValueError("The parts that have regressors must have the same number of them.")
        if any(part.memory or part.reads_log_table for part in self.parts):
            raise ValueError("Neither Hamilton's form nor `Precomputed` can be part of a product.")
        for part in self.parts:
            if isinstance(part, RecursiveEmission):
                raise ValueError(
                    f"{type(part).__name__} has a state that follows the whole series, "
                    "so it cannot be part of a product."
                )
        widths = [part.n_channels for part in self.parts]
        if self.channels is not None and (
            [np.size(own) for own in self.channels] != widths
            or sorted(np.hstack(self.channels)) != list(range(sum(widths)))
        ):
            raise ValueError(f"`channels` must name each column once, in groups of sizes {widths}.")

    @property
    def factors(self) -> list[Factor]:
        ends = itertools.accumulate((part.n_channels for part in self.parts), initial=0)
        channels = self.channels or [tuple(range(*span)) for span in itertools.pairwise(ends)]
        return [Factor(n, *each) for n, each in enumerate(zip(self.parts, channels, strict=True))]

    def _by_channel(self, each: Callable[[Factor], Any], xp: Any = jnp) -> Any:
        """Each part's arrays, joined along their last axis in the order of `y`'s columns."""
        order = np.argsort(np.concatenate([factor.channels for factor in self.factors]))
        return jax.tree.map(
            lambda *arrays: xp.concatenate(arrays, -1)[..., order], *map(each, self.factors)
        )

    def _if_all(self, each: Callable[[Factor], Any]) -> Any:
        """`_by_channel`, or None if any part gives None."""
        found = {f.prefix: each(f) for f in self.factors}
        if any(own is None for own in found.values()):
            return None
        return self._by_channel(lambda f: found[f.prefix])

    def _by_path(self, each: Callable[[Factor], dict[str, Any]]) -> dict[str, Any]:
        return {p: a for f in self.factors for p, a in prefixed(each(f), f.prefix).items()}

    def _rebuilt(self, each: Callable[[Factor], Emission]) -> Self:
        return self.replace(parts=tuple(map(each, self.factors)))

    @property
    def n_regimes(self) -> int:
        return self.parts[0].n_regimes

    @property
    def n_channels(self) -> int:
        return sum(part.n_channels for part in self.parts)

    @property
    def order(self) -> int:
        return max(part.order for part in self.parts)

    @property
    def n_exog(self) -> int:
        return max(part.n_exog for part in self.parts)

    @property
    def can_sample(self) -> bool:
        return all(part.can_sample for part in self.parts)

    @property
    def support(self) -> tuple[Support, ...]:
        pairs = (zip(f.channels, f.emission.support, strict=True) for f in self.factors)
        return tuple(support for _, support in sorted(itertools.chain(*pairs)))

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        return self.prepared().log_table(window)

    def prepared(self) -> PreparedProduct:
        parts = tuple(part.prepared() for part in self.parts)
        return PreparedProduct(parts, tuple(f.extent for f in self.factors))

    def first_lags(self) -> Array:
        def each(f: Factor) -> Array:
            return jnp.pad(f.emission.first_lags(), ((0, self.order - f.emission.order), (0, 0)))

        return self._by_channel(each)

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        def draw(f: Factor) -> Array:
            own = jax.random.fold_in(key, f.channels[0])
            return jnp.ravel(f.emission.sample(own, regime, *f.row(lags, exog)))

        return self._by_channel(draw)

    def _each_row(self, method: str, y: Array, lags: Array, exog: Array) -> Any:
        def each(f: Factor) -> Any:
            found = getattr(f.emission, method)(y[f.channels], *f.row(lags, exog))
            return jax.tree.map(lambda array: array.reshape(self.n_regimes, -1), found)

        return self._if_all(each)

    def cdf(self, y: Array, lags: Array, exog: Array) -> Array:
        return self._each_row("cdf", y, lags, exog)

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        return self._each_row("tails", y, lags, exog)

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        return self._each_row("shortfall", y, lags, exog)

    def moments(self, exog: Array) -> tuple[Array, Array] | None:
        return self._if_all(lambda f: f.emission.moments(exog[: f.emission.n_exog]))

    def row_moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        return self._if_all(lambda f: f.emission.row_moments(*f.row(lags, exog)))

    def noise(self) -> Array:
        def each(f: Factor) -> Array:
            noise = f.emission.noise()
            return jnp.full(len(f.channels), jnp.inf) if noise is None else noise

        return self._by_channel(each)

    @property
    def uses_em(self) -> bool:
        return any(part.uses_em for part in self.parts)

    @property
    def is_smooth(self) -> bool:
        return all(part.is_smooth for part in self.parts)

    @property
    def light_tails(self) -> np.ndarray:
        return self._by_channel(lambda f: f.emission.light_tails, np)

    @property
    def can_collapse(self) -> np.ndarray:
        return self._by_channel(lambda f: f.emission.can_collapse, np)

    def reference_entries(self) -> Masks:
        return self._by_path(lambda f: f.emission.reference_entries())

    def start(self, window: Window, weights: Array, draw: Array, context: FitContext) -> Self:
        return self._rebuilt(
            lambda f: f.emission.start(*f.weighted(window, weights), draw, f.context(context))
        )

    def statistics(self, data: Window, weights: Array, context: FitContext) -> dict[str, Any]:
        return {
            f.prefix: f.emission.statistics(*f.weighted(data, weights), f.context(context))
            for f in self.factors
        }

    def expected(self, statistics: dict[str, Any]) -> Array:
        return sum(f.emission.expected(statistics[f.prefix]) for f in self.factors)  # type: ignore[return-value]

    def log_prior(self, data: Window, context: FitContext) -> Array:
        return sum(f.emission.log_prior(f.window(data), f.context(context)) for f in self.factors)  # type: ignore[return-value]

    def maximise(self, statistics: dict[str, Any], context: FitContext) -> Self:
        return self._rebuilt(
            lambda f: f.emission.maximise(statistics[f.prefix], f.context(context))
        )

    def precondition(self, statistics: dict[str, Any], gradient: Free, context: FitContext) -> Free:
        return self._by_path(
            lambda f: f.emission.precondition(
                statistics[f.prefix], within(gradient, f.prefix), f.context(context)
            )
        )

    def conjugate(self, context: FitContext) -> Conjugate | None:
        parts: list = [(f.emission.conjugate(f.context(context)), f.weighted) for f in self.factors]
        return IndependentParts.joining(self, parts, lambda *drawn: self.replace(parts=drawn))

    def measured(self, window: Window) -> Array:
        return self._by_channel(lambda f: f.emission.measured(f.window(window)).T).T

    def bounds(self, context: FitContext) -> dict[str, tuple[Any, Any]]:
        return self._by_path(lambda f: f.emission.bounds(f.context(context)))

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        return self._by_path(lambda f: f.emission.on_boundary(occupancy))

    def noise_limits(self, steps: Array, resolution: Array, dead: Array) -> tuple[Array, Array]:
        given = steps, resolution, dead
        return self._by_channel(
            lambda f: f.emission.noise_limits(*(array[..., f.channels] for array in given))
        )

    def collapse(self, occupancy: Array, context: FitContext) -> Collapse:
        found = {f.prefix: f.emission.collapse(occupancy, f.context(context)) for f in self.factors}
        thin, narrow = (jnp.stack([each[i] for each in found.values()]).any(0) for i in (0, 1))
        return Collapse(thin, narrow, self._by_channel(lambda f: found[f.prefix].constant))

    def weak_prior(self, window: Window, weights: Array, context: FitContext) -> Array:
        return self._by_channel(
            lambda f: f.emission.weak_prior(*f.weighted(window, weights), f.context(context))
        )

    def shortage(self, rows: int, context: FitContext) -> Message | None:
        found = (f.emission.shortage(rows, f.context(context)) for f in self.factors)
        return next(filter(None, found), None)

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        found = {f.prefix: f.emission.follows(f.context(context)) for f in self.factors}
        regressions = [found[f.prefix][1] for f in self.factors if f.emission.n_exog]
        exog = min(regressions, default=Follows.NOTHING)
        return self._by_channel(lambda f: found[f.prefix][0], np), exog

    def rescaled(self, y: Units, exog: Units) -> Self:
        def each(f: Factor) -> Emission:
            own = Units(*(array[f.channels] for array in y))
            return f.emission.rescaled(own, Units(*(array[: f.emission.n_exog] for array in exog)))

        return self._rebuilt(each)

    def sort_keys(self) -> tuple[Array, Array, Array] | None:
        return next(f for f in self.factors if 0 in f.channels).emission.sort_keys()

    def storable(self, dtype: np.dtype) -> Self:
        return self.replace(parts=tuple(part.storable(dtype) for part in self.parts))

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        for f in self.factors:
            columns = tuple(column_name(names.columns, "channel", d) for d in f.channels)
            own = names._replace(columns=columns)
            if names.alphabets:
                own = own._replace(alphabets=tuple(names.alphabets[d] for d in f.channels))
            for line in f.emission.summary_lines(own):
                label = f"{columns[0]}: " * (len(columns) == 1) + line.label
                yield line._replace(label=label, path=f.prefix + line.path)
