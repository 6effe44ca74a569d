"""`fit_labelled`: the model, of any engine, that best names the class of held-out rows."""

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.backend.progress import progress
from jaxhmm.core.model import Model
from jaxhmm.emissions.blend import Blend
from jaxhmm.fitting.gp.rows import (
    Prepared,
    check_classes,
    check_flag,
    count_classes,
    ordinal_notices,
    prepare,
    total_log_likelihood,
)
from jaxhmm.fitting.gp.supervised import fit_form
from jaxhmm.fitting.labelled.candidates import CandidateFitter, needs_lags
from jaxhmm.fitting.labelled.ensemble import Ensemble, select
from jaxhmm.fitting.labelled.gp_candidate import GPCandidate
from jaxhmm.fitting.labelled.linear import background
from jaxhmm.fitting.labelled.report import CandidateScore, LabelledFit
from jaxhmm.fitting.validation import LabelledRows, PieceScores, count_chain, ranked, split
from jaxhmm.inference.particle.novelty import Novelty
from jaxhmm.inference.tempered import Rescaled, TemperedHMM
from jaxhmm.inputs import series
from jaxhmm.inputs.messages import InputError, Notice, Option
from jaxhmm.inputs.series import Data, SeriesLike, SeriesList, SideInput

MOST_CHANNELS = 1000


def fit_labelled(
    y: SeriesLike | SeriesList,
    labels: SideInput,
    *,
    ordinal: bool = False,
    gp: bool = True,
    key: Array | None = None,
) -> LabelledFit:
    """Learn to name each new row's class from labelled rows.

    Supervised HMMs, a blend of them and the Gaussian process of `fit_gp` are compared on held-out
    series or blocks of time, and the best is refitted to all rows.

    Args:
        y: A series, (T,) or (T, D); a batch; or a list of series. NaN is missing.
        labels: Each row's class: integers with -1 for unknown, or words with blanks. Each class
            needs 5 rows.
        ordinal: Allow transitions between neighbouring classes only.
        gp: Whether the Gaussian process, the slowest candidate, takes part.
        key: The Gaussian process's random key. Without it, a fixed seed.

    Returns:
        A `Fit` with the `.model` that was chosen, and the scores of all `.candidates`.

    Examples:
        >>> labels = np.where(np.arange(240) // 40 % 2, "hot", "normal")
        >>> y = np.random.default_rng(0).normal(size=240) + 5 * (labels == "hot")
        >>> model = jh.fit_labelled(y, labels, gp=False).model
        >>> [model.regime_names[k] for k in model.filter([0.3, -0.2, 5.1, 40.0]).regimes]
        ['normal', 'normal', 'hot', 'hot']
    """
    ordinal, gp = check_flag("ordinal", ordinal), check_flag("gp", gp)
    if key is not None and not gp:
        raise InputError(
            Option("key"), " has no effect with ", Option("gp", False), ": nothing else is random."
        )
    data, key = _read(y, labels), jax.random.key(0) if key is None else key
    prepared = prepare(data, count_classes(data, None), MOST_CHANNELS)
    rows = prepared.labelled()
    check_classes(rows.labels, rows.classes, data.names.regime_names, "with values")
    folds = split(rows)
    process = GPCandidate(prepared, _joined(data, rows), folds, ordinal, key) if gp else None
    fitter, by_fold = CandidateFitter(rows, folds), []
    with progress("Comparing candidates", folds.n_folds + 1) as advance:
        for fold in range(folds.n_folds):
            by_fold.append(fitter.held_out(fold))
            advance(fold + 1)
        tables = [np.stack(each, axis=1, dtype=float) for each in zip(*by_fold, strict=True)]
        ensemble = select(rows, folds, ordinal, tables, list(map(needs_lags, fitter.candidates)))
    scores, chosen = _scores(fitter, ensemble)
    notices = [*prepared.notices, *ordinal_notices(rows, ordinal)]
    if unscored := np.count_nonzero(rows.labels[folds.pieces] != folds.truth):
        text = f"{unscored} held-out rows were not scored: no other fold has their class."
        notices.append(Notice("unscored", text))
    with progress("Trying the Gaussian process"):
        compared = (
            process.compare(ensemble.score, tables[: len(fitter.linear)]) if process else None
        )
    if compared is not None:
        scores.append(_score(f"GP, {compared.form}", compared.score))
        if compared.score.rows.sum() < ensemble.score.rows.sum():
            scores.append(_score(f"{chosen}, on the GP's rows", compared.other))
    elif gp:
        text = "No fold leaves rows enough of every class to score the GP."
        notices.append(Notice("unscored", text))
    model: Model
    if compared is not None and compared.won:
        model, chosen = fit_form(prepared, compared.form, key, ordinal)[0], f"GP, {compared.form}"
        scores, remarks = [score._replace(weight=0.0) for score in scores], []
    else:
        model = _tempered_hmm(prepared, rows, _blend(fitter, tables, ensemble), ensemble, ordinal)
        remarks = [f"Forgetting {ensemble.forgetting:g}, sharpness {ensemble.sharpness:g}"]
        if rows.seldom_switches():
            text = "The labels switch too seldom to count, so runs of about 50 rows are assumed."
            notices.append(Notice("seldom_switches", text))
    model = model.replace(**data.names._asdict())
    total = total_log_likelihood(model, data, key)
    return LabelledFit(
        model,
        to_float_array(total),
        jax.device_put(np.isfinite(total)),
        notices=tuple(notices),
        chosen=chosen,
        candidates=tuple(scores),
        held_out=f"{folds.n_folds} folds of {folds.unit}",
        remarks=tuple(remarks),
    )


def _read(y: SeriesLike | SeriesList, labels: SideInput) -> Data:
    if labels is None:
        raise InputError(
            "`fit_labelled` needs ", Option("labels"), "; without any, use `fit_hmm` or `fit_gp`."
        )
    data = series.read(y, labels=labels, words=False)
    if is_traced(data.parts):
        raise InputError(
            "`fit_labelled` chooses its model from the data, so it cannot be traced; "
            "call it outside `jit`, `vmap` and `sweep`."
        )
    if count_classes(data, None) < 2:
        raise InputError(Option("labels"), " must hold at least two classes to tell apart.")
    return data._replace(parts=jax.device_get(data.parts))


def _joined(data: Data, rows: LabelledRows) -> np.ndarray:
    """`rows.y` in the data's own units."""
    y = np.concatenate([part.y.reshape(-1, part.y.shape[-1]) for part in data.parts], dtype=float)
    return np.pad(y, ((0, len(rows.y) - len(y)), (0, 0)), constant_values=np.nan)


def _score(
    name: str, score: PieceScores, power: float | None = None, weight: float = 0.0
) -> CandidateScore:
    rows = int(score.rows.sum())
    return CandidateScore(name, score.mean, score.accuracy, rows, power, float(weight))


def _scores(fitter: CandidateFitter, ensemble: Ensemble) -> tuple[list[CandidateScore], str]:
    """The table of scores from best to worst, and the name of the best."""
    scores = [
        _score(
            str(fitter.candidates[n]), ensemble.alone[n], ensemble.powers[n], ensemble.weights[n]
        )
        for n in ranked(ensemble.alone)
    ]
    best = "blend" if ensemble.blended else scores[0].name
    return [_score("blend", ensemble.blend), *scores], best


def _blend(fitter: CandidateFitter, tables: list[np.ndarray], ensemble: Ensemble) -> Blend:
    """Refit the candidates that have weight, and those that best predict the held-out values."""
    scored = fitter.folds.truth >= 0
    truth = fitter.folds.truth[scored]
    density = {each: tables[n][scored, truth] for n, each in enumerate(fitter.linear)}
    plain = max((each for each in density if not each.order), key=lambda each: density[each].sum())
    # One with lags is judged on the rows that have them; on the rest it hands over.
    best = max(density, key=lambda each: (density[each] - density[plain])[density[each] != 0].sum())
    parts, counts = np.flatnonzero(ensemble.weights), fitter.rows.counts() + 1.0
    return Blend(
        tuple(fitter.fit(fitter.candidates[number]) for number in parts),
        tuple(map(fitter.fit, (best, plain) if best.order else (plain,))),
        ensemble.weights[parts],
        np.array(ensemble.powers)[parts],
        counts / counts.sum(),
        ensemble.sharpness,
    )


def _tempered_hmm(
    prepared: Prepared, rows: LabelledRows, blend: Blend, ensemble: Ensemble, ordinal: bool
) -> TemperedHMM:
    return TemperedHMM(
        chain=count_chain(rows, ordinal, rows.seldom_switches()),
        emission=Rescaled(blend, prepared.channels, tuple(prepared.live().tolist())),
        forgetting=ensemble.forgetting,
        novelty=Novelty(),
        background=background(rows),
    )
