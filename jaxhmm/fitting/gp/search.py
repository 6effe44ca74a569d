"""Choosing the model's form from the data, by cross-validation.

Each size of model would take its own long compilation. So the candidates are compared through a
stand-in that NumPy fits in milliseconds: it reads each state straight off its row, as the guide
does, which makes the classes an ordinary hidden Markov model. Only the winner is then trained.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxhmm.backend.numerics import is_traced
from jaxhmm.fitting.gp.start import RIDGE, STATE_FLOOR, Table, centred, first_states, fit_line
from jaxhmm.inference.particle.features import features, library, make_basis

LATENT_SIZES = (2, 3, 4, 8, 16)
FREQUENCIES = 50
# Beyond this size, so few frequencies cannot cover the state's space.
LARGEST_CURVED = 4
LARGEST_UNLABELLED = 8
LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0)
WAVE_RIDGE = 0.1
TEMPERINGS = (1.0, 0.3, 0.1)
FOLDS = 4
# The filter restarts this often, so that a series of one class still tests it.
STRETCH = 50
STAY = 0.98


class Form(NamedTuple):
    """A candidate. The defaults are the paper's."""

    latent_dim: int = 2
    n_features: int = FREQUENCIES
    discriminant: bool = False  # start from discriminants, not principal components
    memory: bool = True  # whether a state depends on the one before
    counted: bool = False  # a Markov chain counted from the labels, not Yule-Simon runs
    tempering: float = 1.0  # the power of each row's evidence between the classes

    def __str__(self) -> str:
        parts = [f"latent size {self.latent_dim}", f"{self.n_features} frequencies"]
        parts += ["discriminant start"] * self.discriminant + ["no memory"] * (not self.memory)
        parts += ["Markov chain"] * self.counted
        return ", ".join(parts + [f"tempering {self.tempering:g}"] * (self.tempering != 1))


def count_moves(table: Table, classes: int, lag: Any = 1) -> np.ndarray:
    """How often each class comes `lag` rows after each in the labels."""
    xp = library(table.labels)
    before, series = xp.roll(table.labels, lag), xp.cumsum(~table.follows)
    same = (series == xp.roll(series, lag)) & (xp.arange(len(series)) >= lag)
    known = same & (table.labels >= 0) & (before >= 0)
    pairs = xp.where(known, before * classes + table.labels, classes**2)
    size = {"length" if is_traced(pairs) else "minlength": classes**2 + 1}
    return xp.bincount(pairs, **size)[:-1].reshape(classes, classes)


def transition_from(counts: np.ndarray, ordinal: bool) -> np.ndarray:
    """The transition matrix, with one more move out of each class, spread over those allowed."""
    gaps = np.abs(np.arange(len(counts)) - np.arange(len(counts))[:, None])
    allowed = gaps <= (1 if ordinal else len(counts))
    counts = allowed * (counts + 1 / allowed.sum(axis=1, keepdims=True))
    return counts / counts.sum(axis=1, keepdims=True)


def _folds(labels: np.ndarray, classes: int) -> np.ndarray:
    """Cut each class's rows into consecutive parts: whole series, if there are several."""
    folds = np.full(len(labels), -1)
    for rows in (np.flatnonzero(labels == number) for number in range(classes)):
        folds[rows] = np.arange(len(rows)) * FOLDS // len(rows)
    return folds


def _read_states(table: Table, classes: int, size: int, discriminant: bool) -> np.ndarray:
    """The states that the channels point to, each weighted by its precision."""
    state = first_states(table, classes, size, discriminant)
    fitted, variance = fit_line(state, table.value, table.seen)
    value = np.where(table.seen, table.value, fitted) * table.weight()
    slope = value @ state.T / table.weight().sum()
    return np.linalg.solve((slope.T / variance) @ slope + np.eye(size), slope.T / variance) @ value


def _designs(state: np.ndarray, form: Form) -> list[np.ndarray]:
    """The features of each row's predecessor, at each length scale."""
    frequencies: Any = np.random.default_rng(0).normal(
        size=(form.n_features * form.memory, len(state))
    )
    before: Any = np.roll(state, 1, axis=1).astype(np.float32) * form.memory
    scales = LENGTH_SCALES if len(frequencies) else LENGTH_SCALES[:1]
    bases = [make_basis(frequencies.astype(np.float32), scale) for scale in scales]
    return [np.ascontiguousarray(features(basis, before).T) for basis in bases]


def _log_density(
    state: np.ndarray, designs: list, taught: np.ndarray, asked: np.ndarray, floor: float
) -> np.ndarray:
    """Regress one class's `taught` rows on the best design, and score the `asked` rows."""
    size, count, fits = len(state), len(taught), []
    for design in designs:
        inputs, targets = design[taught].astype(float).T, state[:, taught]
        ridge = np.where(np.arange(len(inputs)) <= size, RIDGE, WAVE_RIDGE)
        gram = inputs @ inputs.T + np.diag(ridge)
        weights = np.linalg.solve(gram, inputs @ targets.T)
        scatter = targets @ (targets - weights.T @ inputs).T
        covariance = scatter / (count + 2) + floor * np.eye(size)
        log_size = np.linalg.slogdet(covariance)[1]
        cost = count * log_size + size * np.linalg.slogdet(gram)[1]
        fits.append((cost, design, weights, covariance, log_size))
    _, design, weights, covariance, log_size = min(fits, key=lambda fit: fit[0])
    error = state[:, asked] - weights.T @ design[asked].T
    return -(np.sum(error * (np.linalg.inv(covariance) @ error), axis=0) + log_size) / 2


def _brier(log_evidence: np.ndarray, table: Table, transition: np.ndarray) -> np.ndarray:
    """Filter all stretches at once, and return the Brier score that each adds up."""
    classes, extra = len(transition), -len(log_evidence) % STRETCH
    log_evidence, labels, follows = (
        np.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, STRETCH, *x.shape[1:])
        for x in (log_evidence, table.movers() + 1, table.follows)
    )
    probs, total = np.full((len(labels), classes), 1 / classes), np.zeros(len(labels))
    for row in range(STRETCH):
        prior = np.where(follows[:, row, None], probs @ transition, 1)
        with np.errstate(divide="ignore"):
            log_probs = np.log(prior) + log_evidence[:, row]
        probs = np.exp(log_probs - np.logaddexp.reduce(log_probs, axis=1, keepdims=True))
        truth = labels[:, row, None] == 1 + np.arange(classes)
        total += truth.any(axis=1) * np.sum((probs - truth) ** 2, axis=1)
    return total


def _candidates(channels: int, latent_dim: int | None, n_features: int | None) -> list[Form]:
    """From the paper's form to the farthest from it."""
    sizes = [latent_dim] if latent_dim else sorted({min(size, channels) for size in LATENT_SIZES})
    forms = []
    for size, discriminant in itertools.product(sizes, (False, True)):
        curved = size <= LARGEST_CURVED and not discriminant
        for waves in [FREQUENCIES] * curved + [0] if n_features is None else [n_features]:
            forms.append(Form(size, waves, discriminant))
        forms.append(Form(size, n_features or 0, discriminant, memory=False))
    return forms


def compare(
    table: Table, classes: int, ordinal: bool, latent_dim: int | None, n_features: int | None
) -> dict[Form, np.ndarray]:
    """Each candidate's held-out Brier score, stretch by stretch. Sizes that are given stay."""
    movers = np.asarray(table.movers())
    folds = _folds(movers, classes)
    counts = count_moves(table, classes)
    chains = {False: transition_from(np.eye(classes) * STAY / (1 - STAY), ordinal)}
    if counts.sum() - counts.trace() >= 2 * classes:
        chains[True] = transition_from(counts, ordinal)
    scores = {}
    forms = _candidates(int(table.seen.any(axis=1).sum()), latent_dim, n_features)
    for (size, discriminant), group in itertools.groupby(
        forms, lambda f: (f.latent_dim, f.discriminant)
    ):
        log_evidence = {form: np.zeros((len(movers), classes)) for form in group}
        for fold in range(FOLDS):
            asked = np.flatnonzero(folds == fold)
            if discriminant or fold == 0:
                known: Any = np.where(folds == fold, -1, table.labels)
                state = _read_states(table._replace(labels=known), classes, size, discriminant)
                designs = {form: _designs(state, form) for form in log_evidence}
            for form, number in itertools.product(log_evidence, range(classes)):
                taught = np.flatnonzero((movers == number) & (folds != fold))
                floor = STATE_FLOOR if form.memory else RIDGE
                found = _log_density(state, designs[form], taught, asked, floor)
                log_evidence[form][asked, number] = found
        for form, table_of_logs in log_evidence.items():
            # The stand-in is too sure of itself beside the curved model, which needs no tempering.
            powers = TEMPERINGS[:1] if form.n_features and form.memory else TEMPERINGS
            for power, counted in itertools.product(powers, chains):
                score = _brier(power * table_of_logs, table, chains[counted])
                scores[form._replace(counted=counted, tempering=power)] = score
    return scores


def form_without_labels(table: Table, latent_dim: int | None, n_features: int | None) -> Form:
    """With no labels to score, the latent size is where the channels' spectrum falls steeply."""
    if latent_dim is None:
        spectrum = np.linalg.eigvalsh(centred(table.value, table.weight())[1])[::-1]
        spectrum = spectrum[spectrum > STATE_FLOOR][: LARGEST_UNLABELLED + 1]
        falls = np.log(spectrum[1:-1] / spectrum[2:])
        # The first steep fall, since curvature adds weaker axes that are not the state's own.
        steep = np.flatnonzero(falls >= falls.max(initial=0) / 2)
        latent_dim = 2 + int(steep[0]) if len(steep) else min(2, len(spectrum))
    if n_features is None:
        n_features = FREQUENCIES * (latent_dim <= LARGEST_CURVED)
    return Form(int(latent_dim), int(n_features))


def choose(scores: dict[Form, np.ndarray]) -> Form:
    """The first candidate whose score is within a standard error of the best."""
    best = min(scores.values(), key=np.sum)
    return next(
        form
        for form, score in scores.items()
        if np.sum(score - best) <= np.std(score - best) * np.sqrt(len(best))
    )
