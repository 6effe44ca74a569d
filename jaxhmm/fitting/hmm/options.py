"""The options of a fit, checked once, for `fit_hmm` and for everything that passes them on."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxhmm.core.parameters import check_count
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting.hmm import families
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.hmm.prior import Prior
from jaxhmm.fitting.hmm.restrictions import EMISSION, SWITCHES, Restrictions, with_values
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Names

MAX_ITER = 500
STRUCTURAL = "n_regimes order family form volatility covariance initial n_components n_symbols"


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """As `fit_hmm` describes them."""

    n_regimes: int | None = None
    order: int | None = None
    family: Family | None = None
    form: str | None = None
    volatility: str | None = None
    covariance: str | None = None
    initial: str | None = None
    n_components: int | None = None
    n_symbols: int | None = None
    switching: Iterable[str] = tuple(SWITCHES)
    fixed: Iterable[str] | Mapping[str, Any] = ()
    tied: Iterable[Iterable[str]] = ()
    start: HMM | None = None
    prior: Prior | None = None
    n_starts: int | None = None
    max_iter: int = MAX_ITER
    tol: float | None = None
    sort_by: str | None = None
    pool: bool = True
    key: Array | None = None

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        families.check_options(self._given(f"{STRUCTURAL} n_starts sort_by"))
        tol, start = self.tol, self.start
        if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= tol < math.inf):
            raise InputError(Option("tol"), f" must be a number of at least 0, not {tol!r}.")
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise InputError(Option("prior"), " must be made by `jh.Prior(strength, stickiness)`.")
        if start is not None and not isinstance(start, HMM):
            advice = "; pass its `.model`" if hasattr(start, "model") else ""
            kind = type(start).__name__
            raise InputError(Option("start"), f" must be an HMM, not a {kind}{advice}.")
        if self.restrictions.fixed and not (isinstance(self.fixed, Mapping) or self.has_values):
            example = ", or values as in ", Option("fixed", {f"{EMISSION}sd": 1}), "."
            raise InputError(Option("fixed"), " needs values: give a ", Option("start"), *example)

    def _given(self, names: str) -> dict[str, Any]:
        return {name: value for name in names.split() if (value := getattr(self, name)) is not None}

    @functools.cached_property
    def restrictions(self) -> Restrictions:
        return Restrictions.of(self.switching, self.fixed, self.tied)

    @property
    def names(self) -> Names:
        """The columns that the input must have."""
        return Names() if self.start is None else self.start.names

    @property
    def has_values(self) -> bool:
        """Whether the user gave a model or an emission, whose structure is then final."""
        members = families.members(self.family)
        return self.start is not None or any(isinstance(each, Emission) for each in members)

    def changed(self, **changes: Any) -> "FitOptions":
        return dataclasses.replace(self, **changes)

    def with_family_of(self, data: Data) -> "FitOptions":
        """These options, with the family that `data` imply, so that other rows get the same."""
        if self.family is not None or self.start is not None:
            return self
        return self.changed(family=families.by_data(self._given(STRUCTURAL), data))

    def template(self, data: Data) -> HMM:
        """The start, or else a model of the right structure; either with its fixed values."""
        structure = self._given(STRUCTURAL)
        with jax.ensure_compile_time_eval():
            if self.start is None:
                model = families.template_of(structure, data)
            else:
                model = families.adopted(self.start, structure)
            return with_values(model, self.fixed) if isinstance(self.fixed, Mapping) else model
