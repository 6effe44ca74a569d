"""From the options of `fit_hmm` and the data to a model of the right structure."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhmm.backend.numerics import cast_floats, is_traced
from jaxhmm.chains.covariate import CovariateChain
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.parameters import check_all, check_count
from jaxhmm.emissions import registry
from jaxhmm.emissions.base import Blueprint, Emission
from jaxhmm.emissions.product import Product
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data

Family = str | Emission | Sequence[str | Emission] | Mapping[str, str | Emission]
MOST_NUMBERS = 10**7
CHOICES = {
    "form": ("intercept", "hamilton"),
    "covariance": ("full", "diagonal"),
    "volatility": ("garch", "gjr"),
    "initial": ("stationary", "free"),
    "sort_by": ("level", "variance"),
}
# Values that ask for nothing, so every family obeys them.
NEUTRAL = {"order": 0, "form": "intercept", "covariance": "diagonal"}
FOR_WORDS = ("categorical", "bernoulli")


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in CHOICES:
            _check_choice(name, value, CHOICES[name])
        elif name != "family":
            check_count(name, value, least=0 if name == "order" else 1)


def _check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(Option(name), f" is {value!r}, but must be one of {listed}.")


def template_of(options: dict[str, Any], data: Data) -> HMM:
    """A model of the structure that is asked for, with values that suit standard units."""
    options, first = dict(options), data.parts[0]
    family, initial = options.pop("family", None), options.pop("initial", None)
    channels, n_exog, n_covariates = (0 if a is None else a.shape[-1] for a in first[:3])
    regimes = _n_regimes(options.pop("n_regimes", None), family, data)

    @functools.cache
    def values() -> np.ndarray:
        return np.concatenate([np.reshape(part.y, (-1, channels)) for part in data.parts])

    known = None if is_traced(data.parts) else values
    blueprint = Blueprint(
        "", regimes, channels, n_exog, **options, values=known, alphabets=data.names.alphabets
    )
    parts = _parts(by_data(options, data) if family is None else family, data)
    asked = {name: value for name, value in options.items() if value != NEUTRAL.get(name)}
    emission = _emission(parts, blueprint, asked | ({"exog": None} if n_exog else {}), data)
    transition = np.full((regimes, regimes), 1 / regimes)
    first_row = transition[0] if initial == "free" else None
    if not n_covariates:
        return HMM(MarkovChain(transition, first_row), emission)
    effects = np.zeros((regimes, regimes, n_covariates))
    return HMM(CovariateChain(0 * transition, effects, first_row), emission)


def members(family: Any) -> list[Any]:
    """The names and templates in a value of `family=`."""
    if isinstance(family, Mapping):
        return list(family.values())
    return list(family) if isinstance(family, list | tuple) else [family]


def _n_regimes(asked: int | None, family: Any, data: Data) -> int:
    counts = {each.n_regimes for each in members(family) if isinstance(each, Emission)}
    names, labels = data.names.regime_names, [part.labels for part in data.parts]
    if asked is not None and counts - {asked}:
        raise InputError(
            Option("n_regimes"),
            f" is {asked}, but ",
            Option("family"),
            f" has {max(counts - {asked})}.",
        )
    count = asked or max(counts, default=0) or max(2, len(names or ()))
    if not (asked or counts or names) and labels[0] is not None:
        if is_traced(labels):
            raise InputError(
                "Under `jit` or `vmap` the labels cannot be read, so give ",
                Option("n_regimes"),
                ".",
            )
        count = max(2, *(1 + int(np.max(own)) for own in labels))
    if names and len(names) != count:
        raise InputError(
            Option("labels"),
            f" name {len(names)} regime(s), but there are {count}; "
            "to leave a regime unlabelled, use numbers as labels.",
        )
    return count


class _Grouped(tuple):
    """A family for each channel, in which channels of one family make one part."""


def by_data(options: dict[str, Any], data: Data) -> Any:
    """Words are categorical, and a channel of two values is Bernoulli. The rest are Gaussian."""
    channels = data.parts[0].y.shape[-1]
    alphabets = data.names.alphabets or (None,) * channels
    pairs = [None] * channels if is_traced(data.parts) else two_values([p.y for p in data.parts])
    discrete = [bool(words or pair) for words, pair in zip(alphabets, pairs, strict=True)]
    gaussian_only = _gaussian_only(options)
    if all(discrete) and gaussian_only and not any(alphabets):
        return "gaussian"
    # A channel that is always 0 or always 1 goes with others that are both.
    if not gaussian_only and _only_flags(data, pairs):
        return "categorical"
    kinds = zip(alphabets, pairs, strict=True)
    return _Grouped(
        "categorical" if w else "bernoulli" if pair else "gaussian" for w, pair in kinds
    )


def _gaussian_only(options: dict[str, Any]) -> bool:
    return bool(options.keys() & {"form", "covariance", "volatility"} or options.get("order"))


def would_be_discrete(options: dict[str, Any], two_valued: Any) -> Any:
    """Whether `by_data`, could it read them, would give each fit's channels another family."""
    return two_valued.any(1) & ~(two_valued.all(1) & _gaussian_only(options))


def _only_flags(data: Data, pairs: list) -> bool:
    return (0, 1) in pairs and all(
        np.isin(y[y == y], (0, 1)).all() for y in (np.asarray(part.y) for part in data.parts)
    )


def two_values(arrays: list[Any]) -> list[tuple[float, float] | None]:
    """For each channel, its values if it has exactly two."""
    seen: list[set[float]] = [set() for _ in range(arrays[0].shape[-1])]
    for y in arrays:
        y = np.asarray(y).reshape(-1, len(seen))
        for rows in (y[:16], y):  # nearly all data show a third value at once
            for found, values in zip(seen, rows.T, strict=True):
                if len(found) <= 2:
                    found.update(np.unique(values[values == values])[:3].tolist())
        if all(len(found) > 2 for found in seen):
            break
    return [(min(found), max(found)) if len(found) == 2 else None for found in seen]


def _parts(family: Any, data: Data) -> list[tuple[Any, tuple[int, ...]]]:
    """Each part's family, and its channels."""
    channels, columns = range(data.parts[0].y.shape[-1]), data.names.columns or ()
    if isinstance(family, _Grouped):
        kinds = dict.fromkeys(family)
        return [(kind, tuple(d for d in channels if family[d] == kind)) for kind in kinds]
    if isinstance(family, Mapping):
        if set(family) != set(columns or channels):
            raise InputError(
                Option("family"),
                f" names {', '.join(map(repr, family))}, but must name each column of ",
                Option("y"),
                f": {', '.join(map(repr, columns or channels))}.",
            )
        family = [family[name] for name in columns or channels]
    if isinstance(family, str) or not isinstance(family, Sequence):
        return [(family, tuple(channels))]
    ends = np.cumsum([0, *(getattr(each, "n_channels", 1) for each in family)])
    if ends[-1] != len(channels):
        raise InputError(
            Option("family"),
            f" is for {ends[-1]} channel(s), but ",
            Option("y"),
            f" has {len(channels)}.",
        )
    return [(each, tuple(range(ends[i], ends[i + 1]))) for i, each in enumerate(family)]


def _emission(parts: list, blueprint: Blueprint, asked: dict[str, Any], data: Data) -> Emission:
    emissions, obeyed = [], set()
    for family, channels in parts:
        if isinstance(family, Emission):
            own = (
                {"order": family.order}
                | family.traits.options
                | ({"exog": None} if family.n_exog else {})
            )
            obeyed |= {name for name, value in asked.items() if own.get(name, ...) == value}
            emissions.append(cast_floats(family))
        else:
            kind = _class_of(family, asked)
            obeyed |= kind.takes
            emissions.append(kind.template(_narrowed(blueprint, family, kind, channels)))
        takes_words = isinstance(family, Emission) or family in FOR_WORDS
        for channel, support in zip(channels, emissions[-1].support, strict=False):
            if (
                blueprint.alphabets
                and blueprint.alphabets[channel]
                and not (support.discrete and takes_words)
            ):
                place = data.place(None, None, channel, "y")
                raise InputError(place, " holds words, so its family must be 'categorical'.")
    for name in asked.keys() - obeyed:
        names = [each if isinstance(each, str) else type(each).__name__ for each, _ in parts]
        names += [f"{v} {n}" for (n, v) in registry.VARIANTS if asked.get(n) == v and n in obeyed]
        which = " and ".join(dict.fromkeys(names))
        raise InputError(Option(name, asked[name]), f" has no meaning for this family ({which}).")
    if len(parts) == 1:
        return emissions[0]
    groups = tuple(channels for _, channels in parts)
    in_order = sum(groups, ()) == tuple(range(blueprint.n_channels))
    return Product(tuple(emissions), None if in_order else groups)


def _class_of(family: Any, asked: dict[str, Any]) -> Any:
    _check_choice("family", family, registry.family_names())
    for (name, value), (home, families) in registry.VARIANTS.items():
        if asked.get(name) == value and family in families:
            return registry.emission_class(home)
    if family not in registry.FAMILIES:
        needed = next(key for key, (_, families) in registry.VARIANTS.items() if family in families)
        raise InputError(
            Option("family", family), " needs an option such as ", Option(*needed), "."
        )
    return registry.emission_class(registry.FAMILIES[family])


def _narrowed(whole: Blueprint, family: str, kind: Any, channels: tuple[int, ...]) -> Blueprint:
    """What one part is asked for."""
    values, alphabets = whole.values, whole.alphabets
    own = dataclasses.replace(
        whole,
        family=family,
        n_channels=len(channels),
        n_exog=whole.n_exog * ("exog" in kind.takes),
        order=whole.order * ("order" in kind.takes),
        values=values and (lambda: values()[:, channels]),
        alphabets=alphabets and tuple(alphabets[channel] for channel in channels),
    )
    squares = own.order + (own.covariance == "full" and "covariance" in kind.takes)
    width = own.n_channels * (own.n_channels * squares + (own.n_symbols or 0) + 1)
    if (numbers := own.n_regimes * (own.n_regimes + width)) > MOST_NUMBERS:
        raise InputError(
            f"A model of {own.n_regimes:,} regimes and {own.n_channels:,} channels would hold "
            f"{numbers:,} numbers, above the limit of {MOST_NUMBERS:,}; check that rows are the "
            "first axis of ",
            Option("y"),
            ".",
        )
    return own


def adopted(start: HMM, options: dict[str, Any]) -> HMM:
    """`start`, once the other options are known to agree with it."""
    one, initial = start.member(0), options.get("initial")
    own = (
        NEUTRAL
        | {"n_regimes": one.n_regimes, "order": one.emission.order}
        | one.emission.traits.options
    )
    for name, value in options.items():
        single = name == "covariance" and one.n_channels == 1
        if (
            name != "initial"
            and not single
            and not (isinstance(value, str | int) and own.get(name) == value)
        ):
            found = f" has {own[name]!r}." if name in own else " gives the structure."
            shown = repr(value) if isinstance(value, str | int) else "given"
            raise InputError(Option(name), f" is {shown}, but ", Option("start"), found)
    chain = start.chain
    if initial is not None and not hasattr(chain, "initial"):
        raise InputError(Option("initial"), f" has no meaning for a {type(chain).__name__}.")
    if initial == "stationary" and chain.initial is not None:
        start = start.replace(chain=chain.replace(initial=None))
        check_all(start.member(0).chain)
    elif initial == "free" and chain.initial is None:
        even = np.full((*start.batch_shape, chain.n_regimes), 1 / chain.n_regimes)
        start = start.replace(chain=chain.replace(initial=even))
    return start
