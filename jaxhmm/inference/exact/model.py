"""A Markov-switching model: any chain with any emission."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_traced
from jaxhmm.chains.base import Chain
from jaxhmm.chains.durations import DurationChain
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.model import Generative
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior
from jaxhmm.emissions.base import Emission
from jaxhmm.inference.exact import decoding
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.fixed_lag import FixedLag
from jaxhmm.inference.exact.forward_backward.semirings import smallest_scaled_transition
from jaxhmm.inference.exact.forward_backward.solve import Mixing


class HMM(Generative):
    """A hidden Markov model, filtered and smoothed exactly."""

    chain: Any
    emission: Any

    def __check_init__(self) -> None:
        for name, value, kind in (
            ("chain", self.chain, Chain),
            ("emission", self.emission, Emission),
        ):
            if not isinstance(value, kind):
                example = "MarkovChain(transition)" if kind is Chain else "Gaussian(mean, sd)"
                raise ValueError(
                    f"`{name}` must be a block such as {example}, not a {type(value).__name__}."
                )
        if not self.batch_shape and self.chain.n_regimes != self.emission.n_regimes:
            raise ValueError(
                f"The chain has {self.chain.n_regimes} regimes, "
                f"but the emission has {self.emission.n_regimes}."
            )
        if self.emission.memory and isinstance(self.chain, DurationChain):
            raise ValueError("Hamilton's form cannot go with durations; use `Autoregression`.")
        self.check_names()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.chain.batch_shape

    def sizes(self) -> Sizes:
        chain, emission = self.chain, self.emission
        widths = (emission.n_channels, emission.n_exog, chain.n_covariates)
        return Sizes(chain.n_regimes, *widths, emission.reads_log_table, emission.order, light=True)

    def hint(self) -> Mixing:
        if not isinstance(self.chain, MarkovChain) or self.emission.memory:
            return "sparse"
        if is_traced(self.chain):
            return "unknown"
        transition = np.asarray(self.chain.transition)
        if transition.min() >= smallest_scaled_transition(np.float32):
            return "dense"
        # A chain forgets if some power of it has no zeros; (K - 1)^2 + 1 is high enough (Wielandt).
        reach = transition != 0
        for _ in range(2 * transition.shape[-1].bit_length()):
            reach = reach @ reach
        return "sparse" if reach.all() else "never"

    def engine(self, hint: Mixing) -> ExactEngine:
        return ExactEngine(self.chain, self.emission, hint)

    def renumbered(self, order: Any) -> "HMM":
        """The same model, in which new regime k is old regime `order[k]`."""
        names = self.regime_names
        if not is_traced(order):
            order = np.asarray(order)
            if order.dtype.kind not in "iu" or sorted(order.ravel()) != list(range(self.n_regimes)):
                raise ValueError(f"`order` must hold each of 0 to {self.n_regimes - 1} once.")
            names = names and tuple(names[old] for old in order)

        def permute(model: HMM) -> HMM:
            return model.replace(
                chain=model.chain.renumbered(order), emission=model.emission.renumbered(order)
            )

        for _ in self.batch_shape:
            permute = eqx.filter_vmap(permute)
        return permute(self).replace(regime_names=names)

    def fixed_lag(self, lag: int) -> FixedLag:
        """A model whose `step` and `filter` answer for `lag` rows back, given all rows so far."""
        return FixedLag(self, lag, **self.names._asdict())

    def viterbi(self, y: Any, **inputs: Any) -> Any:
        """The most probable path of regimes, (T,). With durations or Hamilton's form, too."""
        return self.apply(decoding.best_path, y, pick=_values, **inputs)

    def sample_paths(self, key: Array, y: Any, n: int, **inputs: Any) -> Any:
        """`n` paths of regimes drawn from their posterior, (n, T)."""
        task = decoding.DrawnPaths(check_count("n", n))
        return self.apply(task, y, pick=lambda result: result.values.mT, key=key, **inputs)

    def pairwise(self, y: Any, **inputs: Any) -> Any:
        """(T - 1, K, K): entry [t, i, j] is P(regime i at row t, j at row t + 1 | all rows)."""
        return self.apply(
            decoding.pairs, y, pick=lambda result: result.values[..., :-1, :, :], **inputs
        )

    def predicted(self, y: Any, **inputs: Any) -> Any:
        """(T, K): each row's regime probabilities given only the rows before it."""
        return self.apply(decoding.predicted, y, pick=_values, **inputs)

    def residuals(self, y: Any, **inputs: Any) -> Any:
        """(T, D) one-step pseudo-residuals: standard normal under the model; NaN if missing."""
        return self.apply(decoding.residuals, y, pick=_values, **inputs)


def _values(result: Posterior) -> Any:
    return result.values
