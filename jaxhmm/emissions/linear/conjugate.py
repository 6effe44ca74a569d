"""A Gaussian regression given the regimes: normal-inverse-gamma, or normal-inverse-Wishart."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.backend import conjugate, linalg
from jaxhmm.backend.conjugate import RegressionPrior, SufficientStatistics
from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.core.conjugacy import Conjugate
from jaxhmm.emissions.linear import gaps
from jaxhmm.emissions.linear.form import Sums, inputs
from jaxhmm.emissions.window import Window, sum_over_rows

RIDGE = 1e-3  # of the prior's precision, so that it is proper for collinear regressors too


class GaussianRegression(Conjugate):
    """The coefficients and the noise of each regime, drawn together.

    Beside the imaginary rows, the noise has the fewest further ones that give it a prior mean.
    """

    @property
    def _is_full(self) -> bool:
        return self.block.noise_field != "sd"

    def _diagonal(self, values: Array) -> Array:
        return values[..., None] * jnp.eye(values.shape[-1]) if self._is_full else values

    def prior(self, data: Window) -> RegressionPrior:
        strength, floor = self.context.strength.max(), self.context.floor
        each = data.usable / jnp.maximum(data.usable.sum(), 1).astype(floor.dtype)
        seen = jnp.maximum(jnp.sum(each * data.observed, 1), 1e-9)
        level = jnp.sum(each * data.observed * data.y, 1) / seen
        centred = jnp.where(data.observed, data.y - level[:, None], 0)
        features = jnp.concatenate([jnp.ones_like(data.y[:1]), inputs(data)])
        gram, cross, *_ = conjugate.statistics(features, centred, each)
        size = jnp.diag(gram.diagonal() + (gram.diagonal() == 0))
        mean = linalg.solve(gram + math.sqrt(jnp.finfo(gram.dtype).eps) * size, cross)
        residuals = (centred - matmul(mean.T, features)) / jnp.sqrt(seen)[:, None]
        noise = conjugate.statistics(
            features, residuals * data.observed, each, self._is_full
        ).squares
        vague = 1 + (len(level) if self._is_full else 1)
        squares = (strength + vague * jnp.minimum(strength, 1)) * noise
        squares += self._diagonal((strength + vague) * floor)
        precision = strength * (gram + RIDGE * size)
        return RegressionPrior(precision, squares, strength + vague, mean.at[0].add(level))

    def _completed(self, key: PRNGKeyArray | None, window: Window, weights: Array) -> Window:
        """The rows with their missing channels drawn, or with no `key` expected, given the rest."""
        if len(window.y) == 1:
            return window
        (form, density), missing = self.block.prepared(), window.usable & ~window.observed

        def filled() -> Array:
            residuals = form.residuals(window)
            noise = (
                jnp.zeros_like(window.y) if key is None else jax.random.normal(key, window.y.shape)
            )
            if self._is_full:
                noise = matmul(form.noise.factor(), noise)
            else:
                noise = form.noise.scales()[..., None] * noise
            drawn = noise + density.completed(residuals - noise, window.observed, weights)[0]
            return window.y + missing * einsum("kt,kdt->dt", weights, drawn - residuals)

        y = gaps.branch(missing, filled, lambda: window.y)
        return window._replace(y=y, observed=window.observed | missing)

    def _sums(self, window: Window, weights: Array) -> Sums:
        """Of the residuals of the block at hand, whose noise is raised to its floor."""
        if self._is_full and window.y.dtype == np.float64:
            sums = self._shared_sums(window, weights)
        else:
            with gaps.ruled_out(True):
                sums = sum_over_rows(self.block.prepared().sums, window, weights)
        own = jnp.diagonal(sums.scatter, axis1=1, axis2=2) if self._is_full else sums.scatter
        least = sums.rows[:, None] * self.context.floor
        lift = jnp.where(self.context.dead, least, jnp.maximum(least - own, 0))
        return sums._replace(scatter=sums.scatter + self._diagonal(lift))

    def _coefficients(self) -> Float[Array, "regimes channels inputs"]:
        form = self.block.linear()
        return jnp.concatenate([form.intercept[..., None], form.slopes()], -1)

    def _shared_sums(self, window: Window, weights: Array) -> Sums:
        """From products of the rows, which all regimes and chains share. It costs a few digits."""
        now = self._coefficients()
        regimes, channels, size = now.shape
        first, second = np.triu_indices(size + channels)

        def products(part: Window, weights: Array) -> Array:
            rows = jnp.concatenate([jnp.ones_like(part.y[:1]), inputs(part), part.y])
            return matmul(weights, (rows[first] * rows[second]).T)

        places = np.zeros((size + channels,) * 2, int)
        places[first, second] = places[second, first] = np.arange(len(first))
        moments = sum_over_rows(products, window, weights)[:, places]
        residual = jnp.concatenate([-now, jnp.tile(jnp.eye(channels), (regimes, 1, 1))], -1)
        cross = matmul(residual, moments)
        scatter = matmul(cross, residual.mT)
        return Sums(moments[:, 0, 0], moments[:, :size, :size], cross[..., :size], scatter)

    def _regressions(self, prior: RegressionPrior, sums: Sums) -> tuple[Array, Any]:
        """Each regime's prior mean and statistics, for a change of its coefficients."""
        assert prior.mean is not None
        return prior.mean - self._coefficients().mT, SufficientStatistics(
            sums.gram, sums.cross.mT, sums.scatter, sums.rows
        )

    def draw(self, key: PRNGKeyArray, prior: RegressionPrior, data: Window, weights: Array) -> Any:
        block, name = self.block, self.block.noise_field
        keys = jax.random.split(key, 1 + len(weights))

        def one(key: PRNGKeyArray, mean: Array, sums: SufficientStatistics) -> tuple[Array, Array]:
            return conjugate.draw(key, conjugate.update(prior._replace(mean=mean), sums))

        sums = self._sums(self._completed(keys[0], data, weights), weights)
        change, noise = jax.vmap(one)(keys[1:], *self._regressions(prior, sums))
        noise = {"sd": jnp.sqrt, "root": linalg.root}.get(name, jnp.asarray)(noise)
        steps = block.estimator()._split(change.mT)
        found = {own: getattr(block, own) + step for own, step in steps.items()}
        return block.replace(**found, **{name: noise.reshape(getattr(block, name).shape)})

    def log_ratio(self, prior: RegressionPrior, data: Window, weights: Array) -> Array:
        def one(mean: Array, sums: SufficientStatistics) -> Array:
            return conjugate.log_evidence(prior._replace(mean=mean), sums)

        sums, scorer = (
            self._sums(self._completed(None, data, weights), weights),
            self.block.prepared(),
        )
        constant = sums.rows.sum() * len(data.y) * math.log(math.tau) / 2
        evidence = jax.vmap(one)(*self._regressions(prior, sums)).sum()
        return evidence - scorer.expected(sums, scorer.form) + constant
