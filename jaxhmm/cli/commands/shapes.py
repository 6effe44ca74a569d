"""The hmm engine's options, as arguments of `fit_hmm`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

import jaxhmm as jh
from jaxhmm.cli.commands.families import FamilyChoice, check_scalable
from jaxhmm.cli.commands.training import TrainingData
from jaxhmm.cli.dataset.saved import SavedModel, key_from, load_model
from jaxhmm.cli.options import ARGUMENTS, DurationOptions, HMMOptions, given

USUAL_CAP = {"table": 20, "yule-simon": 200}
AUTO = "auto"
# What a model cannot tell of its own fit, and a refit must know.
REMEMBERED = ("switching", "fixed", "tied", "prior", "stickiness")


def counts(shape: HMMOptions, option: str) -> list[int]:
    """The numbers in "3", "2-4" or "1,2,4". "auto" has none."""
    text, numbers = getattr(shape, option), set[int]()
    if (option, text) == ("regimes", AUTO):
        return []
    for part in _entries(text) or ("",) if text is not None else ():
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or (option == "regimes" and span[0] == 0):
            raise ValueError(
                f"--{option} takes a number such as 2, or a range such as 2-4, not {text!r}."
            )
        numbers.update(span)
    return sorted(numbers)


def n_candidates(shape: HMMOptions) -> int:
    return max(len(counts(shape, "regimes")), 1) * max(len(counts(shape, "order")), 1)


def restrictions(shape: HMMOptions) -> dict[str, Any]:
    return {name: value for name, value in given(shape).items() if name in REMEMBERED}


def with_start(shape: HMMOptions) -> tuple[HMMOptions, SavedModel | None]:
    """The model of `--start`, and the options with that model's restrictions as defaults."""
    if shape.start is None:
        return shape, None
    if shape.regimes == AUTO:
        raise ValueError("--start has its number of regimes already: leave out --regimes auto.")
    start = load_model(shape.start)
    if not isinstance(start.model, jh.HMM):
        raise ValueError(f"--start needs a model of the hmm engine, which {shape.start} is not.")
    kept: dict[str, Any] = start.restrictions | restrictions(shape)
    return replace(shape, **kept), start


def _entries(text: str) -> tuple[str, ...]:
    """A comma inside brackets is part of an entry's index."""
    return tuple(filter(None, map(str.strip, re.split(r",(?![^\[]*\])", text))))


def _fixed(text: str) -> tuple[str, ...] | dict[str, float]:
    """Names, or names with values."""
    parts = [part.partition("=") for part in _entries(text)]
    if not any(equals for _, equals, _ in parts):
        return tuple(name for name, _, _ in parts)
    try:
        return {name.strip(): float(value) for name, _, value in parts}
    except ValueError:
        raise ValueError(
            "--fixed takes names, or a number for every name, as in emission.intercept=0."
        ) from None


def hmm_arguments(shape: HMMOptions, training: TrainingData, seed: int | None) -> dict[str, Any]:
    """Keyword arguments for what the user set, and no more: the library has the defaults."""
    options = {ARGUMENTS.get(name, name): value for name, value in given(shape).items()}
    if shape.switching is not None:
        options["switching"] = _entries(shape.switching)
    if shape.tied is not None:
        options["tied"] = list(map(_entries, shape.tied))
        if not all(options["tied"]):
            raise ValueError("--tied takes entries, as in emission.sd[0],emission.sd[1].")
    prior = {"strength": options.pop("prior", None), "stickiness": options.pop("stickiness", None)}
    if prior := {name: value for name, value in prior.items() if value is not None}:
        options["prior"] = jh.Prior(**prior)
    recipe = training.data.recipe
    if shape.family is not None:
        options["family"] = FamilyChoice.of(shape).argument(recipe)
    if recipe.standardize and shape.start is None:
        check_scalable(training.arguments()["y"], options.get("family"), recipe)
    if shape.fixed is not None:
        options["fixed"] = _fixed(shape.fixed)
    if shape.start is not None:
        options["start"] = training.start
    ranged = n_candidates(shape) > 1
    if shape.start is None and (ranged or recipe.classes):
        options["n_regimes"] = training.n_classes or 2
    for name in ("regimes", "order"):
        if numbers := counts(shape, name):
            options[ARGUMENTS.get(name, name)] = numbers if ranged else numbers[0]
    if shape.regimes == AUTO:
        options["n_regimes"] = None
    return options | {"key": key_from(seed)}


def with_durations(hmm: Any, durations: DurationOptions) -> Any:
    """A start for a fit with explicit durations: a Markov chain's durations, in the other form."""
    if not isinstance(hmm.chain, jh.MarkovChain) or hmm.n_regimes < 2:
        raise ValueError(
            "--durations needs two regimes or more, and a plain Markov chain to start from."
        )
    transition = np.asarray(hmm.chain.transition)
    stay = np.clip(np.diag(transition), 0.05, 0.999)
    onward = (transition + 1e-3) * (1 - np.eye(len(stay)))
    onward /= onward.sum(axis=1, keepdims=True)
    cap = durations.cap or USUAL_CAP[str(durations.durations)]
    if durations.durations == "yule-simon":
        return hmm.replace(chain=jh.YuleSimon(np.ones(len(stay)), onward, cap=cap))
    table = stay[:, None] ** np.arange(cap)
    table[:, :-1] *= 1 - stay[:, None]
    return hmm.replace(chain=jh.SemiMarkovChain(onward, table, tail=stay))
