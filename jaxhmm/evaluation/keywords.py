"""The options of `fit_hmm`, for the functions that pass them on to a fit of each series."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from jaxtyping import Array, ArrayLike

from jaxhmm.core.model import Model
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.prior import Prior
from jaxhmm.inputs.messages import InputError, Option


class ModelKeywords(TypedDict, total=False):
    """Those that make sense for any number of regimes."""

    order: int | None
    family: Family | None
    form: Literal["intercept", "hamilton"] | None
    volatility: Literal["garch", "gjr"] | None
    switching: Iterable[str]
    covariance: Literal["full", "diagonal"] | None
    initial: Literal["stationary", "free"] | None
    fixed: Iterable[str] | Mapping[str, ArrayLike]
    prior: Prior | None
    n_starts: int | None
    max_iter: int
    tol: float | None
    sort_by: Literal["level", "variance"] | None
    n_components: int | None
    n_symbols: int | None


class FitKeywords(ModelKeywords, total=False):
    n_regimes: int | None
    start: Model | None
    tied: Iterable[Iterable[str]]
    key: Array | None


def options_for_each(caller: str, keywords: Mapping[str, Any]) -> FitOptions:
    if unknown := keywords.keys() - {*FitKeywords.__annotations__, "pool"}:
        raise TypeError(f"{caller}() got an unexpected keyword argument {min(unknown)!r}")
    if keywords.get("pool"):
        raise InputError(
            f"`{caller}` fits each series by itself, so it takes no ", Option("pool", True), "."
        )
    return FitOptions(**{**keywords, "pool": False})
