"""Units for the polish in which the likelihood is roughly round, which L-BFGS needs."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.core.constraints import real, simplex
from jaxhmm.core.unconstrained import parameters_of
from jaxhmm.fitting.hmm.degeneracy import spread_of
from jaxhmm.fitting.hmm.estimates import Rules

# How the root of a covariance acts on a parameter's axis of channels, by its name and rank.
ALONG_CHANNELS = {
    ("emission.mean", 2): "kde,ke->kd",
    ("emission.mean", 3): "kmde,kme->kmd",
    ("emission.intercept", 2): "kde,ke->kd",
    ("emission.exog", 3): "kde,kej->kdj",
    ("emission.ar", 4): "kde,kpej->kpdj",
}


class Strides:
    """A linear map from moves of about one standard error to moves of a model's coordinates."""

    def __init__(
        self, model: Any, occupancy: Float[Array, " regimes"], rules: Rules, series: int
    ) -> None:
        spread, cov = spread_of(model.emission, rules), getattr(model.emission, "cov", None)
        self.root = None if spread is None or cov is None else linalg.root(cov)
        self.sizes = {}
        for path, (value, constraint, _) in parameters_of(model).items():
            by_regime, rows = (-1, *[1] * (value.ndim - 1)), occupancy.sum()
            if path == "chain.initial":
                rows = jnp.asarray(series)
            elif value.shape[:1] == occupancy.shape:
                rows = jnp.where(
                    rules.mask("shared", path, value), rows, occupancy.reshape(by_regime)
                )
            if constraint is simplex or path == "emission.rate":
                rows = rows * value
            elif path in ("chain.intercept", "chain.effects", "emission.dof"):
                rows = rows * 0.05
            size = 1 / jnp.sqrt(rows + 0.5)
            if (
                constraint is real
                and path.startswith("emission")
                and not self._whitens(path, value)
            ):
                if spread is not None:
                    noise = spread.parts.linear().noise.scales().reshape(len(occupancy), -1)
                    size *= jnp.exp(jnp.log(jnp.maximum(noise, 1e-3)).mean(1)).reshape(by_regime)
                elif not type(model.emission).__module__.startswith("jaxhmm."):
                    typical = jnp.sqrt(jnp.mean(value**2))
                    size *= jnp.where(typical > 0, typical, 1)
            self.sizes[path] = size.astype(value.dtype)

    def _whitens(self, path: str, value: Array) -> bool:
        return self.root is not None and (path, value.ndim) in ALONG_CHANNELS

    def __call__(self, path: str, move: Array) -> Array:
        move = move * self.sizes[path]
        if self._whitens(path, move):
            return einsum(ALONG_CHANNELS[path, move.ndim], self.root, move)
        if self.root is None or path != "emission.cov":
            return move
        # The root becomes root (I + move), to first order in `PositiveDefinite`'s coordinates.
        unit = self.root / jnp.diagonal(self.root, axis1=-2, axis2=-1)[..., None]
        growth = jnp.diagonal(move, axis1=-2, axis2=-1)[..., None]
        return matmul(unit, jnp.tril(move)) - growth * jnp.tril(unit, -1)
