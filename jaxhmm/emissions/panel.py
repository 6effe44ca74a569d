"""Many emissions scored together. One by one, each would add seconds of compilation."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import LinearEmission, is_linear
from jaxhmm.emissions.linear.form import Linear, Scorer
from jaxhmm.emissions.noise import Noise
from jaxhmm.emissions.window import Window

# Student's t with so many degrees of freedom is Gaussian, to every digit that matters.
GAUSSIAN_DOF = 1e16


class Panel(eqx.Module):
    """Linear members become the regimes of one regression, and others of one shape are mapped."""

    linear: Any
    others: tuple[Any, ...]
    linear_orders: tuple[int, ...] = eqx.field(static=True)
    other_orders: tuple[int, ...] = eqx.field(static=True)
    places: tuple[int, ...] = eqx.field(static=True)  # of each member, among the tables computed

    @classmethod
    def of(cls, members: Sequence[Emission]) -> "Panel":
        linear: list[int] = []
        groups: dict[Any, list[int]] = {}
        for number, member in enumerate(members):
            leaves, structure = jax.tree.flatten(member)
            if is_linear(member):
                linear.append(number)
            elif leaves and all(map(eqx.is_array, leaves)):
                groups.setdefault((structure, *map(np.shape, leaves)), []).append(number)
            else:
                groups[number] = [number]
        return cls(
            _joined([members[number] for number in linear]) if linear else None,
            tuple(_stacked([members[number] for number in group]) for group in groups.values()),
            tuple(members[number].order for number in linear),
            tuple(members[group[0]].order for group in groups.values()),
            tuple(np.argsort([n for group in (linear, *groups.values()) for n in group]).tolist()),
        )

    def tables(self, window: Window) -> Float[Array, "members regimes rows"]:
        """Each member's `log_table`, which is 0 in a row where its own lags are missing."""
        y, lags = window.unmasked()
        found = []
        if orders := self.linear_orders:
            own = window._replace(lags=window.lags[: max(orders)], observed=~jnp.isnan(y))
            table = self.linear.log_table(own).reshape(len(orders), -1, y.shape[-1])
            lacking = jnp.stack([jnp.isnan(lags[:order]).any((0, 1)) for order in orders])
            found.append(jnp.where(lacking[:, None], 0, table))
        for group, order in zip(self.others, self.other_orders, strict=True):
            own = Window.masking(y, lags[:order], window.exog)
            if isinstance(group, list):
                found.append(group[0].log_table(own)[None])
            else:
                found.append(jax.vmap(lambda member, own=own: member.log_table(own))(group))
        return jnp.concatenate(found)[np.array(self.places)]


def _stacked(members: list[Any]) -> Any:
    return members if len(members) == 1 else jax.tree.map(lambda *x: jnp.stack(x), *members)


def _joined(members: list[Any]) -> Scorer:
    order = max(member.order for member in members)

    def alike(member: LinearEmission) -> Linear:
        form = member.linear()
        ar = jnp.pad(form.ar, ((0, 0), (0, order - member.order), (0, 0), (0, 0)))
        scale = form.noise._replace(dof=None).covariance()
        dof = jnp.full(len(ar), GAUSSIAN_DOF) if form.noise.dof is None else form.noise.dof
        return form._replace(ar=ar, noise=Noise(None, scale, dof))

    form = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(alike, members))
    return Scorer(form, form.noise.density())
