"""Time the command line as whole processes, beside pandas and a statsmodels script.

python benchmarks/speed_cli.py
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

# pandas does no inference here: it reads the input, and writes columns that it is handed.
PANDAS = """
import numpy as np, pandas as pd
time, probs = pd.read_csv("long.csv")["time"], np.load("probs.npy")
table = {"time": time, "regime": probs.argmax(1), "p_0": probs[:, 0], "p_1": probs[:, 1]}
pd.DataFrame(table).to_csv("pandas.csv", index=False)
"""
STATSMODELS = """
import pandas as pd
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
y = pd.read_csv("short.csv")["y"]
fit = MarkovRegression(y, k_regimes=2, switching_variance=True).fit()
print(fit.summary(), f"Log-likelihood: {fit.llf:.4f}")
fit.save("statsmodels.pickle")
"""
FEATURES = (
    "--family step=gamma,angle=vonmises",
    "--columns returns --volatility garch",
    "--columns y --bayes",
    "--columns y,z --labels label",
)


def write_series(path, rows):
    random = np.random.default_rng(0)
    regimes = np.cumsum(random.uniform(size=rows) < 0.02) % 2
    y = 1.5 * regimes + (1 + 0.5 * regimes) * random.normal(size=rows)
    minutes = np.datetime64("2020-01-01", "ms") + np.arange(rows) * 60_000
    pl.DataFrame({"time": minutes, "y": y.round(6)}).write_csv(path, datetime_format="%F %T")


def write_walks(path, rows):
    """Steps and angles, returns whose variance follows their shocks, and the regimes."""
    random = np.random.default_rng(0)
    regimes = np.cumsum(random.uniform(size=rows) < 0.02) % 2
    returns, variance = random.normal(size=rows), np.array([0.5, 2.0])
    for row, regime in enumerate(regimes):
        returns[row] *= np.sqrt(variance[regime])
        variance = np.array([0.03, 0.3]) + 0.08 * returns[row] ** 2 + 0.85 * variance
    columns = {
        "step": random.gamma(2, 0.2 + 2 * regimes),
        "angle": random.vonmises(3 - 3 * regimes, 2),
        "y": 1.5 * regimes + random.normal(size=rows),
        "z": regimes + random.normal(size=rows),
        "returns": returns,
        "label": regimes,
    }
    pl.DataFrame(columns).write_csv(path)


def run(folder, arguments, cache):
    """The seconds that Python takes over `arguments`, and what it prints."""
    # As a user has it: no settings for JAX, and Python may keep its bytecode.
    unset = ("JAX_", "XLA_", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment | {"XDG_CACHE_HOME": str(folder / cache)},
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - start, done.stdout


def compare(folder, title, ours, peer, repeats):
    """Alternate the two, so that a change in the machine's load falls on both."""
    cold, warm, theirs = [], [], []
    for repeat in range(repeats):
        cache = f"{ours[2]}-{repeat}"
        for times, arguments in ((cold, ours), (warm, ours), (theirs, peer)):
            times.append(run(folder, arguments, cache)[0])
    for state, times in (("warm", warm), ("empty", cold)):
        mine, other = statistics.median(times), statistics.median(theirs)
        print(
            f"| {title} | {state} | {mine:.2f} ({min(times):.2f}-{max(times):.2f}) "
            f"| {other:.2f} ({min(theirs):.2f}-{max(theirs):.2f}) | {other / mine:.2f}x |",
            flush=True,
        )


def time_features(folder, sizes):
    """With no peer: each fit, and the filter of its model, with an empty cache and a warm one."""
    print("\n### Other models through the command line\n")
    print("| Options | Rows | `fit`, empty cache, s | `fit`, warm, s | `filter`, warm, s |")
    print("|---|--:|--:|--:|--:|")
    for rows in sizes:
        write_walks(folder / "walks.csv", rows)
        for number, options in enumerate(FEATURES):
            fit = f"-m jaxhmm fit walks.csv -o walks.model {options}".split()
            filter_ = ["-m", "jaxhmm", "filter", "walks.model", "walks.csv", "-o", "regimes.csv"]
            cold, warm, _, filtered = (
                run(folder, line, f"feature-{rows}-{number}")[0]
                for line in (fit, fit, filter_, filter_)
            )
            print(
                f"| `{options}` | {rows:,} | {cold:.2f} | {warm:.2f} | {filtered:.2f} |", flush=True
            )


def log_likelihood(printed):
    return float(re.search(r"Log-likelihood: +(-?[\d.]+)", printed)[1])


def main(rows=10**6, repeats=3, sizes=(700, 20_000)):
    fit = ["-m", "jaxhmm", "fit", "short.csv", "-o", "short.model"]
    smooth = ["-m", "jaxhmm", "smooth", "short.model", "long.csv", "-o", "ours.csv"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_series(folder / "short.csv", 700)
        write_series(folder / "long.csv", rows)

        ours, theirs = (run(folder, line, "check")[1] for line in (fit, ["-c", STATSMODELS]))
        assert log_likelihood(ours) > log_likelihood(theirs) - 0.01
        run(folder, smooth, "check")
        table = pl.read_csv(folder / "ours.csv")
        np.save(folder / "probs.npy", table["p_0", "p_1"].to_numpy())
        run(folder, ["-c", PANDAS], "check")
        assert table.equals(pl.read_csv(folder / "pandas.csv"))

        print("\n### The command line, as whole processes\n")
        print("| Work | Cache | jaxhmm, s | Peer, s | Ratio |\n|---|---|--:|--:|--:|")
        for title, ours, script in (
            ("`fit`, 700 rows, against statsmodels", fit, STATSMODELS),
            (f"`smooth`, {rows:,} rows, against pandas", smooth, PANDAS),
        ):
            compare(folder, title, ours, ["-c", script], repeats)
        time_features(folder, sizes)


if __name__ == "__main__":
    main()
