"""`fit_gp`. With no labels, an autoregressive HMM supplies the first ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxhmm.backend.numerics import is_traced
from jaxhmm.fitting.gp import search
from jaxhmm.fitting.gp import supervised as labelled
from jaxhmm.fitting.gp.start import Table, first_states
from jaxhmm.fitting.gp.supervised import GPFit, Request
from jaxhmm.fitting.hmm.fit import fit_hmm
from jaxhmm.inference.particle.features import library
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Data

HMM_STARTS = 6
RELABELLINGS = 3
EARLY_ROUNDS = 2
# The labels have settled when no larger share of them changes in a pass.
SETTLED = 0.05


def fit_gp(
    y: Any,
    labels: Any = None,
    *,
    n_regimes: int | None = None,
    ordinal: bool = False,
    latent_dim: int | None = None,
    n_features: int | None = None,
    training: str = "batch",
    key: Array | None = None,
) -> GPFit:
    """Fit a `SwitchingGP` (Ajirak et al. 2024) to a series, a batch or a list of series.

    `labels` are each row's class, with -1 or a blank for unknown; with none, give `n_regimes`.
    `ordinal` allows moves between neighbouring classes only. `latent_dim` and `n_features` (the
    paper's J) are chosen from the data unless given; with both and `n_regimes`, the fit can be
    traced. `training="sequential"` learns by one pass of the online filter, as the paper does.
    """
    data = series.read(y, labels=labels)
    known = [part.labels for part in data.parts]
    some = labels is not None and (is_traced(known) or any(np.max(each) >= 0 for each in known))
    if training not in ("batch", "sequential"):
        raise ValueError(f'`training` must be "batch" or "sequential", not {training!r}.')
    key = jax.random.key(0) if key is None else key
    request = Request(n_regimes, ordinal, latent_dim, n_features, training == "sequential", key)
    return (labelled.fit_labelled_gp if some else _fit_unlabelled)(data, request)


def _fit_unlabelled(data: Data, request: Request) -> GPFit:
    n_regimes, ordinal, latent_dim, n_features, sequential, key = request
    if n_regimes is None:
        raise ValueError("No row has a label, so give `n_regimes`, the number of classes to find.")
    prepared = labelled.prepare(data, labelled.count_classes(data, n_regimes))
    table, classes = prepared.table, prepared.classes
    labelled.check_sizes(prepared, latent_dim, n_features)
    form = search.form_without_labels(table, latent_dim, n_features)

    def train(labels: Array, **options: Any) -> SwitchingGP:
        guessed = prepared._replace(table=table._replace(labels=labels))
        return labelled.fit_form(guessed, form, key, **options)[0]

    labels = _first_labels(table, classes, form.latent_dim, key)
    if is_traced(labels):
        table = jax.tree.map(jnp.asarray, table)
    xp = library(table.value)
    labels = before = xp.where(table.weight() > 0, xp.asarray(labels), -1)
    for _ in range(RELABELLINGS):
        model = train(labels, ordinal=False, rounds=EARLY_ROUNDS)
        before, labels = labels, _smooth(model, data, table, key)[0]
    changed = ((labels != before) * table.weight()).sum() / table.weight().sum()
    labels = _renumbered(table._replace(labels=labels), classes, ordinal)
    model = train(labels, ordinal=ordinal, sequential=sequential)
    notices = prepared.notices
    if not is_traced(labels) and (unused := classes - len(set(labels.tolist()) - {-1})):
        notices += (f"{unused} of the classes have no rows; lower `n_regimes`.",)
    total = _smooth(model, data, table, key)[1]
    model = model.replace(**data.names._asdict())
    return GPFit(model, total, jnp.asarray(changed <= SETTLED), notices=notices)


def _first_labels(table: Table, classes: int, size: int, key: Array) -> Int[Array, " rows"]:
    """The smoothed regimes of an HMM with one lag, on the principal components."""
    xp = library(table.value)
    usable = table._replace(labels=xp.zeros_like(table.labels)).movers() == 0
    needed = classes * max(labelled.FEWEST_ROWS, 2 * size + 2)
    if not is_traced(usable) and usable.sum() < needed:
        raise ValueError(
            f"Finding {classes} classes needs at least {needed} rows that follow another row, "
            f"but `y` has {usable.sum()}."
        )
    with jax.default_matmul_precision("highest"):
        state = first_states(table, classes, size, discriminant=False)
    # A blank in place of each series' first row keeps lags from reaching into the series before.
    state = xp.where(table.follows & (table.weight() > 0), state, np.nan).T
    hmm = fit_hmm(state, classes, order=1, n_starts=HMM_STARTS, key=key).model
    return hmm.smooth(state).regimes


def _smooth(model: SwitchingGP, data: Data, table: Table, key: Array) -> tuple[Array, Array]:
    """The smoothed class of each row of the table, and the log-likelihood."""
    xp = library(table.value)
    results = model.smooth(
        [rows.y for rows in data.parts] if data.is_list else data.parts[0].y, key=key
    )
    results = results if data.is_list else [results]
    labels = xp.concatenate([xp.asarray(result.regimes).ravel() for result in results])
    labels = xp.pad(labels, (0, len(table.labels) - len(labels)))
    total = sum(xp.asarray(result.log_likelihood).sum() for result in results)
    return xp.where(table.weight() > 0, labels, -1), jnp.asarray(total)


def _renumbered(table: Table, classes: int, ordinal: bool) -> Int[Array, " rows"]:
    """Sort classes by the first channel's level or, if ordinal, so that switches are short."""
    xp = library(table.value)
    member = table.labels == xp.arange(classes)[:, None]
    first = table.value[table.seen.any(axis=1).argmax()]
    position = (member * first).sum(axis=1) / member.sum(axis=1).clip(1)
    if ordinal and classes > 2:
        # Over half a run, so that a brief mistake at a switch does not pass for a neighbour.
        moves = search.count_moves(table, classes)
        half_run = moves.sum() // (2 * (moves.sum() - moves.trace()) + 1)
        moves = search.count_moves(table, classes, xp.maximum(half_run, 1))
        links = (moves + moves.T) * (1 - xp.eye(classes)) + 0.01
        # The Laplacian's second eigenvector lays a path out in its order.
        along = xp.linalg.eigh(xp.diag(links.sum(axis=1)) - links)[1][:, 1]
        position = xp.where((along * position).sum() < 0, -along, along)
    rank = xp.argsort(xp.argsort(position)).astype(np.int32)
    return xp.where(table.labels < 0, -1, rank[table.labels])
