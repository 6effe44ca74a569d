"""Whether a maximum is real, or a regime owes its likelihood to a few rows."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxhmm.fitting.hmm.collapse import collapse
from jaxhmm.fitting.hmm.search.em import Iterate
from jaxhmm.fitting.hmm.search.objective import Objective

SOUND, THIN, COLLAPSED, UNDEFINED = range(4)
"""Grades, best first. Likelihoods are compared only within one."""

FEWEST_REPEATS = 5  # fewer equal values may be a coincidence
SIGNIFICANT = 4  # standard errors


def persists(found: Iterate) -> Bool[Array, " regimes"]:
    """Whether each regime follows itself more often than chance would have it."""
    rows, share = found.occupancy, found.occupancy / found.occupancy.sum()
    return (found.stay - share) * jnp.sqrt(rows) > SIGNIFICANT * jnp.sqrt(share * (1 - share))


def judge(objective: Objective, found: Iterate) -> tuple[Int[Array, ""], Float[Array, ""], Array]:
    """The grade of a point, its score beside others, and whether its thin regimes are episodes."""
    given, rows, stay = objective.setting.given, found.occupancy, found.stay
    emission = objective.coordinates.build(found.point).emission
    thin, narrow, constant = collapse(emission, rows, objective.of_emission)
    # Beside a density, a constant regime has no bound on its likelihood. Unless the data's
    # resolution or atoms make the two comparable, only persistence shows that it is real.
    repeats = constant.any(1) & (rows > FEWEST_REPEATS - 0.5)
    collapsed = repeats & (constant & ~given.comparable).any(1) & ~persists(found) & (len(rows) > 1)
    thin = (thin | (narrow & (stay < 0.5) & ~repeats)) & ~given.allows_thin & (len(rows) > 1)
    grade = jnp.where(collapsed.any(), COLLAPSED, jnp.where(thin.any(), THIN, SOUND))
    grade, score = jnp.where(jnp.isfinite(found.value), grade, UNDEFINED), found.value
    if objective.spec.prunes:
        # Hannan and Quinn's (1979) penalty, for the regimes in use.
        used, masks = jnp.sum(~objective.spare(rows)), objective.coordinates.independent(False)
        own = sum(mask.sum() for path, mask in masks.items() if path.startswith("emission"))
        score -= used * (own / len(rows) + used - 1) * jnp.log(jnp.log(rows.sum() + 3))
    episodes = (grade == THIN) & jnp.all(~thin | ((stay > 0.5) & (rows > 2.5)))
    return grade.astype(jnp.int32), score, episodes
