"""What `fit` returns: the model with its information criteria, standard errors and summary."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.backend.numerics import float_dtype, is_traced, to_float_array, widest_floats
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.core.estimation import entry_name
from jaxhmm.core.parameters import assemble
from jaxhmm.core.paths import Masks, parameters_of, with_parameters
from jaxhmm.core.results import Fit
from jaxhmm.fitting import blocks, summary
from jaxhmm.fitting.rows import FitRows
from jaxhmm.fitting.search import schedule
from jaxhmm.fitting.specification import Hyperparameters, Job, Outcome, Specification
from jaxhmm.fitting.standard_errors import Uncertainty, uncertainty
from jaxhmm.inputs.series import Names

MOST_SUMMARISED = 400  # entries, with standard errors


class ModelFit(Fit):
    """A model that was fitted by maximum likelihood.

    Attributes:
        n_params: The degrees of freedom.
        n_rows: The rows that enter the likelihood.
        occupancy: Each regime's expected number of those. For a model that is not an `HMM`, it
            sums the filter's probabilities.
        history: The objective after each step of the start that won: the log-likelihood, plus
            the log prior if there is one. In a batch, or under `jit`, NaN follows the last step.
        grade: Internal: whether a regime has collapsed.
        estimates: Internal: the model's arrays, in the precision and the form of the search.
        given: Internal: the prior's strengths, and the data's resolution.
        rows: Internal: the rows that the estimates come from.
        spec: Internal: what shaped the compiled search.
        n_starts: As it was given.
    """

    n_params: Int[Array, "..."]
    n_rows: Int[Array, "..."]
    occupancy: Float[Array, "... regimes"]
    history: Float[Array, "... steps"]
    grade: Int[Array, "..."]
    estimates: list[Any]
    given: Hyperparameters
    rows: FitRows
    spec: Specification = eqx.field(static=True)
    n_starts: int | None = eqx.field(static=True)

    @classmethod
    def of(cls, job: Job, outcome: Outcome, names: Names, notices: tuple) -> Self:
        """Internal: the result of a search, in the caller's precision.

        Args:
            job: The search.
            outcome: What it found.
            names: Those of the data's columns and regimes.
            notices: What the user should know.
        """
        given, precision = job.given, float_dtype()
        if job.rows.pooled:
            outcome, given = jax.tree.map(lambda array: array[0], (outcome, given))
        model, history = job.spec.plan.model(outcome.arrays), outcome.history
        public = ("log_likelihood", "converged", "n_params", "n_rows", "occupancy")
        shown = {name: getattr(outcome, name) for name in public}
        if not is_traced(outcome):
            history = history[..., : np.isfinite(history).sum(-1).max()]
            found = blocks.storable(model, precision), *blocks.rounded((shown, history), precision)
            model, shown, history = blocks.on_device(found)
        fields = {
            "model": model.replace(**names._asdict()),
            "history": history,
            "grade": outcome.grade,
            "estimates": outcome.arrays,
            "given": given,
            "rows": job.rows,
            "spec": job.spec,
            "n_starts": job.n_starts,
            "notices": notices,
        }
        # A constructor's checks would show in the time of a short fit.
        return assemble(cls, fields | shown | cls._further_fields(outcome))

    @classmethod
    def _further_fields(cls, outcome: Outcome) -> dict[str, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # What is cached holds constraints, which are known by their identity.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def aic(self) -> Float[Array, "..."]:
        """Akaike's information criterion; lower is better."""
        return self._criterion(lambda library, rows: 2)

    @property
    def bic(self) -> Float[Array, "..."]:
        """Schwarz's Bayesian information criterion; lower is better."""
        return self._criterion(lambda library, rows: library.log(rows))

    def _criterion(self, penalty: Callable[[Any, Any], Any]) -> Any:
        facts = (self.n_params, self.n_rows, self.log_likelihood)
        library: Any = jnp if is_traced(facts) else np
        n_params, n_rows, value = map(library.asarray, facts)
        with np.errstate(divide="ignore", invalid="ignore"):  # a series with no rows
            return (n_params * penalty(library, n_rows) - 2 * value).astype(value.dtype)

    def __len__(self) -> int:
        if not self.model.batch_shape:
            raise TypeError("This is one fit, not a batch; fit with `pool=False` for one a series.")
        return self.model.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Self:
        index, traced = range(len(self))[index], is_traced(self)

        def pick(leaf: Any) -> Any:
            if traced or not isinstance(leaf, jax.Array):
                return leaf[index] if eqx.is_array(leaf) else leaf
            return jax.device_put(np.asarray(leaf)[index])

        if self.rows.pooled or traced:  # a batch that the caller's `vmap` made
            return jax.tree.map(pick, self).replace(notices=())
        one = jax.tree.map(pick, self.replace(rows=None))
        history = np.asarray(one.history)
        history = jax.device_put(history[np.isfinite(history)])
        return one.replace(rows=self.rows.member(index), history=history, notices=())

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def _coordinates(self) -> Coordinates:
        return self.spec.problem.coordinates_of(self.spec, jax.device_get(self.estimates))

    @functools.cached_property
    def _independent(self) -> np.ndarray:
        return self._coordinates.flat(self._coordinates.independent(), np)

    def job(self) -> Job:
        """Internal: the search, about to start from these estimates."""
        arrays, given = jax.tree.map(
            lambda a: np.asarray(a, float_dtype() if a.dtype.kind == "f" else None)[None],
            (self.estimates, self.given),
        )
        return Job(self.spec, self.rows, arrays, np.ones(1, bool), given, self.n_starts)

    def _uncertainty(self, robust: bool) -> Uncertainty:
        """With NaN on a boundary, and 0 where an entry is held."""
        coordinates, occupancy = self._coordinates, np.asarray(self.occupancy)
        model, held = coordinates.anchor, coordinates.flat(coordinates.entries.held, np)
        shared = coordinates.entries.shared
        edge = coordinates.flat(blocks.on_boundary(model, occupancy), np) & ~held
        with widest_floats():
            found = uncertainty(schedule.instance_of(self.job()), self._independent & ~edge, robust)
        edge |= found.at_bound
        unseen = coordinates.flat(self._unidentified(), np) & ~coordinates.flat(shared, np)
        unknown = edge | unseen
        covariance = np.where(unknown | unknown[:, None], np.nan, found.covariance)
        return Uncertainty(np.where(held | held[:, None], 0, covariance), edge & ~unseen)

    def _unidentified(self) -> Masks:
        """The entries that only the prior determines."""
        return {}

    @functools.cached_property
    def _plain(self) -> Uncertainty:
        return self._uncertainty(robust=False)

    def _known(self, robust: bool) -> Uncertainty:
        return self._uncertainty(robust=True) if robust else self._plain

    def _like_model(self, robust: bool) -> Any:
        if self.model.batch_shape:
            each = [fit._like_model(robust) for fit in self]
            return jax.tree.map(lambda *leaves: to_float_array(np.stack(leaves)), *each)
        model = self._coordinates.anchor.replace(**self.model.names._asdict())
        errors = {path: 0 * item.value for path, item in parameters_of(model).items()}
        errors |= self._coordinates.shaped(
            np.sqrt(np.abs(self._known(robust).covariance.diagonal()))
        )
        return with_parameters(model, {path: to_float_array(a) for path, a in errors.items()})

    @property
    def standard_errors(self) -> Any:
        """Shaped like the model: 0 where held; NaN on a boundary or where nothing is identified."""
        return self._like_model(robust=False)

    @property
    def robust_standard_errors(self) -> Any:
        """As `standard_errors`, from White's (1982) sandwich."""
        return self._like_model(robust=True)

    @property
    def params(self) -> dict[str, float]:
        """One estimate for each degree of freedom, by name, such as "emission.ar[0, 0]"."""
        self._check_single("params")
        entries = (
            (entry_name(path, index), float(value))
            for path, item in self._coordinates.items.items()
            for index, value in np.ndenumerate(item.value)
        )
        return dict(entry for entry, free in zip(entries, self._independent, strict=True) if free)

    def covariance(self, robust: bool = False) -> np.ndarray:
        """The covariance matrix of `params`, in their order.

        Args:
            robust: Whether to use White's (1982) sandwich.
        """
        self._check_single("covariance")
        free = self._independent
        return self._known(robust).covariance[free][:, free].astype(float_dtype())

    def _check_single(self, what: str) -> None:
        if self.model.batch_shape:
            raise ValueError(f"This is a batch of fits; take `{what}` from one of them, `fit[i]`.")

    def summary(self, robust: bool = False) -> str:
        """The fit in words and tables, with the regimes side by side.

        Args:
            robust: Whether the standard errors are White's (1982) sandwich.
        """
        if self.model.batch_shape:
            return summary.of_batch(self)
        known = self._known(robust) if self._coordinates.size <= MOST_SUMMARISED else None
        estimates = summary.estimates(self._coordinates, self.model.names, known, robust)
        overview = [*summary.overview(self), *self._numbering()]
        return self._framed([*overview, "", *summary.regimes(self), "", *estimates])

    def _numbering(self) -> list[str]:
        return []
