"""Default fits of animal tracks, response times, choices and spikes, beside reference values.

python benchmarks/family_references.py FOLDER [elk|speed|choices|spikes ...]

FOLDER holds elk.csv, speed.csv, choices.csv and spikes.csv; docs/families.md names their sources.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jaxhmm as jh


def each(table, by, columns):
    return [own[columns] for _, own in table.groupby(by)]


def elk(table):
    y, water = each(table, "animal", ["step", "angle"]), each(table, "animal", ["water"])
    family = {"step": "gamma", "angle": "vonmises"}
    for regimes, reference in ((2, -1887.446), (3, -1801.994)):
        fit = jh.fit_hmm(y, regimes, family=family, covariates=water, initial="free")
        yield f"elk, K={regimes}", fit.log_likelihood, reference


def speed(table):
    y = each(table, "block", ["rt", "corr"])
    yield "response times", jh.fit_hmm(y, 2, initial="free").log_likelihood, -296.1078
    # In depmixS4 a row's covariates drive the transition out of it.
    payoff = [own.shift(1) for own in each(table, "block", ["Pacc"])]
    fit = jh.fit_hmm(y, 2, initial="free", covariates=payoff)
    yield "response times, with the pay-off", fit.log_likelihood, -248.9722


def choices(table):
    columns, parts = list(table.columns[3:12]), dict(list(table.groupby("split")))
    (y, x), (later, given) = (
        (each(parts[name], "session", "choice"), each(parts[name], "session", columns))
        for name in ("train", "test")
    )
    scores = jh.fit_hmm(y, 3, exog=x).model.log_likelihood(later, exog=given)
    yield "choices, K=3, a held-out trial", np.sum(scores) / len(parts["test"]), -0.618


def spikes(table):
    train, test = (table[table.split == name].filter(like="unit") for name in ("train", "test"))
    model = jh.fit_hmm(train, 10, family="poisson").model
    yield "spikes, K=10, held out", model.log_likelihood(test), -11_633


if __name__ == "__main__":
    folder, *asked = sys.argv[1:]
    print("| Fit | Log-likelihood | Reference |\n|---|--:|--:|")
    for case in (elk, speed, choices, spikes):
        if case.__name__ in (asked or [case.__name__]):
            for name, found, reference in case(pd.read_csv(Path(folder) / f"{case.__name__}.csv")):
                print(f"| {name} | {float(found):.4f} | {reference} |", flush=True)
