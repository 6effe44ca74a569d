"""A bank of cheap recursive filters, mixed by their record. It gives the kernel its prior.

Pilots lie on the last axis of every array, and regimes before them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import xla
from jaxhmm.backend.numerics import float_dtype, select
from jaxhmm.core.parameters import Block
from jaxhmm.inference.kernel.batching import one_by_one
from jaxhmm.inference.kernel.method import normalised


class FilterDesign(NamedTuple):
    rate: float  # at first, the regime is drawn afresh with this probability at each row
    learns: bool = False
    phases: int = 1  # a stay passes through so many phases, which makes its length regular


BANK = (
    *(FilterDesign(rate) for rate in (0.01, 0.03, 0.1, 0.3, 1.0)),
    FilterDesign(0.05, learns=True),
    FilterDesign(1.0, learns=True),
    FilterDesign(0.15, learns=True, phases=4),
    FilterDesign(0.6, learns=True, phases=8),
)
RATE, LEARNS, PHASES = map(np.array, zip(*BANK, strict=True))
# Phases count down: a regime is entered at the pilot's highest phase, and left from phase 0.
_PHASE = np.arange(PHASES.max())[:, None, None]
ENTRY, SPREAD = _PHASE == PHASES - 1, (_PHASE < PHASES) / PHASES

RECORD_KEPT = 0.999
INFORMATION_KEPT = 0.9995
PRIOR_INFORMATION = 0.5
# These two keep every move possible, so that a pilot recovers from anything.
JUMP = 1e-4 * (PHASES > 1)
PULL = 1e-6
MOST_REGIMES_IN_ONE_KERNEL = 5  # keeps each operation within `xla.KERNEL_FLOPS`


def first_moves(regimes: int) -> Float[np.ndarray, "regimes regimes pilots"]:
    return np.eye(regimes)[..., None] * (1 - RATE) + RATE / regimes


class Pilots(Block):
    """What the bank has learned, and where it thinks the series is."""

    moves: Float[Array, "regimes regimes pilots"]  # off the diagonal, the phase ends
    information: Float[Array, "regimes regimes pilots"]
    record: Float[Array, " pilots"]
    position: Float[Array, "phases regimes pilots"]
    last: Float[Array, " regimes"]  # the mixture's posterior at the last row
    average: Float[Array, " regimes"]  # a moving average of it

    @classmethod
    def start(cls, regimes: int) -> "Pilots":
        moves, uniform = first_moves(regimes), np.full(regimes, 1 / regimes)
        arrays = moves, 0 * moves, 0 * RATE, SPREAD * uniform[:, None], uniform, uniform
        return cls(*(jnp.asarray(array, float_dtype()) for array in arrays))

    def restarted(self) -> "Pilots":
        learned = {"moves": self.moves, "information": self.information, "record": self.record}
        return self.start(len(self.last)).replace(**learned)

    def step(
        self, ratios: Float[Array, " regimes"], lags: int
    ) -> tuple["Pilots", Float[Array, " regimes"]]:
        """Absorb one row. Also returns the mixture's law of that row's regime, before seeing it."""
        regimes = len(ratios)
        stay = jnp.sum(self.moves * np.eye(regimes)[..., None], 0)
        flow = self.position[0][:, None] * self.moves
        # Not the flow less those who stay: a difference could round below zero.
        arriving = jnp.sum(flow * (1 - np.eye(regimes))[..., None], 0)
        above = jnp.concatenate([self.position[1:], jnp.zeros_like(self.position[:1])])
        ahead = stay * self.position + (1 - stay) * above + ENTRY * arriving
        ahead = (1 - JUMP) * ahead + JUMP * SPREAD / regimes

        laws = ahead.sum(0)
        prior = normalised(jnp.sum(laws * jnp.exp(self.record), -1))
        density = jnp.sum(laws * ratios[:, None], 0)
        update = ratios[:, None] / density
        record = RECORD_KEPT * self.record + jnp.log(density)
        last = normalised(prior * ratios)
        after = Pilots(
            *self._learned(flow * update),
            record=record - jax.lax.stop_gradient(record.max()),
            position=ahead * update,
            last=last,
            average=self.average + (last - self.average) / lags,
        )
        return after, prior

    def _learned(self, seen: Float[Array, "regimes regimes pilots"]) -> tuple[Array, Array]:
        """One online Newton step on the logs of `moves`, from the moves that this row suggests."""
        score = seen - seen.sum(1, keepdims=True) * self.moves
        information = INFORMATION_KEPT * self.information + score**2
        moves = self.moves * jnp.exp(LEARNS * score / (information + PRIOR_INFORMATION))
        moves += PULL * first_moves(len(moves))
        return moves / moves.sum(1, keepdims=True), information


def fly(
    pilots: Pilots, ratios: Float[Array, "rows regimes"], real: Bool[Array, " rows"], lags: int
) -> tuple[Pilots, Float[Array, "rows 3 regimes"]]:
    """Absorb the `real` rows. Also returns the prior, `last` and `average` before each row."""

    @jax.checkpoint
    def advance(pilots: Pilots, item: tuple[Array, Array]) -> tuple[Pilots, Array]:
        after, prior = pilots.step(item[0], lags)
        return select(item[1], after, pilots), jnp.stack([prior, pilots.last, pilots.average])

    def loop(pilots: Pilots, ratios: Array, real: Array) -> tuple[Pilots, Array]:
        return jax.lax.scan(advance, pilots, (ratios, real))

    if len(ratios) == 1:
        return loop(pilots, ratios, real)
    small = ratios.shape[1] <= MOST_REGIMES_IN_ONE_KERNEL
    return one_by_one(loop, xla.one_kernel if small else None)(pilots, ratios, real)
