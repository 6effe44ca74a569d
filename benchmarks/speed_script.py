"""Time a whole script beside statsmodels: import, fit, summary and smoother, in a new process.

python benchmarks/speed_script.py [--rows 600] [--order 0] [--runs 3]

The first time ever starts from an empty cache. A later time has other data, of a length up to 10%
different. Both scripts fit the same model, and must reach the same likelihood.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

READ = "import sys, numpy as np; y, order = np.load(sys.argv[1]), int(sys.argv[2])\n"
OURS = """
import jaxhmm as jh
fit = jh.fit_hmm(y, 2, order=order)
print(fit.summary())
print(np.asarray(fit.model.smooth(y).probs)[-1])
print(float(fit.log_likelihood))
"""
THEIRS = """
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
lags = np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)]) if order else None
fit = MarkovRegression(y[order:], 2, exog=lags, switching_variance=True).fit()
print(fit.summary())
print(fit.smoothed_marginal_probabilities[-1])
print(fit.llf)
"""


def timed(script, data, order, cache):
    """The seconds from start to exit, and the log-likelihood."""
    command = [sys.executable, "-c", READ + script, str(data), str(order)]
    began = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"JAXHMM_CACHE": str(cache)})
    return time.perf_counter() - began, float(printed.split()[-1])


def race(rng, rows, order, folder):
    regimes = np.cumsum(rng.random(rows) > 0.95) % 2
    np.save(folder / "y.npy", 2 * regimes + (1 + regimes / 2) * rng.normal(size=rows))
    ours, theirs = (timed(each, folder / "y.npy", order, folder) for each in (OURS, THEIRS))
    assert ours[1] > theirs[1] - 0.05, (ours, theirs)
    return ours[0], theirs[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--order", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    rng, first, later = np.random.default_rng(options.rows), [], []
    for _ in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            other_rows = round(options.rows * rng.uniform(0.9, 1.1))
            first.append(race(rng, options.rows, options.order, Path(folder)))
            later.append(race(rng, other_rows, options.order, Path(folder)))
    print(f"\n### A whole script: {options.rows:,} rows, two regimes, {options.order} lags\n")
    print("| Run | jaxhmm, s | statsmodels, s | Ratio |\n|---|--:|--:|--:|")
    for name, times in (("The first time ever", first), ("A later time, on other data", later)):
        ours, theirs = np.median(times, 0)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
