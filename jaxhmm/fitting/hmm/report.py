"""What `fit_hmm` returns: the fit with its information criteria, standard errors and summary."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.backend.numerics import float_dtype, is_traced, to_float_array, widest_floats
from jaxhmm.core.estimation import entry_name
from jaxhmm.core.paths import parameters_of, prefixed, with_parameters
from jaxhmm.core.results import Fit
from jaxhmm.fitting.hmm import summary
from jaxhmm.fitting.hmm.restrictions import CHAIN, EMISSION
from jaxhmm.fitting.hmm.search.objective import Hyperparameters, Specification
from jaxhmm.fitting.hmm.search.parameterisation import Parameterisation
from jaxhmm.fitting.hmm.search.programs import Outcome
from jaxhmm.fitting.hmm.search.waves import Job
from jaxhmm.fitting.hmm.standard_errors import Uncertainty, uncertainty
from jaxhmm.fitting.hmm.training import FitRows
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs.series import Names

MOST_SUMMARISED = 400  # entries, with standard errors


class HMMFit(Fit):
    """A fit of a Markov-switching model.

    Attributes:
        n_params: The degrees of freedom.
        n_rows: The rows that enter the likelihood.
        occupancy: Each regime's expected number of those.
        history: The objective after each step of the start that won: the log-likelihood, plus
            the log prior if there is one. In a batch, or under `jit`, NaN follows the last step.
        grade: Internal: whether a regime has collapsed.
        by_variance: Whether the regimes were sorted by their variance, and not by their level.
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
    by_variance: Bool[Array, "..."]
    estimates: list[Any]
    given: Hyperparameters
    rows: FitRows
    spec: Specification = eqx.field(static=True)
    n_starts: int | None = eqx.field(static=True)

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

    def __getitem__(self, index: int) -> "HMMFit":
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

    def __iter__(self) -> Iterator["HMMFit"]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def _coordinates(self) -> Parameterisation:
        model = self.spec.plan.model(jax.device_get(self.estimates))
        return Parameterisation(model, self.spec.restrictions.entries(model))

    @functools.cached_property
    def _independent(self) -> np.ndarray:
        return self._coordinates.flat(self._coordinates.independent(), np)

    def _job(self) -> Job:
        """The search, about to start from these estimates."""
        arrays, given = jax.tree.map(
            lambda a: np.asarray(a, float_dtype() if a.dtype.kind == "f" else None)[None],
            (self.estimates, self.given),
        )
        return Job(self.spec, self.rows, arrays, np.ones(1, bool), given, self.n_starts)

    def _uncertainty(self, robust: bool) -> Uncertainty:
        """With NaN on a boundary, and 0 where an entry is held."""
        coordinates, occupancy = self._coordinates, np.asarray(self.occupancy)
        model, held = coordinates.anchor, coordinates.flat(coordinates.entries.held, np)
        masks = prefixed(model.chain.estimator().on_boundary(occupancy), CHAIN)
        masks |= prefixed(model.emission.estimator().on_boundary(occupancy), EMISSION)
        edge = coordinates.flat(masks, np) & ~held
        with widest_floats():
            moving, smooth = self._independent & ~edge, model.emission.traits.smooth
            found = uncertainty(self._job(), moving, smooth, robust)
        edge |= found.at_bound
        covariance = np.where(edge | edge[:, None], np.nan, found.covariance)
        return Uncertainty(np.where(held | held[:, None], 0, covariance), edge)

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
    def standard_errors(self) -> HMM:
        """Shaped like the model: 0 where held; NaN on a boundary or where nothing is identified."""
        return self._like_model(robust=False)

    @property
    def robust_standard_errors(self) -> HMM:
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
        return self._framed([*summary.overview(self), "", *summary.regimes(self), "", *estimates])


def report(job: Job, outcome: Outcome, names: Names, precision: Any, notices: tuple) -> HMMFit:
    """The result of a search, in the caller's `precision`."""
    given, concrete = job.given, not is_traced(outcome)
    if job.rows.pooled:
        outcome, given = jax.tree.map(lambda array: array[0], (outcome, given))
    model, history = job.spec.plan.model(outcome.arrays), outcome.history
    if concrete:
        model = model.replace(emission=model.emission.estimator().storable(precision))
        history = history[..., : np.isfinite(history).sum(-1).max()]

    def rounded(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):  # a user's emission may hold anything
            return leaf
        leaf = leaf.astype(precision) if leaf.dtype.kind == "f" else leaf
        return jax.device_put(leaf) if concrete else leaf

    names_shown = ("log_likelihood", "converged", "n_params", "n_rows", "occupancy")
    shown = {name: getattr(outcome, name) for name in names_shown}
    with np.errstate(over="ignore"):
        shown = jax.tree.map(rounded, shown | {"model": model, "history": history})
    return HMMFit(
        **shown | {"model": shown["model"].replace(**names._asdict())},
        grade=outcome.grade,
        by_variance=outcome.by_variance,
        estimates=outcome.arrays,
        given=given,
        rows=job.rows,
        spec=job.spec,
        n_starts=job.n_starts,
        notices=notices,
    )
