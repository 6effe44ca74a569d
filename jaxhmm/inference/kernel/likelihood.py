"""The default method: a filter bank gives a prior, and rows with a similar context correct it.

It sees only each row's density ratios, so any emission will do.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxhmm.backend.numerics import matmul
from jaxhmm.core.engine import Length
from jaxhmm.inference.kernel import filter_bank
from jaxhmm.inference.kernel.filter_bank import FilterBank
from jaxhmm.inference.kernel.method import Evidence, KernelMethod, RegimeWeights, normalised
from jaxhmm.inference.kernel.references import Reach, References, closeness, over_windows

# One Newton step overshoots where the bank errs the same way on every reference.
LONGEST_STEP = 2.0


class LocalLikelihood(KernelMethod):
    """A reference's values are the bank's prior and the row's innovation: posterior minus prior."""

    regimes: int = eqx.field(static=True)

    def start(self) -> tuple[FilterBank, References]:
        width = 2 * self.regimes
        return FilterBank.start(self.regimes), References.empty(self.window, width, width)

    def restart(self, tracker: FilterBank) -> FilterBank:
        return tracker.restarted()

    def describe(
        self, tracker: FilterBank, series: Evidence, length: Length | int
    ) -> tuple[FilterBank, References]:
        rows = len(series.ratios)
        tracker, found = filter_bank.run(
            tracker, series.ratios, jnp.arange(rows) < length, self.lags
        )
        prior, context = found[:, 0], found[:, 1:].reshape(rows, -1) - 1 / self.regimes
        values = jnp.concatenate([prior, normalised(prior * series.ratios) - prior], -1)
        return tracker, References(context, values, jnp.any(series.ratios < 1, -1))

    def estimate(self, block: References, near: References, counts: Array) -> RegimeWeights:
        """One Newton step on the kernel-weighted log-likelihood of a tilt of the prior."""
        scales, ridge = jnp.repeat(self.bandwidth[:2], self.regimes), self.bandwidth[2]
        queries = block.context / scales
        logs = closeness(queries, near.context / scales) - 0.5 * jnp.sum(queries**2, -1)[:, None]
        kernel = jnp.where(counts, jnp.exp(jnp.minimum(logs, 0)), 0)
        innovation = near.values[:, self.regimes :]
        sums = matmul(kernel, jnp.concatenate([innovation, innovation**2], -1))
        score, information = jnp.split(sums, 2, -1)
        step = score / jnp.hypot(information + ridge, score / LONGEST_STEP)
        # Innovations sum to zero, so K separate steps would overshoot by K / (K - 1).
        tilt = jnp.exp(step * (1 - 1 / self.regimes))
        weights = normalised(block.values[:, : self.regimes] * tilt)
        return RegimeWeights(weights, weights)

    def interpolate(
        self, series: Evidence, length: Length, reference: Evidence | None
    ) -> RegimeWeights:
        """Vasilyev (2014), equation 8, from a bank that has already been through the series."""
        rows = jnp.arange(len(series.ratios))
        backwards = jnp.where(rows < length, length - 1 - rows, rows)

        def one_way(reverse: Array) -> Array:
            order = jnp.where(reverse, backwards, rows)
            bank, memory = self.start()
            if reference is not None:
                ratios = jnp.where(reverse, reference.ratios[::-1], reference.ratios)
                bank, memory = self.describe(bank, reference._replace(ratios=ratios), len(ratios))
            ordered = series._replace(ratios=series.ratios[order])

            def one_pass(bank: FilterBank, _: None) -> tuple[FilterBank, References]:
                return self.describe(bank.restarted(), ordered, length)

            passes = jax.lax.scan(one_pass, bank, length=2)[1]
            second = jax.tree.map(lambda array: array[1], passes)
            found = over_windows(self.estimate, memory, second, length, Reach.around(self.window))
            return found.predictive[order]

        forward, backward = jax.lax.map(one_way, jnp.array([False, True]))
        posterior = jnp.where((rows < length)[:, None], normalised(forward * series.ratios), 0)
        weights = normalised(forward * backward / (1 / self.regimes + posterior.sum(0)))
        return RegimeWeights(weights, weights)
