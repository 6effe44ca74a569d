"""A stand-in for the switching Gaussian process that NumPy fits in milliseconds.

Each size of the real model takes its own long compilation. The stand-in reads each state straight
off its row, as the guide does, which makes the classes an ordinary hidden Markov model.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxhmm.fitting.gp.rows import JoinedRows
from jaxhmm.fitting.gp.start import RIDGE, first_states, fit_line
from jaxhmm.inference.particle.features import features, make_basis

LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0)
WAVE_RIDGE = 0.1

States = Float[np.ndarray, "latent rows"]


def read_states(table: JoinedRows, classes: int, size: int, discriminant: bool) -> States:
    """The states that the channels point to, each channel weighted by its precision."""
    state = first_states(table, classes, size, discriminant)
    fitted, variance = fit_line(state, table.value, table.seen)
    value = np.where(table.seen, table.value, fitted) * table.weight()
    slope = value @ state.T / table.weight().sum()
    return np.linalg.solve((slope.T / variance) @ slope + np.eye(size), slope.T / variance) @ value


def designs(before: States, waves: int) -> list[Float[np.ndarray, "rows features"]]:
    """The features of each row's predecessor, at each length scale."""
    frequencies = np.random.default_rng(0).normal(size=(waves, len(before))).astype(np.float32)
    bases = [make_basis(frequencies, scale) for scale in LENGTH_SCALES[: None if waves else 1]]
    return [np.ascontiguousarray(features(basis, before.astype(np.float32)).T) for basis in bases]


class DynamicsFit(NamedTuple):
    """One class's ridge regression on one of the designs."""

    log_evidence: float  # up to a constant for each row
    design: int
    gram: Float[np.ndarray, "features features"]  # with the ridge
    weights: Float[np.ndarray, "features latent"]
    covariance: Float[np.ndarray, "latent latent"]

    def errors(self, state: States, designs: list, rows: Int[np.ndarray, " n"] | slice) -> States:
        return state[:, rows] - self.weights.T @ designs[self.design][rows].T

    def distances(self, errors: States) -> tuple[np.ndarray, float]:
        """The squared Mahalanobis distances, and the covariance's log determinant."""
        distances = np.sum(errors * (np.linalg.inv(self.covariance) @ errors), axis=0)
        return distances, np.linalg.slogdet(self.covariance)[1]


def sums(state: States, designs: list, rows: Int[np.ndarray, " n"] | slice) -> np.ndarray:
    """For each design, the products of the features and the state, stacked, over `rows`."""
    stacked = (
        np.column_stack([design[rows], state[:, rows].T.astype(float)]) for design in designs
    )
    return np.array([each.T @ each for each in stacked])


def regress(sums: np.ndarray, size: int, floor: float) -> DynamicsFit:
    """The fit of highest evidence. `floor` is added to each noise variance."""
    count = sums[0, 0, 0]
    ridge = np.where(np.arange(sums.shape[1] - size) <= size, RIDGE, WAVE_RIDGE)
    gram, cross = sums[:, :-size, :-size] + np.diag(ridge), sums[:, :-size, -size:]
    weights = np.linalg.solve(gram, cross)
    covariance = (sums[:, -size:, -size:] - cross.mT @ weights) / (count + 2) + floor * np.eye(size)
    cost = count * np.linalg.slogdet(covariance)[1]
    cost += size * (np.linalg.slogdet(gram)[1] - np.log(ridge).sum())
    best = int(cost.argmin())
    return DynamicsFit(-cost[best] / 2, best, gram[best], weights[best], covariance[best])
