"""`fit_gp`: read the options, choose a form, and train it with labels that are given or found."""

from typing import Literal

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.core.parameters import check_count
from jaxhmm.fitting.gp import rows, search, unsupervised
from jaxhmm.fitting.gp.report import GPFit
from jaxhmm.fitting.gp.rows import Prepared
from jaxhmm.fitting.gp.supervised import fit_form
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Option
from jaxhmm.inputs.series import SeriesLike, SeriesList, SideInput

MOST_FEATURES = 2000


def fit_gp(
    y: SeriesLike | SeriesList,
    labels: SideInput = None,
    *,
    n_regimes: int | None = None,
    ordinal: bool = False,
    latent_dim: int | None = None,
    n_features: int | None = None,
    training: Literal["batch", "sequential"] = "batch",
    key: Array | None = None,
) -> GPFit:
    """Fit a switching Gaussian-process state-space model (Ajirak et al. 2024).

    With `n_regimes`, `latent_dim` and `n_features` all given, the fit can be traced.

    Args:
        y: A series, (T,) or (T, D); a batch; or a list of series. NaN is missing.
        labels: Each row's class: integers with -1 for unknown, or words with blanks. Each class
            needs 5 labelled rows with values that follow another such row.
        n_regimes: The number of classes. By default it is that of `labels` or, with no labels, it
            is found from the data.
        ordinal: Allow transitions between neighbouring classes only.
        latent_dim: The size of the hidden state. By default it is chosen from the data.
        n_features: The paper's J: the frequencies of each map. 0 makes the maps linear. By default
            it is chosen from the data.
        training: "batch", or "sequential" for one pass of the online filter, as in the paper.
        key: The random key for the frequencies and the states. Without it, a fixed seed.

    Returns:
        A `Fit` whose `.model` is a `SwitchingGP`.

    Examples:
        >>> labels = np.arange(240) // 40 % 2
        >>> y = np.random.default_rng(0).normal(size=(240, 2)) + 5 * labels[:, None]
        >>> model = jh.fit_gp(y, labels, latent_dim=1, n_features=0).model
        >>> model.filter([[0.1, -0.3], [0.4, 0.2], [5.2, 4.9]]).regimes.tolist()[1:]
        [0, 1]
    """
    data = series.read(y, labels=labels, words=False)
    known = [part.labels for part in data.parts]
    some = labels is not None and (is_traced(known) or any(np.max(each) >= 0 for each in known))
    if training not in ("batch", "sequential"):
        raise InputError(Option("training"), f' must be "batch" or "sequential", not {training!r}.')
    ordinal, sequential = rows.check_flag("ordinal", ordinal), training == "sequential"
    key = jax.random.key(0) if key is None else key
    classes = rows.count_classes(data, n_regimes) if some or n_regimes is not None else None
    prepared = rows.prepare(data, classes or 1)
    _check_sizes(prepared, classes, latent_dim, n_features)
    candidates: tuple[tuple[str, float], ...] = ()
    counts: tuple[tuple[int, float], ...] = ()
    notices, settled = prepared.notices, True
    if some:
        if not is_traced(prepared.table):
            usable = "with values that follow another such row"
            labelled = prepared.table.pair_labels()
            rows.check_classes(labelled, prepared.classes, data.names.regime_names, usable)
            notices += rows.ordinal_notices(prepared.labelled(), ordinal)
        form, candidates = _choose_form(prepared, ordinal, latent_dim, n_features)
    else:
        form = search.form_without_labels(prepared.table, latent_dim, n_features)
        prepared, settled, counts = unsupervised.find_labels(prepared, classes, form, ordinal, key)
        notices = prepared.notices
    model, total = fit_form(prepared, form, key, ordinal, sequential)
    xp = jax.numpy if is_traced(total) else np
    if some:
        total = xp.asarray(total) + prepared.log_outside
    else:
        total = rows.total_log_likelihood(model, data, key)
    return GPFit(
        model.replace(**data.names._asdict()),
        to_float_array(total),
        jax.device_put(xp.isfinite(total) & settled),
        notices=notices,
        candidates=candidates,
        class_counts=counts,
    )


def _check_sizes(
    prepared: Prepared, classes: int | None, latent_dim: int | None, n_features: int | None
) -> None:
    traced = is_traced(prepared.table)
    if traced and None in (latent_dim, n_features):
        sizes = Option("latent_dim"), " and ", Option("n_features")
        raise InputError("A traced fit cannot choose its sizes; give ", *sizes, ".")
    if traced and classes is None:
        raise InputError("A traced fit cannot count its classes; give ", Option("n_regimes"), ".")
    live = len(prepared.table.seen if traced else prepared.live())
    if latent_dim is not None and check_count("latent_dim", latent_dim) > live:
        raise InputError(
            Option("latent_dim"), f" is {latent_dim}, but only {live} channel(s) vary."
        )
    if n_features is not None and check_count("n_features", n_features, 0) > MOST_FEATURES:
        raise InputError(
            Option("n_features"),
            f" is {n_features:,}, above the limit of {MOST_FEATURES:,}: each map would "
            f"need matrices of {(2 * n_features) ** 2:,} numbers.",
        )


def _choose_form(
    prepared: Prepared, ordinal: bool, latent_dim: int | None, n_features: int | None
) -> tuple[search.Form, tuple[tuple[str, float], ...]]:
    """The form to train, and the scores behind the choice. With both sizes given there is none."""
    if latent_dim is not None and n_features is not None:
        return search.Form(int(latent_dim), int(n_features)), ()
    if prepared.classes == 1:
        return search.form_without_labels(prepared.table, latent_dim, n_features), ()
    scores = search.compare(prepared, ordinal, latent_dim, n_features)
    chosen = search.choose(scores)
    order = sorted(scores, key=lambda form: (form != chosen, scores[form].mean))
    return chosen, tuple((str(form), scores[form].mean) for form in order)
