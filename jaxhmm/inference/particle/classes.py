"""How the class changes: Ajirak et al. (2024), equations 1 to 4 and 25 to 30.

A process keeps a `History` for each particle. The particles are the last axis of its arrays, but
the first of "grid", whose rows are then copied whole.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxhmm.backend.numerics import matmul, total
from jaxhmm.core.constraints import positive, simplex
from jaxhmm.core.parameters import Block, check_shape, parameter, static
from jaxhmm.inference.particle.draws import inherit
from jaxhmm.inputs.messages import InputError, Option

History = dict[str, Array]
Classes = Int[Array, " particles"]

# Multiples of the prior mean of rho.
GRID = np.geomspace(0.01, 10, 16)
METHODS = ("grid", "gibbs")


def inherited(history: History, ancestors: Classes) -> History:
    return {name: inherit(x, ancestors, 0 if name == "grid" else -1) for name, x in history.items()}


def as_stored(history: History, undo: bool = False) -> History:
    """With the particles last in every array, as a `State` holds it."""
    axes = (-1, 0) if undo else (0, -1)
    return {name: jnp.moveaxis(x, *axes) if name == "grid" else x for name, x in history.items()}


class ClassSequence(Protocol):
    def first(self) -> Float[Array, " classes"]:
        """The distribution of row 0's class."""

    def start(self, key: PRNGKeyArray, particles: int) -> History:
        """The histories before any row."""

    def transition_probs(self, history: History, now: Classes) -> Float[Array, "classes particles"]:
        """The distribution of each particle's next class."""

    def advance(self, key: PRNGKeyArray, history: History, old: Classes, new: Classes) -> History:
        """The histories after one more row."""


def _row_sums(table: Float[Array, "... grid"], weights: np.ndarray | None = None) -> Array:
    """As a product, which a CPU does faster than many short sums."""
    weights = np.ones(len(GRID)) if weights is None else weights
    sums = matmul(table.reshape(-1, len(GRID)), weights.astype(table.dtype))
    return sums.reshape(table.shape[:-1])


class MarkovSequence(NamedTuple):
    """A Markov chain as a `ClassSequence`: it needs no history."""

    initial: Float[Array, " classes"]
    transition: Float[Array, "classes classes"]

    def first(self) -> Array:
        return self.initial

    def start(self, key: PRNGKeyArray, particles: int) -> History:
        return {}

    def transition_probs(self, history: History, now: Classes) -> Array:
        return self.transition.T[:, now]

    def advance(self, key: PRNGKeyArray, history: History, old: Classes, new: Classes) -> History:
        return history


class ClassProcess(Block):
    """Yule-Simon runs, a Polya urn for the next class, and an unknown rho for each class.

    After n rows, class j is left with probability rho_j / (rho_j + n). The next class k is drawn
    in proportion to rho_k plus the rows spent in k; if `ordinal`, among the neighbours only.
    A priori rho_k is Gamma with mean `rho[k]` and shape `rho_shape`. Each particle integrates it
    on a grid or draws it by a Gibbs step, as `method` says. `initial` is uniform if omitted.
    """

    rho: Float[Array, " classes"] = parameter(positive)
    rho_shape: Float[Array, ""] = parameter(positive, trainable=False, default=1.0)
    initial: Float[Array, " classes"] | None = parameter(simplex, default=None)
    ordinal: bool = static(default=False)
    method: str = static(default="grid")

    def __check_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(
                Option("rho_method"), f' must be "grid" or "gibbs", not {self.method!r}.'
            )
        check_shape("initial", self.initial, "one probability for each class", self.rho.shape)

    @property
    def n_regimes(self) -> int:
        return self.rho.shape[-1]

    def first(self) -> Array:
        return jnp.full_like(self.rho, 1 / len(self.rho)) if self.initial is None else self.initial

    def start(self, key: PRNGKeyArray, particles: int) -> History:
        counts = jnp.zeros((len(self.rho), particles), jnp.int32)
        history = {"run": counts[0], "rows": counts}
        if self.method == "grid":
            # The Gamma density times rho, since the grid is even in log rho.
            prior = jax.nn.softmax(
                self.rho_shape * jnp.asarray(np.log(GRID) - GRID, self.rho.dtype)
            )
            return history | {"grid": jnp.tile(prior, (particles, len(self.rho), 1))}
        rate = jnp.broadcast_to((self.rho_shape / self.rho)[:, None], counts.shape)
        rho = jax.random.gamma(key, self.rho_shape, counts.shape, rate.dtype) / rate
        return history | {"rho": rho, "runs": counts, "rate": rate}

    def _own_grid(self, history: History, now: Classes) -> tuple[Array, Array]:
        """Each particle's weights on its own class's values of rho, and those values."""
        grid = history["grid"]
        places = len(self.rho) * jnp.arange(len(now), dtype=now.dtype) + now
        weight = inherit(grid.reshape(-1, len(GRID)), places, 0)
        return weight, inherit(self.rho, now)[:, None] * GRID.astype(grid.dtype)

    def transition_probs(self, history: History, now: Classes) -> Array:
        classes = jnp.arange(len(self.rho))[:, None]
        current = classes == now
        if len(self.rho) == 1:
            return current.astype(self.rho.dtype)
        run = jnp.maximum(history["run"], 1).astype(self.rho.dtype)
        if self.method == "grid":
            weight, values = self._own_grid(history, now)
            hazard = _row_sums(weight * values / (values + run[:, None]))
            rho = self.rho[:, None] * _row_sums(history["grid"], GRID).T
        else:
            rho = history["rho"]
            hazard = total(current * rho / (rho + run))
        allowed = jnp.abs(classes - now) == 1 if self.ordinal else ~current
        # A draw of rho can underflow, and the urn must never be empty.
        rho += jnp.finfo(rho.dtype).eps ** 2
        urn = allowed * (rho + history["rows"])
        return jnp.where(current, 1 - hazard, hazard * urn / total(urn))

    def advance(self, key: PRNGKeyArray, history: History, old: Classes, new: Classes) -> History:
        classes = jnp.arange(len(self.rho))[:, None]
        run, left = jnp.maximum(history["run"], 1), old != new
        informed = (classes == old) & (history["run"] > 0)
        after = {
            "run": jnp.where(left, 0, history["run"]) + 1,
            "rows": history["rows"] + (classes == new),
        }
        if self.method == "gibbs":
            return after | self._gibbs(key, history, informed, run, left)
        weight, values = self._own_grid(history, old)
        # Times rho / (rho + run) on leaving, and run / (rho + run) on staying.
        rows = run.astype(values.dtype)[:, None]
        weight *= jnp.where(left[:, None], values, rows) / (values + rows)
        weight *= 1 / _row_sums(weight)[:, None]
        return after | {"grid": jnp.where(informed.T[..., None], weight[:, None], history["grid"])}

    def _gibbs(
        self, key: PRNGKeyArray, history: History, informed: Array, run: Array, left: Array
    ) -> History:
        """Redraw the old class's rho through an auxiliary u ~ Beta(rho + 1, n) for its run.

        A finished run keeps its u for good, so the history has a fixed size. The u of a run that
        goes on is censored: it adds to the rate but not to the shape, and is drawn afresh.
        """
        runs = history["runs"] + (informed & left)
        rho, rate, finished = (
            jnp.sum(informed * x, axis=0) for x in (history["rho"], history["rate"], runs)
        )
        shapes = jnp.stack([rho + 1, run.astype(rho.dtype), self.rho_shape + finished])
        first, second, third = jax.random.gamma(
            jax.random.fold_in(key, 2**32 - 1), shapes, dtype=rho.dtype
        )
        minus_log_u = jnp.log1p(second / first)
        return {
            "rho": jnp.where(informed, third / (rate + minus_log_u), history["rho"]),
            "runs": runs,
            "rate": history["rate"] + (informed & left) * minus_log_u,
        }
