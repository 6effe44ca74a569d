"""The base class of everything that a regime can emit."""

import abc
import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import float_dtype, matmul, total
from jaxhmm.core.estimation import Estimable, FitContext, Weighted, column_name, weighted_estimate
from jaxhmm.core.parameters import derived
from jaxhmm.core.paths import Parameter, trainable, with_parameters
from jaxhmm.emissions.window import Window, sum_over_rows
from jaxhmm.inputs.messages import Message
from jaxhmm.inputs.series import Names, Rows
from jaxhmm.inputs.units import Units, typical_size

# Noise is at least this share of a channel's typical step from one row to the next.
QUIETEST = 1e-4
DEAD_VARIANCE = 1e-6  # in standard units, of a channel that never varies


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


class Follows(enum.IntEnum):
    """Which changes of an input's units an emission can follow."""

    NOTHING = 0
    SCALE = 1
    CENTRE_AND_SCALE = 2


class Collapse(NamedTuple):
    """The ways in which a regime can owe its likelihood to a few rows."""

    thin: Bool[Array, " regimes"]  # it has too few rows for its parameters
    narrow: Bool[Array, " regimes"]  # it has a handful that lie far closer together than others'
    constant: Bool[Array, "regimes channels"]  # its noise is on the floor


class Emission(Estimable):
    """The distribution of a row given its regime. Subclass it for a family of your own.

    A subclass declares its parameters with `parameter`, and gives `log_density`. Set `order`,
    `n_channels` and `n_exog` on it if it has lags, several channels or regressors. `sample` is
    needed only to sample and forecast, `cdf` only for residuals and exact quantiles, and `m_step`
    only to fit by EM.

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

    @derived
    def n_regimes(self) -> int:
        """By default, the length of the first parameter that is not a scalar."""
        return next(leaf.shape[0] for leaf in jax.tree.leaves(self) if getattr(leaf, "shape", ()))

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
    def reads_log_table(self) -> bool:
        """Whether `y` holds log-likelihoods rather than values."""
        return False

    @property
    def can_sample(self) -> bool:
        """Whether it can draw rows."""
        return type(self).sample is not Emission.sample and not self.reads_log_table

    @property
    def support(self) -> tuple[Support, ...]:
        """The values that each channel can take. Others are refused by name."""
        return (REAL,) * self.n_channels

    @abc.abstractmethod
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

        return jax.tree.map(permute, self, is_leaf=lambda a: a is not self and _is_emission(a))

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

    def moments(self, exog: Array) -> tuple[Array, Array] | None:
        """Each regime's mean and variance, (regimes, channels), where there are no lags.

        Args:
            exog: A row's regressors.
        """
        return None

    def row_moments(self, lags: Array, exog: Array) -> tuple[Array, Array] | None:
        """As `moments`, given the lags. With `memory`, there is a row for each path.

        Args:
            lags: The rows before it, newest first.
            exog: Its regressors.
        """
        return None if self.order else self.moments(exog)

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

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        """The log-density of what is observed in each row; 0 where nothing is.

        Args:
            window: The rows, with their lags and regressors.
        """
        table = jax.vmap(self.log_density, -1, -1)(window.y, window.lags, window.exog)
        shape, regimes, channels = table.shape[:-1], self.n_regimes, len(window.y)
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
        """A whole series, as `log_table` and the hooks of a fit take it.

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

    # What a fit uses, beside the hooks of `Estimable`. Rows that are not usable have no weight.

    @classmethod
    def template(cls, blueprint: Blueprint) -> "Emission":
        """An emission of the shape that is asked for, with values that suit standard units.

        Args:
            blueprint: The options, and the widths of the data.
        """
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The options of `fit_hmm` whose `template` has this structure."""
        return {}

    def log_terms(self, data: Window) -> Float[Array, "regimes rows"]:
        return self.log_table(data)

    def imaginary_weights(self, data: Window, context: FitContext) -> Array:
        # The sample's own rows are draws from the one-regime fit.
        regimes, paths = self.n_regimes, self.n_regimes**self.memory
        each = context.strength.max() / (paths * jnp.maximum(data.usable.sum(), 1))
        return jnp.broadcast_to(each * data.usable, (regimes * paths, len(data.usable)))

    def sum_over_rows(self, statistic: Callable[[Any, Array], Any], rows: Weighted) -> PyTree:
        return sum_over_rows(statistic, *rows)

    @property
    def uses_em(self) -> bool:
        return type(self).m_step is not Emission.m_step

    @property
    def is_smooth(self) -> bool:
        """Whether the density is known to have second derivatives in its parameters."""
        return False

    @property
    def light_tails(self) -> np.ndarray:
        """The channels on which one wild value spoils the estimates."""
        return np.zeros(self.n_channels, bool)

    @property
    def can_collapse(self) -> np.ndarray:
        """The channels on which a regime could give a repeated value an unbounded density."""
        return np.array([not support.discrete for support in self.support])

    def maximise(self, statistics: Any, context: FitContext) -> Self:
        return self.m_step(*statistics)

    def start(
        self,
        window: Window,
        weights: Float[Array, "regimes rows"],
        draw: Array,
        context: FitContext,
    ) -> Self:
        """Where `maximise` begins, for a first sharing of the rows.

        Args:
            window: The rows, with their lags and regressors.
            weights: Each row's share in each regime.
            draw: A uniform number, which differs from start to start.
            context: What is held or shared, the prior, and the floor of the noise.
        """
        if self.uses_em:
            return self
        mean, variance = weighted_moments(window, weights)
        # A guess from the fields' roles. Each regime keeps it only if it fits better.
        guess = {
            path: (mean if item.role == "level" else jnp.sqrt(variance)).reshape(item.value.shape)
            for path, item in trainable(self).items()
            if item.role in ("level", "scale")
            and item.value.shape[:1] == mean.shape[:1]
            and item.value.size == mean.size
        }
        weights = jnp.repeat(weights, self.n_regimes**self.memory, 0)
        return weighted_estimate(self, with_parameters(self, guess), Weighted(window, weights))

    def noise_limits(
        self, steps: Float[Array, "rows channels"], resolution: Array, dead: Array
    ) -> tuple[Array, Array]:
        """Each channel's least variance, and whether it has no variance of its own at all.

        At the floor of rounded data, a density
        times the `resolution` is at most 1, as a probability is.

        Args:
            steps: Differences of neighbouring rows.
            resolution: Of each channel, if it is rounded; else 0.
            dead: Whether each channel never varies.
        """
        step = typical_size(steps)
        quietest = QUIETEST * jnp.where(step > 0, jnp.minimum(step, 1), 1)
        floor = jnp.maximum(quietest**2, resolution**2 / math.tau)
        return jnp.where(dead, DEAD_VARIANCE, floor), dead

    def collapse(self, occupancy: Float[Array, " regimes"], context: FitContext) -> Collapse:
        """Which regimes have collapsed, given their expected numbers of rows.

        Args:
            occupancy: Each regime's expected number of rows.
            context: What is held or shared, the prior, and the floor of the noise.
        """
        thin = occupancy < jnp.minimum(1.5, 0.5 * occupancy.mean())
        return Collapse(thin, jnp.zeros_like(thin), jnp.zeros((len(thin), self.n_channels), bool))

    def weak_prior(self, window: Window, weights: Array, context: FitContext) -> Array:
        """For each channel whose estimates have run off, the `strength` that holds them; else 0.

        Args:
            window: The rows, with their lags and regressors.
            weights: Each row's share in each regime.
            context: What is held or shared, the prior, and the floor of the noise.
        """
        return jnp.zeros(self.n_channels)

    def shortage(self, rows: int, context: FitContext) -> Message | None:
        """What so many usable rows are too few for, as the end of a sentence; None if enough.

        Args:
            rows: The number of usable rows.
            context: What is held or shared, the prior, and the floor of the noise.
        """
        return None

    def follows(self, context: FitContext) -> tuple[np.ndarray, int]:
        """The changes of units that `rescaled` can follow: of each channel, and of `exog`.

        Args:
            context: What is held or shared, the prior, and the floor of the noise.
        """
        return np.full(self.n_channels, Follows.NOTHING), Follows.NOTHING

    def measured(self, window: Window) -> Bool[Array, "channels rows"]:
        """The values whose density changes with the units: those that are not on an atom.

        Args:
            window: The rows, with their lags and regressors.
        """
        return window.observed

    def rescaled(self, y: Units, exog: Units) -> Self:
        """The emission that says of rows in these units what this one says of the rows.

        Args:
            y: The units of each channel.
            exog: The units of each regressor.
        """
        return self

    def sort_keys(self) -> tuple[Array, Array, Array] | None:
        """Each regime's long-run level, its mean and its variance, on the first channel."""
        found = None if self.order else self.moments(jnp.zeros(self.n_exog))
        return None if found is None else (found[0][:, 0], found[0][:, 0], found[1][:, 0])

    def storable(self, dtype: np.dtype) -> Self:
        """This emission, or a batch of them, on the host, in a form that `dtype` can hold.

        Args:
            dtype: The precision of the fitted model.
        """
        return self

    def label(self, path: str, item: Parameter, index: tuple[int, ...], names: Names) -> str:
        wide = self.n_channels > 1 and item.value.shape[1:2] == (self.n_channels,)
        channel = column_name(names.columns, "channel", index[0]) if wide else ""
        if item.role == "slope" and len(index) == 1 + wide:
            return column_name(names.exog_columns, "exog", index[-1]) + f" on {channel}" * wide
        return super().label(path, item, index[wide:], names) + f" of {channel}" * wide


def _is_emission(node: Any) -> bool:
    return isinstance(node, Emission)


class TableEmission(Emission):
    """An emission written for many rows at once, which is how the built-in ones are fast."""

    @abc.abstractmethod
    def log_table(self, window: Window) -> Float[Array, "regimes rows"]: ...

    def log_density(self, y: Array, lags: Array, exog: Array) -> Float[Array, " regimes"]:
        return self.log_table(one_row(y, lags, exog))[:, 0]

    def cdf(self, y: Array, lags: Array, exog: Array) -> Float[Array, "regimes channels"]:
        return self.tails(y, lags, exog)[0]

    def tails(self, y: Array, lags: Array, exog: Array) -> tuple[Array, Array]:
        raise ValueError(f"{type(self).__name__} has no ordered values, so no pseudo-residuals.")

    @property
    def is_smooth(self) -> bool:
        return True


def one_row(y: Array, lags: Array, exog: Array) -> Window:
    return Window.masking(*(jnp.asarray(a, float_dtype())[..., None] for a in (y, lags, exog)))


def sum_observed(terms: Float[Array, "regimes channels rows"], window: Window) -> Array:
    """Add up independent channels' log-densities, leaving out the missing."""
    return total(jnp.where(window.observed, terms, 0), axis=1)


def weighted_moments(window: Window, weights: Float[Array, "regimes rows"]) -> tuple[Array, Array]:
    """Each regime's mean and variance of each channel's observed values."""
    seen = matmul(weights, window.observed.T.astype(weights.dtype)) + 1e-9
    mean = matmul(weights, jnp.where(window.observed, window.y, 0).T) / seen
    squares = jnp.where(window.observed, window.y - mean[..., None], 0) ** 2
    return mean, jnp.sum(weights[:, None] * squares, -1) / seen


def centring(context: FitContext, level: str) -> Follows:
    """Centring an input mixes its slopes with `level`, which must then be free to move."""
    restricted = level in context.held or level in context.shared
    return Follows.SCALE if restricted else Follows.CENTRE_AND_SCALE


def per_channel(value: Array, regimes: int, channels: int) -> Float[Array, "regimes channels"]:
    """A scalar, (regimes,) or (regimes, channels) parameter in the last of those shapes."""
    return jnp.broadcast_to(value[:, None] if value.ndim == 1 else value, (regimes, channels))
