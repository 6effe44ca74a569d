"""Minimise any loss over a model's parameters, inside their constraints."""

import abc
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxhmm.backend.cache.filtered import FilteredJit
from jaxhmm.backend.numerics import cast_floats, is_float_array, is_traced
from jaxhmm.backend.programs import Program
from jaxhmm.backend.progress import progress
from jaxhmm.core.coordinates import Coordinates, Entries, Free, Point, refreshed
from jaxhmm.core.model import Model
from jaxhmm.core.parameters import Block, check_count
from jaxhmm.core.paths import Masks
from jaxhmm.emissions.base import Emission
from jaxhmm.fitting import descent
from jaxhmm.fitting.descent import Descent
from jaxhmm.fitting.problem import Evaluation, ModelProblem, Start
from jaxhmm.fitting.search import optimiser
from jaxhmm.fitting.search.optimiser import Run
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
    model = cast_floats(model)
    coordinates = Coordinates.moving(model, trainable)
    if not coordinates.items:
        raise InputError(
            "There is nothing to tune; name some parameters in ", Option("trainable"), "."
        )
    program, held = _traced(loss, model, key), coordinates.entries.held
    moving = tuple((path, mask.shape, mask.tobytes()) for path, mask in held.items())

    def new_loop() -> _Loop:
        kind = _QuasiNewton if optimizer is None and key is None else _Optax
        return kind(loss, held, optimizer, steps)

    # Under `jit` even a new constant is traced.
    if is_traced((program.consts, model, key, jnp.zeros(()))):
        loop = new_loop()
        return loop.finish(model, loop.advance(model, loop.begin(model), key, steps + 1)[0])
    loop = Program(program).reused(new_loop, loss, optimizer, steps, key is not None, moving)
    run = loop.begin(model)
    with progress("Tuning", steps) as report:
        for until in np.unique(np.linspace(1, steps + 1, STRETCHES).astype(np.int32)):
            run, is_over = loop.advance(model, run, key, np.asarray(until))
            if is_over:
                break
            report(int(until) - 1)
    tuned = loop.finish(model, run)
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


class _Loop(abc.ABC):
    """The compiled parts of a run. The loss is evaluated once more than there are steps."""

    def __init__(self, loss: Callable[..., Array], held: Masks, optimizer: Any, steps: int) -> None:
        self.loss, self.held, self.optimizer, self.steps = loss, held, optimizer, steps
        # Each through a new function, so that JAX's caches never mix two loops up.
        self.begin = FilteredJit(lambda model: self._begin(self._coordinates(model)))
        self.advance = FilteredJit(lambda model, *a: self._advance(self._coordinates(model), *a))
        self.finish = FilteredJit(lambda model, run: self._finish(self._coordinates(model), run))

    def _coordinates(self, model: Any) -> Coordinates:
        return Coordinates(model, Entries(self.held), paths=self.held)

    @abc.abstractmethod
    def _begin(self, coordinates: Coordinates) -> Any: ...

    @abc.abstractmethod
    def _advance(self, coordinates: Coordinates, run: Any, key: Any, until: Any) -> tuple[Any, Any]:
        """The run after step `until`, and whether it has ended by itself."""

    @abc.abstractmethod
    def _finish(self, coordinates: Coordinates, run: Any) -> Tuned: ...


class LossProblem(ModelProblem):
    """Minus a user's loss. Its points are in units of the noise."""

    kink_gain = np.inf  # the loss may have any unit

    def __init__(self, loss: Callable[..., Array], coordinates: Coordinates) -> None:
        self.loss, units = loss, _units(coordinates.anchor)
        self.unit = coordinates.flat({path: units.get(path, 1.0) for path in coordinates.items})
        super().__init__(coordinates, coordinates.flat(coordinates.free()) / self.unit)

    def model_at(self, point: Point) -> Any:
        return self.coordinates.build(point * self.unit)

    def evaluate(self, point: Point, start: Start | None = None) -> Evaluation:
        value, gradient = jax.value_and_grad(lambda point: -self.loss(self.model_at(point)))(point)
        return Evaluation(value.astype(point.dtype), gradient)

    def tolerance(self, value: Array) -> Array:
        return NEGLIGIBLE * jnp.finfo(value.dtype).eps * jnp.nan_to_num(jnp.abs(value), posinf=0)


class _QuasiNewton(_Loop):
    """The optimiser of every fit."""

    def _begin(self, coordinates: Coordinates) -> Run:
        problem = LossProblem(self.loss, coordinates)
        return Run.at(problem, problem.origin, self.steps + 1, jnp.zeros(0))

    def _advance(
        self, coordinates: Coordinates, run: Run, key: None, until: Any
    ) -> tuple[Run, Any]:
        step = functools.partial(optimiser.step, LossProblem(self.loss, coordinates))
        run = jax.lax.while_loop(lambda run: run.is_going & (run.steps < until), step, run)
        return run, ~run.is_going

    def _finish(self, coordinates: Coordinates, run: Run) -> Tuned:
        model = refreshed(LossProblem(self.loss, coordinates).model_at(run.best.point))
        converged, failed = run.phase == optimiser.CONVERGED, run.phase == optimiser.FAILED
        loss = -run.history[run.steps - 1]
        losses = jnp.where(jnp.arange(self.steps) < run.steps, -run.history[:-1], loss)
        losses = jnp.where(failed, jnp.nan, losses)
        return Tuned(model, loss, losses, run.steps - 1, converged, failed)


class _Optax(_Loop):
    """A user's optimiser or, for a random loss, Adam in units of the noise."""

    def _stepper(self) -> optax.GradientTransformation:
        if self.optimizer is None:
            return optax.adam(optax.cosine_decay_schedule(NOISY_RATE, self.steps))
        if isinstance(self.optimizer, optax.MultiSteps):
            return self.optimizer.gradient_transformation()
        return self.optimizer

    def _rescaled(self, coordinates: Coordinates, free: Free, power: int) -> Free:
        units = _units(coordinates.anchor) if self.optimizer is None else {}
        return {path: value * units.get(path, 1.0) ** power for path, value in free.items()}

    def _model(self, coordinates: Coordinates, point: Free) -> Any:
        return coordinates.assembled(self._rescaled(coordinates, point, 1))

    def _begin(self, coordinates: Coordinates) -> Descent:
        start = self._rescaled(coordinates, coordinates.free(), -1)
        return descent.begin(start, self._stepper(), self.steps + 1)

    def _advance(
        self, coordinates: Coordinates, run: Descent, key: Array | None, until: Any
    ) -> tuple[Descent, Any]:
        def loss(point: Free, *key: Array) -> Array:
            return self.loss(self._model(coordinates, point), *key)

        run = descent.advance(loss, run, self._stepper(), until, key)
        return run, run.failed

    def _finish(self, coordinates: Coordinates, run: Descent) -> Tuned:
        model = refreshed(self._model(coordinates, run.point))
        steps = jnp.maximum(run.steps - 1 - run.failed, 0)
        return Tuned(model, run.loss, run.losses[:-1], steps, jnp.zeros((), bool), run.failed)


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
