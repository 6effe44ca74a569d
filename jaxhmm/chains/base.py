"""What every chain gives, and the stationary distribution of a transition matrix."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import gated, is_traced, log_sum_exp
from jaxhmm.chains.graphs import Graph, Paths, log_add
from jaxhmm.core.constraints import simplex
from jaxhmm.core.coordinates import Free
from jaxhmm.core.estimation import (
    FEWEST_EVENTS,
    UNRESTRICTED,
    Estimator,
    FitContext,
    SummaryLine,
    lines_of,
    share_step,
    shares,
)
from jaxhmm.core.parameters import Block, check_shape, disinherit
from jaxhmm.core.paths import Masks, trainable
from jaxhmm.inputs.series import Names, Rows
from jaxhmm.inputs.units import Units


class Transitions(NamedTuple):
    """The inputs of a fit's transitions, each column of which has its own weight."""

    covariates: Float[Array, "covariates rows"] | None  # None: one column stands for all
    real: Bool[Array, " rows"] | None  # which are not padding


class Chain(Block):
    """How the regimes follow one another. Subclass it for a chain of your own.

    A subclass declares its parameters, and gives `n_regimes`, `batch_shape`, `log_transitions`,
    `log_initial` and `renumbered`. In a batch of models every leaf has leading axes.

    A subclass of a built-in chain that replaces `log_transitions` or `log_initial` inherits nothing
    that was derived from the old one.
    """

    by_matrix: ClassVar[bool] = False
    """Whether its fields `transition` and `initial` say all, so that engines may read them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        disinherit(cls, Chain, ("log_transitions", "log_initial"), ("by_matrix", "estimator"))
        derived = "stationary", "expected_durations", "at", "long_run"
        disinherit(cls, Chain, ["log_transitions"], derived)

    @property
    @abc.abstractmethod
    def n_regimes(self) -> int:
        """The number of regimes, K."""

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of every leaf, if this chain is part of a batch of models."""

    @property
    def n_covariates(self) -> int:
        """The number of columns of `covariates` that it takes."""
        return 0

    def graph(self) -> Graph:
        """Its hidden states. By default they are the regimes."""
        return Paths(self.n_regimes, 0)

    @abc.abstractmethod
    def log_transitions(self, covariates: Float[Array, "covariates rows"] | None) -> Array:
        """log P(next regime | hidden state), of shape (states, regimes, rows).

        Args:
            covariates: Those of the rows that the transitions lead into. If `None`, the result
                has one column, for all rows.
        """

    @abc.abstractmethod
    def log_initial(self, covariates: Float[Array, " covariates"] | None) -> Array:
        """The log distribution of row 0's hidden state.

        Args:
            covariates: Those of row 0, or `None`.
        """

    @abc.abstractmethod
    def renumbered(self, order: Any) -> Self:
        """The same chain with its regimes in another order.

        Args:
            order: New regime k is old regime `order[k]`.
        """

    def long_run(self, covariates: Array | None) -> tuple[Array, Array] | None:
        """Each regime's long-run share and expected duration, at constant covariates.

        Args:
            covariates: One value of each covariate, or `None`.
        """
        if not hasattr(self, "stationary"):
            return None
        return self.stationary, self.expected_durations  # type: ignore[attr-defined]

    def estimator(self, context: FitContext = UNRESTRICTED) -> "ChainEstimator":
        """How a fit estimates it: by default from `log_transitions` and `log_initial` alone.

        Args:
            context: What is held or shared, and the prior.
        """
        return ChainEstimator(self, context)

    def summary_lines(self, names: Names) -> Iterator[SummaryLine]:
        """The rows of a summary.

        Args:
            names: The names of the columns.
        """
        for path, item in trainable(self).items():
            for line in lines_of(path, item, self.n_regimes):
                if path == "transition" and line.entry:
                    line = line._replace(label=f"P(next is {line.entry[0]})")
                yield line._replace(label="P(first row)") if path == "initial" else line

    def _each(self, function: Any) -> Array:
        for _ in self.batch_shape:
            function = jax.vmap(function)
        return function(self)


class ChainEstimator(Estimator):
    """Its weights are those of the transitions. The first rows have methods of their own."""

    def log_terms(self, data: Transitions) -> Float[Array, "states regimes rows"]:
        return self.block.log_transitions(data.covariates)

    def imaginary_weights(self, data: Transitions) -> Array:
        possible = jax.lax.stop_gradient(self.log_terms(data)) > -jnp.inf
        width = len(possible) // self.block.n_regimes
        stays = np.repeat(np.eye(self.block.n_regimes), width, 0)[..., None]
        each = self.context.strength / possible.sum(1, keepdims=True)
        each = each + self.context.stickiness * stays
        share = 1.0 if data.real is None else data.real / jnp.maximum(data.real.sum(), 1)
        return jnp.where(possible, each * share / width, 0).astype(float)

    def start(self, transition: Float[Array, "regimes regimes"]) -> Any:
        """A chain of this structure that behaves about as a Markov chain does."""
        return self.block

    def with_first(self, counts: Float[Array, " regimes"]) -> Any:
        """The M-step of `initial`, given how many series begin in each regime."""
        if (initial := getattr(self.block, "initial", None)) is None:
            return self.block
        held = self.context.is_held("initial", initial)
        return self.block.replace(initial=shares(counts, initial, held))

    def precondition_first(self, step: Free, gradient: Free, counts: Array) -> Free:
        """`step`, with its part for `initial`, of which the transitions say nothing."""
        if "initial" not in gradient:
            return step
        initial = self.block.initial
        return step | {"initial": share_step(gradient["initial"], counts, initial)}

    def runs_off(self) -> Bool[Array, ""]:
        """Whether these estimates, in standard units, are on their way to infinity."""
        return jnp.zeros((), bool)

    def can_centre(self) -> bool:
        """Whether `rescaled` keeps what is held when the covariates are centred."""
        return False

    def rescaled(self, covariates: Units) -> Any:
        """This chain for covariates in other units; `None` if it must keep the data's own."""
        return None

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        found = super().on_boundary(occupancy)
        if "initial" in found:  # each series counts once
            initial = np.asarray(self.block.initial)
            found["initial"] = (initial > 0) & (initial < FEWEST_EVENTS / 10)
        return found


def transitions_into(chain: Chain, rows: Rows, started: Array) -> Float[Array, "_ regimes #rows"]:
    """In logs. None leads into a series' row 0, so its covariates need not suit one."""
    if (covariates := rows.covariates) is None:
        return chain.log_transitions(None)
    first = gated(started, chain).log_transitions(covariates[:1].T)
    if len(covariates) == 1:
        return first
    return jnp.concatenate([first, chain.log_transitions(covariates[1:].T)], -1)


def reachable(linked: Bool[np.ndarray, "... regimes regimes"]) -> np.ndarray:
    """Where paths of one long length lead. (K - 1)^2 + 1 links are enough to tell (Wielandt)."""
    for _ in range(2 * linked.shape[-1].bit_length()):
        linked = linked @ linked
    return linked


def check_transition(transition: Array, initial: Array | None) -> None:
    """Refuse a matrix that is not square, or that has no one stationary distribution."""
    shape: tuple[int, ...] = getattr(transition, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"`transition` has shape {shape}, but must be a square matrix.")
    check_shape("initial", initial, "one probability for each regime", shape[:1])
    if initial is not None or is_traced(transition):
        return
    if transition.dtype != bool:
        simplex.check("transition", np.asarray(transition))  # the likelier slip comes first
    reach = reachable((np.asarray(transition) > 0) | np.eye(shape[0], dtype=bool))
    if not reach.all():
        source, target = np.argwhere(~reach)[0]
        raise ValueError(
            f"The chain is reducible (regime {source} never leads to regime {target}), "
            "so it needs `initial`, the distribution of row 0."
        )


def log_stationary(log_transition: Float[Array, "regimes regimes"]) -> Float[Array, " regimes"]:
    """By Grassmann-Taksar-Heyman elimination, which never subtracts, so tiny rates are safe."""
    if len(log_transition) <= 4:
        return _unrolled(log_transition)
    if len(log_transition) <= 8:  # a loop costs an accelerator some launches at each step
        return platform.by_platform(log_transition, cpu=_looped, accelerator=_unrolled)
    return _looped(log_transition)


def _unrolled(logs: Array) -> Array:
    if len(logs) == 2:
        return jnp.stack([logs[1, 0], logs[0, 1]]) - log_add([logs[1, 0], logs[0, 1]])
    visits, found = [], [jnp.zeros((), logs.dtype)]
    while len(logs) > 1:
        leaving = logs[-1, :-1]
        visits.append(logs[:-1, -1] - log_add(list(leaving)))
        logs = log_add([logs[:-1, :-1], visits[-1][:, None] + leaving])
    for each in visits[::-1]:
        found.append(log_add(list(map(jnp.add, found, each))))
    return jnp.stack(found) - log_add(found)


def _looped(log_transition: Array) -> Array:
    size = len(log_transition)
    places = jnp.arange(size)

    def eliminate(logs: Array, last: Array) -> tuple[Array, Array]:
        leaving = jnp.where(places < last, logs[last], -jnp.inf)
        visits = jnp.where(places < last, logs[:, last] - log_sum_exp(leaving), -jnp.inf)
        return log_sum_exp(jnp.stack([logs, visits[:, None] + leaving])), visits

    def restore(log_shares: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        return jnp.where(places == item[0], log_sum_exp(log_shares + item[1]), log_shares), None

    _, visits = jax.lax.scan(eliminate, log_transition, places[1:], reverse=True)
    log_shares, _ = jax.lax.scan(restore, jnp.zeros_like(log_transition[0]), (places[1:], visits))
    return log_shares - log_sum_exp(log_shares)


def permuted(value: Array | None, order: Any, axes: int = 1) -> Any:
    """`value` with its first one or two axes, which count regimes, in the new order."""
    if value is None:
        return None
    return value[order] if axes == 1 else value[order][:, order]
