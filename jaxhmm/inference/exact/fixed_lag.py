"""A smoother for streams: each answer waits for a fixed number of later rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.backend.numerics import total
from jaxhmm.core.compiled import Sizes
from jaxhmm.core.distributions import Ask
from jaxhmm.core.engine import FORECAST_PATHS, Engine, Estimate, Length
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import Block, check_count, static
from jaxhmm.emissions.window import pushed
from jaxhmm.inference.exact.engine import ExactBelief, ExactEngine
from jaxhmm.inference.exact.forward_backward.semirings import LogSemiring
from jaxhmm.inputs.lag_gaps import Gaps
from jaxhmm.inputs.series import Rows


class LaggedBelief(Block):
    now: ExactBelief
    log_filtered: Float[Array, "lag states"]  # filtered, of the rows before, newest first
    covariates: Float[Array, "lag covariates"]  # those of the transitions out of these rows
    waiting: Array  # how many of them are real
    # With an autoregression: what the rows after them said of those transitions.
    evidence: Float[Array, "lag states regimes"] | None = None

    @property
    def in_gap(self) -> Any:
        return self.now.in_gap


class LaggedEngine(Engine):
    exact: ExactEngine
    lag: int = eqx.field(static=True)

    def init(self, key: Array) -> LaggedBelief:
        now = self.exact.init(key)
        log_filtered = jnp.zeros((self.lag, len(now.log_probs)))
        covariates = jnp.zeros((self.lag, self.exact.chain.n_covariates))
        return self.upgraded(LaggedBelief(now, log_filtered, covariates, jnp.zeros((), jnp.int32)))

    def for_gaps(self, gaps: Gaps) -> Self:
        return dataclasses.replace(self, exact=self.exact.for_gaps(gaps))

    def upgraded(self, belief: Any) -> Any:
        if not isinstance(belief, LaggedBelief) or belief.evidence is not None:
            return belief
        now = self.exact.upgraded(belief.now)
        shape = *belief.log_filtered.shape, self.exact.graph.regimes
        return belief.replace(now=now, evidence=None if now.unknown is None else jnp.zeros(shape))

    def step(self, belief: LaggedBelief, row: Rows) -> tuple[LaggedBelief, Estimate]:
        logs = LogSemiring(self.exact.graph)
        now, estimate, said = self.exact.step_with_evidence(belief.now, row)
        evidence = None if belief.evidence is None else pushed(belief.evidence, said)
        given = jnp.zeros(0) if row.covariates is None else row.covariates
        log_filtered = pushed(belief.log_filtered, belief.now.log_probs)
        covariates = pushed(belief.covariates, given)
        waiting = jnp.minimum(belief.waiting + belief.now.started, self.lag)

        def look_back(later: Array, item: tuple) -> tuple[Array, None]:
            transitions = self.exact.log_transitions(
                row._replace(covariates=item[1] if given.size else None)
            )
            transitions += 0 if item[3] is None else item[3][..., None]
            earlier = logs.look_back(later, item[0][:, None], transitions, False)
            return jnp.where(item[2], earlier, later), None

        items = (log_filtered, covariates, jnp.arange(self.lag) < waiting, evidence)
        smoothed = jax.lax.scan(look_back, now.log_probs[:, None], items)[0][:, 0]
        probs = logs.graph.to_regimes(jnp.exp(smoothed), total)
        after = LaggedBelief(now, log_filtered, covariates, waiting, evidence)
        return after, estimate._replace(probs=probs)

    def smooth(self, belief: LaggedBelief, rows: Rows, length: Length) -> tuple[Any, Estimate]:
        return None, self.exact.smooth(belief.now, rows, length)[1]

    def noise(self) -> Array | None:
        return self.exact.noise()

    def loses_rows(self, belief: LaggedBelief, rows: Rows, length: Length) -> Bool[Array, ""]:
        return self.exact.loses_rows(belief.now, rows, length)

    def moments(self, belief: LaggedBelief, future: Rows, key: Array) -> tuple[Array, Any, Any]:
        return self.exact.moments(belief.now, future, key)

    def with_gap(self, belief: LaggedBelief, gap: Rows) -> LaggedBelief:
        return belief.replace(now=self.exact.with_gap(belief.now, gap))

    def simulate(
        self,
        belief: LaggedBelief,
        future: Rows,
        key: Array,
        summarise: Callable[[Array], Any],
        count: int = FORECAST_PATHS,
    ) -> tuple[Array, Any]:
        return self.exact.simulate(belief.now, future, key, summarise, count)

    def ahead(self, belief: LaggedBelief, future: Rows, key: Array, ask: Ask) -> Any:
        return self.exact.ahead(belief.now, future, key, ask)

    def summed(self, belief: LaggedBelief, future: Rows, key: Array, ask: Ask) -> Any:
        return self.exact.summed(belief.now, future, key, ask)

    def summed_moments(self, belief: LaggedBelief, future: Rows, key: Array) -> tuple[Array, Array]:
        return self.exact.summed_moments(belief.now, future, key)

    def one_step(
        self, belief: LaggedBelief, rows: Rows, length: Length, key: Array, ask: Ask
    ) -> tuple[Estimate, Any]:
        return self.exact.one_step(belief.now, rows, length, key, ask)


class FixedLag(Model):
    """After row t, `step` and `filter` give the probabilities of row t - lag (at first, row 0).

    Args:
        model: An `HMM`.
        lag: How many later rows each answer waits for.
    """

    model: Any
    lag: int = static()

    def __check_init__(self) -> None:
        check_count("lag", self.lag, least=0)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.model.batch_shape

    def sizes(self) -> Sizes:
        return self.model.sizes()

    def hint(self) -> Any:
        return self.model.hint()

    def engine(self, hint: Any) -> LaggedEngine:
        return LaggedEngine(self.model.engine(hint), self.lag)
