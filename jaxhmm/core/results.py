"""What the verbs and fits return."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.core.parameters import Block, static
from jaxhmm.inputs import frames, times


class State(Block):
    """All that a model needs to carry on from the last row that it saw."""

    belief: Any  # the engine's own arrays
    status: Int[Array, "..."]
    unresolved: Int[Array, "... channels"]


class Posterior(Block):
    """Regime probabilities for each row. A series that failed has NaN, and `regimes` of -1."""

    probs: Float[Array, "... rows regimes"]
    log_likelihood: Float[Array, "..."]
    log_predictive: Float[Array, "... rows"]
    status: Int[Array, "..."]
    state: State | None = None
    extras: dict[str, Array] = eqx.field(default_factory=dict)  # per row; readable as attributes
    regime_names: tuple[str, ...] | None = static(default=None)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["extras"][name]
        except KeyError:
            raise AttributeError(f"This Posterior has no attribute {name!r}.") from None

    @property
    def regimes(self) -> Int[Array, "... rows"]:
        """The most probable regime of each row."""
        return _most_probable(self.probs)

    def to_frame(self, like: Any = None) -> Any:
        """`regime`, `p_0`, `p_1`, ... as a table with the library and index of `like`."""
        if like is not None and len(like) != self.probs.shape[-2]:
            raise ValueError(
                f"`like` has {len(like)} rows, but the result has {self.probs.shape[-2]}."
            )
        columns = regime_columns(self.probs, self.regime_names)
        return frames.write(columns, like, frames.index_of(like))

    def __repr__(self) -> str:
        text = f"Posterior(probs of shape {self.probs.shape}"
        if not is_traced(self) and np.ndim(self.log_likelihood) == 0:
            text += f", log_likelihood={float(self.log_likelihood):.6g}"
        if not is_traced(self) and (failed := np.count_nonzero(self.status)):
            text += f", {failed} failed"
        return text + ")"


class Forecast(Block):
    """The law of the next rows. `mean` and `variance` are `None` if the model emits no values."""

    probs: Float[Array, "... horizon regimes"]
    mean: Float[Array, "... horizon channels"] | None
    variance: Float[Array, "... horizon channels"] | None
    status: Int[Array, "..."]
    simulate: Callable[[Array], Array]  # a pytree; the paths are drawn only if they are wanted
    columns: tuple[str, ...] | None = static(default=None)
    regime_names: tuple[str, ...] | None = static(default=None)

    def quantiles(self, q: ArrayLike | list[float]) -> Float[Array, "levels ... horizon channels"]:
        """Quantiles of each future row, by simulation: within 0.01 in probability."""
        if self.mean is None:
            raise ValueError("This model emits no values, so it forecasts only `.probs`.")
        levels = to_float_array(q)
        if not is_traced(levels) and not np.all(np.abs(np.asarray(levels) - 0.5) <= 0.5):
            raise ValueError(f"Quantile levels lie between 0 and 1, but `q` is {q}.")
        found = jnp.moveaxis(self.simulate(levels.ravel()), -2, 0)
        return found if levels.ndim else found[0]

    def to_frame(self, like: Any = None) -> Any:
        """One row a step. A regular pandas index of `like`, the past rows, is continued."""
        columns = regime_columns(self.probs, self.regime_names)
        if self.mean is not None and self.variance is not None:
            mean, sd = np.asarray(self.mean), np.sqrt(np.asarray(self.variance))
            for channel, name in enumerate(self.columns or map(str, range(mean.shape[1]))):
                columns |= {f"mean_{name}": mean[:, channel], f"sd_{name}": sd[:, channel]}
        index = frames.index_of(like)
        future = None if index is None else times.continued(index, len(self.probs))
        return frames.write(columns, like, future)

    def __repr__(self) -> str:
        return Block.__repr__(self.replace(simulate=None))


class Fit(Block):
    """A fitted model. The fits of `pool=False` come as one batch: `fit[i]` is one of them."""

    model: Any
    log_likelihood: Float[Array, "..."]
    converged: Bool[Array, "..."]
    notices: tuple[str, ...] = static(default=(), kw_only=True)

    def details(self) -> list[str]:
        """The lines of `summary` that are particular to an engine."""
        return [repr(self.model)]

    def summary(self) -> str:
        """The fit in words and tables."""
        return self._framed(self.details())

    def _framed(self, details: list[str]) -> str:
        title = f"{type(self.model).__name__} with {self.model.n_regimes} regimes"
        lines = [title, f"Log-likelihood: {float(self.log_likelihood):.4f}", *details]
        if not self.converged:
            lines.append("Note: The fit did not converge; its estimates may be off the maximum.")
        return "\n".join(lines + [f"Note: {notice}" for notice in self.notices])

    def __repr__(self) -> str:
        brief = Fit(self.model, self.log_likelihood, self.converged, notices=self.notices or None)  # type: ignore[arg-type]
        return Block.__repr__(brief)


def _most_probable(probs: Any) -> Any:
    # On the host where the result lies there anyway: JAX would compile for every new length.
    on_host = isinstance(probs, np.ndarray) or (
        not is_traced(probs) and [device.platform for device in probs.devices()] == ["cpu"]
    )
    xp: Any = np if on_host else jnp
    values = xp.asarray(probs)
    regimes = xp.where(xp.isnan(values[..., 0]), -1, values.argmax(-1)).astype(np.int32)
    return regimes if isinstance(probs, np.ndarray) or not on_host else jax.device_put(regimes)


def regime_columns(probs: Any, names: tuple[str, ...] | None) -> dict[str, np.ndarray]:
    """The columns `regime`, `p_0`, `p_1`, ... of one series; regimes by name if they have names."""
    probs = np.asarray(probs)
    if probs.ndim != 2:
        raise ValueError(f"A table holds one series, but this is a batch of {probs.shape[:-2]}.")
    regimes = _most_probable(probs)
    if names is not None:
        regimes = np.array([*names, None], object)[regimes]
    return {"regime": regimes} | {f"p_{k}": column for k, column in enumerate(probs.T)}
