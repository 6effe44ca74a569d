"""One numbering of the regimes for all draws. The posterior is the same under any other."""

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhmm.core.paths import parameters_of
from jaxhmm.fitting.bayes.target import Target


def interchangeable(target: Target) -> Bool[np.ndarray, " regimes"]:
    """The regimes that no label, restriction or impossible transition tells apart."""
    model, same = (
        target.spec.plan.model(jax.device_get(target.constants.anchor)),
        np.arange(target.n_regimes),
    )
    if not target.spec.restrictions.treats_regimes_alike(model):
        return same < 0

    def zeros(order: np.ndarray) -> np.ndarray:
        found = parameters_of((model.chain.renumbered(order), model.emission.renumbered(order)))
        flags = (
            np.equal(a.value, 0 if a.constraint.is_probability else -np.inf) for a in found.values()
        )
        return np.hstack([each.ravel() for each in flags])

    # A swap and a rotation generate every order.
    orders = np.r_[same[:2][::-1], same[2:]], np.roll(same, 1)
    if zeros(same).any() and any((zeros(order) != zeros(same)).any() for order in orders):
        return same < 0
    labels = [batch.rows.labels for batch in target.sample.batches]
    return ~np.isin(
        same, [] if labels[0] is None else np.concatenate([np.ravel(a) for a in labels])
    )


def orders(
    overlaps: Float[np.ndarray, "draws regimes regimes"], free: Bool[np.ndarray, " regimes"]
) -> Int[np.ndarray, "draws regimes"]:
    """For each draw, its regime that pairs with each of the reference, so that most rows agree."""
    found, free = (
        np.tile(np.arange(len(free), dtype=np.int32), (len(overlaps), 1)),
        np.flatnonzero(free),
    )
    if len(free) < 2:
        return found
    overlaps = np.nan_to_num(overlaps[:, free[:, None], free])
    pairs = overlaps.argmax(2)
    if (clashes := (np.sort(pairs) != np.arange(len(free))).any(1)).any():
        from scipy.optimize import linear_sum_assignment

        pairs[clashes] = [linear_sum_assignment(a, maximize=True)[1] for a in overlaps[clashes]]
    found[:, free] = free[pairs]
    return found
