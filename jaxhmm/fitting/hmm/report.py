"""What `fit_hmm` returns: the fit with its information criteria, standard errors and summary."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import (
    cast_floats,
    float_dtype,
    is_traced,
    to_float_array,
    widest_floats,
)
from jaxhmm.core.compiled import Plan, as_floats
from jaxhmm.core.results import Fit
from jaxhmm.core.unconstrained import Coordinates, parameters_of, with_parameters
from jaxhmm.emissions import gaps
from jaxhmm.fitting.hmm import standard_errors as uncertainty
from jaxhmm.fitting.hmm import summary
from jaxhmm.fitting.hmm.search import Recipe
from jaxhmm.inputs.series import Rows

MOST_SUMMARISED = 400


def _effort(plan: Plan, recipe: Recipe, robust: bool, arrays: list, rows: Rows, *_: Any) -> Any:
    """It runs once, so a small Hessian is all compilation."""
    work = rows.y.size * plan.sizes.regimes ** (2 + plan.sizes.order) * sum(a.size for a in arrays)
    return xla.QUICKEST if work < 2**23 else xla.QUICK


@traces.kept(3, _effort)
def _curvature(plan: Plan, recipe: Recipe, robust: bool, *data: Any) -> uncertainty.Curvature:
    arrays, rows, lengths, occupancy = cast_floats(data)
    with gaps.ruled_out(recipe.whole_rows):
        return uncertainty.curvature(
            recipe, plan.model(arrays), as_floats(rows), lengths, occupancy, robust
        )


class HMMFit(Fit):
    """A maximum-likelihood fit. `occupancy` is each regime's expected number of usable rows."""

    n_params: Any
    n_rows: Any  # those that enter the likelihood
    occupancy: Any
    fault: Any  # see `health`
    rows: Rows  # those that the estimates come from
    lengths: Any
    recipe: Recipe = eqx.field(static=True)

    @property
    def aic(self) -> Any:
        return self._criterion(lambda library, rows: 2)

    @property
    def bic(self) -> Any:
        return self._criterion(lambda library, rows: library.log(rows))

    def _criterion(self, penalty: Callable[[Any, Any], Any]) -> Any:
        facts = (self.n_params, self.n_rows, self.log_likelihood)
        library: Any = jnp if is_traced(facts) else np
        n_params, n_rows, value = map(library.asarray, facts)
        return (n_params * penalty(library, n_rows) - 2 * value).astype(value.dtype)

    def __len__(self) -> int:
        if not self.model.batch_shape:
            raise TypeError("This is one fit, not a batch; fit with `pool=False` for one a series.")
        return self.model.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> "HMMFit":
        index = range(len(self))[index]
        one = jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, self)
        return one.replace(notices=())

    def __iter__(self) -> Iterator["HMMFit"]:
        return map(self.__getitem__, range(len(self)))

    def _entry_covariance(self, robust: bool) -> np.ndarray:
        with widest_floats():
            plan, arrays = self.model.plan()
            data = (arrays, self.rows, self.lengths, self.occupancy)
            return _curvature(plan, self.recipe, robust, *data).covariance()

    @functools.cached_property
    def _covariance(self) -> np.ndarray:
        return self._entry_covariance(robust=False)

    def _entries(self) -> list[tuple[str, tuple[int, ...], float]]:
        """Every number of the model: its path, index and value."""
        return [
            (path, index, float(value))
            for path, item in parameters_of(self.model).items()
            for index, value in np.ndenumerate(np.asarray(item.value))
        ]

    def _flags(self, masks: dict[str, Any]) -> np.ndarray:
        """One flag for each of `_entries`."""
        found = parameters_of(self.model)
        return np.concatenate(
            [
                np.broadcast_to(masks.get(path, False), item.value.shape).ravel()
                for path, item in found.items()
            ]
        )

    def _independent(self) -> np.ndarray:
        return self._flags(
            Coordinates.of(self.model, *self.recipe.restrictions.masks(self.model)).independent()
        )

    def _boundary(self) -> np.ndarray:
        model, occupancy = jax.device_get((self.model, self.occupancy))
        edge = self._flags(uncertainty.on_boundary(model, occupancy, len(self.lengths)))
        return edge & ~self._held()

    def _held(self) -> np.ndarray:
        return self._flags(self.recipe.restrictions.masks(self.model)[0])

    def _errors(self, robust: bool) -> np.ndarray:
        covariance = self._entry_covariance(True) if robust else self._covariance
        errors = np.where(self._boundary(), np.nan, np.sqrt(np.abs(covariance.diagonal())))
        return np.where(self._held(), 0, errors)

    def _like_model(self, robust: bool) -> Any:
        if self.model.batch_shape:
            each = [fit._like_model(robust) for fit in self]
            return jax.tree.map(lambda *leaves: to_float_array(np.stack(leaves)), *each)
        found, errors = parameters_of(self.model), self._errors(robust)
        parts = np.split(errors, np.cumsum([item.value.size for item in found.values()]))
        shaped = (
            part.reshape(item.value.shape)
            for part, item in zip(parts, found.values(), strict=False)
        )
        return with_parameters(
            self.model, dict(zip(found, map(to_float_array, shaped), strict=True))
        )

    @property
    def standard_errors(self) -> Any:
        """Shaped like the model: 0 where held; NaN on a boundary or where nothing is identified."""
        return self._like_model(robust=False)

    @property
    def robust_standard_errors(self) -> Any:
        """As `standard_errors`, from White's (1982) sandwich."""
        return self._like_model(robust=True)

    @property
    def params(self) -> dict[str, Any]:
        """One estimate for each degree of freedom, by name, such as "emission.ar[0, 0]"."""
        self._check_single("params")
        chosen = zip(self._entries(), self._independent(), strict=True)
        return {
            summary.entry_name(path, index): value for (path, index, value), free in chosen if free
        }

    def covariance(self, robust: bool = False) -> np.ndarray:
        """The covariance matrix of `params`, in their order."""
        self._check_single("covariance")
        free, edge = self._independent(), self._boundary()
        covariance = self._entry_covariance(True) if robust else self._covariance
        return np.where(edge | edge[:, None], np.nan, covariance)[free][:, free].astype(
            float_dtype()
        )

    def _check_single(self, what: str) -> None:
        if self.model.batch_shape:
            raise ValueError(f"This is a batch of fits; take `{what}` from one of them, `fit[i]`.")

    def summary(self, robust: bool = False) -> str:
        """The fit in words and tables; with `robust`, with sandwich standard errors."""
        if self.model.batch_shape:
            return summary.of_batch(self)
        lines = [*summary.overview(self), "", *summary.regimes(self), ""]
        if (count := len(self._held())) > MOST_SUMMARISED:
            return self._framed([*lines, f"The {count:,} estimates are in `.model`."])
        shared = self._flags(self.recipe.restrictions.masks(self.model)[1])
        columns = (self._errors(robust), self._held(), shared, self._boundary())
        entries = [
            summary.Entry(*entry, *facts)
            for entry, *facts in zip(self._entries(), *columns, strict=True)
        ]
        return self._framed([*lines, *summary.estimates(self.model, entries, robust)])
