"""The base class of everything that a regime can emit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import float_dtype, gated, total
from jaxhmm.core.estimation import (
    UNRESTRICTED,
    FitContext,
    SummaryLine,
    column_name,
    entry_name,
    lines_of,
)
from jaxhmm.core.parameters import Block, derived, disinherit, is_newer, is_users
from jaxhmm.core.paths import parameters_of, trainable, with_parameters
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.estimator import EmissionEstimator
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Names, Rows


class Support(NamedTuple):
    """The values that one channel can take."""

    words: str  # completes "..., which is not "
    contains: Callable[[Any], Any]  # on NumPy or JAX arrays
    discrete: bool = False  # whether `log_density` is the log of a probability


REAL = Support("a finite number", lambda y: abs(y) < math.inf)
POSITIVE = Support("positive", lambda y: y > 0)
COUNT = Support("a count", lambda y: (y >= 0) & (y == y.round()), discrete=True)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What `fit_hmm` asks of a family: its options, and the widths of the data."""

    family: str
    n_regimes: int
    n_channels: int
    n_exog: int = 0
    order: int = 0
    form: str = "intercept"
    covariance: str = "full"
    volatility: str | None = None
    n_components: int = 2
    n_symbols: int | None = None
    # The rows of all series, (rows, channels); None if they are traced.
    values: Callable[[], np.ndarray] | None = None
    alphabets: tuple[tuple[str, ...] | None, ...] | None = None  # of channels of words

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a parameter with one value for each regime and channel."""
        return (self.n_regimes, self.n_channels)[: 1 + (self.n_channels > 1)]

    def exog(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Coefficients of zero for a parameter of this `shape`, if there are regressors."""
        return np.zeros((*shape, self.n_exog)) if self.n_exog else None


class Traits(NamedTuple):
    """What the engines and the fits may assume of one emission."""

    can_sample: bool
    smooth: bool  # whether the density is known to have second derivatives in its parameters
    linear: bool  # whether its `linear()` is its whole distribution
    light_tails: np.ndarray  # the channels on which one wild value spoils the estimates
    can_collapse: Any  # those on which a regime could give a repeated value an unbounded density
    covariances: dict[str, np.ndarray]  # the channels of each full covariance, by its path
    options: dict[str, Any]  # of `fit_hmm`, whose `template` has this structure


class Emission(Block):
    """The distribution of a row given its regime. Subclass it for a family of your own.

    A subclass declares its parameters with `parameter`, and gives `log_density`. Set `order`,
    `n_channels` and `n_exog` on it if it has lags, several channels or regressors. `sample` is
    needed only to sample and forecast, `cdf` only for residuals and exact quantiles, and `m_step`
    only to fit by EM.

    A subclass of a built-in family that replaces its density inherits nothing that was derived
    from the old one: no M-step, gradient, `sample` or `cdf`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxhmm as jh
        >>> class Exponential(jh.Emission):
        ...     mean: jax.Array = jh.parameter(jh.positive, role="level")
        ...     def log_density(self, y, lags, exog):
        ...         return -y / self.mean - jnp.log(self.mean)
        >>> Exponential([1.0, 5.0]).n_regimes
        2
    """

    takes: ClassVar[frozenset[str]] = frozenset()
    """The options of `fit_hmm` that `template` obeys, such as "order" and "exog"."""

    reads_log_table: ClassVar[bool] = False
    """Whether `y` holds log-likelihoods rather than values."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, source, derive in _TWINS:
            if is_newer(cls, source, name):
                setattr(cls, source, getattr(cls, source))  # a mixin's is now as new as its twin
                setattr(cls, name, functools.wraps(getattr(Emission, name))(derive(cls)))
        density = "log_density", "log_table"
        disinherit(cls, Emission, density, ("sample", "cdf", "tails", "shortfall", "moments"))
        disinherit(cls, Emission, density, ("prepared", "traits", "estimator"))
        disinherit(cls, Emission, ("cdf", "tails"), ["shortfall"])
        disinherit(cls, Emission, ["m_step"], ["estimator"])

    def __check_init__(self) -> None:
        if type(self).log_density is Emission.log_density:
            raise TypeError(f"{type(self).__name__} is abstract: it must give `log_density`.")

    @derived
    def n_regimes(self) -> int:
        """By default, the length of the first parameter that is neither shared nor a scalar."""
        for field in dataclasses.fields(self):
            value = None if field.metadata.get("shared") else getattr(self, field.name)
            for leaf in jax.tree.leaves(value, _is_emission):
                if isinstance(leaf, Emission):
                    return leaf.n_regimes
                if shape := getattr(leaf, "shape", ()):
                    return shape[0]
        raise ValueError(
            f"No parameter of {type(self).__name__} has an axis of regimes; set its `n_regimes`."
        )

    @derived
    def n_channels(self) -> int:
        """The number of columns of `y`."""
        return 1

    @derived
    def order(self) -> int:
        """How many past rows a row depends on."""
        return 0

    @derived
    def n_exog(self) -> int:
        """The number of regressors."""
        return 0

    @property
    def memory(self) -> int:
        """How many past regimes a row depends on. With any, tables have one row for each path."""
        return 0

    @property
    def support(self) -> tuple[Support, ...]:
        """The values that each channel can take. Others are refused by name."""
        return (REAL,) * self.n_channels

    @property
    def traits(self) -> Traits:
        """What is known of it. By default, no more than its methods and its support show."""
        return Traits(
            can_sample=type(self).sample is not Emission.sample and not self.reads_log_table,
            smooth=not is_users(type(self), "log_table"),
            linear=False,
            light_tails=np.zeros(self.n_channels, bool),
            can_collapse=np.array([not support.discrete for support in self.support]),
            covariances={},
            options={},
        )

    def log_density(
        self,
        y: Float[Array, " channels"],
        lags: Float[Array, "order channels"],
        exog: Float[Array, " regressors"],
    ) -> Float[Array, "regimes ..."]:
        """One row's log-density in each regime, (K,).

        Where channels are independent, return (K, D): missing ones are then left out.

        Args:
            y: The row.
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        raise NotImplementedError

    def sample(self, key: Array, regime: Int[Array, ""], lags: Array, exog: Array) -> Array:
        """Draw one row, (D,).

        Args:
            key: A random key.
            regime: The row's regime.
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        raise ValueError(f"{type(self).__name__} has no `sample`, so it cannot draw rows.")

    def cdf(self, y: Array, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        """Each channel's probability of a value up to `y`, in each regime.

        Args:
            y: The row.
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        raise ValueError(f"{type(self).__name__} has no `cdf`, so it has no pseudo-residuals.")

    def m_step(self, window: Window, weights: Float[Array, "regimes rows"]) -> Self:
        """The emission that best fits weighted rows. A subclass that gives it is fitted by EM.

        Args:
            window: The rows, on the last axis: `.y` is (D, T), `.lags` (order, D, T) and `.exog`
                (E, T). `.observed` (D, T) is false where a value is missing.
            weights: (K, T), each row's probability of each regime.
        """
        return self

    def renumbered(self, order: Any) -> Self:
        """The same emission with its regimes in another order.

        Args:
            order: New regime k is old regime `order[k]`.
        """

        def permute(leaf: Any) -> Any:
            if isinstance(leaf, Emission):
                return leaf.renumbered(order)
            return leaf[order] if getattr(leaf, "shape", ())[:1] == (len(order),) else leaf

        moved = jax.tree.map(permute, self, is_leaf=lambda a: a is not self and _is_emission(a))
        shared = {path: item.value for path, item in parameters_of(self).items() if item.shared}
        return with_parameters(moved, shared)

    # What the engines use. A family may replace any of it, for speed or for accuracy.

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        """The probabilities below and above `y`. A count shares its own mass between them.

        Args:
            y: The row.
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        below = self.cdf(y, lags, exog)
        return below, 1 - below

    def moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        """Each regime's mean and variance, (regimes, channels); with `memory`, each path's.

        Args:
            lags: The rows before this one, newest first.
            exog: Its regressors.
        """
        return None

    def shortfall(self, y: Array, lags: Array, exog: Array) -> Array | None:
        """The integral of `cdf` up to `y`, which is E[max(y - row, 0)], if it has a closed form.

        Args:
            y: The row.
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        return None

    def noise(self) -> Float[Array, " channels"] | None:
        """Each channel's largest noise scale, if rounding the data could drown it."""
        return None

    def _rounding(self, window: Window) -> Rounding:
        """By default each regime's density is one peak, which `moments` describe."""
        moments = jax.vmap(self.moments, -1, -1)(window.lags, window.exog)
        # Symbols are exact, however close together they lie.
        rounded = np.array([each is COUNT or not each.discrete for each in self.support])
        if moments is None or not rounded.any():
            return Rounding.none(window.y)
        mean, variance = (each.reshape(-1, *window.y.shape) for each in moments)
        sd = jnp.where(rounded[:, None] & (variance > 0), jnp.sqrt(variance), jnp.inf)
        return Rounding.of((window.y - mean) / sd, jnp.abs(mean) / sd)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        """The log-density of what is observed in each row; 0 where nothing is.

        A family gives either this or `log_density`, and the other follows.

        Args:
            window: The rows, with their lags and regressors.
        """
        raise NotImplementedError

    def prepared(self) -> PyTree:
        """A pytree with this `log_table`, and with the work that no row affects already done."""
        return self

    def blank_history(self) -> Float[Array, "order channels"]:
        """The lags of a series' first row: all missing."""
        return jnp.full((self.order, self.n_channels), jnp.nan, float_dtype())

    def first_lags(self) -> Float[Array, "order channels"]:
        """The lags from which a sampled series starts."""
        return jnp.zeros_like(self.blank_history())

    def window(self, rows: Rows, history: Float[Array, "order channels"]) -> Window:
        """A whole series, as `log_table` and the estimator take it.

        Args:
            rows: One series.
            history: The rows before the first, newest first.
        """
        return Window.of(rows, history)

    def log_evidence(
        self, rows: Rows, history: Float[Array, "order channels"]
    ) -> tuple[Float[Array, "rows regimes"], Bool[Array, " rows"]]:
        """A series' table of log-densities, and which rows are usable. Labels are not applied.

        Args:
            rows: One series.
            history: The rows before the first, newest first.
        """
        window = self.window(rows, history)
        return self.log_table(window).T, window.usable

    # What a fit uses.

    @classmethod
    def template(cls, blueprint: Blueprint) -> "Emission":
        """An emission of the shape that is asked for, with values that suit standard units.

        Args:
            blueprint: The options, and the widths of the data.
        """
        raise NotImplementedError

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        """How a fit estimates it: by default from `log_table` and, if it has one, `m_step`.

        Args:
            context: What is held or shared, the prior, and the floor of the noise.
        """
        return EmissionEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        """The rows of a summary.

        Args:
            names: The names of the columns.
        """
        for path, item in trainable(self).items():
            shape = item.value.shape[item.by_regime(self.n_regimes) :]
            wide = self.n_channels > 1 and shape[:1] == (self.n_channels,)
            for line in lines_of(path, item, self.n_regimes):
                channel = column_name(names.columns, "channel", line.entry[0]) if wide else ""
                label = entry_name(path, line.entry[wide:]) + f" of {channel}" * wide
                if item.role == "slope" and len(shape) == 1 + wide:
                    label = column_name(names.exog_columns, "exog", line.entry[-1])
                    label += f" on {channel}" * wide
                yield line._replace(label=label)


def _is_emission(node: Any) -> bool:
    return isinstance(node, Emission)


# Each of these makes one method from its twin in `kind`, and not in the instance's class. So a
# subclass may replace either twin, and still call `super()`.


def _table_by_density(kind: type[Emission]) -> Callable:
    def log_table(self: Emission, window: Window) -> Float[Array, "regimes rows"]:
        # At a filler, a density may have a NaN gradient, which masking its value does not remove.
        emission, rows = gated(window.usable.any(), self), window.with_real_rows()
        table = jax.vmap(lambda *row: kind.log_density(emission, *row), -1, -1)(*rows[:3])
        shape, channels = table.shape[:-1], len(window.y)
        regimes = self.n_regimes ** (1 + self.memory)
        if shape == (regimes, channels):
            return sum_observed(table, window)
        if shape != (regimes,):
            raise ValueError(
                f"`log_density` of {type(self).__name__} returned shape {shape}, but must return "
                f"({regimes},) or ({regimes}, {channels}); check `n_regimes` and `n_channels`."
            )
        # A joint density cannot leave a channel out, so such a row is reported, not guessed.
        partial_row = jnp.where(window.usable, jnp.nan, 0)
        return jnp.where(total(window.observed, jnp.logical_and), table, partial_row)

    return log_table


def _density_by_table(kind: type[Emission]) -> Callable:
    return lambda self, y, lags, exog: kind.log_table(self, one_row(y, lags, exog))[:, 0]


def _cdf_by_tails(kind: type[Emission]) -> Callable:
    return lambda self, y, lags, exog: kind.tails(self, y, lags, exog)[0]


def _tails_by_cdf(kind: type[Emission]) -> Callable:
    return lambda self, y, lags, exog: (below := kind.cdf(self, y, lags, exog), 1 - below)


_TWINS = (
    ("log_table", "log_density", _table_by_density),
    ("log_density", "log_table", _density_by_table),
    ("tails", "cdf", _tails_by_cdf),
    ("cdf", "tails", _cdf_by_tails),
)


def one_row(y: Array, lags: Array, exog: Array) -> Window:
    return Window.masking(*(jnp.asarray(a, float_dtype())[..., None] for a in (y, lags, exog)))


def sum_observed(terms: Float[Array, "regimes channels rows"], window: Window) -> Array:
    """Add up independent channels' log-densities, leaving out the missing."""
    return total(jnp.where(window.observed, terms, 0), axis=1)


def per_channel(value: Array, regimes: int, channels: int) -> Float[Array, "regimes channels"]:
    """A scalar, (regimes,) or (regimes, channels) parameter in the last of those shapes."""
    return jnp.broadcast_to(value[:, None] if value.ndim == 1 else value, (regimes, channels))
