"""The loop for any optax optimiser: so many steps, each taken as it is proposed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxhmm.backend.numerics import float_dtype, select


class Descent(NamedTuple):
    """Where a run stands. `point` is the last one whose loss was finite."""

    point: Any
    loss: Array
    losses: Array  # the loss of `point` after each step; NaN for steps not taken
    steps: Array
    failed: Array  # the loss or its gradient was not finite
    trial: Any  # the next point
    memory: optax.OptState


def begin(start: Any, optimizer: optax.GradientTransformation, steps: int) -> Descent:
    """A run of at most `steps` evaluations, about to try `start`."""
    return Descent(
        point=start,
        loss=jnp.full((), jnp.inf, float_dtype()),
        losses=jnp.full(steps, jnp.nan, float_dtype()),
        steps=jnp.zeros((), jnp.int32),
        failed=jnp.zeros((), bool),
        trial=start,
        memory=optimizer.init(start),
    )


def advance(
    loss: Callable[..., Any],
    run: Descent,
    optimizer: optax.GradientTransformation,
    until: ArrayLike,
    key: Array | None = None,
) -> Descent:
    """Carry `run` on to step `until`. With `key`, call `loss(point, key)` with a new key a step."""
    stepper = optax.with_extra_args_support(optimizer)

    def step(run: Descent) -> Descent:
        extra = () if key is None else (jax.random.fold_in(key, run.steps),)

        def objective(point: Any) -> Array:
            return loss(point, *extra)

        value, gradient = jax.value_and_grad(objective)(run.trial)
        value = value.astype(run.loss.dtype)
        move, memory = stepper.update(
            gradient, run.memory, run.trial, value=value, grad=gradient, value_fn=objective
        )
        good = jnp.isfinite(value + optax.tree.vdot(gradient, move))
        trial = optax.apply_updates(run.trial, move)
        moved = run._replace(point=run.trial, loss=value, trial=trial, memory=memory)
        run = select(good, moved, run._replace(failed=~good))
        record = jnp.where(run.failed, jnp.nan, run.loss)
        return run._replace(losses=run.losses.at[run.steps].set(record), steps=run.steps + 1)

    return jax.lax.while_loop(lambda run: (run.steps < until) & ~run.failed, step, run)


def minimise(
    loss: Callable[..., Any], start: Any, optimizer: optax.GradientTransformation, steps: int
) -> Descent:
    """Evaluate `loss` at most `steps` times, in one compiled loop."""
    return advance(loss, begin(start, optimizer, steps), optimizer, steps)
