"""Whether a maximum is real, or a regime owes its likelihood to a few rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxhmm.fitting.hmm.collapse import FEWEST_REPEATS, collapse, has_floor, spike_widths
from jaxhmm.fitting.problem import COLLAPSED, SOUND, THIN, UNDEFINED, Iterate, Verdict
from jaxhmm.fitting.restrictions import EMISSION

SIGNIFICANT = 4  # standard errors


class Usage(NamedTuple):
    """What an E-step says of a model."""

    log_likelihood: Float[Array, ""]
    occupancy: Float[Array, " regimes"]  # each regime's expected number of usable rows
    stay: Float[Array, " regimes"]  # the share of its rows that the same regime follows
    n_values: Float[Array, "regimes channels"]  # that its rows have

    def persists(self) -> Bool[Array, " regimes"]:
        """Whether each regime follows itself more often than chance would have it."""
        rows, share = self.occupancy, self.occupancy / self.occupancy.sum()
        return (self.stay - share) * jnp.sqrt(rows) > SIGNIFICANT * jnp.sqrt(share * (1 - share))


class Marks(NamedTuple):
    """The runs of which a search remembers the highest score."""

    unsound: Any
    episode: Any  # whose only fault is a regime that holds one short episode, or lacks a channel


def spare_rows(strength: Any) -> Any:
    """A regime with fewer rows than this counts as unused."""
    return 3 * (strength + 1)


def spare(problem: Any, occupancy: Array) -> Bool[Array, " regimes"]:
    """The regimes that have little more than their imaginary rows."""
    return occupancy < spare_rows(problem.constants.given.strength.max())


def spikes(
    problem: Any, emission: Any, usage: Usage, constant: Array
) -> Float[Array, "regimes channels"]:
    """The width of each spike: a regime that does not last, of values that are all but equal.

    A repeated value becomes that once it has been shifted or rescaled by something that drifts.
    """
    scattered = ~usage.persists() & (usage.occupancy > FEWEST_REPEATS - 0.5) & (problem.regimes > 1)
    widths = spike_widths(emission, problem.constants.usual, problem.of_emission)
    return jnp.where(scattered[:, None] & ~constant, widths, 0)


def judge(problem: Any, found: Iterate) -> Verdict:
    given, usage = problem.constants.given, found.details
    rows, stay, several = usage.occupancy, usage.stay, problem.regimes > 1
    emission = problem.model_at(found.point).emission
    thin, narrow, constant, scarce = collapse(emission, rows, usage.n_values, problem.of_emission)
    # Beside a density, a constant regime has no bound on its likelihood. Unless the data's
    # resolution or atoms make the two comparable, only persistence shows that it is real.
    repeats = constant.any(1) & (rows > FEWEST_REPEATS - 0.5)
    comparable = given.comparable & has_floor(emission)
    collapsed = repeats & (constant & ~comparable).any(1) & ~usage.persists() & several
    collapsed |= spikes(problem, emission, usage, constant).any(1) & ~given.allows_spikes
    thin |= narrow & (stay < 0.5) & ~repeats & ~scarce.any(1)
    lacking = (thin.any() | scarce.any()) & ~given.allows_thin & several
    grade = jnp.where(collapsed.any(), COLLAPSED, jnp.where(lacking, THIN, SOUND))
    grade, score = jnp.where(jnp.isfinite(found.value), grade, UNDEFINED), found.value
    if problem.spec.prunes:
        # Hannan and Quinn's (1979) penalty, for the regimes in use.
        used, masks = jnp.sum(~spare(problem, rows)), problem.coordinates.independent(False)
        own = sum(mask.sum() for path, mask in masks.items() if path.startswith(EMISSION))
        score -= used * (own / len(rows) + used - 1) * jnp.log(jnp.log(rows.sum() + 3))
    episode = (grade == THIN) & jnp.all(~thin | ((stay > 0.5) & (rows > 2.5)))
    return Verdict(grade.astype(jnp.int32), score, jnp.stack(Marks(grade > SOUND, episode)))
