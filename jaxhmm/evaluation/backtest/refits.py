"""Each series' model, as it is fitted again and again on a moving window."""

import copy
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxhmm import metrics
from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import float_dtype, where_flagged, widest_floats
from jaxhmm.core import compiled
from jaxhmm.core.compiled import Plan
from jaxhmm.core.constraints import simplex
from jaxhmm.core.model import Model
from jaxhmm.core.paths import parameters_of, with_parameters
from jaxhmm.core.results import Posterior, State
from jaxhmm.emissions.base import Support
from jaxhmm.fitting import blocks
from jaxhmm.fitting.fit import job_of, solved
from jaxhmm.fitting.options import FitOptions
from jaxhmm.fitting.problem import COLLAPSED, THIN, UNDEFINED
from jaxhmm.fitting.specification import Job
from jaxhmm.inputs.series import Data, Names, Rows

# A refit starts with no estimated probability below this many expected rows, or it could never
# learn of a transition that the earlier rows did not show.
LEAST_ROWS = 0.1
# How much log-likelihood a new search must gain to replace the model in use.
WORTH_CHANGING = 0.1
# The most that one row counts in that gain.
LARGEST_GAIN = 10.0


class Span(NamedTuple):
    """Some rows of each series, padded with missing ones, and how many of them are real."""

    rows: Rows
    lengths: np.ndarray

    @property
    def real(self) -> np.ndarray:
        return np.arange(self.rows.y.shape[1]) < self.lengths[:, None]


class Estimates(NamedTuple):
    """One fit for each series, on the host, in the precision and the form of the search."""

    arrays: list[np.ndarray]
    grade: np.ndarray  # `SOUND` to `UNDEFINED`
    constant: np.ndarray  # whether each channel has a regime with no noise


class Refitter:
    """Holds the models in use. The `first` rows settle their structure."""

    def __init__(self, first: Span, options: FitOptions, names: Names) -> None:
        self.names, self.asked, self.may_search = names, options, options.start is None
        with widest_floats():
            template = options.template(Data([first.rows], False, names))
        job, self.estimates = self._fitted(first, options, template, atoms=None)
        # The fit may have wrapped the emission, for values that are much repeated.
        self.plan, kept = job.spec.plan, job.spec.restrictions
        self.template, self.renumbers = self.plan.model(job.arrays), job.spec.sort_by is not None
        self.held = kept.entries(self.template.member(0)).held
        self.options = options.changed(
            switching=kept.switching, fixed=dict.fromkeys(kept.fixed), tied=kept.tied
        )

    @property
    def usable(self) -> np.ndarray:
        return self.estimates.grade < COLLAPSED

    @property
    def support(self) -> tuple[Support, ...] | None:
        return blocks.support_of(self.template.member(0))

    def widest_support(self, data: Data) -> tuple[Support, ...] | None:
        """The values that the options allow, with any structure that `data` could call for."""
        try:
            with widest_floats():
                return blocks.support_of(self.asked.template(data).member(0))
        except ValueError:  # they suit no model of this family
            return self.support

    def successor(self, training: Span, possible: Span) -> "Refitter":
        """With the structure that the `training` rows call for, and this one's numbering.

        `possible` are the same rows, without the values that the models in use ruled out.
        """
        new = Refitter(training, self.asked, self.names)
        before = filtered(self.model(self.estimates.arrays), possible)
        after = filtered(new.model(new.estimates.arrays), training)
        new.estimates = new._numbered_as(new.estimates, after, before, training, self.usable)
        return new

    def narrowed(self, numbers: np.ndarray) -> "Refitter":
        """For some of the series."""
        part = copy.copy(self)
        part.estimates, part.template = members((self.estimates, self.template), numbers)
        return part

    def model(self, arrays: list[np.ndarray]) -> Model:
        """A batch of models in the caller's precision, on the host."""
        model = blocks.storable(self.plan.model(arrays), float_dtype())
        return model.replace(**self.names._asdict())

    def refit(self, training: Span, recent: Span, searching: np.ndarray) -> np.ndarray:
        """Climb from each model in use, and say which were replaced. A collapse replaces none.

        The `searching` series also climb from the best of many starts on the `recent` rows.
        """
        found = self._climb(self.estimates.arrays, training)
        replaced = self._may_replace(found)
        found = where_flagged(replaced, found, self.estimates)
        if searching.any():
            best = self._fitted(recent, self.options, self.template)[1]
            rival = self._climb(best.arrays, training)
            rival, gains = self._compared(rival, found, training)
            better = np.where(rival.grade == found.grade, gains, rival.grade < found.grade)
            wins = searching & self._may_replace(rival) & better
            found, replaced = where_flagged(wins, rival, found), replaced | wins
        self.estimates = found
        return replaced

    def _may_replace(self, found: Estimates) -> np.ndarray:
        return (found.grade < COLLAPSED) & (found.grade <= self.estimates.grade)

    def _fitted(
        self, span: Span, options: FitOptions, model: Model, atoms: bool | None = False
    ) -> tuple[Job, Estimates]:
        data = Data([span.rows], False, self.names)
        with widest_floats():
            job = job_of(data, options, model)
            if atoms is False and job.repeats is not None:
                # It is too late to give a much repeated value a probability of its own, so there
                # is nothing to weigh a new regime on it against.
                known = self.estimates.constant | ~self.usable[:, None]
                known |= (job.repeats.resolution > 0) | job.repeats.levels
                job = job._replace(
                    given=job.given._replace(comparable=known & job.given.comparable)
                )
            job, outcome, _ = solved(job, data, options, atoms)
        # A regime that only the fit's own weak prior keeps alive has been lost.
        lost = job.given.allows_thin & (options.prior is None)
        usable = (outcome.n_rows >= 2 * job.spec.plan.sizes.regimes) & outcome.n_values.all(1)
        constant = np.zeros(outcome.n_values.shape, bool)
        if (findings := outcome.findings) is not None:
            usable, constant = usable & findings.storable, findings.constant.any(1)
        grade = np.where(usable, np.maximum(outcome.grade, THIN * lost), UNDEFINED)
        return job, Estimates(outcome.arrays, grade, constant)

    def _climb(self, arrays: list[np.ndarray], training: Span) -> Estimates:
        model, raised = self.plan.model(arrays), {}
        for path, (value, constraint, *_) in parameters_of(model).items():
            if constraint is simplex:
                moving = (value > 0) & ~self.held.get(path, np.False_)
                new = moving * np.maximum(value, LEAST_ROWS / training.lengths.max())
                share = (moving * value).sum(-1, keepdims=True) / (
                    new.sum(-1, keepdims=True) + 1e-300
                )
                raised[path] = np.where(moving, share * new, value)
        start = with_parameters(model, raised)
        options = self.options.changed(start=start, n_starts=None, sort_by=None)
        return self._fitted(training, options, start)[1]

    def _compared(
        self, rival: Estimates, own: Estimates, training: Span
    ) -> tuple[Estimates, np.ndarray]:
        """`rival` numbered as `own` is, and whether it predicts typical rows better.

        One outlier can give the highest likelihood to a model that says nothing of other rows.
        """
        old, new = (filtered(self.model(each.arrays), training) for each in (own, rival))
        with np.errstate(invalid="ignore"):
            gains = np.subtract(np.asarray(new.log_predictive), np.asarray(old.log_predictive))
        gains = np.clip(gains, -LARGEST_GAIN, LARGEST_GAIN).sum(1, where=training.real)
        return self._numbered_as(rival, new, old, training, self.usable), gains > WORTH_CHANGING

    def _numbered_as(
        self, found: Estimates, new: Posterior, old: Posterior, training: Span, had_one: np.ndarray
    ) -> Estimates:
        """`found`, whose filter is `new`, numbered as `old` in the series that `had_one`."""
        if not self.renumbers:
            return found
        regimes = self.plan.sizes.regimes
        numbers = np.where(training.real, np.asarray(new.regimes), -1)
        order = np.asarray(metrics.best_relabelling(numbers, old, regimes))
        order = np.where(had_one[:, None] & (order >= 0), order, np.arange(regimes))
        with widest_floats():
            arrays = jax.device_get(_renumbered(self.plan, found.arrays, order))
        return found._replace(arrays=arrays)


def members(batch: Any, numbers: np.ndarray) -> Any:
    return jax.tree.map(lambda a: np.asarray(a)[numbers] if eqx.is_array(a) else a, batch)


def filtered(model: Model, span: Span, state: State | None = None) -> Posterior:
    plan, arrays = model.plan()
    return compiled.run(plan, compiled.filter_task, arrays, state, *span, None)


@traces.kept(1, lambda *_: xla.QUICKEST)
def _renumbered(plan: Plan, arrays: list[Array], order: Array) -> list[Array]:
    return jax.vmap(lambda own, order: plan.arrays_of(plan.model(own).renumbered(order)))(
        arrays, order
    )
