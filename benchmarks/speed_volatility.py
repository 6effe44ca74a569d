"""Time GARCH fits beside a loop over `arch`, and the verbs of a two-regime model by themselves.

python benchmarks/speed_volatility.py [--series 100] [--rows 2500] [--only fits|verbs]

`arch` runs with its defaults. A fit counts only if, under our convention for the first row, its
likelihood is at least that of `arch`'s estimates on every series.
"""

import argparse
from functools import partial

import jax
import numpy as np
from arch import arch_model
from timing import Table, race, timed

import jaxhmm as jh

MODELS = {
    "GARCH, Gaussian": ({"volatility": "garch"}, {}),
    "GJR, Student": ({"volatility": "gjr", "family": "student"}, {"o": 1, "dist": "t"}),
}
FIELDS = {"omega": "omega", "alpha[1]": "alpha", "beta[1]": "beta", "gamma[1]": "gamma"}
FIELDS |= {"mu": "mean", "nu": "dof"}


def peer_fits(y, options):
    return [arch_model(each[:, 0], **options).fit(disp="off").params for each in y]


def check(y, fit, theirs, name):
    values = {FIELDS[key]: np.array([[each[key]] for each in theirs]) for key in theirs[0].index}
    values["alpha"] = np.maximum(values["alpha"], 0)
    model = fit.model.replace(emission=fit.model.emission.replace(**values))
    gains = np.asarray(fit.log_likelihood) - np.asarray(model.log_likelihood(y))
    if not np.nanmin(gains) > -0.01:
        raise SystemExit(f"{name} found a higher maximum, by {-np.nanmin(gains):.3f}.")


def fits(count, rows):
    truth = jh.HMM(jh.MarkovChain([[1.0]]), jh.Garch([0.02], [0.03], [0.88], [0.12], [0.03], [7]))
    y = np.asarray(truth.sample(jax.random.key(0), rows, state=truth.init(batch=count))[1], float)
    table = Table("One-regime fits, all in one call")
    for name, (ours, theirs) in MODELS.items():
        calls = {
            "jaxhmm": partial(jh.fit_hmm, y, 1, pool=False, **ours),
            "arch": partial(peer_fits, y, theirs),
        }
        table.add(name, f"{count} x {rows:,}", race(calls, partial(check, y)))
    table.close()


def verbs():
    emission = jh.Garch([0.01, 0.1], [0.02, 0.05], [0.9, 0.8], [0.1, 0.2], [0.05, -0.1], [9, 6])
    model = jh.HMM(jh.MarkovChain([[0.98, 0.02], [0.05, 0.95]]), emission)
    print("\n| Work | Rows | ms | First call, s |\n|---|--:|--:|--:|")

    def row(name, rows, call):
        first = timed(call)[1]
        warm = np.median([timed(call)[1] for _ in range(5)])
        print(f"| {name} | {rows:,} | {1e3 * warm:.3g} | {first:.1f} |", flush=True)

    series = np.asarray(model.sample(jax.random.key(0), 100_000)[1])
    for y in (series[:1000], series):
        row("filter", len(y), partial(model.filter, y))
        row("one_step", len(y), lambda y=y: model.one_step(y).variance)
        row("its 1% quantiles", len(y), partial(model.one_step(y).quantiles, 0.01))
    state = model.filter(series[:1000]).state
    row("step", 1, partial(model.step, state, series[1000]))
    row("next row's 1% quantile", 1, lambda: model.forecast(state=state, horizon=1).quantiles(0.01))
    ahead = partial(model.forecast, state=state, horizon=10)
    row("10-row sum's 1% quantile", 10, lambda: ahead().cumulative().quantiles(0.01))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--series", type=int, default=100)
    parser.add_argument("--rows", type=int, default=2500)
    parser.add_argument("--only", choices=["fits", "verbs"])
    options = parser.parse_args()
    if options.only != "verbs":
        fits(options.series, options.rows)
    if options.only != "fits":
        verbs()


if __name__ == "__main__":
    main()
