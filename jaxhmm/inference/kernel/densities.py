"""The paper's two methods: match a kernel density and its derivatives with the regimes' mixture.

Everything here is in standard units, since a condition number depends on the units.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.engine import Length
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.inference.kernel.method import Evidence, KernelMethod, RegimeWeights
from jaxhmm.inference.kernel.references import Reach, References, closeness, over_windows
from jaxhmm.inference.kernel.systems import Matrices, Sides, SystemSolution, solve_adaptive

FARTHEST = 1e9  # standard units; squared distances must not overflow


def hermite_functions(points: Array, count: int) -> list[Array]:
    """He_r(z) exp(-z^2 / 2) for r below `count`: up to sign, the Gaussian kernel's derivatives."""
    found = [jnp.zeros(()), jnp.exp(-0.5 * points**2)]
    for degree in range(count - 1):
        found.append(points * found[-1] - degree * found[-2])
    return found[1:]


def _row_sums(terms: Float[Array, "rows references"]) -> Float[Array, " rows"]:
    # XLA's CPU back end runs this product about twice as fast as the plain sum.
    return matmul(terms, jnp.ones(terms.shape[1], terms.dtype))


class Neighbourhood(NamedTuple):
    """The references of a block of rows, weighted by how like each row's their context is."""

    weights: Float[Array, "rows references"]  # not normalised
    mass: Float[Array, " rows"]  # their sum, or 1 where there are none
    size: Float[Array, " rows"]  # the effective number of references
    means: Float[Array, "rows regimes"]  # the average of each regime's conditional mean
    values: Float[Array, " references"]

    @classmethod
    def of(cls, queries: Array, near: References, counts: Array) -> "Neighbourhood":
        logs = jnp.where(counts, closeness(queries, near.context), -jnp.inf)
        peak = jax.lax.stop_gradient(logs.max(-1))
        found = peak > -jnp.inf
        weights = jnp.exp(logs - jnp.where(found, peak, 0)[:, None])
        sums = matmul(weights, near.values.at[:, 0].set(1))
        mass = jnp.where(found, sums[:, 0], 1)
        size = jnp.where(found, mass**2 / jnp.where(found, _row_sums(weights**2), 1), 0)
        return cls(weights, mass, size, sums[:, 1:] / mass[:, None], near.values[:, 0])

    def derivatives(self, at: Float[Array, " rows"], width: Array) -> Float[Array, "rows regimes"]:
        """The conditional kernel density at `at` and its derivatives, each scaled by `width`."""
        terms = hermite_functions((at[:, None] - self.values) / width, self.means.shape[1])
        sums = [_row_sums(self.weights * term) for term in terms]
        return jnp.stack(sums, -1) / self.mass[:, None]


class DensityMatching(KernelMethod):
    """A reference's values are the row itself and each regime's conditional mean there."""

    form: Linear
    solve: Callable[[Matrices, Sides], SystemSolution] = eqx.field(static=True)

    @property
    def regimes(self) -> int:
        return len(self.form.intercept)

    @property
    def order(self) -> int:
        return self.form.ar.shape[1]

    @property
    def history_rows(self) -> int:
        return self.lags

    def start(self) -> tuple[None, References]:
        return None, References.empty(self.window, self.lags, 1 + self.regimes)

    def describe(
        self, tracker: None, series: Evidence, length: Length | int
    ) -> tuple[None, References]:
        return None, self._references(series, self._past())

    def estimate(self, block: References, near: References, counts: Array) -> RegimeWeights:
        return self._estimate(self._past() - 1, block, near, counts)

    def interpolate(
        self, series: Evidence, length: Length, reference: Evidence | None
    ) -> RegimeWeights:
        # The next `order` rows depend on this one through their lags, so they are no context.
        shifts = np.concatenate([self._past(), -self.order - np.arange(1, self.lags)])
        earlier = References.empty(0, len(shifts), 1 + self.regimes)
        if reference is not None:
            earlier = self._references(reference, shifts)

        estimate = jax.tree_util.Partial(DensityMatching._estimate, self, np.abs(shifts))
        rows = self._references(series, shifts)
        return over_windows(estimate, earlier, rows, length, Reach.around(self.window))

    def equations(self, around: Neighbourhood, at: Float[Array, " rows"]) -> tuple[Matrices, Sides]:
        """Equations 6 and 7, with the regimes' densities smoothed as the data's is."""
        width, sd = self.bandwidth[0], self._noise()
        spread = jnp.sqrt(sd**2 / jnp.mean(sd**2) + width**2)
        terms = hermite_functions((at[:, None] - around.means) / spread, self.regimes)
        rows = [(width / spread) ** (degree + 1) * term for degree, term in enumerate(terms)]
        sides = jnp.pad(around.derivatives(at, width), ((0, 0), (1, 0)), constant_values=1)
        return jnp.stack([jnp.ones_like(rows[0]), *rows], 1), sides

    def _past(self) -> np.ndarray:
        return np.arange(1, self.lags + 1)

    def _noise(self) -> Float[Array, " regimes"]:
        return self.form.noise.scales()[:, 0]

    def _references(self, series: Evidence, shifts: np.ndarray) -> References:
        """The context of row t is rows t - shifts. Missing ones stand at the centre."""
        ar = self.form.ar[..., 0, 0]
        means = self.form.intercept[:, 0] / (1 - ar.sum(-1))
        centre, unit = means.mean(), jnp.sqrt(jnp.mean(self._noise() ** 2))
        values = jnp.concatenate([series.history[::-1, 0], series.y[:, 0]])
        values = (jnp.where(jnp.isfinite(values), values, centre) - centre) / unit
        values = jnp.pad(jnp.clip(values, -FARTHEST, FARTHEST), (0, max(0, -shifts.min())))
        first, rows = len(series.history), len(series.y)

        def shifted(shift: int) -> Float[Array, "rows 1"]:
            return values[first - shift : first - shift + rows, None]

        means = (means - centre) / unit
        expected = jnp.broadcast_to(means, (rows, self.regimes))
        for lag in range(self.order):
            expected += ar[:, lag] * (shifted(lag + 1) - means)
        context = jnp.concatenate([shifted(shift) for shift in shifts], -1)
        return References(context, jnp.concatenate([shifted(0), expected], -1), series.usable)

    def _estimate(
        self, powers: np.ndarray, block: References, near: References, counts: Array
    ) -> RegimeWeights:
        scales = self.bandwidth[1] * self.bandwidth[2] ** powers
        near = near.replace(context=near.context / scales)
        around = Neighbourhood.of(block.context / scales, near, counts)
        # The row's own solution has read the row, so it must not score it. This one has not.
        centre = solve_adaptive(*self.equations(around, around.means.mean(-1)))
        own = self.solve(*self.equations(around, block.values[:, 0]))

        def shrunk(weights: Array) -> Array:
            return (around.size[:, None] * weights + 1 / self.regimes) / (around.size[:, None] + 1)

        fitted = jnp.where(block.usable[:, None], own.weights, centre.weights)
        extras = {
            "system": jnp.where(block.usable, own.system, -1),
            "condition": jnp.where(block.usable, own.condition, jnp.inf),
        }
        return RegimeWeights(shrunk(centre.weights), shrunk(fitted), extras)
