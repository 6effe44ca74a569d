"""`fit_hmm`: read the options and the data, run the search, and say what it found."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend import threads, traces, xla
from jaxhmm.backend.numerics import (
    cast_floats,
    float_dtype,
    is_float_array,
    is_traced,
    is_tracing,
    map_in_batches,
    widest_floats,
)
from jaxhmm.core import compiled, dispatch
from jaxhmm.core.compiled import Plan
from jaxhmm.core.parameters import check_all, check_count
from jaxhmm.core.unconstrained import parameters_of
from jaxhmm.emissions import gaps
from jaxhmm.fitting.hmm import diagnosis, initialise, outliers, specification
from jaxhmm.fitting.hmm.report import HMMFit
from jaxhmm.fitting.hmm.search import Outcome, Recipe, search
from jaxhmm.fitting.hmm.specification import Restrictions, Shape
from jaxhmm.inference.exact.model import HMM
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Data, Names, Rows

# Separate fits run together until they fill about this many lanes.
LANES_TOGETHER = 32
FITS_A_CORE = 8
WAVE = 16
SMALL_FIT = 2**12  # values


def fit_hmm(
    y: Any,
    n_regimes: int | None = None,
    order: int | None = None,
    *,
    family: str | None = None,
    form: str | None = None,
    switching: Iterable[str] = ("level", "ar", "exog", "variance"),
    covariance: str | None = None,
    initial: str | None = None,
    exog: Any = None,
    covariates: Any = None,
    labels: Any = None,
    start: HMM | None = None,
    fixed: Iterable[str] | Mapping[str, Any] = (),
    n_starts: int | None = None,
    sort_by: str | None = None,
    pool: bool = True,
    key: Array | None = None,
    n_components: int | None = None,
    n_symbols: int | None = None,
) -> HMMFit:
    """Fit a Markov-switching model by maximum likelihood; see docs/fitting.md.

    An option left out comes from `start` or else has its default: 2 regimes (or as many as
    `labels` name), `order=0`, `family="gaussian"`, `form="intercept"`, `covariance="full"` and
    `initial="stationary"`. What is not `switching` is shared by the regimes. `fixed` names
    parameters that keep their value in `start`, or maps names to values. With `pool=False`, each
    series gets its own model.
    """
    options = {
        "n_regimes": n_regimes,
        "order": order,
        "family": family,
        "form": form,
        "covariance": covariance,
        "initial": initial,
        "n_components": n_components,
        "n_symbols": n_symbols,
    }
    options = {name: value for name, value in options.items() if value is not None}
    _check_options(options | ({} if sort_by is None else {"sort_by": sort_by}))
    if start is not None and not isinstance(start, HMM):
        advice = "; pass its `.model`" if hasattr(start, "model") else ""
        raise ValueError(f"`start` must be an HMM, not a {type(start).__name__}{advice}.")
    data = series.read(y, exog, covariates, labels, names=Names() if start is None else start.names)
    restrictions = Restrictions(_words(switching), _words(fixed))
    precision = float_dtype()

    with widest_floats():
        model = _from_options(options, data) if start is None else _from_start(start, options)
        if isinstance(fixed, Mapping):
            model = specification.with_values(model, dict(fixed))
        elif restrictions.fixed and start is None:
            raise ValueError(
                "`fixed` needs values: give a `start`, or a dictionary such as {'emission.sd': 1}."
            )
        plan, arrays = model.plan()
        dispatch.check_widths(data.parts[0], plan.sizes)
        rows, lengths = _grouped(data, pool)
        if plan.batch_shape not in ((), () if pool else lengths.shape[:1]):
            raise ValueError("A batch of starts needs `pool=False` and one series for each.")
        concrete = not is_tracing()
        if concrete and pool:
            diagnosis.check_data(data, model, restrictions)
        numbered = start is not None or labels is not None or not _symmetric(restrictions, model)
        if sort_by is not None and numbered:
            raise ValueError("`sort_by` would undo the numbering of `start`, `labels` or `fixed`.")
        recipe = Recipe(restrictions, model.hint(), None if numbered else sort_by or "either")
        draws = None if start is not None else _draws(model, rows, n_starts, key)

        def run(rows: Rows) -> Outcome:
            statics = (plan, recipe.for_rows(model, rows), pool, precision)

            def piece(own: list | None, rows: Rows, lengths: Array) -> Outcome:
                return _run(*statics, own or arrays, rows, lengths, draws)

            operands = (arrays if plan.batch_shape else None, rows, lengths)
            return threads.spread(piece, operands, len(lengths) // FITS_A_CORE)

        def score(outcome: Outcome, rows: Rows) -> Array:
            return _score(plan, pool, precision, outcome.model, rows, lengths)

        escaped = outliers.escape(run, score, rows, model.member(0).emission) if concrete else None
        outcome, rows, notices = escaped or (run(rows), rows, ())
        recipe = recipe.for_rows(model, rows)

    fitted = plan.model(outcome.model).replace(**data.names._asdict())
    if pool:
        rows, lengths = jax.tree.map(lambda array: array[0], (rows, lengths))
    if concrete:
        notices += diagnosis.review(outcome._replace(model=fitted), rows, start is None)
    kept = ("log_likelihood", "converged", "n_params", "n_rows", "occupancy", "fault")
    found = {name: getattr(outcome, name) for name in kept}
    return HMMFit(fitted, **found, rows=rows, lengths=lengths, recipe=recipe, notices=notices)


def _words(value: Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in specification.CHOICES:
            check_count(name, value, least=0 if name == "order" else 1)
        elif value not in specification.CHOICES[name]:
            choices = ", ".join(map(repr, specification.CHOICES[name]))
            raise ValueError(f"`{name}` is {value!r}, but must be one of {choices}.")


def _from_options(options: dict[str, Any], data: Data) -> HMM:
    first = data.parts[0]
    if "n_regimes" not in options:
        options["n_regimes"] = 2
        if data.names.regime_names is not None:
            options["n_regimes"] = max(2, len(data.names.regime_names))
        elif first.labels is not None:
            options["n_regimes"] = max(2, _count([part.labels for part in data.parts], "n_regimes"))
    if (names := data.names.regime_names) and len(names) != options["n_regimes"]:
        raise ValueError(
            f"`labels` name {len(names)} regime(s), but there are {options['n_regimes']}; "
            "to leave a regime unlabelled, use numbers as labels."
        )
    gaussian_options = options.keys() & {"family", "form", "covariance"} or options.get("order")
    if not gaussian_options and _is_binary([part.y for part in data.parts]):
        options["family"] = "categorical"  # Gaussian regimes could only collapse onto 0 and 1
    if options.get("family") == "categorical" and "n_symbols" not in options:
        options["n_symbols"] = _count([part.y for part in data.parts], "n_symbols")
    channels, exog, covariates = (0 if array is None else array.shape[-1] for array in first[:3])
    shape = Shape(**options, channels=channels, exog=exog, covariates=covariates)
    diagnosis.check_size(shape)
    with jax.ensure_compile_time_eval():
        return specification.blank_model(shape, float_dtype())


def _is_binary(arrays: list[Any]) -> bool:
    """Whether 0 and 1 both occur, and nothing else."""
    if is_traced(arrays):
        return False
    seen: set[float] = set()
    for y in map(np.asarray, arrays):
        for values in (y.flat[:16], y):  # nearly all data show it at once
            seen |= set(np.unique(values[values == values])[:3].tolist())
            if not seen <= {0, 1}:
                return False
    return len(seen) == 2


def _count(arrays: list[Any], option: str) -> int:
    """How many whole numbers from 0 are needed to hold these."""
    if is_traced(arrays):
        raise ValueError(f"Under `jit` or `vmap` the data cannot be read, so give `{option}`.")
    return 1 + int(max(np.max(a, initial=0, where=np.isfinite(a)) for a in map(np.asarray, arrays)))


def _from_start(start: HMM, options: dict[str, Any]) -> HMM:
    for name, value in specification.options_of(start.member(0)).items():
        if options.get(name, value) != value:
            raise ValueError(f"`{name}` is {options[name]!r}, but `start` has {value!r}.")
    chain, initial = start.chain, options.get("initial")
    if initial == "stationary" and chain.initial is not None:
        start = start.replace(chain=chain.replace(initial=None))
        check_all(start.member(0).chain)
    elif initial == "free" and chain.initial is None:
        even = jnp.full((*start.batch_shape, chain.n_regimes), 1 / chain.n_regimes)
        start = start.replace(chain=chain.replace(initial=even))
    return start


def _symmetric(restrictions: Restrictions, model: HMM) -> bool:
    """Whether the fixed values treat all regimes alike, so that they may be sorted."""
    if not restrictions.fixed:
        return True
    found = parameters_of(model)
    for path, mask in restrictions.masks(model)[0].items():
        values = np.where(mask, found[path].value, 0)
        if path.startswith("chain") or (mask != mask[:1]).any() or (values != values[:1]).any():
            return False
    return True


def _grouped(data: Data, pool: bool) -> tuple[Rows, np.ndarray]:
    """Rows of shape (fits, series, T, ...), and the series' true lengths."""
    length = max(part.y.shape[-2] for part in data.parts)
    if (data.is_list or data.parts[0].y.ndim == 2) and not is_traced(data.parts):
        # Every new length compiles for seconds, but every padded row is paid for at each step.
        step = 1 << max(length.bit_length() - (2 if length < 4096 else 4), 7)
        rows, lengths = series.stack(data.parts, -(-length // step) * step, float_dtype())
    else:
        rows, lengths = data.stacked()
    return jax.tree.map(lambda array: array[None] if pool else array[:, None], (rows, lengths))


def _draws(model: HMM, rows: Rows, n_starts: int | None, key: Array | None) -> Any:
    """The random numbers of each start, in waves. Starts that were asked for make one wave."""
    regimes = model.n_regimes
    if n_starts is not None:
        waves, size = 1, check_count("n_starts", n_starts)
    elif regimes == 1:
        waves, size = 1, 1
    else:
        # Short series have the most maxima, and the cheapest restarts.
        short = rows.y[0, ..., 0].size <= 1024
        waves, size = (2 if regimes == 2 else 4) * (3 if short else 1), WAVE
    shape = (waves, size, initialise.draws_needed(regimes))
    return _default_draws(shape) if key is None else jax.random.uniform(key, shape, jnp.float32)


@functools.cache
def _default_draws(shape: tuple[int, int, int]) -> np.ndarray:
    """Each wave is a Latin hypercube, so that it already covers each setting's range."""
    rng = np.random.default_rng(0)
    return (rng.random(shape).argsort(1) + rng.random(shape)) / shape[1]


def effort_for(rows: Rows) -> xla.Effort:
    """A small fit is over long before faster code would repay its compilation."""
    if rows.y.size <= SMALL_FIT:
        return xla.QUICK
    return xla.UNSPLIT if len(rows.y) > 1 or rows.y.shape[-1] <= 4 else xla.WIDE


@traces.kept(4, lambda *given: effort_for(given[5]))
def _run(
    plan: Plan,
    recipe: Recipe,
    pool: bool,
    precision: np.dtype,
    arrays: list,
    rows: Rows,
    lengths: Array,
    draws: Any,
) -> Outcome:
    arrays, rows = cast_floats(arrays), compiled.as_floats(rows)
    draws = None if draws is None else draws.astype(float_dtype())

    def one(own: list | None, rows: Rows, lengths: Array) -> Outcome:
        with gaps.ruled_out(recipe.whole_rows):
            outcome = search(
                recipe, plan.model(arrays if own is None else own), rows, lengths, draws
            )
        return outcome._replace(model=plan.arrays_of(outcome.model))

    items = (arrays if plan.batch_shape else None, rows, lengths)
    if pool:
        outcome = one(*jax.tree.map(lambda array: array[0], items))
    else:
        together = LANES_TOGETHER // (1 if draws is None else draws.shape[1])
        outcome = map_in_batches(lambda item: one(*item), items, together)
    return jax.tree.map(lambda a: a.astype(precision) if is_float_array(a) else a, outcome)


@traces.kept(3, lambda *given: effort_for(given[4]))
def _score(
    plan: Plan, pool: bool, precision: np.dtype, arrays: list, rows: Rows, lengths: Array
) -> Array:
    """Each fit's log-likelihood of its rows."""

    def one(arrays: list, rows: Rows, length: Array) -> Array:
        engine: Any = plan.engine(arrays)
        return engine.log_likelihood(engine.init(), rows, length)

    each = jax.vmap(jax.vmap(one, (None, 0, 0)), (None if pool else 0, 0, 0))
    values = each(arrays, compiled.as_floats(rows), lengths).sum(1)
    return (values[0] if pool else values).astype(precision)
