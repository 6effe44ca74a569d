"""Fitting a `SwitchingGP` to labelled rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.chains.markov import MarkovChain
from jaxhmm.core import status
from jaxhmm.core.parameters import check_count, static
from jaxhmm.core.results import Fit
from jaxhmm.fitting.gp import search
from jaxhmm.fitting.gp.redraw import CHUNK, in_sequence
from jaxhmm.fitting.gp.search import Form
from jaxhmm.fitting.gp.start import Table, first_states
from jaxhmm.fitting.gp.training import ROUNDS, train
from jaxhmm.inference.particle.channels import Channels, measure, standardise
from jaxhmm.inference.particle.maps import Layout
from jaxhmm.inference.particle.model import SwitchingGP
from jaxhmm.inputs.labels import UNKNOWN
from jaxhmm.inputs.series import Data

FEWEST_ROWS = 5
MOST_FEATURES = 2000
MOST_CLASSES = 500
MOST_CHANNELS = 10_000


class GPFit(Fit):
    """`log_likelihood` is the training rows' given their labels, from the last training pass."""

    # Each form that was compared, with its held-out Brier score a row; the chosen one is first.
    candidates: tuple[tuple[str, float], ...] = static(default=(), kw_only=True)

    def details(self) -> list[str]:
        model = self.model
        lines = [f"Latent size {model.latent_dim}, {model.n_features} frequencies"]
        names = [f"class {name}" for name in model.regime_names or range(model.n_regimes)]
        width = max(map(len, [*names, "channels"]))
        lines.append(f"{'map':<{width}}  {'rows':>9}  length scale  typical noise sd")
        for bank, titles in ((model.dynamics, names), (model.observation, ["channels"])):
            columns = (
                np.asarray(x) for x in (bank.examples.counts(), bank.length_scale, bank.noise)
            )
            for title, count, scale, noise in zip(titles, *columns, strict=True):
                scale = f"{scale:g}" if model.n_features else "-"
                lines.append(
                    f"{title:<{width}}  {count:9.0f}  {scale:>12}  {np.median(noise):16.3f}"
                )
        if self.candidates:
            lines.append(
                f"Held-out Brier scores of {len(self.candidates)} forms (chosen, then best):"
            )
            lines += [f"  {score:.4f}  {form}" for form, score in self.candidates[:5]]
        return lines


class Request(NamedTuple):
    """The options of `fit_gp`."""

    n_regimes: int | None
    ordinal: bool
    latent_dim: int | None
    n_features: int | None
    sequential: bool
    key: Array


class Prepared(NamedTuple):
    """The training rows. Their arrays are NumPy's unless the data is traced."""

    table: Table
    channels: Channels
    log_outside: Float[Array, ""]
    classes: int
    notices: tuple[str, ...]


def prepare(data: Data, classes: int, most_channels: int = MOST_CHANNELS) -> Prepared:
    """Check and join the series. Padding to four lengths an octave lets fits share code."""
    traced, width = is_traced(data.parts), data.parts[0].y.shape[-1]
    for count, most, what in (
        (classes, MOST_CLASSES, "classes"),
        (width, most_channels, "channels"),
    ):
        if count > most:
            raise ValueError(
                f"There are {count:,} {what}, above the limit of {most:,}: the fit would need "
                f"many matrices of {count**2:,} numbers."
            )
    if not traced:
        all_series = data.series()
        for number, rows in enumerate(all_series):
            status.check_input(rows, classes, where=f" in series {number}" * (len(all_series) > 1))
    xp: Any = jnp if traced else np
    follows = np.concatenate([np.indices(part.y.shape[:-1])[-1].ravel() > 0 for part in data.parts])
    extra = -len(follows) % max(CHUNK, 1 << max(len(follows).bit_length() - 3, 0))
    y = [xp.asarray(part.y, float).reshape(-1, width) for part in data.parts]
    y = xp.concatenate([*y, np.full((extra, width), np.nan)])
    labels = xp.full(len(y), UNKNOWN, np.int32)
    if data.parts[0].labels is not None:
        known = [xp.asarray(part.labels).ravel() for part in data.parts]
        labels = xp.concatenate([*known, labels[:extra]])
    units = measure(y, labels, classes)
    value, seen, log_outside = standardise(y, *units[:3])
    table = Table(value.T, seen.T, labels, xp.pad(follows, (0, extra)))
    notices = () if traced else _inspect(y, seen, units, data.names.columns)
    return Prepared(table, Channels(*units), log_outside.sum(), classes, notices)


def _inspect(y: Any, seen: Any, units: tuple, columns: tuple[str, ...] | None) -> tuple[str, ...]:
    """Refuse channels that cannot be modelled, and say what is left out."""
    centre, scale, reach, _ = units
    if not reach.any():
        raise ValueError("No channel of `y` varies, so there is nothing to learn the classes from.")
    if np.any((reach > 0) & (np.abs(centre) > status.resolution_limit(scale))):
        raise ValueError(status.explain(status.Status.UNRESOLVED, None))
    notices = []
    if dead := [repr(columns[i]) if columns else str(i) for i in np.flatnonzero(reach == 0)]:
        notices.append(f"Channels that are constant or empty are ignored: {', '.join(dead)}.")
    if wild := np.count_nonzero(np.isfinite(y) & (reach > 0) & ~seen):
        notices.append(f"{wild} value(s) far outside their channel's range were taken as missing.")
    return tuple(notices)


def count_classes(data: Data, n_regimes: int | None) -> int:
    names = data.names.regime_names
    if n_regimes is not None:
        classes = check_count("n_regimes", n_regimes)
        if names and len(names) != classes:
            raise ValueError(f"`labels` name {len(names)} classes, but `n_regimes` is {classes}.")
        return classes
    labels = [part.labels for part in data.parts]
    if is_traced(labels):
        raise ValueError("Traced labels cannot be counted, so give `n_regimes`.")
    classes = len(names) if names else 1 + max(int(np.max(each)) for each in labels)
    if classes > (rows := sum(each.size for each in labels)):
        raise ValueError(f"`labels` holds {classes - 1} among {rows} rows; number classes from 0.")
    return classes


def check_classes(labels: Any, classes: int, names: tuple[str, ...] | None, usable: str) -> None:
    """Refuse a class with too few `labels`, which are -1 in the rows that are not `usable`."""
    counts = np.bincount(labels + 1, minlength=classes + 1)[1:]
    if counts[number := int(counts.argmin())] < FEWEST_ROWS:
        raise ValueError(
            f"Class {repr(names[number]) if names else number} has {counts[number]} labelled "
            f"row(s) {usable}, but needs at least {FEWEST_ROWS}; "
            "label more rows, or drop the class and number the rest from 0."
        )


def check_sizes(prepared: Prepared, latent_dim: int | None, n_features: int | None) -> None:
    table = prepared.table
    if is_traced(table) and None in (latent_dim, n_features):
        raise ValueError(
            "A traced fit cannot choose its sizes; give `latent_dim` and `n_features`."
        )
    live = len(table.seen) if is_traced(table) else int(table.seen.any(axis=1).sum())
    if latent_dim is not None and check_count("latent_dim", latent_dim) > live:
        raise ValueError(f"`latent_dim` is {latent_dim}, but only {live} channel(s) of `y` vary.")
    if n_features is not None and check_count("n_features", n_features, 0) > MOST_FEATURES:
        raise ValueError(
            f"`n_features` is {n_features:,}, above the limit of {MOST_FEATURES:,}: each map would "
            f"need matrices of {(2 * n_features) ** 2:,} numbers."
        )


def fit_form(
    prepared: Prepared,
    form: Form,
    key: Array,
    ordinal: bool,
    sequential: bool = False,
    rounds: int = ROUNDS,
) -> tuple[SwitchingGP, Float[Array, ""]]:
    """Train one form. Returns the model and the log-likelihood given the labels."""
    table, classes = prepared.table, prepared.classes
    layouts = Layout.of(table.movers(), classes), Layout.of(table.seen.any(axis=0) - 1, 1)

    def train_from(state: Array, rounds: int) -> tuple[SwitchingGP, Array]:
        inputs = table, prepared.channels, layouts, to_float_array(state)
        return train(form.n_features, key, *inputs, form.memory, rounds)

    with jax.default_matmul_precision("highest"):
        state = first_states(table, classes, form.latent_dim, form.discriminant)
        table = table._replace(value=to_float_array(table.value))
        if sequential:
            state, rounds = in_sequence(train_from(state, 0)[0], key, table), 0
        # Further rounds would turn the states from the discriminants to the main axes.
        model, total = train_from(state, min(rounds, 1) if form.discriminant else rounds)
    chain: Any = model.chain.replace(ordinal=bool(ordinal))
    if form.counted:
        counts = search.count_moves(prepared.table, classes)
        chain = MarkovChain(search.transition_from(counts, ordinal), np.full(classes, 1 / classes))
    tempering = None if form.tempering == 1 else to_float_array(form.tempering)
    return model.replace(chain=chain, tempering=tempering), total + prepared.log_outside


def choose_form(
    prepared: Prepared, ordinal: bool, latent_dim: int | None, n_features: int | None
) -> tuple[Form, tuple[tuple[str, float], ...]]:
    """The form to train, and the scores behind the choice. With both sizes given there is none."""
    if latent_dim is not None and n_features is not None:
        return Form(int(latent_dim), int(n_features)), ()
    scores = search.compare(prepared.table, prepared.classes, ordinal, latent_dim, n_features)
    chosen, rows = search.choose(scores), np.count_nonzero(prepared.table.movers() >= 0)
    ranked = sorted(scores, key=lambda form: (form != chosen, scores[form].sum()))
    return chosen, tuple((str(form), float(scores[form].sum() / rows)) for form in ranked)


def fit_labelled_gp(data: Data, request: Request) -> GPFit:
    """`fit_gp` for data that has been read and has labels."""
    n_regimes, ordinal, latent_dim, n_features, sequential, key = request
    prepared = prepare(data, count_classes(data, n_regimes))
    table, classes, notices = prepared.table, prepared.classes, prepared.notices
    check_sizes(prepared, latent_dim, n_features)
    if not is_traced(table):
        usable = "with values that follow another such row"
        check_classes(table.movers(), classes, data.names.regime_names, usable)
        moves = search.count_moves(table, classes)
        if ordinal and (skips := np.triu(moves + moves.T, 2).sum()):
            notices += (f"The labels skip a class {skips} time(s), which `ordinal=True` forbids.",)
    form, candidates = choose_form(prepared, ordinal, latent_dim, n_features)
    model, total = fit_form(prepared, form, key, ordinal, sequential)
    model = model.replace(**data.names._asdict())
    return GPFit(model, total, jnp.isfinite(total), notices=notices, candidates=candidates)
