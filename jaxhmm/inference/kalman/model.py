"""A switching linear system: any chain with any `System`."""

from typing import Any

import jax
import numpy as np

from jaxhmm.backend import platform
from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.chains.base import Chain
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.model import Generative
from jaxhmm.core.parameters import static
from jaxhmm.inference.kalman.collapsing import Collapsing, Method
from jaxhmm.inference.kalman.engine import KalmanEngine
from jaxhmm.systems.base import Assumptions, System, shapes_of

MATRICES_A_STEP = 16  # that each of its Kalman steps holds at once


class SwitchingKalman(Generative):
    """A hidden continuous state whose equations switch with the regime.

    Its filter and smoother also give the state: `.latent`, (T, d), and `.latent_cov`, (T, d, d).
    They keep one Gaussian for each regime, so with several regimes they are approximate.

    Args:
        chain: How the regimes follow one another, such as a `MarkovChain`.
        system: How the state moves and what the rows show of it, such as a `LinearSystem`.
        method: `"kim"` takes a Kalman step for each pair of regimes, and then merges (Kim 1994).
            `"imm"` merges first, and takes one for each regime (Blom and Bar-Shalom 1988).

    Examples:
        >>> system = jh.LinearSystem([[1]], [[[0.01]], [[9]]], loading=[[1]], cov=[[0.1]])
        >>> model = jh.SwitchingKalman(jh.MarkovChain([[0.9, 0.1], [0.5, 0.5]]), system)
        >>> found = model.smooth([1.0, 1.2, 0.9, 6.1, 5.9])
        >>> found.regimes.tolist()[1:], [round(level) for level in found.latent[:, 0].tolist()]
        ([0, 0, 1, 0], [1, 1, 1, 6, 6])
    """

    chain: Any
    system: Any
    method: Method = static(default="kim")

    def __check_init__(self) -> None:
        for name, kind, example in (
            ("chain", Chain, "MarkovChain(transition)"),
            ("system", System, "LinearSystem(dynamics, state_cov, loading)"),
        ):
            if not isinstance(value := getattr(self, name), kind):
                given = type(value).__name__
                raise ValueError(f"`{name}` must be a block such as {example}, not a {given}.")
        if self.method not in ("kim", "imm"):
            raise ValueError(f"`method` must be 'kim' or 'imm', not {self.method!r}.")
        if not self.batch_shape:
            self._check_sizes()
        self.check_names()

    def _check_sizes(self) -> None:
        row, graph = shapes_of(self.system, self.system.n_exog), self.chain.graph()
        for name, value in row.by_regime().items():
            if value.shape[0] != graph.regimes:
                raise ValueError(
                    f"The chain has {graph.regimes} regimes, but `{name}` has {value.shape[0]}."
                )
        steps = self._n_steps
        needed = 8 * MATRICES_A_STEP * steps * max(row.latent_dim, row.n_channels) ** 2
        if needed > platform.device_memory():
            raise ValueError(
                f"A state of {row.latent_dim:,} entries, with {row.n_channels:,} channels and "
                f"{steps:,} Kalman steps a row, needs {needed / 2**30:,.0f} GiB of memory; "
                "use a smaller state or fewer regimes."
            )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.chain.batch_shape

    @property
    def latent_dim(self) -> int:
        """d, the number of the state's entries."""
        system = self.system
        for _ in self.batch_shape:
            system = jax.tree.map(lambda leaf: leaf[0] if hasattr(leaf, "shape") else leaf, system)
        return shapes_of(system, self.plan()[0].sizes.exog).latent_dim

    @property
    def latent_names(self) -> list[str]:
        """Those of the state's first entries, such as `"factor"`; or else numbers for all."""
        found = self.system.latent_names(self.names)
        return found or [str(place) for place in range(self.latent_dim)]

    @property
    def _n_steps(self) -> int:
        """The Kalman steps of one row."""
        graph = self.chain.graph()
        return graph.states * (graph.regimes if self.method == "kim" else 1)

    def sizes(self) -> Sizes:
        row = shapes_of(self.system, n_exog := self.system.n_exog)
        widths = row.n_channels, n_exog, self.chain.n_covariates
        numbers = self._n_steps * row.latent_dim * (row.latent_dim + row.n_channels)
        return Sizes(self.chain.n_regimes, *widths, small_steps=True, step_numbers=numbers)

    def hint(self) -> Assumptions:
        if (found := self.system.assumptions()) or self.batch_shape or is_traced(self.system):
            return found or Assumptions()
        row = self.system.linear(np.ones(n_exog := self.system.n_exog, float_dtype()))
        found = row.observed_assumptions()
        # Regressors may change the noise from row to row, but not the start.
        return Assumptions(narrow_start=found.narrow_start) if n_exog else found

    def lasting_hint(self) -> Assumptions:
        # A fit that starts stationary stays so: beyond that, its likelihood is undefined.
        found, narrow = self.system.assumptions(), self.plan()[0].hint.narrow_start  # type: ignore[attr-defined]
        return found or Assumptions(narrow_start=narrow or None)

    def engine(self, hint: Assumptions) -> KalmanEngine:
        if shapes_of(self.system, n_exog := self.system.n_exog).cov is None:
            hint = hint._replace(diagonal=True)
        collapsing = Collapsing(self.chain.graph(), self.method, hint)
        return KalmanEngine(self.chain, self.system, collapsing, n_exog)
