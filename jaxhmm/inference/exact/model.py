"""A Markov-switching model: any chain with any emission."""

from collections.abc import Hashable
from typing import Any, TypedDict, Unpack, overload

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import cast_floats, is_traced
from jaxhmm.chains.base import Chain, reachable
from jaxhmm.chains.durations import DurationChain
from jaxhmm.core import compiled, forecasting
from jaxhmm.core.compiled import Plan, Sizes
from jaxhmm.core.model import Generative, States
from jaxhmm.core.parameters import check_count
from jaxhmm.core.results import Posterior, State
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.linear.emission import is_linear
from jaxhmm.emissions.recursive.base import variance_form
from jaxhmm.inference.exact import autoregression, decoding
from jaxhmm.inference.exact.chain_ahead import ChainAhead
from jaxhmm.inference.exact.engine import ExactEngine
from jaxhmm.inference.exact.fixed_lag import FixedLag
from jaxhmm.inference.exact.forward_backward.semirings import smallest_scaled_transition
from jaxhmm.inference.exact.forward_backward.solve import Mixing
from jaxhmm.inference.exact.gaps.parts import linear_parts
from jaxhmm.inputs.series import Rows, SeriesLike, SeriesList, SideInput


class SideInputs(TypedDict, total=False):
    """The keywords of the exact engine's own verbs, for their overloads."""

    exog: SideInput
    covariates: SideInput
    labels: SideInput


class HMM(Generative):
    """A hidden Markov model, filtered and smoothed exactly.

    Args:
        chain: How the regimes follow one another, such as a `MarkovChain`.
        emission: The distribution of a row in each regime, such as a `Gaussian`.

    Examples:
        >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
        >>> model.smooth([0.2, 3.8, 4.1]).regimes.tolist()
        [0, 1, 1]
    """

    chain: Any
    emission: Any

    def __check_init__(self) -> None:
        for name, value, kind in (
            ("chain", self.chain, Chain),
            ("emission", self.emission, Emission),
        ):
            if not isinstance(value, kind):
                example = "MarkovChain(transition)" if kind is Chain else "Gaussian(mean, sd)"
                raise ValueError(
                    f"`{name}` must be a block such as {example}, not a {type(value).__name__}."
                )
        if not self.batch_shape and self.chain.n_regimes != self.emission.n_regimes:
            raise ValueError(
                f"The chain has {self.chain.n_regimes} regimes, "
                f"but the emission has {self.emission.n_regimes}."
            )
        if self.emission.memory and isinstance(self.chain, DurationChain):
            raise ValueError("Hamilton's form cannot go with durations; use `Autoregression`.")
        self.check_names()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.chain.batch_shape

    def sizes(self) -> Sizes:
        chain, emission = self.chain, self.emission
        widths = (emission.n_channels, emission.n_exog, chain.n_covariates)
        sizes = Sizes(chain.n_regimes, *widths, emission.reads_log_table, emission.order)
        return sizes._replace(light=True, carries_lags=bool(linear_parts(emission)))

    def hint(self) -> Mixing:
        if not self.chain.by_matrix or self.emission.memory:
            return "sparse"
        if is_traced(self.chain):
            return "unknown"
        transition = np.asarray(self.chain.transition)
        if transition.min() >= smallest_scaled_transition(np.float32):
            return "dense"
        # A chain forgets if some power of it has no zeros.
        return "sparse" if reachable(transition != 0).all() else "never"

    def lasting_hint(self) -> Hashable:
        return self.plan()[0].hint

    def engine(self, hint: Mixing) -> ExactEngine:
        return ExactEngine(self.chain, self.emission, hint)

    def refreshed(self) -> "HMM":
        def refreshed(emission: Emission) -> Emission:
            return emission.refreshed()

        for _ in self.batch_shape:
            refreshed = eqx.filter_vmap(refreshed)
        return self.replace(emission=refreshed(self.emission))

    def renumbered(self, order: ArrayLike | list[int]) -> "HMM":
        """The same model with its regimes in another order.

        Args:
            order: New regime k is old regime `order[k]`.
        """
        names = self.regime_names
        if not is_traced(order):
            order = np.asarray(order)
            if order.dtype.kind not in "iu" or sorted(order.ravel()) != list(range(self.n_regimes)):
                raise ValueError(f"`order` must hold each of 0 to {self.n_regimes - 1} once.")
            names = names and tuple(names[old] for old in order)

        def permute(model: HMM) -> HMM:
            return model.replace(
                chain=model.chain.renumbered(order), emission=model.emission.renumbered(order)
            )

        for _ in self.batch_shape:
            permute = eqx.filter_vmap(permute)
        return permute(self).replace(regime_names=names)

    def fixed_lag(self, lag: int) -> FixedLag:
        """A model whose `step` and `filter` answer for an earlier row, given all rows so far.

        Args:
            lag: How many rows back.
        """
        return FixedLag(self, lag, **self.names._asdict())

    @overload
    def viterbi(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[SideInputs]
    ) -> list[Array]: ...
    @overload
    def viterbi(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[SideInputs]
    ) -> Array: ...
    def viterbi(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Array | list[Array]:
        """The most probable path of regimes, with durations or Hamilton's form too.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C).
            labels: Known regimes, (T,).

        Returns:
            Each row's regime, (T,).

        Examples:
            >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
            >>> model.viterbi([0.2, 2.1, 0.3, 4.1, 3.9]).tolist()
            [0, 0, 0, 1, 1]
        """
        inputs: SideInputs = {"exog": exog, "covariates": covariates, "labels": labels}
        return self.apply(decoding.best_path, y, pick=_values, state=state, **inputs)

    @overload
    def sample_paths(
        self,
        key: Array,
        y: SeriesList,
        n: int,
        *,
        state: States = None,
        **inputs: Unpack[SideInputs],
    ) -> list[Array]: ...
    @overload
    def sample_paths(
        self,
        key: Array,
        y: SeriesLike,
        n: int,
        *,
        state: State | None = None,
        **inputs: Unpack[SideInputs],
    ) -> Array: ...
    def sample_paths(
        self,
        key: Array,
        y: SeriesLike | SeriesList,
        n: int,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Array | list[Array]:
        """Paths of regimes, drawn from their posterior.

        Args:
            key: The random key.
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            n: How many paths.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C).
            labels: Known regimes, (T,).

        Returns:
            The paths, (n, T).
        """
        inputs: SideInputs = {"exog": exog, "covariates": covariates, "labels": labels}
        task = decoding.DrawnPaths(check_count("n", n))
        return self.apply(
            task, y, pick=lambda found: found.values.mT, state=state, key=key, **inputs
        )

    @overload
    def pairwise(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[SideInputs]
    ) -> list[Array]: ...
    @overload
    def pairwise(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[SideInputs]
    ) -> Array: ...
    def pairwise(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Array | list[Array]:
        """The joint probabilities of each row's regime and the next row's, given all rows.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C).
            labels: Known regimes, (T,).

        Returns:
            (T - 1, K, K): entry [t, i, j] is of regime i at row t and j at row t + 1.
        """
        inputs: SideInputs = {"exog": exog, "covariates": covariates, "labels": labels}
        return self.apply(decoding.pairs, y, pick=_but_last, state=state, **inputs)

    @overload
    def predicted(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[SideInputs]
    ) -> list[Array]: ...
    @overload
    def predicted(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[SideInputs]
    ) -> Array: ...
    def predicted(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Array | list[Array]:
        """Each row's regime probabilities, given only the rows before it.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C).
            labels: Known regimes, (T,).

        Returns:
            The probabilities, (T, K).
        """
        inputs: SideInputs = {"exog": exog, "covariates": covariates, "labels": labels}
        return self.apply(decoding.predicted, y, pick=_values, state=state, **inputs)

    @overload
    def residuals(
        self, y: SeriesList, *, state: States = None, **inputs: Unpack[SideInputs]
    ) -> list[Array]: ...
    @overload
    def residuals(
        self, y: SeriesLike, *, state: State | None = None, **inputs: Unpack[SideInputs]
    ) -> Array: ...
    def residuals(
        self,
        y: SeriesLike | SeriesList,
        *,
        state: States = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Array | list[Array]:
        """One-step pseudo-residuals, which are standard normal under the model.

        Args:
            y: A series, (T,) or (T, D); a batch, (..., T, D); or a list of series.
            state: The `.state` of an earlier result, whose rows came before these.
            exog: The emission's regressors, (T, E).
            covariates: The drivers of the transitions, (T, C).
            labels: Known regimes, (T,).

        Returns:
            The residuals, (T, D); NaN where a value adds no evidence.
        """
        inputs: SideInputs = {"exog": exog, "covariates": covariates, "labels": labels}
        return self.apply(decoding.residuals, y, pick=_values, state=state, **inputs)

    def impulse_responses(
        self, horizon: int, *, orthogonal: bool = False, covariates: SideInput = None
    ) -> Float[Array, "... regimes horizon channels channels"]:
        """How a shock to an autoregression is expected to pass on, over the switches that follow.

        Args:
            horizon: H, how many rows, with the shock's own as the first.
            orthogonal: Whether the shocks are uncorrelated and of one standard deviation, by the
                Cholesky factor of the starting regime's noise. By default each is of size 1, in
                one channel.
            covariates: The drivers of the transitions into those rows, (H, C), if there are any.

        Returns:
            (K, H, D, D): entry [k, h, i, j] is the response of channel i, h rows after a shock to
            channel j in regime k (Ehrmann, Ellison and Valla 2003, with switches allowed).

        Examples:
            >>> emission = jh.Autoregression([0, 0], ar=[[0.5], [1.0]], sd=1)
            >>> model = jh.HMM(jh.MarkovChain([[0.5, 0.5], [0.5, 0.5]]), emission)
            >>> model.impulse_responses(3)[0, :, 0, 0].tolist()
            [1.0, 0.75, 0.5625]
        """
        plan, arrays = self.plan()
        emission = self.member(0).emission
        if not is_linear(emission) and variance_form(emission) is None:
            raise ValueError(
                "Impulse responses need an autoregression, "
                f"but the emission is a {type(self.emission).__name__}."
            )
        horizon = check_count("horizon", horizon)
        exog = np.zeros((horizon, plan.sizes.exog)) if plan.sizes.exog else None
        rows = forecasting.future_rows(plan, horizon, exog, covariates)
        return _responses(plan, bool(orthogonal), arrays, rows)


@traces.kept(2, lambda *_: xla.QUICKEST)
def _responses(plan: Plan, orthogonal: bool, arrays: list[Array], rows: Rows) -> Array:
    def one(arrays: list[Array], rows: Rows) -> Array:
        model = plan.model(cast_floats(arrays))
        # In Hamilton's form a shock passes on through the current regime's lags alone.
        chain, graph = model.chain, model.chain.graph()

        def log_transitions(row: Rows) -> Array:
            return chain.log_transitions(
                None if row.covariates is None else row.covariates[:, None]
            )

        ahead, form = ChainAhead(graph, log_transitions), autoregression.mean_form(model.emission)
        assert form is not None
        return autoregression.responses(form, ahead, compiled.as_floats(rows), orthogonal)

    return compiled.over_batch(one, [arrays, rows], [plan.batch_shape, rows.y.shape[:-2]])


def _values(result: Posterior) -> Array:
    return result.values


def _but_last(result: Posterior) -> Array:
    return result.values[..., :-1, :, :]
