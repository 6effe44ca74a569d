"""The moments of a vector that moves linearly, carried jointly with the hidden state."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum, matmul
from jaxhmm.inference.exact.chain_ahead import ChainAhead
from jaxhmm.inputs.series import Rows


class Joint(NamedTuple):
    """The vector holds the lags, newest first, and then maybe the running sum of the rows.

    The moments are kept about the overall mean, since a large level would cancel.
    """

    centre: Float[Array, " size"]
    first: Float[Array, "states size"]  # of the offset from `centre`, times the state's indicator
    second: Float[Array, "states size size"]

    @classmethod
    def known(cls, vector: Float[Array, " size"], states: int) -> "Joint":
        second = jnp.zeros((states, len(vector), len(vector)), vector.dtype)
        return cls(vector, second[:, 0], second)

    def with_sum(self, channels: int) -> "Joint":
        """With a running sum that starts from 0."""
        more = 0, channels
        return Joint(
            jnp.pad(self.centre, more),
            jnp.pad(self.first, ((0, 0), more)),
            jnp.pad(self.second, ((0, 0), more, more)),
        )

    def after(
        self,
        probs: Float[Array, " states"],
        shift: Float[Array, "states lags"],
        slopes: Float[Array, "states lags lags"],
        noise: Float[Array, "states channels channels"],
    ) -> "Joint":
        """After a row, whose `noise` is its covariance times each state's probability."""
        size, lags, channels = len(self.centre), shift.shape[1], noise.shape[1]
        blocks = [slice(channels)]
        # A sum grows until it would round a row's part away, so its mean so far is added last.
        so_far = self.centre.at[:lags].set(0)
        if size > lags:
            shift = jnp.concatenate([shift, shift[:, :channels]], 1)
            slopes = jnp.concatenate([slopes, slopes[:, :channels]], 1)
            slopes = jnp.pad(slopes, ((0, 0), (0, 0), (0, channels)))
            slopes = slopes.at[:, lags:, lags:].set(jnp.eye(channels))
            blocks.append(slice(lags, None))
        means = shift + matmul(slopes, self.centre - so_far)
        first = einsum("sij,sj->si", slopes, self.first)
        centre = matmul(probs, means) + first.sum(0)
        offset = means - centre
        cross = first[:, :, None] * offset[:, None]
        second = matmul(matmul(slopes, self.second), slopes.mT) + cross + cross.mT
        second += probs[:, None, None] * offset[:, :, None] * offset[:, None]
        for rows in blocks:
            for columns in blocks:
                second = second.at[:, rows, columns].add(noise)
        return Joint(so_far + centre, first + probs[:, None] * offset, second)

    def after_any(
        self, shares: Float[Array, "choices states"], probs: Array, *rows: Array
    ) -> "Joint":
        """As `after`, where the row is one of several, which are on a first axis of `rows`."""

        def shared_out(values: Array) -> Array:
            return einsum("cs,s...->cs...", shares, values).reshape(-1, *values.shape[1:])

        each = Joint(self.centre, shared_out(self.first), shared_out(self.second))
        centre, *found = each.after(shared_out(probs), *(a.reshape(-1, *a.shape[2:]) for a in rows))
        return Joint(centre, *(a.reshape(*shares.shape, *a.shape[1:]).sum(0) for a in found))

    def pushed(self, chain: ChainAhead, row: Rows) -> "Joint":
        """Jointly with the hidden state of the next row, `row`."""
        return Joint(self.centre, chain.push(self.first, row), chain.push(self.second, row))

    def moments(self, channels: int, summed: bool) -> tuple[Array, Array]:
        """The mean and the variance of the last row or, if `summed`, of the running sum."""
        part = slice(-channels, None) if summed else slice(channels)
        return self.centre[part], jnp.diagonal(self.second.sum(0))[part]
