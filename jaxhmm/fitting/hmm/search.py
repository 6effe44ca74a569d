"""The search for one fit's maximum, as a function of arrays that can be compiled and mapped."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_tracing, matmul
from jaxhmm.core import status
from jaxhmm.core.unconstrained import Coordinates, parameters_of, with_parameters
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.fitting.hmm import degeneracy
from jaxhmm.fitting.hmm.em import Climber, Sample
from jaxhmm.fitting.hmm.estimates import Rules
from jaxhmm.fitting.hmm.multistart import Winner, restart
from jaxhmm.fitting.hmm.ordering import sorting_order
from jaxhmm.fitting.hmm.specification import Restrictions
from jaxhmm.fitting.hmm.standardise import CONTINUOUS, Frame, frame_of, noise_limits
from jaxhmm.inference.exact.forward_backward.solve import Mixing
from jaxhmm.inputs.series import Rows


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options of a fit that shape its compiled graph."""

    restrictions: Restrictions
    mixing: Mixing  # the model's `hint()`
    sort_by: str | None = None  # "level", "variance", "either", or None to keep the numbering
    whole_rows: bool = False  # whether rows that lack only some channels are ruled out

    def for_rows(self, model: Any, rows: Rows) -> "Recipe":
        emission, whole = model.emission, False
        if type(emission) in CONTINUOUS and rows.y.shape[-1] > 1 and not is_tracing():
            missing = np.isnan(rows.y)
            whole = not missing.any() or (missing == missing[..., :1]).all()
        return dataclasses.replace(self, whole_rows=bool(whole))


class Outcome(NamedTuple):
    model: Any
    log_likelihood: Array
    converged: Array
    fault: Array  # see `health`
    occupancy: Array
    n_params: Array
    n_rows: Array
    at_floor: Array  # (channels,) whether some regime's noise sits on its lower bound
    dependent: Array  # whether some channel is a combination of the others
    noise: Array | None  # (channels,) to check that the caller's precision resolves it
    gain: Array  # in log-likelihood over a single regime; NaN if that is not known
    trapped: Array  # whether this fit, or a start that climbed higher, has collapsed


class Setting(NamedTuple):
    """One fit's model and data in standard units."""

    model: Any
    climber: Climber
    frame: Frame


def set_up(recipe: Recipe, model: Any, rows: Rows, lengths: Array, standard: bool) -> Setting:
    """`standard` says that only the held entries of `model` are in the data's units."""
    held, shared = recipe.restrictions.masks(model)
    real = jnp.arange(rows.y.shape[1]) < lengths[:, None]
    frame, dead = frame_of(model, rows, real, held, shared)
    rows, converted = frame.rows(rows), frame.model(model)
    if standard:
        own, theirs = parameters_of(model), parameters_of(converted)
        values = {path: jnp.where(held[path], theirs[path].value, own[path].value) for path in held}
        converted = with_parameters(model, values)
    limits = noise_limits(rows.y, dead, getattr(model.emission, "cov", None) is not None)
    sample = Sample.of(rows, lengths, model.emission.blank_history())
    return Setting(
        converted, Climber(sample, Rules(held, shared, dead, *limits), recipe.mixing), frame
    )


def search(recipe: Recipe, model: Any, rows: Rows, lengths: Array, draws: Array | None) -> Outcome:
    """Fit (series, T, ...) rows: from `model`, or from restarts made of `draws`."""
    setting = set_up(recipe, model, rows, lengths, standard=draws is not None)
    climber = setting.climber
    if draws is None:
        start = _obeying(setting.model, climber.rules)
        point = climber.em(start) if climber.em_helps(start) else climber.unvisited(start)
        best, gain, trapped = Winner(
            climber.polish(point), jnp.asarray(jnp.nan), jnp.asarray(False)
        )
    else:
        best, gain, trapped = restart(setting.model, climber, draws)
    if recipe.sort_by is not None:
        order = sorting_order(best.model.emission, recipe.sort_by)
        best = best._replace(model=best.model.renumbered(order), occupancy=best.occupancy[order])

    rules, fitted = climber.rules, setting.frame.inverse().model(best.model)
    given, found = parameters_of(model), parameters_of(fitted)
    exact = {
        path: jnp.where(mask, given[path].value, found[path].value)
        for path, mask in rules.held.items()
    }
    fault = degeneracy.judge(best.model, best.occupancy, rules)
    fault = jnp.where(_out_of_range(fitted.emission, setting.frame), degeneracy.OUT_OF_RANGE, fault)
    sound = fault < (degeneracy.COLLAPSED if draws is None else degeneracy.FEW_ROWS)
    telltale = best.log_likelihood if type(model.emission) is Gaussian else None
    sound &= status.screen(rows, len(best.occupancy), model.emission.reads_log_table, telltale) == 0
    spread = degeneracy.spread_of(best.model.emission, rules)
    free = Coordinates.of(best.model, rules.held, rules.shared).independent()
    jacobian = setting.frame.log_jacobian(climber.sample.n_values)
    n_params = jnp.asarray(sum(mask.sum() for mask in free.values()), jnp.int32)
    n_rows = climber.sample.n_rows.astype(jnp.int32)
    sound &= n_rows >= 2 * len(best.occupancy)
    return Outcome(
        model=with_parameters(fitted, exact),
        log_likelihood=best.log_likelihood - jacobian,
        converged=best.converged & jnp.isfinite(best.log_likelihood) & sound,
        fault=fault,
        occupancy=best.occupancy,
        n_params=n_params,
        n_rows=n_rows,
        at_floor=rules.dead if spread is None else spread.at_floor.any(0),
        dependent=rules.ridged,
        noise=fitted.emission.noise(),
        gain=gain,
        trapped=trapped | degeneracy.is_trap(fault),
    )


def _out_of_range(emission: Any, frame: Frame) -> Any:
    """Whether rates or probabilities at regressors of zero are too extreme for float32."""
    if frame.y is not None or frame.exog is None:
        return False
    return jnp.abs(matmul(emission.exog, frame.exog.centre)).max() > 50


def _obeying(model: Any, rules: Rules) -> Any:
    """`model` with what the regimes share made equal."""
    if not rules.shared:
        return model
    coordinates = Coordinates.of(model, rules.held, rules.shared)
    return coordinates.build(coordinates.free())
