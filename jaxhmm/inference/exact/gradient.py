"""The gradient, by Fisher's identity: the mean of the score given the regimes."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxhmm.backend import platform, xla
from jaxhmm.backend.numerics import log_sum_exp
from jaxhmm.chains.graphs import Paths
from jaxhmm.inference.exact.forward_backward.evidence import Trellis, log_table_of
from jaxhmm.inference.exact.forward_backward.outputs import bounded_exp
from jaxhmm.inference.exact.forward_backward.solve import Request, infer


def expectations(request: Request, problem: Trellis, *more: str) -> dict[str, Any]:
    """What the gradient and EM need: `total`, `weights`, `first`, and `counts` or `pairs`."""
    transitions = "counts" if problem.rows.covariates is None else "pairs"
    return infer(request.of("total", "weights", "first", transitions, *more), problem)


@eqx.filter_custom_jvp
def log_likelihood(problem: Trellis, *, request: Request) -> Float[Array, ""]:
    return infer(request.of("total"), problem)["total"]


@log_likelihood.def_jvp
def _(primals: tuple, tangents: tuple, *, request: Request) -> tuple[Array, Array]:
    [problem], [change] = primals, tangents
    # Fisher's identity goes through logs, so it misses the derivative in a probability of 0.
    more = ["ahead"] * (change.prior is not None)
    if problem.chain.by_matrix and request.mixing != "dense":
        more += ["slopes"] * (change.chain.transition is not None)
    if sum(a.size for a in jax.tree.leaves(change.emission)) > problem.rows.y.size:
        # Such as a neural network: a gradient for each series would outweigh the weights.
        found = _with_prior_slopes(problem, expectations(request, problem, *more))
        return found["total"], eqx.filter_jvp(lambda p: _complete(p, found), primals, tangents)[1]
    structure: Any = jax.tree.structure(problem)
    changes = structure.flatten_up_to(change)
    moving = tuple(place for place, leaf in enumerate(changes) if leaf is not None)
    finish = _Gradient(moving, rows_move=bool(jax.tree.leaves((change.rows, change.history))))
    found = expectations(dataclasses.replace(request, finish=finish), problem, *more)
    pairs = zip(found["gradient"], moving, strict=True)
    slope = sum((jnp.sum(part * changes[place]) for part, place in pairs), jnp.zeros(()))
    return found["total"], slope


@dataclasses.dataclass(frozen=True)
class _Gradient:
    """One series' gradient in the `moving` leaves of its problem, from its `expectations`."""

    moving: tuple[int, ...]
    rows_move: bool

    def like(self, problem: Trellis) -> dict[str, Any]:
        leaves = jax.tree.leaves(problem)
        value = jax.ShapeDtypeStruct((), problem.log_prior.dtype)
        return {"total": value, "gradient": [leaves[place] for place in self.moving]}

    def __call__(self, problem: Trellis, found: dict[str, Array]) -> dict[str, Any]:
        leaves, structure = jax.tree.flatten(problem)
        found = _with_prior_slopes(problem, found)
        anchor = None if self.rows_move or _sums_cancel(problem) else problem.emission

        def complete(values: list[Array]) -> Array:
            moved = dict(enumerate(leaves)) | dict(zip(self.moving, values, strict=True))
            return _complete(jax.tree.unflatten(structure, moved.values()), found, anchor)

        gradient = jax.grad(complete)([leaves[place] for place in self.moving])
        # A series that failed must not spoil the gradient of a loss that leaves it out.
        gradient = [jnp.where(jnp.isfinite(found["total"]), part, 0) for part in gradient]
        return {"total": found["total"], "gradient": gradient}


def _sums_cancel(problem: Trellis) -> bool:
    """Whether float32 cannot hold the rows' scatter: a `root` stands where it cannot hold `cov`."""
    has_root = any(path.endswith("root") for path in problem.emission.traits.covariances)
    return has_root and problem.log_prior.dtype == jnp.float32


def _complete(problem: Trellis, found: dict[str, Array], anchor: Any = None) -> Float[Array, ""]:
    """The expected log-likelihood given the regimes. Only its derivatives are used. They are
    finite even where a weight of zero has met a log of -inf.

    An `anchor` is the emission, held still: its statistics may give the gradient faster than
    differentiating through the rows does.
    """
    window, weights = problem.emission.window(problem.rows, problem.history), found["weights"].T
    if anchor is not None and not platform.is_accelerator():
        window, weights = jax.tree.map(xla.laid_out, (window, weights))
    weights = jnp.where(window.usable, weights, 0)
    if anchor is None:
        emitted = problem.emission.estimator().weighted_sum(window, weights)
    else:
        statistics = anchor.estimator().statistics(window, weights)
        emitted = problem.emission.estimator().expected(statistics)
    return emitted + _chain_score(problem, found) + _score_at_zeros(problem, found)


def _with_prior_slopes(problem: Trellis, found: dict[str, Array]) -> dict[str, Array]:
    """Add the derivative of the log-likelihood in each of row 0's prior probabilities."""
    if "ahead" not in found:
        return found
    first = problem._replace(rows=jax.tree.map(lambda array: array[:1], problem.rows))
    graph = Paths(problem.chain.n_regimes, problem.emission.memory)
    logs = log_table_of(first, graph)[:, 0] + found["ahead"]
    return found | {"prior_slopes": bounded_exp(logs - log_sum_exp(logs + problem.log_prior))}


def _score_at_zeros(problem: Trellis, found: dict[str, Array]) -> Float[Array, ""]:
    """Its derivative is the log-likelihood's, from above, in each probability that is 0."""
    pairs: list = [(problem.prior, found["prior_slopes"])] if "prior_slopes" in found else []
    if "slopes" in found:
        transition = problem.chain.transition  # type: ignore[attr-defined]
        pairs.append((transition, _by_regime(found["slopes"], len(transition))))
    return sum((jnp.sum(jnp.where(p == 0, slopes, 0) * p) for p, slopes in pairs), jnp.zeros(()))


def _by_regime(table: Float[Array, "states regimes"], rows: int) -> Float[Array, "rows regimes"]:
    return table.reshape(rows, -1, table.shape[1]).sum(1)


def _chain_score(problem: Trellis, found: dict[str, Array]) -> Float[Array, ""]:
    """The chain's part, from one series' `expectations`."""
    if "pairs" in found:
        counts = jnp.moveaxis(found["pairs"][:-1], 0, -1)
        log_transitions = problem.chain.log_transitions(problem.rows.covariates[1:].T)
    else:
        log_transitions = problem.chain.log_transitions(None)
        counts = _by_regime(found["counts"], len(log_transitions))[..., None]
    return jnp.sum(counts * log_transitions) + jnp.sum(found["first"] * problem.log_prior)
