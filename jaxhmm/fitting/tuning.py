"""Minimise any loss over a model's parameters, inside their constraints."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.numerics import cast_floats, is_float_array, is_traced
from jaxhmm.backend.programs import Program
from jaxhmm.backend.progress import progress
from jaxhmm.core.coordinates import Coordinates
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import Block, check_count
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting import optimise
from jaxhmm.fitting.optimise import Descent
from jaxhmm.inputs.messages import InputError, Option

NOISY_RATE = 0.05
NEGLIGIBLE = 2.0**-10
LEVELS = ("mean", "intercept")
# The loop comes back to Python this many times, to move the bar and to hear Ctrl-C.
STRETCHES = 50


class Tuned(Block):
    """The result of `tune`.

    Args:
        model: The tuned model.
        loss: Its loss.
        losses: The loss before each step; NaN from the step at which a run failed.
        steps: The steps taken: fewer than were allowed, if the run converged or failed.
        converged: Whether the default L-BFGS stopped by itself.
        failed: Whether the loss or its gradient stopped being finite. `model` is then the last
            good one.
    """

    model: PyTree
    loss: Float[Array, ""]
    losses: Float[Array, " steps"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]


def tune(
    model: PyTree,
    loss: Callable[..., Array],
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    steps: int = 200,
    trainable: str | Iterable[str] | None = None,
    *,
    key: Array | None = None,
) -> Tuned:
    """Minimise any loss over a model's parameters, which stay inside their constraints.

    Args:
        model: A model, or any pytree that holds models and arrays.
        loss: `loss(model)` returns one number. With `key`, it is called as `loss(model, key)`.
        optimizer: Any of optax's. The default is L-BFGS or, with `key`, Adam at a rate that falls
            from 0.05 to 0.
        steps: The most steps. Each evaluates the loss and its gradient once.
        trainable: The paths of what may change, as in "chain" or "emission.ar[:, 0]". By default,
            every parameter.
        key: For a random loss: the key from which each step gets a new one.

    Returns:
        The tuned model, with the loss at each step.

    Examples:
        >>> y = np.array([1.0, 2.0, 6.0])
        >>> guess = jh.HMM(jh.MarkovChain([[1.0]]), jh.Gaussian([0.0], [1.0]))
        >>> tuned = jh.tune(guess, lambda model: -model.log_likelihood(y), trainable="emission")
        >>> round(float(tuned.model.emission.mean[0]), 2)
        3.0
    """
    steps = check_count("steps", steps)
    if not callable(loss):
        raise InputError(
            Option("loss"), " must be a function that takes the model and returns a number."
        )
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps | None):
        raise InputError(Option("optimizer"), " must be made by optax, as in `optax.adam(0.01)`.")
    coordinates = Coordinates.trainable(cast_floats(model), trainable)
    if not coordinates.held:
        raise InputError(
            "There is nothing to tune; name some parameters in ", Option("trainable"), "."
        )
    program = _traced(loss, coordinates.anchor, key)
    settings = (loss, optimizer, steps, key is not None)
    # Under `jit` even a new constant is traced.
    if is_traced((program.consts, coordinates, key, jnp.zeros(()))):
        loop = _Loop(*settings)
        return loop.finish(coordinates, loop.advance(coordinates, loop.begin(coordinates), key))
    loop = Program(program).reused(lambda: _Loop(*settings), *settings)
    run = loop.begin(coordinates)
    with progress("Tuning", steps) as report:
        for until in np.unique(np.linspace(1, steps + 1, STRETCHES).astype(np.int32)):
            run = loop.advance(coordinates, run, key, np.asarray(until))
            if run.failed or run.converged:
                break
            report(int(until) - 1)
    tuned = loop.finish(coordinates, run)
    if tuned.failed:
        warnings.warn(_why_failed(tuned), RuntimeWarning, stacklevel=2)
    return tuned


def _traced(loss: Callable[..., Array], model: Any, key: Array | None) -> Any:
    arrays, rest = eqx.partition(model, eqx.is_array)
    program, result = jax.make_jaxpr(
        lambda arrays, *key: loss(eqx.combine(arrays, rest), *key), return_shape=True
    )(arrays, *([] if key is None else [key]))
    if getattr(result, "shape", None) != () or not jnp.issubdtype(result.dtype, jnp.floating):
        raise InputError(
            Option("loss"),
            f" must return one real number, but returns {eqx.tree_pformat(result)}; "
            "take the sum or the mean.",
        )
    return program


def _why_failed(tuned: Tuned) -> str:
    if not np.isfinite(tuned.loss):
        return "The loss or its gradient is not finite at the start, so nothing was tuned."
    return (
        f"The loss or its gradient stopped being finite after {tuned.steps + 1} steps; "
        "the model is the last good one. A smaller learning rate may help."
    )


class _Loop:
    """The compiled parts of a run. The loss is evaluated once more than there are steps."""

    def __init__(self, loss: Callable[..., Array], optimizer: Any, steps: int, noisy: bool) -> None:
        self.loss, self.evaluations = loss, steps + 1
        self.ours, self.searches = optimizer is None, optimizer is None and not noisy
        if optimizer is None:
            rate = optax.cosine_decay_schedule(NOISY_RATE, steps)
            optimizer = optax.adam(rate) if noisy else optimise.lbfgs()
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optimizer.gradient_transformation()
        self.optimizer = optimizer
        # Each through a new function, so that JAX's caches never mix two loops up.
        self.begin = eqx.filter_jit(lambda *arguments: self._begin(*arguments))
        self.advance = eqx.filter_jit(lambda *arguments: self._advance(*arguments))
        self.finish = eqx.filter_jit(lambda *arguments: self._finish(*arguments))

    def _rescaled(self, coordinates: Coordinates, free: dict[str, Array], power: int) -> Any:
        units = _units(coordinates.anchor) if self.ours else {}
        return {name: value * units.get(name, 1.0) ** power for name, value in free.items()}

    def _model(self, coordinates: Coordinates, point: dict[str, Array]) -> Any:
        return coordinates.build(self._rescaled(coordinates, point, 1))

    def _begin(self, coordinates: Coordinates) -> Descent:
        start = self._rescaled(coordinates, coordinates.free(), -1)
        return optimise.begin(start, self.optimizer, self.evaluations)

    def _advance(
        self, coordinates: Coordinates, run: Descent, key: Array | None, until: Any = None
    ) -> Descent:
        def loss(point: dict[str, Array], *key: Array) -> Array:
            return self.loss(self._model(coordinates, point), *key)

        until = self.evaluations if until is None else until
        if not self.searches:
            return optimise.advance(loss, run, self.optimizer, until, key=key)

        def search(run: Descent) -> Descent:
            # The loss may have any unit, so the search ends at a gain far below its rounding.
            rounding = jnp.finfo(run.loss.dtype).eps * jnp.nan_to_num(jnp.abs(run.loss), posinf=0)
            return optimise.advance(
                loss, run, self.optimizer, run.steps + 1, tolerance=rounding * NEGLIGIBLE
            )

        return jax.lax.while_loop(
            lambda run: (run.steps < until) & ~run.converged & ~run.failed, search, run
        )

    def _finish(self, coordinates: Coordinates, run: Descent) -> Tuned:
        model = jax.tree.map(
            lambda node: node.refreshed() if isinstance(node, Block) else node,
            self._model(coordinates, run.point),
            is_leaf=lambda node: isinstance(node, Block),
        )
        settled = run.converged & (jnp.arange(len(run.losses)) >= run.steps)
        losses = jnp.where(settled, run.loss, run.losses)
        steps = jnp.maximum(run.steps - 1 - run.failed, 0)
        return Tuned(model, run.loss, losses[:-1], steps, run.converged, run.failed)


def _units(model: Any) -> dict[str, Array]:
    """The noise's scale, by the path of each level: in that unit, a step suits any data."""
    units = {}
    nodes = jax.tree.flatten_with_path(model, lambda node: isinstance(node, Emission | Model))[0]
    for path, node in nodes:
        prefix = jax.tree_util.keystr(path)
        if isinstance(node, Model) and not node.batch_shape:
            prefix, node = f"{prefix}.emission", getattr(node, "emission", None)
        noise = node.noise() if isinstance(node, Emission) else None
        for name in LEVELS:
            level: Any = getattr(node, name, None)
            if noise is not None and is_float_array(level):
                by_channel = level.ndim > 1 and level.shape[-1] == len(noise)
                units[f"{prefix}.{name}".removeprefix(".")] = noise if by_channel else noise.max()
    return units
