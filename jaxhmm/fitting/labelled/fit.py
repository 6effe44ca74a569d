"""`fit_labelled`: the model, of any engine, that best names the class of held-out rows."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxhmm.backend.numerics import is_traced, to_float_array
from jaxhmm.backend.progress import progress
from jaxhmm.core.model import Model
from jaxhmm.emissions.blend import Blend
from jaxhmm.fitting.gp.supervised import Prepared, check_classes, count_classes, fit_form, prepare
from jaxhmm.fitting.labelled.candidates import Teacher, needs_lags
from jaxhmm.fitting.labelled.folds import Folds, Labelled, count_chain, split
from jaxhmm.fitting.labelled.gp_candidate import race
from jaxhmm.fitting.labelled.model import Rescaled, TemperedHMM
from jaxhmm.fitting.labelled.report import Entry, LabelledFit
from jaxhmm.fitting.labelled.voting import Score, Verdict, decide, ranked
from jaxhmm.inputs import series
from jaxhmm.inputs.series import Data

MOST_CHANNELS = 1000


def fit_labelled(
    y: Any, labels: Any, *, ordinal: bool = False, gp: bool = True, key: Array | None = None
) -> LabelledFit:
    """Learn to name each new row's class from labelled rows; see docs/labelled.md.

    Supervised HMMs, a blend of them and the Gaussian process of `fit_gp` are compared on held-out
    series or blocks of time, and the best is refitted to all rows. `ordinal=True` allows moves
    between neighbouring classes only. `gp=False` leaves out the slowest candidate, which is also
    the only one that uses `key`.
    """
    data = _read(y, labels)
    prepared = prepare(data, count_classes(data, None), MOST_CHANNELS)
    live = np.flatnonzero(np.asarray(prepared.channels.reach))
    rows = _labelled(prepared, live)
    check_classes(rows.labels, rows.classes, data.names.regime_names, "with values")
    folds = split(rows)
    teacher, by_fold = Teacher(rows, folds), []
    with progress("Comparing candidates", folds.n_folds + 1) as advance:
        for fold in range(folds.n_folds):
            by_fold.append(teacher.held_out(fold))
            advance(fold + 1)
        tables = [np.stack(each, axis=1, dtype=float) for each in zip(*by_fold, strict=True)]
        verdict = decide(rows, folds, ordinal, tables, list(map(needs_lags, teacher.candidates)))
    entries, chosen = _entries(teacher, verdict)
    key = jax.random.key(0) if key is None else key
    rival, notices = None, [*prepared.notices, *_notices(rows, folds, ordinal)]
    if gp:
        with progress("Trying the Gaussian process"):
            rival = race(prepared, _joined(data, rows), folds, verdict.score, ordinal, key)
        if rival is None:
            notices.append("No fold leaves rows enough of every class to score the GP.")
    if rival is not None:
        name = f"GP, {rival.form}"
        entries.append(_entry(name, rival.score))
        if rival.score.rows.sum() < verdict.score.rows.sum():
            entries.append(_entry(f"{chosen}, on the GP's rows", rival.opponent))
    model: Model
    if rival is not None and rival.won:
        model, chosen = fit_form(prepared, rival.form, key, ordinal)[0], name
        entries, remarks = [entry._replace(weight=0.0) for entry in entries], []
    else:
        emission = Rescaled(
            _blend(teacher, tables, verdict), prepared.channels, tuple(live.tolist())
        )
        chain = count_chain(rows, ordinal, rows.seldom_switches())
        model = TemperedHMM(chain=chain, emission=emission, forgetting=verdict.forgetting)
        remarks = [f"Forgetting {verdict.forgetting:g}, sharpness {verdict.sharpness:g}"]
    model = model.replace(**data.names._asdict())
    total = _log_likelihood(model, data, key)
    return LabelledFit(
        model,
        to_float_array(total),
        jax.device_put(np.isfinite(total)),
        notices=tuple(notices),
        chosen=chosen,
        candidates=tuple(entries),
        held_out=f"{folds.n_folds} folds of {folds.unit}",
        remarks=tuple(remarks),
    )


def _log_likelihood(model: Model, data: Data, key: Array) -> float:
    each = [part.y for part in data.series()]
    lengths = list(map(len, each))
    # A list is compiled once for each length, which costs more than some padding does.
    padded = len(each) > 1 and len(each) * max(lengths) <= 2 * sum(lengths) + 2**17
    terms = model.log_likelihood(data.stacked()[0].y if padded else each, key=key)
    return float(np.sum(jax.device_get(terms), dtype=float))


def _read(y: Any, labels: Any) -> Data:
    if labels is None:
        raise ValueError("`fit_labelled` needs `labels`; without any, use `fit_hmm` or `fit_gp`.")
    data = series.read(y, labels=labels)
    if is_traced(data.parts):
        raise ValueError(
            "`fit_labelled` chooses its model from the data, so it cannot be traced; "
            "call it outside `jit`, `vmap` and `sweep`."
        )
    if count_classes(data, None) < 2:
        raise ValueError("`labels` must hold at least two classes to tell apart.")
    return data._replace(parts=jax.device_get(data.parts))


def _labelled(prepared: Prepared, live: np.ndarray) -> Labelled:
    table = prepared.table
    y = np.where(table.seen, table.value, np.nan)[live].T
    return Labelled(
        np.pad(y, ((0, 1), (0, 0)), constant_values=np.nan),
        np.pad(np.where(table.seen.any(axis=0), table.labels, -1), (0, 1), constant_values=-1),
        np.cumsum(np.append(~table.follows, True)),
        prepared.classes,
    )


def _joined(data: Data, rows: Labelled) -> np.ndarray:
    """`rows.y` in the data's own units."""
    y = np.concatenate([part.y for part in data.series()], dtype=float)
    return np.pad(y, ((0, len(rows.y) - len(y)), (0, 0)), constant_values=np.nan)


def _notices(rows: Labelled, folds: Folds, ordinal: bool) -> list[str]:
    notices, moves = [], rows.moves()
    if rows.seldom_switches():
        notices.append(
            "The labels switch too seldom to count, so runs of about 50 rows are assumed."
        )
    if ordinal and (jumps := int(np.triu(moves + moves.T, 2).sum())):
        notices.append(
            f"The labels skip a class {jumps} time(s). With `ordinal=True` the model passes "
            "through the classes between, a row each."
        )
    if unscored := np.count_nonzero(rows.labels[folds.pieces] != folds.truth):
        notices.append(f"{unscored} held-out rows were not scored: no other fold has their class.")
    return notices


def _entry(name: str, score: Score, power: float | None = None, weight: float = 0.0) -> Entry:
    return Entry(name, score.mean, score.accuracy, int(score.rows.sum()), power, float(weight))


def _entries(teacher: Teacher, verdict: Verdict) -> tuple[list[Entry], str]:
    """The table of scores from best to worst, and the name of the best."""
    entries = [
        _entry(str(teacher.candidates[n]), verdict.alone[n], verdict.powers[n], verdict.weights[n])
        for n in ranked(verdict.alone)
    ]
    best = "blend" if verdict.blended else entries[0].name
    return [_entry("blend", verdict.blend), *entries], best


def _blend(teacher: Teacher, tables: list[np.ndarray], verdict: Verdict) -> Blend:
    """Refit the candidates that have votes, and those that best predict the held-out values."""
    scored = teacher.folds.truth >= 0
    truth = teacher.folds.truth[scored]
    density = {each: tables[n][scored, truth] for n, each in enumerate(teacher.linear)}
    still = max((each for each in density if not each.order), key=lambda each: density[each].sum())
    # A law with lags is judged on the rows that have them; on the rest it hands over.
    best = max(density, key=lambda each: (density[each] - density[still])[density[each] != 0].sum())
    laws = (best, still) if best.order else (still,)
    voters, counts = np.flatnonzero(verdict.weights), teacher.rows.counts() + 1.0
    return Blend(
        tuple(teacher.fit(teacher.candidates[number]) for number in voters),
        tuple(map(teacher.fit, laws)),
        verdict.weights[voters],
        np.array(verdict.powers)[voters],
        counts / counts.sum(),
        verdict.sharpness,
    )
