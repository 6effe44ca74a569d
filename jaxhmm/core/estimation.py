"""What a fit asks of a chain or an emission: an estimator, whose default needs only the density.

A fit weights each block's rows by the regimes' probabilities. The estimator sums them up in its
`statistics`, and from those come EM's M-step (`maximise`), the gradient (`expected`) and the scale
of a quasi-Newton step (`precondition`). Paths and masks are relative to the block.
"""

import abc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxhmm.backend import linalg
from jaxhmm.backend.numerics import einsum
from jaxhmm.core.constraints import LOWEST_LOG, simplex
from jaxhmm.core.coordinates import Free, built, free_of
from jaxhmm.core.paths import Masks, Parameter, trainable, within
from jaxhmm.inputs.series import Names

if TYPE_CHECKING:
    from jaxhmm.core.conjugacy import Conjugate

# With more parameters in a regime, their information matrix costs more than it saves.
MOST_SCORES = 48
# A probability is on its boundary when the sample expects fewer events than this.
FEWEST_EVENTS = 1e-2
LONGEST_LOG_STEP = 4.0
# Far from the maximum, the outer product of scores makes a step much too short.
STEP_SIZES = np.array([0, 1 / 32, 1 / 4, 1, 4, 32, 1024])


class FitContext(NamedTuple):
    """What an estimate must respect. For an emission, the arrays have one value a channel."""

    held: Masks = {}  # noqa: RUF012
    shared: Masks = {}  # noqa: RUF012
    strength: Any = None  # the prior's imaginary rows in each regime; None if there is no prior
    stickiness: Any = None  # its imaginary stays
    floor: Any = None  # the least variance
    dead: Any = None  # whether a channel never varies, or is a combination of those before it

    def part(self, prefix: str, channels: Any = slice(None)) -> "FitContext":
        """The context of an inner block, which sees only some `channels`."""
        each = {
            name: value[channels]
            for name in ("strength", "floor", "dead")
            if np.ndim(value := getattr(self, name))
        }
        masks = {"held": within(self.held, prefix), "shared": within(self.shared, prefix)}
        return self._replace(**masks, **each)

    def is_held(self, path: str, like: Array) -> np.ndarray:
        return self.held.get(path, np.zeros(like.shape, bool))

    def is_shared(self, path: str, like: Array) -> np.ndarray:
        return self.shared.get(path, np.zeros(like.shape, bool))

    def pooled(self, path: str, sums: Array) -> Array:
        """`sums`, added up over the regimes for the entries of a parameter that they share."""
        if path not in self.shared:
            return sums
        return jnp.where(self.shared[path].reshape(sums.shape), sums.sum(0), sums)


UNRESTRICTED = FitContext()


class Weighted(NamedTuple):
    """The default statistics: the rows themselves, and their weights."""

    data: Any
    weights: Float[Array, "regimes ... rows"]


class SummaryLine(NamedTuple):
    """One row of a summary: the same entry of a parameter in each regime."""

    label: str
    path: str
    entry: tuple[int, ...] = ()  # its index, without the regime
    # To show a probability as log-odds: another entry's index, or True for its complement.
    against: tuple[int, ...] | bool = False


class Estimator(abc.ABC):
    """How `block` is estimated in `context`. It is no pytree, and costs nothing to make.

    Its `data` are a `Window` for an emission and `Transitions` for a chain, and its `weights` have
    the shape of `log_terms`.
    """

    def __init__(self, block: Any, context: FitContext) -> None:
        self.block, self.context = block, context

    @abc.abstractmethod
    def log_terms(self, data: Any) -> Float[Array, "regimes ... rows"]:
        """The logs whose weighted sum is the block's part of the expected log-likelihood."""

    @abc.abstractmethod
    def imaginary_weights(self, data: Any) -> Array:
        """The prior, as weights on `log_terms`."""

    def at(self, block: Any) -> Self:
        """The same estimator, of a block with other values."""
        return type(self)(block, self.context)

    def sum_over_rows(self, statistic: Callable[[Any, Array], Any], rows: Weighted) -> PyTree:
        """A statistic that adds up over weighted rows."""
        return statistic(*rows)

    @property
    def uses_em(self) -> bool:
        """Whether `maximise` moves the block."""
        return False

    def reference_entries(self) -> Masks:
        """The entries that are held by construction, since only differences from them count."""
        return {}

    def with_prior(self, data: Any, weights: Array) -> Weighted:
        """The rows, with the prior's imaginary ones among them."""
        if self.context.strength is not None:
            weights = weights + self.imaginary_weights(data)
        return Weighted(data, weights)

    def statistics(self, data: Any, weights: Array) -> PyTree:
        """All that the other methods need to know of weighted rows, and of the prior."""
        return self.with_prior(data, weights)

    def expected(self, statistics: Any) -> Float[Array, ""]:
        """The weighted log-density. Only its gradient is used, where `statistics` were taken."""
        return self.weighted_sum(*statistics)

    def weighted_sum(self, data: Any, weights: Array) -> Float[Array, ""]:
        """The sum of `log_terms`, in which a weight of zero cancels even a term of -inf."""

        def part(data: Any, weights: Array) -> Array:
            return jnp.sum(weights * jnp.where(weights > 0, self.log_terms(data), 0))

        return self.sum_over_rows(part, Weighted(data, weights))

    def log_prior(self, data: Any) -> Float[Array, ""]:
        """The log-density of the prior's imaginary rows."""
        return self.weighted_sum(data, self.imaginary_weights(data))

    def maximise(self, statistics: Any) -> Any:
        """EM's M-step. It need not be exact: the fit restores what is held, shared or bounded."""
        return self.block

    def precondition(self, statistics: Any, gradient: Free) -> Free:
        """`gradient` times roughly the inverse information that known regimes would give."""
        return scoring_step(self, statistics, gradient)

    def conjugate(self) -> "Conjugate | None":
        """The block given the regimes, if `fit_bayes` can draw from that; else NUTS runs."""
        return None

    def bounds(self) -> dict[str, tuple[Any, Any]]:
        """The least and the most that the free coordinates may be, by path."""
        found = trainable(self.block)
        values = {path: item.value for path, item in found.items()}
        return {
            path: item.constraint.among(within(values, path[: path.rfind(".") + 1])).bounds
            for path, item in found.items()
        }

    def on_boundary(self, occupancy: np.ndarray) -> Masks:
        """The estimates that have run to the edge of their set, so have no standard error."""
        found = {}
        for path, item in trainable(self.block).items():
            if item.constraint.is_probability and item.by_regime(len(occupancy)):
                probs = np.asarray(item.value, float)
                rare = probs if item.constraint is simplex else np.minimum(probs, 1 - probs)
                found[path] = (rare > 0) & ((rare.T * occupancy).T < FEWEST_EVENTS)
        return found


def summary_lines(block: Any, names: Names, regimes: int) -> Iterator[SummaryLine]:
    """The rows of a summary of any block. One that it holds may word its own."""
    if hasattr(block, "summary_lines"):
        yield from block.summary_lines(names)
        return
    found = trainable(block)
    worded = jax.tree.flatten_with_path(block, lambda node: hasattr(node, "summary_lines"))[0]
    for place, node in worded:
        path = jax.tree_util.keystr(place).removeprefix(".")
        if path in found:
            yield from lines_of(path, found[path], regimes)
        elif hasattr(node, "summary_lines"):
            inner = (
                line._replace(path=f"{path}.{line.path}") for line in node.summary_lines(names)
            )
            yield from (line for line in inner if line.path in found)


def lines_of(path: str, item: Parameter, regimes: int) -> Iterator[SummaryLine]:
    """One line for each entry of a regime's parameter, named by its path."""
    for index in np.ndindex(item.value.shape[item.by_regime(regimes) :]):
        yield SummaryLine(entry_name(path, index), path, index)


def scoring_step(estimator: Estimator, rows: Weighted, gradient: Free) -> Free:
    """A step of Berndt, Hall, Hall and Hausman's (1974) method, for each regime by itself."""
    block = estimator.block
    regimes, free = block.n_regimes, free_of(block)
    own = {path: item.by_regime(regimes) for path, item in trainable(block).items()}
    zero, unravel = ravel_pytree({p: 0 * (a[0] if own[p] else a) for p, a in free.items()})
    counts = rows.weights.reshape(regimes, -1).sum(1)
    shares = counts / (counts.sum() + 1e-30)
    if not 0 < len(zero) <= MOST_SCORES:
        return {path: slope / (counts.mean() + 1) for path, slope in gradient.items()}

    def information(data: Any, weights: Array) -> Array:
        # A regime's terms depend on its own parameters alone, so one tangent serves all.
        def terms(shift: Array) -> Array:
            moved = estimator.at(built(block, jax.tree.map(jnp.add, free, unravel(shift))))
            return jnp.where(weights > 0, moved.log_terms(data), 0).reshape(regimes, -1)

        scores = jax.vmap(lambda v: jax.jvp(terms, (zero,), (v,))[1], out_axes=1)
        each = scores(jnp.eye(len(zero)))
        return einsum("kit,kjt->kij", each * weights.reshape(regimes, 1, -1), each)

    matrix = estimator.sum_over_rows(information, rows)
    slopes = {p: g if own[p] else jnp.multiply.outer(shares, g) for p, g in gradient.items()}
    flat = jax.vmap(lambda slope: ravel_pytree(slope)[0])(slopes)
    steps = jax.vmap(unravel)(solve_information(matrix, flat[..., None], counts)[..., 0])
    return {p: a if own[p] else einsum("k,k...->...", shares, a) for p, a in steps.items()}


def solve_information(
    matrix: Float[Array, "regimes ... size size"], right: Array, counts: Float[Array, " regimes"]
) -> Array:
    """Solve with each regime's information, damped so that no units, rank or count can break it."""
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    a_row = diagonal.sum(0) / (counts.sum() + 1e-30)
    added = 64 * jnp.finfo(matrix.dtype).eps * diagonal + 1e-9 * a_row + (a_row == 0)
    # A regime with next to no rows gets the curvature of an average one.
    added += jnp.multiply.outer(jnp.exp(-4 * counts), a_row)
    return linalg.solve(matrix + added[..., None] * jnp.eye(matrix.shape[-1]), right)


def shares(counts: Array, old: Array, held: Any) -> Array:
    """Probabilities in proportion to `counts`. Zeros, held entries and unseen rows stay."""
    counts = counts + 1e-10 * old
    counts = jnp.maximum(counts, np.exp(LOWEST_LOG) * counts.sum(-1, keepdims=True))
    return simplex.constrain(jnp.log(counts), old, held)


def share_step(gradient: Array, counts: Array, probs: Array) -> Array:
    """`precondition` for probabilities along the last axis, given the `counts` of each outcome."""
    # The logarithmic mean of seen and expected makes the step EM's, however far apart they are.
    seen, expected = counts + 1e-12, probs * counts.sum(-1, keepdims=True) + 1e-12
    ratio = jnp.log(seen / expected)
    near = jnp.abs(ratio) < 1e-2
    return gradient / (jnp.where(near, seen, (seen - expected) / (ratio + near)) + 1e-9)


def entry_name(path: str, index: tuple[int, ...]) -> str:
    return f"{path}[{', '.join(map(str, index))}]" if index else path


def column_name(names: tuple[str, ...] | None, kind: str, number: int) -> str:
    return names[number] if names else f"{kind} {number}"


def weighted_estimate(estimator: Estimator, guess: Any, rows: Weighted) -> Any:
    """Maximise each regime's weighted log-density numerically, from the block or `guess`."""
    block, items = estimator.block, trainable(estimator.block)
    regimes = block.n_regimes
    apart = all(item.by_regime(regimes) for item in items.values())

    def values(free: Free) -> Float[Array, " regimes"]:
        def part(data: Any, weights: Array) -> Array:
            terms = jnp.where(weights > 0, estimator.at(built(block, free)).log_terms(data), 0)
            return jnp.sum((weights * terms).reshape(regimes, -1), 1)

        return estimator.sum_over_rows(part, rows)

    def best(candidates: Free) -> tuple[Free, Array]:
        found = jax.lax.map(values, candidates)
        found = jnp.where(jnp.isfinite(found), found, -jnp.inf)
        if not apart:  # a parameter that the regimes share makes them choose together
            total = found.sum(1)
            return {p: a[total.argmax()] for p, a in candidates.items()}, total.max() - total[0]
        picked = {path: a[found.argmax(0), np.arange(regimes)] for path, a in candidates.items()}
        return picked, jnp.sum(found.max(0) - found[0])

    def improve(carry: tuple[Free, Array, Array]) -> tuple[Free, Array, Array]:
        free, _, count = carry
        gradient = jax.grad(lambda free: values(free).sum())(free)
        candidates = {}
        for path, step in scoring_step(estimator.at(built(block, free)), rows, gradient).items():
            moves = jnp.nan_to_num(jnp.multiply.outer(STEP_SIZES, step)).astype(step.dtype)
            limit = LONGEST_LOG_STEP if items[path].constraint.is_logarithmic else np.inf
            candidates[path] = free[path] + moves.clip(-limit, limit)
        return *best(candidates), count + 1

    both = jax.tree.map(lambda *a: jnp.stack(a), free_of(block), free_of(guess))
    first = (best(both)[0], jnp.full((), jnp.inf, rows.weights.dtype), jnp.zeros((), jnp.int32))
    free = jax.lax.while_loop(lambda c: (c[1] > 0.5) & (c[2] < 40), improve, first)[0]
    return built(block, free)
