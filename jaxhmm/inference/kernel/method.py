"""What a method of estimating the weights gives to the kernel engine."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.core.engine import Length
from jaxhmm.inference.kernel.references import Reach, References, over_windows


class Evidence(NamedTuple):
    """A series as a method sees it."""

    y: Float[Array, "rows channels"]
    history: Float[Array, "lags channels"]  # the rows before it, newest first
    ratios: Float[Array, "rows regimes"]  # each density over the row's largest; 1 with no evidence
    log_peak: Float[Array, " rows"]  # the log of that largest density
    usable: Bool[Array, " rows"]  # the emission could be evaluated


class RegimeWeights(NamedTuple):
    """Vasilyev's u: each regime's probability before the row's own density is counted."""

    predictive: Float[Array, "rows regimes"]  # has not seen the row, so it may score it
    fitted: Float[Array, "rows regimes"]  # for the posterior; the paper's methods read the row
    extras: dict[str, Array] | None = None


class KernelMethod(eqx.Module):
    """A tracker turns rows into references; a kernel over their contexts then gives the weights."""

    bandwidth: Float[Array, "3"]
    lags: int = eqx.field(static=True)
    window: int = eqx.field(static=True)

    @abc.abstractmethod
    def start(self) -> tuple[Any, References]:
        """The tracker and the memory before any row."""

    def restart(self, tracker: Any) -> Any:
        """The tracker for another series: it keeps what it learned, but not where it was."""
        return tracker

    @property
    def history_rows(self) -> int:
        """How many past values `describe` reads."""
        return 0

    @abc.abstractmethod
    def describe(
        self, tracker: Any, series: Evidence, length: Length | int
    ) -> tuple[Any, References]:
        """Each row as a reference. Its context depends on earlier rows only."""

    @abc.abstractmethod
    def estimate(self, block: References, near: References, counts: Array) -> RegimeWeights:
        """The weights of a block of rows: an `Estimator`."""

    @abc.abstractmethod
    def interpolate(
        self, series: Evidence, length: Length, reference: Evidence | None
    ) -> RegimeWeights:
        """Weights given the whole series."""

    def weigh(self, memory: References, series: References, length: Length | int) -> RegimeWeights:
        """Strictly causal weights."""
        return over_windows(self.estimate, memory, series, length, Reach(self.window))


def normalised(mass: Float[Array, "... regimes"]) -> Float[Array, "... regimes"]:
    return mass / jnp.sum(mass, -1, keepdims=True)
