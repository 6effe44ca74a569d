"""`System`, and the linear one that every other gives for a row."""

import abc
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import float_dtype, is_traced, to_float_array
from jaxhmm.core.constraints import Constraint, positive_semidefinite, real
from jaxhmm.core.parameters import Block, check_shape, parameter
from jaxhmm.inputs.series import Names

MOST_INFERRED_EXOG = 64
# Of each array in a row's equations, when all regimes share it.
RANKS = {
    "dynamics": 2,
    "state_cov": 2,
    "loading": 2,
    "cov": 2,
    "state_intercept": 1,
    "intercept": 1,
}
# A start that is so many times as uncertain as a row would round the noise away in float32.
WIDE_START = 1e4


class Assumptions(NamedTuple):
    """What a filter may take for granted of a system, which saves it work."""

    diagonal: bool = False  # `cov` is
    noisy: bool = False  # every channel has noise of its own
    narrow_start: bool | None = None  # whether it is far from diffuse, if that is known


class System(Block):
    """A hidden continuous state, and the rows that it gives. Subclass it for one of your own.

    A subclass declares its parameters with `jh.parameter`, and gives `linear`. It must also set
    `n_exog` if `linear` would accept fewer regressors than it uses.

    Examples:
        >>> class Level(jh.System):
        ...     step: jax.Array = jh.parameter(jh.positive, shared=True)
        ...     sd: jax.Array = jh.parameter(jh.positive)
        ...
        ...     def linear(self, exog):
        ...         cov = self.sd[:, None, None] ** 2
        ...         return jh.LinearSystem([[1.0]], [[self.step**2]], [[1.0]], cov)
        >>> chain = jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]])
        >>> model = jh.SwitchingKalman(chain, Level(0.1, [0.1, 3.0]))
        >>> model.filter([5.0, 5.1, 5.0, 9.0]).regimes.tolist()[1:]
        [0, 0, 1]
    """

    @abc.abstractmethod
    def linear(self, exog: Float[Array, " regressors"]) -> "LinearSystem":
        """The equations of one row. The state's start is read from them at regressors of 1.

        Args:
            exog: That row's regressors; empty if there are none.
        """

    @property
    def n_exog(self) -> int:
        """The number of regressors: by default the fewest with which `linear` works."""
        errors = []
        for width in range(MOST_INFERRED_EXOG + 1):
            try:
                shapes_of(self, width)
            except (ValueError, TypeError, IndexError) as error:
                errors.append(error)
            else:
                return width
        errors[0].add_note(f"If {type(self).__name__} takes regressors, give it `n_exog`.")
        raise errors[0]

    def latent_names(self, names: Names) -> list[str] | None:
        """Names for the state's first entries, which tables and figures then show alone.

        Args:
            names: Those of the model's columns.
        """
        return None

    def assumptions(self) -> Assumptions | None:
        """What holds for any values of the parameters, if that is known."""
        return None


def shapes_of(system: System, n_exog: int) -> "LinearSystem":
    """A row's equations with no values. The system may have none either."""
    leaves, structure = jax.tree.flatten(system)
    blank = (
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf
        for leaf in leaves
    )
    return _shapes_of(structure, tuple(blank), jax.ShapeDtypeStruct((n_exog,), float_dtype()))


@functools.lru_cache(maxsize=256)  # or each new model would be traced again
def _shapes_of(structure: Any, leaves: tuple, exog: jax.ShapeDtypeStruct) -> "LinearSystem":
    system = jax.tree.unflatten(structure, leaves)
    found = eqx.filter_eval_shape(type(system).linear, system, exog)
    if not isinstance(found, LinearSystem):
        kind = type(found).__name__
        raise ValueError(f"{type(system).__name__}.linear must return a LinearSystem, not {kind}.")
    return found


def _term(name: str, constraint: Constraint = real, **field: Any) -> Any:
    """A parameter that the regimes share unless it has an axis for them."""
    metadata = {"constraint": constraint, "shared_rank": RANKS[name]}
    return eqx.field(converter=_converted, metadata=metadata, **field)


def _converted(value: Any) -> Any:
    return None if value is None else to_float_array(value)


class LinearSystem(System):
    """A state that moves linearly, seen through linear channels. In regime k:

        x[t] = state_intercept[k] + dynamics[k] @ x[t - 1] + N(0, state_cov[k])
        y[t] = intercept[k] + loading[k] @ x[t] + N(0, cov[k])

    The regimes share an array of the shape given here. With one more axis in front, each has its
    own. `None` is zero, and covariances may be singular.

    Args:
        dynamics: (d, d), for a state of d entries.
        state_cov: (d, d).
        loading: (D, d), for D channels.
        cov: (D, D).
        state_intercept: (d,).
        intercept: (D,).
        initial_mean: (d,), of the state before row 0. A fit does not move it.
        initial_cov: (d, d), likewise. Without it, the state starts stationary where it can, and
            diffuse elsewhere.

    Examples:
        >>> jh.LinearSystem([[1, 1], [0, 1]], np.diag([0, 0.1]), [[1, 0]], cov=[[4]]).latent_dim
        2
    """

    dynamics: Any = _term("dynamics")
    state_cov: Any = _term("state_cov", positive_semidefinite)
    loading: Any = _term("loading")
    cov: Any = _term("cov", positive_semidefinite, default=None)
    state_intercept: Any = _term("state_intercept", default=None)
    intercept: Any = _term("intercept", default=None)
    initial_mean: Any = parameter(shared=True, trainable=False, default=None)
    initial_cov: Any = parameter(positive_semidefinite, shared=True, trainable=False, default=None)

    def __check_init__(self) -> None:
        shape = getattr(self.loading, "shape", None)
        if shape is None or len(shape) not in (2, 3) or not all(shape):
            raise ValueError(
                f"`loading` has shape {shape}, but must be (channels, entries of the state), "
                "or that for each regime."
            )
        size, channels = self.latent_dim, self.n_channels
        meaning = f"`loading` has {channels} channel(s) and a state of {size}"
        counts = {name: value.shape[0] for name, value in self.by_regime().items()}
        own = (next(iter(counts.values())),) if counts else ()
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
            raise ValueError(f"The arrays must agree on the number of regimes, but {listed}.")
        for name, shape in self._shapes().items():
            check_shape(name, getattr(self, name), meaning, shape, own + shape)
        check_shape("initial_mean", self.initial_mean, meaning, (size,))
        check_shape("initial_cov", self.initial_cov, meaning, (size, size))

    @property
    def latent_dim(self) -> int:
        """d, the number of the state's entries."""
        return self.loading.shape[-1]

    @property
    def n_channels(self) -> int:
        """D, the number of values in a row."""
        return self.loading.shape[-2]

    @property
    def n_exog(self) -> int:
        return 0

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        size, channels = self.latent_dim, self.n_channels
        shapes = (size, size), (size, size), (channels, size), (channels,) * 2, (size,), (channels,)
        return dict(zip(RANKS, shapes, strict=True))

    def by_regime(self) -> dict[str, Array]:
        """The arrays that have an axis of regimes, by name."""
        given = ((name, getattr(self, name)) for name in RANKS)
        return {name: a for name, a in given if a is not None and a.ndim == RANKS[name] + 1}

    def linear(self, exog: Float[Array, " regressors"]) -> "LinearSystem":
        return self

    def equations(self) -> "Equations":
        """Every array, with a first axis for the regimes or for all of them at once."""
        found = {}
        for name, shape in self._shapes().items():
            value = getattr(self, name)
            value = jnp.zeros(shape, float_dtype()) if value is None else value
            found[name] = value.reshape(-1, *shape)
        return Equations(**found)

    def observed_assumptions(self) -> Assumptions:
        """What holds for these values, as far as they can be read."""
        if is_traced(self):
            return Assumptions()
        own = jax.device_get(self)
        cov = np.zeros((self.n_channels,) * 2) if own.cov is None else own.cov
        variances = np.diagonal(cov, axis1=-2, axis2=-1)
        diagonal = np.count_nonzero(cov) == np.count_nonzero(variances)
        if own.initial_cov is None:
            radii = np.abs(np.linalg.eigvals(np.nan_to_num(own.dynamics)))
            narrow = radii.max() < 1 - 10 / WIDE_START
        else:
            seen = np.square(own.loading).sum(-1).max() * own.initial_cov.max()
            narrow = seen < WIDE_START * variances.min()
        return Assumptions(bool(diagonal), bool(diagonal and variances.min() > 0), bool(narrow))


class Equations(NamedTuple):
    """The arrays of a `LinearSystem` that a row needs."""

    dynamics: Any
    state_cov: Any
    loading: Any
    cov: Any
    state_intercept: Any
    intercept: Any
