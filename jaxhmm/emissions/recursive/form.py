"""A GARCH in one standard shape, from which its forecasts follow in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import einsum
from jaxhmm.emissions.linear.form import Linear
from jaxhmm.emissions.noise import Noise
from jaxhmm.emissions.recursive.innovations import Each
from jaxhmm.emissions.recursive.mean import Mean


class Atom(NamedTuple):
    """A value that a row takes in place of its mean plus a shock."""

    share: Each  # of the rows
    at: Float[Array, " channels"] | None  # None for the last value

    def as_mean(self, like: Mean) -> Mean:
        zeros = jax.tree.map(jnp.zeros_like, like)
        if self.at is None:
            return zeros._replace(ar=zeros.ar.at[..., 0].set(1))
        return zeros._replace(intercept=zeros.intercept + self.at)


class VarianceForm(NamedTuple):
    mean: Mean
    omega: Each
    alpha: Each
    beta: Each
    gamma: Each
    downside: Each  # the share of the noise's variance that its negative values give
    long_run: Each
    # Whether the sign of a shock counts, and can differ between the regimes' means.
    signs_differ: bool
    atoms: tuple[Atom, ...]

    def with_atom(self, atom: Atom) -> "VarianceForm":
        others = (own._replace(share=own.share * (1 - atom.share)) for own in self.atoms)
        return self._replace(atoms=(atom, *others))

    def choices(self) -> tuple[Float[Array, "choices regimes channels"], Mean]:
        """The share and the mean of the rows that have a shock, and then of those on each atom."""
        shares = [atom.share for atom in self.atoms]
        means = [self.mean, *(atom.as_mean(self.mean) for atom in self.atoms)]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *means)
        return jnp.stack([jnp.ones_like(self.omega) - sum(shares), *shares]), stacked

    def linear(self) -> Linear:
        """The autoregression with this mean, and with noise of the long-run variance."""
        shares, means = self.choices()
        intercept, ar, exog = (einsum("ckd,ckd...->kd...", shares, each) for each in means)
        ar = einsum("kdp,de->kpde", ar, jnp.eye(ar.shape[1], dtype=ar.dtype))
        return Linear(intercept, ar, exog, Noise(jnp.sqrt(self.long_run)))
