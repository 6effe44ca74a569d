"""Which entries of a model are held, shared by the regimes, or tied to one another."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.core.constraints import simplex
from jaxhmm.core.estimation import FitContext
from jaxhmm.core.parameters import Block, check_all
from jaxhmm.core.paths import (
    Masks,
    entries_named,
    parameters_of,
    prefixed,
    trainable,
    with_parameters,
)
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.messages import InputError, Option

CHAIN, EMISSION = "chain.", "emission."
SWITCHES = {"level": "level", "ar": "lag", "exog": "slope", "variance": "scale"}
"""The words of `switching`, and the roles of the fields that they name."""


class Entries(NamedTuple):
    """Each mask lists only the parameters that have such entries."""

    held: Masks
    shared: Masks
    tied: dict[str, np.ndarray]  # each entry's group, counted from 1; 0 if it is in none

    def context(self, **values: Any) -> FitContext:
        return FitContext(self.held, self.shared, **values)


@dataclasses.dataclass(frozen=True)
class Restrictions:
    """`switching`, `fixed` and `tied`, as given to `fit_hmm`."""

    switching: tuple[str, ...] = tuple(SWITCHES)
    fixed: tuple[str, ...] = ()
    tied: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, switching: Iterable[str], fixed: Iterable[str], tied: Iterable) -> "Restrictions":
        def words(value: Iterable[str]) -> tuple[str, ...]:
            return (value,) if isinstance(value, str) else tuple(value)

        groups = tuple(map(words, words(tied)))
        return cls(words(switching), words(fixed), groups)

    def nested(self, depth: int) -> "Restrictions":
        """The same restrictions, once the emission has been wrapped `depth` times."""

        def moved(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(re.sub(r"^(?=emission\b)", EMISSION * depth, name) for name in names)

        # How often an atom occurs may differ between the regimes, whatever else does.
        atoms = tuple(EMISSION * (level + 1) + "zero" for level in range(depth))
        return Restrictions(
            moved(self.switching) + atoms, moved(self.fixed), tuple(map(moved, self.tied))
        )

    def entries(self, model: HMM) -> Entries:
        held = entries_named(model, self.fixed)
        for path, mask in reference_entries(model).items():
            held[path] |= mask
        for word in self.switching:
            if word not in SWITCHES and not word.startswith(EMISSION):
                raise InputError(
                    Option("switching"),
                    f" holds {word!r}, but takes {', '.join(map(repr, SWITCHES))} "
                    "or entries such as 'emission.exog[:, 0]'.",
                )
        named = entries_named(model, [word for word in self.switching if word not in SWITCHES])
        roles, regimes = {SWITCHES.get(word) for word in self.switching}, model.chain.n_regimes
        shared = {
            path: np.broadcast_to(~(named[path] | held[path]).any(0), item.value.shape)
            for path, item in prefixed(trainable(model.emission), EMISSION).items()
            if item.role not in roles and item.by_regime(regimes) and regimes > 1
        }
        return Entries(*map(_with_any, (held, shared, self._groups(model))))

    def _groups(self, model: HMM) -> dict[str, np.ndarray]:
        """The entries of one name are equal; with several names, entry by entry."""
        if not self.tied:
            return {}
        found = trainable(model)
        ends = np.cumsum([0, *(item.value.size for item in found.values())])
        groups = np.zeros(ends[-1], int)
        for names in self.tied:
            masks = [entries_named(model, name, whole=False) for name in names]
            places = [np.flatnonzero(np.hstack([m[path].ravel() for path in found])) for m in masks]
            sizes = {len(own) for own in places}
            sets = (
                zip(*places, strict=True) if len(sizes) == 1 < len(places) else [np.hstack(places)]
            )
            for members in map(list, sets):
                if len(set(members)) < 2:
                    raise InputError(
                        Option("tied"),
                        f" ties nothing to {names[0]!r}; give whole groups, as in ",
                        Option("tied", [("chain.transition[0, 0]", "chain.transition[1, 1]")]),
                        ".",
                    )
                joined = np.isin(groups, groups[members]) & (groups > 0)
                groups[members] = groups[joined] = groups.max() + 1
        parts = zip(found.items(), np.split(groups, ends[1:-1]), strict=True)
        return {path: part.reshape(item.value.shape) for (path, item), part in parts}

    def check_effect(self, model: HMM) -> None:
        """Refuse a `switching` that leaves the regimes nothing to differ in."""
        if SWITCHES.keys() <= set(self.switching):
            return
        entries, regimes = self.entries(model), model.chain.n_regimes
        each = [
            (entries.shared.get(path, False) | entries.held.get(path, False) * _alike(item.value))
            for path, item in prefixed(trainable(model.emission), EMISSION).items()
            if item.by_regime(regimes)
        ]
        if entries.shared and all(np.all(same) for same in each):
            roles = {item.role for item in trainable(model.emission).values()}
            words = ", ".join(repr(word) for word, role in SWITCHES.items() if role in roles)
            raise InputError(
                Option("switching"),
                f" leaves the regimes nothing to differ in; this model has {words}.",
            )

    def treats_regimes_alike(self, model: HMM) -> bool:
        """Whether no numbering of the regimes is special, so that they may be sorted."""
        if not (self.fixed or self.tied):
            return True
        if is_traced(model):
            return False
        entries, found = self.entries(model), parameters_of(jax.device_get(model))
        held = {p: np.where(entries.held.get(p, 0), a.value, np.nan) for p, a in found.items()}
        tied = {p: entries.tied.get(p, 0) + np.zeros(a.value.shape) for p, a in found.items()}

        def flat(marks: dict[str, np.ndarray], order: np.ndarray) -> np.ndarray:
            marked = with_parameters(model, marks)
            blocks = marked.chain.renumbered(order), marked.emission.renumbered(order)
            return np.hstack([item.value.ravel() for item in parameters_of(blocks).values()])

        same = np.arange(model.chain.n_regimes)
        # A swap and a rotation generate every order.
        for order in (np.r_[same[:2][::-1], same[2:]], np.roll(same, 1)):
            pairs = set(zip(flat(tied, same), flat(tied, order), strict=True))
            one_to_one = len(pairs) == len({a for a, _ in pairs})
            if not (one_to_one and all((a == 0) == (b == 0) for a, b in pairs)):
                return False
            if not np.array_equal(flat(held, same), flat(held, order), equal_nan=True):
                return False
        return True


def reference_entries(model: HMM) -> Masks:
    """The entries that are held by construction."""
    chain, emission = (
        model.chain.estimator().reference_entries(),
        model.emission.estimator().reference_entries(),
    )
    return prefixed(chain, CHAIN) | prefixed(emission, EMISSION)


def _alike(value: Any) -> bool:
    return not is_traced(value) and bool((np.asarray(value) == np.asarray(value)[:1]).all())


def _with_any(masks: Masks) -> Masks:
    return {path: mask for path, mask in masks.items() if mask.any()}


def with_values(model: HMM, fixed: Mapping[str, Any]) -> HMM:
    """`model` with the named entries set. The rest of a row of probabilities makes room."""
    found, held = parameters_of(model), entries_named(model, fixed)
    if is_traced((model, dict(fixed))):
        raise InputError(
            "Under `jit`, put fixed values in ",
            Option("start"),
            " and name them in ",
            Option("fixed"),
            ".",
        )
    values = {path: np.array(item.value, float) for path, item in found.items()}
    for name, value in fixed.items():
        for path, mask in _with_any(entries_named(model, name)).items():
            try:
                whole = mask.all() and np.size(value) != mask.sum()
                values[path][mask] = (
                    np.broadcast_to(value, mask.shape).ravel() if whole else np.ravel(value)
                )
            except ValueError:
                raise InputError(
                    Option("fixed"),
                    f" gives {name!r} the shape {np.shape(value)}, but it has {mask.sum()} values.",
                ) from None
    for path, value in values.items():
        if found[path].constraint is simplex and held[path].any():
            room = 1 - (value * held[path]).sum(-1, keepdims=True)
            rest = np.maximum((value * ~held[path]).sum(-1, keepdims=True), 1e-300)
            values[path] = np.where(held[path], value, value * room / rest)
    changed = with_parameters(model, {path: to_float_array(a) for path, a in values.items()})
    _check_blocks(changed)
    return changed


def _check_blocks(block: Block) -> None:
    def is_inner(node: Any) -> bool:
        return isinstance(node, Block) and node is not block

    for inner in filter(is_inner, jax.tree.leaves(block, is_inner)):
        _check_blocks(inner)
    check_all(block)
