"""Score two Student regimes with GJR variances out of sample, beside `arch`'s GJR-t.

python benchmarks/volatility.py [--train 900] [--family student] [--data ../shared/data]

Each model is fitted once, on the first rows of a series, and then forecasts each later row from the
rows before it. The score is the mean log density of those rows. The series are the four daily ones
that `arch` ships and, from `--data`, the Swiss Market Index and the 10-year Treasury yield.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from arch import arch_model
from arch.data import nasdaq, sp500, vix, wti

import jaxhmm as jh

LEVEL, FEWEST_SCORED = 0.01, 250


def daily_series(folder):
    prices = {
        "S&P 500": sp500.load()["Adj Close"],
        "NASDAQ": nasdaq.load()["Adj Close"],
        "WTI oil": wti.load().iloc[:, 0],
        "VIX": vix.load().iloc[:, 0],
    }
    found = {name: 100 * np.diff(np.log(each.dropna())) for name, each in prices.items()}
    if folder.is_dir():
        found["SMI"] = pd.read_csv(folder / "families/smi.csv").iloc[:, -1].to_numpy()
        change = pd.read_csv(folder / "econ/treasury_10y.csv", index_col=0)["change"]
        found["Treasury, from 1990"] = 10 * change["1990":].to_numpy()
    return found


def peer(y, train):
    """The mean log density of the later rows, and their 1% quantiles."""
    model = arch_model(y, o=1, dist="t", rescale=False)
    params = model.fit(last_obs=train, disp="off").params
    run, dof = arch_model(y, o=1, dist="t", rescale=False).fix(params), params.to_numpy()[-1:]
    sd = run.conditional_volatility
    logs = model.distribution.loglikelihood(dof, run.resid, sd**2, individual=True)
    return logs[train:].mean(), (params["mu"] + sd * model.distribution.ppf(LEVEL, dof))[train:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=int, default=900)
    parser.add_argument("--family", default="student")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    options = parser.parse_args()
    train, gains = options.train, []
    every = daily_series(options.data)
    print("| Series | Rows scored | jaxhmm | `arch` | Gain | 1% breaches: due, jaxhmm, `arch` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, y in every.items():
        if len(y) < train + FEWEST_SCORED:
            continue
        model = jh.fit_hmm(y[:train], 2, family=options.family, volatility="gjr").model
        ours = np.asarray(model.filter(y).log_predictive)[train:].mean()
        edge = np.asarray(model.one_step(y).quantiles(LEVEL))[train:, 0]
        theirs, their_edge = peer(y, train)
        later = y[train:]
        gains.append(ours - theirs)
        print(
            f"| {name} | {len(later):,} | {ours:.4f} | {theirs:.4f} | {gains[-1]:+.4f} | "
            f"{LEVEL * len(later):.0f}, {np.sum(later < edge)}, {np.sum(later < their_edge)} |",
            flush=True,
        )
    print(f"\nMean gain {np.mean(gains):+.4f} a row; lowest {min(gains):+.4f}.")


if __name__ == "__main__":
    main()
