"""Check that whole jobs give the same answers on a CPU's schedule and on an accelerator's.

python benchmarks/schedules_agree.py [--treasury ../shared/data/econ/treasury_10y.csv]

Each job runs in two processes, one with JAXHMM_SCHEDULE=accelerator. The status is 1 if any differs
by more than rounding or, where particles are resampled, by more than their Monte Carlo error.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import sweep_ajirak
import sweep_vasilyev

import jaxhmm as jh
from jaxhmm.backend import platform

TREASURY = Path(__file__).parents[2] / "shared" / "data" / "econ" / "treasury_10y.csv"
LIMITS = {
    "demo, P(recession)": 1e-3,
    "demo, errors of the exact and kernel filters, %": 0.11,
    "demo, accuracy of the particle filter, %": 2,
    "Treasury, log-likelihood": 0.01,
    "Treasury, smoothed probabilities": 2e-3,
    "Vasilyev, each run's error rates": 2.1 / 700,
    "Ajirak, each run's accuracy, %": 2,
}


def demo(options):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxhmm", "demo", "--out", folder]
        printed = subprocess.check_output(command, text=True)
        probs = pd.read_csv(Path(folder) / "recessions.csv")["p_0"]
    *errors, accuracy = map(float, re.findall(r"^ +([\d.]+)%", printed, re.MULTILINE))
    return probs, errors, accuracy


def treasury(options):
    y = pd.read_csv(options.treasury).iloc[:, -1]
    fit = jh.fit_hmm(y, 2, sort_by="variance")
    return fit.log_likelihood, fit.model.smooth(y).probs


def vasilyev(options):
    grid = {"method": ["exact", "plain", "adaptive", "likelihood"]}
    table = jh.sweep(sweep_vasilyev.experiment, grid, 8)
    return ([table["filter"], table["smoother"]],)


def ajirak(options):
    table = jh.sweep(sweep_ajirak.experiment, {"channels": [10], "noise": [(0.1, 0.1)]}, 2)
    return ([table["long"], table["short"]],)


JOBS = {"demo": demo, "Treasury": treasury, "Vasilyev": vasilyev, "Ajirak": ajirak}


def answers(job, options, schedule):
    command = [sys.executable, __file__, "--treasury", options.treasury, "--child", job]
    settings = os.environ | {platform.VARIABLE: schedule}
    return json.loads(subprocess.check_output(command, env=settings, text=True).splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument(
        "--treasury", default=str(TREASURY), help="a CSV file; its last column is y"
    )
    parser.add_argument("--child", choices=JOBS, help=argparse.SUPPRESS)
    options, failed = parser.parse_args(), False
    if options.child:
        found = JOBS[options.child](options)
        return print(json.dumps([np.asarray(each, float).tolist() for each in found]))
    for job in options.only:
        both = [answers(job, options, schedule) for schedule in ("", "accelerator")]
        names = [name for name in LIMITS if name.startswith(job)]
        for name, own, accelerated in zip(names, *both, strict=True):
            gap = np.abs(np.subtract(own, accelerated)).max()
            failed |= not gap <= LIMITS[name]
            print(f"{name}: differs by at most {gap:.2g} (limit {LIMITS[name]:.2g})", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
