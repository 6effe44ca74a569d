"""What the verbs and fits return."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxhmm.backend import traces, xla
from jaxhmm.backend.numerics import float_dtype, is_traced
from jaxhmm.core.distributions import Question
from jaxhmm.core.parameters import Block, static
from jaxhmm.inputs import frames, times
from jaxhmm.inputs.frames import DataFrame
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import SeriesLike


class State(Block):
    """All that a model needs to carry on from the last row that it saw. Its size is fixed.

    Args:
        belief: The engine's own arrays.
        status: A `Status`. Once a row has failed, all that follow do.
        unresolved: For each channel, by how many the recent rows that this precision could not
            resolve outnumber those that it could.
    """

    belief: PyTree
    status: Int[Array, "..."]
    unresolved: Int[Array, "... channels"]

    @property
    def novelty(self) -> Array:
        """P(no known class explains the last row), for `fit_gp`'s and `fit_labelled`'s models."""
        if (found := getattr(self.belief, "novelty", None)) is None:
            raise AttributeError("Only the models of `fit_gp` and `fit_labelled` track `novelty`.")
        return found


class Posterior(Block):
    """Regime probabilities for each row. A series that failed has NaN, and `regimes` of -1.

    Args:
        probs: The probabilities, (..., T, K).
        log_likelihood: The log density of each series.
        log_predictive: Each row's term of it, (..., T): its log density given the rows before.
        status: A `Status` for each series.
        state: Where `filter`, `step` and `forecast` carry on from.
        extras: More values for each row, which some engines give, such as `novelty`, (T,). They
            read as attributes.
        regime_names: The model's names for the regimes.

    Examples:
        >>> model = jh.HMM(jh.MarkovChain([[0.9, 0.1], [0.1, 0.9]]), jh.Gaussian([0, 4], 1))
        >>> y = pd.Series([0.3, 2.0, 4.2], index=[2021, 2022, 2023])
        >>> print(model.filter(y).to_frame(like=y).round(1))
              regime  p_0  p_1
        2021       0  1.0  0.0
        2022       0  0.9  0.1
        2023       1  0.0  1.0
    """

    probs: Float[Array, "... rows regimes"]
    log_likelihood: Float[Array, "..."]
    log_predictive: Float[Array, "... rows"]
    status: Int[Array, "..."]
    state: State | None = None
    extras: dict[str, Array] = eqx.field(default_factory=dict)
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

    def to_frame(self, like: SeriesLike | None = None) -> DataFrame:
        """One series' result as a table with the columns `regime`, `p_0`, `p_1`, ...

        Args:
            like: The input, whose library and index the table takes. By default, pandas if it is
                installed.
        """
        _check_rows(like, self.probs.shape[-2])
        columns = regime_columns(self.probs, self.regime_names)
        return frames.write(columns, like, frames.index_of(like))

    def __repr__(self) -> str:
        text = f"Posterior(probs of shape {self.probs.shape}"
        if not is_traced(self) and np.ndim(self.log_likelihood) == 0:
            text += f", log_likelihood={float(self.log_likelihood):.6g}"
        if not is_traced(self) and (failed := np.count_nonzero(self.status)):
            text += f", {failed} failed"
        return text + ")"


class Source(eqx.Module):
    """What answers a `Forecast`'s questions, once they are asked."""

    @abc.abstractmethod
    def answer(self, question: Question, levels: Any = None) -> Any:
        """Moments (..., H, D), draws (..., n, H, D), or (*levels.shape, ..., H, D)."""

    def summed(self) -> "Source":
        """That of the running sums."""
        raise ValueError(
            "Each of these rows is forecast from its own past, so their sum is no forecast; "
            "use `model.forecast(y, horizon).cumulative()`."
        )


class Forecast(Block):
    """The distribution of the next H rows or, from `one_step`, of each row given its past.

    Quantiles and shortfalls are exact where a row is a mixture with a distribution function.
    Elsewhere they come from `paths`.

    Args:
        probs: The regime probabilities, (..., H, K).
        mean: Each row's mean, (..., H, D); `None` if the model emits no values.
        variance: Each row's variance, likewise.
        status: A `Status` for each series.
        source: What works out quantiles and paths, once they are wanted.
        columns: The model's names for the channels.
        regime_names: Its names for the regimes.
        in_sample: Whether the rows are those of the input, as from `one_step`.

    Examples:
        >>> model = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian([0], 1))
        >>> ahead = model.forecast([0.3], horizon=4)
        >>> round(float(ahead.quantiles(0.01)[0, 0]), 3)
        -2.326
        >>> round(float(ahead.expected_shortfall(0.01)[0, 0]), 3)
        -2.665
        >>> round(float(ahead.cumulative().variance[-1, 0]))
        4
    """

    probs: Float[Array, "... horizon regimes"]
    mean: Float[Array, "... horizon channels"] | None
    variance: Float[Array, "... horizon channels"] | None
    status: Int[Array, "..."]
    source: Source
    columns: tuple[str, ...] | None = static(default=None)
    regime_names: tuple[str, ...] | None = static(default=None)
    in_sample: bool = static(default=False)

    def _answer(self, question: Question, q: ArrayLike | list[float] | None = None) -> Array:
        self._check_emits()
        return self.source.answer(question, None if q is None else read_levels(q))

    def _check_emits(self) -> None:
        if self.mean is None:
            raise ValueError("This model emits no values, so it forecasts only `.probs`.")

    def quantiles(self, q: ArrayLike | list[float]) -> Float[Array, "levels ... horizon channels"]:
        """Each row's quantiles. Minus a low quantile of returns is their value at risk.

        Args:
            q: A level between 0 and 1, or several.
        """
        return self._answer("quantiles", q)

    def expected_shortfall(
        self, q: ArrayLike | list[float]
    ) -> Float[Array, "levels ... horizon channels"]:
        """Each row's mean below its quantiles: that of the lowest share `q` of its outcomes.

        Args:
            q: A level between 0 and 1, or several.
        """
        return self._answer("shortfalls", q)

    @property
    def paths(self) -> Float[Array, "... paths horizon channels"]:
        """65,536 simulated futures; from `one_step`, 4,096 independent draws of each row.

        Each use draws them again, and gets the same ones.
        """
        return self._answer("draws")

    def cumulative(self) -> "Forecast":
        """The forecast of the running sums, such as the return over the next 1 to H days."""
        self._check_emits()
        source = self.source.summed()
        mean, variance = _summed_moments(self.mean, self.variance, source.answer("moments")[1])
        return self.replace(mean=mean, variance=variance, source=source)

    def to_frame(self, like: SeriesLike | None = None) -> DataFrame:
        """One series' forecast as a table, with a row for each step.

        Args:
            like: The past rows, whose library the table takes. A regular pandas index is
                continued or, for the result of `one_step`, kept.
        """
        columns = regime_columns(self.probs, self.regime_names)
        if self.mean is not None and self.variance is not None:
            mean, sd = np.asarray(self.mean), np.sqrt(np.asarray(self.variance))
            for channel, name in enumerate(self.columns or map(str, range(mean.shape[1]))):
                columns |= {f"mean_{name}": mean[:, channel], f"sd_{name}": sd[:, channel]}
        index = frames.index_of(like)
        if self.in_sample:
            _check_rows(like, len(self.probs))
        elif index is not None:
            index = times.continued(index, len(self.probs))
        return frames.write(columns, like, index)

    def __repr__(self) -> str:
        return Block.__repr__(self.replace(source=None, in_sample=self.in_sample or None))


class Fit(Block):
    """A fitted model. The fits of `pool=False` come as one batch: `fit[i]` is one of them.

    Args:
        model: The model.
        log_likelihood: Its log density of the training rows.
        converged: Whether the search ended at a sound maximum.
        notices: What to know before trusting the fit, in sentences. Each has a `.kind`, which
            a saved file does not keep.
    """

    model: Any
    log_likelihood: Float[Array, "..."]
    converged: Bool[Array, "..."]
    notices: tuple[Any, ...] = static(default=(), kw_only=True)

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


@traces.kept(0, lambda *_: xla.QUICKEST)
def _summed_moments(mean: Array, variance: Array, summed: Array) -> tuple[Array, Array]:
    """Only the variance of a sum of several rows, `summed`, does not follow from the rows' own."""
    unbounded = jnp.cumsum(jnp.isinf(variance), -2) > 0
    variance = summed.at[..., 0, :].set(variance[..., 0, :])
    return jnp.cumsum(mean, -2), jnp.where(unbounded, jnp.inf, variance)


def read_levels(q: ArrayLike | list[float]) -> Any:
    """Quantile levels as an array, on the host unless they are traced."""
    if is_traced(q):
        return jnp.asarray(q, float_dtype())
    levels = np.asarray(q, float_dtype())
    if not levels.size or not np.all(np.abs(levels - 0.5) <= 0.5):
        raise InputError("Quantile levels lie between 0 and 1, but ", Option("q"), f" is {q}.")
    tail, asked = (np.minimum(each, 1 - each) for each in (levels, np.asarray(q, float)))
    if not np.allclose(tail, asked, rtol=0.05, atol=0):
        raise InputError(Option("q"), f" is {q}, too near 0 or 1 for float32; use float64.")
    return levels


def _check_rows(like: SeriesLike | None, rows: int) -> None:
    if like is not None and len(like) != rows:
        raise InputError(Option("like"), f" has {len(like)} rows, but the result has {rows}.")


def _most_probable(probs: Any) -> Any:
    # One series is done on the host, since on a device each new length would compile.
    on_host = isinstance(probs, np.ndarray) or (
        not is_traced(probs)
        and (probs.ndim == 2 or [device.platform for device in probs.devices()] == ["cpu"])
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
