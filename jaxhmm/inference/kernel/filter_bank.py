"""A bank of cheap recursive filters, mixed by how well each has predicted: the kernel's prior.

The filters lie on the last axis of every array, and the regimes before them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxhmm.backend import deferred, platform, xla
from jaxhmm.backend.numerics import float_dtype, select
from jaxhmm.backend.sharding import on_each_device
from jaxhmm.core.parameters import Block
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
# Phases count down: a regime is entered at the filter's highest phase, and left from phase 0.
_PHASE = np.arange(PHASES.max())[:, None, None]
ENTRY, SPREAD = _PHASE == PHASES - 1, (_PHASE < PHASES) / PHASES

WEIGHT_KEPT = 0.999
INFORMATION_KEPT = 0.9995
PRIOR_INFORMATION = 0.5
# These two keep every transition possible, so that a filter recovers from anything.
JUMP = 1e-4 * (PHASES > 1)
PULL = 1e-6
MOST_REGIMES_IN_ONE_KERNEL = 5  # keeps each operation within `xla.KERNEL_FLOPS`
# On an accelerator, one launch takes so many rows if the filters' state fits in its registers.
FUSED_ROWS, MOST_FUSED_REGIMES = 8, 3


def first_transitions(regimes: int) -> Float[np.ndarray, "regimes regimes filters"]:
    return np.eye(regimes)[..., None] * (1 - RATE) + RATE / regimes


class FilterBank(Block):
    """What the filters have learned, and their distributions at the last row."""

    transitions: Float[Array, "regimes regimes filters"]  # off the diagonal, the phase ends
    information: Float[Array, "regimes regimes filters"]
    log_weights: Float[Array, " filters"]
    probs: Float[Array, "phases regimes filters"]
    last: Float[Array, " regimes"]  # the mixture's posterior at the last row
    average: Float[Array, " regimes"]  # a moving average of it

    @classmethod
    def start(cls, regimes: int) -> "FilterBank":
        first, uniform = first_transitions(regimes), np.full(regimes, 1 / regimes)
        arrays = first, 0 * first, 0 * RATE, SPREAD * uniform[:, None], uniform, uniform
        return cls(*(jnp.asarray(array, float_dtype()) for array in arrays))

    def restarted(self) -> "FilterBank":
        """For another series: it keeps what it has learned."""
        fresh = self.start(len(self.last))
        return self.replace(probs=fresh.probs, last=fresh.last, average=fresh.average)


Traces = Float[Array, "rows 3 regimes"]
"""The mixture's prior for each row, and `last` and `average` as they stood before that row."""


def run(
    bank: FilterBank, ratios: Float[Array, "rows regimes"], real: Bool[Array, " rows"], lags: int
) -> tuple[FilterBank, Traces]:
    """Absorb the `real` rows."""
    if len(ratios) == 1:
        return _row_by_row(lags, bank, ratios, real)
    return _scheduled(lags, bank, ratios, real)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scheduled(lags: int, *given: Any) -> tuple[FilterBank, Traces]:
    return _batched(lags, 0)(*given)


@_scheduled.defjvp
def _(lags: int, given: tuple, tangents: tuple) -> tuple:
    # The values are not `jvp`'s: under `vmap`, JAX needs them laid out as they are without `grad`.
    return _scheduled(lags, *given), jax.jvp(partial(_row_by_row, lags), given, tangents)[1]


def _batched(lags: int, axes: int) -> Callable:
    """For arguments that all have so many leading axes of series."""

    @jax.custom_batching.custom_vmap
    def call(bank: FilterBank, ratios: Array, real: Array) -> tuple[FilterBank, Traces]:
        like = jax.ShapeDtypeStruct((*real.shape, 3, ratios.shape[-1]), ratios.dtype)
        return deferred.call(_on_device, (lags, axes), (bank, ratios, real), (bank, like))

    @call.def_vmap
    def _(size: int, batched: list, *given: Any) -> tuple:
        each = jax.tree.map(
            lambda a, has: a if has else lax.broadcast(a, (size,)), [*given], batched
        )
        found = on_each_device(_batched(lags, axes + 1), each, [(size,)] * len(each))
        return found, jax.tree.map(lambda _: True, found)

    return call


def _on_device(options: tuple[int, int], given: tuple) -> tuple[FilterBank, Traces]:
    (lags, axes), accelerator = options, platform.is_accelerator()
    work: Callable = partial(_in_launches if accelerator else _row_by_row, lags)
    if not accelerator and given[1].shape[-1] <= MOST_REGIMES_IN_ONE_KERNEL:
        work = xla.one_kernel(work)
    for _ in range(axes):
        work = jax.vmap(work if accelerator else jax.custom_batching.sequential_vmap(work))
    return work(*given)


def _row_by_row(
    lags: int, bank: FilterBank, ratios: Array, real: Array
) -> tuple[FilterBank, Traces]:
    @jax.checkpoint
    def step(bank: FilterBank, item: tuple[Array, Array]) -> tuple[FilterBank, Array]:
        ratios, real = item
        filters, predicted = _Filters(bank.transitions, bank.information, bank.probs).step(ratios)
        prior, last = _mixed(predicted, bank.log_weights, ratios)
        log_weights = WEIGHT_KEPT * bank.log_weights + _log_densities(predicted, ratios)
        average = bank.average + (last - bank.average) / lags
        after = FilterBank(*filters[:2], _shifted(log_weights), filters.probs, last, average)
        return select(real, after, bank), jnp.stack([prior, bank.last, bank.average])

    return lax.scan(step, bank, (ratios, real))


def _in_launches(
    lags: int, bank: FilterBank, ratios: Array, real: Array
) -> tuple[FilterBank, Traces]:
    """For an accelerator. A filter that learns is not linear in its state, so its rows cannot be
    folded as the exact engine's are. They are fused instead; the rest is parallel in time."""
    filters = _Filters(bank.transitions, bank.information, bank.probs)
    if ratios.shape[1] <= MOST_FUSED_REGIMES:
        filters, predicted = _fused(filters, ratios, real)
    else:

        def step(filters: _Filters, item: tuple[Array, Array]) -> tuple[_Filters, Array]:
            after, predicted = filters.step(item[0])
            return select(item[1], after, filters), predicted

        filters, predicted = lax.scan(step, filters, (ratios, real))
    gains = _log_densities(predicted, ratios)
    log_weights = _discounted(WEIGHT_KEPT, bank.log_weights, _shifted(gains), real)
    prior, last = _mixed(predicted, _shifted(log_weights[:-1]), ratios)
    average = _discounted(1 - 1 / lags, bank.average, last / lags, real)
    last = jnp.concatenate([bank.last[None], last])
    after = (*filters[:2], _shifted(log_weights[-1]), filters.probs, last[real.sum()], average[-1])
    return FilterBank(*after), jnp.stack([prior, last[:-1], average[:-1]], 1)


def _discounted(kept: float, first: Array, added: Array, real: Array) -> Array:
    """`first`, and then x = kept x + added after each real row."""

    def compose(earlier: tuple, later: tuple) -> tuple:
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    factors = jnp.where(jnp.pad(real, (1, 0)), kept, 1).astype(added.dtype)[:, None]
    terms = jnp.concatenate([first[None], jnp.where(real[:, None], added, 0)])
    return lax.associative_scan(compose, (factors, terms))[1]


def _mixed(predicted: Array, log_weights: Array, ratios: Array) -> tuple[Array, Array]:
    """The mixture's distribution of a row's regime, before and after seeing the row."""
    prior = normalised(jnp.sum(predicted * jnp.exp(log_weights)[..., None, :], -1))
    return prior, normalised(prior * ratios)


def _log_densities(predicted: Array, ratios: Array) -> Float[Array, "... filters"]:
    return jnp.log(jnp.sum(predicted * ratios[..., None], -2))


def _shifted(logs: Float[Array, "... filters"]) -> Array:
    return logs - lax.stop_gradient(logs.max(-1, keepdims=True))


class _Filters(NamedTuple):
    """The filters without their mixture. `step` also takes what `_separated` gives."""

    transitions: Any
    information: Any
    probs: Any

    def step(self, ratios: Any) -> tuple["_Filters", Any]:
        """Absorb one row. Also returns each filter's distribution of its regime before that."""
        transitions, information, probs = self
        separate, regimes = isinstance(probs, np.ndarray) and probs.dtype == object, len(ratios)
        xp: Any = np if separate else jnp
        constant: Callable = _separated if separate else np.asarray
        exp: Callable = np.frompyfunc(jnp.exp, 1, 1) if separate else jnp.exp
        same = np.eye(regimes)[..., None]

        stay, flow = (transitions * same).sum(0), probs[0][:, None] * transitions
        # Not the flow less those who stay: a difference could round below zero.
        arriving = (flow * (1 - same)).sum(0)
        above = xp.concatenate([probs[1:], xp.zeros_like(probs[:1])])
        ahead = stay * probs + (1 - stay) * above + arriving * constant(1.0 * ENTRY)
        ahead = ahead * constant(1 - JUMP) + constant(JUMP * SPREAD / regimes)
        predicted = ahead.sum(0)
        update = ratios[:, None] / (predicted * ratios[:, None]).sum(0)

        # One online Newton step on the logs of the transitions, from those that this row suggests.
        seen = flow * update
        score = seen - seen.sum(1, keepdims=True) * transitions
        information = INFORMATION_KEPT * information + score**2
        moved = transitions * exp(
            score * constant(1.0 * LEARNS) / (information + PRIOR_INFORMATION)
        )
        moved = moved + constant(PULL * first_transitions(regimes))
        return _Filters(moved / moved.sum(1, keepdims=True), information, ahead * update), predicted


def _separated(array: Any) -> np.ndarray:
    """A NumPy array of objects, each an array over the filters. Arithmetic on it traces as purely
    elementwise operations, which XLA fuses however many follow one another."""
    found = np.empty((*array.shape[:-1], 1), object)
    for place in np.ndindex(array.shape[:-1]):
        found[(*place, 0)] = array[place]
    return found


def _fused(filters: _Filters, ratios: Array, real: Array) -> tuple[_Filters, Array]:
    """`step` over the rows, `FUSED_ROWS` of them in each launch."""
    rows, regimes = ratios.shape
    shapes = [(*array.shape[:-1], 1) for array in filters]

    def as_objects(entries: list[Array], shape: tuple[int, ...]) -> np.ndarray:
        return np.fromiter(entries, object, len(entries)).reshape(shape)

    @jax.jit
    def step(before: list, ratios: list, real: Array) -> tuple[list, list]:
        state = _Filters(*map(as_objects, before, shapes))
        after, predicted = state.step(as_objects(ratios, (regimes,)))
        return select(real, [list(each.flat) for each in after], before), list(predicted.flat)

    def launch(state: list, item: tuple[Array, Array]) -> tuple[list, Array]:
        found = []
        for row in range(FUSED_ROWS):
            state, predicted = step(state, list(item[0][row]), item[1][row])
            found += predicted
        state, found = lax.optimization_barrier((state, found))
        return state, jnp.stack(found)

    spare = (0, -rows % FUSED_ROWS)
    ratios = jnp.pad(ratios, (spare, (0, 0)), constant_values=1).reshape(-1, FUSED_ROWS, regimes)
    state = [list(_separated(array).flat) for array in filters]
    state, found = lax.scan(launch, state, (ratios, jnp.pad(real, spare).reshape(-1, FUSED_ROWS)))
    after = (jnp.stack(each).reshape(like.shape) for each, like in zip(state, filters, strict=True))
    return _Filters(*after), found.reshape(-1, regimes, len(BANK))[:rows]
