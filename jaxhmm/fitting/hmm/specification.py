"""From the options of `fit_hmm` to a model of the right shape, and what in it is held or shared."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.constraints import simplex
from jaxhmm.core.parameters import check_all
from jaxhmm.core.unconstrained import Masks, entries_named, parameters_of, with_parameters
from jaxhmm.emissions.discrete import Categorical, Poisson
from jaxhmm.emissions.gaussian import Autoregression, Gaussian
from jaxhmm.emissions.hamilton import HamiltonAutoregression, check_paths
from jaxhmm.emissions.mixture import GaussianMixture
from jaxhmm.inference.exact.model import HMM

SWITCHES = {
    "level": ("mean", "intercept", "rate", "probs", "weights"),
    "ar": ("ar",),
    "exog": ("exog",),
    "variance": ("sd", "cov", "dof"),
}
CHOICES = {
    "family": ("gaussian", "student", "poisson", "categorical", "mixture"),
    "form": ("intercept", "hamilton"),
    "covariance": ("full", "diagonal"),
    "initial": ("stationary", "free"),
    "sort_by": ("level", "variance"),
}
FIRST_DOF = 6.0


@dataclasses.dataclass(frozen=True)
class Restrictions:
    """`switching` and `fixed`, as given to `fit_hmm`."""

    switching: tuple[str, ...] = tuple(SWITCHES)
    fixed: tuple[str, ...] = ()

    def masks(self, model: HMM) -> tuple[Masks, Masks]:
        """The held and the shared entries, for those parameters that have any."""
        held, found = entries_named(model, self.fixed), parameters_of(model)
        for path, item in found.items():
            held[path] |= not item.trainable
        # Only differences between the moves, or between the symbols, can be estimated.
        if isinstance(model.chain, CovariateChain):
            staying = np.eye(model.chain.n_regimes, dtype=bool)
            held["chain.intercept"] |= staying
            held["chain.effects"] |= staying[..., None]
        if isinstance(model.emission, Categorical) and model.emission.exog is not None:
            held["emission.exog"][..., 0, :] = True
        for word in self.switching:
            if word not in SWITCHES and not word.startswith("emission."):
                raise ValueError(
                    f"`switching` holds {word!r}, but takes {', '.join(map(repr, SWITCHES))} "
                    "or entries such as 'emission.exog[:, 0]'."
                )
        named = entries_named(model, [word for word in self.switching if word not in SWITCHES])
        common = [
            name for word, names in SWITCHES.items() if word not in self.switching for name in names
        ]
        shared = {
            path: np.broadcast_to(~(mask | held[path]).any(0), mask.shape)
            for path, mask in named.items()
            if path.removeprefix("emission.") in common and mask.ndim and len(mask) > 1
        }
        return _with_any(held), _with_any(shared)


def _with_any(masks: Masks) -> Masks:
    return {path: mask for path, mask in masks.items() if mask.any()}


@dataclasses.dataclass(frozen=True)
class Shape:
    """The options of `fit_hmm` that say which blocks the model has, and their sizes."""

    n_regimes: int
    order: int = 0
    family: str = "gaussian"
    form: str = "intercept"
    covariance: str = "full"
    initial: str = "stationary"
    n_components: int = 2
    n_symbols: int = 0
    channels: int = 1
    exog: int = 0
    covariates: int = 0

    def __post_init__(self) -> None:
        if self.order and self.family in ("poisson", "categorical", "mixture"):
            raise ValueError(f"The {self.family} family has no lags, so `order` must be 0.")
        if self.form == "hamilton" and self.family not in ("gaussian", "student"):
            raise ValueError(
                f"Hamilton's form is an autoregression, not of the {self.family} family."
            )
        if self.exog and (self.form == "hamilton" or self.family == "mixture"):
            which = "Hamilton's form" if self.form == "hamilton" else "A mixture"
            raise ValueError(f"{which} takes no `exog`; use the default form and family.")
        if self.form == "hamilton":
            check_paths(self.n_regimes, self.order)


@functools.lru_cache(maxsize=64)
def blank_model(shape: Shape, dtype: np.dtype) -> HMM:
    """A model of this shape, with values that suit data in standard units."""
    regimes = shape.n_regimes
    transition = np.full((regimes, regimes), 1 / regimes)
    initial = transition[0] if shape.initial == "free" else None
    chain: Any = MarkovChain(transition, initial)
    if shape.covariates:
        chain = CovariateChain(
            0 * transition, np.zeros((regimes, regimes, shape.covariates)), initial
        )
    return HMM(chain, _blank_emission(shape))


def _blank_emission(shape: Shape) -> Any:
    regimes, wide = shape.n_regimes, (shape.channels,) * (shape.channels > 1)
    parts = (regimes, shape.n_components) if shape.family == "mixture" else (regimes,)
    level = np.zeros(parts + wide)
    noise: dict[str, Any] = {"sd": level + 1}
    if wide and shape.covariance == "full":
        noise = {"cov": level[..., None] + np.eye(shape.channels)}
    if shape.family == "student":
        noise["dof"] = np.full(regimes, FIRST_DOF)
    if shape.family == "categorical":
        level = np.full((*level.shape, shape.n_symbols), 1 / shape.n_symbols)
    exog = np.zeros((*level.shape, shape.exog)) if shape.exog else None
    ar = np.zeros((regimes, shape.order, *wide, *wide))
    if shape.family == "poisson":
        return Poisson(level + 1, exog)
    if shape.family == "categorical":
        return Categorical(level, exog)
    if shape.family == "mixture":
        return GaussianMixture(np.full(parts, 1 / shape.n_components), level, **noise)
    if shape.form == "hamilton":
        return HamiltonAutoregression(level, ar, **noise)
    if shape.order or shape.exog or "dof" in noise:
        return Autoregression(level, ar, exog=exog, **noise)
    return Gaussian(level, **noise)


def options_of(model: HMM) -> dict[str, Any]:
    """The options of `fit_hmm` that one model's structure implies."""
    emission = model.emission
    families: dict[type, str] = {
        Poisson: "poisson",
        Categorical: "categorical",
        GaussianMixture: "mixture",
    }
    student = getattr(emission, "dof", None) is not None
    options = {
        "n_regimes": model.chain.n_regimes,
        "order": emission.order,
        "family": families.get(type(emission), "student" if student else "gaussian"),
        "form": "hamilton" if isinstance(emission, HamiltonAutoregression) else "intercept",
    }
    if emission.n_channels > 1:
        options["covariance"] = "diagonal" if getattr(emission, "cov", None) is None else "full"
    return options


def with_values(model: HMM, fixed: dict[str, Any]) -> HMM:
    """`model` with the named entries set. The rest of a row of probabilities makes room."""
    found, held = parameters_of(model), entries_named(model, fixed)
    if is_traced((model, fixed)):
        raise ValueError("Under `jit`, put fixed values in `start` and name them in `fixed`.")
    values = {path: np.array(item.value, float) for path, item in found.items()}
    for name, value in fixed.items():
        for path, mask in _with_any(entries_named(model, name)).items():
            try:
                whole = mask.all() and np.size(value) != mask.sum()
                values[path][mask] = (
                    np.broadcast_to(value, mask.shape).ravel() if whole else np.ravel(value)
                )
            except ValueError:
                raise ValueError(
                    f"`fixed[{name!r}]` has shape {np.shape(value)}, but names {mask.sum()} values."
                ) from None
    for path, value in values.items():
        if found[path].constraint is simplex and held[path].any():
            room = 1 - (value * held[path]).sum(-1, keepdims=True)
            rest = np.maximum((value * ~held[path]).sum(-1, keepdims=True), 1e-300)
            values[path] = np.where(held[path], value, value * room / rest)
    changed = with_parameters(
        model, {path: to_float_array(value) for path, value in values.items()}
    )
    for block in (changed.chain, changed.emission):
        check_all(block)
    return changed
