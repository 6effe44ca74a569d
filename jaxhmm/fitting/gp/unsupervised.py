"""Labels for rows that have none: a first guess, which the model's own smoother then refines."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxhmm.backend.numerics import is_traced
from jaxhmm.backend.progress import progress
from jaxhmm.fitting.gp import clustering
from jaxhmm.fitting.gp.rows import CHUNK, FEWEST_ROWS, JoinedRows, Prepared
from jaxhmm.fitting.gp.search import Form
from jaxhmm.fitting.gp.start import eigh, first_states
from jaxhmm.fitting.gp.supervised import fit_form
from jaxhmm.inference.particle.features import AnyArray, library
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inputs.messages import InputError, Notice, Option

HMM_STARTS = 6
RELABELLINGS = 3
EARLY_ROUNDS = 2
# The labels have settled when no larger share of them changes in a pass.
SETTLED = 0.05
CHUNKS_AT_ONCE = 8

Labels = Int[AnyArray, " rows"]


def find_labels(
    prepared: Prepared, classes: int | None, form: Form, ordinal: bool, key: Array
) -> tuple[Prepared, Bool[AnyArray, ""], tuple[tuple[int, float], ...]]:
    """The labelled rows, whether the labels settled, and the score of each number of classes."""
    table, notices = prepared.table, prepared.notices
    scores: dict[int, float] = {}
    if traced := is_traced((table, key)):
        assert classes is not None
        table = jax.tree.map(jnp.asarray, table)
        labels = _hmm_labels(table, classes, form.latent_dim, key)
    else:
        _check_rows(table, classes or 1, form.latent_dim)
        with progress("Finding the classes"):
            labels, scores = clustering.cluster(table, form, classes, key)
        if classes is None:
            classes = max(scores, key=scores.__getitem__)
            if classes == clustering.MOST_CLASSES:
                text = f"No more than {classes} classes are looked for; for more, give "
                notices += (Notice("max_regimes", text, Option("n_regimes"), "."),)
    xp, present = library(table.value), table.weight() > 0
    labels, changed = xp.where(present, labels, -1).astype(np.int32), xp.zeros(())
    prepared = prepared._replace(table=table, classes=classes)
    for _ in range(RELABELLINGS * (classes > 1)):
        guessed = prepared._replace(table=table._replace(labels=labels))
        model = fit_form(guessed, form, key, ordinal=False, rounds=EARLY_ROUNDS)[0]
        before, labels = labels, xp.where(present, _smoothed(model, table, key), -1)
        changed = (labels != before).sum() / present.sum()
        if not traced and changed <= SETTLED:
            break
    labels = _renumbered(table._replace(labels=labels), classes, ordinal)
    if not traced and (unused := classes - len(set(labels.tolist()) - {-1})):
        text = f"{unused} of the classes have no rows; lower "
        notices += (Notice("unused_regime", text, Option("n_regimes"), "."),)
    best = max(scores.values(), default=0)
    counts = tuple((count, best - scores[count]) for count in sorted(scores))
    return (
        prepared.with_labels(labels, classes)._replace(notices=notices),
        changed <= SETTLED,
        counts,
    )


def _check_rows(table: JoinedRows, classes: int, size: int) -> None:
    needed, usable = classes * max(FEWEST_ROWS, 2 * size + 2), table.has_predecessor().sum()
    if usable < needed:
        raise InputError(
            f"Finding {classes} class(es) needs at least {needed} rows that follow another row, "
            "but ",
            Option("y"),
            f" has {usable}.",
        )


def _hmm_labels(table: JoinedRows, classes: int, size: int, key: Array) -> Labels:
    """A guess that can be traced: an HMM with one lag, on the principal components."""
    from jaxhmm.fitting.hmm.fit import fit_hmm  # slow to import, and seldom needed

    with jax.default_matmul_precision("highest"):
        state = first_states(table, classes, size, discriminant=False)
    # A blank in place of each series' first row keeps lags from reaching into the series before.
    state = jnp.where(table.follows & (table.weight() > 0), state, np.nan).T
    return (
        fit_hmm(state, classes, order=1, n_starts=HMM_STARTS, key=key).model.smooth(state).regimes
    )


def _smoothed(model: SwitchingGP, table: JoinedRows, key: Array) -> Labels:
    """Each row's smoothed class. Chunks run a few at a time, so that memory stays bounded."""
    xp, units = library(table.value), model.channels
    y = xp.asarray(units.centre) + xp.asarray(units.scale) * table.value.T
    # A series' first row is left blank, since it does not follow from the row before it.
    y, length = xp.where((table.seen & table.follows).T, y, np.nan), 4 * CHUNK
    size = min(CHUNKS_AT_ONCE, -(-len(y) // length))
    y = xp.pad(y, [(0, -len(y) % (size * length)), (0, 0)], constant_values=np.nan)
    batches, model = y.reshape(-1, size, length, y.shape[1]), model.replace(novelty=None)

    def regimes(batch: Array) -> Array:
        return model.smooth(batch, key=key).regimes

    found = np.array(list(map(regimes, batches))) if xp is np else jax.lax.map(regimes, batches)
    return found.ravel()[: len(table.labels)]


def _count_pairs(table: JoinedRows, classes: int, lag: Int[Array, ""] | int) -> Array:
    """How often each class comes `lag` rows after each."""
    xp = library(table.labels)
    member, series = table.labels == xp.arange(classes)[:, None], xp.cumsum(~table.follows)
    same = (series == xp.roll(series, lag)) & (xp.arange(len(series)) >= lag)
    return (xp.roll(member, lag, axis=1) * 1.0) @ (member & same).T


def _renumbered(table: JoinedRows, classes: int, ordinal: bool) -> Labels:
    """Sort classes by the first channel's level or, if ordinal, so that switches are short."""
    xp = library(table.value)
    member = table.labels == xp.arange(classes)[:, None]
    first = table.value[table.seen.any(axis=1).argmax()]
    position = (member * first).sum(axis=1) / member.sum(axis=1).clip(1)
    if ordinal and classes > 2:
        # Over half a run, so that a brief mistake at a switch does not pass for a neighbour.
        pairs = _count_pairs(table, classes, 1)
        half_run = (pairs.sum() // (2 * (pairs.sum() - pairs.trace()) + 1)).astype(np.int32)
        pairs = _count_pairs(table, classes, xp.maximum(half_run, 1))
        links = (pairs + pairs.T) * (1 - xp.eye(classes)) + 0.01
        # The Laplacian's second eigenvector lays a path out in its order.
        along = eigh(xp.diag(links.sum(axis=1)) - links)[1][:, 1]
        position = xp.where((along * position).sum() < 0, -along, along)
    rank = xp.argsort(xp.argsort(position)).astype(np.int32)
    return xp.where(table.labels < 0, -1, rank[table.labels])
