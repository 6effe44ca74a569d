"""What the optimiser, the multistart, standard errors and NUTS know of a function to maximise."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.coordinates import Coordinates, Point
from jaxhmm.core.estimation import LONGEST_LOG_STEP

SOUND, THIN, COLLAPSED, UNDEFINED = range(4)
"""Grades of a point, best first. Values are compared only within one. At a `THIN` point a regime
has too few rows for its parameters, and at a `COLLAPSED` one its likelihood has no bound."""


class Start(NamedTuple):
    """How a run begins, if it is about to."""

    due: Bool[Array, ""]
    fresh: Bool[Array, ""]  # anew, rather than by a change to the point at hand
    baseline: Bool[Array, ""]  # as the simpler model that the best one is compared with
    draws: Float[Array, " draws"]  # uniform


class Evaluation(NamedTuple):
    """The functions are traced only by those who call them."""

    value: Float[Array, ""]
    gradient: Point
    # Roughly the inverse curvature, times a vector.
    precondition: Callable[[Point], Point] | None = None
    # The point after one step of EM; or, for a start that is due, its first point.
    propose: Callable[[], Point] | None = None
    details: Any = None  # arrays that are kept with a run's best point


class Iterate(NamedTuple):
    """The best point of a run so far."""

    point: Point
    value: Float[Array, ""]
    details: Any


class Verdict(NamedTuple):
    grade: Int[Array, ""]
    score: Float[Array, ""]  # what points of one grade are compared by
    marks: Bool[Array, " marks"]  # a search keeps the highest score that had each


class Problem(abc.ABC):
    """A function to maximise between bounds. It is made and used inside a compiled program."""

    origin: Point
    lower: Any = -jnp.inf
    upper: Any = jnp.inf
    held: Any = False  # the coordinates that do not move
    longest_step: Any = jnp.inf  # of each coordinate

    uses_em = False  # whether a run begins with the steps that `propose` gives
    has_curvature = False  # whether `precondition` has the right scale, and not only the shape
    restarts = False  # whether `propose` can make a start
    keeps_first = False  # of equal maxima, which may differ in their numbering
    n_marks = 0
    metric: Any = None  # see `blank_metric`

    slow_gain: Any = 1e-2  # a step's gain below which quasi-Newton steps are faster than EM's
    # At a kink no step gains, though the gradient promises to. This is the most that it may.
    kink_gain: Any = 0.05
    baseline_margin: Any = 0  # how far below the best score the baseline is still of interest

    @abc.abstractmethod
    def evaluate(self, point: Point, start: Start | None = None) -> Evaluation:
        """Of a start that is due, only `propose` has a meaning."""

    @abc.abstractmethod
    def tolerance(self, value: Array) -> Any:
        """A gain that is not worth a step from this `value`."""

    def blank_metric(self) -> Any:
        """If what `precondition` needs is too dear to work out at each step, arrays of its types.

        A search then sets `metric` to `metric_at` its leading point, every so many steps.
        """
        return None

    def metric_at(self, point: Point) -> Any:
        raise NotImplementedError

    def blank_details(self) -> Any:
        """Arrays of the types of an evaluation's `details`."""
        return None

    def judge(self, found: Iterate) -> Verdict:
        grade = jnp.where(jnp.isfinite(found.value), SOUND, UNDEFINED)
        return Verdict(grade.astype(jnp.int32), found.value, jnp.zeros(self.n_marks, bool))


class ModelProblem(Problem):
    """A problem whose points stand for models."""

    def __init__(self, coordinates: Coordinates, origin: Point) -> None:
        self.coordinates, self.origin = coordinates, origin
        self.held = coordinates.flat(coordinates.entries.held, np)
        logarithmic = coordinates.marked(lambda constraint: constraint.is_logarithmic)
        self.longest_step = np.where(logarithmic, LONGEST_LOG_STEP, np.inf).astype(origin.dtype)

    def model_at(self, point: Point) -> Any:
        """In the units of the search."""
        return self.coordinates.build(point)
