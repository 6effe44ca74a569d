"""A first system of each structure, from moments of the rows. All of it is on the host."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxhmm.fitting.hmm.fit import fit_hmm
from jaxhmm.fitting.prior import Prior
from jaxhmm.inputs.series import Rows
from jaxhmm.systems.base import System
from jaxhmm.systems.structures import (
    QUARTER,
    CommonFactor,
    DriftingRegression,
    FreeDynamics,
    TrendAndCycle,
)

STACKED = 3  # times the fewest rows that could show the whole state
RIDGE = 1e-6
STAYS = 0.1  # imaginary ones of each first regime, for each row


class FirstModel(NamedTuple):
    system: System
    transition: np.ndarray


def _transition(stays: np.ndarray) -> np.ndarray:
    count = len(stays)
    leaving = (1 - stays[:, None]) / max(count - 1, 1) * (1 - np.eye(count))
    return leaving + np.diag(1 - leaving.sum(1))


def _business_cycle(regimes: int) -> tuple[np.ndarray, np.ndarray]:
    """Growth in units of the noise, with a mean of 0, and transitions. The lowest is brief."""
    transition = _transition(np.linspace(0.85, 0.97, regimes))
    growth = np.linspace(0, 2, regimes)
    return growth - np.linalg.matrix_power(transition, 1000)[0] @ growth, transition


def _joined(series: list[Rows], role: str = "y") -> np.ndarray:
    return np.concatenate([getattr(rows, role) for rows in series]).astype(float)


def _units(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.nanstd(y, 0)
    return np.nanmean(y, 0), np.where(scale > 0, scale, 1)


def factor(
    series: list[Rows], regimes: int, order: int, error_order: int, quarterly: tuple[int, ...]
) -> FirstModel:
    """From the first principal component."""
    mean, scale = _units(y := _joined(series))
    standard, seen = np.nan_to_num((y - mean) / scale), (~np.isnan(y)).astype(float)
    values, vectors = np.linalg.eigh(standard.T @ standard / np.maximum(seen.T @ seen, 1))
    share = 0.8 * vectors[:, -1] * np.sqrt(values[-1])
    share = (share * np.copysign(1, share.sum())).clip(-0.9, 0.9)
    scale[list(quarterly)] /= np.linalg.norm(QUARTER)
    growth, transition = _business_cycle(regimes)
    system = CommonFactor(
        growth,
        loading=0.8 * share * scale,
        sd=np.sqrt(1 - share**2) * scale,
        mean=mean,
        ar=np.zeros(order) if order else None,
        error_ar=np.zeros((len(mean), error_order)) if error_order else None,
        quarterly=quarterly,
    )
    return FirstModel(system, transition)


def trend(series: list[Rows], regimes: int, order: int) -> FirstModel:
    """From the differences, with a cycle that is nearly a random walk."""
    seen = [np.flatnonzero(~np.isnan(rows.y[:, 0])) for rows in series]
    levels = [rows.y[at, 0].astype(float) for rows, at in zip(series, seen, strict=True)]
    changes, spans = (np.concatenate([np.diff(own) for own in each]) for each in (levels, seen))
    mean = changes.sum() / max(spans.sum(), 1)
    scale = _units(np.append((changes - mean * spans) / np.sqrt(spans), 0))[1]
    growth, transition = _business_cycle(regimes)
    ar = 0.9 * np.eye(order)[0] if order else None
    return FirstModel(TrendAndCycle(mean + 0.8 * scale * growth, 0.8 * scale, ar), transition)


def regression(series: list[Rows], regimes: int) -> FirstModel:
    """From least squares, with coefficients that add a little to each row's noise."""
    y = _joined(series)[:, 0]
    exog = np.zeros((len(y), 0)) if series[0].exog is None else _joined(series, "exog")
    whole = ~np.isnan(y + exog.sum(1))
    y, exog = y[whole], exog[whole]
    lacks_constant = not np.any((np.ptp(exog, axis=0) == 0) & (exog[0] != 0))
    exog = np.hstack([np.ones((len(y), int(lacks_constant))), exog])
    errors = y - exog @ np.linalg.lstsq(exog, y)[0]
    # Of their steps, since errors that drift are far larger than the noise.
    noise = _units(np.diff(errors))[1] / np.sqrt(2)
    sizes = np.sqrt(np.mean(exog**2, 0))
    steps = 0.1 * noise / np.sqrt(len(sizes)) / np.where(sizes > 0, sizes, 1)
    sd = noise * (np.geomspace(0.5, 1.3, regimes) if regimes > 1 else np.ones(1))
    return FirstModel(
        DriftingRegression(sd, steps, lacks_constant), _transition(np.full(regimes, 0.95))
    )


def free(series: list[Rows], regimes: int, size: int, key: Any) -> FirstModel:
    """The state from the directions that predict, and the regimes from an autoregressive HMM."""
    mean, scale = _units(_joined(series))
    each = [_filled((rows.y - mean) / scale) for rows in series]
    lags = math.ceil(size / len(mean))
    states = _predictive_states(each, size, STACKED * lags)
    probs, transition = _first_regimes(series, each, regimes, size, lags + 1, key)
    before = np.concatenate([np.c_[own[:-1], np.ones(len(own) - 1)] for own in states])
    after, weights = (np.concatenate([own[1:] for own in a]) for a in (states, probs))
    slopes, noise = [], []
    for own in (weights + 1 / len(weights)).T:
        slopes.append(_least_squares(before, after, own))
        errors = after - before @ slopes[-1]
        noise.append((own * errors.T) @ errors / own.sum())
    # Estimated states move only as the few channels do, and real ones need not.
    noise = np.array(noise) + (0.1 * np.trace(np.mean(noise, 0)) / size + RIDGE) * np.eye(size)
    state, y = np.concatenate(states), np.concatenate(each)
    loading = _least_squares(state, y, np.ones(len(y))).T
    unexplained = np.var(y - state @ loading.T, 0)
    unexplained += 0.2 * np.diag(loading @ noise.mean(0) @ loading.T) + RIDGE
    dynamics, shift = np.array(slopes)[:, :-1].swapaxes(1, 2), np.array(slopes)[:, -1]
    seen = scale[:, None] * loading, mean, scale * np.sqrt(unexplained)
    return FirstModel(FreeDynamics(dynamics, shift, noise, *seen), transition)


def _filled(y: np.ndarray) -> np.ndarray:
    """With gaps bridged by lines, which is good enough for a start."""
    rows, found = np.arange(len(y)), np.zeros(y.shape)
    for channel, seen in enumerate(~np.isnan(y.T)):
        if seen.any():
            found[:, channel] = np.interp(rows, rows[seen], y[seen, channel])
    return found


def _least_squares(inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gram = (weights * inputs.T) @ inputs
    gram += RIDGE * weights.sum() * np.eye(len(gram))
    return np.linalg.solve(gram, (weights * inputs.T) @ outputs)


def _stacked(y: np.ndarray, shifts: range) -> np.ndarray:
    return np.hstack([y[(np.arange(len(y)) + shift).clip(0, len(y) - 1)] for shift in shifts])


def _predictive_states(each: list[np.ndarray], size: int, lags: int) -> list[np.ndarray]:
    """The leading directions of what earlier rows say of this and later ones, of variance 1."""
    past = [_stacked(y, range(0, -lags, -1)) for y in each]
    inputs, future = np.concatenate(past), np.concatenate([_stacked(y, range(lags)) for y in each])
    slopes = _least_squares(inputs, future, np.ones(len(inputs)))
    _, sizes, axes = np.linalg.svd(inputs @ slopes, full_matrices=False)
    reading = slopes @ axes[:size].T * np.sqrt(len(inputs)) / (sizes[:size] + RIDGE * sizes[0])
    return [own @ reading for own in past]


def _first_regimes(
    series: list[Rows], each: list[np.ndarray], regimes: int, size: int, order: int, key: Any
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each row's probabilities, and the transitions."""
    if regimes == 1:
        return [np.ones((len(y), 1)) for y in each], np.ones((1, 1))
    axes = np.linalg.svd(np.concatenate(each), full_matrices=False)[2][:size]
    leading = [y @ axes.T for y in each]
    labels = None if series[0].labels is None else [rows.labels for rows in series]
    # Lags only approximate the state, and a regime of stray rows would mop up what they miss.
    prior = Prior(stickiness=STAYS * sum(map(len, each)))
    options = {"family": "gaussian", "labels": labels, "prior": prior, "key": key}
    model = fit_hmm(leading, regimes, order, **options).model
    probs = [np.asarray(found.probs, float) for found in model.smooth(leading, labels=labels)]
    transition = np.asarray(model.chain.transition, float) + 1e-3
    return probs, transition / transition.sum(1, keepdims=True)
