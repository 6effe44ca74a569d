"""The options of a fit, checked once, for everything that takes them or passes them on."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxhmm.core.model import Model
from jaxhmm.core.parameters import check_count
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting.hmm import families
from jaxhmm.fitting.hmm.families import Family
from jaxhmm.fitting.prior import Prior
from jaxhmm.fitting.restrictions import EMISSION, SWITCHES, Restrictions, with_values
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
    start: Model | None = None
    prior: Prior | None = None
    n_starts: int | None = None
    max_iter: int = MAX_ITER
    tol: float | None = None
    sort_by: str | None = None
    pool: bool = True
    key: Array | None = None
    restarts: bool = False  # whether a `start` is only the first of many, as in `fit`

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        families.check_options(self._given(f"{STRUCTURAL} n_starts sort_by"))
        tol, start = self.tol, self.start
        if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= tol < math.inf):
            raise InputError(Option("tol"), f" must be a number of at least 0, not {tol!r}.")
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise InputError(Option("prior"), " must be made by `jh.Prior(strength, stickiness)`.")
        if start is not None:
            check_model("start", start)
        if self.restrictions.fixed and not (isinstance(self.fixed, Mapping) or self.has_values):
            example = ", or values as in ", Option("fixed", {f"{EMISSION}sd": 1}), "."
            raise InputError(Option("fixed"), " needs values: give a ", Option("start"), *example)

    def _given(self, names: str) -> dict[str, Any]:
        return {name: value for name in names.split() if (value := getattr(self, name)) is not None}

    @functools.cached_property
    def restrictions(self) -> Restrictions:
        return Restrictions.of(self.switching, self.fixed, self.tied)

    @property
    def structure(self) -> dict[str, Any]:
        """Those that describe an HMM, as far as they were given."""
        return self._given(STRUCTURAL)

    @property
    def names(self) -> Names:
        """The columns that the input must have."""
        return Names() if self.start is None else self.start.names

    @property
    def has_values(self) -> bool:
        """Whether the user gave a model or an emission, whose structure is then final."""
        members = families.members(self.family)
        return self.start is not None or any(isinstance(each, Emission) for each in members)

    @property
    def has_restarts(self) -> bool:
        if self.start is None:
            return True
        return self.restarts if self.n_starts is None else self.n_starts > 1

    def changed(self, **changes: Any) -> "FitOptions":
        return dataclasses.replace(self, **changes)

    def with_family_of(self, data: Data) -> "FitOptions":
        """These options, with the family that `data` imply, so that other rows get the same."""
        if self.family is not None or self.start is not None:
            return self
        return self.changed(family=families.by_data(self.structure, data))

    def template(self, data: Data) -> Any:
        """The start, or else a model of the right structure; either with its fixed values."""
        structure = self.structure
        with jax.ensure_compile_time_eval():
            if self.start is None:
                model: Model = families.template_of(structure, data)
            elif isinstance(self.start, HMM):
                model = families.adopted(self.start, structure)
            else:
                model = self.start
                self._check_structure(model, structure)
            return with_values(model, self.fixed) if isinstance(self.fixed, Mapping) else model

    def _check_structure(self, start: Model, structure: dict[str, Any]) -> None:
        """Refuse the options that describe an HMM."""
        if structure.get("n_regimes") == start.n_regimes:
            del structure["n_regimes"]
        if self.sort_by is not None:
            structure["sort_by"] = self.sort_by
        if self.restrictions.switching != tuple(SWITCHES):
            structure["switching"] = self.switching
        for name in structure:
            kind = type(start).__name__
            raise InputError(
                Option(name), " cannot apply, since ", Option("start"), f" is a whole {kind}."
            )


def check_model(name: str, value: Any) -> None:
    if not isinstance(value, Model):
        advice = "; pass its `.model`" if hasattr(value, "model") else ""
        kind = type(value).__name__
        raise InputError(Option(name), f" must be a model such as an HMM, not a {kind}{advice}.")
