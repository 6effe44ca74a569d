"""The draws of `fit --bayes` as one model, whose filter can stop and carry on."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxhmm.core.forecasting import pooled
from jaxhmm.core.results import Forecast, Posterior, State
from jaxhmm.fitting.bayes.averaging import thinned
from jaxhmm.fitting.bayes.report import BayesFit

ROWS_AT_ONCE = 4096  # each draw has probabilities of its own for these


class AverageOfDraws:
    """The same draws serve a series of any length, so its pieces give what one pass gives."""

    def __init__(self, fit: BayesFit) -> None:
        self.fit, self.draws = fit, thinned(fit.draws, 1)

    def init(self, key: jax.Array | None = None) -> State:
        return self.draws.init()

    def filter(
        self, y: np.ndarray, *, state: State | None = None, key: Any = None, **inputs: Any
    ) -> Posterior:
        """Only `probs` and `state` are of all the rows."""
        before, probs = state, []
        for start in range(0, len(y), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            own = {name: array[rows] for name, array in inputs.items()}
            found: Any = self.draws.filter(y[rows], state=state, **own)
            self._check(found, before, lambda draw, state: draw.filter(y, state=state, **inputs))
            probs.append(np.asarray(found.probs).mean(0))
            state = found.state
        return found.replace(probs=np.concatenate(probs))

    def smooth(self, y: np.ndarray, *, key: Any = None, **inputs: Any) -> Any:
        return self.fit.smooth(y, **inputs)

    def forecast(self, *, state: State, **options: Any) -> Forecast:
        found: Any = self.draws.forecast(state=state, **options)
        self._check(found, state, lambda draw, state: draw.forecast(state=state, **options))
        return pooled(found)

    def _check(self, found: Any, state: State | None, again: Callable[[Any, Any], Any]) -> None:
        """A batch only marks a failure, but the draw that failed says why."""
        for at in np.flatnonzero(found.status)[:1].tolist():
            again(self.draws.member(at), jax.tree.map(itemgetter(at), state))
