"""Entries that must be equal, as linear equations on the parameters' values."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import matmul
from jaxhmm.core.constraints import positive, positive_definite, simplex
from jaxhmm.core.paths import Masks, parameters_of, with_parameters
from jaxhmm.fitting.hmm.restrictions import Entries
from jaxhmm.inputs.messages import InputError, Option


class Ties:
    """`matrix @ values = totals`, over the parameters that have a tied entry.

    The equations include what those parameters must obey anyway, such as rows that sum to 1.
    """

    def __init__(self, model: Any, entries: Entries) -> None:
        found = parameters_of(model)
        self.items = {path: found[path] for path in entries.tied}
        self.free = ~self._flat(entries.held, bool)
        unit, groups = np.eye(len(self.free)), self._flat(entries.tied, int)
        given = []
        for path, places in self._shaped(np.arange(len(unit))).items():
            constraint, own = self.items[path].constraint, unit[places]
            if constraint is simplex:
                given += [(row, 1) for row in own.sum(-2).reshape(-1, len(unit))]
            if constraint is positive_definite:
                given += [(row, 0) for row in (own - own.swapaxes(-2, -3)).reshape(-1, len(unit))]
            if path in entries.shared:
                given += [(row, 0) for row in (own - own[:1])[entries.shared[path]]]
        asked = [
            (unit[place] - unit[np.argmax(groups == group)], 0)
            for place, group in enumerate(groups)
            if group
        ]
        matrix, totals = map(np.array, zip(*given, *asked, strict=True))
        kept = independent_rows(matrix * self.free)
        self.matrix, self.totals, self.count = matrix[kept], totals[kept], kept[len(given) :].sum()
        if not self.count:
            raise InputError(Option("tied"), " names only entries that are fixed or equal anyway.")

    def _flat(self, by_path: dict[str, Any], dtype: Any, xp: Any = np) -> Any:
        shapes = {path: item.value.shape for path, item in self.items.items()}
        return xp.hstack([by_path.get(p, np.zeros(s, dtype)).ravel() for p, s in shapes.items()])

    def _shaped(self, flat: Any) -> dict[str, Any]:
        found, start = {}, 0
        for path, item in self.items.items():
            found[path] = flat[start : (start := start + item.value.size)].reshape(item.value.shape)
        return found

    def project(self, model: Any) -> Any:
        """The nearest model that obeys the equations. Small probabilities and scales move least."""
        found, metrics = {p: a for p, a in parameters_of(model).items() if p in self.items}, {}
        for path, (value, constraint, *_) in found.items():
            metrics[path] = value**2 if constraint is positive else jnp.ones_like(value)
            if constraint.is_probability:
                metrics[path] = value if constraint is simplex else value * (1 - value)
        values = self._flat({path: item.value for path, item in found.items()}, float, jnp)
        matrix = self.matrix.astype(values.dtype)
        reach = matrix * self._flat(metrics, float, jnp) * self.free
        gram = matmul(reach, matrix.T)
        gram += jnp.diag(8 * jnp.finfo(gram.dtype).eps * gram.diagonal() + (gram.diagonal() == 0))
        error = matmul(matrix, values) - self.totals
        values -= matmul(linalg.solve(gram, error[:, None])[:, 0], reach)
        return with_parameters(model, self._shaped(values))

    def independent(self, masks: Masks) -> Masks:
        """`masks`, which mark one entry for each degree of freedom, less one for each tie."""
        candidates = self._flat(masks, bool)
        _, sizes, axes = np.linalg.svd(self.matrix[:, self.free])
        directions = np.zeros((len(candidates), len(axes) - len(sizes)))
        directions[self.free] = axes[len(sizes) :].T
        return masks | self._shaped(independent_rows(directions * candidates[:, None]))


def independent_rows(matrix: np.ndarray) -> np.ndarray:
    """Mark each row that is no combination of those before it."""
    basis, kept = matrix[:0], np.zeros(len(matrix), bool)
    for place, row in enumerate(matrix):
        rest = row - basis.T @ (basis @ row)
        if (size := np.linalg.norm(rest)) > 1e-8:
            basis, kept[place] = np.vstack([basis, rest / size]), True
    return kept
