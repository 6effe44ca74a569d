"""Why a series can fail: checks that run inside the compiled pass, and their messages."""

import enum
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, if_any
from jaxhmm.inputs.series import Rows

# Rounding must stay under this share of the noise.
RESOLUTION = 1 / 64
# So many more rows must be unresolved than resolved, so that an outlier never decides.
UNRESOLVED_ROWS = 3
# The rows of each call that are looked at, and how many rows a stream remembers.
TYPICAL_ROWS = 32
QUICK_SCREEN = 256


class Status(enum.IntEnum):
    """The values of `.status`. Where several apply, the highest is reported."""

    OK = 0
    IMPOSSIBLE = 1  # a row has probability zero
    UNDEFINED = 2  # the model gave NaN
    UNRESOLVED = 3  # the level is too large beside the noise for this precision
    UNKNOWN_LABEL = 4
    MISSING_COVARIATE = 5
    INFINITE = 6
    MISSING_LAGS = 7  # of a forecast only


def _faults(rows: Rows, n_regimes: int, log_table: bool, xp: Any) -> list[tuple[Status, str, Any]]:
    """Each kind of bad input, with flags of shape (T, columns)."""
    faults = [(Status.INFINITE, "y", rows.y == np.inf if log_table else xp.isinf(rows.y))]
    if rows.exog is not None:
        faults.append((Status.INFINITE, "exog", xp.isinf(rows.exog)))
    if rows.covariates is not None:
        faults.append((Status.INFINITE, "covariates", xp.isinf(rows.covariates)))
        faults.append((Status.MISSING_COVARIATE, "covariates", xp.isnan(rows.covariates)))
    if rows.labels is not None:
        outside = (rows.labels < -1) | (rows.labels >= n_regimes)
        faults.append((Status.UNKNOWN_LABEL, "labels", outside[..., None]))
    return faults


def screen(rows: Rows, n_regimes: int, log_table: bool, telltale: Any = None) -> Int[Array, ""]:
    """The status of a series, judged on its input alone.

    `telltale` is a number that is finite only if all of `y` is, if the caller has one.
    """
    fine = jnp.zeros((), jnp.int32)

    def look() -> Array:
        faults = _faults(rows, n_regimes, log_table, jnp)
        return reduce(
            jnp.maximum, (jnp.where(flags.any(), code.value, fine) for code, _, flags in faults)
        )

    if rows.y.size < QUICK_SCREEN or any(array is not None for array in rows[1:]):
        return look()
    # A sum is finite only if every value is, and takes no array of flags.
    return if_any(~jnp.isfinite(rows.y.sum() if telltale is None else telltale), look, lambda: fine)


def resolution_limit(noise: Any) -> Any:
    """The largest level at which JAX's precision still resolves `noise`."""
    return noise * (RESOLUTION / np.finfo(float_dtype()).eps)


def count_unresolved(
    count: Int[Array, " channels"],
    y: Float[Array, "rows channels"],
    length: Int[Array, ""],
    noise: Float[Array, " channels"],
) -> Int[Array, " channels"]:
    """Add to `count` the values that this precision cannot resolve, less those that it can."""
    if len(y) > TYPICAL_ROWS:
        places = jnp.arange(TYPICAL_ROWS) * jnp.maximum(length // TYPICAL_ROWS, 1)
        y = y.at[places].get(mode="promise_in_bounds")
    size, limit = jnp.abs(y), resolution_limit(noise)
    count += jnp.sum((size > limit).astype(jnp.int32) - (size <= limit), 0, dtype=jnp.int32)
    return jnp.clip(count, -TYPICAL_ROWS, TYPICAL_ROWS)


def judge(
    screened: Int[Array, ""],
    unresolved: Int[Array, " channels"],
    impossible: Bool[Array, ""],
    log_likelihood: Float[Array, ""],
) -> Int[Array, ""]:
    """The status of a series, once the engine has run."""
    broken = jnp.where(impossible, Status.IMPOSSIBLE.value, Status.UNDEFINED.value)
    status = jnp.where(jnp.isfinite(log_likelihood), Status.OK.value, broken)
    status = jnp.where(jnp.any(unresolved >= UNRESOLVED_ROWS), Status.UNRESOLVED.value, status)
    return jnp.maximum(screened, status).astype(jnp.int32)


def check_input(rows: Rows, n_regimes: int, log_table: bool = False, where: str = "") -> None:
    """Raise if `screen` would fail this concrete series, and name the row."""
    rows = Rows(*(None if array is None else np.asarray(array) for array in rows))
    for code, role, flags in _faults(rows, n_regimes, log_table, np):
        if flags.any():
            row = int(np.argmax(flags.any(-1)))
            place = f"Row {row} of `{role}`{where}" if len(flags) > 1 else f"`{role}`{where}"
            if code is Status.INFINITE:
                raise ValueError(f"{place} is infinite; use NaN for a missing value.")
            if code is Status.MISSING_COVARIATE:
                raise ValueError(f"{place} is missing, but every transition needs its covariates.")
            raise ValueError(
                f"{place} is {rows.labels[row]}, but the regimes are 0 to {n_regimes - 1}."
            )


def explain(status: int, row: int | None) -> str:
    """The message for a series whose input passed `check_input`."""
    place = "This row" if row is None else f"Row {row}"
    if status == Status.IMPOSSIBLE:
        return (
            f"{place} is impossible under every regime that the series can be in there; "
            "check its value and label, and the model's zeros."
        )
    if status == Status.UNDEFINED:
        return (
            f"{place} has an undefined log-density; "
            "check the model's parameters, and that its emission can take this row."
        )
    if status == Status.MISSING_LAGS:
        return (
            "The forecast needs the last rows as its lags, and some are missing; "
            "pass the series as `y`, with enough whole rows before its last gap."
        )
    if status == Status.INFINITE:
        return "The data hold a value that is too large for float32; rescale them, or use float64."
    if float_dtype() == np.float64:
        return "The data's level is too large beside its noise even for float64; subtract it."
    return (
        "The data's level is too large for float32 to resolve its noise; subtract the level, "
        'or switch to float64 with jax.config.update("jax_enable_x64", True).'
    )
