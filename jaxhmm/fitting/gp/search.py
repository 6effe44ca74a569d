"""Choosing the model's form: by cross-validation of a stand-in, or from the channels' spectrum."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxhmm.fitting.gp import surrogate
from jaxhmm.fitting.gp.rows import JoinedRows, Prepared
from jaxhmm.fitting.gp.start import RIDGE, STATE_FLOOR, centred, first_states
from jaxhmm.fitting.validation import (
    HeldOutFilter,
    PieceScores,
    consecutive_folds,
    count_chain,
    ranked,
)

LATENT_SIZES = (2, 3, 4, 8, 16)
FREQUENCIES = 50
# Beyond this size, so few frequencies cannot cover the state's space.
LARGEST_CURVED = 4
LARGEST_UNLABELLED = 8
TEMPERINGS = (1.0, 0.3, 0.1)
SAMPLED_ROWS = 4096
UNEXPLAINED = 0.5
FOLDS = 4
# The filter restarts this often, so that a series of one class still tests it.
PIECE = 50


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


def _held_out(table: JoinedRows, classes: int, forms: list[Form]) -> np.ndarray:
    """Each row's log evidence from a fit to the other folds, for forms that share their states."""
    (size, _, discriminant), labels = forms[0][:3], table.pair_labels()
    folds = np.where(labels < 0, -1, consecutive_folds(labels + 1, FOLDS))
    found = np.zeros((len(forms), len(labels), classes))
    for fold in range(FOLDS):
        if discriminant or fold == 0:
            known = table._replace(labels=np.where(folds == fold, -1, table.labels))
            state = surrogate.read_states(known, classes, size, discriminant)
            before = np.roll(state, 1, axis=1)
            designs = [surrogate.designs(before * f.memory, f.n_features * f.memory) for f in forms]
            sums = [
                [
                    surrogate.sums(state, own, np.flatnonzero((labels == k) & (folds == part)))
                    for part in range(FOLDS)
                ]
                for own in designs
                for k in range(classes)
            ]
        asked = np.flatnonzero(folds == fold)
        for (number, k), parts in zip(np.ndindex(len(forms), classes), sums, strict=True):
            floor = STATE_FLOOR if forms[number].memory else RIDGE
            fit = surrogate.regress(np.sum(parts[:fold] + parts[fold + 1 :], 0), size, floor)
            distances, log_size = fit.distances(fit.errors(state, designs[number], asked))
            found[number, asked, k] = -(distances + log_size) / 2
    return found


def _in_pieces(array: np.ndarray, blank: float) -> np.ndarray:
    """Rows as (pieces, 1, length, ...), since all folds share one chain."""
    widths = [(0, -len(array) % PIECE)] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=blank).reshape(-1, 1, PIECE, *array.shape[1:])


def compare(
    prepared: Prepared, ordinal: bool, latent_dim: int | None, n_features: int | None
) -> dict[Form, PieceScores]:
    """Each candidate's score on held-out rows. Sizes that are given stay."""
    rows, classes = prepared.labelled(), prepared.classes
    counts, truth = rows.transition_counts(), _in_pieces(prepared.table.pair_labels(), -1)
    kinds = [False, True] if counts.sum() - counts.trace() >= 2 * classes else [False]
    filters = {
        counted: HeldOutFilter([count_chain(rows, ordinal, not counted, even=True)], truth)
        for counted in kinds
    }
    scores = {}
    candidates = _candidates(len(prepared.live()), latent_dim, n_features)
    for _, group in itertools.groupby(candidates, lambda f: (f.latent_dim, f.discriminant)):
        forms = list(group)
        for form, table in zip(forms, _held_out(prepared.table, classes, forms), strict=True):
            # The stand-in is too sure of itself beside the curved model, which needs no tempering.
            powers = TEMPERINGS[:1] if form.n_features and form.memory else TEMPERINGS
            for power, counted in itertools.product(powers, filters):
                score = filters[counted].score(_in_pieces(power * table, 0))
                scores[form._replace(counted=counted, tempering=power)] = score
    return scores


def choose(scores: dict[Form, PieceScores]) -> Form:
    """The first candidate whose score is within a standard error of the best."""
    every = list(scores.values())
    best = every[ranked(every)[0]]
    return next(form for form, score in scores.items() if not best.beats(score))


def _is_curvature(table: JoinedRows, axis: int) -> bool:
    """Whether this principal axis is mostly a function of those before it."""
    present = np.flatnonzero(table.weight())
    state = np.asarray(first_states(table, 1, axis, False))[
        :, present[:: 1 + len(present) // SAMPLED_ROWS]
    ]
    designs, (even, odd) = surrogate.designs(state[:-1], FREQUENCIES), (np.s_[::2], np.s_[1::2])
    fit = surrogate.regress(surrogate.sums(state[-1:], designs, even), 1, STATE_FLOOR)
    return bool(np.mean(fit.errors(state[-1:], designs, odd) ** 2) < UNEXPLAINED)


def form_without_labels(table: JoinedRows, latent_dim: int | None, n_features: int | None) -> Form:
    """With no labels to score, the latent size is where the channels' spectrum falls steeply."""
    if latent_dim is None:
        spectrum = np.linalg.eigvalsh(centred(table.value, table.weight())[1])[::-1]
        spectrum = spectrum[spectrum > STATE_FLOOR][: LARGEST_UNLABELLED + 1]
        falls = np.log(spectrum[1:-1] / spectrum[2:])
        # The first steep fall, since curvature adds weaker axes that are not the state's own.
        steep = np.flatnonzero(falls >= falls.max(initial=0) / 2)
        latent_dim = 2 + int(steep[0]) if len(steep) else min(2, len(spectrum))
        while 2 < latent_dim <= LARGEST_CURVED + 1 and _is_curvature(table, latent_dim):
            latent_dim -= 1
    if n_features is None:
        n_features = FREQUENCIES * (latent_dim <= LARGEST_CURVED)
    return Form(int(latent_dim), int(n_features))
