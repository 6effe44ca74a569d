"""Semi-Markov chains: how long a regime lasts has a distribution of its own."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import is_traced, log_sum_exp, safe_log
from jaxhmm.chains.base import Chain, check_transition, log_stationary, permuted
from jaxhmm.chains.graphs import Ages, Graph
from jaxhmm.chains.markov import long_run_shares
from jaxhmm.core.constraints import fraction, positive, simplex
from jaxhmm.core.parameters import check_count, check_shape, parameter, static

MOST_STATES = 2**16


class DurationChain(Chain):
    """A chain whose hidden state counts the rows since the regime began, up to a cap.

    With `initial`, a regime begins at row 0. Without it, row 0 falls at a random point of a run.
    """

    @abc.abstractmethod
    def hazards(self) -> tuple[Float[Array, "regimes cap"], Float[Array, "regimes cap"]]:
        """The probabilities of leaving and of staying after 1, 2, ... rows; the last hold on."""

    @abc.abstractmethod
    def destinations(self) -> Float[Array, "regimes regimes"]:
        """P(next regime | a regime ends). The diagonal is zero."""

    @abc.abstractmethod
    def first_regime(self) -> Array | None:
        """The distribution of the regime that begins at row 0, if one does."""

    def _check_destinations(self, transition: Array | None) -> None:
        if self.n_regimes < 2:
            raise ValueError("A chain with durations needs at least 2 regimes to move between.")
        if (states := self.graph().states) > MOST_STATES:
            raise ValueError(
                f"These durations need {states:,} hidden states, above the limit of "
                f"{MOST_STATES:,}; lower the cap."
            )
        size = self.n_regimes
        check_shape("initial", self.first_regime(), "one probability for each regime", (size,))
        if transition is None:
            return
        check_transition(transition, self.first_regime())
        check_shape("transition", transition, "a row and a column for each regime", (size, size))
        if not is_traced(transition) and np.asarray(transition).diagonal().any():
            raise ValueError(
                "`transition` says where a regime leads when it ends, so its diagonal must be 0."
            )

    def _log_occupancy(self) -> Float[Array, "regimes cap"]:
        """The expected rows that one run spends at each age."""
        leave, stay = self.hazards()
        survival = jnp.pad(jnp.cumsum(safe_log(stay[:, :-1]), 1), ((0, 0), (1, 0)))
        return survival.at[:, -1].add(-jnp.log(leave[:, -1]))

    @property
    def expected_durations(self) -> Float[Array, " regimes"]:
        """The mean length of a stay in each regime, in rows."""
        return self._each(lambda chain: jnp.exp(log_sum_exp(chain._log_occupancy(), 1)))

    @property
    def stationary(self) -> Float[Array, " regimes"]:
        """The long-run share of rows in each regime."""
        runs = self._each(lambda chain: long_run_shares(chain.destinations(), chain.first_regime()))
        rows = runs * self.expected_durations
        return rows / rows.sum(-1, keepdims=True)

    def log_transitions(self, covariates: Array | None) -> Array:
        leave, stay = (array[..., None] for array in self.hazards())
        probs = leave * self.destinations()[:, None] + stay * jnp.eye(self.n_regimes)[:, None]
        return safe_log(probs).reshape(-1, self.n_regimes, 1)

    def log_initial(self, covariates: Array | None) -> Array:
        if (first := self.first_regime()) is not None:
            return self.graph().entered(safe_log(first))
        runs = log_stationary(safe_log(self.destinations()))
        logs = (runs[:, None] + self._log_occupancy()).ravel()
        return logs - log_sum_exp(logs)


class SemiMarkovChain(DurationChain):
    """Regimes that each last for a number of rows drawn from a table.

    Args:
        transition: (K, K), the next regime when one ends. Its diagonal is zero.
        durations: (K, cap). Entry `[k, n - 1]` is the probability that regime k lasts n rows; the
            last column is for the cap or more.
        tail: (K,), the probability of going on at each row past the cap. By default, 0.
        initial: (K,), the regime that begins at row 0. By default, row 0 falls at a random point
            of a run.
    """

    transition: Any = parameter(simplex)
    durations: Any = parameter(simplex)
    tail: Any = parameter(fraction, default=None)
    initial: Any = parameter(simplex, default=None)

    def __check_init__(self) -> None:
        if self.durations.ndim != 2 or not self.durations.size:
            raise ValueError(f"`durations` has shape {self.durations.shape}, but must be (K, cap).")
        check_shape("tail", self.tail, "one probability for each regime", (self.n_regimes,))
        self._check_destinations(self.transition)

    @property
    def n_regimes(self) -> int:
        return self.durations.shape[-2]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.durations.shape[:-2]

    def graph(self) -> Graph:
        return Ages(self.n_regimes, self.durations.shape[-1])

    def hazards(self) -> tuple[Array, Array]:
        at_least = jnp.cumsum(self.durations[:, ::-1], 1)[:, ::-1]
        reached, divisor = at_least > 0, jnp.where(at_least > 0, at_least, 1)
        tail = jnp.zeros(self.n_regimes) if self.tail is None else self.tail
        leave = jnp.where(reached, self.durations / divisor, 1).at[:, -1].set(1 - tail)
        return leave, jnp.column_stack([at_least[:, 1:] / divisor[:, :-1], tail])

    def destinations(self) -> Array:
        return self.transition

    def first_regime(self) -> Array | None:
        return self.initial

    def renumbered(self, order: Any) -> Self:
        rows = {
            name: permuted(getattr(self, name), order) for name in ("durations", "tail", "initial")
        }
        return self.replace(transition=permuted(self.transition, order, 2), **rows)


class YuleSimon(DurationChain):
    """Ajirak et al. (2024), equation 3: after n rows, a regime ends at the rate rho / (rho + n).

    Args:
        rho: (K,). The smaller it is, the longer the regime lasts.
        transition: (K, K), the next regime when one ends, with a zero diagonal. By default all
            other regimes are equally likely.
        initial: (K,), the regime that begins at row 0. By default, row 0 falls at a random point
            of a run.
        cap: Past this many rows, the rate of ending stays as it is.
        ordinal: Whether only a neighbouring regime may follow.
    """

    rho: Any = parameter(positive)
    transition: Any = parameter(simplex, default=None)
    initial: Any = parameter(simplex, default=None)
    cap: int = static(default=200)
    ordinal: bool = static(default=False)

    def __check_init__(self) -> None:
        if self.rho.ndim != 1:
            raise ValueError(f"`rho` has shape {self.rho.shape}, but must have one value a regime.")
        if self.ordinal and self.transition is not None:
            raise ValueError("Give either `transition` or `ordinal=True`, not both.")
        check_count("cap", self.cap)
        self._check_destinations(self.transition)

    @property
    def n_regimes(self) -> int:
        return self.rho.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.rho.shape[:-1]

    def graph(self) -> Graph:
        return Ages(self.n_regimes, self.cap)

    def hazards(self) -> tuple[Array, Array]:
        rho, rows = self.rho[:, None], jnp.arange(1, self.cap + 1)
        return rho / (rho + rows), rows / (rho + rows)

    def destinations(self) -> Array:
        if self.transition is not None:
            return self.transition
        gaps = jnp.abs(jnp.arange(self.n_regimes) - jnp.arange(self.n_regimes)[:, None])
        allowed = gaps == 1 if self.ordinal else gaps > 0
        return allowed / allowed.sum(1, keepdims=True)

    def first_regime(self) -> Array | None:
        return self.initial

    def renumbered(self, order: Any) -> Self:
        transition = self.destinations() if self.ordinal else self.transition
        return self.replace(
            rho=self.rho[order],
            transition=permuted(transition, order, 2),
            initial=permuted(self.initial, order),
            ordinal=False,
        )
