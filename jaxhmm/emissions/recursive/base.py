"""Emissions whose rows depend on a state, which a recursion over the earlier rows gives."""

import abc
from typing import Any, ClassVar, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import float_dtype, gated
from jaxhmm.core.estimation import UNRESTRICTED, FitContext
from jaxhmm.core.parameters import disinherit, is_users
from jaxhmm.core.status import Rounding
from jaxhmm.emissions.base import Emission, Support, Traits
from jaxhmm.emissions.composite import Composite
from jaxhmm.emissions.estimator import EmissionEstimator
from jaxhmm.emissions.recursive.form import VarianceForm
from jaxhmm.emissions.window import Window
from jaxhmm.inputs.series import Rows


class RecursiveEmission(Emission):
    """An emission with a state that the rows update, such as a variance. Subclass it for your own.

    The state is one array. It follows the rows and not the regimes, so inference stays exact: give
    each regime its own entries, and run them all the time. Streams, saved states, samples and
    forecasts carry it. It goes with `HMM`, and only `ZeroInflated` can wrap it.

    Examples:
        >>> class Smoothed(jh.RecursiveEmission):
        ...     weight: jax.Array = jh.parameter()
        ...     def initial_state(self):
        ...         return jnp.zeros_like(self.weight)
        ...     def next_state(self, state, y, exog):
        ...         return state + self.weight * (y - state)
        ...     def given(self, state):
        ...         return jh.Gaussian(state, 1.0)
        >>> model = jh.HMM(jh.MarkovChain([[1.0]]), Smoothed([0.5]))
        >>> model.one_step([4.0, 4.0, 4.0]).mean[1:, 0].tolist()
        [2.0, 3.0]
    """

    conditions_on_first_row: ClassVar[bool] = False
    """Whether a series' first row only starts the recursion, and adds no evidence."""

    def __init_subclass__(cls, **options: Any) -> None:
        for name in ("log_density", "log_table", "sample", "cdf"):
            if is_users(cls, name):
                raise TypeError(
                    f"{cls.__name__} has a state, so `{name}` would not be used; "
                    "give it to the emission that `given` returns."
                )
        super().__init_subclass__(**options)
        recursion = "initial_state", "next_state", "state_after_gap", "given"
        derived = "_advanced", "_states", "_table_given", "support", "traits", "estimator"
        disinherit(cls, RecursiveEmission, recursion, (*derived, "_variance_form"))

    @abc.abstractmethod
    def initial_state(self) -> Array:
        """The state of a series' first row."""

    @abc.abstractmethod
    def next_state(self, state: Array, y: Float[Array, " channels"], exog: Array) -> Array:
        """The state of the next row, after one in which nothing is missing.

        Args:
            state: This row's state.
            y: The row.
            exog: Its regressors.
        """

    @abc.abstractmethod
    def given(self, state: Array) -> Emission:
        """The distribution of a row in each regime, as an emission with no state.

        Args:
            state: The row's state.
        """

    def state_after_gap(self, state: Array, y: Array, seen: Bool[Array, " channels"]) -> Array:
        """The state after a row that lacks a value or a regressor. By default it stays as it is.

        Args:
            state: This row's state.
            y: The row, with any finite number in place of a missing value.
            seen: Which of its values are there.
        """
        return state

    # What the engine uses. A family may replace `_states` and `_table_given`, for speed.

    def _advanced(self, state: Array, row: Window) -> Array:
        """The state after one row, whose arrays have no axis of rows."""
        assert row.complete is not None
        own, kept = gated(row.complete, (self, state))
        whole = own.next_state(kept, row.y, row.exog)
        after = jnp.where(row.complete, whole, self.state_after_gap(state, row.y, row.seen))
        return after.astype(state.dtype)

    def _after(self, state: Array, row: Rows, history: Array) -> Array:
        """The state after one row, in which NaN is missing. `history` holds the rows before it."""
        rows = jax.tree.map(lambda array: array[None], row)
        window = Window.for_recursion(rows, history)
        return self._advanced(state, jax.tree.map(lambda array: array[..., 0], window))

    def _first_state(self) -> Array:
        return jnp.asarray(self.initial_state(), float_dtype())

    def _states(self, first: Array, window: Window) -> Float[Array, "... rows"]:
        """Each row's state. That of row 0, and of any row that begins a series, is `first`."""

        def step(state: Array, row: Window) -> tuple[Array, Array]:
            state = state if row.begins is None else jnp.where(row.begins, first, state)
            return self._advanced(state, row), state

        rows = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), window)
        return jnp.moveaxis(jax.lax.scan(step, first, rows)[1], 0, -1)

    def _table_given(self, states: Array, window: Window) -> Float[Array, "regimes rows"]:
        def one(state: Array, row: Window) -> Array:
            emission, row = self.given(state), jax.tree.map(lambda array: array[..., None], row)
            own = row._replace(lags=row.lags[: emission.order], exog=row.exog[: emission.n_exog])
            return emission.log_table(own)[:, 0]

        return jax.vmap(one, -1, -1)(states, window)

    def _variance_form(self) -> VarianceForm | None:
        """Its coefficients, if its state is the variance of a GARCH."""
        return None

    def _row_structure(self) -> Emission:
        return eqx.filter_eval_shape(lambda own: own.given(own._first_state()), self)

    @property
    def traits(self) -> Traits:
        row = self._row_structure().traits
        return super().traits._replace(can_sample=row.can_sample, smooth=False)

    @property
    def support(self) -> tuple[Support, ...]:
        return self._row_structure().support

    def _rounding(self, window: Window) -> Rounding:
        return self.given(self._first_state())._rounding(window)

    def window(self, rows: Rows, history: Array) -> Window:
        window, begins = Window.for_recursion(rows, history), jnp.arange(len(rows.y)) == 0
        observed = window.observed & ~(begins & self.conditions_on_first_row)
        return window._replace(observed=observed, begins=begins)

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        if window.begins is None:
            self._refuse()
        return self._table_given(self._states(self._first_state(), window), window)

    def log_density(self, y: Array, lags: Array, exog: Array) -> Array:
        self._refuse()

    def log_evidence(self, rows: Rows, history: Array) -> tuple[Array, Array]:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} has a state that follows the whole series, so it must be the "
            "emission of an `HMM`, and not a part of another emission or model."
        )


class StateAsExog(Composite):
    """A recursive emission made stateless: it reads a row's state from the last regressors."""

    emission: RecursiveEmission
    shape: tuple[int, ...] = eqx.field(static=True)  # of the state

    @staticmethod
    def joined(exog: Array | None, states: Array, rank: int = 0) -> Array:
        """The regressors of a row or, with a `rank` of 1, of each row."""
        # A NaN would pass for a missing regressor, where it must make the series fail.
        flat = jnp.where(jnp.isnan(states), -jnp.inf, states).reshape(*states.shape[:rank], -1)
        return flat if exog is None else jnp.concatenate([exog, flat], -1)

    def _split(self, exog: Array) -> tuple[Array, Array]:
        own = self.emission.n_exog
        return exog[:own], exog[own:].reshape(*self.shape, *exog.shape[1:])

    def _ask(self, method: str, lags: Array, exog: Array, *given: Array) -> Any:
        exog, state = self._split(exog)
        row = self.emission.given(state)
        return getattr(row, method)(*given, lags[: row.order], exog[: row.n_exog])

    def log_table(self, window: Window) -> Float[Array, "regimes rows"]:
        exog, states = self._split(window.exog)
        return self.emission._table_given(states, window._replace(exog=exog))

    def prepared(self) -> Self:
        return self

    def sample(self, key: Array, regime: Array, lags: Array, exog: Array) -> Array:
        return self._ask("sample", lags, exog, key, regime)

    def estimator(self, context: FitContext = UNRESTRICTED) -> EmissionEstimator:
        return EmissionEstimator(self, context)


def variance_form(emission: Emission) -> VarianceForm | None:
    """The coefficients of a GARCH, made stateless or not. Any other emission has none."""
    if isinstance(emission, StateAsExog):
        emission = emission.emission
    return emission._variance_form() if isinstance(emission, RecursiveEmission) else None
