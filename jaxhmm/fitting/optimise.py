"""The one optimiser loop: any optax optimiser, or L-BFGS with a backtracking line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import float_dtype, select

SUFFICIENT_DECREASE = 1e-4
SHORTEST_STEP = 1e-8


class Descent(NamedTuple):
    """Where a run stands. `point` is the last one that was accepted, and `loss` is its loss."""

    point: Any
    loss: Array
    losses: Array  # the loss of `point` after each step; NaN for steps not taken
    steps: Array
    converged: Array
    failed: Array  # the loss or its gradient was not finite, and no shorter step could be tried
    move: Any  # the next trial is point + size * move
    size: Array
    slope: Array
    memory: optax.OptState
    notes: Any = None  # what the loss returned beside its value at `point`


def begin(start: Any, optimizer: optax.GradientTransformation, steps: int) -> Descent:
    """A run of at most `steps` evaluations, about to try `start`."""
    dtype, no = float_dtype(), jnp.zeros((), bool)
    return Descent(
        point=start,
        loss=jnp.full((), jnp.inf, dtype),
        losses=jnp.full(steps, jnp.nan, dtype),
        steps=jnp.zeros((), jnp.int32),
        converged=no,
        failed=no,
        move=optax.tree.zeros_like(start),
        size=jnp.ones((), dtype),
        slope=jnp.zeros((), dtype),
        memory=optimizer.init(start),
    )


def advance(
    loss: Callable[..., Any],
    run: Descent,
    optimizer: optax.GradientTransformation,
    until: ArrayLike,
    *,
    key: Array | None = None,
    tolerance: ArrayLike | None = None,
) -> Descent:
    """Carry `run` on to step `until`. With `key`, call `loss(point, key)` with a new key a step.

    With `tolerance`, a step that does not lower the loss is shortened and tried again, and the
    run converges when the next step promises a smaller gain than `tolerance`.
    """
    stepper = optax.with_extra_args_support(optimizer)

    def step(run: Descent) -> Descent:
        extra = () if key is None else (jax.random.fold_in(key, run.steps),)

        def noted(point: Any) -> tuple[Array, Any]:
            found = loss(point, *extra)
            return (found, None) if run.notes is None else found

        def objective(point: Any) -> Array:
            return noted(point)[0]

        trial = optax.tree.add_scale(run.point, run.size, run.move)
        (value, notes), gradient = jax.value_and_grad(noted, has_aux=True)(trial)
        value = value.astype(run.loss.dtype)
        move, memory = stepper.update(
            gradient, run.memory, trial, value=value, grad=gradient, value_fn=objective
        )
        slope = jnp.asarray(optax.tree.vdot(gradient, move), run.slope.dtype)
        good = jnp.isfinite(value) & jnp.isfinite(slope)
        moved = run._replace(
            point=trial, loss=value, move=move, slope=slope, memory=memory, notes=notes
        )
        if tolerance is None:
            run = select(good, moved, run._replace(failed=~good))
        else:
            good &= value <= run.loss + SUFFICIENT_DECREASE * run.size * run.slope
            run = select(good, _aim(moved, gradient, optimizer, tolerance), _shorten(run))
        record = jnp.where(run.failed, jnp.nan, run.loss)
        return run._replace(losses=run.losses.at[run.steps].set(record), steps=run.steps + 1)

    def going(run: Descent) -> Array:
        return (run.steps < until) & ~run.converged & ~run.failed

    return jax.lax.while_loop(going, step, run)


def _aim(
    run: Descent, gradient: Any, optimizer: optax.GradientTransformation, tolerance: ArrayLike
) -> Descent:
    """Take the proposed move in full or, if it leads uphill, forget the curvature."""
    steepness = optax.tree.norm(gradient)
    scale = 1 / jnp.maximum(steepness, 1)
    afresh = run._replace(
        move=optax.tree.scale(-scale, gradient),
        slope=-scale * steepness**2,
        memory=optimizer.init(run.point),
    )
    run = select(run.slope < 0, run, afresh)
    return run._replace(size=jnp.ones_like(run.size), converged=-run.slope <= tolerance)


def _shorten(run: Descent) -> Descent:
    failed = ~jnp.isfinite(run.loss)
    # When no step gains anything, the point is a minimum to the precision of the loss.
    converged = (run.size < SHORTEST_STEP) & ~failed
    return run._replace(size=run.size / 4, converged=converged, failed=failed)


def minimise(
    loss: Callable[..., Any],
    start: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    key: Array | None = None,
    tolerance: ArrayLike | None = None,
    notes: Any = None,
) -> Descent:
    """Evaluate `loss` at most `steps` times, in one compiled loop.

    With `notes`, the loss returns a pair: its value, and a pytree like `notes`.
    """
    run = begin(start, optimizer, steps)._replace(notes=notes)
    return advance(loss, run, optimizer, steps, key=key, tolerance=tolerance)


def lbfgs(memory: int = 20) -> optax.GradientTransformation:
    """L-BFGS for `tolerance=`. optax's own line search would compile the loss a second time."""
    return optax.chain(optax.scale_by_lbfgs(memory), optax.scale(-1.0))
