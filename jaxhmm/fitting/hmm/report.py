"""What the fit of an HMM returns."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool

from jaxhmm.core.paths import Masks, prefixed
from jaxhmm.fitting.report import ModelFit
from jaxhmm.fitting.restrictions import EMISSION
from jaxhmm.fitting.specification import Outcome


class HMMFit(ModelFit):
    """A `ModelFit` of an `HMM`, whose regimes the fit may have sorted.

    Attributes:
        by_variance: Whether the regimes were sorted by their variance, and not by their level.
        scarce: Whether each regime has too few values of each channel to identify its parameters.
    """

    by_variance: Bool[Array, "..."]
    scarce: Bool[Array, "... regimes channels"]

    @classmethod
    def _further_fields(cls, outcome: Outcome) -> dict[str, Any]:
        return {"by_variance": outcome.findings.by_variance, "scarce": outcome.findings.scarce}

    def _unidentified(self) -> Masks:
        estimator = self._coordinates.anchor.emission.estimator()
        return prefixed(estimator.entries_of(np.asarray(self.scarce)), EMISSION)

    def _numbering(self) -> list[str]:
        if self.model.n_regimes == 1:
            return []
        if self.spec.sort_by is None:
            return ["The regimes keep the numbering of the start, labels or restrictions."]
        columns, rule = self.model.columns, "variance" if self.by_variance else "level"
        channel = f" of {columns[0]}" if columns else " of channel 0" * (self.model.n_channels > 1)
        return [f"The regimes are sorted by the {rule}{channel}, lowest first."]
