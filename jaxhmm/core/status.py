"""Why a series can fail: checks that run inside the compiled pass, and their messages."""

import enum
from collections.abc import Iterator, Sequence
from functools import reduce
from types import ModuleType
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import float_dtype, if_any_on_cpu, total
from jaxhmm.core import validity
from jaxhmm.inputs.messages import InputError, Message, Place
from jaxhmm.inputs.series import Data, Rows

# Rounding must stay under this share of the noise.
RESOLUTION = 1 / 64
# So many more rows must be unresolved than resolved, so that an outlier never decides.
UNRESOLVED_ROWS = 3
# The rows of each call that are looked at, and how many rows a stream remembers.
TYPICAL_ROWS = 32
# Up to this many values, a check costs less than the branch that would skip it.
QUICK_SCREEN = 4096


class Status(enum.IntEnum):
    """The values of `.status`: why a series failed.

    Where several apply, bad input comes first, then invalid parameters, then the highest.

    Attributes:
        OK: No fault.
        IMPOSSIBLE: A row has probability zero under every regime that it can be in.
        UNDEFINED: The model gave NaN for a row.
        UNRESOLVED: A level of `y`, `exog` or `covariates` is too large for this precision to
            resolve a regime's noise.
        UNKNOWN_LABEL: A label is none of the regimes.
        MISSING_COVARIATE: A covariate that drives a transition is NaN.
        INFINITE: The input holds infinity.
        MISSING_LAGS: A forecast has no known lags to start from.
        INVALID_PARAMETERS: A parameter is outside its constraint.
    """

    OK = 0
    IMPOSSIBLE = 1
    UNDEFINED = 2
    UNRESOLVED = 3
    UNKNOWN_LABEL = 4
    MISSING_COVARIATE = 5
    INFINITE = 6
    MISSING_LAGS = 7
    INVALID_PARAMETERS = 8


class ValueSet(Protocol):
    """What is needed here of a channel's support."""

    @property
    def words(self) -> str: ...

    def contains(self, values: np.ndarray) -> ArrayLike: ...


def _faults(
    rows: Rows, n_regimes: int, log_table: bool, resumed: ArrayLike, xp: ModuleType
) -> Iterator[tuple[Status, str, Array]]:
    """Each kind of bad input, with flags of shape (..., T, columns)."""
    yield Status.INFINITE, "y", rows.y == np.inf if log_table else xp.isinf(rows.y)
    if rows.exog is not None:
        yield Status.INFINITE, "exog", xp.isinf(rows.exog)
    if rows.covariates is not None:
        yield Status.INFINITE, "covariates", xp.isinf(rows.covariates)
        # No transition leads into the first row of a new series.
        driving = (xp.arange(rows.covariates.shape[-2]) > 0) | resumed
        yield Status.MISSING_COVARIATE, "covariates", xp.isnan(rows.covariates) & driving[:, None]
    if rows.labels is not None:
        outside = (rows.labels < -1) | (rows.labels >= n_regimes)
        yield Status.UNKNOWN_LABEL, "labels", outside[..., None]


def screen(
    rows: Rows,
    n_regimes: int,
    log_table: bool,
    log_likelihood: Array | None = None,
    resumed: ArrayLike = False,
) -> Int[Array, ""]:
    """The status of a series, judged on its input alone. A `resumed` one follows earlier rows.

    A `log_likelihood` that any infinite `y` would spoil saves looking at `y` while it is finite.
    """
    fine = jnp.zeros((), jnp.int32)

    def look() -> Array:
        faults = _faults(rows, n_regimes, log_table, resumed, jnp)
        return reduce(
            jnp.maximum, (jnp.where(flags.any(), code.value, fine) for code, _, flags in faults)
        )

    if rows.y.size <= QUICK_SCREEN or any(array is not None for array in rows[1:]):
        return look()
    # A sum is finite only if every value is, and takes no array of flags.
    summed = rows.y.sum() if log_likelihood is None else log_likelihood
    return if_any_on_cpu(~jnp.isfinite(summed), look, lambda: fine)


def resolution_limit(noise: Array | np.ndarray | float) -> Array | np.ndarray | float:
    """The largest level at which JAX's precision still resolves `noise`."""
    return noise * float(RESOLUTION / np.finfo(float_dtype()).eps)


class Rounding(NamedTuple):
    """What rounding does to each value's density, in the regime where it does most."""

    coarse: Bool[Array, "channels rows"]  # some regime has noise that is too narrow for its level
    lost: Bool[Array, "channels rows"]  # and the value lies so near it that this counts
    shared: Bool[Array, "channels rows"]  # every regime gives the channel the same density
    far: Bool[Array, "channels rows"]  # the log density is too large to add another one to

    @classmethod
    def of(
        cls, scores: Float[Array, "peaks channels rows"], levels: Float[Array, "peaks channels _"]
    ) -> "Rounding":
        """From each value's distance to each peak of the density, and the size of the numbers
        that give that distance. Both are in units of the peak's width."""
        shift = levels * (np.finfo(levels.dtype).eps / 2)
        # The change in the log density, against its own size: so an outlier never counts.
        lost = shift * (jnp.abs(scores) + shift / 2) > RESOLUTION * (1 + scores**2)
        coarse = jnp.broadcast_to(total(shift > RESOLUTION, jnp.logical_or), lost.shape[1:])
        alike = total((scores == scores[0]) & (levels == levels[0]), jnp.logical_and)
        shared = alike.all(1, keepdims=True) & jnp.any(scores[0] != 0, 1, keepdims=True)
        far = scores[0] ** 2 * (np.finfo(levels.dtype).eps / 4) > RESOLUTION
        # Counted, since a GPU would write out every peak's flags before it took their union.
        lost = jnp.sum(lost, 0, dtype=jnp.int32) > 0
        return cls(coarse, lost, jnp.broadcast_to(shared, far.shape), far)

    @classmethod
    def none(cls, like: Float[Array, "channels rows"]) -> "Rounding":
        return cls._make(jnp.zeros(like.shape, bool) for _ in cls._fields)


def _unresolved_inputs(rows: Rows, model: PyTree) -> Iterator[tuple[str, Array]]:
    """Flags on the regressors and covariates whose term, once rounded, could be far out."""
    for role in ("exog", "covariates"):
        if (values := getattr(rows, role)) is not None:
            terms = abs(values) * validity.slopes(model, role, values.shape[-1])
            yield role, terms > resolution_limit(1.0)


def count_unresolved(
    count: Int[Array, " channels"],
    rows: Rows,
    length: Int[Array, ""],
    noise: Float[Array, " channels"] | None,
    model: PyTree,
) -> Int[Array, " channels"]:
    """Add to `count` the values that this precision cannot resolve, less those that it can."""
    if noise is None and rows.exog is rows.covariates is None:
        return count
    if len(rows.y) > TYPICAL_ROWS:
        places = jnp.arange(TYPICAL_ROWS) * jnp.maximum(length // TYPICAL_ROWS, 1)
        rows = Rows(*(a if a is None else a.at[places].get(mode="promise_in_bounds") for a in rows))
    lost = jnp.abs(rows.y) > (np.inf if noise is None else resolution_limit(noise))
    for _, flags in _unresolved_inputs(rows, model):
        lost |= flags.any(-1, keepdims=True)
    votes = jnp.where(jnp.isnan(rows.y), 0, jnp.where(lost, 1, -1))
    return jnp.clip(count + jnp.sum(votes, 0, dtype=jnp.int32), -TYPICAL_ROWS, TYPICAL_ROWS)


def judge(
    screened: Int[Array, ""],
    valid: Bool[Array, ""] | bool,
    unresolved: Int[Array, " channels"],
    lost: Bool[Array, ""] | bool,
    impossible: Bool[Array, ""],
    log_likelihood: Float[Array, ""],
) -> Int[Array, ""]:
    """The status of a series, once the engine has run. `lost` is of `Engine.loses_rows`."""
    broken = jnp.where(impossible, Status.IMPOSSIBLE.value, Status.UNDEFINED.value)
    status = jnp.where(jnp.isfinite(log_likelihood), Status.OK.value, broken)
    status = jnp.where(
        lost | jnp.any(unresolved >= UNRESOLVED_ROWS), Status.UNRESOLVED.value, status
    )
    if valid is not True:
        status = jnp.where(valid, status, Status.INVALID_PARAMETERS.value)
    return jnp.where(screened != 0, screened, status).astype(jnp.int32)


def outside(y: np.ndarray, support: Sequence[ValueSet] | None) -> np.ndarray:
    """Flags on the finite values that their channel cannot take."""
    flags = np.zeros(y.shape, bool)
    with np.errstate(invalid="ignore"):
        for channel, own in enumerate(support or ()):
            flags[..., channel] = np.logical_not(own.contains(y[..., channel]))
    return flags & np.isfinite(y)


def check_data(
    data: Data,
    n_regimes: int,
    log_table: bool = False,
    support: Sequence[ValueSet] | None = None,
    resumed: bool = False,
) -> None:
    """Raise if `screen` would fail any concrete series, or a value is outside `support`."""
    for number, part in enumerate(data.parts):
        rows = Rows(*(None if a is None else np.asarray(a) for a in part.with_channels()))
        faults = list(_faults(rows, n_regimes, log_table, resumed, np))
        if support is not None:
            faults.append((Status.IMPOSSIBLE, "y", outside(np.asarray(rows.y), support)))  # type: ignore[arg-type]
        for code, role, flags in faults:
            if not flags.any():
                continue
            within, row, column = np.unravel_index(flags.argmax(), (flags.size, *flags.shape[-2:]))
            place = data.place(number + int(within), int(row), int(column), role)
            if code is not Status.IMPOSSIBLE and not isinstance(place.column, str):
                place = place._replace(column=None)
            value = getattr(rows, role).flat[flags.argmax()]
            if support is not None and code is Status.IMPOSSIBLE:
                raise InputError(
                    place, f" is {value:.9g}, which is not {support[int(column)].words}."
                )
            if code is Status.INFINITE:
                raise InputError(place, " is infinite; use NaN for a missing value.")
            if code is Status.MISSING_COVARIATE:
                raise InputError(place, " is missing, but every transition needs its covariates.")
            raise InputError(place, f" is {value}, but the regimes are 0 to {n_regimes - 1}.")


def check_resolved(data: Data, model: PyTree) -> None:
    """Raise if it is a covariance, a regressor or a covariate that cannot be resolved."""
    for block in validity.blocks(model):
        cov = vars(block).get("cov")
        if cov is not None and not validity.keeps_every_direction(np.asarray(cov), float_dtype()):
            advice = "" if float_dtype() == np.float64 else ", or switch to float64"
            raise InputError(
                f"The channels are so nearly collinear that {float_dtype()} cannot hold `cov`; "
                f"give its Cholesky factor as `root`{advice}."
            )
    for role, flags in _unresolved_inputs(data.parts[0], model):
        if (shares := np.asarray(flags).mean(0)).max() >= 0.5:
            place = data.place(None, None, int(shares.argmax()), role)
            raise InputError(_unresolved(Message("The level of ", place), "its effect"))


def check_parameters(model: PyTree) -> None:
    """Raise if a parameter of this concrete model is outside its constraint."""
    if violation := validity.violation(model):
        raise InputError(
            f"A parameter has left its constraint ({violation}); to optimise a model, "
            "use `jh.tune` or `jh.unconstrained`, which stay inside."
        )


def _unresolved(subject: str, what: str) -> Message:
    if float_dtype() == np.float64:
        return Message(subject, f" is too large beside {what} even for float64; subtract it.")
    return Message(
        subject,
        f" is too large for float32 to resolve {what}; subtract the level, "
        'or switch to float64 with jax.config.update("jax_enable_x64", True).',
    )


def explain(status: int, row: Place | int | None) -> Message:
    """The message for a series that passed the checks above. `row` is where it failed."""
    place = "This row" if row is None else row if isinstance(row, Place) else Place(row=row)
    if status == Status.IMPOSSIBLE:
        return Message(
            place,
            " is impossible under every regime that the series can be in there; "
            "check its value and label, and the model's zeros.",
            " A value over 1e19 sd out needs float64." * (float_dtype() == np.float32),
        )
    if status in (Status.UNDEFINED, Status.INVALID_PARAMETERS):
        return Message(
            place,
            " has an undefined log-density; "
            "check the model's parameters, and that its emission can take this row.",
        )
    if status == Status.MISSING_LAGS:
        return Message(
            "The forecast needs the last rows as its lags, and some are missing; "
            "pass the series as `y`, with enough whole rows before its last gap."
        )
    if status == Status.INFINITE:
        return Message(
            "The data hold a value that is too large for float32; rescale them, or use float64."
        )
    return _unresolved("The data's level", "a regime's noise")
