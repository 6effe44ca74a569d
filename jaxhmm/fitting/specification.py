"""The records that pass between the host and a fit's compiled programs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.core.compiled import Plan
from jaxhmm.core.coordinates import Point
from jaxhmm.core.engine import Engine
from jaxhmm.emissions.linear import gaps
from jaxhmm.fitting.restrictions import Restrictions
from jaxhmm.fitting.rows import FitRows, Padded
from jaxhmm.inputs import lag_gaps
from jaxhmm.inputs.lag_gaps import Gaps

HostArray = Any
"""A JAX array inside a compiled program, and a NumPy array on the host."""


@dataclasses.dataclass(frozen=True)
class Specification:
    """All that shapes a fit's compiled programs."""

    problem: Any  # `LikelihoodProblem`, or a subclass that knows the model
    plan: Plan  # of one model
    restrictions: Restrictions
    max_iter: int
    states: int  # hidden ones
    n_draws: int = 0  # the uniform numbers that make one start
    hint: Any = None  # what the engine may assume of every model of the search
    restarts: bool = False
    keeps_numbering: bool = False  # whether restarts number their regimes as the start does
    sort_by: str | None = None  # "level", "variance", "either", or None to keep the numbering
    penalised: bool = False
    prunes: bool = False  # whether a regime must pay for its parameters, or else go unused
    whole_rows: bool = False  # whether rows that lack only some channels are ruled out
    gaps: Gaps = "none"  # whether the likelihood must carry missing lags
    stand_ins: bool = False  # whether it is an approximation, with earlier values for those
    has_atoms: bool = False  # whether the fit, not its user, gave the emission some
    lanes: tuple[int, ...] = (1,)  # the starts that run at once: on an excerpt, and on all rows

    def engine(self, model: Any) -> Engine:
        return model.engine(model.hint() if self.hint is None else self.hint).for_gaps(self.gaps)


class Hyperparameters(NamedTuple):
    """The numbers that define one fit, beside its rows."""

    resolution: Float[HostArray, " channels"]  # of rounded data, or 0
    comparable: Bool[HostArray, " channels"]  # whether a constant regime can be trusted
    strength: Float[HostArray, " channels"]
    chain_strength: Float[HostArray, ""]
    stickiness: Float[HostArray, ""]
    allows_thin: Bool[HostArray, ""]  # whether the prior can carry a regime that has too few rows
    allows_spikes: Bool[HostArray, ""]  # regimes of scattered rows that are all but equal
    tolerance: Float[HostArray, ""]  # or 0 for the default


class FitInputs(NamedTuple):
    """What is given of one fit."""

    arrays: list[Any]  # of the start, or of a template
    seeded: Any  # whether it is a start; of a template, only held entries have the data's units
    batches: tuple[Padded, ...]
    given: Hyperparameters


class Job(NamedTuple):
    """One fit, or one for each series. `arrays`, `seeded` and `given` have a first axis of fits."""

    spec: Specification
    rows: FitRows
    arrays: list[Any]
    seeded: Any
    given: Hyperparameters
    n_starts: int | None = None
    key: Array | None = None
    repeats: Any = None  # the values that an HMM's rows repeat
    # While the search compiles for the first time, this is given the shapes of its `Instance`.
    meanwhile: Any = None

    def changed(self, **changes: Any) -> "Job":
        return self._replace(spec=dataclasses.replace(self.spec, **changes))

    def knowing_gaps(self) -> "Job":
        """With a specification that suits these rows, which a remedy may have changed."""
        if not self.spec.plan.sizes.carries_lags or self.spec.stand_ins:
            return self
        return self.changed(gaps=lag_gaps.of_likelihood([b.rows.y for b in self.rows.batches]))

    @property
    def first_model(self) -> Any:
        return self.spec.plan.model([array[0] for array in self.arrays])

    def inputs(self, fits: Any, batches: tuple[Padded, ...]) -> FitInputs:
        arrays, seeded, given = jax.tree.map(
            lambda a: a[fits], (self.arrays, self.seeded, self.given)
        )
        return FitInputs(arrays, seeded, batches, given)


class Constants(NamedTuple):
    """What stays the same throughout one search, apart from the rows."""

    anchor: list[Array]  # the model whose held entries and zeros stay
    given: Hyperparameters
    origin: Point
    lower: Point
    upper: Point
    # If the search works in standard units: those, and each channel's least variance in them.
    scaling: Any = None
    floor: Float[Array, " channels"] | None = None
    dead: Bool[Array, " channels"] | None = None
    usual: Float[Array, " channels"] | None = None  # the variance of a typical step


class Instance(eqx.Module):
    """One problem, as the arrays that a compiled program makes it from."""

    spec: Specification = eqx.field(static=True)
    constants: Constants
    sample: Any  # the rows, in the problem's own form

    def problem(self) -> Any:
        return self.spec.problem(self.spec, self.constants, self.sample)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The problem, in a scope that spares its emission any work on gaps that the rows lack."""
        with gaps.ruled_out(self.spec.whole_rows):
            yield self.problem()

    @property
    def numbers(self) -> int:
        """About how many one evaluation works through."""
        return sum(batch.rows.y.size for batch in self.sample.batches) * self.spec.states


class Outcome(NamedTuple):
    """What a search found, in the data's units."""

    arrays: list[Any]
    log_likelihood: Float[HostArray, ""]
    history: Float[HostArray, " max_iter"]
    converged: Bool[HostArray, ""]
    grade: Int[HostArray, ""]
    occupancy: Float[HostArray, " regimes"]
    n_params: Int[HostArray, ""]
    n_rows: Int[HostArray, ""]
    n_values: Float[HostArray, " channels"]
    noise: Float[HostArray, " channels"]  # to check that the caller's precision resolves it
    findings: Any = None  # what a subclass of the problem adds
