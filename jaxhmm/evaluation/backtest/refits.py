"""Each series' model, as it is fitted again and again on a moving window."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm import metrics
from jaxhmm.backend.numerics import (
    where_flagged,
)
from jaxhmm.core import compiled
from jaxhmm.core.compiled import Plan
from jaxhmm.core.constraints import simplex
from jaxhmm.core.unconstrained import parameters_of, with_parameters
from jaxhmm.fitting.hmm.fit import fit_hmm
from jaxhmm.fitting.hmm.prior import Prior
from jaxhmm.fitting.hmm.search import degeneracy
from jaxhmm.inputs.series import Rows

TOGETHER = 32
# A refit starts with no estimated probability below this many expected rows, or it could never
# learn of a move that the earlier rows did not show.
LEAST_ROWS = 0.1
# How much log-likelihood a new search must gain to replace the model in use.
WORTH_CHANGING = 0.1
# The most that one row counts when a search is compared with the model in use.
LARGEST_GAIN = 10.0
FAILED = degeneracy.COLLAPSED + 1


class Span(NamedTuple):
    """Some rows of each series, padded with blanks, and how many of them are real."""

    rows: Rows
    lengths: np.ndarray


class Models(NamedTuple):
    """One fit for each series, on the host."""

    arrays: list[np.ndarray]
    log_likelihood: np.ndarray
    fault: np.ndarray  # as in `health`, or FAILED

    @classmethod
    def of(cls, arrays: list[Any], log_likelihood: Any, fault: Any, occupancy: Any) -> "Models":
        occupancy, value = np.asarray(occupancy), np.asarray(log_likelihood)
        fitted = np.isfinite(value) & (occupancy.sum(1) >= 2 * occupancy.shape[1] - 0.5)
        return cls(list(map(np.asarray, arrays)), value, np.where(fitted, fault, FAILED))


class Refitter:
    """Holds the models in use, from a first fit on `first`. `options` are `fit_hmm`'s."""

    def __init__(self, first: Span, options: dict[str, Any]) -> None:
        fit = _fit(first, options)
        self.plan, arrays = fit.model.plan()
        self.models = Models.of(arrays, fit.log_likelihood, fit.grade, fit.occupancy)
        self.renumbers = fit.spec.sort_by is not None
        # Later rows must not change the structure that the first fit read off its own.
        kept = {"switching", "fixed", "tied", "prior", "max_iter", "tol"} & options.keys()
        self.kept = {"prior": Prior(0)} | {name: options[name] for name in kept}
        self.kept["fixed"] = fit.spec.restrictions.fixed
        self.options = self.kept | {"family": fit.model.member(0).emission}
        self.options["initial"] = "stationary" if fit.model.chain.initial is None else "free"

    @property
    def usable(self) -> np.ndarray:
        return self.models.fault < degeneracy.COLLAPSED

    def filter(self, span: Span, models: Models | None = None) -> Any:
        arrays = (models or self.models).arrays
        return compiled.run(self.plan, compiled.filter_task, arrays, None, *span, None)

    def refit(self, training: Span, recent: Span, searching: np.ndarray) -> np.ndarray:
        """Climb from each model in use, and say which were replaced. A collapse replaces none.

        The `searching` series also climb from the best of many starts on the `recent` rows.
        """
        found = self._climb(self.models.arrays, training)
        sound = self._is_sound(found)
        if searching.any():
            rival = self._climb(_fit(recent, self.options).model.plan()[1], training)
            better = rival.log_likelihood > found.log_likelihood + WORTH_CHANGING
            better = np.where(_grade(rival) == _grade(found), better, _grade(rival) < _grade(found))
            wins = searching & self._is_sound(rival) & better
            if wins.any():
                rival, improves = self._compared(rival, training)
                wins &= improves | ~self.usable
                found, sound = where_flagged(wins, rival, found), sound | wins
        self.models = where_flagged(sound, found, self.models)
        return sound

    def _is_sound(self, found: Models) -> np.ndarray:
        return (found.fault < degeneracy.COLLAPSED) & (_grade(found) <= _grade(self.models))

    def _climb(self, arrays: list[Any], training: Span) -> Models:
        model = self.plan.model(arrays)
        least, raised = LEAST_ROWS / training.lengths.max(), {}
        for path, (value, constraint, *_) in parameters_of(model).items():
            if constraint is simplex and not any(path in name for name in self.kept["fixed"]):
                value = np.where(value > 0, np.maximum(value, least), value)
                raised[path] = value / value.sum(-1, keepdims=True)
        fit = _fit(training, self.kept | {"start": with_parameters(model, raised)})
        return Models.of(fit.model.plan()[1], fit.log_likelihood, fit.grade, fit.occupancy)

    def _compared(self, rival: Models, training: Span) -> tuple[Models, np.ndarray]:
        """`rival` numbered as the model in use is, and whether it predicts typical rows better.

        One outlier can give the highest likelihood to a model that says nothing of other rows.
        """
        real = np.arange(training.rows.y.shape[1]) < training.lengths[:, None]
        old, new = self.filter(training), self.filter(training, rival)
        gains = np.subtract(np.asarray(new.log_predictive), np.asarray(old.log_predictive))
        improves = np.clip(gains, -LARGEST_GAIN, LARGEST_GAIN).sum(1, where=real) > 0
        if not self.renumbers:
            return rival, improves
        regimes, numbers = self.plan.sizes.regimes, np.where(real, np.asarray(new.regimes), -1)
        order = np.asarray(metrics.best_relabelling(numbers, old, regimes))
        order = np.where(self.usable[:, None] & (order >= 0), order, np.arange(regimes))
        arrays = _renumbered(self.plan, rival.arrays, order)
        return rival._replace(arrays=list(map(np.asarray, arrays))), improves


def _grade(models: Models) -> np.ndarray:
    """A stuck channel is the data's doing, so it does not count against a fit."""
    return np.maximum(models.fault, degeneracy.SOUND)


def _fit(span: Span, options: dict[str, Any]) -> Any:
    # As lists, which `fit_hmm` pads, so that a new `min_train` seldom compiles.
    inputs: Any = {name: list(a) for name, a in span.rows._asdict().items() if a is not None}
    return fit_hmm(**inputs, **options, pool=False)


@partial(jax.jit, static_argnums=0)
def _renumbered(plan: Plan, arrays: list[Array], order: Array) -> list[Array]:
    return jax.vmap(lambda own, order: plan.arrays_of(plan.model(own).renumbered(order)))(
        arrays, order
    )
