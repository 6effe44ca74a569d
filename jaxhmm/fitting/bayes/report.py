"""What `fit_bayes` returns: the draws, and all that follows from them."""

import functools
import numbers
import operator
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import to_float_array
from jaxhmm.core import compiled, dispatch, forecasting
from jaxhmm.core.compiled import Task
from jaxhmm.core.parameters import static
from jaxhmm.core.paths import parameters_of, trainable
from jaxhmm.core.results import Fit, Forecast, Posterior
from jaxhmm.fitting.bayes import averaging, mixing, summary
from jaxhmm.fitting.prior import Prior
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import Data, Rows, SeriesLike, SeriesList, SideInput

if TYPE_CHECKING:
    import arviz

BAND = 0.9

PerRow = Float[Array, "... rows regimes"] | list[Float[np.ndarray, "rows regimes"]]


class BayesFit(Fit):
    """Draws from the posterior of a Markov-switching model. `jh.save` keeps it whole.

    Its `model` has each parameter's posterior median, or its mean if it has joint constraints.

    Attributes:
        draws: A batch of `n_chains * n_draws` models, one chain after another, whose regimes are
            matched to those of `model`.
        n_regimes_probs: Entry k is the probability that k regimes are in use.
        r_hat: The highest R-hat of any parameter. It is near 1 if the chains agree.
        ess: The lowest effective sample size of any parameter.
        training: The training rows: for each series, `y`, `exog`, `covariates` and `labels`.
        is_list: Whether they were given as a list.
        imaginary: The strength and the stickiness of `prior`.
        n_chains: The number of chains.
        sampler: `"Gibbs"` or `"NUTS"`.
        stickiness: The posterior median of the hierarchical prior's imaginary stays, if that
            found the number of regimes.
    """

    can_be_saved: ClassVar[bool] = True

    draws: Any
    n_regimes_probs: Float[Array, " numbers"]
    r_hat: Float[Array, ""]
    ess: Float[Array, ""]
    training: tuple[tuple[Any, ...], ...]
    is_list: bool = static()
    n_chains: int = static()
    sampler: str = static()
    imaginary: tuple[float, float] = static()
    stickiness: float | None = static(default=None)

    @property
    def n_regimes(self) -> int:
        """The likeliest number of regimes, which `model` and `draws` have."""
        return self.model.n_regimes

    @property
    def prior(self) -> Prior:
        """The prior that was given, or the one that was chosen."""
        return Prior(*self.imaginary)

    @property
    def _data(self) -> Data:
        parts = [Rows(*jax.device_get(part)) for part in self.training]
        return Data(parts, self.is_list, self.model.names)

    @functools.cached_property
    def _smoothed(self) -> list[np.ndarray]:
        return [
            probs for probs, _ in averaging.by_draw(self.draws, compiled.smooth_task, self._data)
        ]

    @functools.cached_property
    def probs(self) -> PerRow:
        """Each training row's regime probabilities, averaged over the parameters.

        They are (T, K) for one series, and a list for a list.
        """
        return averaging.shaped_like(self._data, [_mean(each) for each in self._smoothed])

    def _values(self, name: str) -> np.ndarray:
        found = parameters_of(self.draws)
        if name in found:
            return averaging.unwrapped(found[name])
        try:
            values = operator.attrgetter(name)(self.draws)
        except (AttributeError, TypeError):
            values = None
        if getattr(values, "shape", ())[:1] != self.draws.batch_shape:
            known = ", ".join(trainable(self.draws))
            raise InputError(Option("name"), f" is {name!r}, but the model has {known}.")
        return np.asarray(values)

    def interval(self, name: str, level: float = BAND) -> tuple[PerRow, PerRow]:
        """A central credible interval, as `(low, high)`, each shaped like the parameter.

        Args:
            name: A parameter, such as `"emission.mean"`; a property, such as
                `"chain.expected_durations"`; or `"probs"`.
            level: The posterior probability between the two ends.

        Examples:
            >>> fit = jh.fit_bayes(jh.datasets.us_gdp().growth, n_regimes=2)
            >>> low, high = fit.interval("emission.sd", 0.9)
            >>> bool((low < fit.model.emission.sd).all() and (fit.model.emission.sd < high).all())
            True
        """
        if not (isinstance(level, numbers.Real) and 0 < level < 1):
            raise InputError(Option("level"), f" must lie between 0 and 1, not {level!r}.")
        if name == "probs":
            low, high = zip(*(_band(each, level) for each in self._smoothed), strict=True)
            return tuple(averaging.shaped_like(self._data, list(each)) for each in (low, high))  # type: ignore[return-value]
        low, high = _band(self._values(name), level)
        return to_float_array(low), to_float_array(high)

    def diagnostics(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """R-hat and the effective sample size of each entry; NaN for one that is fixed.

        Args:
            name: A parameter, such as `"emission.mean"`, or a property.
        """
        return mixing.r_hat_and_ess(self._by_chain(self._values(name)))

    def _by_chain(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.n_chains, len(values) // self.n_chains, *values.shape[1:])

    def _read(self, y: Any, *inputs: SideInput) -> Data:
        if y is not None:
            return series.read(y, *inputs, names=self.model.names, learn=False)
        for role, value in zip(Rows._fields[1:], inputs, strict=True):
            if value is not None:
                raise InputError(Option(role), " goes with ", Option("y"), ", which is not given.")
        return self._data

    def _averaged(self, task: Task, y: Any, *inputs: SideInput) -> Any:
        data = self._read(y, *inputs)
        # The representative model's own pass refuses bad input, and gives the result its form.
        plan, arrays = self.model.plan()
        results = dispatch.apply(plan, arrays, task, data, None, None)
        each = [
            (_mean(probs), *_band(probs, BAND), _log_mean(terms))
            for probs, terms in averaging.by_draw(self.draws, task, data)
        ]
        found = [averaging.shaped_like(data, list(part)) for part in zip(*each, strict=True)]

        def averaged(result: Posterior, probs: Any, low: Any, high: Any, terms: Any) -> Posterior:
            total = to_float_array(np.sum(np.asarray(terms), -1, float))
            changes = {"probs": probs, "log_predictive": terms, "log_likelihood": total}
            return result.replace(**changes, extras={"low": low, "high": high}, state=None)

        return list(map(averaged, results, *found)) if data.is_list else averaged(results, *found)

    def smooth(
        self,
        y: SeriesLike | SeriesList | None = None,
        *,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Posterior | list[Posterior]:
        """Regime probabilities given the whole series, averaged over the draws.

        The result's `.low` and `.high` bound the middle 90% of the draws' own probabilities.

        Args:
            y: A series, a batch or a list of series. By default, the training rows.
            exog: The regressors of `y`.
            covariates: Its covariates.
            labels: Its known regimes.
        """
        return self._averaged(compiled.smooth_task, y, exog, covariates, labels)

    def filter(
        self,
        y: SeriesLike | SeriesList | None = None,
        *,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
    ) -> Posterior | list[Posterior]:
        """As `smooth`, with each draw's probabilities given only the rows so far.

        Args:
            y: A series, a batch or a list of series. By default, the training rows.
            exog: The regressors of `y`.
            covariates: Its covariates.
            labels: Its known regimes.
        """
        return self._averaged(compiled.filter_task, y, exog, covariates, labels)

    def forecast(
        self,
        horizon: int,
        y: SeriesLike | SeriesList | None = None,
        *,
        future_exog: SideInput = None,
        future_covariates: SideInput = None,
        exog: SideInput = None,
        covariates: SideInput = None,
        labels: SideInput = None,
        key: Array | None = None,
    ) -> Forecast | list[Forecast]:
        """The posterior predictive distribution of the next rows, which averages over the draws.

        Args:
            horizon: How many rows ahead.
            y: The past rows. By default, the training rows.
            future_exog: The regressors of the rows ahead, if the model has any.
            future_covariates: Their covariates, if the model has any.
            exog: The regressors of `y`.
            covariates: Its covariates.
            labels: Its known regimes.
            key: The random key of simulated paths. Without it, a fixed seed.

        Returns:
            A `Forecast`; for a list or a batch of series, a list of them.
        """
        data = self._read(y, exog, covariates, labels)
        parts, several = data.series(), data.is_list or data.parts[0].y.ndim > 2
        draws: Any = averaging.thinned(self.draws, sum(len(a.y) for a in parts) * self.n_regimes)
        futures = [
            series.split(role, value, len(parts)) if several else [value]
            for role, value in (
                ("future_exog", future_exog),
                ("future_covariates", future_covariates),
            )
        ]

        def one(rows: Rows, future_exog: SideInput, future_covariates: SideInput) -> Forecast:
            ahead = {"future_exog": future_exog, "future_covariates": future_covariates}
            return forecasting.pooled(
                draws.forecast(horizon=horizon, key=key, **rows._asdict(), **ahead)
            )

        found = list(map(one, parts, *futures))
        return found if several else found[0]

    def to_arviz(self) -> "arviz.InferenceData":
        """The draws for ArviZ, with a variable for each parameter, such as `"emission.mean"`."""
        try:
            import arviz
        except ImportError:
            raise ImportError("`to_arviz` needs ArviZ: pip install arviz.") from None
        items = {path: item for path, item in trainable(self.draws).items() if item.value.size}
        posterior = {path: self._by_chain(averaging.unwrapped(a)) for path, a in items.items()}
        regimes = self.model.regime_names or range(self.n_regimes)
        dims = {p: ["regime"] for p, a in posterior.items() if a.shape[2:3] == (len(regimes),)}
        layout: dict[str, Any] = {"coords": {"regime": list(regimes)}, "dims": dims}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior, **layout)
        return arviz.from_dict({"posterior": posterior}, **layout)

    def details(self) -> list[str]:
        """The lines of `summary` about the chains, the regimes and the parameters."""
        return summary.lines(self)

    def summary(self) -> str:
        """The fit in words and tables, with the regimes side by side."""
        # A notice says why the chains have not converged, in place of the note on a maximum.
        return Fit._framed(self.replace(converged=True), self.details())


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(0, float).astype(values.dtype)


def _log_mean(logs: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logs) - logs.dtype.type(np.log(len(logs)))


def _band(values: np.ndarray, level: float) -> np.ndarray:
    ordered = np.sort(values, 0)
    return ordered[np.round((len(values) - 1) * (1 + np.array([-level, level])) / 2).astype(int)]
